"""A row's figures by matrix, and the worst of them in words."""

from collections.abc import Sequence

import pandas as pd

from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.units import printable

OPERANDS, LOSSES = ("input", "gradient"), ("underflow", "saturation")
LAYER_FIGURES = ["sensitivity", *(f"{operand}_{loss}" for operand in OPERANDS for loss in LOSSES)]

_NAMED = 3
_NEGLIGIBLE = 1e-12  # The square of fp32's own rounding, as when fp16 holds a bf16 checkpoint.


def by_matrix(row: SummaryRow) -> pd.DataFrame:
    """Means over the seeds, of the matrices with a sensitivity. Empty if they are negligible."""
    layers = [layer for record in row.chosen for layer in record["layers"]]
    table = pd.DataFrame(layers, columns=["layer", *LAYER_FIGURES]).set_index("layer")
    table = table.astype(float).groupby("layer", sort=False).mean().dropna(subset="sensitivity")
    return table if table["sensitivity"].sum() > _NEGLIGIBLE else table.iloc[:0]


def worst_matrices(rows: Sequence[SummaryRow]) -> list[str]:
    tables = ((row, by_matrix(row)) for row in rows)
    return [printable(f"{row.label}: {_worst(table)}") for row, table in tables if len(table)]


def _worst(table: pd.DataFrame) -> str:
    table = table.rename(index=lambda name: name.removesuffix(".weight"))
    total = table["sensitivity"].sum()
    top = table["sensitivity"].nlargest(_NAMED)
    names = ", ".join(f"{name} ({_share(value / total)})" for name, value in top.items())
    sentences = [f"the sensitivities add up to {total:.2g}, most of all {names}."]
    for loss in LOSSES:
        shares = table[[f"{operand}_{loss}" for operand in OPERANDS]].set_axis(OPERANDS, axis=1)
        if (shares > 0).any(axis=None):
            operand = shares.max().idxmax()
            name, share = shares[operand].idxmax(), _share(shares[operand].max())
            sentences.append(f"The most {loss} is in the {operand} of {name} ({share}).")
        elif shares.notna().any(axis=None):
            sentences.append(f"There is no {loss}.")
    return " ".join(sentences)


def _share(value: float) -> str:
    return f"{100 * value:.{3 if value > 0.99 else 2}g}%"
