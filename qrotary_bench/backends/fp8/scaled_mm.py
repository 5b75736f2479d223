"""The `scaled-mm` engine: torch's own FP8 GEMM, with neither vendor's library."""

import torch
from torch import Tensor

from qrotary_bench.backends.fp8.cast import E4M3, E5M2, encode
from qrotary_bench.backends.padding import cropped, padded


def linear(x: Tensor, scale: Tensor, codes: Tensor, inverse: Tensor) -> Tensor:
    return matmul(encode(x, scale, E4M3), scale.reciprocal(), codes.view(E4M3), inverse, x.dtype)


def input_grad(grad: Tensor, scale: Tensor, codes: Tensor, inverse: Tensor) -> Tensor:
    # The transposed copy lives for this call alone; keeping it would double the weight's bytes.
    cast = encode(grad, scale, E5M2)
    return matmul(cast, scale.reciprocal(), codes.t().view(E4M3), inverse, grad.dtype)


def matmul(
    a: Tensor, a_inverse: Tensor, b: Tensor, b_inverse: Tensor, dtype: torch.dtype
) -> Tensor:
    """`(a * a_inverse) @ (b * b_inverse).T`.

    CUDA wants the first operand row-major, the second column-major, and sizes in sixteens.
    """
    left = padded(a.view(torch.uint8), 16, 16).view(a.dtype)
    right = padded(b.view(torch.uint8), 16, 16).view(b.dtype)
    out_dtype = torch.float32 if dtype == torch.float64 else dtype
    out = torch._scaled_mm(left, right.t(), a_inverse, b_inverse, out_dtype=out_dtype)
    return cropped(out, a.shape[0], b.shape[0]).to(dtype)
