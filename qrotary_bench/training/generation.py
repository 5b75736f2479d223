"""What the checks need from a model: greedy answers to held-out prompts, and loss on general
text."""

import contextlib
import dataclasses
import functools
import gc
import hashlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from qrotary_bench.data.corpus import SPARE, StoredSplit, pad_for_digest, read_rows, write_rows
from qrotary_bench.data.reading import ReadOptions, Rules, format_summary
from qrotary_bench.errors import InputError, one_line
from qrotary_bench.machine.compat import without_cudnn_attention
from qrotary_bench.machine.devices import Placement
from qrotary_bench.machine.host import release_freed_memory
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.models.empty import streamed_model
from qrotary_bench.training.loop import evaluate
from qrotary_bench.training.run import Read
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.training.spec import TaskSpec
from qrotary_bench.training.tasks.base import Memo, Task
from qrotary_bench.training.tasks.causal_lm import open_reader

# Held-out sequences as prompts, each with the reference that should follow it.

_OPENING_TOKENS = 32  # Of plain text, which has no prompt of its own.


class Prompt(NamedTuple):
    ids: tuple[int, ...]
    reference: tuple[int, ...]  # Without its stop token.
    is_answer: bool  # Or else the reference is the rest of a plain text.
    whole: bool  # The sequence's length did not cut the reference off.


def held_out_prompts(path: Path, seq_len: int, stops: Collection[int]) -> list[Prompt]:
    """One for each sequence. In a chat it is all that stands before the last answer."""
    split = StoredSplit(path)
    return [_prompt(split.row(index).tolist(), seq_len, stops) for index in range(len(split))]


def until_stop(ids: Sequence[int], stops: Collection[int]) -> tuple[tuple[int, ...], bool]:
    """What comes before the first stop token, and whether there is one."""
    end = next((place for place, token in enumerate(ids) if token in stops), None)
    return tuple(ids[:end]), end is not None


