"""How a user's files are to be read."""

import dataclasses
import datetime
from collections.abc import Mapping
from typing import Any

from qrotary_bench.errors import InputError
from qrotary_bench.options import option


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    encoding: str | None = option(None, "The files' encoding. Default: detected.")
    text_column: str | None = option(None, "The column of plain text.")
    prompt_column: str | None = option(None, "The column of prompts.")
    answer_column: str | None = option(None, "The column of answers.")
    messages_column: str | None = option(None, "The column of chats.")
    loss_on: str = option(
        "answers", "The tokens that the loss falls on.", choices=("answers", "all")
    )
    no_chat_template: bool = option(False, "Do not use the tokenizer's chat template.")

    def __post_init__(self) -> None:
        if bool(self.prompt_column) != bool(self.answer_column):
            raise InputError("Give --prompt-column and --answer-column together.")
        if sum(map(bool, (self.text_column, self.prompt_column, self.messages_column))) > 1:
            raise InputError(
                "Give only one of --text-column, --prompt-column and --messages-column."
            )


@dataclasses.dataclass(frozen=True)
class Rules:
    """What else decides the tokens. A run that goes on keeps those that it began with.

    Under version 1 the white space after an answer's stop token carries loss too, and `train`
    sets validation sequences apart. Before version 3, held-out sequences come from the first 4,096.
    """

    version: int = 3
    # The day that a chat template takes for today.
    date: str = dataclasses.field(default_factory=lambda: datetime.date.today().isoformat())
    # Without --seq-len, the tokens in a sequence of plain text. Prompts and chats are then whole.
    text_len: int | None = None

    @classmethod
    def of(cls, account: Mapping[str, Any]) -> "Rules":
        """Those that stored data was read under."""
        date = account.get("date") or account.get("heldout", {}).get("date") or cls().date
        return cls(account.get("rules", 1), date, account.get("text_len"))
