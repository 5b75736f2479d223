"""`compare`'s served losses, against `train`, `export` and so stock transformers."""

import json
from pathlib import Path

import pandas as pd
import pytest
from serving import stock_loss
from support import hf_model


def test_a_rows_served_loss_is_that_of_its_export(cli, forked_workers):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    hf_model(vocab_size=257, initializer_range=0.1, **sizes).bfloat16().save_pretrained("base")
    for name, numbers in (("rows.csv", range(60)), ("eval.csv", range(60, 72))):
        Path(name).write_text("prompt,answer\n" + "".join(f"{n}+{n},{2 * n}\n" for n in numbers))
    words = "--model base --data rows.csv --eval-data eval.csv --steps 4 --lr 1e-3 --device cpu"
    more = "--backends nvfp4,gptq-int4,bnb-blockwise --baselines qlora --timing-runs 1 --out all"
    status, out, err = cli("compare", *words.split(), *more.split())
    assert status == 0, err
    table = pd.read_csv("all/summary.csv").set_index("backend")
    assert table.served_loss["dense"] == table.export_loss["dense"]
    assert pd.isna(table.served_loss["bnb-blockwise"]) and "int8" in table.detail["bnb-blockwise"]
    assert 0 < abs(table.served_loss["qlora"] - table.export_loss["qlora"]) < 0.3
    assert table.served_delta.notna().tolist() == [False, True, True, False, False]
    assert f"against {table.afterwards_loss['nvfp4']:.3f} for dense" in out
    Path("general.txt").write_text("One sequence.")
    words += " --samples 0 --general-data general.txt"
    for backend, column in (("nvfp4", "served_loss"), ("dense", "afterwards_loss")):
        assert cli("train", *words.split(), "--backend", backend, "--out", backend)[0] == 0
        result = cli("export", backend, "--backend", "nvfp4", "--out", column, "--json")[1]
        assert json.loads(result)["export_loss"] == pytest.approx(table.export_loss[backend])
        expected = stock_loss(Path(column), Path(backend, "heldout.jsonl"))
        assert table[column]["nvfp4"] == pytest.approx(expected, abs=5e-3)
    assert abs(table.served_delta["nvfp4"]) > 0.015
