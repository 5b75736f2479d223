"""Writing served weights as a model's folder."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.models.export import Origin, QuantizedTensors, export_model
from qrotary_bench.models.served.container import StoredLayer
from qrotary_bench.models.served.keys import ignored_modules, module_paths, stored_layers
from qrotary_bench.models.served.weights import ServedWeights
from qrotary_bench.rotary.discovery import find_blocks
from qrotary_bench.rotary.layers import expert_tensor_names
from qrotary_bench.rotary.linear import linear_layout, original_module
from qrotary_bench.rotary.lora import base_parameters


class ServedFolder:
    """The files of `served` weights. Building it refuses what they cannot hold, and writes nothing.

    With `origin`, the files have that folder's keys, and also its tensors that the model lacks.
    """

    def __init__(self, model: Any, served: ServedWeights, origin: Origin | None) -> None:
        self._model, self._served, self._origin = model, served, origin
        self._plan, self._container = served.plan, served.plan.container
        self._layers: dict[str, list[StoredLayer]] = {}
        self._holds_values = bool(self._plan.quantized) and not self._container.stores_codes
        matrices, dtype = list(self._plan.quantized.values()), served.dtype
        self._files = self._container.extra_files(matrices, self._unquantized_layers(), dtype)
        if self._container.stores_codes:
            source, stacks = origin.weights if origin else None, self._container.stacks_experts
            self._layers = {
                m.name: [] if stacks else stored_layers(model, m, source) for m in matrices
            }
            paths = {matrix: module_paths(matrix, self._layers[matrix.name]) for matrix in matrices}
            ignored = ignored_modules(model, paths, source)
            self._config = self._container.config(paths, ignored, dtype)

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the folder declares. Dequantized values need fp32."""
        return torch.float32 if self._holds_values else self._served.dtype

    def estimated_bytes(self) -> int:
        """Return about how large the weights will be, without tensors that the model lacks."""
        sizes = {n: p.numel() for n, p in base_parameters(self._model).items()}
        codes = sum(sizes.pop(name) for name in self._layers)
        is_4_bit = all("4" in self._plan.quantized[name].backend.name for name in self._layers)
        return codes * (9 if is_4_bit else 17) // 16 + sum(sizes.values()) * self.dtype.itemsize

    def write(self, folder: Path, step: Callable[[], None] = lambda: None) -> None:
        """Write the weights and the configs, calling `step` for each Parameter."""
        served, quantized = self._served, None

        def read(name: str) -> Tensor:
            step()
            return served.read(name) if self._holds_values else served.exact(name)

        def encode(name: str) -> dict[str, Tensor]:
            step()
            matrix, layers = self._plan.quantized[name], self._layers[name]
            return self._container.tensors(matrix, served.packed(name), layers, self.dtype)

        if self._layers:
            quantized = QuantizedTensors(self._layers.keys(), encode, self._config)
        export_model(self._model, read, folder, self.dtype, self._origin, quantized)
        for name, content in self._files.items():
            (folder / name).write_bytes(content)

    def _unquantized_layers(self) -> list[str]:
        """Return the blocks' linear weights and tensors of experts that stay floats."""
        names, base = [], base_parameters(self._model)
        for prefix, block in find_blocks(self._model).items():
            for path, module in block.named_modules(prefix=prefix):
                plain = original_module(module)
                own = ["weight"] if linear_layout(plain) else expert_tensor_names(plain)
                names += [f"{path}.{attribute}" for attribute in own]
        return [name for name in names if name in base and name not in self._plan.quantized]
