"""Trying a custom task on one batch before any run, and finding its blocks."""

import contextlib
import glob
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten

from qrotary_bench.errors import InputError
from qrotary_bench.rotary.discovery import find_blocks, mark_blocks
from qrotary_bench.rotary.weights.calibration import evaluating
from qrotary_bench.training.tasks.custom import Task
from qrotary_bench.training.tasks.custom.pickling import copy_with, serialize
from qrotary_bench.training.tasks.custom.task import (
    check_loss,
    check_metric,
    common_leading_sizes,
    seeded,
    user_code,
)


def ensure_blocks(model: nn.Module) -> None:
    """If a model has no stack of layers, as a plain MLP, make a block of each linear layer.

    The last one is left out, and taken for the head.
    """
    unused = {m.out_proj for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    linears = {n: m for n, m in model.named_modules() if n and isinstance(m, nn.Linear)}
    linears = {name: module for name, module in linears.items() if module not in unused}
    with contextlib.suppress(InputError):
        stack = list(find_blocks(model).values())
        bare = all(isinstance(block, nn.Linear) for block in stack)
        # Two layers of an MLP that happen to be alike are no stack.
        if not bare or 2 * _num_parameters(stack) >= _num_parameters(list(linears.values())):
            return
    if len(linears) < 2:
        raise InputError(
            f"Found no block to rotate in {type(model).__name__}: backends quantize linear layers. "
            "It needs two of those, or an nn.ModuleList of layers that hold some."
        )
    mark_blocks(model, [glob.escape(name) for name in linears][:-1])


def _num_parameters(modules: list[nn.Module]) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


class ProbeResult(NamedTuple):
    heads: list[str]  # The Parameters that come after the blocks, and take a gradient.
    positions: int  # How many vectors of a batch go through a block.
    doubtful_examples: bool  # Whether its tensors disagree on the number of examples.


def probe_task(task: Task, batch: Any) -> ProbeResult:
    """Run the loss and the metrics on one batch, to check them and to find the model's heads."""
    model, tensors = task.model, serialize(batch, "A batch")[1]
    blocks, device = list(find_blocks(model).values()), next(model.parameters()).device
    outputs: list[Any] = []
    positions: list[int] = [1]

    def call(what: str, function: Callable[[Any, Any], Any]) -> Any:
        fresh = copy_with(batch, tensors, lambda tensor: tensor.detach().to(device, copy=True))
        with seeded(0), user_code(f"The task's {what}"):
            return function(model, fresh)

    def record(block: nn.Module, args: Any, output: Any) -> None:
        results = [each for each in tree_flatten(output)[0] if isinstance(each, Tensor)]
        outputs.extend(each.grad_fn for each in results)
        positions.extend(each.shape[:-1].numel() for each in results[:1])

    with evaluating(model), contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(record))
        with torch.enable_grad():
            loss = check_loss(_without_activations(lambda: call("loss", task.loss)))
        hooks.close()
        after, before = _leaves([loss.grad_fn], outputs), _leaves(outputs)
        _check_gradients(loss, model, blocks)
        with torch.no_grad(), _hide_weights(blocks):
            _check_uses_whole_blocks("loss", call("loss", task.loss).item())
        for name, metric in (task.metrics or {}).items():
            what = f"metric {name!r}"
            with torch.no_grad():
                if math.isfinite(check_metric(name, call(what, metric))):
                    with _hide_weights(blocks):
                        _check_uses_whole_blocks(what, check_metric(name, call(what, metric)))
    # A language model's head is as large as its embedding, and --embeddings says what it does.
    vocabulary = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    owners = [*blocks, *filter(None, [vocabulary])]
    heads = after - before - {parameter for owner in owners for parameter in owner.parameters()}
    names = [name for name, parameter in model.named_parameters() if parameter in heads]
    return ProbeResult(names, max(positions), len(common_leading_sizes(tensors)) > 1)


def _without_activations(forward: Callable[[], Any]) -> Any:
    """Run `forward` for the shape of its graph, keeping no activations unless it reads them.

    A loss that differentiates within itself does, as the chunked loss and gradient penalties do.
    """
    reads: list[None] = []
    hooks: Any = lambda saved: None, reads.append
    try:
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            return forward()
    except Exception:
        if not reads:
            raise
    return forward()


def _leaves(starts: Iterable[Any], stops: Iterable[Any] = ()) -> set[Tensor]:
    """Return the tensors that backward from `starts` reaches without passing `stops`."""
    seen, pending, leaves = {None, *stops}, list(starts), set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
            leaves.update([node.variable] if hasattr(node, "variable") else [])
    return leaves


def _check_gradients(loss: Tensor, model: nn.Module, blocks: list[nn.Module]) -> None:
    reached = _leaves([loss.grad_fn])
    if not loss.isfinite():
        raise InputError(f"The task's loss is {loss.item()} on its first batch. Check both.")
    if reached.isdisjoint(parameter for block in blocks for parameter in block.parameters()):
        raise InputError(
            "The task's loss gives no gradient to the model's blocks. Compute it with the model "
            "that loss(model, batch) is given, without no_grad() or detach(), and leave some "
            "block's requires_grad on."
        )
    if any(isinstance(leaf, nn.Parameter) for leaf in reached - set(model.parameters())):
        raise InputError(
            "The task's loss takes gradients of Parameters that are not the model's, and nothing "
            "would train those. Make them part of the model, or call requires_grad_(False) on them."
        )


def _check_uses_whole_blocks(what: str, value: float) -> None:
    if not math.isfinite(value):
        raise InputError(
            f"The task's {what} uses a block's weights outside a call of that block, as a penalty "
            "over model.parameters() does. Frozen weights exist only quantized. Call each block "
            "whole, as block(x), and leave its weights and inner layers to it."
        )


@contextlib.contextmanager
def _hide_weights(blocks: list[nn.Module]) -> Iterator[None]:
    """Make a block's weights NaN except while it runs, as the export loss loads them only then."""
    values = {parameter: parameter.data for block in blocks for parameter in block.parameters()}

    def show(block: nn.Module, *_: Any) -> None:
        for parameter in block.parameters():
            parameter.data = values[parameter]

    def hide(block: nn.Module, *_: Any) -> None:
        for parameter in block.parameters():
            parameter.data = parameter.new_full((), torch.nan).expand(parameter.shape)

    with contextlib.ExitStack() as undo:
        for block in blocks:
            undo.callback(show, block)
            undo.enter_context(block.register_forward_pre_hook(show))
            undo.enter_context(block.register_forward_hook(hide))
            hide(block)
        yield
