"""A matrix of which this rank keeps some rows, and a share of the quantized bytes.

Quantizing needs the whole matrix, for a per-tensor scale or GPTQ's solver. So each rank gathers it,
one matrix at a time, and runs the code of a single process on it.
"""

import functools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from qrotary_bench.backends.packed import Packed
from qrotary_bench.machine.distributed import is_sharded, local
from qrotary_bench.rotary.sharding.codes import FlatLayout, flatten, unflatten
from qrotary_bench.rotary.sharding.mesh import Mesh, with_rows
from qrotary_bench.rotary.weights.masters import CheckpointMaster, Master, set_placeholder
from qrotary_bench.rotary.weights.weight import FrozenState, Readback, RotaryWeight

if TYPE_CHECKING:
    from qrotary_bench.rotary.sharding.model import ShardedModel


class Codes(NamedTuple):
    flat: nn.Parameter  # A DTensor of bytes.
    layout: FlatLayout


class ShardedMaster(Master):
    def __init__(self, own: Master, like: Tensor, mesh: Mesh) -> None:
        self.own, self.nbytes, self._like, self._mesh = own, own.nbytes, like, mesh

    def load(self) -> Tensor:
        return self._mesh.whole(with_rows(self._like, self.own.load())).cpu()

    def prefetch(self) -> None:
        self.own.prefetch()


class ShardedWeight(RotaryWeight):
    """Its Parameter is a DTensor throughout, whose rows are NaN while it is frozen.

    If it `streams`, it is gathered only while its block runs. Otherwise every rank keeps all of its
    quantized tensors: the embedding and the head are in use throughout a step.
    """

    parameter: Any

    def __init__(self, *args: Any, model: "ShardedModel", streams: bool, **options: Any) -> None:
        self._model, self._mesh, self.streams = model, model.mesh, streams
        self.codes: Codes | None = None
        self.is_gathered = False
        super().__init__(*args, **options)
        # What its layers hold during a forward, unless they have the gathered values.
        self.placeholder = nn.Parameter(local(self.parameter).new_empty(0))
        set_placeholder(self.placeholder, self.shape, self.name)

    def set_packed(self, parts: Any) -> None:
        self._model.engine.discard()
        self.codes = self._scatter(parts) if self.streams else None
        super().set_packed([] if self.streams else parts)

    def stored(self) -> list[Packed]:
        if self.codes is None:
            return self.packed
        return unflatten(self._mesh.whole(self.codes.flat), self.codes.layout)

    def saved_codes(self) -> dict[str, Any]:
        if self.codes is None:
            return super().saved_codes()
        return {"share": local(self.codes.flat), "layout": self.codes.layout}

    def rows(self) -> Tensor | None:
        """Return this rank's exact rows, or None if that would take a collective."""
        if not self.frozen:
            return local(self.parameter)
        if isinstance(self.master, ShardedMaster):
            # Calibration cannot be redone, so `assign` must be able to detect an edit.
            return self.master.own.load().to(self.parameter.dtype, copy=not self.can_requantize)
        return None if self.codes and not self.master else self._mesh.rows(super().exact()).clone()

    def saved(self) -> Tensor:
        rows = self.rows()
        own = self._mesh.rows(self.exact()).clone() if rows is None else rows
        return with_rows(self.parameter, own)

    def exact(self) -> Tensor:
        if not (self.frozen and isinstance(self.master, CheckpointMaster)):
            self._model.ask_others(self.name, "exact")
        self._last_read = None  # Only some ranks might still hold it.
        return super().exact()

    def last_quantized(self) -> tuple[list[Packed], Tensor | None]:
        self._model.ask_others(self.name, "last_quantized")
        return super().last_quantized()

    def assign(self, values: Tensor, maybe_edited: bool = False) -> None:
        """Take whole values, or a DTensor, whose rows may be the master weights themselves."""
        if not self.frozen:
            local(self.parameter).copy_(self._model.own_part(self.parameter, values))
            return
        if is_sharded(values):
            own = self.master.own.load() if isinstance(self.master, ShardedMaster) else None
            is_alias = own is not None and 0 != own.data_ptr() == local(values).data_ptr()
            maybe_edited = bool(self._mesh.ranks.all_reduce_max(is_alias)[0])
            values = self._mesh.whole(values)
        super().assign(values, maybe_edited)

    def values(self) -> Tensor:
        return self._mesh.whole(self.parameter)

    def prepare(self, readback: Readback | None = None) -> FrozenState:
        state = super().prepare()
        return state._replace(packed=self._scatter(state.packed)) if self.streams else state

    def quantize(self, *args: Any, **options: Any) -> list[Packed]:
        return self._model.run_on_all(functools.partial(super().quantize, *args, **options))

    def save_master(self, values: Tensor) -> Master | None:
        rows, save = self._mesh.rows(values), super().save_master
        own = self._model.run_on_all(lambda: save(rows))
        return own and ShardedMaster(own, self.parameter, self._mesh)

    def _is_unchanged(self, values: Tensor, row: Tensor, before: Tensor | None) -> bool:
        kept = self._kept_rows(before)
        differs = not torch.equal(kept.to(values), self._mesh.rows(values))
        return not self._mesh.ranks.all_reduce_max(differs)[0]

    def _kept_rows(self, whole: Tensor | None = None) -> Tensor:
        if isinstance(self.master, ShardedMaster):
            return self.master.own.load()
        whole = self.master.load() if self.master else whole
        return self._mesh.rows(self.dequantize() if whole is None else whole)

    def _hessian(self) -> Tensor | None:
        """Sum over the ranks, some of whose tokens may not have reached this matrix."""
        own, ranks, width = super()._hessian(), self._mesh.ranks, self.shapes[0][1]
        if not self.input_moments or not ranks.all_reduce_max(own is not None)[0]:
            return None
        total = torch.zeros(width, width, dtype=torch.float32, device=ranks.device)
        ranks.all_reduce_(total if own is None else total.copy_(own))
        return total

    def _load_values(self) -> None:
        self._model.engine.discard()
        kept, like = self._kept_rows(), local(self.parameter)
        rows = self._model.run_on_all(lambda: like.new_empty(like.shape).copy_(kept))
        self.parameter._local_tensor = rows  # In place: optimizers and the user hold the Parameter.

    def _drop_values(self) -> None:
        self.parameter.requires_grad_(False).grad = None
        like = local(self.parameter)
        self.parameter._local_tensor = like.new_full((), torch.nan).expand(like.shape)

    def _scatter(self, parts: Any) -> Any:
        """Share out rank 0's tensors. Another rank's may differ, if a plug-in rounds at random."""
        if isinstance(parts, Codes) or not parts:
            return parts or None
        flat, layout = flatten(parts)
        if self._mesh.ranks.mismatched_keys({"layout": layout}):
            size, layout = self._mesh.ranks.all_gather_object((len(flat), layout))[0]
            flat = flat.new_empty(size)
        return Codes(nn.Parameter(self._mesh.scatter(flat), False), layout)
