"""What the original model gives, worked out by the first run and kept for the rest."""

import contextlib
import dataclasses
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from qrotary_bench.bench.job import Job
from qrotary_bench.machine.disk import lack_of_room

_MOST_BYTES = 2**30  # Beyond this each run works the rest out for itself.


class References:
    """Tensors in the comparison's scratch folder. Another interpreter has its own."""

    def __init__(self, job: Job, device: torch.device) -> None:
        settings = dataclasses.replace(job.settings, master_dir=None, device=device.type)
        alike = hashlib.sha256(ascii([sys.executable, job.task, settings]).encode()).hexdigest()
        self._folder, self._device = Path(job.scratch) / f"references-{alike[:16]}", device
        self._folder.mkdir(exist_ok=True)

    def get(self, key: str, make: Callable[[], Tensor]) -> Tensor:
        path = self._folder / hashlib.sha256(key.encode()).hexdigest()
        if path.exists():
            return torch.load(path, map_location=self._device, weights_only=True)
        values = make()
        with contextlib.suppress(OSError, RuntimeError):  # Keeping it only saves time.
            self._keep(values, path)
        return values

    def _keep(self, values: Tensor, path: Path) -> None:
        kept = sum(file.stat().st_size for file in self._folder.iterdir())
        if kept + values.nbytes < _MOST_BYTES and not lack_of_room(self._folder, _MOST_BYTES):
            partial = path.with_suffix(f".{os.getpid()}")  # A run on another device may be reading.
            torch.save(values, partial)
            partial.replace(path)
