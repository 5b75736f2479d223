"""What makes a rotation learn more in the same steps. Nothing here is timed.

    python tests/benchmarks/learning.py DATA lr=3e-4 lr=3e-4,ramp=3 method=lora,lr=5e-4

Each argument is one run of SmolLM2-135M, which prints how far the validation loss fell. `ramp`
raises the rate over a visit's first steps, `keep` gives a block its Adam moments back, `method`
names a baseline, and the rest go to `load_rotary`.
"""

import ast
import contextlib
import sys
import tempfile
from pathlib import Path

import torch

import qrotary_bench as qr
from qrotary_bench.bench.baselines import load_baseline
from qrotary_bench.bench.quality import evaluate
from qrotary_bench.bench.settings import StepSettings
from qrotary_bench.loss import NextTokenLoss
from qrotary_bench.workload.checkpoint import Checkpoint
from qrotary_bench.workload.data.corpus import Reader, write_splits
from qrotary_bench.workload.data.options import ReadOptions
from qrotary_bench.workload.model import ModelChoice
from qrotary_bench.workload.sequences import Sequences

MODEL, BATCH, LENGTH, HELD_OUT = "HuggingFaceTB/SmolLM2-135M", 2, 128, 16


def held_out_loss(model, batches):
    return evaluate(NextTokenLoss(model, None, True), batches, lambda: None).loss


def trained(training, lr, steps=40, ramp=1, keep=False, seed=0, method=None, **options):
    torch.manual_seed(seed)
    options = {"active_blocks": 3, "interval": 4, **options}
    if method:
        checkpoint = Checkpoint(ModelChoice.find(MODEL).folder)
        owner = load_baseline(method, checkpoint, StepSettings(device="cpu"))
        model = owner.model.train()
    else:
        model, owner = qr.load_rotary(MODEL, "dense", device="cpu", seed=seed, **options)
    loss, kept = NextTokenLoss(model, None, True), {}
    optimizer = torch.optim.AdamW(owner.parameters(), lr, weight_decay=0.0, fused=True)
    optimizer.register_step_post_hook(lambda *_: kept.update(optimizer.state if keep else {}))
    if not method:
        owner.attach(optimizer)
    for step in range(steps):
        batch = training.shuffled(seed, step * BATCH, BATCH)
        (loss.total(batch) / len(batch.targets)).backward()
        optimizer.state.update({p: state for p, state in kept.items() if p.requires_grad})
        optimizer.param_groups[0]["lr"] = lr * min(1, (step % options["interval"] + 1) / ramp)
        optimizer.step()
        optimizer.zero_grad()
    return model


def parsed(text):
    with contextlib.suppress(ValueError):
        return ast.literal_eval(text)
    return text


def main(data, *runs):
    with tempfile.TemporaryDirectory() as scratch:
        reader = Reader(data, ModelChoice.find(MODEL), LENGTH, ReadOptions())
        write_splits(Path(scratch), reader, None, None, HELD_OUT)
        # The validation split, so that what is chosen here is not chosen on the reported one.
        training, apart = (Sequences(Path(scratch) / n, LENGTH) for n in ("train", "validation"))
        batches = apart.in_order(4)
        before = held_out_loss(trained(training, 0.0, steps=0), batches)
        for run in runs:
            options = {k: parsed(v) for k, v in (pair.split("=") for pair in run.split(","))}
            after = held_out_loss(trained(training, **options), batches)
            print(f"{run}: {before:.3f} - {before - after:.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
