"""Reading and writing tensor files, without running any code that they hold."""

import bisect
import contextlib
import errno
import json
import os
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qrotary_bench.errors import InputError, one_line
from qrotary_bench.files import atomic_rename
from qrotary_bench.machine.host import ScratchFolder

# Pages of a mapped file count as this process's memory until the file is closed.
_REOPEN_AFTER_BYTES = 32 * 2**20
_TENSOR = "__tensor__"


class SourceChangedError(InputError):
    """A weight file was changed or removed while a model still reads from it."""


class WeightFiles:
    """A checkpoint's tensors, read one at a time.

    If a file is touched or replaced, the tensors in it that are unchanged can still be read.
    """

    def __init__(self, folder: Path, paths: list[Path] | None = None) -> None:
        self.paths = paths or _find_weight_files(folder)
        self._checksums: dict[str, int] = {}
        self._stamps = {path: _stamp(path) for path in self.paths}
        self._current: tuple[Path, Any] | None = None
        self._bytes_read = 0
        self._sorted: list[str] | None = None
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, str] = {}  # As the file names them.
        self._file_of: dict[str, Path] = {}
        for path in self.paths:
            handle = self._handle(path)
            for key in list(handle.keys()):
                if isinstance(handle, dict):
                    shape, self.dtypes[key] = handle[key].shape, str(handle[key].dtype)
                else:
                    entry = handle.get_slice(key)
                    shape, self.dtypes[key] = entry.get_shape(), entry.get_dtype()
                self.shapes[key], self._file_of[key] = tuple(shape), path
        self._current = None

    def read(self, key: str, dtype: torch.dtype | None = None) -> Tensor:
        """Return a copy of a tensor, so that nothing done to it can reach the file."""
        path = self._file_of[key]
        if _stamp(path) == self._stamps[path]:
            mapped = self._map(key)
            if key not in self._checksums:
                self._checksums[key] = checksum(mapped)
        else:
            mapped = self._map_if_unchanged(key)
        self._bytes_read += mapped.nbytes
        if self._bytes_read > _REOPEN_AFTER_BYTES:
            self._current = None
        dtype = dtype if dtype and mapped.is_floating_point() else mapped.dtype
        return mapped.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)

    def keys_within(self, path: str) -> list[str]:
        """Return the keys of the tensors that lie in a module."""
        if self._sorted is None:
            self._sorted = sorted(self.shapes)
        first, end = (bisect.bisect_left(self._sorted, path + mark) for mark in "./")
        return self._sorted[first:end]

    def prefetch(self, key: str) -> None:
        """Ask the operating system to read a safetensors entry into whatever memory is spare."""
        path = self._file_of[key]
        if path.suffix != ".safetensors" or not hasattr(os, "posix_fadvise"):
            return
        with contextlib.suppress(OSError, ValueError, KeyError), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            start, end = json.loads(file.read(length))[key]["data_offsets"]
            os.posix_fadvise(file.fileno(), 8 + length + start, end - start, os.POSIX_FADV_WILLNEED)

    def close(self) -> None:
        self._current = None

    def link_into(self, folder: Path) -> None:
        """Read from hard links or copies in `folder`, so that the originals may be replaced.

        A link is enough, as safetensors replaces a file and does not write into it.
        """
        for path in [path for path in self.paths if path.parent != folder and path.exists()]:
            link = folder / path.name
            try:
                link.hardlink_to(path.resolve())
            except OSError:
                shutil.copy2(path, link)
            self._stamps[link] = self._stamps[path]
            self._file_of = {key: link if p == path else p for key, p in self._file_of.items()}
            self.paths = [link if p == path else p for p in self.paths]

    def _map(self, key: str) -> Tensor:
        handle = self._handle(self._file_of[key])
        return handle[key] if isinstance(handle, dict) else handle.get_tensor(key)

    def _map_if_unchanged(self, key: str) -> Tensor:
        """Map a tensor of a modified file. If it was never read, only its shape is checked."""
        self._current = None
        with contextlib.suppress(InputError, KeyError, SafetensorError):
            mapped = self._map(key)
            actual = checksum(mapped)
            if mapped.shape == self.shapes[key] and self._checksums.get(key, actual) == actual:
                return mapped
        raise SourceChangedError(
            f"{self._file_of[key]} was changed or removed after loading, and untrained blocks are "
            "read from it. Put it back as it was."
        )

    def _handle(self, path: Path) -> Any:
        if self._current is None or self._current[0] != path:
            self._current, self._bytes_read = (path, _open_file(path)), 0
        return self._current[1]


