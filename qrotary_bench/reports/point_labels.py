"""Placing each point's name beside it, clear of the other names, the points and their intervals."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from matplotlib.transforms import Bbox

from qrotary_bench.reports.intervals import Interval

_GAP, _LINE, _MARKER_RADIUS = 7, 11, 4  # In points.


class NamedPoint(NamedTuple):
    name: str
    colour: str
    x: float
    y: Interval


def label_points(axes: Any, points: Sequence[NamedPoint]) -> None:
    """Give each name the nearest free place. Call this last, since it fixes the figure's layout."""
    figure = axes.get_figure()
    figure.draw_without_rendering()
    figure.set_layout_engine("none")
    pixels, frame = figure.dpi / 72, axes.get_window_extent()
    taken = [box for point in points for box in _boxes(axes, point, pixels)]
    lines = [0, *(sign * n for n in range(1, len(points) + 1) for sign in (1, -1))]
    for point in points:
        label = axes.annotate(
            point.name,
            (point.x, point.y.value),
            (0, 0),
            textcoords="offset points",
            color=point.colour,
            fontsize=9,
            va="center",
        )
        start = label.get_window_extent()
        # Of two points side by side, the left one has its name on the left.
        beside = [p for p in points if _distance(axes, p, point) < 3 * _GAP * pixels]
        sides = [_GAP, -_GAP - start.width / pixels][
            :: -1 if any(p.x > point.x for p in beside) else 1
        ]
        places = {
            (side, line * _LINE): start.translated(side * pixels, line * _LINE * pixels)
            for line, side in itertools.product(lines, sides)
        }
        faults = {
            offset: (
                not all(map(frame.contains, box.intervalx, box.intervaly)),
                box.count_overlaps(taken),
            )
            for offset, box in places.items()
        }
        label.xyann = offset = min(faults, key=faults.__getitem__)
        taken.append(places[offset])


def _boxes(axes: Any, point: NamedPoint, pixels: float) -> list[Bbox]:
    """Return where the point's marker and its interval are drawn."""
    value, low, high = (point.y.value if y is None else y for y in point.y)
    marker, bar = (
        Bbox(axes.transData.transform([(point.x, y) for y in ends]))
        for ends in ((value, value), (low, high))
    )
    return [marker.padded(_MARKER_RADIUS * pixels), bar.padded(pixels)]


def _distance(axes: Any, a: NamedPoint, b: NamedPoint) -> float:
    ends = axes.transData.transform([(each.x, each.y.value) for each in (a, b)])
    return float(abs(ends[0] - ends[1]).max())