def _prompt(marked: list[int], seq_len: int, stops: Collection[int]) -> Prompt:
    ids = [max(token, ~token) for token in marked]
    end = 1 + max(place for place, token in enumerate(marked) if token >= 0)
    start = 1 + max((place for place in range(end) if marked[place] < 0), default=-1)
    is_answer = start > 0
    start = start or min(_OPENING_TOKENS, end // 2)
    reference, stopped = until_stop(ids[start:end], stops)
    return Prompt(tuple(ids[:start]), reference, is_answer, stopped or end < seq_len)


# The text that forgetting is measured on. It is no part of the data's digest.

SPLIT = "general"
_LEAST_TOKENS = 128  # Of a sequence, however short the whole rows of the data are.


def write_general_text(
    folder: Path,
    model: ModelChoice,
    settings: RunSettings,
    data: Mapping[str, Any],
    say: Callable[[str], None],
) -> dict[str, Any]:
    """Its first `eval_sequences`, as a split beside those of `data`. Returns facts for a record."""
    rules, length = Rules.from_summary(data), settings.seq_len
    if rules.text_len:
        length = min(rules.text_len, max(length, _LEAST_TOKENS))
    rows, account = _read(model, settings, length, dataclasses.replace(rules, text_len=None))
    content = b"".join(pad_for_digest(row, length) for row in rows)
    write_rows(folder / SPLIT, rows)
    if settings.general_data:
        new = [text for text in account.get("warnings", ()) if text not in data.get("warnings", ())]
        for line in format_summary({**account, "warnings": new}).splitlines():
            say(f"--general-data: {line}")
    facts: dict[str, Any] = {"asked": hashlib.sha256(content).hexdigest(), "notes": []}
    facts.update(given=settings.general_data, source=account["source"], sequences=len(rows))
    if settings.general_data == settings.data or _trained_on(folder, set(rows)):
        facts["notes"] = [
            "The general text is also training data, so its loss does not show forgetting: give "
            "other text as --general-data."
        ]
    return facts


def _read(
    model: ModelChoice, settings: RunSettings, length: int, rules: Rules
) -> tuple[list[bytes], dict[str, Any]]:
    """The columns and the encoding of `--data` need not be this file's, so each is only tried."""
    own = functools.partial(ReadOptions, no_chat_template=settings.no_chat_template)
    errors = []
    for options in dict.fromkeys([own(encoding=settings.encoding), settings.read_options(), own()]):
        reader = open_reader(model, length, options, settings.general_data, rules)
        try:
            return list(itertools.islice(reader, settings.eval_sequences)), reader.summary()
        except InputError as error:
            errors.append(error)
    raise InputError(f"--general-data: {errors[0]}") from errors[0]


def _trained_on(folder: Path, rows: set[bytes]) -> bool:
    paths = filter(Path.exists, (folder / "train", folder / SPARE))
    return not all(rows.isdisjoint(read_rows(path)) for path in paths)


# Greedy answers from a stock model, as many at once as training's memory allows.

# A block keeps at least this many hidden states of each token for backward. Checkpointed, one.
_KEPT_FOR_BACKWARD = 6


class Request(NamedTuple):
    prompt: Sequence[int]
    limit: int  # Of new tokens.


def batches(requests: Sequence[Request], config: Any, settings: RunSettings) -> Iterator[list[int]]:
    """Indices of requests whose keys and values fit in what training's activations took.

    A batch is as wide as its longest prompt plus its highest limit, so like lengths go together.
    """
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    widest = positions if isinstance(positions, int) and positions > 0 else math.inf
    tokens = _sequences_at_once(config, settings) * settings.seq_len
    batch: list[int] = []
    for index in sorted(range(len(requests)), key=lambda i: len(requests[i].prompt)):
        width = len(requests[index].prompt) + max(requests[i].limit for i in (*batch, index))
        if batch and (width > widest or width * (len(batch) + 1) > tokens):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def greedy(
    model: Any, requests: Sequence[Request], stops: Sequence[int], progress: Callable[[], None]
) -> Tensor:
    """A row of new tokens for each. What follows a stop token, or its limit, means nothing."""
    from transformers import GenerationConfig, StoppingCriteriaList

    width = max(len(request.prompt) for request in requests)
    padded = [[-1] * (width - len(prompt)) + list(prompt) for prompt, _ in requests]
    ids = torch.tensor(padded, device=model.device)
    ends = torch.tensor([width + request.limit for request in requests], device=model.device)

    def at_limit(so_far: Tensor, scores: Any, **more: Any) -> Tensor:
        progress()
        return ends <= so_far.shape[1]

    # In place of the model's own, whose sampling and penalties `generate` would fall back on.
    model.generation_config = GenerationConfig(
        do_sample=False,
        use_cache=True,
        max_new_tokens=max(request.limit for request in requests),
        eos_token_id=list(stops) or None,
        pad_token_id=0,
    )
    with without_cudnn_attention():  # Each new token is a new shape.
        return model.generate(
            input_ids=ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            stopping_criteria=StoppingCriteriaList([at_limit]),
        )[:, width:]


def _sequences_at_once(config: Any, settings: RunSettings) -> float:
    heads = getattr(config, "num_attention_heads", None)
    shared = getattr(config, "num_key_value_heads", None) or heads
    if not (isinstance(heads, int) and isinstance(shared, int)):
        return 0  # One at a time: a model without attention may not mask padding.
    kept = 1 if settings.checkpointing else _KEPT_FOR_BACKWARD
    return settings.batch_size * kept * heads / (2 * shared)


# What the checks need of one model. It takes no tokenizer, so a worker can do it.

# `general_loss` and `answers`, and under `failures` why either is missing. Plain JSON.
Outputs = dict[str, Any]


class Work(NamedTuple):
    """Plain JSON."""

    general: bool
    requests: Sequence[Sequence[Any]]  # The fields of a `Request` each.
    stops: Sequence[int]


@dataclasses.dataclass(frozen=True)
class Examiner:
    work: Work
    settings: RunSettings
    placement: Placement
    progress: Callable[[], None]

    def outputs_of(self, spec: TaskSpec) -> Outputs:
        """Of a task's own weights, which may have gone since it was prepared."""
        found = Outputs(failures={})
        with _noting(found, "general_loss", "answers"):
            task = spec.open(self.placement.precision)
            return self.outputs(task, task.weights.read)
        return found

    def outputs(self, task: Task, read: Read, memo: Memo = lambda key, make: make()) -> Outputs:
        """Of the stock model with those weights, of which one block at a time is in memory.

        A part that fails costs only itself. The random generators are left as they were.
        """
        device, found = self.placement.device, Outputs(failures={})

        @functools.cache
        def model() -> Any:
            return streamed_model(task.weights.empty_model(device), read, device).eval()

        def general_loss() -> torch.Tensor:
            text = task.held_out(SPLIT, self.settings.batch_size)
            loss = evaluate(task.loss(model()), text, self.progress).loss
            return torch.tensor(loss, dtype=torch.float64)

        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            if self.work.general:
                with _noting(found, "general_loss"):
                    found["general_loss"] = memo("general loss", general_loss).item()
            if self.work.requests:
                with _noting(found, "answers"):
                    found["answers"] = self._answers(model(), memo)
        model.cache_clear()
        task.weights.close()
        gc.collect()
        release_freed_memory()
        return found

    def _answers(self, model: Any, memo: Memo) -> list[list[int]]:
        requests = [Request(*fields) for fields in self.work.requests]
        answers: list[list[int]] = [[] for _ in requests]

        def after_token() -> None:
            release_freed_memory()  # The cache grows between freed weights, which splits the heap.
            self.progress()

        for batch in batches(requests, model.config, self.settings):
            chosen = [requests[index] for index in batch]
            make = functools.partial(greedy, model, chosen, self.work.stops, after_token)
            with self.placement.precision.autocast(self.placement.device):
                rows = memo(f"answers {batch}", make).tolist()
            for index, row in zip(batch, rows, strict=True):
                answers[index] = row[: requests[index].limit]
        return answers


@contextlib.contextmanager
def _noting(found: Outputs, *parts: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # An architecture's own `generate` raises what it likes.
        found["failures"].update(dict.fromkeys(parts, one_line(error)[:200].rstrip(".")))
