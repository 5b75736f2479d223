import csv
import gzip
import io
import json
import lzma
import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xopen import xopen

from qrotary_bench import text_files
from qrotary_bench.data.corpus import PAD, Batch
from qrotary_bench.data.reading import ReadOptions
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.training.tasks.causal_lm import open_reader

TINY, END = ModelChoice.find("tiny"), "<|endoftext|>"
PAIRS = [("Où est le café?", 'Là, "près" d\'ici;\n5 €'), ("NA", "007"), ("null", "1.50")]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
EXPECTED = [[(f"{question}\n", False), (answer + END, True)] for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=PAIRS, header=("question", "answer"), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return file.getvalue()


def reader(folder, name, content, seq_len=64, model=TINY, **options):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return open_reader(model, seq_len, ReadOptions(**options), str(folder / name))


def decoded(source):
    return [source.decode_row(row) for row in source]


FORMS = {
    "a.jsonl": JSONL,
    "blank.jsonl": "\n" + JSONL.replace("}\n", "}\n\n") + "{}\n",
    "case.JSONL": JSONL.replace('"question"', '" Question "'),
    "numbers.jsonl": JSONL.replace('"1.50"', "1.50"),
    "pasted.jsonl": f"```json\n// Three rows\n{JSONL}```",
    "gaps.jsonl": '{"answer": "no question"}\n' + JSONL + '{"question": "no answer"}\n',
    "pasted.csv": f"```csv\n{table()}```\n",
    "misnamed.txt": JSONL,
    "list.json": json.dumps(ROWS, indent=2),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "pandas.json": pd.DataFrame(ROWS).to_json(),
    "a.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "declared.csv": "sep=;\n" + table(delimiter=";"),
    "titled.csv": "My questions, 2026\n\n" + table(header=("Question", " ANSWER")) + ",\n\n",
    "a.tsv": table(delimiter="\t"),
    "excel.txt": table(delimiter="\t"),
    "alpaca.json": json.dumps([{"instruction": q, "input": "", "output": a} for q, a in PAIRS]),
}
ENCODINGS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be without a mark": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode("cp1252")),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("save", ENCODINGS)
def test_every_form_gives_the_same_tokens(name, save, tmp_path, cli):
    source = reader(tmp_path, name, ENCODINGS[save](FORMS[name]))
    assert decoded(source) == EXPECTED
    out = json.loads(cli("data", "--model", "tiny", "--seq-len", 64, "--data", name, "--json")[1])
    assert (out["tokens"], out["digest"]) == (source.num_tokens, source.summary()["digest"])


def test_parquet_a_folder_and_a_saved_data_set(tmp_path):
    (tmp_path / "set").mkdir()
    pd.DataFrame(ROWS[:2]).to_parquet(tmp_path / "set" / "train-0.parquet")
    (tmp_path / "set" / "train-1.csv").write_text(table(PAIRS[2:]))
    (tmp_path / "set" / "test.csv").write_text(table([("held", "out")]))
    (tmp_path / "set" / "README.md").write_text("About this data")
    pytest.importorskip("datasets").Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    for name in ("set", "saved"):
        assert decoded(open_reader(TINY, 64, ReadOptions(), str(tmp_path / name))) == EXPECTED


def test_a_hub_name_goes_through_datasets(cli, monkeypatch, tmp_path):
    """`datasets` loads a local folder of that name as it would a Hub data set."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    Path("owner/name").mkdir(parents=True)
    Path("owner/name/train.jsonl").write_text(JSONL * 2)
    Path("owner/name/test.jsonl").write_text(JSONL)
    assert decoded(open_reader(TINY, 64, ReadOptions(), "owner/name::test")) == EXPECTED
    summary = json.loads(cli("data", "--model", "tiny", "--data", "owner/name:", "--json")[1])
    assert summary["rows"] == 6
    status, _, err = cli("data", "--model", "tiny", "--data", "owner/name::dev")
    assert status == 2 and "owner/name[:config[:split]]" in err


CELLS = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0\r\ufeff\x1a"), max_size=12
)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_any_text_survives_csv_and_json(cells, separator):
    pairs = [(f"q{a}.", f"a{b}.") for a, b in cells]
    expected = [[(f"{q}\n", False), (a + END, True)] for q, a in pairs]
    lines = "\n".join(
        json.dumps({"prompt": q, "completion": a}, ensure_ascii=False) for q, a in pairs
    )
    with tempfile.TemporaryDirectory() as folder:
        assert (
            decoded(reader(Path(folder), "a.csv", table(pairs, delimiter=separator), 128))
            == expected
        )
        assert decoded(reader(Path(folder), "a.jsonl", lines, 128)) == expected


@pytest.mark.parametrize("block", [7, 64, 2**18])
@pytest.mark.parametrize("name", ["a.jsonl", "list.json", "a.csv"])
def test_the_read_block_size_changes_nothing(block, name, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK", block)
    files = {"a.jsonl": JSONL * 9, "list.json": json.dumps(ROWS * 9), "a.csv": table(PAIRS * 9)}
    assert decoded(reader(tmp_path, name, files[name].replace("\n", "\r\n"))) == EXPECTED * 9


def test_long_text_is_split_into_sequences_without_loss_of_text(tmp_path):
    text = " ".join(f"word{number}" for number in range(30_000))
    windows = decoded(reader(tmp_path, "a.txt", f"\n{text}\n", seq_len=100))
    assert "".join(segment for window in windows for segment, _ in window) == text + END


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"question": "x", "answer": \n' + JSONL, "line 4:.*JSON"),
        ("a.jsonl", JSONL + '{"question": "x", "answer": "y', "line 4:.*JSON"),
        ("a.jsonl", JSONL + "17\n", "line 4:.*object"),
        ("a.jsonl", JSONL + '{"query": "x", "answer": "y"}', "line 4:.*'query'.*--text-column"),
        ("a.jsonl", '{"text": "a", "prompt": "b", "answer": "c"}', r"prompt/answer.* text\b"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "key.*'text'"),
        ("a.jsonl", '{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", JSONL + '{"question": "x", "answer": {"a": 1}}', "line 4:.*answer.*list"),
        ("a.jsonl", '{"text": "a", "x": ' + "[" * 5000, " 100 levels"),
        ("a.jsonl", '{"messages": [{"who": "me"}]}', "role.*content"),
        ("a.json", json.dumps(ROWS)[:-1], "truncated"),
        ("a.csv", table() + "a,b,c\n", r"line 6:.*\b3\b.*\b2\b"),
        ("a.csv", table() + 'a,"b\nc,d\n', "line 6:.*end of data"),
        ("a.csv", "x,y\n1,2\n", "line 1:.*'x'.*'y'.*--text-column"),
        ("a.csv", "text,Text\n1,2\n", "line 1:.*columns.*'text'"),
        ("a.txt", "é\n".encode() * 3 + b"caf\xe9 ", "line 4:.*0xe9.*--encoding"),
        ("a.txt", "Нет".encode("cp1251"), "line 1.*--encoding"),
        ("a.txt", b"PK\x03\x04\x00\x00 some archive", "archive"),
        ("a.txt", " \n", "empty"),
        ("a.txt.gz", gzip.compress(b"text " * 999, mtime=0)[:-9], "end-of-stream"),
        ("a.parquet", b"PAR1 cut", "Parquet.*footer"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_files_error_has_its_name_line_and_cause(name, content, message, tmp_path, cli):
    reader(tmp_path, name, content)
    status, out, err = cli("compare", "--model", "tiny", "--data", name)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert name in err and re.search(message, err)


def test_flags_name_the_columns_and_the_encoding(tmp_path):
    content = table([("Привет", "мир")], ("In", "Out")).encode("cp1251")
    source = reader(
        tmp_path,
        "a.csv",
        content,
        encoding="cp1251",
        prompt_column="in",
        answer_column="Out",
        loss_on="all",
    )
    assert decoded(source) == [[(f"Привет\nмир{END}", True)]]


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_a_folder_of_compressed_files(suffix, tmp_path):
    files = {"a.csv": table(PAIRS[:2]).encode(), "b.parquet": pd.DataFrame(ROWS[2:]).to_parquet()}
    for name, content in files.items():
        with xopen(tmp_path / f"{name}.{suffix}", "wb", threads=0) as file:
            file.write(content)
    assert decoded(open_reader(TINY, 64, ReadOptions(), str(tmp_path))) == EXPECTED


def test_a_guessed_encoding_is_named_before_training_and_in_the_record(cli):
    rows = table([(f"{number} été", "oui") for number in range(30)])
    Path("clean.csv").write_text(rows, encoding="utf-8")
    Path("windows.csv").write_text(rows.replace("oui", "non"), encoding="cp1252")
    assert "guess" not in cli("data", "--model", "tiny", "--data", "clean.csv")[1]
    words = ["data", "--model", "tiny", "--data", "windows.csv"]
    assert re.search("guess.*cp1252", cli(*words)[1])
    assert "guess" not in cli(*words, "--encoding", "cp1252")[1]
    words = (
        "--model tiny --data clean.csv --eval-data windows.csv --steps 4 --backend dense --out a"
    )
    assert re.search("guess.*cp1252", cli("train", *words.split(), "--samples", 0)[2])
    assert json.loads(Path("a/run.json").read_text())["data"]["guessed_encodings"] == ["cp1252"]


def test_moving_a_batch_moves_its_extra_inputs():
    batch = Batch.from_rows(np.array([[1, 2]], dtype=np.int32))
    moved = batch._replace(inputs={"mask": batch.ids, "flag": True}).to("meta")
    assert moved.inputs["mask"].is_meta and moved.inputs["flag"] is True


def test_skipped_and_cut_rows_are_counted(tmp_path):
    source = reader(
        tmp_path, "a.csv", table([("q", "a"), ("q", ""), ("q" * 9, "a"), ("q", "a" * 9)]), 8
    )
    assert len(list(source)) == 2
    assert [source.summary()[key] for key in ("rows", "skipped", "cut", "tokens")] == [4, 2, 1, 12]


@pytest.mark.hub
def test_chats_use_the_template_and_only_answers_carry_loss(tmp_path):
    model = ModelChoice.find("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False)
    turns = [("user", "Hi"), ("assistant", "Hello"), ("user", "Hello"), ("assistant", "Bye")]
    messages = [{"role": role, "content": text} for role, text in turns]
    shared = [
        {"from": {"user": "human", "assistant": "gpt"}[role], "value": text} for role, text in turns
    ]
    content = json.dumps({"messages": messages}) + "\n" + json.dumps({"conversations": shared})
    first, second = decoded(reader(tmp_path, "a.jsonl", content, 128, model))
    assert first == second
    assert "".join(text for text, _ in first) == model.tokenizer().apply_chat_template(
        messages, tokenize=False
    )
    assert [text for text, loss in first if loss] == ["Hello<|im_end|>", "Bye<|im_end|>"]


def test_padding_is_masked_by_position_not_by_id():
    batch = Batch.from_rows(
        np.array([[~7, ~0, 0, 256, PAD], [5, 0, PAD, PAD, PAD]], dtype=np.int32)
    )
    assert batch.ids.tolist() == [[7, 0, 0, 256], [5, 0, 0, 0]]
    assert (batch.label_positions.tolist(), batch.targets.tolist(), batch.tokens) == (
        [1, 2, 4],
        [0, 256, 0],
        6,
    )
