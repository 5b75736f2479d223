"""The record of one run, which every later release must go on reading, and the folder that holds
it."""

import contextlib
import hashlib
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import qrotary_bench
from qrotary_bench.backends.spec import TODAYS_DEFAULTS, as_stored, is_map, with_former_defaults
from qrotary_bench.errors import InputError, one_line
from qrotary_bench.files import REPORT_FILES, atomic_write, refuse_foreign, slug
from qrotary_bench.migrations import readable_version
from qrotary_bench.text_files import read_text

# Whether runs were made on the same task, whose model and data may differ by seed.

RecordView = Mapping[str, Any]


def is_own_task(record: RecordView) -> bool:
    return bool(record["settings"].get("task"))


def changed(a: RecordView, b: RecordView, part: str) -> bool:
    """On any seed that both know. `task` is all but the training batches, and `train` is those."""
    ours, theirs = a["data"]["by_seed"], b["data"]["by_seed"]
    return any(ours[seed][part] != theirs[seed][part] for seed in ours if seed in theirs)


def task_differences(a: RecordView, b: RecordView) -> list[str]:
    if a["data"]["by_seed"].keys().isdisjoint(b["data"]["by_seed"]):
        return ["every seed, so that nothing shows their task to be the same"]
    names = {"task": "the task", "train": "the training batches"}
    return [name for part, name in names.items() if changed(a, b, part)]


# The record of one run: a JSON file that every later release must go on reading.

FORMAT_VERSION = 1
REFERENCE = "dense"
TOLERANCE = 0.05

Record = dict[str, Any]

_SHAPE: dict[str, Any] = {
    "label": str,
    "spec": str,
    "baseline": bool,
    "seed": int,
    "lr": float | int,
    "status": str,
    "detail": str,
    "engine": str | None,
    **dict.fromkeys(("settings", "model", "data", "versions", "hardware"), dict),
    **dict.fromkeys(("metrics", "memory", "heldout"), dict),
    **dict.fromkeys(("notes", "probe_seconds", "steps", "layers"), list),
}
# Settings that need not be equal for losses to pair. The digests stand for the model and the data.
_FREE = {"model", "data", "eval_data", "engine", "device", "seeds", "encoding", "trust_remote_code"}
_FREE |= {"revision", "task"}
_FREE |= {f"{kind}_column" for kind in ("text", "prompt", "answer", "messages")}
# What a record ran with if it is older than the option.
_LATER_SETTINGS: dict[str, Any] = {"compile": False, "adapter_rank": None, "adapter_lr": None}
_LATER_SETTINGS |= {"clip": 0.0, "warmup_steps": 0, "schedule": "constant"}
_EARLY_ADAPTER_LR = 5e-4


def new_record(
    method: Mapping[str, Any],
    seed: int,
    lr: float,
    shared: Mapping[str, Any],
    result: Mapping[str, Any],
) -> Record:
    blank = {key: kind() if kind in (dict, list) else None for key, kind in _SHAPE.items()}
    head = {"format_version": FORMAT_VERSION, **blank, **method, "seed": seed, "lr": lr}
    return {**head, "adapter_lr": None, **TODAYS_DEFAULTS, **shared, **result}


def record_paths(folder: Path) -> list[Path]:
    """In the order in which they were first made."""
    return sorted((folder / "runs").glob("[!.]*.json"))


def read_records(folder: Path) -> list[Record]:
    return [_read(path) for path in record_paths(folder)]


def with_distinct_labels(records: Sequence[Record]) -> list[Record]:
    """Two folders may each have a `plan.json` of their own, and those are two rows."""
    rows = dict.fromkeys((record["label"], record["spec"]) for record in records)
    labels: dict[tuple[str, str], str] = {}
    for label, spec in rows:
        taken = {*labels.values(), *(other for other, _ in rows if other != label)}
        numbered = itertools.chain([label], (f"{label}#{number}" for number in itertools.count(2)))
        labels[label, spec] = next(each for each in numbered if each not in taken)
    return [{**record, "label": labels[record["label"], record["spec"]]} for record in records]


def best_rate(records: Sequence[Record]) -> float:
    """Among one row's runs, the rate with the lowest validation loss on the sweep's seed."""
    swept = [record for record in records if record["seed"] == records[0]["seed"]]
    scores = {
        record["lr"]: (record["status"] != "ok", record["metrics"].get("validation_loss", math.inf))
        for record in swept
    }
    return min(scores, key=scores.__getitem__)


def says_emulated(engine: str | None, notes: str) -> bool:
    """Whether a time is a stand-in's. The engines' notes say so, in the oldest records too."""
    said = re.search("is emulated|Triton's interpreter|the time is not", notes)
    return "emulated" in str(engine).split("+") or bool(said)


