"""The budgets for device memory, host memory and disk, and which set-ups fit them."""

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
from qrotary_bench.planning.planner import DENSE_EXPERTS, Baseline, Planner, lost_options
from qrotary_bench.planning.settings import EstimateSettings, PickSettings
from qrotary_bench.planning.sharded import UNSHARDED
from qrotary_bench.planning.target import Target, cuda_need
from qrotary_bench.training.inputs import check_map, with_overrides, with_rotation
from qrotary_bench.units import format_size, parse_size

# What a run needs in each place, and what each place has.

PLACES = {"device": "on the device", "host": "of host memory", "disk": "on disk"}


class Need(NamedTuple):
    """On a CPU the device is the whole process. The host and the disk are all the ranks'."""

    device: int
    host: int
    disk: int

    @classmethod
    def of(cls, row: Mapping[str, Any], target: Target) -> "Need":
        host, tensors = (
            row["peak_rss_bytes"],
            max(row["peak_device_bytes"], row.get("evaluating", 0)),
        )
        device = host if target.on_cpu else cuda_need(tensors)
        disk = row.get("all_ranks_disk_bytes", row["disk_bytes"])
        return cls(device, row.get("all_ranks_host_bytes", host), disk)


class Limits(NamedTuple):
    """None where nothing is known."""

    device: int | None
    host: int | None
    disk: int | None

    @classmethod
    def given(cls, settings: EstimateSettings, target: Target) -> "Limits":
        host, disk = (parse_size(s) if s else None for s in (settings.host_memory, settings.disk))
        if target.on_cpu:
            return cls(host, host if target.ranks > 1 else None, disk)
        return cls(target.card.memory_bytes if target.card else None, host, disk)

    @classmethod
    def to_pick(
        cls, settings: PickSettings, target: Target, say: Callable[[str], None]
    ) -> "Limits":
        """This machine's free room fills the gaps, but only if the run will be on this machine."""
        device, host, disk = cls.given(settings, target)
        asked = parse_size(settings.memory) if settings.memory else device
        if device and asked and asked > device:
            owner = f"The {target.card.name} has" if target.card else "--host-memory allows"
            say(f"{owner} {format_size(device)}, so that is the budget, and not --memory.")
        device = min(filter(None, (asked, device)), default=None)
        if not target.is_here and device is None:
            raise InputError(
                f"There is no {target.device} here to ask. Name it with --gpu, or give its size "
                "as --memory."
            )
        if not target.is_here:
            return cls(device, host, disk)
        disk = disk or shutil.disk_usage(scratch_root()).free
        if target.on_cpu:
            shared = (host or available_host_bytes()) if target.ranks > 1 else None
            return cls(device or available_host_bytes(), shared, disk)
        device = device or torch.cuda.mem_get_info(target.device.index or 0)[0]
        return cls(device, host or available_host_bytes(), disk)

    def excess(self, need: Need) -> dict[str, int]:
        """By place, where it does not fit."""
        pairs = zip(PLACES, need, self, strict=True)
        return {place: own - most for place, own, most in pairs if most is not None and own > most}


def excess_text(excess: Mapping[str, int]) -> str:
    """`3 GiB more`, with the places unless it is the device alone."""
    if list(excess) == ["device"]:
        return f"{format_size(excess['device'])} more"
    return " and ".join(
        f"{format_size(over)} more {PLACES[place]}" for place, over in excess.items()
    )


# Whether a set-up fits every budget, and where its masters go.

_CLEARLY = 1.05  # In a small model, checkpointing or packing may add a little.


class Candidate(NamedTuple):
    spec: RunSpec
    settings: PickSettings


class Fitted(NamedTuple):
    settings: PickSettings  # With the masters' place.
    row: dict[str, Any]
    need: Need
    excess: dict[str, int]  # Empty if it fits.


