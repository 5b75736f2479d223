"""Finding the spans of a rendered chat that the model should generate.

An answer begins where the template's generation prompt ends, and ends with its stop token. Both are
looked for in the whole rendered chat, since a template may rewrite earlier turns. To see where the
template puts each part of a turn, or that it drops one, a marker is inserted into every part before
rendering, and removed afterwards.
"""

import bisect
import collections
import contextlib
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from qrotary_bench.data.messages import (
    REASONING,
    SYSTEM_ROLES,
    TAG,
    THINK_END,
    ChatTemplate,
    Message,
)

_MARKER = re.compile(r"qr7mark(\d+)x")
# A marker goes after the last word outside any tag, since templates look for tags and trim ends.
_TAG_OR_WORD = re.compile(r"<[^<>\s]*>|(\w+)")
_PARTIAL_TAG_OR_WORD = re.compile(r"(<[^<>\s]*|\[[^\[\]\s]*|\w+)\Z")
_MAX_UNABRIDGED_TURNS = 12

PartKind = Literal["reasoning", "text", "call"]


class Part(NamedTuple):
    turn: int
    kind: PartKind


class Rendering(NamedTuple):
    text: str
    offsets: dict[int, int]  # Each marker's first position by its number, in the text's order.


class Answer(NamedTuple):
    start: int
    end: int
    stop: str  # The text that ends the answer. Empty if the template writes none.
    prompt_rest: str = ""  # The prompt's end that the chat lacks, such as DeepSeek-R1's <think>.


class AnnotatedChat(NamedTuple):
    text: str
    answers: list[Answer]
    ignored: set[str]  # What the row has and the text lacks, in the summary's words.


def insert_markers(messages: list[Message]) -> tuple[list[Message], list[Part]]:
    """Return the marked messages, and their parts. A marker's number is its part's index."""
    parts: list[Part] = []

    def mark(text: str, turn: int, kind: PartKind) -> str:
        if not re.sub("</?think>", "", text).strip():
            return text
        word_ends = [match.end() for match in _TAG_OR_WORD.finditer(text) if match[1]]
        at = word_ends[-1] if word_ends else len(text.rstrip())
        parts.append(Part(turn, kind))
        return f"{text[:at]}qr7mark{len(parts) - 1}x{text[at:]}"

    def mark_call(call: Message, turn: int) -> Message:
        function = call["function"]
        return {**call, "function": {**function, "name": mark(function["name"], turn, "call")}}

    result = []
    for turn, message in enumerate(map(dict, messages)):
        thought = next((message[n] for n in REASONING if isinstance(message.get(n), str)), None)
        if thought:  # A row may hold the same reasoning in two fields.
            same = [name for name in REASONING if message.get(name) == thought]
            message.update(dict.fromkeys(same, mark(thought, turn, "reasoning")))
        if text := message.get("content"):
            cut = text.rfind(THINK_END) if message["role"] == "assistant" else -1
            inline, text = text[: max(cut, 0)], text[max(cut, 0) :]
            message["content"] = mark(inline, turn, "reasoning") + mark(text, turn, "text")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [mark_call(call, turn) for call in calls]
        result.append(message)
    return result, parts


def remove_markers(rendered: str) -> Rendering:
    pieces, offsets, at = _MARKER.split(rendered), dict[int, int](), 0
    for text, marker in zip(pieces[::2], pieces[1::2], strict=False):
        at += len(text)
        offsets.setdefault(int(marker), at)
    return Rendering("".join(pieces[::2]), offsets)


class PrefixRenderer:
    """Renders a chat's first turns, in a time that does not grow with the chat's length.

    Only the text after a prefix's last marker is needed. So a long prefix is abridged to the system
    turn, the previous answer with its question, and the turns since. `render` takes marked turns,
    and whether to add the generation prompt.
    """

    def __init__(
        self,
        chat: list[Message],
        rendered_parts: list[Part],
        render: Callable[[list[Message], bool], Rendering],
        may_abridge: bool,
    ) -> None:
        self._chat, self._render = chat, render
        self._system = chat[:1] if chat[0]["role"] in SYSTEM_ROLES else []
        self._abridged: list[tuple[list[Message], int]] = []  # By turn: the opening, and the start.
        if may_abridge and len(chat) > _MAX_UNABRIDGED_TURNS:  # Legacy: never before version 3.
            self._plan_abridging({part.turn for part in rendered_parts})

    def prompt(self, turn: int) -> Rendering:
        """Render the turns before an answer, with the generation prompt."""
        return self._render_prefix(turn, turn, True)

    def through(self, turn: int) -> Rendering:
        """Render the chat as if it ended with this answer."""
        return self._render_prefix(turn, turn + 1, False)

    def _render_prefix(self, turn: int, end: int, prompt: bool) -> Rendering:
        if self._abridged and turn > _MAX_UNABRIDGED_TURNS:
            opening, start = self._abridged[turn]
            with contextlib.suppress(Exception):  # A template may raise anything.
                return self._render(opening + self._chat[start:end], prompt)
        return self._render(self._chat[:end], prompt)

    def _plan_abridging(self, marked_turns: set[int]) -> None:
        question: list[Message] = []
        previous: tuple[list[Message], int] = [], 0
        last = 0
        for turn, message in enumerate(self._chat):
            self._abridged.append(previous)
            if message["role"] == "user":
                question = [message]
            elif message["role"] == "assistant" and turn in marked_turns:
                previous, last = (self._system + question, turn), turn
        with contextlib.suppress(Exception):
            if _tail(self.prompt(last)) == _tail(self._render(self._chat[:last], True)):
                return
        self._abridged = []  # The prompt depends on earlier turns, as when a template numbers them.


