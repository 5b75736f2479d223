"""Padding-free batches: a transformers model on concatenated rows that attend only to themselves.

The model gets an attention implementation of ours, through transformers' registry. Where it would
build a mask it builds `RowLayout`, and hands that to its attention layers as it would the mask. Any
other input goes to the original implementation.

On CUDA the kernel is torch's variable-length FlashAttention. torch has none for a CPU, so there its
CPU kernel is called for each row inside one operator: the compiler then sees no row's length, and
backward saves what it would for a padded batch.

Attention that is more than causal, or that no fused kernel takes, runs on padded rows. If those are
long it takes a tile of queries at a time, so that no whole mask or matrix of scores exists.
"""

import contextvars
import functools
import inspect
import itertools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel, varlen
from torch.utils.checkpoint import checkpoint

from qrotary_bench.kernels.trial import self_check_failure
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import gpu_unavailable_reason
from qrotary_bench.rotary.compiling import mark_dynamic
from qrotary_bench.training.tiling import LONG_ROW_TOKENS

_aten = torch.ops.aten
# Before torch 2.13, grouped queries need no option.
_GQA_OPTION = (
    {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}
)
_SUFFIX = "-by-rows"
_MIN_QUERIES = 128
_ROWS: contextvars.ContextVar["RowLayout | None"] = contextvars.ContextVar("rows", default=None)


def attend(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, max_len: int, scale: float | None
) -> Tensor:
    """Compute causal attention within each row, on tensors of (tokens, heads, head size).

    Row `i` is `bounds[i]` up to `bounds[i + 1]`. No row is longer than `max_len`, which is constant
    so that one compiled graph serves every batch.
    """
    if not query.is_cuda:
        return _cpu_attention(query, key, value, bounds, scale)[0]
    options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0), **_GQA_OPTION}
    return varlen.varlen_attn(query, key, value, bounds, bounds, max_len, max_len, **options)  # type: ignore[return-value]


def _kernel_supports(query: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """Check the head size and dtype. A CPU takes a GPU's sizes, so its trace predicts a GPU's."""
    size = query.shape[-1]
    # At capabilities 8.6 and 8.9, FlashAttention's backward lacks the sizes between these.
    fits = size % 8 == 0 and (size <= 192 or size == 256)
    return fits and size == value.shape[-1] and (dtype.itemsize == 2 or not query.is_cuda)


@functools.cache
def varlen_unavailable_reason(device: torch.device) -> str | None:
    """Return why `attend` cannot be used on `device`, or None if it can."""
    if device.type != "cpu" and (reason := gpu_unavailable_reason(device, (8, 0))):
        return reason
    trial = functools.partial(_compare_kernel, device)
    return self_check_failure(trial, "attention over each row alone")


def attention_notes(device: torch.device) -> list[str]:
    """Return a note for the report if the kernel failed on a device that should support it."""
    expected = device.type == "cpu" or not gpu_unavailable_reason(device, (8, 0))
    failure = varlen_unavailable_reason(device) if expected else None
    note = f"Attention ran on padded rows, and not on the variable-length kernel: {failure}"
    return [note] if failure else []


@torch.library.custom_op("qrotary_bench::attention_by_rows", mutates_args=(), device_types="cpu")
def _cpu_attention(
    query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, scale: float | None
) -> tuple[Tensor, Tensor]:
    output, logsumexp = _empty_results(query)
    rows = _row_views(bounds, query, key, value, output, logsumexp)
    for *inputs, row_output, row_logsumexp in rows:
        out = _aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, True, scale=scale)
        row_output.copy_(out[0])
        row_logsumexp.copy_(out[1])
    return output, logsumexp


@_cpu_attention.register_fake
def _empty_results(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(query.dtype, torch.float32)
    return query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=dtype)


@torch.library.custom_op(
    "qrotary_bench::attention_by_rows_backward", mutates_args=(), device_types="cpu"
)
def _cpu_attention_backward(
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
    for row in _row_views(bounds, grad, query, key, value, output, logsumexp, *grads):
        row_grads = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *row[:6], 0.0, True, scale=scale
        )
        for target, part in zip(row[6:], row_grads, strict=True):
            target.copy_(part)
    return grads


@_cpu_attention_backward.register_fake
def _empty_gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    return query.new_empty(query.shape), key.new_empty(key.shape), value.new_empty(value.shape)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, bounds, ctx.scale = inputs
    ctx.save_for_backward(query, key, value, *output, bounds)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_cpu_attention_backward(grad, *ctx.saved_tensors, ctx.scale), None, None


_cpu_attention.register_autograd(_backward, setup_context=_save_for_backward)


def _row_views(bounds: Tensor, *tensors: Tensor) -> Iterator[list[Tensor]]:
    """Yield views of each row, as a batch of one with its heads first."""
    for start, end in itertools.pairwise(bounds.tolist()):
        yield [tensor[None, start:end].transpose(1, 2) for tensor in tensors]


