"""Special tokens that pretraining never saw, such as a base model's end of turn.

Their rows of the head are alike, so no hidden state makes one of them likelier than the others, and
a model with a frozen head can never learn to write them. So each gets a row of its own before
training, and the blocks learn to point at that.
"""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from qrotary_bench.models.pretrained_weights import PretrainedWeights

# Of the median row's norm. Trained rows of close tokens lie several times further apart.
_ALIKE = 0.05


def untrained(
    weights: PretrainedWeights, tokens: Sequence[int], stops: Collection[int]
) -> list[int]:
    """Those of `tokens` whose row is like another's. It does no harm if two `stops` share one."""
    name = _head_name(weights.skeleton("cpu")) if tokens else None
    if name is None:
        return []
    rows = weights.read(name)
    tokens = [token for token in tokens if token < len(rows)]
    distances = torch.cdist(rows[tokens], rows, compute_mode="donot_use_mm_for_euclid_dist")
    near = distances <= _ALIKE * rows.norm(dim=1).median()
    alike = ({*row.nonzero().flatten().tolist()} for row in near)
    return [t for t, a in zip(tokens, alike, strict=True) if len(a) > 1 and not a <= {*stops}]


class RenewedWeights(PretrainedWeights):
    """With new rows of the head for `tokens`. The same weights always get the same rows."""

    def __init__(self, folder: Path, tokens: Sequence[int], trust_remote_code: bool) -> None:
        self.tokens: Sequence[int] = ()  # Opening the files reads tied weights as they are.
        super().__init__(folder, trust_remote_code=trust_remote_code)
        self.tokens = tokens

    def read(self, name: str) -> Tensor:
        values = self.original(name)
        if not self.tokens or name not in self._head_names:
            return values
        values = values.clone()  # It may be mapped from the file.
        values[list(self.tokens)] = _new_rows(values, self.tokens)
        return values

    def new_rows(self) -> dict[int, Tensor]:
        if not self.tokens:
            return {}
        head = self.read(min(self._head_names))
        return {token: head[token].clone() for token in self.tokens}

    def original(self, name: str) -> Tensor:
        return super().read(name)

    @functools.cached_property
    def _head_names(self) -> set[str]:
        model = self.skeleton("cpu")
        head = model.get_output_embeddings().weight
        return {name for name, p in model.named_parameters(remove_duplicate=False) if p is head}


def _new_rows(rows: Tensor, tokens: Sequence[int]) -> Tensor:
    """Each moves in a random direction, by half of a usual row's distance from the mean one.

    So a trained row that another token's was copied from keeps what it had learned.
    NumPy's sums and this generator's stream are the same whatever the threads and the release.
    """
    sample = rows[:: max(1, len(rows) // 4096)].double().numpy()
    distance = np.median(np.sqrt(np.square(sample - sample.mean(axis=0)).sum(axis=1))) / 2
    ways = np.stack([np.random.RandomState(t).standard_normal(rows.shape[1]) for t in tokens])
    ways /= np.sqrt(np.square(ways).sum(axis=1, keepdims=True))
    return rows[list(tokens)] + torch.from_numpy(distance * ways).to(rows.dtype)


def _head_name(model: Any) -> str | None:
    head = getattr(model.get_output_embeddings(), "weight", None)
    return next((name for name, p in model.named_parameters() if p is head), None)
