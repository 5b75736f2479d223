import pytest
from custom_tasks import in_this_process


@pytest.fixture
def no_plots(monkeypatch):
    monkeypatch.setattr("qrotary_bench.reports.plots.make_plots", lambda rows: [])


@pytest.fixture
def quick_runs(monkeypatch, no_plots):
    monkeypatch.setattr("qrotary_bench.bench.launcher.Launcher.run", in_this_process)
