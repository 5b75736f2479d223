"""Small tokenizers with chat templates, and helpers that read rows with them."""

import json
import re

from transformers import LlamaConfig

from qrotary_bench.data.corpus import SequenceReader, Vocabulary
from qrotary_bench.data.reading import ReadOptions, Rules
from qrotary_bench.models.choice import byte_tokenizer

PROMPT = "{% if add_generation_prompt %}[assistant]{% endif %}"
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}" + PROMPT
# With tools, calls and reasoning. It drops the reasoning of earlier answers, as Qwen3's does.
FULL = (
    "{% if tools %}[tools]{{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    "<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
    "<end>\n{% endfor %}" + PROMPT
)


def chat_tokenizer(template, special=()):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<bos>", "eos_token": "<end>"})
    tokenizer.add_tokens(list(special), special_tokens=True)
    tokenizer.chat_template = template
    return tokenizer


def template_tags(template):
    """Return a template's tags, which a real tokenizer has as single tokens."""
    return sorted(set(re.findall(r"<[^<>\s'\"{}\\]+>|\[/?[A-Z_]+\]", template)))


def small_config(**more):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaConfig(vocab_size=300, num_hidden_layers=2, **sizes, **more)


def user(text, **more):
    return {"role": "user", "content": text, **more}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, arguments, **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


def make_reader(path, tokenizer, stops=(), seq_len=4096, version=3, **options):
    ids = tuple(tokenizer.convert_tokens_to_ids(list(stops)))
    vocabulary = Vocabulary(tokenizer, len(tokenizer), False, "model", ids)
    return SequenceReader(str(path), vocabulary, seq_len, ReadOptions(**options), Rules(version))


def read_file(path, tokenizer, **options):
    """Return each sequence as (text, carries loss) segments, and the data summary."""
    reader = make_reader(path, tokenizer, **options)
    return [reader.decode_row(row) for row in reader], reader.summary()


def read(folder, tokenizer, *rows, **options):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return read_file(folder / "rows.jsonl", tokenizer, **options)


def show(sequence):
    """Return a sequence's text, with « and » around what carries loss."""
    return "".join(f"«{text}»" if loss else text for text, loss in sequence)
