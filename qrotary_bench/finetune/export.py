"""`export`: a fine-tune or any model as a folder to serve, with the loss of what was written."""

import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qrotary_bench.backends.registry import build_backend_map
from qrotary_bench.backends.spec import Spec, parse_spec
from qrotary_bench.data.corpus import write_rows
from qrotary_bench.data.reading import ReadOptions, Rules
from qrotary_bench.errors import FailedError, InputError, NonFiniteError
from qrotary_bench.finetune import results
from qrotary_bench.finetune.settings import ExportSettings, TrainSettings
from qrotary_bench.machine.cpu_matmul import one_library
from qrotary_bench.machine.devices import DTYPES, FP32, Placement
from qrotary_bench.machine.host import (
    disk_shortfall,
    release_freed_memory,
    remove_stale_scratch,
    scratch_folder,
)
from qrotary_bench.models.choice import ModelChoice, has_tokenizer, save_byte_tokenizer
from qrotary_bench.models.export import Origin
from qrotary_bench.models.files import staged_folder
from qrotary_bench.models.pretrained_weights import PretrainedWeights
from qrotary_bench.models.quantized.default import own_backend
from qrotary_bench.models.served.container import UnservableError
from qrotary_bench.models.served.folder import ServedFolder
from qrotary_bench.models.served.plan import ServingPlan, planned_matrices
from qrotary_bench.models.served.weights import (
    CALIBRATION_TOKENS,
    ROUNDED_TWICE,
    CodeFolder,
    ServedWeights,
    joined_calibration,
    keep_own_codes,
    layerwise_model,
    served_model,
)
from qrotary_bench.options import flag_name, shared_fields
from qrotary_bench.progress import ProgressListener, ProgressTotal
from qrotary_bench.reports.records import TrainRecord
from qrotary_bench.reports.sharing import bare_name
from qrotary_bench.rotary.discovery import find_blocks
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.rotary.weights.loading import second_quantization_note
from qrotary_bench.training.loop import evaluate
from qrotary_bench.training.loss import NextTokenLoss
from qrotary_bench.training.settings import DataSettings, RunSettings
from qrotary_bench.training.tasks.causal_lm import (
    CausalLm,
    CausalLmInputs,
    open_reader,
    reading_rules,
    training_data,
)
from qrotary_bench.units import escape_markdown

