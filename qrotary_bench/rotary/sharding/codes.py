"""A matrix's quantized tensors as one flat tensor of bytes, which splits evenly in any format."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.packed import Packed

_ALIGNMENT = 256  # cuBLASLt chooses its kernels by alignment, up to this.

# For each tensor of each part: its dtype's name, shape, stride and first byte. It is plain JSON.
FlatLayout = Sequence[Sequence[Sequence[Any]]]


def flatten(parts: Sequence[Packed]) -> tuple[Tensor, FlatLayout]:
    layout, size = [list[list[Any]]() for _ in parts], 0
    for entries, part in zip(layout, parts, strict=True):
        for tensor in part:
            stride = torch.empty_like(tensor, device="meta").stride()
            entries.append([str(tensor.dtype).split(".")[1], [*tensor.shape], [*stride], size])
            size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
    flat = torch.zeros(size, dtype=torch.uint8, device=parts[0][0].device)
    for views, part in zip(unflatten(flat, layout), parts, strict=True):
        for view, tensor in zip(views, part, strict=True):
            view.copy_(tensor)
    return flat, layout


def unflatten(flat: Tensor, layout: FlatLayout) -> list[Packed]:
    """Return the parts as views of `flat`."""

    def view(name: str, shape: list[int], stride: list[int], first: int) -> Tensor:
        dtype = getattr(torch, name)
        values = flat.narrow(0, first, torch.Size(shape).numel() * dtype.itemsize)
        return values.view(dtype).as_strided(shape, stride)

    return [tuple(view(*entry) for entry in part) for part in layout]
