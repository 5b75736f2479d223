"""Tensors in checkpoint files, read one at a time and without running their code."""

import contextlib
import errno
import json
import os
import shutil
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qrotary_bench.errors import InputError, one_line

# The tensors in a checkpoint's files, read one at a time. Nothing here runs their code.

# Pages of a mapped file count as this process's memory until the file is closed.
_REOPEN_AFTER_BYTES = 32 * 2**20


class SourceChangedError(InputError):
    pass


class WeightFiles:
    """A file that is touched or copied anew still serves the tensors that are as they were."""

    def __init__(self, folder: Path, paths: list[Path] | None = None) -> None:
        self.paths = paths or _find(folder)
        self._checksums: dict[str, int] = {}
        self._stamps = {path: _stamp(path) for path in self.paths}
        self._open: tuple[Path, Any] | None = None
        self._served = 0
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}  # As the file names them.
        self._homes: dict[str, Path] = {}
        for path in self.paths:
            handle = self._handle(path)
            for key in list(handle.keys()):
                if isinstance(handle, dict):
                    shape, self.dtypes[key] = handle[key].shape, str(handle[key].dtype)
                else:
                    entry = handle.get_slice(key)
                    shape, self.dtypes[key] = entry.get_shape(), entry.get_dtype()
                self.shapes[key], self._homes[key] = tuple(shape), path
        self._open = None

    def read(self, key: str, dtype: torch.dtype | None = None) -> Tensor:
        """A copy of its own, so that nothing done to it can reach the file."""
        path = self._homes[key]
        if _stamp(path) == self._stamps[path]:
            mapped = self._mapped(key)
            if key not in self._checksums:
                self._checksums[key] = _checksum(mapped)
        else:
            mapped = self._unchanged(key)
        self._served += mapped.nbytes
        if self._served > _REOPEN_AFTER_BYTES:
            self._open = None
        dtype = dtype if dtype and mapped.is_floating_point() else mapped.dtype
        return mapped.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)

    def prefetch(self, key: str) -> None:
        """Ask the operating system to read a safetensors entry into whatever memory is spare."""
        path = self._homes[key]
        if path.suffix != ".safetensors" or not hasattr(os, "posix_fadvise"):
            return
        with contextlib.suppress(OSError, ValueError, KeyError), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            start, end = json.loads(file.read(length))[key]["data_offsets"]
            os.posix_fadvise(file.fileno(), 8 + length + start, end - start, os.POSIX_FADV_WILLNEED)

    def close(self) -> None:
        self._open = None

    def keep_in(self, folder: Path) -> None:
        """Read from links or copies there from now on, so that the files may be replaced or go.

        A link is enough, as safetensors replaces a file and does not write into it.
        """
        for path in [path for path in self.paths if path.parent != folder and path.exists()]:
            kept = folder / path.name
            try:
                kept.hardlink_to(path.resolve())
            except OSError:
                shutil.copy2(path, kept)
            self._stamps[kept] = self._stamps[path]
            self._homes = {key: kept if at == path else at for key, at in self._homes.items()}
            self.paths = [kept if at == path else at for at in self.paths]

    def _mapped(self, key: str) -> Tensor:
        handle = self._handle(self._homes[key])
        return handle[key] if isinstance(handle, dict) else handle.get_tensor(key)

    def _unchanged(self, key: str) -> Tensor:
        """A tensor that was never read before has only its shape to be known by."""
        self._open = None
        with contextlib.suppress(InputError, KeyError, SafetensorError):
            mapped = self._mapped(key)
            checksum = _checksum(mapped)
            if mapped.shape == self.shapes[key] and self._checksums.get(key, checksum) == checksum:
                return mapped
        raise SourceChangedError(
            f"{self._homes[key]} was changed or removed after loading, and untrained blocks are "
            "read from it. Put it back as it was."
        )

    def _handle(self, path: Path) -> Any:
        if self._open is None or self._open[0] != path:
            self._open, self._served = (path, _open(path)), 0
        return self._open[1]


