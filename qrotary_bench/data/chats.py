"""Rendering an example as a chat, with its answers marked and nothing of them lost."""

import bisect
import contextlib
import functools
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from qrotary_bench.data.answer_spans import (
    Answer,
    AnswerFinder,
    MarkedChat,
    Part,
    Prefixes,
    Rendering,
    marked,
    unmarked,
)
from qrotary_bench.data.examples import Example
from qrotary_bench.data.messages import (
    REASONING,
    SYSTEM_ROLES,
    ChatTemplate,
    Message,
    ReasoningStyle,
    Turn,
    other_fields,
    under_every_name,
    without_reasoning,
)
from qrotary_bench.data.reading import Tally
from qrotary_bench.errors import InputError, one_line

# The quick way to the answers of a row whose turns are nothing but text.
#
# A template mostly writes such turns unchanged, into a frame that depends on their roles alone. The
# answers are found in each frame once. A row whose rendering is that frame, filled, needs no marks.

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


# Turns as text, for a model that has no chat template.


class PlainTurn(NamedTuple):
    context: str  # All of a turn that is no answer, or an answer's label.
    answer: str | None = None
    learned: bool = False


def plain_turns(example: Example, tally: Tally) -> list[PlainTurn]:
    """A chat's turns are labelled with their roles, and a prompt and its answer are not."""
    variables = dict(example.variables or {})
    turns = [PlainTurn(f"tools: {_json(variables.pop('tools'))}\n")] if "tools" in variables else []
    labelled = example.is_chat or bool(turns)
    for message, learned in example.turns:
        role, text = message["role"], _text(message)
        label = f"{role}: " if labelled else ""
        if role == "assistant":
            turns.append(PlainTurn(label, text, learned))
        else:
            gap = "" if example.continues and role == "user" and not labelled else "\n"
            turns.append(PlainTurn(f"{label}{text}{gap}"))
    fields = other_fields(turn.message for turn in example.turns)
    if fields or variables:
        tally.ignored.update(f"the turn field {name}" for name in sorted(fields))
        tally.ignored.update(f"the row's {name}" for name in variables)
    return turns


def _text(message: dict[str, Any]) -> str:
    thoughts = dict.fromkeys(str(message[name]) for name in REASONING if name in message)
    thought = "".join(f"<think>{text}</think>" for text in thoughts)
    calls = (
        f"<tool_call>{_json(c['function'])}</tool_call>" for c in message.get("tool_calls", ())
    )
    return "".join([thought, message["content"], *calls])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


# An example as the chat template writes it, with its answers marked and nothing of them lost.

_UNUSED = "which the chat template leaves out"
_LAST_REASONING = f"the reasoning of the last answer, {_UNUSED}"


class RenderedChat(NamedTuple):
    text: str
    answers: list[Answer]
    stops: list[str]  # Those at which generation is to end. Within a chat, gpt-oss has others.


class _CannotHoldError(Exception):
    pass


