"""What a run ran on."""

import contextlib
import importlib.metadata
import os
import platform
import sys
from pathlib import Path
from typing import Any

import torch

import qrotary_bench

_LIBRARIES = [
    "torch",
    "transformers",
    "numpy",
    "numba",
    "triton",
    "bitsandbytes",
    "torchao",
    "transformer_engine",
    "msamp",
    "peft",
    "badam",
]


def versions() -> dict[str, str]:
    """Of the libraries that this process used."""
    found = {"python": platform.python_version(), "qrotary-bench": qrotary_bench.__version__}
    for name in filter(sys.modules.__contains__, _LIBRARIES):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def hardware(device: torch.device) -> dict[str, Any]:
    """Times are compared only between runs for which all of this is equal."""
    return {
        "cpu": _cpu_name(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }


def _cpu_name() -> str:
    with contextlib.suppress(OSError, IndexError):
        line = Path("/proc/cpuinfo").read_text().split("model name")[1].partition("\n")[0]
        return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
