"""A run knows a task only through its interface, so one with no tokens trains and is measured."""

import copy
from typing import NamedTuple

import pytest
import torch
from support import Block
from torch import nn

from qrotary_bench.bench.job import Job
from qrotary_bench.bench.run import MeasuredRun
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.training.methods.registry import MethodSpec
from qrotary_bench.training.tasks.base import BatchScores
from qrotary_bench.training.tasks.spec import TaskSpec


class Points(NamedTuple):
    x: torch.Tensor
    tokens: int
    terms: int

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
        return BatchScores(self.each(batch).tolist(), [1] * batch.terms, [])

    def notes(self):
        return []


class Regression:
    """It is its own `weights`."""

    loss = SquaredError

    def __init__(self, precision, blocks):
        torch.manual_seed(0)
        self.weights, self._model = self, nn.Sequential(*(Block(8) for _ in range(blocks)))
        self.names = [name for name, _ in self._model.named_parameters()]
        self.skeleton = self.dense_model = lambda device: copy.deepcopy(self._model)
        self.close = self.prefetch = lambda *name: None

    def read(self, name):
        return self._model.get_parameter(name).detach().clone()

    def training_batch(self, seed, start, size):
        return points(1 + start, size)

    def held_out(self, split, size):
        return [points(0, size)]

    def largest_batch(self, size):
        return points(0, size)


@pytest.mark.parametrize("method", [MethodSpec("", "fp16", False), MethodSpec("", "full", True)])
def test_a_regression_is_trained_and_measured(method, tmp_path):
    settings = CompareSettings(
        device="cpu", compute_dtype="fp32", batch_size=64, steps=30, interval=5, timing_runs=1
    )
    task = TaskSpec(f"{__name__}:Regression", {"blocks": 3})
    job = Job(settings=settings, method=method, task=task, seed=0, lr=1e-2, scratch=str(tmp_path))
    run = MeasuredRun(Job.from_json(job.to_json()), {}, lambda *news: None)
    run.measure()
    metrics, before = run.metrics, SquaredError(Regression(None, 3).dense_model("cpu"))
    assert metrics["initial_loss"] == pytest.approx(
        before.total(points(0, 64)).item() / 64, rel=1e-3
    )
    assert metrics["export_loss"] < metrics["initial_loss"] / 2 and metrics["kl"] is None
    assert metrics["trained_fraction"] == 1 and metrics["peak_device_bytes"] > 0
