"""The report's plots, as SVG."""

import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from qrotary_bench.reports.columns import COMPONENTS, speed_unit
from qrotary_bench.reports.intervals import Interval
from qrotary_bench.reports.records import is_own_task
from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.reports.tables import LOSSES, OPERANDS, by_matrix, worst_matrices
from qrotary_bench.units import printable

# The plot that the page opens with: how far each row is from dense, against its memory.

_LINEAR_BELOW = 0.01  # The scale is logarithmic above this, and reaches dense's 0 below.


class Look(NamedTuple):
    """How a row appears in every plot."""

    name: str
    colour: str
    marker: str
    line: str


def fidelity_caption(rows: Sequence[SummaryRow]) -> str:
    if not _has_gradients(rows):
        return (
            "KL is how far packing moves the model's predictions. Lower and further left is better."
        )
    return (
        "Gradient error is how far a format bends the gradient from the uncompressed model's, with "
        "its 95% interval. Lower and further left is better."
    ) + " A row that has none, such as a baseline, is a line at its memory." * any(
        row.gradient_error is None for row in rows
    )


def draw_fidelity(figure: Any, looks: Mapping[SummaryRow, Look]) -> None:
    """Many formats share a spot, so the names stand in a column, in the order of their points."""
    figure.set_figheight(max(3.0, 0.9 + 0.22 * len(looks)))
    axes, by_gradient = figure.subplots(), _has_gradients(list(looks))
    errors = {
        row: row.gradient_error if by_gradient else Interval(row.metric("kl") or 0) for row in looks
    }
    heights = {row: error.value if error else float("inf") for row, error in errors.items()}
    for place, row in enumerate(sorted(looks, key=heights.__getitem__)):
        look, error, x = looks[row], errors[row], (row.metric("peak_device_bytes") or 0) / 2**20
        share = (place + 0.5) / len(looks)
        if error is None:
            axes.axvline(x, color=look.colour, linestyle="--", linewidth=1)
            point = {"xy": (x, share), "xycoords": axes.get_xaxis_transform()}
        else:
            if error.low is not None:
                axes.vlines(x, error.low, error.high, color=look.colour, linewidth=1.2)
            axes.plot(x, error.value, look.marker, color=look.colour, clip_on=False, zorder=3)
            point = {"xy": (x, error.value)}
        leader = {"arrowstyle": "-", "color": look.colour, "alpha": 0.35, "relpos": (0, 0.5)}
        text = {"xytext": (1.04, share), "textcoords": "axes fraction", "va": "center"}
        axes.annotate(
            look.name, color=look.colour, arrowprops=leader, annotation_clip=False, **point, **text
        )
    axes.set_yscale("symlog", linthresh=_LINEAR_BELOW, linscale=0.5)
    axes.yaxis.set(major_formatter=lambda value, _: f"{value:g}", minor_formatter=lambda *_: "")
    top = max((error.high or error.value for error in errors.values() if error), default=0)
    axes.set(xlabel="Peak tensors, MiB", ylabel="Gradient error" if by_gradient else "KL")
    axes.set_ylim(-_LINEAR_BELOW / 5, max(2 * top, _LINEAR_BELOW))
    axes.locator_params(axis="x", nbins=int(figure.get_figwidth()))


def _has_gradients(rows: Sequence[SummaryRow]) -> bool:
    """Without KL either, the rows are lines at their memory, and not points at 0."""
    return any(row.gradient_error or row.metric("kl") is None for row in rows)


# The map of blocks by matrices: a line of panels for each row.

CAPTION = (
    "A matrix's sensitivity estimates the KL that its rounding alone causes, and is shown as a "
    "share of its row's sum. Underflow and saturation are the shares of its input's or its "
    "gradient's values that become zero or are clamped, whichever share is larger. Darker is worse."
)
OWN_LOSS = " Unless the task's loss is a cross-entropy, it is no KL, and only ranks the matrices."
_LEAST = 1e-4
_MAP_COLOURS = matplotlib.colormaps["YlOrRd"].with_extremes(bad="#d9dee5")
_OUTSIDE = "-"  # The block of a matrix that lies in none.


