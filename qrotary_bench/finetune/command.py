"""`train` from its settings to its record: a new or a resumed fine-tune, and then its checks."""

import dataclasses
import functools
import gc
from pathlib import Path

import pandas as pd

from qrotary_bench.backends.registry import build_backend_map
from qrotary_bench.backends.spec import (
    RunSpec,
)
from qrotary_bench.errors import FailedError, InputError, NonFiniteError
from qrotary_bench.files import atomic_rename, atomic_write, slugify
from qrotary_bench.finetune.checkpoints import RunFolder
from qrotary_bench.finetune.fine_tune import FineTune
from qrotary_bench.finetune.results import model_card, record_bytes, samples_page, summary_bytes
from qrotary_bench.finetune.resume import StoredRun, with_stored_defaults
from qrotary_bench.finetune.settings import DEFAULT_SAMPLES, TrainSettings
from qrotary_bench.finetune.trackers import check_installed
from qrotary_bench.machine.cpu_matmul import one_library
from qrotary_bench.machine.distributed import (
    LostRankError,
    Ranks,
    destroy_distributed,
    env_world_size,
    process_group,
    rank_device,
)
from qrotary_bench.machine.host import (
    disk_shortfall,
    peak_rss_bytes,
    release_freed_memory,
    scratch_folder,
    scratch_root,
)
from qrotary_bench.migrations import is_old_card, upgrade_card
from qrotary_bench.models.files import SourceChangedError
from qrotary_bench.models.quantized.default import named_own_backend
from qrotary_bench.options import flag_name
from qrotary_bench.planning.estimate import dry_run_table, predict_runs
from qrotary_bench.planning.fitting_rows import fit_to_memory, fits
from qrotary_bench.progress import ProgressListener, SilentListener
from qrotary_bench.reports.records import CHECK_FIGURES, RESULTS, Check, TrainRecord
from qrotary_bench.training.checks import CheckPlan, plan_checks, score_checks
from qrotary_bench.training.generation import CheckOutputs, CheckRunner
from qrotary_bench.training.inputs import (
    PreparedInputs,
    prepare,
    resolve_adapter_lr,
    resolve_adapter_rank,
    resolve_placement,
    with_overrides,
)
from qrotary_bench.training.tasks.causal_lm import task_spec

# Settings that are not recorded, but decide when the ranks wait for each other.
_SYNCHRONIZED = (
    "resume",
    "save_every",
    "shard",
    "shard_size",
    "eval_every",
    "keep",
    "export_dtype",
)


