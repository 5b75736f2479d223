"""Causal attention within each row of a joined batch, with no padding and no work across rows.

On CUDA this is torch's variable-length FlashAttention. torch has none for a CPU, so there its CPU
kernel is called for each row, inside one operator: the compiler then sees no row's length, and
backward keeps what it keeps of a padded batch. Tensors are (tokens, heads, head size), and row `i`
is `bounds[i]` up to `bounds[i + 1]`.
"""

import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

from qrotary_bench.kernels.trial import trial_problem
from qrotary_bench.machine.requirements import gpu_problem

_aten = torch.ops.aten
# Before torch 2.13, grouped queries need no option.
_GROUPED = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}
)


def attend(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, limit: int, scale: float | None
) -> Tensor:
    """No row is longer than `limit`, which is constant so that one graph serves every batch."""
    if not query.is_cuda:
        return _by_rows(query, key, value, bounds, scale)[0]
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0), **_GROUPED}
    return varlen.varlen_attn(query, key, value, bounds, bounds, limit, limit, **options)  # type: ignore[return-value]


def takes(query: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """Whether the kernel has that head size and dtype. A CPU keeps to a GPU's sizes, so that its
    trace can stand for one."""
    size = query.shape[-1]
    # At capabilities 8.6 and 8.9, FlashAttention's backward lacks the sizes between these.
    fits = size % 8 == 0 and (size <= 192 or size == 256)
    return fits and size == value.shape[-1] and (dtype.itemsize == 2 or not query.is_cuda)


@functools.cache
def problem(device: torch.device) -> str | None:
    """Why `attend` cannot be used on that device."""
    if device.type != "cpu" and (lack := gpu_problem(device, (8, 0))):
        return lack
    return trial_problem(functools.partial(_compare, device), "attention over each row alone")


def notes(device: torch.device) -> list[str]:
    """For the reader of a run's times, if the kernel should have worked on that device."""
    expected = device.type == "cpu" or not gpu_problem(device, (8, 0))
    failure = problem(device) if expected else None
    return [
        f"Attention ran on padded rows, and not on the variable-length kernel: {failure}"
    ] * bool(failure)


@torch.library.custom_op("qrotary_bench::attention_by_rows", mutates_args=(), device_types="cpu")
def _by_rows(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    output, logsumexp = _empty_results(query)
    for *inputs, row_output, row_logsumexp in _rows(bounds, query, key, value, output, logsumexp):
        found = _aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, True, scale=scale)
        row_output.copy_(found[0])
        row_logsumexp.copy_(found[1])
    return output, logsumexp


@_by_rows.register_fake
def _empty_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=wide)


@torch.library.custom_op(
    "qrotary_bench::attention_by_rows_backward", mutates_args=(), device_types="cpu"
)
def _by_rows_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    bounds: Tensor,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    grads = _empty_gradients(grad, query, key, value)
    for row in _rows(bounds, grad, query, key, value, output, logsumexp, *grads):
        found = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *row[:6], 0.0, True, scale=scale
        )
        for into, part in zip(row[6:], found, strict=True):
            into.copy_(part)
    return grads


@_by_rows_backward.register_fake
def _empty_gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, bounds, ctx.scale = inputs
    ctx.save_for_backward(query, key, value, *output, bounds)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_by_rows_backward(grad, *ctx.saved_tensors, ctx.scale), None, None


_by_rows.register_autograd(_backward, setup_context=_keep)


def _rows(bounds: Tensor, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Views of each row, as a batch of one with its heads first."""
    for start, end in itertools.pairwise(bounds.tolist()):
        yield [tensor[None, start:end].transpose(1, 2) for tensor in tensors]


def _compare(device: torch.device) -> list[tuple[float, float]]:
    """The output and the gradients, for grouped queries and rows shorter than the limit."""
    bounds = torch.tensor([0, 5, 6, 139], dtype=torch.int32, device=device)
    dtypes = [torch.bfloat16, torch.float16] if device.type == "cuda" else [torch.float32]
    generator, errors = torch.Generator().manual_seed(0), []
    values = [torch.randn(139, heads, 32, generator=generator).to(device) for heads in (4, 2, 2, 4)]

    def alone(*inputs: Tensor) -> Tensor:
        options: dict[str, Any] = {"is_causal": True, "scale": 0.25, "enable_gqa": True}
        with sdpa_kernel(SDPBackend.MATH):
            rows = [
                F.scaled_dot_product_attention(q, k, v, **options)
                for q, k, v in _rows(bounds, *inputs)
            ]
        return torch.cat(rows, 2)[0].transpose(0, 1)

    def results(function: Any, dtype: torch.dtype) -> list[Tensor]:
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in values[:3]]
        with torch.enable_grad():
            output = function(*inputs)
        return [output, *torch.autograd.grad(output, inputs, values[3].to(dtype))]

    exact = results(alone, torch.float32)
    for dtype in dtypes:
        ours = results(lambda q, k, v: attend(q, k, v, bounds, 256, 0.25), dtype)
        tolerance = 1e-4 if dtype == torch.float32 else 3e-2
        errors += [
            (((a - b).norm() / b.norm()).item(), tolerance)
            for a, b in zip(ours, exact, strict=True)
        ]
    return errors