class Fitter:
    def __init__(self, planner: Planner, limits: Limits) -> None:
        self.planner, self.limits, self.target = planner, limits, planner.target
        self.fitted = functools.cache(self._fit)

    def fits(self, candidate: Candidate, leaner: Candidate) -> bool:
        """A trace takes seconds. So the floor is asked first, and then a set-up that is leaner."""
        if self.floor(candidate) > self._budget():
            return False
        hopeless = self.fitted(leaner).need.device > _CLEARLY * self._budget()
        return not hopeless and not self.fitted(candidate).excess

    def floor(self, candidate: Candidate) -> int:
        """Of the device's need: the weights, and the gradients and state of what trains."""
        planner, settings = self.planner, candidate.settings
        inventory = planner.inventory(settings)
        packed = planner.packed_bytes(planner.shares(*candidate))
        active = sum(sorted(inventory.block_sizes)[: settings.rotation().most_blocks])
        extra = 12 if settings.optimizer == "adamw" else 3
        return self.seen(inventory.dense_bytes + (packed + extra * active) // self.target.ranks)

    def seen(self, tensors: int) -> int:
        """The device's need for so many bytes of tensors."""
        return self.planner.resident(tensors) if self.target.on_cpu else cuda_need(tensors)

    def nearest(self, candidates: Iterable[Candidate]) -> Candidate:
        """The one that lacks the least on the device, and then elsewhere."""

        def lack(candidate: Candidate) -> tuple[int, int, int]:
            _, _, need, excess = self.fitted(candidate)
            return excess.get("device", 0), sum(excess.values()), need.device

        best, *others = sorted(candidates, key=self.floor)
        for other in others:
            hopeless = self.floor(other) >= max(self.fitted(best).need.device, self._budget())
            best = best if hopeless else min(best, other, key=lack)
        return best

    def placed(self, candidate: Candidate, master: str) -> Fitted:
        settings = dataclasses.replace(candidate.settings, master=master)
        row = self.planner.row(candidate.spec, settings)
        need = Need.of(row, self.target)
        return Fitted(settings, row, need, self.limits.excess(need))

    def _fit(self, candidate: Candidate) -> Fitted:
        """The usual place for the masters if there is room, and otherwise the other one."""
        usual = self.placed(candidate, candidate.settings.master)
        if candidate.settings.master != "auto" or not usual.row["master_bytes"]:
            return usual
        other = self.placed(candidate, "host" if self.target.on_cpu else "disk")
        card = self.target.card
        # Of an unknown host, no more is expected than its cards have.
        doubtful = (
            card
            and self.limits.host is None
            and usual.need.host > card.memory_bytes * self.target.ranks
        )
        places = (other, usual) if doubtful else (usual, other)
        return min(places, key=lambda fitted: sum(fitted.excess.values()))

    def _budget(self) -> int:
        return self.limits.device or 0


# The baselines under the budgets that `pick` was given.

_LEAST_BYTES = {"full": 8, "lora": 2, "qlora": 0.5}  # For each weight.
_COLUMNS = ["baseline", "fits", "checkpointing", "need_bytes", "host_bytes", "tokens_per_s_bound"]


def peer_table(fitter: Fitter, ours: PickSettings) -> pd.DataFrame:
    """Each has `ours`' rank, and takes checkpointing only if it must, or if the user asked."""
    own = dataclasses.replace(ours, checkpointing=bool(fitter.planner.settings.checkpointing))
    rows = [_row(fitter, spec, own) for spec in fitter.planner.baselines]
    return pd.DataFrame(rows, columns=[*_COLUMNS, "reason"])


def _row(fitter: Fitter, spec: RunSpec, settings: PickSettings) -> dict[str, Any]:
    planner, recomputing = fitter.planner, dataclasses.replace(settings, checkpointing=True)
    free = planner.settings.checkpointing is None and not settings.checkpointing
    free = free and planner.empty_model.supports_gradient_checkpointing
    weights = sum(parameter.numel() for parameter in planner.empty_model.parameters())
    least = fitter.seen(round(weights * _LEAST_BYTES[Baseline.of(spec, settings).name]))
    if free and fitter.limits.excess(Need(least, 0, 0)):  # That saves a trace.
        return _row(fitter, spec, recomputing)
    row = planner.baseline_row(spec, settings)
    if row["status"] != "ok":
        return {"baseline": str(spec), "fits": None, "reason": f"Not predicted: {row['detail']}"}
    need = Need.of(row, planner.target)
    excess = fitter.limits.excess(need)
    if excess and free:
        return _row(fitter, spec, recomputing)
    how = " with checkpointing" * bool(settings.checkpointing)
    reason = f"Does not fit: it needs {excess_text(excess)}{how}." if excess else f"Fits{how}."
    caveats = [note for note in (DENSE_EXPERTS, UNSHARDED) if note in row["detail"]]
    reason = " ".join([reason, *lost_options(settings), *caveats])
    figures = (
        str(spec),
        not excess,
        bool(settings.checkpointing),
        *need[:2],
        row["tokens_per_s_bound"],
    )
    return {**dict(zip(_COLUMNS, figures, strict=True)), "reason": reason}


# The set-ups that `pick` searches for one backend.


def search_space(spec: RunSpec, given: PickSettings, skeleton: Any) -> list[PickSettings]:
    """Every combination of what neither `given` nor the row's own options fix."""
    given, setups, misfits = with_overrides(spec, given), [], []
    recomputes = [False, True][: 1 + skeleton.supports_gradient_checkpointing]
    recomputes = recomputes if given.checkpointing is None else [given.checkpointing]
    for embeddings in [given.embeddings] if given.embeddings else ["dense", "packed"]:
        try:
            check_map(spec, dataclasses.replace(given, embeddings=embeddings), skeleton)
        except InputError as error:  # A map may name the embeddings, or have no glob for them.
            misfits.append(error)
            continue
        budgets = _budgets(dataclasses.replace(given, embeddings=embeddings), skeleton)
        for budget, checkpointing in itertools.product(budgets, recomputes):
            setups.append(dataclasses.replace(budget, checkpointing=checkpointing))
    if not setups:
        raise misfits[0]
    return setups


def leanest(setups: list[PickSettings]) -> list[PickSettings]:
    """One with a rotation and one without, since adapters can take more than one small block."""
    lean = [setup for setup in setups if (setup.active_blocks or 0) <= 1] or setups
    lean = [setup for setup in lean if setup.checkpointing] or lean
    return [setup for setup in lean if setup.embeddings == "packed"] or lean


def describe(settings: PickSettings) -> str:
    count = settings.active_blocks
    parts = [f"{count} active block{'s' * (count != 1)}"] if count else []
    if rank := settings.adapter_rank:
        parts.append(f"adapters of rank {rank}{'' if settings.mode.rotates else ' alone'}")
    parts += ["checkpointing"] * bool(settings.checkpointing)
    return ", ".join([*parts, f"embeddings {settings.embeddings}"])


def _budgets(base: PickSettings, skeleton: Any) -> list[PickSettings]:
    blocks = len(with_rotation(base, skeleton)[1].sizes)
    if base.active_blocks is not None or base.active_params is not None:
        return [base]
    counts = sorted({max(1, round(blocks * share)) for share in (0, 0.1, 0.2, 0.5, 1)})
    budgets = [dataclasses.replace(base, active_blocks=count) for count in counts]
    with contextlib.suppress(InputError):  # It has no adapters, or an option needs an active block.
        alone = dataclasses.replace(base, active_blocks=0)
        budgets.insert(0, with_rotation(alone, skeleton)[0])
    return budgets
