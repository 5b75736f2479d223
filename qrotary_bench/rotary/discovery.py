"""Inspecting the user's model: its blocks, embeddings and heads, and setups that cannot work."""

import collections
import contextlib
import difflib
import fnmatch
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from qrotary_bench.errors import InputError
from qrotary_bench.machine import compat
from qrotary_bench.rotary.linear import RotaryModule, linear_layout, original_module
from qrotary_bench.rotary.weights.masters import data_parallel_error
from qrotary_bench.rotary.weights.weight import Layout

NamedModules = dict[str, nn.Module]

_PARALLEL_WRAPPERS = {
    "DataParallel",
    "DistributedDataParallel",
    "FullyShardedDataParallel",
    "FSDPModule",
    "DeepSpeedEngine",
}


# As in PEFT, a tensor of experts also goes by the names of the layers that it was fused from.
_EXPERT_PROJECTIONS = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


def match_globs(option: str, globs: Sequence[str], names: Iterable[str]) -> set[str]:
    """Return the dotted names that a glob matches whole. Raise for a glob that matches none."""
    names, matched = list(names), set()
    for glob in globs:
        matches = {name for name in names if fnmatch.fnmatchcase(name, glob)}
        if not matches:
            ending = [name for name in names if name.endswith(f".{glob}")]
            nearest = [f"*.{glob}"] if ending else difflib.get_close_matches(glob, names, 1, 0.3)
            hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise InputError(f"{option}={glob!r} matches no whole dotted name in the model.{hint}")
        matched |= matches
    return matched


def match_adapter_targets(targets: Sequence[str], names: Sequence[str]) -> set[str]:
    """Return the matrices, of these names, that LoRA's `targets` choose. No target means all.

    A target is a glob of a matrix or of a module that holds it. As in PEFT, it may match only the
    end of a dotted name, and `all-linear` matches all.
    """
    chosen = set() if targets else set(names)
    for target in targets:
        glob = "*" if target == "all-linear" else f"*.{target}"
        matches = {name for name in names if fnmatch.filter(_target_names(name), glob)}
        if not matches:
            layers = dict.fromkeys(n.removesuffix(".weight").rpartition(".")[2] for n in names)
            raise InputError(
                f"adapter_targets={target!r} matches no layer that can take a LoRA adapter. "
                f"Those are the blocks' quantized layers: {', '.join(layers) or 'none'}."
            )
        chosen |= matches
    return chosen


def _target_names(name: str) -> list[str]:
    """Return what a target may call a matrix, each after a dot."""
    parent, _, last = name.rpartition(".")
    unfused = (f"{parent}.{each}" for each in _EXPERT_PROJECTIONS.get(last, ()))
    return [f".{path}" for path in (name, *parent_names(name), *unfused)]


def find_blocks(model: nn.Module, globs: Sequence[str] = ()) -> NamedModules:
    """Return the model's blocks, in order: what `globs` name, or else every stack's layers."""
    if globs := globs or vars(model).get("marked_blocks", ()):
        modules = {name: module for name, module in model.named_modules() if name}
        hits = match_globs("blocks", globs, modules)
        return {n: m for n, m in modules.items() if n in hits and hits.isdisjoint(parent_names(n))}
    stacks = list(_find_stacks(model, ""))
    if not stacks:
        raise InputError(
            f"Found no block to rotate in {type(model).__name__}: it has no list of repeated "
            "layers that hold matrices. Name them with blocks=, such as blocks='layer*'."
        )
    # A list of bare linears, or a far smaller stack, beside the main one is a head.
    stacks = [s for s in stacks if not all(map(_layout, s.values()))] or stacks
    sizes = [sum(p.numel() for m in stack.values() for p in m.parameters()) for stack in stacks]
    kept = [stack for stack, size in zip(stacks, sizes, strict=True) if size * 20 >= max(sizes)]
    blocks: dict[nn.Module, str] = {}
    for stack in kept:
        for name, module in stack.items():
            blocks.setdefault(module, name)
    return {name: module for module, name in blocks.items()}


def mark_blocks(model: nn.Module, globs: Sequence[str]) -> None:
    """Make `globs` the default of every later `find_blocks`. The attribute enters task digests."""
    vars(model)["marked_blocks"] = tuple(globs)


def find_vocabulary(model: nn.Module, outside: NamedModules) -> NamedModules:
    """Return the token embeddings and the language-model head, among the `outside` modules."""
    tables = [module for module in outside.values() if isinstance(module, nn.Embedding)]
    embedding = _call_getter(model, "get_input_embeddings")
    if not isinstance(embedding, nn.Embedding):
        embedding = max(tables, key=lambda table: table.weight.numel(), default=None)
    if embedding is None:
        return {}
    head, is_hf = _call_getter(model, "get_output_embeddings"), hasattr(model, "base_model_prefix")
    return {
        name: module
        for name, module in outside.items()
        if module is head
        or module._parameters.get("weight") is embedding.weight
        or (not is_hf and _linear_shape(module) == embedding.weight.shape)
    }


