"""The model outputs that `checks` scores: greedy answers to prompts, and loss on general text."""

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
from qrotary_bench.training.run import WeightReader
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.training.spec import TaskSpec
from qrotary_bench.training.tasks.base import Memo, Task
from qrotary_bench.training.tasks.causal_lm import open_reader

_GENERAL_SPLIT = "general"
_MIN_GENERAL_LEN = 128  # Tokens in a sequence of general text, however short the data's rows are.
_TEXT_PROMPT_LEN = 32  # Plain text has no prompt, so this many of its tokens serve as one.
# A block saves at least this many hidden states of each token for backward, or one if checkpointed.
_SAVED_STATES = 6

# As plain JSON: `general_loss` and `answers`, and under `failures` why either is missing.
CheckOutputs = dict[str, Any]


class Prompt(NamedTuple):
    ids: tuple[int, ...]
    reference: tuple[int, ...]  # What should follow the prompt, without its stop token.
    is_answer: bool  # If False, the reference is the rest of a plain text.
    whole: bool  # Whether the reference escaped truncation.


def held_out_prompts(path: Path, seq_len: int, stops: Collection[int]) -> list[Prompt]:
    """Return a prompt for each sequence. In a chat, it is everything before the last answer."""
    split = StoredSplit(path)
    return [_split_prompt(split.row(index).tolist(), seq_len, stops) for index in range(len(split))]


def until_stop(ids: Sequence[int], stops: Collection[int]) -> tuple[tuple[int, ...], bool]:
    """Return the tokens before the first stop token, and whether there is one."""
    end = next((i for i, token in enumerate(ids) if token in stops), None)
    return tuple(ids[:end]), end is not None


