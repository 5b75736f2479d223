"""Rendering an example as text with its answers' spans, with or without a chat template.

No part of a row is lost silently. What the template drops is restored, reported or refused.
"""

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
    AnnotatedChat,
    Answer,
    AnswerFinder,
    Part,
    PrefixRenderer,
    Rendering,
    insert_markers,
    remove_markers,
)
from qrotary_bench.data.examples import Example
from qrotary_bench.data.messages import (
    REASONING,
    SYSTEM_ROLES,
    ChatTemplate,
    Message,
    ReasoningStyle,
    Turn,
    extra_fields,
    fill_reasoning_fields,
    strip_reasoning,
)
from qrotary_bench.data.reading import ReadStats
from qrotary_bench.errors import InputError, one_line

_UNUSED = "which the chat template leaves out"
_LAST_REASONING = f"the reasoning of the last answer, {_UNUSED}"
_MAX_FRAME_TURNS = 12
_SLOT = re.compile(r"qr7slot(\d+)x")


class RenderedChat(NamedTuple):
    text: str
    answers: list[Answer]
    stops: list[str]  # The tokens that should end generation. Within a chat, gpt-oss has others.


class _UnsupportedRowError(Exception):
    pass


class ChatRenderer:
    """Renders examples through a chat template, under one `version` of the reading rules.

    `stops` end the model's generation, and `is_token` says whether another text is one token.
    """

    def __init__(
        self,
        template: ChatTemplate,
        stops: list[str],
        is_token: Callable[[str], bool],
        version: int,
        stats: ReadStats,
    ) -> None:
        self._template, self._stops, self._is_token = template, stops, is_token
        self._is_legacy, self._stats = version < 3, stats
        self._finder, self._reasoning = AnswerFinder(template, stops), ReasoningStyle(template)
        tags = ("think>", self._reasoning.tags[1].strip(), *self._finder.stops)
        self._frames = _FrameCache(template, self._annotate, tags)
        self._used: set[str] = set()  # Fields and variables that have changed a rendering.

    def render(self, example: Example, max_chars: int) -> RenderedChat:
        if self._is_legacy:
            # Legacy: before version 3, no row was repaired, and only `max_chars` were searched.
            chat = self._annotate(example, max_chars)
        else:
            example = example._replace(turns=tuple(self._clean(t, example) for t in example.turns))
            try:
                chat = self._frames.fill(example) or self._annotate(example)
            except InputError:
                if not (moved := self._move_system_turn(example)):
                    raise
                example, chat = moved, self._annotate(moved)
            if _LAST_REASONING in chat.ignored:
                example, chat = self._restore_reasoning(example)
            chat = self._add_missing_stops(example, chat)
        if chat.ignored:
            self._stats.ignored.update(sorted(chat.ignored))
        final = chat.answers[-1:] if example.turns[-1].has_loss else []
        ending = chat.answers if self._finder.open_ended else final
        return RenderedChat(chat.text, chat.answers, [answer.stop for answer in ending])

    def _clean(self, turn: Turn, example: Example) -> Turn:
        """Strip an answer's last stop token, as the template writes its own. Refuse any other."""
        message = self._reasoning.adapt(turn.message)
        text, is_answer = message["content"], message["role"] == "assistant"
        tags = [stop for stop in self._stops if stop in text]
        if is_answer and (last := next(filter(text.rstrip().endswith, tags), None)):
            text = text.rstrip().removesuffix(last)
            message, tags = {**message, "content": text}, [stop for stop in tags if stop in text]
        if not is_answer:
            tags += filter(text.startswith, self._template.first_tags)
        if tags:
            raise InputError(
                f"{example.where}: a turn contains {tags[0]}, which the model's chat template uses "
                "to separate turns. If the rows have been through the template already, pass "
                "--no-chat-template. If not, remove that token from the row."
            )
        return turn if message is turn.message else Turn(message, turn.has_loss)

    def _move_system_turn(self, example: Example) -> Example | None:
        """Move the system text into the last user turn, if that gives exactly the same prompt."""
        # Mistral's templates put it there, but only while that turn is the chat's last.
        (system, *turns), last = example.turns, _last_answer_index(example) - 1
        users = [n for n, turn in enumerate(turns[:last]) if turn.message["role"] == "user"]
        if system.message["role"] not in SYSTEM_ROLES or last < 0 or not users:
            return None
        user = turns[users[-1]].message
        text = f"{system.message['content']}\n\n{user['content']}"
        turns[users[-1]] = Turn({**user, "content": text}, False)
        chats = example.turns[: users[-1] + 2], turns[: users[-1] + 1]
        try:
            original, moved = (
                self._template.render([t.message for t in chat], example.variables or {}, True)
                for chat in chats
            )
        except Exception:  # A template may raise anything.
            return None
        return example._replace(turns=tuple(turns)) if original == moved else None

    def _restore_reasoning(self, example: Example) -> tuple[Example, AnnotatedChat]:
        """End the chat at its last answer, and write that as the model does with thinking on."""
        *earlier, last = example.turns[: _last_answer_index(example) + 1]
        switches = self._reasoning.switches
        after = {"the turns after the last answer"} if example.turns[len(earlier) + 1 :] else set()

        def ending_with(message: Message) -> Example:
            variables = {**switches, **(example.variables or {})}
            return example._replace(turns=(*earlier, Turn(message, True)), variables=variables)

        thinking = ending_with(fill_reasoning_fields(last.message))
        chat = self._annotate(thinking)
        if _LAST_REASONING in chat.ignored:
            chat = self._annotate(ending_with(strip_reasoning(last.message)))
            start, end, stop, prompt_rest = chat.answers[-1]
            prompt = chat.text[:start] + prompt_rest
            answer = self._reasoning.as_generated(last.message, prompt, chat.text[start:end])
            if answer is None:
                raise InputError(
                    f"{example.where}: the last answer has reasoning, but the model's chat "
                    "template turns thinking off for this row. Turn it on in the row's "
                    "chat_template_kwargs, remove the reasoning, or pass --no-chat-template."
                )
            answers = [*chat.answers[:-1], Answer(len(prompt), len(prompt + answer), stop)]
            chat = AnnotatedChat(prompt + answer + chat.text[end:], answers, chat.ignored)
        used = {f"the row's {name}, {_UNUSED}" for name in switches}
        return thinking, chat._replace(ignored=(chat.ignored - used) | after)

    def _add_missing_stops(self, example: Example, chat: AnnotatedChat) -> AnnotatedChat:
        """Append the model's stop token to each answer that the template ends with no token."""
        if all(self._is_token(answer.stop) for answer in chat.answers):
            return chat
        if not self._stops:
            raise InputError(
                f"{example.where}: neither the chat template nor the model has a token that ends "
                "an answer, so it could not learn to stop. Give the tokenizer an eos_token."
            )
        pieces, answers, at, added = [], [], 0, 0
        for start, end, stop, _ in chat.answers:
            suffix = "" if self._is_token(stop) else self._stops[0]
            if suffix and self._finder.open_ended:  # `stop` is the next speaker's tag.
                end -= len(stop)
            pieces += [chat.text[at:end], suffix]
            answers.append(Answer(start + added, end + added + len(suffix), suffix or stop))
            at, added = end, added + len(suffix)
        return AnnotatedChat("".join(pieces) + chat.text[at:], answers, chat.ignored)

    def _annotate(self, example: Example, max_chars: int = sys.maxsize) -> AnnotatedChat:
        """Render an example and find its answers, in the first variant that the template takes."""
        errors = []
        for messages in self._template.variants([turn.message for turn in example.turns]):
            try:
                return self._annotate_variant(messages, example, max_chars)
            except Exception as error:  # A template may raise anything.
                errors.append(error)
        first = errors[0]
        cause = str(first) if isinstance(first, _UnsupportedRowError) else one_line(first)
        raise InputError(
            f"{example.where}: the model's chat template refuses this row ({cause}). Repair the "
            "row, use a model whose template supports it, or pass --no-chat-template."
        ) from first

    def _annotate_variant(
        self, messages: list[Message], example: Example, max_chars: int
    ) -> AnnotatedChat:
        variables, (chat, parts) = example.variables or {}, insert_markers(messages)

        def render(turns: list[Message], prompt: bool) -> Rendering:
            return remove_markers(self._template.render(turns, variables, prompt))

        text, whole = self._template.render(messages, variables, False), render(chat, False)
        if whole.text != text:
            raise _UnsupportedRowError("it rewrites the turns, so their answers cannot be found")
        label = functools.partial(self._label_dropped_part, messages, _last_answer_index(example))
        ignored = {label(part) for marker, part in enumerate(parts) if marker not in whole.offsets}
        rendered_parts = [parts[marker] for marker in whole.offsets]
        prefixes = PrefixRenderer(chat, rendered_parts, render, not self._is_legacy)
        with_loss = (index for index, turn in enumerate(example.turns) if turn.has_loss)
        answers: list[Answer] = []
        for answer in self._finder.find(with_loss, whole, parts, prefixes):
            answers.append(answer)
            if answer.end > max_chars:  # Legacy: before version 3, later answers were not found.
                break
        spans = sorted(answer[:2] for answer in answers)
        ends = [0, *itertools.accumulate((end for _, end in spans), max)]
        for marker, offset in whole.offsets.items():
            inside = 0 < offset <= ends[bisect.bisect_left(spans, (offset,))]
            has_loss = example.turns[parts[marker].turn].has_loss
            if inside and not has_loss:
                raise _UnsupportedRowError("it does not separate the answer from the other turns")
            if has_loss and not inside and offset < max_chars:
                ignored.add("text that the chat template moves out of its answer")
        if answers and not answers[-1].stop and answers[-1].end >= len(text.rstrip()):
            stop = self._final_stop(messages, text)
            text, answers[-1] = text + stop, answers[-1]._replace(end=len(text + stop), stop=stop)
        return AnnotatedChat(text, answers, ignored | self._unused(messages, variables, whole.text))

    def _label_dropped_part(self, messages: list[Message], last_answer: int, part: Part) -> str:
        """Return the summary's label for a part that the template drops, or raise if essential."""
        message = messages[part.turn]
        role = message["role"]
        if part.kind == "reasoning":
            if part.turn == last_answer:
                return _LAST_REASONING
            return f"the reasoning of an earlier answer, {_UNUSED}"
        if part.kind == "call":
            raise _UnsupportedRowError("it drops a tool call")
        if "tool_calls" in message:
            return f"the text beside a tool call, {_UNUSED}"
        if role not in SYSTEM_ROLES:
            raise _UnsupportedRowError(f"it drops a turn with the role {role}")
        if self._is_legacy:  # Legacy: before version 3, a dropped system turn was only reported.
            return f"the {role} turn, {_UNUSED}"
        raise _UnsupportedRowError(f"it drops a {role} turn, whose text could go in a user turn")

    def _final_stop(self, messages: list[Message], text: str) -> str:
        """Return the next speaker's tag if the model stops at it, or else its first stop token."""
        role = "tool" if "tool_calls" in messages[-1] else "user"
        longer = self._template.try_render([*messages, {"role": role, "content": "qr"}])
        ending = longer.rpartition(text[-16:])[2]
        matching = [stop for stop in self._stops if ending.startswith(stop)]
        return (matching or self._stops or [""])[0]

    def _unused(self, messages: list[Message], variables: dict[str, Any], text: str) -> set[str]:
        """Return the summary's labels for the fields and variables that change no rendering."""
        probes = {
            f"the turn field {name}": ([_without(m, name) for m in messages], variables)
            for name in extra_fields(messages)
        }
        probes.update({f"the row's {n}": (messages, _without(variables, n)) for n in variables})
        for label in probes.keys() - self._used:
            try:
                same = self._template.render(*probes[label], False) == text
            except Exception:  # The template requires it.
                same = False
            if not same:
                self._used.add(label)
        return {f"{label}, {_UNUSED}" for label in probes.keys() - self._used}


