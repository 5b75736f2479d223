"""Predicting the memory of one backend or baseline under given settings, from cached traces."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from torch import nn

from qrotary_bench.backends.registry import build_backend_map
from qrotary_bench.backends.spec import BackendSpec, RunSpec, with_distinct_labels
from qrotary_bench.errors import InputError, UnavailableError, one_line
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.models.empty import build_empty_model
from qrotary_bench.models.quantized.default import own_backend
from qrotary_bench.options import build_settings, flag_name, shared_fields
from qrotary_bench.planning.costs import Inventory, take_inventory
from qrotary_bench.planning.gpus import MatmulCounts, MatrixGroup, speed_bound, weights_per_token
from qrotary_bench.planning.settings import PREDICTED_BASELINES, EstimateSettings
from qrotary_bench.planning.target import (
    CUDA_HOST_BYTES,
    CUDA_WORKSPACE_BYTES,
    Target,
    process_rss_bytes,
    resolve_target,
    start_measuring_runtime,
)
from qrotary_bench.planning.trace import (
    Assignments,
    BackendTraits,
    LoraShape,
    MethodFactory,
    StubFactory,
    Trace,
    TracedFull,
    TracedLora,
    build_rotary_method,
)
from qrotary_bench.reports.columns import COMPONENTS
from qrotary_bench.rotary.schedule import RotationOptions, RotationSettings, make_schedule
from qrotary_bench.rotary.weights.masters import MasterStore, pinned_bytes
from qrotary_bench.training.inputs import resolve_adapter_rank, with_overrides
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.settings import TEXT_LEN, StepSettings
from qrotary_bench.training.spec import baseline_class
from qrotary_bench.training.tiling import tile_tokens

S = TypeVar("S", bound=EstimateSettings, covariant=True)
Prediction = dict[str, Any]  # A row of `estimate`'s table, by column.
Inventories = dict[BackendSpec, Inventory]  # The matrices that each backend of a run quantizes.

# The backend that stores and multiplies as bitsandbytes' `Linear4bit` does under QLoRA.
_QLORA_BACKEND = BackendSpec.parse("bnb-nf4:double_quant=true:engine=vendor")
DENSE_EXPERTS_NOTE = (
    "Its experts stay in float32, as in compare: bitsandbytes does not quantize them, and PEFT "
    "merges their LoRA adapters into a copy."
)
# The options that save memory under a backend only, each with the values that save none.
_BACKEND_ONLY = {"embeddings": ("dense", None), "active_precision": ("full",), "skip": ((),)}


@dataclasses.dataclass(frozen=True)
class Request(Generic[S]):
    model: ModelChoice
    settings: S
    target: Target
    given: S  # The settings before `seq_len` and `adapter_rank` took their defaults.


def resolve_request(
    cls: type[S], model: Any, options: Mapping[str, Any], config_keys: Iterable[str] = ()
) -> Request[S]:
    """Resolve a command's options. `model` is a name, a path, or a loaded model or config."""
    config = getattr(model, "config", model)
    if hasattr(config, "model_type"):
        name = config.name_or_path or "MODEL"
        settings, target = resolve_target(
            build_settings(cls, {**options, "model": name}, config_keys)
        )
        choice = ModelChoice(name, copy.deepcopy(config), None, False, settings.trust_remote_code)
    elif isinstance(model, nn.Module):
        raise InputError("Planning needs a Hugging Face language model. Give one, or its name.")
    else:
        settings, target = resolve_target(
            build_settings(cls, {**options, "model": model}, config_keys)
        )
        choice = ModelChoice.find(
            settings.model, settings.trust_remote_code, weights=False, revision=settings.revision
        )
    seq_len = settings.seq_len or min(TEXT_LEN, choice.max_seq_len)
    resolved = resolve_adapter_rank(
        dataclasses.replace(settings, seq_len=seq_len), settings.backends
    )
    return Request(choice, resolved, target, settings)


@dataclasses.dataclass(frozen=True)
class _PredictedBaseline:
    name: str
    lora: LoraShape | None

    @classmethod
    def of(cls, spec: RunSpec, settings: StepSettings) -> "_PredictedBaseline":
        baseline, options = baseline_class(spec), spec.given.options
        rank = options.get("rank", settings.adapter_rank or getattr(baseline, "rank", None))
        lora = LoraShape(rank or 0, settings.adapter_dropout or 0.0, settings.adapter_targets)
        return cls(spec.given.names[0], lora if "rank" in baseline.options else None)

    def build_method(self, target: Target, model: nn.Module, make_stub: StubFactory) -> Method:
        if self.lora is None:
            return TracedFull(model)
        backend = make_stub(0, BackendTraits()) if self.name == "qlora" else None
        return TracedLora(model, self.lora, target.dtype, backend, not target.on_cpu)


