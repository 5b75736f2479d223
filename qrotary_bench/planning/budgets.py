"""The budgets for device memory, host memory and disk, and the configurations that fit them."""

import contextlib
import dataclasses
import functools
import itertools
import shutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import pandas as pd
import torch

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.errors import InputError
from qrotary_bench.machine.host import available_host_bytes, scratch_root
from qrotary_bench.planning.planner import DENSE_EXPERTS_NOTE, Planner, Prediction, baseline_caveats
from qrotary_bench.planning.settings import EstimateSettings, PickSettings
from qrotary_bench.planning.sharded import UNSHARDED_NOTE
from qrotary_bench.planning.target import Target, process_cuda_bytes
from qrotary_bench.training.inputs import check_map, resolve_rotation, with_overrides
from qrotary_bench.units import format_size, parse_size

_RESOURCES = {"device": "on the device", "host": "of host memory", "disk": "on disk"}
# In a small model, checkpointing or quantized embeddings may add a little memory instead of saving.
_PRUNING_MARGIN = 1.05
_ROOMY_SHARE = 0.95
_MIN_BYTES_PER_WEIGHT = {"full": 8, "lora": 2, "qlora": 0.5}
_COLUMNS = ["baseline", "fits", "checkpointing", "need_bytes", "host_bytes", "tokens_per_s_bound"]


class Footprint(NamedTuple):
    """The bytes that a run needs."""

    device: int  # For one rank. On a CPU, it is the RSS of the whole process.
    host: int  # For all ranks, as is `disk`.
    disk: int

    @classmethod
    def of(cls, row: Mapping[str, Any], target: Target) -> "Footprint":
        tensors = max(row["peak_device_bytes"], row.get("evaluation_peak_bytes", 0))
        device = row["peak_rss_bytes"] if target.on_cpu else process_cuda_bytes(tensors)
        host = row.get("all_ranks_host_bytes", row["peak_rss_bytes"])
        return cls(device, host, row.get("all_ranks_disk_bytes", row["disk_bytes"]))


class Budgets(NamedTuple):
    """The bytes that a run may use, or None where no limit is known."""

    device: int | None
    host: int | None
    disk: int | None

    @classmethod
    def from_flags(cls, settings: EstimateSettings, target: Target) -> "Budgets":
        host, disk = (parse_size(s) if s else None for s in (settings.host_memory, settings.disk))
        if target.on_cpu:
            return cls(host, host if target.world_size > 1 else None, disk)
        return cls(target.gpu.memory_bytes if target.gpu else None, host, disk)

    @classmethod
    def for_pick(
        cls, settings: PickSettings, target: Target, log: Callable[[str], None]
    ) -> "Budgets":
        """Apply `--memory` too, and default to what is free if the run will be on this machine."""
        device, host, disk = cls.from_flags(settings, target)
        requested = parse_size(settings.memory) if settings.memory else device
        if device and requested and requested > device:
            source = f"The {target.gpu.name} has" if target.gpu else "--host-memory allows"
            log(f"{source} only {format_size(device)}, so that is the budget instead of --memory.")
        device = min(filter(None, (requested, device)), default=None)
        if not target.is_local and device is None:
            raise InputError(
                f"This machine has no {target.device}, so its memory is unknown. Name the GPU with "
                "--gpu, or give its size as --memory."
            )
        if not target.is_local:
            return cls(device, host, disk)
        disk = disk or shutil.disk_usage(scratch_root()).free
        if target.on_cpu:
            all_ranks = (host or available_host_bytes()) if target.world_size > 1 else None
            return cls(device or available_host_bytes(), all_ranks, disk)
        device = device or torch.cuda.mem_get_info(target.device.index or 0)[0]
        return cls(device, host or available_host_bytes(), disk)

    def excess(self, need: Footprint) -> dict[str, int]:
        """Return the bytes over budget, for each resource that is exceeded."""
        pairs = zip(_RESOURCES, need, self, strict=True)
        return {name: n - limit for name, n, limit in pairs if limit is not None and n > limit}

    def load(self, need: Footprint) -> float:
        """Return the largest share that `need` takes of a budget."""
        pairs = zip(need, self, strict=True)
        return max((n / max(1, limit) for n, limit in pairs if limit is not None), default=0)


def format_excess(excess: Mapping[str, int]) -> str:
    """Return text such as `3 GiB more on disk`. The device goes unnamed if it is the only one."""
    if list(excess) == ["device"]:
        return f"{format_size(excess['device'])} more"
    return " and ".join(f"{format_size(n)} more {_RESOURCES[name]}" for name, n in excess.items())