def _last_answer_index(example: Example) -> int:
    return max((index for index, turn in enumerate(example.turns) if turn.has_loss), default=-1)


def _without(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}


class _Frame(NamedTuple):
    chat: AnnotatedChat
    pieces: list[str]  # The template's text before, between and after the turns' texts.
    slots: list[re.Match[str]]


class _FrameCache:
    """The fast path for rows whose turns hold only text, and none of `tags`.

    Most templates copy such turns unchanged into a frame that depends only on their roles. So
    `annotate`, the slow path, runs once per frame, and a row that matches needs no markers.
    """

    def __init__(
        self,
        template: ChatTemplate,
        annotate: Callable[[Example], AnnotatedChat],
        tags: Iterable[str],
    ) -> None:
        self._template, self._annotate = template, annotate
        self._tags = re.compile("|".join(map(re.escape, tags)))
        self._frame = functools.lru_cache(maxsize=256)(self._build_frame)

    def fill(self, example: Example) -> AnnotatedChat | None:
        if example.variables or len(example.turns) > _MAX_FRAME_TURNS:
            return None
        messages = [turn.message for turn in example.turns]
        texts = [message["content"] for message in messages]
        if any(len(m) > 2 for m in messages) or any(map(self._tags.search, texts)):
            return None
        frame = self._frame(tuple((t.message["role"], t.has_loss) for t in example.turns))
        if frame is None or not all(text.strip() for text in texts):
            return None
        text = "".join(map(str.__add__, frame.pieces, [*texts, ""]))
        if self._template.try_render(messages) != text:
            return None
        growth = [(s.end(), len(t) - len(s[0])) for s, t in zip(frame.slots, texts, strict=True)]

        def shift(offset: int) -> int:
            return offset + sum(extra for end, extra in growth if end <= offset)

        answers = [Answer(shift(a.start), shift(a.end), *a[2:]) for a in frame.chat.answers]
        if any(a.prompt_rest and text.startswith(a.prompt_rest[0], a.start) for a in answers):
            return None  # The answer's text may begin with the rest of its prompt.
        return frame.chat._replace(text=text, answers=answers)

    def _build_frame(self, roles: tuple[tuple[str, bool], ...]) -> _Frame | None:
        turns = tuple(
            Turn({"role": role, "content": f"qr7slot{number}x"}, has_loss)
            for number, (role, has_loss) in enumerate(roles)
        )
        with contextlib.suppress(InputError):
            chat = self._annotate(Example("", turns=turns))
            slots = [*_SLOT.finditer(chat.text)]
            in_order = [int(slot[1]) for slot in slots] == [*range(len(turns))]
            if in_order and chat.text == self._template.try_render([t.message for t in turns]):
                return _Frame(chat, _SLOT.split(chat.text)[::2], slots)
        return None


