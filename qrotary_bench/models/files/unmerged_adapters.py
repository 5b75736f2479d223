"""Our own adapters among a model's weights, as a checkpoint of `Trainer` has them."""

from torch import Tensor, nn

from qrotary_bench.models.files.weight_files import WeightFiles
from qrotary_bench.rotary.layers.adapter import adapter_path, merged
from qrotary_bench.rotary.layers.experts import stock_layout


class UnmergedAdapters:
    """Merged into each weight as that is read."""

    def __init__(self, files: WeightFiles, model: nn.Module) -> None:
        self._files, self._model = files, model
        pairs = {
            name: _keys(adapter_path(name, parameter.dim()))
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if name.endswith(".weight") or parameter.dim() == 3
        }
        self._pairs = {n: keys for n, keys in pairs.items() if all(k in files.shapes for k in keys)}
        self.keys = {key for keys in self._pairs.values() for key in keys}

    def applied(self, name: str, values: Tensor) -> Tensor:
        if name not in self._pairs:
            return values
        layout = stock_layout(self._model.get_submodule(name.rpartition(".")[0]))
        return merged(values, layout, *map(self._files.read, self._pairs[name]))


def _keys(path: str) -> tuple[str, str]:
    return f"{path}.down", f"{path}.up"
