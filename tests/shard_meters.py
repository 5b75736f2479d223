"""What each rank of a sharded run holds and sends, and what FSDP2 sends. Each writes JSON."""

import gc
import json
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from forked import ranks
from torch.utils._python_dispatch import TorchDispatchMode

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.machine.distributed import init_distributed
from qrotary_bench.memory import AllocationLog, leaves, storage_bytes, worst_case_batches
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.models.empty import build_empty_model
from qrotary_bench.rotary.discovery import find_blocks
from qrotary_bench.training.inputs import prepare, resolve_placement, resolve_rotation
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.run import TrainingRun
from qrotary_bench.training.settings import RunSettings

# For each collective: which argument is the whole tensor, and how often that goes to each other
# rank. It is the least that any algorithm sends. gloo's own reduce-scatter sends twice that.
_WHOLE = {
    "barrier": (0, 0),
    "broadcast_": (0, 1),
    "reduce_": (0, 1),
    "scatter_": (0, None),  # None: the argument is one rank's part, and the whole goes once.
    "all_gather_into_tensor": (0, None),
    "wait_tensor": (0, 0),
    "_wrap_tensor_autograd": (0, 0),
    "allreduce_": (0, 2),
    "allgather_": (0, 1),
    "_allgather_base_": (0, 1),
    "_reduce_scatter_base_": (1, 1),
}


class Collectives(TorchDispatchMode):
    """Counts the bytes `sent`, as a mean over the ranks. An unlisted collective is an error."""

    def __init__(self):
        super().__init__()
        self.sent, self.calls = 0.0, []

    def sizes(self, collective):
        return [nbytes for name, nbytes in self.calls if name == collective]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "c10d" in func.namespace:
            name, count = func.__name__.partition(".")[0], dist.get_world_size()
            place, times = _WHOLE[name]
            times = count if times is None else times
            nbytes = sum(tensor.nbytes for tensor in leaves(args[place]))
            self.sent += times * nbytes * (count - 1) / count
            self.calls.append((name, nbytes))
        return func(*args, **(kwargs or {}))


def following_resizes(log):
    """Log the resizing of a storage, by which FSDP2 frees and refills a block. No operator does."""
    original = torch.UntypedStorage.resize_

    def resize(storage, nbytes):
        original(storage, nbytes)
        if storage._cdata in log._live:
            log._release(storage._cdata)
        log._add(storage)

    return mock.patch.object(torch.UntypedStorage, "resize_", resize)


def measured(count, function, *arguments):
    """Call `function` on `count` ranks, and return each one's result."""
    with tempfile.TemporaryDirectory() as folder:
        for status, log in ranks(*[[(_report, folder, function, *arguments)]] * count):
            assert status == 0, log
        return [json.loads(Path(folder, str(rank)).read_text()) for rank in range(count)]


def _report(folder, function, *arguments):
    rank = init_distributed(torch.device("cpu")).rank
    Path(folder, str(rank)).write_text(json.dumps(function(*arguments)))


def whole_passes(cases):
    return [whole_pass(**case) for case in cases]


def whole_pass(backend, **options):
    """Measure a pass of `train --shard`, with two real steps in each active period."""
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        settings = RunSettings(interval=2, steps=1, device="cpu", **options)
        inputs = prepare(*resolve_placement(settings), Path(folder))
        settings, placement = inputs.settings, inputs.placement
        task, method = inputs.task.open(placement.precision), RunSpec.parse(backend)
        update = UpdateSettings(optimizer=settings.optimizer, lr=1e-4)
        run = TrainingRun(
            task,
            method,
            settings,
            placement,
            update,
            0,
            init_distributed(placement.device),
            dist.get_world_size(),
        )
        batches = worst_case_batches(task, settings.batch_size, 1) * settings.grad_accum
        steps, log = 2 * len(list(inputs.schedule.positions())), AllocationLog(placement.device)
        log.add_existing()
        driver, rotations = run.method.driver, []

        def advance(driver):
            before = collectives.sent
            driver.advance()
            rotations.append(collectives.sent - before)

        driver.end_active_period = advance
        with log, following_resizes(log), Collectives() as collectives:
            for _ in range(steps):
                run.step.take(batches)
        run.method.freeze_all()
        packed = [w.codes.flat for w in run.method.rotary.weights.values() if w.codes]
        packed += run.method.frozen_tensors()[0]
        return {
            "peak": sum(log.peak().values()),
            "sent": (collectives.sent - sum(rotations)) / steps,
            "sent in a rotation": statistics.fmean(rotations or [0]),
            "packed": storage_bytes(packed, placement.device),
            "masters": run.method.master_bytes(),
        }


def fsdp2_step(model, trains=None):
    """Return the bytes that FSDP2 sends in a step, sharded by block in bf16 as in torch's tutorial.

    It trains every weight, unless `trains` is `lora` or the indices of some blocks. Then what lies
    outside the blocks is frozen and whole on each rank, as ours is.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from transformers import AutoConfig, AutoModelForCausalLM

    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    config, policy = AutoConfig.from_pretrained(model), MixedPrecisionPolicy(torch.bfloat16)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    blocks = list(find_blocks(model).values())
    outside = {*model.parameters()} - {p for block in blocks for p in block.parameters()}
    if trains == "lora":
        import peft

        peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules="all-linear"), model)
    elif trains:
        model.requires_grad_(False)
        for index in trains:
            blocks[index].requires_grad_(True)
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=policy)
    fully_shard(model, mesh=mesh, mp_policy=policy, ignored_params=outside if trains else None)
    ids = torch.arange(1, 5).view(1, 4)
    with Collectives() as collectives:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
    return collectives.sent


def fsdp2_rotating(model):
    """Return the mean of `fsdp2_step` over the active sets of a default pass."""
    config = ModelChoice.find(model, False, weights=False).config
    _, schedule = resolve_rotation(RunSettings(), build_empty_model(config))
    return statistics.fmean(fsdp2_step(model, each.active) for each in schedule.positions())
