"""The one rule for which files of a folder, or splits of a data set, are trained on."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from qrotary_bench.data.readers.formats import FORMATS, why_unread
from qrotary_bench.data.tally import Tally, listed
from qrotary_bench.errors import InputError
from qrotary_bench.outputs import own_entries

TRAINING, HELD_OUT, LEFT_OUT = "Training data", "Held out from training", "Left out"

_TRAINING = re.compile(r"train(ing)?(set|data)?")
_HELD_OUT = re.compile(
    r"(test(ing|s)?|val(id(ation)?)?|dev|eval(uation)?|(held|hold)out)(set|data)?"
)
_PAPERWORK = re.compile(
    r"(readme|licen[cs]e)([._-].*)?|(notice|changelog|citation)(\.\w+)?|dataset_(infos?|dict)\.json",
    re.IGNORECASE,
)


def chosen_files(folder: Path, tally: Tally, held_out: bool) -> list[Path]:
    """Those to read. The tally gets all of them, by what they are."""
    try:
        found = sorted(_walk(folder, {folder.resolve()}))
    except OSError as error:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}. Allow that.") from error
    names = {path: path.relative_to(folder).as_posix() for path, _ in found}
    left = [f"{names[path]} ({why})" for path, why in found if why]
    if len(left) == len(found):
        rest = f" Left out: {listed(left)}." if left else ""
        raise InputError(f"The folder {folder} holds no data file ({', '.join(FORMATS)}).{rest}")
    data = [names[path] for path, why in found if not why]
    only_named = (folder / "dataset_dict.json").exists()
    return [folder / name for name in _chosen(data, left, tally, held_out, only_named)]


def chosen_splits(splits: Iterable[str], tally: Tally, held_out: bool) -> list[str]:
    return _chosen([str(name) for name in splits], [], tally, held_out, only_named=True)


def _chosen(
    names: list[str], left: list[str], tally: Tally, held_out: bool, only_named: bool
) -> list[str]:
    """With `only_named`, what is named neither way counts only if nothing is named for training."""
    kinds = {name: _kind(PurePath(name)) for name in names}
    unnamed = LEFT_OUT if only_named and TRAINING in kinds.values() else TRAINING
    training, held, other = (
        [name for name in names if (kinds[name] or unnamed) == kind]
        for kind in (TRAINING, HELD_OUT, LEFT_OUT)
    )
    if held_out and not held:
        training, held = [], training
    elif not held_out and not training:
        training, held = held, []
        tally.warn(f"The only data is named as held out, and is trained on: {listed(training)}.")
    left = [*(f"{name} (not named for training)" for name in other), *left]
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


def _walk(folder: Path, seen: set[Path]) -> Iterator[tuple[Path, str]]:
    """Each file, or folder that is left out whole, with the reason if there is one."""
    own, shards = own_entries(folder), _saved_shards(folder)
    for path in sorted(folder.iterdir()):
        if path.name in own:
            yield path, "our own output"
        elif path.name.startswith((".", "__", "~$")):
            yield path, "hidden"
        elif not path.is_dir():
            about = _PAPERWORK.fullmatch(path.name) or (shards and path.name not in shards)
            unread = why_unread(path) if path.is_file() else "not a file, or a broken link"
            yield path, "about the data" if about else (unread or "").partition(".")[0]
        elif path.resolve() in seen:
            yield path, "a link to a folder that is read already"
        elif (path / "config.json").exists() and any(path.glob("*.safetensors")):
            yield path, "a model"
        else:
            seen.add(path.resolve())
            yield from _walk(path, seen)


def _saved_shards(folder: Path) -> set[str]:
    """The files of a data set that `save_to_disk` wrote here. Caches may lie beside them."""
    try:
        state = json.loads((folder / "state.json").read_bytes())
        return {file["filename"] for file in state["_data_files"]}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return set()
