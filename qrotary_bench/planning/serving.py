"""`--serve`: keeping `pick` and `mix` to what an inference server loads."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.backends.registry import build_backend
from qrotary_bench.errors import InputError
from qrotary_bench.models.served.container import Matrix, UnservableError
from qrotary_bench.models.served.plan import (
    FLOATS,
    ServingPlan,
    container_of,
    planned_matrices,
)
from qrotary_bench.rotary.fusing import fused_groups
from qrotary_bench.rotary.schedule import RotationSettings

# What `mix` chooses among under each server, unless it is given --backends.
DEFAULT_MIXES = {
    "vllm": "gptq-int4,int8",
    "transformers": "gptq-int4,int8",
    "llama.cpp": "gguf-q4_0,gguf-q8_0",
}


class Unit(NamedTuple):
    """Matrices that get one backend together, and the backends that they may get."""

    names: list[str]
    backends: list[str]


def refusal(server: str, model: nn.Module, matrices: Sequence[Matrix]) -> str | None:
    """Return why that program would not load these matrices of the model, or None."""
    try:
        ServingPlan(model, matrices).require(server)
    except UnservableError as error:
        return str(error)
    return None


def mixable(
    server: str, backends: Mapping[str, Backend], named: Sequence[str], log: Callable[[str], None]
) -> dict[str, Backend]:
    """Keep the backends that one folder for the server can hold. Refuse a `named` other one."""
    kept, suggestion = {}, f"Use --backends {DEFAULT_MIXES[server]}, for example."
    for spec, backend in backends.items():
        container = container_of(backend)
        if container is None or server not in container.servers:
            cause = f"{server} does not load {spec}."
        elif container.name == "bitsandbytes" and _has_other_format(backends, spec):
            cause = f"A folder with {spec} can hold no other quantized format."
        else:
            kept[spec] = backend
            continue
        if spec in named:
            raise InputError(f"{cause} {suggestion}")
        log(f"Leaving out {spec}. {cause}")
    return kept


def _has_other_format(backends: Mapping[str, Backend], spec: str) -> bool:
    return any(container_of(b) is not FLOATS for name, b in backends.items() if name != spec)


def allocation_units(
    server: str | None,
    model: nn.Module,
    rotation: RotationSettings,
    backends: Mapping[str, Backend],
) -> list[Unit]:
    """Group the quantized matrices as the server fuses them. Without one, each stands alone."""
    planned = planned_matrices(model, BackendMap.uniform(build_backend("dense")), rotation)
    if server is None:
        return [Unit([matrix.name], [*backends]) for matrix in planned]
    fuses = any((container_of(backend) or FLOATS).fuses for backend in backends.values())
    group_of = {n: g[0] for g in fused_groups(m.name for m in planned) for n in g} if fuses else {}
    groups = collections.defaultdict(list)
    for matrix in planned:
        if matrix.is_experts and fuses:  # vLLM takes a format by layer, and transformers only one.
            group_of[matrix.name] = matrix.module if server == "vllm" else "experts"
        groups[group_of.get(matrix.name, matrix.name)].append(matrix)
    units, allowed = [], dict[tuple[object, ...], list[str]]()
    for group in groups.values():
        kind = tuple((re.sub(r"\.\d+\.", ".", m.name), m.shape) for m in group)
        if kind not in allowed:  # Every block has the same kinds, and each check walks the model.
            allowed[kind] = _allowed_backends(server, model, group, backends)
        units.append(Unit([matrix.name for matrix in group], allowed[kind]))
    return units


def _allowed_backends(
    server: str, model: nn.Module, group: Sequence[Matrix], backends: Mapping[str, Backend]
) -> list[str]:
    refusals = {
        spec: refusal(server, model, [matrix._replace(backend=backend) for matrix in group])
        for spec, backend in backends.items()
    }
    if all(refusals.values()):
        raise InputError(f"None of the backends suits {server}. {next(iter(refusals.values()))}")
    return [spec for spec, reason in refusals.items() if not reason]
