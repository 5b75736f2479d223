"""An example as text with its answers marked: through the chat template, or without one."""

import functools
import json
import re
from typing import Any, NamedTuple

from qrotary_bench.data.chats.answers import Answer, AnswerFinder, Rendering
from qrotary_bench.data.chats.marks import Part, marked, unmarked
from qrotary_bench.data.chats.template import ChatTemplate, Message
from qrotary_bench.data.chats.turns import REASONING, SYSTEM_ROLES
from qrotary_bench.data.examples import Example
from qrotary_bench.data.tally import Tally
from qrotary_bench.errors import InputError, one_line

_READ = ("role", "content", "tool_calls", *REASONING)  # Marks show whether these are rendered.
_THOUGHT_TWICE = re.compile(r"</think>\s*<think>")
_UNUSED = "which the chat template leaves out"


class RenderedChat(NamedTuple):
    text: str
    answers: list[Answer]
    stops: list[str]  # Those at which generation is to end. Within a chat, gpt-oss has others.


class _CannotHoldError(Exception):
    pass


class ChatRenderer:
    def __init__(self, template: ChatTemplate, stops: list[str], tally: Tally) -> None:
        self._template, self._stops, self._tally = template, stops, tally
        self._finder = AnswerFinder(template, stops)
        self._used: set[str] = set()  # Fields and variables that have changed a rendering.

    def render(self, example: Example, reach: int) -> RenderedChat:
        """Only so many characters matter, as no sequence holds more."""
        messages = [{**t.message, "content": t.message["content"][:reach]} for t in example.turns]
        errors = []
        for form in self._template.forms(messages):
            try:
                return self._rendered(example, form, reach)
            except Exception as error:  # A template raises what it likes.
                errors.append(error)
        cause = str(errors[0]) if isinstance(errors[0], _CannotHoldError) else one_line(errors[0])
        raise InputError(
            f"{example.where}: the model's chat template refuses this row ({cause}). Repair the "
            "row, take a model whose template can hold it, or pass --no-chat-template."
        ) from errors[0]

    def _rendered(self, example: Example, messages: list[Message], reach: int) -> RenderedChat:
        variables, (chat, parts) = example.variables or {}, marked(messages)

        @functools.cache
        def render(turns: int, prompt: bool) -> Rendering:
            return Rendering(*unmarked(self._template.render(chat[:turns], variables, prompt)))

        text, whole = self._template.render(messages, variables, False), render(len(chat), False)
        if whole.text != text:
            raise _CannotHoldError("it rewrites the turns, so that their answers cannot be found")
        ignored = {self._dropped(p, messages) for n, p in enumerate(parts) if n not in whole.places}
        answers: list[Answer] = []
        for index, turn in enumerate(example.turns):
            if turn.learned and not (answers and answers[-1].end > reach):
                answers.append(self._finder.find(index, whole, parts, render))
        for mark, place in whole.places.items():
            inside = any(answer.start < place <= answer.end for answer in answers)
            learned = example.turns[parts[mark].turn].learned
            if inside and not learned:
                raise _CannotHoldError("it does not set the answer apart from the other turns")
            if learned and not inside and place < reach:
                ignored.add("text that the chat template moves out of its answer")
        if answers and not answers[-1].stop and answers[-1].end >= len(text.rstrip()):
            stop = self._final_stop(messages, text)
            text, answers[-1] = text + stop, Answer(answers[-1].start, len(text + stop), stop)
        if not all(answer.stop for answer in answers):
            self._tally.warn("The chat template has no token that ends an answer within a chat.")
        self._tally.ignored.update(sorted(ignored | self._unused(messages, variables, whole.text)))
        if any(_THOUGHT_TWICE.search(text, start, end) for start, end, _ in answers):
            self._tally.warn(
                "The chat template puts an empty thought before the answers' own <think>. Move "
                "the reasoning into each turn's reasoning_content."
            )
        final = answers[-1:] if example.turns[-1].learned else []
        ending = answers if self._finder.open_ended else final
        return RenderedChat(text, answers, [answer.stop for answer in ending])

    def _dropped(self, part: Part, messages: list[Message]) -> str:
        """What to call a part that the template leaves out. Some the row cannot do without."""
        message = messages[part.turn]
        role = message["role"]
        if part.kind == "reasoning":
            earlier = any(later["role"] == "assistant" for later in messages[part.turn + 1 :])
            if not earlier:
                self._tally.warn(
                    "The chat template leaves out the answers' reasoning, so that is not learned. "
                    "To learn it, give the tokenizer a template that keeps it."
                )
            return f"the reasoning of {'an earlier' if earlier else 'the last'} answer, {_UNUSED}"
        if part.kind == "call":
            raise _CannotHoldError("it leaves out a tool call")
        if "tool_calls" in message:
            return f"the text beside a tool call, {_UNUSED}"
        if role in SYSTEM_ROLES:
            return f"the {role} turn, {_UNUSED}"
        raise _CannotHoldError(f"it leaves out a turn with the role {role}")

    def _final_stop(self, messages: list[Message], text: str) -> str:
        """The tag that the next speaker would bring, if the model stops at that."""
        role = "tool" if "tool_calls" in messages[-1] else "user"
        longer = self._template.trial([*messages, {"role": role, "content": "qr"}])
        ending = longer.rpartition(text[-16:])[2]
        known = [stop for stop in self._stops if ending.startswith(stop)]
        return (known or self._stops or [""])[0]

    def _unused(self, messages: list[Message], variables: dict[str, Any], text: str) -> set[str]:
        fields = {name for message in messages for name in message if name not in _READ}
        trials = {
            f"the turn field {name}": ([_without(m, name) for m in messages], variables)
            for name in fields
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


def plain_turns(example: Example, tally: Tally) -> list[tuple[str, str, bool]]:
    """For a model without a template: each turn's role, its text, and whether it is learned."""
    variables = dict(example.variables or {})
    turns = [("tools", _json(variables.pop("tools")), False)] if "tools" in variables else []
    for message, learned in example.turns:
        thoughts = dict.fromkeys(str(message[name]) for name in REASONING if name in message)
        thought = "".join(f"<think>{text}</think>" for text in thoughts)
        calls = (
            f"<tool_call>{_json(c['function'])}</tool_call>" for c in message.get("tool_calls", ())
        )
        turns.append((message["role"], "".join([thought, message["content"], *calls]), learned))
    fields = {name for message, _ in example.turns for name in message if name not in _READ}
    tally.ignored.update(f"the turn field {name}" for name in sorted(fields))
    tally.ignored.update(f"the row's {name}" for name in variables)
    return turns


def _without(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if key != name}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
