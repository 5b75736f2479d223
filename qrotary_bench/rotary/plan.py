"""What becomes of each Parameter: quantized or dense, and rotating, always trained or never."""

import collections
import contextlib
import dataclasses
import functools
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from qrotary_bench.backends.mapping import ModelNames
from qrotary_bench.errors import InputError
from qrotary_bench.machine.distributed import Ranks
from qrotary_bench.rotary import discovery
from qrotary_bench.rotary.layers import (
    VOCABULARY_LAYOUT,
    RotaryEmbedding,
    is_bias,
    is_plain_embedding,
    match_experts,
)
from qrotary_bench.rotary.linear import RotaryLinear, RotaryModule, computes_linear, linear_layout
from qrotary_bench.rotary.lora import AdaptedLinear
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.rotary.weights.weight import Layout

# Which of the packed matrices get an adapter.


class Mount(NamedTuple):
    """A module to replace. A module that is mounted twice has two."""

    path: str
    module: nn.Module
    wrapper: type[RotaryModule]
    layout: Layout


def with_adapters(
    mounts: Sequence[Mount], packed: Mapping[nn.Parameter, str], rotates: bool
) -> tuple[list[Mount], dict[str, str]]:
    """The mounts, and by name why each other packed matrix has no adapter."""
    reasons = {}
    for mount in mounts:
        for parameter in filter(packed.__contains__, mount.module.parameters(recurse=False)):
            if mount.layout == VOCABULARY_LAYOUT:
                reasons[parameter] = "the embedding or the head"
            elif not parameter.requires_grad:
                reasons[parameter] = "not to be trained"
            elif hasattr(mount.module, "adapter" if parameter.dim() == 2 else "adapted"):
                reasons[parameter] = "a layer with an adapter of its own"
    if len(reasons) == len(packed):
        problem = "No packed linear layer can take an adapter"
        if not rotates:
            raise InputError(f"{problem}, so nothing would train. Drop skip, or active_blocks=0.")
        warnings.warn(f"{problem}, so the blocks rotate without any.", stacklevel=5)
    mounts = [
        mount._replace(wrapper=AdaptedLinear)
        if mount.wrapper is RotaryLinear and mount.module.weight not in reasons
        else mount
        for mount in mounts
    ]
    return mounts, {packed[parameter]: reason for parameter, reason in reasons.items()}


# What becomes of each Parameter: packed or dense; rotating, always training or never.

# The vendors' kernels count a matrix's weights in 32 bits.
MAX_MATRIX_WEIGHTS = 2**31 - 1

_SKIPPED, _THROUGHOUT = "matched by skip", "trains throughout"
# Linear layers whose weight the module around them uses itself.
_READ_DIRECTLY = (".dt_proj", ".correction_coefs", ".prediction_coefs", ".router.classifier")


class DenseTensor(NamedTuple):
    name: str
    nbytes: int
    reason: str


class Block(NamedTuple):
    name: str
    module: nn.Module | None  # None for the embedding and head, which are not one module.
    parameters: list[nn.Parameter]  # Only those that train.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    blocks: list[Block]  # Lowest first. A block with nothing to train is never active.
    mounts: list[Mount]
    packed: dict[nn.Parameter, str]
    sizes: dict[nn.Parameter, int]  # Of the packed ones. A rank may hold less of one later.
    throughout: list[nn.Parameter]
    dense: list[DenseTensor]
    unadapted: dict[str, str]  # If adapters were asked for: why a packed matrix has none.


