"""A frozen matrix's master weights, kept off the device, and the placeholder in its Parameter."""

import contextlib
import os
import re
import sys
import tempfile
import weakref
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from qrotary_bench.errors import InputError
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import start_copy_to_host
from qrotary_bench.machine.host import ScratchFolder, disk_shortfall, scratch_root


class Master:
    """The exact weights of one frozen matrix. They never change: freezing makes a new `Master`.

    So a failed write loses nothing, and later training does not alter an earlier `state_dict()`.
    """

    nbytes = 0  # What it adds to host memory or the disk.

    def load(self) -> Tensor:
        """Return the values on the CPU. The caller must not write to them."""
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
        self._written = start_copy_to_host(values, self._values) if values.is_cuda else None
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
    """Return what torch's pinned allocator takes for that much: the next power of two."""
    return 1 << (nbytes - 1).bit_length()


class WeightSource(Protocol):
    """Where a model that was built without weights gets them, one Parameter at a time."""

    def read(self, name: str) -> Tensor: ...
    def prefetch(self, name: str) -> None: ...


class CheckpointMaster(Master):
    """A matrix that has not trained yet, read from the checkpoint that it came in."""

    def __init__(self, source: WeightSource, name: str) -> None:
        self._source, self._name = source, name

    def load(self) -> Tensor:
        return self._source.read(self._name)

    def prefetch(self) -> None:
        self._source.prefetch(self._name)


class DiskMaster(Master):
    def __init__(self, values: Tensor, folder: ScratchFolder) -> None:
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
                f"Cannot write master weights in {folder.path}: {error.strerror}. The weights are "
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
    """Stores the master weights of one rotation, where its `master` setting says."""

    def __init__(self, kind: str, directory: str | os.PathLike[str] | None = None) -> None:
        self.kind, self._directory = kind, directory
        self._folder: ScratchFolder | None = None

    def kind_for(self, device: torch.device) -> str:
        if self.kind != "auto":
            return self.kind
        # On a CPU the host is the device, so a copy there would cost more than quantizing saves.
        return "disk" if device.type == "cpu" else "host"

    def save(self, values: Tensor) -> Master | None:
        kind = self.kind_for(values.device)
        if kind == "disk" and values.numel():  # A rank may have no row of a small matrix.
            return DiskMaster(values, self._open_folder())
        return None if kind == "none" else HostMaster(values)

    def check_disk_space(self, nbytes: int, device: torch.device) -> None:
        if self.kind_for(device) != "disk":
            return
        if lack := disk_shortfall(self._open_folder().path.parent, nbytes):
            raise InputError(
                f"The master weights need {lack}. Free some, or give a master_dir on a larger disk."
            )

    def _open_folder(self) -> ScratchFolder:
        """Return the scratch folder, which is removed with its last `DiskMaster`, or at exit."""
        parent = Path(self._directory or scratch_root())
        try:
            self._folder = self._folder or ScratchFolder(parent, "qrotary-masters-")
        except OSError as error:
            raise InputError(
                f"Cannot put master weights in {parent}: {error.strerror}. Give another master_dir."
            ) from error
        return self._folder

    def __reduce__(self) -> tuple[Any, ...]:
        return MasterStore, (self.kind, self._directory)


def _remove(owner: int, path: str) -> None:
    if os.getpid() == owner:  # A forked data loader must not delete its parent's files.
        with contextlib.suppress(OSError):
            Path(path).unlink()


# The torch functions, by name, that a placeholder refuses.
_MATMULS = frozenset([
    "linear", "matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "addmm", "baddbmm",
    "einsum", "tensordot", "embedding", "conv1d", "conv2d", "grouped_mm", "_grouped_mm",
    "multi_head_attention_forward",
])  # fmt: skip
_IN_PLACE = frozenset(["mul_", "div_", "add_", "sub_", "clamp_"])
# Views and casts still stand for the weight, so that `x @ weight.t()` is caught as well.
_VIEWS = frozenset([
    "t", "T", "mT", "transpose", "permute", "view", "reshape", "flatten", "squeeze", "unsqueeze",
    "expand", "contiguous", "to", "float", "half", "bfloat16", "type_as", "__getitem__",
])  # fmt: skip
_WRAPPERS = {
    "torch.nn.parallel.distributed": "DistributedDataParallel",
    "torch.distributed.fsdp": "FSDP",
    "deepspeed.runtime": "DeepSpeed",
}


class _Placeholder(Tensor):
    """What a Parameter holds while its matrix is frozen: one NaN, expanded to the matrix's shape.

    Ties, optimizers and parameter counts stay valid. Code that multiplies by the weight itself,
    instead of calling its layer, gets an error that names it rather than a NaN loss. So does a data
    parallel wrapper, which would copy the placeholder between the ranks.
    """

    frozen_name: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _MATMULS:
            _refuse_placeholder([*args, *(kwargs or {}).values()], "multiplies by")
        if name in _IN_PLACE:
            _refuse_placeholder(list(args[:1]), "changes")
        if not compat.is_compiling():
            _refuse_wrapper()
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if name in _VIEWS and isinstance(args[0], _Placeholder) and result is not args[0]:
                result = result.as_subclass(_Placeholder)
                result.frozen_name = args[0].frozen_name
        return result


class FrozenParameter(_Placeholder, nn.Parameter):
    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        # Parameter's own copy would fill a whole matrix with NaN.
        copy = memo[id(self)] = nn.Parameter(self.new_empty(0), requires_grad=False)
        set_placeholder(copy, self.shape, self.frozen_name)
        return copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Frozen parameter of shape {tuple(self.shape)}; its values are in state_dict()"


def set_placeholder(parameter: nn.Parameter, shape: torch.Size, name: str) -> None:
    parameter.grad = None
    parameter.requires_grad_(False)
    parameter.data = parameter.new_full((), torch.nan).expand(shape)
    parameter.__class__ = FrozenParameter
    vars(parameter)["frozen_name"] = name


def replace_placeholder(parameter: nn.Parameter, values: Tensor) -> None:
    parameter.__class__ = nn.Parameter
    vars(parameter).pop("frozen_name", None)
    parameter.data = values


def data_parallel_error(wrapper: str) -> InputError:
    return InputError(
        f"A rotation cannot run inside {wrapper}: it fixes the trainable parameters once, and "
        "would stop reducing gradients after the first rotation. Use the plain model, with "
        "qr.reduce_gradients() in your own loop or qr.attach_trainer() under Trainer."
    )


def _refuse_wrapper() -> None:
    """Raise if the caller is a data parallel wrapper. One that is added after `rotate` calls no
    hook of ours, but it does look at each Parameter."""
    # No name for this frame: the cycle would keep every caller's tensors until a collection.
    caller = sys._getframe(2).f_globals.get("__name__")
    for module, wrapper in _WRAPPERS.items():
        if str(caller).startswith(module):
            raise data_parallel_error(wrapper)


def _refuse_placeholder(arguments: list[Any], verb: str) -> None:
    for argument in arguments:
        if isinstance(argument, list | tuple):
            _refuse_placeholder(list(argument), verb)
        elif isinstance(argument, _Placeholder):
            name = argument.frozen_name
            glob = re.sub(r"\b\d+\b", "*", name)
            raise InputError(
                f"The model {verb} {name} directly, but that matrix is frozen and exists "
                f"only quantized. Leave it dense with skip={glob!r}, or call its layer."
            )
