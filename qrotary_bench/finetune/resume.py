"""Whether a command resumes a stored run, and how it may differ from that run."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qrotary_bench.backends.spec import (
    MapSpec,
    as_stored,
    content_of,
    is_map,
    label_of,
    with_former_defaults,
)
from qrotary_bench.data.corpus import splits_digest
from qrotary_bench.errors import InputError
from qrotary_bench.files import refuse_foreign, train_results
from qrotary_bench.finetune.checkpoints import Checkpoints, RunFolder, step_of
from qrotary_bench.finetune.results import model_damage, read_record
from qrotary_bench.finetune.settings import DEFAULT_KEEP, TrainSettings
from qrotary_bench.reports.records import differences
from qrotary_bench.training.inputs import PreparedInputs, with_stored

_LENGTHS = ("steps", "time_budget")
_BATCH = ("ranks", "batch_size", "grad_accum")  # A step's sequences are their product.


@dataclasses.dataclass
class StoredRun:
    """What `--out` holds: a finished run's record, and the newest whole checkpoint."""

    folder: RunFolder
    checkpoints: Checkpoints
    say: Callable[[str], None]
    record: dict[str, Any] | None = None

    @classmethod
    def find(
        cls, folder: RunFolder, settings: TrainSettings, say: Callable[[str], None]
    ) -> "StoredRun":
        stored = cls(folder, Checkpoints(folder), say)
        refuse_foreign(folder.path, train_results(settings.rotates))
        if not settings.resume and (stored.checkpoints.paths() or folder.model.exists()):
            raise InputError(
                f"{folder.path} holds a run already. Add --resume to go on, or give another --out."
            )
        if folder.model.exists():
            stored.record = read_record(folder.path)
            if damage := model_damage(folder.model, stored.record):
                say(f"{folder.model} is damaged, and is exported again: {damage}")
                stored.record = None
                if not stored.checkpoints.paths():
                    raise InputError(f"{folder.path} has no checkpoint left. Give another --out.")
        newest = stored._newest_step()
        if stored.record and newest > stored.record["metrics"].get("steps", newest):
            stored.record = None  # It has been made longer since.
        return stored

    @property
    def facts(self) -> dict[str, Any] | None:
        """The settings, the model and the data that it was begun with."""
        return self.record or (self._newest[1] if self._newest else None)

    def finished(
        self, inputs: PreparedInputs[TrainSettings], scratch: Path
    ) -> dict[str, Any] | None:
        """The record, if the command asks for nothing more."""
        if self.record is None:
            return None
        longer, other_data = _changes(self.record, inputs, scratch, self.folder.path)
        settings, exported = inputs.settings, self.record.get("export_dtype", "fp32")
        if longer or other_data or settings.export_dtype != exported:
            return None
        # Finding the newest marks the damaged ones, which must not be all that is kept.
        keep, ranks = settings.keep or DEFAULT_KEEP, self.folder.ranks
        if len(self.checkpoints.paths()) > keep and self._newest and ranks.rank == 0:
            self.checkpoints.prune(keep)
        return self.record

    def with_lasting_options(self, settings: TrainSettings) -> TrainSettings:
        """What a run was last told about its files holds until it is told otherwise."""
        last = self.record or (self._newest[1] if self._newest else {})
        with contextlib.suppress(InputError):  # It outlives a model that is damaged or removed.
            record = read_record(self.folder.path)
            if self._newest_step() <= record["metrics"].get("steps", 0):
                last = record
        keep = settings.keep or last.get("keep") or max(DEFAULT_KEEP, len(self.checkpoints.paths()))
        dtype = settings.export_dtype or last.get("export_dtype") or "fp32"
        return dataclasses.replace(settings, keep=keep, export_dtype=dtype)

    def idle_options(self, settings: TrainSettings) -> list[str]:
        """Those that were given to a finished run, and would have changed how it went."""
        record = self.record or {}
        idle = {name: getattr(settings, name) for name in ("eval_every", "save_every")}
        other = "no_compile" if record["settings"].get("compile") else "compile"
        idle[other] = getattr(settings, other)
        idle["samples"] = settings.samples == 0 and "samples" in record.get("checks", {})
        return [name for name, given in idle.items() if given]

    def start(
        self, inputs: PreparedInputs[TrainSettings], scratch: Path
    ) -> tuple[Path, bool] | None:
        """The checkpoint to go on from, and whether it was trained on other tokens."""
        if self._newest is None and self.record:
            raise InputError(
                f"{self.folder.path} has no checkpoint left to go on from. Start a new run with "
                f"--model {self.folder.model} and another --out."
            )
        if self._newest is None:
            return None
        path, facts = self._newest
        longer, other_data = _changes(facts, inputs, scratch, self.folder.path)
        steps = inputs.settings.steps
        if other_data and (steps <= step_of(path) if steps else self.record and not longer):
            raise InputError(
                f"The run in {self.folder.path} has taken {step_of(path):,} steps, so none is left "
                "for the changed data. Give more --epochs, --steps or --time-budget."
            )
        return path, other_data

    def _newest_step(self) -> int:
        return max(map(step_of, self.checkpoints.paths()), default=0)

    @functools.cached_property
    def _newest(self) -> tuple[Path, dict[str, Any]] | None:
        """Finding it reads every file."""
        return self.checkpoints.newest_whole(self.say)


