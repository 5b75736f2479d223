"""Detecting a file's format, and choosing a folder's files or a data set's splits to train on."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from qrotary_bench.data.columns import has_known_layout
from qrotary_bench.data.reading import ReadOptions, ReadStats, join_names
from qrotary_bench.errors import InputError
from qrotary_bench.files import generated_names
from qrotary_bench.text_files import TextFile, first_bytes

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **{".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "Parquet", ".pq": "Parquet"},
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "Arrow"),
}
_TABLE_MAGIC = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow"}
# The summary stores the part before the full stop, as the reason why a file was left out.
_WORKBOOK = "a workbook. Save its sheet as CSV UTF-8"
_ARCHIVE = "an archive. Extract it, and give the folder"
_DOCUMENT = "a document. Save it as plain text"
_UNSUPPORTED = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"), _WORKBOOK),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), _ARCHIVE),
    **dict.fromkeys((".docx", ".doc", ".odt", ".pdf"), _DOCUMENT),
}
_UNSUPPORTED_MAGIC = {
    rb"PK\x03\x04.*(\[Content_Types\]|xl/|docProps/|spreadsheet)|\xd0\xcf\x11\xe0": (
        "a workbook or a document. Save it as CSV UTF-8, or as plain text"
    ),
    rb"PK\x03\x04|7z\xbc\xaf|.{257}ustar[\0 ]{1,2}[0\0]": f"binary data, {_ARCHIVE}",
    rb"%PDF-": _DOCUMENT,
}

_TRAINING, _HELD_OUT, _LEFT_OUT = "Training data", "Held out from training", "Left out"
_UNNAMED = "not named for training"
_TRAINING_WORD = re.compile(r"train(ing)?(set|data|split)?")
_HELD_OUT_WORD = re.compile(
    r"((dev)?test(ing|s)?|val(id(ate|ation)?)?|dev|eval(s|uation)?|(held|hold)out)(set|data|split)?"
)
_METADATA_FILE = re.compile(
    r"(?i)((readme|licen[cs]e|requirements)([._-]\w+)?|notice|changelog|citation|data(sheet|card))"
    r"(\.(md|txt|rst|cff))?|(dataset_(infos?|dict)|meta(data)?|stat(istic)?s|manifest)\.json"
)
_WEIGHTS_FILE = re.compile(r".*\.safetensors|(pytorch|adapter)_model.*\.bin")
_MODEL_FILE = re.compile(
    r"(\w*config|tokenizer|vocab|special_tokens_map|added_tokens|trainer_state|.*\.index)\.json"
    r"|(vocab|merges)\.txt"
)


def data_suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz|zst|zstd)$", "", path.name.lower())).suffix


def detect_format(file: TextFile, options: ReadOptions) -> str:
    """Return a value of `FORMATS`, judged by the file's name and its first bytes."""
    start, suffix = first_bytes(file), data_suffix(file.path)
    for magic, what in _UNSUPPORTED_MAGIC.items():
        if re.match(magic, start, re.DOTALL):
            raise InputError(f"{file.path} is {_UNSUPPORTED.get(suffix, what)}.")
    tables = (k for magic, k in _TABLE_MAGIC.items() if start.startswith(magic) and b"\0" in start)
    kind = next(tables, FORMATS.get(suffix, "text"))
    if kind != "text":
        return kind
    # Spreadsheets save tables as .txt, JSON Lines come under any name, and a pipe has none.
    text = next(filter(str.strip, file.chunks()), "").lstrip()
    if re.match(r'(\[\s*)?\{\s*"[^"\n]+"\s*:', text):
        return "json"
    line = text.partition("\n")[0].replace('"', "")
    for separator in "\t" if suffix in FORMATS else "\t,;":
        is_prose = separator != "\t" and f"{separator} " in line
        if separator in line and not is_prose and has_known_layout(line.split(separator), options):
            return "tsv" if separator == "\t" else "csv"
    return "text"


def select_files(folder: Path, stats: ReadStats, held_out: bool, strict: bool) -> list[Path]:
    """Return a folder's training or held-out files, and list every file's role in `stats`."""
    try:
        reasons = dict(sorted(_walk(folder, [folder.resolve()])))
    except OSError as error:
        remedy = "Check its permissions."
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. {remedy}") from error
    names = {path: path.relative_to(folder) for path in reasons}
    root, first = folder.resolve(), dict[Path, Path]()
    # Of two paths to one file, keep a held-out one, or else the one without a link.
    for path in sorted(
        (path for path, reason in reasons.items() if not reason),
        key=lambda path: (_role(names[path]) != _HELD_OUT, path.resolve() != root / names[path]),
    ):
        if (same := first.setdefault(path.resolve(), path)) != path:
            reasons[path] = f"the same file as {names[same].as_posix()}"
    left_out = [f"{names[path].as_posix()} ({why})" for path, why in reasons.items() if why]
    if len(left_out) == len(reasons):
        rest = f" Left out: {join_names(left_out)}." if left_out else ""
        raise InputError(f"The folder {folder} holds no data file ({', '.join(FORMATS)}).{rest}")
    data = [names[path].as_posix() for path, reason in reasons.items() if not reason]
    return [folder / name for name in _select(data, left_out, stats, held_out, strict)]


