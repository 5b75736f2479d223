"""Tokens that pretraining never saw. Their rows of the head stay alike, so a frozen head cannot
make one of them likelier than the others."""

from collections.abc import Sequence

import torch

from qrotary_bench.models.pretrained_weights import PretrainedWeights

# Of the median row's norm. Trained rows of close tokens lie several times further apart.
_ALIKE = 0.05


def untrained(weights: PretrainedWeights, tokens: Sequence[int]) -> list[int]:
    model = weights.skeleton("cpu")
    head = getattr(model.get_output_embeddings(), "weight", None)
    name = next((name for name, p in model.named_parameters() if p is head), None)
    if name is None or not tokens:
        return []
    rows = weights.read(name)
    tokens = [token for token in tokens if token < len(rows)]
    distances = torch.cdist(rows[tokens], rows, compute_mode="donot_use_mm_for_euclid_dist")
    near = (distances <= _ALIKE * rows.norm(dim=1).median()).sum(dim=1)
    return [token for token, count in zip(tokens, near.tolist(), strict=True) if count > 1]
