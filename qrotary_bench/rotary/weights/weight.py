"""One Parameter as it moves between active (dense) and frozen (quantized, with master weights)."""

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.fp8 import AmaxWindow
from qrotary_bench.backends.packed import (
    Packed,
    Shape,
    amax,
    end_to_end,
    is_end_to_end,
    joined,
    measured,
)
from qrotary_bench.errors import InputError
from qrotary_bench.machine.devices import join_downloads
from qrotary_bench.rotary.weights.calibration import InputMoments
from qrotary_bench.rotary.weights.gradients import pack_gradients_of
from qrotary_bench.rotary.weights.masters import HostMaster, Master, MasterStore, park, unpark
from qrotary_bench.rotary.weights.ops import key_for

# How a Parameter divides into the (out, in) matrices that a backend packs.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """A 3-D tensor has one part per expert. A 2-D one is whole, or cut every `rows` rows."""

    transposed: bool = False  # Stored as (in, out), like GPT-2's Conv1D.
    rows: int | None = None

    def split(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Views, so writing to the parts fills the tensor."""
        if self.transposed:
            tensor = tensor.transpose(-1, -2)
        if tensor.dim() == 3:
            return tensor.unbind()
        return tensor.split(self.rows) if self.rows else (tensor,)


# What freezing must know of some matrices, read from the device in one go.


class Readback(NamedTuple):
    largest: float  # NaN or infinity if the matrix holds one.
    first_row: Tensor  # On the host. Trained weights nearly always differ there.


def first_row(values: Tensor) -> Tensor:
    return values[(0,) * (values.dim() - 1)]


def read_back(matrices: Sequence[Tensor]) -> list[Readback]:
    """The host waits here, once. Asking matrix by matrix would leave the GPU idle each time."""
    if not matrices:
        return []
    pieces = [piece for m in matrices for piece in (amax(m).view(1), first_row(m))]
    device = matrices[0].device
    read = torch.cat([piece.to(device) for piece in pieces]).cpu().split(list(map(len, pieces)))
    return [Readback(size.item(), row) for size, row in zip(read[::2], read[1::2], strict=True)]


# One Parameter's life between active (dense) and frozen (packed, with a master).

# A GPU multiplies a head in so many pieces. A single one would take room for all of it, decoded,
# and one FP8 scale for a token's whole gradient would round more of its long tail to zero.
_HEAD_PIECES = 4


class Frozen(NamedTuple):
    packed: list[Packed]  # One per part of the layout.
    master: Master | None
    survival: tuple[float, float] = (0.0, 0.0)  # See `RotaryWeight.survival`.


class RotaryWeight:
    """Shared by every module that holds the Parameter, so ties survive.

    Packed tensors are not buffers: `.half()` would round their scales.
    """

    is_here = True  # False if another rank owns it.

    def __init__(
        self,
        name: str,
        parameter: nn.Parameter,
        layout: Layout,
        backend: Backend,
        store: MasterStore,
        *,
        is_linear: bool = True,
        active_fp8: bool = False,
    ) -> None:
        self.name, self.parameter, self.layout = name, parameter, layout
        self.backend, self.store, self.key = backend, store, key_for(backend)
        self.shape, self.trainable = parameter.shape, parameter.requires_grad
        self.shapes: list[Shape] = [(len(p), p.shape[1]) for p in layout.split(parameter.data)]
        self.frozen = False
        self.packed = []
        self.master: Master | None = None
        # Without a master: the packed weight's moves along its updates, and the updates' squares.
        self.survival = (0.0, 0.0)
        self.scaling = [backend.new_scaling() for _ in self.shapes]
        self._observes, self.active_fp8 = backend.calibrates and is_linear, active_fp8 and is_linear
        self.input_moments: InputMoments | None = None
        self._last_read: weakref.ref[Tensor] | None = None
        self._begin_visit()

    @property
    def packed(self) -> list[Packed]:
        """One per part of the layout."""
        return self._packed

    @packed.setter
    def packed(self, parts: list[Packed]) -> None:
        """A vocabulary also gets `joined`, and on a GPU `widened`. Both are views of its bands."""
        self.joined: Packed = ()
        self.widened: RotaryWeight | None = None
        if parts and self._has_bands:
            if not is_end_to_end(parts):
                parts = end_to_end(parts.__getitem__, len(parts))
            self.joined = joined(parts)
            if len(parts) > _HEAD_PIECES and self.backend.joins_bands_on(parts[0][0].device):
                self.widened = self._in_pieces(parts)
        self._packed = parts

    @property
    def _has_bands(self) -> bool:
        return self.layout.rows is not None and not self.backend.opaque

    def _in_pieces(self, parts: list[Packed]) -> "RotaryWeight":
        """This weight with neighbouring bands as one part. It serves only to multiply by."""
        size, wide = -(-len(parts) // _HEAD_PIECES), object.__new__(type(self))
        pieces = [slice(first, first + size) for first in range(0, len(parts), size)]
        vars(wide).update(vars(self), frozen=True, master=None, scaling=[None] * len(pieces))
        wide._packed = [joined(parts[piece]) for piece in pieces]
        wide.shapes = [(sum(n for n, _ in self.shapes[p]), self.shapes[0][1]) for p in pieces]
        return wide

    @property
    def repackable(self) -> bool:
        """Whether the exact weights alone give the same packed tensors again."""
        return self.backend.lossless or (self.store.kind != "none" and not self.backend.calibrates)

    def prepare(self, readback: Readback | None = None) -> Frozen:
        """All the work of freezing that can fail. It changes nothing."""
        values = self.parameter.detach()
        with measured(readback.largest if readback else None):
            return self._frozen(values, readback.first_row if readback else first_row(values))

    def _frozen(self, values: Tensor, row: Tensor) -> Frozen:
        hessian = self.input_moments.hessian if self.input_moments else None
        if not self.packed and self.master is None:
            return Frozen(self.pack(values, hessian), self._save(values))
        before = self.master.load() if self.master else self.unpacked()
        if not _equal(before, values, row):
            packed = self.pack(values, hessian)
            survival = (0.0, 0.0) if self.master else self._survival(before, values, packed)
            return Frozen(packed, self._save(values), survival)
        # Untrained, so no write. Repacking unpacked values would drift, or undo calibration.
        if self.packed and (hessian is None or self.master is None):
            return Frozen(self.packed, self.master)
        return Frozen(self.pack(values, hessian), self.master)

    def commit(self, state: Frozen) -> None:
        self.packed, self.master, self.frozen = state.packed, state.master, True
        self.survival = (self.survival[0] + state.survival[0], self.survival[1] + state.survival[1])
        self.input_moments = self._last_read = None
        park(self.parameter, self.shape, self.name)

    def activate(self) -> None:
        if not self.frozen:
            return
        parameter = self.parameter
        if self.master is None:
            values = self.unpacked()
        else:
            values = self.master.copy_to(parameter.device, parameter.dtype)
        unpark(parameter, values)
        parameter.requires_grad_(self.trainable)
        self.frozen, self._last_read = False, None
        if self.repackable:
            self.packed = []
        self._begin_visit()

    def assign(self, values: Tensor) -> None:
        """Take new values, in whichever state."""
        if not self.frozen:
            with torch.no_grad():
                self.parameter.copy_(values)
            return
        # The caller may have edited, in place, the very tensor that `exact` gave.
        self._last_read = None
        held = self.exact()
        maybe_edited = held.data_ptr() == values.data_ptr()
        values = values.detach().to(self.parameter.device, self.parameter.dtype)
        # Equal values keep their packed tensors, which another device may round otherwise.
        if maybe_edited or not _equal(held, values, first_row(values)):
            self.commit(Frozen(self.pack(values, quiet=True), self._save(values)))
            join_downloads(values.device)  # The caller may write to its tensor next.

    def switch_to(self, backend: Backend) -> None:
        """The same format under another rule of rounding."""
        self.backend, self.key = backend, key_for(backend)
        if self.frozen and self.is_here:
            values = self.exact().to(self.parameter.device)
            self.commit(Frozen(self.pack(values, quiet=True), self.master))

    def exact(self) -> Tensor:
        """The weights to ship. Tied modules get one tensor, which is how savers see the tie."""
        if not self.frozen:
            return self.parameter.detach()
        values = self._last_read() if self._last_read else None
        if values is None or values.dtype != self.parameter.dtype:
            values = self.master.load() if self.master else self.unpacked().cpu()
            # Calibrated packing cannot be redone, so `assign` must be able to tell an edit.
            private = isinstance(self.master, HostMaster) and not self.repackable
            values = values.to(self.parameter.dtype, copy=private)
            self._last_read = weakref.ref(values)
        return values

    def pack(
        self, values: Tensor, hessian: Tensor | None = None, quiet: bool = False
    ) -> list[Packed]:
        """`quiet` is for packing that no calibration is expected for."""
        parts = self.layout.split(values)

        def pack_part(index: int) -> Packed:
            if hessian is None and self._observes and not quiet:
                return self.backend.pack(parts[index])
            return self.backend.pack_calibrated(parts[index], hessian)

        try:
            if self._has_bands:
                return end_to_end(pack_part, len(parts))
            return [pack_part(index) for index in range(len(parts))]
        except InputError as error:
            raise type(error)(f"Cannot pack {self.name}: {error}") from error

    def unpacked(self, packed: list[Packed] | None = None) -> Tensor:
        values = self.parameter.new_empty(self.shape)
        parts = zip(self.layout.split(values), packed or self.packed, self.shapes, strict=True)
        for part, tensors, shape in parts:
            part.copy_(self.backend.unpack(tensors, shape, values.dtype))
        return values

    def windows(self) -> list[AmaxWindow]:
        """The amax windows in use now."""
        return [window for scaling in self.scaling if scaling and self.frozen for window in scaling]

    def _begin_visit(self) -> None:
        self.input_moments = InputMoments() if self._observes else None
        if self.active_fp8 and self.parameter.requires_grad:
            pack_gradients_of(self.parameter)

    def _save(self, values: Tensor) -> Master | None:
        return None if self.backend.lossless else self.store.save(values)

    def _survival(self, before: Tensor, after: Tensor, packed: list[Packed]) -> tuple[float, float]:
        update, kept = (after - before).float(), (self.unpacked(packed) - before).float()
        return kept.mul_(update).sum().item(), update.square_().sum().item()

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_packed", "joined", "widened")
        state = {name: value for name, value in vars(self).items() if name not in derived}
        return {**state, "packed": self.packed, "_last_read": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, key=key_for(state["backend"]))
        self.packed = vars(self).pop("packed")
        if self.frozen:
            park(self.parameter, self.shape, self.name)


def _equal(stored: Tensor, values: Tensor, row: Tensor) -> bool:
    """`row` is the first of `values`. If that differs, the rest need not be read."""
    if not torch.equal(first_row(stored).to(values.dtype).to(row), row):
        return False
    return torch.equal(stored.to(values), values)
