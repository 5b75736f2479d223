"""`RotaryModel`: the user's model with our layers and hooks installed, and its active blocks."""

import contextlib
import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.backends.registry import Plugin, plain_options
from qrotary_bench.errors import InputError
from qrotary_bench.machine.devices import check_gpu_supported
from qrotary_bench.machine.distributed import Ranks, fingerprint
from qrotary_bench.machine.host import HeapTrimmer, release_freed_memory
from qrotary_bench.migrations import ABSENT_SETTINGS
from qrotary_bench.rotary import discovery, fusing
from qrotary_bench.rotary.layers import VOCABULARY_LAYOUT
from qrotary_bench.rotary.linear import RotaryLinear, RotaryModule
from qrotary_bench.rotary.lora import Adapters, adapted_layers
from qrotary_bench.rotary.plan import Plan, make_plan, model_names
from qrotary_bench.rotary.schedule import ADAPTER_SCALE, RotationSettings, make_schedule
from qrotary_bench.rotary.weights.calibration import as_batches, calibrate
from qrotary_bench.rotary.weights.loading import QuantizedSource, load_weight, loading_note
from qrotary_bench.rotary.weights.masters import MasterStore, WeightSource
from qrotary_bench.rotary.weights.weight import RotaryWeight, read_back

T = TypeVar("T")
SaveContext = Callable[[Any, Path], contextlib.AbstractContextManager[None]]

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")
_WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json")
_BIN_FILES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_SCHEDULE_OPTIONS = ("active_blocks", "active_params", "interval", "order", "churn", "seed")
_RELEASE_AFTER_BYTES = 2**27


