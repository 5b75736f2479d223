"""The options of a rotation, checked. This module does not import torch."""

import dataclasses
import math
import os
from collections.abc import Sequence

from qrotary_bench.errors import InputError, check_choice, check_count
from qrotary_bench.options import option

ORDERS = ("shuffled", "ascending", "descending", "random")
MASTERS = ("auto", "host", "disk", "none")
EMBEDDINGS = ("dense", "packed", "rotate")
ACTIVE_PRECISIONS = ("full", "fp8")

ADAPTER_LR = 5e-4


Globs = str | Sequence[str]


def adapter_rate(block_rate: float) -> float:
    """The adapters' learning rate beside blocks that train at `block_rate`, unless one is given.

    It is ten times that, as between the two defaults, up to LoRA's usual rate. It is never lower
    than the blocks'.
    """
    return min(float(f"{10 * block_rate:.12g}"), max(ADAPTER_LR, block_rate))


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotationOptions:
    """Those that the commands have too. They choose a missing budget or interval for the run."""

    active_blocks: int | None = option(
        None, "Blocks that train at once; 0 for adapters alone. Default: a tenth.", minimum=0
    )
    active_params: int | None = option(
        None, "Instead, a ceiling on their parameters, such as 300M."
    )
    interval: int | None = option(None, "Steps between rotations. Default: --steps makes a pass.")
    order: str = option("shuffled", "The order of the visits.", choices=ORDERS)
    churn: float = option(1.0, "The share of the active blocks that a rotation replaces.")
    master: str = option("auto", "Where the exact weights are kept.", choices=MASTERS)
    embeddings: str = option(
        "dense", "How the embedding and the head are held.", choices=EMBEDDINGS
    )
    active_precision: str = option(
        "full", "The active layers' arithmetic.", choices=ACTIVE_PRECISIONS
    )
    skip: tuple[str, ...] = option((), "Globs of modules to leave unpacked.")
    adapter_rank: int | None = option(
        None, "Put adapters of this rank on the packed linears.", minimum=0, maximum=2**14
    )
    adapter_lr: float | None = option(
        None,
        f"The adapters' rate. Default: ten times --lr, up to {ADAPTER_LR:g}; or with no active "
        "block, --lr.",
    )

    @property
    def rotates(self) -> bool:
        return self.active_blocks != 0

    @property
    def copies_masters(self) -> bool:
        """Of a model that is loaded from a checkpoint, which holds whatever never trains."""
        return self.rotates or self.master == "host"


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotationSettings(RotationOptions):
    """`rotate` documents each field."""

    interval: int = 50
    seed: int = 0
    master_dir: str | os.PathLike[str] | None = None
    blocks: Globs = ()
    train: Globs = ()

    @property
    def most_blocks(self) -> int:
        """The budget, unless it is `active_params`."""
        return 1 if self.active_blocks is None else self.active_blocks

    def __post_init__(self) -> None:
        if self.active_blocks is not None and self.active_params is not None:
            raise InputError("Give a budget as active_blocks or as active_params, not both.")
        if isinstance(self.active_params, float) and self.active_params.is_integer():
            object.__setattr__(self, "active_params", int(self.active_params))
        for name, least in (("active_blocks", 0), ("active_params", 1), ("adapter_rank", 0)):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name), minimum=least)
        self._check_adapters()
        check_count("interval", self.interval)
        check_count("seed", self.seed, minimum=0)
        check_choice("order", self.order, ORDERS)
        check_choice("master", self.master, MASTERS)
        check_choice("embeddings", self.embeddings, EMBEDDINGS)
        check_choice("active_precision", self.active_precision, ACTIVE_PRECISIONS)
        if not isinstance(self.churn, int | float) or not 0 < self.churn <= 1:
            raise InputError(
                "churn is the share of the active blocks replaced at each rotation: above 0 and "
                f"at most 1, not {self.churn!r}."
            )
        for name in ("blocks", "skip", "train"):
            globs = getattr(self, name) or ()
            object.__setattr__(self, name, (globs,) if isinstance(globs, str) else tuple(globs))

    def _check_adapters(self) -> None:
        rate = self.adapter_lr
        if rate is not None and not (isinstance(rate, int | float) and 0 < rate < math.inf):
            raise InputError(f"adapter_lr must be a number above 0, not {rate!r}.")
        if rate and not self.adapter_rank:
            raise InputError("adapter_lr is the rate of adapters. Give an adapter_rank too.")
        if not self.rotates and not self.adapter_rank:
            raise InputError(
                "With active_blocks=0 only adapters train. Give an adapter_rank, such as 16, or "
                "active_blocks of at least 1."
            )
        if not self.rotates and (self.embeddings == "rotate" or self.active_precision != "full"):
            asked = "embeddings=rotate" if self.embeddings == "rotate" else "active_precision=fp8"
            raise InputError(f"{asked} needs an active block. Drop it, or active_blocks=0.")
