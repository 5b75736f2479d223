"""Data parallelism on torch.distributed, which reduces only the gradients that exist.

DDP fixes its set of parameters once, so it cannot follow a rotation.
"""

import weakref

from torch import Tensor

from qrotary_bench.errors import InputError
from qrotary_bench.machine.distributed import Ranks
from qrotary_bench.rotary.model import check_ranks_start_equal
from qrotary_bench.rotary.rotation import Rotation, RotationDriver, driver_of
from qrotary_bench.rotary.weights.gradients import all_reduce_gradients

_CHECKED: "weakref.WeakSet[RotationDriver]" = weakref.WeakSet()


def reduce_gradients(rotation: Rotation, tokens: float | Tensor = 1) -> None:
    """Average the active gradients over the ranks of torch.distributed's default group.

    Call it once per step, after the last backward and before unscaling or clipping. `tokens` is the
    number of tokens in this rank's mean loss; with it the result is the gradient of the mean over
    all ranks' tokens. In a single process it does nothing. A sharded model averages in backward, so
    there it only checks that the ranks agree, in their token counts too.
    """
    driver = driver_of(rotation)
    parameters = list(driver.rotary.trainable_parameters().values())
    ranks = Ranks(parameters[0].device)
    if ranks.world_size == 1:
        return
    if driver not in _CHECKED:
        check_ranks_start_equal(driver.rotary, ranks)
        _CHECKED.add(driver)
    if ranks.mismatched_keys({"position": [driver.position, driver.steps]}):
        raise InputError(
            "The ranks are at different points of the rotation. Make the same steps, advance() and "
            "load_state_dict() calls on every rank."
        )
    driver.reach.all_reduce(ranks)
    if not driver.rotary.shard:
        (total,) = ranks.all_reduce_sum(float(tokens))
        all_reduce_gradients(parameters, ranks, float(tokens) / total if total else 0.0)
    elif ranks.mismatched_keys({"tokens": float(tokens)}):
        raise InputError(
            "The ranks' tokens differ, but a sharded model averages gradients during backward, so "
            "they cannot be weighted afterwards. Before backward, multiply each rank's loss by its "
            "token count divided by the ranks' mean count, and leave tokens out."
        )
