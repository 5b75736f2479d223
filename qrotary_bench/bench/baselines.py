"""Other ways to fine-tune, each through its own library and set up as its docs advise."""

from collections.abc import Iterator
from typing import Any

import torch

from qrotary_bench.backends.requirements import import_problem
from qrotary_bench.backends.spec import parse_spec
from qrotary_bench.bench.lora import Lora, LoraTorchao, QLora
from qrotary_bench.bench.method import Method
from qrotary_bench.bench.settings import StepSettings
from qrotary_bench.errors import InputError, UnavailableError, check_choice, check_count
from qrotary_bench.rotary.discovery import find_blocks
from qrotary_bench.workload.checkpoint import Checkpoint


class Full(Method):
    """AdamW on every parameter, the embedding too."""

    lr = 1e-4
    libraries: tuple[str, ...] = ()
    options: tuple[str, ...] = ("lr",)

    def __init__(self, checkpoint: Checkpoint, settings: StepSettings, **options: Any) -> None:
        self.model = checkpoint.dense_model(str(settings.device))


class BAdam(Full):
    """One dense block at a time, in its default descending order, at `--interval`."""

    libraries = ("badam",)

    def __init__(self, checkpoint: Checkpoint, settings: StepSettings, **options: Any) -> None:
        super().__init__(checkpoint, settings)
        self._interval, self._blocks = settings.interval or 1, list(find_blocks(self.model))
        self._checkpointing, self._checkpoint = settings.checkpointing, checkpoint
        # It is made for a 16-bit model, and keeps an fp32 copy of the block that trains.
        for block in self._blocks:
            for parameter in self.model.get_submodule(block).parameters():
                if parameter.dim() > 1:
                    parameter.data = parameter.data.to(settings.dtype)

    def attach(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        from badam import BlockOptimizer

        if self._checkpointing:  # Or its backward would run through every block.
            self.model.disable_input_require_grads()
        self._optimizer = BlockOptimizer(
            optimizer,
            list(self.model.named_parameters()),
            [[f"{name}."] for name in self._blocks],
            switch_block_every=self._interval,
            verbose=0,
        )
        return self._optimizer

    def active(self) -> list[str]:
        return [prefix.rstrip(".") for prefix in self._optimizer.active_param_prefixs]

    def passes(self, steps: int) -> int:
        # Its first visit is one step short.
        return (steps + (self._interval > 1)) // (self._interval * len(self._blocks))

    def shipped(self, name: str) -> torch.Tensor:
        return super().shipped(name).float()

    def trained(self, name: str) -> bool:
        values = self.model.get_parameter(name)
        return not torch.equal(values, self._checkpoint.read(name).to(values))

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


BASELINES: dict[str, Any] = {
    "full": Full,
    "lora": Lora,
    "qlora": QLora,
    "lora-torchao": LoraTorchao,
    "badam": BAdam,
}


def parse_baseline(spec: str) -> tuple[Any, dict[str, Any]]:
    name, options = parse_spec(spec)
    check_choice("baseline", name, BASELINES)
    for key in options:
        check_choice(f"{name} option", key, BASELINES[name].options)
    check_count("rank", options.get("rank", 1))
    rate = options.get("lr", 1)
    if not isinstance(rate, int | float) or not 0 < rate < float("inf"):
        raise InputError(f"The lr of {name} must be a number above 0, not {rate!r}.")
    return BASELINES[name], options


def load_baseline(spec: str, checkpoint: Checkpoint, settings: StepSettings) -> Method:
    cls, options = parse_baseline(spec)
    for library in cls.libraries:
        if problem := import_problem(library):
            raise UnavailableError(problem)
    return cls(checkpoint, settings, **options)
