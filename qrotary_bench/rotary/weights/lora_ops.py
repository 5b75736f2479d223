"""A frozen linear layer with its LoRA adapter, eager or compiled.

Eagerly the two are one autograd node, which adds the adapter's term in place to the output and to
the input's gradient. q, k and v downcast their input once, and save that one copy.

The adapters' matmuls are thin, so they cost the memory that they read. Compiled, two things cut
that. Layers that read one input take one matmul with all their `down` matrices. And where the
frozen matmul casts its operands to FP8 by row, the adapters read those codes, so that no 16-bit
copy of an input or a gradient is ever written. Dynamo keeps `shared_down` and `adapted_fp8_linear`
as single calls, of which AOTAutograd traces the operators.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from qrotary_bench.backends.engines.base import Cast, QuantizedWeight, as_dtype
from qrotary_bench.backends.engines.triton import fp8_granularity
from qrotary_bench.backends.fp8 import E4M3
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.kernels.trial import self_check_failure
from qrotary_bench.machine import compat
from qrotary_bench.rotary.weights import ops
from qrotary_bench.rotary.weights.ops import OPS, OpaqueOps, Weight, as_matrix


def adapted_linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    """Compute `F.linear` in `dtype`, with `weight + scale * up @ down`."""
    if torch.is_grad_enabled():
        return _AdaptedLinear.apply(x, bias, down, up, weight, scale, dtype)
    return _forward(x, bias, down, up, weight, scale, dtype)[0]


def _forward(
    x: Tensor,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    weight: Weight,
    scale: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, the input in `dtype`, and the low-rank activation `x @ down.T`."""
    x = ops.downcast(x, dtype, down)
    out = ops.linear_no_grad(x, weight, bias, dtype).contiguous()
    with compat.without_autocast():
        inner = as_matrix(x) @ as_dtype(down, dtype).t()
        as_matrix(out).addmm_(inner, as_dtype(up, dtype).t(), alpha=scale)
    return out, x, inner


class _AdaptedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _, _, down, up, weight, ctx.scale, _ = inputs
        ctx.backend, ctx.shape, ctx.scaling = weight.backend, weight.shape, weight.scaling
        out, x, inner = _forward(*inputs)
        ctx.save_for_backward(x, inner, down, up, *weight.packed)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return (_guarded_backward if torch.is_grad_enabled() else _backward)(ctx, grad)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, inner, down, up, *packed = ctx.saved_tensors
    ops.clear_cast_cache()
    needs_x, needs_bias, needs_down, needs_up = ctx.needs_input_grad[:4]
    rows, dtype, x_grad = as_matrix(grad), grad.dtype, None
    with compat.without_autocast():
        inner_grad = (rows @ as_dtype(up, dtype)).mul_(ctx.scale)
        up_grad = (rows.t() @ inner).mul_(ctx.scale) if needs_up else None
        down_grad = inner_grad.t() @ as_matrix(x) if needs_down else None
        if needs_x:
            weight = QuantizedWeight(ctx.backend, tuple(packed), ctx.shape, ctx.scaling)
            x_grad = ops.input_grad(rows, weight).addmm_(inner_grad, as_dtype(down, dtype))
            x_grad = x_grad.view(x.shape)
    return x_grad, rows.sum(0) if needs_bias else None, down_grad, up_grad, None, None, None


_guarded_backward = once_differentiable(_backward)


class _SharedResults(NamedTuple):
    source: "weakref.ref[Tensor]"
    key: tuple[object, ...]
    unused: dict[int, Any]  # By the adapter's index among its siblings.


_latest: _SharedResults | None = None


def reads_fp8_codes(key: str, device: torch.device) -> bool:
    """Return whether the compiled adapters of a frozen layer under that backend read FP8 codes."""
    backend = ops.backend_for(key)
    by_row = backend.resolve_engine(device).traces_casts and fp8_granularity(backend) == "row"
    return by_row and _kernels_work(device)


def shared_down(
    x: Tensor, downs: list[Tensor], index: int, scale: float, dtype: torch.dtype
) -> Tensor:
    """Compute `scale * x @ downs[index].T`, as a matrix."""

    def compute() -> Sequence[Tensor]:
        inner = x.reshape(-1, x.shape[-1]).to(dtype) @ torch.cat(downs).to(dtype).t()
        return (inner * scale).chunk(len(downs), dim=1)

    return _share_results(x, downs, index, (dtype,), compute)