def _compare_kernel(device: torch.device) -> list[tuple[float, float]]:
    """Return (error, tolerance) for outputs and gradients, with grouped queries and short rows."""
    bounds = torch.tensor([0, 5, 6, 139], dtype=torch.int32, device=device)
    dtypes = [torch.bfloat16, torch.float16] if device.type == "cuda" else [torch.float32]
    generator, errors = torch.Generator().manual_seed(0), []
    values = [torch.randn(139, heads, 32, generator=generator).to(device) for heads in (4, 2, 2, 4)]

    def reference(*inputs: Tensor) -> Tensor:
        options: dict[str, Any] = {"is_causal": True, "scale": 0.25, "enable_gqa": True}
        with sdpa_kernel(SDPBackend.MATH):
            rows = [
                F.scaled_dot_product_attention(q, k, v, **options)
                for q, k, v in _row_views(bounds, *inputs)
            ]
        return torch.cat(rows, 2)[0].transpose(0, 1)

    def results(function: Any, dtype: torch.dtype) -> list[Tensor]:
        inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in values[:3]]
        with torch.enable_grad():
            output = function(*inputs)
        return [output, *torch.autograd.grad(output, inputs, values[3].to(dtype))]

    exact = results(reference, torch.float32)
    for dtype in dtypes:
        ours = results(lambda q, k, v: attend(q, k, v, bounds, 256, 0.25), dtype)
        tolerance = 1e-4 if dtype == torch.float32 else 3e-2
        errors += [
            (((a - b).norm() / b.norm()).item(), tolerance)
            for a, b in zip(ours, exact, strict=True)
        ]
    return errors


class RowLayout(NamedTuple):
    """Where each row lies in the concatenated sequence, and where it would in a padded batch."""

    bounds: Tensor  # The start of each row, and the end of the last: `cu_seqlens`.
    pad_index: Tensor  # (rows, longest row): the concatenated index of each padded position.
    unpad_index: Tensor  # The flat padded index of each concatenated position.
    max_len: int  # No row of any batch is longer.
    fused: bool  # Whether the variable-length kernel may be used.
    full: bool = False  # Whether every row of every batch has `max_len` tokens.
    mask: Tensor | None = None  # The model's mask for the longest row, unless plainly causal.
    tiles: "_TiledMask | None" = None  # For long rows, it stands in for `mask`.

    @classmethod
    def of(
        cls,
        lengths: Sequence[int],
        max_len: int,
        device: torch.device,
        fused: bool,
        full: bool = False,
    ) -> "RowLayout":
        sizes = torch.tensor([0, *lengths])
        bounds, steps = sizes.cumsum(0), torch.arange(max(lengths))
        inside = steps < sizes[1:, None]
        # Padding repeats its row's first token. The causal mask hides it from the real ones.
        tensors = bounds.int(), bounds[:-1, None] + steps * inside, inside.flatten().nonzero()[:, 0]
        bounds, pad_index, unpad_index = (t.to(device, non_blocking=True) for t in tensors)
        if not full:
            mark_dynamic(pad_index, 1)
            mark_dynamic(unpad_index, 0)
        fused = fused and varlen_unavailable_reason(device) is None
        return cls(bounds, pad_index, unpad_index, max_len, fused, full)

    @property
    def varying_length(self) -> int | None:
        """Return the token count, which `compile_blocks` treats as a dynamic size."""
        return None if self.full else self.unpad_index.shape[0]

    def concatenate(self, padded: Tensor) -> Tensor:
        return padded.flatten().index_select(0, self.unpad_index).unsqueeze(0)

    def pad(self, tokens: Tensor) -> Tensor:
        """Turn (tokens, heads, head size) into (rows, heads, longest row, head size)."""
        if self.full or len(self.pad_index) == 1:
            return tokens.unflatten(0, (len(self.pad_index), -1)).transpose(1, 2)
        return _gather(tokens, self.pad_index).transpose(1, 2)

    def unpad(self, padded: Tensor) -> Tensor:
        tokens, is_dense = padded.flatten(0, 1), self.full or len(self.pad_index) == 1
        return (tokens if is_dense else _gather(tokens, self.unpad_index))[None]


