"""Our own adapters among a model's weights, as a checkpoint of `Trainer` has them."""

from torch import Tensor, nn

from qrotary_bench.models.files.weight_files import WeightFiles
from qrotary_bench.rotary.layers.adapter import merged


class UnmergedAdapters:
    """Merged into each weight as that is read."""

    def __init__(self, files: WeightFiles, model: nn.Module) -> None:
        self._files, self._model = files, model
        pairs = {f"{path}.weight": _keys(path) for path, _ in model.named_modules()}
        self._pairs = {n: keys for n, keys in pairs.items() if all(k in files.shapes for k in keys)}
        self.keys = {key for keys in self._pairs.values() for key in keys}

    def applied(self, name: str, values: Tensor) -> Tensor:
        if name not in self._pairs:
            return values
        layer = self._model.get_submodule(name.removesuffix(".weight"))
        return merged(layer, values, *map(self._files.read, self._pairs[name]))


def _keys(path: str) -> tuple[str, str]:
    return f"{path}.adapter.down", f"{path}.adapter.up"