class _Checker:
    """Checks the exported model. It is built first, so that an impossible check starts no run.

    The checks follow the export, so a failure in them cannot lose it, and the trained model has
    left memory by then. A finished run gets those that it lacks in the same way.
    """

    def __init__(
        self, inputs: PreparedInputs[TrainSettings], scratch: Path, listener: ProgressListener
    ) -> None:
        self._inputs, self._scratch, self._listener = inputs, scratch, listener
        self._settings, self._notes = inputs.settings, list[str]()
        samples = DEFAULT_SAMPLES if self._settings.samples is None else self._settings.samples
        self._plan = plan_checks(inputs, scratch, self._notes.append, samples=samples)

    def announce(self) -> None:
        while self._notes:
            self._listener.log(self._notes.pop(0))

    def complete(self, record: TrainRecord, folder: RunFolder) -> TrainRecord:
        """Run the checks that the record lacks, write them to the folder, and return the result."""
        plan = self._missing(record)
        if not plan.entries:
            return record
        self.announce()
        figures, entries = score_checks(plan, *self._outputs(plan, folder.model))
        outdated = [figure for name in entries for figure in CHECK_FIGURES.get(name, ())]
        metrics = {k: v for k, v in record.metrics.items() if k not in outdated} | figures
        if peak := peak_rss_bytes():
            metrics["peak_rss_bytes"] = max(peak, metrics.get("peak_rss_bytes") or 0)
        checks = record.checks | {name: Check.from_json(entry) for name, entry in entries.items()}
        epochs = record.epochs if record.checks else self._settings.epochs
        new = dataclasses.replace(record, metrics=metrics, checks=checks, epochs=epochs)
        try:
            card = folder.model / "README.md"
            if card.exists() and is_old_card(card.read_bytes()):
                atomic_rename(card, kept := folder.path / "earlier" / "model-card.md")
                self._listener.log(f"The old model card quotes the data, so it moves to {kept}.")
            self._rewrite(card, model_card(record), model_card(new))
            self._rewrite(folder.path / "samples.md", samples_page(record), samples_page(new))
            self._rewrite(folder.path / "summary.csv", summary_bytes(record), summary_bytes(new))
            atomic_write(folder.path / "run.json", record_bytes(new))
        except OSError as error:
            raise FailedError(
                f"The model is in {folder.model}, but its checks cannot be written: "
                f"{error.strerror}. Once that is fixed, --resume adds them."
            ) from error
        return new

    def _missing(self, record: TrainRecord) -> CheckPlan:
        """Return the checks to run. Defaults replace no stored check. Failed ones are retried."""
        done = {name: check.asked for name, check in record.checks.items() if not check.failed}
        given = {"samples": self._settings.samples, "forgetting": self._settings.general_data}
        kept = [name for name, value in given.items() if value is None and name in done]
        return self._plan.only([name for name in self._plan.missing(done) if name not in kept])

    def _outputs(self, plan: CheckPlan, model: Path) -> list[CheckOutputs]:
        settings, placement, outputs = self._settings, self._inputs.placement, []
        exported = task_spec(model, self._scratch, settings.seq_len, settings.trust_remote_code)
        original = self._inputs.task
        original = original._replace(arguments={**original.arguments, "renewed": []})
        for name, spec in (("original", original), ("exported", exported)):
            progress = functools.partial(
                self._listener.progress, 1, 1, f"checking the {name} model"
            )
            outputs.append(CheckRunner(plan.work, settings, placement, progress).outputs_of(spec))
        return outputs

    def _rewrite(self, path: Path, old: bytes, new: bytes) -> None:
        """Replace a file's `old` content, unless it has been edited. An empty `new` deletes it."""
        if path.exists() and old not in (text := path.read_bytes(), upgrade_card(text)):
            self._listener.log(f"{path} has been edited, so it is left without the new results.")
        elif new:
            atomic_write(path, new)
        else:
            path.unlink(missing_ok=True)


def run_training(
    settings: TrainSettings, listener: ProgressListener
) -> tuple[Path, TrainRecord] | None:
    """Run or resume a fine-tune. Return the model's folder and the record, on rank 0 only."""
    epochs = settings.resolve_epochs()
    check_installed(settings.report_to)
    settings = _with_own_backend(settings)
    name = slugify(f"train-{Path(settings.model).name}-{settings.backend.label}")
    out = Path(settings.out).expanduser() if settings.out else RESULTS / name
    given, device = _with_spec_options(settings), rank_device(settings.device)
    settings, placement = resolve_placement(given, device)
    placement.make_current()
    with process_group(placement.device, settings.timeout) as ranks:
        build_backend_map(settings.backend.given, settings.engine).engine_on(placement.device)
        folder = RunFolder(out, ranks)
        with folder.open(settings.master_dir) as scratch, one_library(placement.device.type):
            settings = dataclasses.replace(given, master_dir=str(scratch))
            listener = SilentListener() if ranks.rank else listener
            _warn_of_ignored_options(settings, listener)
            stored = StoredRun.find(folder, settings, listener.log)
            settings = stored.with_file_options(settings)
            settings = resolve_adapter_rank(with_stored_defaults(settings, stored.identity))
            settings, placement = resolve_placement(settings, device)
            specs = [settings.backend]
            earlier = stored.identity.to_json() if stored.identity else None
            inputs = prepare(settings, placement, scratch, epochs, ranks.world_size, earlier, specs)
            inputs = _resolve(inputs, ranks)
            to_train = [] if stored.finished(inputs, scratch) else [settings.backend]
            size = _shard_size(inputs, to_train, scratch, ranks)
            inputs = dataclasses.replace(
                inputs, settings=dataclasses.replace(inputs.settings, shard_size=size)
            )
            inputs = fit_to_memory(inputs, to_train, scratch, earlier, ranks, size or 1)
            checker = _Checker(inputs, scratch, listener)
            record = _run(inputs, stored, scratch, listener, checker)
            if record and ranks.rank == 0:
                gc.collect()  # Frees the trained model, to make room for the checks.
                release_freed_memory()
                record = checker.complete(record, folder)
    return (folder.model, record) if record and folder.ranks.rank == 0 else None


