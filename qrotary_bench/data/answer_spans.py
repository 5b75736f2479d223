"""Finding the characters of a rendered chat that the model should produce."""

import bisect
import collections
import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from qrotary_bench.data.messages import (
    END_OF_THOUGHT,
    REASONING,
    SYSTEM_ROLES,
    TAG,
    ChatTemplate,
    Message,
)

# Finding where a template put each part of a chat, and which parts it left out.
#
# A mark is put into each part, the chat is rendered, and the marks are taken out again.

_MARK = re.compile(r"qr7mark(\d+)x")
# A mark goes after the last word outside any tag, since templates look for tags and trim ends.
_TAG_OR_WORD = re.compile(r"<[^<>\s]*>|(\w+)")


class Part(NamedTuple):
    turn: int
    kind: str  # "reasoning", "text" or "call"


class Rendering(NamedTuple):
    text: str
    places: dict[int, int]  # Where each mark first stood, by its number, in the order of the text.


def marked(messages: list[Message]) -> tuple[list[Message], list[Part]]:
    """A mark's number is its index among the parts."""
    parts: list[Part] = []

    def mark(text: str, turn: int, kind: str) -> str:
        if not re.sub("</?think>", "", text).strip():
            return text
        words = [found.end() for found in _TAG_OR_WORD.finditer(text) if found[1]]
        at = words[-1] if words else len(text.rstrip())
        parts.append(Part(turn, kind))
        return f"{text[:at]}qr7mark{len(parts) - 1}x{text[at:]}"

    result = []
    for turn, message in enumerate(map(dict, messages)):
        thought = next((message[n] for n in REASONING if isinstance(message.get(n), str)), None)
        if thought:  # A row may hold the same under two names.
            same = [name for name in REASONING if message.get(name) == thought]
            message.update(dict.fromkeys(same, mark(thought, turn, "reasoning")))
        if text := message.get("content"):
            cut = text.rfind(END_OF_THOUGHT) if message["role"] == "assistant" else -1
            inline, text = text[: max(cut, 0)], text[max(cut, 0) :]
            message["content"] = mark(inline, turn, "reasoning") + mark(text, turn, "text")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                {
                    **c,
                    "function": {
                        **c["function"],
                        "name": mark(c["function"]["name"], turn, "call"),
                    },
                }
                for c in calls
            ]
        result.append(message)
    return result, parts


def unmarked(rendered: str) -> Rendering:
    pieces, places, at = _MARK.split(rendered), dict[int, int](), 0
    for text, mark in zip(pieces[::2], pieces[1::2], strict=False):
        at += len(text)
        places.setdefault(int(mark), at)
    return Rendering("".join(pieces[::2]), places)


# A chat's first turns as the template writes them, in a time that does not grow with the chat.

_SHORT = 12  # So many turns are rendered whole.


class Prefixes:
    """Only the end of a prefix is wanted: the text after its last mark.

    So a long one is abridged to the system turn, the previous answer with the question before it,
    and the turns since. `render` takes marked turns, and whether to add the prompt for one more.
    """

    def __init__(
        self,
        chat: list[Message],
        placed: list[Part],
        render: Callable[[list[Message], bool], Rendering],
        may_abridge: bool,
    ) -> None:
        self._chat, self._render = chat, render
        self._system = chat[:1] if chat[0]["role"] in SYSTEM_ROLES else []
        self._previous: list[tuple[list[Message], int]] = []
        if may_abridge and len(chat) > _SHORT:
            self._find_previous({part.turn for part in placed})

    def prompt(self, turn: int) -> Rendering:
        """The turns before this answer, and the prompt for it."""
        return self._rendered(turn, turn, True)

    def through(self, turn: int) -> Rendering:
        """The chat, had it ended with this answer."""
        return self._rendered(turn, turn + 1, False)

    def _rendered(self, turn: int, end: int, prompt: bool) -> Rendering:
        if self._previous and turn > _SHORT:
            opening, start = self._previous[turn]
            with contextlib.suppress(Exception):  # A template raises what it likes.
                return self._render(opening + self._chat[start:end], prompt)
        return self._render(self._chat[:end], prompt)

    def _find_previous(self, marked_turns: set[int]) -> None:
        question: list[Message] = []
        previous: tuple[list[Message], int] = [], 0
        last = 0
        for turn, message in enumerate(self._chat):
            self._previous.append(previous)
            if message["role"] == "user":
                question = [message]
            elif message["role"] == "assistant" and turn in marked_turns:
                previous, last = (self._system + question, turn), turn
        with contextlib.suppress(Exception):
            if _end(self.prompt(last)) == _end(self._render(self._chat[:last], True)):
                return
        self._previous = []  # The prompt depends on earlier turns, as it does if it counts them.


def _end(rendering: Rendering) -> str:
    return rendering.text[max(rendering.places.values(), default=0) :]


# Which characters of a rendered chat the model should produce.
#
# An answer begins where the template's prompt for it ends, and ends with the token that stops it.
# Both are found in the whole chat as the template writes it, which may rewrite earlier turns.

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
