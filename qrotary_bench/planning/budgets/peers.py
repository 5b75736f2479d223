"""The baselines under the budgets that `pick` was given."""

import dataclasses
from typing import Any

import pandas as pd

from qrotary_bench.planning.baselines.choice import DENSE_EXPERTS, Baseline, lost_options
from qrotary_bench.planning.budgets.fitting import Fitter
from qrotary_bench.planning.budgets.limits import Need, excess_text
from qrotary_bench.planning.settings import PickSettings
from qrotary_bench.planning.sharded.planner import UNSHARDED

_LEAST_BYTES = {"full": 8, "lora": 2, "qlora": 0.5}  # For each weight.
_COLUMNS = ["baseline", "fits", "checkpointing", "need_bytes", "host_bytes", "tokens_per_s_bound"]


def peer_table(fitter: Fitter, ours: PickSettings) -> pd.DataFrame:
    """Each has `ours`' rank, and takes checkpointing only if it must, or if the user asked."""
    own = dataclasses.replace(ours, checkpointing=bool(fitter.planner.settings.checkpointing))
    rows = [_row(fitter, spec, own) for spec in fitter.planner.baselines]
    return pd.DataFrame(rows, columns=[*_COLUMNS, "reason"])


def _row(fitter: Fitter, spec: str, settings: PickSettings) -> dict[str, Any]:
    planner, recomputing = fitter.planner, dataclasses.replace(settings, checkpointing=True)
    free = planner.settings.checkpointing is None and not settings.checkpointing
    free = free and planner.skeleton.supports_gradient_checkpointing
    weights = sum(parameter.numel() for parameter in planner.skeleton.parameters())
    least = fitter.seen(round(weights * _LEAST_BYTES[Baseline.of(spec, settings).name]))
    if free and fitter.limits.excess(Need(least, 0, 0)):  # That saves a trace.
        return _row(fitter, spec, recomputing)
    row = planner.baseline_row(spec, settings)
    if row["status"] != "ok":
        return {"baseline": spec, "fits": None, "reason": f"Not predicted: {row['detail']}"}
    need = Need.of(row, planner.target)
    excess = fitter.limits.excess(need)
    if excess and free:
        return _row(fitter, spec, recomputing)
    how = " with checkpointing" * bool(settings.checkpointing)
    reason = f"Does not fit: it needs {excess_text(excess)}{how}." if excess else f"Fits{how}."
    caveats = [note for note in (DENSE_EXPERTS, UNSHARDED) if note in row["detail"]]
    reason = " ".join([reason, *lost_options(settings), *caveats])
    figures = spec, not excess, bool(settings.checkpointing), *need[:2], row["tokens_per_s_bound"]
    return {**dict(zip(_COLUMNS, figures, strict=True)), "reason": reason}