def _shard_size(
    inputs: PreparedInputs[TrainSettings], specs: list[RunSpec], scratch: Path, ranks: Ranks
) -> int | None:
    """Return how many ranks share a copy of the model: those of a machine, if the run fits one."""
    if not inputs.settings.shard or inputs.settings.shard_size:
        return inputs.settings.shard_size
    size = ranks.machine_size()
    return size if size and fits(inputs, specs, scratch, ranks, size) else ranks.world_size


def list_run(settings: TrainSettings, listener: ProgressListener) -> pd.DataFrame:
    """Predict the run for `--dry-run`, as a single process unless it is sharded. Write nothing."""
    epochs = settings.resolve_epochs()
    check_installed(settings.report_to)
    settings = _with_own_backend(settings)
    ranks, specs = env_world_size() if settings.shard else 1, [settings.backend]
    root = Path(settings.master_dir).expanduser() if settings.master_dir else scratch_root()
    with scratch_folder(root) as scratch:
        resolved = resolve_placement(resolve_adapter_rank(_with_spec_options(settings)))
        inputs = prepare(*resolved, scratch, epochs, ranks, specs=specs)
        inputs = fit_to_memory(inputs, [inputs.settings.backend] * (ranks == 1), scratch)
        checker = _Checker(inputs, scratch, listener)
    inputs.announce(listener.log)
    checker.announce()
    _warn_of_ignored_options(_with_spec_options(settings), listener)
    settings = inputs.settings
    build_backend_map(
        settings.backend.backend, settings.engine
    )  # Refuses `all`, which only compare takes.
    (row,) = predict_runs(settings, specs, min(ranks, settings.shard_size or ranks)).values()
    (seed,), (lr,) = settings.seeds, inputs.learning_rates(settings.backend)
    return dry_run_table([{**row, "seed": seed, "lr": lr, "steps": settings.steps}])


def _with_own_backend(settings: TrainSettings) -> TrainSettings:
    """Without `--backend`, take the format of a checkpoint that is quantized."""
    own = settings.backend is TrainSettings.backend and named_own_backend(settings)
    return dataclasses.replace(settings, backend=RunSpec.of(own)) if own else settings


def _with_spec_options(settings: TrainSettings) -> TrainSettings:
    """Move options such as `:adapter_rank=8` from the backend's spec into the settings."""
    merged = with_overrides(settings.backend, settings)
    return dataclasses.replace(merged, backend=RunSpec.of(settings.backend.backend))


def _warn_of_ignored_options(settings: TrainSettings, listener: ProgressListener) -> None:
    if ignored := ", ".join(map(flag_name, settings.ignored_options())):
        listener.log(f"Warning: with no active block, this ignores {ignored}.")
    if settings.shard and env_world_size() == 1:
        listener.log(
            "Warning: --shard does nothing in one process. Use torchrun, or plan for that with "
            "`estimate --ranks`."
        )