class Planner:
    """Predicts runs of one model on one target. A trace takes seconds, so each is cached."""

    def __init__(self, request: Request[EstimateSettings], log: Callable[[str], None]) -> None:
        self.request, self.settings, self.target = request, request.settings, request.target
        request.model.check_length(self.settings.seq_len)
        self._config = request.model.config
        self._runtime_bytes = start_measuring_runtime() if self.target.on_cpu else None
        asked = self.settings
        if asked.backends is EstimateSettings.backends:
            if own := own_backend(request.model, RotationSettings(skip=asked.skip)):
                log(f"The checkpoint is quantized as {own.label}. For others, give --backends.")
                asked = dataclasses.replace(asked, backends=(RunSpec.of(own),))
        self.specs = with_distinct_labels(self.target.run_specs(asked, log), {})
        self.baselines = _predictable_baselines(self.settings.baselines, log)
        trust = self.settings.trust_remote_code
        self.empty_model = build_empty_model(self._config, trust_remote_code=trust)
        self._inventory = functools.cache(functools.partial(take_inventory, self.empty_model))
        self._trace = functools.cache(self._make_trace)
        self._last_trace: Trace | None = None

    def inventory(self, settings: StepSettings) -> Inventory:
        return self._inventory(settings.rotation())

    def inventories(self, spec: RunSpec, settings: StepSettings) -> Inventories:
        """Split the inventory among the backends of a spec, which has several if it is a map."""
        inventory = self.inventory(settings)
        members, names = spec.backend.members, collections.defaultdict(list)
        globs = build_backend_map(spec.backend).assign_globs(inventory.names)
        for name, glob in globs.items():
            names[members[glob]].append(name)
        parts = {member: inventory.subset(names[member]) for member in names}
        return parts or {[*members.values()][-1]: inventory}

    def quantized_bytes(self, parts: Inventories) -> int:
        return sum(part.quantized_bytes(self.target.costs(spec)) for spec, part in parts.items())

    def predict(self, spec: RunSpec, settings: StepSettings) -> Prediction:
        settings, target = with_overrides(spec, settings), self.target
        try:
            inventory, parts = self.inventory(settings), self.inventories(spec, settings)
            backends = [(target.local_backend(member), part) for member, part in parts.items()]
            quantized = self.quantized_bytes(parts)
        except Exception as error:  # It is unavailable, or a plug-in's code failed.
            return _failure(spec.label, error)
        assignments, tokens = [], settings.batch_size * settings.seq_len
        tile = tile_tokens(self.empty_model, target.device.type, settings.offload_activations)
        untiled = not settings.checkpointing or tokens <= tile  # Then the formats share a trace.
        for backend, part in backends:
            merges = settings.embeddings != "dense" and backend.merges_chunks_on(target.device)
            traits = BackendTraits(backend.calibrates, merges, backend.computes_by_token or untiled)
            assignments.append((tuple(part.quantized), traits))
        # Where the master weights are kept changes no allocation on the device.
        master = "none" if settings.master == "none" else "auto"
        costs = [target.costs(member) for member in parts]
        trace = self._trace(dataclasses.replace(settings, master=master), tuple(assignments))
        peak, offloaded = trace.peak(costs), trace.offloaded_bytes
        store = MasterStore(settings.master).kind_for(target.device)
        store = store if settings.copies_masters else "none"
        masters, share = self._master_bytes(parts, store), quantized // target.world_size
        per_weight = quantized / inventory.num_quantized_weights if quantized else None
        return {
            "backend": spec.label,
            "engine": "+".join(sorted({target.engine(member).name for member in parts})),
            "detail": " ".join(target.notes(parts, settings, self._config)),
            "frozen_bytes_per_param": per_weight,
            **self._memory_columns(peak, inventory, share, masters, store, offloaded),
            "tokens_per_s_bound": self.speed_bound(spec, settings),
        }

    def predict_baseline(self, spec: RunSpec, settings: StepSettings) -> Prediction:
        baseline, target = _PredictedBaseline.of(spec, settings), self.target
        inventory, settings = self._inventory(RotationSettings()), _without_rotation(settings)
        try:
            trace = self._trace(settings, baseline)
            peak = trace.peak([target.costs(_QLORA_BACKEND)] if baseline.name == "qlora" else [])
        except Exception as error:  # No bitsandbytes, or a model that looks inside its layers.
            return _failure(str(spec), error)
        quantized = peak.get("packed_weights", 0)
        per_weight = quantized / trace.num_frozen_weights if quantized else None
        matmuls = MatmulCounts.from_fractions(baseline.name == "full", 1, settings.checkpointing)
        experts = [shapes for shapes in inventory.block_matrices if len(shapes) > 1]
        routed = weights_per_token(experts, self._config)
        others = weights_per_token(inventory.block_matrices, self._config) - routed
        groups = [MatrixGroup(others, per_weight or 2), MatrixGroup(routed, 2)]
        bound = speed_bound(target.gpu, settings, matmuls, groups) if target.gpu else None
        notes = target.notes((), settings, self._config)
        return {
            "backend": str(spec),
            "engine": "vendor",
            "detail": " ".join(notes + [DENSE_EXPERTS_NOTE] * bool(experts and baseline.lora)),
            "frozen_bytes_per_param": per_weight,
            **self._memory_columns(peak, inventory, quantized, 0, "none", trace.offloaded_bytes),
            "tokens_per_s_bound": bound,
        }

    def speed_bound(self, spec: RunSpec, settings: StepSettings) -> float | None:
        """Return an upper bound on the tokens per second, or None without `--gpu`."""
        if self.target.gpu is None:
            return None
        groups = []
        for member, part in self.inventories(spec, settings).items():
            nbytes = self.quantized_bytes({member: part}) / max(1, part.num_quantized_weights)
            weights = weights_per_token(part.block_matrices, self._config)
            groups.append(MatrixGroup(weights, nbytes, self.target.gemm_dtypes(member)))
        schedule = make_schedule(self.inventory(settings).block_sizes, settings.rotation())
        matmuls = MatmulCounts.from_schedule(schedule, settings.checkpointing)
        return speed_bound(self.target.gpu, settings, matmuls, groups)

    def rss_bytes(self, tensor_bytes: int) -> int:
        runtime = self._runtime_bytes.result() if self._runtime_bytes else CUDA_HOST_BYTES
        return process_rss_bytes(runtime, tensor_bytes)

    def _master_bytes(self, parts: Inventories, store: str) -> int:
        lossy = [part for spec, part in parts.items() if not self.target.is_lossless(spec)]
        sizes = [nbytes for part in lossy for nbytes in part.master_sizes(self.target.world_size)]
        pinned = store == "host" and not self.target.on_cpu
        return 0 if store == "none" else sum(map(pinned_bytes, sizes) if pinned else sizes)

    def _memory_columns(
        self,
        peak: dict[str, int],
        inventory: Inventory,
        quantized: int,
        masters: int,
        store: str,
        offloaded: int,
    ) -> Prediction:
        host_masters, on_disk = masters * (store == "host"), masters * (store == "disk")
        if self.target.on_cpu:
            peak["other"] = peak.get("other", 0) + host_masters
            on_host = max(sum(peak.values()), quantized + inventory.evaluation_bytes + host_masters)
        else:
            peak["other"] = peak.get("other", 0) + CUDA_WORKSPACE_BYTES
            on_host = host_masters + offloaded + inventory.loading_bytes
        return {
            "status": "ok",
            "peak_device_bytes": sum(peak.values()),
            "peak_rss_bytes": self.rss_bytes(on_host),
            "master_bytes": masters,
            "offloaded_bytes": offloaded,
            "disk_bytes": on_disk + offloaded * self.target.on_cpu,
            **{f"{component}_bytes": peak.get(component, 0) for component in COMPONENTS},
        }

    def _make_trace(self, settings: StepSettings, subject: Any) -> Trace:
        factory = self._method_factory(settings, subject)
        self._last_trace = Trace(self._config, self.target, settings, factory, self._last_trace)
        return self._last_trace

    def _method_factory(self, settings: StepSettings, subject: Any) -> MethodFactory:
        if isinstance(subject, _PredictedBaseline):
            return functools.partial(subject.build_method, self.target)
        return self._rotary_factory(settings, subject)

    def _rotary_factory(self, settings: StepSettings, assignments: Assignments) -> MethodFactory:
        return functools.partial(build_rotary_method, settings, assignments)


