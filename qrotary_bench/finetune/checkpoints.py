"""The folder of a fine-tune and its checkpoints: writing, finding, verifying and pruning them.

Whatever is not yet complete lives under `.partial`. The learning rate and the position in the data
are functions of the step, so a checkpoint needs only the history for both.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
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

from qrotary_bench.errors import InputError, NonFiniteError
from qrotary_bench.files import (
    atomic_rename,
    atomic_write,
    check_no_user_files,
    hash_files,
    lock_directory,
)
from qrotary_bench.machine.devices import get_rng_states, set_rng_states
from qrotary_bench.machine.distributed import Ranks, local
from qrotary_bench.machine.host import remove_stale_scratch, scratch_folder
from qrotary_bench.migrations import CHECKPOINT_VERSION, Json, upgrade_manifest, upgrade_progress
from qrotary_bench.models.export import persistent_buffers, split_into_shards
from qrotary_bench.models.files import (
    SourceChangedError,
    clone_tree,
    mmap_tree,
    save_tensors,
    save_tree,
)
from qrotary_bench.reports.records import TrainIdentity
from qrotary_bench.reports.results_folder import next_archive
from qrotary_bench.reports.stored import DamagedError, read_stored
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.rotation import RotationDriver
from qrotary_bench.rotary.sharding.optimizers import join, regroup
from qrotary_bench.rotary.state import joined_codes, reshard_state
from qrotary_bench.training.loop import History, TrainingStep
from qrotary_bench.training.optimizers import LossScale

DIVERGED = -1  # In place of a rank's step. No rank saves then.
_MANIFEST = "checkpoint.json"
_PARTIAL_NAMES = re.compile(r"qrotary-.*|step-\d+|model|adapter|served-codes|mark|[0-9a-f]{32}")
_SHARD_BYTES = 64 * 2**20  # Small, because a shard is in memory on top of all that training holds.
_POLL_SECONDS, _WRITING_SECONDS = 0.02, 600.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Manifest(TrainIdentity):
    files: dict[str, str]  # The SHA-256 of each.


class RunFolder:
    def __init__(self, path: Path, ranks: Ranks) -> None:
        self.path, self.ranks, self.partial = path, ranks, path / ".partial"
        self.checkpoints, self.model = path / "checkpoints", path / "model"

    @contextlib.contextmanager
    def open(self, master_dir: str | None) -> Iterator[Path]:
        """Lock the folder, clear what a killed run left, and yield this rank's scratch folder."""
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
                if not all(_PARTIAL_NAMES.fullmatch(path.name) for path in self.partial.glob("*")):
                    raise InputError(f"We did not write {self.partial}. Give another --out.")
                stack.enter_context(_temporary_folder(self.partial))
            self._check_shared()
            root = self.partial
            if master_dir:
                mark = hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()[:12]
                root = Path(master_dir).expanduser() / f"qrotary-{mark}-{self.ranks.rank}"
                remove_stale_scratch(root.parent)
                stack.enter_context(_temporary_folder(root))
            yield stack.enter_context(scratch_folder(root))

    def discard(self, folder: Path) -> None:
        """Delete a folder, after an atomic rename, so that a reader never finds half of it."""
        shutil.rmtree(folder.rename(self.partial / uuid.uuid4().hex))

    def archive_results(self, names: Sequence[str]) -> Path | None:
        """Move earlier results aside, with any edits. Return where to, if they had a model."""
        check_no_user_files(self.path, names)
        target = next_archive(self.path)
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
        if self.ranks.mismatched_keys({"mark": mark.exists() and mark.read_text()}):
            raise InputError(f"Not every rank sees {self.path}. Give an --out that they share.")


@contextlib.contextmanager
def _temporary_folder(folder: Path) -> Iterator[None]:
    shutil.rmtree(folder, ignore_errors=True)
    with scratch_folder(folder):  # Creates it, or raises with the reason.
        pass
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


