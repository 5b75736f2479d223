"""The quick way to the answers of a row whose turns are nothing but text.

A template mostly writes such turns unchanged, into a frame that depends on their roles alone. The
answers are found in each frame once. A row whose rendering is that frame, filled, needs no marks.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from qrotary_bench.data.chats.answers import Answer, MarkedChat
from qrotary_bench.data.chats.template import ChatTemplate
from qrotary_bench.data.chats.turns import Turn
from qrotary_bench.data.examples import Example
from qrotary_bench.errors import InputError

_MOST_TURNS = 12
_SLOT = re.compile(r"qr7slot(\d+)x")


class _Frame(NamedTuple):
    chat: MarkedChat
    pieces: list[str]  # Before, between and after the turns' texts.
    slots: list[re.Match[str]]


class Frames:
    """`find` is the slow way. It is left to that if a turn holds any of `tags`."""

    def __init__(
        self, template: ChatTemplate, find: Callable[[Example], MarkedChat], tags: Iterable[str]
    ) -> None:
        self._template, self._find = template, find
        self._tags = re.compile("|".join(map(re.escape, tags)))
        self._frame = functools.lru_cache(maxsize=256)(self._new_frame)

    def filled(self, example: Example) -> MarkedChat | None:
        if example.variables or len(example.turns) > _MOST_TURNS:
            return None
        messages = [turn.message for turn in example.turns]
        texts = [message["content"] for message in messages]
        if any(len(m) > 2 for m in messages) or any(map(self._tags.search, texts)):
            return None
        frame = self._frame(tuple((t.message["role"], t.learned) for t in example.turns))
        if frame is None or not all(text.strip() for text in texts):
            return None
        text = "".join(map(str.__add__, frame.pieces, [*texts, ""]))
        if self._template.trial(messages) != text:
            return None
        growth = [(s.end(), len(t) - len(s[0])) for s, t in zip(frame.slots, texts, strict=True)]

        def moved(place: int) -> int:
            return place + sum(more for end, more in growth if end <= place)

        answers = [Answer(moved(a.start), moved(a.end), *a[2:]) for a in frame.chat.answers]
        if any(a.unmet and text.startswith(a.unmet[0], a.start) for a in answers):
            return None  # The answer may begin as its prompt ends.
        return frame.chat._replace(text=text, answers=answers)

    def _new_frame(self, speakers: tuple[tuple[str, bool], ...]) -> _Frame | None:
        turns = tuple(
            Turn({"role": role, "content": f"qr7slot{number}x"}, learned)
            for number, (role, learned) in enumerate(speakers)
        )
        with contextlib.suppress(InputError):
            chat = self._find(Example("", turns=turns))
            slots = [*_SLOT.finditer(chat.text)]
            in_order = [int(slot[1]) for slot in slots] == [*range(len(turns))]
            if in_order and chat.text == self._template.trial([turn.message for turn in turns]):
                return _Frame(chat, _SLOT.split(chat.text)[::2], slots)
        return None
