"""The tables of `estimate` and `--dry-run`: peak device memory, host memory and disk space."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.options import shared_fields
from qrotary_bench.planning.budgets import Budgets, Footprint, format_excess
from qrotary_bench.planning.gpus import SPEED_BOUND_NOTE
from qrotary_bench.planning.planner import (
    Planner,
    Prediction,
    Request,
    baseline_caveats,
    resolve_request,
)
from qrotary_bench.planning.settings import EstimateSettings
from qrotary_bench.planning.sharded import make_planner
from qrotary_bench.reports.columns import COMPONENTS
from qrotary_bench.training.inputs import check_map, resolve_rotation
from qrotary_bench.training.settings import StepSettings

_MEMORY_COLUMNS = [
    "frozen_bytes_per_param",
    "peak_device_bytes",
    "peak_rss_bytes",
    "master_bytes",
    "offloaded_bytes",
    "disk_bytes",
    *(f"{component}_bytes" for component in COMPONENTS),
]
_SHARDING_COLUMNS = [
    "gathered_bytes",
    "sent_bytes_per_step",
    "all_ranks_host_bytes",
    "all_ranks_disk_bytes",
]
_DRY_RUN_COLUMNS = ["lr", "steps", "peak_device_bytes", "peak_rss_bytes", "disk_bytes"]


def estimate(model: Any = None, **options: Any) -> pd.DataFrame:
    """Predict each backend's peak memory over a pass. It needs no weights and no GPU.

    `model` is what `compare` takes, or a loaded Hugging Face model or config. The other arguments
    are the flags of `qrotary-bench estimate`. The columns are named as in a report's summary.
    """
    return estimate_table(resolve_request(EstimateSettings, model, options), lambda message: None)


def estimate_table(request: Request[EstimateSettings], log: Callable[[str], None]) -> pd.DataFrame:
    """Predict each backend and baseline. With `--gpu` or a budget, also say whether it fits."""
    target = request.target
    budgets, planner = Budgets.from_flags(request.settings, target), make_planner(request, log)
    settings, has_budget = resolve_rotation(planner.settings, planner.empty_model)[0], any(budgets)
    for spec in planner.specs:
        check_map(spec, settings, planner.empty_model)
    rows = [planner.predict(spec, settings) for spec in planner.specs]
    for row in (planner.predict_baseline(spec, settings) for spec in planner.baselines):
        detail = " ".join([row["detail"], *baseline_caveats(settings)]).strip()
        rows.append({**row, "detail": detail})
    numeric = _MEMORY_COLUMNS + ["tokens_per_s_bound"] * bool(target.gpu)
    numeric += ["need_bytes"] * has_budget + _SHARDING_COLUMNS * (target.world_size > 1)
    for row in (row for row in rows if row["status"] == "ok" and has_budget):
        need = Footprint.of(row, target)
        excess = budgets.excess(need)
        notes = [row["detail"], f"The speed is {SPEED_BOUND_NOTE}." * bool(target.gpu)]
        notes.append(f"It needs {format_excess(excess)}." if excess else "")
        row.update(need_bytes=need.device, fits=not excess, detail=" ".join(filter(None, notes)))
    columns = ["backend", "engine", "status", "detail", *numeric, *["fits"] * has_budget]
    return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(numeric, float))


def planner_for_runs(settings: StepSettings, specs: Sequence[RunSpec], world_size: int) -> Planner:
    """Build a planner for the runs of `train` or `compare`."""
    distinct = [*dict.fromkeys(RunSpec.of(spec.given, spec.is_baseline) for spec in specs)]
    options = shared_fields(settings, StepSettings)
    options["backends"] = [spec for spec in distinct if not spec.is_baseline]
    options["baselines"] = [spec for spec in distinct if spec.is_baseline]
    request = resolve_request(
        EstimateSettings, options.pop("model"), {**options, "ranks": world_size}
    )
    return make_planner(request, lambda message: None)


def predict_runs(
    settings: StepSettings, specs: Sequence[RunSpec], world_size: int = 1
) -> dict[str, Prediction]:
    """Return a prediction by each spec's text, except for baselines that cannot be predicted."""
    planner = planner_for_runs(settings, specs, world_size)
    rows = {str(spec): planner.predict(spec, planner.settings) for spec in planner.specs}
    return rows | {str(s): planner.predict_baseline(s, planner.settings) for s in planner.baselines}


def dry_run_table(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """Tabulate the runs that a command would start, with their predicted memory."""
    columns = ["backend", "engine", "status", "detail", "seed", *_DRY_RUN_COLUMNS]
    return pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(_DRY_RUN_COLUMNS, float))
