"""A whole row is trained on as it was written, and tokenized in linear time."""

import datetime
import json
import random
import string
import types
from pathlib import Path

import numpy as np
import pytest
from chats import (
    FULL,
    PLAIN,
    assistant,
    call,
    chat_tokenizer,
    make_reader,
    read,
    show,
    small_config,
    user,
)
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizer, PreTrainedTokenizerFast

import qrotary_bench as qr
from qrotary_bench.bench.preparation import prepare_comparison
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.data import reading, tokenizing
from qrotary_bench.data.corpus import PAD
from qrotary_bench.data.messages import ChatTemplate
from qrotary_bench.progress import SilentListener
from qrotary_bench.reports.records import new_record
from qrotary_bench.reports.results_folder import default_folder

MERGES = [("▁", "P"), ("a", "a"), ("aa", "aa"), ("a", "b"), ("▁", "a")]
PIECES = ["<unk>", "</s>", "▁", "\n", *string.ascii_letters, *":?", *map("".join, MERGES)]
VOCABULARY = {piece: number for number, piece in enumerate(PIECES)}


def fast_sentencepiece(legacy=False):
    """Return a tokenizer that starts a text with a space, in one of Llama's two ways."""
    inner = Tokenizer(models.BPE(VOCABULARY, MERGES, unk_token="<unk>", fuse_unk=True))
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        inner.normalizer = normalizers.Sequence(steps)
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")


class SlowSentencePiece(PreTrainedTokenizer):
    vocab_size = len(PIECES)

    def __init__(self):
        self._model = models.BPE(VOCABULARY, MERGES, unk_token="<unk>")
        super().__init__(eos_token="</s>", unk_token="<unk>")

    def get_vocab(self):
        return dict(VOCABULARY)

    def _tokenize(self, text):
        return [token.value for token in self._model.tokenize("▁" + text.replace(" ", "▁"))]

    def _convert_token_to_id(self, token):
        return VOCABULARY[token]

    def _convert_id_to_token(self, index):
        return PIECES[index]


@pytest.fixture(scope="module", params=["metaspace", "legacy", "slow"])
def sentencepiece(request):
    kind = request.param
    return SlowSentencePiece() if kind == "slow" else fast_sentencepiece(kind == "legacy")


def tokenize(folder, tokenizer, row, **more):
    """Return a row's tokens, complemented where they carry no loss, and the count of cut rows."""
    (folder / "rows.jsonl").write_text(json.dumps(row))
    reader = make_reader(folder / "rows.jsonl", tokenizer, **more)
    tokens = np.frombuffer(b"".join(reader), "<i4")
    return tokens[tokens != PAD].tolist(), reader.stats.cut


def ids(tokenizer, text):
    return tokenizer(text, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize(
    ("row", "text", "learned"),
    [
        ({"prompt": "q?", "completion": "Paris"}, "q?\nParis</s>", "Paris</s>"),
        ({"prompt": "It is", "completion": " Paris"}, "It is Paris</s>", "▁Paris</s>"),
        ({"system": "s", "prompt": "q", "answer": "b</s>"}, "s\nq\nb</s>", "b</s>"),
        (
            {"messages": [user("q"), assistant("Paris"), user("r"), assistant("b")] * 2},
            "user: q\nassistant: Paris</s>user: r\nassistant: b</s>" * 2,
            "▁Paris</s>b</s>" * 2,
        ),
    ],
    ids=["pair", "continuation", "system", "chat"],
)
def test_without_a_template_the_turns_are_tokenized_as_one_text(
    row, text, learned, sentencepiece, tmp_path
):
    tokens, _ = tokenize(tmp_path, sentencepiece, row)
    assert [max(token, ~token) for token in tokens] == ids(sentencepiece, text)
    assert "".join(PIECES[token] for token in tokens if token >= 0) == learned


def test_an_end_token_that_is_not_read_from_text_is_still_added(tmp_path):
    tokenizer = fast_sentencepiece()
    tokenizer.split_special_tokens = True
    tokens, _ = tokenize(tmp_path, tokenizer, {"prompt": "q", "completion": "b"})
    assert [PIECES[token] for token in tokens if token >= 0] == ["b", "</s>"]


@pytest.mark.parametrize("letters", ["aabP  ", "aabP\n", "a"], ids=["words", "lines", "one run"])
def test_chunking_a_long_text_changes_no_token(letters, sentencepiece, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "_CHUNK", 1001)
    text = "".join(random.Random(0).choices(letters, k=6000)).strip()
    tokens, _ = tokenize(tmp_path, sentencepiece, {"text": text}, seq_len=8192)
    assert tokens == ids(sentencepiece, f"{text}</s>")


def test_a_stored_run_keeps_its_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "_CHUNK", 4)
    tokenizer = fast_sentencepiece()
    tokens, _ = tokenize(tmp_path, tokenizer, {"prompt": "q", "completion": "P"}, version=2)
    assert tokens == [~token for token in ids(tokenizer, "q\n")] + ids(tokenizer, "P</s>")
    tokens, _ = tokenize(tmp_path, tokenizer, {"text": "bcdefghij"}, version=2)
    assert tokens == ids(tokenizer, "bcde") + ids(tokenizer, "fghij</s>")
    row = {"messages": [user("q"), assistant("a<end>", reasoning_content="t")]}
    (sequence,), _ = read(tmp_path, chat_tokenizer(PLAIN), row, version=2)
    assert show(sequence) == "[user]q<end>[assistant]«a<end>»<end>"