class Candidate(NamedTuple):
    spec: RunSpec
    settings: PickSettings


class Fit(NamedTuple):
    settings: PickSettings  # With `master` as it was chosen.
    prediction: Prediction
    need: Footprint
    excess: dict[str, int]  # Empty if it fits.


class Fitter:
    """Checks candidates against the budgets, and avoids traces where it can: each takes seconds."""

    def __init__(self, planner: Planner, budgets: Budgets) -> None:
        self.planner, self.budgets, self.target = planner, budgets, planner.target
        self.device_budget = budgets.device or 0
        self.fit = functools.cache(self._fit)

    def fits(self, candidate: Candidate, leaner: Candidate) -> bool:
        """Return whether a candidate fits. A lower bound or a `leaner` one may rule it out."""
        if self.lower_bound(candidate) > self.device_budget:
            return False
        ruled_out = self.fit(leaner).need.device > _PRUNING_MARGIN * self.device_budget
        return not ruled_out and not self.fit(candidate).excess

    def is_tight(self, candidate: Candidate) -> bool:
        """Return whether it leaves so little of a GPU that a small error would end the run."""
        need = self.fit(candidate).need.device
        return not self.target.on_cpu and need > _ROOMY_SHARE * self.device_budget

    def lower_bound(self, candidate: Candidate) -> int:
        """Return the device memory for only the weights, the gradients and the optimizer state."""
        planner, settings = self.planner, candidate.settings
        inventory = planner.inventory(settings)
        quantized = planner.quantized_bytes(planner.inventories(*candidate))
        active = sum(sorted(inventory.block_sizes)[: settings.rotation().max_active_blocks])
        per_active_weight = 12 if settings.optimizer == "adamw" else 3
        per_rank = (quantized + per_active_weight * active) // self.target.world_size
        return self.device_bytes(inventory.dense_bytes + per_rank)

    def device_bytes(self, tensor_bytes: int) -> int:
        """Return the device memory of a process whose tensors take that much."""
        return (self.planner.rss_bytes if self.target.on_cpu else process_cuda_bytes)(tensor_bytes)

    def nearest(self, candidates: Iterable[Candidate]) -> Candidate:
        """Return the candidate that is least over budget: first on the device, and then in all."""

        def overshoot(candidate: Candidate) -> tuple[int, int, int]:
            _, _, need, excess = self.fit(candidate)
            return excess.get("device", 0), sum(excess.values()), need.device

        best, *others = sorted(candidates, key=self.lower_bound)
        for other in others:
            if self.lower_bound(other) < max(self.fit(best).need.device, self.device_budget):
                best = min(best, other, key=overshoot)
        return best

    def fit_with_master(self, candidate: Candidate, master: str) -> Fit:
        settings = dataclasses.replace(candidate.settings, master=master)
        prediction = self.planner.predict(candidate.spec, settings)
        need = Footprint.of(prediction, self.target)
        return Fit(settings, prediction, need, self.budgets.excess(need))

    def _fit(self, candidate: Candidate) -> Fit:
        """Predict a candidate, moving its master weights between host and disk if that helps."""
        default = self.fit_with_master(candidate, candidate.settings.master)
        if candidate.settings.master != "auto" or not default.prediction["master_bytes"]:
            return default
        other = self.fit_with_master(candidate, "host" if self.target.on_cpu else "disk")
        gpu, fits = self.target.gpu, [default, other]
        # Without a budget, a host is assumed to have no more memory than its GPUs.
        if gpu and self.budgets.host is None:
            if default.need.host > gpu.memory_bytes * self.target.world_size:
                fits.reverse()
        return min(fits, key=lambda fit: sum(fit.excess.values()))


def baseline_table(fitter: Fitter, chosen: PickSettings) -> pd.DataFrame:
    """Fit each baseline at the `chosen` LoRA rank. It checkpoints and offloads only if it must."""
    given: Any = fitter.planner.settings
    levels = checkpointing_levels(given, fitter.planner.empty_model)
    variants = [dataclasses.replace(chosen, **level) for level in levels]
    rows = [_baseline_row(fitter, spec, *variants) for spec in fitter.planner.baselines]
    return pd.DataFrame(rows, columns=[*_COLUMNS, "reason"])


