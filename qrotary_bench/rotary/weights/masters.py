"""The exact copies of frozen matrices, kept off the device.

A master is never changed: freezing makes a new one. So a failed write loses nothing, and a
`state_dict()` taken earlier is not altered by later training.
"""

import contextlib
import os
import tempfile
import weakref
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from qrotary_bench.errors import InputError
from qrotary_bench.machine.disk import OwnFolder, lack_of_room, scratch_root
from qrotary_bench.machine.transfers import download


class Master:
    nbytes = 0  # What it adds to host memory or the disk.

    def load(self) -> Tensor:
        """The values on the CPU, to be read and not written."""
        raise NotImplementedError

    def copy_to(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        return self.load().to(device, dtype, copy=True)

    def prefetch(self) -> None:
        """Hint that `load` comes soon."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Master":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return HostMaster, (self.load(),)


class HostMaster(Master):
    def __init__(self, values: Tensor) -> None:
        self._values = torch.empty(
            values.shape, dtype=values.dtype, device="cpu", pin_memory=values.is_cuda
        )
        self.nbytes = pinned_bytes(values.nbytes) if values.is_cuda else values.nbytes
        self._written = download(values, self._values) if values.is_cuda else None
        if self._written is None:
            self._values.copy_(values)

    def load(self) -> Tensor:
        if self._written is not None:
            self._written.synchronize()
            self._written = None  # A forked data loader may not touch CUDA.
        return self._values

    def copy_to(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        if device.type != "cuda":
            return super().copy_to(device, dtype)
        # On the stream that computes, which needs these values next. The host does not wait.
        return self.load().to(device, non_blocking=True).to(dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Master":
        return HostMaster(self.load())


def pinned_bytes(nbytes: int) -> int:
    """What torch's pinned allocator takes for that much: the next power of two."""
    return 1 << (nbytes - 1).bit_length()


class Source(Protocol):
    """Where a model that was built without values gets them, one Parameter at a time."""

    def read(self, name: str) -> Tensor: ...
    def prefetch(self, name: str) -> None: ...


class SourceMaster(Master):
    """A matrix that has not trained yet, read from the checkpoint that it came in."""

    def __init__(self, source: Source, name: str) -> None:
        self._source, self._name = source, name

    def load(self) -> Tensor:
        return self._source.read(self._name)

    def prefetch(self) -> None:
        self._source.prefetch(self._name)


class DiskMaster(Master):
    def __init__(self, values: Tensor, folder: OwnFolder) -> None:
        self._folder, self._shape, self._dtype = folder, values.shape, values.dtype
        self.nbytes = values.nbytes
        try:
            descriptor, self._path = tempfile.mkstemp(suffix=".master", dir=folder.path)
            weakref.finalize(self, _remove, os.getpid(), self._path)
            with os.fdopen(descriptor, "wb") as file:
                file.write(values.cpu().contiguous().view(torch.uint8).numpy().data)
        except OSError as error:
            raise OSError(
                error.errno,
                f"Cannot write a master in {folder.path}: {error.strerror}. The weights are "
                "unchanged. Free some space, or choose another master_dir.",
            ) from error

    def load(self) -> Tensor:
        # A private mapping costs no memory until it is read, and outlives the file's name.
        size = self._shape.numel()
        flat = torch.from_file(self._path, shared=False, size=size, dtype=self._dtype, device="cpu")
        return flat.view(self._shape)

    def prefetch(self) -> None:
        # The page cache takes only memory that nothing else wants.
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError), Path(self._path).open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)


class MasterStore:
    """Makes the masters of one rotation, as its `master` setting says."""

    def __init__(self, kind: str, directory: str | os.PathLike[str] | None = None) -> None:
        self.kind, self._directory = kind, directory
        self._folder: OwnFolder | None = None

    def kind_for(self, device: torch.device) -> str:
        if self.kind != "auto":
            return self.kind
        # On a CPU the host is the device, so a host master would cost more than packing saves.
        return "disk" if device.type == "cpu" else "host"

    def save(self, values: Tensor) -> Master | None:
        kind = self.kind_for(values.device)
        if kind == "disk":
            return DiskMaster(values, self._open())
        return HostMaster(values) if kind == "host" else None

    def check_room(self, nbytes: int, device: torch.device) -> None:
        if self.kind_for(device) != "disk":
            return
        if lack := lack_of_room(self._open().path.parent, nbytes):
            raise InputError(
                f"The masters need {lack}. Free some, or give a master_dir on a larger disk."
            )

    def _open(self) -> OwnFolder:
        """It goes when its last master does, or at exit."""
        parent = Path(self._directory or scratch_root())
        try:
            self._folder = self._folder or OwnFolder(parent, "qrotary-masters-")
        except OSError as error:
            raise InputError(
                f"Cannot keep masters in {parent}: {error.strerror}. Give another master_dir."
            ) from error
        return self._folder

    def __reduce__(self) -> tuple[Any, ...]:
        return MasterStore, (self.kind, self._directory)


def _remove(owner: int, path: str) -> None:
    if os.getpid() == owner:  # A forked data loader must not delete its parent's files.
        with contextlib.suppress(OSError):
            Path(path).unlink()