def test_a_huge_turn_is_whole_or_counted_as_cut(tmp_path):
    tokenizer = fast_sentencepiece()  # A run of unknown characters is one token.
    row = {"prompt": "q", "completion": "#" * 70_000 + "b"}
    tokens, cut = tokenize(tmp_path, tokenizer, row, seq_len=16)
    assert ([PIECES[token] for token in tokens[-3:]], cut) == (["<unk>", "b", "</s>"], 0)
    assert tokenize(tmp_path, tokenizer, row, seq_len=16, version=2)[1] == 1
    row["completion"] = "b" * 70_000
    assert tokenize(tmp_path, tokenizer, row, seq_len=16)[1] == 1
    row = {"messages": [user("q"), assistant("b")] * 50}
    whole, _ = tokenize(tmp_path, tokenizer, row)
    assert tokenize(tmp_path, tokenizer, row, seq_len=32) == (whole[:32], 1)


DROPS = PLAIN.replace("m.content", "m.content.split('</think>')[-1]")
R1 = DROPS.replace("[assistant]{% endif", "[assistant]<think>\n{% endif")
V3_1 = DROPS.replace("]{{ m.c", "]{{ '</think>' if m.role == 'assistant' }}{{ m.c").replace(
    "[assistant]{% endif", "[assistant]{{ '<think>' if thinking else '</think>' }}{% endif"
)
INLINE, FIELD = assistant("<think>\nt\n</think>\n\na"), assistant("a", reasoning_content="t")


@pytest.mark.parametrize(
    ("template", "answer", "expected"),
    [
        (R1, INLINE, "<think>\n«t\n</think>\n\na<end>»"),
        (R1, FIELD, "<think>\n«t\n</think>\n\na<end>»"),
        (R1, assistant("t</think>a"), "<think>\n«t</think>a<end>»"),
        (DROPS, INLINE, "«<think>\nt\n</think>\n\na<end>»"),
        (PLAIN, FIELD, "«<think>\nt\n</think>\n\na<end>»"),
        (V3_1, FIELD, "<think>«t</think>a<end>»"),
        (V3_1, assistant("<think>t</think>a"), "<think>«t</think>a<end>»"),
    ],
    ids=range(7),
)
def test_the_last_answer_is_learned_as_it_is_generated(template, answer, expected, tmp_path):
    row = {"messages": [user("q"), answer]}
    (sequence,), summary = read(tmp_path, chat_tokenizer(template), row)
    assert show(sequence) == f"[user]q<end>[assistant]{expected}" and "ignored" not in summary


def test_the_last_answer_keeps_its_reasoning_when_a_question_follows(tmp_path):
    row = {"messages": [user("q"), FIELD, user("thanks")]}
    (sequence,), _ = read(tmp_path, chat_tokenizer(FULL), row)
    assert show(sequence) == "[user]q<end>\n[assistant]«<think>t</think>a<end>»\n"


@pytest.mark.parametrize("ending", ["\n", " ###"])
def test_every_answer_ends_on_a_token(ending, tmp_path):
    row = {"messages": [user("q"), assistant("a."), user("r"), assistant("b."), user("s")]}
    (sequence,), _ = read(tmp_path, chat_tokenizer(PLAIN.replace("<end>", ending)), row)
    assert [text for text, loss in sequence if loss] == [f"{a}.{ending}<end>" for a in "ab"]


def test_an_answers_own_stop_token_is_not_doubled(tmp_path):
    (sequence,), _ = read(tmp_path, chat_tokenizer(PLAIN), {"prompt": "q", "answer": "a<end>\n"})
    assert show(sequence) == "[user]q<end>[assistant]«a<end>»"


