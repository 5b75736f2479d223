"""A model's tokenizer, or one token per byte for a model that has none."""

import json
from pathlib import Path
from typing import Any

from qrotary_bench.errors import InputError, one_line

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "tokenizer_config.json")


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
    """Equal for two tokenizers whose files would say the same."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = json.loads(backend.to_str()) if backend else {"vocabulary": tokenizer.get_vocab()}
    rules.update(padding=None, truncation=None)  # Those of its last call.
    names = "chat_template special_tokens_map padding_side truncation_side model_max_length"
    return [rules, *(getattr(tokenizer, name) for name in names.split())]


def byte_tokenizer() -> Any:
    """256 bytes and an end token."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|endoftext|>")


def save_byte_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Under the name of its class that transformers 4 knows too."""
    tokenizer.save_pretrained(folder)
    file = folder / "tokenizer_config.json"
    fields = {**json.loads(file.read_bytes()), "tokenizer_class": "PreTrainedTokenizerFast"}
    file.write_text(json.dumps(fields, indent=2))
