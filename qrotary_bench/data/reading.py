"""What all data readers share: their options, their limits, and the summary of what was read.

The limits hold in every format, so that time and memory are proportional to the rows that are used.
"""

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
from qrotary_bench.text_files import MAX_DECOMPRESSED, MAX_RATIO

MAX_NESTING = 100
MAX_VALUES = 2**21  # In one row. Each takes about 100 bytes as a Python object.
MAX_COLUMNS = 2**14  # As in Excel.
MAX_SKIPPED = 2**20  # Excel may save every row of a sheet, even the empty ones.
_MAX_LISTED_NAMES = 20
_JSON_SYNTAX = re.compile(r'["\[\]{},]')


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    encoding: str | None = option(None, "The data files' text encoding. Default: detected.")
    text_column: str | None = option(None, "The column that holds plain text.")
    prompt_column: str | None = option(None, "The column that holds prompts.")
    answer_column: str | None = option(None, "The column that holds answers.")
    messages_column: str | None = option(None, "The column that holds chat messages.")
    loss_on: str = option("answers", "Which tokens count in the loss.", choices=("answers", "all"))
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
    """What decides the tokens besides the options. A resumed run keeps the rules it began with.

    Each branch for an older `version` has a `Legacy:` comment that gives the older rule. Under
    version 1, `train` also set validation sequences aside, as `compare` does.
    """

    version: int = 4
    # The date that a chat template gets for today.
    date: str = dataclasses.field(default_factory=lambda: datetime.date.today().isoformat())
    # Without --seq-len, the length of a plain-text sequence. Prompts and chats then stay whole.
    text_len: int | None = None

    @classmethod
    def from_summary(cls, summary: Mapping[str, Any]) -> "Rules":
        """Return the rules under which the data of a stored summary was read."""
        date = summary.get("date") or summary.get("heldout", {}).get("date") or cls().date
        # Legacy: version 1 did not store its number.
        return cls(summary["rules"], date, summary.get("text_len"))


@dataclasses.dataclass
class ReadBudget:
    """Counters that refuse a huge file which gives almost nothing to train on."""

    name: str
    size: int = 0  # The file's bytes on disk.
    enforced: bool = True  # Legacy: False before version 3, which had no limit on a whole file.
    _read_chars: int = 0
    _skipped_rows: int = 0
    _kept_rows: int = 0
    _kept_chars: int = 0

    def count_read(self, characters: int) -> None:
        self._read_chars += characters
        allowed = MAX_DECOMPRESSED + MAX_RATIO * (self.size + self._kept_chars)
        if self._read_chars > allowed and self.enforced:
            raise InputError(
                f"{self.name} decompresses to over the limit of {MAX_DECOMPRESSED:,} characters "
                f"plus {MAX_RATIO} times its size, and little of that is text to train on. Check "
                "the file, or remove the columns and rows that are not needed."
            )

    def count_skipped(self, rows: int = 1) -> None:
        self._skipped_rows += rows
        if self._skipped_rows > MAX_SKIPPED + MAX_RATIO * self._kept_rows and self.enforced:
            raise InputError(
                f"{self.name} is over the limit of {MAX_SKIPPED:,} lines and rows with nothing to "
                f"train on, and {self._kept_rows:,} rows were used. Remove the others."
            )

    def count_kept(self, characters: int) -> None:
        self._kept_rows += 1
        self._kept_chars += characters


def too_many_values(where: str) -> InputError:
    return InputError(
        f"{where}: one row is over the limit of {MAX_VALUES:,} values. Shorten it, or if it is "
        "the whole data set, save that as JSON Lines."
    )


def too_many_columns(where: str) -> InputError:
    return InputError(
        f"{where}: the data is over the limit of {MAX_COLUMNS:,} columns. Remove the unused ones."
    )


def too_deep(where: str) -> InputError:
    return InputError(f"{where}: values nest over the limit of {MAX_NESTING} levels. Flatten them.")


def may_exceed_max_values(text: str) -> bool:
    """Return whether `check_json_size` could refuse a value in `text`. This test is far faster."""
    return len(text) > MAX_VALUES and sum(map(text.count, ",[{")) > MAX_VALUES


