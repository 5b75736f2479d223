"""Whether a model can be served in given formats, by which programs, and in which dtype."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.backends.registry import build_backend
from qrotary_bench.errors import InputError
from qrotary_bench.models.empty import non_text_parameters
from qrotary_bench.models.served.bnb import Bitsandbytes
from qrotary_bench.models.served.compressed import CompressedTensors
from qrotary_bench.models.served.container import Container, Matrix, UnservableError
from qrotary_bench.models.served.gpt_oss import GptOss
from qrotary_bench.models.served.keys import stored_layers
from qrotary_bench.models.served.llama_cpp import LlamaCpp
from qrotary_bench.rotary.fusing import fused_groups
from qrotary_bench.rotary.layers import VOCABULARY_LAYOUT
from qrotary_bench.rotary.linear import rotary_weights
from qrotary_bench.rotary.lora import base_parameters
from qrotary_bench.rotary.plan import make_plan, model_names
from qrotary_bench.rotary.schedule import RotationSettings

FLOATS = Container()
_CONTAINERS = (FLOATS, CompressedTensors(), Bitsandbytes(), LlamaCpp())
_GPT_OSS = GptOss()
# Linear layers that servers always build unquantized: routers, and part of a sparse attention.
_UNQUANTIZED = re.compile(
    r"\.(gate|router(\.layer|\.proj)?|shared_expert_gate|indexer\.(wk|weights_proj))$"
)
_NEAREST = {
    **dict.fromkeys(("bnb-blockwise", "torchao-int8"), "int8"),
    **dict.fromkeys(("msamp-fp8", "te-fp8", "torchao-fp8"), "fp8-rowwise"),
}


def container_of(backend: Backend) -> Container | None:
    """Return how a folder stores that format, or None if no server loads it."""
    return next((container for container in _CONTAINERS if container.holds(backend)), None)


def nearest_served(backend: Backend) -> str:
    """Name the served format that is most like one that is not. For a plug-in, that is bf16."""
    return _NEAREST.get(backend.name, "bf16")


def planned_matrices(
    model: nn.Module, backends: BackendMap, settings: RotationSettings
) -> list[Matrix]:
    """Return what a rotation with these settings would quantize of a plain model."""
    plan = make_plan(model, settings)
    names = model_names(model, plan)
    backends.assign_globs(names)
    layouts = {p: mount.layout for mount in plan.mounts for p in mount.module.parameters(False)}
    return [
        Matrix(name, backends.for_matrix(*names.aliases[name]), layouts[parameter], parameter.shape)
        for parameter, name in plan.quantized.items()
    ]


def live_matrices(model: nn.Module) -> list[Matrix]:
    return [Matrix(w.name, w.backend, w.layout, w.shape) for w in rotary_weights(model)]


class ServingPlan:
    """The format of each of a model's matrices, checked against the rules of the servers.

    Building one raises `UnservableError` if no folder can hold them. The embedding, the head,
    routers and vision or audio towers stay unquantized, as does whatever has a plain float format.
    """

    def __init__(self, model: nn.Module, matrices: Sequence[Matrix]) -> None:
        towers = non_text_parameters(model)
        self.matrices = [
            matrix
            for matrix in matrices
            if matrix.layout != VOCABULARY_LAYOUT and not _UNQUANTIZED.search(matrix.module)
            if model.get_parameter(matrix.name) not in towers
        ]
        self.quantized = {m.name: m for m in self.matrices if container_of(m.backend) is not FLOATS}
        container = _common_container([*self.quantized.values()])
        self.container = container = (
            _GPT_OSS if _GPT_OSS.takes(model, self.quantized) else container
        )
        for matrix in self.quantized.values():
            if refusal := container.refusal(matrix):
                raise UnservableError(
                    f"{matrix.name} cannot be served in {matrix.format}: {refusal}"
                )
        container.check(self.matrices)
        experts = [m for m in self.quantized.values() if m.is_experts and container.stores_codes]
        if experts and not container.stacks_experts:
            stored_layers(model, experts[0])  # Raises if the files hold them in one tensor.
        groups = fused_groups(base_parameters(model))
        self.fused = groups if container.fuses else []
        for group in self.fused:
            self._check_fused(group)
        self.transformers_fault = container.transformers_fault(self.matrices)
        notes = [*map(container.note, self.quantized.values())]
        if any(container_of(m.backend) is not FLOATS for m in {*matrices} - {*self.matrices}):
            notes.append(
                "The embedding, the head, and any routers or towers are served unquantized."
            )
        unfusable = (len({n in self.quantized for n in group}) > 1 for group in groups)
        if container.stores_codes and any(unfusable):
            notes.append("Only transformers loads it: others fuse layers that differ in format.")
        if self.transformers_fault:
            notes.append(f"Serve it with vLLM, and not transformers: {self.transformers_fault}.")
        self.notes = [note for note in dict.fromkeys(notes) if note]

    @property
    def formats(self) -> list[str]:
        return list(dict.fromkeys(m.format for m in self.quantized.values() or self.matrices))

    @property
    def is_exact(self) -> bool:
        """Whether its backends leave every matrix as it is."""
        return all(matrix.backend.lossless for matrix in self.matrices)

    @property
    def servers(self) -> list[str]:
        """The programs that load the folder rightly."""
        faulty = ["transformers"] * bool(self.transformers_fault)
        return [server for server in self.container.servers if server not in faulty]

    def require(self, server: str) -> None:
        """Raise `UnservableError` unless that program loads the folder rightly."""
        if server not in self.container.servers:
            raise UnservableError(f"{server} does not load {' or '.join(self.formats)}.")
        if server == "transformers" and self.transformers_fault:
            raise UnservableError(f"transformers cannot load this: {self.transformers_fault}.")

    def dtype(self, original: torch.dtype | None, asked: torch.dtype | None = None) -> torch.dtype:
        """Return the dtype of the unquantized tensors, given that of the original checkpoint."""
        backends = [matrix.backend for matrix in self.quantized.values()]
        if micro := next(filter(self.container.needs_bf16, backends), None):
            if asked not in (None, torch.bfloat16):
                raise InputError(f"{micro.name} loads only in bfloat16. Leave the dtype out.")
            return torch.bfloat16
        names = set() if backends else {matrix.backend.name for matrix in self.matrices}
        own = torch.bfloat16 if "bf16" in names else torch.float16 if "fp16" in names else None
        if own and asked not in (None, own):
            raise InputError(f"The backend's dtype is {own}, and not {asked}. Leave the dtype out.")
        # In fp16, an fp16 model's untrained weights keep their bits.
        return own or asked or (torch.float16 if original == torch.float16 else torch.bfloat16)

    def commands(self, folder: Path, dtype: torch.dtype) -> list[str]:
        """Return the shell commands that serve a folder of this plan, if there are any."""
        return self.container.commands([*self.quantized.values()], folder, dtype)

    def _check_fused(self, group: Sequence[str]) -> None:
        formats = {n: self.quantized[n].format if n in self.quantized else "floats" for n in group}
        if other := next((name for name in group if formats[name] != formats[group[0]]), None):
            raise UnservableError(
                f"Servers fuse {group[0]} and {other}, so the two need one format, but they have "
                f"{formats[group[0]]} and {formats[other]}. Give both the same, as `mix --serve` "
                "does."
            )


def suggest_format(model: nn.Module, matrices: Sequence[Matrix]) -> tuple[str, str | None]:
    """Return a backend to export in, or "" for the matrices' own, and why those will not do."""
    try:
        ServingPlan(model, matrices)
        return "", None
    except UnservableError as error:
        reason = str(error)
    unserved = [matrix.backend for matrix in matrices if container_of(matrix.backend) is None]
    with contextlib.suppress(UnservableError):
        name = nearest_served(unserved[0]) if unserved else "bf16"
        backend = build_backend(name)
        ServingPlan(model, [matrix._replace(backend=backend) for matrix in matrices])
        return name, reason
    return "bf16", reason


def _common_container(matrices: Sequence[Matrix]) -> Container:
    used: dict[Container, Matrix] = {}
    for matrix in matrices:
        if (container := container_of(matrix.backend)) is None:
            nearest = nearest_served(matrix.backend)
            raise UnservableError(
                f"No server loads {matrix.backend.name}. The nearest format that is served is "
                f"{nearest}."
            )
        used.setdefault(container, matrix)
    if len(used) > 1:
        (first, a), (second, b), *_ = used.items()
        raise UnservableError(
            f"No folder holds both {first.name} and {second.name}, but {a.name} has {a.format} and "
            f"{b.name} has {b.format}. Use formats of one kind, as `mix --serve` does."
        )
    return next(iter(used), FLOATS)
