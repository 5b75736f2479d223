"""What a finished fine-tune leaves: the model, its card, the held-out tokens and the figures.

The card is made to be uploaded. The samples quote the data, so they stay outside `model/`.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from qrotary_bench.backends.spec import (
    MapSpec,
    Spec,
    parse_spec,
)
from qrotary_bench.data.corpus import Batch
from qrotary_bench.errors import InputError, one_line
from qrotary_bench.files import atomic_write
from qrotary_bench.finetune.settings import DEFAULT_SAMPLES, TrainSettings
from qrotary_bench.machine.devices import Precision
from qrotary_bench.migrations import upgrade_train_record
from qrotary_bench.models.choice import ModelChoice, has_tokenizer, save_byte_tokenizer
from qrotary_bench.models.export import Origin, export_model
from qrotary_bench.models.files import WeightFiles, checksum
from qrotary_bench.models.peft import write_adapter
from qrotary_bench.models.pretrained_weights import PretrainedWeights, ReinitializedWeights
from qrotary_bench.models.served.container import Matrix
from qrotary_bench.models.served.plan import ServingPlan
from qrotary_bench.models.served.weights import CodeFolder
from qrotary_bench.options import format_flags
from qrotary_bench.reports import columns
from qrotary_bench.reports.records import TrainRecord
from qrotary_bench.reports.sharing import redact
from qrotary_bench.reports.stored import DamagedError, read_stored
from qrotary_bench.rotary.linear import exported_values
from qrotary_bench.text_files import read_text
from qrotary_bench.units import escape_markdown, printable

CODES = "served-codes"


def export(
    model: Any, origin: Origin, tokenizer: Any, stops: Sequence[int], folder: Path, dtype: str
) -> None:
    """Export the model. `stops` are the tokens that answers ended on, where generation must end."""
    if stops and (generation := getattr(model, "generation_config", None)) is not None:
        known = generation.eos_token_id
        known = known if isinstance(known, list) else [] if known is None else [known]
        if not set(stops) <= set(known):
            generation.eos_token_id = list(dict.fromkeys([*known, *stops]))
            generation._from_model_config = False  # Or loading would take the config's own.
    read = functools.partial(exported_values, model)
    export_model(model, read, folder, Precision.from_name(dtype).dtype, origin)
    origin.copy_files(folder)
    if not has_tokenizer(folder):  # The data was read as bytes.
        save_byte_tokenizer(tokenizer, folder)


def export_adapter(
    model: Any, base: ModelChoice, weights: ReinitializedWeights, folder: Path
) -> list[str]:
    """Export the LoRA adapter, and return notes on whatever keeps PEFT from simply loading it."""
    commit = None if weights.has_adapter else base.commit
    name = base.name if commit else None
    notes = write_adapter(model, folder, name, commit, weights.config, weights.new_rows())
    if name:
        return notes
    if base.pretrained and not weights.has_adapter:
        return [*notes, "The adapter folder names no base model, because that is a local folder."]
    cause = "has an adapter of its own, to be merged first" if base.pretrained else "is random"
    return [*notes, f"The adapter folder names no base model, because that {cause}."]


def stored_codes(
    folder: Path, record: TrainRecord, plan: ServingPlan, weights: PretrainedWeights
) -> CodeFolder:
    """Return those of a run's codes that are in the plan's format, and belong to these weights."""
    stored, wanted = record.served_codes, plan.quantized
    alike = [n for n in stored if n in wanted and stored[n].startswith(f"{wanted[n].format} ")]
    return CodeFolder(folder / CODES, (n for n in alike if stored[n] == stamp(wanted[n], weights)))


def stamp(matrix: Matrix, weights: PretrainedWeights) -> str:
    """Identify the format and the weights that a matrix's codes were made for."""
    return f"{matrix.format} {checksum(weights.read(matrix.name)):08x}"


def read_heldout(file: Path, vocabulary_size: int) -> list[bytes]:
    """Read `heldout.jsonl` as a split's rows, in which a token without loss is inverted."""
    remedy = "Restore it, or give other rows as --eval-data."
    if not file.is_file():
        raise InputError(f"{file} is missing. {remedy}")
    rows = []
    try:
        for row in map(json.loads, filter(str.strip, read_text(file).splitlines())):
            ids, labels = np.array([row["input_ids"], row["labels"]], np.int64)
            if not (0 <= ids.min() <= ids.max() < vocabulary_size and (labels[1:] >= 0).any()):
                raise ValueError("a row has no label, or a token outside the vocabulary")
            rows.append(np.where(labels < 0, ~ids, ids).astype("<i4").tobytes())
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{file} is damaged ({one_line(error)}). {remedy}") from error
    if not rows:
        raise InputError(f"{file} is empty. {remedy}")
    return rows


def model_damage(folder: Path, record: TrainRecord) -> str | None:
    """Return how an export is damaged, as by a truncated copy, or None. Edits are no damage."""
    try:
        WeightFiles(folder)
        for name in record.model_files:
            if name.endswith(".json"):
                json.loads((folder / name).read_bytes())
            elif not (folder / name).stat().st_size and name.endswith((".jinja", ".txt", ".model")):
                return f"{name} is empty."
    except InputError as error:
        return str(error).partition(" (")[0].partition(". ")[0] + "."
    except (OSError, ValueError):
        return f"{name} is missing or truncated."
    return None


