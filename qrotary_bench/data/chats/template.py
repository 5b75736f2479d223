"""A tokenizer's chat template, given messages in the form that it can read."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
ASK: Message = {"role": "user", "content": "qruser"}
SAY: Message = {"role": "assistant", "content": "qrassistant"}
_DIRECTIVE = re.compile(r"%[-_0^]?[aAbBcCdDeFgGhHIjklmMnpPrRsStTuUVwWxXyYzZf]")
_ABSENT = object()


class ChatTemplate:
    """Templates differ in what they want of content, arguments and roles. Small trials tell."""

    def __init__(self, tokenizer: Any, date: str) -> None:
        self._tokenizer, self._day = tokenizer, datetime.date.fromisoformat(date)
        self._pinned = functools.cache(self._with_the_date)
        self._wants_parts = False
        if "qruser" not in self.trial([ASK, SAY]):
            self._wants_parts = True
            self._wants_parts = "qruser" in self.trial([ASK, SAY])

    @property
    def has_date(self) -> bool:
        return self.mentions("strftime_now")

    def mentions(self, text: str) -> bool:
        return text in str(self._tokenizer.chat_template)

    def render(self, messages: list[Message], variables: dict[str, Any], prompt: bool) -> str:
        """Raises whatever the template does. With `prompt`, an answer is about to begin."""
        if not messages:  # Templates want a turn, so this is what stands before a first answer.
            return self.render([SAY, ASK], variables, False).partition(SAY["content"])[0]
        source = self._tokenizer.get_chat_template(tools=variables.get("tools"))
        fixed = {"chat_template": self._pinned(source), "tokenize": False}
        return self._tokenizer.apply_chat_template(
            [self._in_parts(m) for m in messages] if self._wants_parts else messages,
            **{**variables, **fixed, "add_generation_prompt": prompt},
        )

    @functools.cached_property
    def first_tags(self) -> list[str]:
        """Those with which a rendered chat begins, such as its BOS token and the user's tag."""
        start = self.trial([ASK, SAY]).partition(ASK["content"])[0]
        return [tag for tag in TAG.findall(start)[:2] if "think" not in tag]

    def trial(
        self, messages: list[Message], prompt: bool = False, variables: dict[str, Any] | None = None
    ) -> str:
        """Empty if the template refuses."""
        try:
            return self.render(messages, variables or {}, prompt)
        except Exception:  # A template raises what it likes.
            return ""

    def forms(self, messages: list[Message]) -> Iterator[list[Message]]:
        """The ways to give these, the closest first. They differ in a call's missing text."""
        messages = [self._suited(message) for message in messages]
        silent = ["tool_calls" in message and not message["content"] for message in messages]
        yield messages
        for content in (_ABSENT, None) if any(silent) else ():
            changed = (
                {**m, "content": content} if s else m for m, s in zip(messages, silent, strict=True)
            )
            yield [{k: v for k, v in m.items() if v is not _ABSENT} for m in changed]

    def _suited(self, message: Message) -> Message:
        if message["role"] == "developer" and not self._knows_developer:
            return {**message, "role": "system"}
        if "tool_calls" not in message:
            return message
        calls = [
            {**c, "function": {**c["function"], "arguments": self._arguments(c["function"])}}
            for c in message["tool_calls"]
        ]
        return {**message, "tool_calls": calls}

    def _arguments(self, function: dict[str, Any]) -> Any:
        """OpenAI's files hold them as JSON text, which most templates would quote once more."""
        arguments = function["arguments"]
        if isinstance(arguments, str) and "text" not in self._argument_kinds:
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(arguments)
        elif not isinstance(arguments, str) and "object" not in self._argument_kinds:
            return json.dumps(arguments, ensure_ascii=False, default=str)
        return arguments

    @functools.cached_property
    def _argument_kinds(self) -> set[str]:
        def rendered(arguments: Any) -> str:
            call = {"id": "qrcall000", "type": "function"}
            call["function"] = {"name": "qrcall", "arguments": arguments}  # type: ignore[assignment]
            return self.trial([ASK, {**SAY, "content": "", "tool_calls": [call]}])

        text = '{"qrkey": 1}'
        of_text, of_object = rendered(text), rendered(json.loads(text))
        if text in of_text and ("qrkey" not in of_object or "{'qrkey': 1}" in of_object):
            return {"text"}
        return {"text", "object"} if text in of_text == of_object else {"object"}

    @functools.cached_property
    def _knows_developer(self) -> bool:
        return "qrrules" in self.trial([{"role": "developer", "content": "qrrules"}, ASK, SAY])

    def _in_parts(self, message: Message) -> Message:
        text = message.get("content")
        return message if text is None else {**message, "content": [{"type": "text", "text": text}]}

    def _with_the_date(self, source: str) -> str:
        """Or the tokens would change at midnight, and a run could not be resumed.

        A macro hides transformers' `strftime_now`, since a template cannot be given a function.
        """
        if "strftime_now" not in source:
            return source
        values = {code: self._day.strftime(code) for code in _DIRECTIVE.findall(source)}
        steps = [("%%", "\0"), *values.items(), ("\0", "%")]
        calls = "".join(f".replace({json.dumps(old)}, {json.dumps(new)})" for old, new in steps)
        return "{% macro strftime_now(format) %}{{ format" + calls + " }}{% endmacro %}\n" + source
