"""A `RotaryModel` whose Parameters are DTensors. Every rank must make the same calls.

`weight.py` freezes and activates a sharded matrix, `units.py` hands the shards to FSDP2, and
`engine.py` runs the blocks in those units.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.errors import InputError
from qrotary_bench.machine.distributed import LostRankError, Ranks, is_sharded, local
from qrotary_bench.rotary.model import RotaryModel, check_equal_settings
from qrotary_bench.rotary.plan import Plan
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.rotary.sharding.engine import Engine
from qrotary_bench.rotary.sharding.layout import check_shardable, default_shard_size, streamed
from qrotary_bench.rotary.sharding.mesh import Mesh, with_rows
from qrotary_bench.rotary.sharding.optimizers import prepare_step
from qrotary_bench.rotary.sharding.weight import ShardedWeight
from qrotary_bench.rotary.weights.masters import WeightSource

T = TypeVar("T")


class ShardedModel(RotaryModel):
    """Loads from a `WeightSource`. An unquantized Parameter that never trains stays whole."""

    with_whole_moments: frozenset[nn.Parameter] = frozenset()
    before_step = prepare_step

    def __init__(
        self,
        model: nn.Module,
        backends: BackendMap,
        settings: RotationSettings,
        ranks: Ranks,
        size: int | None = None,
    ) -> None:
        check_shardable(model, ranks.world_size, size)
        self.ranks, self._size, self._is_asking = ranks, size, False
        self.shard = [ranks.rank, ranks.world_size]
        super().__init__(model, backends, settings)
        for adapter in self.adapters.by_parameter.values():
            self._distribute(adapter, set(adapter.parameters()))
        check_equal_settings(self, ranks)

    def install(
        self,
        active: Sequence[int],
        calibration: Iterable[Any] | None,
        source: WeightSource | None = None,
    ) -> None:
        super().install(active, calibration, source)
        model: Any = self.model
        self.engine.discard()  # Calibration ran without the adapters.
        vars(model)["_sharded"] = self
        model.register_load_state_dict_pre_hook(self._before_loading)
        for module in model.modules():
            module._apply = functools.partial(_refuse_conversion, module)
            if hasattr(module, "save_pretrained"):
                module.save_pretrained = functools.partial(_refuse_whole, "save_pretrained")
        if hasattr(model, "generate"):  # A rank that has finished must go on serving its shard.
            model.generate = functools.partial(type(model).generate, model, synced_gpus=True)

    def restore(self) -> None:
        _refuse_whole("unwrap()")

    def exact(self, parameter: nn.Parameter) -> Tensor:
        is_dense = is_sharded(parameter) and parameter not in self.weights
        return self.mesh.whole(parameter) if is_dense else super().exact(parameter)

    def own_values(self, parameter: nn.Parameter) -> Tensor | None:
        weight: Any = self.weights.get(parameter)
        return weight.rows() if weight else self.own_part(parameter, parameter.detach())

    def own_part(self, parameter: nn.Parameter, values: Tensor, wrap: bool = False) -> Tensor:
        rows = local(values) if is_sharded(values) else self.mesh.rows(values)
        return with_rows(parameter, rows.to(parameter.device, copy=True)) if wrap else rows

    def assign(self, parameter: nn.Parameter, values: Tensor) -> None:
        self.engine.discard()
        if is_sharded(parameter) and parameter not in self.weights:
            values = self.own_part(parameter, values, wrap=True)
        super().assign(parameter, values)

    def at_first_rank(self, work: Callable[[], T]) -> T | None:
        """Run `work` on rank 0, while the others join in gathering each matrix that it reads.

        So evaluating and exporting are the code of one process, and no rank holds the whole model.
        """
        serve = functools.partial(self._asking, work) if self.ranks.rank == 0 else self._answering
        return self.engine.call(self.ranks.run_on_all, serve)

    def _answering(self) -> None:
        weights = {weight.name: weight for weight in self.weights.values()}
        while request := self.ranks.all_gather_object(None)[0]:
            with contextlib.suppress(InputError):  # Rank 0 reports it.
                getattr(weights[request[0]], request[1])()

    def ask_others(self, name: str, method: str) -> None:
        if self._is_asking:
            self.ranks.all_gather_object((name, method))

    def run_on_all(self, work: Callable[[], T]) -> T:
        return work() if self._is_asking else self.ranks.run_on_all(work)

    def _asking(self, work: Callable[[], T]) -> T:
        self._is_asking = True
        try:
            return work()
        finally:
            self._is_asking = False
            with contextlib.suppress(LostRankError):
                self.ranks.all_gather_object(None)

    def _make_plan(self) -> Plan:
        """Plan on the plain model, and then shard whatever is quantized or will train."""
        plan = super()._make_plan()
        self.shard_size = self._size or default_shard_size(plan, self.settings, self.ranks)
        self.mesh, self._streamed = Mesh(self.ranks, self.shard_size), streamed(plan)
        self.engine = Engine(self.mesh)
        rotating = (p for b in plan.blocks * self.settings.mode.rotates for p in b.parameters)
        new = self._distribute(self.model, {*plan.quantized, *plan.always_trained, *rotating})
        for listed in (plan.always_trained, *(block.parameters for block in plan.blocks)):
            listed[:] = [new.get(parameter, parameter) for parameter in listed]
        return dataclasses.replace(plan, quantized={new[p]: n for p, n in plan.quantized.items()})

    def _distribute(self, model: nn.Module, parameters: set[Any]) -> dict[Any, nn.Parameter]:
        new = {p: nn.Parameter(self.mesh.shard(p.detach()), p.requires_grad) for p in parameters}
        self.engine.scalars.update(new[p] for p in parameters if not p.dim())
        for module in model.modules():
            module._parameters.update({n: new.get(p, p) for n, p in module._parameters.items()})
        return new

    def _new_weight(self, name: str, *args: Any, **options: Any) -> Any:
        return ShardedWeight(name, *args, model=self, streams=name in self._streamed, **options)

    def _master_bytes(self, lossy: Sequence[nn.Parameter]) -> int:
        together = min(self.ranks.local_size, self.shard_size)  # They share a machine's disk.
        return super()._master_bytes(lossy) * together // self.shard_size

    def _mount(self) -> None:
        super()._mount()
        self.engine.wrap(self.model, self.weights, self.plan.blocks)

    def _load_dense(self, parameter: Any, values: Tensor) -> None:
        if is_sharded(parameter):
            parameter._local_tensor = self.mesh.rows(values).clone()
        else:
            parameter.data = values

    def _before_loading(self, model: nn.Module, state: Any, prefix: str, *_: Any) -> None:
        """Make DTensors of whole tensors. Legacy: only one rank may have saved a matrix."""
        self.engine.discard()
        self.run_on_all(lambda: self.check_rows(state.values(), "This state_dict"))
        saved = self.ranks.all_gather_object(set(state))
        for name, parameter in model.named_parameters(prefix[:-1], remove_duplicate=False):
            if not is_sharded(parameter) or not any(name in names for names in saved):
                continue
            if not all(name in names for names in saved):
                found = self.ranks.all_gather_object(state[name].cpu() if name in state else None)
                state[name] = next(values for values in found if values is not None)
            if torch.atleast_1d(state[name]).shape == parameter.shape:
                state[name] = with_rows(parameter, self.own_part(parameter, state[name]))

    def check_rows(self, values: Iterable[Any], what: str) -> None:
        own = self.ranks.rank % self.shard_size, self.shard_size
        for mesh in {id(v.device_mesh): v.device_mesh for v in values if is_sharded(v)}.values():
            if (mesh.get_coordinate()[-1], mesh.shape[-1]) != own:
                raise InputError(
                    f"{what} was saved on another rank, or with another shard_size. Save it on "
                    "every rank. To change the ranks, load what qr.save_rotary wrote."
                )

    def _calibration_batches(self, calibration: Iterable[Any] | None) -> list[Any]:
        batches = super()._calibration_batches(calibration)
        if self.ranks.mismatched_keys({"batches": len(batches)}):
            raise InputError("Give every rank the same number of calibration batches.")
        return batches


def _refuse_whole(what: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise InputError(
        f"{what} needs the whole model, and each rank has only its shard. Call "
        "qr.save_rotary(model, folder) on every rank."
    )


def _refuse_conversion(module: nn.Module, convert: Any, recurse: bool = True) -> nn.Module:
    probes = [local(parameter).new_empty(0) for parameter in module.parameters()]
    if any((new := convert(old)).dtype != old.dtype or new.device != old.device for old in probes):
        raise InputError("A sharded model cannot be moved or cast. Give load_rotary the device.")
    return module
