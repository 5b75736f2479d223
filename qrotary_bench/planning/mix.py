"""`mix`: choosing a backend for each matrix, within a budget of bytes per weight.

It measures each matrix's sensitivity under each backend, spends the budget where that lowers the
sensitivity most, and checks the resulting backend map on held-out data.
"""

import collections
import dataclasses
import gc
import glob
import hashlib
import heapq
import json
import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.backends.registry import backend_names, build_backend
from qrotary_bench.backends.spec import MapSpec, read_backends, read_spec
from qrotary_bench.errors import FailedError, InputError, one_line
from qrotary_bench.files import atomic_write, slugify
from qrotary_bench.machine.devices import Placement
from qrotary_bench.machine.host import release_freed_memory, scratch_folder, scratch_root
from qrotary_bench.memory import storage_bytes
from qrotary_bench.models.empty import streamed_model
from qrotary_bench.options import build_settings, format_flags, shared_fields
from qrotary_bench.planning.costs import MemoryCosts, take_inventory
from qrotary_bench.planning.serving import DEFAULT_MIXES, allocation_units, mixable
from qrotary_bench.planning.settings import MixSettings
from qrotary_bench.progress import ProgressListener, ProgressTotal, SilentListener
from qrotary_bench.reports.records import RESULTS
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.plan import make_plan
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.rotary.weights.weight import RotaryWeight
from qrotary_bench.training.inputs import expand_specs, resolve_placement
from qrotary_bench.training.loop import evaluate
from qrotary_bench.training.sensitivity import measure_sensitivities
from qrotary_bench.training.settings import RunSettings, StepSettings
from qrotary_bench.training.tasks.base import Loss, Task
from qrotary_bench.training.tasks.causal_lm import CausalLmInputs

_CHECK_WORK = 0.3  # For the progress bar: checking the map, relative to measuring one backend.


class Mix(dict[str, str]):
    """The backend map, `{glob: backend}`, from `mix_backends`. Give it wherever a backend is named.

    Attributes:
        path: The file that holds it.
        summary: A row for each backend alone, and a last one for the mix: `backend`, `engine`,
            `bytes_per_weight`, `share` (of the mix's weights), `sensitivity` and held-out `kl`.
        matrices: A row for each matrix under each backend, most sensitive first: `layer`,
            `parameters`, `backend`, `bytes`, `sensitivity`, and whether it is `chosen`.
        notes: A summary of the data that was read, and the result's caveats.
    """

    path: Path
    summary: pd.DataFrame
    matrices: pd.DataFrame
    notes: list[str]


def mix_backends(model: Any = None, **options: Any) -> Mix:
    """Choose a backend for each matrix within `bytes_per_weight`, and write that map to `out`.

    The arguments are the flags of `qrotary-bench mix`, with underscores. Returns the
    `{glob: backend}` that the file holds, with its `path`, `summary`, `matrices` and `notes`.
    """
    return run_mix(build_settings(MixSettings, {**options, "model": model}), SilentListener())


_QUANTIZED_ALREADY = (
    "The checkpoint is quantized already. The KL is from its dequantized weights, and any format "
    "but its own quantizes them a second time."
)


