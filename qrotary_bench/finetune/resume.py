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
    BackendSpec,
    MapSpec,
    RunSpec,
    Spec,
    parse_spec,
)
from qrotary_bench.data.corpus import splits_digest
from qrotary_bench.errors import InputError
from qrotary_bench.files import check_no_user_files, train_outputs
from qrotary_bench.finetune.checkpoints import Checkpoints, Manifest, RunFolder, step_of
from qrotary_bench.finetune.results import model_damage, read_record
from qrotary_bench.finetune.settings import DEFAULT_KEEP, TrainSettings
from qrotary_bench.migrations import with_former_defaults
from qrotary_bench.reports.pairing import pairing_differences
from qrotary_bench.reports.records import TrainIdentity, TrainRecord, identity_of
from qrotary_bench.training.inputs import PreparedInputs, with_stored_settings

_LENGTHS = ("steps", "time_budget")
_BATCH = ("ranks", "batch_size", "grad_accum")  # Their product is the global batch size.


@dataclasses.dataclass
class StoredRun:
    """What `--out` holds: a finished run's record, and the newest intact checkpoint."""

    folder: RunFolder
    checkpoints: Checkpoints
    log: Callable[[str], None]
    record: TrainRecord | None = None

    @classmethod
    def find(
        cls, folder: RunFolder, settings: TrainSettings, log: Callable[[str], None]
    ) -> "StoredRun":
        stored = cls(folder, Checkpoints(folder), log)
        check_no_user_files(folder.path, train_outputs(settings.mode.rotates))
        if not settings.resume and (stored.checkpoints.paths() or folder.model.exists()):
            raise InputError(
                f"{folder.path} holds a run. Add --resume to continue it, or give another --out."
            )
        if folder.model.exists():
            stored.record = read_record(folder.path)
            if damage := model_damage(folder.model, stored.record):
                log(f"{folder.model} is damaged, and is exported again: {damage}")
                stored.record = None
                if not stored.checkpoints.paths():
                    raise InputError(f"{folder.path} has no checkpoint left. Give another --out.")
        if stored.record and stored._has_steps_after(stored.record):
            stored.record = None  # It has been extended since.
        return stored

    @property
    def identity(self) -> TrainIdentity | None:
        """The settings, the model and the data that it was begun with."""
        return self.record or (self._newest[1] if self._newest else None)

    def finished(self, inputs: PreparedInputs[TrainSettings], scratch: Path) -> TrainRecord | None:
        """Return the record if the command asks for nothing more, and prune to `--keep`."""
        if self.record is None:
            return None
        longer, data_changed = _check_changes(self.record, inputs, scratch, self.folder.path)
        if longer or data_changed or inputs.settings.export_dtype != self.record.export_dtype:
            return None
        # Finding the newest marks the damaged ones, which must not be all that is kept.
        keep, ranks = inputs.settings.keep or DEFAULT_KEEP, self.folder.ranks
        if len(self.checkpoints.paths()) > keep and self._newest and ranks.rank == 0:
            self.checkpoints.prune(keep)
        return self.record

    def with_file_options(self, settings: TrainSettings) -> TrainSettings:
        """Fill in `--keep` and `--export-dtype`, which hold until they are given again."""
        last = self.identity
        with contextlib.suppress(InputError):  # The record outlives a damaged or removed model.
            if not self._has_steps_after(record := read_record(self.folder.path)):
                last = record
        usual = max(DEFAULT_KEEP, len(self.checkpoints.paths()))
        keep = settings.keep or (last.keep if last else None) or usual
        dtype = settings.export_dtype or (last.export_dtype if last else "fp32")
        return dataclasses.replace(settings, keep=keep, export_dtype=dtype)

    def resume_point(
        self, inputs: PreparedInputs[TrainSettings], scratch: Path
    ) -> tuple[Path, bool] | None:
        """Return the checkpoint to resume from, and whether it was trained on other tokens."""
        if self._newest is None and self.record:
            raise InputError(
                f"{self.folder.path} has no checkpoint left to resume from. Start a new run with "
                f"--model {self.folder.model} and another --out."
            )
        if self._newest is None:
            return None
        path, manifest = self._newest
        longer, data_changed = _check_changes(manifest, inputs, scratch, self.folder.path)
        steps = inputs.settings.steps
        if data_changed and (steps <= step_of(path) if steps else self.record and not longer):
            raise InputError(
                f"The run in {self.folder.path} has taken {step_of(path):,} steps, so none is left "
                "for the changed data. Give more --epochs, --steps or --time-budget."
            )
        return path, data_changed

    def _has_steps_after(self, record: TrainRecord) -> bool:
        paths = self.checkpoints.paths()
        return bool(paths) and step_of(paths[0]) > (record.metrics["steps"] or 0)

    @functools.cached_property
    def _newest(self) -> tuple[Path, Manifest] | None:
        """The newest intact checkpoint. It is cached, because verifying it reads every file."""
        return self.checkpoints.newest_intact(self.log)


