"""Greedy answers from a stock model, as many at once as training's memory allows."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.machine.attention import without_cudnn_attention
from qrotary_bench.training.settings import RunSettings

# A block keeps at least this many hidden states of each token for backward. Checkpointed, one.
_KEPT_FOR_BACKWARD = 6


class Request(NamedTuple):
    prompt: Sequence[int]
    limit: int  # Of new tokens.


def batches(requests: Sequence[Request], config: Any, settings: RunSettings) -> Iterator[list[int]]:
    """Indices of requests whose keys and values fit in what training's activations took.

    A batch is as wide as its longest prompt plus its highest limit, so like lengths go together.
    """
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    widest = positions if isinstance(positions, int) and positions > 0 else math.inf
    tokens = _sequences_at_once(config, settings) * settings.seq_len
    batch: list[int] = []
    for index in sorted(range(len(requests)), key=lambda i: len(requests[i].prompt)):
        width = len(requests[index].prompt) + max(requests[i].limit for i in (*batch, index))
        if batch and (width > widest or width * (len(batch) + 1) > tokens):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def greedy(
    model: Any, requests: Sequence[Request], stops: Sequence[int], progress: Callable[[], None]
) -> Tensor:
    """A row of new tokens for each. What follows a stop token, or its limit, means nothing."""
    from transformers import GenerationConfig, StoppingCriteriaList

    width = max(len(request.prompt) for request in requests)
    padded = [[-1] * (width - len(prompt)) + list(prompt) for prompt, _ in requests]
    ids = torch.tensor(padded, device=model.device)
    ends = torch.tensor([width + request.limit for request in requests], device=model.device)

    def at_limit(so_far: Tensor, scores: Any, **more: Any) -> Tensor:
        progress()
        return ends <= so_far.shape[1]

    # In place of the model's own, whose sampling and penalties `generate` would fall back on.
    model.generation_config = GenerationConfig(
        do_sample=False,
        use_cache=True,
        max_new_tokens=max(request.limit for request in requests),
        eos_token_id=list(stops) or None,
        pad_token_id=0,
    )
    with without_cudnn_attention():  # Each new token is a new shape.
        return model.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            stopping_criteria=StoppingCriteriaList([at_limit]),
        )[:, width:]


def _sequences_at_once(config: Any, settings: RunSettings) -> float:
    heads = getattr(config, "num_attention_heads", None)
    shared = getattr(config, "num_key_value_heads", None) or heads
    if not (isinstance(heads, int) and isinstance(shared, int)):
        return 0  # One at a time: a model without attention may not mask padding.
    kept = 1 if settings.checkpointing else _KEPT_FOR_BACKWARD
    return settings.batch_size * kept * heads / (2 * shared)
