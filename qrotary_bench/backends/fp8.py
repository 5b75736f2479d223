"""FP8 in plain torch: each vendor's scale rule, amax history, the quantizer and the GEMM."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.packed import crop, pad
from qrotary_bench.kernels.coded import amax, expand_grid, group_amax
from qrotary_bench.kernels.trial import self_check_failure
from qrotary_bench.machine import compat

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
FP8_BLOCK = 128

# (amax, the dtype's largest value, the scale to keep if amax is 0 or not finite) -> scale
ScaleRule = Callable[[Tensor, float, Tensor | float], Tensor]


def msamp_scale(amax: Tensor, largest: float, old: Tensor | float = 1.0) -> Tensor:
    """Return MS-AMP's power-of-two scale, by an fp32 `log2` like its own, so boundaries agree.

    MS-AMP's scale is infinite for an amax near 1e-38; this one stops at 2^127.
    """
    exponent = torch.log2(largest / amax).floor().clamp(max=127)
    return torch.where(_is_usable(amax), torch.exp2(exponent), old)


def te_scale(amax: Tensor, largest: float, old: Tensor | float = 1.0) -> Tensor:
    """Return Transformer Engine's scale, which maps amax exactly onto the largest value."""
    # `float / Tensor` multiplies by a reciprocal, which rounds differently from a division.
    exact = torch.full_like(amax, largest) / amax
    return torch.where(_is_usable(amax), exact.clamp(max=torch.finfo(torch.float32).max), old)


def te_block_scale(amax: Tensor, largest: float, old: Tensor | float = 1.0) -> Tensor:
    """Return Transformer Engine's block scale: `te_scale` rounded down to a power of two."""
    return (te_scale(amax, largest, old).view(torch.int32) & 0x7F800000).view(torch.float32)


def _is_usable(amax: Tensor) -> Tensor:
    return (amax > 0) & amax.isfinite()


def compute_scale(amax: Tensor, rule: ScaleRule, dtype: torch.dtype) -> Tensor:
    """Return the scale for values with that amax, or NaN if they are not finite."""
    return flag_overflow(rule(amax, torch.finfo(dtype).max, 1.0), amax)


def flag_overflow(scale: Tensor, amax: Tensor) -> Tensor:
    """Make `scale` NaN where `amax` is not finite, or saturation would hide it from GradScaler."""
    return scale + (amax - amax)


