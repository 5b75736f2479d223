"""All that a run must keep to go on exactly, as the files of one checkpoint.

The schedule and the place in the data are functions of the step, so the progress holds both.
"""

import dataclasses
import json
from pathlib import Path

import torch
from safetensors import safe_open

from qrotary_bench.bench.learner import Learner
from qrotary_bench.bench.loop import Progress
from qrotary_bench.errors import NonFiniteError
from qrotary_bench.pretrained import exact_values, set_values
from qrotary_bench.rotary.rotation import Rotation
from qrotary_bench.workload.export import saved_buffers, shard_names
from qrotary_bench.workload.tensor_tree import load_tree, save_tensors, save_tree

# Small, because a shard is in memory beside all that training holds.
_SHARD_BYTES = 64 * 2**20


def write_snapshot(folder: Path, learner: Learner, rotation: Rotation, progress: Progress) -> None:
    """Copies, never links: a checkpoint shares no file with the disk masters."""
    model, device, names = learner.method.model, learner.device, rotation._named_parameters()
    generators = {"cpu": torch.get_rng_state()}
    if device.type == "cuda":
        generators["cuda"] = torch.cuda.get_rng_state(device)
    own = {"rotation": rotation.state_dict(), "generators": generators}
    save_tree({**own, "buffers": saved_buffers(model)}, _rank_file(folder, learner))
    if learner.ranks.rank:
        return
    for parameter, name in names.items():  # Or it would push the last good checkpoint out.
        if parameter.requires_grad and not parameter.isfinite().all():
            raise NonFiniteError(f"{name} is not finite. Lower --lr, or add --clip 1.")
    shards = shard_names({name: p for p, name in names.items()}, torch.float32, _SHARD_BYTES)
    for number, shard in enumerate(shards, 1):
        tensors = {name: exact_values(model, name) for name in shard}
        save_tensors(tensors, folder / f"masters-{number:05d}.safetensors", {"format": "pt"})
    held = learner.inner_optimizer.state
    save_tree(
        {name: held[p] for p, name in names.items() if p in held}, folder / "optimizer.safetensors"
    )
    (folder / "progress.json").write_text(json.dumps(dataclasses.asdict(progress)))


def read_snapshot(folder: Path, learner: Learner, rotation: Rotation) -> Progress:
    model, device = learner.method.model, learner.device
    for path in sorted(folder.glob("masters-*.safetensors")):
        with safe_open(path, framework="pt") as file:
            for name in list(file.keys()):
                set_values(model, name, file.get_tensor(name).clone())
    own = load_tree(_rank_file(folder, learner))
    for name, values in own["buffers"].items():
        model.get_buffer(name).copy_(values)
    rotation.load_state_dict(own["rotation"])
    # Not through load_state_dict, which would widen 8-bit moments to the weights' dtype.
    for name, held in load_tree(folder / "optimizer.safetensors").items():
        learner.inner_optimizer.state[model.get_parameter(name)] = {
            key: value.to(device) if torch.is_tensor(value) else value
            for key, value in held.items()
        }
    torch.set_rng_state(own["generators"]["cpu"])
    if device.type == "cuda" and "cuda" in own["generators"]:
        torch.cuda.set_rng_state(own["generators"]["cuda"], device)
    return Progress(**json.loads((folder / "progress.json").read_bytes()))


def _rank_file(folder: Path, learner: Learner) -> Path:
    return folder / f"rank-{learner.ranks.rank}.safetensors"
