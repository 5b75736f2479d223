"""The hardware, libraries and user code that a run ran on."""

import ast
import contextlib
import functools
import importlib.metadata
import importlib.util
import os
import platform
import sys
import sysconfig
from pathlib import Path
from typing import Any

import torch

import qrotary_bench

# What a run ran on.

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


# Which of the code on this machine is the user's, and the files that it lies in.

CODE = {".py", ".so", ".pyd", ".cu", ".cuh", ".cpp", ".c", ".h"}
_OURS = Path(__file__).parents[1]


def is_users(file: Path) -> bool:
    generated = file.name.startswith(("<frozen", "<string"))
    return not (_is_library(file) or file.is_relative_to(_OURS) or generated)


def loose_modules() -> list[str]:
    """The imported Python modules of the user's that belong to no installed distribution."""
    files = {name: getattr(m, "__dict__", {}) for name, m in list(sys.modules.items())}
    return [
        name
        for name, members in files.items()
        if members.get("__name__") == name and _is_loose(name, str(members.get("__file__")))
    ]


def with_imports(start: set[Path]) -> set[Path]:
    """Those files, and those of the user's that they import, however indirectly."""
    files, waiting = set(), start
    while waiting:
        files.update(waiting)
        imported = {name for file in waiting for name in _imports(file)}
        waiting = {file for name in imported for file in files_of(name, installed=False)} - files
    return files


def files_of(module: str, installed: bool) -> set[Path]:
    """Of its top-level package, without importing it. A library counts only if `installed`."""
    found = None
    with contextlib.suppress(ImportError, ValueError):
        found = importlib.util.find_spec(module.partition(".")[0])
    if found is None or found.name == _OURS.name:
        return set()
    folders = found.submodule_search_locations
    if not installed and _is_library(Path(str(found.origin or next(iter(folders or ()), "")))):
        return set()
    files = (
        [f for d in folders for f in Path(d).rglob("*")] if folders else [Path(str(found.origin))]
    )
    return {file for file in files if file.suffix in CODE and file.is_file()}


def _imports(file: Path) -> set[str]:
    names: set[str] = set()
    with contextlib.suppress(SyntaxError, ValueError):  # Not Python, or its worker will say so.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module)
    return names


def _is_library(file: Path) -> bool:
    installed = {"site-packages", "dist-packages"} & set(file.parts)
    return bool(installed) or file.is_relative_to(sysconfig.get_path("stdlib"))


@functools.cache
def _is_loose(name: str, file: str) -> bool:
    return file.endswith(".py") and is_users(Path(file)) and name.split(".")[0] not in _installed()


@functools.cache
def _installed() -> set[str]:
    """Editable installs too, which may be as large as torch."""
    return set(importlib.metadata.packages_distributions())
