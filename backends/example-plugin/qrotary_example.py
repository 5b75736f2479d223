"""A whole backend. Once this package is installed, `--backends example-int8` runs it."""

import torch
from torch import Tensor


class RowInt8:
    """Integers from -`levels` to `levels`, with one scale per row."""

    def __init__(self, levels: int = 127) -> None:  # Set by `example-int8:levels=31`.
        if not 1 <= levels <= 127:
            raise ValueError(f"levels must be from 1 to 127, not {levels}")
        self.levels = levels

    def pack(self, weight: Tensor) -> tuple[Tensor, ...]:
        weight = weight.float()
        scales = weight.abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / self.levels
        return (weight / scales).round().to(torch.int8), scales

    def unpack(self, packed: tuple[Tensor, ...], shape: torch.Size, dtype: torch.dtype) -> Tensor:
        codes, scales = packed
        return (codes * scales).to(dtype)
