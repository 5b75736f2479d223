"""The library that multiplies fp32 matrices on a CPU.

torch uses MKL, which leaves AVX-512 unused on AMD's CPUs, where oneDNN is twice as fast. Our
kernels always take the faster one. In `compare` and `train` so does everything else, or a format
would get the credit for the library.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.machine import compat

# Below this many multiply-adds, setting up oneDNN costs more than it saves.
_MIN_WORK = 2**23
_OPERATORS = ("mm", "mm.out", "addmm", "addmm.out", "addmm_")
_onednn_allowed = True


def prefers_onednn(x: Tensor, weight: Tensor) -> bool:
    """Return whether oneDNN should compute `x @ weight.T`, for two matrices."""
    if len(x) * weight.numel() < _MIN_WORK or min(weight.shape) == 1:
        return False
    return (
        x.dtype == weight.dtype == torch.float32 and _onednn_allowed and compat.onednn_beats_mkl()
    )


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # It reads a weight by rows or by columns, and would misread other strides.
    weight = weight if weight.t().is_contiguous() else weight.contiguous()
    return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")


@contextlib.contextmanager
def one_library(device: str, allow_onednn: bool = True) -> Iterator[bool]:
    """Make torch's matmuls and our kernels use the same library, in the whole process.

    Yield whether that is oneDNN. Without `allow_onednn` it is MKL, which every release can use.
    """
    global _onednn_allowed
    before, _onednn_allowed = _onednn_allowed, allow_onednn and compat.HAS_GET_KERNEL
    reroute = device.startswith("cpu") and _onednn_allowed and compat.onednn_beats_mkl()
    kernels = {name: functools.partial(_kernel, name) for name in _OPERATORS}
    try:
        with compat.cpu_kernels_replaced(kernels) if reroute else contextlib.nullcontext():
            yield reroute
    finally:
        _onednn_allowed = before


def _kernel(name: str, original: Callable[..., Tensor], *args: Tensor, **options: Any) -> Tensor:
    """Compute any of `_OPERATORS`. Whatever is small, unusual or wrong goes to torch's own."""
    *added, left, right = args
    out = added[0] if name == "addmm_" else options.get("out")
    if not (left.dim() == right.dim() == 2 and prefers_onednn(left, right.t())):
        return original(*args, **options)
    shape, alpha = (len(left), right.shape[1]), options.get("alpha", 1)
    fits = all(t.dtype == left.dtype and t.shape in (shape, shape[1:]) for t in added)
    fits &= out is None or (out.dtype, out.shape) == (left.dtype, shape)
    if not fits or left.shape[1] != len(right) or options.get("beta", 1) != 1:
        return original(*args, **options)
    product = onednn_linear(left, right.t())
    if added:
        return torch.add(added[0], product, alpha=alpha, out=product if out is None else out)
    return product if out is None else out.copy_(product)
