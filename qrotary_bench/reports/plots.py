"""The report's plots, as SVG."""

import contextlib
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from qrotary_bench.reports.columns import COMPONENTS, speed_unit
from qrotary_bench.reports.intervals import Interval
from qrotary_bench.reports.point_labels import NamedPoint, label_points
from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.reports.tables import OPERANDS, RANGE_ERRORS, matrix_means, worst_matrices
from qrotary_bench.units import printable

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
_MAP_COLOURS = matplotlib.colormaps["YlOrRd"].with_extremes(bad="#d9dee5")
_MIN_SHARE = 1e-4  # Where the colour scale of the matrices' map begins.
_NO_BLOCK = "-"
_MAX_NAMED_POINTS = 8
_WITH_NARROW = ("gain", "fidelity", "memory")
_LINEAR_BELOW = 0.01  # The fidelity axis is logarithmic above this, and reaches dense's 0 below.
_MAP_CAPTION = (
    "A matrix's sensitivity estimates the KL that quantizing it alone causes, and is shown as a "
    "share of its backend's sum. Underflow and saturation are the shares of its input's or its "
    "gradient's values that become zero or are clamped, whichever share is larger. Darker is worse."
)
_CUSTOM_LOSS = " Unless the task's loss is a cross-entropy, it is no KL, and only ranks matrices."


class Look(NamedTuple):
    """How a row of the report appears in every plot."""

    name: str
    colour: str
    marker: str
    line: str


Looks = Mapping[SummaryRow, Look]


class Plot(NamedTuple):
    name: str
    title: str
    caption: str
    svg: bytes
    narrow_svg: bytes = b""  # For a phone, where the other would have to be scrolled.
    findings: Sequence[str] = ()


def row_colour(index: int) -> str:
    """Return the colour of that row of the summary, in the table and in every plot."""
    return _COLOURS[index % len(_COLOURS)]