class _FileRendezvous:
    """Saves a checkpoint after an error, when no collective can be trusted any more.

    Ranks may have failed at different points or be dead, so they communicate through files. The
    first to arrive leads. None exits before the end, or torchrun would kill the rest.
    """

    def __init__(self, folder: RunFolder, sharded: bool, timeout: float) -> None:
        self._path, self._ranks = folder.partial / "qrotary-meeting", folder.ranks
        self._sharded, self._timeout = sharded, timeout

    def save(
        self,
        step: int | None,
        write: Callable[[Path, int], None],
        commit: Callable[[int, Path, dict[str, str]], None],
    ) -> int | None:
        """Return the step that was saved. `step` is None on a rank that has nothing to save.

        `write` takes a folder and the rank to write as. `commit` takes the step, the folder of all
        the files, and their digests.
        """
        rank = self._ranks.rank
        self._path.mkdir(exist_ok=True)
        self._send(f"step-{rank}", step)
        if self._ranks.device.type != "cuda":  # That wakes the others. NCCL would wait for them.
            self._ranks.hang_up()
        try:
            (self._path / "leader").mkdir()
        except FileExistsError:
            self._write_share(self._receive(["writers"], _WRITING_SECONDS).get("writers"), write)
            return self._receive(["saved"], _WRITING_SECONDS).get("saved")
        saved = None
        try:
            saved = self._lead(write, commit)
        finally:
            self._send("saved", saved)
        return saved

    def _lead(self, write: Callable[[Path, int], None], commit: Callable[..., None]) -> int | None:
        everyone = range(self._ranks.world_size)
        messages = self._receive([f"step-{rank}" for rank in everyone], self._timeout)
        steps = [messages.get(f"step-{rank}") or 0 for rank in everyone]
        step, writers = max(steps), list(everyone)
        if not step or DIVERGED in steps:
            writers = []
        elif min(steps) < step:  # Unless they are sharded, any one holds all the weights.
            writers = [] if self._sharded else [steps.index(step)]
        self._send("writers", writers)
        self._write_share(writers, write)
        shares = self._receive([f"digests-{rank}" for rank in writers], _WRITING_SECONDS)
        if not writers or len(shares) < len(writers) or None in shares.values():
            return None
        (merged := self._path / "checkpoint").mkdir()
        for rank in writers:
            for name in shares[f"digests-{rank}"]:
                (self._path / f"files-{rank}" / name).rename(merged / name)
        commit(step, merged, {name: d for share in shares.values() for name, d in share.items()})
        return step

    def _write_share(self, writers: list[int] | None, write: Callable[[Path, int], None]) -> None:
        rank, digests = self._ranks.rank, None
        if not writers or rank not in writers:
            return
        with contextlib.suppress(Exception):  # The error that ended the run is the one to show.
            (folder := self._path / f"files-{rank}").mkdir()
            write(folder, writers.index(rank))
            digests = {path.name: hash_files([path]) for path in folder.iterdir()}
        self._send(f"digests-{rank}", digests)

    def _send(self, name: str, value: object) -> None:
        """Post a message. On a full disk an empty file can still be made, and stands for None."""
        try:
            atomic_write(self._path / name, json.dumps(value).encode())
        except OSError:
            (self._path / name).touch()

    def _receive(self, names: Sequence[str], seconds: float) -> dict[str, Any]:
        """Return the messages that arrive in time, or until rank 0 removes the folder."""
        end, messages = time.monotonic() + seconds, dict[str, Any]()
        while True:
            for name in set(names) - set(messages):
                with contextlib.suppress(OSError):
                    messages[name] = json.loads((self._path / name).read_bytes() or "null")
            if len(messages) == len(names) or time.monotonic() > end or not self._path.exists():
                return messages
            time.sleep(_POLL_SECONDS)