class RotaryModel:
    """Freezes and activates a model's blocks. It validates first: only `install` changes it."""

    shard: list[int] | None = None  # [rank, world size], if the model is sharded.
    shard_size = 1  # How many ranks share one copy of the model.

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
        self.plan = self._make_plan()
        self._names = model_names(model, self.plan)
        self.backends = backends.restricted_to(backends.assign_globs(self._names).values())
        self.blocks = [block for block in self.plan.blocks if block.parameters]
        sizes = [sum(parameter.numel() for parameter in b.parameters) for b in self.blocks]
        self.schedule = make_schedule(sizes, settings)
        self.store = store or MasterStore(settings.master, settings.master_dir)
        self._trainable: dict[str, nn.Parameter] = {}
        self.weights: dict[nn.Parameter, RotaryWeight] = {}
        self._wrappers = self._build_wrappers()
        self._scale_groups = fusing.scale_groups(self.weights.values())
        self.quantized_twice: str | None = None  # A note, if the checkpoint has another format.
        adapted = [w for w in self.weights.values() if w.name not in self.plan.unadapted]
        self.adapters = Adapters(adapted if settings.adapter_rank else [], settings)
        self._original_requires_grad = {
            parameter: parameter.requires_grad for parameter in model.parameters()
        }
        self._undo, self._heap = contextlib.ExitStack(), HeapTrimmer()
        for parameter, weight in self.weights.items():
            weight.backend.engine_on(parameter.device)

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        """Return each Parameter that will ever train, for optimizers, checkpoints and ranks."""
        discovery.check_not_replaced(self.model, self._trainable)
        return dict(self._trainable)

    def own_values(self, parameter: nn.Parameter) -> torch.Tensor | None:
        """Return what this rank holds of the exact values, without help from another rank."""
        return self.exact(parameter)

    def own_part(
        self, parameter: nn.Parameter, values: torch.Tensor, wrap: bool = False
    ) -> torch.Tensor:
        """Return this rank's part of `values`. With `wrap`, as a copy in the Parameter's form."""
        return values.to(parameter.device, copy=True) if wrap else values

    def sync_after_load(self) -> None:
        """Catch up with weights that have changed outside a rotation. Every rank must call it."""
        self._share_scales(self.weights.values())

    def exact(self, parameter: nn.Parameter) -> torch.Tensor:
        """Return the Parameter's unquantized values, whether it is frozen or active."""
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
        """Swap our layers in, and freeze all blocks but `active`.

        An empty model gets its weights from `source`. Any other is restored if this fails.
        """
        stores_masters = source is None or self.settings.mode.needs_masters
        if stores_masters:
            self.run_on_all(self._check_disk_space)
        if isinstance(source, QuantizedSource):
            self._find_own_codes(source)
        batches = self._calibration_batches(calibration)
        if source is None and self.store.kind == "none":
            for weight in self.weights.values():  # A dry run: freezing could not be undone.
                weight.quantize(weight.parameter.detach(), quiet=True)
        self._mount()
        try:
            self._share_scales(self.weights.values(), source)
            if source is not None:
                self._load_weights(source)
                self.quantized_twice = loading_note(self.weights.values(), source)
            if batches:
                modules = [block.module for block in self.plan.blocks if block.module]
                calibrate(self.model, modules, batches, self._temporarily_active)
            wanted = self._active_parameters(active)
            for parameter, weight in self.weights.items():  # One at a time, for a low peak.
                if not weight.frozen and parameter not in wanted:
                    weight.commit(weight.prepare())
            self.set_active(active)
            self.adapters.mount(self.model, self._undo)
        except BaseException:
            if source is None:
                self.restore()
            raise
        trained = self._active_parameters(range(len(self.blocks) * self.settings.mode.rotates))
        self._trainable = {name: p for name, p in self.model.named_parameters() if p in trained}
        if self.store.kind == "none" and stores_masters:
            for weight in self.weights.values():
                weight.master = None

    def set_active(self, active: Sequence[int]) -> None:
        """Freeze the other blocks, then activate these. If a matrix cannot be frozen, none is."""
        wanted = self._active_parameters(active)
        leaving = [w for p, w in self.weights.items() if not w.frozen and p not in wanted]
        for weight in leaving:  # Freeing the gradients makes room for quantizing.
            weight.parameter.grad = None
        self._share_scales(leaving)
        readbacks = [] if self.shard else read_back([weight.values() for weight in leaving])
        states = [w.prepare(readback) for w, readback in itertools.zip_longest(leaving, readbacks)]
        for weight, state in zip(leaving, states, strict=True):
            weight.commit(state)
        for parameter in self._original_requires_grad:
            if parameter not in wanted:
                parameter.requires_grad_(False).grad = None
        self._heap.trim_if_needed()
        self._activate(wanted)

    def remove_expert_adapters(self) -> None:
        """Remove the experts' LoRA adapters, to resume a run that had none there."""
        names = [self.plan.quantized[parameter] for parameter in self.adapters.experts]
        reason = "the run began without adapters on experts"
        self.plan.unadapted.update(dict.fromkeys(names, reason))
        removed = self.adapters.remove_from_experts(self.model)
        self._trainable = {name: p for name, p in self._trainable.items() if p not in removed}

    def prefetch(self, active: Sequence[int]) -> None:
        for parameter in self._active_parameters(active) & self.weights.keys():
            weight = self.weights[parameter]
            if weight.frozen and weight.master is not None:
                weight.master.prefetch()

    def restore(self) -> None:
        """Put the original modules back, with the master weights and any adapters merged in."""
        for weight in self.weights.values():
            weight.activate()
            weight.master = None
            weight.set_packed([])
        layers = adapted_layers(self.model).values()
        mounted = {getattr(w, name): each for w in layers for name, each in w.adapters().items()}
        for parameter, adapter in mounted.items():
            parameter.data = adapter.merged_with(parameter.detach())
        for parameter, trainable in self._original_requires_grad.items():
            parameter.requires_grad_(trainable)
        for module, wrapper in self._wrappers.items():
            module.training = wrapper.training
        self._undo.close()

    def first_calibrating(self) -> Backend | None:
        """Return the backend of the first matrix that needs calibration data, if any does."""
        in_blocks = (w for w in self.weights.values() if w.layout != VOCABULARY_LAYOUT)
        return next((weight.backend for weight in in_blocks if weight.calibrates), None)

    def schedule_settings(self) -> dict[str, Any]:
        """Return the settings that a saved state, or another rank, must have in common with us."""
        settings = {key: getattr(self.settings, key) for key in _SCHEDULE_OPTIONS}
        if self.settings.adapter_rank:
            settings["adapter_rank"] = self.settings.adapter_rank
        if (alpha := self.settings.adapter_alpha) and alpha != ADAPTER_SCALE * settings[
            "adapter_rank"
        ]:
            settings["adapter_alpha"] = alpha
        if self.settings.adapter_targets:
            settings["adapter_targets"] = sorted(self.settings.adapter_targets)
        if settings["active_params"] is None:
            settings["active_blocks"] = self.settings.max_active_blocks
        return {**settings, "blocks": [block.name for block in self.blocks]}

    def _active_parameters(self, active: Sequence[int]) -> set[nn.Parameter]:
        always = [*self.plan.always_trained, *self.adapters.parameters()]
        return {*always, *(p for i in active for p in self.blocks[i].parameters)}

    def _activate(self, parameters: set[nn.Parameter]) -> None:
        for parameter, weight in self.weights.items():  # In the same order on every rank.
            if parameter in parameters:
                weight.activate()
        for parameter in parameters:
            parameter.requires_grad_(True)

    def run_on_all(self, work: Callable[[], T]) -> T:
        """Call `work`. Under sharding, an error on one rank is raised on all of them."""
        return work()

    def _share_scales(
        self, changed: Iterable[RotaryWeight], source: WeightSource | None = None
    ) -> None:
        among = set(changed)
        fusing.share_scales([g for g in self._scale_groups if among.intersection(g)], source)

    def _check_disk_space(self) -> None:
        lossy = [p for p, weight in self.weights.items() if not weight.backend.lossless]
        for device in {parameter.device for parameter in lossy}:
            self.store.check_disk_space(self._master_bytes(lossy), device)

    def _master_bytes(self, lossy: Sequence[nn.Parameter]) -> int:
        # One block more, because its new master weights are written before its old ones go.
        return sum(p.nbytes for p in lossy) + 4 * max(self.schedule.sizes)

    def _make_plan(self) -> Plan:
        return make_plan(self.model, self.settings)

    def _new_weight(self, name: str, parameter: nn.Parameter, *args: Any, **options: Any) -> Any:
        return RotaryWeight(name, parameter, *args, **options)

    def _build_wrappers(self) -> dict[nn.Module, RotaryModule]:
        wrappers = {}
        for _, module, wrapper, layout in self.plan.mounts:
            parameters = module.named_parameters(recurse=False)
            matrices = {name: p for name, p in parameters if p in self.plan.quantized}
            for parameter in matrices.values():
                self.weights[parameter] = self.weights.get(parameter) or self._new_weight(
                    self.plan.quantized[parameter],
                    parameter,
                    layout,
                    self.backends.for_matrix(*self._names.aliases[self.plan.quantized[parameter]]),
                    self.store,
                    is_linear=issubclass(wrapper, RotaryLinear) and layout != VOCABULARY_LAYOUT,
                    active_fp8=self.settings.active_precision == "fp8",
                    rotates=self.settings.mode.rotates,
                )
            wrappers[module] = wrapper(module, {n: self.weights[p] for n, p in matrices.items()})
        return wrappers

    def _mount(self) -> None:
        for path, module, _, _ in self.plan.mounts:
            parent, _, name = path.rpartition(".")
            self._replace_attr(
                self.model.get_submodule(parent), name, self._wrappers[module], module
            )
        owners = {".".join(b.name.split(".")[:-2]) for b in self.plan.blocks if b.module}
        for owner in map(self.model.get_submodule, owners | {""}):
            self._undo.callback(owner.register_forward_pre_hook(discovery.before_forward).remove)
        if self._scale_groups:
            hook = self.model.register_load_state_dict_post_hook(fusing.after_loading)
            self._undo.callback(hook.remove)
        for module in self.model.modules():
            if getattr(module, "use_nested_tensor", False):  # That path reads weights directly.
                self._replace_attr(module, "use_nested_tensor", False, True)

    def _replace_attr(self, owner: nn.Module, name: str, new: Any, old: Any) -> None:
        setattr(owner, name, new)
        self._undo.callback(setattr, owner, name, old)

    def _find_own_codes(self, source: QuantizedSource) -> None:
        for weight in self.weights.values():
            is_whole = weight.layout != VOCABULARY_LAYOUT
            weight.keeps_codes = is_whole and source.has_codes(weight.name, weight.backend)
        self._scale_groups = fusing.scale_groups(self.weights.values())

    def _load_weights(self, source: WeightSource) -> None:
        bytes_read = 0
        for name, parameter in self.model.named_parameters():
            weight = self.weights.get(parameter)
            if weight is None:
                self._load_dense(parameter, source.read(name).to(parameter.device, parameter.dtype))
                continue
            load_weight(weight, source, self.settings.copies_masters)
            bytes_read += parameter.nbytes
            if bytes_read > _RELEASE_AFTER_BYTES:
                bytes_read = 0
                release_freed_memory()

    def _load_dense(self, parameter: nn.Parameter, values: torch.Tensor) -> None:
        parameter.data = values

    @contextlib.contextmanager
    def _temporarily_active(self, block: nn.Module) -> Iterator[None]:
        weights = [self.weights[p] for p in block.parameters() if p in self.weights]
        for weight in weights:
            weight.activate()
        yield
        for weight in weights:
            weight.commit(weight.prepare())
        release_freed_memory()

    def _calibration_batches(self, calibration: Iterable[Any] | None) -> list[Any]:
        calibrating = self.first_calibrating()
        if calibrating is None:
            return []
        batches = [] if calibration is None else as_batches(calibration)
        if not batches:
            warnings.warn(
                f"{calibrating.name} has no calibration data, so each block is rounded to nearest "
                "until it has been active. Give a few training batches as calibration=.",
                stacklevel=4,
            )
        return batches


