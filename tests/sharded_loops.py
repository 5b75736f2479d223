"""A user's own loop on a sharded model. The same script in one process is the oracle."""

import json
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from forked import ranks
from safetensors.torch import load_file
from support import hf_model, tokens

import qrotary_bench as qr
from qrotary_bench.rotary.rotation import driver_of

SEQUENCES = 12


def save_base(kind="llama", folder="base", **fields):
    """Save a model in which no size is a multiple of 3, of 4 or of a format's block."""
    sizes = {"num_hidden_layers": 4, "vocab_size": 67}
    sizes.update({} if kind == "gpt2" else {"intermediate_size": 50})
    torch.manual_seed(0)
    hf_model(kind, **{**sizes, **fields}).save_pretrained(folder)
    return folder


def on_ranks(count, *calls, machines=1):
    statuses, logs = zip(*ranks(*[calls] * count, machines=machines), strict=True)
    assert not any(statuses), "\n".join(logs)


def rank_and_world_size():
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def rank_batch(step, everyone=False):
    rank, count = (0, 1) if everyone else rank_and_world_size()
    return tokens(step, (SEQUENCES, 12)).chunk(count)[rank]


def load_run(backend="bnb-blockwise", base="base", device="cpu", checkpointing=False, **options):
    """Return (model, rotation, SGD). Adam would magnify the rounding of a gradient near zero."""
    options = {"interval": 2, "shard": rank_and_world_size()[1] > 1, **options}
    if "gptq" in str(backend):
        options["calibration"] = [rank_batch(100).to(device), rank_batch(101).to(device)]
    model, rotation = qr.load_rotary(base, backend, device=device, **options)
    if checkpointing == "offload":
        qr.checkpoint_blocks(model, offload_activations=True)
    elif checkpointing:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.SGD(rotation.parameters(), lr=0.5, momentum=0.9, weight_decay=0.01)
    rotation.attach(optimizer)
    return model, rotation, optimizer


def take_steps(model, rotation, optimizer, numbers, accumulate=1, autocast=None, norm=2):
    for step in numbers:
        for micro_step in range(accumulate):
            ids = rank_batch(step * accumulate + micro_step).to(model.device)
            with torch.autocast(model.device.type, autocast, enabled=bool(autocast)):
                loss = qr.next_token_loss(model, ids)
            (loss / accumulate).backward()
        qr.reduce_gradients(rotation, tokens=ids.numel())
        torch.nn.utils.clip_grad_norm_(rotation.parameters(), 0.1 if norm == 2 else 0.01, norm)
        optimizer.step()
        optimizer.zero_grad()


def fine_tune(out, options, shard_size=None):
    """Train across three rotations, or for `steps` steps, and save to `out`."""
    options = dict(options)
    loop = {key: options.pop(key) for key in ("accumulate", "autocast", "norm") if key in options}
    compiled = options.pop("compiled", False)
    steps = options.pop("steps", 3 * options.get("interval", 2) + 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, rotation, optimizer = load_run(**options)
    assert shard_size in (None, driver_of(rotation).rotary.shard_size)
    if compiled:
        torch.compiler.set_stance(force_backend=compiled)
        qr.compile_blocks(model)
    take_steps(model, rotation, optimizer, range(steps), **loop)
    if options.get("shard", True) or rank_and_world_size()[0] == 0:
        qr.save_rotary(model, out, dtype=model.dtype)


def distance(out, other, base="base"):
    """Return the distance between two fine-tunes, relative to the second's from the base model."""
    ours, theirs, start = (load_file(Path(f, "model.safetensors")) for f in (out, other, base))
    assert ours.keys() == theirs.keys() == start.keys()
    apart, moved = (
        torch.stack([(each[key].double() - theirs[key].double()).norm() for key in theirs]).norm()
        for each in (ours, start)
    )
    assert moved > 0.01
    return (apart / moved).item()


def mean_error(out, other):
    ours, theirs = (load_file(Path(folder, "model.safetensors")) for folder in (out, other))
    return torch.cat([(ours[key] - theirs[key]).flatten() for key in theirs]).abs().mean().item()


def init_group(backend="gloo"):
    dist.init_process_group(backend)


if __name__ == "__main__":  # Under torchrun: the group's backend, then a JSON list of cases.
    if sys.argv[1] != "ours":
        init_group(sys.argv[1])
    for number, case in enumerate(json.loads(sys.argv[2])):
        fine_tune(f"sharded{number}", case)
    dist.destroy_process_group()
