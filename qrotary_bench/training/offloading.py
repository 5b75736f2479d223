"""Keeping the inputs of checkpointed blocks off the device until backward needs them.

A block's input is copied out while that block runs, and its memory is released when the next block
starts. So the top block's input, which backward needs first, never leaves. In backward each input
is fetched while the block above it runs.
"""

import contextlib
import functools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.errors import InputError
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import copy_stream
from qrotary_bench.machine.host import available_host_bytes, disk_shortfall, scratch_root
from qrotary_bench.units import format_size

# torch rounds pinned memory up to a power of two, and keeps every size that it has given out. Equal
# pieces waste little, and serve batches of any length.
_PINNED_PIECE_BYTES = 2**24


def offloaded_bytes(nbytes: int, on_gpu: bool) -> int:
    """Return the host memory or the disk space that one input of that size takes."""
    return nbytes + -nbytes % _PINNED_PIECE_BYTES if on_gpu else nbytes


class Offloaded:
    """The bytes of one tensor, which are on the device, or away from it, or on their way."""

    def __init__(self, data: Tensor, allocates_ahead: bool = False) -> None:
        self.data: Tensor | None = data
        self.nbytes, self.device, self._allocates_ahead = data.numel(), data.device, allocates_ahead

    def evict(self) -> None:
        """Release the device's copy."""
        self.data = None

    def prefetch(self) -> None:
        """Start to bring the bytes back, if they were evicted."""
        if self._allocates_ahead:
            self.fetch()

    def fetch(self) -> Tensor:
        if self.data is None:
            self.data = torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)
            self._fill(self.data)
        return self.data

    def _fill(self, data: Tensor) -> None:
        pass


class _InPinnedMemory(Offloaded):
    """Copies on a side stream. The stream that computes waits for a copy before it reads or frees
    the device's tensor. `record_stream` would instead hold that memory while the host is ahead."""

    _copied: "torch.cuda.Event | None" = None

    def __init__(self, data: Tensor) -> None:
        super().__init__(data)
        self._stream = torch.cuda.current_stream(data.device)
        parts = data.split(_PINNED_PIECE_BYTES)
        piece = functools.partial(torch.empty, dtype=torch.uint8, device="cpu", pin_memory=True)
        self._pieces = [piece(_PINNED_PIECE_BYTES)[: len(part)] for part in parts]
        self._copy(self._pieces, parts)

    def evict(self) -> None:
        self._wait()
        super().evict()

    def prefetch(self) -> None:
        super().fetch()

    def fetch(self) -> Tensor:
        data = super().fetch()
        self._wait()
        return data

    def _fill(self, data: Tensor) -> None:
        self._copy(data.split(_PINNED_PIECE_BYTES), self._pieces)

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        side = copy_stream(self.device)
        side.wait_stream(self._stream)
        with torch.cuda.stream(side):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copied = side.record_event()

    def _wait(self) -> None:
        if self._copied is not None:
            self._stream.wait_event(self._copied)
            self._copied = None

    def __del__(self) -> None:
        self._wait()  # A backward that failed, or never came, may leave a copy running.


class _OnDisk(Offloaded):
    """Writes a file that has no name, so that the OS removes it however the process ends."""

    def __init__(self, data: Tensor, folder: Path) -> None:
        super().__init__(data)
        self._folder = folder
        self._file: Any = None

    def evict(self) -> None:
        if self._file is None and self.data is not None:
            try:
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                weakref.finalize(self, _close, self._file)
                self._file.write(self.data.numpy().data)
                self._file.flush()
            except OSError as error:
                raise InputError(
                    f"Cannot offload activations to {self._folder}: {error.strerror}. Free some "
                    "space, or give another master_dir."
                ) from error
        super().evict()

    def prefetch(self) -> None:
        # The page cache takes only memory that nothing else wants.
        if self._file and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._file.fileno(), 0, 0, os.POSIX_FADV_WILLNEED)

    def _fill(self, data: Tensor) -> None:
        self._file.seek(0)
        self._file.readinto(data.numpy().data)