def make_plan(model: nn.Module, settings: RotationSettings) -> Plan:
    """Look at the model without changing it."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    stack = discovery.find_blocks(model, settings.blocks)
    inside = {inner for block in stack.values() for inner in block.modules()}
    outside = {n: m for n, m in model.named_modules() if n and m not in inside}
    vocabulary = discovery.find_vocabulary(model, outside)
    known = "heads_are_marked" in vars(model)
    heads = {} if known else discovery.find_task_heads(model, stack, outside, vocabulary)
    in_blocks = {parameter for block in stack.values() for parameter in block.parameters()}
    throughout = selected(model, "train", settings.train) | set(marked_heads(model).values())
    throughout |= {p for head in heads.values() for p in head.parameters()} - in_blocks
    rest = [p for p in names if p not in in_blocks and p not in throughout]

    def trained(parameters: Sequence[nn.Parameter]) -> list[nn.Parameter]:
        return [p for p in parameters if p.requires_grad and p not in throughout]

    blocks = [Block(name, block, trained([*block.parameters()])) for name, block in stack.items()]
    if settings.embeddings == "rotate" and rest:
        first = next(iter(vocabulary), names[rest[0]].rpartition(".")[0])
        blocks.insert(0, Block(first, None, trained(rest)))
    if not any(block.parameters for block in blocks):
        raise InputError(
            "No block has a parameter to rotate: each is frozen already or matched by train=. "
            "Call requires_grad_(True) on those that should train."
        )
    reasons = dict.fromkeys(selected(model, "skip", settings.skip), _SKIPPED)
    reasons.update(dict.fromkeys(throughout, _THROUGHOUT))
    tables = set(vocabulary.values()) if settings.embeddings != "dense" else set()
    mounts = _mounts(model, inside, tables, reasons)
    _check_share(in_blocks, reasons, names)
    for parameter, name in names.items():
        if parameter not in reasons and parameter.shape[-2:].numel() > MAX_MATRIX_WEIGHTS:
            raise InputError(
                f"{name} has shape {tuple(parameter.shape)}, over the limit of "
                f"{MAX_MATRIX_WEIGHTS:,} weights in a packed matrix. Check the config, or skip it."
            )
    packed = {p: name for p, name in names.items() if p not in reasons}
    unadapted: dict[str, str] = {}
    if settings.adapter_rank:
        mounts, unadapted = with_adapters(mounts, packed, settings.mode.rotates)
    return Plan(
        blocks=blocks,
        mounts=mounts,
        packed=packed,
        sizes={parameter: parameter.numel() for parameter in packed},
        unadapted=unadapted,
        throughout=[p for p in names if p in throughout and p.requires_grad],
        dense=[
            DenseTensor(name, p.nbytes, reasons[p]) for p, name in names.items() if p in reasons
        ],
    )


def mark_heads(model: nn.Module, names: Sequence[str]) -> None:
    """Have those Parameters train at every step, in a rotation and in the baselines alike."""
    vars(model)["heads_are_marked"] = True
    for name in names:
        vars(model.get_parameter(name))["is_task_head"] = True


def marked_heads(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if "is_task_head" in vars(p)}


def selected(model: nn.Module, option: str, globs: Sequence[str]) -> set[nn.Parameter]:
    """The Parameters that a glob names, or that lie in a module that it names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    modules = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    chosen = discovery.matching(option, globs, [*modules, *parameters])
    return {p for name, p in parameters.items() if chosen & {name, *discovery.parents(name)}}


def _mounts(
    model: nn.Module,
    inside: set[nn.Module],
    tables: set[nn.Module],
    reasons: dict[nn.Parameter, str],
) -> list[Mount]:
    """The modules to replace. Adds to `reasons` why each other Parameter stays dense."""
    modules = dict(model.named_modules(remove_duplicate=False))
    candidates, layouts = [], collections.defaultdict(set)
    for path, module in modules.items():
        verdict: Mount | str = "outside the blocks"
        if module in tables:
            verdict = _vocabulary_mount(path, module)
        elif module in inside:
            verdict = _block_mount(path, module, modules[path.rpartition(".")[0]])
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.dim() < 2 or is_bias(name):
                reasons.setdefault(parameter, "not a matrix")
            elif isinstance(verdict, str):
                reasons.setdefault(parameter, verdict)
            elif type(parameter) is not nn.Parameter or not parameter.is_floating_point():
                reasons.setdefault(parameter, "already quantized, or a tensor subclass")
            else:
                layouts[parameter].add(verdict.layout)
                candidates.append((verdict, parameter))
    for parameter, found in layouts.items():
        if len(found) > 1:
            reasons.setdefault(parameter, "shared by layers that lay it out differently")
    refused = {mount.module: reasons[p] for mount, p in candidates if p in reasons}
    for mount, parameter in candidates:  # A module's matrices are packed together or not at all.
        if mount.module in refused:
            reasons.setdefault(parameter, refused[mount.module])
    return list({m.path: m for m, _ in candidates if m.module not in refused}.values())


def _block_mount(path: str, module: nn.Module, parent: nn.Module) -> Mount | str:
    if kind := match_experts(module):
        return Mount(path, module, *kind)
    layout = linear_layout(module)
    if layout is None:
        return f"held by {type(module).__name__}, which is not a linear layer"
    if isinstance(parent, nn.MultiheadAttention) or path.endswith(_READ_DIRECTLY):
        return f"read directly by {type(parent).__name__}"
    if not computes_linear(module, layout):
        return f"{type(module).__name__} has a forward of its own"
    return Mount(path, module, RotaryLinear, layout)


