"""`compile_blocks`: `torch.compile` for each block, inside whatever checkpoints it."""

import functools
from typing import Any

import torch
from torch import nn

from qrotary_bench.errors import InputError, UnavailableError, one_line
from qrotary_bench.machine import compat
from qrotary_bench.rotary.discovery import find_blocks
from qrotary_bench.rotary.schedule import Globs, RotationSettings

# A block is frozen or active, its input needs a gradient or not, and its shape is fixed or not.
# At torch's limit of 8 a second kind of block would silently run uncompiled, and under a
# backend map every block may be a kind of its own.
_GRAPHS_PER_BLOCK, _LEAST_GRAPHS = 8, 64
_CACHES = ("cache", "past_key_values")


def compile_blocks(model: nn.Module, *, blocks: Globs = ()) -> None:
    """Compile each block of `model`, in place. It may rotate or not, now or later.

    Blocks of one kind share their graphs, and checkpointing stays outside them. Without gradients,
    as in evaluation and generation, they run uncompiled. `blocks` is as for `rotate`.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"compile_blocks() takes an nn.Module, not {type(model).__name__}.")
    if not compat.HAS_CUSTOM_OP:
        raise UnavailableError("Compiling needs torch 2.4 or newer. Upgrade it, or do not compile.")
    found = find_blocks(model, RotationSettings(blocks=blocks).blocks)
    fresh = {name: block for name, block in found.items() if not hasattr(block, "_stock_class")}
    for name, block in fresh.items():
        if "forward" in vars(block):
            raise InputError(
                f"{name} has a forward of its own, such as accelerate's device hooks set, which "
                "would run uncompiled. Load the model on one device, or do not compile."
            )
    for block in fresh.values():
        block.__class__ = _compiled_class(type(block))  # type: ignore[arg-type]
        vars(block)["_most_graphs"] = max(_LEAST_GRAPHS, _GRAPHS_PER_BLOCK * len(found))
    for owner in map(model.get_submodule, {".".join(name.split(".")[:-2]) for name in fresh}):
        if hasattr(getattr(owner, "config", None), "use_cache"):
            owner.register_forward_pre_hook(_without_cache, with_kwargs=True)


def uncompile_blocks(model: nn.Module) -> None:
    for block in model.modules():
        block.__class__ = getattr(type(block), "_stock_class", type(block))


def mark_varying(tensor: torch.Tensor, *dims: int) -> None:
    """The first graph that takes this tensor will serve any size of those dimensions."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


@functools.cache
def _compiled_class(stock: Any) -> Any:
    """transformers wraps the `forward` of each subclass in its checkpoint, and only the outermost
    wrapper acts. `block.compile()` has the checkpoint inside, where it stops the compiler."""

    # Dropout must draw what it draws uncompiled: a reentrant checkpoint's first forward has no
    # gradients, so only its second is compiled.
    @torch.compile(options={"fallback_random": True})
    def compiled(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return stock.forward(block, *args, **kwargs)

    @functools.wraps(stock.forward)
    def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if compat.is_compiling() or not torch.is_grad_enabled():
            return stock.forward(block, *args, **kwargs)
        _mark_lengths(*args, *kwargs.values())
        most, config = vars(block).get("_most_graphs", _LEAST_GRAPHS), torch._dynamo.config
        in_all = max(most, config.accumulated_recompile_limit)
        try:
            with config.patch(recompile_limit=most, accumulated_recompile_limit=in_all):
                return compiled(block, *args, **kwargs)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            cause = error.inner_exception
            lacking = type(cause).__name__ == "InvalidCxxCompiler"
            remedy = "Install a C++ compiler" if lacking else "Try another torch"
            raise UnavailableError(
                f"torch cannot compile {stock.__name__} here ({one_line(cause)}). "
                f"{remedy}, or do not compile."
            ) from error

    def reduce(block: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _blank, (stock,), block.__getstate__()

    # Under the stock name and module, by which transformers finds its layers.
    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": stock.__module__}
    return type(stock.__name__, (stock,), {**members, "_stock_class": stock})


def _mark_lengths(*inputs: Any) -> None:
    """Joined rows say their length, which saves compiling for the first batch's alone."""
    lengths = [value.varying_length for value in inputs if hasattr(value, "varying_length")]
    for value in inputs if lengths else ():
        for tensor in value if type(value) is tuple else [value]:
            if isinstance(tensor, torch.Tensor) and tensor.shape[1:2] == (lengths[0],):
                mark_varying(tensor, 1)


def _blank(stock: Any) -> nn.Module:
    return object.__new__(_compiled_class(stock))


def _without_cache(owner: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """A key-value cache is indexed by depth, so each block would get a graph of its own. Training
    has no use for one, so it is made only if asked for."""
    unasked = all(kwargs.get(name) is None for name in ("use_cache", *_CACHES))
    if unasked and len(args) < 2 and torch.is_grad_enabled():
        kwargs["use_cache"] = False
