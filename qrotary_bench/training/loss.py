"""The next-token loss, a chunk of logits at a time wherever that equals the model's own loss."""

import contextlib
import functools
import hashlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from qrotary_bench.data.corpus import Batch
from qrotary_bench.errors import InputError, UnavailableError, out_of_memory
from qrotary_bench.kernels.trial import trial_problem, triton_problem
from qrotary_bench.machine import compat
from qrotary_bench.machine.compat import (
    without_cudnn_attention,
    without_cudnn_attention_in_backward,
)
from qrotary_bench.machine.devices import FP32, Precision
from qrotary_bench.rotary.linear import RotaryLinear
from qrotary_bench.rotary.weights.calibration import evaluating
from qrotary_bench.training.tasks.base import BatchScores, Memo

# The head's product and its cross-entropy, a chunk of logits at a time.

# Rows of logits that exist in fp32 at a time. On a CPU it is also a chunk.
CHUNK_TOKENS = 128
# A GPU finishes a smaller chunk sooner than the host can launch the next. This is 128 MiB in bf16.
_GPU_LOGITS = 2**26


def chunk_tokens(device_type: str, vocabulary: int) -> int:
    slices = _GPU_LOGITS // vocabulary // CHUNK_TOKENS if device_type == "cuda" else 1
    return max(1, slices) * CHUNK_TOKENS


class Head(NamedTuple):
    """The head for the length of one loss."""

    logits: Callable[[Tensor], Tensor]
    leaves: list[Tensor]  # What stands for each Parameter that trains.

    @classmethod
    def of(cls, module: nn.Module, dtype: torch.dtype | None) -> "Head":
        """Autocast to `dtype` would cast a dense head's matrix anew for each chunk."""
        dense = not module.frozen if isinstance(module, RotaryLinear) else type(module) is nn.Linear
        if dtype is None or not dense or module.weight.dtype == torch.float64:
            return cls(module, [p for p in module.parameters() if p.requires_grad])
        narrow = {
            name: parameter.detach().to(dtype).requires_grad_(parameter.requires_grad)
            for name, parameter in module.named_parameters()
        }
        logits = functools.partial(torch.func.functional_call, module, narrow)
        return cls(logits, [tensor for tensor in narrow.values() if tensor.requires_grad])


class ChunkedLoss(torch.autograd.Function):
    """Takes each chunk's gradients while its logits exist, so that none is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, head: Head, size: int, targets: Tensor, hidden: Tensor, *trained: Tensor
    ) -> Tensor:
        ctx.grads = [torch.zeros_like(tensor) for tensor in (hidden, *trained)]
        chunks = (t.split(size) for t in (hidden.detach(), targets, ctx.grads[0]))
        total = hidden.new_zeros((), dtype=torch.float32)
        for rows, wanted, into in zip(*chunks, strict=True):
            total += _add_gradients(head, rows, wanted, (into, *ctx.grads[1:]))
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        if grads is None:
            raise RuntimeError("This loss has been through backward already. Compute it again.")
        return None, None, None, *(grad.mul_(factor) for grad in grads)


@functools.cache
def kernel_problem(device: torch.device) -> str | None:
    """Why the cross-entropy is plain torch on `device`, and not one Triton kernel."""
    problem = triton_problem(device, (8, 0), named=False)
    return problem or trial_problem(functools.partial(_compare_kernel, device), "torch")


def _add_gradients(head: Head, rows: Tensor, targets: Tensor, sums: Sequence[Tensor]) -> Tensor:
    """One chunk's summed loss."""
    rows = rows.detach().requires_grad_()
    with torch.enable_grad():
        logits = head.logits(rows)
    scores = logits.detach().contiguous()
    plain = scores.dtype == torch.float64 or kernel_problem(scores.device)
    losses = (_plain_cross_entropy_ if plain else _fused_cross_entropy_)(scores, targets)
    grads = torch.autograd.grad(logits, (rows, *head.leaves), scores)
    for into, grad in zip(sums, grads, strict=True):
        into.add_(grad)
    return losses.sum()


def _plain_cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    """Each row's loss. `logits` become softmax minus targets: autograd would hold three such."""
    losses = []
    for part, wanted in zip(*(t.split(CHUNK_TOKENS) for t in (logits, targets)), strict=True):
        scores, wanted = part.float(), wanted.unsqueeze(1)
        scores.sub_(scores.amax(1, keepdim=True))
        chosen, totals = scores.gather(1, wanted), scores.exp_().sum(1, keepdim=True)
        scores.div_(totals).scatter_add_(1, wanted, torch.full_like(chosen, -1))
        if scores is not part:
            part.copy_(scores)
        losses.append(totals.log() - chosen)
    return torch.cat(losses).view(-1)


def _fused_cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    from qrotary_bench.kernels.gpu.cross_entropy import cross_entropy_

    return cross_entropy_(logits, targets.contiguous())


def _compare_kernel(device: torch.device) -> list[tuple[float, float]]:
    values = torch.arange(5 * 9008, dtype=torch.float32, device=device).sin().view(5, -1) * 9
    targets, errors = torch.arange(5, device=device) * 2251, []
    for dtype, tolerance in ((torch.bfloat16, 1e-2), (torch.float16, 2e-3), (torch.float32, 1e-4)):
        ours, exact = (values.to(dtype, copy=True) for _ in range(2))
        losses = _fused_cross_entropy_(ours, targets), _plain_cross_entropy_(exact, targets)
        for a, b in (losses, (ours.float(), exact.float())):
            errors.append((((a - b).norm() / b.norm()).item(), tolerance))
    return errors


# Finding out, by small trials, what a model's own loss computes.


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


# The next-token loss, a chunk of logits at a time wherever that is the model's own loss.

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
        owners, count = batch.label_positions // batch.ids.shape[1], len(batch.ids)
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
        ids, places, inputs = batch.ids, batch.label_positions, dict(batch.inputs or {})
        if batch.layout != "masked":
            from qrotary_bench.training.padding_free import Rows, notes, run_joined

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
    values = [tensor.tolist() for tensor in (batch.ids, batch.label_positions)]
    return hashlib.sha256(repr(values).encode()).hexdigest()
