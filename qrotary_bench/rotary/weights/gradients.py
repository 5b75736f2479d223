"""Gradients wherever they are held: in `.grad`, or as E4M3 for the FP8 optimizer."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor, nn

from qrotary_bench.machine.processes.ranks import Ranks
from qrotary_bench.rotary.weights.scaled import PackedGrad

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
    if ranks.count == 1:
        return
    active = [parameter for parameter in parameters if parameter.requires_grad]
    # A branch that only some ranks took has a gradient on only some.
    used = itertools.compress(active, ranks.sum(*map(has_gradient, active)))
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
    ranks.add_(flat.mul_(weight) if weight else flat.zero_())
    if len(parts) > 1:
        torch._foreach_copy_(parts, flat.split([part.numel() for part in parts]))
    for parameter, grad in zip(bucket, grads, strict=True):
        set_gradient(parameter, grad)


def _packed(parameter: nn.Parameter) -> PackedGrad | None:
    packed = getattr(parameter, "packed_grad", None)
    return packed if packed and packed.total else None
