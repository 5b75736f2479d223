"""Running a block's MLP and norms on a tile of tokens at a time, when a batch has many.

Each tile is checkpointed, so only one tile's intermediate values exist at once. Inside a block's
own checkpoint that costs no extra forward: the block's second forward stops at its last saved
tensor, which is the MLP's input. Only a norm after the MLP, as in Gemma 2, makes it go on.
"""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import checkpoint

from qrotary_bench.machine import compat
from qrotary_bench.rotary.compiling import compiled_forward, mark_dynamic, with_forward
from qrotary_bench.rotary.discovery import find_blocks
from qrotary_bench.rotary.linear import linear_layout, plain_layout

# A tile is also the most tokens that run whole, so that memory never falls as a batch grows. It
# has this many values of the widest layer: enough to hide the launches and the dequantizing.
_TILE_VALUES = {"cuda": 2**27, "cpu": 2**24}
# Under offloading, one block's working memory is all that is left, so a tile shrinks to this.
_SMALL_TILE_TOKENS = {"cuda": 4096, "cpu": 512}
_NORM_FACTOR = 2  # A norm's values are narrower than an MLP's, so its tile is longer.
# Past this length, attention that needs a mask or a matrix of scores takes its queries in tiles.
LONG_ROW_TOKENS = 1024


