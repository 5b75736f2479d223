"""What `pick` says about the budgets: what its choice needs, or what would make something fit."""

import bisect
import dataclasses
import functools
from collections.abc import Callable, Sequence

import pandas as pd

from qrotary_bench.planning.budgets import Candidate, Fitter, Footprint, describe, format_excess
from qrotary_bench.planning.gpus import GPUS, SPEED_BOUND_NOTE, find_gpu
from qrotary_bench.planning.longest import longest_fitting
from qrotary_bench.planning.settings import PickSettings
from qrotary_bench.planning.sharded import make_planner
from qrotary_bench.planning.target import UNFUSED_ATTENTION_NOTE, Target
from qrotary_bench.units import format_size

_SAME_SIZE_RATIO = 1.02  # GPUs that are sold as one size differ a little in usable memory.
_BUDGET_FLAGS = {"host": "--host-memory", "disk": "--disk"}

Fits = Callable[[PickSettings], bool]
Load = Callable[[PickSettings], float]  # What the settings need over what is available.


def resource_notes(fitter: Fitter, candidate: Candidate) -> list[str]:
    """Return a line each on the device, the host and the disk, and with `--gpu` on the speed."""
    settings, row, need, _ = fitter.fit(candidate)
    budgets, target = fitter.budgets, fitter.target
    name = target.gpu.name if target.gpu else str(target.device)
    master_bytes = row["all_ranks_master_bytes" if target.world_size > 1 else "master_bytes"]
    offloaded = row["offloaded_bytes"] * target.world_size
    on_disk = need.disk - offloaded * target.on_cpu
    held = [f"{format_size(master_bytes)} of master weights"] * (master_bytes > on_disk)
    held += [f"{format_size(offloaded)} of activations"] * bool(offloaded and not target.on_cpu)
    masters = f", with {' and '.join(held)}" * bool(held)
    files = "master weights" + " and activations" * bool(offloaded and target.on_cpu)
    host_budget = budgets.host or budgets.device if target.on_cpu else budgets.host
    host = _format_usage(need.host, host_budget, "--host-memory")
    disk = _format_usage(need.disk, budgets.disk, "--disk") if need.disk else "nothing"
    export = 4 * sum(parameter.numel() for parameter in fitter.planner.empty_model.parameters())
    lines = [
        f"Device: {format_size(need.device)} of {format_size(fitter.device_budget)} on the {name}.",
        f"Host: {host}{masters}.{' On a CPU, this includes the device memory.' * target.on_cpu}",
        f"Disk: {disk} for {files}. That leaves out the model's own files, train's exported "
        f"model ({format_size(export)}) and its checkpoints"
        f"{', each as large as the export' * settings.mode.rotates}.",
    ]
    if target.world_size > 1:
        lines.append(
            f"Ranks: device memory is for each of the {target.world_size} ranks, and host memory "
            "and disk are for all of them on one machine. Each rank takes its own batches, and "
            f"sends {format_size(row['sent_bytes_per_step'])} per step."
        )
    if need.disk and not target.on_cpu and candidate.settings.master == "auto":
        enough = format_size(fitter.fit_with_master(candidate, "host").need.host)
        lines.append(f"With {enough} of --host-memory, the master weights would stay off the disk.")
    if bound := row["tokens_per_s_bound"]:
        each = " on each rank, if communication took no time" * (target.world_size > 1)
        lines.append(f"Speed: under {bound:,.0f} tokens/s{each}. That is {SPEED_BOUND_NOTE}.")
    if bound and settings.prefer == "speed" and not settings.report:
        lines.append(
            "Backends are ranked by these bounds, which leave out quantizing and dequantizing: on "
            "the one GPU that was measured, bf16 beat every 8-bit format. Give a --report that was "
            "made on your GPU."
        )
    return lines


def explain_shortfall(fitter: Fitter, nearest: Candidate, baselines: pd.DataFrame) -> str:
    """Say by how much the nearest candidate is over budget, and what would make it fit."""
    settings, _, need, excess = fitter.fit(nearest)
    exceeded = f"the {' and '.join(excess)} budget{'s' * (len(excess) > 1)}"
    where = f"in {format_size(fitter.device_budget)}" if "device" in excess else exceeded
    parts = [
        f"Nothing fits {where}. The smallest configuration is {nearest.spec.label} with "
        f"{describe(settings)}. It needs {format_size(need.device)} on the device, "
        f"{format_size(need.host)} of host memory and "
        f"{format_size(need.disk) if need.disk else 'nothing'} on disk, which is "
        f"{format_excess(excess)} than is available."
    ]
    if "device" in excess:
        parts.append(_device_remedy(fitter, nearest))
    if flags := [_BUDGET_FLAGS[name] for name in excess if name in _BUDGET_FLAGS]:
        parts.append(f"It{' also' * ('device' in excess)} needs a larger {' and '.join(flags)}.")
    if "device" not in excess and settings.offload_activations:
        smaller = suggest_smaller_batches(settings, functools.partial(_load, fitter, nearest))
        parts += [f"It would fit as it is with {', or with '.join(smaller)}."] * bool(smaller)
    if fitter.target.keeps_all_scores(fitter.planner.request.model.config, settings.seq_len):
        parts.append(UNFUSED_ATTENTION_NOTE)
    if fitting := list(baselines["baseline"][baselines["fits"].eq(True)]):
        parts.append(f"Of the baselines, {' and '.join(fitting)} would fit these budgets.")
    return " ".join(parts)