def rotary_model(
    model: nn.Module,
    backends: BackendMap,
    settings: RotationSettings,
    over: Ranks | None,
    shard_size: int | None = None,
) -> RotaryModel:
    """Build a `RotaryModel`, sharded `over` those ranks if there are several."""
    if over is None or over.world_size == 1:
        return RotaryModel(model, backends, settings)
    from qrotary_bench.rotary.sharding.model import ShardedModel  # It needs a recent torch.

    return ShardedModel(model, backends, settings, over, shard_size)


def check_ranks_start_equal(rotary: RotaryModel, ranks: Ranks) -> None:
    """Raise unless the ranks have equal settings and replicated weights: we broadcast neither."""
    calibrating = rotary.first_calibrating()
    if calibrating and rotary.settings.master == "none" and not rotary.shard:
        raise InputError(
            f"Each rank calibrates {calibrating.name} on its own batches, so with master=none "
            "their weights would drift apart. Choose another master."
        )
    check_equal_settings(rotary, ranks)
    named = rotary.model.named_parameters()
    replicated = {name: p for name, p in named if not rotary.shard or p not in rotary.weights}
    _check_equal(ranks, {name: _hash_tensor(rotary.exact(p)) for name, p in replicated.items()})


def check_equal_settings(rotary: RotaryModel, ranks: Ranks) -> None:
    weights = rotary.weights.values()
    backends = [weight.backend for weight in weights]
    settings = {
        **ABSENT_SETTINGS,
        **rotary.schedule_settings(),
        "the model": [name for name, _ in rotary.model.named_parameters()],
        "what is quantized": [(w.name, w.shape, str(w.parameter.dtype)) for w in weights],
        # A plug-in's attributes may well differ by rank, as the index of its device does.
        "backend": [(b.name, {} if isinstance(b, Plugin) else plain_options(b)) for b in backends],
        "active_precision": rotary.settings.active_precision,
    }
    _check_equal(ranks, settings)


