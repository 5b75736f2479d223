"""The frozen op as `torch.compile` sees it.

Given an unpacking and a matmul, the compiler would save the unpacked weight for backward. So it
gets the two products as opaque operators. The casts are apart from them, for layers to share as
they do eagerly: FP8's in plain torch, which fuses into the norms and activations, and the others'
as one more operator. An operator's arguments must be plain, so a backend travels as a key.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.engines.base import Cast, Matrix
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.machine import compat
from qrotary_bench.rotary.weights import frozen_op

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


def multiply(
    x: Tensor, key: str, packed: Packed, shape: Shape, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Dynamo takes this call whole. The stage after it runs it, and records only the operators."""
    return frozen_op.multiply(x, Matrix(Opaque(key), tuple(packed), shape), bias, dtype)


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
        weight = Matrix(_BACKENDS[self.key], packed, shape)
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
    torch.compiler.allow_in_graph(multiply)
