"""The layouts of TRL, OpenAI, ShareGPT and Alpaca: what is rendered, and what carries loss."""

import json
import re

import pandas as pd
import pytest
from chats import FULL, PLAIN, assistant, call, chat_tokenizer, read, read_file, show, user
from data_layouts import CALLING, EARLIER, LAYOUTS, ONE, RESULT, TOOLS, TWO
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing
from transformers import ByT5Tokenizer

import qrotary_bench as qr
from qrotary_bench.data.reading import format_summary


@pytest.fixture(scope="module")
def tokenizer():
    return chat_tokenizer(FULL)


@pytest.mark.parametrize("form", ["jsonl", "csv", "pandas.csv", "parquet"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_in_each_kind_of_file(name, form, tokenizer, tmp_path):
    row, expected, ignored = LAYOUTS[name]
    path = tmp_path / f"rows.{form}"
    if form == "jsonl" or (form, name) == ("parquet", "parts"):  # Arrow has no text-or-list.
        path = path.with_suffix(".jsonl")
        path.write_text(json.dumps(row))
    elif form == "parquet":
        pd.DataFrame([row]).to_parquet(path)
    elif form == "pandas.csv":
        pd.DataFrame([row]).to_csv(path, index=False)
    else:
        cells = {k: json.dumps(v) if isinstance(v, list | dict) else v for k, v in row.items()}
        pd.DataFrame([cells]).to_csv(path, index=False)
    (sequence,), summary = read_file(path, tokenizer)
    assert show(sequence).replace("\n", "") == expected
    assert re.search(ignored, " ".join(summary["ignored"])) if ignored else "ignored" not in summary
    assert all(entry in format_summary(summary) for entry in summary.get("ignored", ()))


@pytest.mark.parametrize("bad", [False, 0, "False"])
@pytest.mark.parametrize("label", ["label", "kto_tag"])
def test_a_bad_answer_is_skipped_and_counted(label, bad, tokenizer, tmp_path):
    rows = [
        {"messages": [user("q"), assistant(a)], label: good} for a, good in (("x", bad), ("a", 1))
    ]
    (sequence,), summary = read(tmp_path, tokenizer, *rows, loss_on="all")
    assert show(sequence) == "«[user]q<end>\n[assistant]a<end>\n»"
    reason = f"a false {label}, which marks a bad answer"
    assert summary["skips"] == {reason: 1} and reason in format_summary(summary)


def test_a_data_set_that_keeps_turns_and_tools_as_json(tokenizer, tmp_path):
    datasets = pytest.importorskip("datasets")
    row = {**LAYOUTS["trl tools"][0], "tools": TOOLS}
    features = datasets.Features(dict.fromkeys(row, datasets.List(datasets.Json())))
    rows = datasets.Dataset.from_list([row], features)
    rows.save_to_disk(tmp_path / "saved")
    rows.to_parquet(tmp_path / "a.parquet")
    for name in ("saved", "a.parquet"):
        assert show(read_file(tmp_path / name, tokenizer)[0][0]).replace("\n", "") == CALLING


def test_chats_as_numpy_prints_them_and_with_sorted_keys(tokenizer, tmp_path):
    chat = [user("q"), assistant("a")]
    pd.DataFrame({"messages": [chat]}).to_parquet(tmp_path / "a.parquet")
    pd.read_parquet(tmp_path / "a.parquet").to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "a.jsonl").write_text(json.dumps(chat, sort_keys=True))
    (tmp_path / "a.json").write_text(json.dumps({"system": "s", "data": [{"messages": chat}]}))
    for name in ("a.csv", "a.jsonl", "a.json"):
        (sequence,), summary = read_file(tmp_path / name, tokenizer)
        assert show(sequence).replace("\n", "") == ONE
    assert summary["ignored"] == {"the file's system": 1}


def test_arrow_does_not_give_a_call_the_arguments_of_another(tokenizer, tmp_path):
    chats = [[user("q"), assistant("", tool_calls=[call("f", {name: 1})])] for name in "xy"]
    pd.DataFrame({"messages": chats}).to_parquet(tmp_path / "a.parquet")
    first, second = read_file(tmp_path / "a.parquet", tokenizer)[0]
    assert 'f{"x": 1}<' in show(first) and 'f{"y": 1}<' in show(second)


@pytest.mark.parametrize(
    ("turn", "cause"),
    [(assistant("", tool_calls=[call("f", {})]), "tool call"), (RESULT, "role tool")],
)
def test_a_row_whose_call_or_turn_the_template_drops_is_refused(turn, cause, tmp_path):
    template = PLAIN.replace("in messages", "in messages if m.role != 'tool'")
    with pytest.raises(qr.InputError, match=f"line 1: .*{cause}.*--no-chat-template"):
        read(tmp_path, chat_tokenizer(template), {"messages": [user("q"), turn, assistant("a")]})


def test_without_a_template_nothing_is_dropped_either(tmp_path):
    row = LAYOUTS["trl tools"][0]
    (sequence,), _ = read(tmp_path, chat_tokenizer(None), row)
    assert show(sequence) == (
        f"tools: {json.dumps(TOOLS)}\nuser: q\nassistant: "
        '«<tool_call>{"name": "f", "arguments": {"n": 7}}</tool_call><end>»'
        "tool: r\nassistant: «a<end>»"
    )
    (sequence,), _ = read(
        tmp_path, chat_tokenizer(None), {"prompt": "It is", "completion": " blue"}
    )
    assert show(sequence) == "It is« blue<end>»"
    row = {"chosen": "It is blue", "rejected": "It is brown"}
    assert read(tmp_path, chat_tokenizer(None), row)[0] == [sequence]


def test_answers_that_end_with_the_next_speakers_tag(tmp_path):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    template += "{% if add_generation_prompt %}<assistant>{% endif %}"
    tokenizer, row = chat_tokenizer(template, ["<user>"]), {"messages": [*EARLIER, assistant("a")]}
    for stops, last in ((["<user>"], "<user>"), ([], "<end>")):
        (sequence,), _ = read(tmp_path, tokenizer, row, stops=stops)
        assert show(sequence) == f"<user>p<assistant>«b<user>»q<assistant>«a{last}»"


def test_a_template_that_needs_content_parts_and_has_no_developer_role(tmp_path):
    template = PLAIN.replace("m.content", "m.content[0].text")
    template = template.replace("in messages", "in messages if m.role != 'developer'")
    row = {"messages": [{"role": "developer", "content": "s"}, user("q"), assistant("a")]}
    assert show(read(tmp_path, chat_tokenizer(template), row)[0][0]) == f"[system]s<end>{ONE}"


def test_a_tokenizer_without_offsets(tmp_path):
    tokenizer = ByT5Tokenizer()
    tokenizer.chat_template = PLAIN.replace("<end>", "</s>")
    (sequence,), _ = read(tmp_path, tokenizer, {"messages": [*EARLIER, assistant("a")]})
    assert show(sequence) == TWO.replace("<end>", "</s>")


def test_rendered_text_gets_no_second_bos_or_eos(tmp_path):
    tokenizer = chat_tokenizer(PLAIN)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", tokenizer.bos_token_id)]
    )
    sequences, _ = read(tmp_path, tokenizer, {"text": "<bos>q<end>\n"}, {"text": "q"})
    assert [*map(show, sequences)] == ["«<bos>q<end>»"] * 2
    row = {"prompt": "<bos>q", "answer": "a<end>"}
    assert show(read(tmp_path, tokenizer, row, no_chat_template=True)[0][0]) == "<bos>q\n«a<end>»"


TEXT = st.text("ab <>[]?\n/é", min_size=1, max_size=6).filter(str.strip)


@given(st.lists(st.tuples(TEXT, TEXT, st.booleans()), min_size=1, max_size=4))
def test_the_loss_is_on_the_answers_whatever_they_say(tmp_path_factory, rounds):
    messages, expected = [], ""
    for question, answer, has_loss in (*rounds, ("q", "a", True)):
        messages += [user(question), assistant(answer, weight=int(has_loss))]
        expected += f"[user]{question}<end>[assistant]"
        expected += f"«{answer}<end>»" if has_loss else f"{answer}<end>"
    folder = tmp_path_factory.mktemp("rows")
    assert show(read(folder, chat_tokenizer(PLAIN), {"messages": messages})[0][0]) == expected


def test_a_misspelled_role_that_leaves_no_answer_is_named(tmp_path):
    row = {"messages": [user("q"), {"role": "assistent", "content": "a"}]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    with pytest.raises(qr.InputError, match=r"rows\.jsonl.*no answer.*assistent"):
        read_file(tmp_path / "rows.jsonl", chat_tokenizer(PLAIN))
