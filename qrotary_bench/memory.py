"""Measuring the peak memory of a training step from a log of tensor allocations."""

import collections
import contextlib
import dataclasses
import functools
import gc
import itertools
import mmap
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from qrotary_bench.machine import compat
from qrotary_bench.rotary.weights.gradients import held_gradients
from qrotary_bench.training.loop import TrainingStep
from qrotary_bench.training.tasks.base import Task, TaskBatch

# A log of every tensor allocation and release on one device. It is slow: never on while timing.

_CONTAINERS = (list, tuple, dict)


@dataclasses.dataclass(eq=False)
class Allocation:
    nbytes: int
    component: str


class Event(NamedTuple):
    allocation: Allocation
    sign: int


def highest(
    events: Sequence[Event], size: Callable[[Allocation], int], since: int = 0
) -> dict[str, int]:
    """The bytes by component where their total is highest, from event number `since` on."""
    changes = [sign * size(allocation) for allocation, sign in events]
    totals = list(itertools.accumulate(changes))
    end = max(range(since, len(totals)), key=totals.__getitem__, default=-1) + 1
    parts: dict[str, int] = collections.defaultdict(int)
    for (allocation, _), change in zip(events[:end], changes, strict=False):
        parts[allocation.component] += change
    return dict(parts)


class AllocationLog(TorchDispatchMode):
    """Counts storages, so views are free. New ones belong to `component` until they are tagged."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.component = device, "other"
        self.events: list[Event] = []
        self._live: dict[int, tuple[Allocation, Any]] = {}

    def add_existing(self) -> None:
        """Whatever any Python object holds, so that no cache goes uncounted."""
        gc.collect()
        tensors = (item for item in gc.get_objects() if issubclass(type(item), Tensor))
        self.tag((t for t in tensors if not is_fake(t)), "other")  # The compiler keeps fake ones.

    def tag(self, tensors: Iterable[Tensor], component: str) -> None:
        for storage in storages(tensors, self.device):
            self._add(storage).component = component

    def allocation(self, tensor: Tensor) -> Allocation:
        return self._add(tensor.untyped_storage())

    def peak(self) -> dict[str, int]:
        """The bytes by component at the highest point."""
        return highest(self.events, lambda allocation: allocation.nbytes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.execute(func, args, kwargs or {})
        if args and isinstance(result, Tensor) and _shares_storage(result, args[0]):
            return result
        if func is not torch.ops.aten.from_file.default:  # A mapped master is on the disk.
            given = {s._cdata for s in storages(leaves(args, kwargs), self.device)}
            for storage in storages(leaves(result), self.device):
                if storage._cdata not in given:
                    self._add(storage)
        return result

    def execute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace != "bitsandbytes" or self.device.type != "cpu":
            return func(*args, **kwargs)
        with self:  # Its CPU operators are Python, with temporaries that must be counted.
            return func.redispatch(
                torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs
            )

    def _add(self, storage: Any) -> Allocation:
        key = storage._cdata
        if not compat.HAS_STORAGE_WEAKREFS:
            for expired in [key for key, (_, watch) in self._live.items() if watch.expired()]:
                self._release(expired)
        if key not in self._live:
            if compat.HAS_STORAGE_WEAKREFS:
                watch: Any = weakref.ref(storage, lambda _: self._release(key))
            else:
                watch = StorageWeakRef(storage)
            self._live[key] = Allocation(storage.nbytes(), self.component), watch
            self.events.append(Event(self._live[key][0], 1))
        return self._live[key][0]

    def _release(self, key: int) -> None:
        self.events.append(Event(self._live.pop(key)[0], -1))


def leaves(*values: Any) -> list[Any]:
    """An operator's arguments or results, flat. torch's pytree would take most of a trace."""
    found = []
    for value in values:
        if isinstance(value, _CONTAINERS):
            found += leaves(*(value.values() if isinstance(value, dict) else value))
        else:
            found.append(value)
    return found


def _shares_storage(result: Tensor, first: Any) -> bool:
    plain = type(result) is type(first) is Tensor and result.layout == first.layout == torch.strided
    return plain and result.untyped_storage()._cdata == first.untyped_storage()._cdata


def storages(tensors: Iterable[Any], device: torch.device) -> Iterator[Any]:
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            continue
        if hasattr(tensor, "__tensor_flatten__"):  # A wrapper, such as torchao's.
            yield from storages(
                (getattr(tensor, n) for n in tensor.__tensor_flatten__()[0]), device
            )
        elif tensor.device.type == device.type:
            yield tensor.untyped_storage()


def storage_bytes(tensors: Iterable[Any], device: torch.device) -> int:
    return sum({storage._cdata: storage.nbytes() for storage in storages(tensors, device)}.values())


# Taking training steps under an allocation log, and telling it what each tensor is.

_BORN_IN = {
    "forward": "activations",
    "logits": "logits",
    "backward": "activations",
    "update": "optimizer_state",
    "rotation": "other",
}


class StepMeter:
    def __init__(self, step: TrainingStep, log: AllocationLog) -> None:
        self.step, self.log = step, log
        self.optimizer_bytes_per_param: float | None = None

    def steps(self, batches: Sequence[TaskBatch], count: int, progress: Callable[[], None]) -> None:
        loss, idle = self.step.loss, self.step.loss.mark
        loss.mark = self._mark
        try:
            for _ in range(count):
                self.step.rehearse(batches)
                self._tag_weights()
                progress()
        finally:
            loss.mark = idle

    def _mark(self, phase: str) -> None:
        if phase == "forward":
            self._tag_weights()
        elif phase == "update":
            parameters = self.step.method.model.parameters()
            self.log.tag((t for p in parameters for t in held_gradients(p)), "gradients")
            self.log.tag(self.step.method.calibration_tensors(), "other")
        elif phase == "rotation":
            states = {p: state for p, state in self.step.inner_optimizer.state.items() if state}
            tensors = [value for state in states.values() for value in state.values()]
            self.log.tag(tensors, "optimizer_state")
            weights = sum(parameter.numel() for parameter in states)
            self.optimizer_bytes_per_param = storage_bytes(tensors, self.step.device) / weights
        self.log.component = _BORN_IN[phase]

    def _tag_weights(self) -> None:
        parameters = list(self.step.method.model.parameters())
        self.log.tag((p for p in parameters if not p.requires_grad), "dense_weights")
        self.log.tag(self.step.method.frozen_tensors()[0], "packed_weights")
        self.log.tag((p for p in parameters if p.requires_grad), "active_weights")


# The peak of a training step and a rotation, at the worst position, and what it is made of.


def full_batches(task: Task, batch_size: int, grad_accum: int) -> list[TaskBatch]:
    """The most that a step can ask for. After a second batch, more add nothing."""
    return [task.largest_batch(batch_size)] * min(grad_accum, 2)


def measure_memory(
    step: TrainingStep,
    batches: Sequence[TaskBatch],
    steps: int,
    progress: Callable[[], None],
    compiled: bool = False,
    opening: Sequence[TaskBatch] | None = None,
) -> dict[str, Any]:
    """Trains on, so call it after everything else.

    Of two steps at a position, the first only makes the optimizer's state, so it may take the
    smaller `opening` batches.
    """
    meters, peaks = [], None
    if step.device.type == "cuda":  # Loading and evaluation are not part of this figure.
        torch.cuda.reset_peak_memory_stats(step.device)
        if compiled:  # First, before uncompiled steps make the allocator reserve more.
            peaks = compiled_peaks(step, batches, steps, progress)
    for count in step.method.heavy_positions(steps):
        meters.append(StepMeter(step, AllocationLog(step.device)))
        meters[-1].log.add_existing()
        with meters[-1].log, _uncompiled() if compiled else contextlib.nullcontext():
            meters[-1].steps(opening or batches, count - 1, progress)
            meters[-1].steps(batches, 1, progress)
    meter = max(meters, key=lambda meter: sum(meter.log.peak().values()))
    parts = meter.log.peak()
    result: dict[str, Any] = {
        "peak_device_bytes": sum(parts.values()),
        "optimizer_bytes_per_param": meter.optimizer_bytes_per_param,
    }
    if step.device.type == "cuda":  # The allocator also sees workspaces and rounding.
        peak, reserved = peaks or _allocator_peaks(step.device)
        parts["other"] = max(0, parts.get("other", 0) + peak - result["peak_device_bytes"])
        result.update(peak_device_bytes=peak, peak_reserved_bytes=reserved)
    return {**result, "components": parts}


def frozen_bytes_per_param(step: TrainingStep) -> float | None:
    """Freeze everything first: under a backend map, blocks differ in their bytes."""
    tensors, weights = step.method.frozen_tensors()
    return storage_bytes(tensors, step.device) / weights if weights else None


def compiled_memory_note(device: torch.device) -> str:
    figures = "The peak's components are" if device.type == "cuda" else "The peak of tensors is"
    return f"{figures} measured on uncompiled steps: compiled code hides its allocations."


def _uncompiled() -> Any:
    return torch.compiler.set_stance("force_eager")


def compiled_peaks(
    step: TrainingStep, batches: Sequence[TaskBatch], steps: int, progress: Callable[[], None]
) -> tuple[int, int]:
    """The allocator's. Tuning a kernel takes memory too, so a round that compiled is made again."""
    for _ in range(2):
        compiled_before = compat.num_compilations()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(step.device)
        for count in step.method.heavy_positions(steps):
            for _ in range(count):
                step.rehearse(batches)
                progress()
        if compat.num_compilations() == compiled_before:
            break
    return _allocator_peaks(step.device)


