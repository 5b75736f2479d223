"""The frozen op as `torch.compile` sees it.

Given an unpacking and a matmul, the compiler would save the unpacked weight for backward. So it
gets three opaque operators. The cast is one of its own, for layers to share as they do eagerly.
An operator's arguments must be plain, so a backend travels as a key.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.engines.base import Cast, Matrix
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.machine import compat
from qrotary_bench.rotary.weights import frozen_op

_BACKENDS: dict[str, Backend] = {}
_OPS = torch.ops.qrotary_bench


def key_for(backend: Backend) -> str:
    """Equal backends share a key, so that all blocks share one compiled graph."""
    key = repr(backend)
    known = _BACKENDS.setdefault(key, backend)
    if known is not backend and known != backend:
        key = f"{key}@{id(backend)}"
        _BACKENDS[key] = backend
    return key


def multiply(
    x: Tensor, key: str, packed: Packed, shape: Shape, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Dynamo takes this call whole. The stage after it runs it, and records only the operators."""
    return frozen_op.multiply(x, Matrix(_Opaque(key), tuple(packed), shape), bias, dtype)


class _Opaque(NamedTuple):
    """Stands for the backend."""

    key: str

    def cast(self, x: Tensor, dtype: torch.dtype, scaling: None) -> Tensor | Cast:
        if not _BACKENDS[self.key].runner(x.device).makes_casts:
            return x.to(dtype)
        # The compiler folds the narrowing into whatever makes `x`, which halves what is read.
        codes, scales = _OPS.cast(x.to(dtype), self.key)
        return Cast(codes, scales, x.shape[0], dtype)

    def linear(self, x: Any, packed: Packed, shape: Shape, bias: Any, scaling: None) -> Tensor:
        parts = x if isinstance(x, Cast) else (x, None, x.shape[0], x.dtype)
        return _OPS.linear(*parts, bias, list(packed), self.key, *shape)

    def input_grad(self, grad: Tensor, packed: Packed, shape: Shape, scaling: None) -> Tensor:
        return _OPS.input_grad(grad, list(packed), self.key, *shape)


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


def _input_grad(grad: Tensor, packed: list[Tensor], key: str, rows: int, columns: int) -> Tensor:
    with compat.without_autocast():
        return _BACKENDS[key].input_grad(grad, tuple(packed), (rows, columns)).contiguous()


def _empty_input_grad(grad: Tensor, *rest: Any) -> Tensor:
    return grad.new_empty(grad.shape[0], rest[-1])


if compat.HAS_CUSTOM_OP:
    _WEIGHT = "Tensor[] packed, str key, SymInt rows, SymInt columns"
    _INPUT = "Tensor x, Tensor? scales, SymInt tokens, ScalarType dtype, Tensor? bias"
    # `torch.library.custom_op` would add tens of microseconds of Python to each call.
    _LIBRARY = torch.library.Library("qrotary_bench", "DEF")
    for _schema, _real, _empty in (
        ("cast(Tensor x, str key) -> (Tensor, Tensor)", _cast, _empty_cast),
        (f"linear({_INPUT}, {_WEIGHT}) -> Tensor", _linear, _empty_linear),
        (f"input_grad(Tensor grad, {_WEIGHT}) -> Tensor", _input_grad, _empty_input_grad),
    ):
        _name = _LIBRARY.define(_schema)
        _LIBRARY.impl(_name, torch.compiler.disable(_real), "CompositeExplicitAutograd")
        torch.library.register_fake(f"qrotary_bench::{_name}", _empty, lib=_LIBRARY)
    torch.compiler.allow_in_graph(multiply)
