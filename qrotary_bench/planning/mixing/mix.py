"""Measuring each matrix under each format, choosing, and checking the choice on other text."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.files import slug
from qrotary_bench.machine.disk import scratch_folder, scratch_root
from qrotary_bench.options import build, shared_fields
from qrotary_bench.planning.mixing.allocation import Offer, allocate
from qrotary_bench.planning.mixing.notes import data_notes, needed_flags, result_notes
from qrotary_bench.planning.mixing.request import candidates, check_budget, least_bytes
from qrotary_bench.planning.mixing.result import Mix, as_globs, check_target, write
from qrotary_bench.planning.mixing.settings import MixSettings
from qrotary_bench.planning.mixing.trials import Trial, Trials
from qrotary_bench.progress import ProgressListener, Silent, Tally
from qrotary_bench.reports.results_folder import RESULTS
from qrotary_bench.rotary.plan.parameters import make_plan
from qrotary_bench.training.defaults import placed
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.training.tasks.registry import task_inputs

_CHECK_WORK = 0.3  # Of one format's trial, for the progress.


def mix_backends(model: Any = None, **options: Any) -> Mix:
    """Choose a backend for each matrix within `bytes_per_weight`, and write that to `out`.

    The arguments are the flags of `qrotary-bench mix`, with underscores. Returns the
    `{glob: backend}` that the file holds, with its `path`, `summary`, `matrices` and `notes`.
    """
    return run_mix(build(MixSettings, {**options, "model": model}), Silent())


def run_mix(given: MixSettings, listener: ProgressListener) -> Mix:
    settings, placement = placed(RunSettings(**shared_fields(given, RunSettings), master="none"))
    backends, budget = candidates(given, settings, placement.device, listener.say)
    source, rotation, tally = task_inputs(settings), settings.rotation(), Tally(listener)
    sizes = {name: p.numel() for p, name in make_plan(source.skeleton, rotation).packed.items()}
    weights = sum(sizes.values())
    check_budget(budget, least_bytes(backends, source.skeleton, rotation, placement), weights)
    check_target(path := _path(given))
    root = Path(given.master_dir).expanduser() if given.master_dir else scratch_root()
    with scratch_folder(root) as scratch:
        data, model = source.write_data(scratch, given.sequences, None), source.write_model(scratch)
        for line in (notes := source.describe(data).splitlines()):
            listener.say(line)
        task, available = source.spec(scratch).open(placement.precision), data["sequences"]["train"]
        calibrates = any(backend.calibrates for backend in backends.values())
        notes += data_notes(given.sequences, available, calibrates * len(task.calibration(0, 1)))
        possible = dataclasses.replace(given, sequences=min(given.sequences, available))
        trials, pure = Trials(task, possible, rotation, placement.device), {}
        tally.expect(len(backends), _CHECK_WORK)
        for spec, backend in backends.items():
            with tally.part(spec, 1.0) as progress:
                pure[spec] = trials.run(BackendMap.uniform(backend), progress)
        offers = {
            name: [Offer(t.nbytes[name], t.sensitivity[name] or 0.0, s) for s, t in pure.items()]
            for name in sizes
        }
        check_budget(budget, sum(min(own).nbytes for own in offers.values()), weights)
        chosen = {name: own.backend for name, own in allocate(offers, budget * weights).items()}
        mix = Mix(as_globs(chosen))
        with tally.part("the mix", _CHECK_WORK) as progress:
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
    return RESULTS / f"mix-{slug(Path(given.model).name)}-{digest[:8]}.json"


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
