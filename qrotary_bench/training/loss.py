"""The next-token loss, a chunk of logits at a time wherever that equals the model's own loss."""

import functools
import hashlib
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from qrotary_bench.data.corpus import Batch
from qrotary_bench.errors import InputError, UnavailableError, oom_message
from qrotary_bench.kernels.trial import self_check_failure, triton_unavailable_reason
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import FP32, Precision
from qrotary_bench.rotary.linear import RotaryLinear
from qrotary_bench.rotary.sharding import gathered
from qrotary_bench.rotary.weights.calibration import evaluating
from qrotary_bench.training.tasks.base import BatchScores, Memo

# Rows of logits that exist in fp32 at a time. On a CPU it is also a chunk.
CHUNK_TOKENS = 128
# A GPU finishes a smaller chunk sooner than the host can launch the next. This is 128 MiB in bf16.
_GPU_LOGITS = 2**26
# By model, and then by whether `num_items_in_batch` is given.
_CHUNKABLE: "weakref.WeakKeyDictionary[Any, dict[bool, bool]]" = weakref.WeakKeyDictionary()
_LABEL_CONVENTIONS: dict[type, str | None] = {}  # By model class, where the loss is not chunked.
# With one of these, only the model knows what its loss is.
_LOSS_INPUTS = ("shift_labels", "ignore_index", "logits_to_keep")


def chunk_tokens(device_type: str, vocabulary: int) -> int:
    slices = _GPU_LOGITS // vocabulary // CHUNK_TOKENS if device_type == "cuda" else 1
    return max(1, slices) * CHUNK_TOKENS


class Head(NamedTuple):
    """The output head as one loss computation calls it."""

    logits: Callable[[Tensor], Tensor]
    leaves: list[Tensor]  # Each trainable Parameter, or its downcast copy.

    @classmethod
    def of(cls, module: nn.Module, dtype: torch.dtype | None) -> "Head":
        """Cast a dense head to `dtype` once, where autocast would do so for each chunk."""
        dense = not module.frozen if isinstance(module, RotaryLinear) else type(module) is nn.Linear
        if dtype is None or not dense or module.weight.dtype == torch.float64:
            return cls(module, [p for p in module.parameters() if p.requires_grad])
        downcast = {
            name: parameter.detach().to(dtype).requires_grad_(parameter.requires_grad)
            for name, parameter in module.named_parameters()
        }
        logits = functools.partial(torch.func.functional_call, module, downcast)
        return cls(logits, [tensor for tensor in downcast.values() if tensor.requires_grad])


class ChunkedLoss(torch.autograd.Function):
    """Cross-entropy that takes each chunk's gradients in forward, while its logits exist."""

    @staticmethod
    def forward(
        ctx: Any, head: Head, size: int, targets: Tensor, hidden: Tensor, *trained: Tensor
    ) -> Tensor:
        ctx.grads = [torch.zeros_like(tensor) for tensor in (hidden, *trained)]
        chunks = (t.split(size) for t in (hidden.detach(), targets, ctx.grads[0]))
        total = hidden.new_zeros((), dtype=torch.float32)
        for rows, labels, grad_rows in zip(*chunks, strict=True):
            total += _add_gradients(head, rows, labels, (grad_rows, *ctx.grads[1:]))
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        if grads is None:
            raise RuntimeError("This loss has been through backward already. Compute it again.")
        return None, None, None, *(grad.mul_(factor) for grad in grads)


@functools.cache
def kernel_unavailable_reason(device: torch.device) -> str | None:
    """Return why the fused Triton cross-entropy cannot run on `device`, or None if it can."""
    reason = triton_unavailable_reason(device, (8, 0), named=False)
    return reason or self_check_failure(functools.partial(_compare_kernel, device), "torch")


def _add_gradients(head: Head, rows: Tensor, targets: Tensor, sums: Sequence[Tensor]) -> Tensor:
    """Add one chunk's gradients to `sums`, and return its summed loss."""
    rows = rows.detach().requires_grad_()
    with torch.enable_grad():
        logits = head.logits(rows)
    scores = logits.detach().contiguous()
    plain = scores.dtype == torch.float64 or kernel_unavailable_reason(scores.device)
    losses = (_plain_cross_entropy_ if plain else _fused_cross_entropy_)(scores, targets)
    grads = torch.autograd.grad(logits, (rows, *head.leaves), scores)
    for total, grad in zip(sums, grads, strict=True):
        total.add_(grad)
    return losses.sum()