def find_task_heads(
    model: nn.Module, blocks: NamedModules, outside: NamedModules, vocabulary: NamedModules
) -> NamedModules:
    """Return the modules that make predictions from the blocks' output, except an LM head.

    A linear layer counts as an input projection instead if it is declared before the blocks and
    its output is as wide as they are. A language model's `base_model` holds no head.
    """
    order = {name: index for index, (name, _) in enumerate(model.named_modules())}
    first = next(iter(blocks))
    widths = {p.shape[-1] for p in blocks[first].parameters() if p.dim() == 2}
    body = {n for n, m in outside.items() if n in vocabulary or isinstance(m, nn.Embedding)}
    holds_body = {parent for name in (*blocks, *body) for parent in parent_names(name)}
    heads = {}
    if _call_getter(model, "get_output_embeddings") is not None and hasattr(model, "base_model"):
        inside = set() if model.base_model is model else set(model.base_model.modules())  # type: ignore[union-attr]
        body |= {name for name, module in outside.items() if module in inside}
    for name, module in outside.items():
        shape = _linear_shape(module)
        if shape is None or name in body:
            continue
        if order[name] < order[first] and shape[0] in widths:
            continue
        top = next(n for n in (*parent_names(name), name) if n not in holds_body)
        heads[top] = outside[top]
    return heads


def parent_names(name: str) -> list[str]:
    """Return the dotted names above `name`, outermost first, without the root."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(1, len(parts))]


def _find_stacks(module: nn.Module, prefix: str) -> Iterator[NamedModules]:
    """Yield each stack: the repeated layers of a `ModuleList`, `Sequential` or `ModuleDict`."""
    children = {f"{prefix}{n}": child for n, child in module._modules.items() if child is not None}
    layers = {name: child for name, child in children.items() if _holds_matrix(child)}
    if isinstance(module, nn.ModuleList):
        # A stage that only groups layers is not itself a block.
        stack = {n: m for n, m in layers.items() if not isinstance(m, nn.ModuleList)}
        stack = {n: m for n, m in stack.items() if not _layout(m)} or stack
    elif isinstance(module, nn.Sequential | nn.ModuleDict):
        counts = collections.Counter(map(_kind, layers.values()))
        stack = {name: layer for name, layer in layers.items() if counts[_kind(layer)] > 1}
    else:
        stack = {}
    if stack:
        yield stack
    for name, child in layers.items():
        if name not in stack:
            yield from _find_stacks(child, f"{name}.")


def _layout(module: nn.Module) -> Layout | None:
    # Our layers count as those that they replace, so a rotating model has the same blocks.
    return linear_layout(original_module(module))


def _holds_matrix(module: nn.Module) -> bool:
    return any(
        _layout(inner) or any(p.dim() == 3 for p in inner.parameters(recurse=False))
        for inner in module.modules()
        if not isinstance(inner, nn.modules.conv._ConvNd)
    )


def _kind(module: nn.Module) -> object:
    if type(module) is nn.Sequential or _layout(module):
        return type(module), *(parameter.shape for parameter in module.parameters())
    return type(module)


def _linear_shape(module: nn.Module) -> tuple[int, ...] | None:
    """Return (out, in) for a linear layer, and otherwise None."""
    layout = _layout(module)
    return tuple(layout.split(module.get_parameter("weight").data)[0].shape) if layout else None


def _call_getter(model: nn.Module, getter: str) -> nn.Module | None:
    with contextlib.suppress(AttributeError, NotImplementedError):
        return getattr(model, getter)()
    return None


def check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(
            f"rotate() takes an nn.Module, not {type(model).__name__}. To load a model by name, "
            "use load_rotary()."
        )
    for module in model.modules():
        if isinstance(module, RotaryModule):
            raise InputError("This model already rotates. Call unwrap() on its rotation first.")
        for cls in type(module).__mro__:
            if cls.__name__ in _PARALLEL_WRAPPERS:
                raise data_parallel_error(cls.__name__)
    for name, parameter in model.named_parameters():
        if parameter.is_meta or isinstance(parameter, nn.UninitializedParameter):
            raise InputError(f"{name} has no values yet. Load the weights, or use load_rotary().")


def check_not_replaced(model: nn.Module, trained: Mapping[str, nn.Parameter]) -> None:
    present = set(model.parameters())
    for name, parameter in trained.items():
        if parameter not in present:
            raise InputError(
                f"{name} was replaced after the rotation began, as resize_token_embeddings does, "
                "so it would never train. Resize or change the model first: load it with "
                "from_pretrained, change it, and then call rotate()."
            )


def before_forward(owner: nn.Module, args: Any) -> None:
    """Refuse DDP, and make transformers' checkpointing non-reentrant, which computes the same.

    This is a forward pre-hook on the model, and on each module that runs a stack of blocks.
    """
    if compat.is_compiling() or not torch.is_grad_enabled():
        return
    if DistributedDataParallel._get_active_ddp_module() is not None:
        raise data_parallel_error("DistributedDataParallel")
    holders = owner.modules() if vars(owner).get("_require_grads_hooks") else [owner]
    functions = [getattr(module, "_gradient_checkpointing_func", None) for module in holders]
    checkpoints = [
        each
        for each in functions
        if isinstance(each, functools.partial)
        and ("use_reentrant" in each.keywords or each.func.__name__.startswith("checkpoint"))
    ]
    for checkpoint in checkpoints:
        checkpoint.keywords["use_reentrant"] = False
    if checkpoints:
        drop_input_gradients(owner)


def drop_input_gradients(model: nn.Module) -> None:
    """Remove the hook by which transformers makes the embedding's output require a gradient.

    Only reentrant checkpointing needs it. With it, backward runs through every block, and a model
    that adds to that output in place raises an error.
    """
    for module in model.modules():
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__name__", "") == "make_inputs_require_grads":
                del module._forward_hooks[key]