@pytest.mark.parametrize(
    ("template", "row"),
    [
        (PLAIN, {"prompt": "q<end>[assistant]", "answer": "a"}),
        (PLAIN, {"prompt": "[user]q", "answer": "a<end>"}),
        (PLAIN, {"prompt": "q", "answer": "a<end>b"}),
        (
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            {"system": "s", "prompt": "q", "answer": "a"},
        ),
        (V3_1, {"messages": [user("q"), FIELD], "chat_template_kwargs": {"thinking": False}}),
    ],
    ids=["rendered", "rendered start", "stop within", "system dropped", "thinking off"],
)
def test_a_row_that_would_be_learned_wrongly_is_refused(template, row, tmp_path):
    with pytest.raises(qr.InputError, match=r"line 1: .*--no-chat-template"):
        read(tmp_path, chat_tokenizer(template), row)


@pytest.mark.parametrize("kind", ["chat", "calls", "slow", "no template"])
def test_the_work_on_a_whole_chat_is_linear_in_its_turns(kind, tmp_path, monkeypatch):
    tokenizer, work = chat_tokenizer(FULL), []
    if kind in ("slow", "no template"):
        tokenizer = ByT5Tokenizer()
        tokenizer.chat_template = PLAIN.replace("<end>", "</s>") if kind == "slow" else None

    def counted(real):
        def method(self, given, *more):
            work[-1] += len(given)
            return real(self, given, *more)

        return method

    for owner, name in ((ChatTemplate, "render"), (tokenizing._TextTokenizer, "encode")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    turns, said = [assistant("a"), user("q")], "a"
    if kind == "calls":
        turns = [assistant("", tool_calls=[call("f", {})]), {"role": "tool", "content": "r"}]
        said = "<call>f{}</call>"
    for rounds in (25, 100):
        work.append(0)
        row = {"messages": [user("q"), *turns * rounds]}
        (sequence,), _ = read(tmp_path, tokenizer, row, seq_len=2**14)
        assert [text for text, loss in sequence if loss] == [said + tokenizer.eos_token] * rounds
    assert work[1] < 5 * work[0]


def test_a_long_chat_whose_prompts_count_the_turns(tmp_path):
    template = "{% for m in messages %}{{ loop.index0 }}: {{ m.content }}<end>{% endfor %}"
    template += "{% if add_generation_prompt %}{{ messages | length }}: {% endif %}"
    row = {"messages": [user("q"), assistant("a")] * 10}
    (sequence,), _ = read(tmp_path, chat_tokenizer(template), row)
    assert [text for text, loss in sequence if loss] == ["a<end>"] * 10


@pytest.mark.parametrize(
    "today", ["{{ strftime_now('%d %b %Y') }}", "{% set f = '%d %b %Y' %}{{ strftime_now(f) }}"]
)
def test_the_date_is_the_one_that_was_pinned(today):
    tokenizer = chat_tokenizer(today + PLAIN)
    pinned = ChatTemplate(tokenizer, "2020-02-03")
    assert pinned.try_render([user("q")]) == "03 Feb 2020[user]q<end>"
    now = ChatTemplate(tokenizer, datetime.date.today().isoformat())
    assert now.try_render([user("q")]) == tokenizer.apply_chat_template([user("q")], tokenize=False)


@pytest.mark.parametrize(
    ("chats", "out"), [("data", None), ("eval_data", "results"), ("general_data", "results")]
)
def test_a_comparison_has_the_same_tokens_and_folder_on_the_next_day(
    chats, out, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    chat_tokenizer("{{ strftime_now('%d') }}" + PLAIN).save_pretrained("model")
    small_config().save_pretrained("model")
    Path("text.txt").write_text(" ".join(map(str, range(200))))
    rows = (json.dumps({"prompt": f"q{n}", "answer": "a"}) for n in range(20))
    Path("rows.jsonl").write_text("\n".join(rows))
    given = {"data": "text.txt", "general_data": "text.txt", chats: "rows.jsonl", "out": out}
    settings = CompareSettings(model="model/config.json", backends=(), seq_len=32, steps=2, **given)
    seen = []
    for day in (1, 2):
        dates = types.SimpleNamespace(today=lambda day=day: datetime.date(2020, 1, day))
        monkeypatch.setattr(reading, "datetime", types.SimpleNamespace(date=dates))
        with prepare_comparison(settings, SilentListener(), None) as (inputs, specs, scratch, _):
            folder = Path(out or default_folder(inputs.shared))
            seen.append((folder, inputs.shared["data"], (scratch / "general").read_bytes()))
        (folder / "runs").mkdir(parents=True, exist_ok=True)
        record = new_record(specs[0], 0, 1e-3, inputs.shared, {"status": "oom", "detail": ""})
        (folder / "runs" / "0001.json").write_text(json.dumps(record.to_json()))
    assert seen[0] == seen[1]