def _plain_cross_entropy_(logits: Tensor, targets: Tensor) -> Tensor:
    """Return each row's loss, and overwrite `logits` with their gradient to save memory."""
    losses = []  # Autograd would hold three tensors of the logits' size.
    for part, labels in zip(*(t.split(CHUNK_TOKENS) for t in (logits, targets)), strict=True):
        scores, labels = part.float(), labels.unsqueeze(1)
        scores.sub_(scores.amax(1, keepdim=True))
        chosen, totals = scores.gather(1, labels), scores.exp_().sum(1, keepdim=True)
        scores.div_(totals).scatter_add_(1, labels, torch.full_like(chosen, -1))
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


@torch.no_grad()
def is_plain_cross_entropy(model: Any, with_num_items: bool = False) -> bool:
    """Return whether the model's loss is the cross-entropy of its head's output, and no more.

    The head's output is replaced twice. Large logits reveal soft caps and scales (Gemma 2, Cohere,
    Granite); logits with no cross-entropy reveal an added term (a router's balance loss). If
    `with_num_items`, the loss must also divide by `num_items_in_batch`, which some models ignore.
    """
    head = model.get_output_embeddings()
    if head is None or not hasattr(head, "out_features"):
        return False
    size, device = head.out_features, next(model.parameters()).device
    ids = torch.arange(1, 5, device=device).view(1, 4) % size
    large = 100 * torch.arange(4.0 * size, device=device).sin().view(1, 4, size)
    certain = 100 * F.one_hot(ids.roll(-1), size).float()
    count, more = (8, {"num_items_in_batch": 8}) if with_num_items else (3, {})
    for logits in (large, certain):
        with evaluating(model), _replace_forward(head, lambda _, out=logits: out.clone()):  # type: ignore[misc]
            result = _run_with_labels(model, ids, **more)
        expected = F.cross_entropy(logits[0, :-1], ids[0, 1:], reduction="sum") / count
        if result is None or not torch.equal(result.logits.float(), logits):
            return False
        if not torch.isclose(result.loss.float(), expected, rtol=1e-6, atol=1e-9):
            return False
    return True


@torch.no_grad()
def _probe_label_convention(model: Any) -> str | None:
    """Return which token a label is for, or None if the model has no loss for text alone.

    It is usually `next`. With `same`, as in BART-like decoders, the caller must shift the labels.
    """
    ids = torch.arange(1, 5, device=next(model.parameters()).device).view(1, 4)
    with evaluating(model):
        result = _run_with_labels(model, ids)
    if result is None:
        return None
    logits, loss = result.logits[0].float(), result.loss.float()
    following, same = F.cross_entropy(logits[:-1], ids[0, 1:]), F.cross_entropy(logits, ids[0])
    return "same" if 100 * (loss - same).abs() < (loss - following).abs() else "next"


def _run_with_labels(model: Any, ids: Tensor, **more: Any) -> Any:
    """Return the model's output, or None if it cannot compute a loss from these inputs."""
    try:
        result = model(input_ids=ids, labels=ids, use_cache=False, **more)
    except (RuntimeError, ValueError, TypeError) as error:
        if isinstance(error, InputError | UnavailableError) or oom_message(error):
            raise
        return None
    return None if result.loss is None else result


@contextmanager
def _replace_forward(module: nn.Module, forward: Callable[[Tensor], Tensor]) -> Iterator[None]:
    previous = vars(module).get("forward")  # Such as accelerate's hook.
    vars(module)["forward"] = forward
    try:
        yield
    finally:
        del vars(module)["forward"]
        if previous is not None:
            vars(module)["forward"] = previous


