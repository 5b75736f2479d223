"""FSDP2's modules for the model as it is in one active period.

FSDP2 does not let a Parameter change its form once it has run. So it is not applied to the model,
but to small modules beside it, which adopt the model's DTensors without copying them. They are
cheap to build, and are thrown away whenever a matrix is frozen or activated.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from qrotary_bench.machine.distributed import local
from qrotary_bench.rotary.sharding.mesh import Mesh, with_rows


class Unit(nn.ParameterList):
    """Parameters that FSDP2 gathers as one, in `dtype` if that is given, while `work` runs."""

    def __init__(self, shards: Sequence[nn.Parameter], mesh: Mesh) -> None:
        # torch 2.11 takes only floats here. The bytes of a frozen matrix are adopted afterwards.
        super().__init__(torch.empty(shard.shape, device="meta") for shard in shards)
        self.shards, self._mesh = shards, mesh

    __call__ = nn.Module.__call__

    def forward(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return work(*args, **kwargs)

    def reduce_now(self: Any, keep_syncing: bool) -> None:
        """Reduce the gradients that have accumulated, which FSDP2 does only in a backward."""
        self.set_requires_gradient_sync(True)
        self.set_modules_to_backward_prefetch([self])
        with torch.enable_grad():
            torch.autograd.backward(self(torch.clone, torch.zeros((), requires_grad=True)))
        self.set_requires_gradient_sync(keep_syncing)

    def release(self: Any) -> None:
        """Let go of the shards now. The last loss keeps this unit alive, through its graph."""
        self.zero_grad()
        self.reshard()
        blanks = []
        for shard in self.shards:
            padded = self._mesh.num_rows(len(shard)), *shard.shape[1:]
            blank = with_rows(shard, local(shard).new_zeros(()).expand(padded))
            blanks.append(nn.Parameter(blank, requires_grad=False))
        self.adopt(blanks)

    def adopt(self, shards: Sequence[nn.Parameter]) -> None:
        """FSDP2 takes over a module's Parameters after loading, as when they were on `meta`."""
        self.shards = shards
        self._parameters.update(zip(list(self._parameters), shards, strict=True))
        self.load_state_dict({}, strict=False)


def make_unit(
    shards: Sequence[nn.Parameter],
    mesh: Mesh,
    sums: bool,
    dtype: torch.dtype | None = None,
    stays: bool = False,
) -> Any:
    """Build a unit that averages its gradients unless it `sums`, and is freed unless it `stays`."""
    policy = MixedPrecisionPolicy(dtype, dtype and shards[0].dtype, cast_forward_inputs=False)
    unit: Any = Unit(shards, mesh)
    fully_shard(unit, mesh=mesh.devices, mp_policy=policy, reshard_after_forward=not stays)
    unit.adopt(shards)
    unit.set_force_sum_reduction_for_comms(True)  # gloo has no other scaled reduction.
    if sums:
        unit.set_gradient_divide_factor(1.0)
    unit.set_reshard_after_backward(not stays)
    unit.set_requires_gradient_sync(not (stays and sums))
    return unit


def make_root(resident: Sequence[nn.Module], streamed: Sequence[nn.Module], mesh: Mesh) -> Any:
    if mesh.ranks.device.type == "cuda":  # What the last root's streams cached, ours cannot reuse.
        torch.cuda.empty_cache()
    root: Any = Unit([], mesh)
    root.resident, root.streamed = nn.ModuleList(resident), nn.ModuleList(streamed)
    fully_shard(root, mesh=mesh.devices)(lambda: None)  # Its first call sets the others up.
    return root
