"""oneDNN's integer GEMM, by whichever of torch's two routes is fast and exact on this CPU."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qrotary_bench.machine import compat


class IntegerGemm(NamedTuple):
    multiply: Callable[[Tensor, Tensor], Tensor]  # int8 (M, K) @ int8 (K, N) -> int32 or fp32
    levels: int  # The largest activation that it multiplies exactly.


@functools.cache
def integer_gemm() -> IntegerGemm | None:
    """None if this CPU or this build of torch has no fast route.

    Without VNNI, x86 adds pairs of products in 16 bits, which saturates at 8-bit activations and
    not at 7-bit ones. So each route must first get the worst case right.
    """
    routes = [IntegerGemm(_qlinear, 63)] if compat.onednn_op("qlinear_pointwise") else []
    if compat.has_fast_cpu_int_mm():
        routes.insert(0, IntegerGemm(torch._int_mm, 127))
    return next(filter(_is_exact, routes), None)


def _qlinear(a: Tensor, b: Tensor) -> Tensor:
    from qrotary_bench.kernels.cpu.int8_rows import transposed

    # Copied on each call: keeping oneDNN's tensor for both directions costs 2 bytes a weight.
    # The operator takes this plain layout, so `qlinear_prepack` would only add passes.
    weight = (b if b.is_contiguous() else transposed(b.t())).to_mkldnn()
    ones, zeros = (
        a.new_ones(b.shape[1], dtype=torch.float32),
        a.new_zeros(b.shape[1], dtype=torch.long),
    )
    unsigned = (a + 64).view(torch.uint8)
    return torch.ops.onednn.qlinear_pointwise(
        unsigned, 1.0, 64, weight, ones, zeros, None, 1.0, 0, torch.float32, "none", [], ""
    )


def _is_exact(gemm: IntegerGemm) -> bool:
    a = torch.full((32, 64), gemm.levels, dtype=torch.int8, device="cpu")
    b = torch.full((64, 32), 127, dtype=torch.int8, device="cpu")
    b[:, 1], b[2, 3] = -127, 5  # Also shows a layout that is misread.
    try:
        expected = a.long() @ b.long()
        layouts = (b, b.t().contiguous().t())
        return all(torch.equal(gemm.multiply(a, layout).long(), expected) for layout in layouts)
    except (RuntimeError, NotImplementedError):
        return False
