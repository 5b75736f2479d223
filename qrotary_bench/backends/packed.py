"""The tensors of a quantized matrix: which weights can become one, and how they are laid out."""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.errors import InputError, NonFiniteError
from qrotary_bench.kernels.coded import Coded
from qrotary_bench.machine import compat

# What a packed matrix is, and which weights can become one.

Packed = tuple[Tensor, ...]
Shape = tuple[int, int]

# The smallest magnitude that rounds to infinity in fp16.
FP16_OVERFLOW = 65520.0

_MEASURED = contextvars.ContextVar[float | None]("measured", default=None)


def amax(x: Tensor) -> Tensor:
    """The largest magnitude as an fp32 scalar, with no full-size temporary."""
    low, high = compat.aminmax(x.detach())
    return torch.maximum(-low.float(), high.float())


@contextlib.contextmanager
def measured(largest: float | None) -> Iterator[None]:
    """Pack a weight whose largest magnitude is known, so that no check waits for the device."""
    token = _MEASURED.set(largest)
    try:
        yield
    finally:
        _MEASURED.reset(token)


def magnitude(weight: Tensor) -> float:
    """The largest one in the weight that is being packed."""
    largest = _MEASURED.get()
    if largest is None:
        return 0.0 if weight.is_meta else amax(weight).item()
    return largest


def checked(weight: Tensor) -> Tensor:
    """`weight`, detached, once it is known to be a finite matrix.

    Quantizers hide faults: bitsandbytes turns NaN into a finite number.
    """
    if weight.dim() != 2 or not weight.is_floating_point() or not weight.numel():
        raise InputError(
            f"Only a floating-point (out, in) matrix can be packed, not {weight.dtype} of shape "
            f"{tuple(weight.shape)}."
        )
    if not math.isfinite(magnitude(weight)):
        raise NonFiniteError(
            "The weight holds NaN or infinity. Check the checkpoint, or if the weight has trained, "
            "lower the learning rate."
        )
    return weight.detach()


# Zero padding for GEMMs that take only some sizes.


def padded(matrix: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    """A contiguous `matrix` grown to the given multiples; the same tensor if it is so already."""
    rows, columns = -matrix.shape[0] % row_multiple, -matrix.shape[1] % column_multiple
    matrix = F.pad(matrix, (0, columns, 0, rows)) if rows or columns else matrix
    return matrix if matrix.is_contiguous() else matrix.clone(memory_format=torch.contiguous_format)


def cropped(matrix: Tensor, rows: int, columns: int) -> Tensor:
    """The top left corner, with storage of its own so that the padding is freed."""
    if matrix.shape == (rows, columns):
        return matrix
    corner = matrix.narrow(0, 0, rows).narrow(1, 0, columns)
    return corner.clone(memory_format=torch.contiguous_format)


# A vocabulary is packed in bands of rows, so that packing never takes room for all of it.
#
# The bands' tensors lie end to end in memory. So any rows can be gathered at once, and neighbouring
# bands can be read as one matrix, without a copy.

BAND_ROWS = 2048  # A scale "for the tensor" is one for each band, so stored states depend on this.


def end_to_end(band: Callable[[int], Packed], count: int) -> list[Packed]:
    """Copies of so many bands, of which only the last may be short. It holds one at a time.

    Scalars stay apart, because libraries expect the address of a scale to be aligned.
    """
    if count == 1:
        return [band(0)]
    last, placed = band(count - 1), []
    for index in range(count):
        own = last if index == count - 1 else band(index)
        if index == 0:
            strides = [tensor.numel() for tensor in own]
            sizes = [n * (count - 1) + end.numel() for n, end in zip(strides, last, strict=True)]
            buffers = [
                t.new_empty(size * bool(t.dim())) for t, size in zip(own, sizes, strict=True)
            ]
        starts = (index * stride for stride in strides)
        placed.append(tuple(map(_copy_into, buffers, starts, own)))
        del own
    return placed


def is_end_to_end(bands: Sequence[Packed]) -> bool:
    pairs = (zip(*neighbours, strict=True) for neighbours in itertools.pairwise(bands))
    return all(itertools.starmap(_follows, itertools.chain.from_iterable(pairs)))


def joined(bands: Sequence[Packed]) -> Packed:
    """Views that cover bands which lie end to end. Their scalars are stacked."""
    return bands[0] if len(bands) == 1 else tuple(map(_covering, zip(*bands, strict=True)))


def scale_places(bands: Coded, ids: Tensor) -> tuple[Tensor, Tensor, int]:
    """Each row's band, where its scales lie in that band, and how many scales a band has.

    `bands` has the tensors of all the bands, and the shape of the first.
    """
    (height, columns), step = bands.shape, _run_in_a_row(bands)
    band, row = (ids // height).unsqueeze(1), (ids % height).unsqueeze(1)
    if bands.wraps:
        starts = row * columns + torch.arange(0, columns, step, device=ids.device)
        return band, starts // bands.run, -(-height * columns // bands.run)
    across = -(-columns // step)
    places = row // bands.group_rows * across + torch.arange(across, device=ids.device)
    return band, places, -(-height // bands.group_rows) * across


def decoded_rows(bands: Coded, ids: Tensor, scales: Tensor | None = None) -> Tensor:
    """Those rows in fp32. `scales` are theirs, if the caller has had to work them out."""
    if scales is None:
        scales = _scales(bands, ids)
    codes, table, columns = bands.codes.view(torch.uint8), bands.table, bands.shape[1]
    if bands.nibbles and columns % 2:  # Every other row begins in the middle of a byte.
        places = ids.unsqueeze(1) * columns + torch.arange(columns, device=ids.device)
        pairs = codes.flatten()[places // 2]
        codes, table = torch.where(places % 2 == 0, pairs >> 4, pairs & 15), F.pad(table, (0, 240))
    else:
        codes = codes.reshape(-1, columns // 2 if bands.nibbles else columns).index_select(0, ids)
    shape, run = (len(ids), columns), _run_in_a_row(bands)
    return Coded(codes, table, scales, shape, run, factor=bands.factor).decode()


def _scales(bands: Coded, ids: Tensor) -> Tensor:
    band, places, count = scale_places(bands, ids)
    scales = bands.scales.flatten()[band * count + places]
    if bands.scale_table is not None:
        scales = bands.scale_table[scales.long()]
    return scales if bands.tensor_scale is None else scales * bands.tensor_scale.flatten()[band]


def _run_in_a_row(matrix: Coded) -> int:
    """So many neighbours in any row share a scale, even if runs cross the ends of rows."""
    return math.gcd(matrix.run, matrix.shape[1]) if matrix.wraps else matrix.run


def _copy_into(buffer: Tensor, start: int, tensor: Tensor) -> Tensor:
    if not tensor.dim():  # A view would keep what it is part of.
        return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor
    return buffer.narrow(0, start, tensor.numel()).view(tensor.shape).copy_(tensor)


def _follows(before: Tensor, after: Tensor) -> bool:
    shared = before.untyped_storage()._cdata == after.untyped_storage()._cdata
    adjacent = after.storage_offset() == before.storage_offset() + before.numel()
    dense = before.is_contiguous() and after.is_contiguous()
    return not before.dim() or (shared and adjacent and dense)


def _covering(tensors: Sequence[Tensor]) -> Tensor:
    first = tensors[0]
    if not first.dim():
        return torch.stack(list(tensors))
    flat = first.as_strided((sum(tensor.numel() for tensor in tensors),), (1,))
    return flat.view(-1, *first.shape[1:])
