"""Upgrade what earlier releases stored to the shape that this release writes.

A reader passes the plain JSON through one `upgrade_*` function, so that other code sees a single
shape. Version 1 had several shapes, so an upgrade tests for keys and not for the version. Upgraded
records get written back, so it is idempotent. It runs before validation, so it passes values of the
wrong type through. What needs the live model or tokenizer is marked `# Legacy:` where it happens.
"""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from qrotary_bench.backends.spec import (
    BackendSpec,
    MapSpec,
    is_map,
    parse_spec,
)
from qrotary_bench.errors import InputError

Json = dict[str, Any]

RECORD_VERSION, CHECKPOINT_VERSION, ROTATION_STATE_VERSION = 2, 2, 3
# Records and checkpoints have this entry if their specs mean the formats' current defaults.
CURRENT_DEFAULTS = {"format_defaults": 2}
_FORMER_DEFAULTS = {"mxfp8": {"scale_rule": "floor"}}
# What a run used if it is older than the option.
_BEFORE_OPTIONS: Json = {"compile": False, "adapter_rank": 0, "adapter_lr": None}
_BEFORE_OPTIONS |= {"clip": 0.0, "warmup_steps": 0, "schedule": "constant"}
_BEFORE_OPTIONS |= {"adapter_alpha": None, "adapter_dropout": 0.0, "adapter_targets": []}
_BEFORE_OPTIONS |= {"offload_activations": False}
# A rotation's state leaves these out of its schedule while they are at their defaults.
ABSENT_SETTINGS: Json = dict.fromkeys(("adapter_rank", "adapter_alpha", "adapter_targets"))
_EARLY_ADAPTER_LR = 5e-4
# Every line, outside the code blocks, of a model card that quoted the data.
_OLD_CARD_LINE = re.compile(
    r"|---|(library_name|pipeline_tag|base_model\w*): .*|# A fine-tune of .*|- .*"
    r"|## (The backend of each matrix|Command|Results)|The first glob that matches decides\."
    r"|Before is the base .* greedily\.|### Held-out sample \d+|(Prompt|Reference|Before|After):"
)


def has_version(stored: object, newest: int, name: object) -> bool:
    """Return whether `stored` has a format version. Raise InputError if it is a later release's."""
    version = stored.get("format_version") if isinstance(stored, Mapping) else None
    if isinstance(version, int) and version > newest:
        raise InputError(
            f"{name} has format version {version}, and this release reads up to {newest}. "
            "Upgrade qrotary-bench (pip install --upgrade)."
        )
    return isinstance(version, int) and version >= 1


def upgrade_identity(stored: Mapping[str, Any]) -> Json:
    """Upgrade the `settings` and the `data`, which records and checkpoints both have."""
    stored = dict(stored)
    if settings := _get(stored, "settings", dict):
        rank = {"adapter_rank": 0} if settings.get("adapter_rank") is None else {}
        stored["settings"] = {**_BEFORE_OPTIONS, **settings, **rank}
    if data := _get(stored, "data", dict):
        stored["data"] = {**data, "rules": data.get("rules", 1)}
    return stored


def upgrade_run_record(stored: Json) -> Json:
    """Upgrade one of a comparison's `runs/*.json`."""
    missing = ["code"] * ("code" not in stored)
    if stored.get("status") == "ok":
        missing += ["gradient_errors"] * ("gradient_errors" not in stored)
        missing += ["padding_share"] * ("padding_share" not in _get(stored, "metrics", dict))
    record = _upgrade_record(upgrade_identity(stored), missing)
    if "padding_share" in missing:
        record["estimated_padding_share"] = _estimate_padding(record)
    record["steps"] = _upgrade_steps(record.get("steps"))
    spec, typed = _get(record, "spec", str), _get(record, "label", str).partition("#")[0]
    if spec and "format_defaults" not in record:
        spec = record["spec"] = with_former_defaults(spec)
    if not is_map(spec) and typed != spec and with_former_defaults(typed) == spec:
        note = f"It ran as {spec}, the default of the release that began it."
        if isinstance(notes := record.get("notes"), list) and note not in notes:
            record["notes"] = [*notes, note]
    return {**CURRENT_DEFAULTS, **record}


def upgrade_train_record(stored: Json) -> Json:
    """Upgrade `train`'s `run.json`."""
    record = _upgrade_record(upgrade_manifest(stored), [])
    later: Json = {"epochs": None, "shard": False, "model_files": []}
    return {**record, **{key: value for key, value in later.items() if key not in record}}


