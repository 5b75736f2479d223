"""One real worker, given only what the oldest supported environment has."""

import numpy as np
from support import hf_model

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.bench.job import Job, Supervisor
from qrotary_bench.bench.launcher import Launcher
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.data.corpus import write_rows
from qrotary_bench.training.tasks.causal_lm import task_spec


def test_a_worker_trains_and_measures(tmp_path):
    hf_model().save_pretrained(tmp_path / "model")
    rows = (np.arange(16) + np.arange(40)[:, None]) % 20
    for name, part in (("train", rows[4:]), ("heldout", rows[:4])):
        write_rows(tmp_path / name, (row.tobytes() for row in part.astype("<i4")))
    settings = CompareSettings(
        seq_len=16,
        steps=9,
        interval=3,
        device="cpu",
        compute_dtype="fp32",
        timing_runs=1,
        active_precision="fp8",
        optimizer="adamw-fp8",
    )
    spec, phases = RunSpec.parse("msamp-fp8:scaling=delayed"), []
    task = task_spec(tmp_path / "model", tmp_path, 16)
    job = Job(settings=settings, spec=spec, task=task, seed=0, lr=1e-2, scratch=str(tmp_path))
    supervisor = Supervisor()
    supervisor.progress = lambda phase, fraction: phases.append(fraction)
    result = Launcher().run(job, None, supervisor)
    assert result["status"] == "ok", result.get("log")
    metrics = result["metrics"]
    assert metrics["export_loss"] < metrics["initial_loss"]
    assert metrics["optimizer_bytes_per_param"] <= 3.1
    assert metrics["peak_device_bytes"] == sum(result["memory"].values()) > 0
    assert phases == sorted(phases) and len(result["steps"]) == 9
