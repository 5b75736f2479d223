"""No row is lost to a dialect detected at a file's start, and limits hold in every format."""

import csv
import gzip
import json
import tracemalloc

import pandas as pd
import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet as pq
import pytest

import qrotary_bench as qr
from qrotary_bench import text_files
from qrotary_bench.data import csv_rows, reading, table_rows
from qrotary_bench.data.reading import ReadOptions, ReadStats, Rules
from qrotary_bench.data.sources import read_examples

PLAIN = [(f"Question {n}", f"Answer {n}.") for n in range(600)]
QUOTATION = [("First", '"Stay,'), ("Second", "he said"), ("Third", 'and left."')]


def read(path, version=3):
    return read_examples(str(path), ReadOptions(), ReadStats(), False, Rules(version))


def pairs(path, version=3):
    return [tuple(turn.message["content"] for turn in row.turns) for row in read(path, version)]


def unquoted(path, rows, separator="\t", header=("prompt", "answer")):
    path.write_text("".join(separator.join(row) + "\n" for row in (header, *rows)))
    return path


@pytest.mark.parametrize("separator", "\t,;|")
@pytest.mark.parametrize("before", [0, 600])
@pytest.mark.parametrize("more", [(), ("note",)])
def test_a_quotation_never_swallows_rows(separator, before, more, tmp_path):
    rows = [("First", '"Stay'), *QUOTATION[1:]]
    rows = [*PLAIN[:before], *rows, *PLAIN[:9]]
    path = unquoted(tmp_path / "a.csv", rows, separator, ("prompt", "answer", *more))
    with pytest.raises(qr.InputError, match=f"line {before + 2}: .* line {before + 4}"):
        pairs(path)


@pytest.mark.parametrize("separator", "\t,;")
@pytest.mark.parametrize(
    "cells",
    [
        ["two\nlines"],
        ["Dear Bob,\nthanks, and bye"],
        ["def f():\n\treturn 1"],
        ["x|y\n1|2\n3|4"],
        ["like\nwhole|rows", *["plain"] * 600, 'a late "quote"'],
        ["like\nwhole|rows"] * 9,
    ],
    ids=range(6),
)
def test_cells_that_pandas_quoted_stay_cells(separator, cells, tmp_path):
    rows = [*PLAIN[:3], *(("q", cell.replace("|", separator)) for cell in cells)]
    frame = pd.DataFrame(rows, columns=["prompt", "answer"])
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        frame.to_csv(tmp_path / "a.csv", sep=separator, index=False, quoting=quoting)
        assert pairs(tmp_path / "a.csv") == rows


def test_quotes_are_text_in_a_tsv_that_escapes_none(tmp_path):
    rows = [("Say it", '"Hello."'), ("Size", 'A 5" nail')]
    assert pairs(unquoted(tmp_path / "a.tsv", rows)) == rows
    with pytest.raises(qr.InputError, match="line 603"):
        pairs(unquoted(tmp_path / "a.tsv", PLAIN + rows))
    with pytest.raises(qr.InputError, match="line 604"):
        pairs(unquoted(tmp_path / "a.tsv", [*rows, *PLAIN, ("q", '"two\nlines"')]))


@pytest.mark.parametrize("later", ["answer,prompt\na,q", "prompt;answer\nq;a, b", "q;a", "q\ta"])
def test_a_second_table_is_refused(later, tmp_path):
    with pytest.raises(qr.InputError, match="line 602"):
        pairs(unquoted(tmp_path / "a.csv", [*PLAIN, [later]], ","))


def test_leading_blank_lines_repeated_headers_and_trailing_commas(tmp_path):
    (tmp_path / "a.csv").write_text("\n" * 600 + "prompt,answer\nq,a\nPrompt,Answer\nr,b\n")
    assert pairs(tmp_path / "a.csv") == [("q", "a"), ("r", "b")]
    (tmp_path / "a.txt").write_text("\n" * 2**19 + '{"prompt": "q", "answer": "a"}')
    assert pairs(tmp_path / "a.txt") == [("q", "a")]
    (tmp_path / "a.csv").write_text("text\nDear Bob,\nBye\n")
    assert [row.text for row in read(tmp_path / "a.csv")] == ["Dear Bob,", "Bye"]


def test_a_stored_run_gets_the_rows_that_it_began_with(tmp_path):
    joined = "Stay,\nSecond\the said\nThird\tand left."
    assert pairs(unquoted(tmp_path / "a.tsv", QUOTATION), version=2) == [("First", joined)]
    (tmp_path / "a.csv").write_text("prompt,answer\nq,Hayır", encoding="cp1254")  # noqa: RUF001
    assert pairs(tmp_path / "a.csv", version=2) == [("q", "Hayýr")]


