"""Calling the user's task function once for each seed, and writing the result for the workers.

This happens in the parent process. So all runs of a seed get the same model and batches, and a
worker imports nothing of the user's.
"""

import contextlib
import importlib
import importlib.util
import itertools
import json
import pickle
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save_file
from torch import Tensor, nn

from qrotary_bench.data.reading import Rules
from qrotary_bench.errors import InputError, check_choice
from qrotary_bench.models.empty import placeholder_like
from qrotary_bench.rotary.plan import make_plan, mark_heads
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.training.spec import TaskSpec
from qrotary_bench.training.tasks.custom.pickling import (
    copy_with,
    fingerprint,
    pickle_user_code_by_value,
    serialize,
)
from qrotary_bench.training.tasks.custom.task import (
    BatchFile,
    check_task,
    seeded,
    user_code,
    write_batch,
)
from qrotary_bench.training.tasks.custom.validation import ensure_blocks, probe_task

TaskFunction = Callable[[int], Any]
_MAX_HELD_OUT = 10_000
# A time budget needs an unknown number of batches. At most these are read, and then a run ends.
_MAX_TIMED, _MAX_TIMED_BYTES = 20_000, 2**32


def task_name(function: TaskFunction) -> str:
    """Return the function's name as `--task` takes it. A script's function goes by its file."""
    while hasattr(function, "func"):  # A partial.
        function = function.func
    module = getattr(function, "__module__", None)
    if module == "__main__" and (file := getattr(sys.modules[module], "__file__", None)):
        module = Path(file).name
    return f"{module}:{getattr(function, '__qualname__', type(function).__qualname__)}"


