"""A PEFT adapter that lies beside a model's weights, which `from_pretrained` would apply."""

import json
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from qrotary_bench.errors import InputError, one_line
from qrotary_bench.models.files.weight_files import WeightFiles

_KEY = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.(lora_[AB])(?:\.default)?\.weight)?")
# With any of these, an adapter is more than a scaled product.
_VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication")
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # The others change the base too.


class StoredAdapter:
    """Plain LoRA, merged into each weight as that is read. `named` gives a key's name in the
    model, or None."""

    def __init__(self, folder: Path, named: Callable[[str], str | None]) -> None:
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
            name = named(f"{path}.weight" if factor else path.replace(".base_layer.", "."))
            if name is None:
                raise self._refusal(f"{key} is not for a linear layer of this model")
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
            rank = math.sqrt(len(down)) if self._config.get("use_rslora") else len(down)
            update = up @ down * (self._alpha(name.removesuffix(".weight")) / rank)
            update = update.t() if self._config.get("fan_in_fan_out") else update
            return (values.float() + update).to(values.dtype)
        except (KeyError, RuntimeError, TypeError) as error:
            raise self._refusal(f"it does not fit {name} ({one_line(error)})") from error

    def _alpha(self, module: str) -> float:
        patterns = (self._config.get("alpha_pattern") or {}).items()
        own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(own, self._config["lora_alpha"])

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"{self._folder} holds an adapter that cannot be applied: {cause}. Merge it with "
            "PEFT's merge_and_unload, or move the adapter's files away."
        )
