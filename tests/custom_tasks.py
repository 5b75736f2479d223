"""A small custom task, and the ways to run one."""

import torch
import torch.nn.functional as F
from support import Block
from torch import nn

import qrotary_bench as qr
from qrotary_bench.bench import worker
from qrotary_bench.bench.job import Job

QUICK = {"device": "cpu", "steps": 6, "lr": 1e-2, "timing_runs": 1, "no_turns": True}


class Classifier(nn.Module):
    """Its head is no linear layer, and it keeps statistics."""

    def __init__(self, blocks=3):
        super().__init__()
        self.stem = nn.Linear(4, 64).requires_grad_(False)
        self.blocks = nn.Sequential(*(Block(64) for _ in range(blocks)))
        self.blocks[0].norm.requires_grad_(False)
        self.norm, self.head = nn.BatchNorm1d(64), nn.Parameter(torch.randn(64, 2) / 8)

    def forward(self, x):
        return self.norm(self.blocks(self.stem(x))) @ self.head


def batches(*sizes):
    return [{"x": (x := torch.randn(size, 4)), "y": (x[:, 0] > 0).long()} for size in sizes]


def loss(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def accuracy(model, batch):
    return (model(batch["x"]).argmax(1) == batch["y"]).float().mean()


def task(seed, **changes):
    parts = {"train": batches(16, 9, 12, 16), "heldout": batches(20, 3, *[7] * (1 + seed))}
    parts.update(model=Classifier(), loss=loss, metrics={"accuracy": accuracy})
    return qr.Task(**{**parts, **changes})


def in_this_process(launcher, job, python, supervisor):
    """Replace `Launcher.run` in tests that do not need a worker process."""
    return worker._run_job(Job.from_json(job.to_json()), supervisor)