class Checkpoints:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._damaged: set[Path] = set()

    def paths(self) -> list[Path]:
        """Return the checkpoints' folders, newest first."""
        paths = self._folder.checkpoints.glob("step-*")
        numbered = [path for path in paths if re.fullmatch(r"step-[0-9]+", path.name)]
        return sorted(numbered, key=step_of, reverse=True)

    def newest_intact(self, log: Callable[[str], None]) -> tuple[Path, Manifest] | None:
        """Return the newest checkpoint that is undamaged, or None if there is none at all."""
        for path in self.paths():
            try:
                return path, _verify(path, self._folder.ranks)
            except DamagedError as error:
                self._damaged.add(path)
                log(f"Skipping {path}: {error}.")
        if self._damaged:
            raise InputError(
                f"No checkpoint in {self._folder.checkpoints} is intact. Copy one there again, or "
                "give another --out to start over."
            )
        return None

    def save(self, step: int, facts: Json, write: Callable[[Path], None]) -> Path:
        """Write a checkpoint, and only then prune old ones. Every rank must call this.

        `write` writes one rank's files. `facts` go into the manifest, and say how many to `keep`.
        """
        folder, ranks = self._folder, self._folder.ranks
        partial = folder.partial / f"step-{step:06d}"
        target = self._path(step)
        try:
            partial.mkdir(exist_ok=True)
            ranks.run_on_all(lambda: write(partial))
            mine = sorted(partial.iterdir())[ranks.rank :: ranks.world_size]
            digests = ranks.all_gather_object({path.name: hash_files([path]) for path in mine})
            if ranks.rank == 0:
                self._commit(facts, step, partial, {k: v for d in digests for k, v in d.items()})
        except OSError as error:
            shutil.rmtree(partial, ignore_errors=True)
            raise OSError(f"Cannot write {target}: {error.strerror or error}.") from error
        ranks.barrier()
        return target

    def save_on_error(
        self,
        step: int | None,
        facts: Json,
        write: Callable[[Path, int], None],
        sharded: bool,
        timeout: float,
    ) -> Path | None:
        """Write a checkpoint without collectives, from the ranks that arrive within `timeout`."""
        rendezvous = _FileRendezvous(self._folder, sharded, timeout)
        saved = rendezvous.save(step, write, functools.partial(self._commit, facts))
        return self._path(saved) if saved else None

    def prune(self, keep: int) -> None:
        """Delete all but the newest `keep` undamaged checkpoints. Call it on one rank only."""
        intact = [p for p in self.paths() if (p / _MANIFEST).exists() and p not in self._damaged]
        for old in intact[keep:]:
            self._folder.discard(old)

    def _path(self, step: int) -> Path:
        return self._folder.checkpoints / f"step-{step:06d}"

    def _commit(self, facts: Json, step: int, partial: Path, files: dict[str, str]) -> None:
        target, files = self._path(step), dict(sorted(files.items()))
        manifest = {"format_version": CHECKPOINT_VERSION, **facts, "files": files}
        (partial / _MANIFEST).write_text(json.dumps(manifest, indent=1))
        if target in self._damaged:
            self._folder.discard(target)
            self._damaged.remove(target)
        atomic_rename(partial, target)
        self.prune(facts["keep"])


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def _verify(path: Path, ranks: Ranks) -> Manifest:
    """Return a checkpoint's manifest, or raise DamagedError. Each rank hashes some of the files."""
    damage = None
    try:
        manifest = read_stored(path / _MANIFEST, Manifest, upgrade_manifest, CHECKPOINT_VERSION)
        for name, digest in list(manifest.files.items())[ranks.rank :: ranks.world_size]:
            file = path / Path(name).name
            if not file.is_file() or hash_files([file]) != digest:
                damage = damage or f"{name} is missing, or has changed since it was written"
    except (DamagedError, OSError) as error:
        damage = f"its {_MANIFEST} or a file that it lists is damaged ({error})"
    if damage := next(filter(None, ranks.all_gather_object(damage)), None):
        raise DamagedError(damage)
    return manifest


def write_snapshot(
    folder: Path,
    step: TrainingStep,
    driver: RotationDriver,
    history: History,
    inherited: list[str],
    rank: int,
) -> None:
    """Write all that this rank needs to resume exactly, sharing no file with the master weights.

    `inherited` is as `read_snapshot` returns it. A rank that saves alone does so as `rank` 0.
    """
    rotary = driver.rotary
    state = {"rotation": driver.state(), "generators": get_rng_states(step.device)}
    if step.loss_scale:
        state["loss_scale"] = dataclasses.asdict(step.loss_scale)
    if rank == 0:
        (folder / "progress.json").write_text(json.dumps(dataclasses.asdict(history)))
    if rank < rotary.shard_size:  # The other ranks hold copies of what these do.
        part = f"-rank-{rank}" if rotary.shard else ""
        _write_weights(folder, part, step, rotary, inherited, state["rotation"]["weights"])
    save_tree({**state, "buffers": persistent_buffers(rotary.model)}, _rank_file(folder, rank))


