"""Which blocks the user's inputs reach, so that no visit goes to a tower that they never enter."""

import contextlib
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from qrotary_bench.machine.processes.ranks import Ranks
from qrotary_bench.rotary.plan.parameters import Block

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
            ran = ranks.highest(*(name in self._ran for name in self._names))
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
