"""torch's FP8 GEMM, given the sizes, layouts and dtypes that CUDA insists on."""

import functools
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.padding import cropped, padded
from qrotary_bench.machine import compat

ROW_SCALES = (
    "Row scales are fused into the GEMM in bf16, for widths in sixteens. Otherwise they take "
    "extra passes, which the time includes."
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
    if by_row and not (whole and _scales_rows(a.device, dtype)):
        one = ones((), a.device)
        out = matmul(left, one, right, one, torch.float32, fast_sums=fast_sums)
        out = cropped(out, tokens, outputs).mul_(a_inverse.view(-1, 1)).mul_(b_inverse)
        return (out if bias is None else out.add_(bias)).to(dtype)
    if by_row:
        a_inverse, b_inverse = a_inverse.view(-1, 1), b_inverse.view(1, -1)
    narrow = dtype.itemsize == 2
    options: dict[str, Any] = {
        "out_dtype": dtype if narrow else torch.float32,
        "use_fast_accum": fast_sums,
    }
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
    """Some GPUs scale rows only into bf16."""
    return dtype == torch.bfloat16 and (device.type != "cpu" or compat.HAS_CPU_ROW_SCALES)


def _padded(codes: Tensor, row_multiple: int) -> Tensor:
    rows, columns = codes.shape
    if rows % row_multiple == columns % 16 == 0 and codes.stride() == (columns, 1):
        return codes
    return padded(codes.view(torch.uint8), row_multiple, 16).view(codes.dtype)