def _allocator_peaks(device: torch.device) -> tuple[int, int]:
    return torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)


# Running real code on tensors whose memory is never touched.
#
# The tensors are ordinary CPU ones, so attention kernels, autocast and the optimizer all take the
# paths of a real run. Each large operation is skipped, and its output is address space alone.

_MAP_NORESERVE = 0x4000
# Token ids, positions and masks steer the model's Python code, so they are computed for real.
_REAL_INTEGERS = 2**22


class DryRunLog(AllocationLog):
    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.real_floats = 2**12
        self.shapes: dict[Any, Any] = {}

    def execute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_view(func):
            return func(*args, **kwargs)
        given = leaves(args, kwargs)
        small = all(map(self._is_small, given))
        if func._schema.is_mutable:
            if small:
                return func(*args, **kwargs)
            return kwargs.get("out", args[0]) if func._schema.returns else None
        if func is torch.ops.aten.equal.default:  # Asked only to see whether a weight has trained.
            return small and func(*args, **kwargs)
        shapes = self._meta(func, args, kwargs, given)
        if shapes is None or (small and all(map(self._is_small, leaves(shapes)))):
            return func(*args, **kwargs)
        return (
            self._allocate(shapes) if type(shapes) is Tensor else tree_map(self._allocate, shapes)
        )

    def _meta(self, func: Any, args: Any, kwargs: dict[str, Any], given: list[Any]) -> Any:
        """The outputs' shapes, or None if they depend on the values. Every block asks the same."""
        key = (
            func,
            *((t.shape, t.stride(), t.dtype) if isinstance(t, Tensor) else t for t in given),
        )
        if key not in self.shapes:
            args, kwargs = tree_map(_on_meta, (args, kwargs))
            if any(argument.name == "device" for argument in func._schema.arguments):
                kwargs = {**kwargs, "device": "meta"}
            try:
                grouped = func.__name__.startswith("_grouped_mm")
                self.shapes[key] = (_grouped_product if grouped else func)(*args, **kwargs)
            except (RuntimeError, NotImplementedError):
                self.shapes[key] = None
        return self.shapes[key]

    def _is_small(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return True
        return value.numel() <= (self.real_floats if value.is_floating_point() else _REAL_INTEGERS)

    def _allocate(self, like: Any) -> Any:
        if not isinstance(like, Tensor):
            return like
        nbytes = like.untyped_storage().nbytes()
        if nbytes < 2**26 or sys.platform != "linux":
            values = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
            return values.zero_() if self._is_small(like) else values
        # malloc would refuse a single tensor that is larger than this machine's memory.
        space = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)
        return torch.frombuffer(space, dtype=like.dtype).as_strided(like.shape, like.stride())


@functools.cache
def is_view(func: Any) -> bool:
    unmarked = torch.Tag.inplace_view in func.tags or func.__name__.startswith("_unsafe_view")
    return func.is_view or unmarked


def _grouped_product(left: Tensor, right: Tensor, offs: Any = None, *_: Any, **__: Any) -> Tensor:
    """torch gives the shape of experts' products only in bf16, and they are too large to run."""
    groups = [len(left if offs is None else offs)] * (left.dim() == right.dim())
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _on_meta(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
