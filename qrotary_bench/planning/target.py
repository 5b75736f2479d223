"""The device that a plan is for, and the memory that a process takes on it beside its tensors."""

import dataclasses
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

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
from qrotary_bench.planning.costs import DequantizingCosts, MemoryCosts
from qrotary_bench.planning.gpus import Gpu, find_gpu
from qrotary_bench.planning.settings import EstimateSettings
from qrotary_bench.training.inputs import expand_specs, resolve_placement
from qrotary_bench.training.settings import StepSettings
from qrotary_bench.training.tiling import LONG_ROW_TOKENS

S = TypeVar("S", bound=EstimateSettings)

_DEFAULT_CAPABILITY = (9, 0)  # An absent GPU with no name counts as Hopper, which we have measured.
CUDA_NOTE = "The peak leaves out the CUDA context. Estimates were checked on an H100 and an H200."
_WORKSPACE_NOTE = "Its workspace is estimated from plain torch, which takes more than GPU kernels."
_OLD_GPU_NOTE = "That GPU needs torch's build for CUDA 12.6: PyPI's has no kernels for it."
UNFUSED_ATTENTION_NOTE = (
    "Attention is counted as unfused: torch 2.13 fuses grouped-query attention only with "
    "FlashAttention, which cannot run with that GPU and dtype."
)

# If the system reports no peak RSS: a little above what Linux showed with torch's CPU build.
_FALLBACK_BYTES = 768 * 2**20
# What glibc and oneDNN hold beside the live tensors: an allowance set above the runs in reports/.
_FIXED_SLACK_BYTES = 448 * 2**20
_RELATIVE_SLACK, _MAX_RELATIVE_SLACK_BYTES = 0.15, 512 * 2**20

# The CUDA figures are set above what reports/h200 shows.
# cuBLAS keeps a workspace for the forward thread and one for backward: 32 MiB each on Hopper.
CUDA_WORKSPACE_BYTES = 72 * 2**20
# Host memory with CUDA's libraries loaded, which a CPU build of torch cannot show.
CUDA_HOST_BYTES = 1536 * 2**20
_CUDA_CONTEXT_BYTES = 2**30

