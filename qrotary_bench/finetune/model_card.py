"""`OUT/model/README.md` and `OUT/samples.md`, from the run's record alone.

The card is made to be uploaded. The samples quote the data, so they stay outside `model/`.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from qrotary_bench.backends.maps.spec import MapSpec, is_map
from qrotary_bench.finetune.settings import DEFAULT_SAMPLES, TrainSettings
from qrotary_bench.options import flags
from qrotary_bench.reports import checks
from qrotary_bench.reports.records import repeating_options
from qrotary_bench.reports.sharing import shareable
from qrotary_bench.units import as_markdown, printable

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
    results = [loss, *checks.findings(record), *checks.check_notes(record)]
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
    if not checks.samples(record):
        return b""
    parts = [
        "# Held-out samples",
        "Before is the base model, and after is the fine-tune. Answers are decoded greedily.",
    ]
    for number, sample in enumerate(checks.samples(record), 1):
        parts.append(f"## Sample {number}")
        for title, text in checks.sample_texts(sample).items():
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
    values = {**repeating_options(record), **checks.check_options(record)}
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
