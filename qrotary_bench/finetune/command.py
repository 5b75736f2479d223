"""`train` from its settings to its record: a new or a resumed fine-tune, and then its checks."""

import dataclasses
import functools
import gc
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qrotary_bench.backends.registry import build_backend_map
from qrotary_bench.backends.spec import content_of, label_of
from qrotary_bench.errors import FailedError, InputError, NonFiniteError
from qrotary_bench.files import atomic_write, publish, slug
from qrotary_bench.finetune.checkpoints import RunFolder
from qrotary_bench.finetune.fine_tune import FineTune
from qrotary_bench.finetune.results import (
    is_old_card,
    model_card,
    record_bytes,
    samples_page,
    summary_bytes,
)
from qrotary_bench.finetune.resume import StoredRun, with_stored_defaults
from qrotary_bench.finetune.settings import DEFAULT_SAMPLES, TrainSettings
from qrotary_bench.machine.distributed import (
    LostRankError,
    Ranks,
    joined,
    leave,
    own_device,
    started_count,
)
from qrotary_bench.machine.host import (
    lack_of_room,
    peak_rss_bytes,
    release_freed_memory,
    scratch_folder,
    scratch_root,
)
from qrotary_bench.models.files import SourceChangedError
from qrotary_bench.options import flag
from qrotary_bench.planning.fitting_rows import fitted
from qrotary_bench.progress import ProgressListener, Silent
from qrotary_bench.reports.columns import CHECK_FIGURES
from qrotary_bench.reports.records import RESULTS
from qrotary_bench.training.checks import CheckPlan, plan_checks, scored
from qrotary_bench.training.generation import Examiner, Outputs
from qrotary_bench.training.inputs import (
    PreparedInputs,
    backend_part,
    placed,
    prepare,
    row_settings,
    settled_adapter_rate,
    with_method,
)
from qrotary_bench.training.spec import MethodSpec
from qrotary_bench.training.tasks.causal_lm import task_spec

if TYPE_CHECKING:
    import pandas as pd


# The checks of an exported model, which complete its record and its card.
#
# They follow the export, so nothing that happens in them can lose it, and the trained model has
# left memory. A finished run gets those that it lacks in the same way.

Record = dict[str, Any]


class Checking:
    """Made before training, which a check that cannot be done then never starts."""

    def __init__(
        self, inputs: PreparedInputs[TrainSettings], scratch: Path, listener: ProgressListener
    ) -> None:
        self._inputs, self._scratch, self._listener = inputs, scratch, listener
        self._settings, self._said = inputs.settings, list[str]()
        samples = DEFAULT_SAMPLES if self._settings.samples is None else self._settings.samples
        self._plan = plan_checks(inputs, scratch, self._said.append, samples=samples)

    def announce(self) -> None:
        while self._said:
            self._listener.say(self._said.pop(0))

    def completed(self, record: Record, folder: RunFolder) -> Record:
        """With the checks that it lacks, which are also written to the folder."""
        plan = self._missing(record)
        if not plan.entries:
            return record
        self.announce()
        metrics, checks = scored(plan, *self._outputs(plan, folder.model))
        outdated = [figure for name in checks for figure in CHECK_FIGURES.get(name, ())]
        metrics = {k: v for k, v in record["metrics"].items() if k not in outdated} | metrics
        if peak := peak_rss_bytes():
            metrics["peak_rss_bytes"] = max(peak, metrics.get("peak_rss_bytes") or 0)
        new = {**record, "metrics": metrics, "checks": {**record.get("checks", {}), **checks}}
        new.setdefault("epochs", self._settings.epochs)
        try:
            card = folder.model / "README.md"
            if card.exists() and is_old_card(card.read_bytes()):
                publish(card, kept := folder.path / "earlier" / "model-card.md")
                self._listener.say(f"The earlier card quotes the data, and is now {kept}.")
            self._renew(card, model_card, record, new)
            self._renew(folder.path / "samples.md", samples_page, record, new)
            self._renew(folder.path / "summary.csv", summary_bytes, record, new)
            atomic_write(folder.path / "run.json", record_bytes(new))
        except OSError as error:
            raise FailedError(
                f"The model is in {folder.model}, but its checks cannot be written: "
                f"{error.strerror}. Once that is mended, --resume adds them."
            ) from error
        return new

    def _missing(self, record: Record) -> CheckPlan:
        """A default does not replace what the record holds. A check that failed is tried again."""
        held = {k: v for k, v in record.get("checks", {}).items() if not v.get("failed")}
        given = {"samples": self._settings.samples, "forgetting": self._settings.general_data}
        kept = [name for name, value in given.items() if value is None and name in held]
        return self._plan.only([n for n in self._plan.lacking({"checks": held}) if n not in kept])

    def _outputs(self, plan: CheckPlan, model: Path) -> list[Outputs]:
        settings, placement, found = self._settings, self._inputs.placement, []
        exported = task_spec(model, self._scratch, settings.seq_len, settings.trust_remote_code)
        original = self._inputs.task
        original = original._replace(arguments={**original.arguments, "renewed": []})
        for name, spec in (("original", original), ("exported", exported)):
            progress = functools.partial(
                self._listener.progress, 1, 1, f"checking the {name} model"
            )
            found.append(Examiner(plan.work, settings, placement, progress).outputs_of(spec))
        return found

    def _renew(self, path: Path, make: Callable[[Record], bytes], old: Record, new: Record) -> None:
        if path.exists() and path.read_bytes() != make(old):
            self._listener.say(f"{path} has been edited, so it is left without the new results.")
        elif content := make(new):
            atomic_write(path, content)
        else:
            path.unlink(missing_ok=True)


