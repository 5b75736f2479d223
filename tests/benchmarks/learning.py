"""What makes a rotation learn more in the same steps. Nothing here is timed.

    python tests/benchmarks/learning.py DATA lr=3e-4 lr=3e-4,ramp=3 method=lora,lr=5e-4

Each argument is one run of SmolLM2-135M, which prints how far the validation loss fell. `ramp`
raises the learning rate over the first steps of each active period, `keep` gives a block its Adam
moments back, and `method` names a baseline. The rest are options of `compare`, with no LoRA or
clipping unless they are named.
"""

import ast
import contextlib
import dataclasses
import sys
import tempfile
from pathlib import Path

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.machine.devices import FP32
from qrotary_bench.options import build_settings
from qrotary_bench.training.inputs import prepare, resolve_placement
from qrotary_bench.training.loop import History
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.run import TrainingRun
from qrotary_bench.training.settings import RunSettings

MODEL = "HuggingFaceTB/SmolLM2-135M"
DEFAULTS = {"model": MODEL, "device": "cpu", "steps": 40, "active_blocks": 3, "interval": 4}
DEFAULTS |= {"seq_len": 128, "clip": 0}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RampedUpdate(UpdateSettings):
    ramp: int
    interval: int

    def lr_at(self, steps_done):
        return super().lr_at(steps_done) * min(1, (steps_done % self.interval + 1) / self.ramp)


def keep_moments(step):
    state, kept = step.inner_optimizer.state, {}

    def mark(phase):
        if phase == "update":
            state.update({p: moments for p, moments in kept.items() if p.requires_grad})
        elif phase == "rotation":
            kept.update(state)

    step.loss.mark = mark


def losses(data, lr, ramp=1, keep=False, seed=0, method=None, **options):
    """Return the validation loss before and after, so that held-out data chooses nothing."""
    settings = build_settings(
        RunSettings, {**DEFAULTS, "data": data, "eval_sequences": 16, **options}
    )
    with tempfile.TemporaryDirectory() as scratch:
        inputs = prepare(*resolve_placement(settings), Path(scratch))
        usual = dataclasses.asdict(UpdateSettings.of(inputs.settings, lr))
        update = RampedUpdate(**usual, ramp=ramp, interval=settings.interval)
        spec = RunSpec.parse(method or "dense", is_baseline=bool(method))
        run = TrainingRun(
            inputs.task.open(FP32), spec, inputs.settings, inputs.placement, update, seed
        )
        if keep:
            keep_moments(run.step)
        before = run.evaluate(split="validation").loss
        for _ in run.train(History()):
            pass
        return before, run.evaluate(split="validation").loss


def parsed(text):
    with contextlib.suppress(ValueError):
        return ast.literal_eval(text)
    return text


def main(data, *runs):
    for run in runs:
        options = {k: parsed(v) for k, v in (pair.split("=") for pair in run.split(","))}
        before, after = losses(data, **options)
        print(f"{run}: {before:.3f} - {before - after:.4f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
