"""A PEFT adapter that lies beside a model's weights, which `from_pretrained` would apply."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from qrotary_bench.errors import InputError, one_line
from qrotary_bench.models.files.weight_files import WeightFiles
from qrotary_bench.rotary.layers.experts import stock_layout

_KEY = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.(lora_[AB])(?:\.default)?\.weight)?")
# Where the class of a multimodal checkpoint has the decoder of the text model that we load.
_DECODER = re.compile(r"^model\.(language|text)_model\.")
# With any of these, an adapter is more than a scaled product.
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base too.


class StoredAdapter:
    """Plain LoRA, merged into each weight as that is read. `named` gives a key's name in the
    model, or None."""

    def __init__(self, folder: Path, model: nn.Module, named: Callable[[str], str | None]) -> None:
        self._model, self._named = model, named
        self._folder, file = folder, folder / "adapter_config.json"
        self._keys: dict[str, dict[str | None, str]] = {}
        self.files: WeightFiles | None = None
        if not file.exists():
            return
        try:
            self._config: dict[str, Any] = dict(json.loads(file.read_bytes()))
        except (ValueError, TypeError) as error:
            raise self._refusal(f"{file.name} is damaged ({one_line(error)})") from error
        paths = sorted(folder.glob("adapter_model.*"))[-1:]
        if not paths:
            raise self._refusal("its weights are missing")
        plain = self._config.get("init_lora_weights", True) in _PLAIN_STARTS
        plain = plain and not any(map(self._config.get, _VARIANTS))
        if self._config.get("peft_type") != "LORA" or not plain:
            raise self._refusal("it is not plain LoRA")
        self.files = WeightFiles(folder, paths)
        for key in self.files.shapes:
            path, factor = _KEY.fullmatch(key).groups()  # type: ignore[union-attr]
            if factor:
                name = self._target(path) or self._target(_DECODER.sub("model.", path))
            else:
                name = named(path.replace(".base_layer", ""))
            if name is None:
                raise self._refusal(f"{key} is not for a linear layer or the experts of this model")
            self._keys.setdefault(name, {})[factor] = key

    def changes(self, name: str) -> bool:
        return name in self._keys

    def applied(self, name: str, values: Tensor) -> Tensor:
        keys = self._keys.get(name)
        if not keys or self.files is None:
            return values
        if None in keys:  # It holds the whole tensor.
            values = self.files.read(keys[None], values.dtype)
        if len(keys) == 1 and None in keys:
            return values
        try:
            down, up = (self.files.read(keys[f"lora_{side}"]).float() for side in "AB")
            return (values.float() + self._update(name, values, down, up)).to(values.dtype)
        except (KeyError, RuntimeError, TypeError, ValueError) as error:
            raise self._refusal(f"it does not fit {name} ({one_line(error)})") from error

    def _target(self, path: str) -> str | None:
        """The Parameter that the factors at `path` are for. PEFT wraps a module once for each of
        its `target_parameters`, the first innermost."""
        depth, path = path.count(".base_layer"), path.replace(".base_layer", "")
        targeted = set()
        for target in map(str, self._config.get("target_parameters") or ()):
            key = f"{path}.{target.rpartition('.')[2]}"
            if f".{key}".endswith(f".{target}") and (name := self._named(key)):
                targeted.add(name)
        if not targeted:
            return None if depth else self._named(f"{path}.weight")
        owner = min(targeted).rpartition(".")[0]
        own = self._model.get_submodule(owner).named_parameters(owner, recurse=False)
        inwards = [name for name, _ in own if name in targeted][::-1]
        return inwards[depth] if depth < len(inwards) else None

    def _update(self, name: str, values: Tensor, down: Tensor, up: Tensor) -> Tensor:
        layer = self._model.get_submodule(name.rpartition(".")[0])
        if values.dim() == 3:  # PEFT holds the experts' factors side by side.
            down = down.unflatten(0, (len(values), -1))
            up = up.unflatten(1, (-1, len(values))).permute(2, 0, 1)
            transposed = getattr(layer, "is_transposed", False)
        else:
            transposed = stock_layout(layer).transposed
        rank = math.sqrt(up.shape[-1]) if self._config.get("use_rslora") else up.shape[-1]
        update = (down.mT @ up.mT if transposed else up @ down).mul_(self._alpha(name) / rank)
        if update.shape != values.shape:
            raise ValueError(f"it has shape {tuple(update.shape)}")
        return update

    def _alpha(self, name: str) -> float:
        """A pattern names a module, or one of `target_parameters`."""
        for pattern, alpha in (self._config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})(\.weight)?", name):
                return alpha
        return self._config["lora_alpha"]

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self._folder} holds an adapter that cannot be applied: {cause}. Merge it with "
            "PEFT's merge_and_unload, or move the adapter's files away."
        )