def baseline_caveats(settings: StepSettings) -> list[str]:
    """Return a note on any options that save memory under a backend, but not in a baseline."""
    names = [name for name, plain in _BACKEND_ONLY.items() if getattr(settings, name) not in plain]
    return [f"It does not support {', '.join(map(flag_name, names))}."] * bool(names)


def _predictable_baselines(specs: Sequence[RunSpec], log: Callable[[str], None]) -> list[RunSpec]:
    for spec in specs:
        baseline_class(spec)  # Raises for an unknown name or option.
    known = [spec for spec in dict.fromkeys(specs) if spec.given.names[0] in PREDICTED_BASELINES]
    # The others are no error, since one config file serves `compare` too.
    if others := [str(spec) for spec in specs if spec not in known]:
        log(f"Leaving out {', '.join(others)}: only full, lora and qlora can be predicted.")
    return known


def _without_rotation(settings: StepSettings) -> StepSettings:
    rotary = {field.name for field in dataclasses.fields(RotationOptions)}
    values = shared_fields(settings, StepSettings)
    return StepSettings(**{name: value for name, value in values.items() if name not in rotary})


def _failure(label: str, error: Exception) -> Prediction:
    if isinstance(error, UnavailableError):
        return {"backend": label, "status": "unavailable", "detail": str(error)}
    return {"backend": label, "status": "crashed", "detail": one_line(error)}
