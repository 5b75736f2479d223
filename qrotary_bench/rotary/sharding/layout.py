"""Which models can be sharded, which matrices stream, and how many ranks share one copy."""

import collections

import torch
from torch import nn

from qrotary_bench.errors import InputError
from qrotary_bench.machine.distributed import Ranks
from qrotary_bench.machine.host import available_host_bytes
from qrotary_bench.rotary.linear import original_module
from qrotary_bench.rotary.plan import Plan
from qrotary_bench.rotary.schedule import RotationSettings, make_schedule

# Upper bounds for a frozen weight, a master weight, and an active one with its gradient and AdamW.
_FROZEN_BYTES, _MASTER_BYTES, _ACTIVE_BYTES = 2, 4, 16


def check_shardable(model: nn.Module, world_size: int, size: int | None = None) -> None:
    """Raise unless `size` divides the ranks, and all will run the same blocks in the same order."""
    if size is not None and (size < 1 or world_size % size):
        raise InputError(f"The shard size is {size}. Give a divisor of the {world_size} ranks.")
    for path, module in model.named_modules():
        if getattr(module, "layerdrop", 0) and list(module.children()):
            raise InputError(
                f"{path} skips blocks at random (layerdrop), so the ranks would wait for different "
                "ones. Set layerdrop to 0 in the model's config, or do not shard."
            )


def streamed(plan: Plan) -> set[str]:
    """Return the matrices that only one block uses, so that they can be gathered with it."""
    blocks = [block.module for block in plan.blocks if block.module]
    uses = collections.Counter(p for block in blocks for p in block.parameters())
    inside = {original_module(module) for block in blocks for module in block.modules()}
    outside = {p for m in plan.mounts if m.module not in inside for p in m.module.parameters()}
    return {name for p, name in plan.quantized.items() if uses[p] == 1 and p not in outside}


def default_shard_size(plan: Plan, settings: RotationSettings, ranks: Ranks) -> int:
    """Shard within each machine if the weights leave half of its memory for the activations."""
    if (size := ranks.machine_size()) is None:
        return ranks.world_size
    sizes = [sum(p.numel() for p in block.parameters) for block in plan.blocks if block.parameters]
    active = max(
        sum(sizes[i] for i in each) for each in make_schedule(sizes, settings).heaviest_sets(0)
    )
    weights, host = sum(p.numel() for p in plan.quantized), available_host_bytes()
    need = _FROZEN_BYTES * weights + _ACTIVE_BYTES * active
    need += size * sum(tensor.nbytes for tensor in plan.dense)
    on_gpu = ranks.device.type == "cuda"
    room = size * torch.cuda.get_device_properties(ranks.device).total_memory if on_gpu else host
    masters = _MASTER_BYTES * weights * (settings.master in ("host", "auto" * on_gpu))
    lacks = 2 * need > room or 2 * masters > host
    return ranks.world_size if ranks.all_reduce_max(lacks)[0] else size
