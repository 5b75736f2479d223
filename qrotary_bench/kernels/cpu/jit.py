"""How Numba kernels are compiled and launched, and 256-bit vectors for their intrinsics."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import njit
from numba.core import cgutils, registry

# How every Numba kernel is compiled and launched.

# Numba's fallback thread pool aborts the process when two Python threads enter it at once.
_LAUNCH = threading.Lock()
_LOCAL = threading.local()  # Numba keeps its thread count per Python thread.


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile `function` on first use, cache it on disk, and run it on torch's thread count.

    Tensor arguments arrive as NumPy views. Fast-math stays off: results must equal torch's.
    """
    options: dict[str, Any] = {"parallel": True, "nogil": True, "error_model": "numpy"}
    try:
        compiled = numba.njit(cache=True, **options)(function)
    except RuntimeError:  # No writable cache folder: compile in each process instead.
        compiled = numba.njit(**options)(function)

    @functools.wraps(function)
    def launch(*args: Any) -> None:
        arrays = [_array(a) if isinstance(a, torch.Tensor) else a for a in args]
        _follow_torch()
        with _LAUNCH:
            compiled(*arrays)

    return launch


def _array(tensor: torch.Tensor) -> Any:
    return (tensor.detach() if tensor.requires_grad else tensor).numpy()


def _follow_torch() -> None:
    threads = torch.get_num_threads()
    if getattr(_LOCAL, "threads", None) != threads:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        # The two may share one OpenMP runtime, whose thread count Numba sets when it starts.
        torch.set_num_threads(threads)
        _LOCAL.threads = threads


# 256-bit vectors for Numba intrinsics, where LLVM does not find the instructions by itself.

BYTES = ir.VectorType(ir.IntType(8), 32)
SHORTS = ir.VectorType(ir.IntType(16), 16)
INTS = ir.VectorType(ir.IntType(32), 8)
FLOATS = ir.VectorType(ir.FloatType(), 8)


@functools.cache
def has_avx2() -> bool:
    """Of the CPU that Numba compiles for."""
    features = registry.cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return {"+avx2", "+fma"} <= set(features)


@njit(inline="always")
def address(array: Any) -> Any:
    """Of a kernel's argument, or a view of one. Numba could free any other array too early."""
    return np.intp(array.ctypes.data)


class Vectors:
    """Emits instructions. Addresses are integers, and offsets are in bytes."""

    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def at(self, address: Any, offset: Any, times: int = 1) -> Any:
        if isinstance(offset, int):
            offset = address.type(offset)
        return self.builder.add(address, self.builder.mul(offset, address.type(times)))

    def load(self, kind: Any, address: Any, offset: int = 0) -> Any:
        return self.builder.load(self._pointer(kind, address, offset), align=1)

    def store(self, value: Any, address: Any, offset: int = 0) -> None:
        self.builder.store(value, self._pointer(value.type, address, offset), align=1)

    def splat(self, value: Any) -> Any:
        empty = ir.VectorType(value.type, 8)(ir.Undefined)
        first = self.builder.insert_element(empty, value, INTS.element(0))
        return self.builder.shuffle_vector(first, empty, INTS(None))

    def call(self, name: str, kind: Any, *operands: Any) -> Any:
        signature = ir.FunctionType(kind, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}")
        return self.builder.call(function, operands)

    def variables(self, values: Sequence[Any]) -> list[Any]:
        """For what a loop changes. They end up in registers."""
        return [cgutils.alloca_once_value(self.builder, value) for value in values]

    @contextlib.contextmanager
    def loop(self, count: Any) -> Iterator[Any]:
        with cgutils.for_range(self.builder, count) as loop:
            yield loop.index

    def _pointer(self, kind: Any, address: Any, offset: int) -> Any:
        return self.builder.inttoptr(self.at(address, offset), kind.as_pointer())
