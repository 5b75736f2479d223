"""The options and limits for reading data, and the summary of what was read."""

import collections
import contextlib
import dataclasses
import datetime
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from qrotary_bench.errors import InputError
from qrotary_bench.options import option
from qrotary_bench.text_files import MAX_RATIO, MAX_UNPACKED

# How a user's files are to be read.


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    encoding: str | None = option(None, "The files' encoding. Default: detected.")
    text_column: str | None = option(None, "The column of plain text.")
    prompt_column: str | None = option(None, "The column of prompts.")
    answer_column: str | None = option(None, "The column of answers.")
    messages_column: str | None = option(None, "The column of chats.")
    loss_on: str = option(
        "answers", "The tokens that the loss falls on.", choices=("answers", "all")
    )
    no_chat_template: bool = option(False, "Do not use the tokenizer's chat template.")

    def __post_init__(self) -> None:
        if bool(self.prompt_column) != bool(self.answer_column):
            raise InputError("Give --prompt-column and --answer-column together.")
        if sum(map(bool, (self.text_column, self.prompt_column, self.messages_column))) > 1:
            raise InputError(
                "Give only one of --text-column, --prompt-column and --messages-column."
            )


@dataclasses.dataclass(frozen=True)
class Rules:
    """What else decides the tokens. A run that goes on keeps those that it began with.

    Under version 1 the white space after an answer's stop token carries loss too, and `train`
    sets validation sequences apart. Before version 3, held-out sequences come from the first 4,096.
    """

    version: int = 3
    # The day that a chat template takes for today.
    date: str = dataclasses.field(default_factory=lambda: datetime.date.today().isoformat())
    # Without --seq-len, the tokens in a sequence of plain text. Prompts and chats are then whole.
    text_len: int | None = None

    @classmethod
    def of(cls, account: Mapping[str, Any]) -> "Rules":
        """Those that stored data was read under."""
        date = account.get("date") or account.get("heldout", {}).get("date") or cls().date
        return cls(account.get("rules", 1), date, account.get("text_len"))


# Limits that hold in every format, so that time and memory follow the rows that are kept.

MAX_NESTING = 100
MAX_VALUES = 2**21  # In one row. Each takes about 100 bytes as a Python object.
MAX_COLUMNS = 2**14  # As in Excel.
MAX_SKIPPED = 2**20  # Excel may save every row of a sheet, however empty.

_STRUCTURE = re.compile(r'["\[\]{},]')


@dataclasses.dataclass
class Budget:
    """Refuses a file that goes on and on while it gives next to nothing to train on."""

    name: str
    size: int = 0  # Its bytes on disk.
    enforced: bool = True
    _read: int = 0
    _skipped: int = 0
    _kept_rows: int = 0
    _kept: int = 0

    def read(self, characters: int) -> None:
        self._read += characters
        if self._read > MAX_UNPACKED + MAX_RATIO * (self.size + self._kept) and self.enforced:
            raise InputError(
                f"{self.name} unpacks to over the limit of {MAX_UNPACKED:,} characters plus "
                f"{MAX_RATIO} times its size, and little of that is text to train on. Check the "
                "file, or remove the columns and rows that are not needed."
            )

    def skip(self, rows: int = 1) -> None:
        self._skipped += rows
        if self._skipped > MAX_SKIPPED + MAX_RATIO * self._kept_rows and self.enforced:
            raise InputError(
                f"{self.name} is over the limit of {MAX_SKIPPED:,} lines and rows with nothing to "
                f"train on, and {self._kept_rows:,} rows were used. Remove the others."
            )

    def keep(self, characters: int) -> None:
        self._kept_rows += 1
        self._kept += characters


def too_many_values(where: str) -> InputError:
    return InputError(
        f"{where}: one row is over the limit of {MAX_VALUES:,} values. Shorten it, or if it is "
        "the whole data set, save that as JSON Lines."
    )


def too_many_columns(where: str) -> InputError:
    return InputError(
        f"{where}: the data is over the limit of {MAX_COLUMNS:,} columns. Remove those that are "
        "not needed."
    )


def may_be_crowded(text: str) -> bool:
    """Whether `check_json` could refuse any value in it. This is far quicker."""
    return len(text) > MAX_VALUES and sum(map(text.count, ",[{")) > MAX_VALUES


def check_json(where: str, text: str, at: int = 0) -> None:
    """Count the values of the list or object at `at` without building them. It may be cut short."""
    depth = values = 0
    with contextlib.suppress(json.JSONDecodeError):
        while text[at : at + 1] in ("[", "{") or depth:
            if not (found := _STRUCTURE.search(text, at)):
                return
            mark, at = found[0], found.end()
            if mark == '"':
                at = json.decoder.scanstring(text, at, False)[1]  # type: ignore[attr-defined]
            elif mark not in "]}":
                depth, values = depth + (mark != ","), values + 1
                if values > MAX_VALUES:
                    raise too_many_values(where)
            elif not (depth := depth - 1):
                return


def check_nesting(where: str, value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, (dict, list))]
        if not level:
            return
        level = [c for item in level for c in (item.values() if isinstance(item, dict) else item)]
    raise too_deep(where)


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: values nest over the limit of {MAX_NESTING} levels. Flatten them.")


# What reading used, skipped and ignored, and the summary of it that the user sees.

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
