"""Turns as text, for a model that has no chat template."""

import json
from typing import Any, NamedTuple

from qrotary_bench.data.chats.turns import REASONING, other_fields
from qrotary_bench.data.examples import Example
from qrotary_bench.data.tally import Tally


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