def _resolve(inputs: PreparedInputs[TrainSettings], ranks: Ranks) -> PreparedInputs[TrainSettings]:
    """Fix the learning rates, and check that the ranks agree on everything."""
    settings, (lr,) = inputs.settings, inputs.learning_rates(inputs.settings.backend)
    adapter_lr = resolve_adapter_lr(settings, lr, inputs.uses_legacy_lora) or settings.adapter_lr
    settings = dataclasses.replace(settings, lr=(lr,), adapter_lr=adapter_lr)
    recorded = inputs.shared["settings"]
    # Legacy: the checkpoints of a run with the older LoRA rules have it only if it was given.
    if not inputs.uses_legacy_lora:
        recorded["adapter_lr"] = adapter_lr
    recorded.update(lr=[lr], ranks=ranks.world_size, backend=settings.backend.given.content)
    del recorded["device"], recorded["epochs"]  # A run may move, and the steps say how long it is.
    facts = {k: v for k, v in recorded.items() if k not in ("model", "data", "eval_data")}
    facts.update({part: inputs.shared[part]["digest"] for part in ("model", "data")})
    facts.update({name: getattr(settings, name) for name in _SYNCHRONIZED})
    if parts := ranks.mismatched_keys(facts):
        raise InputError(f"The ranks differ in {', '.join(parts)}. Give all the same command.")
    return dataclasses.replace(inputs, settings=settings)


def _run(
    inputs: PreparedInputs[TrainSettings],
    stored: StoredRun,
    scratch: Path,
    listener: ProgressListener,
    checker: _Checker,
) -> TrainRecord | None:
    folder, checkpoints = stored.folder, stored.checkpoints
    if record := stored.finished(inputs, scratch):
        listener.log(f"The run in {folder.path} has finished already.")
        if ignored := ", ".join(map(flag_name, _options_without_effect(inputs.settings, record))):
            listener.log(f"Warning: with no step left, this ignores {ignored}.")
        destroy_distributed()
        return record
    start = stored.resume_point(inputs, scratch)
    _announce(inputs, folder, listener, fresh=start is None)
    checker.announce()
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
        rest = f"continues from {kept[0]}" if kept else "starts over"
        raise FailedError(f"{error} Once that is fixed, --resume {rest}.") from error


def _options_without_effect(settings: TrainSettings, record: TrainRecord) -> list[str]:
    """Return the options that were given to a finished run, and would have changed how it went."""
    names = ["eval_every", "save_every", "no_compile" if record.settings["compile"] else "compile"]
    has_samples = settings.samples == 0 and "samples" in record.checks
    names += ["report_to"] * bool({*settings.report_to} - {*TrainSettings.report_to, "none"})
    return [name for name in names if getattr(settings, name)] + ["samples"] * has_samples


def _announce(
    inputs: PreparedInputs[TrainSettings],
    folder: RunFolder,
    listener: ProgressListener,
    fresh: bool,
) -> None:
    settings = inputs.settings
    inputs.announce(listener.log)
    length = f"{settings.steps:,} steps" if settings.steps else f"{settings.time_budget:g} s"
    parts = [f"rotating every {settings.interval}"] * settings.mode.rotates
    if rank := settings.adapter_rank:
        how = f"at {settings.adapter_lr:.3g}" if settings.mode.has_two_lrs else "alone"
        parts.append(f"with LoRA adapters of rank {rank} {how}")
    if (size := settings.shard_size or 1) > 1 and folder.ranks.world_size > 1:
        parts.append(f"with {size} of the {folder.ranks.world_size} ranks to a copy of the model")
    listener.log(
        f"Training for {length} at a learning rate of {settings.lr[0]:.3g}, {', '.join(parts)}, "
        f"into {folder.path}."
    )
    if not fresh:
        return
    if settings.resume:
        listener.log("There is no checkpoint yet, so this starts from the beginning.")
    # A new checkpoint, or the export, is written beside those that are kept.
    export = inputs.shared["model"]["parameters"] * (4 if settings.export_dtype == "fp32" else 2)
    checkpoint = 4 * sum(inputs.schedule.sizes) * settings.mode.needs_masters
    if lack := disk_shortfall(folder.path, checkpoint + export):
        raise InputError(
            f"A checkpoint and the export need {lack}. Give an --out on a larger disk."
        )
    most = (settings.keep or 0) * checkpoint + max(checkpoint, export)
    if lack := disk_shortfall(folder.path, most):
        listener.log(
            f"Warning: checkpoints and the export may need {lack}. Lower --keep, or give an --out "
            "on a larger disk."
        )
