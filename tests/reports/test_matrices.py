"""Why a format hurts: the columns of `layers.csv`, the map and its words."""

import re
from pathlib import Path

import pandas as pd
import pytest
from runs import measured

import qrotary_bench as qr
from qrotary_bench.reports.plots import matrix_grids
from qrotary_bench.reports.tables import LAYER_FIGURES


def layer(name, *figures):
    values = dict(zip(LAYER_FIGURES, figures, strict=False))
    return {"layer": name, "parameters": 4, "weight_error": 0.1, "distance": 0.0, **values}


LAYERS = [
    layer("net.layers.0.mlp.up.weight", 0.1, 0.01, 0, 0.25, 0),
    layer("net.layers.10.mlp.up.weight", 0.6, 0.02, 0, 0.03, 0),
    layer("net.layers.10.experts.0.w.weight", 0.05),
    layer("net.layers.10.experts.1.w.weight", 0.05),
    layer("<b>$head^$</b>.weight", 0.2),
]


def test_the_page_names_the_worst_and_keeps_names_as_text(results, tmp_path):
    noise = {"label": "dense", "layers": [layer("net.layers.0.mlp.up.weight", 1e-16)]}
    report = qr.load_report(results("in", noise, {"label": "int8", "layers": LAYERS}))
    report.save(tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    (finding,) = re.findall(r"<li>.*sensitivities.*", page)  # None for dense's mere rounding.
    worst, underflow, saturation = finding.split(". ")
    assert re.search(r"int8: .*\b1\b.* net.layers.10.mlp.up \(60%\)", worst)
    assert re.search(r"underflow.*gradient.*net.layers.0.mlp.up \(25%\)", underflow)
    assert "saturation" in saturation and "%" not in saturation and "<b>$" not in page
    assert (tmp_path / "out/plots/matrices.svg").exists()
    stored = pd.read_csv(tmp_path / "out/layers.csv").query("backend == 'int8'")
    assert list(stored["sensitivity"]) == [0.1, 0.6, 0.05, 0.05, 0.2]


def test_the_map_has_a_cell_for_each_block_and_kind():
    found = matrix_grids(pd.DataFrame(LAYERS).set_index("layer"))
    shares = found["sensitivity"]
    assert list(shares.columns) == ["net.layers.0", "net.layers.10", "-"]
    assert list(shares["net.layers.10"].dropna().items()) == [
        ("mlp.up", pytest.approx(0.6)),
        ("experts.*.w", pytest.approx(0.1)),
    ]
    assert list(found["underflow"].loc["mlp.up"].dropna()) == [0.25, 0.03]


def test_older_records_have_empty_columns_and_no_map(tmp_path):
    report = qr.load_report(Path(__file__).with_name("format-1"))
    report.save(tmp_path)
    assert len(report.layers) and report.layers[LAYER_FIGURES].isna().all(axis=None)
    assert "matrices.svg" not in (tmp_path / "report.md").read_text()


@pytest.mark.parametrize(
    ("spec", "options", "filled"),
    [
        ("bnb-nf4", {"checkpointing": True, "adapter_rank": 2}, 1),
        ("bnb-int8", {}, 3),
        ("mxfp8", {"master": "none"}, 5),
    ],
)
def test_a_run_fills_the_columns_that_its_format_has(start, spec, options, filled):
    layers = measured(start(spec, steps=1, **options))["layers"]
    table = pd.DataFrame(layers).set_index("layer").reindex(columns=LAYER_FIGURES)
    quantized = table.index.str.contains("_proj.weight")
    assert list(table[quantized].notna().mean()) == [1] * filled + [0] * (5 - filled)
    assert table[quantized]["sensitivity"].gt(0).all() and table[~quantized].isna().all(axis=None)
