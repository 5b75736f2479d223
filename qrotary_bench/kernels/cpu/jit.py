"""Compiling and launching Numba kernels, and emitting 256-bit vector code for their intrinsics."""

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

from qrotary_bench.machine.distributed import for_numpy

# Numba's fallback thread pool aborts the process when two Python threads enter it at once.
_LAUNCH_LOCK = threading.Lock()
_LOCAL = threading.local()  # Numba keeps its thread count per Python thread.

BYTES = ir.VectorType(ir.IntType(8), 32)
SHORTS = ir.VectorType(ir.IntType(16), 16)
INTS = ir.VectorType(ir.IntType(32), 8)
FLOATS = ir.VectorType(ir.FloatType(), 8)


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
        arrays = [_as_numpy(a) if isinstance(a, torch.Tensor) else a for a in args]
        _use_torch_thread_count()
        with _LAUNCH_LOCK:
            compiled(*arrays)

    return launch


def _as_numpy(tensor: torch.Tensor) -> Any:
    return for_numpy(tensor.detach() if tensor.requires_grad else tensor).numpy()


def _use_torch_thread_count() -> None:
    threads = torch.get_num_threads()
    if getattr(_LOCAL, "threads", None) != threads:
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        # The two may share one OpenMP runtime, whose thread count Numba sets when it starts.
        torch.set_num_threads(threads)
        _LOCAL.threads = threads


@functools.cache
def has_avx2() -> bool:
    """Return whether the CPU that Numba compiles for has AVX2 and FMA."""
    features = registry.cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return {"+avx2", "+fma"} <= set(features)


@njit(inline="always")
def address(array: Any) -> Any:
    """Return the address of a kernel argument or a view of one. Numba may free others too early."""
    return np.intp(array.ctypes.data)


class Vectors:
    """An emitter of the vector instructions that LLVM does not find by itself.

    Addresses are integers, and offsets are in bytes.
    """

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.builder = builder

    def at(self, address: ir.Value, offset: ir.Value, stride: int = 1) -> ir.Value:
        if isinstance(offset, int):
            offset = address.type(offset)
        return self.builder.add(address, self.builder.mul(offset, address.type(stride)))

    def load(self, ir_type: ir.Type, address: ir.Value, offset: int = 0) -> ir.Value:
        return self.builder.load(self._pointer(ir_type, address, offset), align=1)

    def store(self, value: ir.Value, address: ir.Value, offset: int = 0) -> None:
        self.builder.store(value, self._pointer(value.type, address, offset), align=1)

    def splat(self, value: ir.Value) -> ir.Value:
        empty = ir.VectorType(value.type, 8)(ir.Undefined)
        first = self.builder.insert_element(empty, value, INTS.element(0))
        return self.builder.shuffle_vector(first, empty, INTS(None))

    def call(self, name: str, ir_type: ir.Type, *operands: ir.Value) -> ir.Value:
        signature = ir.FunctionType(ir_type, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}")
        return self.builder.call(function, operands)

    def variables(self, values: Sequence[ir.Value]) -> list[ir.Value]:
        """Allocate variables for values that a loop updates. LLVM keeps them in registers."""
        return [cgutils.alloca_once_value(self.builder, value) for value in values]

    @contextlib.contextmanager
    def loop(self, count: ir.Value) -> Iterator[ir.Value]:
        with cgutils.for_range(self.builder, count) as loop:
            yield loop.index

    def _pointer(self, ir_type: ir.Type, address: ir.Value, offset: int) -> ir.Value:
        return self.builder.inttoptr(self.at(address, offset), ir_type.as_pointer())
