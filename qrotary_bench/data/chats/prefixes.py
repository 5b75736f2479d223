"""A chat's first turns as the template writes them, in a time that does not grow with the chat."""

import contextlib
from collections.abc import Callable

from qrotary_bench.data.chats.marks import Part, Rendering
from qrotary_bench.data.chats.template import Message
from qrotary_bench.data.chats.turns import SYSTEM_ROLES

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
