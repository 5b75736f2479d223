"""What `pick` says about the budgets: for its choice, or what would fit when nothing does."""

import bisect
import dataclasses
from collections.abc import Callable, Sequence

import pandas as pd

from qrotary_bench.planning.budgets import Candidate, Fitter, Need, describe, excess_text
from qrotary_bench.planning.gpus import BOUND, CARDS, find_card
from qrotary_bench.planning.settings import PickSettings
from qrotary_bench.planning.sharded import planner_for
from qrotary_bench.planning.target import UNFUSED_ATTENTION, Target
from qrotary_bench.units import format_size

# The smallest changes that would make a set-up fit the device.

_SHORTEST = 32
_ALIKE = 1.02  # Cards of one size differ a little in what they keep back.

Fits = Callable[[PickSettings], bool]


def smaller_steps(settings: PickSettings, fits: Fits) -> list[str]:
    """A smaller batch comes first, because with accumulation it trains just the same."""
    batch, length = settings.batch_size, settings.seq_len
    split = [
        dataclasses.replace(settings, batch_size=n, grad_accum=settings.grad_accum * batch // n)
        for n in range(batch // 2, 0, -1)
        if batch % n == 0
    ]
    lengths = [2**power for power in range((length - 1).bit_length()) if 2**power >= _SHORTEST]

    def shorter(base: PickSettings) -> PickSettings | None:
        return _first([dataclasses.replace(base, seq_len=n) for n in reversed(lengths)], fits)

    found = [each for each in (_first(split, fits), shorter(settings)) if each]
    if split and not found and (both := shorter(split[-1])):
        found = [both]
    return [_flags(each, settings) for each in found]


def next_card(need: int) -> str | None:
    """The smallest that has room, from Ampere on: older ones lack kernels, and may need more."""
    able = [card for card in CARDS if card.capability >= (8, 0)]
    least = min((card.memory_bytes for card in able if card.memory_bytes >= need), default=None)
    if least is None:
        return None
    names = [card.name for card in able if least <= card.memory_bytes < _ALIKE * least]
    return f"a card of {format_size(least)} ({', '.join(names)})"


def _first(shrinking: Sequence[PickSettings], fits: Fits) -> PickSettings | None:
    if not shrinking or not fits(shrinking[-1]):
        return None
    return shrinking[bisect.bisect_left(shrinking, True, hi=len(shrinking) - 1, key=fits)]


def _flags(changed: PickSettings, settings: PickSettings) -> str:
    batch = f"--batch-size {changed.batch_size} --grad-accum {changed.grad_accum}"
    parts = [batch] * (changed.batch_size != settings.batch_size)
    parts += [f"--seq-len {changed.seq_len}"] * (changed.seq_len != settings.seq_len)
    return " ".join(parts)


# What `pick` says of the device, the host and the disk: for its choice, or when nothing fits.

_FLAGS = {"host": "--host-memory", "disk": "--disk"}


def statement(fitter: Fitter, candidate: Candidate) -> list[str]:
    """A line for each place, and under a card one for the speed."""
    (settings, row, need, _), limits, target = (
        fitter.fitted(candidate),
        fitter.limits,
        fitter.target,
    )
    name = target.card.name if target.card else str(target.device)
    ranks, kept = target.ranks, row.get("all_ranks_master_bytes", row["master_bytes"])
    masters = f", with {format_size(kept)} of masters" * (kept > need.disk)
    most = limits.host or limits.device if target.on_cpu else limits.host
    host = _of(need.host, most, "--host-memory")
    disk = (
        f"{_of(need.disk, limits.disk, '--disk')} for the masters"
        if need.disk
        else "nothing for masters"
    )
    weights = 4 * sum(parameter.numel() for parameter in fitter.planner.empty_model.parameters())
    lines = [
        f"Device: {format_size(need.device)} of {format_size(limits.device or 0)} on the {name}.",
        f"Host: {host}{masters}{', which is the same memory' * target.on_cpu}.",
        f"Disk: {disk}. The model's own files come on top, and so do train's export "
        f"({format_size(weights)}) and its checkpoints{', each as large' * settings.mode.rotates}.",
    ]
    if ranks > 1:
        sent = format_size(row["sent_bytes_per_step"])
        lines.append(
            f"Ranks: the device's figure is for each of {ranks}, and the others for all on one "
            f"machine. Each takes its own batches, and sends {sent} a step."
        )
    if need.disk and not target.on_cpu and candidate.settings.master == "auto":
        roomy = format_size(fitter.placed(candidate, "host").need.host)
        lines.append(f"With {roomy} of --host-memory, the masters would stay off the disk.")
    if bound := row["tokens_per_s_bound"]:
        each = " on each rank, if sending took no time" * (ranks > 1)
        lines.append(f"Speed: under {bound:,.0f} tokens/s{each}. That is {BOUND}.")
    if bound and settings.prefer == "speed" and not settings.report:
        lines.append(
            "The ranking is by such bounds, which leave out casts and decoding: on the one GPU "
            "that was measured, bf16 beat every 8-bit format. Give a --report from that card."
        )
    return lines


def shortfall(fitter: Fitter, nearest: Candidate, label: str, peers: pd.DataFrame) -> str:
    (settings, _, need, excess), budget = fitter.fitted(nearest), fitter.limits.device or 0
    where = f"in {format_size(budget)}" if "device" in excess else f"the {' and the '.join(excess)}"
    parts = [
        f"Nothing fits {where}. The leanest set-up, {label} with {describe(settings)}, needs "
        f"{format_size(need.device)} on the device, {format_size(need.host)} of host memory and "
        f"{format_size(need.disk) if need.disk else 'nothing'} on disk: {excess_text(excess)}."
    ]
    if "device" in excess:
        parts.append(_device_remedy(fitter, nearest))
    if others := [_FLAGS[place] for place in excess if place in _FLAGS]:
        also = " also" * ("device" in excess)
        parts.append(f"It{also} takes a larger {' and '.join(others)}.")
    if fitter.target.unfused_attention(fitter.planner.request.model.config):
        parts.append(UNFUSED_ATTENTION)
    if fitting := list(peers["baseline"][peers["fits"].eq(True)]):
        parts.append(f"Unlike our set-ups, {' and '.join(fitting)} would fit these budgets.")
    return " ".join(parts)


def _device_remedy(fitter: Fitter, nearest: Candidate) -> str:
    def fits(settings: PickSettings) -> bool:
        changed = nearest._replace(settings=settings)
        return "device" not in fitter.fitted(changed).excess

    weights_fit = fitter.floor(nearest) <= (fitter.limits.device or 0)
    remedies = smaller_steps(nearest.settings, fits) if weights_fit else []
    lead = "" if remedies else "No smaller batch or sequence would do. "
    need, card = fitter.fitted(nearest).need.device, fitter.target.card
    if card and need <= card.memory_bytes:
        remedies.append(f"the whole {card.name}, and no --memory")
    elif not fitter.target.on_cpu and (other := next_card(_modern_need(fitter, nearest))):
        remedies.append(other)
    if not remedies:
        more = "" if fitter.target.on_cpu else ", or shard it over more cards with a higher --ranks"
        return f"{lead}Use a smaller model{more}."
    return f"{lead}It would fit the device with {', or with '.join(remedies)}."


def _modern_need(fitter: Fitter, candidate: Candidate) -> int:
    """On a card that has FlashAttention and our kernels."""
    request, target = fitter.planner.request, fitter.target
    if target.capability >= (8, 0):
        return fitter.fitted(candidate).need.device
    modern = Target(target.placement, request.settings.engine, find_card("A100 80GB"), target.ranks)
    planner = planner_for(request._replace(target=modern), lambda message: None)
    return Need.of(planner.row(*candidate), modern).device


def _of(need: int, limit: int | None, flag: str) -> str:
    return (
        f"{format_size(need)} of {format_size(limit)}"
        if limit
        else f"{format_size(need)} (no {flag} was given)"
    )
