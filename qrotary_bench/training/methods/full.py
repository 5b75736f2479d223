"""AdamW on every parameter, the embedding too: as it is, or with torchao's float8 training."""

import dataclasses

import torch

from qrotary_bench.errors import UnavailableError
from qrotary_bench.rotary.layers.active_fp8 import has_fp8_gemm
from qrotary_bench.rotary.plan.discovery import find_blocks
from qrotary_bench.training.methods.base import Baseline
from qrotary_bench.training.tasks.base import Weights


class Full(Baseline):
    lr = 1e-4
    trains_everything = True

    def __init__(self, weights: Weights, device: torch.device) -> None:
        self.model = weights.dense_model(device)


class FullFloat8(Full):
    """The blocks' linears use torchao's `rowwise` recipe, as `--active-precision fp8` does."""

    libraries = ("torchao.float8",)

    def __init__(self, weights: Weights, device: torch.device) -> None:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        super().__init__(weights, device)
        self._emulated = not has_fp8_gemm(device)
        layers = {
            layer
            for block in find_blocks(self.model).values()
            for layer in block.modules()
            if type(layer) is torch.nn.Linear and not any(side % 16 for side in layer.weight.shape)
        }
        if not layers:
            raise UnavailableError(
                "torchao's float8 takes only nn.Linear layers whose sizes are multiples of 16, and "
                "this model's blocks have none. Use the baseline full."
            )
        # Without padding, its weight gradient takes only a multiple of 16 tokens.
        config = dataclasses.replace(
            Float8LinearConfig.from_recipe_name("rowwise"),
            emulate=self._emulated,
            pad_inner_dim=True,
        )
        convert_to_float8_training(
            self.model, module_filter_fn=lambda layer, _: layer in layers, config=config
        )

    def notes(self) -> list[str]:
        return ["Its FP8 arithmetic is emulated: this device has no FP8 GEMM."] * self._emulated
