"""Resolving `--model` (a Hub name, a folder, a config.json or `tiny`) and its tokenizer."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any

import torch

from qrotary_bench.errors import InputError, one_line
from qrotary_bench.models.configs import (
    TINY,
    commit_of,
    model_folder,
    read_config,
    read_scheme,
    refuse_revision,
    tiny_config,
)
from qrotary_bench.models.quantized.scheme import Scheme
from qrotary_bench.text_files import read_text

# Any of these files marks a tokenizer.
_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")
_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_UNLIMITED = 2**20
_WEIGHT_GLOBS = ("*.safetensors", "*.index.json", "*model*.bin", "*.pt", "*.pth", "*.gguf", "*.h5")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _FILES)


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        # A multimodal model may keep its template for its processor alone.
        if not tokenizer.chat_template and (folder / "chat_template.json").exists():
            template = json.loads((folder / "chat_template.json").read_bytes())
            tokenizer.chat_template = template["chat_template"]
        return tokenizer
    except Exception as error:  # The Rust library raises a bare Exception.
        raise InputError(
            f"Cannot load the tokenizer in {folder} ({one_line(error)}). Download it again."
        ) from error


def tokenizer_state(tokenizer: Any) -> list[Any]:
    """Return a value that is equal for two tokenizers that would save equivalent files."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    spec = json.loads(backend.to_str()) if backend else {"vocabulary": tokenizer.get_vocab()}
    spec.update(padding=None, truncation=None)  # These only reflect its last call.
    names = "chat_template special_tokens_map padding_side truncation_side model_max_length"
    return [spec, *(getattr(tokenizer, name) for name in names.split())]


def byte_tokenizer() -> Any:
    """Build the tokenizer for a model that has none: 256 byte tokens and an end token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")


def save_byte_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Save the byte tokenizer under a class name that transformers 4 knows too."""
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    fields = {**json.loads(file.read_bytes()), "tokenizer_class": "PreTrainedTokenizerFast"}
    file.write_text(json.dumps(fields, indent=2))


@dataclasses.dataclass(frozen=True)
class ModelChoice:
    name: str
    config: Any
    folder: Path | None  # Where its tokenizer, and any weights, would be.
    pretrained: bool
    trust_remote_code: bool

    @classmethod
    def find(
        cls,
        name: str,
        trust_remote_code: bool = False,
        weights: bool = True,
        revision: str | None = None,
        random_init: bool = False,
    ) -> "ModelChoice":
        """Resolve `name`. Weights beside a config.json are used, unless `random_init` is set."""
        path = Path(name).expanduser()
        if name == TINY or path.exists():
            refuse_revision(name, revision)
        if name == TINY and (random_init or not _find_weight_file(path)):
            return cls(name, tiny_config(), None, False, False)
        if path.is_file() and path.suffix.lower() == ".json":
            config = read_config(path, trust_remote_code)
            weight_file = None if random_init else _find_weight_file(path.parent)
            is_main = path.name == "config.json"
            if weight_file and weights and not is_main and (path.parent / "config.json").exists():
                raise InputError(
                    f"{name} would give random weights, though {weight_file.name} lies beside it. "
                    "Give the folder to use those, or move the file to a folder of its own."
                )
            return cls(name, config, path.parent, bool(weight_file and is_main), trust_remote_code)
        folder = model_folder(name, weights, trust_remote_code, revision)
        return cls(name, read_config(folder, trust_remote_code), folder, True, trust_remote_code)

    def notes(self) -> list[str]:
        if not self.pretrained:
            return ["The model starts from random weights."]
        return list(self.scheme.notes) if self.scheme else []

    @functools.cached_property
    def scheme(self) -> Scheme | None:
        """How the checkpoint is quantized, if it is."""
        return read_scheme(file) if (file := self._config_file) else None

    @property
    def _config_file(self) -> Path | None:
        if self.folder is None:
            return None
        return self.folder / "config.json" if self.pretrained else Path(self.name).expanduser()

    def config_digest(self) -> str | None:
        """Hash the config file, since the same weights under another config are another model."""
        if (file := self._config_file) is None:
            return None
        fields = {**json.loads(read_text(file)), "transformers_version": None}
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()

    @property
    def commit(self) -> str | None:
        """Return the commit that a Hub model's name and revision resolved to."""
        local = Path(self.name).expanduser().exists()
        return None if local or self.folder is None else commit_of(self.folder)

    @functools.cached_property
    def uses_byte_tokenizer(self) -> bool:
        return self.folder is None or not has_tokenizer(self.folder)

    def tokenizer(self) -> Any:
        """Return the tokenizer. It is cached, as the folder may be gone by the export."""
        return self._tokenizer

    def stop_tokens(self) -> tuple[int, ...]:
        """Return the ids of the tokens that end generation."""
        parts = (self.config, self.config.get_text_config())
        eos = [getattr(part, "eos_token_id", None) for part in parts]
        if self.folder and (file := self.folder / "generation_config.json").exists():
            # transformers also ignores a damaged file.
            with contextlib.suppress(ValueError, LookupError, TypeError):
                eos = [json.loads(read_text(file))["eos_token_id"]]
        ids = (n for value in eos for n in (value if isinstance(value, list) else [value]))
        tokenizer = self.tokenizer()
        # A config's default id may be any ordinary token of this tokenizer.
        special = {*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}
        return tuple(n for n in ids if isinstance(n, int) and n in special)

    @functools.cached_property
    def _tokenizer(self) -> Any:
        if self.folder is None or self.uses_byte_tokenizer:
            return byte_tokenizer()
        return load_tokenizer(self.folder, self.trust_remote_code)

    @property
    def dtype(self) -> torch.dtype:
        """Return the dtype of the stored weights."""
        return self.config.dtype or torch.float32

    @property
    def vocabulary_size(self) -> int:
        return self.config.get_text_config().vocab_size

    @property
    def max_seq_len(self) -> int:
        return max_positions(self.config)

    def check_length(self, seq_len: int) -> None:
        if (limit := self.max_seq_len) < seq_len and limit != _UNLIMITED:
            raise InputError(
                f"--seq-len {seq_len} is more than the {limit} positions that {self.name} allows. "
                f"Use {limit} or less."
            )


def max_positions(config: Any) -> int:
    """Return the maximum sequence length. Without position embeddings there may be none."""
    limits = (getattr(config.get_text_config(), name, None) for name in _CONTEXT_FIELDS)
    return next((n for n in limits if isinstance(n, int) and n > 0), _UNLIMITED)


def _find_weight_file(folder: Path) -> Path | None:
    """Return any weight file, even of a kind that loading will refuse."""
    return next((path for pattern in _WEIGHT_GLOBS for path in sorted(folder.glob(pattern))), None)
