"""Finding where a template put each part of a chat, and which parts it left out.

A mark is put into each part, the chat is rendered, and the marks are taken out again.
"""

import re
from typing import NamedTuple

from qrotary_bench.data.chats.reasoning import END_OF_THOUGHT
from qrotary_bench.data.chats.template import Message
from qrotary_bench.data.chats.turns import REASONING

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
