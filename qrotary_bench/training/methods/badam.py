"""BAdam, through its own library."""

from collections.abc import Iterator

import torch

from qrotary_bench.rotary.plan.discovery import find_blocks
from qrotary_bench.rotary.plan.parameters import marked_heads
from qrotary_bench.training.methods.full import Full
from qrotary_bench.training.tasks.base import Weights


class BAdam(Full):
    """One dense block at a time, in its default descending order, at `--interval`."""

    libraries = ("badam",)
    trains_everything = False
    follows = ("interval",)

    def __init__(
        self,
        weights: Weights,
        device: torch.device,
        dtype: torch.dtype,
        interval: int,
        checkpointing: bool,
    ) -> None:
        super().__init__(weights, device)
        self._interval, blocks = interval, find_blocks(self.model)
        self._blocks = [
            n for n, b in blocks.items() if any(p.requires_grad for p in b.parameters())
        ]
        self._checkpointing, self._weights = checkpointing, weights
        # It is made for a 16-bit model, and keeps an fp32 copy of the block that trains.
        for block in self._blocks:
            for parameter in self.model.get_submodule(block).parameters():
                if parameter.dim() > 1:
                    parameter.data = parameter.data.to(dtype)

    def attach(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        from badam import BlockOptimizer

        if self._checkpointing and hasattr(self.model, "disable_input_require_grads"):
            # Or its backward would run through every block.
            self.model.disable_input_require_grads()
        # It looks for a prefix anywhere in a name, and would find block 1. in 11. but for the ^.
        self._optimizer = BlockOptimizer(
            optimizer,
            [(f"^{name}$", p) for name, p in self.model.named_parameters() if p.requires_grad],
            [[f"^{name}."] for name in self._blocks],
            switch_block_every=self._interval,
            active_modules=[f"^{name}$" for name in marked_heads(self.model)],
            verbose=0,
        )
        return self._optimizer

    def blocks(self) -> list[str]:
        return self._blocks

    def active(self) -> list[str]:
        return [prefix.strip("^.") for prefix in self._optimizer.active_param_prefixs[:1]]

    def passes(self, steps: int, skipped: int = 0) -> int:
        # Its first visit is one step short.
        return (steps + (self._interval > 1)) // (self._interval * len(self._blocks))

    def shipped(self, name: str) -> torch.Tensor:
        return super().shipped(name).float()

    def trained(self, name: str) -> bool:
        values = self.model.get_parameter(name)
        return not torch.equal(values, self._weights.read(name).to(values))

    def unchanged(self, name: str) -> torch.Tensor | None:
        values = self.model.get_parameter(name).detach()
        return values if values.dtype == torch.float32 else None

    def heavy_positions(self, steps: int) -> Iterator[int]:
        self._go_to(0)
        yield min(self._interval, 2)

    def fixed_position(self) -> None:
        self._go_to(max(0, len(self._blocks) - 2))

    def _go_to(self, block: int) -> None:
        self._optimizer.current_block_idx, self._optimizer.global_step = block, -1
        self._optimizer.switch_trainable_params(verbose=0)
