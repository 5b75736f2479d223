"""Running the model's blocks inside FSDP2's units, and handing their layers what was gathered.

A block's matrices are gathered for its forward and again for its backward. The other Parameters
that train are small or in constant use, so they are *resident*: gathered once for both. At all
other times the model holds the DTensors, which are what an optimizer and `zero_grad` must find.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qrotary_bench.errors import InputError
from qrotary_bench.machine import compat
from qrotary_bench.machine.distributed import is_sharded
from qrotary_bench.rotary.linear import RotaryLinear
from qrotary_bench.rotary.plan import Block
from qrotary_bench.rotary.sharding.codes import unflatten
from qrotary_bench.rotary.sharding.mesh import Mesh
from qrotary_bench.rotary.sharding.units import make_root, make_unit
from qrotary_bench.rotary.weights import gradients


class Engine:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh, self.on_demand = mesh, False  # See `finish`.
        self.scalars: set[Tensor] = set()  # Their DTensors have one row.
        self._blocks: dict[tuple[Any, ...], list[Any]] = {}  # The units, by streamed weights.
        self._root: Any = None
        self.num_updates = 0  # Most optimizers change a DTensor without raising its version.
        self._running: object = None  # Stands for the forward or backward in progress.
        self._used: set[Any] | None = None  # What has had a gradient since `finish`.

    def wrap(self, model: nn.Module, weights: Mapping[Any, Any], blocks: Sequence[Block]) -> None:
        """Route through the engine each call of a block, and of whatever else holds a DTensor."""
        self._model, self._weights, self._holders = model, weights, _holders(model)
        callers = {model, *(module for each in self._holders.values() for module, _ in each)}
        streamed = {p: weight for p, weight in self._weights.items() if weight.streams}
        for name, module in ((block.name, block.module) for block in blocks if block.module):
            own = tuple(streamed[p] for p in module.parameters() if p in streamed)
            self._blocks[own] = []
            _wrap(module, self._call_block, own)
            callers -= set(module.modules())
            callers.add(model.get_submodule(".".join(name.split(".")[:-2])))
        for module in callers:
            _wrap(module, self.call)
        for parameter, weight in streamed.items():
            for layer, name in self._holders[parameter]:
                layer.register_forward_pre_hook(functools.partial(_check_layer, weight, name))

    def call(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        autocast = compat.autocast_dtype(self._mesh.ranks.device)
        return self.gathered(functools.partial(work, *args, **kwargs), autocast)

    def gathered(self, work: Callable[[], Any], autocast: torch.dtype | None) -> Any:
        """Do `work` as one forward of FSDP2's root, with the resident Parameters in the layers."""
        if self._running:
            return work()
        results = []
        try:
            self._prepare(autocast)
            self._root(lambda: results.append(work()))
        except BaseException:  # FSDP2's state does not survive an error.
            self.discard()
            raise
        self._put_back()
        for tensor in _tracked(results):
            tensor.register_hook(lambda _: self._begin_backward())
        return results.pop()

    def finish(self) -> None:
        """Reduce the resident gradients. It follows each backward, unless that is `on_demand`.

        A loop that asks for that scales its own losses, so it gets the sums over the ranks.
        """
        for unit in self._root.resident:
            if any(whole.grad is not None for whole in unit):
                unit.reduce_now(keep_syncing=not self.on_demand)
        active = [parameter for parameter in self._holders if parameter.requires_grad]
        counts = self._mesh.ranks.all_reduce_sum(*(p in (self._used or ()) for p in active))
        for parameter, count in zip(active, counts, strict=True):
            if not count:  # So that the optimizer skips it, as in one process.
                gradients.drop_gradient(parameter)
        self._used = None

    def discard(self) -> None:
        """Throw the units away. The next forward builds new ones."""
        if self._root is not None:
            self._put_back()
            for unit in (*self._root.resident, *self._root.streamed):
                unit.release()
            self._blocks, self._root, self._used = {own: [] for own in self._blocks}, None, None

    def _prepare(self, autocast: torch.dtype | None) -> None:
        def key() -> Any:
            return autocast, [parameter.requires_grad for parameter in self._holders]

        inference = torch.is_inference_mode_enabled()  # Buffers made in that mode cannot train.
        if self._root is None or self._root.key != key() or self._root.inference > inference:
            self.discard()
            self._holders = _holders(self._model)  # Adapters may have come or gone.
            with torch.inference_mode(False):
                self._build(autocast)
            self._root.key, self._root.inference = key(), inference
        for unit in self._root.resident:
            may_change = unit.shards[0].requires_grad or not self.on_demand
            if may_change and self._used is None:  # Not between micro-batches.
                unit.reshard()
            unit.unshard()
        self._put_resident()

    def _build(self, autocast: torch.dtype | None) -> None:
        make = functools.partial(make_unit, mesh=self._mesh, sums=self.on_demand)
        for own in self._blocks:
            kinds = collections.defaultdict(list)
            for weight in own:
                shard = weight.codes.flat if weight.frozen else weight.parameter
                # Autocast would make that copy anyway, and every rank would keep it for backward.
                is_linear = isinstance(self._holders[weight.parameter][0][0], RotaryLinear)
                narrows = is_linear and shard.dtype == torch.float32
                kinds[shard.dtype, autocast if narrows else None].append(shard)
            self._blocks[own] = [make(shards, dtype=dtype) for (_, dtype), shards in kinds.items()]
        groups = collections.defaultdict(list)
        for parameter in self._holders:
            weight = self._weights.get(parameter)
            if weight is None or not (weight.streams or weight.frozen):
                groups[parameter.dtype, parameter.requires_grad].append(parameter)
        resident = [make(shards, stays=True) for shards in groups.values()]
        self._root = make_root(
            resident, [u for us in self._blocks.values() for u in us], self._mesh
        )

    def _put(self, parameter: Tensor, values: Any) -> None:
        for module, name in self._holders[parameter]:
            module._parameters[name] = values

    def _put_resident(self) -> None:
        self._running = object()
        for weight in self._weights.values():
            self._put(weight.parameter, weight.placeholder)
        for shard, whole in self._wholes(self._root.resident).items():
            with torch.enable_grad():
                self._put(shard, whole.view(()) if shard in self.scalars else whole)

    def _put_block(self, own: Sequence[Any], values: Sequence[Any] | None = None) -> None:
        for index, weight in enumerate(own):
            weight.is_gathered = values is not None
            if weight.frozen:
                weight.packed = values[index] if values else []
            else:
                self._put(weight.parameter, values[index] if values else weight.placeholder)

    def _put_back(self) -> None:
        for own in self._blocks:
            self._put_block(own)
        for parameter in self._holders:
            self._put(parameter, parameter)
        self._running = None

    def _wholes(self, units: Iterable[Any]) -> dict[Any, Any]:
        """Return the gathered tensor of each shard, with a hook that notes its gradient."""
        found = {s: whole for unit in units for s, whole in zip(unit.shards, unit, strict=True)}
        for shard, whole in found.items():
            if whole.requires_grad and not whole._backward_hooks:
                weak = weakref.ref(self), weakref.ref(shard), weakref.ref(whole)
                whole.register_hook(functools.partial(_on_gradient, *weak))
        return found

    def _call_block(self, own: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def work(*args: Any, **kwargs: Any) -> Any:
            wholes, versions = self._wholes(units := self._blocks[own]), self._versions(own)
            values = [  # The views stay valid: FSDP2 frees and refills their storage.
                unflatten(wholes[w.codes.flat], w.codes.layout) if w.frozen else wholes[w.parameter]
                for w in own
            ]
            for unit in units[-1:]:  # Backward ends at a block whose input needs no gradient.
                unit.set_modules_to_backward_prefetch([] if _tracked(args, kwargs) else [unit])
            self._put_block(own, values)
            output = call(*args, **kwargs)
            if not compat.in_backward():
                self._put_block(own)
            if any(tensor._is_view() for tensor in _tracked(output)):
                # Changing a view in place would drop its hooks, and FSDP2's.
                output = tree_map_only(Tensor, lambda t: t.clone() if t.grad_fn else t, output)
            for tensor in _tracked(output):
                tensor.register_hook(functools.partial(self._reach, own, units, values, versions))
            return output

        def through_units(*args: Any, **kwargs: Any) -> Any:
            first, *rest = *self._blocks[own], work  # Each unit calls its first argument.
            return first(*rest, *args, **kwargs)

        return self.call(through_units, *args, **kwargs)

    def _reach(self, own: Any, units: Any, values: Any, versions: Any, grad: Tensor) -> None:
        """Refill a block's layers as backward reaches it, for checkpointing's second forward."""
        if units is not self._blocks[own] or versions != self._versions(own):
            raise InputError(
                "The weights or the autocast dtype changed between this loss and its backward. "
                "Step the optimizer, rotate or change the dtype after the last backward."
            )
        self._begin_backward()
        self._put_block(own, values)
        _stand_in_for_gradients(value for value in values if isinstance(value, Tensor))

    def _versions(self, own: Sequence[Any]) -> list[int]:
        return [self.num_updates, *(weight.parameter._version for weight in own)]

    def _begin_backward(self) -> None:
        if self._running or self._root is None:
            return
        if self._used is None:
            self._used = set(filter(gradients.has_gradient, self._holders))
        self._put_resident()
        _stand_in_for_gradients(whole for unit in self._root.resident for whole in unit)
        # If backward fails, autograd drops the callback without calling it.
        weakref.finalize(end := functools.partial(self._end_backward), self._fail, self._running)
        compat.after_backward(end)

    def _end_backward(self) -> None:
        self._put_back()
        if not self.on_demand:  # After FSDP2's own callback.
            compat.after_backward(self.finish)

    def _fail(self, running: object) -> None:
        if running is self._running:
            self.discard()

    def __getstate__(self) -> dict[str, Any]:
        self.discard()  # FSDP2's modules cannot be copied.
        return vars(self)


def _wrap(module: nn.Module, wrapper: Callable[..., Any], *arguments: Any) -> None:
    """Wrap the module's call. Hooks could not clean up after Ctrl-C."""
    vars(module)["_call_impl"] = functools.partial(wrapper, *arguments, module._call_impl)


def _holders(model: nn.Module) -> dict[Any, list[tuple[nn.Module, str]]]:
    found = collections.defaultdict(list)
    for module in model.modules():
        for name in (name for name, value in module._parameters.items() if is_sharded(value)):
            found[module._parameters[name]].append((module, name))
    return dict(found)


def _tracked(*trees: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor) and leaf.grad_fn]


def _stand_in_for_gradients(wholes: Iterable[Tensor]) -> None:
    """All ranks must reduce the same tensors, whichever their tokens reach. These take no room."""
    for whole in wholes:
        if whole.requires_grad and whole.grad is None:
            whole.grad = whole.new_zeros(()).expand(whole.shape)


def _on_gradient(engine: Any, shard: Any, whole: Any, grad: Tensor | None) -> None:
    engine()._begin_backward()  # A resident Parameter may be reached before any block is.
    if grad is not None and engine()._used is not None:
        engine()._used.add(shard())
        if whole().grad is not None and not any(whole().grad.stride()):
            whole().grad = None


def _check_layer(weight: Any, name: str, layer: nn.Module, args: Any) -> None:
    if not weight.is_gathered:
        raise InputError(
            f"{weight.name} is used outside its block, and a sharded matrix is gathered only "
            "while its block runs. Call the block, or do not shard."
        )
    values: Any = layer._parameters[name]
    narrowed = not weight.frozen and values.dtype != weight.parameter.dtype
    if narrowed and not compat.autocast_dtype(values.device):  # The model has turned autocast off.
        layer._parameters[name] = values.to(weight.parameter.dtype)
