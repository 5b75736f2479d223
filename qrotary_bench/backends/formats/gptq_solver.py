"""GPTQ's rounding, with fixed group scales and the most used columns first."""

import torch
from torch import Tensor

from qrotary_bench.errors import NonFiniteError

# Share of the mean diagonal added to the Hessian. It is above the paper's 0.01 because a block's
# visit may see fewer tokens than the matrix has columns.
_DAMPING = 0.05
_BATCH = 128


def compensated_levels(weight: Tensor, steps: Tensor, hessian: Tensor, half: int) -> Tensor:
    """Integer levels in [-half, half) such that `levels * steps` acts most like `weight`."""
    order = hessian.diagonal().argsort(descending=True, stable=True)
    upper = _inverse_factor(hessian.float()[order][:, order])
    # Transposed, so that the column being rounded is contiguous.
    pending, steps = weight.t()[order].contiguous(), steps.t()[order].contiguous()
    levels = torch.empty_like(pending)
    for start in range(0, len(pending), _BATCH):
        end = min(start + _BATCH, len(pending))
        for i in range(start, end):
            level = torch.div(pending[i], steps[i], out=levels[i]).round_().clamp_(-half, half - 1)
            error = pending[i].addcmul_(level, steps[i], value=-1)
            pending[i + 1 : end].addr_(upper[i, i + 1 : end], error, alpha=-1)
        pending[end:].addmm_(upper[start:end, end:].t(), pending[start:end], alpha=-1)
    return levels[order.argsort()].t().contiguous()


def _inverse_factor(hessian: Tensor) -> Tensor:
    """The upper Cholesky factor of the damped inverse, each row divided by its diagonal."""
    mean = hessian.diagonal().mean()
    if not mean.isfinite():
        raise NonFiniteError(
            "The layer's inputs held NaN or infinity. Check the checkpoint and the calibration "
            "data, or if the model has trained, lower the learning rate."
        )
    hessian = hessian / mean if mean > 0 else hessian
    hessian.diagonal().add_(_DAMPING)
    # Factoring the matrix with its axes reversed, and inverting that, gives the same factor with
    # one decomposition instead of two.
    lower = torch.linalg.cholesky(hessian.flip(0, 1))
    identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
    upper = torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True)
    return (upper / upper.diagonal().unsqueeze(1)).contiguous()