def next_token_loss(
    model: Any, input_ids: Tensor, labels: Tensor | None = None, **inputs: Any
) -> Tensor:
    """Compute `model(input_ids, labels=labels, **inputs).loss` without holding the full logits.

    For a Hugging Face causal language model, rotated or not. `labels` default to the inputs, and
    -100 carries no loss. A model whose loss is more than cross-entropy computes it itself.
    """
    if labels is None:
        mask = inputs.get("attention_mask")
        labels = input_ids if mask is None else input_ids.masked_fill(mask == 0, -100)
    inputs.pop("use_cache", None)
    items = inputs.get("num_items_in_batch")
    chunkable, with_num_items = _CHUNKABLE.setdefault(model, {}), items is not None
    if with_num_items not in chunkable:
        chunkable[with_num_items] = is_plain_cross_entropy(model, with_num_items)
    router_loss = inputs.get(
        "output_router_logits", getattr(model.config, "output_router_logits", False)
    )
    convention = "next" if chunkable[with_num_items] else _label_convention(model)
    if convention == "same":
        warnings.warn(
            f"{type(model).__name__} does not shift its labels. Give labels that are shifted by "
            "one, or it learns to repeat its input.",
            stacklevel=2,
        )
    special = router_loss or any(inputs.get(name) is not None for name in _LOSS_INPUTS)
    if convention and (special or not chunkable[with_num_items]):
        return model(input_ids=input_ids, labels=labels, use_cache=False, **inputs).loss
    shifted = F.pad(labels[:, 1:], (0, 1), value=-100).flatten()
    positions = (shifted != -100).nonzero().flatten()
    batch = Batch(input_ids, positions, shifted[positions], input_ids.numel(), inputs)
    total = NextTokenLoss(model, FP32, chunked=chunkable[with_num_items]).total(batch)
    if items is not None:
        return total / torch.as_tensor(items).to(total.device)
    # As in torch, the mean of no terms is NaN, and its gradient is 0.
    return total / len(positions) if len(positions) else total + torch.nan