def _vocabulary_mount(path: str, module: nn.Module) -> Mount | str:
    if is_plain_embedding(module):
        return Mount(path, module, RotaryEmbedding, VOCABULARY_LAYOUT)
    if linear_layout(module) == Layout() and computes_linear(module, Layout()):
        return Mount(path, module, RotaryLinear, VOCABULARY_LAYOUT)
    return f"{type(module).__name__} has a forward of its own"


def _check_share(
    in_blocks: set[nn.Parameter], reasons: dict[nn.Parameter, str], names: dict[nn.Parameter, str]
) -> None:
    """A model that is called compressed must not be mostly dense without the user's knowing."""
    asked = (_SKIPPED, _THROUGHOUT)
    matrices = [p for p in names if p in in_blocks and p.dim() > 1 and reasons.get(p) not in asked]
    left = [parameter for parameter in matrices if parameter in reasons]
    share = sum(p.numel() for p in left) / max(1, sum(p.numel() for p in matrices))
    if share <= 0.25:
        return
    largest = max(left, key=lambda parameter: parameter.numel())
    message = (
        f"{share:.0%} of the blocks' weights cannot be packed. The largest is {names[largest]}, "
        f"{reasons[largest]}. To rotate with them dense, name them in skip=."
    )
    if share > 0.75:
        raise InputError(message)
    warnings.warn(message, stacklevel=5)


# A plan by its Parameters' names, as a backend map is matched against it.


def model_names(model: nn.Module, plan: Plan) -> ModelNames:
    aliases: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name)
    unpacked = {tensor.name: tensor.reason for tensor in plan.dense}
    return ModelNames({names[0]: names for names in aliases.values()}, unpacked)


# Which blocks the user's inputs reach, so that no visit goes to a tower that they never enter.

_MEDIA = re.compile("vision|visual|image|video|audio|speech|vq|CrossAttentionDecoderLayer")


class Reach:
    """A stack is idle if others have run with gradients in this lap or the last, and it has not.

    Stacks count as wholes, because a model may skip single blocks at random. Until something has
    run, those that are named for images or sound are taken to be idle, if `guesses`.
    """

    def __init__(self, blocks: Sequence[Block], guesses: bool) -> None:
        self._stacks = {i: _stack_of(block) for i, block in enumerate(blocks) if block.module}
        self._names = sorted(set(self._stacks.values()))
        self._likely = {name for name in self._names if not (guesses and _MEDIA.search(name))}
        self._ran: dict[str, bool] = {}  # Since `idle` was last called.
        self._laps: dict[str, int] = {}  # In which each last ran.

    @property
    def matters(self) -> bool:
        return len(self._names) > 1

    def watch(self, blocks: Sequence[Block]) -> contextlib.ExitStack:
        """Returns what removes the hooks."""
        hooks, entered = contextlib.ExitStack(), set[str]()
        for index, stack in self._stacks.items() if self.matters else ():
            block: Any = blocks[index].module
            # A model may call a block's `forward` or its layers, which passes the block's hooks by.
            for module in [block] if stack in entered else block.modules():
                note = functools.partial(_note, self._ran, stack)
                hooks.callback(module.register_forward_pre_hook(note).remove)
            entered.add(stack)
        return hooks

    def idle(self, lap: int) -> frozenset[int]:
        self._laps.update(dict.fromkeys(self._ran, lap))
        self._ran.clear()
        live = {name for name, last in self._laps.items() if last >= lap - 1}
        live = live or set(self._laps) or self._likely or set(self._names)
        return frozenset(index for index, stack in self._stacks.items() if stack not in live)

    def share(self, ranks: Ranks) -> None:
        """What ran on any rank counts on all."""
        if self.matters:
            ran = ranks.all_reduce_max(*(name in self._ran for name in self._names))
            self._ran.update(
                {name: True for name, has in zip(self._names, ran, strict=True) if has}
            )

    def state(self, lap: int) -> dict[str, int]:
        return {**self._laps, **dict.fromkeys(self._ran, lap)}

    def load(self, state: Mapping[str, int]) -> None:
        self._laps = {name: lap for name, lap in state.items() if name in self._names}
        self._ran.clear()


def _stack_of(block: Block) -> str:
    """A block that has a name and no number, as in a `ModuleDict`, is a stack of its own."""
    (parent, _, last), kind = block.name.rpartition("."), type(block.module).__name__
    # Llama 3.2's decoder has blocks that only images enter, among those that text does.
    return (parent if last.isdigit() else block.name) + f":{kind}" * bool(_MEDIA.search(kind))


def _note(ran: dict[str, bool], stack: str, module: nn.Module, args: Any) -> None:
    if torch.is_grad_enabled():
        ran[stack] = True
