"""The device that a plan is for, which need not be here, and what a process takes on it."""

import dataclasses
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.engines import ENGINE_NAMES
from qrotary_bench.backends.engines.base import Engine
from qrotary_bench.backends.registry import build_backend
from qrotary_bench.backends.spec import BackendSpec, RunSpec
from qrotary_bench.errors import InputError, UnavailableError
from qrotary_bench.machine.devices import (
    PYPI_MIN_CAPABILITY,
    Placement,
    check_gpu_supported,
    default_gpu_dtype,
    is_present,
)
from qrotary_bench.planning.costs import Costs, DecoderCosts
from qrotary_bench.planning.gpus import Card, find_card
from qrotary_bench.planning.settings import EstimateSettings
from qrotary_bench.training.inputs import expand_specs, placed
from qrotary_bench.training.settings import StepSettings

# The device that a plan is for, which need not be here, and what each backend does on it.

_UNNAMED = (9, 0)  # An absent GPU with no name is taken for the kind that we have measured.
CUDA_NOTE = "Without the CUDA context. The method was checked on one kind of GPU, an H200."
_STAND_IN = "Its working space is plain torch's, which is more than a GPU's own kernels take."
_OLD_CARD = "That GPU needs torch's build for CUDA 12.6: PyPI's has no kernels for it."
UNFUSED_ATTENTION = (
    "Attention is counted unfused, as torch 2.13 runs grouped queries without FlashAttention."
)


class Target:
    """`device` is where the run will be, and `local` is where its backends are tried now."""

    def __init__(
        self, placement: Placement, engine: str, card: Card | None = None, ranks: int = 1
    ) -> None:
        self.placement, self.card, self._engine, self.ranks = placement, card, engine, ranks
        self.device, self.dtype = placement.device, placement.precision.dtype
        self.on_cpu = self.device.type == "cpu"
        self.is_here = card is None and is_present(self.device)
        self.local = self.device if self.is_here else torch.device("cpu")
        self.capability = card.capability if card else _UNNAMED
        if self.is_here and not self.on_cpu:
            check_gpu_supported(self.device)
            self.capability = torch.cuda.get_device_capability(self.device)
        self.costs = functools.cache(self._costs)

    def specs(self, settings: EstimateSettings, say: Callable[[str], None]) -> list[RunSpec]:
        """`--backends`, with `all` spelled out as those that would run there."""
        if self.is_here:
            return list(dict.fromkeys(expand_specs(settings.backends, settings, self.local, say)))
        anywhere, found = dataclasses.replace(settings, engine="auto"), []
        for spec in expand_specs(settings.backends, anywhere, self.local, say):
            try:
                if spec not in settings.backends:
                    self.engine(spec.backend.members["*"])
                found.append(spec)
            except UnavailableError as error:
                say(f"Leaving out {spec}. {error}")
        return list(dict.fromkeys(found))

    def backend(self, spec: BackendSpec) -> Backend:
        """For a GPU that is not here, on the engine of this CPU that allocates most like one."""
        backend = build_backend(spec, self._engine)
        if not self.is_here:
            engines = [backend.planned_engine(self.capability), *backend.candidates.values()]
            names = [e.name for e in engines if e.allocates_like_gpu and e.name in ENGINE_NAMES]
            named = (dataclasses.replace(backend, engine=name) for name in names)
            backend = next(
                (b for b in named if not b.unavailable_reason(b.engine, self.local)), backend
            )
        backend.engine_on(self.local)
        return backend

    def engine(self, spec: BackendSpec) -> Engine:
        backend = build_backend(spec, self._engine)
        if self.is_here:
            return backend.resolve_engine(self.device)
        return backend.planned_engine(self.capability)

    def is_lossless(self, spec: BackendSpec) -> bool:
        return build_backend(spec, self._engine).lossless

    def gemm_dtypes(self, spec: BackendSpec) -> tuple[str, ...]:
        return self.engine(spec).gemm_dtypes(self.backend(spec))

    def emulates(self, spec: BackendSpec) -> bool:
        """Whether the GPU has no kernel for the format, or no unit for its arithmetic."""
        rounds = self.backend(spec).quantizer is not None
        return self.engine(spec).name == "emulated" or (rounds and not self.gemm_dtypes(spec))

    def notes(
        self, specs: Collection[BackendSpec], settings: StepSettings, config: Any
    ) -> list[str]:
        """What the reader of a row with these backends must know."""
        if self.on_cpu:
            return []
        lacks_fp8 = settings.active_precision == "fp8" and self.capability < (8, 9)
        unnamed = not self.is_here and self.card is None
        found = {
            CUDA_NOTE: True,
            "The engines are a Hopper card's: name yours with --gpu.": bool(specs) and unnamed,
            "This format is emulated on that GPU.": any(map(self.emulates, specs)),
            "The active layers' FP8 is emulated on that GPU.": lacks_fp8,
            _OLD_CARD: not self.is_here and self.capability < PYPI_MIN_CAPABILITY,
            _STAND_IN: any(map(self._overstates, specs)),
            UNFUSED_ATTENTION: self.unfused_attention(config),
        }
        return [note for note, holds in found.items() if holds]

    def unfused_attention(self, config: Any) -> bool:
        """Up to torch 2.13, grouped queries need FlashAttention."""
        text = config.get_text_config()
        heads = getattr(text, "num_attention_heads", None)
        grouped = getattr(text, "num_key_value_heads", None) not in (None, heads)
        return grouped and not self.has_flash_attention

    @property
    def has_flash_attention(self) -> bool:
        """On a GPU it needs 16 bits, and Ampere or newer."""
        return self.on_cpu or (self.capability >= (8, 0) and self.dtype != torch.float32)

    def _overstates(self, spec: BackendSpec) -> bool:
        engine, stand_in = self.engine(spec), self.backend(spec).engine_on(self.local)
        return stand_in == "emulated" != engine.name and not engine.dequantizes_whole_matrix

    def _costs(self, spec: BackendSpec) -> Costs:
        kind = (
            DecoderCosts
            if not self.is_here and self.engine(spec).dequantizes_whole_matrix
            else Costs
        )
        return kind(self.backend(spec), self.local, self.dtype)


