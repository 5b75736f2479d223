"""`Scheme`, the interface of a way in which a checkpoint is quantized."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed
from qrotary_bench.errors import InputError
from qrotary_bench.models.files import WeightFiles

Tensors = dict[str, Tensor]

# What a linear layer may hold besides its bias. Its inputs' scales are read by nothing.
_LAYER_TENSOR = re.compile(r"weight.*|SCB|(input|output|activation)_\w*(scale|zero_point)")


class UnsupportedSchemeError(InputError):
    """The text is what the checkpoint is quantized with."""


class Layer(NamedTuple):
    """One quantized weight in the files."""

    key: str  # The key that it would have unquantized.
    shape: tuple[int, ...]  # And that shape.
    keys: Mapping[str, str]  # The key of each of its tensors, by its name in the layer.
    # The backends that hold its codes as they are. The first is the one that computes most alike.
    formats: Sequence[str]
    details: Any = None  # Whatever else its scheme needs.

    @classmethod
    def linear(
        cls,
        files: WeightFiles,
        path: str,
        shape: Sequence[int],
        formats: Sequence[str],
        details: Any = None,
    ) -> "Layer":
        keys = {key.removeprefix(f"{path}."): key for key in files.keys_within(path)}
        own = {name: key for name, key in keys.items() if _LAYER_TENSOR.fullmatch(name)}
        return cls(f"{path}.weight", tuple(shape), own, formats, details)


class Scheme:
    """Reads the layers of one `quantization_config`. Building it refuses what it cannot read."""

    name: str
    dtype = torch.bfloat16  # That of the checkpoint's unquantized tensors.

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self.notes: list[str] = []  # Where we compute otherwise than the checkpoint asks.

    def expected_formats(self, path: str, is_experts: bool) -> Sequence[str] | None:
        """Return a module's `Layer.formats` by the config alone, or None if it is unquantized."""
        raise NotImplementedError

    def layers(self, files: WeightFiles) -> Iterator[Layer]:
        """Find the quantized weights, reading no more than their descriptions."""
        raise NotImplementedError

    def dequantize(self, layer: Layer, tensors: Tensors) -> Tensor:
        """Return the values in fp32, unrounded, by the code of the format's makers."""
        raise NotImplementedError

    def codes(self, layer: Layer, tensors: Tensors, backend: Backend) -> list[Packed]:
        """Return each of its matrices as a backend of `layer.formats` would have packed it."""
        raise NotImplementedError


def paths_with(files: WeightFiles, tensor: str) -> Iterator[str]:
    """Yield the modules that hold a tensor of that name."""
    return (key.removesuffix(f".{tensor}") for key in files.shapes if key.endswith(f".{tensor}"))


def is_skipped(path: str, patterns: Sequence[str] | None) -> bool:
    """Return whether transformers leaves a module unquantized, given a config's list of those."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    return not should_convert_module(path, patterns)


def swap_nibbles(codes: Tensor) -> Tensor:
    """We put a byte's first value in its high nibble, and the servers' formats in the low one."""
    return codes >> 4 | codes << 4
