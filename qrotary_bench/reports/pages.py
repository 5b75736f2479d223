"""The report as Markdown and as one self-contained HTML page."""

import base64
import re
from collections.abc import Sequence
from typing import Any

import jinja2
import pandas as pd

from qrotary_bench.reports import display
from qrotary_bench.reports.records import Record
from qrotary_bench.reports.tables import hardware_name
from qrotary_bench.units import printable


def render(template: str, summary: pd.DataFrame, records: Sequence[Record], **parts: Any) -> str:
    """`template` is `report.md` or `report.html`. Every value is escaped for that format."""
    is_html = template.endswith(".html")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qrotary_bench.reports"),
        autoescape=is_html,
        finalize=None if is_html else _as_markdown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(base64=lambda data: base64.b64encode(data).decode(), code=_Code)
    titles, rows = display.headline(summary)
    versions = dict.fromkeys(
        f"{k} {v}" for record in records for k, v in record["versions"].items()
    )
    first = records[0]
    facts = {
        "Model": f"{first['settings']['model']} ({first['model']['parameters']:,} parameters)",
        "Data": f"{first['data']['source']} (token digest {first['data']['digest'][:16]})",
        "Hardware": "; ".join({hardware_name(r["hardware"]): 0 for r in records if r["hardware"]}),
        "Versions": ", ".join(versions),
    }
    if guessed := first["data"].get("guessed_encodings"):
        facts["Encoding"] = f"guessed as {' and '.join(guessed)}"
    if first["settings"]["lr"] or summary["lr"].nunique() > 1:
        facts["Rates"] = ", ".join(
            f"{b} {lr:g}" for b, lr in zip(summary["backend"], summary["lr"], strict=True)
        )
    return environment.get_template(f"{template}.jinja").render(
        model=printable(first["settings"]["model"]),
        titles=titles,
        rows=rows,
        remarks=display.remarks(summary),
        facts={name: printable(fact) for name, fact in facts.items()},
        command=display.command(records),
        **parts,
    )


class _Code(str):
    """One line that stands in an indented code block, where nothing is markup."""


def _as_markdown(value: Any) -> str:
    if isinstance(value, _Code):
        return printable(value)
    # An underscore inside a word is not markup, and names are full of them.
    text = re.sub(r"[\\`*\[\]|~$!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(value))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
