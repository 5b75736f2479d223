"""An answer's reasoning, in the form that the model generates it."""

import functools
import re

from qrotary_bench.data.chats.template import ASK, SAY, ChatTemplate, Message
from qrotary_bench.data.chats.turns import REASONING

END_OF_THOUGHT = "</think>"
_THINK = "<think>\n", f"\n{END_OF_THOUGHT}\n\n"
_SWITCHES = ("enable_thinking", "thinking")
_OTHER_TAGS = (("<|channel>thought\n", "\n<channel|>"), ("[THINK]", "[/THINK]"))  # Gemma, Mistral
_THOUGHT_TWICE = re.compile(r"</?think>\s*<think>")


class ReasoningStyle:
    """What a template does with reasoning. Small trials tell."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        own = (tags for tags in _OTHER_TAGS if template.mentions(tags[1].strip()))
        self.tags = next(own, _THINK)  # Those that open and close a thought.

    @functools.cached_property
    def switches(self) -> dict[str, bool]:
        """The variables that turn on a model's thinking, where that is off by default."""
        prompt = functools.partial(self._template.trial, [ASK], True)
        return {name: True for name in _SWITCHES if prompt({name: True}) not in ("", prompt())}

    def suited(self, message: Message) -> Message:
        """With reasoning moved from the text to the field, if the template mishandles it there."""
        for opening, closing in self._mishandled:
            thought, found, text = message["content"].rpartition(closing)
            if found and message["role"] == "assistant":
                thoughts = [*_thoughts(message), thought.strip().removeprefix(opening).strip()]
                fields = dict.fromkeys(REASONING, "\n\n".join(dict.fromkeys(thoughts)))
                return {**message, **fields, "content": text.lstrip()}
        return message

    @functools.cached_property
    def _mishandled(self) -> list[tuple[str, str]]:
        def written(opening: str, closing: str) -> str:
            answer = {**SAY, "content": f"{opening}qrthought{closing}qr"}
            return self._template.trial([ASK, answer]).partition(ASK["content"])[2]

        tags = [_THINK] if _THOUGHT_TWICE.search(written(*_THINK)) else []
        tags += (
            [self.tags] if self.tags != _THINK and "qrthought" not in written(*self.tags) else []
        )
        return [(opening.strip(), closing.strip()) for opening, closing in tags]

    def generated(self, message: Message, prompt: str, rest: str) -> str | None:
        """What the model writes after `prompt`: the turn's reasoning, and then `rest`.

        `rest` is the answer as the template writes it without reasoning. None if the prompt has
        closed the thought already.
        """
        opening, closing = self.tags
        start, end, asked = opening.strip(), closing.strip(), prompt.rstrip()
        if asked.endswith(end):
            return None
        inline, found, text = message["content"].rpartition(END_OF_THOUGHT)
        inline = inline.lstrip().removeprefix("<think>")
        fields = [thought for thought in _thoughts(message) if thought not in inline]
        empty = re.match(rf"\s*(?:{re.escape(start)})?\s*({re.escape(end)}\s*)", rest)
        if found and not fields and self.tags == _THINK:  # It stays as it was written.
            thought, opening = inline, start
            closing = end + text[: len(text) - len(text.lstrip())]
        else:
            thought = "\n\n".join(filter(None, [*fields, inline.strip()]))
            closing = empty[1] if empty else closing
        if asked.endswith(start):
            opening, thought = "", thought.removeprefix(prompt[len(asked) :])
        return opening + thought + closing + (rest[empty.end() :] if empty else rest).lstrip()


def under_every_name(message: Message) -> Message:
    """Templates differ in the field that they read reasoning from."""
    thoughts = _thoughts(message)
    return {**message, **dict.fromkeys(REASONING, "\n\n".join(thoughts))} if thoughts else message


def without_reasoning(message: Message) -> Message:
    text = message["content"].rpartition(END_OF_THOUGHT)[2].lstrip()
    return {
        **{key: value for key, value in message.items() if key not in REASONING},
        "content": text,
    }


def _thoughts(message: Message) -> list[str]:
    thoughts = (message.get(name) for name in REASONING)
    return [*dict.fromkeys(t.strip() for t in thoughts if isinstance(t, str) and t.strip())]