@pytest.fixture
def small_limits(monkeypatch):
    small = {"MAX_VALUES": 2**12, "MAX_SKIPPED": 2**10, "MAX_BLANK": 2**19}
    small |= {"MAX_DECOMPRESSED": 2**21, "MAX_ROW_CHARACTERS": 2**20}
    modules = text_files, reading, table_rows, csv_rows
    assert small.keys() <= {name for module in modules for name in vars(module)}
    for module in modules:
        for name in small.keys() & vars(module).keys():
            monkeypatch.setattr(module, name, small[name])


@pytest.mark.parametrize(
    ("name", "start", "filler", "limit"),
    [
        *((f"a.{kind}", "", "\n", 2**19) for kind in ("txt", "csv", "jsonl")),
        ("a.txt", "café", "\n", 2**21),
        ("a.jsonl", '{"text": "a", "x": [', "[],", 2**12),
        ("a.jsonl", "", "[],", 2**10),
        ("a.jsonl", "", "#\n", 2**10),
        ("a.jsonl", "", ",", 2**21),
        ("a.jsonl", "", '{"prompt": "q", "answer": ""}\n', 2**10),
        ("a.jsonl", "", json.dumps({"text": "a", "x": "x" * 2**16}), 2**21),
        ("a.jsonl", json.dumps({"messages": json.dumps([[]] * 2**13)}), "{}", 2**12),
        ("a.csv", "prompt,answer\n", ",\n", 2**10),
        ("a.csv", "prompt,answer\n", "prompt,answer\n", 2**10),
        ("a.csv", "prompt,answer\n", '"a\n",', 2**12),
        ("a.csv", "text" + ",x" * 2**14 + "\n", "a\n", 2**14),
    ],
    ids=lambda value: ascii(str(value)[:10]),
)
def test_a_file_with_nothing_to_train_on_is_refused_before_its_end(
    name, start, filler, limit, tmp_path, small_limits
):
    repeated = gzip.compress(filler.encode() * (2**20 // len(filler)))
    content = gzip.compress(start.encode("cp1252")) + repeated * 8 + b"a broken end"
    (tmp_path / f"{name}.gz").write_bytes(content)
    with pytest.raises(qr.InputError, match=f" {limit:,} "):
        for item in read(tmp_path / f"{name}.gz"):
            list(item)


def test_commas_in_a_string_do_not_count_as_values(tmp_path, small_limits):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": '[],\\"' * 2**13}))
    assert [row.text for row in read(tmp_path / "a.jsonl")] == ['[],\\"' * 2**13]


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), [text])


def write_table(path, **columns):
    table = pa.table(columns)
    if path.suffix == ".parquet":
        pq.write_table(table, path, compression="zstd", store_schema=False)
    else:
        new = pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream
        with new(path, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as file:
            file.write_table(table)
    return path


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.arrow"])
def test_memory_is_proportional_to_the_rows_that_are_used(name, tmp_path):
    text = "word " * 100_000
    rows = read(write_table(tmp_path / name, text=repeated(text, 256)))
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        assert next(rows).text == text
        peak = tracemalloc.get_traced_memory()[1] + pa.total_allocated_bytes() - before
    finally:
        tracemalloc.stop()
    assert peak < 64 * len(text)


@pytest.mark.parametrize("name", ["a.parquet", "a.feather", "a.arrow"])
@pytest.mark.parametrize(
    ("columns", "limit"),
    [
        (lambda: {"text": ["a", "a" * (2**20 + 1)]}, 2**20),
        (
            lambda: {
                "text": ["a"],
                "x": pa.ListArray.from_arrays([0, 99], repeated("a" * 2**16, 99)),
            },
            2**20,
        ),
        (lambda: {"text": ["a"], "x": [[0] * 2**13]}, 2**12),
        (lambda: {"text": pa.nulls(2**12, pa.string())}, 2**10),
        (lambda: {"text": ["a" * 2**16 + str(n) for n in range(99)]}, 2**21),
    ],
    ids=["characters", "repeats", "values", "empty rows", "a batch"],
)
def test_a_table_has_the_same_limits(name, columns, limit, tmp_path, small_limits):
    with pytest.raises(qr.InputError, match=f" {limit:,} "):
        list(read(write_table(tmp_path / name, **columns())))
