"""What an export carries over from the folder that its model was loaded from."""

import contextlib
import copy
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from qrotary_bench.errors import InputError
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.models.hub import commit_of
from qrotary_bench.models.pretrained_weights import PretrainedWeights
from qrotary_bench.models.stored_config import StoredConfig, fields_of, without_paths
from qrotary_bench.models.tokenizer import has_tokenizer, load_tokenizer, tokenizer_state

# Files go by their names, because a model's folder may also hold its owner's data and logs.
_PROCESSOR = re.compile(
    r"\w*processor_config\.json|chat_template\.json|audio_tokenizer_config.json"
)
_TOKENIZER = re.compile(
    r"tokenizer(_config|\.[\d.]+)?\.json|[\w.-]+\.(model(\.v\d+)?|tiktoken|spm|codes)|tekken\.json"
    r"|\w*vocab\.(json|txt)|(merges|dict)\.txt|special_tokens_map\.json|added_tokens\.json"
    r"|[\w.-]+\.jinja|additional_chat_templates/.*\.jinja"
)
_LICENCE = re.compile(r"(?i)([\w-]*licen[cs]e[\w.-]*|(notice|copying|use_policy)(\.md|\.txt)?)")
_CODE = re.compile(r"(configuration|modeling|tokenization|\w*processing)_\w+\.py")
_ATTRIBUTE = "_qrotary_origin"


class Origin:
    """The small files are read at once, as the folder may be gone by the time of the export.

    `model` is as it was loaded. Random weights have a folder of their own, and `choice` says where
    their config and their tokenizer are.
    """

    def __init__(
        self, weights: PretrainedWeights, model: Any, choice: ModelChoice | None = None
    ) -> None:
        self.weights, file = weights, weights.folder / "config.json"
        loaded = fields_of(self.config(model))
        for part in (loaded, loaded.get("text_config") or {}) if weights.untied else ():
            part["tie_word_embeddings"] = True  # As the file has it.
        if choice and choice.folder and not choice.pretrained:
            self._files = _small_files(choice.folder, [_TOKENIZER] * (not choice.reads_bytes))
            if choice.config.model_type == loaded["model_type"]:
                file = Path(choice.name).expanduser()
        else:
            self._files = _small_files(weights.folder, [_TOKENIZER, _PROCESSOR, _LICENCE, _CODE])
        self.stored_config = StoredConfig.read(file, loaded)
        self.stored_generation = self._generation(getattr(model, "generation_config", None))
        self._tokenizer_state: Any = None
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
            return own
        whole.text_config = own
        if not getattr(own, "tie_word_embeddings", True):
            whole.tie_word_embeddings = False
        return whole

    def carry_files(self, folder: Path, with_tokenizer: bool = True) -> None:
        """None that is there already is replaced, and two tokenizers are never mixed."""
        left_out = (
            [_TOKENIZER] * has_tokenizer(folder) if with_tokenizer else [_TOKENIZER, _PROCESSOR]
        )
        for name, content in self._files.items():
            if not (folder / name).exists() and not _matches(name, left_out):
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_bytes(content)

    def restore_tokenizer(self, tokenizer: Any, folder: Path) -> None:
        """If `tokenizer`, which was saved there, is the original's, so are its files."""
        if self._tokenizer_state is None:
            with tempfile.TemporaryDirectory() as scratch, contextlib.suppress(InputError):
                self.carry_files(Path(scratch))
                Path(scratch, "config.json").write_bytes(self.stored_config.content)
                if has_tokenizer(Path(scratch)):
                    original = load_tokenizer(Path(scratch), self.weights.trust_remote_code)
                    self._tokenizer_state = tokenizer_state(original)
        if tokenizer_state(tokenizer) == self._tokenizer_state:
            for name in ("tokenizer.json", "chat_template.jinja", *self._files):
                if _TOKENIZER.fullmatch(name):
                    (folder / name).unlink(missing_ok=True)
            (folder / "tokenizer_config.json").unlink(missing_ok=True)
            self.carry_files(folder)

    def _generation(self, settings: Any) -> StoredConfig | None:
        """An original with no such file has the settings in its config.json."""
        if settings is None:
            return None
        with contextlib.suppress(OSError, ValueError):
            file = self.weights.folder / "generation_config.json"
            stored = StoredConfig.read(file, fields_of(settings))
            if isinstance(stored.fields, dict):
                return stored
        with contextlib.suppress(ValueError):
            implied = type(settings).from_model_config(self.stored_config.fields)
            fields = json.loads(settings.to_json_string()) | json.loads(implied.to_json_string())
            return StoredConfig(json.dumps(fields, indent=2).encode(), fields_of(settings))
        return None


def _small_files(folder: Path, patterns: list[re.Pattern[str]]) -> dict[str, bytes]:
    """With the code that they name. What comes from the Hub is public, paths and all."""
    paths = (*folder.iterdir(), *folder.glob("additional_chat_templates/*"))
    names = [path.relative_to(folder).as_posix() for path in paths if path.is_file()]
    waiting = [name for name in names if name == "config.json" or _matches(name, patterns)]
    files: dict[str, bytes] = {}
    while waiting:
        name = waiting.pop()
        content = files[name] = (folder / name).read_bytes()
        if name.endswith("config.json") and not commit_of(folder):
            files[name] = without_paths(content)
        if name.endswith(("config.json", ".py")):  # An `auto_map`, or a relative import.
            named = re.findall(rb'"(\w+)\.\w+"|from\s+\.(\w+)|from\s+\.\s+import\s+(\w+)', content)
            code = {f"{b''.join(groups).decode()}.py" for groups in named}
            waiting += code.intersection(names).difference(files)
    files.pop("config.json", None)
    return files


def _matches(name: str, patterns: list[re.Pattern[str]]) -> bool:
    return any(pattern.fullmatch(name) for pattern in patterns)
