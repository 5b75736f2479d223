"""Records as they may be shown to others: with no row of the data and no path of the machine.

A file keeps its own name, and so does a folder that was given by its name alone. Any other folder,
and any name that holds the user's or the host's, becomes a placeholder.
"""

import contextlib
import getpass
import itertools
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qrotary_bench.reports.records import Record, is_own_task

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
# Other people's words, which may quote anything: an exception's message, or the end of a log.
_FOREIGN = re.compile(
    r"(?s)(?:^([A-Z]\w*): |(\b\w*(?:Error|Exception|Exit)|, line \d+| failed): "
    r"|(exited with status \d+)\. ).+"
)
_COMMON_NAMES = {"root", "user", "localhost"}
_PLACEHOLDERS = {"data": "DATA", "eval_data": "EVAL_DATA", "model": "MODEL"}


def shareable(record: Mapping[str, Any]) -> Record:
    """A record of `compare` or `train`, with the same figures."""
    settings, data = dict(record["settings"]), dict(record["data"])
    checks = {name: dict(entry) for name, entry in record.get("checks", {}).items()}
    general, names = checks.get("forgetting", {}), dict[str, str]()

    def rename(part: Record, key: str, placeholder: str, is_folder: bool = False) -> None:
        if given := part.get(key):
            part[key] = names[given] = bare_name(given, placeholder, is_folder)

    for key, placeholder in _PLACEHOLDERS.items():
        if key != "model" or not _is_from_hub(record):
            rename(settings, key, placeholder, key == "model" and record["model"]["pretrained"])
    rename(general, "given", "GENERAL_DATA")
    if is_own_task(record):
        home, _, function = settings["task"].rpartition(":")
        own = f"{bare_name(home, 'TASK.py')}:{function}"
        names[settings["task"]] = settings["task"] = own if home else settings["task"]

    def cleared(text: str) -> str:
        for given in sorted(names, key=len, reverse=True):
            if re.search(r"\w", given) or text == given:
                text = text.replace(given, names[given])
        return _PATH.sub(lambda path: bare_name(path[0], "PATH"), text)

    def said(text: str, quotes: bool) -> str:
        text = _FOREIGN.sub(_without_quote, text) if quotes else text
        return _own_names().sub("NAME", cleared(text))

    for part, key in ((data, "source"), (data, "heldout_source"), (general, "source")):
        if part.get(key):
            part[key] = cleared(part[key])
    for entry in checks.values():
        entry.pop("shown", None)
        notes = entry["notes"]
        entry["notes"] = [re.sub(r"(?s) \(.*", ".", n) if entry.get("failed") else n for n in notes]
    shown = {**record, "settings": settings, "data": data, "checks": checks}
    shown["notes"] = [said(note, quotes=True) for note in record["notes"]]
    for part, key in ((shown, "label"), (shown, "spec"), (shown, "backend"), (settings, "backend")):
        if part.get(key):
            part[key] = _spec(part[key])
    if "detail" in record:
        # The other statuses come with our own words, unless the user's code raised.
        quotes = record["status"] == "crashed" or (
            is_own_task(record) and record["status"] != "oom"
        )
        shown["detail"] = said(record["detail"], quotes)
    return {key: value for key, value in shown.items() if key not in ("log", "traceback")}


def shareable_runs(records: Sequence[Record]) -> list[Record]:
    """Rows stay apart, though their maps' files may have one name."""
    shown, labels = [shareable(record) for record in records], dict[str, str]()
    for record, new in zip(records, shown, strict=True):
        numbered = (f"{new['label']}#{number}" for number in itertools.count(2))
        free = (n for n in itertools.chain([new["label"]], numbered) if n not in labels.values())
        new["label"] = labels.setdefault(record["label"], next(free))
    return shown


def bare_name(path: str, placeholder: str, is_folder: bool = False) -> str:
    name = re.split(r"[/\\]", path)[-1]
    is_file = _FILE.fullmatch(name) and not is_folder
    plain = name == path and re.match(r"\w", name)
    private = _own_names().search(name) or "@" in name or "://" in path
    return name if (plain or is_file) and not private else placeholder


def _is_from_hub(record: Mapping[str, Any]) -> bool:
    """The first records have no commit to tell by."""
    name, model = record["settings"].get("model") or "", record["model"]
    if "commit" in model or not model["pretrained"]:
        return bool(model.get("commit"))
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).exists()


def _spec(spec: str) -> str:
    """A map's file comes first, and a plug-in's option may be a path."""
    if file := re.match(r"(?is)[^{=]*\.json(?=$|[=:#])", spec):
        return bare_name(file[0], "MAP.json") + _spec(spec[file.end() :])
    value = r"""(?<==)(?!\{)[^:"=]*/[^:"]*"""
    return re.sub(value, lambda path: bare_name(path[0], "PATH"), spec)


def _without_quote(found: re.Match[str]) -> str:
    kind = found[1] or found[2] or found[3]
    return f"{kind}. The message is in the run's record."


def _own_names() -> re.Pattern[str]:
    host = socket.gethostname()
    names = {host, host.partition(".")[0]}
    with contextlib.suppress(OSError, KeyError, ImportError):  # Not every user has a name.
        names.add(getpass.getuser())
    words = sorted((n for n in names - _COMMON_NAMES if len(n) > 2), key=len, reverse=True)
    either = "|".join(map(re.escape, words)) or "(?!)"
    return re.compile(rf"(?i)(?<![a-z0-9])(?:{either})(?![a-z0-9])")
