"""`mix`: measuring each matrix under each format, and spending a budget of bytes on the most
sensitive."""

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
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.backends.registry import backend_names, build_backend
from qrotary_bench.backends.spec import (
    MapSpec,
    read_spec,
)
from qrotary_bench.errors import FailedError, InputError, one_line
from qrotary_bench.files import atomic_write, slugify
from qrotary_bench.machine.devices import Placement
from qrotary_bench.machine.host import release_freed_memory, scratch_folder, scratch_root
from qrotary_bench.memory import storage_bytes
from qrotary_bench.models.empty import streamed_model
from qrotary_bench.options import build_settings, format_flags, shared_fields
from qrotary_bench.planning.costs import Costs, take_inventory
from qrotary_bench.planning.settings import MixSettings
from qrotary_bench.progress import ProgressListener, ProgressTotal, SilentListener
from qrotary_bench.reports.records import RESULTS
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.plan import make_plan
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.rotary.weights.weight import RotaryWeight
from qrotary_bench.training.inputs import expand_specs, placed
from qrotary_bench.training.loop import evaluate
from qrotary_bench.training.sensitivity import sensitivities
from qrotary_bench.training.settings import RunSettings, StepSettings
from qrotary_bench.training.tasks.base import Loss, Task
from qrotary_bench.training.tasks.causal_lm import task_inputs

# Spending a budget of bytes where it lowers the sensitivity most.


class Offer(NamedTuple):
    """One matrix under one backend. They sort from the smallest, and then from the most exact."""

    nbytes: int
    sensitivity: float
    backend: str


def allocate(offers: Mapping[str, Sequence[Offer]], budget: float) -> dict[str, Offer]:
    """From each matrix's smallest, take the upgrade that gains most per byte, while any fits.

    That is at least as good as the best choice for a budget that is one upgrade smaller.
    """
    chosen = {name: min(own) for name, own in offers.items()}
    left = budget - sum(offer.nbytes for offer in chosen.values())
    queue: list[tuple[float, str, Offer, Offer]] = []

    def propose(name: str) -> None:
        now = chosen[name]
        for offer in offers[name]:
            if offer.nbytes > now.nbytes and offer.sensitivity < now.sensitivity:
                slope = (offer.sensitivity - now.sensitivity) / (offer.nbytes - now.nbytes)
                heapq.heappush(queue, (slope, name, offer, now))

    for name in offers:
        propose(name)
    while queue:
        _, name, offer, before = heapq.heappop(queue)
        if chosen[name] == before and offer.nbytes - before.nbytes <= left:
            chosen[name], left = offer, left - (offer.nbytes - before.nbytes)
            propose(name)
    return chosen


# What `mix` returns, and the file that it writes.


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
    atomic_write(mix.path, f"{json.dumps(mix, indent=2)}\n".encode())


def _is_plan(path: Path) -> bool:
    try:
        return set(read_spec(path).names) <= set(backend_names())
    except InputError:
        return False


# What `mix` refuses before it measures anything.


def candidates(
    given: MixSettings, settings: StepSettings, device: torch.device, say: Callable[[str], None]
) -> tuple[dict[str, Backend], float]:
    """The backends by their specs, and the budget."""
    if given.bytes_per_weight is None:
        raise InputError("mix needs a budget. Give --bytes-per-weight, such as 0.61.")
    backends = {}
    for spec in expand_specs(given.backends, settings, device, say):
        if isinstance(spec.backend, MapSpec):
            raise InputError(
                f"mix writes a map, and takes none. Replace {spec.label} by its formats."
            )
        if spec.overrides:
            raise InputError(f"mix takes formats alone, not {spec}. Give {spec.backend}.")
        backends[str(spec)] = backend = build_backend(spec.backend, given.engine)
        backend.engine_on(device)
    if len(backends) < 2:
        raise InputError(
            f"mix needs two or more different backends, not only {', '.join(backends) or 'none'}. "
            "Give them as --backends bnb-nf4,bnb-blockwise."
        )
    return backends, given.bytes_per_weight


def least_bytes(
    backends: Mapping[str, Backend], skeleton: Any, rotation: RotationSettings, where: Placement
) -> int:
    """With every matrix in the format that is smallest for its shape."""
    costs = [Costs(b, where.device, where.precision.dtype) for b in backends.values()]
    shapes = take_inventory(skeleton, rotation).shapes
    if not shapes:
        raise InputError("No matrix is packed, so there is nothing to mix. Narrow --skip.")
    return sum(n * min(c.bytes("packed", *shape, 0) for c in costs) for shape, n in shapes.items())