def _split_prompt(marked: list[int], seq_len: int, stops: Collection[int]) -> Prompt:
    ids = [max(token, ~token) for token in marked]  # A token without loss is stored as ~token.
    end = 1 + max(i for i, token in enumerate(marked) if token >= 0)
    start = 1 + max((i for i in range(end) if marked[i] < 0), default=-1)
    is_answer = start > 0
    start = start or min(_TEXT_PROMPT_LEN, end // 2)
    reference, stopped = until_stop(ids[start:end], stops)
    return Prompt(tuple(ids[:start]), reference, is_answer, stopped or end < seq_len)


def write_general_text(
    folder: Path,
    model: ModelChoice,
    settings: RunSettings,
    data: Mapping[str, Any],
    log: Callable[[str], None],
) -> dict[str, Any]:
    """Write the text that forgetting is measured on, and return that check's entry for a record.

    Its first `eval_sequences` become a split beside those of `data`, but outside the data's digest.
    """
    rules, length = Rules.from_summary(data), settings.seq_len
    if rules.text_len:
        length = min(rules.text_len, max(length, _MIN_GENERAL_LEN))
    rules = dataclasses.replace(rules, text_len=None)
    rows, summary = _read_general_text(model, settings, length, rules)
    content = b"".join(pad_for_digest(row, length) for row in rows)
    write_rows(folder / _GENERAL_SPLIT, rows)
    if settings.general_data:
        new = [text for text in summary.get("warnings", ()) if text not in data.get("warnings", ())]
        for line in format_summary({**summary, "warnings": new}).splitlines():
            log(f"--general-data: {line}")
    entry: dict[str, Any] = {"asked": hashlib.sha256(content).hexdigest(), "notes": []}
    entry.update(given=settings.general_data, source=summary["source"], sequences=len(rows))
    if summary["source"] == data["source"] or _overlaps_training(folder, set(rows)):
        entry["notes"] = [
            "The general text is also training data, so its loss does not show forgetting: give "
            "other text as --general-data."
        ]
    return entry


def _read_general_text(
    model: ModelChoice, settings: RunSettings, length: int, rules: Rules
) -> tuple[list[bytes], dict[str, Any]]:
    """Read the text. The encoding and columns of `--data` are only tried, as they may not fit."""
    plain, errors = ReadOptions(no_chat_template=settings.no_chat_template), []
    with_encoding = dataclasses.replace(plain, encoding=settings.encoding)
    for options in dict.fromkeys([with_encoding, settings.read_options(), plain]):
        reader = open_reader(model, length, options, settings.general_data, rules)
        try:
            return list(itertools.islice(reader, settings.eval_sequences)), reader.summary()
        except InputError as error:
            errors.append(error)
    raise InputError(f"--general-data: {errors[0]}") from errors[0]


def _overlaps_training(folder: Path, rows: set[bytes]) -> bool:
    paths = filter(Path.exists, (folder / "train", folder / SPARE))
    return not all(rows.isdisjoint(read_rows(path)) for path in paths)


class Request(NamedTuple):
    prompt: Sequence[int]
    limit: int  # The most tokens to generate.


def batch_requests(
    requests: Sequence[Request], config: Any, settings: RunSettings
) -> Iterator[list[int]]:
    """Yield batches of indices whose KV cache fits in the memory of training's activations.

    A batch is as wide as its longest prompt plus its highest limit, so they are sorted by length.
    """
    config = config.get_text_config()
    positions = getattr(config, "max_position_embeddings", None)
    max_width = positions if isinstance(positions, int) and positions > 0 else math.inf
    tokens = _max_sequences(config, settings) * settings.seq_len
    batch: list[int] = []
    for index in sorted(range(len(requests)), key=lambda i: len(requests[i].prompt)):
        width = len(requests[index].prompt) + max(requests[i].limit for i in (*batch, index))
        if batch and (width > max_width or width * (len(batch) + 1) > tokens):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def generate_greedy(
    model: Any, requests: Sequence[Request], stops: Sequence[int], progress: Callable[[], None]
) -> Tensor:
    """Return a row of new tokens for each request. Ignore those past a stop token or its limit."""
    from transformers import GenerationConfig, StoppingCriteriaList

    width = max(len(request.prompt) for request in requests)
    padded = [[-1] * (width - len(prompt)) + list(prompt) for prompt, _ in requests]
    ids = torch.tensor(padded, device=model.device)
    ends = torch.tensor([width + request.limit for request in requests], device=model.device)

    def at_limit(so_far: Tensor, scores: Any, **more: Any) -> Tensor:
        progress()
        return ends <= so_far.shape[1]

    # Replace the model's own config, whose sampling and penalties `generate` would fall back on.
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


def _max_sequences(config: Any, settings: RunSettings) -> float:
    heads = getattr(config, "num_attention_heads", None)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if not (isinstance(heads, int) and isinstance(kv_heads, int)):
        return 0  # One at a time: a model without attention may not mask padding.
    saved: float = 1 if settings.checkpointing else _SAVED_STATES
    if settings.offload_activations:  # Only one block's states were on the device.
        saved = min(saved, _SAVED_STATES / getattr(config, "num_hidden_layers", 1))
    return settings.batch_size * saved * heads / (2 * kv_heads)


class CheckWork(NamedTuple):
    """What a model must compute for the checks, as plain JSON."""

    general: bool  # Whether to measure the loss on general text.
    requests: Sequence[Sequence[Any]]  # Each has the fields of a `Request`.
    stops: Sequence[int]


@dataclasses.dataclass(frozen=True)
class CheckRunner:
    """Computes a model's outputs. It needs no tokenizer, so a worker can run it."""

    work: CheckWork
    settings: RunSettings
    placement: Placement
    progress: Callable[[], None]

    def outputs_of(self, spec: TaskSpec) -> CheckOutputs:
        """Return the outputs under a task's weights. Files that have gone count as a failure."""
        outputs = CheckOutputs(failures={})
        with _record_failure(outputs, "general_loss", "answers"):
            task = spec.open(self.placement.precision)
            return self.outputs(task, task.weights.read)
        return outputs

    def outputs(
        self, task: Task, read: WeightReader, memo: Memo = lambda key, make: make()
    ) -> CheckOutputs:
        """Return the outputs of an unmodified model that reads its weights a block at a time.

        If one output fails, the other is still computed. The RNG state is left unchanged.
        """
        device, outputs = self.placement.device, CheckOutputs(failures={})

        @functools.cache
        def model() -> Any:
            return streamed_model(task.reference_model(device), read, device).eval()

        def general_loss() -> Tensor:
            text = task.held_out(_GENERAL_SPLIT, self.settings.batch_size)
            loss = evaluate(task.loss(model()), text, self.progress).loss
            return torch.tensor(loss, dtype=torch.float64)

        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            if self.work.general:
                with _record_failure(outputs, "general_loss"):
                    outputs["general_loss"] = memo("general loss", general_loss).item()
            if self.work.requests:
                with _record_failure(outputs, "answers"):
                    outputs["answers"] = self._answers(model(), memo)
        model.cache_clear()
        task.weights.close()
        gc.collect()
        release_freed_memory()
        return outputs

    def _answers(self, model: Any, memo: Memo) -> list[list[int]]:
        requests = [Request(*fields) for fields in self.work.requests]
        answers: list[list[int]] = [[] for _ in requests]

        def after_token() -> None:
            release_freed_memory()  # The KV cache grows among freed weights, fragmenting the heap.
            self.progress()

        for batch in batch_requests(requests, model.config, self.settings):
            chosen = [requests[index] for index in batch]
            make = functools.partial(generate_greedy, model, chosen, self.work.stops, after_token)
            with self.placement.precision.autocast(self.placement.device):
                rows = memo(f"answers {batch}", make).tolist()
            for index, row in zip(batch, rows, strict=True):
                answers[index] = row[: requests[index].limit]
        return answers


@contextlib.contextmanager
def _record_failure(outputs: CheckOutputs, *parts: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # An architecture's `generate` may raise anything.
        outputs["failures"].update(dict.fromkeys(parts, one_line(error)[:200].rstrip(".")))
