"""Identifying the hardware, library versions and user code that a run used."""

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

CODE_SUFFIXES = {".py", ".so", ".pyd", ".cu", ".cuh", ".cpp", ".c", ".h"}
_PACKAGE_DIR = Path(__file__).parents[1]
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


def library_versions() -> dict[str, str]:
    """Return the versions of Python, this package, and the libraries that this process imported."""
    result = {"python": platform.python_version(), "qrotary-bench": qrotary_bench.__version__}
    for name in filter(sys.modules.__contains__, _LIBRARIES):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            result[name] = importlib.metadata.version(name)
    return result


def describe_hardware(device: torch.device) -> dict[str, Any]:
    """Describe the hardware. Times are compared only between runs whose descriptions are equal."""
    return {
        "cpu": _cpu_name(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
    }


def _cpu_name() -> str:
    """Return the CPU's model name, which neither psutil nor `platform` reports on Linux."""
    with contextlib.suppress(OSError, IndexError):
        line = Path("/proc/cpuinfo").read_text().split("model name")[1].partition("\n")[0]
        return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def is_user_code(file: Path) -> bool:
    """Return whether a file is the user's code, and not a library's, ours or generated."""
    generated = file.name.startswith(("<frozen", "<string"))
    return not (_is_library(file) or file.is_relative_to(_PACKAGE_DIR) or generated)


def user_modules() -> list[str]:
    """Return the names of the user's imported modules that no installed distribution provides."""
    namespaces = {name: getattr(m, "__dict__", {}) for name, m in list(sys.modules.items())}
    return [
        name
        for name, members in namespaces.items()
        if members.get("__name__") == name and _is_user_module(name, str(members.get("__file__")))
    ]


def import_closure(start: set[Path]) -> set[Path]:
    """Return the files in `start`, and all the user's files that they import, transitively."""
    files, pending = set(), start
    while pending:
        files.update(pending)
        imported = {name for file in pending for name in _imported_modules(file)}
        pending = {
            file for name in imported for file in package_files(name, installed=False)
        } - files
    return files


def package_files(module: str, installed: bool) -> set[Path]:
    """Return the code files of a module's top-level package, without importing it."""
    spec = None
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(module.partition(".")[0])
    if spec is None or spec.name == _PACKAGE_DIR.name:
        return set()
    folders = spec.submodule_search_locations
    # A library counts only if `installed` is set.
    if not installed and _is_library(Path(str(spec.origin or next(iter(folders or ()), "")))):
        return set()
    files = (
        [f for d in folders for f in Path(d).rglob("*")] if folders else [Path(str(spec.origin))]
    )
    return {file for file in files if file.suffix in CODE_SUFFIXES and file.is_file()}


def _imported_modules(file: Path) -> set[str]:
    names: set[str] = set()
    with contextlib.suppress(SyntaxError, ValueError):  # Not Python, or the worker reports it.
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
def _is_user_module(name: str, file: str) -> bool:
    return (
        file.endswith(".py")
        and is_user_code(Path(file))
        and name.split(".")[0] not in _installed_packages()
    )


@functools.cache
def _installed_packages() -> set[str]:
    """Return the installed packages, including editable ones, which may be as large as torch."""
    return set(importlib.metadata.packages_distributions())