# `train` from its settings to its record: the checks, then a new or a resumed fine-tune.

# Settings that are not recorded, but decide when the ranks wait for each other.
_TAKEN_TOGETHER = ("resume", "save_every", "shard", "eval_every", "keep", "export_dtype")


def run_training(
    settings: TrainSettings, listener: ProgressListener
) -> tuple[Path, dict[str, Any]] | None:
    """The model's folder and the run's record; None on a rank other than 0."""
    epochs = settings.checked_epochs()
    name = slug(f"train-{Path(settings.model).name}-{label_of(settings.backend)}")
    out = Path(settings.out).expanduser() if settings.out else RESULTS / name
    given, device = _unfolded(settings), own_device(settings.device)
    settings, placement = placed(given, device)
    placement.make_current()
    with joined(placement.device, settings.timeout) as ranks:
        build_backend_map(settings.backend, settings.engine).engine_on(placement.device)
        folder = RunFolder(out, ranks)
        with folder.opened(settings.master_dir) as scratch:
            settings = dataclasses.replace(given, master_dir=str(scratch))
            listener = Silent() if ranks.rank else listener
            _warn_of_idle_options(settings, listener)
            stored = StoredRun.find(folder, settings, listener.say)
            settings = stored.with_lasting_options(settings)
            settings = with_method(with_stored_defaults(settings, stored.facts))
            settings, placement = placed(settings, device)
            specs = [settings.backend]
            inputs = prepare(
                settings, placement, scratch, epochs, ranks.world_size, stored.facts, specs
            )
            inputs = _settled(inputs, ranks)
            to_train = [] if stored.finished(inputs, scratch) else [_method(settings)]
            inputs = fitted(inputs, to_train, scratch, stored.facts, ranks, settings.shard)
            checking = Checking(inputs, scratch, listener)
            record = _run(inputs, stored, scratch, listener, checking)
            if record and ranks.rank == 0:
                gc.collect()  # The trained model goes, and the checks take its place.
                release_freed_memory()
                record = checking.completed(record, folder)
    return (folder.model, record) if record and folder.ranks.rank == 0 else None


def list_run(settings: TrainSettings, listener: ProgressListener) -> "pd.DataFrame":
    """The one run, as a single process would make it unless it is sharded. Nothing is written."""
    from qrotary_bench.planning.estimate import listed_runs, predictions

    epochs = settings.checked_epochs()
    ranks, specs = started_count() if settings.shard else 1, [settings.backend]
    root = Path(settings.master_dir).expanduser() if settings.master_dir else scratch_root()
    with scratch_folder(root) as scratch:
        own = placed(with_method(_unfolded(settings)))
        inputs = prepare(*own, scratch, epochs, ranks, specs=specs)
        inputs = fitted(inputs, [_method(inputs.settings)] * (ranks == 1), scratch)
        checking = Checking(inputs, scratch, listener)
    inputs.announce(listener.say)
    checking.announce()
    _warn_of_idle_options(_unfolded(settings), listener)
    settings = inputs.settings
    build_backend_map(settings.backend, settings.engine)  # `all` is no name here.
    (row,) = predictions(settings, specs, ranks=ranks).values()
    (seed,), (lr,) = settings.seeds, inputs.rates(settings.backend)
    return listed_runs([{**row, "seed": seed, "lr": lr, "steps": settings.steps}])


def _method(settings: TrainSettings) -> MethodSpec:
    return MethodSpec(settings.backend, settings.backend, baseline=False)


def _unfolded(settings: TrainSettings) -> TrainSettings:
    """A row of `compare` can be given as the backend, with its own options."""
    own = row_settings(settings.backend, settings)
    return dataclasses.replace(own, backend=backend_part(settings.backend))


