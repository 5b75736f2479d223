"""The next-token loss, a chunk of logits at a time wherever that is the model's own loss."""

import functools
import hashlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qrotary_bench.data.sequences import Batch
from qrotary_bench.machine import compat
from qrotary_bench.machine.attention import (
    without_cudnn_attention,
    without_cudnn_attention_in_backward,
)
from qrotary_bench.machine.precision import FP32, Precision
from qrotary_bench.training.head_loss import (
    CHUNK_TOKENS,
    ChunkedLoss,
    Head,
    chunk_tokens,
    kernel_problem,
)
from qrotary_bench.training.own_loss import forward_replaced, is_plain_cross_entropy, own_targets
from qrotary_bench.training.tasks.base import BatchScores, Memo

_CHUNKABLE: "weakref.WeakKeyDictionary[Any, dict[bool, bool]]" = weakref.WeakKeyDictionary()
_TARGETS: dict[type, str | None] = {}  # By class, of those whose loss cannot be chunked.
# With one of these, only the model knows what its loss is.
_LOSS_INPUTS = ("shift_labels", "ignore_index", "logits_to_keep")


def next_token_loss(
    model: Any, input_ids: Tensor, labels: Tensor | None = None, **inputs: Any
) -> Tensor:
    """`model(input_ids, labels=labels, **inputs).loss`, without ever holding the whole logits.

    For a Hugging Face causal language model, rotary or not. `labels` default to the inputs, and
    -100 carries no loss. A model whose loss is more than cross-entropy computes it itself.
    """
    if labels is None:
        mask = inputs.get("attention_mask")
        labels = input_ids if mask is None else input_ids.masked_fill(mask == 0, -100)
    inputs.pop("use_cache", None)
    items = inputs.get("num_items_in_batch")
    known, counted = _CHUNKABLE.setdefault(model, {}), items is not None
    if counted not in known:
        known[counted] = is_plain_cross_entropy(model, counted)
    balanced = inputs.get(
        "output_router_logits", getattr(model.config, "output_router_logits", False)
    )
    targets = "next" if known[counted] else _targets(model)
    if targets == "same":
        warnings.warn(
            f"{type(model).__name__} does not shift its labels. Give labels that are shifted by "
            "one, or it learns to repeat its input.",
            stacklevel=2,
        )
    special = balanced or any(inputs.get(name) is not None for name in _LOSS_INPUTS)
    if targets and (special or not known[counted]):
        return model(input_ids=input_ids, labels=labels, use_cache=False, **inputs).loss
    shifted = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()
    places = (shifted != -100).nonzero().flatten()
    batch = Batch(input_ids, places, shifted[places], input_ids.numel(), inputs)
    total = NextTokenLoss(model, FP32, chunked=known[counted]).total(batch)
    if items is not None:
        return total / torch.as_tensor(items).to(total.device)
    # As in torch, the mean of no terms is NaN, and its gradient is 0.
    return total / len(places) if len(places) else total + torch.nan


