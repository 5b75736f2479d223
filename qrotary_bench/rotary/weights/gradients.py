"""Gradients wherever they are held: in `.grad`, or in FP8 with a scale for the FP8 optimizer."""

import collections
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from qrotary_bench.backends import fp8
from qrotary_bench.backends.fp8 import E4M3, compute_scale, msamp_scale
from qrotary_bench.kernels.coded import amax, byte_table
from qrotary_bench.machine.distributed import Ranks, is_sharded, local, sum_over_shards

T = TypeVar("T", bound=Tensor)

BUCKET_BYTES = 25 * 2**20  # Small gradients share an all-reduce up to this size, as under DDP.


class ScaledTensor(NamedTuple):
    """A gradient or an optimizer's state in FP8 or fp16, and the factor that restores it."""

    codes: Tensor
    inverse: Tensor

    @classmethod
    def of(cls, x: Tensor, dtype: torch.dtype) -> "ScaledTensor":
        scale = compute_scale(amax(x), msamp_scale, dtype)
        return cls(fp8.saturating_cast(x, scale, dtype), scale.reciprocal())

    def dequantize(self) -> Tensor:
        if self.codes.element_size() > 1 or self.codes.is_cuda:
            return self.codes.float().mul_(self.inverse)
        # On a CPU a look-up is several times faster than torch's own cast from FP8.
        table = byte_table(self.codes.dtype, self.codes.device) * self.inverse
        return table[self.codes.view(torch.uint8).int()]


class Fp8Gradient:
    """A weight gradient held in E4M3, for an optimizer that sets one as `parameter.fp8_grad`.

    Every other optimizer, and clipping, read `.grad`, which must have the Parameter's dtype.
    """

    def __init__(self) -> None:
        self.total: ScaledTensor | None = None

    def add(self, grad: Tensor) -> None:
        self.total = ScaledTensor.of(
            grad if self.total is None else self.total.dequantize() + grad, E4M3
        )

    def take(self, dense: Tensor | None) -> Tensor | None:
        """Return and clear the gradient so far, plus any that reached `.grad` by another path."""
        total, self.total = self.total, None
        if total is None:
            return dense
        return total.dequantize() if dense is None else total.dequantize().add_(dense)


def hook_fp8_gradient(parameter: Tensor) -> None:
    """Move each gradient into the Parameter's `fp8_grad`, if any, as soon as it is computed."""
    if _move_to_fp8 not in (parameter._post_accumulate_grad_hooks or {}).values():
        parameter.register_post_accumulate_grad_hook(_move_to_fp8)


def _move_to_fp8(parameter: Tensor) -> None:
    quantized = getattr(parameter, "fp8_grad", None)
    if quantized and parameter.grad is not None and local(parameter).numel():
        quantized.add(local(parameter.grad))
        parameter.grad = None


def has_gradient(parameter: nn.Parameter) -> bool:
    return parameter.grad is not None or _fp8_part(parameter) is not None


def get_gradient(parameter: nn.Parameter) -> Tensor:
    """Return this rank's dense gradient, or zeros. If you change it, call `set_gradient`."""
    quantized, dense = _fp8_part(parameter), local(parameter.grad)
    if quantized is None or quantized.total is None:
        return torch.zeros_like(local(parameter)) if dense is None else dense
    values = quantized.total.dequantize()
    return values if dense is None else values.add_(dense)


def set_gradient(parameter: nn.Parameter, values: Tensor) -> None:
    if (quantized := _fp8_part(parameter)) is None:
        parameter.grad = values
    else:
        parameter.grad = quantized.total = None
        quantized.add(values)


def drop_gradient(parameter: nn.Parameter) -> None:
    parameter.grad = None
    if quantized := _fp8_part(parameter):
        quantized.total = None


def clip_gradients(parameters: Iterable[nn.Parameter], limit: float, scale: float = 1.0) -> Tensor:
    """Clip as `clip_grad_norm_` does, unless `limit` is 0, and return the norm before clipping.

    The gradients are `scale` times their true values, and stay so. At most one FP8 gradient is
    dequantized at a time.
    """
    with_grads = list(filter(has_gradient, parameters))
    norm = torch.stack(gradient_norms(with_grads) or [torch.zeros(())]).norm()
    if with_grads and is_sharded(with_grads[0]):
        norm = sum_over_shards(norm.double().square(), with_grads[0]).sqrt().to(norm.dtype)
    norm = norm / scale
    if limit:
        scale_gradients(with_grads, (limit / (norm + 1e-6)).clamp(max=1.0))
    return norm