_MINIMAL_WORKER = """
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


class Target:
    """The `device` that a run will use, which need not be in this machine.

    Backends are measured on `local_device`: the same one if it `is_local`, and otherwise the CPU.
    `gpu` is the table's entry for `--gpu`, and None without that flag.
    """

    def __init__(
        self, placement: Placement, engine: str, gpu: Gpu | None = None, world_size: int = 1
    ) -> None:
        self.placement, self.gpu, self._engine, self.world_size = placement, gpu, engine, world_size
        self.device, self.dtype = placement.device, placement.precision.dtype
        self.on_cpu = self.device.type == "cpu"
        self.is_local = gpu is None and is_present(self.device)
        self.local_device = self.device if self.is_local else torch.device("cpu")
        self.capability = gpu.capability if gpu else _DEFAULT_CAPABILITY
        if self.is_local and not self.on_cpu:
            check_gpu_supported(self.device)
            self.capability = torch.cuda.get_device_capability(self.device)
        self.costs = functools.cache(self._build_costs)

    def run_specs(self, settings: EstimateSettings, log: Callable[[str], None]) -> list[RunSpec]:
        """Return `--backends`, with `all` expanded to those that would run on the device."""
        given, device = settings.backends, self.local_device
        if self.is_local:
            return list(dict.fromkeys(expand_specs(given, settings, device, log)))
        specs = []
        for spec in expand_specs(given, dataclasses.replace(settings, engine="auto"), device, log):
            try:
                if spec not in given:
                    self.engine(spec.backend.members["*"])
                specs.append(spec)
            except UnavailableError as error:
                log(f"Leaving out {spec}. {error}")
        return list(dict.fromkeys(specs))

    def local_backend(self, spec: BackendSpec) -> Backend:
        """Build a backend to measure. For an absent GPU, its engine is one that allocates alike."""
        backend, device = build_backend(spec, self._engine), self.local_device
        if not self.is_local:
            engines = [backend.planned_engine(self.capability), *backend.candidates.values()]
            names = [e.name for e in engines if e.allocates_like_gpu and e.name in ENGINE_NAMES]
            alike = (dataclasses.replace(backend, engine=name) for name in names)
            usable = (b for b in alike if not b.unavailable_reason(b.engine, device))
            backend = next(usable, backend)
        backend.engine_on(device)  # Raises if it cannot run.
        return backend

    def engine(self, spec: BackendSpec) -> Engine:
        backend = build_backend(spec, self._engine)
        if self.is_local:
            return backend.resolve_engine(self.device)
        return backend.planned_engine(self.capability)

    def is_lossless(self, spec: BackendSpec) -> bool:
        return build_backend(spec, self._engine).lossless

    def gemm_dtypes(self, spec: BackendSpec) -> tuple[str, ...]:
        return self.engine(spec).gemm_dtypes(self.local_backend(spec))

    def emulates(self, spec: BackendSpec) -> bool:
        """Return whether the GPU lacks kernels for a format, or tensor cores for its arithmetic."""
        weight_only = self.local_backend(spec).quantizer is None
        return self.engine(spec).name == "emulated" or not (weight_only or self.gemm_dtypes(spec))

    def notes(
        self, specs: Collection[BackendSpec], settings: StepSettings, config: Any
    ) -> list[str]:
        """Return the caveats of an estimate for these backends. `CUDA_NOTE` comes first."""
        if self.on_cpu:
            return []
        lacks_fp8 = settings.active_precision == "fp8" and self.capability < (8, 9)
        unnamed = not self.is_local and self.gpu is None
        conditions = {
            CUDA_NOTE: True,
            "The engines assume a Hopper GPU: name yours with --gpu.": bool(specs) and unnamed,
            "This format is emulated on that GPU.": any(map(self.emulates, specs)),
            "The active layers' FP8 is emulated on that GPU.": lacks_fp8,
            _OLD_GPU_NOTE: not self.is_local and self.capability < PYPI_MIN_CAPABILITY,
            _WORKSPACE_NOTE: any(map(self._overstates_workspace, specs)),
            UNFUSED_ATTENTION_NOTE: self.keeps_all_scores(config, settings.seq_len),
        }
        return [note for note, applies in conditions.items() if applies]

    def keeps_all_scores(self, config: Any, seq_len: int) -> bool:
        return self.has_unfused_attention(config) and seq_len <= LONG_ROW_TOKENS

    def has_unfused_attention(self, config: Any) -> bool:
        # Up to torch 2.13, only FlashAttention fuses grouped-query attention.
        text = config.get_text_config()
        heads = getattr(text, "num_attention_heads", None)
        grouped = getattr(text, "num_key_value_heads", None) not in (None, heads)
        return grouped and not self.has_flash_attention

    @property
    def has_flash_attention(self) -> bool:
        return self.on_cpu or (self.capability >= (8, 0) and self.dtype != torch.float32)

    def _overstates_workspace(self, spec: BackendSpec) -> bool:
        engine, local = self.engine(spec), self.local_backend(spec).engine_on(self.local_device)
        return local == "emulated" != engine.name and not engine.dequantizes_whole_matrix

    def _build_costs(self, spec: BackendSpec) -> MemoryCosts:
        dequantizes = not self.is_local and self.engine(spec).dequantizes_whole_matrix
        cls = DequantizingCosts if dequantizes else MemoryCosts
        return cls(self.local_backend(spec), self.local_device, self.dtype)


def resolve_target(settings: S) -> tuple[S, Target]:
    """Return the settings with their device and compute dtype resolved, and their target."""
    gpu = None if settings.gpu is None else find_gpu(settings.gpu)
    if gpu:
        if (settings.device or "").lower() == "cpu":
            raise InputError("--gpu plans for a GPU, and --device for the CPU. Drop one of them.")
        dtype = settings.compute_dtype or default_gpu_dtype(gpu.capability, gpu.name)
        if dtype not in gpu.peak_flops:
            raise InputError(f"The {gpu.name} does not support {dtype}. Use --compute-dtype fp16.")
        device = settings.device or "cuda"
        settings = dataclasses.replace(settings, device=device, compute_dtype=dtype)
    settings, placement = resolve_placement(settings, must_exist=False)
    if settings.ranks > 1 and placement.device.index is not None:
        raise InputError("With --ranks each rank takes its own GPU. Use --device cuda.")
    return settings, Target(placement, settings.engine, gpu, settings.ranks)


def process_rss_bytes(runtime_bytes: int, tensor_bytes: int) -> int:
    """Predict the RSS of a process from its runtime's own memory and its tensors."""
    slack = min(_RELATIVE_SLACK * tensor_bytes, _MAX_RELATIVE_SLACK_BYTES) + _FIXED_SLACK_BYTES
    return round(runtime_bytes + tensor_bytes + slack)


def process_cuda_bytes(tensor_bytes: int) -> int:
    """Predict a process's GPU memory: its tensors, the allocator's cache and the CUDA context."""
    cached = max(0.1 * tensor_bytes, min(0.35 * tensor_bytes, 1536 * 2**20))
    return round(_CUDA_CONTEXT_BYTES + tensor_bytes + cached)


@functools.cache
def start_measuring_runtime() -> "Future[int]":
    """Measure the RSS of a worker without a model. It runs in the background, beside a trace."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(_measure_runtime_bytes)
    pool.shutdown(wait=False)
    return future


def _measure_runtime_bytes() -> int:
    command = [sys.executable, "-c", _MINIMAL_WORKER]
    env = {**os.environ, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    try:
        process = subprocess.run(command, capture_output=True, env=env, timeout=600, check=True)
        return int(process.stdout.split()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return _FALLBACK_BYTES
