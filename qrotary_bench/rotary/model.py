"""A model with rotary modules mounted in it, and the moves between active sets."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.errors import InputError
from qrotary_bench.machine.devices import check_gpu_supported
from qrotary_bench.machine.host import HeapTrimmer, release_freed_memory
from qrotary_bench.rotary import discovery
from qrotary_bench.rotary.layers import VOCABULARY_LAYOUT
from qrotary_bench.rotary.linear import RotaryLinear, RotaryModule
from qrotary_bench.rotary.lora import Adapters, adapted_layers
from qrotary_bench.rotary.plan import make_plan, model_names
from qrotary_bench.rotary.schedule import RotationSettings, make_schedule
from qrotary_bench.rotary.weights.calibration import calibrate
from qrotary_bench.rotary.weights.masters import CheckpointMaster, MasterStore, WeightSource
from qrotary_bench.rotary.weights.weight import FrozenState, RotaryWeight, read_back

T = TypeVar("T")

_RELEASE_AFTER_BYTES = 2**27


class RotaryModel:
    """Building one checks everything that can be checked and leaves the model as it is."""

    shard: list[int] | None = None  # If it is sharded: this rank, and the number of ranks.

    def __init__(
        self,
        model: nn.Module,
        backends: BackendMap,
        settings: RotationSettings,
        store: MasterStore | None = None,
    ) -> None:
        discovery.check_model(model)
        for device in {parameter.device for parameter in model.parameters()}:
            check_gpu_supported(device)
        self.model, self.settings = model, settings
        self.plan = make_plan(model, settings)
        self._names = model_names(model, self.plan)
        self.backends = backends.narrowed_to(backends.deciding_globs(self._names).values())
        self.blocks = [block for block in self.plan.blocks if block.parameters]
        sizes = [sum(parameter.numel() for parameter in b.parameters) for b in self.blocks]
        self.schedule = make_schedule(sizes, settings)
        self.store = store or MasterStore(settings.master, settings.master_dir)
        self._trained: dict[str, nn.Parameter] = {}
        self.weights: dict[nn.Parameter, RotaryWeight] = {}
        self._wrappers = self._wrap()
        adapted = [w for w in self.weights.values() if w.name not in self.plan.unadapted]
        self.adapters = Adapters(adapted if settings.adapter_rank else [], settings)
        self._trainable = {parameter: parameter.requires_grad for parameter in model.parameters()}
        self._undo, self._memory = contextlib.ExitStack(), HeapTrimmer()
        for parameter, weight in self.weights.items():
            weight.backend.engine_on(parameter.device)

    def trained(self) -> dict[str, nn.Parameter]:
        """All that will ever train. Optimizers, checkpoints and ranks go by this list alone."""
        discovery.check_in_place(self.model, self._trained)
        return dict(self._trained)

    def keeps(self, parameter: nn.Parameter) -> bool:
        """Whether this rank has its exact values."""
        return parameter not in self.weights or self.weights[parameter].is_local

    def updates(self, parameter: nn.Parameter) -> bool:
        """Whether this rank's optimizer has its real state."""
        return True

    def writer(self, parameter: nn.Parameter) -> int:
        """The rank that puts it into a checkpoint."""
        return 0

    def loaded(self) -> None:
        """Call it after changing packed tensors other than by a move."""

    def exact(self, parameter: nn.Parameter) -> torch.Tensor:
        """Its values, frozen or not."""
        weight = self.weights.get(parameter)
        return weight.exact() if weight else parameter.detach()

    def assign(self, parameter: nn.Parameter, values: torch.Tensor) -> None:
        if weight := self.weights.get(parameter):
            weight.assign(values)
        else:
            parameter.detach().copy_(values)

    def install(
        self,
        active: Sequence[int],
        calibration: Iterable[Any] | None,
        source: WeightSource | None = None,
    ) -> None:
        """Mount the rotary modules and freeze all but `active`. A failure restores the model."""
        stores_masters = source is None or self.settings.mode.needs_masters
        if stores_masters:
            self._attempt(self._check_room)
        batches = self._calibration_batches(calibration)
        if source is None and self.store.kind == "none":
            for weight in self.weights.values():  # Once one is packed there is no way back.
                weight.quantize(weight.parameter.detach(), quiet=True)
        self._mount()
        try:
            if source is not None:
                self._fill(source)
            if batches:
                modules = [block.module for block in self.plan.blocks if block.module]
                calibrate(self.model, modules, batches, self._opened)
            keep = self._parameters(active)
            for parameter, weight in self.weights.items():  # One at a time, for a low peak.
                if not weight.frozen and parameter not in keep:
                    weight.commit(weight.prepare())
            self.move(active)
            self.adapters.mount(self.model, self._undo)
        except BaseException:
            if source is None:
                self.restore()
            raise
        trained = self._parameters(range(len(self.blocks) * self.settings.mode.rotates))
        self._trained = {name: p for name, p in self.model.named_parameters() if p in trained}
        if self.store.kind == "none" and stores_masters:
            for weight in self.weights.values():
                weight.master = None

    def move(self, active: Sequence[int]) -> None:
        """Freeze first, then activate. If a matrix cannot be frozen, none is."""
        wanted = self._parameters(active)
        leaving = [w for p, w in self.weights.items() if not w.frozen and p not in wanted]
        for weight in leaving:  # The spent gradients make room for the packing.
            weight.parameter.grad = None
        readbacks = read_back([weight.parameter.detach() for weight in leaving])
        pairs = zip(leaving, readbacks, strict=True)
        states = self._attempt(lambda: [weight.prepare(readback) for weight, readback in pairs])
        for weight, state in zip(leaving, states, strict=True):
            weight.commit(state)
        for parameter in self._trainable:
            if parameter not in wanted:
                parameter.requires_grad_(False).grad = None
        self._memory.trim_if_needed()
        self._attempt(lambda: self._activate(wanted))

    def remove_expert_adapters(self) -> None:
        """To go on with a run in which experts had none."""
        names = [self.plan.packed[parameter] for parameter in self.adapters.experts]
        self.plan.unadapted.update(
            dict.fromkeys(names, "the run began without adapters on experts")
        )
        removed = self.adapters.remove_from_experts(self.model)
        self._trained = {name: p for name, p in self._trained.items() if p not in removed}

    def prefetch(self, active: Sequence[int]) -> None:
        for parameter in self._parameters(active) & self.weights.keys():
            weight = self.weights[parameter]
            if weight.frozen and weight.master is not None:
                weight.master.prefetch()

    def restore(self) -> None:
        """Put the stock modules back, holding the masters with any adapters merged."""
        for weight in self.weights.values():
            weight.activate()
            weight.master = None
            weight.set_packed([])
        layers = adapted_layers(self.model).values()
        mounted = {getattr(w, name): each for w in layers for name, each in w.adapters().items()}
        for parameter, adapter in mounted.items():
            parameter.data = adapter.merged_with(parameter.detach())
        for parameter, trainable in self._trainable.items():
            parameter.requires_grad_(trainable)
        for module, wrapper in self._wrappers.items():
            module.training = wrapper.training
        self._undo.close()

    def _parameters(self, active: Sequence[int]) -> set[nn.Parameter]:
        throughout = [*self.plan.throughout, *self.adapters.parameters()]
        return {*throughout, *(p for i in active for p in self.blocks[i].parameters)}

    def _activate(self, parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            if parameter in self.weights:
                self.weights[parameter].activate()
            parameter.requires_grad_(True)

    def _attempt(self, work: Callable[[], T]) -> T:
        """Work that may fail on one rank and not on another."""
        return work()

    def _check_room(self) -> None:
        mastered = [p for p, weight in self.weights.items() if not weight.backend.lossless]
        for device in {parameter.device for parameter in mastered}:
            self.store.check_disk_space(self._master_bytes(mastered), device)

    def _master_bytes(self, mastered: Sequence[nn.Parameter]) -> int:
        """A block's new masters are written before its old ones go."""
        return sum(p.nbytes for p in mastered) + 4 * max(self.schedule.sizes)

    def _new_weight(self, name: str, parameter: nn.Parameter, *args: Any, **options: Any) -> Any:
        return RotaryWeight(name, parameter, *args, **options)

    def _wrap(self) -> dict[nn.Module, RotaryModule]:
        wrappers = {}
        for _, module, wrapper, layout in self.plan.mounts:
            own = module.named_parameters(recurse=False)
            matrices = {name: p for name, p in own if p in self.plan.packed}
            for parameter in matrices.values():
                self.weights[parameter] = self.weights.get(parameter) or self._new_weight(
                    self.plan.packed[parameter],
                    parameter,
                    layout,
                    self.backends.for_matrix(*self._names.aliases[self.plan.packed[parameter]]),
                    self.store,
                    is_linear=issubclass(wrapper, RotaryLinear) and layout != VOCABULARY_LAYOUT,
                    active_fp8=self.settings.active_precision == "fp8",
                )
            wrappers[module] = wrapper(module, {n: self.weights[p] for n, p in matrices.items()})
        return wrappers

    def _mount(self) -> None:
        for path, module, _, _ in self.plan.mounts:
            parent, _, name = path.rpartition(".")
            self._set(self.model.get_submodule(parent), name, self._wrappers[module], module)
        owners = {".".join(b.name.split(".")[:-2]) for b in self.plan.blocks if b.module}
        for owner in map(self.model.get_submodule, owners | {""}):
            self._undo.callback(owner.register_forward_pre_hook(discovery.before_stack).remove)
        for module in self.model.modules():
            if getattr(module, "use_nested_tensor", False):  # That path reads weights directly.
                self._set(module, "use_nested_tensor", False, True)

    def _set(self, owner: nn.Module, name: str, new: Any, old: Any) -> None:
        setattr(owner, name, new)
        self._undo.callback(setattr, owner, name, old)

    def _fill(self, source: WeightSource) -> None:
        read = 0
        for name, parameter in self.model.named_parameters():
            weight = self.weights.get(parameter)
            if weight and not weight.is_local:
                weight.commit(weight.prepare())
                continue
            values = source.read(name).to(parameter.device, parameter.dtype)
            if weight is None:
                parameter.data = values
                continue
            if weight.backend.lossless:
                master = None
            elif self.store.kind_for(values.device) == "host" and self.settings.copies_masters:
                master = self.store.save(values)
            else:
                master = CheckpointMaster(source, name)
            weight.commit(FrozenState(weight.quantize(values, quiet=True), master))
            read += values.nbytes
            if read > _RELEASE_AFTER_BYTES:
                read = 0
                release_freed_memory()

    @contextlib.contextmanager
    def _opened(self, block: nn.Module) -> Iterator[None]:
        weights = [self.weights[p] for p in block.parameters() if p in self.weights]
        for weight in weights:
            weight.activate()
        yield
        for weight in weights:
            weight.commit(self._attempt(weight.prepare))
        release_freed_memory()

    def _calibration_batches(self, calibration: Iterable[Any] | None) -> list[Any]:
        calibrating = self.backends.calibrating()
        if calibrating is None:
            return []
        if isinstance(calibration, torch.Tensor) or hasattr(calibration, "keys"):
            calibration = [calibration]
        batches = [] if calibration is None else list(calibration)
        if calibration is not None and not batches:
            raise InputError("calibration holds no batch. Give a few training batches, or None.")
        if not batches:
            warnings.warn(
                f"{calibrating.name} has no calibration data, so each block is rounded without "
                "compensation until its first visit. Give a few training batches as calibration=.",
                stacklevel=4,
            )
        return batches