def _close(file: Any) -> None:
    with contextlib.suppress(OSError):  # Closing writes again what a full disk refused.
        file.close()


class _SavedInput:
    """What autograd holds in place of a block's input."""

    def __init__(
        self, x: Tensor, store: Callable[[Tensor], Offloaded], below: "_SavedInput | None"
    ) -> None:
        # The strides are kept, because a compiled block would otherwise compile again.
        self._order = sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True)
        dense = x.detach().permute(self._order).contiguous()
        self._shape, self._dtype, self._below = dense.shape, x.dtype, below and weakref.ref(below)
        self.stored = store(dense.view(-1).view(torch.uint8))
        self._source: tuple[Tensor, int] | None = x.detach(), x._version
        self._was_changed = False

    def evict(self) -> None:
        self._release_source()
        self.stored.evict()

    def _release_source(self) -> None:
        """Look for a change in place, which autograd does not do under saved-tensor hooks."""
        if self._source:
            self._was_changed, self._source = self._source[0]._version != self._source[1], None

    def load(self) -> Tensor:
        self._release_source()
        if self._was_changed:
            raise RuntimeError(
                "A checkpointed block's input was changed in place, so backward cannot run the "
                "block again. Change a copy instead, as in `x = x + block(x)`."
            )
        dense = self.stored.fetch().view(self._dtype).view(self._shape)
        if below := self._below and self._below():
            below.stored.prefetch()
        return dense.permute([self._order.index(axis) for axis in range(dense.dim())])


class Offloader:
    """Offloads the inputs of one model's blocks: from a GPU to the host, and else to `folder`."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = Path(folder or scratch_root()).expanduser()
        self.num_blocks = 0  # Whoever checkpoints a block with it counts that block here.
        self._checked_bytes = 0
        self._latest: Callable[[], _SavedInput | None] | None = None

    def notes(self) -> list[str]:
        if not self._checked_bytes:
            return ["No activation was offloaded: the blocks take no float tensor by position."]
        return []

    @contextlib.contextmanager
    def saving(self, x: Tensor) -> Iterator[None]:
        """Enclose a block's `checkpoint`, which saves only its arguments, and offload `x`."""
        pack, unpack = compat.saved_tensor_hooks() or (Tensor.detach, Tensor.detach)
        identity = id(x)  # autograd keeps the hooks, so they must not hold the tensor.

        def pack_input(tensor: Tensor) -> Any:
            return self._save(tensor) if id(tensor) == identity else pack(tensor)

        def unpack_input(saved: Any) -> Tensor:
            return saved.load() if isinstance(saved, _SavedInput) else unpack(saved)

        with torch.autograd.graph.saved_tensors_hooks(pack_input, unpack_input):
            yield

    def store(self, data: Tensor) -> Offloaded:
        return _InPinnedMemory(data) if data.is_cuda else _OnDisk(data, self.folder)

    def check_room(self, nbytes: int, on_gpu: bool) -> None:
        """Raise unless `nbytes` more can be offloaded."""
        if on_gpu and nbytes > (free := available_host_bytes()):
            raise InputError(
                f"The offloaded activations need {format_size(nbytes)} more host memory, but "
                f"{format_size(free)} is free. Free some, or use fewer tokens in a batch."
            )
        if not on_gpu and (lack := disk_shortfall(self.folder, nbytes)):
            raise InputError(
                f"The offloaded activations need {lack}. Free some, or give a master_dir on a "
                "larger disk."
            )

    def _save(self, x: Tensor) -> _SavedInput:
        need = self.num_blocks * offloaded_bytes(x.nbytes, x.is_cuda)
        if need > self._checked_bytes:  # Pinned memory is reused, so only its growth counts.
            self.check_room(need - self._checked_bytes * x.is_cuda, x.is_cuda)
            self._checked_bytes = need
        if below := self._latest and self._latest():
            below.evict()
        saved = _SavedInput(x, self.store, below or None)
        self._latest = weakref.ref(saved)
        return saved

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None}
