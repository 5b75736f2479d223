"""The memory of one backend or baseline under given settings, from cached traces."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from qrotary_bench.backends.registry import build_backend_map
from qrotary_bench.backends.spec import (
    BackendSpec,
    RunSpec,
    with_distinct_labels,
)
from qrotary_bench.errors import InputError, UnavailableError, one_line
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.models.empty import build_empty_model
from qrotary_bench.options import build_settings, flag_name, shared_fields
from qrotary_bench.planning.costs import Costs, Inventory, take_inventory
from qrotary_bench.planning.gpus import Matrices, Products, speed_bound, weights_met
from qrotary_bench.planning.settings import PREDICTED_BASELINES
from qrotary_bench.planning.target import (
    CUDA_HOST_BYTES,
    CUDA_WORKSPACE_BYTES,
    Target,
    resident,
    runtime_bytes,
    targeted,
)
from qrotary_bench.planning.trace import (
    Habits,
    Shares,
    StandIns,
    Trace,
    TracedFull,
    TracedLora,
    rotation_of,
)
from qrotary_bench.reports.columns import COMPONENTS
from qrotary_bench.rotary.schedule import RotationOptions, RotationSettings, make_schedule
from qrotary_bench.rotary.weights.masters import MasterStore
from qrotary_bench.training.inputs import with_method, with_overrides
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.settings import TEXT_LEN, StepSettings
from qrotary_bench.training.spec import baseline_class

# Which baseline a spec asks for, and which of the settings it takes.

# The backend that stores and multiplies as bitsandbytes' `Linear4bit` does under QLoRA.
QLORA_FORMAT = BackendSpec.parse("bnb-nf4:double_quant=true:engine=vendor")
DENSE_EXPERTS = (
    "Its experts stay in float32, as in compare: bitsandbytes passes them over, and PEFT adds "
    "their adapters to a copy."
)
_LOST = {"embeddings": ("dense", None), "active_precision": ("full",), "skip": ((),)}


@dataclasses.dataclass(frozen=True)
class Baseline:
    name: str
    rank: int | None

    @classmethod
    def of(cls, spec: RunSpec, settings: StepSettings) -> "Baseline":
        kind, options = baseline_class(spec), spec.given.options
        rank = options.get("rank", settings.adapter_rank or getattr(kind, "rank", None))
        return cls(spec.given.names[0], rank if "rank" in kind.options else None)

    def traced(self, target: Target, model: Any, stand_in: StandIns) -> Method:
        if self.rank is None:
            return TracedFull(model)
        backend = stand_in(0, Habits()) if self.name == "qlora" else None
        return TracedLora(model, self.rank, target.dtype, backend, not target.on_cpu)


def predictable(specs: Sequence[RunSpec], say: Callable[[str], None]) -> list[RunSpec]:
    """The others are no error, since one config file serves `compare` too."""
    for spec in specs:
        baseline_class(spec)
    known = [spec for spec in dict.fromkeys(specs) if spec.given.names[0] in PREDICTED_BASELINES]
    if others := [str(spec) for spec in specs if spec not in known]:
        say(f"Leaving out {', '.join(others)}: only full, lora and qlora can be predicted.")
    return known


def without_rotation(settings: StepSettings) -> StepSettings:
    rotary = {field.name for field in dataclasses.fields(RotationOptions)}
    values = shared_fields(settings, StepSettings)
    return StepSettings(**{name: value for name, value in values.items() if name not in rotary})


def lost_options(settings: StepSettings) -> list[str]:
    """A note on those that save our rows memory."""
    lost = [
        flag_name(name) for name, usual in _LOST.items() if getattr(settings, name) not in usual
    ]
    return [f"It cannot take {', '.join(lost)}."] * bool(lost)


# The memory of one backend or baseline under given settings, from traces that are kept.

Row = dict[str, Any]


class Request(NamedTuple):
    model: ModelChoice
    settings: Any
    target: Target
    given: Any  # The settings before the length and the method took their defaults.


def resolve(cls: Any, model: Any, options: dict[str, Any], known: Any = ()) -> Request:
    config = getattr(model, "config", model)
    if hasattr(config, "model_type"):
        name = config.name_or_path or "MODEL"
        settings, target = targeted(build_settings(cls, {**options, "model": name}, known))
        choice = ModelChoice(name, config, None, False, settings.trust_remote_code)
    elif isinstance(model, torch.nn.Module):
        raise InputError(
            "Only a Hugging Face language model can be planned for. Give one, or its name."
        )
    else:
        settings, target = targeted(build_settings(cls, {**options, "model": model}, known))
        choice = ModelChoice.find(
            settings.model, settings.trust_remote_code, weights=False, revision=settings.revision
        )
    seq_len = settings.seq_len or min(TEXT_LEN, choice.max_seq_len)
    settled = with_method(dataclasses.replace(settings, seq_len=seq_len), settings.backends)
    return Request(choice, settled, target, settings)


class Planner:
    def __init__(self, request: Request, say: Callable[[str], None]) -> None:
        self.request = request
        model, self.settings, self.target, _ = request
        model.check_length(self.settings.seq_len)
        self._config = model.config
        self._runtime = runtime_bytes() if self.target.on_cpu else None
        self.specs = with_distinct_labels(self.target.specs(self.settings, say), {})
        self.baselines = predictable(self.settings.baselines, say)
        trust = self.settings.trust_remote_code
        self.empty_model = build_empty_model(model.config, trust_remote_code=trust)
        self._inventory = functools.cache(functools.partial(take_inventory, self.empty_model))
        self._trace = functools.cache(self._make_trace)
        self._last: Trace | None = None

    def inventory(self, settings: StepSettings) -> Inventory:
        return self._inventory(settings.rotation())

    def shares(self, spec: RunSpec, settings: StepSettings) -> dict[BackendSpec, Inventory]:
        """The spec of each backend in a row, with the matrices that it packs."""
        inventory = self.inventory(settings)
        members, names = spec.backend.members, collections.defaultdict(list)
        globs = build_backend_map(spec.backend).deciding_globs(inventory.names)
        for name, glob in globs.items():
            names[members[glob]].append(name)
        shares = {member: inventory.narrowed_to(own) for member, own in names.items()}
        return shares or {[*members.values()][-1]: inventory}

    def packed_bytes(self, shares: Mapping[BackendSpec, Inventory]) -> int:
        return sum(share.packed_bytes(self.target.costs(each)) for each, share in shares.items())

    def row(self, spec: RunSpec, settings: StepSettings) -> Row:
        settings, label, target = with_overrides(spec, settings), spec.label, self.target
        try:
            inventory, shares = self.inventory(settings), self.shares(spec, settings)
            backends = [(target.backend(member), share) for member, share in shares.items()]
            packed = self.packed_bytes(shares)
        except Exception as error:  # Unavailable, or a plug-in's own code.
            return _failed(label, error)
        # Where the masters lie changes no allocation on the device.
        traced = dataclasses.replace(
            settings, master="none" if settings.master == "none" else "auto"
        )
        banded = settings.embeddings != "dense"
        names = tuple(
            (
                tuple(share.packed),
                Habits(b.calibrates, banded and b.merges_chunks_on(target.device)),
            )
            for b, share in backends
        )
        parts = self._peak(traced, names, [target.costs(member) for member in shares])
        place = MasterStore(settings.master).kind_for(target.device)
        place = place if settings.copies_masters else "none"
        kept = self._kept(shares, settings)
        masters = max(self._master_bytes(each, place) for each in kept)
        resident = max(map(self.packed_bytes, kept))
        return {
            "backend": label,
            "engine": "+".join(sorted({target.engine(member).name for member in shares})),
            "detail": " ".join(target.notes(shares, settings, self._config)),
            "frozen_bytes_per_param": packed / inventory.packed_weights if packed else None,
            **self._figures(parts, inventory, resident, masters * (place == "host")),
            "master_bytes": masters,
            "disk_bytes": masters * (place == "disk"),
            "tokens_per_s_bound": self.speed_bound(spec, settings),
        }

    def baseline_row(self, spec: RunSpec, settings: StepSettings) -> Row:
        """With every setting that it can take."""
        baseline, target = Baseline.of(spec, settings), self.target
        inventory, plain = self._inventory(RotationSettings()), without_rotation(settings)
        try:
            trace = self._trace(plain, baseline)
            parts = trace.peak([target.costs(QLORA_FORMAT)] if baseline.name == "qlora" else [])
        except Exception as error:  # No bitsandbytes, or a model that looks inside its layers.
            return _failed(str(spec), error)
        packed = parts.get("packed_weights", 0)
        per_weight = packed / trace.frozen_weights if packed else None
        products = Products.of(baseline.name == "full", 1, settings.checkpointing)
        experts = [parts for parts in inventory.block_matrices if len(parts) > 1]
        routed, met = (weights_met(m, self._config) for m in (experts, inventory.block_matrices))
        groups: list[Matrices] = [(met - routed, per_weight or 2, ()), (routed, 2, ())]
        notes = target.notes((), plain, self._config)
        return {
            "backend": str(spec),
            "engine": "vendor",
            "detail": " ".join(notes + [DENSE_EXPERTS] * bool(experts and baseline.rank)),
            "frozen_bytes_per_param": per_weight,
            **self._figures(parts, inventory, packed, 0),
            "master_bytes": 0,
            "disk_bytes": 0,
            "tokens_per_s_bound": self._bound(plain, products, groups),
        }

    def speed_bound(self, spec: RunSpec, settings: StepSettings) -> float | None:
        if self.target.card is None:
            return None
        groups: list[Matrices] = []
        for member, share in self.shares(spec, settings).items():
            nbytes = self.packed_bytes({member: share}) / max(1, share.packed_weights)
            weights = weights_met(share.block_matrices, self._config)
            groups.append((weights, nbytes, self.target.gemm_dtypes(member)))
        schedule = make_schedule(self.inventory(settings).block_sizes, settings.rotation())
        return self._bound(settings, Products.rotating(schedule, settings.checkpointing), groups)

    def resident(self, tensors: int) -> int:
        own = self._runtime.result() if self._runtime else CUDA_HOST_BYTES
        return resident(own, tensors)

    def _peak(self, settings: StepSettings, shares: Shares, costs: Sequence[Costs]) -> Any:
        return self._trace(settings, shares).peak(costs)

    def _kept(self, shares: Mapping[BackendSpec, Inventory], settings: StepSettings) -> list[Any]:
        """What each process keeps of `shares`."""
        return [shares]

    def _master_bytes(self, shares: Mapping[BackendSpec, Inventory], place: str) -> int:
        mastered = [share for each, share in shares.items() if not self.target.is_lossless(each)]
        if place == "host" and not self.target.on_cpu:
            return sum(share.pinned_master_bytes for share in mastered)
        return 0 if place == "none" else 4 * sum(share.packed_weights for share in mastered)

    def _bound(
        self, settings: StepSettings, products: Products, groups: list[Matrices]
    ) -> float | None:
        card = self.target.card
        return speed_bound(card, settings, products, groups) if card else None

    def _figures(self, parts: dict[str, int], inventory: Inventory, packed: int, held: int) -> Row:
        """`held` is what the masters take in host memory."""
        if self.target.on_cpu:
            parts["other"] = parts.get("other", 0) + held
            tensors = max(sum(parts.values()), packed + inventory.evaluation_bytes + held)
        else:
            parts["other"] = parts.get("other", 0) + CUDA_WORKSPACE_BYTES
            tensors = held + inventory.loading_bytes
        return {
            "status": "ok",
            "peak_device_bytes": sum(parts.values()),
            "peak_rss_bytes": self.resident(tensors),
            **{f"{component}_bytes": parts.get(component, 0) for component in COMPONENTS},
        }

    def _make_trace(self, settings: StepSettings, method: Any) -> Trace:
        make = self._maker(settings, method)
        self._last = Trace(self._config, self.target, settings, make, self._last)
        return self._last

    def _maker(self, settings: StepSettings, method: Any) -> Any:
        if isinstance(method, Baseline):
            return functools.partial(method.traced, self.target)
        return functools.partial(rotation_of, settings, method)


def _failed(label: str, error: Exception) -> Row:
    if isinstance(error, UnavailableError):
        return {"backend": label, "status": "unavailable", "detail": str(error)}
    return {"backend": label, "status": "crashed", "detail": one_line(error)}