def _baseline_row(
    fitter: Fitter, spec: RunSpec, settings: PickSettings, *leaner: PickSettings
) -> dict[str, Any]:
    planner, checkpointing = fitter.planner, bool(settings.checkpointing)
    weights = sum(parameter.numel() for parameter in planner.empty_model.parameters())
    lower_bound = fitter.device_bytes(round(weights * _MIN_BYTES_PER_WEIGHT[spec.given.names[0]]))
    if leaner and fitter.budgets.excess(Footprint(lower_bound, 0, 0)):  # This saves a trace.
        return _baseline_row(fitter, spec, *leaner)
    row = planner.predict_baseline(spec, settings)
    if row["status"] != "ok":
        return {"baseline": str(spec), "fits": None, "reason": f"Not predicted: {row['detail']}"}
    need = Footprint.of(row, planner.target)
    excess = fitter.budgets.excess(need)
    if excess and leaner:
        return _baseline_row(fitter, spec, *leaner)
    how = " with gradient checkpointing" * checkpointing
    how += " and offloaded activations" * bool(settings.offload_activations)
    reason = f"Does not fit: it needs {format_excess(excess)}{how}." if excess else f"Fits{how}."
    notes = [note for note in (DENSE_EXPERTS_NOTE, UNSHARDED_NOTE) if note in row["detail"]]
    reason = " ".join([reason, *baseline_caveats(settings), *notes])
    values = str(spec), not excess, checkpointing, need.device, need.host, row["tokens_per_s_bound"]
    return {**dict(zip(_COLUMNS, values, strict=True)), "reason": reason}


def search_space(spec: RunSpec, given: PickSettings, empty_model: Any) -> list[PickSettings]:
    """List every combination of the settings that neither `given` nor the spec's overrides fix."""
    given, space, errors = with_overrides(spec, given), [], []
    switches = checkpointing_levels(given, empty_model)
    for embeddings in [given.embeddings] if given.embeddings else ["dense", "packed"]:
        base = dataclasses.replace(given, embeddings=embeddings)
        try:
            check_map(spec, base, empty_model)
        except InputError as error:  # A map may name the embeddings, or have no glob for them.
            errors.append(error)
            continue
        for variant, level in itertools.product(_vary_active_blocks(base, empty_model), switches):
            space.append(dataclasses.replace(variant, **level))
    if not space:
        raise errors[0]
    return space


def checkpointing_levels(given: PickSettings, empty_model: Any) -> list[dict[str, Any]]:
    """Return the values that `given` allows for checkpointing and offloading, the leanest last."""
    names = "checkpointing", "offload_activations"
    pairs = (False, False), (True, False), (True, True)
    levels = [dict(zip(names, pair, strict=True)) for pair in pairs]
    levels = [each for each in levels if all(getattr(given, n) in (None, each[n]) for n in names)]
    if not levels:
        raise InputError("offload_activations needs checkpointing. Turn both on, or neither.")
    return levels if empty_model.supports_gradient_checkpointing else levels[:1]


def leanest(space: list[PickSettings]) -> list[PickSettings]:
    """Return the smallest settings with and without rotation: LoRA can outweigh a small block."""
    lean = [settings for settings in space if (settings.active_blocks or 0) <= 1] or space
    lean = [settings for settings in lean if settings.checkpointing] or lean
    return [settings for settings in lean if settings.embeddings == "packed"] or lean


def describe(settings: PickSettings) -> str:
    count = settings.active_blocks
    parts = [f"{count} active block{'s' * (count != 1)}"] if count else []
    if rank := settings.adapter_rank:
        parts.append(f"rank-{rank} LoRA{'' if settings.mode.rotates else ' alone'}")
    parts += ["gradient checkpointing"] * bool(settings.checkpointing)
    parts += ["offloaded activations"] * bool(settings.offload_activations)
    return ", ".join([*parts, f"--embeddings {settings.embeddings}"])


def _vary_active_blocks(base: PickSettings, empty_model: Any) -> list[PickSettings]:
    num_blocks = len(resolve_rotation(base, empty_model)[1].sizes)
    if base.active_blocks is not None or base.active_params is not None:
        return [base]
    counts = sorted({max(1, round(num_blocks * fraction)) for fraction in (0, 0.1, 0.2, 0.5, 1)})
    variants = [dataclasses.replace(base, active_blocks=count) for count in counts]
    with contextlib.suppress(InputError):  # It has no adapters, or an option needs an active block.
        lora_alone = dataclasses.replace(base, active_blocks=0)
        variants.insert(0, resolve_rotation(lora_alone, empty_model)[0])
    return variants