def _warn_of_idle_options(settings: TrainSettings, listener: ProgressListener) -> None:
    if idle := settings.idle_options():
        listener.say(f"Warning: with no active block, this ignores {', '.join(map(flag, idle))}.")
    if settings.shard and started_count() == 1:
        listener.say(
            "Warning: --shard does nothing in one process. Use torchrun, or plan for that with "
            "`estimate --ranks`."
        )


def _settled(inputs: PreparedInputs[TrainSettings], ranks: Ranks) -> PreparedInputs[TrainSettings]:
    """With its one rate, once the ranks agree on everything."""
    settings, (lr,) = inputs.settings, inputs.rates(inputs.settings.backend)
    adapter_lr = settled_adapter_rate(settings, lr, inputs.begun_early) or settings.adapter_lr
    settings = dataclasses.replace(settings, lr=(lr,), adapter_lr=adapter_lr)
    chosen = inputs.shared["settings"]
    # An earlier release recorded the adapters' rate only if it was given.
    chosen.update(lr=[lr], adapter_lr=chosen["adapter_lr"] if inputs.begun_early else adapter_lr)
    chosen.update(ranks=ranks.world_size, backend=content_of(settings.backend))
    del chosen["device"], chosen["epochs"]  # A run may move, and the steps say how long it is.
    facts = {k: v for k, v in chosen.items() if k not in ("model", "data", "eval_data")}
    facts.update({part: inputs.shared[part]["digest"] for part in ("model", "data")})
    facts.update({name: getattr(settings, name) for name in _TAKEN_TOGETHER})
    if found := ranks.differing(facts):
        raise InputError(f"The ranks differ in {', '.join(found)}. Give all the same command.")
    return dataclasses.replace(inputs, settings=settings)


def _run(
    inputs: PreparedInputs[TrainSettings],
    stored: StoredRun,
    scratch: Path,
    listener: ProgressListener,
    checking: Checking,
) -> dict[str, Any] | None:
    folder, checkpoints = stored.folder, stored.checkpoints
    if record := stored.finished(inputs, scratch):
        listener.say(f"The run in {folder.path} has finished already.")
        if idle := stored.idle_options(inputs.settings):
            listener.say(f"Warning: with no step left, this ignores {', '.join(map(flag, idle))}.")
        leave()
        return record
    start = stored.start(inputs, scratch)
    _announce(inputs, folder, listener, fresh=start is None)
    checking.announce()
    listener.progress(0, 1, "loading")
    run = FineTune(inputs, folder.ranks, checkpoints, listener)
    if start:
        run.resume(*start)
    try:
        run.train(folder.path / "logs")
        return run.finish(folder)
    except NonFiniteError as error:
        raise FailedError(f"The run diverged. {error}") from error
    except (OSError, LostRankError, SourceChangedError) as error:
        kept = checkpoints.paths()
        rest = f"goes on from {kept[0]}" if kept else "starts anew"
        raise FailedError(f"{error} Once that is mended, --resume {rest}.") from error


def _announce(
    inputs: PreparedInputs[TrainSettings],
    folder: RunFolder,
    listener: ProgressListener,
    fresh: bool,
) -> None:
    settings = inputs.settings
    inputs.announce(listener.say)
    length = f"{settings.steps:,} steps" if settings.steps else f"{settings.time_budget:g} s"
    parts = [f"rotating every {settings.interval}"] * settings.rotates
    if rank := settings.adapter_rank:
        rate = f"at {settings.adapter_lr:.3g}" if settings.rotates else "alone"
        parts.append(f"with adapters of rank {rank} {rate}")
    listener.say(
        f"Training for {length} at a rate of {settings.lr[0]:.3g}, {', '.join(parts)}, into "
        f"{folder.path}."
    )
    if not fresh:
        return
    if settings.resume:
        listener.say("There is no checkpoint yet, so this starts from the beginning.")
    # A new checkpoint, or the export, is written beside those that are kept.
    export = inputs.shared["model"]["parameters"] * (4 if settings.export_dtype == "fp32" else 2)
    checkpoint = 4 * sum(inputs.schedule.sizes) * settings.rotates
    if lack := lack_of_room(folder.path, checkpoint + export):
        raise InputError(
            f"A checkpoint and the export need {lack}. Give an --out on a larger disk."
        )
    if lack := lack_of_room(
        folder.path, (settings.keep or 0) * checkpoint + max(checkpoint, export)
    ):
        listener.say(
            f"Warning: checkpoints and the export may need {lack}. Lower --keep, or give an --out "
            "on a larger disk."
        )
