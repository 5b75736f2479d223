"""What an export carries over from the folder that its model was loaded from."""

import contextlib
import copy
import re
import weakref
from pathlib import Path
from typing import Any

from qrotary_bench.models.pretrained_weights import PretrainedWeights
from qrotary_bench.models.tokenizer import has_tokenizer

_PROCESSOR = re.compile(r"\w*processor_config\.json|chat_template\.json")
_TOKENIZER = re.compile(
    r"tokenizer(_config)?\.json|\w+\.(model|tiktoken)|vocab\.(json|txt)|merges\.txt|tekken\.json"
    r"|special_tokens_map\.json|added_tokens\.json|chat_template\.jinja"
)

_ORIGINS: "weakref.WeakKeyDictionary[Any, Origin]" = weakref.WeakKeyDictionary()


class Origin:
    def __init__(self, weights: PretrainedWeights, with_code: bool) -> None:
        self.weights, self._small = weights, {}
        for path in weights.folder.iterdir():  # Read now, as the folder may be gone by then.
            if _PROCESSOR.fullmatch(path.name) or (with_code and path.suffix == ".py"):
                self._small[path.name] = path.read_bytes()

    @staticmethod
    def of(model: Any) -> "Origin | None":
        return _ORIGINS.get(model)

    def attach(self, model: Any) -> None:
        _ORIGINS[model] = self

    def config(self, model: Any) -> Any:
        """A text model that was taken out of a multimodal one goes back into it."""
        own, whole = copy.deepcopy(model.config), copy.deepcopy(self.weights.config)
        if type(own) is type(whole) or not hasattr(whole, "text_config"):
            own.architectures = [type(model).__name__]
            return own
        whole.text_config = own
        return whole

    def carry_files(self, folder: Path) -> None:
        """None that is there already is replaced."""
        files = dict(self._small)
        if not has_tokenizer(folder):
            with contextlib.suppress(OSError):  # `train` warns of a model without one.
                found = (p for p in self.weights.folder.iterdir() if _TOKENIZER.fullmatch(p.name))
                files.update({path.name: path.read_bytes() for path in found})
        for name, content in files.items():
            if not (folder / name).exists():
                (folder / name).write_bytes(content)
