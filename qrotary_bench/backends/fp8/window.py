"""Where the scale of an input or a gradient comes from: the tensor itself, or past steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from qrotary_bench.backends.fp8.cast import ScaleRule
from qrotary_bench.backends.packed import amax


def current_scale(x: Tensor, rule: ScaleRule, dtype: torch.dtype) -> Tensor:
    largest = amax(x)
    return tainted(rule(largest, torch.finfo(dtype).max, 1.0), largest)


def tainted(scale: Tensor, largest: Tensor) -> Tensor:
    """NaN where the tensor was not finite. A saturating cast would hide that from a GradScaler."""
    return scale + (largest - largest)


class AmaxWindow:
    """The largest magnitudes of the last `length` optimizer steps, and the scale they give.

    A cast only raises this step's slot, so recomputing a forward changes nothing. With `warm_up`
    (MS-AMP) scales are taken just in time until the window is full; without, they start at 1.
    Nothing here waits for the device.
    """

    def __init__(self, rule: ScaleRule, dtype: torch.dtype, length: int, warm_up: bool) -> None:
        self.rule, self.dtype, self.warm_up = rule, dtype, warm_up
        self.history = torch.zeros(length, dtype=torch.float32)
        self.scale = torch.ones((), dtype=torch.float32)
        self.steps = torch.zeros((), dtype=torch.int32)
        self.recording = True

    def move_to(self, device: torch.device) -> None:
        if self.history.device != device:
            with torch.inference_mode(False):
                self.load([tensor.to(device) for tensor in self.tensors()])

    def scale_for(self, x: Tensor) -> Tensor:
        self.move_to(x.device)
        largest = amax(x)
        if self.recording:
            self.history[0] = torch.maximum(self.history[0], largest)
        scale = self.scale
        if self.warm_up:
            current = self.rule(largest, torch.finfo(self.dtype).max, scale)
            scale = torch.where(self.steps < len(self.history), current, scale)
        return tainted(scale, largest)

    def advance(self) -> None:
        """End an optimizer step. A layer that backward did not reach keeps its window as it is."""
        seen, finite = self.history[0] != 0, self.history[0].isfinite()
        history = self.history.nan_to_num(nan=0.0, posinf=0.0)
        scale = self.rule(history.max(), torch.finfo(self.dtype).max, self.scale)
        self.scale = torch.where(seen, scale, self.scale)
        self.steps = (self.steps + seen) * finite
        self.history = torch.where(seen, history.roll(1), history)
        self.history[0] = 0

    def tensors(self) -> list[Tensor]:
        return [self.history, self.scale, self.steps]

    def load(self, tensors: list[Tensor]) -> None:
        self.history, self.scale, self.steps = (tensor.clone() for tensor in tensors)


class Scaling(NamedTuple):
    """One layer's windows."""

    input: AmaxWindow
    grad: AmaxWindow