def _find_weight_files(folder: Path) -> list[Path]:
    for single in ("model.safetensors", "pytorch_model.bin"):
        if (folder / single).exists():
            return [folder / single]
        index = folder / f"{single}.index.json"
        if index.exists():
            return _read_shard_index(index)
    for pattern in ("*.safetensors", "*.pth", "*.pt", "*model*.bin"):
        if paths := sorted(set(folder.glob(pattern)) - set(folder.glob("adapter_model.*"))):
            return paths
    raise InputError(
        f"{folder} holds no weights (safetensors, .bin or .pth). For random weights, give a "
        "config.json that has none beside it as the model."
    )


def _read_shard_index(index: Path) -> list[Path]:
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        paths = [index.with_name(name) for name in names]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{index} is damaged ({one_line(error)}). Download it again.") from error
    for path in paths:
        if not path.is_file():
            raise InputError(f"The shard {path} is missing. Download or copy the model again.")
    return paths


def _open_file(path: Path) -> Any:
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


def checksum(values: Tensor) -> int:
    return zlib.crc32(values.detach().contiguous().view(-1).view(torch.uint8).numpy().data)


def _stamp(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return path.stat().st_size, path.stat().st_mtime_ns
    return None


@contextlib.contextmanager
def staged_folder(target: Path) -> Iterator[Path]:
    """Yield a folder to write a model in, which then becomes `target`, whole or not at all.

    An empty `target` stays, as it may be a mount point. config.json then arrives in it last.
    """
    existed, created = target.is_dir(), [path for path in target.parents if not path.exists()]
    try:
        if os.path.lexists(target) and not existed:
            raise InputError(f"{target} is not a folder. Give another.")
        scratch = ScratchFolder(target if existed else target.parent, "qrotary-export-")
    except OSError as error:
        raise InputError(
            f"Cannot write {target}: {error.strerror}. Give another folder."
        ) from error
    try:
        (staged := scratch.path / "model").mkdir()
        yield staged
        if os.path.lexists(target) and set(os.listdir(target)) - {scratch.path.name}:  # noqa: PTH208
            raise InputError(f"Files have appeared in {target} meanwhile. Give another folder.")
        if not existed:
            return atomic_rename(staged, target)
        for path in sorted(staged.iterdir(), key=lambda path: path.name == "config.json"):
            atomic_rename(path, target / path.name)
    finally:
        scratch.remove()
        with contextlib.suppress(OSError):  # They are empty only if it failed.
            for path in created:
                path.rmdir()


def save_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Save tensors that may share storage. A full disk raises OSError, unlike in `save_file`."""
    unshared, seen = {}, set()
    for key, values in tensors.items():
        values = values.detach().cpu()
        compact = values.is_contiguous() and values.nbytes == values.untyped_storage().nbytes()
        shared = not compact or values.data_ptr() in seen
        unshared[key] = values.clone(memory_format=torch.contiguous_format) if shared else values
        seen.add(unshared[key].data_ptr())
    path.touch()
    mode = path.stat().st_mode  # The umask's. The library writes a private file and renames it.
    try:
        save_file(unshared, path, metadata)
        path.chmod(mode)
    except SafetensorError as error:
        path.unlink(missing_ok=True)
        raise OSError(errno.EIO, str(error).rpartition(": ")[2], str(path)) from error


def save_tree(tree: Any, path: Path) -> None:
    """Save nested lists and dicts of tensors and plain values as safetensors, with no pickle.

    The tree is JSON in the metadata, with `{"__tensor__": key}` for each tensor. Keys must be
    strings, and tuples come back as lists.
    """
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
    """Load what `save_tree` wrote, with tensors copied out of the file to the CPU."""
    return clone_tree(mmap_tree(path))


def clone_tree(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, tree)


def mmap_tree(path: Path) -> Any:
    """Load what `save_tree` wrote, with memory-mapped tensors. Clone any part that you keep."""
    try:
        with safe_open(path, framework="pt") as file:

            def resolve(node: dict[str, Any]) -> Any:
                return file.get_tensor(node[_TENSOR]) if _TENSOR in node else node

            return json.loads(file.metadata()["tree"], object_hook=resolve)
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({one_line(error)}). Resume from an earlier checkpoint."
        ) from error
