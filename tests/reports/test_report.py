import io
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

import qrotary_bench as qr
from qrotary_bench.reports.plots import pareto_front
from qrotary_bench.reports.report import compare_reports

RECORDED = Path(__file__).with_name("recorded")
DENSE = {"label": "dense"}
GPU = {"cpu": "x", "instructions": "AVX2", "cores": 8, "threads": 8, "gpu": "Some GPU"}


def test_format_1_opens_whole():
    """These records are as the first release wrote them. Never make them again."""
    folder = Path(__file__).with_name("format-1")
    report, stored = qr.load_report(folder), pd.read_csv(folder / "summary.csv")
    # One seed with no twin cannot show training noise, so the old interval of its loss was wrong.
    withdrawn = ["loss_delta_low", "loss_delta_high"]
    columns = [name for name in stored if name not in ("detail", "engine", *withdrawn)]
    pd.testing.assert_frame_equal(report.summary[columns], stored[columns], check_dtype=False)
    assert len(report.steps) == 2 * 4 and len(report.layers) == 2 * 30
    assert report.summary[[*withdrawn, "gradient_error", "loss_outcome"]][1:].isna().all(axis=None)


def test_the_records_of_release_bbff008_open_whole():
    """With an adapter row, a map row and a baseline row. Never make them again."""
    folder = Path(__file__).with_name("format-1-bbff008")
    report, stored = qr.load_report(folder), pd.read_csv(folder / "summary.csv")
    assert list(stored["backend"]) == ["dense", "int8:adapter_rank=2", "map.json", "lora"]
    columns = [name for name in stored.dropna(axis=1, how="all") if name != "detail"]
    now = pd.read_csv(io.StringIO(report.summary.to_csv(index=False)))
    pd.testing.assert_frame_equal(now[columns], stored[columns], check_dtype=False)
    records = [json.loads(path.read_text()) for path in sorted(folder.glob("runs/*"))]
    assert list(report.steps["loss"]) == [step["loss"] for r in records for step in r["steps"]]
    assert len(report.layers) == sum(len(record["layers"]) for record in records)


def test_the_records_of_real_studies_open():
    folders = [path.parent for path in RECORDED.glob("*/runs")]
    assert folders
    for folder in folders:
        stored = pd.read_csv(folder / "summary.csv")["export_loss"]
        assert list(qr.load_report(folder).summary["export_loss"]) == pytest.approx(list(stored))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-40], "JSONDecodeError"),
        (lambda text: text.replace('"lr":', '"lr": NaN, "other":'), "lr.*nan"),
        (lambda text: text.replace('"lr":', '"other": 1e999, "lr":'), "float"),
        (lambda text: "[]", "format_version"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 9'), "version 9"),
        (lambda text: text.replace('"heldout":', '"other":'), "heldout"),
        (lambda text: text.replace('"peak_device_bytes":', '"other":'), "peak_device_bytes"),
    ],
)
def test_a_damaged_record_is_named(results, damage, message):
    file = results("a", DENSE) / "runs" / "0000.json"
    file.write_text(damage(file.read_text()))
    with pytest.raises(qr.InputError, match=f"0000.json.*{message}"):
        qr.load_report(file.parents[1])


def test_the_learning_rate_is_chosen_on_validation_not_on_the_reported_loss(results):
    runs = [(1e-4, 1.0, 3.0), (1e-3, 2.0, 2.5)]
    rows = [
        {**DENSE, "lr": lr, "loss": loss, "more": {"validation_loss": v}} for lr, loss, v in runs
    ]
    summary = qr.load_report(
        results("a", *rows, {**DENSE, "lr": 1.0, "status": "diverged"})
    ).summary
    assert summary[["status", "lr", "export_loss"]].to_numpy().tolist() == [["ok", 1e-3, 2.0]]


def test_one_failed_seed_fails_the_row_and_leaves_its_figures_empty(results):
    failed = {
        **DENSE,
        "seed": 1,
        "status": "crashed",
        "detail": "Killed.",
        "engine": None,
        "hardware": {},
    }
    (row,) = qr.load_report(results("a", DENSE, failed)).summary.to_dict("records")
    assert (row["status"], row["detail"]) == ("crashed", "Seed 1: Killed.")
    assert pd.isna([row["export_loss"], row["peak_device_bytes"], row["tokens_per_s"]]).all()


def test_merging_pairs_losses_but_not_times_across_hardware(results):
    folders = results("a", DENSE), results("b", {"label": "b", "loss": 2.5, "hardware": GPU})
    row = qr.load_report(*folders).summary.iloc[1]
    assert row["loss_delta"] == pytest.approx(0.5) and row["loss_delta_low"] < 0.5
    assert pd.isna(row["speed_ratio"]) and "hardware" in row["detail"]


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [("model", "digest", "other"), ("data", "digest", "other"), ("settings", "steps", 99)],
)
def test_runs_that_differ_are_not_paired(results, part, key, value):
    other = results("b", {"label": "b", part: {**results.template[part], key: value}})
    with pytest.raises(qr.InputError, match=rf"in {part}\." if key == "digest" else "4 and 99"):
        qr.load_report(results("a", DENSE), other)


