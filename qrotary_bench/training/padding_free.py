"""Running a transformers model on concatenated rows, so that each row attends only to itself."""

import contextvars
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen

from qrotary_bench.kernels.trial import trial_problem
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import gpu_problem
from qrotary_bench.rotary.compiling import mark_varying

# Causal attention within each row of a joined batch, with no padding and no work across rows.
#
# On CUDA this is torch's variable-length FlashAttention. torch has none for a CPU, so there its CPU
# kernel is called for each row, inside one operator: the compiler then sees no row's length, and
# backward keeps what it keeps of a padded batch. Tensors are (tokens, heads, head size), and row
# `i` is `bounds[i]` up to `bounds[i + 1]`.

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
def varlen_unavailable_reason(device: torch.device) -> str | None:
    """Why `attend` cannot be used on that device."""
    if device.type != "cpu" and (lack := gpu_problem(device, (8, 0))):
        return lack
    return trial_problem(functools.partial(_compare, device), "attention over each row alone")


def notes(device: torch.device) -> list[str]:
    """For the reader of a run's times, if the kernel should have worked on that device."""
    expected = device.type == "cpu" or not gpu_problem(device, (8, 0))
    failure = varlen_unavailable_reason(device) if expected else None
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


# Running a transformers model on joined rows, so that each row attends only to itself.
#
# The model gets an attention implementation of ours, through transformers' own registry. Where the
# model would build a mask it builds `Rows`, and hands that to its attention layers as it would the
# mask. For any other input the implementation is the stock one that it replaced.

_SUFFIX = "-by-rows"
_ROWS: contextvars.ContextVar["Rows | None"] = contextvars.ContextVar("rows", default=None)


class Rows(NamedTuple):
    """Where each row lies in the joined sequence, and where it would lie in a padded batch."""

    bounds: Tensor  # The start of each row, and the end of the last.
    grid: Tensor  # (rows, longest row): the joined index of each padded position.
    real: Tensor  # The flat padded index of each joined position.
    limit: int  # No row of any batch is longer.
    fused: bool  # Whether the variable-length kernel may be used.
    mask: Tensor | None = None  # The stock mask of one longest row, if it is not plainly causal.

    @classmethod
    def of(cls, lengths: Sequence[int], limit: int, device: torch.device, fused: bool) -> "Rows":
        sizes = torch.tensor([0, *lengths])
        bounds, steps = sizes.cumsum(0), torch.arange(max(lengths))
        inside = steps < sizes[1:, None]
        # Padding repeats its row's first token. The causal mask hides it from the real ones.
        tensors = bounds.int(), bounds[:-1, None] + steps * inside, inside.flatten().nonzero()[:, 0]
        bounds, grid, real = (tensor.to(device, non_blocking=True) for tensor in tensors)
        mark_varying(grid, 1)
        mark_varying(real, 0)
        return cls(bounds, grid, real, limit, fused and varlen_unavailable_reason(device) is None)

    @property
    def varying_length(self) -> int:
        """`compile_blocks` compiles for any size where a block's inputs have this one."""
        return self.real.shape[0]

    def joined(self, padded: Tensor) -> Tensor:
        return padded.flatten().index_select(0, self.real).unsqueeze(0)


def run_joined(model: Any, ids: Tensor, rows: Rows, **more: Any) -> Any:
    """The model's output for the padded `ids`, as one sequence without the padding."""
    _install(model.config)
    ids, token = rows.joined(ids), _ROWS.set(rows)
    inputs = {"position_ids": (rows.real % rows.grid.shape[1]).unsqueeze(0), "use_cache": False}
    try:
        # Without a mask, transformers would look for the rows itself, and wait for the device.
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs, **more)
    finally:
        _ROWS.reset(token)


def _install(config: Any) -> None:
    """It stays, because checkpointing runs a block again after the model has returned."""
    text = config.get_text_config()
    if not text._attn_implementation.endswith(_SUFFIX):
        text._attn_implementation = _registered(text._attn_implementation)


@functools.cache
def _registered(stock: str) -> str:
    from transformers import AttentionInterface, AttentionMaskInterface

    attention = None if stock == "eager" else AttentionInterface()[stock]
    AttentionInterface.register(stock + _SUFFIX, _attention(attention))
    AttentionMaskInterface.register(
        stock + _SUFFIX, functools.partial(_mask, AttentionMaskInterface()[stock])
    )
    return stock + _SUFFIX


def _mask(stock: Callable[..., Any], **arguments: Any) -> Any:
    """A sliding window depends only on positions within a row, so all rows share one mask."""
    rows = _ROWS.get()
    if rows is None:
        return stock(**arguments)
    longest = rows.grid.shape[1]
    mask = stock(**{**arguments, "q_length": longest, "kv_length": longest, "attention_mask": None})
    if mask is not None:
        mark_varying(mask, 2, 3)
    return rows._replace(mask=mask)


def _attention(sdpa: Callable[..., Any] | None) -> Callable[..., Any]:
    """Without `sdpa`, the stock function is the eager one that the model's own file defines."""

    def attention(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, Any]:
        stock = sdpa or sys.modules[type(module).__module__].eager_attention_forward
        if not isinstance(attention_mask, Rows):
            return stock(module, query, key, value, attention_mask, **options)
        rows, dtype = attention_mask, compat.autocast_dtype(query.device) or query.dtype
        tokens = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
        if sdpa and _is_plain(module, rows, options) and takes(query, value, dtype):
            query, key, value = (tensor.to(dtype) for tensor in tokens)
            scale = options.get("scaling")
            return attend(query, key, value, rows.bounds, rows.limit, scale)[None], None
        # Attention alone is padded. Everything else in the block still runs on real tokens only.
        padded = [_gathered(tensor, rows.grid).transpose(1, 2) for tensor in tokens]
        output = stock(module, *padded, rows.mask, **options)[0]
        return _gathered(output.flatten(0, 1), rows.real)[None], None

    return attention


def _is_plain(module: Any, rows: Rows, options: dict[str, Any]) -> bool:
    """Whether this is causal attention and nothing more, which the fused kernel computes."""
    asked = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if asked is None else asked
    extras = rows.mask, options.get("position_bias"), options.get("softcap")
    return rows.fused and causal and not options.get("dropout") and all(x is None for x in extras)


def _gathered(values: Tensor, indices: Tensor) -> Tensor:
    return values.index_select(0, indices.flatten()).unflatten(0, indices.shape)
