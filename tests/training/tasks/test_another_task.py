"""A run knows a task only through its interface, so one with no tokens trains and is measured."""

import copy
from typing import NamedTuple

import pytest
import torch
from support import Block
from torch import nn

import qrotary_bench as qr
from qrotary_bench.bench.job import Job
from qrotary_bench.bench.run import MeasuredRun
from qrotary_bench.training.spec import TaskSpec
from qrotary_bench.training.tasks.base import BatchScores


class Points(NamedTuple):
    x: torch.Tensor
    tokens: int
    num_loss_terms: int
    padding: None = None

    def to(self, device):
        return self


def points(seed, size):
    return Points(torch.randn(size, 8, generator=torch.Generator().manual_seed(seed)), size, size)


class SquaredError:
    def __init__(self, model):
        self.model, self.mark = model, lambda phase: None

    def each(self, batch):
        return (self.model(batch.x) - batch.x.sin()).square().sum(1)

    def total(self, batch):
        self.mark("forward")
        return self.each(batch).sum()

    def scores(self, batch, reference=None):
        return BatchScores(self.each(batch).tolist(), [1] * batch.num_loss_terms, [])

    def notes(self):
        return []


class Regression:
    """A task that is also its own `Weights`."""

    loss, has_kl = SquaredError, False

    def __init__(self, precision, blocks):
        torch.manual_seed(0)
        self.weights, self._model = self, nn.Sequential(*(Block(8) for _ in range(blocks)))
        self.names = [name for name, _ in self._model.named_parameters()]
        self.empty_model = self.dense_model = lambda device: copy.deepcopy(self._model)
        self.reference_model = self.empty_model
        self.close = self.prefetch = lambda *name: None

    def read(self, name):
        return self._model.get_parameter(name).detach().clone()

    def training_batch(self, seed, start, size):
        return points(1 + start, size)

    def held_out(self, split, size):
        return [points(0, size)]

    def largest_batch(self, size):
        return points(0, size)

    def smallest_batch(self):
        return points(0, 1)

    def calibration(self, seed, size):
        return []


class RegressionInputs:
    def __init__(self, settings, *earlier):
        self.empty_model = Regression(None, 3).empty_model("cpu")

    def write_data(self, folder, wanted, earlier):
        sequences = {"train": wanted, "heldout": 64, "validation": 0}
        return {"source": "random points", "digest": "0", "sequences": sequences}

    def write_model(self, folder):
        return {"digest": "0", "parameters": 888, "pretrained": True}

    def describe(self, data):
        return "Random points."

    def spec(self, folder, seed):
        return TaskSpec(f"{__name__}:Regression", {"blocks": 3})


def in_this_process(launcher, job, python, supervisor):
    result = {"status": "ok", "detail": ""}
    MeasuredRun(Job.from_json(job.to_json()), result, supervisor).measure()
    return result


def test_a_regression_is_compared_from_the_options_to_the_report(tmp_path, monkeypatch):
    monkeypatch.setattr("qrotary_bench.bench.preparation.CausalLmInputs", RegressionInputs)
    monkeypatch.setattr("qrotary_bench.bench.launcher.Launcher.run", in_this_process)
    options = {"device": "cpu", "batch_size": 64, "steps": 30, "lr": 1e-2, "timing_runs": 1}
    options.update(seq_len=2, adapter_rank=0)
    configurations = {"backends": ["fp16"], "baselines": ["full"], "no_turns": True}
    summary = (report := qr.compare(out=tmp_path, **configurations, **options)).summary
    assert report.layers.query("backend == 'fp16'")["sensitivity"].gt(0).all()
    before = SquaredError(Regression(None, 3).dense_model("cpu")).total(points(0, 64)).item() / 64
    assert list(summary["initial_loss"]) == pytest.approx([before] * 3, rel=1e-3)
    assert (summary["export_loss"] < before / 2).all() and summary["kl"].isna().all()
    assert (summary["trained_fraction"] == 1).all() and (summary["peak_device_bytes"] > 0).all()
    assert 0 < summary["gradient_error"][1] < 0.01
    assert "random points" in (tmp_path / "report.html").read_text()
