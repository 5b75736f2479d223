"""The allocation log and `StepMeter`."""

import pytest
import torch
from torch.profiler import profile

from qrotary_bench.memory import AllocationLog, StepMeter


def test_hessians_are_not_counted_as_activations(start):
    sizes = {}
    for name in ("gptq-int4", "bnb-nf4"):
        run = start(name, interval=3)
        with AllocationLog(torch.device("cpu")) as log:
            StepMeter(run.training.step, log).run_steps(run.largest_batches, 1, lambda: None)
        kept = [log.allocation(tensor) for tensor in run.training.method.calibration_tensors()]
        sizes[name] = sum(item.nbytes for item in kept if item.component == "other")
    config = run.training.task.weights.config
    squares = 6 * config.hidden_size**2 + config.intermediate_size**2
    assert sizes == {"gptq-int4": 4 * squares, "bnb-nf4": 0}


@pytest.mark.parametrize("name", ["bnb-blockwise", "bnb-nf4", "int8"])
def test_the_log_agrees_with_the_allocator(start, name):
    """torch's profiler gets its events from the allocator itself."""
    peaks = []
    for watcher in (AllocationLog(torch.device("cpu")), profile(profile_memory=True)):
        run = start(name, order="ascending", batch_size=32, interval=2)
        with watcher:
            for _ in range(2):
                run.training.step.take(run.largest_batches)
        if isinstance(watcher, AllocationLog):
            peaks.append(sum(watcher.peak().values()))
        else:
            events = [e for e in watcher.profiler.kineto_results.events() if e.name() == "[memory]"]
            changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
            peaks.append(changes.cumsum(0).max().item())
    assert peaks[0] == pytest.approx(peaks[1], rel=0.03)
