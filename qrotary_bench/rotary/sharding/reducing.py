"""Reducing gradients: a sharded matrix's to its owner, and the small rest on every rank."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, nn

from qrotary_bench.machine.distributed import Ranks
from qrotary_bench.rotary.weights import gradients
from qrotary_bench.rotary.weights.weight import RotaryWeight


class Reducer:
    """Averages the gradients over the ranks in each backward, as FSDP does.

    `owners` has the matrices of the blocks, and `shared` gives whatever else trains.
    """

    def __init__(
        self,
        ranks: Ranks,
        owners: Mapping[RotaryWeight, int],
        shared: Callable[[], Sequence[nn.Parameter]],
    ) -> None:
        self._ranks, self._owners, self._shared = ranks, owners, shared
        self._share, self._waits, self._used = 1 / ranks.world_size, False, set[RotaryWeight]()

    def sum_on_demand(self) -> None:
        """Sum instead, for a loop that scales its own losses and calls `finish` once a step."""
        self._share, self._waits = 1.0, True

    def to_owner(self, weight: RotaryWeight, grad: Tensor | None) -> Tensor | None:
        """Reduce a matrix's gradient to its owner, and return what autograd adds to `.grad`."""
        parameter = weight.parameter
        if not parameter.requires_grad:
            return None
        total = parameter.new_empty(weight.shape)
        if grad is None:
            total.zero_()
        else:
            self._used.add(weight)
            total.copy_(grad).mul_(self._share)
        self._ranks.reduce_to(self._owners[weight], total)
        return total if weight.is_local else None

    def after_backward(self) -> None:
        if not self._waits:
            self.finish()

    @torch.no_grad()
    def finish(self) -> None:
        gradients.all_reduce_gradients(self._shared(), self._ranks, self._share)
        active = [weight for weight in self._owners if weight.parameter.requires_grad]
        if not active:
            return
        own = torch.stack([_own_norm(weight) for weight in active]).tolist()
        sums = self._ranks.all_reduce_sum(*own, *(weight in self._used for weight in active))
        for weight, norm, used in zip(active, sums, sums[len(active) :], strict=False):
            if not used and not norm:  # So that the optimizer skips it, as in one process.
                gradients.drop_gradient(weight.parameter)
            elif not weight.is_local:
                weight.parameter.grad = torch.full_like(weight.parameter, norm)
            elif not math.isfinite(norm):  # Even if only the norm is, since the others see that.
                gradients.scale_gradients([weight.parameter], math.nan)
        self._used.clear()


def _own_norm(weight: RotaryWeight) -> Tensor:
    if weight.is_local and gradients.has_gradient(weight.parameter):
        # The same function as in clipping, so that all ranks clip by the same norm, bit for bit.
        return gradients.gradient_norms([weight.parameter])[0]
    return weight.parameter.new_zeros(())


def add_moments(
    weights: Sequence[RotaryWeight], owners: Mapping[RotaryWeight, int], ranks: Ranks
) -> None:
    """Sum each weight's calibration Hessian over the ranks at its owner, before it is quantized."""
    observed = [(weight, weight.input_moments) for weight in weights if weight.input_moments]
    if not observed:
        return
    seen = ranks.all_reduce_sum(*(moments.hessian is not None for _, moments in observed))
    for weight, moments in itertools.compress(observed, seen):
        inputs, device = weight.shapes[0][1], weight.parameter.device
        if moments.hessian is None:
            moments.hessian = torch.zeros(inputs, inputs, dtype=torch.float32, device=device)
        moments.hessian = moments.hessian.to(device)
        ranks.reduce_to(owners[weight], moments.hessian)
        if not weight.is_local:
            moments.hessian = None
