"""A rotation on FSDP2. Start reading at `model.py`.

These entry points also take a model that is not sharded, and then do not import FSDP2.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

T = TypeVar("T")


def at_first_rank(model: nn.Module, work: Callable[[], T]) -> T | None:
    """Do `work`, which reads the model's weights. If the model is sharded, only rank 0 does."""
    sharded = vars(model).get("_sharded")
    return sharded.at_first_rank(work) if sharded else work()


def gathered(model: nn.Module, work: Callable[[], T], autocast: torch.dtype | None) -> T:
    """Do `work` as one forward under that dtype, in which a sharded model's head stays whole."""
    sharded = vars(model).get("_sharded")
    return sharded.engine.gathered(work, autocast) if sharded else work()