_BATCH_TOKENS = 2048  # Each batch reads all the weights again.
_CALIBRATION_POOL = 4096  # The rows that calibration draws from.
Progress = Callable[[str, float], None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Export:
    """What `export` wrote. `--json` prints it."""

    directory: str
    backend: str
    dtype: str  # Of the tensors that are not quantized.
    model_bytes: int
    export_loss: float  # Of the source's weights, in fp32.
    served_loss: float
    initial_loss: float | None  # The original model's, if the run measured it on the same rows.
    held_out: str
    servers: list[str]
    commands: list[str]
    caveats: list[str]


class _ModelSource:
    """Any model, with its held-out rows split off the data as `train` would."""

    record: TrainRecord | None = None

    def __init__(self, name: str, settings: ExportSettings) -> None:
        self._settings = settings
        options = {**shared_fields(settings, DataSettings), "eval_data": settings.eval_data}
        options["eval_sequences"] = settings.eval_sequences or RunSettings.eval_sequences
        self._inputs = CausalLmInputs(TrainSettings(**options, model=name))
        self.choice, self.notes = self._inputs.model, self._inputs.model.notes()

    def weights_folder(self, scratch: Path) -> Path:
        return self._inputs.weights_folder(scratch)

    def write_heldout(self, scratch: Path, log: Callable[[str], None]) -> str:
        """Write the split `heldout`, and return where its rows come from."""
        data = self._inputs.write_data(scratch, _CALIBRATION_POOL, None)
        log(self._inputs.describe(data))
        return str(data.get("heldout_source") or data["source"])

    def calibration(self, task: CausalLm) -> list[Tensor]:
        return task.calibration(0, 1)

    def ignored_options(self, calibrated: bool) -> list[str]:
        return ["data"] * bool(self._settings.data and self._settings.eval_data and not calibrated)


class _RunSource:
    """The folder of a finished `train`, which has its own held-out rows and names its data."""

    record: TrainRecord

    def __init__(self, folder: Path, settings: ExportSettings) -> None:
        if not (folder / "model").is_dir():
            raise InputError(f"The run in {folder} has no model yet. Finish it with --resume.")
        self.folder, self._settings, self.record = folder, settings, results.read_record(folder)
        if damage := results.model_damage(folder / "model", self.record):
            raise InputError(f"{folder / 'model'} is damaged: {damage} --resume writes it again.")
        trust, self.notes = settings.trust_remote_code, list[str]()
        self.choice = ModelChoice.find(str(folder / "model"), trust, revision=settings.revision)
        self.choice.check_length(settings.seq_len)
        self._heldout: list[bytes] = []

    def weights_folder(self, scratch: Path) -> Path:
        return self.folder / "model"

    def write_heldout(self, scratch: Path, log: Callable[[str], None]) -> str:
        settings, count = self._settings, self._settings.eval_sequences
        if settings.eval_data:
            rows = self._rows(settings.eval_data, held_out=True)
            count = count or RunSettings.eval_sequences
        else:
            rows = self._stored_rows()
        self._heldout = list(itertools.islice(rows, count))
        if len(self._heldout) < (settings.eval_sequences or 0):
            self.notes.append(f"Only {len(self._heldout)} sequences are held out.")
        write_rows(scratch / "heldout", self._heldout)
        return settings.eval_data or self.record.data.heldout_source or self.record.data.source

    def calibration(self, task: CausalLm) -> list[Tensor]:
        """Draw rows of the data that are not held out, at whatever length those were cut."""
        data = DataSettings(data=self._settings.data or self.record.settings["data"])
        held_out = [*map(_token_bytes, {*self._heldout, *self._stored_rows()})]
        try:
            rows = self._rows(training_data(self.choice, data, self.record.data.to_json()))
            pool = [*map(_token_bytes, itertools.islice(rows, _CALIBRATION_POOL))]
        except InputError as error:
            raise InputError(f"GPTQ needs rows to calibrate on, from --data. {error}") from error
        random.Random(0).shuffle(pool)
        drawn = list[Tensor]()
        for row in pool:
            is_held_out = any(row.startswith(each) or each.startswith(row) for each in held_out)
            if not is_held_out and sum(map(len, drawn)) < CALIBRATION_TOKENS:
                drawn.append(torch.tensor(np.frombuffer(row, "<i4"), dtype=torch.long))
        if not drawn:
            raise InputError("GPTQ needs rows to calibrate on that are not held out. Give --data.")
        return drawn

    def ignored_options(self, calibrated: bool) -> list[str]:
        names = ["data"] * (not calibrated)
        if not (calibrated or self._settings.eval_data):
            names += ["seq_len", *(field.name for field in dataclasses.fields(ReadOptions))]
        return [n for n in names if getattr(self._settings, n) != getattr(ExportSettings, n)]

    def _rows(self, data: str | None, held_out: bool = False) -> Iterator[bytes]:
        """Read rows with the run's options, and over them any that the command was given."""
        stored, typed = self.record.repeat_options(), vars(self._settings.read_options())
        given = {key: value for key, value in typed.items() if value != getattr(ReadOptions, key)}
        has_columns = any(key.endswith("_column") for key in given)  # They replace all the run's.
        kept = [k for k in typed if k in stored and not (has_columns and k.endswith("_column"))]
        options = ReadOptions(**{**{key: stored[key] for key in kept}, **given})
        length = DataSettings(seq_len=self._settings.seq_len or stored["seq_len"] or 0)
        rules = Rules.from_summary(self.record.data.to_json())
        limit, rules = reading_rules(self.choice, length, rules)
        return iter(open_reader(self.choice, limit, options, data, rules, held_out))

    def _stored_rows(self) -> Iterator[bytes]:
        file = self.folder / "heldout.jsonl"
        if self._settings.eval_data and not file.exists():
            return iter(())
        return iter(results.read_heldout(file, self.choice.vocabulary_size))


def run_export(name: str, settings: ExportSettings, listener: ProgressListener) -> Export:
    """Write the folder, measure it, and only then give it its name."""
    out, path = _check_out(settings.out), Path(name).expanduser()
    placement = Placement.resolve(settings.device, "fp32")
    placement.make_current()
    if path.name == "model" and (path.parent / "run.json").exists():  # The folder that train names.
        path = path.parent
    is_run = not (path / "config.json").exists() and any(
        (path / entry).exists() for entry in ("run.json", "checkpoints")
    )
    if not (is_run or settings.backend):
        arguments = name, settings.trust_remote_code
        if not ModelChoice.find(*arguments, weights=False, revision=settings.revision).scheme:
            raise InputError(f"{name} is neither a folder of train nor quantized. Give --backend.")
    source = _RunSource(path, settings) if is_run else _ModelSource(name, settings)
    with (
        staged_folder(out) as staged,
        scratch_folder(staged.parent) as scratch,
        one_library(placement.device.type),
        ProgressTotal(listener).track("export", 1.0) as progress,
    ):
        exporter = _Exporter(source, settings, scratch, placement.device, progress)
        result = exporter.run(staged, out, listener.log)
        (staged / "README.md").write_bytes(_card(source.record, name, result))
    return dataclasses.replace(result, commands=exporter.plan.commands(out, exporter.served.dtype))


def _check_out(given: str | None) -> Path:
    if not given:
        raise InputError("Give --out, the folder to write.")
    out = Path(given).expanduser()
    remove_stale_scratch(out)  # What an export that was killed left there.
    if out.is_dir() and (entry := min((path.name for path in out.iterdir()), default=None)):
        raise InputError(
            f"{out} holds {entry}, and an export replaces nothing. Give another --out."
        )
    return out


class _Exporter:
    """Building it refuses whatever cannot be served, before any work."""

    def __init__(
        self,
        source: _ModelSource | _RunSource,
        settings: ExportSettings,
        scratch: Path,
        device: torch.device,
        progress: Progress,
    ) -> None:
        self._source, self._scratch, self._device, self._progress = (
            source,
            scratch,
            device,
            progress,
        )
        self._settings = settings
        folder, record = source.weights_folder(scratch), source.record
        self._weights = weights = PretrainedWeights(
            folder, torch.float32, settings.trust_remote_code
        )
        model = weights.empty_model("cpu")
        self._origin = Origin(weights, model, source.choice)
        own = own_backend(source.choice, RotationSettings(skip=settings.skip), weights)
        self.plan = plan = _plan(model, settings, record, own)
        original = DTYPES.get(record.original_dtype or "") if record else None
        asked = DTYPES.get(settings.export_dtype or "")
        dtype = plan.dtype(original or self._origin.stored_config.dtype, asked)
        self._codes = CodeFolder(scratch / "codes")
        codes = [self._codes]
        if isinstance(source, _RunSource):
            codes.insert(0, results.stored_codes(source.folder, source.record, plan, weights))
        is_trained = not weights.scheme or weights.has_adapter
        self.served = ServedWeights(plan, model, weights.read, dtype, device, codes, is_trained)
        self._files = ServedFolder(model, self.served, self._origin)
        self._notes = [*plan.notes, *_rounding_notes(record, plan, codes[0])]
        anew = [n for n, m in plan.quantized.items() if not weights.has_codes(n, m.backend)]
        self._notes += filter(None, [second_quantization_note(weights, anew)])
        copies = 1 if len(anew) == len(plan.quantized) else 2  # Kept codes wait in `scratch`.
        if lack := disk_shortfall(scratch, copies * self._files.estimated_bytes()):
            cause = lack.replace(str(scratch), "its disk")
            raise InputError(f"The export needs about {cause}. Give an --out on a larger disk.")

    def run(self, staged: Path, out: Path, log: Callable[[str], None]) -> Export:
        source, weights, device, plan = self._source, self._weights, self._device, self.plan
        data = source.write_heldout(self._scratch, log)
        task = CausalLm(weights, 0, FP32, self._scratch)
        keep_own_codes(weights, plan, weights.read, self._codes, device)
        if calibrates := bool(self.served.uncalibrated()):
            self._calibrate(task)
        if ignored := source.ignored_options(calibrates):
            flags = ", ".join(map(flag_name, ignored))
            self._notes.append(
                f"{flags} had no effect: nothing was calibrated, and the held-out rows came from "
                "elsewhere."
            )
        self._files.write(staged, self._counter("writing", len(weights.names), 0.4, 0.6))
        self._origin.copy_files(staged)
        if not has_tokenizer(staged) and not source.choice.pretrained:
            save_byte_tokenizer(source.choice.tokenizer(), staged)
        heldout = task.split("heldout")
        batches = task.held_out("heldout", max(1, _BATCH_TOKENS // heldout.seq_len))

        def loss_of(loss: NextTokenLoss, what: str, start: float) -> float:
            step = self._counter(f"evaluating {what}", len(batches), start, start + 0.2)
            try:
                return evaluate(loss, batches, step).loss
            except NonFiniteError as error:
                raise FailedError(
                    f"The held-out loss of {what} is not finite, so nothing was written. Check "
                    "the model, or use another --backend or --export-dtype."
                ) from error

        exact = task.loss(layerwise_model(weights.empty_model(device), plan, weights.read, device))
        export_loss, chunked = loss_of(exact, "the exact weights", 0.6), exact.chunked
        for parameter in exact.model.parameters():  # Its hooks keep the model itself alive.
            parameter.data = parameter.new_empty(0)
        weights.close()
        release_freed_memory()
        written = PretrainedWeights(staged, self._files.dtype, weights.trust_remote_code)
        model = served_model(written.empty_model(device), plan, written.read, device)
        served_loss = loss_of(NextTokenLoss(model, FP32, chunked), "the written weights", 0.8)
        written.close()
        record, settings = source.record, self._settings
        dtype = next(name for name, each in DTYPES.items() if each == self.served.dtype)
        same_rows = record and not settings.eval_data and not settings.eval_sequences
        return Export(
            directory=str(out),
            backend=dtype if plan.is_exact else "+".join(plan.formats),
            dtype=dtype,
            model_bytes=sum(path.stat().st_size for path in staged.glob("*.safetensors")),
            export_loss=export_loss,
            served_loss=served_loss,
            initial_loss=record.metrics["initial_loss"] if record and same_rows else None,
            held_out=f"{len(heldout)} sequences of {data}",
            servers=plan.servers,
            commands=[],
            caveats=[*source.notes, *self._notes],
        )

    def _calibrate(self, task: CausalLm) -> None:
        rows, model = self._source.calibration(task), self._weights.empty_model(self._device)
        batches = joined_calibration(rows, self._source.choice.max_seq_len)
        count, tokens = len(self.served.uncalibrated()), sum(row.numel() for row in rows)
        self._notes.append(f"GPTQ calibrated {count:,} matrices on {tokens:,} tokens.")
        step = self._counter("calibrating", len(find_blocks(model)), 0.0, 0.4)
        self.served.calibrate(model, batches, step)
        release_freed_memory()

    def _counter(self, phase: str, count: int, start: float, end: float) -> Callable[[], None]:
        """Return a function to call after each of a phase's `count` steps."""
        done = itertools.count(1)
        self._progress(phase, start)
        return lambda: self._progress(phase, start + (end - start) * min(1, next(done) / count))


def _plan(
    model: Any, settings: ExportSettings, record: TrainRecord | None, own: Spec | None
) -> ServingPlan:
    stored = record.settings if record else {}
    spec = settings.backend.given if settings.backend else own or parse_spec(stored["backend"])
    backends, skip = build_backend_map(spec), (*stored.get("skip", ()), *settings.skip)
    matrices = functools.partial(planned_matrices, model, backends)
    try:
        planned = matrices(
            RotationSettings(skip=skip, embeddings=stored.get("embeddings", "dense"))
        )
    except InputError as error:  # A map may have been made with or without the embedding.
        other = "packed" if stored.get("embeddings", "dense") == "dense" else "dense"
        try:
            planned = matrices(RotationSettings(skip=skip, embeddings=other))
        except InputError:
            raise error from None
    try:
        return ServingPlan(model, planned)
    except UnservableError as error:
        raise UnservableError(f"{error} --backend sets the format.") from error


def _rounding_notes(record: TrainRecord | None, plan: ServingPlan, codes: CodeFolder) -> list[str]:
    """Say if the run's `model` is not the exact weights, so that they are rounded a second time."""
    if record is None or all(name in codes for name in plan.quantized):
        return []
    if record.settings["master"] == "none" and record.settings["active_blocks"] != 0:
        return [ROUNDED_TWICE]
    note = (
        f"The run's model is in {record.export_dtype}, so its weights are rounded twice. To avoid "
        "that, resume it with --export-dtype fp32."
    )
    return [note] * (record.export_dtype != "fp32")


def _card(record: TrainRecord | None, name: str, result: Export) -> bytes:
    """Return the model card: the run's if there is one, and then the served figures."""
    title = escape_markdown(bare_name(name, "A model", is_folder=True))
    top = f"---\nlibrary_name: transformers\n---\n\n# {title}\n".encode()
    count, _, data = result.held_out.partition(" of ")
    rows = "the same rows as above" if result.initial_loss else bare_name(data, "other rows")
    facts = [
        f"Format: {result.backend}, with the other tensors rounded to {result.dtype}.",
        f"Held-out loss on {count} ({rows}): {result.served_loss:.4f} as served, and "
        f"{result.export_loss:.4f} before quantization.",
        *result.caveats,
    ]
    lines = ["", "## As served", "", *(f"- {escape_markdown(fact)}" for fact in facts), ""]
    top = results.model_card(record, "the fine-tune before this export") if record else top
    return top + "\n".join(lines).encode()


def _token_bytes(row: bytes) -> bytes:
    """Return a stored row without the marks of which tokens carry loss."""
    marked = np.frombuffer(row, "<i4")
    return np.maximum(marked, ~marked).tobytes()