class ChatRenderer:
    """`stops` end the model's generation, and `is_token` says whether another text could.

    Under a `version` of the reading rules before 3, a row is what the template makes of it.
    """

    def __init__(
        self,
        template: ChatTemplate,
        stops: list[str],
        is_token: Callable[[str], bool],
        version: int,
        tally: Tally,
    ) -> None:
        self._template, self._stops, self._is_token = template, stops, is_token
        self._repairs, self._tally = version >= 3, tally
        self._finder, self._reasoning = AnswerFinder(template, stops), ReasoningStyle(template)
        tags = ("think>", self._reasoning.tags[1].strip(), *self._finder.stops)
        self._frames = Frames(template, self._found, tags)
        self._used: set[str] = set()  # Fields and variables that have changed a rendering.

    def render(self, example: Example, reach: int) -> RenderedChat:
        """Before version 3, answers are looked for in only `reach` characters."""
        if self._repairs:
            example = example._replace(turns=tuple(self._suited(t, example) for t in example.turns))
            try:
                chat = self._frames.filled(example) or self._found(example)
            except InputError:
                if not (served := self._as_served(example)):
                    raise
                example, chat = served, self._found(served)
            if _LAST_REASONING in chat.ignored:
                example, chat = self._with_reasoning(example)
            chat = self._with_stops(example, chat)
        else:
            chat = self._found(example, reach)
        if chat.ignored:
            self._tally.ignored.update(sorted(chat.ignored))
        final = chat.answers[-1:] if example.turns[-1].learned else []
        ending = chat.answers if self._finder.open_ended else final
        return RenderedChat(chat.text, chat.answers, [answer.stop for answer in ending])

    def _suited(self, turn: Turn, example: Example) -> Turn:
        """Without a stop token at an answer's end, where the template writes its own."""
        message = self._reasoning.suited(turn.message)
        text, is_answer = message["content"], message["role"] == "assistant"
        held = [stop for stop in self._stops if stop in text]
        if is_answer and (last := next(filter(text.rstrip().endswith, held), None)):
            text = text.rstrip().removesuffix(last)
            message, held = {**message, "content": text}, [stop for stop in held if stop in text]
        if not is_answer:
            held += filter(text.startswith, self._template.first_tags)
        if held:
            raise InputError(
                f"{example.where}: a turn holds {held[0]}, with which the model's chat template "
                "sets turns apart. If the rows have been through the template already, pass "
                "--no-chat-template. If not, take that token out of the row."
            )
        return turn if message is turn.message else Turn(message, turn.learned)

    def _as_served(self, example: Example) -> Example | None:
        """With the system's text in the last user's turn, if that gives the very same prompt.

        Mistral's templates put it there, but only while that turn is the chat's last.
        """
        (system, *turns), last = example.turns, _last_answer(example) - 1
        users = [n for n, turn in enumerate(turns[:last]) if turn.message["role"] == "user"]
        if system.message["role"] not in SYSTEM_ROLES or last < 0 or not users:
            return None
        user = turns[users[-1]].message
        text = f"{system.message['content']}\n\n{user['content']}"
        turns[users[-1]] = Turn({**user, "content": text}, False)
        chats = example.turns[: users[-1] + 2], turns[: users[-1] + 1]
        try:
            own, moved = (
                self._template.render([t.message for t in chat], example.variables or {}, True)
                for chat in chats
            )
        except Exception:  # A template raises what it likes.
            return None
        return example._replace(turns=tuple(turns)) if own == moved else None

    def _with_reasoning(self, example: Example) -> tuple[Example, MarkedChat]:
        """The chat up to its last answer, with that as the model generates it when it thinks."""
        *earlier, last = example.turns[: _last_answer(example) + 1]
        switches = self._reasoning.switches
        after = {"the turns after the last answer"} if example.turns[len(earlier) + 1 :] else set()

        def ending_with(message: Message) -> Example:
            variables = {**switches, **(example.variables or {})}
            return example._replace(turns=(*earlier, Turn(message, True)), variables=variables)

        thinking = ending_with(under_every_name(last.message))
        chat = self._found(thinking)
        if _LAST_REASONING in chat.ignored:
            chat = self._found(ending_with(without_reasoning(last.message)))
            start, end, stop, unmet = chat.answers[-1]
            prompt = chat.text[:start] + unmet
            answer = self._reasoning.generated(last.message, prompt, chat.text[start:end])
            if answer is None:
                raise InputError(
                    f"{example.where}: the last answer has reasoning, but the model's chat "
                    "template turns thinking off for this row. Turn it on in the row's "
                    "chat_template_kwargs, take the reasoning out, or pass --no-chat-template."
                )
            answers = [*chat.answers[:-1], Answer(len(prompt), len(prompt + answer), stop)]
            chat = MarkedChat(prompt + answer + chat.text[end:], answers, chat.ignored)
        used = {f"the row's {name}, {_UNUSED}" for name in switches}
        return thinking, chat._replace(ignored=(chat.ignored - used) | after)

    def _with_stops(self, example: Example, chat: MarkedChat) -> MarkedChat:
        """An answer that the template ends with no token gets the model's own."""
        if all(self._is_token(answer.stop) for answer in chat.answers):
            return chat
        if not self._stops:
            raise InputError(
                f"{example.where}: neither the chat template nor the model has a token that ends "
                "an answer, so it could not learn to stop. Give the tokenizer an eos_token."
            )
        pieces, answers, at, added = [], [], 0, 0
        for start, end, stop, _ in chat.answers:
            more = "" if self._is_token(stop) else self._stops[0]
            if more and self._finder.open_ended:  # That tag is the next speaker's.
                end -= len(stop)
            pieces += [chat.text[at:end], more]
            answers.append(Answer(start + added, end + added + len(more), more or stop))
            at, added = end, added + len(more)
        return MarkedChat("".join(pieces) + chat.text[at:], answers, chat.ignored)

    def _found(self, example: Example, reach: int = sys.maxsize) -> MarkedChat:
        errors = []
        for form in self._template.forms([turn.message for turn in example.turns]):
            try:
                return self._found_in(form, example, reach)
            except Exception as error:  # A template raises what it likes.
                errors.append(error)
        cause = str(errors[0]) if isinstance(errors[0], _CannotHoldError) else one_line(errors[0])
        raise InputError(
            f"{example.where}: the model's chat template refuses this row ({cause}). Repair the "
            "row, take a model whose template can hold it, or pass --no-chat-template."
        ) from errors[0]

    def _found_in(self, messages: list[Message], example: Example, reach: int) -> MarkedChat:
        variables, (chat, parts) = example.variables or {}, marked(messages)

        def render(turns: list[Message], prompt: bool) -> Rendering:
            return unmarked(self._template.render(turns, variables, prompt))

        text, whole = self._template.render(messages, variables, False), render(chat, False)
        if whole.text != text:
            raise _CannotHoldError("it rewrites the turns, so that their answers cannot be found")
        dropped = functools.partial(self._dropped, messages, _last_answer(example))
        ignored = {dropped(part) for mark, part in enumerate(parts) if mark not in whole.places}
        prefixes = Prefixes(chat, [parts[mark] for mark in whole.places], render, self._repairs)
        learned = (index for index, turn in enumerate(example.turns) if turn.learned)
        answers: list[Answer] = []
        for answer in self._finder.find(learned, whole, parts, prefixes):
            answers.append(answer)
            if answer.end > reach:
                break
        spans = sorted(answer[:2] for answer in answers)
        ends = [0, *itertools.accumulate((end for _, end in spans), max)]
        for mark, place in whole.places.items():
            inside = 0 < place <= ends[bisect.bisect_left(spans, (place,))]
            is_learned = example.turns[parts[mark].turn].learned
            if inside and not is_learned:
                raise _CannotHoldError("it does not set the answer apart from the other turns")
            if is_learned and not inside and place < reach:
                ignored.add("text that the chat template moves out of its answer")
        if answers and not answers[-1].stop and answers[-1].end >= len(text.rstrip()):
            stop = self._final_stop(messages, text)
            text, answers[-1] = text + stop, answers[-1]._replace(end=len(text + stop), stop=stop)
        return MarkedChat(text, answers, ignored | self._unused(messages, variables, whole.text))

    def _dropped(self, messages: list[Message], last_answer: int, part: Part) -> str:
        """What to call a part that the template leaves out. Some the row cannot do without."""
        message = messages[part.turn]
        role = message["role"]
        if part.kind == "reasoning":
            if part.turn == last_answer:
                return _LAST_REASONING
            return f"the reasoning of an earlier answer, {_UNUSED}"
        if part.kind == "call":
            raise _CannotHoldError("it leaves out a tool call")
        if "tool_calls" in message:
            return f"the text beside a tool call, {_UNUSED}"
        if role not in SYSTEM_ROLES:
            raise _CannotHoldError(f"it leaves out a turn with the role {role}")
        if self._repairs:
            raise _CannotHoldError(f"it leaves out a {role} turn, whose text a user's could hold")
        return f"the {role} turn, {_UNUSED}"

    def _final_stop(self, messages: list[Message], text: str) -> str:
        """The tag that the next speaker would bring, if the model stops at that."""
        role = "tool" if "tool_calls" in messages[-1] else "user"
        longer = self._template.trial([*messages, {"role": role, "content": "qr"}])
        ending = longer.rpartition(text[-16:])[2]
        known = [stop for stop in self._stops if ending.startswith(stop)]
        return (known or self._stops or [""])[0]

    def _unused(self, messages: list[Message], variables: dict[str, Any], text: str) -> set[str]:
        trials = {
            f"the turn field {name}": ([_without(m, name) for m in messages], variables)
            for name in other_fields(messages)
        }
        trials.update({f"the row's {n}": (messages, _without(variables, n)) for n in variables})
        for label in trials.keys() - self._used:
            try:
                same = self._template.render(*trials[label], False) == text
            except Exception:  # It cannot do without.
                same = False
            if not same:
                self._used.add(label)
        return {f"{label}, {_UNUSED}" for label in trials.keys() - self._used}


def _last_answer(example: Example) -> int:
    """The index of the last turn that is learned."""
    return max((index for index, turn in enumerate(example.turns) if turn.learned), default=-1)


def _without(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}
