"""What `mix` returns, and the file that it writes."""

import collections
import glob
import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from qrotary_bench.backends.maps.rows import names_in
from qrotary_bench.backends.maps.spec import read_spec
from qrotary_bench.backends.registry import backend_names
from qrotary_bench.errors import InputError
from qrotary_bench.files import write_whole


class Mix(dict[str, str]):
    """`{glob: backend}`, to give wherever a backend is named. Get one from `mix_backends`.

    Attributes:
        path: The file that holds it.
        summary: A row for each pure format, and a last one for the mix: `backend`, `engine`,
            `bytes_per_weight`, `share` (of the mix's weights), `sensitivity` and held-out `kl`.
        matrices: A row for each matrix under each format, most sensitive first: `layer`,
            `parameters`, `backend`, `bytes`, `sensitivity`, and whether it is `chosen`.
        notes: What was read, and what limits the result.
    """

    path: Path
    summary: pd.DataFrame
    matrices: pd.DataFrame
    notes: list[str]


def as_globs(backends: Mapping[str, str]) -> dict[str, str]:
    """The commonest backend is `*`, so the file lists only the exceptions."""
    ((usual, _),) = collections.Counter(backends.values()).most_common(1)
    others = {glob.escape(name): own for name, own in backends.items() if own != usual}
    return {**others, "*": usual}


def check_target(path: Path) -> None:
    """Before minutes are spent. An earlier plan is replaced, and no other file."""
    if path.suffix.lower() != ".json":
        raise InputError(f"--out must be a .json file, such as plan.json, not {path}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
        if path.exists() and not _is_plan(path):
            raise InputError(f"{path} exists, and is no plan. Move it, or give another --out.")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give another --out.") from error


def write(mix: Mix) -> None:
    write_whole(mix.path, f"{json.dumps(mix, indent=2)}\n".encode())


def _is_plan(path: Path) -> bool:
    try:
        return set(names_in(read_spec(path))) <= set(backend_names())
    except InputError:
        return False
