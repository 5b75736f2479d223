"""What a finished fine-tune leaves: the model, the held-out tokens and its figures."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from qrotary_bench.data.sequences import Batch
from qrotary_bench.errors import InputError, one_line
from qrotary_bench.files import write_whole
from qrotary_bench.format_versions import readable_version
from qrotary_bench.machine.precision import Precision
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.models.files.weight_files import WeightFiles
from qrotary_bench.models.origin import Origin
from qrotary_bench.models.peft_folder import write_adapter
from qrotary_bench.models.pretrained import export_model
from qrotary_bench.models.tokenizer import has_tokenizer, save_byte_tokenizer
from qrotary_bench.models.untrained_tokens import RenewedWeights

FORMAT_VERSION = 1


def export(
    model: Any, origin: Origin, tokenizer: Any, stops: Sequence[int], folder: Path, dtype: str
) -> None:
    """`stops` are the tokens that the answers ended on, at which generation must now end too."""
    if stops and (generation := getattr(model, "generation_config", None)) is not None:
        known = generation.eos_token_id
        known = known if isinstance(known, list) else [] if known is None else [known]
        if not set(stops) <= set(known):
            generation.eos_token_id = list(dict.fromkeys([*known, *stops]))
            generation._from_model_config = False  # Or loading would take the config's own.
    export_model(model, folder, Precision.named(dtype).dtype, origin)
    origin.carry_files(folder)
    if not has_tokenizer(folder):  # The data was read as bytes.
        save_byte_tokenizer(tokenizer, folder)


def export_adapter(
    model: Any, base: ModelChoice, weights: RenewedWeights, folder: Path
) -> list[str]:
    """Returns notes on whatever keeps PEFT from simply loading it."""
    commit = None if weights.has_adapter else base.commit
    name = base.name if commit else None
    notes = write_adapter(model, folder, name, commit, weights.config, weights.new_rows())
    if name:
        return notes
    if base.pretrained and not weights.has_adapter:
        return [*notes, "The adapter folder names no base model, because that is a local folder."]
    cause = "has an adapter of its own, to be merged first" if base.pretrained else "is random"
    return [*notes, f"The adapter folder names no base model, because that {cause}."]


def model_damage(folder: Path, record: dict[str, Any]) -> str | None:
    """Of an export, such as by a copy that was cut short. Its owner may well have edited it."""
    try:
        WeightFiles(folder)
        for name in record.get("model_files", ()):
            if name.endswith(".json"):
                json.loads((folder / name).read_bytes())
            elif not (folder / name).stat().st_size and name.endswith((".jinja", ".txt", ".model")):
                return f"{name} is empty."
    except InputError as error:
        return str(error).partition(" (")[0].partition(". ")[0] + "."
    except (OSError, ValueError):
        return f"{name} is missing or cut short."
    return None


def write_results(
    folder: Path, heldout: Sequence[Batch], record: dict[str, Any], steps: list[dict[str, Any]]
) -> None:
    """`heldout` has a batch for each sequence."""
    import pandas as pd

    from qrotary_bench.reports.sheets import csv_bytes

    lines = []
    for batch in heldout:
        labels = torch.full_like(batch.ids[0], -100).index_put_((batch.places + 1,), batch.targets)
        lines.append(json.dumps({"input_ids": batch.ids[0].tolist(), "labels": labels.tolist()}))
    files = {  # The record is first, as it marks the others as ours.
        "run.json": record_bytes(record),
        "heldout.jsonl": "".join(f"{line}\n" for line in lines).encode(),
        "steps.csv": csv_bytes(pd.DataFrame(map(_step_row, steps))),
        "summary.csv": summary_bytes(record),
    }
    for name, content in files.items():
        write_whole(folder / name, content)


def record_bytes(record: dict[str, Any]) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1).encode()


def summary_bytes(record: dict[str, Any]) -> bytes:
    import pandas as pd

    from qrotary_bench.reports.sheets import csv_bytes

    summary = {key: record[key] for key in ("backend", "engine")} | record["metrics"]
    return csv_bytes(pd.DataFrame([summary]))


def _step_row(step: dict[str, Any]) -> dict[str, Any]:
    # Steps from an older checkpoint do not say whether they compiled.
    return {**step, "active": " ".join(step["active"]), "compiled": step.get("compiled", False)}


def read_record(folder: Path) -> dict[str, Any]:
    """Of a folder that has a `model`."""
    try:
        record = json.loads((folder / "run.json").read_bytes())
        if readable_version(record, FORMAT_VERSION, folder / "run.json") is None:
            raise ValueError("it has no format version")
        float(record["metrics"]["export_loss"]), dict(record["settings"])
        record["model"]["digest"], record["data"]["digest"]
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise InputError(
            f"{folder / 'model'} exists, without a readable run.json beside it "
            f"({one_line(error)[:80]}). Give another --out."
        ) from error
    return record
