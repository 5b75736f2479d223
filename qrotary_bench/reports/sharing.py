"""Redact records for showing to others: no row of the data, and no path of the machine.

A file keeps its own name, and so does a folder that was given by its name alone. Any other folder,
and any name that contains the user's or the host's, becomes a placeholder.
"""

import contextlib
import getpass
import re
import socket
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from qrotary_bench.backends.spec import (
    unused_label,
)
from qrotary_bench.reports.records import Record, RunRecord, TrainRecord

RecordT = TypeVar("RecordT", bound=Record)

_PART = r"""[^\s/\\'"`,;:()<>\[\]{}=|]+"""
_PATH = re.compile(
    r"""(?<=['"])(?:~|[A-Za-z]:)?[/\\][^'"\n]+(?=['"])"""  # In quotes, with any characters.
    # From a root. A folder's name may have spaces.
    rf"|(?<![\w/\\])(?:~\w*|\.\.?|[A-Za-z]:|\w+:/|\\)?[/\\](?:{_PART}(?: {_PART}){{0,3}}[/\\]+)*"
    rf"{_PART}(?<!\.)"
    rf"|(?<![^\s'\"(=])(?:{_PART}/)+{_PART}(?:/{_PART}(?<!\.)|\.[a-z]\w*)"  # Relative.
    r"|(?<=Cannot start )[^:]+(?=: )|\b[\w.-]+@[A-Za-z][\w.-]*\w"
)
_FILE = re.compile(r".+\.[A-Za-z][A-Za-z0-9]{0,10}")
# Other people's text, which may quote anything: an exception's message, or the end of a log.
_FOREIGN = re.compile(
    r"(?s)(?:^([A-Z]\w*): |(\b\w*(?:Error|Exception|Exit)|, line \d+| failed): "
    r"|(exited with status \d+)\. ).+"
)
_WITHOUT_FOREIGN = r"\1\2\3. The message is in the run's record."
_COMMON_NAMES = {"root", "user", "localhost"}
_PLACEHOLDERS = {"data": "DATA", "eval_data": "EVAL_DATA", "model": "MODEL"}


def redact(record: RecordT) -> RecordT:
    """Return the record with the same figures, and without what is private."""
    settings, checks, names = dict(record.settings), dict(record.checks), dict[str, str]()
    for key, placeholder in _PLACEHOLDERS.items():
        if (given := settings[key]) and (key != "model" or not _is_from_hub(record)):
            is_folder = key == "model" and bool(record.model.pretrained)
            settings[key] = names[given] = bare_name(given, placeholder, is_folder)
    if general := record.check("forgetting").given:
        names[general] = bare_name(general, "GENERAL_DATA")
    if task := settings.get("task"):
        home, colon, function = task.rpartition(":")
        settings["task"] = names[task] = (home and bare_name(home, "TASK.py")) + colon + function

    def without_paths(text: str) -> str:
        for given in sorted(names, key=len, reverse=True):
            if re.search(r"\w", given) or text == given:
                text = text.replace(given, names[given])
        return _PATH.sub(lambda path: bare_name(path[0], "PATH"), text)

    def redact_message(text: str, may_quote: bool = True) -> str:
        text = _FOREIGN.sub(_WITHOUT_FOREIGN, text) if may_quote else text
        return _private_names().sub("NAME", without_paths(text))

    for name, check in record.checks.items():
        notes = [re.sub(r"(?s) \(.*", ".", note) if check.failed else note for note in check.notes]
        given, source = names.get(check.given or ""), without_paths(check.source)
        checks[name] = replace(check, notes=notes, shown=[], given=given, source=source)
    source, heldout = without_paths(record.data.source), record.data.heldout_source
    data = replace(record.data, source=source, heldout_source=heldout and without_paths(heldout))
    changes: dict[str, Any] = {"notes": [*map(redact_message, record.notes)]}
    if isinstance(record, TrainRecord):
        settings["backend"], changes["backend"] = map(_spec, (settings["backend"], record.backend))
    if isinstance(record, RunRecord):
        # The other statuses come with our own words, unless the user's code raised.
        may_quote = record.status in ("crashed", "failed")
        may_quote |= record.is_custom_task and record.status != "oom"
        changes.update(label=_spec(record.label), spec=_spec(record.spec), log="", traceback="")
        changes["detail"] = redact_message(record.detail, may_quote)
    return replace(record, settings=settings, data=data, checks=checks, **changes)


def redact_runs(records: Sequence[RunRecord]) -> list[RunRecord]:
    """Redact a comparison's records. Labels stay distinct, even if two maps' files share a name."""
    labels: dict[str, str] = {}
    for label in dict.fromkeys(record.label for record in records):
        labels[label] = unused_label(_spec(label), labels.values())
    return [replace(redact(record), label=labels[record.label]) for record in records]


def bare_name(path: str, placeholder: str, is_folder: bool = False) -> str:
    """Return the last part of a path, or `placeholder` if that may be private."""
    name = re.split(r"[/\\]", path)[-1]
    is_file = _FILE.fullmatch(name) and not is_folder
    plain = name == path and re.match(r"\w", name)
    private = _private_names().search(name) or "@" in name or "://" in path
    return name if (plain or is_file) and not private else placeholder


def _is_from_hub(record: Record) -> bool:
    if "commit" not in record.predates:
        return bool(record.model.commit)
    name = record.settings["model"]  # Legacy: without a commit, only this machine's files can tell.
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).exists()


def _spec(spec: str) -> str:
    """Redact the paths in a spec: a backend map's file, and the values of a plug-in's options."""
    if file := re.match(r"(?is)[^{=]*\.json(?=$|[=:#])", spec):
        return bare_name(file[0], "MAP.json") + _spec(spec[file.end() :])
    value = r"""(?<==)(?!\{)[^:"=]*/[^:"]*"""
    return re.sub(value, lambda path: bare_name(path[0], "PATH"), spec)


def _private_names() -> re.Pattern[str]:
    """Return a pattern that matches the name of the user or of the host."""
    host = socket.gethostname()
    names = {host, host.partition(".")[0]}
    with contextlib.suppress(OSError, KeyError, ImportError):  # Not every user has a name.
        names.add(getpass.getuser())
    words = sorted((n for n in names - _COMMON_NAMES if len(n) > 2), key=len, reverse=True)
    either = "|".join(map(re.escape, words)) or "(?!)"
    return re.compile(rf"(?i)(?<![a-z0-9])(?:{either})(?![a-z0-9])")
