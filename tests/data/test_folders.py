"""Which files of a folder are read, and tables, pipes and unsupported files."""

import gzip
import io
import json
import os
import shutil
import tarfile
import threading
import zipfile
from pathlib import Path

import pandas as pd
import pyarrow
import pytest

import qrotary_bench as qr
from qrotary_bench.data.reading import ReadOptions, Rules, format_summary
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.training.tasks.causal_lm import open_reader

TINY = ModelChoice.find("tiny")


def texts(path, held_out=False):
    reader = open_reader(TINY, 128, ReadOptions(), str(path), held_out=held_out)
    found = ["".join(text for text, _ in reader.decode_row(row)) for row in reader]
    return [text.removesuffix("<|endoftext|>") for text in found], reader.summary()


def left_out(summary):
    """Return the stored reason for each file that was left out, by its name."""
    return dict(entry.removesuffix(")").split(" (") for entry in summary["parts"]["Left out"])


def write(folder, *names):
    """Write files whose only row is their own name."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}))


@pytest.mark.parametrize(
    ("training", "held"),
    [
        ("pretrain_train.jsonl", "pretrain_test.jsonl"),
        ("training_data/train.jsonl", "training_data/test.jsonl"),
        ("data.jsonl", "Test (1).jsonl"),
        ("myTrainSet.json", "myValidationSet.json"),
        ("data/train-00000-of-00002-a09b74b3.json", "data/validation-00000-of-00001.json"),
        ("data/train_sft-00000-of-00001.json", "data/test_sft-00000-of-00001.json"),
        ("train/blood-test.txt", "test/training-plan.txt"),
        ("en/train/0000.json", "en/dev/0000.json"),
        ("license_questions.jsonl", "evals.jsonl"),
        ("latest-contest.json", "held_out.json"),
        ("c4-train.00000-of-01024.json", "c4-validation.00000-of-00008.json"),
    ],
)
def test_data_and_eval_data_split_a_folder_by_the_same_rule(training, held, tmp_path):
    write(tmp_path, training, held, "README.md", "dataset_infos.json", ".cache/a.json", "a.xlsx")
    for held_out, expected in ((False, training), (True, held)):
        found, summary = texts(tmp_path, held_out)
        assert found == [expected]
        parts, printed = summary["parts"], format_summary(summary)
        assert (parts["Training data"], parts["Held out from training"]) == ([training], [held])
        assert left_out(summary)["a.xlsx"] == "a workbook"
        assert all(name in printed for name in (training, held, "README.md", ".cache", "a.xlsx"))


def test_a_folder_of_one_kind_is_read_whole_unless_it_is_held_out(tmp_path):
    write(tmp_path, "a/a.json", "a/A.json", "a/notice-2021.json", "b/test.json")
    assert len(texts(tmp_path / "a")[0]) == len(texts(tmp_path / "a", held_out=True)[0]) == 3
    with pytest.raises(qr.InputError, match=r"test\.json"):
        texts(tmp_path / "b")
    assert texts(tmp_path / "b/test.json")[0] == texts(tmp_path / "b", True)[0] == ["b/test.json"]
    assert len([*open_reader(TINY, 128, ReadOptions(), str(tmp_path / "b"), Rules(2))]) == 1


def test_links_are_followed_once(tmp_path):
    write(tmp_path, "elsewhere/b.json", "data/a.json")
    for name, target in (("more", "elsewhere"), ("loop", "data"), ("gone.json", "nothing")):
        (tmp_path / "data" / name).symlink_to(tmp_path / target)
    found, summary = texts(tmp_path / "data")
    assert found == ["data/a.json", "elsewhere/b.json"]
    assert "broken" in left_out(summary)["gone.json"] and "above" in left_out(summary)["loop"]


def test_no_link_brings_held_out_data_in(tmp_path):
    write(tmp_path, "other.json", "data/train.json", "data/test/a.json", "data/raw/b.json")
    for name, target in (("latest", "test"), ("dev.json", "raw/b.json"), ("up", "..")):
        (tmp_path / "data" / name).symlink_to(target)
    found, summary = texts(tmp_path / "data")
    assert found == ["data/train.json"] and "test/a.json" in left_out(summary)["latest/a.json"]


def test_model_and_metadata_files_are_left_out(tmp_path):
    others = ["config.json", "model.safetensors", "merges.txt", "metadata.json", "requirements.txt"]
    others += ["lora/adapter_config.json", "lora/adapter_model.bin", "lora/notes.txt"]
    write(tmp_path, "a.json", *others)
    found, summary = texts(tmp_path)
    assert found == ["a.json"] and left_out(summary)["lora"] == "a model"


def test_saved_splits_and_their_caches(tmp_path):
    datasets = pytest.importorskip("datasets")
    splits = {n: datasets.Dataset.from_dict({"text": [n]}) for n in ("train", "test", "unlabelled")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": "mapped"})
    assert (texts(tmp_path)[0], texts(tmp_path, held_out=True)[0]) == (["train"], ["test"])


@pytest.mark.parametrize("out", [".", "results"])
def test_our_own_output_is_never_data(out, cli):
    Path("a.txt").write_text(" ".join(map(str, range(99))))
    command = ["--model", "tiny", "--data", ".", "--seq-len", 16]
    before = json.loads(cli("data", *command, "--json")[1])
    command += ["--steps", 1, "--backend", "dense", "--samples", 0, "--out", out, "--resume"]
    assert cli("train", *command)[0] == 0
    shutil.copytree(Path(__file__).parents[1] / "reports/format-1", "compared")
    qr.load_report("compared").save("merged")
    after = json.loads(cli("data", *command[:6], "--json")[1])
    assert (after["digest"], after["files"]) == (before["digest"], 1)
    status, _, err = cli("train", *command)
    assert status == 0 and "finished" in err


def arrow(kind):
    file, table = io.BytesIO(), pyarrow.table({"text": ["one", "two"]})
    with kind(file, table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


TABLES = {
    "a.arrow": arrow(pyarrow.ipc.new_stream),
    "a.feather": arrow(pyarrow.ipc.new_file),
    "a.arrow.gz": gzip.compress(arrow(pyarrow.ipc.new_stream)),
    "a.parquet": pd.DataFrame({"text": ["one", "two"]}).to_parquet(),
    "a.csv": b"id,text\n1,one\n2,two\n",
    "a.jsonl.gz": gzip.compress(b'{"text": "one"}\n{"text": "two"}'),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_from_a_file_and_through_a_pipe(name, tmp_path):
    (tmp_path / name).write_bytes(TABLES[name])
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[TABLES[name]]).start()
    assert texts(tmp_path / "pipe")[0] == texts(tmp_path / name)[0] == ["one", "two"]


def test_a_long_pipe_is_read_whole(tmp_path):
    text = " ".join(map(str, range(60_000)))
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_text, args=[text]).start()
    assert "".join(texts(tmp_path / "pipe")[0]) == text


@pytest.mark.parametrize(
    ("name", "kind"),
    [("a.xlsx", "workbook"), ("a.csv", "workbook"), ("a.zip", "archive"), ("a.tar.gz", "archive")],
)
def test_an_unsupported_file_is_refused_with_its_kind(name, kind, tmp_path):
    if "tar" in name:
        with tarfile.open(tmp_path / name, "w:gz") as file:
            file.addfile(tarfile.TarInfo("a.txt"))
    else:
        with zipfile.ZipFile(tmp_path / name, "w") as file:
            file.writestr("[Content_Types].xml" if "book" in kind else "a.txt", "text")
    with pytest.raises(qr.InputError, match=f"{name}.* {kind}") as error:
        texts(tmp_path / name)
    assert "--encoding" not in str(error.value)


def test_a_header_is_a_record_and_not_a_line(tmp_path):
    cell = "As a table:\nquestion,answer\nq,a"
    (tmp_path / "a.csv").write_text(f'text\n"{cell}"\nmore\n')
    assert texts(tmp_path / "a.csv")[0] == [cell, "more"]
    lines = ["first", "formats: image; text; audio", "input;output", "third", "fourth"]
    (tmp_path / "a.csv").write_text("\n".join(["text", *lines]))
    assert texts(tmp_path / "a.csv")[0] == lines
    (tmp_path / "prose").write_text("Words, text, and more")
    assert texts(tmp_path / "prose")[0] == ["Words, text, and more"]
    (tmp_path / "a.csv").write_text(',text,"A\nnote"\n0,one,x\n')
    found, summary = texts(tmp_path / "a.csv")
    assert found == ["one"]
    assert [*summary["ignored"]] == ["the column a_note", "the column number_1"]


def test_a_named_encoding_is_in_the_summary(cli):
    Path("a.txt").write_text("dağ çiçeği", encoding="cp1254")
    out = cli("data", "--model", "tiny", "--data", "a.txt", "--encoding", "cp1254")[1]
    assert "dağ çiçeği" in out and "cp1254" in out and "guess" not in out
    Path("a.txt").write_text("text", encoding="utf-16-le")
    status, _, err = cli("data", "--model", "tiny", "--data", "a.txt", "--encoding", "utf-16")
    assert status == 2 and "--encoding" in err
