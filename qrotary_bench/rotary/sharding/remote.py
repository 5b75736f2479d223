"""What a rank has of a Parameter that another rank owns."""

from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.packed import Packed
from qrotary_bench.rotary.sharding.serving import Server
from qrotary_bench.rotary.weights.masters import replace_placeholder
from qrotary_bench.rotary.weights.weight import FrozenState, Readback, RotaryWeight


class RemoteWeight(RotaryWeight):
    """Follows the rotation and keeps this rank's scale histories, but stores no values.

    While active its Parameter is a single NaN, whose gradient is the norm of the owner's. So
    clipping and a GradScaler decide alike on every rank. A `mirrored` one has the whole shape, and
    the owner's values are copied into it.
    """

    is_local = False

    def __init__(self, *args: Any, mirrored: bool, server: Server, **options: Any) -> None:
        super().__init__(*args, **options)
        self.mirrored, self._server = mirrored, server

    @property
    def can_requantize(self) -> bool:
        return True

    def prepare(self, readback: Readback | None = None) -> FrozenState:
        return FrozenState([], None)

    def activate(self) -> None:
        if self.frozen:
            shape = self.shape if self.mirrored else (1,) * len(self.shape)
            replace_placeholder(self.parameter, self.parameter.new_full(shape, torch.nan))
            self.parameter.requires_grad_(self.trainable)
            self.frozen = False
            self.set_packed([])
            self._begin_active_period()

    def assign(self, values: Tensor) -> None:
        """Do nothing: the owner stores the values."""

    def exact(self) -> Tensor:
        return self._server.fetch(self)

    def last_quantized(self) -> tuple[list[Packed], Tensor | None]:
        return self._server.fetch_quantized(self)
