"""Finding out, by small trials, what a model's own loss computes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.errors import InputError, UnavailableError, out_of_memory
from qrotary_bench.rotary.weights.calibration import evaluating


@torch.no_grad()
def is_plain_cross_entropy(model: Any, counted: bool = False) -> bool:
    """Whether the model's loss is the cross-entropy of its head's output, and nothing else.

    The head's output is replaced twice. Large logits show soft caps and scales (Gemma 2, Cohere,
    Granite); logits that leave no cross-entropy show an added term (a router's balance loss). If
    `counted`, it must also divide by `num_items_in_batch`, which some models ignore.
    """
    head = model.get_output_embeddings()
    if head is None or not hasattr(head, "out_features"):
        return False
    size, device = head.out_features, next(model.parameters()).device
    ids = torch.arange(1, 5, device=device).view(1, 4) % size
    large = 100 * torch.arange(4.0 * size, device=device).sin().view(1, 4, size)
    certain = 100 * F.one_hot(ids.roll(-1), size).float()
    count, more = (8, {"num_items_in_batch": 8}) if counted else (3, {})
    for logits in (large, certain):
        with evaluating(model), forward_replaced(head, lambda _, out=logits: out.clone()):  # type: ignore[misc]
            result = _with_labels(model, ids, **more)
        expected = F.cross_entropy(logits[0, :-1], ids[0, 1:], reduction="sum") / count
        if result is None or not torch.equal(result.logits.float(), logits):
            return False
        if not torch.isclose(result.loss.float(), expected, rtol=1e-6, atol=1e-9):
            return False
    return True


@torch.no_grad()
def own_targets(model: Any) -> str | None:
    """`next` as usual; `same` if it takes labels that are shifted already, as the decoders of
    BART's kin do; None if it has no loss for text alone."""
    ids = torch.arange(1, 5, device=next(model.parameters()).device).view(1, 4)
    with evaluating(model):
        result = _with_labels(model, ids)
    if result is None:
        return None
    logits, own = result.logits[0].float(), result.loss.float()
    following, same = F.cross_entropy(logits[:-1], ids[0, 1:]), F.cross_entropy(logits, ids[0])
    return "same" if 100 * (own - same).abs() < (own - following).abs() else "next"


def _with_labels(model: Any, ids: Tensor, **more: Any) -> Any:
    """None if the model cannot compute a loss from that."""
    try:
        result = model(input_ids=ids, labels=ids, use_cache=False, **more)
    except (RuntimeError, ValueError, TypeError) as error:
        if isinstance(error, InputError | UnavailableError) or out_of_memory(error):
            raise
        return None
    return None if result.loss is None else result


@contextlib.contextmanager
def forward_replaced(
    module: torch.nn.Module, forward: Callable[[Tensor], Tensor]
) -> Iterator[None]:
    own = vars(module).get("forward")  # Such as accelerate's hook.
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if own is not None:
            vars(module)["forward"] = own