def saturating_cast(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast `x * scale` with saturation. Without the clamp, torch overflows to NaN or infinity."""
    largest = torch.finfo(dtype).max
    return (x.float() * scale).clamp_(-largest, largest).to(dtype)


class AmaxWindow:
    """The amax of each of the last `length` optimizer steps, and the delayed scale that they give.

    A cast only raises this step's entry, so recomputing a forward changes nothing. With `warm_up`
    (MS-AMP) scales come from the current tensor until the window is full; without, they start at
    1. Nothing here synchronizes with the device.
    """

    def __init__(self, rule: ScaleRule, dtype: torch.dtype, length: int, warm_up: bool) -> None:
        self.rule, self.dtype, self.warm_up = rule, dtype, warm_up
        self.history = torch.zeros(length, dtype=torch.float32)
        self.scale = torch.ones((), dtype=torch.float32)
        self.steps = torch.zeros((), dtype=torch.int32)
        self.recording = True

    def move_to(self, device: torch.device) -> None:
        if self.history.device != device:
            with torch.inference_mode(False):
                self.load([tensor.to(device) for tensor in self.tensors()])

    def scale_for(self, x: Tensor) -> Tensor:
        """Record the amax of `x`, and return the scale to cast it with."""
        self.move_to(x.device)
        largest = amax(x)
        if self.recording:
            self.history[0] = torch.maximum(self.history[0], largest)
        scale = self.scale
        if self.warm_up:
            current = self.rule(largest, torch.finfo(self.dtype).max, scale)
            scale = torch.where(self.steps < len(self.history), current, scale)
        return flag_overflow(scale, largest)

    def advance(self) -> None:
        advance_together([self])

    def tensors(self) -> list[Tensor]:
        return [self.history, self.scale, self.steps]

    def load(self, tensors: list[Tensor]) -> None:
        self.history, self.scale, self.steps = (tensor.clone() for tensor in tensors)


class DelayedScaling(NamedTuple):
    """One layer's amax windows."""

    input: AmaxWindow
    grad: AmaxWindow


def advance_together(windows: Iterable[AmaxWindow]) -> None:
    """End an optimizer step, in as many ops for all the windows of one kind as for one."""
    kinds = collections.defaultdict(list)
    for window in windows:
        kinds[window.rule, window.dtype, len(window.history), window.history.device].append(window)
    for group in kinds.values():
        _advance(group)


def _advance(windows: Sequence[AmaxWindow]) -> None:
    """Shift the windows by a step, except those that saw no tensor in it."""
    fields = [list(tensors) for tensors in zip(*(w.tensors() for w in windows), strict=True)]
    history, scale, steps = map(torch.stack, fields)
    seen, finite = history[:, 0] != 0, history[:, 0].isfinite()
    history.nan_to_num_(nan=0.0, posinf=0.0)
    new_scale = windows[0].rule(history.amax(1), torch.finfo(windows[0].dtype).max, scale)
    history = torch.where(seen.unsqueeze(1), history.roll(1, 1), history)
    history[:, 0] = 0
    advanced = history, torch.where(seen, new_scale, scale), (steps + seen) * finite
    # Copies: as views, the windows of an idle layer would keep each step's stack alive.
    for tensors, rows in zip(fields, advanced, strict=True):
        torch._foreach_copy_(tensors, rows.unbind())


@dataclasses.dataclass(frozen=True)
class Fp8Quantizer:
    """Quantizes activations to E4M3, and gradients to `grad_dtype`.

    The weight's scales have the same granularity. Per row, they lie along the axis that backward
    sums over, so they are multiplied into the gradient before it is quantized.
    """

    rule: ScaleRule
    granularity: Literal["tensor", "row", "block"]
    grad_dtype: torch.dtype = E5M2

    @property
    def is_per_token(self) -> bool:
        return self.granularity != "tensor"

    def scale(self, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None = None) -> Tensor:
        """Return the factors that bring `x` into the range of `dtype`, to broadcast over it."""
        if self.granularity == "tensor":
            return window.scale_for(x) if window else compute_scale(amax(x), self.rule, dtype)
        group_size = x.shape[1] if self.granularity == "row" else FP8_BLOCK
        largest = group_amax(x, 1, group_size)
        grid = compute_scale(largest, self.rule, dtype)
        return expand_grid(grid, (len(x), x.shape[1]), 1, group_size)

    def cast(self, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the codes, and the inverse scale of each row or of the tensor, as a vector.

        The compiler fuses these few operations with whatever computes `x`.
        """
        largest = x.abs().amax(1, keepdim=True).float()
        largest = largest if self.granularity == "row" else largest.amax(0, keepdim=True)
        scale = compute_scale(largest, self.rule, dtype)
        return saturating_cast(x, scale, dtype), scale.reciprocal().view(-1)

    def fake_quantize(
        self, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None = None
    ) -> Tensor:
        """Quantize `x` to `dtype`, and dequantize it to fp32."""
        scale = self.scale(x, dtype, window)
        return saturating_cast(x, scale, dtype).float().mul_(scale.reciprocal())


def matmul(
    a: Tensor,
    a_inverse: Tensor,
    b: Tensor,
    b_inverse: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    *,
    fast_accum: bool = False,
) -> Tensor:
    """Compute `(a * a_inverse) @ (b * b_inverse).T + bias` with torch's FP8 GEMM.

    Both inverse scales are scalars, or both are per row. CUDA wants the first operand row-major,
    and the second column-major with sizes that are multiples of 16. `fast_accum` is the less exact
    accumulator that the vendors use in forward.
    """
    left, right, (tokens, outputs) = _pad_codes(a, 1), _pad_codes(b, 16), (a.shape[0], b.shape[0])
    by_row, unpadded = b_inverse.dim() > 0, right.shape[0] == outputs
    is_16_bit = dtype.itemsize == 2
    out_dtype = dtype if is_16_bit else torch.float32

    def multiply(left_inverse: Tensor, right_inverse: Tensor) -> Tensor:
        operands = left, right.t(), left_inverse, right_inverse
        options: dict[str, Any] = {"out_dtype": out_dtype, "use_fast_accum": fast_accum}
        if is_16_bit and unpadded:  # CUDA adds a bias only to a 16-bit result.
            return torch._scaled_mm(*operands, bias, **options)
        out = crop(torch._scaled_mm(*operands, **options), tokens, outputs).to(dtype)
        return out if bias is None else out.add_(bias)

    if not by_row:
        return multiply(a_inverse, b_inverse)
    if unpadded and _fuses_row_scales(a.device, out_dtype):
        try:
            return multiply(a_inverse.view(-1, 1), b_inverse.view(1, -1))
        except RuntimeError as error:  # cuBLAS has no kernel with row scales for some shapes.
            if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(error):
                raise
    one = cached_ones((), a.device)
    out = matmul(left, one, right, one, torch.float32, fast_accum=fast_accum)
    out = crop(out, tokens, outputs).mul_(a_inverse.view(-1, 1)).mul_(b_inverse)
    return (out if bias is None else out.add_(bias)).to(dtype)


@functools.cache
def cached_ones(shape: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(shape, dtype=torch.float32, device=device)


def _fuses_row_scales(device: torch.device, dtype: torch.dtype) -> bool:
    # Every GPU can for a bf16 result. The rest depends on torch, cuBLAS and the GPU together.
    if device.type == "cpu" and not compat.HAS_CPU_ROW_SCALES:
        return False
    return dtype == torch.bfloat16 or _passes_self_check(device, dtype)


@functools.cache
def _passes_self_check(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        self_check_failure(functools.partial(_row_scale_errors, device, dtype), "float64") is None
    )


def _row_scale_errors(device: torch.device, dtype: torch.dtype) -> list[tuple[float, float]]:
    """Try each form of call that `matmul` makes, with a tolerance that bf16's rounding exceeds."""
    generator = torch.Generator()

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=generator, device="cpu").float()

    # These sums are exact in the fast accumulator too, and overflow fp16 until they are scaled.
    a, b = integers(-8, 9, 37, 32) * 32, integers(-8, 9, 48, 32) * 32
    a_inverse, b_inverse = integers(1, 99, 37, 1) / 9999, integers(1, 99, 1, 48) / 9999
    product, bias = a.double() @ b.double().t() * a_inverse * b_inverse, integers(-3, 4, 48)
    left, right = a.to(E4M3).to(device), b.to(E4M3).to(device).t()
    operands = left, right, a_inverse.to(device), b_inverse.to(device)
    cases: list[tuple[Tensor | None, Tensor]] = [(None, product)]
    if dtype.itemsize == 2:
        cases.append((bias.to(device, dtype), product + bias))
    errors = []
    for (added, exact), fast in itertools.product(cases, (False, True)):
        out = torch._scaled_mm(*operands, added, out_dtype=dtype, use_fast_accum=fast)
        error = (out.cpu().double() - exact).norm() / exact.norm()
        errors.append((error.item(), max(torch.finfo(dtype).eps, 1e-5)))
    return errors


def _pad_codes(codes: Tensor, row_multiple: int) -> Tensor:
    rows, columns = codes.shape
    if rows % row_multiple == columns % 16 == 0 and codes.stride() == (columns, 1):
        return codes
    return pad(codes.view(torch.uint8), row_multiple, 16).view(codes.dtype)
