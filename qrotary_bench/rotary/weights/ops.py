"""The matmul against a frozen weight, eager or compiled.

It saves the quantized tensors for backward, and neither the input nor a dense weight, which
autograd would keep if we dequantized and called `F.linear`.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.engines.base import Cast, LinearOps, QuantizedWeight
from qrotary_bench.backends.fp8 import DelayedScaling
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.machine import compat

Weight = QuantizedWeight[LinearOps]


def compute_dtype(x: Tensor) -> torch.dtype:
    """Return the dtype that `F.linear` would compute in, under autocast or not."""
    device = x.device.type
    autocast = device != "meta" and compat.is_autocast_enabled(device) and x.dtype != torch.float64
    return compat.get_autocast_dtype(device) if autocast else x.dtype


def linear(x: Tensor, weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Compute `F.linear` in `dtype`. It reshapes and casts inside, so autograd gets one node."""
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _FrozenLinear.apply(x, bias, weight, dtype)
    return linear_no_grad(x, weight, bias, dtype)


def linear_no_grad(x: Tensor, weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    *leading, features = x.shape
    outputs, inputs = weight.shape
    if features != inputs:  # The kernels do not check bounds.
        raise RuntimeError(f"The layer takes {inputs} features, but its input has {features}.")
    if 0 in leading or x.is_meta:
        return x.new_empty(*leading, outputs, dtype=dtype)
    with compat.without_autocast():
        cast = _cast_input(x, weight, dtype)
        bias = None if bias is None else bias.detach().to(dtype)
        out = weight.backend.linear(cast, weight.packed, weight.shape, bias, weight.scaling)
    # Autograd forbids in-place changes to an output that is a view.
    return (out if len(leading) == 1 else out.view(*leading, outputs)).detach()


def input_grad(grad: Tensor, weight: Weight) -> Tensor:
    """Compute `grad @ weight` for a 2-D `grad`."""
    if grad.shape[0] == 0 or grad.is_meta:  # `len` would fix the size in a compiled graph.
        return grad.new_empty(grad.shape[0], weight.shape[1])
    with compat.without_autocast():
        return weight.backend.input_grad(grad, weight.packed, weight.shape, weight.scaling)


def as_matrix(x: Tensor) -> Tensor:
    """Detach `x`, and flatten all its axes but the last."""
    x = x.detach() if x.requires_grad else x
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, weight: Weight, dtype: torch.dtype
    ) -> Tensor:
        ctx.backend, ctx.shape, ctx.scaling = weight.backend, weight.shape, weight.scaling
        ctx.save_for_backward(*weight.packed)
        return linear_no_grad(x, weight, bias, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # The decorator matters only under `create_graph`, and costs as much as a launch.
        return (_guarded_backward if torch.is_grad_enabled() else _backward)(ctx, grad)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Return the gradients in the compute dtype. Autograd casts each to that of its input."""
    packed, inputs = ctx.saved_tensors, ctx.shape[1]  # Checkpointing allows one read.
    clear_cast_cache()
    leading, rows, x_grad = grad.shape[:-1], as_matrix(grad), None
    needs_x, needs_bias = ctx.needs_input_grad[:2]
    if needs_x:
        x_grad = input_grad(rows, QuantizedWeight(ctx.backend, packed, ctx.shape, ctx.scaling))
        x_grad = x_grad if len(leading) == 1 else x_grad.view(*leading, inputs)
    return x_grad, rows.sum(0) if needs_bias else None, None, None


_guarded_backward = once_differentiable(_backward)


# The cast cache: layers that read the same input, such as q, k and v, cast it once. It keeps only
# the latest cast, until its input is freed, a frozen layer reads another, or backward begins.


class _CachedCast(NamedTuple):
    source: "weakref.ref[Tensor]"
    key: tuple[object, ...]
    cast: Any
    readers: set[int]  # Each layer that has had it, by the `id` of a tensor of that layer.


_cast_cache: dict[str, _CachedCast] = {}


def _cast_input(x: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor | Cast:
    if weight.scaling is not None:  # Each amax window must see the input itself.
        return weight.backend.cast(as_matrix(x), dtype, weight.scaling)
    key, reader = (weight.backend, dtype), weight.packed[0]
    if (cast := _cache_get("cast", x, key, reader)) is None:
        rows = as_matrix(x)
        if (cast := weight.backend.cast(rows, dtype, None)) is not rows:
            _cache_put("cast", x, key, reader, cast)
    return cast


def downcast(x: Tensor, dtype: torch.dtype, reader: Tensor) -> Tensor:
    """Return `x.to(dtype)` outside autograd, shared between the LoRA adapters that read `x`."""
    if x.dtype == dtype:
        return x
    if (cast := _cache_get("downcast", x, (dtype,), reader)) is None:
        _cache_put("downcast", x, (dtype,), reader, cast := x.detach().to(dtype))
    return cast


def clear_cast_cache() -> None:
    _cast_cache.clear()


def _cache_get(slot: str, x: Tensor, key: tuple[object, ...], reader: Tensor) -> Any:
    # A layer never gets a cast twice. Its second call is a new use of the buffer, which may have
    # been refilled unseen, or a benchmark's loop, which must pay for every cast.
    entry = _cast_cache.get(slot)
    same = entry and entry.source() is x and entry.key == _full_key(key, x)
    if entry and same and id(reader) not in entry.readers:
        entry.readers.add(id(reader))
        return entry.cast
    _cast_cache.pop(slot, None)
    return None


def _cache_put(slot: str, x: Tensor, key: tuple[object, ...], reader: Tensor, cast: Any) -> None:
    if not x.is_inference():  # An inference tensor has no version counter.
        source = weakref.ref(x, lambda _: _cast_cache.pop(slot, None))
        _cast_cache[slot] = _CachedCast(source, _full_key(key, x), cast, {id(reader)})


def _full_key(key: tuple[object, ...], x: Tensor) -> tuple[object, ...]:
    """Add the version of `x` and the CUDA stream, whose raw handle saves building a `Stream`."""
    on_gpu = x.device.type == "cuda" and torch.cuda.is_initialized()
    return *key, x._version, torch._C._cuda_getCurrentRawStream(x.device.index) if on_gpu else None


# Under `torch.compile`. Given a dequantization and a matmul, the compiler would save the dense
# weight for backward, so it gets both matmuls as opaque operators. The casts are separate, for
# layers to share as they do eagerly: FP8's in plain torch, which fuses into norms and activations,
# and the others as one more operator. An operator takes no objects, so a backend travels as a key.

_BACKENDS: dict[str, Backend] = {}
OPS = torch.ops.qrotary_bench


def key_for(backend: Backend) -> str:
    """Return a key that equal backends share, so that all blocks share one compiled graph."""
    key = repr(backend)
    known = _BACKENDS.setdefault(key, backend)
    if known is not backend and known != backend:
        key = f"{key}@{id(backend)}"
        _BACKENDS[key] = backend
    return key


def backend_for(key: str) -> Backend:
    return _BACKENDS[key]


def compiled_linear(
    x: Tensor, key: str, packed: Packed, shape: Shape, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Compute `linear` as one call in Dynamo's graph, of which AOTAutograd traces the operators."""
    return linear(x, QuantizedWeight(OpaqueOps(key), tuple(packed), shape), bias, dtype)


class OpaqueOps(NamedTuple):
    """The `LinearOps` that call a backend through the opaque operators."""

    key: str

    def cast(self, x: Tensor, dtype: torch.dtype, scaling: DelayedScaling | None) -> Tensor | Cast:
        engine = _BACKENDS[self.key].resolve_engine(x.device)
        if not engine.makes_casts:
            return x.to(dtype)
        if engine.traces_casts:
            return engine.traced_cast(_BACKENDS[self.key], x.to(dtype))
        # The compiler fuses the downcast into whatever computes `x`, which halves what is read.
        codes, scales = OPS.cast(x.to(dtype), self.key)
        return Cast(codes, scales, x.shape[0], dtype)

    def linear(
        self, x: Tensor | Cast, packed: Packed, shape: Shape, bias: Tensor | None, scaling: object
    ) -> Tensor:
        return OPS.linear(*_as_arguments(x), bias, list(packed), self.key, *shape)

    def cast_grad(self, grad: Tensor, packed: Packed, shape: Shape) -> Tensor | Cast:
        weight = QuantizedWeight(_BACKENDS[self.key], packed, shape)
        engine = weight.backend.resolve_engine(grad.device)
        return engine.traced_grad(grad, weight) if engine.traces_casts else grad

    def input_grad(
        self, grad: Tensor | Cast, packed: Packed, shape: Shape, scaling: object
    ) -> Tensor:
        cast = grad if isinstance(grad, Cast) else self.cast_grad(grad, packed, shape)
        return OPS.input_grad(*_as_arguments(cast), list(packed), self.key, *shape)


def _as_arguments(x: Tensor | Cast) -> tuple[Tensor, Tensor | None, int, torch.dtype]:
    return x if isinstance(x, Cast) else (x, None, x.shape[0], x.dtype)


def _cast_op(x: Tensor, key: str) -> tuple[Tensor, ...]:
    return tuple(_BACKENDS[key].cast(x, x.dtype)[:2])


def _fake_cast(x: Tensor, key: str) -> tuple[Tensor, ...]:
    return _BACKENDS[key].resolve_engine(x.device).empty_cast(_BACKENDS[key], x)


def _linear_op(x: Tensor, scales: Tensor | None, *rest: Any) -> Tensor:
    tokens, dtype, bias, packed, key, rows, columns = rest
    cast = x if scales is None else Cast(x, scales, tokens, dtype)
    with compat.without_autocast():
        return _BACKENDS[key].linear(cast, tuple(packed), (rows, columns), bias).contiguous()


def _fake_linear(x: Tensor, scales: Any, tokens: int, dtype: torch.dtype, *rest: Any) -> Tensor:
    return x.new_empty(tokens, rest[-2], dtype=dtype)


def _input_grad_op(grad: Tensor, scales: Tensor | None, *rest: Any) -> Tensor:
    tokens, dtype, packed, key, rows, columns = rest
    cast = grad if scales is None else Cast(grad, scales, tokens, dtype)
    with compat.without_autocast():
        return _BACKENDS[key].input_grad(cast, tuple(packed), (rows, columns)).contiguous()


def _fake_input_grad(x: Tensor, scales: Any, tokens: int, dtype: torch.dtype, *rest: Any) -> Tensor:
    return x.new_empty(tokens, rest[-1], dtype=dtype)


def define_op(schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """Add an opaque operator to `OPS`. `custom_op` would add tens of microseconds to each call."""
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, torch.compiler.disable(real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"qrotary_bench::{name}", fake, lib=_LIBRARY)


if compat.HAS_CUSTOM_OP:
    _LIBRARY = torch.library.Library("qrotary_bench", "FRAGMENT")
    _WEIGHT = "Tensor[] packed, str key, SymInt rows, SymInt columns"
    _INPUT = "Tensor x, Tensor? scales, SymInt tokens, ScalarType dtype"
    define_op("cast(Tensor x, str key) -> (Tensor, Tensor)", _cast_op, _fake_cast)
    define_op(f"linear({_INPUT}, Tensor? bias, {_WEIGHT}) -> Tensor", _linear_op, _fake_linear)
    define_op(f"input_grad({_INPUT}, {_WEIGHT}) -> Tensor", _input_grad_op, _fake_input_grad)
    torch.compiler.allow_in_graph(compiled_linear)
