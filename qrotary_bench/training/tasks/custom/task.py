"""A custom task as a worker runs it, and the checks on what the user's code returns."""

import contextlib
import copy
import dataclasses
import functools
import json
import numbers
import pickle
import random
import statistics
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset
from transformers import PreTrainedModel

from qrotary_bench.errors import InputError, TaskError, UnavailableError, one_line, oom_message
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import Precision
from qrotary_bench.machine.environment import is_user_code
from qrotary_bench.rotary import discovery
from qrotary_bench.rotary.discovery import find_blocks
from qrotary_bench.rotary.plan import mark_heads
from qrotary_bench.training.checkpointing import checkpoint_block, checkpoint_layers
from qrotary_bench.training.offloading import Offloader
from qrotary_bench.training.tasks.base import BatchScores, Memo
from qrotary_bench.training.tasks.custom import Task
from qrotary_bench.training.tasks.custom.pickling import Serialized, serialize

_CALIBRATION_BATCHES = 8
_SEED_STRIDE = 1_000_003


@contextlib.contextmanager
def user_code(what: str) -> Iterator[None]:
    """Report an exception in the user's code as a `TaskError` with the user's own traceback.

    `what` begins the message. Our own errors, and running out of memory, pass through unchanged.
    """
    try:
        yield
    except (InputError, UnavailableError):
        raise
    except Exception as error:
        if oom_message(error):
            raise
        tb = error.__traceback__
        while tb and Path(tb.tb_frame.f_code.co_filename).parent == Path(__file__).parent:
            tb = tb.tb_next
        frames = [frame for frame in traceback.extract_tb(tb) if is_user_code(Path(frame.filename))]
        place = f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
        trace = "".join(traceback.format_exception(type(error), error, tb))
        raise TaskError(f"{what} failed{place}: {one_line(error)}", trace) from error


