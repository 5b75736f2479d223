"""Where a run computes, and in which precision."""

import os
import re
from typing import NamedTuple

import torch

from qrotary_bench.errors import InputError, UnavailableError
from qrotary_bench.machine import compat
from qrotary_bench.machine.precision import Precision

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
