"""Freezing a matrix as it is read from a checkpoint, which may be quantized already."""

import functools
from collections.abc import Collection, Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed
from qrotary_bench.backends.requantize import Grid, clusters, without_codes
from qrotary_bench.rotary.weights.masters import CheckpointMaster, WeightSource
from qrotary_bench.rotary.weights.weight import FrozenState, RotaryWeight


@runtime_checkable
class QuantizedSource(Protocol):
    """What a `WeightSource` also offers if its checkpoint may be quantized."""

    def own_formats(self, name: str) -> Sequence[str] | None:
        """Return the backends that hold a matrix's codes, or None if it is not quantized."""

    def has_codes(self, name: str, backend: Backend) -> bool: ...

    def codes(self, name: str, backend: Backend) -> list[Packed]:
        """Return each part of a matrix for which `has_codes` holds, as it is stored."""

    def is_as_quantized(self, name: str) -> bool:
        """Return whether a matrix is quantized, and `read` adds no adapter to its values."""


def load_weight(weight: RotaryWeight, source: WeightSource, copies_master: bool) -> None:
    """Freeze `weight` with the source's values. They are read only if something needs them."""
    name, like = weight.name, weight.parameter
    read = functools.cache(lambda: source.read(name).to(like.device, like.dtype))
    if not (isinstance(source, QuantizedSource) and weight.backend.coded):
        packed = weight.quantize(read(), quiet=True)
    elif weight.keeps_codes:
        packed = _take_codes(weight, source.codes(name, weight.backend))
        packed = packed if source.is_as_quantized(name) else weight.quantize(read())
    else:
        packed = _new_codes(weight, read(), source.is_as_quantized(name))
    if weight.backend.lossless:
        master = None
    elif weight.store.kind_for(like.device) == "host" and copies_master:
        master = weight.save_master(read())
    else:
        master = CheckpointMaster(source, name)
    weight.commit(FrozenState(packed, master))


def _take_codes(weight: RotaryWeight, codes: list[Packed]) -> list[Packed]:
    weight.grid, device = Grid([*map(without_codes, codes)]), weight.parameter.device
    codes = [tuple(tensor.to(device) for tensor in part) for part in codes]
    weight.backend.resolve_engine(device).check_foreign(codes[0])
    return codes


def _new_codes(weight: RotaryWeight, values: Tensor, as_quantized: bool) -> list[Packed]:
    """Quantize values that may be `as_quantized` in another format, or a fine-tune of such ones."""
    packed = weight.quantize(values, quiet=True)
    parts = zip(weight.layout.split(values), packed, strict=True)
    if as_quantized:
        weight.grid = Grid(is_trained=False)
    elif any(clusters(weight.backend, *pair) for pair in parts):
        weight.grid = Grid()
        return weight.quantize(values, quiet=True)
    return packed


def loading_note(weights: Collection[RotaryWeight], source: WeightSource) -> str | None:
    """Say if any of the loaded weights have been quantized twice."""
    anew = [weight for weight in weights if weight.backend.coded and not weight.keeps_codes]
    note = second_quantization_note(source, [weight.name for weight in anew])
    if note or not (found := [weight.name for weight in anew if weight.grid]):
        return note
    return (
        f"{len(found):,} matrices, such as {found[0]}, seem to have been quantized before. They "
        "are rounded stochastically, which keeps any fine-tune in them, but with new scales, "
        "which can add error. If you have the quantized folder, start from that."
    )


def second_quantization_note(source: WeightSource, names: Sequence[str]) -> str | None:
    """Say which of these matrices, which get new codes, the checkpoint has quantized already."""
    if not isinstance(source, QuantizedSource):
        return None
    twice = {name: own for name in names if (own := source.own_formats(name)) is not None}
    if not twice:
        return None
    name, own = next(iter(twice.items()))
    return (
        f"{len(twice):,} matrices, such as {name}, are quantized a second time, which adds to the "
        f"checkpoint's own error. {own[0] if own else 'bf16'} would avoid that."
    )