@pytest.mark.parametrize(
    ("change", "worse"),
    [
        ({"loss": 2.001, "speed": 980, "memory": 101}, []),
        ({"memory": 110}, ["peak_device_bytes"]),
        ({"loss": 2.1}, ["export_loss"]),
        ({"speed": 500}, ["tokens_per_s"]),
        ({"speed": 500, "hardware": GPU}, []),
        ({"status": "oom"}, ["status"]),
    ],
)
def test_regressions(results, change, worse):
    table = compare_reports(
        qr.load_report(results("new", {**DENSE, **change})), qr.load_report(results("old", DENSE))
    )
    assert list(table[table["result"] == "regression"]["figure"]) == worse


def test_users_text_stays_text(results):
    label = "=1+1 <script>alert(1)</script> | [x](y) $\\frac$ \x1b[31m"
    folder = results("a", DENSE, {"label": label, "memory": 1, "notes": [label]})
    report = qr.load_report(folder)
    report.save(folder)
    page, markdown = (folder / "report.html").read_text(), (folder / "report.md").read_text()
    prose = markdown.partition("## How to reproduce")[0]
    assert "<script>alert" not in page + prose + report._repr_html_()
    assert "\x1b" not in page + markdown + report.verdict and "[x](y)" not in prose
    assert pd.read_csv(folder / "summary.csv")["backend"][1].startswith("'=1+1")
    assert all((folder / link).is_file() for link in re.findall(r"\]\((plots/.*)\)", markdown))
    assert not re.search(r'(src|href)="(?!data:)', page)


def test_the_page_opens_with_the_verdict_and_17_rows_keep_their_colours(results):
    model = {"model": {**results.template["model"], "pretrained": False}}
    rows = [{"label": f"row-{n}", "memory": 50 + n, "error": n / 20, **model} for n in range(16)]
    folder = results("a", {**DENSE, "status": "oom", **model}, *rows)
    qr.load_report(folder).save(folder)
    page = (folder / "report.html").read_text().partition("<body>")[2]
    parts = ['id="verdict"', 'id="warnings"', "AMD EPYC", "<picture>", "<table>"]
    assert sorted(parts, key=page.index) == parts
    colours = re.findall(r"--row: (#\w+)", page)
    assert len(set(colours)) == 17
    for name in ("fidelity", "memory"):
        plot = (folder / f"plots/{name}.svg").read_text()
        drawn = dict(re.findall(r'fill: (#\w+)"[^>]*>(row-\d+)[,<]', plot))
        assert drawn == {colour: f"row-{n}" for n, colour in enumerate(colours[1:])}


def test_the_pareto_front():
    assert pareto_front([(1, 5), (2, 2), (3, 3), (2, 2), (1, 6)]) == [
        True,
        True,
        False,
        True,
        False,
    ]


@pytest.mark.parametrize("width", [360, 1200])
def test_the_page_in_a_browser(results, width, tmp_path):
    browser = (
        shutil.which("chromium")
        or shutil.which("chromium-browser")
        or shutil.which("google-chrome")
    )
    if browser is None:
        pytest.skip("needs Chromium")
    folder = results(
        "a",
        DENSE,
        {"label": "b", "memory": 9},
        {"label": "c", "status": "oom"},
        {"label": "d", "memory": 20},
    )
    check = """<pre id=out></pre><script>frames[0].frameElement.onload = () => {
        const page = frames[0].document, sort = () => {
            page.querySelectorAll("th button")[3].click();
            return [...page.querySelectorAll("tbody tr")].map(row => row.cells[0].textContent);
        };
        const root = page.documentElement, drawn = [...page.images].filter(i => i.naturalWidth);
        const overflow = root.scrollWidth - root.clientWidth;
        out.textContent = JSON.stringify([sort(), sort(), drawn.length, overflow]);
    }</script>"""
    frame = (
        qr.load_report(folder)._repr_html_().replace('style="width:100%', f'style="width:{width}px')
    )
    (tmp_path / "page.html").write_text(frame + check)
    flags = [
        "headless",
        "disable-gpu",
        "no-first-run",
        "disable-background-networking",
        "disable-component-update",
        "disable-sync",
        "dump-dom",
    ]
    flags += [f"user-data-dir={tmp_path / 'profile'}", "virtual-time-budget=5000"]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags), (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(re.search(r'<pre id="out">(.*?)</pre>', dom)[1])
    assert seen == [["b", "d", "dense", "c"], ["dense", "d", "b", "c"], 7, 0]


def test_a_diverged_run_opens_whatever_its_figures(tmp_path):
    shutil.copytree(Path(__file__).parent / "format-1-bbff008/runs", tmp_path / "runs")
    path = max((tmp_path / "runs").iterdir())
    record = {**json.loads(path.read_text()), "status": "diverged"}
    record["steps"][-1]["loss"] = record["metrics"]["export_loss"] = 1e139
    path.write_text(json.dumps(record))
    report = qr.load_report(tmp_path)
    report.save(tmp_path)
    assert report.steps["loss"].max() == 1e139