def targeted(settings: EstimateSettings) -> tuple[Any, Target]:
    """The settings with the device and the compute dtype that a card decides."""
    card = None if settings.gpu is None else find_card(settings.gpu)
    if card:
        if (settings.device or "").lower() == "cpu":
            raise InputError("--gpu plans for a GPU, and --device for the CPU. Drop one of them.")
        dtype = settings.compute_dtype or default_gpu_dtype(card.capability, card.name)
        if dtype not in card.rates:
            raise InputError(f"The {card.name} has no {dtype}. Use --compute-dtype fp16.")
        device = settings.device or "cuda"
        settings = dataclasses.replace(settings, device=device, compute_dtype=dtype)
    settings, placement = placed(settings, must_exist=False)
    if settings.ranks > 1 and placement.device.index is not None:
        raise InputError("With --ranks each rank takes its own GPU. Use --device cuda.")
    return settings, Target(placement, settings.engine, card, settings.ranks)


# The memory that a worker takes beside its tensors.

# If the system does not report a peak: a little above what Linux showed with torch's CPU build.
_FALLBACK_BYTES = 768 * 2**20

# What glibc and oneDNN hold beside the live tensors: an allowance set above the runs in reports/.
_HEAP_SLACK_BYTES = 448 * 2**20
_GROWING_SLACK, _MOST_GROWING_SLACK_BYTES = 0.15, 512 * 2**20

# The CUDA figures are set above what reports/h200 shows.
# cuBLAS keeps a workspace for the forward thread and one for backward: 32 MiB each on Hopper.
CUDA_WORKSPACE_BYTES = 72 * 2**20
# Host memory with CUDA's libraries loaded, which a CPU build of torch cannot show.
CUDA_HOST_BYTES = 1536 * 2**20
_CUDA_CONTEXT_BYTES = 2**30
# For the buffers of a communicator. This one is a guess: nothing has run over NCCL.
NCCL_BYTES = 2**30

_SCRIPT = """
import torch, transformers.models.llama.modeling_llama
import qrotary_bench as qr, qrotary_bench.memory, qrotary_bench.training.run
from qrotary_bench.machine.devices import import_unavailable_reason
from qrotary_bench.machine.host import peak_rss_bytes
import_unavailable_reason("bitsandbytes")
layer = qr.RotaryLinear.from_linear(torch.nn.Linear(64, 64), "msamp-fp8", master="none")
layer.freeze()
layer(torch.ones(64, 64, requires_grad=True)).sum().backward()
print(peak_rss_bytes())
"""


def resident(runtime: int, tensors: int) -> int:
    """What the system sees of a process that holds this much in tensors."""
    slack = min(_GROWING_SLACK * tensors, _MOST_GROWING_SLACK_BYTES) + _HEAP_SLACK_BYTES
    return round(runtime + tensors + slack)


def cuda_need(tensors: int) -> int:
    """What the driver sees of a process whose allocator peaks at that much."""
    cached = max(0.1 * tensors, min(0.35 * tensors, 1536 * 2**20))
    return round(_CUDA_CONTEXT_BYTES + tensors + cached)


@functools.cache
def runtime_bytes() -> "Future[int]":
    """Measured in a process like a worker. It starts at once, and runs while the caller traces."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(_measure)
    pool.shutdown(wait=False)
    return future


def _measure() -> int:
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    try:
        done = subprocess.run(
            [sys.executable, "-c", _SCRIPT],
            capture_output=True,
            env=environment,
            timeout=600,
            check=True,
        )
        return int(done.stdout.split()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return _FALLBACK_BYTES
