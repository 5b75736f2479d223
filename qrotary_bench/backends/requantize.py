"""Quantizing trained weights that were quantized before, without rounding their update away.

Dequantized weights lie on the levels of their format, and a fine-tune moves them by a small part
of a step. Rounding to nearest would take them straight back. Rounding to either neighbour, by how
near it is, keeps the update on average. It also doubles the squared error of weights that have
moved far, so it is used only while they still cluster.
"""

import math
import zlib
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed, check_weight, scales_of_rows
from qrotary_bench.kernels.coded import Coded

_PIECE, _SAMPLE = 2**18, 2**14  # Weights that are rounded at a time, and that are looked at first.
_MIN_SAMPLE_ROWS = 64
_PLACES = 16  # The bins of a step. bf16 weights take only so many between two levels of FP8.
# Of the bins' counts, as a standard deviation over the mean. SmolLM2's and GPT-2's own weights have
# under 0.1 in every format. At this limit, rounding to nearest keeps about 70% of a small update.
_MAX_UNEVENNESS = 0.2
_ON_LEVEL = 2**-13  # Within this share of a step, so that dequantizing's last bits move no weight.
_MAX_CLIPPED = 0.005  # If a larger share lies beyond the last level, the scales no longer fit.


class Grid(NamedTuple):
    """How to quantize a matrix that was quantized before, and keep its update."""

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


def clusters(backend: Backend, weight: Tensor, grid: Packed) -> bool:
    """Return whether rounding to nearest, under the scales of `grid`, would lose a small update."""
    levels = _levels_of(backend, weight, grid)
    return bool(levels and levels.hold(weight, max_clipped=1.0))


def round_to_grid(backend: Backend, weight: Tensor, grid: Packed, seed: str) -> Packed | None:
    """Round stochastically under the scales of `grid`. Return None if the weights have left it.

    Of the codes in `grid`, only the shape and the dtype are used. A weight that lies on a level
    keeps it, and the draws depend on `seed` and the kind of device alone.
    """
    (rows, columns), device = check_weight(weight).shape, weight.device
    levels = _levels_of(backend, weight, grid)
    if not (levels and levels.hold(weight, _MAX_CLIPPED)):
        return None
    generator = torch.Generator(device).manual_seed(zlib.crc32(seed.encode()))
    codes = torch.empty(rows, columns, dtype=torch.uint8, device=device)
    for ids in torch.arange(rows, device=device).split(max(1, _PIECE // columns)):
        codes[ids] = levels.round(weight[ids], ids, generator, backend.peak_code)
    if levels.coded.nibbles:
        flat = F.pad(codes.view(-1), (0, codes.numel() % 2))
        codes = flat[0::2] << 4 | flat[1::2]
    return codes.view(grid[0].dtype).view(grid[0].shape), *(s.to(device) for s in grid[1:])


def without_codes(packed: Packed) -> Packed:
    """Return what `round_to_grid` needs of a matrix, on the host."""
    codes, *scales = packed
    return torch.zeros((), dtype=codes.dtype).expand(codes.shape), *(s.cpu() for s in scales)


def _levels_of(backend: Backend, weight: Tensor, grid: Packed) -> "_Levels | None":
    if backend.opaque or not backend.coded or weight.is_meta:
        return None
    like = grid[0].new_zeros((), device=weight.device)  # `stored` takes only the device from it.
    scales = (tensor.to(weight.device) for tensor in grid[1:])
    return _Levels(cast(Coded, backend.stored((like, *scales), (len(weight), weight.shape[1]))))


class _Levels:
    """The values that a matrix's codes stand for, in order."""

    def __init__(self, coded: Coded) -> None:
        self.coded, table, entries = coded, coded.table, dict(enumerate(coded.table.tolist()))
        self._negative_zero = [code for code, value in entries.items() if str(value) == "-0.0"]
        usable = [c for c in entries if math.isfinite(entries[c]) and c not in self._negative_zero]
        by_value = sorted({entries[code]: code for code in reversed(usable)}.items())
        self._values = table.new_tensor([value for value, _ in by_value])
        self._codes = table.new_tensor([code for _, code in by_value], dtype=torch.uint8)

    def hold(self, weight: Tensor, max_clipped: float) -> bool:
        """Return whether the weights cluster, with at most that share beyond the last level.

        Rounding to nearest keeps only what crosses a boundary, which is the whole update on
        average if they are spread evenly. Those of this format cluster on the levels, and those of
        another at a few other places.
        """
        rows, columns = weight.shape
        stride = -(-rows // max(_MIN_SAMPLE_ROWS, _SAMPLE // columns))
        ids = torch.arange(0, rows, stride, device=weight.device)
        sample = self._scaled(weight[ids], ids)[:, :: -(-len(ids) * columns // _SAMPLE)]
        below, fractions = self._locate(sample.contiguous())
        # Pruning puts weights on zero, and a scale puts its group's largest on the last level.
        is_inner = self._values[:-1] * self._values[1:] > 0
        is_inner[0] = is_inner[-1] = False
        is_clipped = (fractions - 0.5).abs_() > 1.01
        places = fractions.clamp_(0, 1).mul_(_PLACES).add_(0.5).long().remainder_(_PLACES)
        counts = torch.bincount(places[is_inner[below]], minlength=_PLACES).float()
        mean, variance = counts.mean(), counts.var()
        # By chance alone, the variance would be the mean.
        is_uneven = variance > torch.maximum(mean + (_MAX_UNEVENNESS * mean) ** 2, 4 * mean)
        return bool(is_uneven & (is_clipped.float().mean() <= max_clipped))

    def round(self, rows: Tensor, ids: Tensor, generator: torch.Generator, peak: int) -> Tensor:
        below, fractions = self._locate(scaled := self._scaled(rows, ids))
        thresholds = (
            torch.empty_like(scaled).uniform_(generator=generator).clamp_(_ON_LEVEL, 1 - _ON_LEVEL)
        )
        if peak:
            thresholds.masked_fill_(scaled.abs() > peak - 0.1, 0.5)
        chosen = below.add_(fractions > thresholds)
        codes = self._codes[chosen]
        for code in self._negative_zero:
            codes.masked_fill_((self._values[chosen] == 0) & scaled.signbit(), code)
        return codes

    def _scaled(self, rows: Tensor, ids: Tensor) -> Tensor:
        scaled = rows.detach().float().div(scales_of_rows(self.coded, ids)).contiguous()
        return scaled.nan_to_num_(0.0, 0.0, 0.0)  # A group's scale may be zero.

    def _locate(self, scaled: Tensor) -> tuple[Tensor, Tensor]:
        """Return the level below each scaled weight, and how far it is on the way to the next."""
        below = torch.bucketize(scaled, self._values[1:-1], right=True)
        fractions = (scaled - self._values[below]).div_(self._values.diff()[below])
        return below, fractions
