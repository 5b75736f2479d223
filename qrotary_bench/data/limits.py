"""Limits that hold in every format, so that time and memory follow the rows that are kept."""

import contextlib
import dataclasses
import json
import re
from typing import Any

from qrotary_bench.errors import InputError
from qrotary_bench.text_files import MAX_RATIO, MAX_UNPACKED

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
