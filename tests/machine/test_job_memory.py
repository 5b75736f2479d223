import psutil
import pytest

from qrotary_bench.machine.host import available_host_bytes


@pytest.mark.parametrize("name", ["MEM_PER_NODE", "MEM_PER_CPU"])
def test_a_slurm_job_has_only_the_memory_that_it_was_granted(monkeypatch, name):
    mebibytes = psutil.Process().memory_info().rss // 2**20 + 200
    monkeypatch.delenv("SLURM_MEM_PER_NODE", raising=False)
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    monkeypatch.setenv(f"SLURM_{name}", str(mebibytes // (2 if name == "MEM_PER_CPU" else 1)))
    assert available_host_bytes() / 2**20 == pytest.approx(200, abs=10)
