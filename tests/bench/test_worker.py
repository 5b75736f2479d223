"""One real worker, given only what the oldest supported environment has."""

import numpy as np
from support import hf_model

from qrotary_bench.bench.job import Entry, Job
from qrotary_bench.bench.process import Workers
from qrotary_bench.bench.settings import CompareSettings


def test_a_worker_trains_and_measures(tmp_path):
    hf_model().save_pretrained(tmp_path / "model")
    rows = (np.arange(16) + np.arange(40)[:, None]) % 20
    for name, part in (("train", rows[4:]), ("heldout", rows[:4])):
        part.astype("<i4").tofile(tmp_path / name)
    settings = CompareSettings(
        seq_len=16,
        steps=9,
        interval=3,
        device="cpu",
        timing_runs=1,
        active_precision="fp8",
        optimizer="adamw-fp8",
    )
    entry, phases = Entry("fp8", "msamp-fp8:scaling=delayed", False), []
    folders = {"model_folder": str(tmp_path / "model"), "data_folder": str(tmp_path)}
    job = Job(settings=settings, entry=entry, seed=0, lr=1e-2, **folders)
    result = Workers().run(job, None, lambda phase, fraction: phases.append(fraction))
    assert result["status"] == "ok", result.get("log")
    metrics = result["metrics"]
    assert metrics["export_loss"] < metrics["initial_loss"]
    assert metrics["optimizer_bytes_per_param"] <= 3.1
    assert metrics["peak_device_bytes"] == sum(result["memory"].values()) > 0
    assert phases == sorted(phases) and len(result["steps"]) == 9
