"""Which sequences are trained on, and which are held out or used for validation."""

import random

import numpy as np
import pytest

from qrotary_bench.data import corpus
from qrotary_bench.data.corpus import (
    DataAmount,
    StoredSplit,
    splits_digest,
    write_rows,
    write_splits,
)
from qrotary_bench.data.reading import ReadOptions, Rules
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.training.tasks.causal_lm import open_reader

TINY = ModelChoice.find("tiny")


def reader(folder, prompts, name="rows.csv", end="", **rules):
    (folder / name).write_text("prompt,answer\n" + "".join(f"{p},a\n" for p in prompts) + end)
    return open_reader(TINY, 64, ReadOptions(), str(folder / name), Rules(**rules))


def number(ids):
    return int(TINY.tokenizer().decode(ids.tolist()).partition("\n")[0])


def prompts_in(folder, name):
    split = StoredSplit(folder / name)
    rows = (split.row(index) for index in range(len(split)))
    return [number(~row[row < 0]) for row in rows]


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("eval_file", [False, True])
def test_only_copies_of_reserved_rows_are_dropped_and_counted(tmp_path, validate, eval_file):
    draw = random.Random(0)
    prompts = [n for n in range(60) for _ in range(draw.randint(1, 5))]
    held_out = reader(tmp_path, range(55, 65), "other.csv") if eval_file else None
    summary = write_splits(
        tmp_path, reader(tmp_path, prompts), held_out, DataAmount(10), 16, validate
    )
    train, heldout, validation = (prompts_in(tmp_path, name) for name in corpus.SPLITS[:3])

    reserved = {*heldout, *validation}
    assert len(reserved) == len(heldout + validation) == (10 if eval_file else 6) + 6 * validate
    assert sorted(train) == sorted(n for n in prompts if n not in reserved)
    taken = len(validation) + len(heldout) * (not eval_file)
    assert summary["heldout_copies"] == len(prompts) - len(train) - taken > 0


def test_a_short_run_draws_from_all_of_a_sorted_file(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_LEGACY_POOL", 100)
    for version, reach in ((3, 1000), (2, 160)):
        source = reader(tmp_path, range(1000), version=version)
        write_splits(tmp_path, source, None, DataAmount(16), 16)
        batch = StoredSplit(tmp_path / "train").shuffled_batch(0, 0, 16)
        drawn = [*map(number, batch.ids)]
        for numbers in (drawn, prompts_in(tmp_path, "heldout")):
            assert 0.7 * reach < max(numbers) < reach


@pytest.mark.parametrize("text_len", [None, 64])
def test_an_extended_run_keeps_its_split_and_repeats_no_row(tmp_path, monkeypatch, text_len):
    monkeypatch.setattr(corpus, "MIN_READ", DataAmount(50, 10**6))

    def write(wanted, pool_size=None):
        source = reader(tmp_path, range(900), end='"broken at the very end', text_len=text_len)
        summary = write_splits(tmp_path, source, None, wanted, 4, False, pool_size)
        train = StoredSplit(tmp_path / "train")
        order = [tuple(train.shuffled_batch(1, n, 1).ids[0].tolist()) for n in range(len(train))]
        return summary, source.digest_width, prompts_in(tmp_path, "heldout"), order

    first, width, heldout, order = write(DataAmount(10))
    assert (first["rows"], first["pool"], first["whole"]) == (70, 70, False)
    second, _, later_heldout, later_order = write(DataAmount(tokens=1500), first["pool"])
    assert 1500 <= second["tokens"] < 1510 and later_heldout == heldout
    assert later_order[: len(order)] == order and len(set(later_order)) == len(later_order) > 200
    assert splits_digest(tmp_path, width, first) == first["digest"] != second["digest"]


@pytest.mark.parametrize(("rows", "expected"), [(100, 2), (900, 24)])
def test_extra_sequences_are_held_out_of_compare_and_come_last_in_train(tmp_path, rows, expected):
    def write(name, validate, **rules):
        (tmp_path / name).mkdir()
        source = reader(tmp_path, [*range(rows)] * 2, **rules)
        sizes = write_splits(tmp_path / name, source, None, None, 8, validate)["sequences"]
        drawn = StoredSplit(tmp_path / name / "train").shuffled_batch(0, 0, sizes["train"])
        return [*map(number, drawn.ids)]

    drawn = write("compare", True)
    extra = prompts_in(tmp_path / "compare", "extra")
    others = [n for s in ("heldout", "validation") for n in prompts_in(tmp_path / "compare", s)]
    assert len(set(extra)) == expected and set(extra).isdisjoint(drawn + others)
    assert set(write("train", False)[-expected:]) == set(extra)
    assert set(write("earlier", True, version=3)) == {*drawn, *extra}


def test_extra_sequences_of_other_data_are_none_that_are_trained_on(tmp_path):
    held_out = reader(tmp_path, range(50, 70), "other.csv")
    write_splits(tmp_path, reader(tmp_path, range(60)), held_out, None, 5)
    heldout, extra = (set(prompts_in(tmp_path, name)) for name in ("heldout", "extra"))
    assert extra == set(range(60, 70)) - heldout


def test_a_run_extended_to_all_the_data_keeps_its_split(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MIN_READ", DataAmount(50, 10**6))
    summary, found = {}, []
    for wanted in (DataAmount(10), None, None):
        source = reader(tmp_path, range(200))
        summary = write_splits(tmp_path, source, None, wanted, 4, False, summary.get("pool"))
        found.append((summary["whole"], prompts_in(tmp_path, "heldout")))
    assert found[1] == found[2] == (True, found[0][1]) and not found[0][0]


def test_an_epoch_draws_every_sequence_once(tmp_path):
    rows = [np.full(2 + n % 3, n, "<i4") for n in range(10)]
    write_rows(tmp_path / "train", (row.tobytes() for row in rows))
    batch = StoredSplit(tmp_path / "train").shuffled_batch(seed=3, start=0, count=20)
    drawn = batch.ids[:, 0].tolist()
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == [*range(10)] and drawn[:10] != drawn[10:]
    assert batch.lengths == tuple(2 + n % 3 for n in drawn)
