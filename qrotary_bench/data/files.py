"""Which files of a folder are trained on, and what kind of file each is."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from qrotary_bench.data.columns import is_row
from qrotary_bench.data.reading import ReadOptions, Tally, listed
from qrotary_bench.errors import InputError
from qrotary_bench.files import own_entries
from qrotary_bench.text_files import TextFile, first_bytes

# What kind of file this is, by its name and by how it begins.

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **{".csv": "csv", ".tsv": "tsv", ".tab": "tsv", ".parquet": "Parquet", ".pq": "Parquet"},
    **dict.fromkeys((".arrow", ".feather", ".ipc"), "Arrow"),
}
_TABLES = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow"}
_WORKBOOK = "a workbook. Save its sheet as CSV UTF-8"
_ARCHIVE = "an archive. Unpack it, and give the folder"
_DOCUMENT = "a document. Save it as plain text"
_UNREAD = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers"), _WORKBOOK),
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar"), _ARCHIVE),
    **dict.fromkeys((".docx", ".doc", ".odt", ".pdf"), _DOCUMENT),
}
# The same under another name.
_UNREAD_STARTS = {
    rb"PK\x03\x04.*(\[Content_Types\]|xl/|docProps/|spreadsheet)|\xd0\xcf\x11\xe0": (
        "a workbook or a document. Save it as CSV UTF-8, or as plain text"
    ),
    rb"PK\x03\x04|7z\xbc\xaf|.{257}ustar[\0 ]{1,2}[0\0]": f"binary data, {_ARCHIVE}",
    rb"%PDF-": _DOCUMENT,
}


def suffix(path: Path) -> str:
    return Path(re.sub(r"\.(gz|bz2|xz|zst|zstd)$", "", path.name.lower())).suffix


def why_unread(path: Path) -> str | None:
    return None if suffix(path) in FORMATS else _UNREAD.get(suffix(path), "not a data file")


def file_format(file: TextFile, options: ReadOptions) -> str:
    start = first_bytes(file)
    known = (what for magic, what in _UNREAD_STARTS.items() if re.match(magic, start, re.DOTALL))
    if unread := next(known, None):
        raise InputError(f"{file.path} is {_UNREAD.get(suffix(file.path), unread)}.")
    kind = FORMATS.get(suffix(file.path), "text")
    kind = next(
        (k for magic, k in _TABLES.items() if start.startswith(magic) and b"\0" in start), kind
    )
    if kind != "text":
        return kind
    # Spreadsheets save tables as .txt, JSON Lines come under any name, and a pipe has none.
    text = next(filter(str.strip, file.pieces()), "").lstrip()
    if re.match(r'(\[\s*)?\{\s*"[^"\n]+"\s*:', text):
        return "json"
    line = text.partition("\n")[0].replace('"', "")
    for separator in "\t" if suffix(file.path) in FORMATS else "\t,;":
        prose = separator != "\t" and f"{separator} " in line
        if separator in line and not prose and is_row(line.split(separator), options):
            return "tsv" if separator == "\t" else "csv"
    return "text"


# The one rule for which files of a folder, or splits of a data set, are trained on.

TRAINING, HELD_OUT, LEFT_OUT = "Training data", "Held out from training", "Left out"

_TRAINING = re.compile(r"train(ing)?(set|data|split)?")
_HELD_OUT = re.compile(
    r"((dev)?test(ing|s)?|val(id(ate|ation)?)?|dev|eval(s|uation)?|(held|hold)out)(set|data|split)?"
)
_PAPERWORK = re.compile(
    r"(?i)((readme|licen[cs]e|requirements)([._-]\w+)?|notice|changelog|citation|data(sheet|card))"
    r"(\.(md|txt|rst|cff))?|(dataset_(infos?|dict)|meta(data)?|stat(istic)?s|manifest)\.json"
)
_WEIGHTS = re.compile(r".*\.safetensors|(pytorch|adapter)_model.*\.bin")
_OF_A_MODEL = re.compile(
    r"(\w*config|tokenizer|vocab|special_tokens_map|added_tokens|trainer_state|.*\.index)\.json"
    r"|(vocab|merges)\.txt"
)
_UNNAMED = "not named for training"


def chosen_files(folder: Path, tally: Tally, held_out: bool, strict: bool) -> list[Path]:
    """Those to read. The tally gets all of them, by what they are."""
    try:
        found = dict(sorted(_walk(folder, [folder.resolve()])))
    except OSError as error:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Allow that.") from error
    names = {path: path.relative_to(folder) for path in found}
    root, first = folder.resolve(), dict[Path, Path]()
    # Of two ways to one file, a held-out one counts, and else the one without a link.
    for path in sorted(
        (path for path, why in found.items() if not why),
        key=lambda path: (_kind(names[path]) != HELD_OUT, path.resolve() != root / names[path]),
    ):
        if (same := first.setdefault(path.resolve(), path)) != path:
            found[path] = f"the same file as {names[same].as_posix()}"
    left = [f"{names[path].as_posix()} ({why})" for path, why in found.items() if why]
    if len(left) == len(found):
        rest = f" Left out: {listed(left)}." if left else ""
        raise InputError(f"The folder {folder} holds no data file ({', '.join(FORMATS)}).{rest}")
    data = [names[path].as_posix() for path, why in found.items() if not why]
    return [folder / name for name in _chosen(data, left, tally, held_out, strict)]


def chosen_splits(splits: Iterable[str], tally: Tally, held_out: bool, strict: bool) -> list[str]:
    names = [str(name) for name in splits]
    unnamed = _unnamed_splits(names)
    left = [f"{name} ({_UNNAMED})" for name in unnamed]
    return _chosen([name for name in names if name not in unnamed], left, tally, held_out, strict)


def _unnamed_splits(names: list[str]) -> list[str]:
    """Those named neither way, unless none is named for training."""
    kinds = {name: _kind(PurePath(name)) for name in names}
    return [name for name in names if not kinds[name] and TRAINING in kinds.values()]


def _chosen(
    names: list[str], left: list[str], tally: Tally, held_out: bool, strict: bool
) -> list[str]:
    """Without `strict`, a run that began on held-out data goes on with it."""
    training, held = (
        [name for name in names if (_kind(PurePath(name)) or TRAINING) == kind]
        for kind in (TRAINING, HELD_OUT)
    )
    if held_out and not held:
        training, held = [], training
    elif not held_out and not training:
        if strict:
            raise InputError(
                f"All of the data is named as held out: {listed(held)}. Add training data. To use "
                "this all the same, rename it, or give the file itself or owner/name::split."
            )
        training, held = held, []
        tally.warn(f"The only data is named as held out, and is trained on: {listed(training)}.")
    tally.parts = {TRAINING: training, HELD_OUT: held, LEFT_OUT: left}
    return held if held_out else training


def _kind(path: PurePath) -> str | None:
    """The innermost name that is just a split's decides, or else the innermost that has one."""
    names = [_words(part) for part in reversed((*path.parent.parts, _stem(path.name)))]
    for words in (*(words for words in names if len(words) == 1), *names):
        for word in reversed(words):
            if _HELD_OUT.fullmatch(word) or _TRAINING.fullmatch(word):
                return TRAINING if word.startswith("train") else HELD_OUT
    return None


