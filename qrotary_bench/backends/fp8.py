"""FP8 in plain torch: scaled casts, each vendor's rule for the scale, amax history and the GEMM."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.packed import amax, cropped, padded
from qrotary_bench.kernels.trial import trial_problem
from qrotary_bench.machine import compat

# Scaled FP8 casts in plain torch, and each vendor's rule for the scale.

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2

# (amax, the format's largest value, the scale to keep if amax is unusable) -> scale
ScaleRule = Callable[[Tensor, float, Tensor | float], Tensor]


def msamp_scale(amax: Tensor, largest: float, old: Tensor | float = 1.0) -> Tensor:
    """MS-AMP's power of two, through an fp32 `log2` as it does, so boundaries fall alike.

    MS-AMP's scale is infinite for an amax near 1e-38; this one stops at 2^127.
    """
    exponent = torch.log2(largest / amax).floor().clamp(max=127)
    return torch.where(_usable(amax), torch.exp2(exponent), old)


def te_scale(amax: Tensor, largest: float, old: Tensor | float = 1.0) -> Tensor:
    """Transformer Engine's: whatever maps amax onto the largest value."""
    # `float / Tensor` multiplies by a reciprocal, which rounds otherwise than a division.
    exact = torch.full_like(amax, largest) / amax
    return torch.where(_usable(amax), exact.clamp(max=torch.finfo(torch.float32).max), old)


def te_block_scale(amax: Tensor, largest: float, old: Tensor | float = 1.0) -> Tensor:
    """Transformer Engine's block scale: the same with its mantissa cleared."""
    return (te_scale(amax, largest, old).view(torch.int32) & 0x7F800000).view(torch.float32)


