"""Telling how a checkpoint is quantized, and reading its files as if it were not."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.fp8 import FP8_BLOCK
from qrotary_bench.backends.packed import Packed
from qrotary_bench.backends.registry import build_backend
from qrotary_bench.errors import InputError, UnavailableError, one_line
from qrotary_bench.models.files import WeightFiles
from qrotary_bench.models.quantized.bnb import Bitsandbytes
from qrotary_bench.models.quantized.compressed import BlockFp8, CompressedTensors
from qrotary_bench.models.quantized.gpt_oss import GptOssMxfp4
from qrotary_bench.models.quantized.scheme import Layer, Scheme, Tensors, UnsupportedSchemeError

T = TypeVar("T")

SCHEME_KEYS = (
    "quantization_config",
    "compression_config",
)  # The second is compressed-tensors' old one.
_SCHEMES: dict[str, type[Scheme]] = {
    "bitsandbytes": Bitsandbytes,
    "compressed-tensors": CompressedTensors,
    "fp8": BlockFp8,
    "mxfp4": GptOssMxfp4,
}
_STORAGE_OPTIONS = ("block_size", "double_quant", "group_size", "scaling")
_CACHE_SCALE = re.compile(r".*\.[qkv]_(scale|zero_point)")  # For a quantized key-value cache.


def find_scheme(file: Path, fields: Mapping[str, Any]) -> Scheme | None:
    """Return the scheme that the `fields` of a config.json declare. Refuse one we cannot read."""
    parts = [part for part in (fields, fields.get("text_config")) if isinstance(part, Mapping)]
    declared = next(filter(None, (part.get(key) for part in parts for key in SCHEME_KEYS)), None)
    if declared is None and (file.parent / "hf_quant_config.json").exists():
        declared = {"quant_method": "modelopt"}
    if declared is None:
        return None
    try:
        is_bnb = declared.get("load_in_4bit") or declared.get("load_in_8bit")
        method = str(declared.get("quant_method") or "bitsandbytes" * bool(is_bnb)).lower()
        if method not in _SCHEMES:
            raise UnsupportedSchemeError(method or "a scheme that has no quant_method")
        scheme = _SCHEMES[method](declared)
        names = (part.get(key) for part in parts for key in ("dtype", "torch_dtype"))
        scheme.dtype = getattr(torch, next(filter(None, names), ""), scheme.dtype)
        return scheme
    except UnsupportedSchemeError as error:
        raise InputError(
            f"{file.parent} is quantized with {error}, which we cannot read. Give the original "
            "model, or one in bitsandbytes, compressed-tensors, block FP8 or gpt-oss's MXFP4."
        ) from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{file} has an unusable quantization_config ({cause}). Download it again."
        ) from error


class DequantizedFiles(WeightFiles):
    """Each quantized layer appears as one tensor, under the key that it had before."""

    def __init__(self, folder: Path, scheme: Scheme) -> None:
        super().__init__(folder)
        self._scheme, self._transposed = scheme, set[str]()
        self.layers: dict[str, Layer] = {}
        found = self._guarded(str(folder), lambda: list(scheme.layers(self)))
        self.layers = {layer.key: layer for layer in found}
        hidden = {key for layer in found for key in layer.keys.values()}
        for key in hidden.union(filter(_CACHE_SCALE.fullmatch, self.shapes)):
            if self.shapes.pop(key, None) is None:
                raise InputError(f"{folder} lacks the tensor {key}. Download the model again.")
        for layer in found:
            self.shapes[layer.key], self.dtypes[layer.key] = layer.shape, str(scheme.dtype)

    def transpose(self, key: str) -> None:
        """Read a layer as (in, out). Quantizing makes a linear layer of GPT-2's `Conv1D`."""
        self._transposed.add(key)
        self.shapes[key] = self.layers[key].shape[::-1]

    def read(self, key: str, dtype: torch.dtype | None = None) -> Tensor:
        if (layer := self.layers.get(key)) is None:
            return super().read(key, dtype)
        values = self._guarded(key, lambda: self._scheme.dequantize(layer, self._tensors(layer)))
        values = values.t() if key in self._transposed else values
        return values.detach().to(dtype or self._scheme.dtype).contiguous()

    def prefetch(self, key: str) -> None:
        for stored in self.layers[key].keys.values() if key in self.layers else [key]:
            super().prefetch(stored)

    def holds(self, keys: Sequence[str], backend: Backend) -> bool:
        """Return whether `backend` can take these layers' codes, as the rows of one matrix."""
        layers = [self.layers.get(key) for key in keys]
        if not all(each and _storage(backend) in map(_storage_of, each.formats) for each in layers):
            return False
        if len(keys) == 1:
            return True
        if backend.shares_scale:
            scales = (self.layers[key].keys["weight_global_scale"] for key in keys)
            return len({super(DequantizedFiles, self).read(key).item() for key in scales}) == 1
        # Each but the last must end where a block does.
        shapes, size = [self.shapes[key] for key in keys[:-1]], getattr(backend, "block_size", 2)
        height = FP8_BLOCK if backend.name == "te-fp8" else 1
        aligned = all(rows % height == rows * columns % size == 0 for rows, columns in shapes)
        return aligned and not getattr(backend, "double_quant", False)

    def codes(self, keys: Sequence[str], backend: Backend) -> list[Packed]:
        """Return the codes that `holds` says it can take. A tensor of experts gives several."""

        def read(layer: Layer) -> list[Packed]:
            return self._scheme.codes(layer, self._tensors(layer), backend)

        pieces = [self._guarded(key, functools.partial(read, self.layers[key])) for key in keys]
        if len(pieces) == 1:
            return pieces[0]
        tensors = zip(*(packed for (packed,) in pieces), strict=True)
        return [tuple(torch.cat(each) if each[0].dim() else each[0] for each in tensors)]

    def _tensors(self, layer: Layer) -> Tensors:
        return {name: super(DequantizedFiles, self).read(key) for name, key in layer.keys.items()}

    def _guarded(self, what: str, work: Callable[[], T]) -> T:
        try:
            return work()
        except (InputError, UnavailableError):
            raise
        except (AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(
                f"Cannot read {what} as {self._scheme.name} ({one_line(error)}). Download the "
                "model again, or give the original one."
            ) from error


def _storage(backend: Backend) -> tuple[Any, ...]:
    """Return what decides the layout of a backend's tensors, and not how it computes."""
    options = {field.name: getattr(backend, field.name) for field in dataclasses.fields(backend)}
    return backend.name, *map(options.get, _STORAGE_OPTIONS)


@functools.cache
def _storage_of(spec: str) -> tuple[Any, ...]:
    return _storage(build_backend(spec))