def _seed_host(seed: int) -> None:
    """Seed Python's and NumPy's generators. A run seeds torch's itself."""
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch, NumPy and Python, and restore them afterwards. This starts no CUDA context."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=gpus):
        torch.manual_seed(seed)
        _seed_host(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def check_task(task: Any, name: str) -> Task:
    if not isinstance(task, Task):
        usage = "qr.Task(model=, train=, heldout=, loss=)"
        raise InputError(f"{name} returned {type(task).__name__}. Return {usage}.")
    _check_model(task.model)
    for split in ("train", "heldout"):
        batches = getattr(task, split)
        examples = isinstance(batches, Dataset) and not isinstance(batches, IterableDataset)
        single = isinstance(batches, Tensor | np.ndarray | Mapping | str)
        if examples or single or not (isinstance(batches, Iterable) or hasattr(batches, "__len__")):
            raise InputError(
                f"The task's {split} is a {type(batches).__name__}, and not a sequence of batches. "
                "Give a list of batches, a DataLoader or a generator."
            )
        parts = batches if isinstance(batches, tuple | list) else ()
        if len({part.dim() for part in parts if isinstance(part, Tensor)}) > 1:
            raise InputError(f"The task's {split} looks like one batch. Put it in a list.")
    if not callable(task.loss):
        raise InputError("The task's loss must be a function: loss(model, batch).")
    metrics = {} if task.metrics is None else task.metrics
    if not isinstance(metrics, Mapping) or not all(
        isinstance(key, str) and key.strip() and key.isprintable() and callable(function)
        for key, function in metrics.items()
    ):
        raise InputError("The task's metrics must be a dict of {name: function(model, batch)}.")
    return task


def check_loss(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1 or not value.is_floating_point():
        raise InputError(
            f"The task's loss returned {_describe(value)}. Return the batch's mean as a scalar "
            "tensor, such as loss.mean() or output.loss, and without .item()."
        )
    return value.reshape(())


def check_metric(name: str, value: Any) -> float:
    is_array = isinstance(value, Tensor | np.ndarray | np.generic)
    if not (value.reshape(-1).shape == (1,) if is_array else isinstance(value, numbers.Real)):
        raise InputError(
            f"The task's metric {name!r} returned {_describe(value)}. Return one number, the "
            "batch's mean."
        )
    return float(value.item() if is_array else value)


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return type(value).__name__


def _check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"The task's model is a {type(model).__name__}. Give an nn.Module.")
    discovery.check_model(model)
    for name, parameter in model.named_parameters():
        if parameter.dtype != torch.float32 or type(parameter) is not nn.Parameter:
            raise InputError(
                f"The task's model holds {name} as a {parameter.dtype} {type(parameter).__name__}, "
                "and backends are compared from plain float32 weights. Give model.float(), not "
                "quantized, and float32 batches. --compute-dtype sets the arithmetic."
            )


class BatchFile(NamedTuple):
    file: str
    examples: int
    nbytes: int


class LoadedBatch(NamedTuple):
    value: Any  # As the user made it, on the device.
    examples: int
    seed: int


@dataclasses.dataclass
class CustomBatch:
    """A batch on disk. Each use gets a fresh copy of its tensors, which a loss may change."""

    path: Path
    num_loss_terms: int
    seed: int  # For whatever the loss draws at random.

    padding = None

    @property
    def tokens(self) -> int:
        return self.num_loss_terms

    @functools.cached_property
    def serialized(self) -> Serialized:
        return pickle.loads(self.path.read_bytes())

    def preload(self) -> "CustomBatch":
        """Read the file ahead, so that a timed step does not wait for the disk."""
        _ = self.serialized
        return self

    def to(self, device: torch.device) -> LoadedBatch:
        return LoadedBatch(self.serialized.load(device), self.num_loss_terms, self.seed)


def write_batch(batch: Any, path: Path) -> BatchFile:
    serialized, tensors = serialize(batch, "A batch")
    examples = count_examples(batch, tensors)
    return BatchFile(path.name, examples, path.write_bytes(pickle.dumps(serialized)))


def common_leading_sizes(tensors: list[Tensor]) -> list[int]:
    """Return the most common first dimensions. A 1 counts only if there is no other."""
    sizes = [len(tensor) for tensor in tensors if tensor.dim()]
    modes = statistics.multimode(sizes)
    return [size for size in modes if size != 1] or modes


def count_examples(batch: Any, tensors: list[Tensor]) -> int:
    """Return the commonest first dimension, or with no tensors the length of the first list."""
    if isinstance(batch, list) and batch and all(isinstance(item, Mapping) for item in batch):
        return len(batch)  # Examples that were not collated.
    if sizes := common_leading_sizes(tensors):  # In a sequence-first tensor, it comes second.
        return max(sizes, key=lambda size: sum(size in tensor.shape[:2] for tensor in tensors))
    fields = vars(batch) if dataclasses.is_dataclass(batch) else batch
    members = list(fields.values()) if isinstance(fields, Mapping) else fields
    candidates = [*members, batch] if isinstance(members, list | tuple) else [batch]
    lists = (each for each in candidates if isinstance(each, list | tuple | np.ndarray))
    return next(map(len, lists), 1)


class CustomLoss:
    """The user's loss and metrics on one model. A batch's mean is weighted by its examples."""

    def __init__(self, model: Any, precision: Precision) -> None:
        self.model, self._precision = model, precision
        self._loss, self._metrics = model.task_functions
        self._device = next(model.parameters()).device
        self.mark: Callable[[str], None] = lambda phase: None
        self.memo: Memo | None = None

    def total(self, batch: LoadedBatch) -> Tensor:
        self.mark("forward")
        return check_loss(self._call("loss", self._loss, batch)).float() * batch.examples

    def scores(self, batch: CustomBatch, reference: Any = None) -> BatchScores:
        """Score the batch as a whole. Only its mean is known, so runs are paired by batch."""

        def value(what: str, function: Any) -> Any:
            torch.manual_seed(batch.seed)  # Random masks or noise must be the same in every run.
            with torch.no_grad():
                return self._call(what, function, batch.to(self._device))

        with _require_block_calls(self.model):
            total = check_loss(value("loss", self._loss)).item() * batch.num_loss_terms
        sums = {
            name: check_metric(name, value(f"metric {name!r}", metric)) * batch.num_loss_terms
            for name, metric in self._metrics.items()
        }
        del batch.serialized  # Or all the held-out data would gather in memory.
        return BatchScores([total], [batch.num_loss_terms], [], sums)

    def notes(self) -> list[str]:
        return []

    def _call(self, what: str, function: Any, batch: LoadedBatch) -> Any:
        _seed_host(batch.seed)
        with user_code(f"The task's {what}"), self._precision.autocast(self._device):
            return function(self.model, batch.value)


@contextlib.contextmanager
def _require_block_calls(model: Any) -> Iterator[None]:
    """Raise if no block of `model` runs, as when the loss uses an installed package's global."""
    calls: list[None] = []  # A worker imports such a package, which builds a second model.
    with contextlib.ExitStack() as hooks:
        for block in find_blocks(model).values():
            hooks.enter_context(block.register_forward_pre_hook(lambda *_: calls.append(None)))
        yield
    if not calls:
        raise InputError(
            "The task's loss ran no block of the model that trains. Compute it with the model "
            "that loss(model, batch) is given, and not with a global one."
        )


class CustomWeights:
    def __init__(self, folder: Path, names: list[str], heads: list[str]) -> None:
        self._folder, self.names, self._heads = folder, names, heads
        self._files = {name: folder / f"{index}.safetensors" for index, name in enumerate(names)}

    def empty_model(self, device: torch.device) -> Any:
        """Unpickle the empty model together with the loss, so that a closure gets this model."""
        model, *functions = pickle.loads((self._folder / "model").read_bytes()).load(device)
        vars(model)["task_functions"] = functions
        mark_heads(model, self._heads)
        for module in _transformers_models(model):
            # Unpickling calls no constructor, and this one registers which hidden states and
            # attentions a class can return.
            PreTrainedModel.__init__(object.__new__(type(module)), copy.copy(module.config))
        return model.eval()

    def dense_model(self, device: torch.device) -> Any:
        model = self.empty_model(device)
        for name, parameter in model.named_parameters():
            parameter.data = self.read(name).to(device)
        return model

    def read(self, name: str) -> Tensor:
        return load_file(self._files[name])["values"].clone()

    def prefetch(self, name: str) -> None:
        """Do nothing: the files were just written, so they are cached if there is room."""

    def close(self) -> None:
        """Do nothing, as no file stays open."""


class CustomTask:
    """One seed's task, from the folder that the parent wrote. Positions count whole batches."""

    has_kl = False

    def __init__(self, precision: Precision, folder: str, python: str) -> None:
        if python != sys.implementation.cache_tag:
            raise UnavailableError(
                f"The task's code was compiled by {python}, which {sys.implementation.cache_tag} "
                "cannot run. Give --python an interpreter of the same version."
            )
        compat.turn_off_encoder_fast_path()  # Or runs would evaluate different functions.
        self._precision, self._folder = precision, Path(folder)
        index = json.loads((self._folder / "index.json").read_bytes())
        self.weights = CustomWeights(self._folder, index["names"], index["heads"])
        self._splits = {name: [BatchFile(*f) for f in fs] for name, fs in index["splits"].items()}

    def loss(self, model: Any) -> CustomLoss:
        return CustomLoss(model, self._precision)

    def enable_checkpointing(self, model: Any, offloader: Offloader | None = None) -> None:
        covered: set[nn.Module] = set()
        for module in _transformers_models(model):
            if module.supports_gradient_checkpointing and module not in covered:
                checkpoint_layers(module, offloader)
                covered.update(module.modules())
        for block in set(find_blocks(model).values()) - covered:
            checkpoint_block(block, offloader)

    def reference_model(self, device: torch.device) -> Any:
        return self.weights.empty_model(device)  # Untiled: a loss may read what its modules hold.

    def training_batch(self, seed: int, start: int, size: int) -> CustomBatch:
        files = self._splits["train"]
        return self._batch(files[start % len(files)], (seed + 1) * _SEED_STRIDE + start).preload()

    def held_out(self, split: str, size: int) -> list[CustomBatch]:
        return [self._batch(entry, index) for index, entry in enumerate(self._splits[split])]

    def largest_batch(self, size: int) -> CustomBatch:
        return self._batch(max(self._splits["train"], key=lambda entry: entry.nbytes), 0).preload()

    def smallest_batch(self) -> CustomBatch:
        return self.training_batch(0, 0, 1)

    def calibration(self, seed: int, size: int, rank: int = 0, ranks: int = 1) -> list[Any]:
        """Return functions, because only the loss knows how a batch goes into the model."""
        starts = range(min(_CALIBRATION_BATCHES, len(self._splits["train"])))
        return [functools.partial(_feed, self.training_batch(seed, start, 1)) for start in starts]

    def _batch(self, entry: BatchFile, seed: int) -> CustomBatch:
        return CustomBatch(self._folder / entry.file, entry.examples, seed)


def _feed(batch: CustomBatch, model: Any) -> None:
    model.task_functions[0](model, batch.to(next(model.parameters()).device).value)


def _transformers_models(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]
