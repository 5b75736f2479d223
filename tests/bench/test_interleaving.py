"""Interleaved timing, and what happens to runs that cannot be interleaved."""

import itertools
import threading
import time

import pytest

import qrotary_bench as qr
from qrotary_bench.bench import scheduling
from qrotary_bench.bench.launcher import Launcher
from qrotary_bench.reports.records import read_records

pytestmark = pytest.mark.usefixtures("forked_workers")
QUICK = {"model": "tiny", "steps": 4, "seq_len": 16, "eval_sequences": 2, "device": "cpu"}


def test_one_run_works_at_a_time_and_none_gets_a_round_ahead():
    group, working, log = scheduling.Interleaver(3), threading.Lock(), []

    def run(number, rounds):
        for round in range(1, rounds + 1):
            group.wait(number, scheduling.TRAINING, round)
            log.append((round, number, working.acquire(blocking=False)))
            time.sleep(0.001)
            working.release()
        group.leave(number)

    threads = [threading.Thread(target=run, args=pair) for pair in enumerate([12, 3, 12])]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(30)
    rounds, _, alone = zip(*log, strict=True)
    assert len(log) == 27 and list(rounds) == sorted(rounds) and all(alone)
    assert len({next(entries)[1] for _, entries in itertools.groupby(log, lambda e: e[0])}) > 1


def test_interleaving_changes_no_result_and_a_short_run_is_timed_again(tmp_path, monkeypatch):
    monkeypatch.setattr(scheduling, "_MAX_REPEATS", 2)
    monkeypatch.setattr(scheduling, "_TIMING_SECONDS", 1e6)
    together = qr.compare(backends="msamp-fp8", out=tmp_path / "a", **QUICK).summary
    monkeypatch.setattr(scheduling, "available_host_bytes", lambda: 2**30)
    apart = qr.compare(backends="msamp-fp8", out=tmp_path / "b", timing_runs=1, **QUICK).summary
    same = ["export_loss", "loss_delta_low", "kl", "gradient_error", "peak_device_bytes"]
    assert together[same].equals(apart[same])
    first, second = read_records(tmp_path / "a")
    assert (
        first.turns == second.turns and first.original["timings"] == second.original["timings"] == 3
    )
    assert not first.probe_seconds and together["speed_ratio_low"].notna().all()
    seconds = sum(step.seconds for step in first.steps)
    assert together["tokens_per_s"][0] == pytest.approx(4 * 2 * 16 / seconds)
    assert not any(record.turns for record in read_records(tmp_path / "b"))


def test_a_run_that_lacks_memory_while_interleaved_is_repeated_alone(tmp_path, monkeypatch):
    original = Launcher.run

    def run(launcher, job, *rest):
        crowded = job.interleaved and job.spec.label == "fp16"
        return {"status": "oom", "detail": "Full."} if crowded else original(launcher, job, *rest)

    monkeypatch.setattr(Launcher, "run", run)
    row = qr.compare(backends="fp16", out=tmp_path, timing_runs=1, **QUICK).summary.iloc[1]
    assert row["status"] == "ok" and "interleaved" in row["detail"]