def select_splits(
    splits: Iterable[str], stats: ReadStats, held_out: bool, strict: bool
) -> list[str]:
    names = [str(name) for name in splits]
    unnamed = _unnamed_splits(names)
    left_out = [f"{name} ({_UNNAMED})" for name in unnamed]
    return _select([n for n in names if n not in unnamed], left_out, stats, held_out, strict)


def _unnamed_splits(names: list[str]) -> list[str]:
    """Return the splits whose names give no role, provided that one is named for training."""
    roles = {name: _role(PurePath(name)) for name in names}
    return [name for name in names if not roles[name] and _TRAINING in roles.values()]


def _select(
    names: list[str], left_out: list[str], stats: ReadStats, held_out: bool, strict: bool
) -> list[str]:
    train, test = (
        [name for name in names if (_role(PurePath(name)) or _TRAINING) == role]
        for role in (_TRAINING, _HELD_OUT)
    )
    if held_out and not test:
        train, test = [], train
    elif not held_out and not train:
        if strict:
            raise InputError(
                f"All of the data is named as held out: {join_names(test)}. Add training data. To "
                "train on it anyway, rename it, or give the file itself or owner/name::split."
            )
        # Legacy: before version 3, data that was all named as held out was trained on.
        train, test = test, []
        stats.warn(f"The only data is named as held out, and is trained on: {join_names(train)}.")
    stats.parts = {_TRAINING: train, _HELD_OUT: test, _LEFT_OUT: left_out}
    return test if held_out else train


def _role(path: PurePath) -> str | None:
    """Classify a path by its innermost part that is a split's name, or else that contains one."""
    names = [_words(part) for part in reversed((*path.parent.parts, _stem(path.name)))]
    for words in (*(words for words in names if len(words) == 1), *names):
        for word in reversed(words):
            if _HELD_OUT_WORD.fullmatch(word) or _TRAINING_WORD.fullmatch(word):
                return _TRAINING if word.startswith("train") else _HELD_OUT
    return None


def _stem(name: str) -> str:
    return re.sub(r"(?i)\.\w+(\.(gz|bz2|xz|zstd?))?$", "", name) if Path(name).suffix else name


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"(held|hold)[ _-]out", r"\1out", spaced)
    spaced = re.sub(r"\d+-of-\d+(-[0-9a-f]+)?", "", spaced)  # A shard's number and digest.
    return re.findall(r"[^\W\d_]+", spaced)


def _walk(folder: Path, ancestors: list[Path]) -> Iterator[tuple[Path, str]]:
    """Yield each file and each excluded folder, with the reason to leave it out, or else ""."""
    outputs, shards, paths = (
        generated_names(folder),
        _saved_shards(folder),
        sorted(folder.iterdir()),
    )
    splits = [p.name for p in paths if p.is_dir()] * (folder / "dataset_dict.json").exists()
    unnamed, has_model = _unnamed_splits(splits), _has_model(folder)
    for path in paths:
        if path.name in outputs:
            yield path, "our own output"
        elif path.name.startswith((".", "__", "~$")) or path.name == "lost+found":
            yield path, "hidden"
        elif path.name in unnamed:
            yield path, _UNNAMED
        elif (has_model and _MODEL_FILE.fullmatch(path.name)) or _has_model(path):
            yield path, "a model"
        elif not path.is_dir():
            metadata = _METADATA_FILE.fullmatch(path.name) or (shards and path.name not in shards)
            reason = _unsupported_reason(path) if path.is_file() else "not a file, or a broken link"
            yield path, "about the data" if metadata else reason.partition(".")[0]
        elif any(ancestor.is_relative_to(path.resolve()) for ancestor in ancestors):
            yield path, "a link to a folder above it"
        else:
            yield from _walk(path, [*ancestors, path.resolve()])


def _unsupported_reason(path: Path) -> str:
    suffix = data_suffix(path)
    return "" if suffix in FORMATS else _UNSUPPORTED.get(suffix, "not a data file")


def _has_model(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()] if any(folder.glob("*config.json")) else []
    return any(map(_WEIGHTS_FILE.fullmatch, names))


def _saved_shards(folder: Path) -> set[str]:
    """Return the data files that `save_to_disk` wrote here. Cache files may lie beside them."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return {file["filename"] for file in state["_data_files"]}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return set()