def tile_tokens(model: nn.Module, device_type: str, small: bool) -> int:
    """Return the number of tokens in a tile of the model's MLPs."""
    kind = "cuda" if device_type == "cuda" else "cpu"
    layers = (layer for block in find_blocks(model).values() for layer in _linear_layers(block))
    widest = max((max(_features(layer) or ()) for layer in layers), default=1)
    fitting = 1 << (max(1, _TILE_VALUES[kind] // widest).bit_length() - 1)
    return _SMALL_TILE_TOKENS[kind] if small else max(_SMALL_TILE_TOKENS[kind], fitting)


def tile_blocks(model: nn.Module, device_type: str, small: bool) -> None:
    """Tile each child of a block that treats every token by itself. Experts are left whole."""
    blocks = find_blocks(model).values() if compat.HAS_SAVED_TENSOR_HOOKS else ()
    size = tile_tokens(model, device_type, small)
    verdicts: dict[object, bool] = {}  # The blocks repeat, so each kind of child is probed once.
    for child in (child for block in blocks for child in block.children()):
        kind = tuple((type(m), _features(m), _has_hooks(m)) for m in child.modules())
        if kind not in verdicts:
            verdicts[kind] = _is_tokenwise(child)
        layers = _linear_layers(child)
        if verdicts[kind] and all(map(_computes_by_token, layers)):
            child.__class__ = _tiled_class(_untiled_class(child))
            vars(child).update(
                _tile_tokens=size if layers else size * _NORM_FACTOR,
                _is_mlp=bool(layers),
            )


def _untiled_class(module: nn.Module) -> Any:
    return getattr(type(module), "_untiled_class", type(module))


@functools.cache
def _tiled_class(original: Any) -> Any:
    @functools.wraps(original.forward)
    def forward(module: Any, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if len(args) == 1 and not kwargs else None
        long = isinstance(x, Tensor) and x.dim() == 3
        long = long and x.shape[0] * x.shape[1] > module._tile_tokens
        if not long:
            return original.forward(module, *args, **kwargs)
        if not compat.is_compiling():
            return _run_tiles(functools.partial(original.forward, module), x, module._tile_tokens)
        if not module._is_mlp:  # The compiler fuses a norm, which leaves nothing to tile.
            return original.forward(module, x)
        return _run_compiled_tiles(module, x)

    return with_forward(original, forward, _tiled_class, _untiled_class=original)


def _compiled_tiles(module: Any, x: Tensor) -> Tensor:
    """Run the loop outside the block's graph, and each tile through one graph of its own."""

    def run(tile: Tensor) -> Tensor:
        mark_dynamic(tile, 1)
        return compiled_forward(module._untiled_class)(module, tile)

    return _run_tiles(run, x, module._tile_tokens)


_run_compiled_tiles = torch._disable_dynamo(_compiled_tiles)


def _run_tiles(function: Callable[[Tensor], Tensor], x: Tensor, size: int) -> Tensor:
    tiles = x.reshape(1, -1, x.shape[-1]).split(size, dim=1)
    outputs = _checkpoint_each(function, tiles) if torch.is_grad_enabled() else map(function, tiles)
    return torch.cat(list(outputs), dim=1).view(*x.shape[:-1], -1)


def _checkpoint_each(
    function: Callable[[Tensor], Tensor], tiles: Sequence[Tensor]
) -> Iterator[Tensor]:
    """Save all the tiles before any is computed, so that a second forward can stop there."""
    pack, unpack = compat.saved_tensor_hooks() or (Tensor.detach, Tensor.detach)
    packed = {id(tile): pack(tile) for tile in tiles}

    def run(tile: Tensor) -> Tensor:
        # With one cast of a weight for all tiles, its gradients would be summed in 16 bits.
        with compat.without_autocast_cache():
            return function(tile)

    def pack_tile(tensor: Tensor) -> Any:  # Some releases of torch save an empty tensor too.
        return [packed.pop(id(tensor))] if id(tensor) in packed else tensor.detach()

    def unpack_tile(saved: Any) -> Tensor:
        return unpack(saved[0]) if isinstance(saved, list) else saved

    for tile in tiles:
        with torch.autograd.graph.saved_tensors_hooks(pack_tile, unpack_tile):
            output = checkpoint(run, tile, use_reentrant=False)
        yield output


def _features(module: Any) -> tuple[int, int] | None:
    """Return the inputs and outputs of a linear layer, or of a wrapper of one such as PEFT's."""
    if hasattr(module, "in_features") and hasattr(module, "out_features"):
        return module.in_features, module.out_features
    layout = linear_layout(module)
    return (module.weight.shape[0], module.weight.shape[1]) if layout else None


def _linear_layers(module: nn.Module) -> list[nn.Module]:
    if _features(module):
        return [module]
    return [layer for child in module.children() for layer in _linear_layers(child)]


def _computes_by_token(layer: nn.Module) -> bool:
    """Return whether a linear layer takes nothing, such as a scale, from all tokens together."""
    if hasattr(layer, "computes_by_token"):
        return bool(layer.computes_by_token)
    holders = (m for m in layer.modules() if any(p.dim() > 1 for p in m.parameters(False)))
    return all(type(m).__name__ == "Linear4bit" or plain_layout(m) for m in holders)


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def _is_tokenwise(module: nn.Module) -> bool:
    """Return whether a module gives the same for a batch as for its tokens one at a time.

    The probe runs on a copy whose linear layers are cheap stand-ins, so it needs no weights.
    """
    layers, parameters = _linear_layers(module), list(module.parameters())
    if _features(module) or not parameters or any(map(_has_hooks, module.modules())):
        return False
    with _disable_current_modes(), torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            torch.default_generator.manual_seed(0)
            width = shape[0] if layers and (shape := _features(layers[0])) else len(parameters[0])
            x, probe = torch.randn(2, 3, width, device="cpu"), _without_weights(module)
            with compat.without_autocast():
                whole = probe.forward(x.clone())
                parts = [probe.forward(token.clone()) for token in x.view(6, 1, 1, width)]
            error = (torch.cat(parts).view(2, 3, -1) - whole).norm() / whole.norm()
        except Exception:  # It takes other inputs, or gives more than one tensor.
            return False
    return bool(error < 1e-4)


def _without_weights(module: nn.Module) -> nn.Module:
    if shape := _features(module):
        return _StandIn(*shape)
    if isinstance(module, nn.Dropout):
        return nn.Identity()
    if module._buffers or any(p.dim() > 1 for p in module.parameters(recurse=False)):
        raise NotImplementedError("It has state, or a matrix that is not in a linear layer.")
    probe = object.__new__(_untiled_class(module))
    vars(probe).update(copy.copy(vars(module)), training=True)
    probe._modules = {n: m and _without_weights(m) for n, m in module._modules.items()}
    probe._parameters = {
        name: None if p is None else nn.Parameter(torch.rand(p.shape, device="cpu") + 0.5)
        for name, p in module._parameters.items()
    }
    return probe


class _StandIn(nn.Module):
    """A linear map of rank 8."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self._down = torch.randn(inputs, 8, device="cpu") * inputs**-0.5
        self.weight = torch.randn(outputs, 8, device="cpu") / 3  # Some models read its dtype.

    def forward(self, x: Tensor) -> Tensor:
        return x @ self._down @ self.weight.t()
