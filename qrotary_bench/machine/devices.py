"""The device that a run computes on: its precision, its streams and its clock."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from qrotary_bench.errors import InputError, UnavailableError, one_line
from qrotary_bench.machine import compat

# The dtypes that options name, and computing in one.


@dataclasses.dataclass(frozen=True)
class Precision:
    name: str
    dtype: torch.dtype

    @classmethod
    def named(cls, name: str) -> "Precision":
        return cls(name, DTYPES[name])

    @property
    def scales_loss(self) -> bool:
        return self.dtype == torch.float16

    def autocast(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        """Weights are fp32, so fp32 needs none, and leaves a caller's own autocast as it is."""
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(device.type, self.dtype)


DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FP32 = Precision.named("fp32")


# Whether a library or a GPU is there to be used. Each answer is a reason with its remedy.

_REMEDIES = {
    "triton": "It comes with CUDA builds of torch. Otherwise run: pip install triton",
    "qrotary_bench": "Use the Triton that comes with your torch.",
    "msamp": "Run it in MS-AMP's container, or give --python msamp-fp8=PATH.",
    "transformer_engine": 'Run: pip install --no-build-isolation "transformer_engine[pytorch]"',
}


@functools.cache
def import_problem(module: str) -> str | None:
    package = module.partition(".")[0]
    remedy = _REMEDIES.get(package, f"Run: pip install {package}")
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
def gpu_problem(device: torch.device, capability: tuple[int, int] = (0, 0)) -> str | None:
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


# Where a run computes, and in which precision.

# From torch 2.11 on, only the build for CUDA 12.6 has kernels for older GPUs, and it is not PyPI's.
OLDEST_IN_PYPI_TORCH = (7, 5)
# These have a T4's compute capability: GTX 16xx, MX450 and MX550, and T400 to T2000.
_NO_TENSOR_CORES = re.compile(r"GTX 16|\bMX\d|\bT\d{3,4}\b")


class Placement(NamedTuple):
    device: torch.device
    precision: Precision

    @classmethod
    def resolve(cls, device: str | None, dtype: str | None, must_exist: bool = True) -> "Placement":
        """From `--device` and `--compute-dtype` as they were typed, or left out."""
        name = (device or str(default_device())).lower()
        if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
            raise InputError(f"There is no device {name!r}. Use cpu, cuda or cuda:N.")
        found = torch.device(name)
        if must_exist and not is_present(found):
            gpus = torch.cuda.device_count()
            raise InputError(
                f"There is no device {name}: torch sees {gpus} GPUs. Use --device cpu."
            )
        if must_exist:
            require_kernels(found)
        return cls(found, Precision.named(dtype or _default_dtype(found)))

    @classmethod
    def named(cls, device: str, dtype: str) -> "Placement":
        """One that another process has resolved."""
        return cls(torch.device(device), Precision.named(dtype))

    def make_current(self) -> None:
        """For a process of our own: libraries put their tensors on the current GPU."""
        if self.device.index is not None:
            torch.cuda.set_device(self.device)

    def warning(self) -> str | None:
        name = self.precision.name
        if self.device.type == "cpu" and name != "fp32" and not compat.has_native_cpu(name):
            return f"This CPU emulates {name}, many times slower. Use --compute-dtype fp32."
        on_gpu = self.device.type == "cuda" and is_present(self.device)
        if on_gpu and name == "bf16" and (native := _default_dtype(self.device)) != name:
            return f"This GPU emulates bf16, many times slower. Use --compute-dtype {native}."
        return None


def gpu_dtype(capability: tuple[int, int], name: str) -> str:
    """The default one: what its tensor cores compute in. Emulated bf16 is slower than fp32."""
    if capability >= (8, 0):
        return "bf16"
    return "fp16" if capability >= (7, 0) and not _NO_TENSOR_CORES.search(name) else "fp32"


