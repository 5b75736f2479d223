"""The options of a rotation, checked. This module does not import torch."""

import dataclasses
import os
from collections.abc import Sequence

from qrotary_bench.errors import InputError, check_choice, check_count

ORDERS = ("shuffled", "ascending", "descending", "random")
MASTERS = ("auto", "host", "disk", "none")
EMBEDDINGS = ("dense", "packed", "rotate")
PRECISIONS = ("full", "fp8")

Globs = str | Sequence[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RotationSettings:
    """`rotate` documents each field."""

    active_blocks: int | None = None
    active_params: int | None = None
    interval: int = 50
    order: str = "shuffled"
    churn: float = 1.0
    seed: int = 0
    master: str = "auto"
    master_dir: str | os.PathLike[str] | None = None
    embeddings: str = "dense"
    active_precision: str = "full"
    blocks: Globs = ()
    skip: Globs = ()
    train: Globs = ()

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
        check_choice("active_precision", self.active_precision, PRECISIONS)
        if not isinstance(self.churn, int | float) or not 0 < self.churn <= 1:
            raise InputError(
                "churn is the share of the active blocks replaced at each rotation: above 0 and "
                f"at most 1, not {self.churn!r}."
            )
        for name in ("blocks", "skip", "train"):
            globs = getattr(self, name) or ()
            object.__setattr__(self, name, (globs,) if isinstance(globs, str) else tuple(globs))