class NextTokenLoss:
    """A causal language model's loss, as the `Loss` protocol describes it.

    The chunks are sized for the model's device, or for the device type that `sized_for` names.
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
                _label_convention(model)
        self.mark: Callable[[str], None] = lambda phase: None
        self.memo: Memo | None = None
        self._attention_notes: list[str] = []

    def total(self, batch: Batch) -> Tensor:
        """Return the loss summed over the batch's targets, ready for backward."""
        self.mark("forward")
        with self.autocast():
            dtype = compat.autocast_dtype(self._device)
        compute = self._chunked_total if self.chunked else self._model_total
        total = gathered(self.model, functools.partial(compute, batch), dtype)
        if batch.lengths and total.requires_grad:  # Checkpointing runs attention again there.
            total.register_hook(lambda _: compat.without_cudnn_attention_in_backward())
        return total

    def _chunked_total(self, batch: Batch) -> Tensor:
        hidden = self._head_input(batch)
        self.mark("logits")
        head = self._prepare_head()
        if not torch.is_grad_enabled():
            chunks = self._log_softmax(hidden, head.logits)
            scores = zip(chunks, batch.targets.split(CHUNK_TOKENS), strict=True)
            return torch.stack([F.nll_loss(*pair, reduction="sum") for pair in scores]).sum()
        trained = [parameter for parameter in self.head.parameters() if parameter.requires_grad]
        size = chunk_tokens(self._sized_for, self.head.out_features)
        return ChunkedLoss.apply(head, size, batch.targets, hidden, *trained)

    @torch.no_grad()
    def log_probabilities(self, batch: Batch) -> Iterator[Tensor]:
        """Yield log-probabilities for the positions that carry loss, `CHUNK_TOKENS` at a time."""
        if self.chunked:
            make = functools.partial(self._head_input, batch)
            hidden = self.memo(_batch_key(batch), make) if self.memo else make()
            yield from self._log_softmax(hidden, self._prepare_head().logits)
        else:
            forward, positions = self._prepare_forward(batch)
            yield from self._log_softmax(positions, forward().logits.flatten(0, 1).__getitem__)

    def scores(self, batch: Batch, reference: "NextTokenLoss | None" = None) -> BatchScores:
        """Return each sequence's summed loss, and with a `reference` the KL divergence from it."""
        moved, losses, divergences = batch.to(self._device), [], []
        references = reference.log_probabilities(moved) if reference else None
        chunks = zip(self.log_probabilities(moved), moved.targets.split(CHUNK_TOKENS), strict=True)
        for scores, targets in chunks:
            losses.append(-scores.gather(1, targets.unsqueeze(1)).squeeze(1))
            if references:
                exact = next(references)
                divergences.append(scores.neg_().add_(exact).mul_(exact.exp_()).sum().item())
        sequences, count = batch.label_positions // batch.ids.shape[1], len(batch.ids)
        sums = torch.zeros(count, dtype=torch.float64)
        sums.index_add_(0, sequences, torch.cat(losses).double().cpu())
        return BatchScores(sums.tolist(), sequences.bincount(minlength=count).tolist(), divergences)

    def notes(self) -> list[str]:
        if not self.chunked:
            return ["The model computes its own loss, on the full logits.", *self._attention_notes]
        reason = kernel_unavailable_reason(self._device) if self._device.type == "cuda" else None
        return [f"The loss is not fused: {reason}"] * bool(reason) + self._attention_notes

    def _log_softmax(self, rows: Tensor, logits: Callable[[Tensor], Tensor]) -> Iterator[Tensor]:
        return (logits(chunk).float().log_softmax(-1) for chunk in rows.split(CHUNK_TOKENS))

    def _prepare_head(self) -> Head:
        with self.autocast():
            head = Head.of(self.head, compat.autocast_dtype(self._device))

        def logits(hidden: Tensor) -> Tensor:
            with self.autocast():
                return head.logits(hidden)

        return Head(logits, head.leaves)

    def _prepare_forward(self, batch: Batch) -> tuple[Callable[..., Any], Tensor]:
        """Return a call of the model on `batch`, and the flat output positions that carry loss."""
        ids, positions, inputs = batch.ids, batch.label_positions, dict(batch.inputs or {})
        if batch.layout != "masked":
            from qrotary_bench.training.padding_free import (
                RowLayout,
                attention_notes,
                run_padding_free,
            )

            self._attention_notes = attention_notes(ids.device)
            lengths, fused = batch.lengths or (ids.shape[1],) * len(ids), batch.layout == "joined"
            rows = RowLayout.of(lengths, batch.limit, ids.device, fused, full=not batch.lengths)
            call = functools.partial(run_padding_free, self.model, ids, rows)
            positions = rows.pad_index.flatten().index_select(0, positions)
        else:
            if batch.lengths and batch.padding:
                real = torch.arange(ids.shape[1]) < torch.tensor(batch.lengths)[:, None]
                inputs["attention_mask"] = real.long().to(ids.device, non_blocking=True)
            call = functools.partial(self.model, input_ids=ids, use_cache=False, **inputs)

        def forward(**more: Any) -> Any:
            attention = compat.without_cudnn_attention if batch.lengths else nullcontext
            with self.autocast(), attention():
                return call(**more)

        return forward, positions

    def _model_total(self, batch: Batch) -> Tensor:
        forward, positions = self._prepare_forward(batch)
        shape = batch.ids.shape if batch.layout == "masked" else (1, batch.tokens)
        labels = torch.full(shape, -100, device=batch.ids.device)
        labels.view(-1)[positions + 1] = batch.targets
        with self.head.register_forward_pre_hook(lambda *_: self.mark("logits")):
            if _LABEL_CONVENTIONS.get(type(self.model), "next") != "next":
                logits = forward().logits.flatten(0, 1)[positions]
                return F.cross_entropy(logits.float(), batch.targets, reduction="sum")
            return forward(labels=labels).loss * len(batch.targets)

    def _head_input(self, batch: Batch) -> Tensor:
        """Run the model up to its head, and return its input at the positions that carry loss."""

        def stop(hidden: Tensor) -> Tensor:
            raise _HeadReached(hidden)

        forward, positions = self._prepare_forward(batch)
        try:
            with _replace_forward(self.head, stop):
                forward()
        except _HeadReached as reached:
            return reached.args[0].flatten(0, 1).index_select(0, positions)
        raise RuntimeError("The model never called its head.")


def _label_convention(model: Any) -> str | None:
    if type(model) not in _LABEL_CONVENTIONS:
        _LABEL_CONVENTIONS[type(model)] = _probe_label_convention(model)
    return _LABEL_CONVENTIONS[type(model)]


class _HeadReached(Exception):
    """Stops a forward at the head, and carries the head's input."""


def _batch_key(batch: Batch) -> str:
    values = [tensor.tolist() for tensor in (batch.ids, batch.label_positions)]
    return hashlib.sha256(repr(values).encode()).hexdigest()