def with_stored_defaults(settings: TrainSettings, stored: TrainIdentity | None) -> TrainSettings:
    """Fill options in from the stored run, since defaults depend on the length, which may grow."""
    if stored is None:
        return settings
    then = stored.settings
    defaults: dict[str, Any] = {"interval": settings.interval or then["interval"]}
    defaults["lr"] = settings.lr or tuple(then["lr"])
    if settings.active_params is None and settings.active_blocks is None:
        # 0 is never a default, so a command that lacks it differs from the stored run.
        defaults["active_blocks"] = then["active_blocks"] or None
    former = RunSpec.parse(with_former_defaults(str(settings.backend)))
    if former.given.content == then["backend"]:
        defaults["backend"] = former
    return with_stored_settings(dataclasses.replace(settings, **defaults), stored.to_json())


def _check_changes(
    stored: TrainIdentity, inputs: PreparedInputs[TrainSettings], scratch: Path, out: Path
) -> tuple[bool, bool]:
    """Return whether `inputs` are longer and whether their tokens differ. Refuse other changes."""
    settings, current = inputs.settings, identity_of(inputs.shared)
    then, now = stored.settings, current.settings
    if then["backend"] != now["backend"]:
        _refuse_other_map(parse_spec(then["backend"]), settings.backend.given, out)
    longer = [name for name in _LENGTHS if (now[name] or 0) > (then[name] or math.inf)]
    digest, whole_rows = current.data.digest, current.data.longest
    if longer and digest != stored.data.digest and not stored.data.whole:  # It read less.
        width = None if whole_rows else settings.seq_len
        digest = splits_digest(scratch, width, stored.data.to_json())
    data_changed = digest != stored.data.digest
    accepted = data_changed and settings.accept_changed_data
    free = () if settings.schedule != "constant" else _LENGTHS if accepted else longer
    batch, new_batch = (math.prod(each[name] for name in _BATCH) for each in (then, now))
    ignored = ["compile", *free, *_BATCH * (batch == new_batch)]  # Compiling may have failed.
    ignored += ["checkpointing", "offload_activations"]
    if whole_rows and stored.data.longest:  # It follows from the data.
        ignored += ["seq_len"]
    parts = ["data"] * (data_changed and not accepted)
    parts += pairing_differences(
        stored, dataclasses.replace(current, data=stored.data), True, ignored
    )
    if not parts:
        return bool(longer), data_changed
    remedy = "Resume with its settings, or give another --out."
    if parts[0] == "data" and batch == new_batch:
        remedy = _data_remedy(stored)
    elif then["ranks"] != now["ranks"] and batch != new_batch:
        remedy = _batch_remedy(batch, now)
    elif "model" in parts and stored.data.rules == 1:  # Legacy: the live model's digest differs.
        remedy += " The release that began it ignored any adapter beside the weights: move it away."
    elif accepted and then["steps"] not in (None, now["steps"]) and not free:
        remedy = f"Its {settings.schedule} schedule needs the same length: --steps {then['steps']}."
    elif longer and len(parts) == 1 and settings.schedule != "constant":
        remedy = (
            f"A {settings.schedule} schedule depends on the run's length, so the run cannot grow. "
            f"Finish it, and start a new run with --model {out / 'model'} and another --out."
        )
    raise InputError(f"The run in {out} and this one differ in {', '.join(parts)}. {remedy}")


def _refuse_other_map(then: Spec, now: Spec, out: Path) -> None:
    """Refuse a changed backend map, quoting only the first difference, since maps are long."""
    if isinstance(then, BackendSpec) and isinstance(now, BackendSpec):
        return
    change = f"it had {then.label}, and this one has {now.label}"
    if isinstance(then, MapSpec) and isinstance(now, MapSpec):
        entries = ([f"{g!r}: {member}" for g, member in each.entries] for each in (then, now))
        for old, new in itertools.zip_longest(*entries, fillvalue="no more globs"):
            if old != new:
                change = f"where its map had {old}, {now.file or 'this one'} has {new}"
                break
    raise InputError(
        f"The run in {out} and this one differ in backend: {change}. Resume with the backend in "
        "its checkpoint.json, or give another --out."
    )


def _batch_remedy(sequences: int, now: Mapping[str, Any]) -> str:
    each, rest = divmod(sequences, now["ranks"])
    remedy = "Use a number of ranks that divides it."
    if not rest:
        size = max(n for n in range(1, now["batch_size"] + 1) if each % n == 0)
        remedy = f"Give --batch-size {size} --grad-accum {each // size}."
    return f"Its steps have {sequences} sequences over all ranks, and that must stay. {remedy}"


def _data_remedy(stored: TrainIdentity) -> str:
    cause = "Give the data that it had, or add"
    if stored.data.rules == 1:  # Legacy: only the live tokenizer shows that the tokens differ.
        cause = (
            "An earlier release began it, and the same files can give other tokens now: tool "
            "calls, reasoning, stop tokens and held-out files are read as they should be. Add"
        )
    return f"{cause} --accept-changed-data to resume from its checkpoint with the new tokens."