def write_results(
    folder: Path, heldout: Sequence[Batch], record: TrainRecord, steps: list[dict[str, Any]]
) -> None:
    """Write the record, the CSV files and `heldout`, which has a batch for each sequence."""
    rows = [{**step, "active": " ".join(step["active"])} for step in steps]
    files = {  # The record is first, as it marks the others as ours.
        "run.json": record_bytes(record),
        "heldout.jsonl": heldout_bytes(heldout),
        "steps.csv": columns.csv_bytes(pd.DataFrame(rows)),
        "summary.csv": summary_bytes(record),
    }
    for name, content in files.items():
        atomic_write(folder / name, content)


def heldout_bytes(heldout: Sequence[Batch]) -> bytes:
    lines = []
    for batch in heldout:
        labels = torch.full_like(batch.ids[0], -100)
        labels[batch.label_positions + 1] = batch.targets
        lines.append(json.dumps({"input_ids": batch.ids[0].tolist(), "labels": labels.tolist()}))
    return "".join(f"{line}\n" for line in lines).encode()


def record_bytes(record: TrainRecord) -> bytes:
    return json.dumps(record.to_json(), indent=1).encode()


def summary_bytes(record: TrainRecord) -> bytes:
    summary = {"backend": record.backend, "engine": record.engine, **record.metrics}
    return columns.csv_bytes(pd.DataFrame([summary]))


def read_record(folder: Path) -> TrainRecord:
    """Read the record of a run whose folder has a `model`."""
    try:
        return read_stored(folder / "run.json", TrainRecord, upgrade_train_record)
    except DamagedError as error:
        raise InputError(
            f"{folder / 'model'} exists, but {folder / 'run.json'} is missing or damaged "
            f"({error}). Give another --out."
        ) from error


def model_card(record: TrainRecord, after: str = "this one") -> bytes:
    record = redact(record)
    settings, model, data, metrics = record.settings, record.model, record.data, record.metrics
    base, commit = settings["model"], model.commit
    front = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    front |= {"base_model": base, "base_model_relation": "finetune"} if commit else {}
    facts = {
        "Base model": base + " (random weights)" * (not model.pretrained),
        "Base model's commit": commit,
        "Base weights' SHA-256": model.digest,
        "Data": data.source,
        "Held-out data": data.heldout_source,
        "Data's digest (SHA-256 of its tokens)": data.digest,
        "Training": f"{metrics['steps']:,} steps on {metrics['tokens']:,} tokens",
        "Backend of the frozen blocks": record.backend,
        "Versions": ", ".join(f"{name} {version}" for name, version in record.versions.items()),
    }
    loss = f"Held-out loss went from {metrics['initial_loss']:.4f} to {metrics['export_loss']:.4f}."
    results = [loss, *columns.describe_checks(record), *columns.check_notes(record)]
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in front.items()), "---"]),
        f"# A fine-tune of {escape_markdown(Path(base).name or base)}",
        "\n".join(f"- {name}: {escape_markdown(fact)}" for name, fact in facts.items() if fact),
        *_map_section(parse_spec(settings["backend"])),
        "## Command",
        _fenced(_command(record), "sh"),
        "## Results",
        f"Before is the base model, and after is {after}.",
        "\n".join(f"- {escape_markdown(sentence)}" for sentence in results),
    ]
    return ("\n\n".join(parts) + "\n").encode()


def samples_page(record: TrainRecord) -> bytes:
    """Return `samples.md`, which is empty if the run has no samples."""
    if not (samples := record.check("samples").shown):
        return b""
    parts = [
        "# Held-out samples",
        "Before is the base model, and after is the fine-tune. Answers are decoded greedily.",
    ]
    for number, sample in enumerate(samples, 1):
        parts.append(f"## Sample {number}")
        for title, text in columns.sample_texts(sample).items():
            parts += [f"{title}:", _fenced(text, "text")]
    return ("\n\n".join(parts) + "\n").encode()


def _map_section(backend: Spec) -> list[str]:
    if not isinstance(backend, MapSpec):
        return []
    return [
        "## The backend of each matrix",
        "The first glob that matches decides.",
        _fenced(
            json.dumps({glob: str(member) for glob, member in backend.entries}, indent=1), "json"
        ),
    ]


def _command(record: TrainRecord) -> str:
    """Return the command that repeats the run, with every option that is not at its default."""
    values = {**record.repeat_options(), **columns.check_options(record)}
    values.update(revision=record.model.commit, shard=record.shard)
    values["export_dtype"] = None if record.export_dtype == "fp32" else record.export_dtype
    count = record.check("samples").asked
    values["samples"] = None if count == DEFAULT_SAMPLES else count
    if record.epochs:  # They read all the data, and the same number of steps may not.
        values.update(epochs=record.epochs, steps=None)
    if values["active_blocks"] == 0:  # Nothing rotates, so `train` would warn of it.
        values["interval"] = None
    chosen = {"model": values["model"]}
    for field in dataclasses.fields(TrainSettings):
        value = values.get(field.name)
        if (tuple(value) if isinstance(value, list) else value) != field.default:
            chosen[field.name] = value
    torchrun = f"torchrun --nproc-per-node {values['ranks']} -m -- qrotary_bench"
    program = torchrun if values["ranks"] > 1 else "qrotary-bench"
    return " \\\n  ".join([f"{program} train", *format_flags(chosen)])


def _fenced(text: str, language: str) -> str:
    """Return a code block, with a fence longer than any run of backticks in the text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    lines = ("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))
    return "\n".join([fence + language, *lines, fence])
