"""A `RotaryModel` of which this rank owns a shard. Every rank must make the same calls."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.errors import InputError
from qrotary_bench.machine.distributed import Ranks, local_world_size
from qrotary_bench.rotary.model import RotaryModel, check_equal_settings
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.rotary.sharding import guards
from qrotary_bench.rotary.sharding.blocks import sharded_blocks
from qrotary_bench.rotary.sharding.bundle import Bundle, Entry, TensorSpec
from qrotary_bench.rotary.sharding.gathering import Gatherer
from qrotary_bench.rotary.sharding.in_flight import InFlight
from qrotary_bench.rotary.sharding.owners import Ownership, share_out
from qrotary_bench.rotary.sharding.reducing import Reducer, add_moments
from qrotary_bench.rotary.sharding.remote import RemoteWeight
from qrotary_bench.rotary.sharding.serving import Server
from qrotary_bench.rotary.weights.masters import MasterStore, WeightSource
from qrotary_bench.rotary.weights.weight import RotaryWeight

T = TypeVar("T")


class ShardedModel(RotaryModel):
    """Loads from a `WeightSource`. Unquantized tensors and LoRA adapters are on every rank."""

    def __init__(
        self,
        model: nn.Module,
        backends: BackendMap,
        settings: RotationSettings,
        ranks: Ranks,
        store: MasterStore | None = None,
    ) -> None:
        guards.check_shardable(model)
        self.ranks, self.owners = ranks, dict[RotaryWeight, int]()
        self.server, self._specs = Server(ranks, self.owners), dict[RotaryWeight, Any]()
        super().__init__(model, backends, settings, store)
        self.shard = [ranks.rank, ranks.world_size]
        mirrored = self._ownership.mirrored
        # The matrices that are gathered with their blocks, each with its owner.
        self.spread = {w: rank for w, rank in self.owners.items() if w.parameter not in mirrored}
        self.reducer = Reducer(ranks, self.spread, self._on_every_rank)
        check_equal_settings(self, ranks)

    def writer_rank(self, parameter: nn.Parameter) -> int:
        return self._ownership.owners.get(parameter, 0)

    def has_optimizer_state(self, parameter: nn.Parameter) -> bool:
        return self.has_values(parameter) or parameter in self._ownership.mirrored

    def install(
        self,
        active: Sequence[int],
        calibration: Iterable[Any] | None,
        source: WeightSource | None = None,
    ) -> None:
        super().install(active, calibration, source)
        guards.guard_methods(self.model)
        self.model.register_load_state_dict_post_hook(self._after_loading)
        self.server.attach(self.model)

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        self._gatherer.put_back()
        return super().trainable_parameters()

    def set_active(self, active: Sequence[int]) -> None:
        self._gatherer.reset()
        wanted = self._active_parameters(active)
        moving = [weight for p, weight in self.weights.items() if weight.frozen == (p in wanted)]
        add_moments([weight for weight in moving if not weight.frozen], self.owners, self.ranks)
        super().set_active(active)
        self._announce(moving)
        self._gatherer.watch(self._on_every_rank(wanted))

    def sync_after_load(self) -> None:
        super().sync_after_load()
        self._announce(list(self.owners))

    def restore(self) -> None:
        guards.refuse_whole("unwrap()")

    def buffer_for(self, bundle: Bundle) -> Tensor:
        device = bundle.entries[0].weight.parameter.device
        return torch.empty(bundle.nbytes, dtype=torch.uint8, device=device)

    def exchange(self, weights: Sequence[RotaryWeight]) -> dict[str, Any]:
        """All-gather each frozen weight's tensor specs and `survival`, by its name."""
        own = {
            weight.name: (
                [list(map(TensorSpec.of, part)) for part in weight.packed],
                weight.survival,
            )
            for weight in weights
            if weight.is_local
        }
        return self._from_all_ranks(own)

    def _on_every_rank(self, among: Iterable[nn.Parameter] | None = None) -> list[nn.Parameter]:
        """Return the replicated Parameters of `among`, by default of all that train."""
        among = self._trainable.values() if among is None else among
        return [p for p in among if self.weights.get(p) not in self.spread]

    def _run_on_all_ranks(self, work: Callable[[], T]) -> T:
        return self.ranks.run_on_all(work)

    def _after_loading(self, model: nn.Module, incompatible: Any) -> None:
        self.sync_after_load()

    def _from_all_ranks(self, own: dict[str, T]) -> dict[str, T]:
        return {k: v for each in self.ranks.all_gather_object(own) for k, v in each.items()}

    def _announce(self, weights: Sequence[RotaryWeight]) -> None:
        """Sync weights that their owners have changed. A plug-in's tensors may change in size."""
        self._gatherer.reset()
        told = self.exchange([weight for weight in weights if weight.frozen])
        for weight in weights:
            if weight.frozen:
                self._specs[weight], weight.survival = told[weight.name]
            if weight not in self.spread:
                self._mirror(weight)

    def _mirror(self, weight: RotaryWeight) -> None:
        owner = self.owners[weight]
        if not weight.frozen:
            self.ranks.start_broadcasts({owner: weight.parameter.detach()})()
            return
        bundle = Bundle([Entry(weight, owner, True, self._specs[weight])])
        buffer = self.buffer_for(bundle)
        bundle.start_filling(buffer, self.ranks)()
        weight.set_packed(*bundle.views(buffer))

    def _build_wrappers(self) -> Any:
        self._ownership: Ownership = share_out(self.plan, self.ranks.world_size)
        return super()._build_wrappers()

    def _new_weight(self, name: str, parameter: nn.Parameter, *args: Any, **options: Any) -> Any:
        if self.writer_rank(parameter) == self.ranks.rank:
            weight = RotaryWeight(name, parameter, *args, **options)
        else:
            options.update(mirrored=parameter in self._ownership.mirrored, server=self.server)
            weight = RemoteWeight(name, parameter, *args, **options)
        self.owners[weight] = self.writer_rank(parameter)
        return weight

    def _master_bytes(self, lossy: Sequence[nn.Parameter]) -> int:
        # The ranks of one machine share its disk.
        together = min(self.ranks.world_size, local_world_size())
        return super()._master_bytes(lossy) * together // self.ranks.world_size

    def _mount(self) -> None:
        super()._mount()
        blocks = sharded_blocks(self.plan, self.spread, self._specs)
        self._gatherer = Gatherer(blocks, InFlight(self.ranks, self.buffer_for), self.reducer)

    def _load_weights(self, source: WeightSource) -> None:
        self._run_on_all_ranks(functools.partial(super()._load_weights, source))
        self._announce(list(self.owners))

    @contextlib.contextmanager
    def _temporarily_active(self, block: nn.Module) -> Iterator[None]:
        weights = [self.weights[p] for p in block.parameters() if p in self.weights]
        with super()._temporarily_active(block):
            self._announce(weights)
            yield
            add_moments(weights, self.owners, self.ranks)
        self._announce(weights)

    def _calibration_batches(self, calibration: Iterable[Any] | None) -> list[Any]:
        batches = super()._calibration_batches(calibration)
        if self.ranks.mismatched_keys({"batches": len(batches)}):
            raise InputError("Give every rank the same number of calibration batches.")
        return batches


def rotary_model(
    model: nn.Module, backends: BackendMap, settings: RotationSettings, over: Ranks | None
) -> RotaryModel:
    """Build a `RotaryModel`, sharded `over` those ranks if there are several."""
    if over is None or over.world_size == 1:
        return RotaryModel(model, backends, settings)
    return ShardedModel(model, backends, settings, over)
