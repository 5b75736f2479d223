"""Gradients wherever they are held: in `.grad`, or in FP8 with a scale for the FP8 optimizer."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from qrotary_bench.backends import fp8
from qrotary_bench.backends.fp8 import E4M3, current_scale, msamp_scale
from qrotary_bench.kernels.coded import byte_table
from qrotary_bench.machine.distributed import Ranks

# Tensors held in FP8 or fp16 beside a scale: an active layer's gradient and optimizer state.


class Scaled(NamedTuple):
    """A narrow tensor and the factor that restores its values."""

    codes: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, x: Tensor, dtype: torch.dtype) -> "Scaled":
        scale = current_scale(x, msamp_scale, dtype)
        return cls(fp8.encode(x, scale, dtype), scale.reciprocal())

    def values(self) -> Tensor:
        if self.codes.element_size() > 1 or self.codes.is_cuda:
            return self.codes.float().mul_(self.inverse)
        # On a CPU a look-up is several times faster than torch's own cast from FP8.
        table = byte_table(self.codes.dtype, self.codes.device) * self.inverse
        return table[self.codes.view(torch.uint8).int()]


class PackedGrad:
    """A weight gradient held in E4M3, for an optimizer that sets one as `parameter.packed_grad`.

    Every other optimizer, and clipping, read `.grad`, which must have the Parameter's dtype.
    """

    def __init__(self) -> None:
        self.total: Scaled | None = None

    def add(self, grad: Tensor) -> None:
        self.total = Scaled.of(grad if self.total is None else self.total.values() + grad, E4M3)

    def take(self, dense: Tensor | None) -> Tensor | None:
        """The gradient so far, plus any that reached `.grad` by another path. It is then spent."""
        total, self.total = self.total, None
        if total is None:
            return dense
        return total.values() if dense is None else total.values().add_(dense)


def pack_gradients_of(parameter: Tensor) -> None:
    """If it has a `packed_grad`, each gradient moves there as soon as backward has made it."""
    if _pack not in (parameter._post_accumulate_grad_hooks or {}).values():
        parameter.register_post_accumulate_grad_hook(_pack)


def _pack(parameter: Tensor) -> None:
    packed = getattr(parameter, "packed_grad", None)
    if packed and parameter.grad is not None:
        packed.add(parameter.grad)
        parameter.grad = None


# Gradients wherever they are held: in `.grad`, or as E4M3 for the FP8 optimizer.

T = TypeVar("T", bound=Tensor)

BUCKET_BYTES = 25 * 2**20  # Small gradients share an all-reduce up to this size, as under DDP.


def has_gradient(parameter: nn.Parameter) -> bool:
    return parameter.grad is not None or _packed(parameter) is not None


def gradient(parameter: nn.Parameter) -> Tensor:
    """Zeros if there is none. Hand a changed one to `set_gradient`."""
    packed = _packed(parameter)
    if packed is None or packed.total is None:
        return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    values = packed.total.values()
    return values if parameter.grad is None else values.add_(parameter.grad)


def set_gradient(parameter: nn.Parameter, values: Tensor) -> None:
    if (packed := _packed(parameter)) is None:
        parameter.grad = values
    else:
        parameter.grad = packed.total = None
        packed.add(values)


def drop_gradient(parameter: nn.Parameter) -> None:
    parameter.grad = None
    if packed := _packed(parameter):
        packed.total = None


def clip_gradients(parameters: Iterable[nn.Parameter], limit: float, scale: float = 1.0) -> None:
    """As `clip_grad_norm_`, with at most one packed gradient unpacked at a time.

    They are `scale` times their true values, and stay so.
    """
    holders = list(filter(has_gradient, parameters))
    norm = torch.stack(norms(holders)).norm() / scale
    scale_gradients(holders, (limit / (norm + 1e-6)).clamp(max=1.0))


def are_finite(parameters: Iterable[nn.Parameter]) -> bool:
    """It waits for the device once."""
    largest = norms(list(filter(has_gradient, parameters)), math.inf)
    return not largest or bool(torch.stack(largest).isfinite().all())


def zero_gradients(parameters: Iterable[nn.Parameter]) -> None:
    for parameter in filter(has_gradient, parameters):
        set_gradient(parameter, gradient(parameter).zero_())


def scale_gradients(parameters: Iterable[nn.Parameter], factor: Tensor | float) -> None:
    """torch's own clipping and unscaling see only `.grad`."""
    tensors = []
    for parameter in parameters:
        if parameter.grad is not None:
            tensors.append(parameter.grad)
        if (packed := _packed(parameter)) and packed.total:
            tensors.append(packed.total.inverse)
    for alike in _by_dtype(tensors):
        torch._foreach_mul_(alike, factor)


def add_across_ranks(parameters: Sequence[nn.Parameter], ranks: Ranks, weight: float = 1.0) -> None:
    """Each gradient becomes the sum over the ranks of `weight` times their own."""
    if ranks.world_size == 1:
        return
    active = [parameter for parameter in parameters if parameter.requires_grad]
    # A branch that only some ranks took has a gradient on only some.
    used = itertools.compress(active, ranks.all_reduce_sum(*map(has_gradient, active)))
    for alike in _by_dtype(used):
        for bucket in _buckets(alike):
            _add_bucket(bucket, ranks, weight)


def held_gradients(parameter: nn.Parameter) -> list[Tensor]:
    """The tensors that its gradient is stored in."""
    packed = _packed(parameter)
    stored = [*packed.total] if packed and packed.total else []
    return stored if parameter.grad is None else [*stored, parameter.grad]


def norms(holders: Sequence[nn.Parameter], order: float = 2) -> list[Tensor]:
    """Each gradient's. Packed ones are unpacked one at a time.

    They are in the order of `holders`: sharded ranks pack different ones, and must clip alike.
    """
    found = {p: torch.linalg.vector_norm(gradient(p), order) for p in holders if _packed(p)}
    for alike in _by_dtype(p for p in holders if p not in found):
        found.update(zip(alike, torch._foreach_norm([*map(gradient, alike)], order), strict=True))
    return [found[parameter] for parameter in holders]


def _by_dtype(tensors: Iterable[T]) -> list[list[T]]:
    """A `_foreach` operator takes a kernel for each tensor, unless all have one dtype."""
    groups = collections.defaultdict(list)
    for tensor in tensors:
        groups[tensor.dtype].append(tensor)
    return list(groups.values())


def _buckets(parameters: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """The same on every rank. A gradient that fills a bucket goes alone, and is not copied."""
    bucket, size = list[nn.Parameter](), 0
    for parameter in parameters:
        if parameter.nbytes >= BUCKET_BYTES:
            yield [parameter]
            continue
        if size + parameter.nbytes > BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(parameter)
        size += parameter.nbytes
    if bucket:
        yield bucket


def _add_bucket(bucket: Sequence[nn.Parameter], ranks: Ranks, weight: float) -> None:
    grads = [gradient(parameter).contiguous() for parameter in bucket]
    parts = [grad.view(-1) for grad in grads]
    flat = torch.cat(parts) if len(parts) > 1 else parts[0]
    # A rank with no tokens has a mean loss of NaN, and no say.
    ranks.all_reduce_(flat.mul_(weight) if weight else flat.zero_())
    if len(parts) > 1:
        torch._foreach_copy_(parts, flat.split([part.numel() for part in parts]))
    for parameter, grad in zip(bucket, grads, strict=True):
        set_gradient(parameter, grad)


def _packed(parameter: nn.Parameter) -> PackedGrad | None:
    packed = getattr(parameter, "packed_grad", None)
    return packed if packed and packed.total else None