def run_mix(given: MixSettings, listener: ProgressListener) -> Mix:
    settings, placement = resolve_placement(
        RunSettings(**shared_fields(given, RunSettings), master="none")
    )
    if (budget := given.bytes_per_weight) is None:
        raise InputError("mix needs a budget. Give --bytes-per-weight, such as 0.61.")
    backends = _build_backends(given, settings, placement.device, listener.log)
    source, rotation, total = CausalLmInputs(settings), settings.rotation(), ProgressTotal(listener)
    sizes = {
        name: p.numel() for p, name in make_plan(source.empty_model, rotation).quantized.items()
    }
    units = allocation_units(given.serve, source.empty_model, rotation, backends)
    weights = sum(sizes.values())
    _check_budget(budget, _min_bytes(backends, source.empty_model, rotation, placement), weights)
    _check_output(path := _output_path(given))
    root = Path(given.master_dir).expanduser() if given.master_dir else scratch_root()
    with scratch_folder(root) as scratch:
        data, model = source.write_data(scratch, given.sequences, None), source.write_model(scratch)
        notes = source.describe(data).splitlines()
        notes += [_QUANTIZED_ALREADY] * bool(source.model.scheme and source.model.pretrained)
        for line in notes:
            listener.log(line)
        task, available = source.spec(scratch).open(placement.precision), data["sequences"]["train"]
        calibrates = any(backend.calibrates for backend in backends.values())
        notes += _data_notes(given.sequences, available, calibrates * len(task.calibration(0, 1)))
        capped = dataclasses.replace(given, sequences=min(given.sequences, available))
        runner, trials = TrialRunner(task, capped, rotation, placement.device), {}
        total.add_work(len(backends), _CHECK_WORK)
        for spec, backend in backends.items():
            with total.track(spec, 1.0) as progress:
                trials[spec] = runner.run(BackendMap.uniform(backend), progress)
        options = {u.names[0]: [trials[s].total(u.names, s) for s in u.backends] for u in units}
        _check_budget(budget, sum(min(formats).nbytes for formats in options.values()), weights)
        best = allocate(options, budget * weights)
        by_name = {name: best[unit.names[0]].backend for unit in units for name in unit.names}
        chosen = {name: by_name[name] for name in sizes}
        mix = Mix(_to_globs(chosen))
        with total.track("the mix", _CHECK_WORK) as progress:
            backend_map = BackendMap({glob: backends[spec] for glob, spec in mix.items()})
            mixed = runner.run(backend_map, progress, by_matrix=False)
    mix.path, mix.matrices = path, _matrix_table(trials, sizes, chosen)
    mix.summary = _summary_table(trials, mixed, mix.matrices)
    mix.notes = notes + _result_notes(mix, budget, model["pretrained"]) + _flag_notes(given)
    atomic_write(path, f"{json.dumps(mix, indent=2)}\n".encode())
    return mix


class Format(NamedTuple):
    """A matrix or a fused group, under one backend. These sort by size, and then by sensitivity."""

    nbytes: int
    sensitivity: float
    backend: str


def allocate(options: Mapping[str, Sequence[Format]], budget: float) -> dict[str, Format]:
    """Start each matrix in its smallest format, and greedily take the best upgrade per byte.

    The result is at least as good as the optimum for a budget that is one upgrade smaller.
    """
    chosen = {name: min(formats) for name, formats in options.items()}
    left = budget - sum(smallest.nbytes for smallest in chosen.values())
    queue: list[tuple[float, str, Format, Format]] = []

    def queue_upgrades(name: str) -> None:
        old = chosen[name]
        for new in options[name]:
            if new.nbytes > old.nbytes and new.sensitivity < old.sensitivity:
                slope = (new.sensitivity - old.sensitivity) / (new.nbytes - old.nbytes)
                heapq.heappush(queue, (slope, name, new, old))

    for name in options:
        queue_upgrades(name)
    while queue:
        _, name, new, old = heapq.heappop(queue)
        if chosen[name] == old and new.nbytes - old.nbytes <= left:
            chosen[name], left = new, left - (new.nbytes - old.nbytes)
            queue_upgrades(name)
    return chosen


class Trial(NamedTuple):
    kl: float | None  # From the original model, on the held-out data.
    engine: str
    nbytes: dict[str, int]
    sensitivity: dict[str, float | None]

    def total(self, names: Sequence[str], backend: str) -> Format:
        sensitivity = sum(self.sensitivity[name] or 0.0 for name in names)
        return Format(sum(self.nbytes[name] for name in names), sensitivity, backend)


