"""How a user's files are to be read."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The fields of the same names in the command's settings, which document them."""

    encoding: str | None = None
    text_column: str | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    messages_column: str | None = None
    loss_on: str = "answers"
    no_chat_template: bool = False
