"""The set-ups that `pick` searches for one backend."""

import contextlib
import dataclasses
import itertools
from typing import Any

from qrotary_bench.errors import InputError
from qrotary_bench.planning.settings import PickSettings
from qrotary_bench.training.defaults import with_rotation
from qrotary_bench.training.row_options import check_map, row_settings


def search_space(spec: str, given: PickSettings, skeleton: Any) -> list[PickSettings]:
    """Every combination of what neither `given` nor the row's own options fix."""
    given, setups, misfits = row_settings(spec, given), [], []
    recomputes = [False, True][: 1 + skeleton.supports_gradient_checkpointing]
    recomputes = recomputes if given.checkpointing is None else [given.checkpointing]
    for embeddings in [given.embeddings] if given.embeddings else ["dense", "packed"]:
        try:
            check_map(spec, dataclasses.replace(given, embeddings=embeddings), skeleton)
        except InputError as error:  # A map may name the embeddings, or have no glob for them.
            misfits.append(error)
            continue
        budgets = _budgets(dataclasses.replace(given, embeddings=embeddings), skeleton)
        for budget, checkpointing in itertools.product(budgets, recomputes):
            setups.append(dataclasses.replace(budget, checkpointing=checkpointing))
    if not setups:
        raise misfits[0]
    return setups


def leanest(setups: list[PickSettings]) -> list[PickSettings]:
    """One with a rotation and one without, since adapters can take more than one small block."""
    lean = [setup for setup in setups if (setup.active_blocks or 0) <= 1] or setups
    lean = [setup for setup in lean if setup.checkpointing] or lean
    return [setup for setup in lean if setup.embeddings == "packed"] or lean


def describe(settings: PickSettings) -> str:
    count = settings.active_blocks
    parts = [f"{count} active block{'s' * (count != 1)}"] if count else []
    if rank := settings.adapter_rank:
        parts.append(f"adapters of rank {rank}{'' if settings.rotates else ' alone'}")
    parts += ["checkpointing"] * bool(settings.checkpointing)
    return ", ".join([*parts, f"embeddings {settings.embeddings}"])


def _budgets(base: PickSettings, skeleton: Any) -> list[PickSettings]:
    blocks = len(with_rotation(base, skeleton)[1].sizes)
    if base.active_blocks is not None or base.active_params is not None:
        return [base]
    counts = sorted({max(1, round(blocks * share)) for share in (0, 0.1, 0.2, 0.5, 1)})
    budgets = [dataclasses.replace(base, active_blocks=count) for count in counts]
    with contextlib.suppress(InputError):  # It has no adapters, or an option needs an active block.
        alone = dataclasses.replace(base, active_blocks=0)
        budgets.insert(0, with_rotation(alone, skeleton)[0])
    return budgets