def check_json_size(where: str, text: str, at: int = 0) -> None:
    """Refuse a JSON value with too many items, without parsing it. `text` may end inside it."""
    depth = values = 0
    with contextlib.suppress(json.JSONDecodeError):
        while text[at : at + 1] in ("[", "{") or depth:
            if not (match := _JSON_SYNTAX.search(text, at)):
                return
            char, at = match[0], match.end()
            if char == '"':
                at = json.decoder.scanstring(text, at, False)[1]  # type: ignore[attr-defined]
            elif char not in "]}":
                depth, values = depth + (char != ","), values + 1
                if values > MAX_VALUES:
                    raise too_many_values(where)
            elif not (depth := depth - 1):
                return


def check_nesting(where: str, value: object) -> None:
    level: list[Any] = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, (dict, list))]
        if not level:
            return
        level = [c for item in level for c in (item.values() if isinstance(item, dict) else item)]
    raise too_deep(where)


@dataclasses.dataclass
class ReadStats:
    """What was used, skipped and ignored. Records store these fields and the texts in them."""

    rows: int = 0  # A text file counts as one.
    skipped: int = 0
    cut: int = 0  # Rows that were truncated.
    files: int = 0
    columns: tuple[str, ...] = ()
    guessed_encodings: tuple[str, ...] = ()
    # Both count rows. `skips` is keyed by the reason, and `ignored` by what was not used.
    skips: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    ignored: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    # A folder's files or a data set's splits, grouped as training data, held out or left out.
    parts: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    stop_tokens: list[int] = dataclasses.field(default_factory=list)  # The ids that end a row.

    def add_guessed_encoding(self, encoding: str) -> None:
        self.guessed_encodings = tuple(dict.fromkeys((*self.guessed_encodings, encoding)))

    def skip(self, reason: str) -> None:
        self.skipped += 1
        self.skips[reason] += 1

    def warn(self, warning: str) -> None:
        if warning not in self.warnings:
            self.warnings.append(warning)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields for JSON, without empty collections other than `columns`."""
        fields = {k: list(v) if isinstance(v, tuple) else v for k, v in vars(self).items()}
        return {k: v for k, v in fields.items() if v or k == "columns" or v == 0}


def format_summary(summary: dict[str, Any]) -> str:
    """Return the data summary as text for the user, with one line for each topic."""
    lines = _source_lines(summary)
    if sizes := summary.get("sequences"):
        extra = f" and {sizes['extra']} more in reserve" if sizes.get("extra") else ""
        validation = f", {sizes['validation']} for validation" if sizes["validation"] else ""
        lines[0] += f" Sequences: {sizes['train']:,} to train on, {sizes['heldout']} held out"
        lines[0] += f"{extra}{validation}."
    if copies := summary.get("heldout_copies"):
        lines.append(f"Not trained on: {copies:,} duplicates of held-out or validation sequences.")
    if heldout := summary.get("heldout"):
        lines += [f"--eval-data: {line}" for line in _source_lines(heldout)]
    warnings = dict.fromkeys(w for s in (summary, heldout or {}) for w in s.get("warnings", ()))
    return "\n".join([*lines, *(f"Warning: {warning}" for warning in warnings)])


def _source_lines(summary: dict[str, Any]) -> list[str]:
    extent = "" if summary["whole"] else "the first "
    text = f"Read {extent}{summary['tokens']:,} tokens in {_format_rows(summary['rows'])}"
    text += f" of {summary['source']}"
    text += f" ({summary['files']} files)" if summary["files"] > 1 else ""
    text += f", from {', '.join(summary['columns'])}" if summary["columns"] else ", as plain text"
    text += " through the chat template" if summary["chat_template"] else ""
    text += f"; {summary['skipped']:,} rows skipped, {summary['cut']:,} cut to the sequence length."
    if guessed := summary.get("guessed_encodings"):
        text += f" The encoding was guessed as {' and '.join(guessed)}."
        text += " If that is wrong, name it with --encoding."
    elif named := summary.get("encoding"):
        text += f" The encoding is {named}, as --encoding says."
    lists = dict(summary.get("parts", {}))
    for title, key in (("Skipped", "skips"), ("Ignored", "ignored")):
        lists[title] = [f"{what} ({_format_rows(n)})" for what, n in summary.get(key, {}).items()]
    return [text, *(f"{title}: {join_names(names)}." for title, names in lists.items() if names)]


def join_names(names: Sequence[str]) -> str:
    excess = len(names) - _MAX_LISTED_NAMES
    return "; ".join(names[:_MAX_LISTED_NAMES]) + (f"; and {excess:,} more" if excess > 0 else "")


def _format_rows(count: int) -> str:
    return f"{count:,} {'row' if count == 1 else 'rows'}"