class NextTokenLoss:
    """`mark(phase)` tells a memory meter what the next allocations are for.

    The chunks are sized for the model's device, or for the kind that `sized_for` names.
    """

    def __init__(
        self,
        model: Any,
        precision: Precision = FP32,
        chunked: bool | None = None,
        sized_for: str | None = None,
    ) -> None:
        self.model, self.head = model, model.get_output_embeddings()
        self._device = next(model.parameters()).device
        self._sized_for = sized_for or self._device.type
        self.autocast = functools.partial(precision.autocast, self._device)
        with self.autocast():
            self.chunked = is_plain_cross_entropy(model) if chunked is None else chunked
            if chunked is None and not self.chunked:
                _targets(model)
        self.mark: Callable[[str], None] = lambda phase: None
        self.memo: Memo | None = None
        self._attention_notes: list[str] = []

    def total(self, batch: Batch) -> Tensor:
        """The loss summed over the batch's targets, ready for backward."""
        self.mark("forward")
        total = self._chunked_total(batch) if self.chunked else self._own_total(batch)
        if batch.lengths and total.requires_grad:  # Checkpointing runs attention again there.
            total.register_hook(lambda _: without_cudnn_attention_in_backward())
        return total

    def _chunked_total(self, batch: Batch) -> Tensor:
        hidden = self._hidden(batch)
        self.mark("logits")
        head = self._prepared_head()
        if not torch.is_grad_enabled():
            scores = zip(
                self._normalized(hidden, head.logits),
                batch.targets.split(CHUNK_TOKENS),
                strict=True,
            )
            return torch.stack([F.nll_loss(*pair, reduction="sum") for pair in scores]).sum()
        trained = [parameter for parameter in self.head.parameters() if parameter.requires_grad]
        size = chunk_tokens(self._sized_for, self.head.out_features)
        return ChunkedLoss.apply(head, size, batch.targets, hidden, *trained)

    @torch.no_grad()
    def log_probabilities(self, batch: Batch) -> Iterator[Tensor]:
        """For the positions that carry loss, `CHUNK_TOKENS` at a time."""
        if self.chunked:
            make = functools.partial(self._hidden, batch)
            hidden = self.memo(_key(batch), make) if self.memo else make()
            yield from self._normalized(hidden, self._prepared_head().logits)
        else:
            forward, places = self._forward(batch)
            yield from self._normalized(places, forward().logits.flatten(0, 1).__getitem__)

    def scores(self, batch: Batch, reference: "NextTokenLoss | None" = None) -> BatchScores:
        """For each sequence, and with a `reference` the KL from it."""
        moved, losses, divergences = batch.to(self._device), [], []
        references = reference.log_probabilities(moved) if reference else None
        chunks = zip(self.log_probabilities(moved), moved.targets.split(CHUNK_TOKENS), strict=True)
        for scores, targets in chunks:
            losses.append(-scores.gather(1, targets.unsqueeze(1)).squeeze(1))
            if references:
                exact = next(references)
                divergences.append(scores.neg_().add_(exact).mul_(exact.exp_()).sum().item())
        owners, count = batch.places // batch.ids.shape[1], len(batch.ids)
        sums = torch.zeros(count, dtype=torch.float64)
        sums.index_add_(0, owners, torch.cat(losses).double().cpu())
        return BatchScores(sums.tolist(), owners.bincount(minlength=count).tolist(), divergences)

    def notes(self) -> list[str]:
        if not self.chunked:
            return ["The model's loss is its own, so whole logits exist.", *self._attention_notes]
        problem = kernel_problem(self._device) if self._device.type == "cuda" else None
        return [f"The loss is not fused: {problem}"] * bool(problem) + self._attention_notes

    def _normalized(self, rows: Tensor, logits: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        return (logits(chunk).float().log_softmax(-1) for chunk in rows.split(CHUNK_TOKENS))

    def _prepared_head(self) -> Head:
        with self.autocast():
            head = Head.of(self.head, compat.autocast_dtype(self._device))

        def logits(hidden: Tensor) -> Tensor:
            with self.autocast():
                return head.logits(hidden)

        return Head(logits, head.leaves)

    def _forward(self, batch: Batch) -> tuple[Callable[..., Any], Tensor]:
        """The model on this batch, and the flat positions of its output that carry loss."""
        ids, places, inputs = batch.ids, batch.places, dict(batch.inputs or {})
        if batch.layout != "masked":
            from qrotary_bench.training.padding_free.attention import Rows, run_joined
            from qrotary_bench.training.padding_free.varlen import notes

            self._attention_notes = notes(ids.device)
            rows = Rows.of(batch.lengths, batch.limit, ids.device, batch.layout == "joined")
            call = functools.partial(run_joined, self.model, ids, rows)
            places = rows.grid.flatten().index_select(0, places)
        else:
            if batch.lengths and batch.padding:
                real = torch.arange(ids.shape[1]) < torch.tensor(batch.lengths)[:, None]
                inputs["attention_mask"] = real.long().to(ids.device, non_blocking=True)
            call = functools.partial(self.model, input_ids=ids, use_cache=False, **inputs)

        def forward(**more: Any) -> Any:
            with self.autocast(), without_cudnn_attention() if batch.lengths else nullcontext():
                return call(**more)

        return forward, places

    def _own_total(self, batch: Batch) -> Tensor:
        forward, places = self._forward(batch)
        shape = batch.ids.shape if batch.layout == "masked" else (1, batch.tokens)
        labels = torch.full(shape, -100, device=batch.ids.device)
        labels.view(-1)[places + 1] = batch.targets
        with self.head.register_forward_pre_hook(lambda *_: self.mark("logits")):
            if _TARGETS.get(type(self.model), "next") != "next":
                logits = forward().logits.flatten(0, 1)[places]
                return F.cross_entropy(logits.float(), batch.targets, reduction="sum")
            return forward(labels=labels).loss * len(batch.targets)

    def _hidden(self, batch: Batch) -> Tensor:
        """The head's input at the positions that carry loss."""

        def stop(hidden: Tensor) -> Tensor:
            raise _Reached(hidden)

        forward, places = self._forward(batch)
        try:
            with forward_replaced(self.head, stop):
                forward()
        except _Reached as reached:
            return reached.args[0].flatten(0, 1).index_select(0, places)
        raise RuntimeError("The model never called its head.")


def _targets(model: Any) -> str | None:
    if type(model) not in _TARGETS:
        _TARGETS[type(model)] = own_targets(model)
    return _TARGETS[type(model)]


class _Reached(Exception):
    pass


def _key(batch: Batch) -> str:
    values = [tensor.tolist() for tensor in (batch.ids, batch.places)]
    return hashlib.sha256(repr(values).encode()).hexdigest()
