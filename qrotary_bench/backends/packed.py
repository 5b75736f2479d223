"""The tensors of a quantized matrix: checking the weight, padding, and a vocabulary's chunks.

A vocabulary is quantized in chunks of rows, so that quantizing never needs memory for all of it.
The chunks' tensors are adjacent in memory. So any rows can be gathered at once, and neighbouring
chunks can be read as one matrix without a copy.
"""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.errors import InputError, NonFiniteError
from qrotary_bench.kernels.coded import Coded, amax, expand_grid

Packed = tuple[Tensor, ...]  # One quantized matrix, as `Backend.pack` returns it.
Shape = tuple[int, int]  # (out, in)

FP16_OVERFLOW = 65520.0  # The smallest magnitude that rounds to infinity in fp16.
CHUNK_ROWS = 2048  # A "per-tensor" scale covers one chunk, so saved states depend on this.

_KNOWN_AMAX = contextvars.ContextVar[float | None]("known_amax", default=None)


@contextlib.contextmanager
def known_amax(largest: float | None) -> Iterator[None]:
    """Supply the amax of the weight that is quantized meanwhile, so that no check synchronizes."""
    token = _KNOWN_AMAX.set(largest)
    try:
        yield
    finally:
        _KNOWN_AMAX.reset(token)


def weight_amax(weight: Tensor) -> float:
    """Return the largest magnitude of the weight that is being quantized."""
    largest = _KNOWN_AMAX.get()
    if largest is None:
        return 0.0 if weight.is_meta else amax(weight).item()
    return largest


def check_weight(weight: Tensor) -> Tensor:
    """Return `weight` detached, or raise unless it is a finite matrix.

    Quantizers hide faults: bitsandbytes turns NaN into a finite number.
    """
    if weight.dim() != 2 or not weight.is_floating_point() or not weight.numel():
        raise InputError(
            f"Only a floating-point (out, in) matrix can be quantized, not {weight.dtype} of shape "
            f"{tuple(weight.shape)}."
        )
    if not math.isfinite(weight_amax(weight)):
        raise NonFiniteError(
            "The weight holds NaN or infinity. Check the checkpoint, or if the weight has trained, "
            "lower the learning rate."
        )
    return weight.detach()


