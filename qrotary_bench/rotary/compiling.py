"""`compile_blocks`: `torch.compile` for each block, inside any gradient checkpointing.

Pickles and task digests of a compiled model name `_blank`, `_without_cache` and `_most_graphs`.
"""

import functools
from collections.abc import Callable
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
_GRAPHS_PER_BLOCK, _MIN_GRAPHS = 8, 64
_CACHES = ("cache", "past_key_values")


def compile_blocks(model: nn.Module, *, blocks: Globs = ()) -> None:
    """Apply `torch.compile` to each block of `model`, in place, whether it rotates or not.

    Call it before or after `rotate`. Unlike `block.compile()`, it works under transformers'
    gradient checkpointing. Blocks of one kind share their graphs, and run uncompiled when gradients
    are off, as in evaluation and generation. `blocks` are globs that name them, as for `rotate`.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"compile_blocks() takes an nn.Module, not {type(model).__name__}.")
    if not compat.HAS_CUSTOM_OP:
        raise UnavailableError("Compiling needs torch 2.4 or newer. Upgrade it, or do not compile.")
    named = find_blocks(model, RotationSettings(blocks=blocks).blocks)
    fresh = {name: block for name, block in named.items() if not hasattr(block, "_original_class")}
    for name, block in fresh.items():
        if "forward" in vars(block):
            raise InputError(
                f"{name} has had its forward replaced, as by accelerate's device hooks, so it "
                "would run uncompiled. Load the model on one device, or do not compile."
            )
    for block in fresh.values():
        block.__class__ = _compiled_class(type(block))  # type: ignore[arg-type]
        for module in (block, *block.children()):  # A tiled MLP has graphs of its own.
            vars(module)["_most_graphs"] = max(_MIN_GRAPHS, _GRAPHS_PER_BLOCK * len(named))
    for owner in map(model.get_submodule, {".".join(name.split(".")[:-2]) for name in fresh}):
        if hasattr(getattr(owner, "config", None), "use_cache"):
            owner.register_forward_pre_hook(_without_cache, with_kwargs=True)


def uncompile_blocks(model: nn.Module) -> None:
    for block in model.modules():
        block.__class__ = getattr(type(block), "_original_class", type(block))


def mark_dynamic(tensor: torch.Tensor, *dims: int) -> None:
    """Make the first graph that takes this tensor serve any size of those dimensions."""
    for dim in dims:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


@functools.cache
def _compiled_class(original: Any) -> Any:
    """Subclass a block's class with a compiled `forward`, so that checkpointing stays outside.

    transformers checkpoints each subclass's `forward`, and only the outermost wrapper acts.
    `block.compile()` has the checkpoint inside, where it stops the compiler.
    """
    forward = compiled_forward(original)
    return with_forward(original, forward, _compiled_class, _original_class=original)


def with_forward(
    original: Any, forward: Callable[..., Any], make_class: Callable[[Any], Any], **members: Any
) -> Any:
    """Subclass a module's class with another `forward`. Unpickling calls `make_class(original)`."""

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        maker = () if make_class is _compiled_class else (make_class,)
        return _blank, (original, *maker), module.__getstate__()

    # It keeps the original name and module, by which transformers finds its layers.
    members.update(forward=forward, __reduce_ex__=reduce, __module__=original.__module__)
    return type(original.__name__, (original,), members)


@functools.cache
def compiled_forward(original: Any) -> Callable[..., Any]:
    """Return the `forward` of a module's class, compiled for the calls that have gradients."""

    # Dropout must draw what it draws uncompiled: a reentrant checkpoint's first forward has no
    # gradients, so only its second is compiled.
    @torch.compile(options={"fallback_random": True})
    def compiled(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return original.forward(block, *args, **kwargs)

    @functools.wraps(original.forward)
    def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if compat.is_compiling() or not torch.is_grad_enabled():
            return original.forward(block, *args, **kwargs)
        _mark_lengths(*args, *kwargs.values())
        limit, config = vars(block).get("_most_graphs", _MIN_GRAPHS), torch._dynamo.config
        total_limit = max(limit, config.accumulated_recompile_limit)
        try:
            with config.patch(recompile_limit=limit, accumulated_recompile_limit=total_limit):
                return compiled(block, *args, **kwargs)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            cause = error.inner_exception
            no_compiler = type(cause).__name__ == "InvalidCxxCompiler"
            remedy = "Install a C++ compiler" if no_compiler else "Try another torch"
            raise UnavailableError(
                f"torch cannot compile {original.__name__} here ({one_line(cause)}). "
                f"{remedy}, or do not compile."
            ) from error

    return forward


def _mark_lengths(*inputs: Any) -> None:
    """Mark a padding-free batch's length as dynamic, so that no graph is compiled for just one."""
    lengths = [value.varying_length for value in inputs if hasattr(value, "varying_length")]
    for value in inputs if lengths else ():
        for tensor in value if type(value) is tuple else [value]:
            if isinstance(tensor, torch.Tensor) and tensor.shape[1:2] == (lengths[0],):
                mark_dynamic(tensor, 1)


def _blank(original: Any, make_class: Callable[[Any], Any] = _compiled_class) -> nn.Module:
    return object.__new__(make_class(original))


def _without_cache(owner: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """Turn the key-value cache off in training, unless the caller asks for one."""
    # The cache is indexed by depth, so each block would get a graph of its own.
    unasked = all(kwargs.get(name) is None for name in ("use_cache", *_CACHES))
    if unasked and len(args) < 2 and torch.is_grad_enabled():
        kwargs["use_cache"] = False