class _TiledMask:
    """A model's mask for one row, which is built for a tile of queries at a time."""

    def __init__(self, make: Callable[..., Any], arguments: dict[str, Any], max_len: int) -> None:
        self._make, window = functools.partial(make, **arguments), arguments.get("local_size")
        self._window = min(window or max_len, max_len)
        skips = arguments.get("allow_is_causal_skip", True)
        self.is_causal = skips and (window or math.inf) > arguments["q_length"]

    def whole(self) -> Tensor | None:
        return self._make()

    def attend(self, attention: Callable[..., Any], *inputs: Tensor) -> Tensor:
        """Call `attention(query, key, value, mask)` on each tile, with only the keys it can see."""
        # A tile has about as many scores as the longest row that runs whole.
        size = max(_MIN_QUERIES, min(LONG_ROW_TOKENS, LONG_ROW_TOKENS**2 // self._window))

        def run(start: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            first, end = max(0, start - self._window + 1), start + query.shape[2]
            sizes = {"q_length": end - start, "kv_length": end - first}
            mask = self._make(**sizes, q_offset=start, kv_offset=first, allow_is_causal_skip=False)
            with compat.without_cudnn_attention():  # Each tile has a shape of its own.
                return attention(query, key[:, :, first:end], value[:, :, first:end], mask)[0]

        query, key, value = inputs
        call = functools.partial(checkpoint, use_reentrant=False)
        tiles = enumerate(query.split(size, dim=2))
        return torch.cat([call(run, n * size, tile, key, value) for n, tile in tiles], dim=1)


def run_padding_free(model: Any, ids: Tensor, rows: RowLayout, **more: Any) -> Any:
    """Run the model on the padded `ids` as one sequence, without the padding."""
    _install(model.config)
    ids, token = rows.concatenate(ids), _ROWS.set(rows)
    positions = rows.unpad_index % rows.pad_index.shape[1]
    inputs = {"position_ids": positions.unsqueeze(0), "use_cache": False}
    try:
        # Without a mask, transformers would look for the rows itself, and wait for the device.
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs, **more)
    finally:
        _ROWS.reset(token)


def _install(config: Any) -> None:
    """Switch to our attention for good: checkpointing reruns blocks after the model returns."""
    text = config.get_text_config()
    if not text._attn_implementation.endswith(_SUFFIX):
        text._attn_implementation = _register(text._attn_implementation)


@functools.cache
def _register(original: str) -> str:
    from transformers import AttentionInterface, AttentionMaskInterface

    attention = None if original == "eager" else AttentionInterface()[original]
    mask = AttentionMaskInterface()[original]
    AttentionInterface.register(original + _SUFFIX, _make_attention(attention))
    AttentionMaskInterface.register(original + _SUFFIX, functools.partial(_make_mask, mask))
    return original + _SUFFIX


def _make_mask(original: Callable[..., Any], **arguments: Any) -> Any:
    """Build one mask for all rows, since a sliding window depends only on positions in a row."""
    rows = _ROWS.get()
    if rows is None:
        return original(**arguments)
    longest = rows.pad_index.shape[1]
    arguments.update(q_length=longest, kv_length=longest, attention_mask=None)
    if rows.max_len > LONG_ROW_TOKENS:  # Not `longest`, or a shorter batch could take more memory.
        return rows._replace(tiles=_TiledMask(original, arguments, rows.max_len))
    mask = original(**arguments)
    if mask is not None and not rows.full:
        mark_dynamic(mask, 2, 3)
    return rows._replace(mask=mask)


def _make_attention(sdpa: Callable[..., Any] | None) -> Callable[..., Any]:
    """Wrap `sdpa`, or without it the eager attention that the model's own file defines."""

    def attention(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, Any]:
        original = sdpa or sys.modules[type(module).__module__].eager_attention_forward
        if not isinstance(attention_mask, RowLayout):
            return original(module, query, key, value, attention_mask, **options)
        rows, dtype = attention_mask, compat.autocast_dtype(query.device) or query.dtype
        tokens = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
        causal = sdpa and _is_only_causal(module, rows, options)
        fused = causal and rows.fused and _kernel_supports(query, value, dtype)
        if fused and not rows.full:
            query, key, value = (tensor.to(dtype) for tensor in tokens)
            scale = options.get("scaling")
            return attend(query, key, value, rows.bounds, rows.max_len, scale)[None], None
        # Attention alone is padded. Everything else in the block still runs on real tokens only.
        padded = [rows.pad(tensor) for tensor in tokens]
        # Without grouped queries, torch has a fused kernel for every GPU and dtype.
        if fused or rows.tiles is None or (causal and query.shape == value.shape):
            return rows.unpad(original(module, *padded, rows.mask, **options)[0]), None
        return rows.unpad(_attend_in_tiles(original, module, rows.tiles, padded, options)), None

    return attention


@torch.compiler.disable
def _attend_in_tiles(
    original: Any, module: Any, tiles: _TiledMask, inputs: list[Tensor], options: dict[str, Any]
) -> Tensor:
    attention = functools.partial(original, module, **options)
    if options.get("position_bias") is not None or not _is_causal(module, options):
        return attention(*inputs, tiles.whole())[0]
    return tiles.attend(attention, *inputs)


def _is_causal(module: Any, options: dict[str, Any]) -> bool:
    asked = options.get("is_causal")
    return getattr(module, "is_causal", True) if asked is None else asked


def _is_only_causal(module: Any, rows: RowLayout, options: dict[str, Any]) -> bool:
    """Return whether this is causal attention and nothing more, as the fused kernel computes."""
    causal = _is_causal(module, options) and (rows.tiles is None or rows.tiles.is_causal)
    extras = rows.mask, options.get("position_bias"), options.get("softcap")
    return causal and not options.get("dropout") and all(x is None for x in extras)


def _gather(values: Tensor, indices: Tensor) -> Tensor:
    return values.index_select(0, indices.flatten()).unflatten(0, indices.shape)
