"""The report as Markdown and as one self-contained HTML page."""

import base64
from collections.abc import Sequence
from typing import Any

import jinja2
import pandas as pd

from qrotary_bench.reports import tables
from qrotary_bench.reports.plots import row_colour
from qrotary_bench.reports.records import Record, is_own_task
from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.reports.tables import hardware_name
from qrotary_bench.reports.wording import Verdict
from qrotary_bench.units import as_markdown, printable


def render(
    template: str, summary: pd.DataFrame, rows: Sequence[SummaryRow], verdict: Verdict, **parts: Any
) -> str:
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
    titles, cells = tables.headline(summary)
    records = [record for row in rows for record in row.records]
    first = records[0]
    return environment.get_template(f"{template}.jinja").render(
        model=printable(first["settings"].get("task") or first["settings"]["model"]),
        setting={name: printable(fact) for name, fact in _setting(records).items()},
        verdict=verdict,
        answers={
            "What it costs": verdict.cost,
            "How sure that is": verdict.certainty,
            "The other rows": verdict.alternatives,
            "To know more": verdict.next_step,
        },
        titles=titles,
        legend=tables.LEGEND,
        rows=cells,
        colours=[row_colour(index) for index in range(len(rows))],
        remarks=tables.remarks(summary),
        facts={name: printable(fact) for name, fact in _facts(records, summary).items()},
        command=tables.command(records, rows[0].tolerance),
        **parts,
    )


def _setting(records: Sequence[Record]) -> dict[str, str]:
    """What a reader who has not seen the command must know."""
    settings, model, data = (records[0][part] for part in ("settings", "model", "data"))
    steps, budget = settings["steps"], settings["time_budget"]
    length = f"{steps:,} steps" if not budget else f"up to {budget:g} s of steps"
    if is_own_task(records[0]):
        name, weights, count = (
            f"{model['class']}, of {settings['task']}",
            "",
            settings["grad_accum"],
        )
        batch = f"{count} batch{'es' * (count > 1)}"
    else:
        name, weights = settings["model"], "pretrained " if model["pretrained"] else "random "
        rows, most = settings["batch_size"] * settings["grad_accum"], "up to " * ("longest" in data)
        batch = f"{rows} x {most}{settings['seq_len']:,} tokens"
    renewed = ", and new rows in its head for untrained tokens" * ("renewed_tokens" in model)
    outside = {"Always trained": model.get("heads"), "Trained only by full": model.get("fixed")}
    own_options = any(part in r["spec"] for r in records for part in (":adapter", ":active"))
    return {
        "Hardware": "; ".join({hardware_name(r["hardware"]): 0 for r in records if r["hardware"]}),
        "Model": f"{name}, with {model['parameters']:,} {weights}parameters{renewed}",
        "Data": data["source"],
        "Training": (
            f"{length} of {batch}, in "
            f"{settings['compute_dtype']}, {'with' if settings['checkpointing'] else 'without'} "
            f"checkpointing. Each format trains {_trained(settings)}, and holds the rest frozen "
            "and compressed. dense does the same with no compression."
            + " An option in a row's name overrides this."
            * own_options
        ),
        **{title: ", ".join(names) for title, names in outside.items() if names},
    }


def _trained(settings: Record) -> str:
    blocks, rank, parts = settings["active_blocks"], settings.get("adapter_rank"), []
    if blocks:
        parts.append(f"{blocks} block{'s' * (blocks != 1)} at a time")
    elif blocks is None:
        parts.append(f"{settings['active_params']:,} parameters at a time")
    return " and ".join(parts + [f"adapters of rank {rank}"] * bool(rank))


def _facts(records: Sequence[Record], summary: pd.DataFrame) -> dict[str, str]:
    first = records[0]
    versions = dict.fromkeys(f"{k} {v}" for r in records for k, v in r["versions"].items())
    kind = "Task" if is_own_task(first) else "Token"
    facts = {f"{kind} digest": first["data"]["digest"][:16], "Versions": ", ".join(versions)}
    if guessed := first["data"].get("guessed_encodings"):
        facts["Encoding"] = f"guessed as {' and '.join(guessed)}"
    rates = zip(summary["backend"], summary["lr"], strict=True)
    each = ", ".join(f"{backend} {lr:g}" for backend, lr in rates)
    return {**facts, "Rates": each if summary["lr"].nunique() > 1 else f"{summary['lr'][0]:g}"}


class _Code(str):
    """One line that stands in an indented code block, where nothing is markup."""


def _as_markdown(value: Any) -> str:
    return printable(value) if isinstance(value, _Code) else as_markdown(value)
