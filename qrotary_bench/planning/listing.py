"""`--dry-run`: the runs that a command would make, with their predicted memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from qrotary_bench.options import shared_fields
from qrotary_bench.planning.planner import Planner, resolve
from qrotary_bench.planning.settings import EstimateSettings
from qrotary_bench.planning.sharded.planner import planner_for
from qrotary_bench.training.settings import StepSettings

_FIGURES = ["lr", "steps", "peak_device_bytes", "peak_rss_bytes", "disk_bytes"]


def planner_of(
    settings: StepSettings, specs: Sequence[str], baselines: Sequence[str] = (), ranks: int = 1
) -> Planner:
    options = {**shared_fields(settings, StepSettings), "backends": specs, "baselines": baselines}
    request = resolve(EstimateSettings, options.pop("model"), {**options, "ranks": ranks})
    return planner_for(request, lambda text: None)


def predictions(
    settings: StepSettings, specs: Sequence[str], baselines: Sequence[str] = (), ranks: int = 1
) -> dict[str, dict[str, Any]]:
    """The row of `estimate` for each backend, and for each baseline that has one."""
    planner = planner_of(settings, specs, baselines, ranks)
    rows = {spec: planner.row(spec, planner.settings) for spec in planner.specs}
    return rows | {spec: planner.baseline_row(spec, planner.settings) for spec in planner.baselines}


def listed_runs(rows: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=["backend", "engine", "status", "detail", "seed", *_FIGURES])
    return table.astype(dict.fromkeys(_FIGURES, float))
