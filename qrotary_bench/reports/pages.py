"""The report as Markdown and as one self-contained HTML page."""

import base64
from collections.abc import Sequence
from typing import Any

import jinja2
import pandas as pd

from qrotary_bench.reports import tables
from qrotary_bench.reports.columns import counted
from qrotary_bench.reports.commands import repeat_command
from qrotary_bench.reports.plots import row_colour
from qrotary_bench.reports.records import DataRead, RunRecord
from qrotary_bench.reports.rows import SummaryRow
from qrotary_bench.reports.verdict import Verdict
from qrotary_bench.units import escape_markdown, printable

_TERMS = (
    "dense is the same training with nothing quantized. A run's gain is how far it lowered the "
    "loss on held-out data."
)
_SERVING = (
    "For each format that a server loads, this sets the run that trained in it beside dense's "
    "trained weights, quantized in the same way. The range is the 95% interval of the difference."
)


def render(
    template: str, summary: pd.DataFrame, rows: Sequence[SummaryRow], verdict: Verdict, **parts: Any
) -> str:
    """Render `report.md` or `report.html`, with every value escaped for that format."""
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
    titles, cells = tables.display_table(summary, rows)
    records = [record for row in rows for record in row.records]
    answers = [
        ("What it costs", verdict.cost, ""),
        ("How sure that is", verdict.certainty, ""),
        ("How to train", verdict.train_step, verdict.train_command),
        ("Alternatives", verdict.alternatives, ""),
        ("To know more", verdict.next_step, verdict.next_command),
    ]
    return environment.get_template(f"{template}.jinja").render(
        model=printable(records[0].settings.get("task") or records[0].settings["model"]),
        setting={name: printable(fact) for name, fact in _describe_setting(records).items()},
        verdict=verdict,
        answers=[answer for answer in answers if answer[1]],
        terms=_TERMS,
        serving_caption=_SERVING,
        titles=titles,
        legend=tables.LEGEND,
        rows=cells,
        colours=[row_colour(index) for index in range(len(rows))],
        remarks=tables.group_details(summary),
        facts={name: printable(fact) for name, fact in _provenance(records, summary).items()},
        command=repeat_command(records, rows[0].tolerance),
        **parts,
    )


def _describe_setting(records: Sequence[RunRecord]) -> dict[str, str]:
    """Return what a reader who has not seen the command must know."""
    settings, model, data = records[0].settings, records[0].model, records[0].data
    steps, budget = settings["steps"], settings["time_budget"]
    length = f"{steps:,} steps" if not budget else f"up to {budget:g} s of steps"
    if records[0].is_custom_task:
        name, weights = f"{model.class_}, of {settings['task']}", ""
        batch = counted(settings["grad_accum"], "batch", "es")
    else:
        name, weights = settings["model"], "pretrained " if model.pretrained else "random "
        rows, most = settings["batch_size"] * settings["grad_accum"], "up to " * bool(data.longest)
        batch = f"{rows} x {most}{settings['seq_len']:,} tokens"
    renewed = ", and new rows in its head for untrained tokens" * bool(model.renewed_tokens)
    outside = {"Always trained": model.heads, "Trained only by full": model.fixed}
    overridden = any(r.run_spec.overrides.keys() - {"embeddings"} for r in records)
    sources: list[tuple[str, str, DataRead]] = [("Data", data.source, data)]
    if data.heldout_source:
        sources.append(("Held-out data", data.heldout_source, data.heldout))
    return {
        "Hardware": "; ".join(filter(None, dict.fromkeys(str(r.hardware) for r in records))),
        "Model": f"{name}, with {model.parameters:,} {weights}parameters{renewed}",
        **{title: _describe_data(name, read, settings["seq_len"]) for title, name, read in sources},
        "Training": f"{length} of {batch}, in {settings['compute_dtype']}, "
        f"{'with' if settings['checkpointing'] else 'without'} activation checkpointing"
        f"{' and offloaded activations' * settings['offload_activations']}. Each "
        f"backend trains {_describe_trained(settings)}, and holds the rest frozen and quantized. "
        "dense does the same without quantization."
        + " An option in a configuration's name overrides this."
        * overridden,
        **{title: ", ".join(names) for title, names in outside.items() if names},
    }


def _describe_data(source: str, read: DataRead, seq_len: int | None) -> str:
    """Name a source, and say how many of its rows were not used as they stand."""
    rows, skipped, cut = read.rows, read.skipped, read.cut
    if not read.columns:  # Plain text is split into sequences, and loses nothing.
        return source
    extent = "its" if read.whole else "its first"
    return (
        f"{source}. Of {extent} {rows:,} rows, {skipped or 'none'} {_were(skipped)} skipped, and "
        f"{cut or 'none'} {_were(cut)} cut{f' to {seq_len:,} tokens' if cut else ''}."
    )


def _were(count: int) -> str:
    return "were" if count > 1 else "was"


def _describe_trained(settings: dict[str, Any]) -> str:
    blocks, rank, parts = settings["active_blocks"], settings["adapter_rank"], []
    if blocks:
        parts.append(f"{counted(blocks, 'block')} at a time")
    elif blocks is None:
        parts.append(f"{settings['active_params']:,} parameters at a time")
    return " and ".join(
        parts + [f"LoRA adapters of rank {rank}{_lora_details(settings)}"] * bool(rank)
    )


def _lora_details(settings: dict[str, Any]) -> str:
    alpha, dropout, targets = (settings[f"adapter_{n}"] for n in ("alpha", "dropout", "targets"))
    parts = [
        f"{name} {value:g}" for name, value in (("alpha", alpha), ("dropout", dropout)) if value
    ]
    parts += [f"on {', '.join(targets)}"] * bool(targets)
    return f" ({', '.join(parts)})" * bool(parts)


def _provenance(records: Sequence[RunRecord], summary: pd.DataFrame) -> dict[str, str]:
    data, kind = records[0].data, "Task" if records[0].is_custom_task else "Token"
    versions = dict.fromkeys(f"{k} {v}" for r in records for k, v in r.versions.items())
    facts = {f"{kind} digest": data.digest[:16], "Versions": ", ".join(versions)}
    if data.guessed_encodings:
        facts["Encoding"] = f"guessed as {' and '.join(data.guessed_encodings)}"
    pairs = zip(summary["backend"], summary["lr"], strict=True)
    each = ", ".join(f"{backend} {lr:g}" for backend, lr in pairs)
    facts["Learning rates"] = each if summary["lr"].nunique() > 1 else f"{summary['lr'][0]:g}"
    return facts


class _Code(str):
    """One line that stands in an indented code block, where nothing is markup."""


def _as_markdown(value: Any) -> str:
    return printable(value) if isinstance(value, _Code) else escape_markdown(value)
