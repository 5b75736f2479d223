"""One Parameter as it moves between active (dense) and frozen (quantized, with master weights)."""

import dataclasses
import functools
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
    are_adjacent,
    known_amax,
    make_adjacent,
    merge_chunks,
)
from qrotary_bench.backends.requantize import Grid
from qrotary_bench.errors import InputError
from qrotary_bench.kernels.coded import amax
from qrotary_bench.machine.devices import wait_for_host_copies
from qrotary_bench.rotary.weights import masters
from qrotary_bench.rotary.weights.calibration import InputMoments
from qrotary_bench.rotary.weights.gradients import hook_fp8_gradient
from qrotary_bench.rotary.weights.masters import HostMaster, Master, MasterStore
from qrotary_bench.rotary.weights.ops import key_for

# A GPU multiplies a head in this many pieces. One would need memory for all of it, dequantized,
# and one FP8 scale for a token's whole gradient would round more of its long tail to zero.
_HEAD_PIECES = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """How a Parameter splits into parts: the (out, in) matrices that a backend quantizes.

    A 3-D tensor has a part per expert. A 2-D one is whole, or a vocabulary in chunks of rows.
    """

    transposed: bool = False  # Stored as (in, out), like GPT-2's Conv1D.
    chunk_rows: int | None = None

    def split(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Return the parts as views, so that writing to them fills the tensor."""
        if self.transposed:
            tensor = tensor.transpose(-1, -2)
        if tensor.dim() == 3:
            return tensor.unbind()
        return tensor.split(self.chunk_rows) if self.chunk_rows else (tensor,)


class Readback(NamedTuple):
    """What freezing a matrix needs to know on the host."""

    amax: float  # NaN or infinity if the matrix holds one.
    first_row: Tensor  # Trained weights nearly always differ there from their master weights.


def _first_row(values: Tensor) -> Tensor:
    return values[(0,) * (values.dim() - 1)]


def read_back(matrices: Sequence[Tensor]) -> list[Readback]:
    """Copy each `Readback` to the host in one sync. One per matrix would leave the GPU idle."""
    if not matrices:
        return []
    pieces = [piece for m in matrices for piece in (amax(m).view(1), _first_row(m))]
    device = matrices[0].device
    read = torch.cat([piece.to(device) for piece in pieces]).cpu().split(list(map(len, pieces)))
    return [Readback(size.item(), row) for size, row in zip(read[::2], read[1::2], strict=True)]


class FrozenState(NamedTuple):
    """The result of `RotaryWeight.prepare`, ready to be committed."""

    packed: list[Packed]  # One per part of the layout.
    master: Master | None
    survival: tuple[float, float] = (0.0, 0.0)  # See `RotaryWeight.survival`.


class RotaryWeight:
    """One Parameter's state. Every module that holds the Parameter shares it, so ties survive.

    The quantized tensors are not buffers, because `.half()` would round their scales.
    """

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
        rotates: bool = True,
    ) -> None:
        self.name, self.parameter, self.layout = name, parameter, layout
        self.backend, self.store, self.backend_key = backend, store, key_for(backend)
        self.shape, self.trainable = parameter.shape, parameter.requires_grad
        parts = layout.split(torch.empty(self.shape, device="meta"))
        self.shapes: list[Shape] = [(len(part), part.shape[1]) for part in parts]
        self.frozen, self.rotates = False, rotates
        self.set_packed([])
        self.master: Master | None = None
        # Without master weights: the sums of (quantized change * update), and of update squared.
        self.survival = (0.0, 0.0)
        self.scaling = [backend.new_scaling() for _ in self.shapes]
        self._is_linear = is_linear
        self.keeps_codes = False  # Whether it is loaded with a quantized checkpoint's own codes.
        self.grid: Grid | None = None  # Set if its weights were quantized before they were loaded.
        self.active_fp8 = active_fp8 and is_linear
        self.input_moments: InputMoments | None = None
        self.fused_amax = 0.0  # That of the matrices which share its tensor scale, if any do.
        self._last_read: weakref.ref[Tensor] | None = None
        self._begin_active_period()

    def set_packed(self, parts: list[Packed]) -> None:
        """Replace the quantized tensors. Never assign to `packed`: its views would go stale."""
        self.all_chunks: Packed = ()  # A vocabulary's chunks as one, to gather rows from.
        self.coarse: RotaryWeight | None = None  # On a GPU, the same in fewer parts, for matmuls.
        if parts and self._has_chunks:
            if not are_adjacent(parts):
                parts = make_adjacent(parts.__getitem__, len(parts))
            self.all_chunks = merge_chunks(parts)
            if len(parts) > _HEAD_PIECES and self.backend.merges_chunks_on(parts[0][0].device):
                self.coarse = self._coarse_view(parts)
        self.packed = parts

    def stored(self) -> list[Packed]:
        """Return the quantized tensors at any time. Under sharding, this gathers them."""
        return self.packed

    def values(self) -> Tensor:
        """Return the whole matrix, while it is active."""
        return self.parameter.detach()

    def saved(self) -> Tensor:
        """Return a frozen matrix's entry in the model's `state_dict()`."""
        return self.exact()

    def saved_codes(self) -> dict[str, Any]:
        """Return the quantized tensors as entries of the rotation's `state_dict()`."""
        return {"packed": [list(part) for part in self.packed]}

    @property
    def _has_chunks(self) -> bool:
        return self.layout.chunk_rows is not None and not self.backend.opaque

    def _coarse_view(self, parts: list[Packed]) -> "RotaryWeight":
        """Return this weight with neighbouring chunks as one part, only to be multiplied by."""
        size, view = -(-len(parts) // _HEAD_PIECES), object.__new__(type(self))
        pieces = [slice(first, first + size) for first in range(0, len(parts), size)]
        vars(view).update(vars(self), frozen=True, master=None, scaling=[None] * len(pieces))
        view.packed = [merge_chunks(parts[piece]) for piece in pieces]
        view.shapes = [(sum(n for n, _ in self.shapes[p]), self.shapes[0][1]) for p in pieces]
        return view

    @property
    def calibrates(self) -> bool:
        return self.backend.calibrates and not self.keeps_codes

    @property
    def can_requantize(self) -> bool:
        """Whether the exact weights alone give the same quantized tensors again."""
        return self.backend.lossless or (self.store.kind != "none" and not self.calibrates)

    def prepare(self, readback: Readback | None = None) -> FrozenState:
        """Do all the work of freezing that can fail, and change nothing until `commit`."""
        values = self.values()
        with known_amax(readback.amax if readback else None):
            row = readback.first_row if readback else _first_row(values)
            return self._frozen_state(values, row)

    def _frozen_state(self, values: Tensor, row: Tensor) -> FrozenState:
        hessian, stored = self._hessian(), self.stored()
        if not stored and self.master is None:
            return FrozenState(self.quantize(values, hessian), self.save_master(values))
        before = None if self.master else self.dequantize(stored)
        if not self._is_unchanged(values, row, before):
            self._mark_trained()
            packed = self.quantize(values, hessian)
            survival = (0.0, 0.0) if before is None else self._survival(before, values, packed)
            return FrozenState(packed, self.save_master(values), survival)
        # Unchanged, so no write. Requantizing dequantized values would drift, or undo calibration.
        if stored and (hessian is None or self.master is None):
            return FrozenState(stored, self.master)
        return FrozenState(self.quantize(values, hessian), self.master)

    def _is_unchanged(self, values: Tensor, row: Tensor, before: Any) -> bool:
        return _is_equal(self.master.load() if self.master else before, values, row)

    def _hessian(self) -> Tensor | None:
        return self.input_moments.hessian if self.input_moments else None

    def commit(self, state: FrozenState) -> None:
        self.set_packed(state.packed)
        self.master, self.frozen = state.master, True
        self.survival = (self.survival[0] + state.survival[0], self.survival[1] + state.survival[1])
        self.input_moments = self._last_read = None
        self._drop_values()

    def activate(self) -> None:
        if not self.frozen:
            return
        self._load_values()
        self.parameter.requires_grad_(self.trainable)
        self.frozen, self._last_read = False, None
        if self.can_requantize:
            self.set_packed([])
        self._begin_active_period()

    def _load_values(self) -> None:
        if self.master is None:
            values = self.dequantize()
        else:
            values = self.master.copy_to(self.parameter.device, self.parameter.dtype)
        masters.replace_placeholder(self.parameter, values)

    def _drop_values(self) -> None:
        masters.set_placeholder(self.parameter, self.shape, self.name)

    def assign(self, values: Tensor, maybe_edited: bool = False) -> None:
        """Replace the values, whether the weight is active or frozen."""
        if not self.frozen:
            with torch.no_grad():
                self.parameter.copy_(values)
            return
        # The caller may have edited, in place, the very tensor that `exact` gave.
        self._last_read = None
        current = self.exact()
        maybe_edited |= current.data_ptr() == values.data_ptr()
        values = values.detach().to(self.parameter.device, self.parameter.dtype)
        # Equal values keep their quantized tensors, which another device may round differently.
        if maybe_edited or not _is_equal(current, values, _first_row(values)):
            self._mark_trained()
            self.commit(FrozenState(self.quantize(values, quiet=True), self.save_master(values)))
            wait_for_host_copies(values.device)  # The caller may write to its tensor next.

    def switch_to(self, backend: Backend) -> None:
        """Change to the same format with another option, such as its scale rule."""
        self.backend, self.backend_key = backend, key_for(backend)
        self._quantize_again()

    def share_scale(self, fused_amax: float) -> None:
        """Take the tensor scale from `fused_amax`, which needs master weights if it is frozen."""
        changed, self.fused_amax = fused_amax != self.fused_amax, fused_amax
        if changed and self.master:
            self._quantize_again()

    def _quantize_again(self) -> None:
        if self.frozen:
            values = self.exact().to(self.parameter.device)
            self.commit(FrozenState(self.quantize(values, quiet=True), self.master))

    def exact(self) -> Tensor:
        """Return the exact weights. Tied modules get one tensor, so that saving sees the tie."""
        if not self.frozen:
            return self.values()
        values = self._last_read() if self._last_read else None
        if values is None or values.dtype != self.parameter.dtype:
            values = self.master.load() if self.master else self.dequantize().cpu()
            # Calibration cannot be redone, so `assign` must be able to detect an edit.
            private = isinstance(self.master, HostMaster) and not self.can_requantize
            values = values.to(self.parameter.dtype, copy=private)
            self._last_read = weakref.ref(values)
        return values

    def last_quantized(self) -> tuple[list[Packed], Tensor | None]:
        """Return the tensors from its last freezing, if kept, and the values they came from."""
        return self.stored(), self.master.load() if self.master else None

    def quantize(
        self, values: Tensor, hessian: Tensor | None = None, quiet: bool = False
    ) -> list[Packed]:
        """Quantize each part of `values`. With `quiet`, a missing Hessian gives no warning."""
        parts = self.layout.split(values)

        def quantize_part(index: int) -> Packed:
            if self.grid is None or hessian is not None:
                return pack(index)
            # Without master weights a rounding is for good, so each rotation needs new draws.
            seed = self.name + f"{self.survival}" * any(self.survival)
            fresh = functools.partial(pack, index)
            return self.grid.quantize(self.backend, parts[index], index, seed, fresh)

        def pack(index: int) -> Packed:
            if self.fused_amax:
                return self.backend.pack_fused(parts[index], self.fused_amax)
            if hessian is None and self.calibrates and self._is_linear and not quiet:
                return self.backend.pack(parts[index])
            return self.backend.pack_calibrated(parts[index], hessian)

        try:
            if self._has_chunks:
                return make_adjacent(quantize_part, len(parts))
            return [quantize_part(index) for index in range(len(parts))]
        except InputError as error:
            raise type(error)(f"Cannot quantize {self.name}: {error}") from error

    def dequantize(self, packed: list[Packed] | None = None) -> Tensor:
        values = torch.empty(self.shape, dtype=self.parameter.dtype, device=self.parameter.device)
        parts = zip(self.layout.split(values), packed or self.stored(), self.shapes, strict=True)
        for part, tensors, shape in parts:
            part.copy_(self.backend.unpack(tensors, shape, values.dtype))
        return values

    def windows(self) -> list[AmaxWindow]:
        """Return the amax windows that are in use, which is none while the weight is active."""
        return [window for scaling in self.scaling if scaling and self.frozen for window in scaling]

    def _mark_trained(self) -> None:
        self.grid = self.grid and self.grid._replace(is_trained=True)

    def _begin_active_period(self) -> None:
        self.input_moments = InputMoments() if self.calibrates and self._is_linear else None
        if self.active_fp8 and self.parameter.requires_grad:
            hook_fp8_gradient(self.parameter)

    def save_master(self, values: Tensor) -> Master | None:
        return None if self.backend.lossless else self.store.save(values)

    def _survival(self, before: Tensor, after: Tensor, packed: list[Packed]) -> tuple[float, float]:
        update, kept = (after - before).float(), (self.dequantize(packed) - before).float()
        return kept.mul_(update).sum().item(), update.square_().sum().item()

    def __getstate__(self) -> dict[str, Any]:
        state = {k: v for k, v in vars(self).items() if k not in ("all_chunks", "coarse")}
        return {**state, "_last_read": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, backend_key=key_for(state["backend"]))
        RotaryWeight.set_packed(self, self.packed)  # Only for its views.
        if self.frozen:
            self._drop_values()


def _is_equal(stored: Tensor, values: Tensor, row: Tensor) -> bool:
    """Compare `row`, the first of `values`, first. If it differs, the rest need not be read."""
    if not torch.equal(_first_row(stored).to(values.dtype).to(row), row):
        return False
    return torch.equal(stored.to(values), values)
