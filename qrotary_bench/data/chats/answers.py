"""Which characters of a rendered chat the model should produce.

An answer begins where the template's prompt for it ends, and ends with the token that stops it.
Both are found in the whole chat as the template writes it, which may rewrite earlier turns.
"""

import bisect
import collections
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from qrotary_bench.data.chats.marks import Part, Rendering, marked, unmarked
from qrotary_bench.data.chats.prefixes import Prefixes
from qrotary_bench.data.chats.template import TAG, ChatTemplate, Message

_UNFINISHED = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*|\w+)\Z")


class Answer(NamedTuple):
    start: int
    end: int
    stop: str  # What it ends with. Empty if the template has nothing to end it with.
    unmet: str = ""  # The end of its prompt that the chat lacks, such as DeepSeek-R1's <think>.


class MarkedChat(NamedTuple):
    text: str
    answers: list[Answer]
    ignored: set[str]  # What the row has and the text lacks, as the summary calls it.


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
        first = TAG.findall(between)[:1]
        if template.trial(chat) == template.trial(chat, prompt=True) and first:
            last = first[0]  # It always adds the prompt for another answer.
        closings = (last, _agreed(between, last))
        found = [(TAG.findall(text) or [text.strip()])[-1] for text in closings]
        self.stops = [stop for stop in (*stops, *found, *first * (not found[1])) if stop]

    def find(
        self, turns: Iterable[int], whole: Rendering, parts: list[Part], prefixes: Prefixes
    ) -> Iterator[Answer]:
        """The answer of each of these turns."""
        marks, places = [*whole.places], [*whole.places.values()]
        by_turn = collections.defaultdict(list)
        for mark in marks:
            by_turn[parts[mark].turn].append(mark)
        for turn in turns:
            start, unmet = _start(whole, prefixes.prompt(turn))
            following = range(bisect.bisect(places, start), len(places))
            limit = next((places[i] for i in following if parts[marks[i]].turn > turn), None)
            # Gemma 4 writes a call's text after the tool's reply.
            own = [m for m in by_turn[turn] if limit is None or whole.places[m] <= limit]
            last = own[-1] if own else None
            body = start if last is None else whole.places[last]
            length, stop = self._end(whole.text[body:limit], last, parts, prefixes)
            yield Answer(start, body + length, stop, unmet)

    def _end(
        self, gap: str, mark: int | None, parts: list[Part], prefixes: Prefixes
    ) -> tuple[int, str]:
        """How much of the `gap` after an answer's last mark is the answer's, and its stop."""
        stops = [(gap.find(stop) + len(stop), stop) for stop in self.stops if stop in gap]
        end, stop = min(stops, default=(len(gap) + 1, ""))
        if mark is None or (stop and parts[mark].kind != "call"):
            return end * bool(stop), stop
        # Calls may end in a way of their own, as they do when nothing follows them.
        alone = prefixes.through(parts[mark].turn)
        tail = alone.text[alone.places.get(mark, len(alone.text)) :]
        agreed = _agreed(gap, tail)
        if self.open_ended and (tag := TAG.match(gap, len(agreed))):
            agreed += tag[0]
        elif self.open_ended or parts[mark].kind != "call":
            return min(end, len(agreed)), stop * (end <= len(agreed))
        elif stop and agreed != tail:
            return end, stop
        if len(agreed := agreed.rstrip()) < end:
            end, stop = len(agreed), "".join(TAG.findall(agreed)[-1:])
        return end, stop


def _start(whole: Rendering, prompt: Rendering) -> tuple[int, str]:
    """Where the chat parts from the prompt for an answer, and the rest of that prompt."""
    mark = next((mark for mark in reversed(prompt.places) if mark in whole.places), None)
    here, there = (0, 0) if mark is None else (whole.places[mark], prompt.places[mark])
    header = prompt.text[there:]
    agreed = len(_agreed(whole.text[here : here + len(header) + 1], header))
    return here + agreed, header[agreed:]


def _agreed(text: str, other: str) -> str:
    """How both begin, without the start of a tag or a word in which they part."""
    shared = os.path.commonprefix([text, other])
    return shared if shared in (text, other) else _UNFINISHED.sub("", shared)
