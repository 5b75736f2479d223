"""A record's exact match, forgetting and samples: their columns, their words and their flags."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

Record = Mapping[str, Any]

# A check's figures in `metrics`. A summary has the columns of those that its runs were asked for.
CHECK_FIGURES = {
    "exact_match": [
        f"{when}exact_match{end}" for when in ("initial_", "") for end in ("", "_low", "_high")
    ],
    "forgetting": ["initial_general_loss", "general_loss", "forgetting"],
}


def asked_checks(records: Sequence[Record]) -> list[str]:
    return [name for name in CHECK_FIGURES if any(_entry(record, name) for record in records)]


def measured_alike(records: Sequence[Record], name: str) -> bool:
    """Whether all have that check, with the same expression or on the same text."""
    asked = {_entry(record, name).get("asked") for record in records}
    return len(asked) == 1 and None not in asked


def check_options(record: Record) -> dict[str, Any]:
    """Those that ask for the same exact match, and the same general text."""
    pattern, text = _entry(record, "exact_match").get("asked"), _entry(record, "forgetting")
    return {"exact_match": pattern, "general_data": text.get("given")}


def check_notes(record: Record) -> list[str]:
    return [note for entry in record.get("checks", {}).values() for note in entry["notes"]]


def row_notes(records: Sequence[Record], names: Sequence[str]) -> list[str]:
    """What one row's figures are over, since a merged report's rows may differ in that."""
    notes = []
    for name in names:
        entry = _entry(records[0], name)
        if not measured_alike(records, name):
            notes.append(f"No {name}: not every run was asked for it, or not in the same way.")
        elif failed := [_entry(r, name) for r in records if _entry(r, name).get("failed")]:
            notes += failed[0]["notes"]
        elif name == "forgetting":
            notes += [f"Forgetting is the rise in loss on {_text(entry)}.", *entry["notes"]]
        else:
            notes += [f"Exact match is over {_answers(entry)}.", *entry["notes"]]
    return notes


def findings(record: Record) -> list[str]:
    """A sentence for each check of a fine-tune that has figures."""
    metrics, sentences = record["metrics"], []
    if "exact_match" in metrics:
        before, after = (
            f"{metrics[n]:.1%} ({metrics[f'{n}_low']:.1%} to {metrics[f'{n}_high']:.1%})"
            for n in ("initial_exact_match", "exact_match")
        )
        sentences.append(
            f"Exact match went from {before} to {after}, with 95% intervals, over "
            f"{_answers(_entry(record, 'exact_match'))}."
        )
    if "forgetting" in metrics:
        sentences.append(
            f"Forgetting: the loss on {_text(_entry(record, 'forgetting'))} went from "
            f"{metrics['initial_general_loss']:.4f} to {metrics['general_loss']:.4f} "
            f"({metrics['forgetting']:+.4f})."
        )
    return sentences


def samples(record: Record) -> list[dict[str, Any]]:
    return _entry(record, "samples").get("shown", [])


def sample_texts(sample: Mapping[str, Any]) -> dict[str, str]:
    """By title. These are users' and models' texts, still to be made safe to show."""
    names = ("prompt", "reference", "before", "after")
    return {name.title(): sample[name] + " [...]" * (name in sample["cut"]) for name in names}


def _entry(record: Record, name: str) -> dict[str, Any]:
    return record.get("checks", {}).get(name, {})


def _answers(entry: Mapping[str, Any]) -> str:
    how = "taken whole" if entry["asked"] is True else f"picked by {shlex.quote(entry['asked'])}"
    return f"{entry['answers']:,} held-out answer{'s' * (entry['answers'] != 1)}, {how}"


def _text(entry: Mapping[str, Any]) -> str:
    return f"{entry['sequences']:,} sequence{'s' * (entry['sequences'] != 1)} of {entry['source']}"
