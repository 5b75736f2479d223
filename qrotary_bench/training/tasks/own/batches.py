"""The user's batches, a file each."""

import dataclasses
import functools
import pickle
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qrotary_bench.training.tasks.own.objects.parcel import Parcel, packed


class Entry(NamedTuple):
    file: str
    examples: int
    nbytes: int


class Loaded(NamedTuple):
    value: Any  # As the user made it, on the device.
    examples: int
    seed: int


@dataclasses.dataclass
class OwnBatch:
    """It holds no tensor. Each use gets a new copy, which a loss is free to change."""

    path: Path
    terms: int
    seed: int  # For whatever the loss draws at random.

    padding = None

    @property
    def tokens(self) -> int:
        return self.terms

    @functools.cached_property
    def parcel(self) -> Parcel:
        return pickle.loads(self.path.read_bytes())

    def read(self) -> "OwnBatch":
        """Now, so that a timed step does not wait for the disk."""
        _ = self.parcel
        return self

    def to(self, device: torch.device) -> Loaded:
        return Loaded(self.parcel.opened(device), self.terms, self.seed)


def write_batch(batch: Any, path: Path) -> Entry:
    parcel, tensors = packed(batch, "A batch")
    return Entry(path.name, examples_in(batch, tensors), path.write_bytes(pickle.dumps(parcel)))


def commonest_sizes(tensors: list[Tensor]) -> list[int]:
    """Of their first dimensions. A 1 counts only if there is no other."""
    sizes = [len(tensor) for tensor in tensors if tensor.dim()]
    found = statistics.multimode(sizes)
    return [size for size in found if size != 1] or found


def examples_in(batch: Any, tensors: list[Tensor]) -> int:
    """The commonest first dimension of its tensors. With none, the length of its first list."""
    if isinstance(batch, list) and batch and all(isinstance(item, Mapping) for item in batch):
        return len(batch)  # Examples that were not collated.
    if sizes := commonest_sizes(tensors):  # Where sequences come first, it is a second dimension.
        return max(sizes, key=lambda size: sum(size in tensor.shape[:2] for tensor in tensors))
    fields = vars(batch) if dataclasses.is_dataclass(batch) else batch
    members = list(fields.values()) if isinstance(fields, Mapping) else fields
    candidates = [*members, batch] if isinstance(members, list | tuple) else [batch]
    lists = (each for each in candidates if isinstance(each, list | tuple | np.ndarray))
    return next(map(len, lists), 1)