def _stem(name: str) -> str:
    return re.sub(r"(?i)\.\w+(\.(gz|bz2|xz|zstd?))?$", "", name) if Path(name).suffix else name


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"(held|hold)[ _-]out", r"\1out", spaced)
    spaced = re.sub(r"\d+-of-\d+(-[0-9a-f]+)?", "", spaced)  # A shard's number and digest.
    return re.findall(r"[^\W\d_]+", spaced)


def _walk(folder: Path, above: list[Path]) -> Iterator[tuple[Path, str]]:
    """Each file, or folder that is left out whole, with the reason if there is one."""
    own, shards, paths = own_entries(folder), _saved_shards(folder), sorted(folder.iterdir())
    splits = [p.name for p in paths if p.is_dir()] * (folder / "dataset_dict.json").exists()
    unnamed, has_model = _unnamed_splits(splits), _has_model(folder)
    for path in paths:
        if path.name in own:
            yield path, "our own output"
        elif path.name.startswith((".", "__", "~$")) or path.name == "lost+found":
            yield path, "hidden"
        elif path.name in unnamed:
            yield path, _UNNAMED
        elif (has_model and _OF_A_MODEL.fullmatch(path.name)) or _has_model(path):
            yield path, "a model"
        elif not path.is_dir():
            about = _PAPERWORK.fullmatch(path.name) or (shards and path.name not in shards)
            unread = why_unread(path) if path.is_file() else "not a file, or a broken link"
            yield path, "about the data" if about else (unread or "").partition(".")[0]
        elif any(place.is_relative_to(path.resolve()) for place in above):
            yield path, "a link to a folder above it"
        else:
            yield from _walk(path, [*above, path.resolve()])


def _has_model(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()] if any(folder.glob("*config.json")) else []
    return any(map(_WEIGHTS.fullmatch, names))


def _saved_shards(folder: Path) -> set[str]:
    """The files of a data set that `save_to_disk` wrote here. Caches may lie beside them."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return {file["filename"] for file in state["_data_files"]}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return set()