def _write_weights(
    folder: Path,
    part: str,
    step: TrainingStep,
    rotary: RotaryModel,
    inherited: list[str],
    entries: Json,
) -> None:
    """Write this rank's rows of the weights and of the optimizer's state.

    A sharded matrix that exists only quantized has no rows, so its bytes go into `entries`.
    """
    trained = rotary.trainable_parameters() | {n: rotary.model.get_parameter(n) for n in inherited}
    for name, parameter in trained.items():  # A diverged checkpoint must not evict a good one.
        if parameter.requires_grad and not local(parameter).isfinite().all():
            raise NonFiniteError(f"{name} is not finite. Lower --lr, or add --clip 1.")
    sizes = {name: 4 * local(parameter).numel() for name, parameter in trained.items()}
    for number, shard in enumerate(split_into_shards(sizes, _SHARD_BYTES), 1):
        tensors = {}
        for name in shard:
            # It has not trained then, and resuming needs the original model anyway.
            with contextlib.suppress(SourceChangedError):
                if (values := rotary.own_values(trained[name])) is None:
                    entries.setdefault(name, {}).update(rotary.weights[trained[name]].saved_codes())
                else:
                    tensors[name] = values
        save_tensors(tensors, folder / f"masters{part}-{number:05d}.safetensors", {"format": "pt"})
    moments = step.inner_optimizer.state  # A rank with no rows may have none, and keeps its place.
    stateful = {
        n: p for n, p in trained.items() if p in moments or (rotary.shard and p.requires_grad)
    }
    by_name = {n: {k: local(v) for k, v in moments.get(p, {}).items()} for n, p in stateful.items()}
    save_tree(by_name, folder / f"optimizer{part}.safetensors")


def read_snapshot(
    folder: Path, step: TrainingStep, driver: RotationDriver
) -> tuple[History, list[str]]:
    """Load this rank's share of a checkpoint that any number of ranks wrote, sharded or not.

    Return the history, and the names of weights that an earlier release trained and this does not.
    """
    rotary, trained, device = driver.rotary, driver.rotary.trainable_parameters(), step.device
    rank, writers = step.ranks.rank, len(list(folder.glob("rank-*.safetensors")))
    saved = [mmap_tree(_rank_file(folder, writer)) for writer in range(writers)]
    rotations = [each["rotation"] for each in saved]
    rotation = reshard_state(rotations, rotary, rank, step.ranks.world_size)
    paths = collections.defaultdict(list)
    for path in _by_rank(folder, "masters-*"):
        with safe_open(path, framework="pt") as file:
            for name in list(file.keys()):
                paths[name].append(path)
    # Legacy: only the live model shows which weights do not train.
    inherited = [name for name in paths if name not in trained]
    for name in (*trained, *inherited):
        parameter, parts = rotary.model.get_parameter(name), rotation["weights"].get(name, {})
        if name in paths:
            rows = [_read_tensor(path, name) for path in paths[name]]
            if sum(map(torch.numel, rows)) == parameter.numel():  # Or it has not trained.
                rotary.assign(parameter, join(rows, parameter.shape))
        elif codes := joined_codes(parts.get("parts", ())):
            codes = [tuple(tensor.to(device) for tensor in part) for part in codes]
            rotary.assign(parameter, rotary.weights[parameter].dequantize(codes))
    state = clone_tree({**saved[rank % writers], "rotation": None})
    for name, values in state["buffers"].items():
        rotary.model.get_buffer(name).copy_(values)
    driver.load(rotation)
    if step.loss_scale:
        step.loss_scale = LossScale(**state["loss_scale"])
    # Not through load_state_dict, which would upcast 8-bit moments to the weights' dtype.
    moments = [mmap_tree(path) for path in _by_rank(folder, "optimizer*")]
    for name, parameter in trained.items():
        if any(pieces := [each[name] for each in moments if name in each]):
            step.inner_optimizer.state[parameter] = regroup(pieces, parameter, rotary)
    if driver.steps >= rotary.settings.interval:  # The run ended as it failed to rotate.
        driver.advance()
    if rank < writers:  # A new rank keeps its own seed, or two would draw the same dropout.
        set_rng_states(state["generators"], device)
    progress = upgrade_progress(json.loads((folder / "progress.json").read_bytes()))
    return History(**progress), inherited


def _by_rank(folder: Path, pattern: str) -> list[Path]:
    paths = folder.glob(f"{pattern}.safetensors")
    return sorted(paths, key=lambda path: list(map(int, re.findall(r"\d+", path.name))))


def _read_tensor(path: Path, name: str) -> torch.Tensor:
    with safe_open(path, framework="pt") as file:
        return file.get_tensor(name)


def _rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.safetensors"
