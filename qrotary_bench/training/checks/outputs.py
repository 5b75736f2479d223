"""What the checks need of one model. It takes no tokenizer, so a worker can do it."""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from qrotary_bench.errors import one_line
from qrotary_bench.machine.devices import Placement
from qrotary_bench.machine.host import release_freed_memory
from qrotary_bench.models.streamed import streamed_model
from qrotary_bench.training.checks.general_text import SPLIT
from qrotary_bench.training.checks.generation import Request, batches, greedy
from qrotary_bench.training.evaluation import evaluate
from qrotary_bench.training.run import Read
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.training.tasks.base import Memo, Task
from qrotary_bench.training.tasks.spec import TaskSpec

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
            return streamed_model(task.weights.skeleton(device), read, device).eval()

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
