"""What a finished fine-tune leaves: the model, its card, the held-out tokens and the figures."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from qrotary_bench.backends.spec import MapSpec, is_map
from qrotary_bench.data.corpus import Batch
from qrotary_bench.errors import InputError, one_line
from qrotary_bench.files import atomic_write
from qrotary_bench.finetune.settings import DEFAULT_SAMPLES, TrainSettings
from qrotary_bench.machine.devices import Precision
from qrotary_bench.migrations import readable_version
from qrotary_bench.models.choice import ModelChoice, has_tokenizer, save_byte_tokenizer
from qrotary_bench.models.export import Origin
from qrotary_bench.models.files import WeightFiles
from qrotary_bench.models.peft import write_adapter
from qrotary_bench.models.pretrained import export_model
from qrotary_bench.models.pretrained_weights import RenewedWeights
from qrotary_bench.options import flags
from qrotary_bench.reports import columns
from qrotary_bench.reports.records import repeating_options
from qrotary_bench.reports.sharing import shareable
from qrotary_bench.units import as_markdown, printable

# What a finished fine-tune leaves: the model, the held-out tokens and its figures.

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

    from qrotary_bench.reports.tables import csv_bytes

    lines = []
    for batch in heldout:
        labels = torch.full_like(batch.ids[0], -100).index_put_(
            (batch.label_positions + 1,), batch.targets
        )
        lines.append(json.dumps({"input_ids": batch.ids[0].tolist(), "labels": labels.tolist()}))
    files = {  # The record is first, as it marks the others as ours.
        "run.json": record_bytes(record),
        "heldout.jsonl": "".join(f"{line}\n" for line in lines).encode(),
        "steps.csv": csv_bytes(pd.DataFrame(map(_step_row, steps))),
        "summary.csv": summary_bytes(record),
    }
    for name, content in files.items():
        atomic_write(folder / name, content)


def record_bytes(record: dict[str, Any]) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1).encode()


def summary_bytes(record: dict[str, Any]) -> bytes:
    import pandas as pd

    from qrotary_bench.reports.tables import csv_bytes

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


# `OUT/model/README.md` and `OUT/samples.md`, from the run's record alone.
#
# The card is made to be uploaded. The samples quote the data, so they stay outside `model/`.

# Each line of a card that quoted the data, as bbff008 wrote it, outside its code blocks.
_OLD_LINE = re.compile(
    r"|---|(library_name|pipeline_tag|base_model\w*): .*|# A fine-tune of .*|- .*"
    r"|## (The backend of each matrix|Command|Results)|The first glob that matches decides\."
    r"|Before is the base .* greedily\.|### Held-out sample \d+|(Prompt|Reference|Before|After):"
)


def model_card(record: Mapping[str, Any]) -> bytes:
    record = shareable(record)
    settings, model, data, metrics = (record[k] for k in ("settings", "model", "data", "metrics"))
    base, commit = settings["model"], model.get("commit")  # Only a Hub model has a commit.
    front = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    front |= {"base_model": base, "base_model_relation": "finetune"} if commit else {}
    facts = {
        "Base model": base + " (random weights)" * (not model["pretrained"]),
        "Base model's commit": commit,
        "Base weights' SHA-256": model["digest"],
        "Data": data["source"],
        "Held-out data": data.get("heldout_source"),
        "Data's digest (SHA-256 of its tokens)": data["digest"],
        "Training": f"{metrics['steps']:,} steps on {metrics['tokens']:,} tokens",
        "Frozen blocks were held as": record["backend"],
        "Versions": ", ".join(f"{name} {version}" for name, version in record["versions"].items()),
    }
    loss = f"Held-out loss went from {metrics['initial_loss']:.4f} to {metrics['export_loss']:.4f}."
    results = [loss, *columns.findings(record), *columns.check_notes(record)]
    parts = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in front.items()), "---"]),
        f"# A fine-tune of {as_markdown(Path(base).name or base)}",
        "\n".join(f"- {name}: {as_markdown(fact)}" for name, fact in facts.items() if fact),
        *_map_section(settings.get("backend")),
        "## Command",
        _fenced(_command(record), "sh"),
        "## Results",
        "Before is the base model, and after is this one.",
        "\n".join(f"- {as_markdown(sentence)}" for sentence in results),
    ]
    return ("\n\n".join(parts) + "\n").encode()


def is_old_card(card: bytes) -> bool:
    """Whether it has the samples and the paths that cards once had, and no text of its owner's."""
    text = re.sub(r"(?ms)^(`{3,})\w+$.*?^\1$", "", card.decode(errors="replace"))
    return "decoded greedily" in text and all(map(_OLD_LINE.fullmatch, text.split("\n")))


def samples_page(record: Mapping[str, Any]) -> bytes:
    """Empty if the run has none."""
    if not columns.samples(record):
        return b""
    parts = [
        "# Held-out samples",
        "Before is the base model, and after is the fine-tune. Answers are decoded greedily.",
    ]
    for number, sample in enumerate(columns.samples(record), 1):
        parts.append(f"## Sample {number}")
        for title, text in columns.sample_texts(sample).items():
            parts += [f"{title}:", _fenced(text, "text")]
    return ("\n\n".join(parts) + "\n").encode()


def _map_section(backend: str | None) -> list[str]:
    if not is_map(backend):
        return []
    return [
        "## The backend of each matrix",
        "The first glob that matches decides.",
        _fenced(json.dumps(MapSpec.of(backend).entries, indent=1), "json"),
    ]


def _command(record: Mapping[str, Any]) -> str:
    """Every recorded option that is not at its default, so a new option needs no line here."""
    values = {**repeating_options(record), **columns.check_options(record)}
    values.update(revision=record["model"].get("commit"), export_dtype=record.get("export_dtype"))
    values["export_dtype"] = None if values["export_dtype"] == "fp32" else values["export_dtype"]
    values.update(shard=record.get("shard"))
    count = record.get("checks", {}).get("samples", {}).get("asked")
    values["samples"] = None if count == DEFAULT_SAMPLES else count
    if record.get("epochs"):  # They read all the data, and the same number of steps may not.
        values.update(epochs=record["epochs"], steps=None)
    if values.get("active_blocks") == 0:  # Nothing rotates, so `train` would warn of it.
        values["interval"] = None
    chosen = {"model": values["model"]}
    for field in dataclasses.fields(TrainSettings):
        value = values.get(field.name)
        if (tuple(value) if isinstance(value, list) else value) != field.default:
            chosen[field.name] = value
    ranks = values.get("ranks", 1)
    program = (
        f"torchrun --nproc-per-node {ranks} -m qrotary_bench" if ranks > 1 else "qrotary-bench"
    )
    return " \\\n  ".join([f"{program} train", *flags(chosen)])


def _fenced(text: str, language: str) -> str:
    """The fence is longer than any run of backticks in the text, which so cannot close it."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    lines = ("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))
    return "\n".join([fence + language, *lines, fence])
