"""Which files in a folder are ours: those are never read as data, and no other is replaced."""

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from qrotary_bench.errors import InputError

# `run.json` vouches for the others, so it is written first and moved last.
TRAIN_RESULTS = (
    "model",
    "adapter",
    "samples.md",
    "heldout.jsonl",
    "steps.csv",
    "summary.csv",
    "run.json",
)
REPORT_FILES = ("summary.csv", "steps.csv", "layers.csv", "report.md", "report.html", "plots")


def train_results(rotates: bool) -> list[str]:
    """Beside a run that rotates, an `adapter` is its owner's."""
    return [name for name in TRAIN_RESULTS if name != "adapter" or not rotates]


def own_entries(folder: Path) -> set[str]:
    names = {"qrotary-results"}
    finished = _is_record(folder / "run.json")
    if finished:
        names.update(set(TRAIN_RESULTS) - {"adapter"})
        settings = json.loads((folder / "run.json").read_bytes())["settings"]
        if isinstance(settings, dict) and settings.get("active_blocks") == 0:
            names.add("adapter")
    if finished or any(folder.glob("checkpoints/step-*/checkpoint.json")):
        names.update(("checkpoints", "logs", "earlier"))
    if any(map(_is_record, folder.glob("runs/[0-9]*-seed*.json"))):
        names.update((*REPORT_FILES, "runs", "earlier", "tolerance.json"))
    elif _has_report(folder):  # A merged report has no records beside it.
        names.update(REPORT_FILES)
    return names


def refuse_foreign(folder: Path, names: Iterable[str]) -> None:
    """`names` are about to be written there."""
    own = own_entries(folder)
    there = [name for name in names if (folder / name).exists() or (folder / name).is_symlink()]
    if foreign := [name for name in there if name not in own]:
        raise InputError(
            f"{folder} holds {', '.join(foreign)}, which we did not write and would replace. Move "
            f"{'it' if len(foreign) == 1 else 'them'}, or give another --out."
        )


def check_free_for_report(folder: Path) -> None:
    if _is_record(folder / "run.json"):  # Two of its files have the names of a report's.
        raise InputError(f"{folder} holds a run of train. Give another --out.")
    refuse_foreign(folder, REPORT_FILES)


def _is_record(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        return {"format_version", "settings", "metrics"} <= set(json.loads(path.read_bytes()))
    return False


def _has_report(folder: Path) -> bool:
    with contextlib.suppress(OSError), (folder / "summary.csv").open("rb") as file:
        header = file.readline(4096)
        return b"peak_device_bytes" in header and (folder / "report.html").exists()
    return False
