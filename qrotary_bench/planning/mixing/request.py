"""What `mix` refuses before it measures anything."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.maps.rows import label_of
from qrotary_bench.backends.maps.spec import is_map
from qrotary_bench.backends.registry import build_backend
from qrotary_bench.errors import InputError
from qrotary_bench.machine.devices import Placement
from qrotary_bench.planning.costs import Costs
from qrotary_bench.planning.inventory import take_inventory
from qrotary_bench.planning.mixing.settings import MixSettings
from qrotary_bench.rotary.settings import RotationSettings
from qrotary_bench.training.row_options import backend_part, row_specs
from qrotary_bench.training.settings import StepSettings


def candidates(
    given: MixSettings, settings: StepSettings, device: torch.device, say: Callable[[str], None]
) -> tuple[dict[str, Backend], float]:
    """The backends by their specs, and the budget."""
    if given.bytes_per_weight is None:
        raise InputError("mix needs a budget. Give --bytes-per-weight, such as 0.61.")
    backends = {}
    for spec in row_specs(given.backends, settings, device, say):
        if is_map(spec):
            raise InputError(
                f"mix writes a map, and takes none. Replace {label_of(spec)} by its formats."
            )
        if backend_part(spec) != spec:
            raise InputError(f"mix takes formats alone, not {spec}. Give {backend_part(spec)}.")
        backends[spec] = build_backend(spec, given.engine)
        backends[spec].engine_on(device)
    if len(backends) < 2:
        raise InputError(
            f"mix needs two or more different backends, not only {', '.join(backends) or 'none'}. "
            "Give them as --backends bnb-nf4,bnb-blockwise."
        )
    return backends, given.bytes_per_weight


def least_bytes(
    backends: Mapping[str, Backend], skeleton: Any, rotation: RotationSettings, where: Placement
) -> int:
    """With every matrix in the format that is smallest for its shape."""
    costs = [Costs(b, where.device, where.precision.dtype) for b in backends.values()]
    shapes = take_inventory(skeleton, rotation).shapes
    if not shapes:
        raise InputError("No matrix is packed, so there is nothing to mix. Narrow --skip.")
    return sum(n * min(c.bytes("packed", *shape, 0) for c in costs) for shape, n in shapes.items())


def check_budget(budget: float, least: int, weights: int) -> None:
    if budget * weights < least:
        raise InputError(
            f"No mix of these backends fits in {budget:g} bytes per weight. The least that works "
            f"is --bytes-per-weight {math.ceil(least / weights * 10**4) / 10**4:g}."
        )