def are_finite(parameters: Iterable[nn.Parameter]) -> bool:
    """Return whether all gradients are finite. Synchronizes once."""
    if not (with_grads := list(filter(has_gradient, parameters))):
        return True
    largest = gradient_norms([p for p in with_grads if local(p).numel()], math.inf)
    stacked = torch.stack(largest) if largest else local(with_grads[0]).new_zeros(1)
    return not sum_over_shards(stacked.isfinite().logical_not().sum(), with_grads[0])


def zero_gradients(parameters: Iterable[nn.Parameter]) -> None:
    for parameter in filter(has_gradient, parameters):
        set_gradient(parameter, get_gradient(parameter).zero_())


def scale_gradients(parameters: Iterable[nn.Parameter], factor: Tensor | float) -> None:
    """Multiply all gradients by `factor`. torch's own clipping and unscaling see only `.grad`."""
    tensors = []
    for parameter in parameters:
        if parameter.grad is not None:
            tensors.append(local(parameter.grad))
        if (quantized := _fp8_part(parameter)) and quantized.total:
            tensors.append(quantized.total.inverse)
    for group in _by_dtype(tensors):
        torch._foreach_mul_(group, factor)


def all_reduce_gradients(
    parameters: Sequence[nn.Parameter], ranks: Ranks, weight: float = 1.0
) -> None:
    """Replace each gradient with the sum over the ranks of `weight` times their own."""
    if ranks.world_size == 1:
        return
    active = [parameter for parameter in parameters if parameter.requires_grad]
    # A branch that only some ranks took has a gradient on only some.
    used = itertools.compress(active, ranks.all_reduce_sum(*map(has_gradient, active)))
    for group in _by_dtype(used):
        for bucket in _buckets(group):
            _all_reduce_bucket(bucket, ranks, weight)


def gradient_tensors(parameter: nn.Parameter) -> list[Tensor]:
    """Return the tensors that the gradient is stored in."""
    quantized = _fp8_part(parameter)
    stored = [*quantized.total] if quantized and quantized.total else []
    return stored if parameter.grad is None else [*stored, parameter.grad]


def gradient_norms(with_grads: Sequence[nn.Parameter], order: float = 2) -> list[Tensor]:
    """Return each gradient's norm, dequantizing FP8 ones one at a time."""
    result = {
        p: torch.linalg.vector_norm(get_gradient(p), order) for p in with_grads if _fp8_part(p)
    }
    for group in _by_dtype(p for p in with_grads if p not in result):
        grads = [*map(get_gradient, group)]
        result.update(zip(group, torch._foreach_norm(grads, order), strict=True))
    return [result[parameter] for parameter in with_grads]


def _by_dtype(tensors: Iterable[T]) -> list[list[T]]:
    """Group by dtype, since a `_foreach` operator on mixed dtypes launches a kernel per tensor."""
    groups = collections.defaultdict(list)
    for tensor in tensors:
        groups[tensor.dtype].append(tensor)
    return list(groups.values())


def _buckets(parameters: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Group alike on every rank. A gradient that fills a bucket goes alone, and is not copied."""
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


def _all_reduce_bucket(bucket: Sequence[nn.Parameter], ranks: Ranks, weight: float) -> None:
    grads = [get_gradient(parameter).contiguous() for parameter in bucket]
    parts = [grad.view(-1) for grad in grads]
    flat = torch.cat(parts) if len(parts) > 1 else parts[0]
    # A rank with no tokens has a mean loss of NaN, and must add nothing.
    ranks.all_reduce_(flat.mul_(weight) if weight else flat.zero_())
    if len(parts) > 1:
        torch._foreach_copy_(parts, flat.split([part.numel() for part in parts]))
    for parameter, grad in zip(bucket, grads, strict=True):
        set_gradient(parameter, grad)


def _fp8_part(parameter: nn.Parameter) -> Fp8Gradient | None:
    quantized = getattr(parameter, "fp8_grad", None)
    return quantized if quantized and quantized.total else None