def upgrade_manifest(stored: Json) -> Json:
    """Upgrade a checkpoint's `checkpoint.json`."""
    stored = upgrade_identity(stored)
    if "format_defaults" not in stored and (spec := _get(stored, "settings.backend", str)):
        stored["settings"]["backend"] = with_former_defaults(spec)
    stored.setdefault("export_dtype", "fp32")
    return {**stored, **CURRENT_DEFAULTS}


def upgrade_progress(stored: Json) -> Json:
    """Upgrade a checkpoint's `progress.json`. Counters that it lacks start from zero."""
    return {**stored, "steps": _upgrade_steps(stored["steps"])}


def upgrade_rotation_state(state: Json) -> Json:
    """Upgrade a `Rotation.state_dict()`. It omits these keys if it can, to remain version 1."""
    schedule = {**ABSENT_SETTINGS, **state["schedule"]}
    shard_size = (state.get("shard") or (0, 1))[1]  # All the ranks shared one copy.
    return {"expert_adapters": False, "shard_size": shard_size, **state, "schedule": schedule}


def upgrade_card(card: bytes) -> bytes:
    """Reword a model card as this release writes it, so that only its owner's edits differ."""
    return card.replace(b"- Frozen blocks were held as: ", b"- Backend of the frozen blocks: ")


def is_old_card(card: bytes) -> bool:
    """Return whether a model card is an unedited one of those that quoted samples and paths."""
    text = re.sub(r"(?ms)^(`{3,})\w+$.*?^\1$", "", card.decode(errors="replace"))
    return "decoded greedily" in text and all(map(_OLD_CARD_LINE.fullmatch, text.split("\n")))


def with_former_defaults(spec: str) -> str:
    """Return the spec with each option that has since changed its default at its former one."""
    if not any(name in spec for name in _FORMER_DEFAULTS):
        return spec
    parsed = parse_spec(spec)
    if isinstance(parsed, MapSpec):
        entries = tuple((glob, _pin_former_defaults(member)) for glob, member in parsed.entries)
        return str(dataclasses.replace(parsed, entries=entries))
    return str(_pin_former_defaults(parsed))


def has_early_adapters(data: Mapping[str, Any]) -> bool:
    """Return whether a run was begun when LoRA adapters skipped experts and ignored `--lr`."""
    return data.get("rules") in (1, 2)


def _pin_former_defaults(spec: BackendSpec) -> BackendSpec:
    return spec.with_defaults(_FORMER_DEFAULTS.get(spec.name, {}))


def _says_emulated(engine: str | None, notes: str) -> bool:
    """Return whether a run was emulated, going by the wording that engines' notes used to have."""
    phrase = re.search("is emulated|Triton's interpreter|the time is not", notes)
    return "emulated" in str(engine).split("+") or bool(phrase)


def _upgrade_record(record: Json, missing: list[str]) -> Json:
    """Upgrade what both kinds of record have. `missing` are keys that this one is too old for."""
    settings, model, data = (_get(record, part, dict) for part in ("settings", "model", "data"))
    if "emulated" not in record:
        record["emulated"] = _says_emulated(record.get("engine"), str(record.get("notes")))
    missing = missing + ["commit"] * (model.get("pretrained") is True and "commit" not in model)
    if missing:
        record["predates"] = missing
    with_rotation = settings.get("adapter_rank") and settings.get("active_blocks") != 0
    if with_rotation and settings.get("lr") and has_early_adapters(data):
        record["implied_adapter_lr"] = _EARLY_ADAPTER_LR
    return {**record, "format_version": RECORD_VERSION}


def _upgrade_steps(steps: Any) -> Any:
    if not isinstance(steps, list):
        return steps
    return [{**s, "compiled": s.get("compiled", False)} if type(s) is dict else s for s in steps]


def _estimate_padding(record: Json) -> float:
    """Return an upper bound for a run that padded every batch, to at most the sequence length."""
    shape = [_get(record, f"settings.{n}", int) for n in ("batch_size", "grad_accum", "seq_len")]
    counts = [_get(step, "tokens", int) for step in _get(record, "steps", list)]
    tokens, room = sum(counts), len(counts) * math.prod(shape)
    return 1 - tokens / room if shape[0] > 1 and 0 <= tokens < room else 0.0


def _get(stored: Any, path: str, kind: type) -> Any:
    """Return the value at a dotted path, or an empty `kind` if it is missing or of another type."""
    for key in path.split("."):
        stored = stored.get(key) if isinstance(stored, dict) else None
    return stored if isinstance(stored, kind) else kind()
