"""Where the scale of an input or a gradient comes from: the tensor itself, or past steps."""

import collections
from collections.abc import Iterable, Sequence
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
        advance_together([self])

    def tensors(self) -> list[Tensor]:
        return [self.history, self.scale, self.steps]

    def load(self, tensors: list[Tensor]) -> None:
        self.history, self.scale, self.steps = (tensor.clone() for tensor in tensors)


class Scaling(NamedTuple):
    """One layer's windows."""

    input: AmaxWindow
    grad: AmaxWindow


def advance_together(windows: Iterable[AmaxWindow]) -> None:
    """End an optimizer step, in as many ops for all the windows of one kind as for one."""
    kinds = collections.defaultdict(list)
    for window in windows:
        kinds[window.rule, window.dtype, len(window.history), window.history.device].append(window)
    for alike in kinds.values():
        _advance(alike)


def _advance(windows: Sequence[AmaxWindow]) -> None:
    """A layer that backward did not reach keeps its window as it is."""
    held = [list(tensors) for tensors in zip(*(w.tensors() for w in windows), strict=True)]
    history, scale, steps = map(torch.stack, held)
    seen, finite = history[:, 0] != 0, history[:, 0].isfinite()
    history.nan_to_num_(nan=0.0, posinf=0.0)
    wanted = windows[0].rule(history.amax(1), torch.finfo(windows[0].dtype).max, scale)
    history = torch.where(seen.unsqueeze(1), history.roll(1, 1), history)
    history[:, 0] = 0
    advanced = history, torch.where(seen, wanted, scale), (steps + seen) * finite
    # Copies: as views, the windows of an idle layer would keep each step's stack alive.
    for tensors, rows in zip(held, advanced, strict=True):
        torch._foreach_copy_(tensors, rows.unbind())