@dataclasses.dataclass
class TrialRunner:
    """Quantizes the model, and compares it with the original, which loads one block at a time."""

    task: Task
    settings: MixSettings
    rotation: RotationSettings
    device: torch.device
    _original_outputs: dict[str, Tensor] = dataclasses.field(default_factory=dict)

    def run(
        self, backends: BackendMap, progress: Callable[[str, float], None], by_matrix: bool = True
    ) -> Trial:
        settings, task, scores = self.settings, self.task, {}
        self._free_memory()
        rotary = RotaryModel(task.weights.empty_model(self.device), backends, self.rotation)
        calibration = task.calibration(settings.seed, settings.batch_size)
        rotary.install((), calibration if backends.first_calibrating() else None, task.weights)

        def original() -> Loss:
            self._free_memory()
            empty_model = task.weights.empty_model(self.device)
            return task.loss(streamed_model(empty_model, read, self.device))

        def read(name: str) -> Tensor:
            # An unquantized Parameter still has its original values, so it needs no second copy.
            parameter = rotary.model.get_parameter(name)
            return task.weights.read(name) if parameter in rotary.weights else parameter.detach()

        if by_matrix:
            count, done = settings.sequences, iter(range(1, settings.sequences + 2))

            def step() -> None:
                progress("measuring each matrix", 0.1 + 0.7 * next(done) / count)

            try:
                scores = measure_sensitivities(rotary, original, task, settings.seed, count, step)
            except (AssertionError, RuntimeError) as error:
                raise FailedError(
                    f"Backward failed with one block loaded at a time ({one_line(error)}). If "
                    "memory ran out, lower --seq-len. Otherwise write a backend map by hand."
                ) from error
        progress("evaluating", 0.8)
        reference, batches = original(), task.held_out("heldout", settings.batch_size)
        reference.memo = self._cached_output
        return Trial(
            evaluate(task.loss(rotary.model), batches, reference=reference).kl,
            backends.engine_on(self.device),
            {weight.name: self._stored_bytes(weight) for weight in rotary.weights.values()},
            {name: figures.get("sensitivity") for name, figures in scores.items()},
        )

    def _stored_bytes(self, weight: RotaryWeight) -> int:
        windows = sum(tensor.nbytes for window in weight.windows() for tensor in window.tensors())
        return storage_bytes([t for part in weight.packed for t in part], self.device) + windows

    def _cached_output(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        if key not in self._original_outputs:
            self._original_outputs[key] = compute().cpu()
        return self._original_outputs[key].to(self.device)

    def _free_memory(self) -> None:
        self.task.weights.close()
        gc.collect()
        release_freed_memory()


def _build_backends(
    given: MixSettings, settings: StepSettings, device: torch.device, log: Callable[[str], None]
) -> dict[str, Backend]:
    """Check `--backends`, and return them by their specs' text."""
    backends, asked = {}, given.backends
    if given.serve and asked is MixSettings.backends:
        asked = tuple(read_backends(DEFAULT_MIXES[given.serve]))
    for spec in expand_specs(asked, settings, device, log):
        if isinstance(spec.backend, MapSpec):
            raise InputError(f"mix cannot take the backend map {spec.label}. List its backends.")
        if spec.overrides:
            raise InputError(f"mix takes no training options, as in {spec}. Give {spec.backend}.")
        backends[str(spec)] = backend = build_backend(spec.backend, given.engine)
        backend.engine_on(device)  # Raises if it cannot run.
    if given.serve:
        backends = mixable(given.serve, backends, [*map(str, asked)], log)
    if len(backends) < 2:
        example = DEFAULT_MIXES.get(given.serve or "", "bnb-nf4,bnb-blockwise")
        raise InputError(
            f"mix needs two or more different backends, but got {', '.join(backends) or 'none'}. "
            f"Give them as --backends {example}."
        )
    return backends


def _min_bytes(
    backends: Mapping[str, Backend], model: nn.Module, rotation: RotationSettings, where: Placement
) -> int:
    """Predict the bytes with every matrix in the format that is smallest for its shape."""
    costs = [MemoryCosts(b, where.device, where.precision.dtype) for b in backends.values()]
    shapes = take_inventory(model, rotation).shapes
    if not shapes:
        raise InputError("No matrix is quantized, so there is nothing to mix. Narrow --skip.")
    return sum(n * min(c.nbytes("stored", *shape, 0) for c in costs) for shape, n in shapes.items())


def _check_budget(budget: float, min_bytes: int, num_weights: int) -> None:
    if budget * num_weights < min_bytes:
        raise InputError(
            f"No mix of these backends fits in {budget:g} bytes per weight. The least that works "
            f"is --bytes-per-weight {math.ceil(min_bytes / num_weights * 10**4) / 10**4:g}."
        )


def _output_path(given: MixSettings) -> Path:
    if given.out:
        return Path(given.out).expanduser()
    values = {**vars(given), "backends": tuple(map(str, given.backends))}.values()
    digest = hashlib.sha256(ascii(tuple(values)).encode()).hexdigest()
    return RESULTS / f"mix-{slugify(Path(given.model).name)}-{digest[:8]}.json"


def _check_output(path: Path) -> None:
    """Refuse a bad `--out` before minutes are spent. Only an earlier map may be overwritten."""
    if path.suffix.lower() != ".json":
        raise InputError(f"--out must be a .json file, such as plan.json, not {path}.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
        if path.exists() and not _holds_backend_map(path):
            raise InputError(f"{path} exists, and is not a backend map. Move it, or change --out.")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Give another --out.") from error


def _holds_backend_map(path: Path) -> bool:
    try:
        return set(read_spec(path).names) <= set(backend_names())
    except InputError:
        return False


def _to_globs(backends: Mapping[str, str]) -> dict[str, str]:
    """Return a map in which `*` is the most common backend, so that only exceptions are listed."""
    ((default, _),) = collections.Counter(backends.values()).most_common(1)
    exceptions = {glob.escape(name): spec for name, spec in backends.items() if spec != default}
    return {**exceptions, "*": default}


def _data_notes(num_requested: int, num_available: int, num_calibration: int) -> list[str]:
    """Return notes on having too few training sequences."""
    notes = []
    if num_requested > num_available:
        notes.append(f"The data has only {num_available} of the {num_requested} --sequences.")
    if num_calibration and num_calibration + num_requested > num_available:
        notes.append(
            "With so little data, a format is measured on sequences that it was calibrated on, "
            "which understates its sensitivity. The KL is still measured on held-out data."
        )
    return notes


def _result_notes(mix: Mix, budget: float, pretrained: bool) -> list[str]:
    uniform, mixed = mix.summary.iloc[:-1], mix.summary.iloc[-1]
    notes = [] if pretrained else ["The weights are random, so the choice means nothing."]
    better = uniform[(uniform["bytes_per_weight"] <= budget) & (uniform["kl"] < mixed["kl"])]
    if len(set(mix.values())) == 1:
        notes.append(f"At this budget every matrix gets {mix['*']}.")
    if len(better):
        notes.append(
            f"{better.sort_values('kl').iloc[0]['backend']} alone fits too, and has a lower KL "
            "than the mix. Use it instead, or measure on more --sequences."
        )
    if unused := list(mix.matrices["layer"][mix.matrices["sensitivity"].isna()].unique()):
        notes.append(
            f"These sequences did not reach {len(unused)} matrices, such as {unused[0]}, which get "
            "the smallest format. More --sequences may reach them."
        )
    return notes


def _flag_notes(given: MixSettings) -> list[str]:
    """Remind of any flags that decide which matrices are quantized. A map does not store them."""
    embeddings = None if given.embeddings == MixSettings.embeddings else given.embeddings
    flags = " ".join(format_flags({"embeddings": embeddings, "skip": given.skip}))
    return [f"Give {flags} wherever you use this backend map."] if flags else []


def _matrix_table(
    trials: Mapping[str, Trial], sizes: Mapping[str, int], chosen: Mapping[str, str]
) -> pd.DataFrame:
    rows = [
        (name, size, spec, trial.nbytes[name], trial.sensitivity[name], chosen[name] == spec)
        for spec, trial in trials.items()
        for name, size in sizes.items()
    ]
    columns = ["layer", "parameters", "backend", "bytes", "sensitivity", "chosen"]
    table = pd.DataFrame(rows, columns=columns).astype({"sensitivity": float})
    return table.sort_values("sensitivity", ascending=False, kind="stable", ignore_index=True)


def _summary_table(trials: Mapping[str, Trial], mixed: Trial, table: pd.DataFrame) -> pd.DataFrame:
    def row(label: str, trial: Trial, matrices: pd.DataFrame) -> dict[str, Any]:
        weights = matrices["parameters"].sum()
        return {
            "backend": label,
            "engine": trial.engine,
            "bytes_per_weight": sum(trial.nbytes.values()) / weights,
            "share": matrices["parameters"][matrices["chosen"]].sum() / weights,
            "sensitivity": matrices["sensitivity"].sum(min_count=1),
            "kl": trial.kl,
        }

    rows = [row(spec, trial, table[table["backend"] == spec]) for spec, trial in trials.items()]
    return pd.DataFrame([*rows, row("mix", mixed, table[table["chosen"]])])
