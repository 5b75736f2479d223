"""`Container`, the interface of a way to store quantized matrices in a model's folder."""

import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed, Shape
from qrotary_bench.backends.registry import default_options, plain_options
from qrotary_bench.errors import InputError
from qrotary_bench.rotary.weights.weight import Layout

InputRounding = Callable[[Tensor], Tensor]


class UnservableError(InputError):
    """No inference server loads this model in these formats."""


class Matrix(NamedTuple):
    """A Parameter that a backend quantizes: a linear layer's weight, or a tensor of experts."""

    name: str
    backend: Backend
    layout: Layout
    shape: torch.Size

    @property
    def is_experts(self) -> bool:
        return len(self.shape) == 3

    @property
    def part_shape(self) -> Shape:
        """The (out, in) of the matrix, or of each expert's."""
        rows, columns = self.shape[-2:]
        return (columns, rows) if self.layout.transposed else (rows, columns)

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def format(self) -> str:
        """Its backend as a user would type it, without the engine. Equal ones quantize alike."""
        options, defaults = plain_options(self.backend), default_options(self.backend)
        unchosen = vars(self.backend).get("unchosen", ())
        chosen = {k: v for k, v in options.items() if v != defaults.get(k) and k not in unchosen}
        return self.backend.name + "".join(f":{k}={str(v).lower()}" for k, v in chosen.items())

    @property
    def skip_option(self) -> str:
        """The option that leaves this layer of every block unquantized."""
        return f"--skip '*.{self.module.rpartition('.')[2]}'"


class StoredLayer(NamedTuple):
    """A linear layer in the files. They hold each expert's projections apart."""

    path: str  # Its keys are this, a dot, and the name of a tensor.
    part: int
    rows: slice


class Container:
    """This base class stores plain floats, which every program loads."""

    name = "plain floats"
    backends: tuple[str, ...] = ("dense", "fp16", "bf16")
    servers: tuple[str, ...] = ("vllm", "llama.cpp", "transformers")
    stores_codes = False  # Whether the files hold quantized tensors, and not their values.
    stacks_experts = False  # Whether a tensor of experts is stored whole, and not as layers.
    fuses = False  # Whether a server that loads it fuses q, k and v, and gate and up.

    def holds(self, backend: Backend) -> bool:
        return backend.name in self.backends and not backend.opaque

    def refusal(self, matrix: Matrix) -> str | None:
        """Return the end of a sentence on why it cannot hold the matrix, with the remedy."""
        return None

    def check(self, matrices: Sequence[Matrix]) -> None:
        """Raise `UnservableError` unless one folder can hold these matrices together."""

    def transformers_fault(self, matrices: Sequence[Matrix]) -> str | None:
        """Return why transformers would load the folder wrongly, although servers do not."""
        return None

    def needs_bf16(self, backend: Backend) -> bool:
        return False

    def note(self, matrix: Matrix) -> str | None:
        """Return how a server's arithmetic differs from training's, or from what we measure."""
        return None

    def input_rounding(self, backend: Backend) -> InputRounding | None:
        """Return how a server quantizes a linear layer's input, if it does."""
        return None

    def tensors(
        self,
        matrix: Matrix,
        parts: Sequence[Packed],
        layers: Sequence[StoredLayer],
        dtype: torch.dtype,
    ) -> dict[str, Tensor]:
        """Return all the tensors of a matrix, under their keys in the files."""
        return {
            f"{path}.{name}": values.cpu()
            for path, part, rows in layers
            for name, values in self.encode(matrix, parts[part], rows, dtype).items()
        }

    def encode(
        self, matrix: Matrix, packed: Packed, rows: slice, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        """Return the tensors of one stored layer, by their names within it."""
        raise NotImplementedError

    def config(
        self, paths: Mapping[Matrix, Sequence[str]], ignored: Sequence[str], dtype: torch.dtype
    ) -> dict[str, Any]:
        """Return the `quantization_config`.

        `paths` has the names of each matrix's module, in the model and in the files. `ignored` are
        the unquantized modules. One that ends in a dot stands for all that lie in it.
        """
        raise NotImplementedError

    def extra_files(
        self, matrices: Sequence[Matrix], unquantized: Sequence[str], dtype: torch.dtype
    ) -> dict[str, bytes]:
        """Return what else the folder needs. `unquantized` are the blocks' other matrices."""
        return {}

    def commands(self, matrices: Sequence[Matrix], folder: Path, dtype: torch.dtype) -> list[str]:
        """Return the shell commands that serve the folder."""
        return [f"vllm serve {shlex.quote(str(folder))}"]


def width_refusal(matrix: Matrix, multiple: int, remedy: str) -> str | None:
    """Refuse a matrix whose rows do not consist of whole groups."""
    if (inputs := matrix.part_shape[1]) % multiple:
        cause = f"its {inputs:,} inputs are not a multiple of {multiple}"
        return f"{cause}. Use {remedy}, or give {matrix.skip_option}."
    return None
