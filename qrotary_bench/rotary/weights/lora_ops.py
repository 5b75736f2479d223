"""A linear layer and its LoRA adapter as one autograd node, eager or compiled."""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qrotary_bench.backends.engines.base import Cast, QuantizedWeight, as_dtype
from qrotary_bench.backends.fp8 import E4M3
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.kernels.trial import trial_problem
from qrotary_bench.machine import compat
from qrotary_bench.rotary.weights import ops
from qrotary_bench.rotary.weights.ops import OPS, Opaque, as_matrix, backend_for, define

# The frozen op with an adapter. As one node, it adds the adapter's share in place, to the output
# and to the input's gradient. q, k and v narrow their input once, and save that one between them.

SCALE = 2  # LoRA's alpha over the rank.


def multiply_adapted(
    x: Tensor,
    weight: QuantizedWeight,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """`F.linear` in `dtype`, with `weight + SCALE * up @ down`."""
    if torch.is_grad_enabled():
        return _AdaptedLinear.apply(x, bias, down, up, weight, dtype)
    return _forward(x, bias, down, up, weight, dtype)[0]


def _forward(
    x: Tensor,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    weight: QuantizedWeight,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the input in `dtype`, and the adapter's narrow middle."""
    x = ops.narrowed(x, dtype, down)
    out = ops.product(x, weight, bias, dtype).contiguous()
    with compat.without_autocast():
        inner = as_matrix(x) @ as_dtype(down, dtype).t()
        as_matrix(out).addmm_(inner, as_dtype(up, dtype).t(), alpha=SCALE)
    return out, x, inner


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _, _, down, up, weight, _ = inputs
        ctx.backend, packed, ctx.shape, ctx.scaling = weight
        out, x, inner = _forward(*inputs)
        ctx.save_for_backward(x, inner, down, up, *packed)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (_guarded_backward if torch.is_grad_enabled() else _backward)(ctx, grad)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, inner, down, up, *packed = ctx.saved_tensors
    ops.forget()
    needs_x, needs_bias, needs_down, needs_up = ctx.needs_input_grad[:4]
    rows, dtype, x_grad = as_matrix(grad), grad.dtype, None
    with compat.without_autocast():
        inner_grad = (rows @ as_dtype(up, dtype)).mul_(SCALE)
        up_grad = (rows.t() @ inner).mul_(SCALE) if needs_up else None
        down_grad = inner_grad.t() @ as_matrix(x) if needs_down else None
        if needs_x:
            weight = QuantizedWeight(ctx.backend, tuple(packed), ctx.shape, ctx.scaling)
            x_grad = ops.input_grad(rows, weight).addmm_(inner_grad, as_dtype(down, dtype))
            x_grad = x_grad.view(x.shape)
    return x_grad, rows.sum(0) if needs_bias else None, down_grad, up_grad, None, None


_guarded_backward = once_differentiable(_backward)


# A layer with an adapter, as `torch.compile` sees it.
#
# The adapters' products are thin, so their cost is the memory that they read. Two things cut that.
# Layers that read one input, such as q, k and v, take one product with all their `down` matrices.
# And where the frozen product casts its operands to FP8 by row, the adapters read those codes, so
# that no 16-bit copy of an input or of a gradient is ever written.
#
# Dynamo takes `shared_inner` and `multiply_on_codes` whole. The stage after it runs them, and
# records only the operators.


class _Shared(NamedTuple):
    source: "weakref.ref[Tensor]"
    kind: tuple[Any, ...]
    unused: dict[int, Any]


_latest: _Shared | None = None


def reads_codes(key: str, device: torch.device) -> bool:
    """Whether the adapters of a frozen layer under that backend read FP8 codes."""
    backend: Any = backend_for(key)
    by_row = backend.runner(device).traces_casts and backend.rounding.span == "row"
    return by_row and _kernels_work(device)


def shared_inner(x: Tensor, downs: list[Tensor], place: int, dtype: torch.dtype) -> Tensor:
    """`SCALE * x @ downs[place].T`, as a matrix."""

    def make() -> Sequence[Tensor]:
        inner = x.reshape(-1, x.shape[-1]).to(dtype) @ torch.cat(downs).to(dtype).t()
        return (inner * SCALE).chunk(len(downs), dim=1)

    return _share(x, downs, place, (dtype,), make)


def multiply_on_codes(
    x: Tensor,
    key: str,
    packed: Packed,
    shape: Shape,
    bias: Tensor | None,
    downs: list[Tensor],
    place: int,
    up: Tensor,
    dtype: torch.dtype,
) -> Tensor:
    """`F.linear` in `dtype`, with the frozen weight plus `SCALE * up @ downs[place]`."""
    if x.shape[-1] != shape[1]:  # The kernels do not check bounds.
        raise RuntimeError(f"The layer takes {shape[1]} features, but its input has {x.shape[-1]}.")

    def make() -> list[tuple[Any, ...]]:
        cast = Opaque(key).cast(as_matrix(x), dtype, None)
        first, inner = _Down.apply(x, torch.cat(downs), cast)
        parts = enumerate(inner.chunk(len(downs), dim=1))
        return [(x if index != place else first, part, cast) for index, part in parts]

    weight = QuantizedWeight(Opaque(key), tuple(packed), shape)
    return _Up.apply(*_share(x, downs, place, (key, dtype), make), up, bias, weight)


def _share(
    x: Tensor,
    downs: list[Tensor],
    place: int,
    kind: tuple[Any, ...],
    make: Callable[[], Sequence[Any]],
) -> Any:
    """The first layer makes a result for each of `downs`. The others take theirs, if they are
    given the same `x`."""
    global _latest
    kind = *kind, x._version, *map(id, downs)
    if not (_latest and _latest.source() is x and _latest.kind == kind and place in _latest.unused):
        _latest = _Shared(weakref.ref(x), kind, dict(enumerate(make())))
    return _latest.unused.pop(place)


class _Down(torch.autograd.Function):
    """It also hands on `x`, for one layer: backward then adds to that layer's input gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, cast: Cast) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cast.codes, cast.scales, down)
        return x.to(cast.dtype).view_as(x), OPS.project(
            cast.codes, cast.scales, down, SCALE, cast.dtype
        )

    @staticmethod
    def backward(ctx: Any, frozen: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        (codes, scales, down), x_grad = ctx.saved_tensors, None
        if ctx.needs_input_grad[0]:
            x_grad = OPS.expand(as_matrix(frozen), grad, down, SCALE).view(frozen.shape)
        return x_grad, OPS.down_gradient(codes, scales, grad, SCALE), None


class _Up(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        inner: Tensor,
        cast: Cast,
        up: Tensor,
        bias: Any,
        weight: QuantizedWeight,
    ) -> Tensor:
        ctx.backend, packed, ctx.shape, _ = weight
        ctx.save_for_backward(inner, up, *packed)
        bias = None if bias is None else bias.detach().to(cast.dtype)
        out = ctx.backend.linear(cast, packed, ctx.shape, bias, None)
        return OPS.expand(out, inner, up.t(), 1).view(*x.shape[:-1], ctx.shape[0]).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inner, up, *packed = ctx.saved_tensors
        rows, x_grad = as_matrix(grad), None
        cast = ctx.backend.cast_grad(rows, packed, ctx.shape)
        if ctx.needs_input_grad[0]:
            x_grad = ctx.backend.input_grad(cast, packed, ctx.shape, None)
            x_grad = x_grad.view(*grad.shape[:-1], ctx.shape[1])
        # The cast took in the weight's scales, which the adapter has no part in.
        up_grad, terms = OPS.up_gradients(cast.codes, cast.scales, packed[1], inner, up)
        return (
            x_grad,
            terms.sum(0),
            None,
            up_grad,
            rows.sum(0) if ctx.needs_input_grad[4] else None,
            None,
        )


def _kernel(name: str, *arguments: Any) -> Any:
    from qrotary_bench.kernels.gpu import low_rank  # Triton may be missing.

    return getattr(low_rank, name)(*arguments)


def _empty_projection(codes: Tensor, scales: Any, factor: Tensor, alpha: int, dtype: Any) -> Tensor:
    return codes.new_empty(codes.shape[0], factor.shape[0], dtype=dtype)


def _empty_expansion(base: Any, thin: Tensor, factor: Tensor, alpha: int) -> Tensor:
    return thin.new_empty(thin.shape[0], factor.shape[1])


def _empty_down_gradient(codes: Tensor, scales: Tensor, thin: Tensor, alpha: int) -> Tensor:
    return scales.new_empty(thin.shape[1], codes.shape[1])


def _empty_up_gradients(codes: Tensor, scales: Tensor, undo: Any, thin: Tensor, up: Tensor) -> Any:
    return scales.new_empty(up.shape), thin.new_empty(
        _kernel("column_tiles", *map(int, up.shape)), *thin.shape
    )


@functools.cache
def _kernels_work(device: torch.device) -> bool:
    problem = trial_problem(functools.partial(_compare_kernels, device), "plain torch")
    if problem:
        warnings.warn(f"Adapters take a slower path, which reads no FP8: {problem}", stacklevel=2)
    return problem is None


def _compare_kernels(device: torch.device) -> list[tuple[float, float]]:
    generator, pairs = torch.Generator().manual_seed(0), []
    shapes = (1100, 528), (1100,), (528,), (528, 16), (1100, 16)
    x, scales, undo, up, thin = (torch.randn(s, generator=generator).to(device) for s in shapes)
    codes, undo = (x.to(E4M3), scales.exp()), undo.exp()
    values = codes[0].float() * codes[1][:, None]
    for dtype in (torch.bfloat16, torch.float16):
        up_grad, terms = _kernel("up_gradients", *codes, undo, thin.to(dtype), up)
        pairs += [
            (_kernel("project", *codes, up.t(), 1, dtype), values @ up),
            (_kernel("expand", x.to(dtype), thin.to(dtype), up.t(), 1), x + thin @ up.t()),
            (_kernel("down_gradient", *codes, thin.to(dtype), 1), thin.t() @ values),
            (up_grad, (values / undo).t() @ thin),
            (terms.float().sum(0), (values / undo) @ up),
        ]
    return [(((ours - exact).norm() / exact.norm()).item(), 1e-2) for ours, exact in pairs]


if compat.HAS_CUSTOM_OP:
    _CODES = "Tensor codes, Tensor scales"
    for _schema, _empty in (
        (
            f"project({_CODES}, Tensor factor, int alpha, ScalarType dtype) -> Tensor",
            _empty_projection,
        ),
        ("expand(Tensor? base, Tensor thin, Tensor factor, int alpha) -> Tensor", _empty_expansion),
        (f"down_gradient({_CODES}, Tensor thin, int alpha) -> Tensor", _empty_down_gradient),
        (
            f"up_gradients({_CODES}, Tensor undo, Tensor thin, Tensor up) -> (Tensor, Tensor)",
            _empty_up_gradients,
        ),
    ):
        define(_schema, functools.partial(_kernel, _schema.partition("(")[0]), _empty)
    torch.compiler.allow_in_graph(shared_inner)
    torch.compiler.allow_in_graph(multiply_on_codes)
    torch.compiler.assume_constant_result(reads_codes)
