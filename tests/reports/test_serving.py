"""Whether to train in a format, or to quantize afterwards, from made-up records."""

import numpy as np
import pytest

import qrotary_bench as qr


@pytest.fixture
def report(results, monkeypatch):
    """Return a function that builds a report from each format's (served, afterwards) losses."""
    monkeypatch.setattr("qrotary_bench.reports.plots.make_plots", lambda rows: [])
    tokens, random = np.array(results.template["heldout"]["tokens"]), np.random.default_rng(1)

    def sums(loss, noise=0.005):
        wobble = random.normal(0, noise, len(tokens))
        return {"loss_sums": list(tokens * (loss + wobble - wobble.mean()))}

    def build(formats, *others):
        after = {name: sums(*pair[1:]) for name, pair in formats.items() if pair[1]}
        dense = {"served": {**sums(2.0), "afterwards": after}, "more": {"served_loss": 2.0}}
        rows = [
            {"label": name, "served": sums(pair[0]), "more": {"served_loss": pair[0]}}
            for name, pair in formats.items()
        ]
        return qr.load_report(results("r", {"label": "dense", **dense}, *rows, *others))

    return build


def test_each_format_gets_its_paired_difference_and_its_advice(report, tmp_path):
    formats = {"nvfp4": (2.05, 2.25), "int8": (2.01, 2.0), "mxfp4": (2.3, 2.1)}
    result = report({**formats, "bnb-nf4": (2.1, 2.15, 0.3)})
    table = result.summary.set_index("backend")
    for name, (served, afterwards) in formats.items():
        row = table.loc[name]
        assert (row.served_loss, row.afterwards_loss) == pytest.approx((served, afterwards))
        assert row.served_delta == pytest.approx(served - afterwards)
        assert 0 < row.served_delta - row.served_delta_low < 0.03
    assert np.isnan(table.loc["dense", "served_delta"])
    result.save(tmp_path / "page")
    for page in ("report.html", "report.md"):
        text = (tmp_path / "page" / page).read_text().replace("\\", "")
        for advice in (
            "nvfp4: train in it",
            "int8: either",
            "mxfp4: train dense",
            "nf4: undecided",
        ):
            assert advice in text


def test_a_missing_figure_is_empty_and_has_its_reason(report):
    unserved = {"label": "te-fp8", "served": {"reason": "No server loads it. Use fp8-rowwise."}}
    formats = {"int8": (2.0, None), "nvfp4:active_blocks=0": (2.1, None)}
    table = report(formats, unserved, {"label": "fp16"}).summary.set_index("backend")
    assert table["served_delta"].isna().all()
    assert table["served_loss"].isna().tolist() == [False, False, False, True, True]
    assert "No afterwards_loss" in table.detail["int8"]
    assert "afterwards_loss" not in table.detail["nvfp4:active_blocks=0"]
    assert "No served_loss: no server loads it; use fp8-rowwise." in table.detail["te-fp8"]
    assert "No served_loss: the runs are older" in table.detail["fp16"]


def test_sums_for_other_sequences_are_damage(results):
    row = {"label": "int8", "served": {"loss_sums": [1.0]}, "more": {"served_loss": 2.0}}
    with pytest.raises(qr.InputError, match=r"served\.loss_sums"):
        qr.load_report(results("r", row))
