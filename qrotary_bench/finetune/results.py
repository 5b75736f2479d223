"""What a finished fine-tune leaves: the model, the held-out tokens and its figures."""

import json
import shutil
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
from qrotary_bench.models.pretrained import save_rotary

FORMAT_VERSION = 1


def export(model: Any, source: ModelChoice, folder: Path, dtype: str) -> None:
    save_rotary(model, folder, dtype=Precision.named(dtype).dtype)
    source.tokenizer().save_pretrained(folder)
    if source.trust_remote_code and source.folder:
        for code in source.folder.glob("*.py"):
            shutil.copyfile(code, folder / code.name)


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
    summary = {key: record[key] for key in ("backend", "engine")} | record["metrics"]
    files = {
        "heldout.jsonl": "".join(f"{line}\n" for line in lines).encode(),
        "steps.csv": csv_bytes(pd.DataFrame(map(_step_row, steps))),
        "summary.csv": csv_bytes(pd.DataFrame([summary])),
        "run.json": json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1).encode(),
    }
    for name, content in files.items():
        write_whole(folder / name, content)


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
