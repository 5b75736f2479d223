"""torch's FP8 GEMM, given the sizes, layouts and dtypes that CUDA insists on."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.fp8.cast import E4M3
from qrotary_bench.backends.padding import cropped, padded
from qrotary_bench.kernels.trial import trial_problem
from qrotary_bench.machine import compat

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
