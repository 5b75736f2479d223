"""The matmul against a frozen weight, eager or compiled. It saves only the quantized tensors."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.engines.base import Cast, QuantizedWeight
from qrotary_bench.backends.fp8 import Scaling
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.machine import compat

# Layers that read the same input, such as q, k and v, cast it once.
#
# Only the latest cast is kept, and only until its input is freed, a frozen layer reads something
# else, or backward begins.


class _Entry(NamedTuple):
    source: "weakref.ref[Tensor]"
    kind: tuple[Any, ...]
    cast: Any
    readers: set[int]


_latest: dict[str, _Entry] = {}


def cast_input(
    x: Tensor, dtype: torch.dtype, backend: Any, scaling: Scaling | None, reader: Tensor
) -> Any:
    """`backend.cast` of `x` as a matrix. `reader` is any tensor that is this layer's own."""
    if scaling is not None:  # Each amax window must see the input itself.
        return backend.cast(as_matrix(x), dtype, scaling)
    kind = backend, dtype
    if (cast := _take("cast", x, kind, reader)) is None:
        rows = as_matrix(x)
        if (cast := backend.cast(rows, dtype, None)) is not rows:
            _keep("cast", x, kind, reader, cast)
    return cast


def narrowed(x: Tensor, dtype: torch.dtype, reader: Tensor) -> Tensor:
    """`x.to(dtype)`, outside autograd, for the adapters of those layers."""
    if x.dtype == dtype:
        return x
    if (narrow := _take("narrow", x, (dtype,), reader)) is None:
        _keep("narrow", x, (dtype,), reader, narrow := x.detach().to(dtype))
    return narrow


def _take(slot: str, x: Tensor, kind: tuple[Any, ...], reader: Tensor) -> Any:
    """A layer never takes a cast twice. Its second call is a new use of the buffer, which may have
    been refilled unseen, or a benchmark's loop, which must pay for every cast."""
    entry = _latest.get(slot)
    same = entry and entry.source() is x and entry.kind == _stamped(kind, x)
    if entry and same and id(reader) not in entry.readers:
        entry.readers.add(id(reader))
        return entry.cast
    _latest.pop(slot, None)
    return None


def _keep(slot: str, x: Tensor, kind: tuple[Any, ...], reader: Tensor, cast: Any) -> None:
    if not x.is_inference():  # An inference tensor does not count changes.
        source = weakref.ref(x, lambda _: _latest.pop(slot, None))
        _latest[slot] = _Entry(source, _stamped(kind, x), cast, {id(reader)})


def _stamped(kind: tuple[Any, ...], x: Tensor) -> tuple[Any, ...]:
    return *kind, x._version, compat.stream_of(x.device)


def as_matrix(x: Tensor) -> Tensor:
    """Its last axis as columns, outside autograd."""
    x = x.detach() if x.requires_grad else x
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


def forget() -> None:
    _latest.clear()


# The one frozen op. It saves the packed tensors for backward, and neither the input nor a dense
# weight, which autograd would keep if we unpacked and called `F.linear`.


def compute_dtype(x: Tensor) -> torch.dtype:
    """What `F.linear` would compute in, under autocast or not."""
    dtype = compat.autocast_dtype(x.device)
    return x.dtype if dtype is None or x.dtype == torch.float64 else dtype


