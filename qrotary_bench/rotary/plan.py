"""Deciding for each Parameter whether it is quantized, and whether and when it trains.

The reasons in `Plan.dense` and `Plan.unadapted` are stored in records, so their wording is fixed.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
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

_MAX_MATRIX_WEIGHTS = 2**31 - 1  # The vendors' kernels count a matrix's weights in 32 bits.
_SKIPPED, _ALWAYS_TRAINED = "matched by skip", "trains throughout"
# Linear layers whose parent module uses their weight directly, instead of calling them.
_READ_DIRECTLY = (".dt_proj", ".correction_coefs", ".prediction_coefs", ".router.classifier")
_MEDIA = re.compile("vision|visual|image|video|audio|speech|vq|CrossAttentionDecoderLayer")


class Mount(NamedTuple):
    """A module to replace with a `wrapper`. One that has two paths in the model has two mounts."""

    path: str
    module: nn.Module
    wrapper: type[RotaryModule]
    layout: Layout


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
    quantized: dict[nn.Parameter, str]  # The matrices to quantize, with their names.
    always_trained: list[nn.Parameter]  # These train at every step, as a task head does.
    dense: list[DenseTensor]
    unadapted: dict[str, str]  # Under LoRA, why each of these quantized matrices has no adapter.


def make_plan(model: nn.Module, settings: RotationSettings) -> Plan:
    """Plan a rotation of `model`, without changing it."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    stack = discovery.find_blocks(model, settings.blocks)
    inside = {inner for block in stack.values() for inner in block.modules()}
    outside = {n: m for n, m in model.named_modules() if n and m not in inside}
    vocabulary = discovery.find_vocabulary(model, outside)
    is_marked = "heads_are_marked" in vars(model)
    heads = {} if is_marked else discovery.find_task_heads(model, stack, outside, vocabulary)
    in_blocks = {parameter for block in stack.values() for parameter in block.parameters()}
    always = select_parameters(model, "train", settings.train) | set(marked_heads(model).values())
    always |= {p for head in heads.values() for p in head.parameters()} - in_blocks
    rest = [p for p in names if p not in in_blocks and p not in always]

    def rotating(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        return [p for p in parameters if p.requires_grad and p not in always]

    blocks = [Block(name, block, rotating(block.parameters())) for name, block in stack.items()]
    if settings.embeddings == "rotate" and rest:
        first = next(iter(vocabulary), names[rest[0]].rpartition(".")[0])
        blocks.insert(0, Block(first, None, rotating(rest)))
    if not any(block.parameters for block in blocks):
        raise InputError(
            "No block has a parameter to rotate: each is frozen already or matched by train=. "
            "Call requires_grad_(True) on those that should train."
        )
    reasons = dict.fromkeys(select_parameters(model, "skip", settings.skip), _SKIPPED)
    reasons.update(dict.fromkeys(always, _ALWAYS_TRAINED))
    tables = set(vocabulary.values()) if settings.embeddings != "dense" else set()
    mounts = _find_mounts(model, inside, tables, reasons)
    _check_dense_fraction(in_blocks, reasons, names)
    for parameter, name in names.items():
        if parameter not in reasons and parameter.shape[-2:].numel() > _MAX_MATRIX_WEIGHTS:
            raise InputError(
                f"{name} has shape {tuple(parameter.shape)}, over the limit of "
                f"{_MAX_MATRIX_WEIGHTS:,} weights in a quantized matrix. Check the config, or "
                "name it in skip=."
            )
    quantized = {p: name for p, name in names.items() if p not in reasons}
    unadapted: dict[str, str] = {}
    if settings.adapter_rank:
        mounts, unadapted = _plan_adapters(mounts, quantized, settings)
    return Plan(
        blocks=blocks,
        mounts=mounts,
        quantized=quantized,
        unadapted=unadapted,
        always_trained=[p for p in names if p in always and p.requires_grad],
        dense=[
            DenseTensor(name, p.nbytes, reasons[p]) for p, name in names.items() if p in reasons
        ],
    )


def model_names(model: nn.Module, plan: Plan) -> ModelNames:
    """Return the names of the model's Parameters, which a backend map is matched against."""
    aliases: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        aliases.setdefault(parameter, []).append(name)
    dense_reasons = {tensor.name: tensor.reason for tensor in plan.dense}
    return ModelNames({names[0]: names for names in aliases.values()}, dense_reasons)


def mark_heads(model: nn.Module, names: Sequence[str]) -> None:
    """Make the named Parameters train at every step, in a rotation and in the baselines alike."""
    vars(model)["heads_are_marked"] = True
    for name in names:
        vars(model.get_parameter(name))["is_task_head"] = True


def marked_heads(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if "is_task_head" in vars(p)}


def select_parameters(model: nn.Module, option: str, globs: Sequence[str]) -> set[nn.Parameter]:
    """Return the Parameters that a glob matches, or that lie in a module that one matches."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    modules = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    matches = discovery.match_globs(option, globs, [*modules, *parameters])
    return {p for name, p in parameters.items() if matches & {name, *discovery.parent_names(name)}}


def _find_mounts(
    model: nn.Module,
    inside: set[nn.Module],
    tables: set[nn.Module],
    reasons: dict[nn.Parameter, str],
) -> list[Mount]:
    """Return the modules to replace, and add to `reasons` why each other Parameter stays dense."""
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
    for parameter, its_layouts in layouts.items():
        if len(its_layouts) > 1:
            reasons.setdefault(parameter, "shared by layers that lay it out differently")
    refused = {mount.module: reasons[p] for mount, p in candidates if p in reasons}
    for mount, parameter in candidates:  # A module's matrices are all quantized, or none is.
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


def _plan_adapters(
    mounts: Sequence[Mount], quantized: Mapping[nn.Parameter, str], settings: RotationSettings
) -> tuple[list[Mount], dict[str, str]]:
    """Return the mounts with LoRA layers among them, and why each other matrix gets no adapter."""
    reasons = {}
    for mount in mounts:
        for parameter in filter(quantized.__contains__, mount.module.parameters(recurse=False)):
            if mount.layout == VOCABULARY_LAYOUT:
                reasons[parameter] = "the embedding or the head"
            elif not parameter.requires_grad:
                reasons[parameter] = "not to be trained"
            elif hasattr(mount.module, "adapter" if parameter.dim() == 2 else "adapted"):
                reasons[parameter] = "a layer with an adapter of its own"
    eligible = {
        name: parameter for parameter, name in quantized.items() if parameter not in reasons
    }
    targeted = discovery.match_adapter_targets(settings.adapter_targets, list(eligible))
    reasons.update({p: "not a target" for name, p in eligible.items() if name not in targeted})
    if len(reasons) == len(quantized):
        cause = "No quantized linear layer can take a LoRA adapter"
        if not settings.mode.rotates:
            raise InputError(f"{cause}, so nothing would train. Drop skip or active_blocks=0.")
        warnings.warn(f"{cause}, so the blocks rotate without any.", stacklevel=5)
    mounts = [
        mount._replace(wrapper=AdaptedLinear)
        if mount.wrapper is RotaryLinear and mount.module.weight not in reasons
        else mount
        for mount in mounts
    ]
    return mounts, {quantized[parameter]: reason for parameter, reason in reasons.items()}


def _check_dense_fraction(
    in_blocks: set[nn.Parameter], reasons: dict[nn.Parameter, str], names: dict[nn.Parameter, str]
) -> None:
    """Warn or raise if much of the blocks stays unquantized without the user having asked."""
    asked = (_SKIPPED, _ALWAYS_TRAINED)
    matrices = [p for p in names if p in in_blocks and p.dim() > 1 and reasons.get(p) not in asked]
    dense = [parameter for parameter in matrices if parameter in reasons]
    fraction = sum(p.numel() for p in dense) / max(1, sum(p.numel() for p in matrices))
    if fraction <= 0.25:
        return
    largest = max(dense, key=lambda parameter: parameter.numel())
    message = (
        f"{fraction:.0%} of the blocks' weights cannot be quantized. The largest is "
        f"{names[largest]}, {reasons[largest]}. To leave them unquantized, name them in skip=."
    )
    if fraction > 0.75:
        raise InputError(message)
    warnings.warn(message, stacklevel=5)


class ReachTracker:
    """Tracks which blocks the inputs reach, so that an unused tower gets no active period.

    A stack of blocks is idle if others have run with gradients in this lap or the last, and it has
    not. Whole stacks count, because a model may skip single blocks at random. With `guess_by_name`,
    stacks named for images or sound are presumed idle until something has run.
    """

    def __init__(self, blocks: Sequence[Block], guess_by_name: bool) -> None:
        self._stacks = {i: _stack_of(block) for i, block in enumerate(blocks) if block.module}
        self._names = sorted(set(self._stacks.values()))
        self._presumed_live = {n for n in self._names if not (guess_by_name and _MEDIA.search(n))}
        self._ran: dict[str, bool] = {}  # The stacks that ran since `idle_blocks` was last called.
        self._last_lap: dict[str, int] = {}  # The lap in which each stack last ran.

    def watch(self, blocks: Sequence[Block]) -> contextlib.ExitStack:
        """Register the forward hooks. Closing the result removes them."""
        hooks, entered = contextlib.ExitStack(), set[str]()
        for index, stack in self._stacks.items() if len(self._names) > 1 else ():
            block: Any = blocks[index].module
            # A model may call a block's `forward` or its layers, which bypasses the block's hooks.
            for module in [block] if stack in entered else block.modules():
                record = functools.partial(_record_forward, self._ran, stack)
                hooks.callback(module.register_forward_pre_hook(record).remove)
            entered.add(stack)
        return hooks

    def idle_blocks(self, lap: int) -> frozenset[int]:
        self._last_lap.update(dict.fromkeys(self._ran, lap))
        self._ran.clear()
        live = {name for name, last in self._last_lap.items() if last >= lap - 1}
        live = live or set(self._last_lap) or self._presumed_live or set(self._names)
        return frozenset(index for index, stack in self._stacks.items() if stack not in live)

    def all_reduce(self, ranks: Ranks) -> None:
        """Count a stack as having run if it did on any rank."""
        if len(self._names) > 1:
            ran = ranks.all_reduce_max(*(name in self._ran for name in self._names))
            self._ran.update(dict.fromkeys(itertools.compress(self._names, ran), True))

    def state(self, lap: int) -> dict[str, int]:
        return {**self._last_lap, **dict.fromkeys(self._ran, lap)}

    def load(self, state: Mapping[str, int]) -> None:
        self._last_lap = {name: lap for name, lap in state.items() if name in self._names}
        self._ran.clear()


def _stack_of(block: Block) -> str:
    """Name a block's stack. An unnumbered block, as in a `ModuleDict`, is a stack of its own."""
    (parent, _, last), kind = block.name.rpartition("."), type(block.module).__name__
    # Llama 3.2's decoder has blocks that only images enter, among those that text does.
    return (parent if last.isdigit() else block.name) + f":{kind}" * bool(_MEDIA.search(kind))


def _record_forward(ran: dict[str, bool], stack: str, module: nn.Module, args: Any) -> None:
    if torch.is_grad_enabled():
        ran[stack] = True
