"""Rows in the layouts of TRL, OpenAI, ShareGPT and Alpaca, each with its expected rendering."""

import json

from chats import assistant, call, user

TOOL = {"name": "f", "description": "d"}
TOOLS = [{"type": "function", "function": TOOL}]
RESULT = {"role": "tool", "content": "r"}
SYSTEM = {"role": "system", "content": "s"}
ONE = "[user]q<end>[assistant]«a<end>»"
TWO = "[user]p<end>[assistant]«b<end>»" + ONE
AFTER_PROMPT = "[user]p<end>[assistant]b<end>" + ONE
CALLING = (
    f'[tools]{json.dumps(TOOLS)}<end>[user]q<end>[assistant]«<call>f{{"n": 7}}</call><end>»'
    "[tool]r<end>[assistant]«a<end>»"
)
EARLIER = [user("p"), assistant("b"), user("q")]
IMAGE = {"type": "image_url", "image_url": {"url": "a.png"}}


def sharegpt(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


# Each is a row, its rendering, and a pattern for what the summary must list as ignored.
LAYOUTS = {
    "trl prompt and completion": (
        {"prompt": EARLIER, "completion": [assistant("a")]},
        AFTER_PROMPT,
        None,
    ),
    "trl text and turns": ({"prompt": "q", "completion": [assistant("a")]}, ONE, None),
    "trl preference": (
        {"prompt": [user("q")], "chosen": [assistant("a")], "rejected": [assistant("x")]},
        ONE,
        "rejected",
    ),
    "trl implicit prompt": (
        {"chosen": [*EARLIER, assistant("a")], "rejected": [*EARLIER, assistant("x")]},
        AFTER_PROMPT,
        "rejected",
    ),
    "trl implicit text": (
        {"chosen": "q ab", "rejected": "q ac"},
        "[user]q<end>[assistant]« ab<end>»",
        "rejected",
    ),
    "ultrafeedback": (
        {
            "prompt": "q",
            **{name: [user("q"), assistant("a")] for name in ("chosen", "rejected", "messages")},
        },
        ONE,
        "prompt",
    ),
    "trl unpaired": ({"prompt": "q", "completion": "a", "label": True}, ONE, None),
    "json as an answer": (
        {"prompt": "q", "completion": '[{"from": "x", "value": 1}]'},
        '[user]q<end>[assistant]«[{"from": "x", "value": 1}]<end>»',
        None,
    ),
    "a class is no quality label": ({"question": "q", "answer": "a", "label": 0}, ONE, "label"),
    "trl tools": (
        {
            "messages": [
                user("q"),
                {"role": "assistant", "tool_calls": [call("f", {"n": 7})]},
                RESULT,
                assistant("a"),
            ],
            "tools": json.dumps(TOOLS),
        },
        CALLING,
        None,
    ),
    "openai tools": (
        {
            "messages": [
                user("q"),
                assistant(None, tool_calls=[call("f", '{"n":7}', id="1")]),
                {**RESULT, "tool_call_id": "1"},
                assistant("a"),
            ],
            "tools": TOOLS,
            "parallel_tool_calls": False,
        },
        CALLING,
        "parallel_tool_calls.*tool_call_id",
    ),
    "openai functions": (
        {
            "messages": [
                user("q"),
                {"role": "assistant", "function_call": {"name": "f", "arguments": '{"n": 7}'}},
                {**RESULT, "role": "function"},
                assistant("a"),
            ],
            "functions": [TOOL],
        },
        CALLING,
        None,
    ),
    "openai weights": (
        {"messages": [user("p"), assistant("b", weight=0), user("q"), assistant("a", weight=1)]},
        AFTER_PROMPT,
        None,
    ),
    "half a weight": ({"messages": [user("q"), assistant("a", weight=0.5)]}, ONE, "weight"),
    "openai preference": (
        {
            "input": {"messages": [user("q")], "tools": []},
            "preferred_output": [assistant("a")],
            "non_preferred_output": [assistant("x")],
        },
        ONE,
        "non_preferred_output",
    ),
    "parts": (
        {"messages": [user([IMAGE, {"type": "text", "text": "q"}]), assistant("a")]},
        ONE,
        "image_url",
    ),
    "reasoning": (
        {"messages": [user("q"), assistant("a", reasoning_content="t")]},
        "[user]q<end>[assistant]«<think>t</think>a<end>»",
        None,
    ),
    "earlier reasoning": (
        {"messages": [user("p"), assistant("b", reasoning_content="t"), user("q"), assistant("a")]},
        TWO,
        "reasoning of an earlier answer",
    ),
    "sharegpt tools": (
        {
            "conversations": sharegpt(
                ("human", "q"),
                ("function_call", '{"name": "f", "arguments": {"n": 7}}'),
                ("observation", "r"),
                ("gpt", "a"),
            ),
            "tools": json.dumps([TOOL]),
        },
        CALLING,
        None,
    ),
    "sharegpt system": (
        {"conversations": sharegpt(("human", "q"), ("gpt", "a")), "system": "s", "id": 1},
        f"[system]s<end>{ONE}",
        "column id",
    ),
    "two systems": (
        {"messages": [SYSTEM, user("q"), assistant("a")], "system": "other"},
        f"[system]s<end>{ONE}",
        "column system",
    ),
    "sharegpt preference": (
        {
            "conversations": sharegpt(("human", "p"), ("gpt", "b"), ("human", "q")),
            "chosen": sharegpt(("gpt", "a"))[0],
            "rejected": sharegpt(("gpt", "x"))[0],
        },
        AFTER_PROMPT,
        "rejected",
    ),
    "answers that diverge early": (
        {"chosen": [*EARLIER, assistant("a")], "rejected": [user("p"), assistant("x"), user("q")]},
        TWO,
        "rejected",
    ),
    "a prompt that the answer repeats": (
        {"prompt": EARLIER, "chosen": [*EARLIER, assistant("a")]},
        AFTER_PROMPT,
        None,
    ),
    "a shared greeting": (
        {
            n: [assistant("w"), user("q"), assistant(a)]
            for n, a in (("chosen", "a"), ("rejected", "x"))
        },
        f"[assistant]w<end>{ONE}",
        "rejected",
    ),
    "implicit text without spaces": ({"chosen": "qa", "rejected": "qx"}, ONE, "rejected"),
    "chosen as a flag": ({"messages": [user("q"), assistant("a")], "chosen": True}, ONE, "chosen"),
    "a greeting of several lines": (
        {"messages": [assistant("v\nw"), user("q"), assistant("a")]},
        f"[assistant]«vw<end>»{ONE}",
        None,
    ),
    "a chat as an answer": (
        {"prompt": "q", "completion": json.dumps(EARLIER)},
        f"[user]q<end>[assistant]«{json.dumps(EARLIER)}<end>»",
        None,
    ),
    "a transcript as input": (
        {"instruction": "q", "input": json.dumps(EARLIER), "output": '[{"role": "user"}]'},
        f'[user]q{json.dumps(EARLIER)}<end>[assistant]«[{{"role": "user"}}]<end>»',
        None,
    ),
    "single turns": ({"prompt": user("q"), "completion": assistant("a")}, ONE, None),
    "no last answer": (
        {"messages": [user("q"), assistant("a"), assistant(None)]},
        f"{ONE}[assistant]<end>",
        "empty answer",
    ),
    "no is a class": ({"question": "q", "answer": "a", "label": "no"}, ONE, "label"),
    "prose documents": ({"prompt": "q", "answer": "a", "documents": "{see it}"}, ONE, "documents"),
    "history after the system": (
        {"messages": [SYSTEM, user("q"), assistant("a")], "history": [["p", "b"]]},
        f"[system]s<end>{TWO}",
        None,
    ),
    "an unknown speaker": (
        {"conversations": sharegpt(("prompter", "q"), ("gpt", "a"), ("critic", "z"))},
        f"{ONE}[critic]z<end>",
        "speaker critic",
    ),
    "a thought before a call": (
        {
            "conversations": sharegpt(
                ("human", "q"), ("function_call", '<think>t</think>{"name": "f"}')
            )
        },
        "[user]q<end>[assistant]«<think>t</think><call>f{}</call><end>»",
        None,
    ),
    "alpaca": (
        {"instruction": "q", "input": "", "output": "a", "system": "s", "history": [["p", "b"]]},
        f"[system]s<end>{TWO}",
        None,
    ),
    "a last question": (
        {"messages": [user("q"), assistant("a"), user("z")]},
        f"{ONE}[user]z<end>",
        None,
    ),
    "an unused variable": (
        {"messages": [user("q"), assistant("a", mood="x")], "chat_template_kwargs": {"fast": 1}},
        ONE,
        "fast.*mood",
    ),
}
