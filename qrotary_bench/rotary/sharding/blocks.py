"""A sharded block: what it needs gathered, and putting that into its layers."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.backends.packed import Packed
from qrotary_bench.errors import InputError
from qrotary_bench.machine import compat
from qrotary_bench.rotary.linear import RotaryLinear, RotaryModule
from qrotary_bench.rotary.plan import Plan
from qrotary_bench.rotary.sharding.bundle import Bundle, Entry, TensorSpec
from qrotary_bench.rotary.weights.weight import RotaryWeight


class ShardedBlock:
    """`owners` has the matrices to gather. The caller keeps `specs` current for the frozen ones."""

    def __init__(
        self,
        module: nn.Module,
        owners: Mapping[RotaryWeight, int],
        specs: Mapping[RotaryWeight, list[list[TensorSpec]]],
    ) -> None:
        self.module, self._owners, self._specs = module, owners, specs
        self.following: ShardedBlock | None = None  # In its own stack.
        self._holders: dict[RotaryWeight, list[tuple[RotaryModule, str]]] = {}
        self._bundles: dict[tuple[torch.dtype | None, torch.dtype], Bundle] = {}
        self._is_filled = False
        for layer in (each for each in module.modules() if isinstance(each, RotaryModule)):
            spread = {name: weight for name, weight in layer._weights.items() if weight in owners}
            for name, weight in spread.items():
                self._holders.setdefault(weight, []).append((layer, name))
            if spread:
                first = next(iter(spread.values()))
                layer.register_forward_pre_hook(functools.partial(self._before_layer, first))

    @property
    def weights(self) -> list[RotaryWeight]:
        return list(self._holders)

    def bundle(self, autocast: torch.dtype | None) -> Bundle:
        key = autocast, self.weights[0].parameter.dtype
        if key not in self._bundles:
            self._bundles[key] = Bundle([self._entry(w, autocast) for w in self._holders])
        return self._bundles[key]

    def forget_bundles(self) -> None:
        self._bundles.clear()

    @contextlib.contextmanager
    def filled(self, bundle: Bundle, tensors: Sequence[list[Packed]]) -> Iterator[None]:
        """Make the layers compute with `tensors`, one list for each of the bundle's entries."""
        try:
            for entry, parts in zip(bundle.entries, tensors, strict=True):
                self._put(entry, parts)
            self._is_filled = True
            yield
        finally:
            self._is_filled = False
            for entry in bundle.entries:
                self._put(entry, [] if entry.frozen else [(entry.weight.parameter,)])

    def _put(self, entry: Entry, parts: list[Packed]) -> None:
        if not entry.frozen:
            for layer, name in self._holders[entry.weight]:
                layer._parameters[name] = parts[0][0]  # type: ignore[assignment]
        elif not entry.weight.is_local:
            entry.weight.set_packed(parts)

    def _entry(self, weight: RotaryWeight, autocast: torch.dtype | None) -> Entry:
        if weight.frozen:
            return Entry(weight, self._owners[weight], True, self._specs[weight])
        # Autocast would make that copy anyway, and every rank would keep it for backward.
        narrows = isinstance(self._holders[weight][0][0], RotaryLinear)
        dtype = weight.parameter.dtype
        if autocast and narrows and dtype != torch.float64:
            dtype = autocast
        spec = TensorSpec.of(torch.empty(weight.shape, dtype=dtype, device="meta"))
        return Entry(weight, self._owners[weight], False, [[spec]])

    def _before_layer(self, weight: RotaryWeight, layer: nn.Module, args: Any) -> None:
        if not self._is_filled:
            raise InputError(
                f"{weight.name} is used outside its block, and a sharded matrix is gathered only "
                "while its block runs. Call the block, or do not shard."
            )
        values: Tensor | None = layer._parameters.get("weight")
        narrowed = values is not None and values.dtype != weight.parameter.dtype
        if narrowed and not compat.autocast_dtype(weight.parameter.device):  # The model's choice.
            layer._parameters["weight"] = values.to(weight.parameter.dtype)  # type: ignore[union-attr, assignment]


def sharded_blocks(
    plan: Plan,
    owners: Mapping[RotaryWeight, int],
    specs: Mapping[RotaryWeight, list[list[TensorSpec]]],
) -> list[ShardedBlock]:
    """Return the blocks that have a matrix to gather, each linked to the next."""
    stacks = [(block.name.rpartition(".")[0], block.module) for block in plan.blocks]
    blocks = [(stack, ShardedBlock(module, owners, specs)) for stack, module in stacks if module]
    blocks = [(stack, block) for stack, block in blocks if block.weights]
    for (stack, block), (next_stack, following) in itertools.pairwise(blocks):
        block.following = following if stack == next_stack else None
    return [block for _, block in blocks]