def draw_map(figure: Any, looks: Mapping[SummaryRow, Look]) -> None:
    lines = {row: grids(table) for row in looks if len(table := by_matrix(row))}
    titles = list(dict.fromkeys(title for line in lines.values() for title in line))
    heights = [0.45 + 0.11 * len(line["sensitivity"]) for line in lines.values()]
    figure.set_figheight(0.9 + sum(heights))
    panels = figure.subplots(len(lines), len(titles), squeeze=False, height_ratios=heights)
    for (row, line), own in zip(lines.items(), panels, strict=True):
        for title, axes in zip(titles, own, strict=True):
            if title in line:
                image = _draw(axes, line[title], labelled=axes is own[0])
                name = f"{looks[row].name}: " * (axes is own[0])
                axes.set_title(name + title, color=looks[row].colour, fontsize=9, loc="left", pad=3)
            else:
                axes.set_axis_off()
    bar = figure.colorbar(
        image, ax=panels, location="top", fraction=0.3 / sum(heights), aspect=60, pad=0.01
    )
    bar.set_ticks([1e-4, 1e-3, 1e-2, 0.1, 1], labels=["0 to 0.01%", "0.1%", "1%", "10%", "100%"])
    bar.ax.tick_params(labelsize=8)
    figure.supxlabel("Block", fontsize=9)


def grids(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """A line for each kind of matrix and a column for each block. Experts share a cell."""
    places = pd.MultiIndex.from_tuples([_place(name) for name in table.index])
    table = table.set_axis(places)
    cells = {"sensitivity": table["sensitivity"] / table["sensitivity"].sum()}
    for loss in LOSSES:
        cells[loss] = table[[f"{operand}_{loss}" for operand in OPERANDS]].max(axis=1)
    kinds, blocks = (places.unique(level) for level in (0, 1))
    return {
        title: values.groupby(level=[0, 1])
        .agg("sum" if title == "sensitivity" else "max")
        .unstack()
        .reindex(index=kinds, columns=blocks)
        for title, values in cells.items()
        if values.notna().any()
    }


def _place(name: str) -> tuple[str, str]:
    """Its kind and its block: `a.layers.3.mlp.up.weight` is `mlp.up` of `a.layers.3`."""
    found = re.fullmatch(r"((?:.*?\.)??\d+)\.(.*)", name)
    block, kind = found.groups() if found else (_OUTSIDE, name)
    return printable(re.sub(r"\.\d+\.", ".*.", kind).removesuffix(".weight"))[-28:], block


def _draw(axes: Any, grid: pd.DataFrame, labelled: bool) -> Any:
    style = {"cmap": _MAP_COLOURS, "norm": LogNorm(_LEAST, 1), "interpolation": "none"}
    image = axes.imshow(grid.clip(lower=_LEAST), aspect="auto", **style)
    spread = MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]).tick_values(0, grid.shape[1] - 1)
    ticks = sorted({round(tick) for tick in spread} & {*range(grid.shape[1])})
    axes.set_xticks(ticks, [grid.columns[tick].rpartition(".")[2] for tick in ticks])
    axes.set_yticks(range(len(grid) * labelled), list(grid.index) if labelled else [])
    axes.tick_params(labelsize=7, length=0, pad=2)
    axes.spines[:].set_visible(False)
    return image


# The report's figures, as SVG.

_STYLE: Any = {
    "svg.hashsalt": "qrotary-bench",  # The same records give the same files.
    "svg.fonttype": "none",
    "text.parse_math": False,  # Labels come from users.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 10,
}
# All dark enough to read as text, and in print.
_COLOURS = [
    *("#1f77b4", "#e66b00", "#218a21", "#d62728", "#8456b8", "#8c564b", "#d94fae", "#5f5f5f"),
    *("#8f9000", "#0f9aa8", "#1b2a80", "#b8860b", "#00594a", "#7b1040", "#5c8fe6", "#e0705a"),
    *("#4f6b1e", "#000000", "#a070a0", "#40ad7a"),
]
_MARKERS, _LINES = "os^DvPX", ("-", "--", "-.", ":")
_COMPONENT_COLOURS = matplotlib.colormaps["Set3"]  # Pale, so that none is taken for a row's.

