"""The device that a run computes on: its availability, precision, streams, timer and RNG state."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from qrotary_bench.errors import InputError, UnavailableError, one_line
from qrotary_bench.machine import compat

T = TypeVar("T")

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_INSTALL_HINTS = {
    "triton": "It comes with CUDA builds of torch. Otherwise run: pip install triton",
    "qrotary_bench": "Use the Triton that comes with your torch.",
    "msamp": "Run it in MS-AMP's container, or give --python msamp-fp8=PATH.",
    "transformer_engine": 'Run: pip install --no-build-isolation "transformer_engine[pytorch]"',
}
# From torch 2.11 on, only the build for CUDA 12.6 has kernels for older GPUs, and it is not PyPI's.
PYPI_MIN_CAPABILITY = (7, 5)
# These have a T4's compute capability: GTX 16xx, MX450 and MX550, and T400 to T2000.
_NO_TENSOR_CORES = re.compile(r"GTX 16|\bMX\d|\bT\d{3,4}\b")


@dataclasses.dataclass(frozen=True)
class Precision:
    """A compute dtype, with the name that options give it."""

    name: str
    dtype: torch.dtype

    @classmethod
    def from_name(cls, name: str) -> "Precision":
        return cls(name, DTYPES[name])

    @property
    def scales_loss(self) -> bool:
        return self.dtype == torch.float16

    def autocast(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        """Return an autocast context. Weights are fp32, so fp32 leaves the caller's unchanged."""
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(device.type, self.dtype)


FP32 = Precision.from_name("fp32")


@functools.cache
def import_unavailable_reason(module: str) -> str | None:
    """Return why a module cannot be imported, with a remedy, or None if it can."""
    package = module.partition(".")[0]
    remedy = _INSTALL_HINTS.get(package, f"Run: pip install {package}")
    logger = logging.getLogger(package)
    level = logger.level
    logger.setLevel(logging.ERROR)  # bitsandbytes and torchao warn of extras that we do not use.
    try:
        importlib.import_module(module)
    except Exception as error:  # A Transformer Engine without its binaries raises RuntimeError.
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            return f"{package} is not installed. {remedy}"
        return f"{package} failed to import ({one_line(error)}). {remedy}"
    finally:
        logger.setLevel(level)
    return None


@functools.cache
def gpu_unavailable_reason(
    device: torch.device, capability: tuple[int, int] = (0, 0)
) -> str | None:
    """Return why `device` is not a GPU of at least that capability, with a remedy, or None."""
    remedy = "Use such a GPU, or engine auto for the same format here."
    need = "an NVIDIA GPU"
    if any(capability):
        need += " of compute capability {}.{} or more".format(*capability)
    if device.type != "cuda" or not torch.cuda.is_available():
        return f"it needs {need}. {remedy}"
    # ROCm reports a gfx number as the capability, and that says nothing about FP8.
    lacks_fp8 = bool(torch.version.hip) and capability >= (8, 9)
    if lacks_fp8 or torch.cuda.get_device_capability(device) < capability:
        return f"it needs {need}, not {torch.cuda.get_device_name(device)}. {remedy}"
    return None


class Placement(NamedTuple):
    device: torch.device
    precision: Precision

    @classmethod
    def resolve(cls, device: str | None, dtype: str | None, must_exist: bool = True) -> "Placement":
        """Validate `--device` and `--compute-dtype`, and fill in their defaults."""
        name = (device or str(default_device())).lower()
        if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
            raise InputError(f"There is no device {name!r}. Use cpu, cuda or cuda:N.")
        resolved = torch.device(name)
        if must_exist and not is_present(resolved):
            gpus = torch.cuda.device_count()
            raise InputError(
                f"There is no device {name}: torch sees {gpus} GPUs. Use --device cpu."
            )
        if must_exist:
            check_gpu_supported(resolved)
        return cls(resolved, Precision.from_name(dtype or _default_dtype(resolved)))

    @classmethod
    def from_name(cls, device: str, dtype: str) -> "Placement":
        """Rebuild a placement that another process has already resolved."""
        return cls(torch.device(device), Precision.from_name(dtype))

    def make_current(self) -> None:
        """Set the GPU that libraries allocate on. Call this only in a process that we own."""
        if self.device.index is not None:
            torch.cuda.set_device(self.device)

    def warning(self) -> str | None:
        """Return a warning if the device only emulates the compute dtype."""
        name = self.precision.name
        if self.device.type == "cpu" and name != "fp32" and not compat.has_native_cpu(name):
            return f"This CPU emulates {name}, many times slower. Use --compute-dtype fp32."
        on_gpu = self.device.type == "cuda" and is_present(self.device)
        if on_gpu and name == "bf16" and (native := _default_dtype(self.device)) != name:
            return f"This GPU emulates bf16, many times slower. Use --compute-dtype {native}."
        return None


