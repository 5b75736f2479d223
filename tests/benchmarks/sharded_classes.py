"""Each of transformers' causal language models on two gloo ranks, sharded against unsharded.

Usage: torchrun --nproc-per-node 2 sharded_classes.py [MODEL_TYPE...]
It fails if the weights differ after three rotations, or if sharding ends in a traceback.
"""

import collections
import gc
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import qrotary_bench as qr

sys.path.insert(0, str(Path(__file__).parents[1]))
import model_sweep


def trained(folder, shard, checkpointing):
    model, rotation = qr.load_rotary(folder, "fp16", shard=shard, interval=1, device="cpu")
    if checkpointing and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.SGD(rotation.parameters(), lr=0.1)
    rotation.attach(optimizer)
    for step in range(3):
        torch.manual_seed(2 * step + dist.get_rank())
        qr.next_token_loss(model, torch.randint(3, 120, (2, 16))).backward()
        qr.reduce_gradients(rotation)
        optimizer.step()
        optimizer.zero_grad()
    state = model.state_dict()
    return {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in state.items()}


def outcome(kind, folder, checkpointing):
    try:
        model_sweep.tiny_model(kind).save_pretrained(folder)  # Rank 0 alone writes.
        dist.barrier()
        whole = trained(folder, False, checkpointing)
    except Exception:
        return "not tried"
    try:
        own = trained(folder, True, checkpointing)
    except qr.InputError:
        return "refused"
    own = {name: values.view(whole[name].shape) for name, values in own.items()}  # For scalars.
    torch.testing.assert_close(own, whole, atol=1e-6, rtol=0)
    return "the same"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo")
    found = collections.defaultdict(list)
    for kind in sys.argv[1:] or model_sweep.KINDS:
        for checkpointing in (False, True):
            with tempfile.TemporaryDirectory() as own:
                dist.broadcast_object_list(first := [own])
                found[checkpointing, outcome(kind, first[0], checkpointing)].append(kind)
                dist.barrier()
        gc.collect()
        gc.freeze()
    for (checkpointing, result), kinds in sorted(found.items()) if not dist.get_rank() else ():
        print(f"{checkpointing=}, {result}: {len(kinds)}", *kinds * (len(kinds) < 20))
    dist.destroy_process_group()
