"""What each rank of a sharded run holds and sends, and what FSDP2 sends. Each writes JSON."""

import gc
import json
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from forked import ranks
from torch.utils._python_dispatch import TorchDispatchMode

from qrotary_bench.machine.processes.joining import join
from qrotary_bench.memory.allocations import AllocationLog, leaves, storage_bytes
from qrotary_bench.memory.peak import full_batches
from qrotary_bench.training.defaults import placed
from qrotary_bench.training.inputs import prepare
from qrotary_bench.training.methods.registry import MethodSpec
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.run import TrainingRun
from qrotary_bench.training.settings import RunSettings

# For each collective: which argument is the whole tensor, and how often that goes to each other
# rank. It is the least that any algorithm sends. gloo's own reduce-scatter sends twice that.
_WHOLE = {
    "barrier": (0, 0),
    "broadcast_": (0, 1),
    "reduce_": (0, 1),
    "allreduce_": (0, 2),
    "allgather_": (0, 1),
    "_allgather_base_": (0, 1),
    "_reduce_scatter_base_": (1, 1),
}


class Collectives(TorchDispatchMode):
    """`sent` is the mean over the ranks. A collective that is not listed is an error."""

    def __init__(self):
        super().__init__()
        self.sent, self.calls = 0.0, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace:
            name, count = func.__name__.partition(".")[0], dist.get_world_size()
            place, times = _WHOLE[name]
            nbytes = sum(tensor.nbytes for tensor in leaves(args[place]))
            self.sent += times * nbytes * (count - 1) / count
            self.calls.append((name, nbytes))
        return func(*args, **(kwargs or {}))


def measured(count, function, *arguments):
    """Each rank's figures."""
    with tempfile.TemporaryDirectory() as folder:
        for status, log in ranks(*[[(_report, folder, function, *arguments)]] * count):
            assert status == 0, log
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(count)]


def _report(folder, function, *arguments):
    rank = join(torch.device("cpu")).rank
    Path(folder, str(rank)).write_text(json.dumps(function(*arguments)))


def whole_passes(cases):
    return [whole_pass(**case) for case in cases]


def whole_pass(backend, **options):
    """Real steps of `train --shard` at every position, two at each, and the rotations between."""
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        settings = RunSettings(interval=2, steps=1, device="cpu", **options)
        inputs = prepare(*placed(settings), Path(folder))
        settings, placement = inputs.settings, inputs.placement
        task, method = inputs.task.open(placement.precision), MethodSpec(backend, backend, False)
        update = UpdateSettings(optimizer=settings.optimizer, lr=1e-4)
        run = TrainingRun(
            task, method, settings, placement, update, 0, join(placement.device), True
        )
        batches = full_batches(task, settings.batch_size, 1) * settings.grad_accum
        steps, log = 2 * len(list(inputs.schedule.positions())), AllocationLog(placement.device)
        log.add_existing()
        with log, Collectives() as collectives:
            for _ in range(steps):
                run.step.take(batches)
        run.method.freeze_all()
        return {
            "peak": sum(log.peak().values()),
            "sent": collectives.sent / steps,
            "packed": storage_bytes(run.method.frozen_tensors()[0], placement.device),
            "masters": run.method.master_bytes(),
        }


def fsdp2_step(model):
    """As torch's tutorial sets it up: each block and then the root, all of it sent in bf16."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from transformers import AutoConfig, AutoModelForCausalLM

    from qrotary_bench.rotary.plan.discovery import find_blocks

    config, mesh = (
        AutoConfig.from_pretrained(model),
        init_device_mesh("cpu", (dist.get_world_size(),)),
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for module in (*find_blocks(model).values(), model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    ids = torch.arange(1, 5).view(1, 4)
    with Collectives() as collectives:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return collectives.sent
