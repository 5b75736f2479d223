"""The folder of a fine-tune and its checkpoints: writing, finding, checking and pruning them."""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from qrotary_bench.errors import InputError, NonFiniteError, one_line
from qrotary_bench.files import atomic_write, digest_of, lock_directory, publish, refuse_foreign
from qrotary_bench.machine.devices import generator_states, restore_generators
from qrotary_bench.machine.distributed import Ranks, leave
from qrotary_bench.machine.host import clear_stale, scratch_folder
from qrotary_bench.migrations import readable_version
from qrotary_bench.models.export import saved_buffers, shard_names
from qrotary_bench.models.files import (
    SourceChangedError,
    copied,
    mapped_tree,
    save_tensors,
    save_tree,
)
from qrotary_bench.rotary.rotation import RotationDriver
from qrotary_bench.rotary.state import regrouped
from qrotary_bench.training.loop import History, TrainingStep
from qrotary_bench.training.optimizers import LossScale

# The folder of one fine-tune. Whatever is not yet whole lives under `.partial`.

# What `.partial` may hold.
_OURS = re.compile(r"qrotary-.*|step-\d+|model|adapter|mark|[0-9a-f]{32}")


class RunFolder:
    def __init__(self, path: Path, ranks: Ranks) -> None:
        self.path, self.ranks, self.partial = path, ranks, path / ".partial"
        self.checkpoints, self.model = path / "checkpoints", path / "model"

    @contextlib.contextmanager
    def opened(self, master_dir: str | None) -> Iterator[Path]:
        """Yields this rank's scratch folder. What a killed run left behind is cleared first."""
        with contextlib.ExitStack() as stack:
            if self.ranks.rank == 0:
                stack.enter_context(lock_directory(self.path))
                if (self.path / "runs").exists():
                    raise InputError(f"{self.path} holds a comparison. Give another --out.")
                for path in (self.checkpoints, self.path / "logs", self.path / "earlier"):
                    if os.path.lexists(path) and not path.is_dir():
                        raise InputError(
                            f"We did not write {path}, and need a folder of that name. Move it, "
                            "or give another --out."
                        )
                if not all(_OURS.fullmatch(path.name) for path in self.partial.glob("*")):
                    raise InputError(f"We did not write {self.partial}. Give another --out.")
                stack.enter_context(_emptied(self.partial))
            self._check_shared()
            root = self.partial
            if master_dir:
                mark = hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()[:12]
                root = Path(master_dir).expanduser() / f"qrotary-{mark}-{self.ranks.rank}"
                clear_stale(root.parent)
                stack.enter_context(_emptied(root))
            yield stack.enter_context(scratch_folder(root))

    def discard(self, folder: Path) -> None:
        """Out of sight in one step, so that no half of it is ever found."""
        shutil.rmtree(folder.rename(self.partial / uuid.uuid4().hex))

    def make_way(self, names: Sequence[str]) -> Path | None:
        """For new results. Earlier ones are moved and not replaced: their owner may have added to
        them. Returns where to, if they held a model."""
        refuse_foreign(self.path, names)
        numbered = (self.path / "earlier" / str(number) for number in itertools.count(1))
        target = next(path for path in numbered if not path.exists())
        for name in names:
            if (self.path / name).exists():
                target.mkdir(parents=True, exist_ok=True)
                (self.path / name).rename(target / name)
        return target if (target / "model").exists() else None

    def _check_shared(self) -> None:
        mark = self.partial / "mark"
        if self.ranks.world_size == 1:
            return
        if self.ranks.rank == 0:
            mark.write_text(uuid.uuid4().hex)
        self.ranks.barrier()
        if self.ranks.differing({"mark": mark.exists() and mark.read_text()}):
            raise InputError(f"Not every rank sees {self.path}. Give an --out that they share.")


@contextlib.contextmanager
def _emptied(folder: Path) -> Iterator[None]:
    shutil.rmtree(folder, ignore_errors=True)
    with scratch_folder(folder):  # Makes it, or says why it cannot.
        pass
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


# Ranks saving a checkpoint after an error, when no collective can be trusted any more.
#
# They may have failed at different points, and some may be dead, so they talk through files.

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
        everyone = range(self._ranks.world_size)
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
            atomic_write(self._path / name, json.dumps(value).encode())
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