def check_budget(budget: float, least: int, weights: int) -> None:
    if budget * weights < least:
        raise InputError(
            f"No mix of these backends fits in {budget:g} bytes per weight. The least that works "
            f"is --bytes-per-weight {math.ceil(least / weights * 10**4) / 10**4:g}."
        )


# The model packed under one set of backends at a time, and measured against the stock one.


class Trial(NamedTuple):
    kl: float | None  # On the held-out data.
    engine: str
    nbytes: dict[str, int]
    sensitivity: dict[str, float | None]


@dataclasses.dataclass
class Trials:
    """Beside the packed weights, only one block of the stock model is ever in memory."""

    task: Task
    settings: MixSettings
    rotation: RotationSettings
    device: torch.device
    _outputs: dict[str, Tensor] = dataclasses.field(default_factory=dict)  # The stock model's.

    def run(
        self, backends: BackendMap, progress: Callable[[str, float], None], by_matrix: bool = True
    ) -> Trial:
        settings, task, found = self.settings, self.task, {}
        self._tidy()
        rotary = RotaryModel(task.weights.empty_model(self.device), backends, self.rotation)
        calibration = task.calibration(settings.seed, settings.batch_size)
        rotary.install((), calibration if backends.calibrating() else None, task.weights)

        def stock() -> Loss:
            self._tidy()
            skeleton = task.weights.empty_model(self.device)
            return task.loss(streamed_model(skeleton, read, self.device))

        def read(name: str) -> Tensor:
            """A Parameter that is not packed is the original, and need not be held twice."""
            parameter = rotary.model.get_parameter(name)
            return task.weights.read(name) if parameter in rotary.weights else parameter.detach()

        if by_matrix:
            done = iter(range(1, settings.sequences + 2))

            def step() -> None:
                progress("measuring each matrix", 0.1 + 0.7 * next(done) / settings.sequences)

            try:
                found = sensitivities(rotary, stock, task, settings.seed, settings.sequences, step)
            except (AssertionError, RuntimeError) as error:
                raise FailedError(
                    f"Backward failed with one block loaded at a time ({one_line(error)}). If "
                    "memory ran out, lower --seq-len. Otherwise write this model's map by hand."
                ) from error
        progress("evaluating", 0.8)
        reference, batches = stock(), task.held_out("heldout", settings.batch_size)
        reference.memo = self._kept
        return Trial(
            evaluate(task.loss(rotary.model), batches, reference=reference).kl,
            backends.engine_on(self.device),
            {weight.name: self._held(weight) for weight in rotary.weights.values()},
            {name: figures.get("sensitivity") for name, figures in found.items()},
        )

    def _held(self, weight: RotaryWeight) -> int:
        windows = sum(tensor.nbytes for window in weight.windows() for tensor in window.tensors())
        return storage_bytes([t for part in weight.packed for t in part], self.device) + windows

    def _kept(self, key: str, make: Callable[[], Tensor]) -> Tensor:
        if key not in self._outputs:
            self._outputs[key] = make().cpu()
        return self._outputs[key].to(self.device)

    def _tidy(self) -> None:
        self.task.weights.close()
        gc.collect()
        release_freed_memory()


# What limits a mix's result, in words.


def data_notes(asked: int, available: int, calibrated_on: int) -> list[str]:
    """Each is a count of training sequences."""
    notes = []
    if asked > available:
        notes.append(f"The data has only {available} of the {asked} --sequences.")
    if calibrated_on and calibrated_on + asked > available:
        notes.append(
            "With so little data, a format is measured on sequences that it calibrated on, which "
            "flatters its sensitivity. The KL is still on other text."
        )
    return notes


def result_notes(mix: Mix, budget: float, pretrained: bool) -> list[str]:
    pure, own = mix.summary.iloc[:-1], mix.summary.iloc[-1]
    notes = [] if pretrained else ["The weights are random, so the choice means nothing."]
    better = pure[(pure["bytes_per_weight"] <= budget) & (pure["kl"] < own["kl"])]
    if len(set(mix.values())) == 1:
        notes.append(f"At this budget every matrix gets {mix['*']}.")
    if len(better):
        notes.append(
            f"{better.sort_values('kl').iloc[0]['backend']} alone fits too, and has a lower KL "
            "than the mix. Take it, or measure on more --sequences."
        )
    if unseen := list(mix.matrices["layer"][mix.matrices["sensitivity"].isna()].unique()):
        notes.append(
            f"These sequences did not reach {len(unseen)} matrices, such as {unseen[0]}, which get "
            "the smallest format. More --sequences may reach them."
        )
    return notes


def needed_flags(given: MixSettings) -> list[str]:
    """A map holds only formats, and these decide which matrices are packed at all."""
    embeddings = None if given.embeddings == MixSettings.embeddings else given.embeddings
    words = " ".join(format_flags({"embeddings": embeddings, "skip": given.skip}))
    return [f"Give {words} wherever you use this plan."] if words else []