def _default_dtype(device: torch.device) -> str:
    if device.type == "cpu":
        return "fp32"
    if not is_present(device):
        return "bf16"
    return gpu_dtype(torch.cuda.get_device_capability(device), torch.cuda.get_device_name(device))


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def local_device() -> torch.device:
    """The default one, which under torchrun is this rank's GPU, unless the user has chosen one."""
    device, rank = default_device(), int(os.environ.get("LOCAL_RANK", 0))
    if device.type == "cpu" or rank < 1 or torch.cuda.current_device():
        return device
    return torch.device("cuda", rank % torch.cuda.device_count())


def is_present(device: torch.device) -> bool:
    return device.type == "cpu" or (device.index or 0) < torch.cuda.device_count()


def require_kernels(device: torch.device) -> None:
    """Refuse a GPU that this torch was not built for. torch only warns, and fails at a launch."""
    if device.type != "cuda" or not is_present(device):
        return
    built, capability = torch.cuda.get_arch_list(), torch.cuda.get_device_capability(device)
    if not built or any(_runs_on(code, capability) for code in built):
        return
    remedy = "Install a build for this GPU from https://pytorch.org/get-started/locally/"
    if (5, 0) <= capability < OLDEST_IN_PYPI_TORCH:
        remedy = (
            "Install the build for CUDA 12.6: pip install "
            f"torch=={torch.__version__.partition('+')[0]}+cu126 "
            "--index-url https://download.pytorch.org/whl/cu126"
        )
    raise UnavailableError(
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}, "
        f"of compute capability {capability[0]}.{capability[1]}: it was built for "
        f"{', '.join(built)}. {remedy}"
    )


def _runs_on(code: str, capability: tuple[int, int]) -> bool:
    """Machine code (`sm`) runs on later GPUs of its major version, and PTX (`compute`) on all later
    ones. The suffix `f` keeps either to its major version, and `a` to its very capability."""
    found = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", code)
    if found is None:  # Another kind of name, such as ROCm's, is no reason to refuse.
        return True
    kind, built, suffix = found[1], (int(found[2]), int(found[3])), found[4]
    if suffix == "a":
        return capability == built
    return capability >= built and (capability[0] == built[0] or (kind, suffix) == ("compute", ""))


# Masters go to the host on a stream of their own, while the GPU packs and trains on.

_SIDE: dict[int, "torch.cuda.Stream"] = {}


def download(values: Tensor, pinned: Tensor) -> "torch.cuda.Event":
    """Start the copy, and return the event of its end. Until then `values` must not be written."""
    main = torch.cuda.current_stream(values.device)
    if main.device_index not in _SIDE:
        _SIDE[main.device_index] = torch.cuda.Stream(values.device)
    side = _SIDE[main.device_index]
    side.wait_stream(main)
    with torch.cuda.stream(side):
        pinned.copy_(values, non_blocking=True)
    values.record_stream(side)  # Once freed, its memory is not handed out before the copy ends.
    return side.record_event()


def join_downloads(device: torch.device) -> None:
    """Make the current stream wait for them. The host does not wait."""
    if _SIDE and device.type == "cuda":
        main = torch.cuda.current_stream(device)
        if main.device_index in _SIDE:
            main.wait_stream(_SIDE[main.device_index])


# Timing on the device's own clock.

T = TypeVar("T")

_stopped_seconds = 0.0


def timed(device: torch.device, work: Callable[[], T]) -> tuple[T, float]:
    """The result, and the seconds until the device finished it."""
    if device.type != "cuda":
        began = _now()
        return work(), _now() - began
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        result = work()
        join_downloads(device)
        end.record()
        end.synchronize()
    return result, start.elapsed_time(end) / 1000


@contextlib.contextmanager
def clock_stopped() -> Iterator[None]:
    """On a CPU, `timed` leaves this stretch out."""
    global _stopped_seconds
    began = time.perf_counter()
    try:
        yield
    finally:
        _stopped_seconds += time.perf_counter() - began


def _now() -> float:
    return time.perf_counter() - _stopped_seconds


# The random generators that a step draws from, so that it can be taken again.


def generator_states(device: torch.device) -> dict[str, torch.Tensor]:
    on_gpu = {"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"cpu": torch.get_rng_state(), **on_gpu}


def restore_generators(states: dict[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(states["cpu"])
    if device.type == "cuda" and "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"], device)
