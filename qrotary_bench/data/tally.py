"""What reading used, skipped and ignored, and the summary of it that the user sees."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

_MOST_NAMES = 20


@dataclasses.dataclass
class Tally:
    rows: int = 0  # A text file is one.
    skipped: int = 0
    cut: int = 0
    files: int = 0
    columns: tuple[str, ...] = ()
    guessed_encodings: tuple[str, ...] = ()
    # Each counts rows. `skips` is keyed by the reason, and `ignored` by what was not used.
    skips: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    ignored: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # A folder's files or a data set's splits, by what became of them.
    parts: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    stop_tokens: list[int] = dataclasses.field(default_factory=list)  # Those that end a row.

    def note_guess(self, encoding: str) -> None:
        self.guessed_encodings = tuple(dict.fromkeys((*self.guessed_encodings, encoding)))

    def skip(self, reason: str) -> None:
        self.skipped += 1
        self.skips[reason] += 1

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def facts(self) -> dict[str, Any]:
        """As JSON holds them. Beside the counts, only those that say something."""
        facts = {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in vars(self).items()
        }
        kept = (n for n, value in facts.items() if value or n == "columns" or value == 0)
        return {name: facts[name] for name in kept}


def describe(account: dict[str, Any]) -> str:
    """What was read, a line for each matter."""
    lines = _lines(account)
    if sizes := account.get("sequences"):
        validation = f", {sizes['validation']} for validation" if sizes["validation"] else ""
        lines[0] += f" Sequences: {sizes['train']:,} to train on, {sizes['heldout']} held out"
        lines[0] += f"{validation}."
    if copies := account.get("heldout_copies"):
        lines.append(f"Not trained on: {copies:,} copies of sequences that are set apart.")
    if heldout := account.get("heldout"):
        lines += [f"--eval-data: {line}" for line in _lines(heldout)]
    warnings = dict.fromkeys(w for a in (account, heldout or {}) for w in a.get("warnings", ()))
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in warnings)])


def _lines(account: dict[str, Any]) -> list[str]:
    extent = "" if account["whole"] else "the first "
    text = f"Read {extent}{account['tokens']:,} tokens in {_rows(account['rows'])}"
    text += f" of {account['source']}"
    text += f" ({account['files']} files)" if account["files"] > 1 else ""
    text += f", from {', '.join(account['columns'])}" if account["columns"] else ", as plain text"
    text += " through the chat template" if account["chat_template"] else ""
    text += f"; {account['skipped']:,} rows skipped, {account['cut']:,} cut to the sequence length."
    if guessed := account.get("guessed_encodings"):
        text += f" The encoding was guessed as {' and '.join(guessed)}."
        text += " If that is wrong, name it with --encoding."
    elif named := account.get("encoding"):
        text += f" The encoding is {named}, as --encoding says."
    lists = dict(account.get("parts", {}))
    for title, key in (("Skipped", "skips"), ("Ignored", "ignored")):
        lists[title] = [f"{what} ({_rows(n)})" for what, n in account.get(key, {}).items()]
    return [text, *(f"{title}: {listed(names)}." for title, names in lists.items() if names)]


def listed(names: Sequence[str]) -> str:
    more = f"; and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return "; ".join(names[:_MOST_NAMES]) + more


def _rows(count: int) -> str:
    return f"{count:,} {'row' if count == 1 else 'rows'}"