# Measuring each matrix under each format, choosing, and checking the choice on other text.

_CHECK_WORK = 0.3  # Of one format's trial, for the progress.


def mix_backends(model: Any = None, **options: Any) -> Mix:
    """Choose a backend for each matrix within `bytes_per_weight`, and write that to `out`.

    The arguments are the flags of `qrotary-bench mix`, with underscores. Returns the
    `{glob: backend}` that the file holds, with its `path`, `summary`, `matrices` and `notes`.
    """
    return run_mix(build_settings(MixSettings, {**options, "model": model}), SilentListener())


def run_mix(given: MixSettings, listener: ProgressListener) -> Mix:
    settings, placement = placed(RunSettings(**shared_fields(given, RunSettings), master="none"))
    backends, budget = candidates(given, settings, placement.device, listener.log)
    source, rotation, tally = task_inputs(settings), settings.rotation(), ProgressTotal(listener)
    sizes = {name: p.numel() for p, name in make_plan(source.empty_model, rotation).packed.items()}
    weights = sum(sizes.values())
    check_budget(budget, least_bytes(backends, source.empty_model, rotation, placement), weights)
    check_target(path := _path(given))
    root = Path(given.master_dir).expanduser() if given.master_dir else scratch_root()
    with scratch_folder(root) as scratch:
        data, model = source.write_data(scratch, given.sequences, None), source.write_model(scratch)
        for line in (notes := source.describe(data).splitlines()):
            listener.log(line)
        task, available = source.spec(scratch).open(placement.precision), data["sequences"]["train"]
        calibrates = any(backend.calibrates for backend in backends.values())
        notes += data_notes(given.sequences, available, calibrates * len(task.calibration(0, 1)))
        possible = dataclasses.replace(given, sequences=min(given.sequences, available))
        trials, pure = Trials(task, possible, rotation, placement.device), {}
        tally.add_work(len(backends), _CHECK_WORK)
        for spec, backend in backends.items():
            with tally.track(spec, 1.0) as progress:
                pure[spec] = trials.run(BackendMap.uniform(backend), progress)
        offers = {
            name: [Offer(t.nbytes[name], t.sensitivity[name] or 0.0, s) for s, t in pure.items()]
            for name in sizes
        }
        check_budget(budget, sum(min(own).nbytes for own in offers.values()), weights)
        chosen = {name: own.backend for name, own in allocate(offers, budget * weights).items()}
        mix = Mix(as_globs(chosen))
        with tally.track("the mix", _CHECK_WORK) as progress:
            mixed = BackendMap({glob: backends[spec] for glob, spec in mix.items()})
            checked = trials.run(mixed, progress, by_matrix=False)
    mix.path, mix.matrices = path, _matrices(pure, sizes, chosen)
    mix.summary = _summary(pure, checked, mix.matrices)
    mix.notes = notes + result_notes(mix, budget, model["pretrained"]) + needed_flags(given)
    write(mix)
    return mix


def _path(given: MixSettings) -> Path:
    if given.out:
        return Path(given.out).expanduser()
    digest = hashlib.sha256(ascii(dataclasses.astuple(given)).encode()).hexdigest()
    return RESULTS / f"mix-{slugify(Path(given.model).name)}-{digest[:8]}.json"


def _matrices(
    pure: Mapping[str, Trial], sizes: Mapping[str, int], chosen: Mapping[str, str]
) -> pd.DataFrame:
    rows = [
        (name, size, spec, trial.nbytes[name], trial.sensitivity[name], chosen[name] == spec)
        for spec, trial in pure.items()
        for name, size in sizes.items()
    ]
    columns = ["layer", "parameters", "backend", "bytes", "sensitivity", "chosen"]
    table = pd.DataFrame(rows, columns=columns).astype({"sensitivity": float})
    return table.sort_values("sensitivity", ascending=False, kind="stable", ignore_index=True)


def _summary(pure: Mapping[str, Trial], checked: Trial, matrices: pd.DataFrame) -> pd.DataFrame:
    def row(label: str, trial: Trial, own: pd.DataFrame) -> dict[str, Any]:
        weights = own["parameters"].sum()
        return {
            "backend": label,
            "engine": trial.engine,
            "bytes_per_weight": sum(trial.nbytes.values()) / weights,
            "share": own["parameters"][own["chosen"]].sum() / weights,
            "sensitivity": own["sensitivity"].sum(min_count=1),
            "kl": trial.kl,
        }

    rows = [row(spec, trial, matrices[matrices["backend"] == spec]) for spec, trial in pure.items()]
    return pd.DataFrame([*rows, row("mix", checked, matrices[matrices["chosen"]])])
