"""CSV files that a spreadsheet can open safely."""

import re
from typing import Any

import pandas as pd

from qrotary_bench.units import printable


def csv_bytes(table: pd.DataFrame) -> bytes:
    """A spreadsheet must not take a name for a formula."""

    def plain(value: Any) -> Any:
        return (
            re.sub(r"^(?=\s*[=+\-@])", "'", printable(value)) if isinstance(value, str) else value
        )

    return table.map(plain).to_csv(index=False, lineterminator="\n", float_format="%.12g").encode()