def suggest_smaller_batches(settings: PickSettings, load: Load) -> list[str]:
    """Return flags for the largest batch size and the longest sequence that fit, and for both.

    The batch size comes first, because with gradient accumulation it trains just the same.
    """
    batch, length = settings.batch_size, settings.seq_len
    splits = [
        dataclasses.replace(settings, batch_size=n, grad_accum=settings.grad_accum * batch // n)
        for n in range(batch // 2, 0, -1)
        if batch % n == 0
    ]

    def fits(each: PickSettings) -> bool:
        return load(each) <= 1

    def shorten(base: PickSettings) -> PickSettings | None:
        longest = longest_fitting(lambda n: load(dataclasses.replace(base, seq_len=n)), length)
        return dataclasses.replace(base, seq_len=longest) if longest else None

    fitting = [each for each in (_largest_fit(splits, fits), shorten(settings)) if each]
    # A row can be longest in a batch of its own.
    if splits and not fits(splits[-1]) and (both := shorten(splits[-1])):
        fitting.append(both)
    return [_changed_flags(each, settings) for each in fitting]


def _largest_fit(descending: Sequence[PickSettings], fits: Fits) -> PickSettings | None:
    if not descending or not fits(descending[-1]):
        return None
    return descending[bisect.bisect_left(descending, True, hi=len(descending) - 1, key=fits)]


def _changed_flags(changed: PickSettings, settings: PickSettings) -> str:
    batch = f"--batch-size {changed.batch_size} --grad-accum {changed.grad_accum}"
    parts = [batch] * (changed.batch_size != settings.batch_size)
    parts += [f"--seq-len {changed.seq_len}"] * (changed.seq_len != settings.seq_len)
    return " ".join(parts)


def _load(fitter: Fitter, nearest: Candidate, settings: PickSettings) -> float:
    """Return the largest share of a budget. Where the host is short, not offloading may be best."""
    fit = fitter.fit(nearest._replace(settings=settings))
    load, may_change = (
        fitter.budgets.load(fit.need),
        not fitter.planner.settings.offload_activations,
    )
    if settings.offload_activations and may_change and fit.excess.keys() - {"device"}:
        kept = dataclasses.replace(settings, offload_activations=False)
        return min(load, _load(fitter, nearest, kept))
    return load


def _device_remedy(fitter: Fitter, nearest: Candidate) -> str:
    def device_load(settings: PickSettings) -> float:
        return fitter.fit(nearest._replace(settings=settings)).need.device / fitter.device_budget

    remedies = []
    if fitter.lower_bound(nearest) <= fitter.device_budget:
        remedies = suggest_smaller_batches(
            nearest.settings, functools.partial(_load, fitter, nearest)
        ) or suggest_smaller_batches(nearest.settings, device_load)
    lead = "" if remedies else "No smaller batch size or sequence length would fit. "
    gpu, on_cpu = fitter.target.gpu, fitter.target.on_cpu
    if gpu and fitter.fit(nearest).need.device <= gpu.memory_bytes:
        remedies.append(f"all of the {gpu.name}'s memory (drop --memory)")
    elif not on_cpu and (other := _suggest_gpu(_need_on_modern_gpu(fitter, nearest))):
        remedies.append(other)
    if not remedies:
        more = "" if on_cpu else ", or shard it over more GPUs with a higher --ranks"
        return f"{lead}Use a smaller model{more}."
    return f"{lead}It would fit the device with {', or with '.join(remedies)}."


def _suggest_gpu(need: int) -> str | None:
    """Name the smallest GPUs with room, from Ampere on, since on older ones the need may rise."""
    modern = [gpu for gpu in GPUS if gpu.capability >= (8, 0)]  # Older ones lack kernels.
    size = min((gpu.memory_bytes for gpu in modern if gpu.memory_bytes >= need), default=None)
    if size is None:
        return None
    names = [gpu.name for gpu in modern if size <= gpu.memory_bytes < _SAME_SIZE_RATIO * size]
    return f"a GPU of {format_size(size)} ({', '.join(names)})"


def _need_on_modern_gpu(fitter: Fitter, candidate: Candidate) -> int:
    """Predict the device memory on a GPU that runs FlashAttention and our kernels."""
    request, target = fitter.planner.request, fitter.target
    if target.capability >= (8, 0):
        return fitter.fit(candidate).need.device
    a100 = find_gpu("A100 80GB")
    modern = Target(target.placement, request.settings.engine, a100, target.world_size)
    planner = make_planner(dataclasses.replace(request, target=modern), lambda message: None)
    return Footprint.of(planner.predict(*candidate), modern).device


def _format_usage(need: int, budget: int | None, flag: str) -> str:
    limit = f"of {format_size(budget)}" if budget else f"is needed (set a limit with {flag})"
    return f"{format_size(need)} {limit}"
