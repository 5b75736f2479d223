"""The record of one run: a JSON file that every later release must go on reading."""

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qrotary_bench.backends.maps.former import TODAYS_DEFAULTS, as_stored, with_former_defaults
from qrotary_bench.backends.maps.spec import is_map
from qrotary_bench.errors import InputError, one_line
from qrotary_bench.format_versions import readable_version
from qrotary_bench.reports.tasks.identity import is_own_task, task_differences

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