def pad(matrix: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    """Return `matrix` contiguous and zero-padded to those multiples, copying only if need be."""
    rows, columns = -matrix.shape[0] % row_multiple, -matrix.shape[1] % column_multiple
    matrix = F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix
    return matrix if matrix.is_contiguous() else matrix.clone(memory_format=torch.contiguous_format)


def crop(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """Return the top left corner, in storage of its own so that the padding is freed."""
    if matrix.shape == (rows, columns):
        return matrix
    corner = matrix.narrow(0, 0, rows).narrow(1, 0, columns)
    return corner.clone(memory_format=torch.contiguous_format)


def make_adjacent(get_chunk: Callable[[int], Packed], count: int) -> list[Packed]:
    """Copy `count` chunks into shared buffers, one at a time. Only the last may be short.

    Scalars stay apart, because libraries expect the address of a scale to be aligned.
    """
    if count == 1:
        return [get_chunk(0)]
    last, copies = get_chunk(count - 1), []
    for index in range(count):
        chunk = last if index == count - 1 else get_chunk(index)
        if index == 0:
            strides = [tensor.numel() for tensor in chunk]
            sizes = [n * (count - 1) + end.numel() for n, end in zip(strides, last, strict=True)]
            buffers = [t.new_empty(n * bool(t.dim())) for t, n in zip(chunk, sizes, strict=True)]
        starts = (index * stride for stride in strides)
        copies.append(tuple(map(_copy_into, buffers, starts, chunk)))
        del chunk
    return copies


def are_adjacent(chunks: Sequence[Packed]) -> bool:
    pairs = (zip(*neighbours, strict=True) for neighbours in itertools.pairwise(chunks))
    return all(itertools.starmap(_is_followed_by, itertools.chain.from_iterable(pairs)))


def merge_chunks(chunks: Sequence[Packed]) -> Packed:
    """Return views that cover adjacent chunks. Their scalars are stacked."""
    return chunks[0] if len(chunks) == 1 else tuple(map(_merged_view, zip(*chunks, strict=True)))


def locate_scales(chunks: Coded, ids: Tensor) -> tuple[Tensor, Tensor, int]:
    """Return each row's chunk, the indices of its scales there, and a chunk's number of scales.

    `chunks` has the merged tensors of all the chunks, and the shape of the first.
    """
    (height, columns), step = chunks.shape, _columns_per_scale(chunks)
    chunk, row = (ids // height).unsqueeze(1), (ids % height).unsqueeze(1)
    if chunks.wraps:
        starts = row * columns + torch.arange(0, columns, step, device=ids.device)
        return chunk, starts // chunks.group_size, -(-height * columns // chunks.group_size)
    per_row = -(-columns // step)
    indices = row // chunks.group_rows * per_row + torch.arange(per_row, device=ids.device)
    return chunk, indices, -(-height // chunks.group_rows) * per_row


def dequantize_rows(chunks: Coded, ids: Tensor, scales: Tensor | None = None) -> Tensor:
    """Return the rows `ids` in fp32. `scales` are theirs, if the caller had to compute them."""
    if scales is None:
        scales = _gather_scales(chunks, ids)
    codes, table, columns = chunks.codes.view(torch.uint8), chunks.table, chunks.shape[1]
    if chunks.nibbles and columns % 2:  # Every other row begins in the middle of a byte.
        flat = ids.unsqueeze(1) * columns + torch.arange(columns, device=ids.device)
        pairs = codes.flatten()[flat // 2]
        codes, table = torch.where(flat % 2 == 0, pairs >> 4, pairs & 15), F.pad(table, (0, 240))
    else:
        codes = codes.reshape(-1, columns // 2 if chunks.nibbles else columns).index_select(0, ids)
    shape, group_size = (len(ids), columns), _columns_per_scale(chunks)
    return Coded(codes, table, scales, shape, group_size, factor=chunks.factor).decode()


def scales_of_rows(matrix: Coded, ids: Tensor) -> Tensor:
    """Return what each code's value is multiplied by in the rows `ids`, to broadcast over them."""
    grid, shape = _gather_scales(matrix, ids) * matrix.factor, (len(ids), matrix.shape[1])
    return expand_grid(grid, shape, 1, _columns_per_scale(matrix))


def _gather_scales(chunks: Coded, ids: Tensor) -> Tensor:
    chunk, indices, per_chunk = locate_scales(chunks, ids)
    scales = chunks.scales.flatten()[chunk * per_chunk + indices]
    if chunks.scale_table is not None:
        scales = chunks.scale_table[scales.long()]
    return scales if chunks.tensor_scale is None else scales * chunks.tensor_scale.flatten()[chunk]


def _columns_per_scale(matrix: Coded) -> int:
    """Return how many neighbours share a scale in every row, even if groups cross rows."""
    return math.gcd(matrix.group_size, matrix.shape[1]) if matrix.wraps else matrix.group_size


def _copy_into(buffer: Tensor, start: int, tensor: Tensor) -> Tensor:
    if not tensor.dim():  # A view would keep its whole base alive.
        return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
    return buffer.narrow(0, start, tensor.numel()).view(tensor.shape).copy_(tensor)


def _is_followed_by(before: Tensor, after: Tensor) -> bool:
    shared = before.untyped_storage()._cdata == after.untyped_storage()._cdata
    adjacent = after.storage_offset() == before.storage_offset() + before.numel()
    contiguous = before.is_contiguous() and after.is_contiguous()
    return not before.dim() or (shared and adjacent and contiguous)


def _merged_view(tensors: Sequence[Tensor]) -> Tensor:
    first = tensors[0]
    if not first.dim():
        return torch.stack(list(tensors))
    flat = first.as_strided((sum(tensor.numel() for tensor in tensors),), (1,))
    return flat.view(-1, *first.shape[1:])
