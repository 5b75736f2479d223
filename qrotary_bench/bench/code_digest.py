"""Digests of the code that makes a run, so that a run of other code is not taken for today's."""

import ast
import contextlib
import functools
import hashlib
import importlib.util
import sysconfig
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

import qrotary_bench
from qrotary_bench.backends.formats import BUILT_IN
from qrotary_bench.backends.maps.rows import names_in
from qrotary_bench.backends.maps.spec import is_map
from qrotary_bench.backends.registry import GROUP
from qrotary_bench.files import digest_of

_CODE = {".py", ".so", ".pyd", ".cu", ".cuh", ".cpp", ".c", ".h"}
_NO_PART_OF_A_RUN = {"cli", "reports", "planning", "finetune", "integrations"}


def code_digests(spec: str, baseline: bool) -> dict[str, str]:
    """Of our own code, and of each plug-in that `spec` names."""
    digests, plugins = {"ours": _our_digest()}, entry_points(group=GROUP)
    for name in [] if baseline else names_in(spec):
        if name not in BUILT_IN and name in plugins.names:
            digests[f"plugin {name}" if is_map(spec) else "plugin"] = _plugin_digest(plugins[name])
    return digests


@functools.cache
def _our_digest() -> str:
    root = Path(qrotary_bench.__file__).parent
    files = sorted(root.rglob("*.py"))
    return digest_of([f for f in files if f.relative_to(root).parts[0] not in _NO_PART_OF_A_RUN])


def _plugin_digest(entry: EntryPoint) -> str:
    """Its version, its package, and the modules beside it that it imports."""
    version = entry.dist.version if entry.dist else ""
    own = [Path(str(file.locate())) for file in (entry.dist and entry.dist.files) or ()]
    files = {file for file in own if file.suffix in _CODE and file.is_file()}
    waiting = _files_of(entry.module, installed=True)
    while waiting:
        files.update(waiting)
        imported = {name for file in waiting for name in _imports(file)}
        waiting = {file for name in imported for file in _files_of(name, installed=False)} - files
    contents = sorted(digest_of([file]) for file in files)
    return hashlib.sha256(repr([entry.value, version, contents]).encode()).hexdigest()


def _files_of(module: str, installed: bool) -> set[Path]:
    """Of its top-level package, without importing it. A library counts only if `installed`."""
    found = None
    with contextlib.suppress(ImportError, ValueError):
        found = importlib.util.find_spec(module.partition(".")[0])
    if found is None or found.name == qrotary_bench.__name__:
        return set()
    if not installed and _is_library(Path(str(found.origin))):
        return set()
    folders = found.submodule_search_locations
    files = (
        [f for d in folders for f in Path(d).rglob("*")] if folders else [Path(str(found.origin))]
    )
    return {file for file in files if file.suffix in _CODE and file.is_file()}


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