def multiply(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`F.linear` in `dtype`. Reshaping and casting happen inside, so autograd gets one node."""
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _FrozenLinear.apply(x, bias, weight, dtype)
    return product(x, weight, bias, dtype)


def product(x: Tensor, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The same, outside autograd."""
    backend, packed, shape, scaling = weight
    *leading, features = x.shape
    if features != shape[1]:  # The kernels do not check bounds.
        raise RuntimeError(f"The layer takes {shape[1]} features, but its input has {features}.")
    if 0 in leading or x.is_meta:
        return x.new_empty(*leading, shape[0], dtype=dtype)
    with compat.without_autocast():
        cast = cast_input(x, dtype, backend, scaling, packed[0])
        bias = None if bias is None else bias.detach().to(dtype)
        out = backend.linear(cast, packed, shape, bias, scaling)
    # Autograd forbids in-place changes to an output that is a view.
    return (out if len(leading) == 1 else out.view(*leading, shape[0])).detach()


def input_grad(grad: Tensor, weight: QuantizedWeight) -> Tensor:
    """For a 2-D `grad`."""
    backend, packed, shape, scaling = weight
    if grad.shape[0] == 0 or grad.is_meta:  # `len` would fix the size in a compiled graph.
        return grad.new_empty(grad.shape[0], shape[1])
    with compat.without_autocast():
        return backend.input_grad(grad, packed, shape, scaling)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, weight: QuantizedWeight, dtype: torch.dtype
    ) -> Tensor:
        ctx.backend, packed, ctx.shape, ctx.scaling = weight
        ctx.save_for_backward(*packed)
        return product(x, weight, bias, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # The decorator matters only under `create_graph`, and costs as much as a launch.
        return (_guarded_backward if torch.is_grad_enabled() else _backward)(ctx, grad)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Autograd itself brings each gradient to the dtype of its input."""
    packed, inputs = ctx.saved_tensors, ctx.shape[1]  # Checkpointing allows one read.
    forget()
    leading, rows, x_grad = grad.shape[:-1], as_matrix(grad), None
    needs_x, needs_bias = ctx.needs_input_grad[:2]
    if needs_x:
        x_grad = input_grad(rows, QuantizedWeight(ctx.backend, packed, ctx.shape, ctx.scaling))
        x_grad = x_grad if len(leading) == 1 else x_grad.view(*leading, inputs)
    return x_grad, rows.sum(0) if needs_bias else None, None, None


_guarded_backward = once_differentiable(_backward)


# The frozen op as `torch.compile` sees it.
#
# Given an unpacking and a matmul, the compiler would save the unpacked weight for backward. So it
# gets the two products as opaque operators. The casts are apart from them, for layers to share as
# they do eagerly: FP8's in plain torch, which fuses into the norms and activations, and the others'
# as one more operator. An operator's arguments must be plain, so a backend travels as a key.

_BACKENDS: dict[str, Backend] = {}
OPS = torch.ops.qrotary_bench


def key_for(backend: Backend) -> str:
    """Equal backends share a key, so that all blocks share one compiled graph."""
    key = repr(backend)
    known = _BACKENDS.setdefault(key, backend)
    if known is not backend and known != backend:
        key = f"{key}@{id(backend)}"
        _BACKENDS[key] = backend
    return key


def backend_for(key: str) -> Backend:
    return _BACKENDS[key]


def multiply_compiled(
    x: Tensor, key: str, packed: Packed, shape: Shape, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Dynamo takes this call whole. The stage after it runs it, and records only the operators."""
    return multiply(x, QuantizedWeight(Opaque(key), tuple(packed), shape), bias, dtype)


class Opaque(NamedTuple):
    """Stands for the backend."""

    key: str

    def cast(self, x: Tensor, dtype: torch.dtype, scaling: None) -> Tensor | Cast:
        engine = _BACKENDS[self.key].runner(x.device)
        if not engine.makes_casts:
            return x.to(dtype)
        if engine.traces_casts:
            return engine.traced_cast(_BACKENDS[self.key], x.to(dtype))
        # The compiler folds the narrowing into whatever makes `x`, which halves what is read.
        codes, scales = OPS.cast(x.to(dtype), self.key)
        return Cast(codes, scales, x.shape[0], dtype)

    def linear(self, x: Any, packed: Packed, shape: Shape, bias: Any, scaling: None) -> Tensor:
        return OPS.linear(*_parts(x), bias, list(packed), self.key, *shape)

    def cast_grad(self, grad: Tensor, packed: Packed, shape: Shape) -> Tensor | Cast:
        weight = QuantizedWeight(_BACKENDS[self.key], packed, shape)
        engine = weight.backend.runner(grad.device)
        return engine.traced_grad(grad, weight) if engine.traces_casts else grad

    def input_grad(
        self, grad: Tensor | Cast, packed: Packed, shape: Shape, scaling: None
    ) -> Tensor:
        cast = grad if isinstance(grad, Cast) else self.cast_grad(grad, packed, shape)
        return OPS.input_grad(*_parts(cast), list(packed), self.key, *shape)


def _parts(x: Tensor | Cast) -> tuple[Any, ...]:
    return x if isinstance(x, Cast) else (x, None, x.shape[0], x.dtype)


def _cast(x: Tensor, key: str) -> tuple[Tensor, ...]:
    return tuple(_BACKENDS[key].cast(x, x.dtype)[:2])


def _empty_cast(x: Tensor, key: str) -> tuple[Tensor, ...]:
    return _BACKENDS[key].runner(x.device).empty_cast(_BACKENDS[key], x)


def _linear(x: Tensor, scales: Tensor | None, *rest: Any) -> Tensor:
    tokens, dtype, bias, packed, key, rows, columns = rest
    cast = x if scales is None else Cast(x, scales, tokens, dtype)
    with compat.without_autocast():
        return _BACKENDS[key].linear(cast, tuple(packed), (rows, columns), bias).contiguous()


def _empty_linear(x: Tensor, scales: Any, tokens: int, dtype: torch.dtype, *rest: Any) -> Tensor:
    return x.new_empty(tokens, rest[-2], dtype=dtype)


def _input_grad(grad: Tensor, scales: Tensor | None, *rest: Any) -> Tensor:
    tokens, dtype, packed, key, rows, columns = rest
    cast: Any = grad if scales is None else Cast(grad, scales, tokens, dtype)
    with compat.without_autocast():
        return _BACKENDS[key].input_grad(cast, tuple(packed), (rows, columns)).contiguous()


def _empty_input_grad(
    grad: Tensor, scales: Any, tokens: int, dtype: torch.dtype, *rest: Any
) -> Tensor:
    return grad.new_empty(tokens, rest[-1], dtype=dtype)


def define(schema: str, real: Callable[..., Any], empty: Callable[..., Any]) -> None:
    """An opaque operator in `OPS`. `torch.library.custom_op` would add tens of microseconds of
    Python to each call."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, torch.compiler.disable(real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"qrotary_bench::{name}", empty, lib=_LIBRARY)


if compat.HAS_CUSTOM_OP:
    _LIBRARY = torch.library.Library("qrotary_bench", "FRAGMENT")
    _WEIGHT = "Tensor[] packed, str key, SymInt rows, SymInt columns"
    _INPUT = "Tensor x, Tensor? scales, SymInt tokens, ScalarType dtype"
    define("cast(Tensor x, str key) -> (Tensor, Tensor)", _cast, _empty_cast)
    define(f"linear({_INPUT}, Tensor? bias, {_WEIGHT}) -> Tensor", _linear, _empty_linear)
    define(f"input_grad({_INPUT}, {_WEIGHT}) -> Tensor", _input_grad, _empty_input_grad)
    torch.compiler.allow_in_graph(multiply_compiled)
