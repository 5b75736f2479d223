"""The report's figures, as SVG."""

import io
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from qrotary_bench.reports.columns import COMPONENTS
from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.units import printable

_STYLE: Any = {
    "svg.hashsalt": "qrotary-bench",  # The same records give the same files.
    "svg.fonttype": "none",
    "text.parse_math": False,  # Labels come from users.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
}
_TAB20 = matplotlib.colormaps["tab20"]
_COLOURS = [_TAB20(i) for i in (*range(0, 20, 2), *range(1, 20, 2))]


class Plot(NamedTuple):
    name: str
    title: str
    caption: str
    svg: bytes


def make_plots(rows: Sequence[SummaryRow]) -> list[Plot]:
    good = [row for row in rows if not row.failure]
    if not good:
        return []
    curves = "Training loss of the first seed, as a running mean. Ticks below mark rotations."
    recipes: list[tuple[str, str, str, Callable[[Any, Sequence[SummaryRow]], None]]] = [
        ("memory", "Memory by component", "Live tensors at each row's peak.", _memory),
        (
            "pareto",
            "Memory, speed and loss",
            "Filled points are on the Pareto front: no other row is as good in all three.",
            _pareto,
        ),
        ("loss-tokens", "Loss against tokens", curves, lambda f, r: _curves(f, r, "tokens")),
        ("loss-time", "Loss against time", curves, lambda f, r: _curves(f, r, "seconds")),
        (
            "layers",
            "Error by layer",
            "Relative Frobenius error of packing, before training.",
            _layers,
        ),
    ]
    plots = []
    with matplotlib.rc_context(_STYLE):
        for name, title, caption, draw in recipes:
            figure, file = Figure(figsize=(8, 3.6), layout="constrained"), io.BytesIO()
            draw(figure, good)
            figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
            plots.append(Plot(name, title, caption, file.getvalue()))
    return plots


def pareto_front(points: Sequence[Sequence[float]]) -> list[bool]:
    """For each point, whether no other is as low on every axis and lower on one."""
    array = np.asarray(points)
    return [not ((array <= point).all(1) & (array < point).any(1)).any() for point in array]


def _memory(figure: Any, rows: Sequence[SummaryRow]) -> None:
    figure.set_figheight(max(2.6, 1 + 0.3 * len(rows)))
    axes, left = figure.subplots(), np.zeros(len(rows))
    peaks = [max(row.chosen, key=lambda r: r["metrics"]["peak_device_bytes"]) for row in rows]
    for component, colour in zip(COMPONENTS, _COLOURS, strict=False):
        widths = np.array([record["memory"].get(component, 0) for record in peaks]) / 2**20
        bars = axes.barh(
            range(len(rows)), widths, left=left, color=colour, label=component.replace("_", " ")
        )
        left = left + widths
    axes.bar_label(bars, [f"{total:,.0f}" for total in left], padding=3)
    axes.set_yticks(range(len(rows)), [_name(row) for row in rows])
    axes.set(xlabel="MiB", xlim=(0, left.max() * 1.1), ylim=(len(rows) - 0.5, -0.5))
    figure.legend(loc="outside right upper", frameon=False)


def _pareto(figure: Any, rows: Sequence[SummaryRow]) -> None:
    by_memory, by_speed = figure.subplots(1, 2, sharey=True)
    comparable = len({row.hardware for row in rows}) == 1 and all(row.speeds for row in rows)
    speeds = [float(np.exp(np.log(row.speeds).mean())) if comparable else 0.0 for row in rows]
    points = [
        ((row.metric("peak_device_bytes") or 0) / 2**20, -speed, row.metric("export_loss") or 0)
        for row, speed in zip(rows, speeds, strict=True)
    ]
    marks = []
    for (memory, slowness, loss), best, colour in zip(
        points, pareto_front(points), itertools.cycle(_COLOURS)
    ):
        style = {"edgecolors": [colour], "facecolors": [colour] if best else "none", "s": 60}
        marks.append(by_memory.scatter(memory, loss, **style))
        if comparable:
            by_speed.scatter(-slowness, loss, **style)
    by_memory.set(xlabel="Peak tensors, MiB (left is better)", ylabel="Export loss")
    by_memory.ticklabel_format(useOffset=False)
    by_speed.set_xlabel("Tokens/s (right is better)" if comparable else "No comparable speeds")
    _legend(figure, marks, rows)


def _curves(figure: Any, rows: Sequence[SummaryRow], across: str) -> None:
    axes, lines = figure.subplots(), []
    for index, (row, colour) in enumerate(zip(rows, itertools.cycle(_COLOURS))):
        steps = row.chosen[0]["steps"]
        if across == "seconds":  # As in the speed, the steps that compiled are left out.
            steps = [step for step in steps if not step.get("compiled")] or steps
        x, losses = np.cumsum([step[across] for step in steps]), [step["loss"] for step in steps]
        window = np.ones(max(1, len(steps) // 8))
        totals, counts = (np.convolve(v, window)[: len(x)] for v in (losses, np.ones(len(x))))
        lines += axes.plot(x, totals / counts, color=colour, linewidth=1.3)
        turns = [x[i] for i in range(len(x) - 1) if steps[i]["active"] != steps[i + 1]["active"]]
        height = [0.015 + 0.15 * index / len(rows)] * len(turns)
        axes.plot(
            turns, height, "|", color=colour, markersize=4, transform=axes.get_xaxis_transform()
        )
    axes.margins(y=0.2)
    axes.set(xlabel=f"{across.capitalize()} of training", ylabel="Loss")
    _legend(figure, lines, rows)


def _layers(figure: Any, rows: Sequence[SummaryRow]) -> None:
    axes, lines, shown = figure.subplots(), [], []
    for row, colour in zip(rows, itertools.cycle(_COLOURS)):
        errors = [layer["weight_error"] or np.nan for layer in row.chosen[0]["layers"]]
        if not np.isnan(errors).all():
            lines += axes.plot(errors, ".", color=colour, markersize=3)
            shown.append(row)
    axes.set(xlabel="Matrix, from the input up" if shown else "No row loses anything in packing")
    if shown:
        axes.set(ylabel="Error", yscale="log")
        axes.yaxis.set(major_formatter=lambda value, _: f"{value:g}", minor_formatter=lambda *_: "")
        _legend(figure, lines, shown)


def _legend(figure: Any, marks: Sequence[Any], rows: Sequence[SummaryRow]) -> None:
    figure.set_figheight(max(3.6, 0.5 + 0.22 * len(rows)))
    figure.legend(marks, [_name(row) for row in rows], loc="outside right upper", frameon=False)


def _name(row: SummaryRow) -> str:
    return printable(row.label)[:40]
