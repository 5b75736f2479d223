"""All that a run must keep to go on exactly, as the files of one checkpoint.

The schedule and the place in the data are functions of the step, so the history holds both.
"""

import contextlib
import dataclasses
import json
from pathlib import Path

import torch
from safetensors import safe_open

from qrotary_bench.errors import NonFiniteError
from qrotary_bench.machine.generators import generator_states, restore_generators
from qrotary_bench.machine.loss_scale import LossScale
from qrotary_bench.models.export import saved_buffers, shard_names
from qrotary_bench.models.files.tensor_tree import copied, mapped_tree, save_tensors, save_tree
from qrotary_bench.models.files.weight_files import SourceChangedError
from qrotary_bench.rotary.driver import RotationDriver
from qrotary_bench.rotary.sharding.states import regrouped
from qrotary_bench.training.loop import History
from qrotary_bench.training.step import TrainingStep

# Small, because a shard is in memory beside all that training holds.
_SHARD_BYTES = 64 * 2**20


def write_snapshot(
    folder: Path,
    step: TrainingStep,
    driver: RotationDriver,
    history: History,
    inherited: list[str],
    rank: int,
) -> None:
    """Copies, never links: a checkpoint shares no file with the disk masters.

    `inherited` is as `read_snapshot` gives it. A rank that saves alone does so as `rank` 0.
    """
    rotary = driver.rotary
    own = {"rotation": driver.state(), "generators": generator_states(step.device)}
    if step.scale:
        own["loss_scale"] = dataclasses.asdict(step.scale)
    save_tree({**own, "buffers": saved_buffers(rotary.model)}, _rank_file(folder, rank))
    if rank == 0:
        (folder / "progress.json").write_text(json.dumps(dataclasses.asdict(history)))
    elif not rotary.shard:
        return
    part = f"-rank-{rank}" if rotary.shard else ""
    trained = {**rotary.trained(), **{n: rotary.model.get_parameter(n) for n in inherited}}
    trained = {name: p for name, p in trained.items() if rotary.writer(p) == rank}
    for name, parameter in trained.items():  # Or it would push the last good checkpoint out.
        if parameter.requires_grad and not parameter.isfinite().all():
            raise NonFiniteError(f"{name} is not finite. Lower --lr, or add --clip 1.")
    sizes = {name: 4 * parameter.numel() for name, parameter in trained.items()}
    for number, shard in enumerate(shard_names(sizes, _SHARD_BYTES), 1):
        tensors = {}
        for name in shard:
            # It has not trained then, and resuming needs the original model anyway.
            with contextlib.suppress(SourceChangedError):
                tensors[name] = rotary.exact(trained[name])
        save_tensors(tensors, folder / f"masters{part}-{number:05d}.safetensors", {"format": "pt"})
    held = step.inner_optimizer.state
    save_tree(
        {name: held[p] for name, p in trained.items() if p in held},
        folder / f"optimizer{part}.safetensors",
    )


def read_snapshot(
    folder: Path, step: TrainingStep, driver: RotationDriver
) -> tuple[History, list[str]]:
    """With the names of weights that an earlier release trained, and this one does not.

    Any number of ranks may have written it, sharded or not. This rank reads only its own share.
    """
    rotary, trained, device = driver.rotary, driver.rotary.trained(), step.device
    inherited = []
    for path in sorted(folder.glob("masters-*.safetensors")):
        with safe_open(path, framework="pt") as file:
            for name in list(file.keys()):
                inherited += [name] * (name not in trained)
                if rotary.keeps(parameter := rotary.model.get_parameter(name)):
                    rotary.assign(parameter, file.get_tensor(name).clone())
    rank, writers = step.ranks.rank, len(list(folder.glob("rank-*.safetensors")))
    saved = [mapped_tree(_rank_file(folder, writer)) for writer in range(writers)]
    state = regrouped([each["rotation"] for each in saved], rotary, rank, step.ranks.count)
    own = copied({**saved[rank % writers], "rotation": state})
    for name, values in own["buffers"].items():
        rotary.model.get_buffer(name).copy_(values)
    driver.load(own["rotation"])
    if step.scale:
        step.scale = LossScale(**own["loss_scale"])
    # Not through load_state_dict, which would widen 8-bit moments to the weights' dtype.
    for path in folder.glob("optimizer*.safetensors"):
        for name, held in mapped_tree(path).items():
            if name in trained and rotary.updates(trained[name]):
                step.inner_optimizer.state[trained[name]] = {
                    key: value.to(device, copy=True) if torch.is_tensor(value) else value
                    for key, value in held.items()
                }
    if driver.steps >= rotary.settings.interval:  # The run ended as it failed to rotate.
        driver.advance()
    if rank < writers:  # A new rank keeps its own seed, or two would draw the same dropout.
        restore_generators(own["generators"], device)
    return History(**json.loads((folder / "progress.json").read_bytes())), inherited


def _rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.safetensors"
