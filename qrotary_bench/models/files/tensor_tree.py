"""Nested lists and dicts of tensors and plain values as one safetensors file, with no pickle.

The tree is JSON in the file's metadata, with `{"__tensor__": key}` where a tensor stands.
"""

import errno
import json
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.utils._pytree import tree_map_only

from qrotary_bench.errors import InputError, one_line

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
