"""What an export carries over from the folder that its model was loaded from."""

import copy
import re
from pathlib import Path
from typing import Any

from qrotary_bench.models.pretrained_weights import PretrainedWeights
from qrotary_bench.models.tokenizer import has_tokenizer

_PROCESSOR = re.compile(r"\w*processor_config\.json|chat_template\.json")
_TOKENIZER = re.compile(
    r"tokenizer(_config)?\.json|[\w.-]+\.(model(\.v\d+)?|tiktoken|spm|codes)|tekken\.json"
    r"|\w*vocab\.(json|txt)|(merges|dict)\.txt|special_tokens_map\.json|added_tokens\.json"
    r"|chat_template\.jinja|additional_chat_templates/.*\.jinja"
)
_CODE = re.compile(r"\w+\.py")
_ATTRIBUTE = "_qrotary_origin"


class Origin:
    """The small files are read at once, as the folder may be gone by the time of the export."""

    def __init__(self, weights: PretrainedWeights, with_code: bool, with_tokenizer: bool) -> None:
        self.weights, folder = weights, weights.folder
        wanted = [_PROCESSOR, *[_CODE] * with_code, *[_TOKENIZER] * with_tokenizer]
        paths = (*folder.iterdir(), *folder.glob("additional_chat_templates/*"))
        names = (path.relative_to(folder).as_posix() for path in paths if path.is_file())
        self._files = {
            name: (folder / name).read_bytes()
            for name in names
            if any(pattern.fullmatch(name) for pattern in wanted)
        }
        self.check_unused()

    def __deepcopy__(self, memo: Any) -> "Origin":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model has no origin."""
        return type(None), ()

    @staticmethod
    def of(model: Any) -> "Origin | None":
        return getattr(model, _ATTRIBUTE, None)

    def attach(self, model: Any) -> None:
        setattr(model, _ATTRIBUTE, self)

    def check_unused(self) -> None:
        """Raises if a tensor that the model lacks is not what it was at the first call."""
        for key in self.weights.unused_keys:
            self.weights.files.read(key)
        self.weights.close()

    def config(self, model: Any) -> Any:
        """A text model that was taken out of a multimodal one goes back into it."""
        own, whole = copy.deepcopy(model.config), copy.deepcopy(self.weights.config)
        if type(own) is type(whole) or not hasattr(whole, "text_config"):
            own.architectures = [type(model).__name__]
            return own
        whole.text_config = own
        if not getattr(own, "tie_word_embeddings", True):
            whole.tie_word_embeddings = False
        return whole

    def carry_files(self, folder: Path) -> None:
        """None that is there already is replaced, and two tokenizers are never mixed."""
        other = has_tokenizer(folder)
        for name, content in self._files.items():
            if not (folder / name).exists() and not (other and _TOKENIZER.fullmatch(name)):
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)