# Finding, checking, publishing and pruning checkpoints. `snapshot` knows what is in one.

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
            mine = sorted(partial.iterdir())[ranks.rank :: ranks.world_size]
            digests = ranks.all_gather_object({path.name: digest_of([path]) for path in mine})
            if ranks.rank == 0:
                self._seal(facts, step, partial, {k: v for d in digests for k, v in d.items()})
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise OSError(f"Cannot write {target}: {error.strerror or error}.") from error
        ranks.barrier()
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
        manifest = _checked_manifest(path, slice(ranks.rank, None, ranks.world_size))
    except _DamagedError as error:
        damage = str(error)
    if damage := next(filter(None, ranks.all_gather_object(damage)), None):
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


# All that a run must keep to go on exactly, as the files of one checkpoint.
#
# The schedule and the place in the data are functions of the step, so the history holds both.

# Small, because a shard is in memory beside all that training holds.
_SHARD_BYTES = 64 * 2**20


def write_snapshot(
    folder: Path,
    step: TrainingStep,
    driver: RotationDriver,
    history: History,
    inherited: list[str],
    rank: int,
) -> None:
    """Copies, never links: a checkpoint shares no file with the disk masters.

    `inherited` is as `read_snapshot` gives it. A rank that saves alone does so as `rank` 0.
    """
    rotary = driver.rotary
    own = {"rotation": driver.state(), "generators": generator_states(step.device)}
    if step.scale:
        own["loss_scale"] = dataclasses.asdict(step.scale)
    save_tree({**own, "buffers": saved_buffers(rotary.model)}, _rank_file(folder, rank))
    if rank == 0:
        (folder / "progress.json").write_text(json.dumps(dataclasses.asdict(history)))
    elif not rotary.shard:
        return
    part = f"-rank-{rank}" if rotary.shard else ""
    trained = {**rotary.trained(), **{n: rotary.model.get_parameter(n) for n in inherited}}
    trained = {name: p for name, p in trained.items() if rotary.writer(p) == rank}
    for name, parameter in trained.items():  # Or it would push the last good checkpoint out.
        if parameter.requires_grad and not parameter.isfinite().all():
            raise NonFiniteError(f"{name} is not finite. Lower --lr, or add --clip 1.")
    sizes = {name: 4 * parameter.numel() for name, parameter in trained.items()}
    for number, shard in enumerate(shard_names(sizes, _SHARD_BYTES), 1):
        tensors = {}
        for name in shard:
            # It has not trained then, and resuming needs the original model anyway.
            with contextlib.suppress(SourceChangedError):
                tensors[name] = rotary.exact(trained[name])
        save_tensors(tensors, folder / f"masters{part}-{number:05d}.safetensors", {"format": "pt"})
    held = step.inner_optimizer.state
    save_tree(
        {name: held[p] for name, p in trained.items() if p in held},
        folder / f"optimizer{part}.safetensors",
    )


def read_snapshot(
    folder: Path, step: TrainingStep, driver: RotationDriver
) -> tuple[History, list[str]]:
    """With the names of weights that an earlier release trained, and this one does not.

    Any number of ranks may have written it, sharded or not. This rank reads only its own share.
    """
    rotary, trained, device = driver.rotary, driver.rotary.trained(), step.device
    inherited = []
    for path in sorted(folder.glob("masters-*.safetensors")):
        with safe_open(path, framework="pt") as file:
            for name in list(file.keys()):
                inherited += [name] * (name not in trained)
                if rotary.keeps(parameter := rotary.model.get_parameter(name)):
                    rotary.assign(parameter, file.get_tensor(name).clone())
    rank, writers = step.ranks.rank, len(list(folder.glob("rank-*.safetensors")))
    saved = [mapped_tree(_rank_file(folder, writer)) for writer in range(writers)]
    state = regrouped([each["rotation"] for each in saved], rotary, rank, step.ranks.world_size)
    own = copied({**saved[rank % writers], "rotation": state})
    for name, values in own["buffers"].items():
        rotary.model.get_buffer(name).copy_(values)
    driver.load(own["rotation"])
    if step.scale:
        step.scale = LossScale(**own["loss_scale"])
    # Not through load_state_dict, which would widen 8-bit moments to the weights' dtype.
    for path in folder.glob("optimizer*.safetensors"):
        for name, stored in mapped_tree(path).items():
            if name in trained and rotary.updates(trained[name]):
                step.inner_optimizer.state[trained[name]] = {
                    key: value.to(device, copy=True) if torch.is_tensor(value) else value
                    for key, value in stored.items()
                }
    if driver.steps >= rotary.settings.interval:  # The run ended as it failed to rotate.
        driver.advance()
    if rank < writers:  # A new rank keeps its own seed, or two would draw the same dropout.
        restore_generators(own["generators"], device)
    return History(**json.loads((folder / "progress.json").read_bytes())), inherited


def _rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.safetensors"
