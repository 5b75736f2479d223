"""Our own `Method`: rotation, LoRA or both, with the model replicated on each rank or sharded.

The work is done in the `rotary` package. `RotaryModel` holds the quantized and the active weights,
and `RotationDriver` swaps the active blocks from a hook that follows each `optimizer.step()`.
"""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.machine.distributed import Ranks
from qrotary_bench.rotary.active_fp8 import has_fp8_gemm
from qrotary_bench.rotary.linear import exported_values
from qrotary_bench.rotary.lora import NO_EXPERT_DROPOUT
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.rotation import RotationDriver
from qrotary_bench.rotary.weights.masters import WeightSource
from qrotary_bench.training.methods.base import Method

_MIN_PROBED_BLOCKS = 3


class RotaryMethod(Method):
    def __init__(
        self, rotary: RotaryModel, source: WeightSource, calibration: list[Any] | None
    ) -> None:
        self.rotary, self.model = rotary, rotary.model
        self._device = next(self.model.parameters()).device
        self.engine = rotary.backends.engine_on(self._device)
        fp8 = rotary.settings.active_precision == "fp8"
        self._emulates_active = fp8 and not has_fp8_gemm(self._device)
        emulates_frozen = any(backend.is_emulated(self._device) for backend in rotary.backends)
        self.is_emulated = emulates_frozen or self._emulates_active
        self.driver = RotationDriver(rotary, calibration, source)  # Loads and quantizes `source`.
        self._weights = {weight.name: weight for weight in rotary.weights.values()}
        lossless = all(backend.lossless for backend in rotary.backends)
        self.is_exact = lossless and rotary.settings.active_precision == "full"
        self.merges_adapters = bool(rotary.adapters.by_parameter)

    def parameters(self) -> list[nn.Parameter]:
        return list(self.rotary.trainable_parameters().values())

    def attach(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        self.driver.attach([optimizer])
        return optimizer

    def rotating_blocks(self) -> list[str]:
        return [block.name for block in self.rotary.blocks if self.rotary.settings.mode.rotates]

    def active_blocks(self) -> list[str]:
        return self.driver.active()

    def num_passes(self, steps: int, skipped: int = 0) -> int:
        settings, position = self.rotary.settings, self.driver.position
        if not settings.mode.rotates:
            return steps
        for _ in range((self.driver.steps + skipped) // settings.interval if skipped else 0):
            position = self.rotary.schedule.after(position)  # Skipped steps held this one back.
        return self.rotary.schedule.passes(position)

    def freeze_all(self) -> None:
        self.driver.freeze_all()

    def resume(self) -> None:
        self.driver.resume()

    def activate_worst_cases(self, steps: int) -> Iterator[int]:
        interval = self.rotary.settings.interval
        # From the second step of an active period, the optimizer's state adds to the activations.
        num_steps = min(interval, 2)
        groups = self.rotary.schedule.heaviest_sets(steps // interval)
        if (
            num_steps == 1 and self.merges_adapters
        ):  # The adapters' state outlives a period of one step.
            groups = [groups[0], *groups]
        for active in groups:
            self.driver.jump(active, steps_left=num_steps)
            yield num_steps

    def activate_fixed_blocks(self) -> None:
        # Near the top, so that it is quick, with a frozen block for backward to go through.
        active = (max(0, len(self.rotary.blocks) - 2),) if self.rotary.settings.mode.rotates else ()
        self.driver.jump(active, steps_left=1)

    def probe_groups(self) -> list[list[str]]:
        """Pick evenly spaced blocks, and group them within the limits of a real active set.

        With LoRA alone each is a group: an adapter's gradient is a projection of its matrix's.
        """
        schedule, names = self.rotary.schedule, {p: n for n, p in self.model.named_parameters()}
        blocks, active_sets = self.rotary.blocks, [p.active for p in schedule.positions()]
        max_size = max(sum(schedule.sizes[index] for index in active) for active in active_sets)
        max_blocks = max(1, *map(len, active_sets))
        stack = [index for index, block in enumerate(blocks) if block.module]
        count, groups = min(len(stack), max(_MIN_PROBED_BLOCKS, max_blocks)), list[list[int]]()
        for index in (stack[int((i + 0.5) * len(stack) / count)] for i in range(count)):
            grown = [*groups[-1], index] if groups else []
            if 0 < len(grown) <= max_blocks and sum(schedule.sizes[i] for i in grown) <= max_size:
                groups[-1] = grown
            else:
                groups.append([index])
        return [[names[p] for i in group for p in blocks[i].parameters] for group in groups]

    @contextlib.contextmanager
    def temporarily_active(
        self, names: Sequence[str], warm_up: Callable[[], object]
    ) -> Iterator[None]:
        wanted, weights = set(map(self.model.get_parameter, names)), self._weights.values()
        saved = {w: [t.clone() for t in w.tensors()] for each in weights for w in each.windows()}
        self.rotary.set_active(
            [i for i, b in enumerate(self.rotary.blocks) if wanted & {*b.parameters}]
        )
        for weight in weights:
            weight.input_moments = None  # Or freezing would calibrate on these inputs.
        if windows := [window for weight in weights for window in weight.windows()]:
            warm_up()  # Delayed FP8 scaling needs an earlier step in its amax windows.
            for window in windows:
                window.advance()
        yield
        self.rotary.set_active(())
        for window, tensors in saved.items():
            window.load(tensors)

    def exported_weight(self, name: str) -> Tensor:
        return exported_values(self.model, name)

    def was_trained(self, name: str) -> bool:
        weight = self._weights.get(name)
        if weight is None or weight.master or weight.backend.lossless:
            return True
        was_updated = weight.survival[1] > 0  # The squared norm of its updates.
        return was_updated or weight.parameter in self.rotary.adapters.by_parameter

    def original_copy(self, name: str) -> Tensor | None:
        return None if name in self._weights else self.exported_weight(name)

    def frozen_weight(self, name: str) -> Tensor | None:
        return self._weights[name].dequantize() if name in self._weights else None

    def frozen_tensors(self) -> tuple[list[Tensor], int]:
        frozen = [weight for weight in self._weights.values() if weight.frozen]
        tensors = [tensor for weight in frozen for part in weight.packed for tensor in part]
        tensors += [t for weight in frozen for window in weight.windows() for t in window.tensors()]
        return tensors, sum(weight.shape.numel() for weight in frozen)

    def calibration_tensors(self) -> list[Tensor]:
        moments = (weight.input_moments for weight in self._weights.values())
        return [each.hessian for each in moments if each and each.hessian is not None]

    def master_bytes(self) -> int:
        return sum(weight.master.nbytes for weight in self._weights.values() if weight.master)

    def notes(self) -> list[str]:
        notes = [backend.caveat(self._device) for backend in self.rotary.backends]
        notes.append(self.rotary.quantized_twice)
        if self._emulates_active:
            notes.append("The active layers' FP8 is emulated, but their memory savings are real.")
        if any(w.calibrates and len(w.shapes) > 1 for w in self._weights.values()):
            notes.append("Experts and embeddings are quantized without calibration.")
        for reason, count in collections.Counter(self.rotary.plan.unadapted.values()).items():
            notes.append(f"No LoRA adapter is on {count} of the quantized tensors: {reason}.")
        if self.rotary.settings.adapter_dropout and self.rotary.adapters.experts:
            notes.append(NO_EXPERT_DROPOUT)
        if not self.rotary.settings.mode.rotates and (share := self._unquantized_share()) >= 0.05:
            notes.append(f"{share:.0%} of the blocks' weights are unquantized, so did not train.")
        settings, lossy = self.rotary.settings, not all(b.lossless for b in self.rotary.backends)
        if (
            self.merges_adapters
            and lossy
            and settings.master == "none"
            and settings.mode.needs_masters
        ):
            notes.append("Without master weights, LoRA adapters merge into quantized weights.")
        if (survival := self.driver.update_survival()) is not None:
            notes.append(f"With --master none, {survival:.0%} of the update survived quantization.")
        return [note for note in dict.fromkeys(notes) if note]

    def _unquantized_share(self) -> float:
        parameters = {p for block in self.rotary.blocks for p in block.parameters}
        unquantized = sum(p.numel() for p in parameters if p not in self.rotary.weights)
        return unquantized / sum(p.numel() for p in parameters)

    def details(self) -> dict[str, Any]:
        dense = [tensor._asdict() for tensor in self.rotary.plan.dense]
        matrices = [tensor for tensor in dense if tensor["reason"] != "not a matrix"]
        details = {"update_survival": self.driver.update_survival(), "dense_matrices": matrices}
        return {**details, "unadapted_matrices": self.rotary.plan.unadapted}


class ShardedMethod(RotaryMethod):
    rotary: Any  # A `ShardedModel`.

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.rotary.engine.discard()
        self.rotary.engine.on_demand = True

    def reduce_gradients(self, parameters: Sequence[nn.Parameter], ranks: Ranks) -> None:
        self.rotary.engine.finish()