def _find(folder: Path) -> list[Path]:
    for single in ("model.safetensors", "pytorch_model.bin"):
        if (folder / single).exists():
            return [folder / single]
        index = folder / f"{single}.index.json"
        if index.exists():
            return _shards(index)
    for pattern in ("*.safetensors", "*.pth", "*.pt", "*model*.bin"):
        if paths := sorted(set(folder.glob(pattern)) - set(folder.glob("adapter_model.*"))):
            return paths
    raise InputError(
        f"{folder} holds no weights (safetensors, .bin or .pth). For random weights, give a "
        "config.json that has none beside it as the model."
    )


def _shards(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        paths = [index.with_name(name) for name in names]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is damaged ({one_line(error)}). Download it again.") from error
    for path in paths:
        if not path.is_file():
            raise InputError(f"The shard {path} is missing. Download or copy the model again.")
    return paths


def _open(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return safe_open(path, framework="pt")
        state = torch.load(str(path), map_location="cpu", weights_only=True, mmap=True)
        state = next((state[k] for k in ("state_dict", "model") if k in state), state)
        return {key: value for key, value in state.items() if isinstance(value, Tensor)}
    except Exception as error:
        raise InputError(
            f"{path} is truncated, damaged or more than plain tensors ({one_line(error)[:120]}). "
            "Download it again, or convert it to safetensors."
        ) from error


def _checksum(values: Tensor) -> int:
    return zlib.crc32(values.detach().contiguous().view(-1).view(torch.uint8).numpy().data)


def _stamp(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return path.stat().st_size, path.stat().st_mtime_ns
    return None


# Nested lists and dicts of tensors and plain values as one safetensors file, with no pickle.
#
# The tree is JSON in the file's metadata, with `{"__tensor__": key}` where a tensor stands.

_TENSOR = "__tensor__"


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """`save_file`, for tensors that may share storage, and with the usual error for a full disk."""
    own, seen = {}, set()
    for key, values in tensors.items():
        values = values.detach().cpu()
        whole = values.is_contiguous() and values.nbytes == values.untyped_storage().nbytes()
        shared = not whole or values.data_ptr() in seen
        own[key] = values.clone(memory_format=torch.contiguous_format) if shared else values
        seen.add(own[key].data_ptr())
    path.touch()
    mode = path.stat().st_mode  # The umask's. The library writes a private file and renames it.
    try:
        save_file(own, path, metadata)
        path.chmod(mode)
    except SafetensorError as error:
        path.unlink(missing_ok=True)
        raise OSError(errno.EIO, str(error).rpartition(": ")[2], str(path)) from error


def save_tree(tree: Any, path: Path) -> None:
    """Keys must be strings. Tuples come back as lists."""
    tensors: dict[str, Tensor] = {}

    def reference(values: Any) -> dict[str, str]:
        if not isinstance(values, Tensor):
            raise TypeError(f"Cannot store a {type(values).__name__} in {path.name}.")
        key = str(len(tensors))
        tensors[key] = values
        return {_TENSOR: key}

    text = json.dumps(tree, default=reference)
    save_tensors(tensors, path, {"tree": text})


def load_tree(path: Path) -> Any:
    """Its tensors are copies on the CPU, so that nothing done to them can reach the file."""
    return copied(mapped_tree(path))


def copied(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, tree)


def mapped_tree(path: Path) -> Any:
    """Its tensors take no memory until they are read. Keep only `copied` parts of it."""
    try:
        with safe_open(path, framework="pt") as file:

            def resolved(node: dict[str, Any]) -> Any:
                return file.get_tensor(node[_TENSOR]) if _TENSOR in node else node

            return json.loads(file.metadata()["tree"], object_hook=resolved)
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({one_line(error)}). Resume from an earlier checkpoint."
        ) from error