def make_plots(rows: Sequence[SummaryRow]) -> list[Plot]:
    """Draw every plot. The page opens with the first."""
    looks = {
        row: Look(printable(row.label)[:40], row_colour(i), _MARKERS[i % 7], _LINES[i // 5 % 4])
        for i, row in enumerate(rows)
        if not row.failure
    }
    if not looks:
        return []
    curves = "Training loss of the first seed, as a running mean. Ticks below mark rotations."
    front = "Filled points are on the Pareto front: nothing else is as good in all that is shown."
    unit = speed_unit(rows[0].first)
    errors = "Relative Frobenius error of quantization, before training."
    recipes: list[tuple[str, str, str, Callable[[Any, Looks], None]]] = [
        ("fidelity", "Fidelity against memory", _fidelity_caption(looks), _draw_fidelity),
        ("memory", "Memory by component", "Live tensors at each peak.", _draw_memory),
        ("pareto", "Memory, speed and loss", f"{front} It ignores the intervals.", _draw_pareto),
        ("loss-tokens", f"Loss against {unit}", curves, partial(_draw_loss, by_time=False)),
        ("loss-time", "Loss against time", curves, partial(_draw_loss, by_time=True)),
        ("layers", "Error by layer", errors, _draw_layers),
    ]
    if _gains(looks):
        caption = _gain_caption(rows[0].tolerance)
        recipes.insert(0, ("gain", "Gain kept against memory", caption, _draw_gain))
    plots = [
        Plot(
            name,
            title,
            text,
            _svg(draw, looks, 8),
            _svg(draw, looks, 4.2) if name in _WITH_NARROW else b"",
        )
        for name, title, text, draw in recipes
    ]
    if worst := worst_matrices(list(looks)):
        svg = _svg(_draw_map, looks, 8)
        caption = _MAP_CAPTION + _CUSTOM_LOSS * rows[0].first.is_custom_task
        plots.append(Plot("matrices", "Where each format hurts", caption, svg, findings=worst))
    return plots


def pareto_front(points: Sequence[Sequence[float]]) -> list[bool]:
    """Return for each point whether no other is as low on every axis and lower on one."""
    array = np.asarray(points)
    return [not ((array <= point).all(1) & (array < point).any(1)).any() for point in array]


def _svg(draw: Callable[[Any, Looks], None], looks: Looks, inches: float) -> bytes:
    with matplotlib.rc_context(_STYLE):
        figure, file = Figure(figsize=(inches, 3.6), layout="constrained"), io.BytesIO()
        draw(figure, looks)
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def _gains(rows: Iterable[SummaryRow]) -> dict[SummaryRow, Interval]:
    gains = {row: row.reference and row.gain_kept_of(row.reference) for row in rows}
    return {row: gain for row, gain in gains.items() if gain}


def _errors(rows: Sequence[SummaryRow]) -> dict[SummaryRow, Interval]:
    if not _plots_gradients(rows):
        return {row: Interval(row.metric("kl") or 0) for row in rows}
    return {row: error for row in rows if (error := row.gradient_error)}


def _gain_caption(tolerance: float) -> str:
    return (
        "Each run's gain as a share of dense's, with its 95% interval. An interval inside "
        f"the band, {100 * tolerance:g} points to each side, is equivalent. More gain in less "
        "memory is better."
    )


def _fidelity_caption(looks: Looks) -> str:
    if not _plots_gradients(list(looks)):
        return (
            "KL is how far quantizing moves the predictions. Less of it, in less memory, is better."
        )
    missing = ", ".join(look.name for row, look in looks.items() if row.gradient_error is None)
    return (
        "Gradient error is the relative distance from the unquantized model's gradient, with its "
        "95% interval. Less of it, in less memory, is better."
    ) + f" There is none for {missing}." * bool(missing)


def _draw_gain(figure: Any, looks: Looks) -> None:
    tolerance = next(iter(looks)).tolerance
    with _against_memory(figure, _gains(looks), looks) as (axes, name):
        span = axes.axhspan if name == "y" else axes.axvspan
        span(1 - tolerance, 1 + tolerance, color="#e9f1e9", zorder=0)
        getattr(axes, f"{name}axis").set_major_formatter(lambda value, _: f"{100 * value:g}%")
        axes.set(**{f"{name}label": "Gain kept", f"{name}margin": 0.12})


def _draw_fidelity(figure: Any, looks: Looks) -> None:
    errors, label = _errors(list(looks)), "Gradient error" if _plots_gradients([*looks]) else "KL"
    top = max((error.high or error.value for error in errors.values()), default=0)
    with _against_memory(figure, errors, looks) as (axes, name):
        getattr(axes, f"set_{name}scale")("symlog", linthresh=_LINEAR_BELOW, linscale=0.5)
        ticks = {"major_formatter": lambda value, _: f"{value:g}", "minor_formatter": lambda *_: ""}
        getattr(axes, f"{name}axis").set(**ticks)
        limits = -_LINEAR_BELOW / 3, max(2 * top, _LINEAR_BELOW)
        axes.set(**{f"{name}label": label, f"{name}lim": limits})


@contextlib.contextmanager
def _against_memory(
    figure: Any, values: Mapping[SummaryRow, Interval], looks: Looks
) -> Iterator[tuple[Any, str]]:
    """Plot each row's value with its interval. Yield the axes, and which axis has the values.

    Many points crowd too closely to be named, so each then gets a line, in order of memory.
    """
    axes, is_crowded = figure.subplots(), len(values) > _MAX_NAMED_POINTS
    figure.set_figheight(max(3.0, 1.2 + 0.22 * len(values)))
    rows, points = sorted(values, key=lambda row: row.peak_bytes), []
    for line, row in enumerate(rows):
        look, (value, low, high), memory = looks[row], values[row], row.peak_bytes / 2**20
        point = (value, line) if is_crowded else (memory, value)
        axes.plot(*point, look.marker, color=look.colour, zorder=3)
        if low is not None:
            draw, place = (axes.hlines, line) if is_crowded else (axes.vlines, memory)
            draw(place, low, high, color=look.colour, linewidth=1.2)
        points.append(NamedPoint(look.name, look.colour, memory, values[row]))
    if is_crowded:
        axes.set_yticks(range(len(rows)), [f"{p.name}, {p.x:,.0f} MiB" for p in points], fontsize=8)
        for label, named in zip(axes.get_yticklabels(), points, strict=True):
            label.set_color(named.colour)
        axes.set_ylim(len(rows) - 0.5, -0.5)
        yield axes, "x"
        return
    # The margin is for the names of the outermost points.
    axes.set(xlabel="Peak tensors, MiB", xmargin=0.9 if _is_narrow(figure) else 0.25)
    axes.set_xlim(left=max(0, axes.get_xlim()[0]))
    axes.locator_params(axis="x", nbins=int(figure.get_figwidth()))
    yield axes, "y"
    label_points(axes, points)


def _is_narrow(figure: Any) -> bool:
    return figure.get_figwidth() < 6


def _plots_gradients(rows: Sequence[SummaryRow]) -> bool:
    """Return whether to plot gradient error. A row with no KL is then left out."""
    return any(row.gradient_error or row.metric("kl") is None for row in rows)


def _draw_map(figure: Any, looks: Looks) -> None:
    lines = {row: matrix_grids(table) for row in looks if len(table := matrix_means(row))}
    titles = list(dict.fromkeys(title for line in lines.values() for title in line))
    heights = [0.45 + 0.11 * len(line["sensitivity"]) for line in lines.values()]
    figure.set_figheight(0.9 + sum(heights))
    panels = figure.subplots(len(lines), len(titles), squeeze=False, height_ratios=heights)
    for (row, line), row_panels in zip(lines.items(), panels, strict=True):
        for title, axes in zip(titles, row_panels, strict=True):
            if title in line:
                image = _draw_grid(axes, line[title], labelled=axes is row_panels[0])
                name = f"{looks[row].name}: " * (axes is row_panels[0])
                axes.set_title(name + title, color=looks[row].colour, fontsize=9, loc="left", pad=3)
            else:
                axes.set_axis_off()
    bar = figure.colorbar(
        image, ax=panels, location="top", fraction=0.3 / sum(heights), aspect=60, pad=0.01
    )
    bar.set_ticks([1e-4, 1e-3, 1e-2, 0.1, 1], labels=["0 to 0.01%", "0.1%", "1%", "10%", "100%"])
    bar.ax.tick_params(labelsize=8)
    figure.supxlabel("Block", fontsize=9)


def matrix_grids(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Lay each figure out by kind of matrix and by block. A block's experts share a cell."""
    places = pd.MultiIndex.from_tuples([_kind_and_block(name) for name in table.index])
    table = table.set_axis(places)
    cells = {"sensitivity": table["sensitivity"] / table["sensitivity"].sum()}
    for error in RANGE_ERRORS:
        cells[error] = table[[f"{operand}_{error}" for operand in OPERANDS]].max(axis=1)
    kinds, blocks = (places.unique(level) for level in (0, 1))
    return {
        title: values.groupby(level=[0, 1])
        .agg("sum" if title == "sensitivity" else "max")
        .unstack()
        .reindex(index=kinds, columns=blocks)
        for title, values in cells.items()
        if values.notna().any()
    }


def _kind_and_block(name: str) -> tuple[str, str]:
    """Split a matrix's name: `a.layers.3.mlp.up.weight` is `mlp.up` of `a.layers.3`."""
    match = re.fullmatch(r"((?:.*?\.)??\d+)\.(.*)", name)
    block, kind = match.groups() if match else (_NO_BLOCK, name)
    return printable(re.sub(r"\.\d+\.", ".*.", kind).removesuffix(".weight"))[-28:], block


def _draw_grid(axes: Any, grid: pd.DataFrame, labelled: bool) -> Any:
    style = {"cmap": _MAP_COLOURS, "norm": LogNorm(_MIN_SHARE, 1), "interpolation": "none"}
    image = axes.imshow(grid.clip(lower=_MIN_SHARE), aspect="auto", **style)
    spread = MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]).tick_values(0, grid.shape[1] - 1)
    ticks = sorted({round(tick) for tick in spread} & {*range(grid.shape[1])})
    axes.set_xticks(ticks, [grid.columns[tick].rpartition(".")[2] for tick in ticks])
    axes.set_yticks(range(len(grid) * labelled), list(grid.index) if labelled else [])
    axes.tick_params(labelsize=7, length=0, pad=2)
    axes.spines[:].set_visible(False)
    return image


def _draw_memory(figure: Any, looks: Looks) -> None:
    narrow = _is_narrow(figure)
    figure.set_figheight(max(2.6, 1 + 0.3 * len(looks)) + narrow)
    axes, left = figure.subplots(), np.zeros(len(looks))
    for index, component in enumerate(COMPONENTS):
        widths = np.array([row.heaviest_run.memory.get(component, 0) for row in looks]) / 2**20
        style = {"color": _COMPONENT_COLOURS(index), "edgecolor": "#666", "linewidth": 0.4}
        label = component.replace("packed_weights", "frozen matrices").replace("_", " ")
        bars = axes.barh(range(len(looks)), widths, left=left, label=label, **style)
        left = left + widths
    axes.bar_label(bars, [f"{total:,.0f}" for total in left], padding=3)
    axes.set_yticks(range(len(looks)), [look.name for look in looks.values()])
    for label, look in zip(axes.get_yticklabels(), looks.values(), strict=True):
        label.set_color(look.colour)
    axes.set(xlabel="MiB", xlim=(0, left.max() * 1.2), ylim=(len(looks) - 0.5, -0.5))
    place = "outside lower center" if narrow else "outside right upper"
    figure.legend(loc=place, ncols=1 + narrow, frameon=False)


def _draw_pareto(figure: Any, looks: Looks) -> None:
    by_memory, by_speed = figure.subplots(1, 2, sharey=True)
    one_machine = len({row.hardware for row in looks}) == 1
    timed = [row for row in looks if one_machine and row.speeds and not row.first.emulated]
    timed = [r for r in timed if r.jobs == timed[0].jobs and not r.timing_mismatch(timed[0])]
    # A row with no real time is on the front only by its memory and its loss.
    speeds = [float(np.exp(np.log(row.speeds).mean())) if row in timed else 0.0 for row in looks]
    points = [
        (row.peak_bytes / 2**20, -speed, row.export_loss)
        for row, speed in zip(looks, speeds, strict=True)
    ]
    marks, named = [], {axes: list[NamedPoint]() for axes in (by_memory, by_speed)}
    for (memory, slowness, loss), best, look in zip(
        points, pareto_front(points), looks.values(), strict=True
    ):
        style = {"edgecolors": look.colour, "facecolors": look.colour if best else "none", "s": 50}
        marks.append(by_memory.scatter(memory, loss, marker=look.marker, **style))
        named[by_memory].append(NamedPoint(look.name, look.colour, memory, Interval(loss)))
        if slowness:
            named[by_speed].append(NamedPoint(look.name, look.colour, -slowness, Interval(loss)))
            by_speed.scatter(-slowness, loss, marker=look.marker, **style)
    by_memory.set(xlabel="Peak tensors, MiB (left is better)", ylabel="Export loss")
    # The axis spans the tolerance at least, so that noise does not look like a difference.
    memory, _, loss = points[0]
    margin = next(iter(looks)).equivalence_margin
    by_memory.update_datalim([(memory, loss - margin), (memory, loss + margin)])
    by_memory.ticklabel_format(useOffset=False)
    unit = speed_unit(next(iter(looks)).first).title()
    by_speed.set_xlabel(f"{unit}/s, unless emulated" if timed else "No comparable speeds")
    if len(looks) > _MAX_NAMED_POINTS:
        return _legend(figure, marks, list(looks.values()))
    for axes in named:
        axes.margins(x=0.5, y=0.15)
    for axes, each in named.items():
        label_points(axes, each)


def _draw_loss(figure: Any, looks: Looks, by_time: bool) -> None:
    axes, lines = figure.subplots(), []
    for index, (row, look) in enumerate(looks.items()):
        steps = row.first.steps
        if by_time:  # As in the speed, the steps that compiled are left out.
            steps = [step for step in steps if not step.compiled] or steps
        x = np.cumsum([step.seconds if by_time else step.tokens for step in steps])
        window = np.ones(max(1, len(steps) // 8))
        losses, known = zip(*((s.loss or 0, s.loss is not None) for s in steps), strict=True)
        totals, counts = (np.convolve(v, window)[: len(x)] for v in (losses, known))
        counts[counts == 0] = np.nan  # A step that overflowed in fp16 may have no loss.
        lines += axes.plot(x, totals / counts, look.line, color=look.colour, linewidth=1.3)
        ticks = [x[i] for i in range(len(x) - 1) if steps[i].active != steps[i + 1].active]
        height = [0.015 + 0.15 * index / len(looks)] * len(ticks)
        below = axes.get_xaxis_transform()
        axes.plot(ticks, height, "|", color=look.colour, markersize=4, transform=below)
    axes.margins(y=0.2)
    unit = "seconds" if by_time else speed_unit(next(iter(looks)).first)
    axes.set(xlabel=f"{unit.capitalize()} of training", ylabel="Loss")
    _legend(figure, lines, list(looks.values()))


def _draw_layers(figure: Any, looks: Looks) -> None:
    axes, lines, shown = figure.subplots(), [], []
    for row, look in looks.items():
        errors = [layer.weight_error or np.nan for layer in row.first.layers]
        if not np.isnan(errors).all():
            lines += axes.plot(errors, look.marker, color=look.colour, markersize=2.5)
            shown.append(look)
    axes.set(xlabel="Matrix, from the input up" if shown else "No matrix has quantization error")
    if shown:
        axes.set(ylabel="Error", yscale="log")
        axes.yaxis.set(major_formatter=lambda value, _: f"{value:g}", minor_formatter=lambda *_: "")
        _legend(figure, lines, shown, markerscale=2.5)


def _legend(figure: Any, marks: Sequence[Any], looks: Sequence[Look], **style: Any) -> None:
    figure.set_figheight(max(3.6, 0.5 + 0.22 * len(looks)))
    names = [look.name for look in looks]
    figure.legend(marks, names, loc="outside right upper", frameon=False, **style)
