"""The user's task function, called once for each seed in the parent and written out for the
workers."""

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
from qrotary_bench.models.empty import unfilled_values
from qrotary_bench.rotary.plan import make_plan, mark_heads
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.training.spec import TaskSpec
from qrotary_bench.training.tasks.custom.pickling import (
    copied,
    fingerprint,
    packed,
    users_code_by_value,
)
from qrotary_bench.training.tasks.custom.task import (
    Entry,
    checked_task,
    seeded,
    user_code,
    write_batch,
)
from qrotary_bench.training.tasks.custom.validation import settle_blocks, try_task

# From `module:f` to the user's function, and back.

TaskFunction = Callable[[int], Any]


def name_of(function: TaskFunction) -> str:
    """As `--task` would name it. A script's function goes by its file."""
    while hasattr(function, "func"):  # A partial.
        function = function.func
    module = getattr(function, "__module__", None)
    if module == "__main__" and (file := getattr(sys.modules[module], "__file__", None)):
        module = Path(file).name
    return f"{module}:{getattr(function, '__qualname__', type(function).__qualname__)}"


@contextlib.contextmanager
def found(name: str) -> Iterator[TaskFunction]:
    """Meanwhile its folder is on the path, as a script's is, and so on the workers' too."""
    home, _, attribute = name.rpartition(":")
    if not home or not attribute.isidentifier() or (home[0] == "." and not home.endswith(".py")):
        raise InputError(f"Write --task as module:function or file.py:function, not {name!r}.")
    file = Path(home).expanduser().absolute() if home.endswith(".py") else None
    if file and not file.is_file():
        raise InputError(f"--task {name}: there is no file {file}. Check the path.")
    folder = str(file.parent if file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        module = _executed(file) if file else _imported(home)
        function = getattr(module, attribute, None)
        if not callable(function):
            own = [n for n, value in vars(module).items() if callable(value) and n[0] != "_"]
            check_choice(f"function in {home}:", attribute, own)
        yield getattr(module, attribute)
    finally:
        sys.path.remove(folder)


def _imported(name: str) -> Any:
    importlib.invalidate_caches()
    with user_code(f"Importing {name}"):
        top = name.partition(".")[0]
        if not (top in sys.modules or importlib.util.find_spec(top)):
            raise InputError(
                f"--task: there is no module {name} in {Path.cwd()} or on Python's path. Run the "
                "command from its folder, or give it as path/to/file.py:function."
            )
        return importlib.import_module(name)


def _executed(file: Path) -> Any:
    """Under a name of our own, so that a file called `random.py` or `my-task.py` serves too."""
    module = sys.modules["__task__"] = type(sys)("__task__")
    module.__file__ = str(file)
    with user_code(f"Importing {file.name}"):
        exec(compile(file.read_bytes(), file, "exec"), vars(module))
    return module


# Writing the batches that the runs will use, and setting some apart for a sweep of rates.

_MOST_HELD_OUT = 10_000
# Under a time budget nobody knows how many are needed. A run ends when it has had these.
_MOST_TIMED, _MOST_TIMED_BYTES = 20_000, 2**32


class Splits(NamedTuple):
    entries: dict[str, list[Entry]]
    digests: dict[str, list[str]]
    unread: bool  # Whether a time budget's limits left batches of `train` out.


def write_splits(
    train: Iterable[Any], heldout: Iterable[Any], folder: Path, wanted: int | None, sweeps: bool
) -> Splits:
    """`wanted` is None under a time budget. Validation takes the batches after the wanted ones.

    If `train` has too few for that, a sweep takes its last tenth.
    """
    held = _written(heldout, folder, "heldout", _MOST_HELD_OUT + 1)
    if len(held) > _MOST_HELD_OUT:
        raise InputError(
            f"The task's heldout has over {_MOST_HELD_OUT:,} batches, and every run evaluates all "
            "of them several times. Give fewer."
        )
    count, most_bytes = (wanted, None) if wanted else (_MOST_TIMED, _MOST_TIMED_BYTES)
    read = _written(train, folder, "train", count + len(held), most_bytes)
    end = min(count, len(read) - sweeps * min(len(held), max(1, len(read) // 10))) or len(read)
    used, spare = read[:end], read[end:]
    if sweeps:  # A list that repeats its batches must not train on those that choose the rate.
        apart = {digest for _, digest in spare}
        used = [pair for pair in used if pair[1] not in apart] or used
    trained = {digest for _, digest in used}
    validation = [pair for pair in spare if pair[1] not in trained]
    splits = {"train": used, "heldout": held, "validation": validation}
    return Splits(
        {name: [entry for entry, _ in pairs] for name, pairs in splits.items()},
        {name: [digest for _, digest in pairs] for name, pairs in splits.items()},
        not wanted and (len(read) > count or sum(e.nbytes for e, _ in read) > _MOST_TIMED_BYTES),
    )


def _written(
    batches: Iterable[Any], folder: Path, name: str, count: int, most_bytes: int | None = None
) -> list[tuple[Entry, str]]:
    found, nbytes = [], 0
    for index, batch in enumerate(itertools.islice(drawn(batches, name), count)):
        entry = write_batch(batch, folder / f"{name}-{index}")
        if not entry.examples:
            raise InputError(f"Batch {index} of the task's {name} holds no example. Leave it out.")
        found.append((entry, fingerprint(batch)))
        nbytes += entry.nbytes
        if most_bytes and nbytes > most_bytes:
            break
    return found


def drawn(batches: Iterable[Any], name: str) -> Any:
    """A generator or a data loader runs the user's code as it is read."""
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


# What the user's function gave for one seed: checked, tried, and written to a folder.


class Made:
    def __init__(self, function: TaskFunction, name: str, seed: int) -> None:
        with seeded(seed):
            with user_code(f"{name}({seed})"):
                task = function(seed)
            self.task = task = checked_task(task, name)
            settle_blocks(task.model)
            batches = drawn(task.train, "train")
            first = next(batches)
        self._train, self.metrics = itertools.chain([first], batches), dict(task.metrics or {})
        whole, what = (task.model, task.loss, self.metrics), "The task's model, loss or metric"
        with users_code_by_value():
            self._parcel, tensors = packed(whole, what, weightless=task.model.parameters())
            self.digest = fingerprint(whole)
        self.skeleton = copied(task.model, tensors, _unfilled)
        self.skeleton.supports_gradient_checkpointing = True
        self.findings = try_task(task, first)
        mark_heads(self.skeleton, self.findings.heads)

    def write(self, folder: Path, seed: int, wanted: int | None, settings: RunSettings) -> Splits:
        folder.mkdir()
        with seeded(seed + 1), users_code_by_value():
            sweeps = len(set(settings.lr)) > 1
            splits = write_splits(self._train, self.task.heldout, folder, wanted, sweeps)
        parameters = dict(self.task.model.named_parameters())
        for index, parameter in enumerate(() if settings.dry_run else parameters.values()):
            values = parameter.detach().cpu().contiguous()
            save_file({"values": values}, folder / f"{index}.safetensors")
        (folder / "model").write_bytes(pickle.dumps(self._parcel))
        throughout = set(make_plan(self.skeleton, settings.rotation()).throughout)
        heads = [name for name, p in self.skeleton.named_parameters() if p in throughout]
        contents = {"names": list(parameters), "heads": heads, "splits": splits.entries}
        (folder / "index.json").write_text(json.dumps(contents))
        return splits


def _unfilled(tensor: Tensor) -> Tensor:
    values = unfilled_values(tensor, "cpu")
    return (
        nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    )


# The user's function, called once for each seed in the parent, and written out for the runs.
#
# So all rows of a seed get the same model and batches, and a worker imports nothing of the user's.


class OwnInputs:
    """`joined` are the seeds of the runs in `--out`, whose task is made to see if it changed."""

    def __init__(
        self, settings: RunSettings, name: str, function: TaskFunction, joined: Sequence[int]
    ) -> None:
        self._settings, self._name, self._function, self._joined = settings, name, function, joined
        self._first = [Made(function, name, settings.seeds[0])]
        first = self._first[0]
        self.skeleton, self.positions = first.skeleton, first.findings.positions
        self._doubtful = first.findings.doubtful_examples
        self._metrics, self._model_digest = list(first.metrics), first.digest

    def write_data(
        self, folder: Path, wanted: int | None, earlier: dict[str, Any] | None
    ) -> dict[str, Any]:
        """One model at a time is in memory, and none once the runs start."""
        settings, digests, accounts = self._settings, {}, []
        wanted = settings.steps and settings.steps * settings.grad_accum
        for seed in dict.fromkeys([*settings.seeds, *self._joined]):
            made = self._first.pop() if self._first else Made(self._function, self._name, seed)
            if list(made.metrics) != self._metrics or _shapes(made.skeleton) != _shapes(
                self.skeleton
            ):
                raise InputError(
                    f"{self._name} gives other metrics, or a model of another shape, for seed "
                    f"{seed} than for {settings.seeds[0]}. A row is a mean over seeds, so let only "
                    "the weights and the data depend on the seed."
                )
            splits = made.write(folder / f"task-{seed}", seed, wanted, settings)
            # Which training batches are read depends on the settings, so those count apart.
            digests[str(seed)] = {
                "task": fingerprint([made.digest, splits.digests["heldout"]]),
                "train": fingerprint([splits.digests["train"], splits.digests["validation"]]),
            }
            del made
            if seed in settings.seeds:
                accounts.append(splits)
            else:
                shutil.rmtree(folder / f"task-{seed}")
        names, rules = accounts[0].entries, earlier.get("rules", 1) if earlier else Rules.version
        return {
            "rules": rules,
            "unread": rules >= 3 and any(each.unread for each in accounts),
            "source": f"the batches of {self._name}",
            "digest": fingerprint(digests[str(settings.seeds[0])]),
            "by_seed": digests,
            "sequences": {n: min(len(each.entries[n]) for each in accounts) for n in names},
            "examples": {n: sum(entry.examples for entry in names[n]) for n in names},
            "metrics": self._metrics,
            "doubtful_examples": self._doubtful,
            "trains_on_heldout": any(
                set(each.digests["train"]) & set(each.digests["heldout"]) for each in accounts
            ),
        }

    def write_model(self, folder: Path) -> dict[str, Any]:
        """`write_data` has. Whether the weights are pretrained, only the user knows."""
        count = sum(parameter.numel() for parameter in self.skeleton.parameters())
        facts = {"digest": self._model_digest, "parameters": count, "pretrained": None}
        packed = make_plan(self.skeleton, self._settings.rotation()).packed
        facts["packed_parameters"] = sum(parameter.numel() for parameter in packed)
        return {**facts, "class": type(self.skeleton).__name__, **self._outside_blocks()}

    def describe(self, data: dict[str, Any]) -> str:
        counts = [
            f"{count:,} {name} batches of {data['examples'][name]:,} examples in all"
            for name, count in data["sequences"].items()
            if count and (name != "validation" or len(self._settings.lr) > 1)
        ]
        lines = [f"{self._name} gives {', '.join(counts)}."]
        lines += ["No more are read, so a run ends when it has had them all."] * data["unread"]
        outside = self._outside_blocks()
        for key, how in (("heads", "Trained at every step"), ("fixed", "Trained only by full")):
            lines += [f"{how}: {', '.join(outside[key])}."] * bool(outside[key])
        leak = "Warning: a held-out batch is also in train, which flatters the held-out loss."
        return "\n".join(lines + [leak] * data["trains_on_heldout"])

    def spec(self, folder: Path, seed: int) -> TaskSpec:
        arguments = {"folder": str(folder / f"task-{seed}"), "python": sys.implementation.cache_tag}
        return TaskSpec(f"{__package__}.task:OwnTask", arguments)

    def _outside_blocks(self) -> dict[str, list[str]]:
        """The modules that a rotation trains throughout, and those that it never does."""
        plan = make_plan(self.skeleton, self._settings.rotation())
        heads, rotated = set(plan.throughout), {p for b in plan.blocks for p in b.parameters}
        found: dict[str, dict[str, None]] = {"heads": {}, "fixed": {}}
        for name, parameter in self.skeleton.named_parameters():
            if parameter.requires_grad and parameter not in rotated:
                owner = name.removesuffix(".weight").removesuffix(".bias")
                found["heads" if parameter in heads else "fixed"][owner] = None
        return {key: list(names) for key, names in found.items()}


def _shapes(model: nn.Module) -> list[Any]:
    return [(name, p.shape, p.requires_grad) for name, p in model.named_parameters()]
