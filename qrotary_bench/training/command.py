"""`train` from its settings to its record: the checks, then a new or a resumed fine-tune."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

import torch

from qrotary_bench.backends.registry import build_backend
from qrotary_bench.bench.observer import Observer, Silent
from qrotary_bench.bench.workspace import Workspace, prepare
from qrotary_bench.errors import FailedError, InputError, NonFiniteError
from qrotary_bench.integrations.distributed import LostRankError, Ranks
from qrotary_bench.reports.folder import RESULTS, slug
from qrotary_bench.reports.records import differences
from qrotary_bench.reports.units import size
from qrotary_bench.training import results
from qrotary_bench.training.checkpoints import Checkpoints
from qrotary_bench.training.fine_tune import FineTune
from qrotary_bench.training.folder import TrainingFolder
from qrotary_bench.training.launch import joined
from qrotary_bench.training.settings import TrainSettings


def run_training(settings: TrainSettings, observer: Observer) -> tuple[Path, dict[str, Any]] | None:
    """The model's folder and the run's record; None on a rank other than 0."""
    epochs = settings.checked_epochs()
    name = slug(f"train-{Path(settings.model).name}-{settings.backend}")
    out = Path(settings.out).expanduser() if settings.out else RESULTS / name
    with joined(settings) as settings:
        device = torch.device(str(settings.device))
        build_backend(settings.backend, settings.engine).engine_on(device)
        folder = TrainingFolder(out, Ranks(device))
        with folder.opened(settings.master_dir) as scratch:
            settings = dataclasses.replace(settings, master_dir=str(scratch))
            workspace = _prepare(settings, scratch, epochs, folder.ranks)
            record = _run(workspace, scratch, folder, Silent() if folder.ranks.rank else observer)
    return (folder.model, record) if record and folder.ranks.rank == 0 else None


def _prepare(
    settings: TrainSettings, scratch: Path, epochs: float | None, ranks: Ranks
) -> Workspace[TrainSettings]:
    workspace = prepare(settings, scratch, epochs, ranks.count)
    settings = dataclasses.replace(workspace.settings, lr=settings.lr or (workspace.default_lr,))
    if settings.steps and settings.warmup_steps >= settings.steps:
        raise InputError(f"--warmup-steps must be fewer than the run's {settings.steps} steps.")
    chosen = workspace.shared["settings"]
    chosen.update(lr=list(settings.lr), ranks=ranks.count)
    del chosen["device"], chosen["epochs"]  # A run may move, and the steps say how long it is.
    facts = {k: v for k, v in chosen.items() if k not in ("model", "data", "eval_data")}
    facts.update({part: workspace.shared[part]["digest"] for part in ("model", "data")})
    facts.update(resume=settings.resume, save_every=settings.save_every)
    if found := ranks.differing(facts):
        raise InputError(f"The ranks differ in {', '.join(found)}. Give all the same command.")
    return dataclasses.replace(workspace, settings=settings)


def _run(
    workspace: Workspace[TrainSettings], scratch: Path, folder: TrainingFolder, observer: Observer
) -> dict[str, Any] | None:
    settings, checkpoints = workspace.settings, Checkpoints(folder, workspace.settings.keep)
    if not settings.resume and (checkpoints.paths() or folder.model.exists()):
        raise InputError(
            f"{folder.path} holds a run already. Add --resume to go on, or give another --out."
        )
    if folder.model.exists():
        record = _unchanged(results.read_record(folder.path), workspace, folder)
        observer.say(f"The run in {folder.path} has finished already.")
        return record
    newest = checkpoints.newest_whole(observer.say)
    if newest:
        _unchanged(newest[1], workspace, folder)
    _announce(workspace, folder, observer, fresh=newest is None)
    observer.progress(0, 1, "loading")
    run = FineTune(workspace, scratch, checkpoints, observer)
    if newest:
        run.resume(newest[0])
    try:
        run.train(folder.path / "logs")
        return run.finish(folder) if folder.ranks.rank == 0 else None
    except NonFiniteError as error:
        raise FailedError(f"The run diverged. {error}") from error
    except (OSError, LostRankError) as error:
        kept = checkpoints.paths()
        rest = f"goes on from {kept[0]}" if kept else "starts anew"
        raise FailedError(f"{error} Once that is mended, --resume {rest}.") from error


def _unchanged(
    stored: dict[str, Any], workspace: Workspace[TrainSettings], folder: TrainingFolder
) -> dict[str, Any]:
    if found := differences(stored, workspace.shared, strict=True):
        raise InputError(
            f"The run in {folder.path} and this one differ in {', '.join(found)}. Resume with its "
            "settings, or give another --out."
        )
    return stored


def _announce(
    workspace: Workspace[TrainSettings], folder: TrainingFolder, observer: Observer, fresh: bool
) -> None:
    settings = workspace.settings
    workspace.announce(observer.say)
    length = f"{settings.steps:,} steps" if settings.steps else f"{settings.time_budget:g} s"
    observer.say(
        f"Training for {length} at a rate of {settings.lr[0]:.3g}, rotating every "
        f"{settings.interval}, into {folder.path}."
    )
    if not fresh:
        return
    if settings.resume:
        observer.say("There is no checkpoint yet, so this starts from the beginning.")
    # A new checkpoint, or the export, is written beside those that are kept.
    needed = 4 * workspace.shared["model"]["parameters"] * (settings.keep + 1)
    if (free := shutil.disk_usage(folder.path).free) < needed:
        observer.say(
            f"Warning: checkpoints and the export may need {size(needed)}, and {size(free)} are "
            "free. Lower --keep, or give an --out on a larger disk."
        )
