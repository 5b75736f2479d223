"""AdamW on every parameter, the embedding too."""

import torch

from qrotary_bench.training.methods.base import Baseline
from qrotary_bench.training.tasks.base import Weights


class Full(Baseline):
    lr = 1e-4
    trains_everything = True

    def __init__(self, weights: Weights, device: torch.device) -> None:
        self.model = weights.dense_model(device)