class AnswerFinder:
    def __init__(self, template: ChatTemplate, stops: Iterable[str]) -> None:
        """Add the template's end-of-answer tags to `stops`, at which the model stops generating."""
        roles = ("user", "assistant") * 2
        chat: list[Message] = insert_markers([{"role": r, "content": "qr"} for r in roles])[0]
        whole, offsets = remove_markers(template.try_render(chat))
        last = whole[offsets.get(3, len(whole)) :]
        between = whole[offsets.get(1, 0) : offsets.get(2, 0)]
        self.open_ended = not last.strip()  # GLM's answers end only with the next speaker's tag.
        first = TAG.findall(between)[:1]
        if template.try_render(chat) == template.try_render(chat, prompt=True) and first:
            last = first[0]  # This template always adds the generation prompt.
        closings = (last, _common_prefix(between, last))
        tags = [(TAG.findall(text) or [text.strip()])[-1] for text in closings]
        self.stops = [stop for stop in (*stops, *tags, *first * (not tags[1])) if stop]

    def find(
        self, turns: Iterable[int], whole: Rendering, parts: list[Part], prefixes: PrefixRenderer
    ) -> Iterator[Answer]:
        """Yield the span in `whole` of each answer whose index is in `turns`."""
        markers, offsets = [*whole.offsets], [*whole.offsets.values()]
        by_turn = collections.defaultdict(list)
        for marker in markers:
            by_turn[parts[marker].turn].append(marker)
        for turn in turns:
            start, prompt_rest = _find_start(whole, prefixes.prompt(turn))
            following = range(bisect.bisect(offsets, start), len(offsets))
            limit = next((offsets[i] for i in following if parts[markers[i]].turn > turn), None)
            # Gemma 4 writes a call's text after the tool's reply.
            inside = [m for m in by_turn[turn] if limit is None or whole.offsets[m] <= limit]
            last = inside[-1] if inside else None
            body_end = start if last is None else whole.offsets[last]
            length, stop = self._find_end(whole.text[body_end:limit], last, parts, prefixes)
            yield Answer(start, body_end + length, stop, prompt_rest)

    def _find_end(
        self, gap: str, marker: int | None, parts: list[Part], prefixes: PrefixRenderer
    ) -> tuple[int, str]:
        """Return how much of the `gap` after an answer's last marker is its own, and its stop."""
        stops = [(gap.find(stop) + len(stop), stop) for stop in self.stops if stop in gap]
        end, stop = min(stops, default=(len(gap) + 1, ""))
        if marker is None or (stop and parts[marker].kind != "call"):
            return end * bool(stop), stop
        # A tool call may have its own ending, which shows when no turn follows it.
        alone = prefixes.through(parts[marker].turn)
        tail = alone.text[alone.offsets.get(marker, len(alone.text)) :]
        common = _common_prefix(gap, tail)
        if self.open_ended and (tag := TAG.match(gap, len(common))):
            common += tag[0]
        elif self.open_ended or parts[marker].kind != "call":
            return min(end, len(common)), stop * (end <= len(common))
        elif stop and common != tail:
            return end, stop
        if len(common := common.rstrip()) < end:
            end, stop = len(common), "".join(TAG.findall(common)[-1:])
        return end, stop


def _find_start(whole: Rendering, prompt: Rendering) -> tuple[int, str]:
    """Return where the chat diverges from an answer's prompt, and the rest of that prompt."""
    marker = next((m for m in reversed(prompt.offsets) if m in whole.offsets), None)
    at, prompt_at = (0, 0) if marker is None else (whole.offsets[marker], prompt.offsets[marker])
    header = prompt.text[prompt_at:]
    common = len(_common_prefix(whole.text[at : at + len(header) + 1], header))
    return at + common, header[common:]


def _common_prefix(text: str, other: str) -> str:
    """Return the common prefix, without the start of a tag or word in which the texts diverge."""
    shared = os.path.commonprefix([text, other])
    return shared if shared in (text, other) else _PARTIAL_TAG_OR_WORD.sub("", shared)


def _tail(rendering: Rendering) -> str:
    return rendering.text[max(rendering.offsets.values(), default=0) :]