def adapted_fp8_linear(
    x: Tensor,
    key: str,
    packed: Packed,
    shape: Shape,
    bias: Tensor | None,
    downs: list[Tensor],
    index: int,
    up: Tensor,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    """Compute `F.linear` in `dtype`, with the frozen weight plus `scale * up @ downs[index]`."""
    if x.shape[-1] != shape[1]:  # The kernels do not check bounds.
        raise RuntimeError(f"The layer takes {shape[1]} features, but its input has {x.shape[-1]}.")

    def compute() -> list[tuple[Any, ...]]:
        cast = OpaqueOps(key).cast(as_matrix(x), dtype, None)
        first, inner = _Down.apply(x, torch.cat(downs), cast, scale)
        parts = enumerate(inner.chunk(len(downs), dim=1))
        return [(x if i != index else first, part, cast) for i, part in parts]

    weight = QuantizedWeight(OpaqueOps(key), tuple(packed), shape)
    return _Up.apply(*_share_results(x, downs, index, (key, dtype), compute), up, bias, weight)


def _share_results(
    x: Tensor,
    downs: list[Tensor],
    index: int,
    key: tuple[object, ...],
    compute: Callable[[], Sequence[Any]],
) -> Any:
    """Return one adapter's result. The first layer to see `x` computes those of all `downs`."""
    global _latest
    key = *key, x._version, *map(id, downs)
    if not (_latest and _latest.source() is x and _latest.key == key and index in _latest.unused):
        _latest = _SharedResults(weakref.ref(x), key, dict(enumerate(compute())))
    return _latest.unused.pop(index)


class _Down(torch.autograd.Function):
    """Projects FP8 codes down. It passes `x` on to one layer, to add to its input gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, down: Tensor, cast: Cast, scale: float
    ) -> tuple[Tensor, Tensor]:
        ctx.scale = scale
        ctx.save_for_backward(cast.codes, cast.scales, down)
        passed_on = x.to(cast.dtype).view_as(x)
        return passed_on, OPS.project(cast.codes, cast.scales, down, scale, cast.dtype)

    @staticmethod
    def backward(ctx: Any, frozen_grad: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        (codes, scales, down), x_grad = ctx.saved_tensors, None
        if ctx.needs_input_grad[0]:
            x_grad = OPS.expand(as_matrix(frozen_grad), grad, down, ctx.scale)
            x_grad = x_grad.view(frozen_grad.shape)
        return x_grad, OPS.down_gradient(codes, scales, grad, ctx.scale), None, None


class _Up(torch.autograd.Function):
    """Computes the frozen matmul, and adds the adapter's up projection to it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, inner: Tensor, cast: Cast, up: Tensor, bias: Any, weight: Weight
    ) -> Tensor:
        ctx.backend, packed, ctx.shape = weight.backend, weight.packed, weight.shape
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
        # The cast includes the weight's row scales, which the adapter's gradients must not.
        up_grad, terms = OPS.up_gradients(cast.codes, cast.scales, packed[1], inner, up)
        inner_grad, bias_grad = terms.sum(0), rows.sum(0) if ctx.needs_input_grad[4] else None
        return x_grad, inner_grad, None, up_grad, bias_grad, None


def _kernel(name: str, *arguments: Any) -> Any:
    from qrotary_bench.kernels.gpu import low_rank  # Triton may be missing.

    return getattr(low_rank, name)(*arguments)


def _define(signature: str, fake: Callable[..., Any], returns: str = "Tensor") -> None:
    """Register the Triton kernel of that name as an opaque operator."""
    real = functools.partial(_kernel, signature.partition("(")[0])
    ops.define_op(f"{signature} -> {returns}", real, fake)


def _fake_project(codes: Tensor, scales: Any, factor: Tensor, alpha: float, dtype: Any) -> Tensor:
    return codes.new_empty(codes.shape[0], factor.shape[0], dtype=dtype)


def _fake_expand(base: Any, thin: Tensor, factor: Tensor, alpha: float) -> Tensor:
    return thin.new_empty(thin.shape[0], factor.shape[1])


def _fake_down(codes: Tensor, scales: Tensor, thin: Tensor, alpha: float) -> Tensor:
    return scales.new_empty(thin.shape[1], codes.shape[1])


def _fake_up(codes: Tensor, scales: Tensor, undo: Any, thin: Tensor, up: Tensor) -> Any:
    tiles = _kernel("column_tiles", *map(int, up.shape))
    return scales.new_empty(up.shape), thin.new_empty(tiles, *thin.shape)


@functools.cache
def _kernels_work(device: torch.device) -> bool:
    reason = self_check_failure(functools.partial(_compare_kernels, device), "plain torch")
    if reason:
        warnings.warn(f"LoRA adapters take a slower path, without FP8: {reason}", stacklevel=2)
    return reason is None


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
    _define(f"project({_CODES}, Tensor factor, float alpha, ScalarType dtype)", _fake_project)
    _define("expand(Tensor? base, Tensor thin, Tensor factor, float alpha)", _fake_expand)
    _define(f"down_gradient({_CODES}, Tensor thin, float alpha)", _fake_down)
    _UP_GRADIENTS = f"up_gradients({_CODES}, Tensor undo, Tensor thin, Tensor up)"
    _define(_UP_GRADIENTS, _fake_up, returns="(Tensor, Tensor)")
    torch.compiler.allow_in_graph(shared_down)
    torch.compiler.allow_in_graph(adapted_fp8_linear)
    torch.compiler.assume_constant_result(reads_fp8_codes)
