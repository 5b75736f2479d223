"""Ranks saving a checkpoint after an error, when no collective can be trusted any more.

They may have failed at different points, and some may be dead, so they talk through files.
"""

import contextlib
import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from qrotary_bench.files import digest_of, write_whole
from qrotary_bench.finetune.run_folder import RunFolder
from qrotary_bench.machine.processes.joining import leave

DIVERGED = -1  # In place of a rank's step. Then none saves.

_POLL_SECONDS, _WRITING_SECONDS = 0.02, 600.0


class Meeting:
    """The first rank to come leads it. None goes before it ends, or torchrun would end the rest."""

    def __init__(self, folder: RunFolder, sharded: bool, patience: float) -> None:
        self._path, self._ranks = folder.partial / "qrotary-meeting", folder.ranks
        self._sharded, self._patience = sharded, patience

    def save(
        self,
        step: int | None,
        write: Callable[[Path, int], None],
        seal: Callable[[int, Path, dict[str, str]], None],
    ) -> int | None:
        """Returns the step that was saved. `step` is None on a rank that has nothing to save.

        `write` takes a folder and the rank to write as. `seal` takes the step, the folder of all
        the files, and their digests.
        """
        rank = self._ranks.rank
        self._path.mkdir(exist_ok=True)
        self._tell(f"step-{rank}", step)
        if self._ranks.device.type != "cuda":  # That wakes the others. NCCL would wait for them.
            leave()
        try:
            (self._path / "leader").mkdir()
        except FileExistsError:
            self._write_share(self._heard(["team"], _WRITING_SECONDS).get("team"), write)
            return self._heard(["saved"], _WRITING_SECONDS).get("saved")
        saved = None
        try:
            saved = self._lead(write, seal)
        finally:
            self._tell("saved", saved)
        return saved

    def _lead(self, write: Callable[[Path, int], None], seal: Callable[..., None]) -> int | None:
        everyone = range(self._ranks.count)
        heard = self._heard([f"step-{rank}" for rank in everyone], self._patience)
        steps = [heard.get(f"step-{rank}") or 0 for rank in everyone]
        step, team = max(steps), list(everyone)
        if not step or DIVERGED in steps:
            team = []
        elif min(steps) < step:  # Unless they are sharded, any one holds all the weights.
            team = [] if self._sharded else [steps.index(step)]
        self._tell("team", team)
        self._write_share(team, write)
        shares = self._heard([f"digests-{rank}" for rank in team], _WRITING_SECONDS)
        if not team or len(shares) < len(team) or None in shares.values():
            return None
        (whole := self._path / "checkpoint").mkdir()
        for rank in team:
            for name in shares[f"digests-{rank}"]:
                (self._path / f"files-{rank}" / name).rename(whole / name)
        seal(step, whole, {name: d for share in shares.values() for name, d in share.items()})
        return step

    def _write_share(self, team: list[int] | None, write: Callable[[Path, int], None]) -> None:
        rank, digests = self._ranks.rank, None
        if not team or rank not in team:
            return
        with contextlib.suppress(Exception):  # The error that ended the run is the one to show.
            (own := self._path / f"files-{rank}").mkdir()
            write(own, team.index(rank))
            digests = {path.name: digest_of([path]) for path in own.iterdir()}
        self._tell(f"digests-{rank}", digests)

    def _tell(self, name: str, value: object) -> None:
        """On a full disk an empty file can still be made, and says None."""
        try:
            write_whole(self._path / name, json.dumps(value).encode())
        except OSError:
            (self._path / name).touch()

    def _heard(self, names: Sequence[str], seconds: float) -> dict[str, Any]:
        """Those that come in that time. Rank 0 removes the folder when it ends."""
        end, found = time.monotonic() + seconds, dict[str, Any]()
        while True:
            for name in set(names) - set(found):
                with contextlib.suppress(OSError):
                    found[name] = json.loads((self._path / name).read_bytes() or "null")
            if len(found) == len(names) or time.monotonic() > end or not self._path.exists():
                return found
            time.sleep(_POLL_SECONDS)