def _check_equal(ranks: Ranks, values: dict[str, Any]) -> None:
    if differing := ranks.mismatched_keys(values):
        raise InputError(
            f"The ranks differ in {differing[0]}. Give every rank the same settings and weights, "
            "and the same seed for any that are initialized at random."
        )


def _hash_tensor(values: torch.Tensor) -> int:
    return fingerprint(values.cpu().contiguous().flatten().view(torch.uint8).numpy().data)


def hook_save_pretrained(rotary: RotaryModel, context: SaveContext | None = None) -> None:
    """Until `restore`, make `save_pretrained` run in `context` and replace a folder's model."""
    for module in () if rotary.shard else rotary.model.modules():  # A sharded one refuses to save.
        if hasattr(type(module), "save_pretrained"):
            previous = vars(module).get("save_pretrained")
            vars(module)["save_pretrained"] = functools.partial(_save, module, previous, context)
            rotary._undo.callback(_restore_saver, module, previous)


def _save(
    module: Any,
    previous: Callable[..., Any] | None,
    context: SaveContext | None,
    save_directory: str | os.PathLike[str],
    *args: Any,
    **kwargs: Any,
) -> Any:
    save = previous or functools.partial(type(module).save_pretrained, module)
    folder = Path(save_directory)
    with contextlib.ExitStack() as stack:
        if args[0] if args else kwargs.get("is_main_process", True):
            stack.enter_context(context(module, folder) if context else contextlib.nullcontext())
            stack.enter_context(_removing_stale_files(folder))
        return save(save_directory, *args, **kwargs)


def _restore_saver(module: nn.Module, previous: Callable[..., Any] | None) -> None:
    vars(module).pop("save_pretrained", None)
    vars(module).update({"save_pretrained": previous} if previous else {})


@contextlib.contextmanager
def _removing_stale_files(folder: Path) -> Iterator[None]:
    """If the body writes weights, put an earlier model's files where no loader finds them.

    transformers leaves its adapter, and its weights under any other file name. Loaders would apply
    that adapter to the new weights, or take the old weights in their place.
    """
    before = {name: _stamp(folder / name) for name in (*_WEIGHT_FILES, *_BIN_FILES, *ADAPTER_FILES)}
    yield
    unchanged = [name for name, stamp in before.items() if stamp == _stamp(folder / name)]
    if set(_WEIGHT_FILES) <= set(unchanged):
        return
    for name in filter(before.get, unchanged):
        if name in _WEIGHT_FILES:
            (folder / name).unlink()
        else:
            (folder / name).replace(folder / f"old-{name}.bak")
            cause = f"{folder / name} belongs to the model that was there before"
            warnings.warn(f"{cause}, so it was renamed to old-{name}.bak.", stacklevel=4)


def _stamp(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return path.stat().st_ino, path.stat().st_mtime_ns
    return None