def with_stored_defaults(
    settings: TrainSettings, stored: Mapping[str, Any] | None
) -> TrainSettings:
    """Defaults follow from the run's length, which may grow, and from which blocks rotate."""
    then = stored["settings"] if stored else {}
    defaults: dict[str, Any] = {"interval": settings.interval or then.get("interval")}
    defaults["lr"] = settings.lr or tuple(then.get("lr", ()))
    if settings.active_params is None and settings.active_blocks is None:
        # 0 is never a default, so a command that lacks it differs from the stored run.
        defaults["active_blocks"] = then.get("active_blocks") or None
    former = with_former_defaults(settings.backend)
    if stored and content_of(former) == as_stored(then.get("backend", ""), stored):
        defaults["backend"] = former
    return with_stored(dataclasses.replace(settings, **defaults), stored)


def _changes(
    stored: Mapping[str, Any], inputs: PreparedInputs[TrainSettings], scratch: Path, out: Path
) -> tuple[bool, bool]:
    """Whether `inputs` run for longer, and on other tokens. Raises if they cannot go on."""
    if backend := stored["settings"].get("backend"):
        meant = {**stored["settings"], "backend": as_stored(backend, stored)}
        stored = {**stored, "settings": meant}
    settings, then, now = inputs.settings, stored["settings"], inputs.shared["settings"]
    if (begun := then.get("backend", now["backend"])) != now["backend"]:
        _refuse_other_map(begun, settings.backend, out)
    longer = [name for name in _LENGTHS if (now[name] or 0) > (then.get(name) or float("inf"))]
    digest, whole_rows = inputs.shared["data"]["digest"], "longest" in inputs.shared["data"]
    if longer and digest != stored["data"]["digest"]:  # The shorter run read less.
        width = None if whole_rows else settings.seq_len
        if not stored["data"]["whole"]:
            digest = splits_digest(scratch, width, stored["data"])
    other_data = digest != stored["data"]["digest"]
    accepted = other_data and settings.accept_changed_data
    free = () if settings.schedule != "constant" else _LENGTHS if accepted else longer
    batch, new_batch = (math.prod(each.get(name, 1) for name in _BATCH) for each in (then, now))
    regrouped = _BATCH if batch == new_batch else ()
    kept = {name: value for name, value in now.items() if name not in (*free, *regrouped)}
    if whole_rows and "longest" in stored["data"]:  # They follow from the data and the memory.
        del kept["seq_len"], kept["checkpointing"]
    kept["compile"] = then.get("compile", False)  # It may change, as after a failure.
    found = differences(stored, {**inputs.shared, "settings": kept, "data": stored["data"]}, True)
    if other_data and not accepted:
        found.insert(0, "data")
    if not found:
        return bool(longer), other_data
    remedy = "Resume with its settings, or give another --out."
    if found[0] == "data" and batch == new_batch:
        remedy = _about_data(stored)
    elif then.get("ranks", 1) != now["ranks"] and batch != new_batch:
        remedy = _about_batch(batch, now)
    elif "model" in found and stored["data"].get("rules", 1) == 1:
        remedy += " The release that began it ignored any adapter beside the weights: move it away."
    elif accepted and then.get("steps") not in (None, now["steps"]) and not free:
        remedy = f"Its {settings.schedule} schedule needs the same length: --steps {then['steps']}."
    elif longer and len(found) == 1 and settings.schedule != "constant":
        remedy = (
            f"A {settings.schedule} schedule was laid out for its length, so it cannot grow. "
            f"Finish it, and start a new run with --model {out / 'model'} and another --out."
        )
    raise InputError(f"The run in {out} and this one differ in {', '.join(found)}. {remedy}")


def _refuse_other_map(then: str, now: str, out: Path) -> None:
    """Two whole maps are too long for a message, so it shows where they part."""
    if not is_map(then) and not is_map(now):
        return
    change = f"it had {label_of(then)}, and this one has {label_of(now)}"
    if is_map(then) and is_map(now):
        maps = MapSpec.of(then), MapSpec.of(now)
        entries = ([f"{g!r}: {m.strip()}" for g, m in each.entries.items()] for each in maps)
        for old, new in itertools.zip_longest(*entries, fillvalue="no more globs"):
            if old != new:
                change = f"where its map had {old}, {maps[1].name or 'this one'} has {new}"
                break
    raise InputError(
        f"The run in {out} and this one differ in backend: {change}. Resume with the backend in "
        "its checkpoint.json, or give another --out."
    )


def _about_batch(sequences: int, now: Mapping[str, Any]) -> str:
    each, rest = divmod(sequences, now["ranks"])
    remedy = "Take a number of ranks that divides it."
    if not rest:
        size = max(n for n in range(1, now["batch_size"] + 1) if each % n == 0)
        remedy = f"Give --batch-size {size} --grad-accum {each // size}."
    return f"Its steps have {sequences} sequences over all ranks, and that must stay. {remedy}"


def _about_data(stored: Mapping[str, Any]) -> str:
    cause = "Give the data that it had, or add"
    if stored["data"].get("rules", 1) == 1:
        cause = (
            "An earlier release began it, and the same files can give other tokens now: tool "
            "calls, reasoning, stop tokens and held-out files are read as they should be. Add"
        )
    return f"{cause} --accept-changed-data to go on from its checkpoint with today's tokens."
