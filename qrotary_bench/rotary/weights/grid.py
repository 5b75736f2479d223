"""A matrix whose weights lie on a format's levels, as they do if they were quantized before."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed
from qrotary_bench.backends.requantize import clusters, round_to_grid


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


def second_quantization_note(source: QuantizedSource, names: Sequence[str]) -> str | None:
    """Say which of these matrices, which get new codes, the checkpoint has quantized already."""
    twice = {name: own for name in names if (own := source.own_formats(name)) is not None}
    if not twice:
        return None
    name, own = next(iter(twice.items()))
    return (
        f"{len(twice):,} matrices, such as {name}, are quantized a second time, which adds to the "
        f"checkpoint's own error. {own[0] if own else 'bf16'} would avoid that."
    )


class Grid(NamedTuple):
    """How to quantize such a matrix again, so that its update is not rounded away."""

    # The checkpoint's tensors for each part, `without_codes`. None if its format is another.
    own: list[Packed] | None = None
    is_trained: bool = True  # If not, there is no update to keep.

    def quantize(
        self, backend: Backend, part: Tensor, index: int, seed: str, pack: Callable[[], Packed]
    ) -> Packed:
        """Keep the checkpoint's scales while they fit. After that, take those that `pack` finds."""
        seed = f"{seed}:{index}"
        if self.own and (kept := round_to_grid(backend, part, self.own[index], seed)):
            return kept
        nearest = (self.own and backend.pack_beside(part, self.own[index])) or pack()
        if not (self.is_trained and clusters(backend, part, nearest)):
            return nearest
        return round_to_grid(backend, part, backend.grid_for(part, nearest), seed) or nearest
