"""Runs of the harness in the test's own process."""

import dataclasses

from qrotary_bench.bench.defaults import with_device
from qrotary_bench.bench.job import Entry, Job
from qrotary_bench.bench.options import build
from qrotary_bench.bench.run import Run
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.bench.workspace import prepare


def run_maker(folder, device, model="tiny"):
    """Builds a `Run`, with any settings changed."""
    (folder / "rows.csv").write_text(
        "prompt,answer\n" + "".join(f"{n}+{n},{'#' * (n % 9)}{2 * n}\n" for n in range(200))
    )
    options = {
        "model": model,
        "data": folder / "rows.csv",
        "seq_len": 24,
        "steps": 8,
        "device": device,
    }
    options.update(timing_runs=1, eval_sequences=5)
    workspace = prepare(with_device(build(CompareSettings, options)), folder)

    def make(spec="dense", baseline=False, lr=1e-3, model=workspace.model_folder, **changes):
        settings, entry = (
            dataclasses.replace(workspace.settings, **changes),
            Entry(spec, spec, baseline),
        )
        job = Job(
            settings=settings,
            entry=entry,
            seed=0,
            lr=lr,
            model_folder=str(model),
            data_folder=str(folder),
        )
        return Run(job, {}, lambda *news: None)

    return make


def measured(run):
    run.measure()
    return run.result
