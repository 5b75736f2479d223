"""One seed's task in a worker, from the folder that the parent wrote."""

import copy
import functools
import json
import pickle
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from qrotary_bench.errors import UnavailableError
from qrotary_bench.machine import compat
from qrotary_bench.machine.precision import Precision
from qrotary_bench.rotary.plan.discovery import find_blocks
from qrotary_bench.rotary.plan.parameters import mark_heads
from qrotary_bench.training.checkpointing import checkpoint_block, checkpoint_layers
from qrotary_bench.training.tasks.causal_lm import checkpointing_switch
from qrotary_bench.training.tasks.own.batches import Entry, OwnBatch
from qrotary_bench.training.tasks.own.loss import OwnLoss

_CALIBRATION_BATCHES = 8
_SEEDS_APART = 1_000_003


class OwnWeights:
    def __init__(self, folder: Path, names: list[str], heads: list[str]) -> None:
        self._folder, self.names, self._heads = folder, names, heads
        self._files = {name: folder / f"{index}.safetensors" for index, name in enumerate(names)}

    def skeleton(self, device: torch.device) -> Any:
        """The loss is made anew with it, so a loss that closes over the model gets this one."""
        model, *functions = pickle.loads((self._folder / "model").read_bytes()).opened(device)
        vars(model)["task_functions"] = functions
        mark_heads(model, self._heads)
        for module in _of_transformers(model):
            # Unpickling calls no constructor, and this one registers which hidden states and
            # attentions a class can return.
            PreTrainedModel.__init__(object.__new__(type(module)), copy.copy(module.config))
        return model.eval()

    def dense_model(self, device: torch.device) -> Any:
        model = self.skeleton(device)
        for name, parameter in model.named_parameters():
            parameter.data = self.read(name).to(device)
        return model

    def read(self, name: str) -> Tensor:
        return load_file(self._files[name])["values"].clone()

    def prefetch(self, name: str) -> None:
        """The files are as new as the command, so the system has them cached if it has room."""

    def close(self) -> None:
        """No file stays open."""


class OwnTask:
    """Sizes and places count whole batches, which are the user's to size."""

    has_kl = False

    def __init__(self, precision: Precision, folder: str, python: str) -> None:
        if python != sys.implementation.cache_tag:
            raise UnavailableError(
                f"The task's code was compiled by {python}, which {sys.implementation.cache_tag} "
                "cannot run. Give --python an interpreter of the same version."
            )
        compat.turn_off_encoder_fast_path()  # Or rows would evaluate different functions.
        self._precision, self._folder = precision, Path(folder)
        index = json.loads((self._folder / "index.json").read_bytes())
        self.weights = OwnWeights(self._folder, index["names"], index["heads"])
        self._splits = {name: [Entry(*e) for e in each] for name, each in index["splits"].items()}

    def loss(self, model: Any) -> OwnLoss:
        return OwnLoss(model, self._precision)

    def enable_checkpointing(self, model: Any) -> None:
        covered: set[nn.Module] = set()
        for module in _of_transformers(model):
            if module.supports_gradient_checkpointing and module not in covered:
                checkpoint_layers(module, checkpointing_switch(module))
                covered.update(module.modules())
        for block in set(find_blocks(model).values()) - covered:
            checkpoint_block(block)

    def training_batch(self, seed: int, start: int, size: int) -> OwnBatch:
        entries = self._splits["train"]
        return self._batch(entries[start % len(entries)], (seed + 1) * _SEEDS_APART + start).read()

    def held_out(self, split: str, size: int) -> list[OwnBatch]:
        return [self._batch(entry, index) for index, entry in enumerate(self._splits[split])]

    def largest_batch(self, size: int) -> OwnBatch:
        return self._batch(max(self._splits["train"], key=lambda entry: entry.nbytes), 0).read()

    def smallest_batch(self) -> OwnBatch:
        return self.training_batch(0, 0, 1)

    def calibration(self, seed: int, size: int, rank: int = 0, ranks: int = 1) -> list[Any]:
        """Functions, because only the loss knows how a batch goes into the model."""
        starts = range(min(_CALIBRATION_BATCHES, len(self._splits["train"])))
        return [functools.partial(_feed, self.training_batch(seed, start, 1)) for start in starts]

    def _batch(self, entry: Entry, seed: int) -> OwnBatch:
        return OwnBatch(self._folder / entry.file, entry.examples, seed)


def _feed(batch: OwnBatch, model: Any) -> None:
    model.task_functions[0](model, batch.to(next(model.parameters()).device).value)


def _of_transformers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]
