"""The bytes that a step of a sharded run sends."""

import statistics
from collections.abc import Mapping

from torch import nn

from qrotary_bench.rotary.layers.linear import RotaryLinear
from qrotary_bench.rotary.plan.parameters import Plan
from qrotary_bench.rotary.schedule import Group, Schedule
from qrotary_bench.rotary.sharding.owners import share_out
from qrotary_bench.training.settings import StepSettings


def sent_per_step(
    plan: Plan, schedule: Schedule, settings: StepSettings, count: int, packed: Mapping[str, int]
) -> int:
    """By one rank, as the mean over the ranks and a pass. `packed` has each Parameter's bytes.

    Gathering a tensor, or reducing it to its owner, sends it `count - 1` times in all. An
    all-reduce is both. What a rotation sends, once in an interval, is left out.
    """
    owners, mirrored = share_out(plan, count)
    spread = owners.keys() - mirrored
    stack = [set(block.module.parameters()) for block in plan.blocks if block.module]
    rotating = [block.parameters for block in plan.blocks if block.parameters]
    narrows = settings.compute_dtype != "fp32" and settings.active_precision == "full"
    linears = {m.module.weight for m in plan.mounts if issubclass(m.wrapper, RotaryLinear)}
    rank = settings.adapter_rank or 0
    adapted = {p for p, name in plan.packed.items() if rank and name not in plan.unadapted}
    adapters = rank * sum(p.shape[:-2].numel() * sum(p.shape[-2:]) for p in adapted)

    def sent(indices: Group) -> int:
        active = {*plan.throughout, *(p for index in indices for p in rotating[index])}

        def gathered(parameter: nn.Parameter) -> int:
            if parameter not in active:
                return packed[plan.packed[parameter]]
            return parameter.numel() * (2 if narrows and parameter in linears else 4)

        forward = [sum(map(gathered, block & spread)) for block in stack]
        reached = [i for i, block in enumerate(stack) if block & (active | adapted)]
        from_below = any(not plan.blocks[0].module and index == 0 for index in indices)
        backward = forward[0 if from_below else min(reached, default=len(stack)) :]
        reduced = 4 * sum(parameter.numel() for parameter in active & spread)
        shared = 4 * (sum(parameter.numel() for parameter in active - spread) + adapters)
        return settings.grad_accum * (sum(forward) + sum(backward) + reduced) + 2 * shared

    mean = statistics.fmean(sent(position.active) for position in schedule.positions())
    return round(mean * (count - 1) / count)
