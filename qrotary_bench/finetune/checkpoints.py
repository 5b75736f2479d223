"""Finding, checking, publishing and pruning checkpoints. `snapshot` knows what is in one."""

import functools
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qrotary_bench.errors import InputError, one_line
from qrotary_bench.files import digest_of, publish
from qrotary_bench.finetune.meeting import Meeting
from qrotary_bench.finetune.run_folder import RunFolder
from qrotary_bench.format_versions import readable_version
from qrotary_bench.machine.processes.ranks import Ranks

FORMAT_VERSION = 1

_MANIFEST = "checkpoint.json"


class _DamagedError(Exception):
    pass


class Checkpoints:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._damaged: set[Path] = set()

    def paths(self) -> list[Path]:
        """Newest first."""
        found = self._folder.checkpoints.glob("step-*")
        numbered = [path for path in found if re.fullmatch(r"step-[0-9]+", path.name)]
        return sorted(numbered, key=step_of, reverse=True)

    def newest_whole(self, say: Callable[[str], None]) -> tuple[Path, dict[str, Any]] | None:
        """With its manifest. None if there is no checkpoint at all."""
        for path in self.paths():
            try:
                return path, _verified(path, self._folder.ranks)
            except _DamagedError as error:
                self._damaged.add(path)
                say(f"Passing over {path}: {error}.")
        if self._damaged:
            raise InputError(
                f"No checkpoint in {self._folder.checkpoints} is whole. Copy one there again, or "
                "give another --out to start anew."
            )
        return None

    def save(self, step: int, facts: dict[str, Any], write: Callable[[Path], None]) -> Path:
        """Every rank calls it, and `write`s its own files. Old ones go only once it is whole.

        `facts` go into its manifest, and say how many to `keep`.
        """
        folder, ranks = self._folder, self._folder.ranks
        partial = folder.partial / f"step-{step:06d}"
        target = self._path(step)
        try:
            partial.mkdir(exist_ok=True)
            ranks.together(lambda: write(partial))
            mine = sorted(partial.iterdir())[ranks.rank :: ranks.count]
            digests = ranks.gathered({path.name: digest_of([path]) for path in mine})
            if ranks.rank == 0:
                self._seal(facts, step, partial, {k: v for d in digests for k, v in d.items()})
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise OSError(f"Cannot write {target}: {error.strerror or error}.") from error
        ranks.wait()
        return target

    def salvage(
        self,
        step: int | None,
        facts: dict[str, Any],
        write: Callable[[Path, int], None],
        sharded: bool,
        patience: float,
    ) -> Path | None:
        """`save` after an error, as a `Meeting` of the ranks that come within `patience`."""
        meeting = Meeting(self._folder, sharded, patience)
        saved = meeting.save(step, write, functools.partial(self._seal, facts))
        return self._path(saved) if saved else None

    def prune(self, keep: int) -> None:
        """On one rank."""
        ours = [p for p in self.paths() if (p / _MANIFEST).exists()]
        for old in [p for p in ours if p not in self._damaged][keep:]:
            self._folder.discard(old)

    def _path(self, step: int) -> Path:
        return self._folder.checkpoints / f"step-{step:06d}"

    def _seal(self, facts: dict[str, Any], step: int, partial: Path, files: dict[str, str]) -> None:
        target, files = self._path(step), dict(sorted(files.items()))
        manifest = {"format_version": FORMAT_VERSION, **facts, "files": files}
        (partial / _MANIFEST).write_text(json.dumps(manifest, indent=1))
        if target in self._damaged:
            self._folder.discard(target)
            self._damaged.remove(target)
        publish(partial, target)
        self.prune(facts["keep"])


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _verified(path: Path, ranks: Ranks) -> dict[str, Any]:
    """Each rank reads a share of the files."""
    damage, manifest = None, {}
    try:
        manifest = _checked_manifest(path, slice(ranks.rank, None, ranks.count))
    except _DamagedError as error:
        damage = str(error)
    if damage := next(filter(None, ranks.gathered(damage)), None):
        raise _DamagedError(damage)
    return manifest


def _checked_manifest(path: Path, share: slice) -> dict[str, Any]:
    try:
        manifest = json.loads((path / _MANIFEST).read_bytes())
        if readable_version(manifest, FORMAT_VERSION, path) is None:
            raise _DamagedError(f"its {_MANIFEST} has no format version")
        for name, digest in list(manifest["files"].items())[share]:
            if digest_of([path / Path(name).name]) != digest:
                raise _DamagedError(f"{name} has changed since it was written")
        dict(manifest["settings"]), manifest["model"]["digest"], manifest["data"]["digest"]
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise _DamagedError(f"it is damaged ({one_line(error)})") from error
    return manifest