def encode(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Saturating cast of `x * scale`. Without the clamp torch overflows to NaN or infinity."""
    largest = torch.finfo(dtype).max
    return (x.float() * scale).clamp_(-largest, largest).to(dtype)


def rounded(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`x` as it reads after the cast, in fp32."""
    return encode(x, scale, dtype).float().mul_(scale.reciprocal())


def _usable(amax: Tensor) -> Tensor:
    return (amax > 0) & amax.isfinite()


# Where the scale of an input or a gradient comes from: the tensor itself, or past steps.


def current_scale(x: Tensor, rule: ScaleRule, dtype: torch.dtype) -> Tensor:
    largest = amax(x)
    return tainted(rule(largest, torch.finfo(dtype).max, 1.0), largest)


def tainted(scale: Tensor, largest: Tensor) -> Tensor:
    """NaN where the tensor was not finite. A saturating cast would hide that from a GradScaler."""
    return scale + (largest - largest)


class AmaxWindow:
    """The largest magnitudes of the last `length` optimizer steps, and the scale they give.

    A cast only raises this step's slot, so recomputing a forward changes nothing. With `warm_up`
    (MS-AMP) scales are taken just in time until the window is full; without, they start at 1.
    Nothing here waits for the device.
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
        self.move_to(x.device)
        largest = amax(x)
        if self.recording:
            self.history[0] = torch.maximum(self.history[0], largest)
        scale = self.scale
        if self.warm_up:
            current = self.rule(largest, torch.finfo(self.dtype).max, scale)
            scale = torch.where(self.steps < len(self.history), current, scale)
        return tainted(scale, largest)

    def advance(self) -> None:
        advance_together([self])

    def tensors(self) -> list[Tensor]:
        return [self.history, self.scale, self.steps]

    def load(self, tensors: list[Tensor]) -> None:
        self.history, self.scale, self.steps = (tensor.clone() for tensor in tensors)


class Scaling(NamedTuple):
    """One layer's windows."""

    input: AmaxWindow
    grad: AmaxWindow


def advance_together(windows: Iterable[AmaxWindow]) -> None:
    """End an optimizer step, in as many ops for all the windows of one kind as for one."""
    kinds = collections.defaultdict(list)
    for window in windows:
        kinds[window.rule, window.dtype, len(window.history), window.history.device].append(window)
    for alike in kinds.values():
        _advance(alike)


def _advance(windows: Sequence[AmaxWindow]) -> None:
    """A layer that backward did not reach keeps its window as it is."""
    held = [list(tensors) for tensors in zip(*(w.tensors() for w in windows), strict=True)]
    history, scale, steps = map(torch.stack, held)
    seen, finite = history[:, 0] != 0, history[:, 0].isfinite()
    history.nan_to_num_(nan=0.0, posinf=0.0)
    wanted = windows[0].rule(history.amax(1), torch.finfo(windows[0].dtype).max, scale)
    history = torch.where(seen.unsqueeze(1), history.roll(1, 1), history)
    history[:, 0] = 0
    advanced = history, torch.where(seen, wanted, scale), (steps + seen) * finite
    # Copies: as views, the windows of an idle layer would keep each step's stack alive.
    for tensors, rows in zip(held, advanced, strict=True):
        torch._foreach_copy_(tensors, rows.unbind())


# torch's FP8 GEMM, given the sizes, layouts and dtypes that CUDA insists on.

ROW_SCALES = (
    "Row scales are fused into the GEMM for widths in sixteens: in bf16, and in fp16 and fp32 if "
    "torch has that on this GPU. Otherwise they take extra passes, which the time includes."
)


def matmul(
    a: Tensor,
    a_inverse: Tensor,
    b: Tensor,
    b_inverse: Tensor,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    *,
    fast_sums: bool = False,
) -> Tensor:
    """`(a * a_inverse) @ (b * b_inverse).T + bias`. Both factors are scalars, or both are by row.

    CUDA wants the first operand row-major, the second column-major, and the sizes of the second in
    sixteens. `fast_sums` is the less exact accumulator that the vendors use in forward.
    """
    left, right, (tokens, outputs) = _padded(a, 1), _padded(b, 16), (a.shape[0], b.shape[0])
    by_row, whole = b_inverse.dim() > 0, right.shape[0] == outputs
    narrow = dtype.itemsize == 2
    out_dtype = dtype if narrow else torch.float32
    if by_row and not (whole and _scales_rows(a.device, out_dtype)):
        one = ones((), a.device)
        out = matmul(left, one, right, one, torch.float32, fast_sums=fast_sums)
        out = cropped(out, tokens, outputs).mul_(a_inverse.view(-1, 1)).mul_(b_inverse)
        return (out if bias is None else out.add_(bias)).to(dtype)
    if by_row:
        a_inverse, b_inverse = a_inverse.view(-1, 1), b_inverse.view(1, -1)
    options: dict[str, Any] = {"out_dtype": out_dtype, "use_fast_accum": fast_sums}
    if narrow and whole:  # CUDA adds a bias only to a 16-bit result.
        return torch._scaled_mm(left, right.t(), a_inverse, b_inverse, bias, **options)
    out = torch._scaled_mm(left, right.t(), a_inverse, b_inverse, **options)
    out = cropped(out, tokens, outputs).to(dtype)
    return out if bias is None else out.add_(bias)


@functools.cache
def ones(shape: tuple[int, ...], device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.ones(shape, dtype=torch.float32, device=device)


def _scales_rows(device: torch.device, dtype: torch.dtype) -> bool:
    """Every GPU scales rows into bf16. The rest depends on torch, cuBLAS and the GPU together."""
    if device.type == "cpu" and not compat.HAS_CPU_ROW_SCALES:
        return False
    return dtype == torch.bfloat16 or _passes_trial(device, dtype)


@functools.cache
def _passes_trial(device: torch.device, dtype: torch.dtype) -> bool:
    return trial_problem(functools.partial(_row_scale_errors, device, dtype), "float64") is None


def _row_scale_errors(device: torch.device, dtype: torch.dtype) -> list[tuple[float, float]]:
    """Each form of the call that `matmul` makes, with a tolerance that bf16's rounding exceeds."""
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


def _padded(codes: Tensor, row_multiple: int) -> Tensor:
    rows, columns = codes.shape
    if rows % row_multiple == columns % 16 == 0 and codes.stride() == (columns, 1):
        return codes
    return padded(codes.view(torch.uint8), row_multiple, 16).view(codes.dtype)