Looks = Mapping[SummaryRow, Look]


class Plot(NamedTuple):
    name: str
    title: str
    caption: str
    svg: bytes
    narrow_svg: bytes = b""  # For a phone, where the other would have to be scrolled.
    findings: Sequence[str] = ()


def row_colour(index: int) -> str:
    """Of the summary's row of that number, in the table and in every plot."""
    return _COLOURS[index % len(_COLOURS)]


def make_plots(rows: Sequence[SummaryRow]) -> list[Plot]:
    """The first is the one that the page opens with."""
    looks = {
        row: Look(
            printable(row.label)[:40],
            row_colour(i),
            _MARKERS[i % len(_MARKERS)],
            _LINES[i // 5 % 4],
        )
        for i, row in enumerate(rows)
        if not row.failure
    }
    if not looks:
        return []
    curves = "Training loss of the first seed, as a running mean. Ticks below mark rotations."
    front = "Filled points are on the Pareto front: no other row is as good in all that is shown."
    unit = speed_unit(rows[0].chosen[0])
    errors = "Relative Frobenius error of packing, before training."
    recipes: list[tuple[str, str, str, Callable[[Any, Looks], None]]] = [
        ("fidelity", "Fidelity against memory", fidelity_caption(list(looks)), draw_fidelity),
        ("memory", "Memory by component", "Live tensors at each row's peak.", _memory),
        ("pareto", "Memory, speed and loss", f"{front} It ignores the intervals.", _pareto),
        ("loss-tokens", f"Loss against {unit}", curves, lambda f, r: _curves(f, r, "tokens")),
        ("loss-time", "Loss against time", curves, lambda f, r: _curves(f, r, "seconds")),
        ("layers", "Error by layer", errors, _layers),
    ]
    first, *rest = (
        Plot(name, title, text, _svg(draw, looks, 8)) for name, title, text, draw in recipes
    )
    if worst := worst_matrices(list(looks)):
        svg = _svg(draw_map, looks, 8)
        caption = CAPTION + OWN_LOSS * is_own_task(rows[0].chosen[0])
        rest.append(Plot("matrices", "Where each format hurts", caption, svg, findings=worst))
    return [first._replace(narrow_svg=_svg(draw_fidelity, looks, 4.2)), *rest]


def pareto_front(points: Sequence[Sequence[float]]) -> list[bool]:
    """For each point, whether no other is as low on every axis and lower on one."""
    array = np.asarray(points)
    return [not ((array <= point).all(1) & (array < point).any(1)).any() for point in array]


def _svg(draw: Callable[[Any, Looks], None], looks: Looks, inches: float) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure, file = Figure(figsize=(inches, 3.6), layout="constrained"), io.BytesIO()
        draw(figure, looks)
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def _memory(figure: Any, looks: Looks) -> None:
    figure.set_figheight(max(2.6, 1 + 0.3 * len(looks)))
    axes, left = figure.subplots(), np.zeros(len(looks))
    peaks = [max(row.chosen, key=lambda r: r["metrics"]["peak_device_bytes"]) for row in looks]
    for index, component in enumerate(COMPONENTS):
        widths = np.array([record["memory"].get(component, 0) for record in peaks]) / 2**20
        style = {"color": _COMPONENT_COLOURS(index), "edgecolor": "#666", "linewidth": 0.4}
        bars = axes.barh(
            range(len(looks)), widths, left=left, label=component.replace("_", " "), **style
        )
        left = left + widths
    axes.bar_label(bars, [f"{total:,.0f}" for total in left], padding=3)
    axes.set_yticks(range(len(looks)), [look.name for look in looks.values()])
    for label, look in zip(axes.get_yticklabels(), looks.values(), strict=True):
        label.set_color(look.colour)
    axes.set(xlabel="MiB", xlim=(0, left.max() * 1.1), ylim=(len(looks) - 0.5, -0.5))
    figure.legend(loc="outside right upper", frameon=False)


def _pareto(figure: Any, looks: Looks) -> None:
    by_memory, by_speed = figure.subplots(1, 2, sharey=True)
    one_machine = len({row.hardware for row in looks}) == 1
    timed = [row for row in looks if one_machine and row.speeds and not row.emulated]
    timed = [row for row in timed if not row.unlike(timed[0])]
    # A row with no real time is on the front only by its memory and its loss.
    speeds = [float(np.exp(np.log(row.speeds).mean())) if row in timed else 0.0 for row in looks]
    points = [
        ((row.metric("peak_device_bytes") or 0) / 2**20, -speed, row.metric("export_loss") or 0)
        for row, speed in zip(looks, speeds, strict=True)
    ]
    marks = []
    for (memory, slowness, loss), best, look in zip(
        points, pareto_front(points), looks.values(), strict=True
    ):
        style = {"edgecolors": look.colour, "facecolors": look.colour if best else "none", "s": 50}
        marks.append(by_memory.scatter(memory, loss, marker=look.marker, **style))
        if slowness:
            by_speed.scatter(-slowness, loss, marker=look.marker, **style)
    by_memory.set(xlabel="Peak tensors, MiB (left is better)", ylabel="Export loss")
    by_memory.ticklabel_format(useOffset=False)
    unit = speed_unit(next(iter(looks)).chosen[0]).title()
    by_speed.set_xlabel(f"{unit}/s, unless emulated" if timed else "No comparable speeds")
    _legend(figure, marks, list(looks.values()))


def _curves(figure: Any, looks: Looks, across: str) -> None:
    axes, lines = figure.subplots(), []
    for index, (row, look) in enumerate(looks.items()):
        steps = row.chosen[0]["steps"]
        if across == "seconds":  # As in the speed, the steps that compiled are left out.
            steps = [step for step in steps if not step.get("compiled")] or steps
        x, window = np.cumsum([step[across] for step in steps]), np.ones(max(1, len(steps) // 8))
        losses, known = zip(*((s["loss"] or 0, s["loss"] is not None) for s in steps), strict=True)
        totals, counts = (np.convolve(v, window)[: len(x)] for v in (losses, known))
        counts[counts == 0] = np.nan  # A step that overflowed in fp16 may have no loss.
        lines += axes.plot(x, totals / counts, look.line, color=look.colour, linewidth=1.3)
        turns = [x[i] for i in range(len(x) - 1) if steps[i]["active"] != steps[i + 1]["active"]]
        height = [0.015 + 0.15 * index / len(looks)] * len(turns)
        below = axes.get_xaxis_transform()
        axes.plot(turns, height, "|", color=look.colour, markersize=4, transform=below)
    axes.margins(y=0.2)
    unit = speed_unit(next(iter(looks)).chosen[0]) if across == "tokens" else across
    axes.set(xlabel=f"{unit.capitalize()} of training", ylabel="Loss")
    _legend(figure, lines, list(looks.values()))


def _layers(figure: Any, looks: Looks) -> None:
    axes, lines, shown = figure.subplots(), [], []
    for row, look in looks.items():
        errors = [layer["weight_error"] or np.nan for layer in row.chosen[0]["layers"]]
        if not np.isnan(errors).all():
            lines += axes.plot(errors, look.marker, color=look.colour, markersize=2.5)
            shown.append(look)
    axes.set(xlabel="Matrix, from the input up" if shown else "No row loses anything in packing")
    if shown:
        axes.set(ylabel="Error", yscale="log")
        axes.yaxis.set(major_formatter=lambda value, _: f"{value:g}", minor_formatter=lambda *_: "")
        _legend(figure, lines, shown, markerscale=2.5)


def _legend(figure: Any, marks: Sequence[Any], looks: Sequence[Look], **style: Any) -> None:
    figure.set_figheight(max(3.6, 0.5 + 0.22 * len(looks)))
    names = [look.name for look in looks]
    figure.legend(marks, names, loc="outside right upper", frameon=False, **style)
