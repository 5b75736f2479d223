"""That the terminal's table and the page's plots can be read."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

import qrotary_bench as qr
from qrotary_bench.reports.intervals import Interval
from qrotary_bench.reports.point_labels import NamedPoint, label_points


@pytest.mark.parametrize("label", ["b", "bnb-nf4:double_quant=true:adapter_rank=0", "long" * 30])
def test_each_row_has_one_line_of_at_most_80_columns(results, cli, label):
    rows = {"label": label, "loss": 2.5, "error": 0.1}, {"label": "c", "status": "unavailable"}
    status, out, _ = cli("report", results("a", {"label": "dense", "error": 0}, *rows))
    tables = [block.splitlines() for block in out.split("\n\n") if "\u2500" in block]
    assert status == 0 and max(len(line) for table in tables for line in table) <= 80
    for table in tables:
        assert "\u2500" in table[-4]
        assert [line[0] for line in table[-3:]] == ["d", label[0], "c"]
    text = "".join(line for table in tables for line in table)
    assert all(figure in text for figure in ("worse", "100 MiB", "1,000", "UNAVAILABLE", "% to "))


@settings(max_examples=6)
@given(
    st.lists(st.tuples(st.sampled_from([1, 1.01, 2]), st.sampled_from([0, 0.01, 1])), max_size=7)
)
def test_names_do_not_overlap_and_a_lone_one_is_beside_its_point(places):
    axes = Figure(figsize=(8, 3), layout="constrained").subplots()
    places = [(3, 0.5), *places]
    points = [NamedPoint(f"name {i}", "k", x, Interval(y)) for i, (x, y) in enumerate(places)]
    axes.set(xlim=(0, 4), ylim=(-0.2, 1.2))
    label_points(axes, points)
    boxes = [text.get_window_extent() for text in axes.texts]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert boxes[0].padded(12).contains(*axes.transData.transform(places[0]))


def test_the_page_states_the_rows_that_were_cut_or_skipped(results):
    read = {"rows": 200, "skipped": 7, "cut": 31, "columns": ["prompt", "answer"], "whole": True}
    results.template["data"].update(read, heldout={**read, "cut": 13}, heldout_source="test.csv")
    folder = results("a", {"label": "dense"})
    qr.load_report(folder).save(folder)
    for name in ("report.md", "report.html"):
        page = (folder / name).read_text()
        assert all(f"7 were skipped, and {cut} were cut to 32" in page for cut in (31, 13))


def test_many_configurations_get_a_line_each_in_order_of_memory(results):
    rows = [{"label": f"b{n}", "memory": 90 - n, "error": 0.1} for n in range(9)]
    folder = results("a", {"label": "dense", "error": 0}, *rows)
    qr.load_report(folder).save(folder)
    for name in ("gain", "fidelity"):
        sizes = re.findall(r", (\d+) MiB", (folder / f"plots/{name}.svg").read_text())
        assert [*map(int, sizes)] == [*range(82, 91), 100]
