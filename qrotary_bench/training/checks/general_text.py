"""The text that forgetting is measured on. It is no part of the data's digest."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from qrotary_bench.data.corpus import digested
from qrotary_bench.data.options import ReadOptions, Rules
from qrotary_bench.data.sequences import SPARE, stored_rows, write_rows
from qrotary_bench.data.tally import describe
from qrotary_bench.errors import InputError
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.training.tasks.causal_lm import open_reader

SPLIT = "general"
_LEAST_TOKENS = 128  # Of a sequence, however short the whole rows of the data are.


def write_general_text(
    folder: Path,
    model: ModelChoice,
    settings: RunSettings,
    data: Mapping[str, Any],
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Its first `eval_sequences`, as a split beside those of `data`. Returns facts for a record."""
    rules, length = Rules.of(data), settings.seq_len
    if rules.text_len:
        length = min(rules.text_len, max(length, _LEAST_TOKENS))
    rows, account = _read(model, settings, length, dataclasses.replace(rules, text_len=None))
    content = b"".join(digested(row, length) for row in rows)
    write_rows(folder / SPLIT, rows)
    if settings.general_data:
        new = [text for text in account.get("warnings", ()) if text not in data.get("warnings", ())]
        for line in describe({**account, "warnings": new}).splitlines():
            say(f"--general-data: {line}")
    facts: dict[str, Any] = {"asked": hashlib.sha256(content).hexdigest(), "notes": []}
    facts.update(given=settings.general_data, source=account["source"], sequences=len(rows))
    if settings.general_data == settings.data or _trained_on(folder, set(rows)):
        facts["notes"] = [
            "The general text is also training data, so its loss does not show forgetting: give "
            "other text as --general-data."
        ]
    return facts


def _read(
    model: ModelChoice, settings: RunSettings, length: int, rules: Rules
) -> tuple[list[bytes], dict[str, Any]]:
    """The columns and the encoding of `--data` need not be this file's, so each is only tried."""
    own = functools.partial(ReadOptions, no_chat_template=settings.no_chat_template)
    errors = []
    for options in dict.fromkeys([own(encoding=settings.encoding), settings.read_options(), own()]):
        reader = open_reader(model, length, options, settings.general_data, rules)
        try:
            return list(itertools.islice(reader, settings.eval_sequences)), reader.account()
        except InputError as error:
            errors.append(error)
    raise InputError(f"--general-data: {errors[0]}") from errors[0]


def _trained_on(folder: Path, rows: set[bytes]) -> bool:
    paths = filter(Path.exists, (folder / "train", folder / SPARE))
    return not all(rows.isdisjoint(stored_rows(path)) for path in paths)
