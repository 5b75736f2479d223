"""Running a transformers model on joined rows, so that each row attends only to itself.

The model gets an attention implementation of ours, through transformers' own registry. Where the
model would build a mask it builds `Rows`, and hands that to its attention layers as it would the
mask. For any other input the implementation is the stock one that it replaced.
"""

import contextvars
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.machine import compat
from qrotary_bench.rotary.compiling import mark_varying
from qrotary_bench.training.padding_free import varlen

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
        return cls(bounds, grid, real, limit, fused and varlen.problem(device) is None)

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
        if sdpa and _is_plain(module, rows, options) and varlen.takes(query, value, dtype):
            query, key, value = (tensor.to(dtype) for tensor in tokens)
            scale = options.get("scaling")
            return varlen.attend(query, key, value, rows.bounds, rows.limit, scale)[None], None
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