def padded(record: Record) -> bool:
    """Whether padding took a share of its time that would show in a speed.

    A record without `padding_share` padded every batch, to at most the sequence length.
    """
    settings, share = record["settings"], record["metrics"].get("padding_share")
    if "padding_share" not in record["metrics"] and (settings.get("batch_size") or 1) > 1:
        room = (
            len(record["steps"])
            * settings["batch_size"]
            * settings["grad_accum"]
            * settings["seq_len"]
        )
        share = 1 - sum(step["tokens"] for step in record["steps"]) / room if room else 0
    return (share or 0) > 0.02


def repeating_options(record: Mapping[str, Any]) -> dict[str, Any]:
    """The options that make a run again, under today's defaults."""
    settings = _settings(record)
    if "longest" in record["data"]:  # Its rows were whole. A length would cut any longer ones.
        settings["seq_len"] = None
    beside = settings["adapter_rank"] and settings.get("active_blocks") != 0
    if beside and settings["lr"] and record["data"].get("rules", 1) < 3:  # It did not follow `lr`.
        settings["adapter_lr"] = settings["adapter_lr"] or _EARLY_ADAPTER_LR
    for name in ("warmup_steps", "schedule"):
        settings[name] = None if settings[name] == _LATER_SETTINGS[name] else settings[name]
    on_gpu = bool(record.get("hardware", {}).get("gpu"))
    return {**settings, "no_compile": on_gpu and not settings["compile"]}


def masters_place(record: Record) -> str | None:
    """`host` or `disk`, if the run stored masters that its peak of tensors does not count."""
    on_gpu, kind = bool(record["hardware"].get("gpu")), record["settings"].get("master")
    place = kind if kind in ("host", "disk") else "host" if on_gpu else "disk"
    return place if record["metrics"].get("master_bytes") and (on_gpu or place == "disk") else None


def differences(a: Mapping[str, Any], b: Mapping[str, Any], strict: bool = False) -> list[str]:
    """Why two runs cannot be paired. With `strict`, why they cannot share a folder."""
    found = [part for part in ("model", "data") if a[part]["digest"] != b[part]["digest"]]
    configs = {run["model"].get("config_digest") for run in (a, b)} - {None}
    found += ["the model's config"] * (len(configs) > 1 and "model" not in found)
    if is_own_task(a) and is_own_task(b):
        found = task_differences(a, b)
    elif is_own_task(a) or is_own_task(b):
        return ["the task"]
    return found + setting_differences(a, b, strict)


def setting_differences(a: Mapping[str, Any], b: Mapping[str, Any], strict: bool) -> list[str]:
    found = []
    free = _FREE - {"engine", "device", "seeds"} if strict else _FREE
    ours, theirs = _settings(a), _settings(b)
    for key in [key for key in ours if key in theirs and key not in free]:
        if ours[key] != theirs[key]:
            found.append(f"{key} ({ours[key]} and {theirs[key]})")
    return found


def _settings(record: Mapping[str, Any]) -> dict[str, Any]:
    settings = {**_LATER_SETTINGS, **record["settings"]}
    return {**settings, "adapter_rank": settings["adapter_rank"] or 0}


def _read(path: Path) -> Record:
    remedy = "Remove it, and run the comparison again to replace it."
    try:
        record = json.loads(path.read_bytes(), parse_constant=_refuse)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({one_line(error)}). {remedy}") from error
    if readable_version(record, FORMAT_VERSION, path) is None:
        raise InputError(f"{path} is not a run's record. Move it out of the folder.")
    for key, kind in _SHAPE.items():
        if key not in record or not isinstance(record[key], kind):
            raise InputError(f"{path} is damaged: its {key} is missing or misshapen. {remedy}")
    record["spec"] = as_stored(record["spec"], record)
    if _has_former_default(record):
        note = f"It ran as {record['spec']}, the default of the release that began it."
        record["notes"] += [note] * (note not in record["notes"])
    return record


def _has_former_default(record: Record) -> bool:
    """One that its label does not show."""
    typed, spec = record["label"].partition("#")[0], record["spec"]
    return not is_map(spec) and typed != spec and with_former_defaults(typed) == spec


def _refuse(constant: str) -> None:
    raise ValueError(f"it holds {constant}, which no run writes")


# The results' folder while a comparison writes to it.

RESULTS = Path("qrotary-results")
_TOLERANCE_FILE = "tolerance.json"