@contextlib.contextmanager
def load_task_function(name: str) -> Iterator[TaskFunction]:
    """Yield the function that `--task` names, with its folder on our and the workers' path."""
    where, _, attribute = name.rpartition(":")
    relative = where.startswith(".") and not where.endswith(".py")
    if not where or not attribute.isidentifier() or relative:
        raise InputError(f"Write --task as module:function or file.py:function, not {name!r}.")
    file = Path(where).expanduser().absolute() if where.endswith(".py") else None
    if file and not file.is_file():
        raise InputError(f"--task {name}: there is no file {file}. Check the path.")
    folder = str(file.parent if file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        module = _execute_file(file) if file else _import_module(where)
        function = getattr(module, attribute, None)
        if not callable(function):
            names = [n for n, value in vars(module).items() if callable(value) and n[0] != "_"]
            check_choice(f"function in {where}:", attribute, names)
        yield getattr(module, attribute)
    finally:
        sys.path.remove(folder)


def _import_module(name: str) -> Any:
    importlib.invalidate_caches()
    with user_code(f"Importing {name}"):
        top = name.partition(".")[0]
        if not (top in sys.modules or importlib.util.find_spec(top)):
            raise InputError(
                f"--task: there is no module {name} in {Path.cwd()} or on Python's path. Run the "
                "command from its folder, or give it as path/to/file.py:function."
            )
        return importlib.import_module(name)


def _execute_file(file: Path) -> Any:
    """Run a file under a fixed module name, so that `random.py` or `my-task.py` works too."""
    module = sys.modules["__task__"] = type(sys)("__task__")
    module.__file__ = str(file)
    with user_code(f"Importing {file.name}"):
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


class _Splits(NamedTuple):
    entries: dict[str, list[BatchFile]]
    digests: dict[str, list[str]]
    unread: bool  # Whether a time budget's limits left batches of `train` out.


def _write_splits(
    train: Iterable[Any], heldout: Iterable[Any], folder: Path, wanted: int | None, sweeps: bool
) -> _Splits:
    """Write `wanted` training batches (None under a time budget), and the other two splits.

    Validation takes the batches after the wanted ones. If `train` has too few for that, a learning
    rate sweep takes its last tenth.
    """
    held_out = _write_batches(heldout, folder, "heldout", _MAX_HELD_OUT + 1)
    if len(held_out) > _MAX_HELD_OUT:
        raise InputError(
            f"The task's heldout has over {_MAX_HELD_OUT:,} batches, and every run evaluates all "
            "of them several times. Give fewer."
        )
    count, max_bytes = (wanted, None) if wanted else (_MAX_TIMED, _MAX_TIMED_BYTES)
    read = _write_batches(train, folder, "train", count + len(held_out), max_bytes)
    end = min(count, len(read) - sweeps * min(len(held_out), max(1, len(read) // 10))) or len(read)
    used, spare = read[:end], read[end:]
    if sweeps:  # A list that repeats its batches must not train on its validation batches.
        reserved = {digest for _, digest in spare}
        used = [pair for pair in used if pair[1] not in reserved] or used
    trained = {digest for _, digest in used}
    validation = [pair for pair in spare if pair[1] not in trained]
    splits = {"train": used, "heldout": held_out, "validation": validation}
    return _Splits(
        {name: [entry for entry, _ in pairs] for name, pairs in splits.items()},
        {name: [digest for _, digest in pairs] for name, pairs in splits.items()},
        not wanted and (len(read) > count or sum(e.nbytes for e, _ in read) > _MAX_TIMED_BYTES),
    )


def _write_batches(
    batches: Iterable[Any], folder: Path, name: str, count: int, max_bytes: int | None = None
) -> list[tuple[BatchFile, str]]:
    written, nbytes = [], 0
    for index, batch in enumerate(itertools.islice(_iterate(batches, name), count)):
        entry = write_batch(batch, folder / f"{name}-{index}")
        if not entry.examples:
            raise InputError(f"Batch {index} of the task's {name} holds no example. Leave it out.")
        written.append((entry, fingerprint(batch)))
        nbytes += entry.nbytes
        if max_bytes and nbytes > max_bytes:
            break
    return written


def _iterate(batches: Iterable[Any], name: str) -> Iterator[Any]:
    """Yield the batches. Reading a generator or a data loader runs the user's code."""
    with user_code(f"Reading the task's {name}"):
        empty = True
        for batch in batches:
            empty = False
            yield batch
    if empty:
        raise InputError(
            f"The task's {name} holds no batch. Give at least one, and make any generator anew "
            "each time that the task's function is called."
        )


class _SeedTask:
    """What the user's function returned for one seed, checked and ready to be written."""

    def __init__(self, function: TaskFunction, name: str, seed: int) -> None:
        with seeded(seed):
            with user_code(f"{name}({seed})"):
                task = function(seed)
            self.task = task = check_task(task, name)
            ensure_blocks(task.model)
            batches = _iterate(task.train, "train")
            first = next(batches)
        self._train, self.metrics = itertools.chain([first], batches), dict(task.metrics or {})
        whole, what = (task.model, task.loss, self.metrics), "The task's model, loss or metric"
        with pickle_user_code_by_value():
            self._serialized, tensors = serialize(whole, what, shape_only=task.model.parameters())
            self.digest = fingerprint(whole)
        self.empty_model = copy_with(task.model, tensors, _placeholder)
        self.empty_model.supports_gradient_checkpointing = True
        self.probe = probe_task(task, first)
        mark_heads(self.empty_model, self.probe.heads)

    def write(self, folder: Path, seed: int, wanted: int | None, settings: RunSettings) -> _Splits:
        folder.mkdir()
        with seeded(seed + 1), pickle_user_code_by_value():
            sweeps = len(set(settings.lr)) > 1
            splits = _write_splits(self._train, self.task.heldout, folder, wanted, sweeps)
        parameters = dict(self.task.model.named_parameters())
        for index, parameter in enumerate(() if settings.dry_run else parameters.values()):
            values = parameter.detach().cpu().contiguous()
            save_file({"values": values}, folder / f"{index}.safetensors")
        (folder / "model").write_bytes(pickle.dumps(self._serialized))
        throughout = set(make_plan(self.empty_model, settings.rotation()).always_trained)
        heads = [name for name, p in self.empty_model.named_parameters() if p in throughout]
        contents = {"names": list(parameters), "heads": heads, "splits": splits.entries}
        (folder / "index.json").write_text(json.dumps(contents))
        return splits


def _placeholder(tensor: Tensor) -> Tensor:
    values = placeholder_like(tensor, "cpu")
    is_parameter = isinstance(tensor, nn.Parameter)
    return nn.Parameter(values, tensor.requires_grad) if is_parameter else values


class CustomInputs:
    """A custom task's `TaskInputs`. The `stored_seeds` in `--out` are rebuilt to detect changes."""

    def __init__(
        self, settings: RunSettings, name: str, function: TaskFunction, stored_seeds: Sequence[int]
    ) -> None:
        self._settings, self._name, self._function = settings, name, function
        self._stored_seeds = stored_seeds
        self._first = [_SeedTask(function, name, settings.seeds[0])]
        first = self._first[0]
        self.empty_model, self.positions = first.empty_model, first.probe.positions
        self._doubtful = first.probe.doubtful_examples
        self._metrics, self._model_digest = list(first.metrics), first.digest

    def write_data(
        self, folder: Path, wanted: int | None, earlier: dict[str, Any] | None
    ) -> dict[str, Any]:
        """Write each seed's task. One model at a time is in memory, and none once runs start."""
        settings, digests, written = self._settings, {}, []
        wanted = settings.steps and settings.steps * settings.grad_accum
        for seed in dict.fromkeys([*settings.seeds, *self._stored_seeds]):
            task = self._first.pop() if self._first else _SeedTask(self._function, self._name, seed)
            same_shapes = _shapes(task.empty_model) == _shapes(self.empty_model)
            if list(task.metrics) != self._metrics or not same_shapes:
                raise InputError(
                    f"{self._name} gives other metrics, or a model of another shape, for seed "
                    f"{seed} than for {settings.seeds[0]}. Results are averaged over seeds, so "
                    "let only the weights and the data depend on the seed."
                )
            splits = task.write(folder / f"task-{seed}", seed, wanted, settings)
            # The settings decide which training batches are read, so those have their own digest.
            digests[str(seed)] = {
                "task": fingerprint([task.digest, splits.digests["heldout"]]),
                "train": fingerprint([splits.digests["train"], splits.digests["validation"]]),
            }
            del task
            if seed in settings.seeds:
                written.append(splits)
            else:
                shutil.rmtree(folder / f"task-{seed}")
        names, rules = written[0].entries, earlier["rules"] if earlier else Rules.version
        return {
            "rules": rules,
            "unread": rules >= 3 and any(each.unread for each in written),
            "source": f"the batches of {self._name}",
            "digest": fingerprint(digests[str(settings.seeds[0])]),
            "by_seed": digests,
            "sequences": {n: min(len(each.entries[n]) for each in written) for n in names},
            "examples": {n: sum(entry.examples for entry in names[n]) for n in names},
            "metrics": self._metrics,
            "doubtful_examples": self._doubtful,
            "trains_on_heldout": any(
                set(each.digests["train"]) & set(each.digests["heldout"]) for each in written
            ),
        }

    def write_model(self, folder: Path) -> dict[str, Any]:
        """Describe the model that `write_data` wrote. Only the user knows if it is pretrained."""
        count = sum(parameter.numel() for parameter in self.empty_model.parameters())
        facts = {"digest": self._model_digest, "parameters": count, "pretrained": None}
        quantized = make_plan(self.empty_model, self._settings.rotation()).quantized
        facts["packed_parameters"] = sum(parameter.numel() for parameter in quantized)
        return {**facts, "class": type(self.empty_model).__name__, **self._outside_blocks()}

    def describe(self, data: dict[str, Any]) -> str:
        counts = [
            f"{count:,} {name} batches of {data['examples'][name]:,} examples in all"
            for name, count in data["sequences"].items()
            if count and (name != "validation" or len(self._settings.lr) > 1)
        ]
        lines = [f"{self._name} gives {', '.join(counts)}."]
        lines += ["No more are read, so a run ends when it has used them all."] * data["unread"]
        outside = self._outside_blocks()
        for key, how in (("heads", "Trained at every step"), ("fixed", "Trained only by full")):
            lines += [f"{how}: {', '.join(outside[key])}."] * bool(outside[key])
        leak = "Warning: a held-out batch is also in train, which flatters the held-out loss."
        return "\n".join(lines + [leak] * data["trains_on_heldout"])

    def spec(self, folder: Path, seed: int) -> TaskSpec:
        arguments = {"folder": str(folder / f"task-{seed}"), "python": sys.implementation.cache_tag}
        return TaskSpec(f"{__package__}.task:CustomTask", arguments)

    def _outside_blocks(self) -> dict[str, list[str]]:
        """Return the modules that train at every step (`heads`) and never (`fixed`)."""
        plan = make_plan(self.empty_model, self._settings.rotation())
        heads, rotated = set(plan.always_trained), {p for b in plan.blocks for p in b.parameters}
        modules: dict[str, dict[str, None]] = {"heads": {}, "fixed": {}}
        for name, parameter in self.empty_model.named_parameters():
            if parameter.requires_grad and parameter not in rotated:
                owner = name.removesuffix(".weight").removesuffix(".bias")
                modules["heads" if parameter in heads else "fixed"][owner] = None
        return {key: list(names) for key, names in modules.items()}


def _shapes(model: nn.Module) -> list[Any]:
    return [(name, p.shape, p.requires_grad) for name, p in model.named_parameters()]
