"""`estimate`: the peak on the device, in host memory and on disk, from a config alone."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
import torch

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.maps.rows import distinct_labels, members_of
from qrotary_bench.backends.registry import build_backend, build_backend_map
from qrotary_bench.errors import InputError, UnavailableError, one_line
from qrotary_bench.machine.devices import Placement, is_present
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.models.skeleton import build_skeleton
from qrotary_bench.options import build
from qrotary_bench.planning.costs import Costs
from qrotary_bench.planning.inventory import Inventory, take_inventory
from qrotary_bench.planning.runtime import CUDA_HOST_BYTES, CUDA_WORKSPACE_BYTES, runtime_bytes
from qrotary_bench.planning.settings import EstimateSettings
from qrotary_bench.planning.trace import Trace
from qrotary_bench.reports.columns import COMPONENTS
from qrotary_bench.rotary.weights.masters import MasterStore
from qrotary_bench.training.defaults import placed, with_rotation
from qrotary_bench.training.row_options import backend_part, check_map, row_settings, row_specs
from qrotary_bench.training.settings import StepSettings

# What glibc and oneDNN hold beside the live tensors: an allowance set above the runs in reports/.
_HEAP_SLACK_BYTES = 448 * 2**20
_GROWING_SLACK, _MOST_GROWING_SLACK_BYTES = 0.15, 512 * 2**20
_FIGURES = [
    *(
        "frozen_bytes_per_param",
        "peak_device_bytes",
        "peak_rss_bytes",
        "master_bytes",
        "disk_bytes",
    ),
    *(f"{component}_bytes" for component in COMPONENTS),
]
_CUDA = "Without the CUDA context. The method was checked on one kind of GPU, an H200."
_STAND_IN = " Its working space is plain torch's, which is more than a GPU's own kernels take."


def estimate(model: Any = None, **options: Any) -> pd.DataFrame:
    """Predict each backend's memory at the worst rotation, with no weights and no GPU.

    `model` is what `compare` takes, or a loaded Hugging Face model or config. The other arguments
    are the flags of `qrotary-bench estimate`. The columns are named as in a report's summary.
    """
    return Planner(resolve(EstimateSettings, model, options), lambda message: None).table()


class Request(NamedTuple):
    """What to plan for. The device need not be here."""

    model: ModelChoice
    settings: Any
    placement: Placement


def resolve(cls: Any, model: Any, options: dict[str, Any], known: Any = ()) -> Request:
    config = getattr(model, "config", model)
    if hasattr(config, "model_type"):
        name = config.name_or_path or "MODEL"
        settings = build(cls, {**options, "model": name}, known)
        choice = ModelChoice(name, config, None, False, settings.trust_remote_code)
    elif isinstance(model, torch.nn.Module):
        raise InputError(
            "Only a Hugging Face language model can be planned for. Give one, or its name."
        )
    else:
        settings = build(cls, {**options, "model": model}, known)
        choice = ModelChoice.find(
            settings.model, settings.trust_remote_code, weights=False, revision=settings.revision
        )
    return Request(choice, *placed(settings, must_exist=False))


class Planner:
    """Keeps traces and costs, so that asking about many set-ups is cheap."""

    def __init__(self, request: Request, say: Callable[[str], None]) -> None:
        model, settings, placement = request
        model.check_length(settings.seq_len)
        self.settings, self.target = settings, placement.device
        self.is_here, self.dtype = is_present(self.target), placement.precision.dtype
        self.device = self.target if self.is_here else torch.device("cpu")
        self._runtime = runtime_bytes() if self.target.type == "cpu" else None
        self.specs = list(dict.fromkeys(row_specs(settings.backends, settings, self.device, say)))
        self.labels = dict(zip(self.specs, distinct_labels(self.specs), strict=True))
        self.skeleton = build_skeleton(model.config, trust_remote_code=settings.trust_remote_code)
        self._trace = functools.cache(functools.partial(Trace, model.config, placement))
        self.inventory = functools.cache(self._inventory)
        self.costs = functools.cache(
            lambda spec: Costs(self.backend(spec), self.device, self.dtype)
        )

    def table(self) -> pd.DataFrame:
        settings = with_rotation(self.settings, self.skeleton)[0]
        for spec in self.specs:
            check_map(spec, settings, self.skeleton)
        rows = [self.row(spec, settings) for spec in self.specs]
        table = pd.DataFrame(rows, columns=["backend", "engine", "status", "detail", *_FIGURES])
        return table.astype(dict.fromkeys(_FIGURES, float))

    def backend(self, spec: str) -> Backend:
        """For a GPU that is not here, the engine on this CPU that allocates most like its own."""
        backend = build_backend(backend_part(spec), self.settings.engine)
        if not self.is_here and backend.engine == "auto":
            alike = (name for name, e in backend.candidates.items() if e.stands_in_for_gpu)
            named = (dataclasses.replace(backend, engine=name) for name in alike)
            backend = next((b for b in named if not b.problem(b.engine, self.device)), backend)
        backend.engine_on(self.device)
        return backend

    def shares(self, spec: str, settings: StepSettings) -> dict[str, Inventory]:
        """The spec of each backend in a row, with the matrices that it packs."""
        inventory, spec = self.inventory(settings), backend_part(spec)
        members, names = members_of(spec), collections.defaultdict(list)
        globs = build_backend_map(spec, settings.engine).deciding_globs(inventory.names)
        for name, glob in globs.items():
            names[members[glob]].append(name)
        shares = {member: inventory.narrowed_to(own) for member, own in names.items()}
        return shares or {[*members.values()][-1]: inventory}

    def packed_bytes(self, shares: dict[str, Inventory]) -> int:
        return sum(share.packed_bytes(self.costs(member)) for member, share in shares.items())

    def row(self, spec: str, settings: StepSettings) -> dict[str, Any]:
        settings, label = row_settings(spec, settings), self.labels[spec]
        try:
            inventory, shares = self.inventory(settings), self.shares(spec, settings)
            backends = [(self.backend(member), share) for member, share in shares.items()]
            packed = self.packed_bytes(shares)
        except UnavailableError as error:
            return {"backend": label, "status": "unavailable", "detail": str(error)}
        except Exception as error:  # A plug-in's own code.
            return {"backend": label, "status": "crashed", "detail": one_line(error)}
        trace = self._trace(settings, tuple((tuple(s.packed), b.calibrates) for b, s in backends))
        parts = trace.peak([self.costs(member) for member in shares])
        mastered = [share for backend, share in backends if not backend.lossless]
        place = MasterStore(settings.master).kind_for(self.target)
        place = place if settings.copies_masters else "none"
        masters = 0 if place == "none" else 4 * sum(share.packed_weights for share in mastered)
        if place == "host" and self.target.type == "cuda":
            masters = sum(share.pinned_master_bytes for share in mastered)
        in_memory = masters if place == "host" else 0
        if self.target.type == "cpu":
            parts["other"] = parts.get("other", 0) + in_memory
            tensors = max(sum(parts.values()), packed + inventory.evaluation_bytes + in_memory)
        else:
            parts["other"] = parts.get("other", 0) + CUDA_WORKSPACE_BYTES
            tensors = in_memory + inventory.loading_bytes
        engines = sorted({backend.engine_on(self.device) for backend, _ in backends})
        overstated = _STAND_IN * (not self.is_here and "emulated" in engines)
        return {
            "backend": label,
            "engine": "+".join(engines),
            "status": "ok",
            "detail": "" if self.target.type == "cpu" else _CUDA + overstated,
            "frozen_bytes_per_param": packed / inventory.packed_weights if packed else None,
            "peak_device_bytes": sum(parts.values()),
            "peak_rss_bytes": self.resident(tensors),
            "master_bytes": masters,
            "disk_bytes": masters if place == "disk" else 0,
            **{f"{component}_bytes": parts.get(component, 0) for component in COMPONENTS},
        }

    def resident(self, tensors: int) -> int:
        """What the system sees of a process that holds this much in tensors."""
        slack = min(_GROWING_SLACK * tensors, _MOST_GROWING_SLACK_BYTES) + _HEAP_SLACK_BYTES
        runtime = self._runtime.result() if self._runtime else CUDA_HOST_BYTES
        return round(runtime + tensors + slack)

    def _inventory(self, settings: StepSettings) -> Inventory:
        return take_inventory(self.skeleton, settings.rotation())