class ResultsFolder:
    """For a folder that is `held`, and only for the settings that its records were made with."""

    def __init__(self, path: Path, shared: Mapping[str, Any]) -> None:
        if (path / "checkpoints").exists() or (path / "run.json").exists():
            raise InputError(f"{path} holds a run of train. Give another --out.")
        refuse_foreign(path, (*REPORT_FILES, _TOLERANCE_FILE))
        self.path, self.records = path, read_records(path)
        self._paths: dict[tuple[str, int, float], Path] = {}
        # The caller sets these aside, so their settings bind nothing.
        self.of_changed_task = [r for r in self.records if _has_changed_task(r, shared)]
        kept = [record for record in self.records if record not in self.of_changed_task]
        for record in kept:
            if found := differences(record, _with_seeds(shared, 0), strict=True):
                raise InputError(
                    f"{path} holds results that differ in {', '.join(found)}. Give another --out."
                )
        seed = kept[0]["seed"] if kept else None
        if len(shared["settings"]["lr"]) > 1 and seed not in (None, shared["settings"]["seeds"][0]):
            raise InputError(
                f"{path} holds a sweep of rates on seed {seed}. Begin --seeds with {seed}, or give "
                "another --out."
            )

    def finished(self, label: str, seed: int, lr: float) -> Record | None:
        """A run that need not be made again. One that diverged would only diverge again."""
        found = (r for r in self.records if _key(r) == (label, seed, lr))
        return next((record for record in found if record["status"] in ("ok", "diverged")), None)

    def set_aside(self, stale: Sequence[Record]) -> Path:
        """Move records into a new folder under `earlier`, which `report` can read."""
        numbered = (self.path / "earlier" / str(number) for number in itertools.count(1))
        target = next(path for path in numbered if not path.exists())
        (target / "runs").mkdir(parents=True)
        for path, record in zip(record_paths(self.path), read_records(self.path), strict=True):
            if record in stale:
                self._paths[_key(record)] = path  # Its successor keeps its place.
                path.rename(target / "runs" / path.name)
        self.records = [record for record in self.records if record not in stale]
        return target

    def reserve(self, label: str, seed: int, lr: float) -> Path:
        """Files are numbered as the runs are planned, so that rows keep their order."""
        key, runs = (label, seed, lr), self.path / "runs"
        if key not in self._paths:
            name = f"{slug(label)}-seed{seed}-{hashlib.sha256(repr(key).encode()).hexdigest()[:6]}"
            known = [*runs.glob("[0-9][0-9][0-9][0-9]-*.json"), *self._paths.values()]
            number = max((int(file.name[:4]) for file in known), default=0) + 1
            self._paths[key] = next(runs.glob(f"*-{name}.json"), runs / f"{number:04d}-{name}.json")
        return self._paths[key]

    def save(self, record: Record) -> None:
        path = self.reserve(*_key(record))
        path.parent.mkdir(exist_ok=True)
        atomic_write(path, json.dumps(record, allow_nan=False).encode())
        self.records = [r for r in self.records if _key(r) != _key(record)] + [record]


def default_folder(shared: Mapping[str, Any]) -> Path:
    """The same command finds its folder again, also with more seeds. Any other gets a new one."""
    # Not the whole account of the data: a folder that was read may have gained these results.
    facts = {**_with_seeds(shared, 1), "data": shared["data"]["digest"]}
    identity = json.dumps([qrotary_bench.__version__, facts], sort_keys=True).encode()
    model = slug(Path(shared["settings"].get("task") or shared["settings"]["model"]).name)
    return RESULTS / f"{model}-{hashlib.sha256(identity).hexdigest()[:8]}"


def default_date(model: str) -> str | None:
    """The day that this model's chat template printed for the default folders that exist.

    The date is among the tokens, so only with it does a command find its folder on another day.
    """
    dates = []
    for folder in RESULTS.glob(f"{slug(Path(model).name)}-{'[0-9a-f]' * 8}"):
        with contextlib.suppress(InputError):  # A damaged folder stops only its own command.
            dates += [record["data"].get("date") for record in read_records(folder)]
    return max(filter(None, dates), default=None)


def store_tolerance(folder: Path, tolerance: float) -> None:
    """It changes no run, so it is no part of a record. The default needs no file."""
    if tolerance != TOLERANCE or (folder / _TOLERANCE_FILE).exists():
        atomic_write(folder / _TOLERANCE_FILE, json.dumps(tolerance).encode())


def stored_tolerance(folder: Path) -> float | None:
    path = folder / _TOLERANCE_FILE
    try:
        return checked_tolerance(json.loads(read_text(path))) if path.exists() else None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({one_line(error)}). Remove it.") from error


def checked_tolerance(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= 1:
        raise InputError(
            f"--tolerance is a share of the reference's gain, above 0 and at most 1, not "
            f"{value!r}. For 5%, give 0.05."
        )
    return float(value)


def _has_changed_task(record: Record, shared: Mapping[str, Any]) -> bool:
    """Other steps read other training batches, and that is no change of the task."""
    if not (is_own_task(record) and is_own_task(shared)):
        return False
    alike = not setting_differences(record, _with_seeds(shared, 0), strict=True)
    return changed(record, shared, "task") or (alike and changed(record, shared, "train"))


def _with_seeds(shared: Mapping[str, Any], count: int) -> dict[str, Any]:
    """With only its first so many seeds, or with no such setting."""
    settings = dict(shared["settings"])
    if seeds := settings.pop("seeds")[:count]:
        settings["seeds"] = seeds
    return {**shared, "settings": settings}


def _key(record: Record) -> tuple[str, int, float]:
    return record["label"], record["seed"], record["lr"]
