"""Which characters of a rendered chat the model should produce.

An answer begins where the template's prompt for it ends, and ends with the token that stops it.
Both are found in the whole chat as the template writes it, which may rewrite earlier turns.
"""

import os
import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from qrotary_bench.data.chats.marks import Part, marked, unmarked
from qrotary_bench.data.chats.template import ChatTemplate, Message

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_UNFINISHED = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*|\w+)\Z")


class Rendering(NamedTuple):
    text: str
    places: dict[int, int]  # Of the marks, by their numbers.


# Renders so many turns, and if asked the prompt for one more.
Render = Callable[[int, bool], Rendering]


class Answer(NamedTuple):
    start: int
    end: int
    stop: str  # What it ends with. Empty if the template has nothing to end it with.


class AnswerFinder:
    def __init__(self, template: ChatTemplate, stops: Iterable[str]) -> None:
        """`stops` are the tokens at which the model's own settings end generation."""
        roles = ("user", "assistant") * 2
        chat: list[Message] = marked([{"role": role, "content": "qr"} for role in roles])[0]
        whole, places = unmarked(template.trial(chat))
        last = whole[places.get(3, len(whole)) :]
        between = whole[places.get(1, 0) : places.get(2, 0)]
        # GLM's answers end only with the next speaker's tag.
        self.open_ended = not last.strip()
        first = _TAG.findall(between)[:1]
        if template.trial(chat) == template.trial(chat, prompt=True) and first:
            last = first[0]  # It always adds the prompt for another answer.
        closings = (last, _agreed(between, last))
        found = [(_TAG.findall(text) or [text.strip()])[-1] for text in closings]
        self._stops = [stop for stop in (*stops, *found, *first * (not found[1])) if stop]

    def find(self, turn: int, whole: Rendering, parts: list[Part], render: Render) -> Answer:
        def places(wanted: Callable[[int], bool]) -> dict[int, int]:
            return {mark: at for mark, at in whole.places.items() if wanted(parts[mark].turn)}

        start = self._start(whole, places(turn.__gt__), render(turn, True))
        own = places(turn.__eq__)
        limit = min((at for at in places(turn.__lt__).values() if at > start), default=None)
        # Gemma 4 writes a call's text after the tool's reply.
        own = {mark: at for mark, at in own.items() if limit is None or at <= limit}
        mark = max(own, key=own.__getitem__, default=None)
        body = start if mark is None else own[mark]
        gap = whole.text[body:limit]
        stops = [(gap.find(stop) + len(stop), stop) for stop in self._stops if stop in gap]
        end, stop = min(stops, default=(len(gap) + 1, ""))
        if mark is None or (stop and parts[mark].kind != "call"):
            return Answer(start, body + end * bool(stop), stop)
        # Calls may end in a way of their own, as they do when nothing follows them.
        alone = render(turn + 1, False)
        tail = alone.text[alone.places.get(mark, len(alone.text)) :]
        agreed = _agreed(gap, tail)
        if self.open_ended and (tag := _TAG.match(gap, len(agreed))):
            agreed += tag[0]
        elif self.open_ended or parts[mark].kind != "call":
            return Answer(start, body + min(end, len(agreed)), stop * (end <= len(agreed)))
        elif stop and agreed != tail:
            return Answer(start, body + end, stop)
        if len(agreed := agreed.rstrip()) < end:
            end, stop = len(agreed), "".join(_TAG.findall(agreed)[-1:])
        return Answer(start, body + end, stop)

    def _start(self, whole: Rendering, earlier: dict[int, int], prompt: Rendering) -> int:
        shared = [mark for mark in earlier if mark in prompt.places]
        mark = max(shared, key=prompt.places.__getitem__, default=None)
        here, there = (0, 0) if mark is None else (earlier[mark], prompt.places[mark])
        header = prompt.text[there:]
        return here + len(_agreed(whole.text[here : here + len(header) + 1], header))


def _agreed(text: str, other: str) -> str:
    """How both begin, without the start of a tag or a word in which they part."""
    shared = os.path.commonprefix([text, other])
    return shared if shared in (text, other) else _UNFINISHED.sub("", shared)
