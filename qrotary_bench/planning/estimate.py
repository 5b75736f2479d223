"""`estimate` and `--dry-run`: the peak on the device, in host memory and on disk, from a config
alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.options import shared_fields
from qrotary_bench.planning.budgets import Limits, Need, excess_text
from qrotary_bench.planning.gpus import BOUND
from qrotary_bench.planning.planner import Planner, Request, lost_options, resolve
from qrotary_bench.planning.settings import EstimateSettings
from qrotary_bench.planning.sharded import planner_for
from qrotary_bench.reports.columns import COMPONENTS
from qrotary_bench.training.inputs import check_map, with_rotation
from qrotary_bench.training.settings import StepSettings

# `estimate`: the peak on the device, in host memory and on disk, from a config alone.

_FIGURES = [
    *(
        "frozen_bytes_per_param",
        "peak_device_bytes",
        "peak_rss_bytes",
        "master_bytes",
        "disk_bytes",
    ),
    *(f"{component}_bytes" for component in COMPONENTS),
]
_OF_RANKS = [
    "gathered_bytes",
    "sent_bytes_per_step",
    "all_ranks_host_bytes",
    "all_ranks_disk_bytes",
]


def estimate(model: Any = None, **options: Any) -> pd.DataFrame:
    """Predict each backend's memory at the worst rotation, with no weights and no GPU.

    `model` is what `compare` takes, or a loaded Hugging Face model or config. The other arguments
    are the flags of `qrotary-bench estimate`. The columns are named as in a report's summary.
    """
    return estimates(resolve(EstimateSettings, model, options), lambda message: None)


def estimates(request: Request, say: Callable[[str], None]) -> pd.DataFrame:
    """With a card or a budget, also what each row needs of the device, and whether it fits."""
    limits, planner = Limits.given(request.settings, request.target), planner_for(request, say)
    settings, target = with_rotation(planner.settings, planner.empty_model)[0], planner.target
    for spec in planner.specs:
        check_map(spec, settings, planner.empty_model)
    rows = [planner.row(spec, settings) for spec in planner.specs]
    for row in (planner.baseline_row(spec, settings) for spec in planner.baselines):
        rows.append({**row, "detail": " ".join([row["detail"], *lost_options(settings)]).strip()})
    figures = _FIGURES + ["tokens_per_s_bound"] * bool(target.card) + ["need_bytes"] * any(limits)
    figures += _OF_RANKS * (target.ranks > 1)
    for row in (row for row in rows if row["status"] == "ok" and any(limits)):
        need = Need.of(row, target)
        excess = limits.excess(need)
        notes = [row["detail"], f"The speed is {BOUND}." * bool(target.card)]
        notes.append(f"It needs {excess_text(excess)}." if excess else "")
        row.update(need_bytes=need.device, fits=not excess, detail=" ".join(filter(None, notes)))
    columns = ["backend", "engine", "status", "detail", *figures, *["fits"] * any(limits)]
    return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(figures, float))


# `--dry-run`: the runs that a command would make, with their predicted memory.

_DRY_RUN_FIGURES = ["lr", "steps", "peak_device_bytes", "peak_rss_bytes", "disk_bytes"]


def planner_of(settings: StepSettings, specs: Sequence[RunSpec], ranks: int = 1) -> Planner:
    distinct = [*dict.fromkeys(RunSpec.of(spec.given, spec.is_baseline) for spec in specs)]
    options = shared_fields(settings, StepSettings)
    options["backends"] = [spec for spec in distinct if not spec.is_baseline]
    options["baselines"] = [spec for spec in distinct if spec.is_baseline]
    request = resolve(EstimateSettings, options.pop("model"), {**options, "ranks": ranks})
    return planner_for(request, lambda text: None)


def predictions(
    settings: StepSettings, specs: Sequence[RunSpec], ranks: int = 1
) -> dict[str, dict[str, Any]]:
    """Return `estimate`'s row by each spec's text. Some baselines have none."""
    planner = planner_of(settings, specs, ranks)
    rows = {str(spec): planner.row(spec, planner.settings) for spec in planner.specs}
    return rows | {str(s): planner.baseline_row(s, planner.settings) for s in planner.baselines}


def listed_runs(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(
        rows, columns=["backend", "engine", "status", "detail", "seed", *_DRY_RUN_FIGURES]
    )
    return table.astype(dict.fromkeys(_DRY_RUN_FIGURES, float))