class PlainTurn(NamedTuple):
    context: str  # An answer's role label, or the whole of any other turn.
    answer: str | None = None
    has_loss: bool = False


def plain_turns(example: Example, stats: ReadStats) -> list[PlainTurn]:
    """Write turns without a template. A chat gets role labels, and a prompt and answer do not."""
    variables = dict(example.variables or {})
    turns = [PlainTurn(f"tools: {_json(variables.pop('tools'))}\n")] if "tools" in variables else []
    labelled = example.is_chat or bool(turns)
    for message, has_loss in example.turns:
        role, text = message["role"], _plain_text(message)
        label = f"{role}: " if labelled else ""
        if role == "assistant":
            turns.append(PlainTurn(label, text, has_loss))
        else:
            gap = "" if example.continues_prompt and role == "user" and not labelled else "\n"
            turns.append(PlainTurn(f"{label}{text}{gap}"))
    fields = extra_fields(turn.message for turn in example.turns)
    if fields or variables:
        stats.ignored.update(f"the turn field {name}" for name in sorted(fields))
        stats.ignored.update(f"the row's {name}" for name in variables)
    return turns


def _plain_text(message: Message) -> str:
    thoughts = dict.fromkeys(str(message[name]) for name in REASONING if name in message)
    thought = "".join(f"<think>{text}</think>" for text in thoughts)
    calls = [_json(call["function"]) for call in message.get("tool_calls", ())]
    return "".join([thought, message["content"], *(f"<tool_call>{c}</tool_call>" for c in calls)])


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