def default_gpu_dtype(capability: tuple[int, int], name: str) -> str:
    """Return the dtype that a GPU's tensor cores compute in. Emulated bf16 is slower than fp32."""
    if capability >= (8, 0):
        return "bf16"
    return "fp16" if capability >= (7, 0) and not _NO_TENSOR_CORES.search(name) else "fp32"


def _default_dtype(device: torch.device) -> str:
    if device.type == "cpu":
        return "fp32"
    if not is_present(device):
        return "bf16"
    return default_gpu_dtype(
        torch.cuda.get_device_capability(device), torch.cuda.get_device_name(device)
    )


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def local_device() -> torch.device:
    """Return the default device: under torchrun this rank's GPU, unless the user has set one."""
    device, rank = default_device(), int(os.environ.get("LOCAL_RANK", 0))
    if device.type == "cpu" or rank < 1 or torch.cuda.current_device():
        return device
    return torch.device("cuda", rank % torch.cuda.device_count())


def is_present(device: torch.device) -> bool:
    return device.type == "cpu" or (device.index or 0) < torch.cuda.device_count()


def check_gpu_supported(device: torch.device) -> None:
    """Raise if torch was not built for this GPU. torch itself only warns, and fails at a launch."""
    if device.type != "cuda" or not is_present(device):
        return
    archs, capability = torch.cuda.get_arch_list(), torch.cuda.get_device_capability(device)
    if not archs or any(_arch_supports(arch, capability) for arch in archs):
        return
    remedy = "Install a build for this GPU from https://pytorch.org/get-started/locally/"
    if (5, 0) <= capability < PYPI_MIN_CAPABILITY:
        remedy = (
            "Install the build for CUDA 12.6: pip install "
            f"torch=={torch.__version__.partition('+')[0]}+cu126 "
            "--index-url https://download.pytorch.org/whl/cu126"
        )
    raise UnavailableError(
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}, "
        f"of compute capability {capability[0]}.{capability[1]}: it was built for "
        f"{', '.join(archs)}. {remedy}"
    )


def _arch_supports(arch: str, capability: tuple[int, int]) -> bool:
    """Return whether code that was built for `arch` runs on a GPU of that capability.

    Machine code (`sm`) runs on later GPUs of its major version, and PTX (`compute`) on all later
    ones. The suffix `f` limits either to its major version, and `a` to that exact capability.
    """
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", arch)
    if match is None:  # Accept names that we cannot parse, such as ROCm's.
        return True
    kind, built, suffix = match[1], (int(match[2]), int(match[3])), match[4]
    if suffix == "a":
        return capability == built
    return capability >= built and (capability[0] == built[0] or (kind, suffix) == ("compute", ""))


_COPY_STREAMS: dict[int, "torch.cuda.Stream"] = {}  # By GPU index.


def copy_stream(device: torch.device) -> "torch.cuda.Stream":
    """Return the GPU's side stream for copies to and from the host."""
    index = torch.cuda.current_stream(device).device_index
    if index not in _COPY_STREAMS:
        _COPY_STREAMS[index] = torch.cuda.Stream(device)
    return _COPY_STREAMS[index]


def start_copy_to_host(values: Tensor, pinned: Tensor) -> "torch.cuda.Event":
    """Start copying `values` to the host on a side stream, while the GPU quantizes and trains on.

    Return the event that marks the end of the copy. Until then `values` must not be written.
    """
    side = copy_stream(values.device)
    side.wait_stream(torch.cuda.current_stream(values.device))
    with torch.cuda.stream(side):
        pinned.copy_(values, non_blocking=True)
    values.record_stream(side)  # Its memory must not be reused before the copy ends.
    return side.record_event()


def wait_for_host_copies(device: torch.device) -> None:
    """Make the current stream wait for all copies to the host. The CPU does not wait."""
    if _COPY_STREAMS and device.type == "cuda":
        main = torch.cuda.current_stream(device)
        if main.device_index in _COPY_STREAMS:
            main.wait_stream(_COPY_STREAMS[main.device_index])


_paused_seconds = 0.0


def timed(device: torch.device, work: Callable[[], T]) -> tuple[T, float]:
    """Call `work`, and return its result and the seconds until the device had finished it."""
    if device.type != "cuda":
        start_time = _now()
        return work(), _now() - start_time
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        result = work()
        wait_for_host_copies(device)
        end.record()
        end.synchronize()
    return result, start.elapsed_time(end) / 1000


@contextlib.contextmanager
def pause_timer() -> Iterator[None]:
    """Exclude the enclosed code from what `timed` measures on a CPU."""
    global _paused_seconds
    start_time = time.perf_counter()
    try:
        yield
    finally:
        _paused_seconds += time.perf_counter() - start_time


def _now() -> float:
    return time.perf_counter() - _paused_seconds


def get_rng_states(device: torch.device) -> dict[str, torch.Tensor]:
    """Return the states of the RNGs that a step draws from, so that it can be repeated."""
    on_gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state(), **on_gpu}


def set_rng_states(states: dict[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)
