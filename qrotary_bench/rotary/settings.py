"""The options of a rotation, checked. This module does not import torch."""

import dataclasses
import os
from collections.abc import Sequence

from qrotary_bench.errors import InputError, check_choice, check_count
from qrotary_bench.options import option

ORDERS = ("shuffled", "ascending", "descending", "random")
MASTERS = ("auto", "host", "disk", "none")
EMBEDDINGS = ("dense", "packed", "rotate")
ACTIVE_PRECISIONS = ("full", "fp8")

Globs = str | Sequence[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotationOptions:
    """Those that the commands have too. They choose a missing budget or interval for the run."""

    active_blocks: int | None = option(None, "Blocks that train at once. Default: a tenth of them.")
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
        for name in ("active_blocks", "active_params"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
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
