"""Measuring the peak memory of a training step from a log of tensor allocations.

Logging is slow, so it is never on while steps are timed.
"""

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
from qrotary_bench.rotary.weights.gradients import gradient_tensors
from qrotary_bench.training.loop import TrainingStep
from qrotary_bench.training.tasks.base import Task, TaskBatch

_CONTAINERS = (list, tuple, dict)
_COMPONENT_BY_PHASE = {
    "forward": "activations",
    "logits": "logits",
    "backward": "activations",
    "update": "optimizer_state",
    "rotation": "other",
}
_MAP_NORESERVE = 0x4000
# Token ids, positions and masks steer the model's Python code, so they are computed for real.
_MAX_REAL_INTS = 2**22


@dataclasses.dataclass(eq=False)
class Allocation:
    nbytes: int
    component: str
    is_replicated: bool = False  # For the planner: sharding leaves it whole, unlike its component.


class Event(NamedTuple):
    allocation: Allocation
    sign: int  # 1 for an allocation, and -1 for a release.


def peak_by_component(
    events: Sequence[Event], size: Callable[[Allocation], int], start: int = 0
) -> dict[str, int]:
    """Return the bytes by component at the peak of their total, from event `start` on."""
    changes = [sign * size(allocation) for allocation, sign in events]
    totals = list(itertools.accumulate(changes))
    end = max(range(start, len(totals)), key=totals.__getitem__, default=-1) + 1
    parts: dict[str, int] = collections.defaultdict(int)
    for (allocation, _), change in zip(events[:end], changes, strict=False):
        parts[allocation.component] += change
    return dict(parts)


class AllocationLog(TorchDispatchMode):
    """A dispatch mode that logs every storage allocated or freed on one device. Views are free.

    A new storage counts toward `component` until it is tagged as another.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.component = device, "other"
        self.events: list[Event] = []
        self._live: dict[int, tuple[Allocation, Any]] = {}

    def add_existing(self) -> None:
        """Log every tensor that Python already references, so that no cache goes uncounted."""
        gc.collect()
        tensors = (item for item in gc.get_objects() if issubclass(type(item), Tensor))
        self.tag((t for t in tensors if not is_fake(t)), "other")  # The compiler keeps fake ones.

    def tag(self, tensors: Iterable[Tensor], component: str) -> None:
        for storage in _storages(tensors, self.device):
            self._add(storage).component = component

    def allocation(self, tensor: Tensor) -> Allocation:
        return self._add(tensor.untyped_storage())

    def peak(self) -> dict[str, int]:
        """Return the bytes by component at the peak of their total."""
        return peak_by_component(self.events, lambda allocation: allocation.nbytes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self.execute(func, args, kwargs or {})
        if args and isinstance(result, Tensor) and _shares_storage(result, args[0]):
            return result
        if func is not torch.ops.aten.from_file.default:  # Mapped master weights are on disk.
            inputs = {s._cdata for s in _storages(leaves(args, kwargs), self.device)}
            for storage in _storages(leaves(result), self.device):
                if storage._cdata not in inputs:
                    self._add(storage)
        return result

    def execute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func.namespace != "bitsandbytes" or self.device.type != "cpu":
            return func(*args, **kwargs)
        with self:  # Its CPU operators are Python, with temporaries that must be counted.
            return func.redispatch(
                torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs
            )

    def _add(self, storage: torch.UntypedStorage) -> Allocation:
        key = storage._cdata
        if not compat.HAS_STORAGE_WEAKREFS:
            for expired in [key for key, (_, ref) in self._live.items() if ref.expired()]:
                self._release(expired)
        if key not in self._live:
            if compat.HAS_STORAGE_WEAKREFS:
                ref: Any = weakref.ref(storage, lambda _: self._release(key))
            else:
                ref = StorageWeakRef(storage)
            self._live[key] = Allocation(storage.nbytes(), self.component), ref
            self.events.append(Event(self._live[key][0], 1))
        return self._live[key][0]

    def _release(self, key: int) -> None:
        self.events.append(Event(self._live.pop(key)[0], -1))


def leaves(*values: Any) -> list[Any]:
    """Flatten an operator's arguments or results. torch's pytree would dominate a trace's time."""
    flat = []
    for value in values:
        if isinstance(value, _CONTAINERS):
            flat += leaves(*(value.values() if isinstance(value, dict) else value))
        else:
            flat.append(value)
    return flat


def _shares_storage(result: Tensor, first: Any) -> bool:
    plain = type(result) is type(first) is Tensor and result.layout == first.layout == torch.strided
    return plain and result.untyped_storage()._cdata == first.untyped_storage()._cdata


def _storages(tensors: Iterable[Any], device: torch.device) -> Iterator[torch.UntypedStorage]:
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            continue
        if hasattr(tensor, "__tensor_flatten__"):  # A wrapper, such as torchao's.
            yield from _storages(
                (getattr(tensor, n) for n in tensor.__tensor_flatten__()[0]), device
            )
        elif tensor.device.type == device.type:
            yield tensor.untyped_storage()


def storage_bytes(tensors: Iterable[Any], device: torch.device) -> int:
    return sum({s._cdata: s.nbytes() for s in _storages(tensors, device)}.values())


class StepMeter:
    """A runner of training steps that tags each tensor in an allocation log with its component."""

    def __init__(self, step: TrainingStep, log: AllocationLog) -> None:
        self.step, self.log = step, log
        self.optimizer_bytes_per_param: float | None = None

    def run_steps(
        self, batches: Sequence[TaskBatch], num_steps: int, progress: Callable[[], None]
    ) -> None:
        loss, original_mark = self.step.loss, self.step.loss.mark
        loss.mark = self._enter_phase
        try:
            for _ in range(num_steps):
                self.step.take_for_profiling(batches)
                self.tag_weights()
                progress()
        finally:
            loss.mark = original_mark

    def _enter_phase(self, phase: str) -> None:
        if phase == "forward":
            self.tag_weights()
        elif phase == "update":
            parameters = self.step.method.model.parameters()
            self.log.tag((t for p in parameters for t in gradient_tensors(p)), "gradients")
            self.log.tag(self.step.method.calibration_tensors(), "other")
        elif phase == "rotation":
            states = {p: state for p, state in self.step.inner_optimizer.state.items() if state}
            tensors = [value for state in states.values() for value in state.values()]
            self.log.tag(tensors, "optimizer_state")
            weights = sum(parameter.numel() for parameter in states)
            self.optimizer_bytes_per_param = storage_bytes(tensors, self.step.device) / weights
        self.log.component = _COMPONENT_BY_PHASE[phase]

    def tag_weights(self) -> None:
        parameters = list(self.step.method.model.parameters())
        self.log.tag((p for p in parameters if not p.requires_grad), "dense_weights")
        self.log.tag(self.step.method.frozen_tensors()[0], "packed_weights")
        self.log.tag((p for p in parameters if p.requires_grad), "active_weights")


def worst_case_batches(task: Task, batch_size: int, grad_accum: int) -> list[TaskBatch]:
    """Return the batches of the most demanding step. More than two would not raise the peak."""
    return [task.largest_batch(batch_size)] * min(grad_accum, 2)


def measure_memory(
    step: TrainingStep,
    batches: Sequence[TaskBatch],
    steps: int,
    progress: Callable[[], None],
    compiled: bool = False,
    warmup_batches: Sequence[TaskBatch] | None = None,
) -> dict[str, Any]:
    """Return the peak memory of a step and a rotation, by component, at the worst active blocks.

    This trains the model further, so call it last. Of two steps with the same active blocks, the
    first only creates the optimizer's state, so it can use the smaller `warmup_batches`.
    """
    meters, peaks = [], None
    if step.device.type == "cuda":  # Loading and evaluation are not part of this figure.
        torch.cuda.reset_peak_memory_stats(step.device)
        if compiled:  # First, before uncompiled steps make the allocator reserve more.
            peaks = measure_compiled_peaks(step, batches, steps, progress)
    for num_steps in step.method.activate_worst_cases(steps):
        meters.append(StepMeter(step, AllocationLog(step.device)))
        meters[-1].log.add_existing()
        with meters[-1].log, _uncompiled() if compiled else contextlib.nullcontext():
            meters[-1].run_steps(warmup_batches or batches, num_steps - 1, progress)
            meters[-1].run_steps(batches, 1, progress)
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
    """Return the bytes per frozen weight. Freeze all blocks first: a backend map may mix sizes."""
    tensors, weights = step.method.frozen_tensors()
    return storage_bytes(tensors, step.device) / weights if weights else None


def compiled_memory_note(device: torch.device) -> str:
    figures = "The peak's components are" if device.type == "cuda" else "Peak tensor memory is"
    return f"{figures} measured on uncompiled steps: compiled code hides its allocations."


def _uncompiled() -> contextlib.AbstractContextManager[None]:
    return torch.compiler.set_stance("force_eager")


def measure_compiled_peaks(
    step: TrainingStep, batches: Sequence[TaskBatch], steps: int, progress: Callable[[], None]
) -> tuple[int, int]:
    """Return the CUDA allocator's peak allocated and reserved bytes over compiled steps."""
    for _ in range(2):  # Autotuning takes memory too, so repeat a round that compiled anything.
        compiled_before = compat.num_compilations()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(step.device)
        for num_steps in step.method.activate_worst_cases(steps):
            for _ in range(num_steps):
                step.take_for_profiling(batches)
                progress()
        if compat.num_compilations() == compiled_before:
            break
    return _allocator_peaks(step.device)


def _allocator_peaks(device: torch.device) -> tuple[int, int]:
    return torch.cuda.max_memory_allocated(device), torch.cuda.max_memory_reserved(device)


class DryRunLog(AllocationLog):
    """An allocation log that runs real code on tensors whose memory is never touched.

    They are ordinary CPU tensors, so attention kernels, autocast and the optimizer all take the
    paths of a real run. Each large operation is skipped, and its output is only address space.
    """

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.real_floats = 2**12  # Float tensors up to this size are really computed.
        self.shapes: dict[Any, Any] = {}

    def execute(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if is_view(func):
            return func(*args, **kwargs)
        inputs = leaves(args, kwargs)
        small = all(map(self._is_small, inputs))
        if func._schema.is_mutable:
            if small:
                return func(*args, **kwargs)
            return kwargs.get("out", args[0]) if func._schema.returns else None
        if func is torch.ops.aten.equal.default:  # Used only to check if a weight has trained.
            return small and func(*args, **kwargs)
        shapes = self._meta_outputs(func, args, kwargs, inputs)
        if shapes is None or (small and all(map(self._is_small, leaves(shapes)))):
            return func(*args, **kwargs)
        return (
            self._allocate(shapes) if type(shapes) is Tensor else tree_map(self._allocate, shapes)
        )

    def _meta_outputs(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Any]) -> Any:
        """Return meta outputs, or None if their shapes depend on values. Blocks share a cache."""
        key = (
            func,
            *((t.shape, t.stride(), t.dtype) if isinstance(t, Tensor) else t for t in inputs),
        )
        if key not in self.shapes:
            args, kwargs = tree_map(_to_meta, (args, kwargs))
            if any(argument.name == "device" for argument in func._schema.arguments):
                kwargs = {**kwargs, "device": "meta"}
            try:
                grouped = func.__name__.startswith("_grouped_mm")  # Experts: too large to run.
                self.shapes[key] = (_grouped_mm_output if grouped else func)(*args, **kwargs)
            except (RuntimeError, NotImplementedError):
                self.shapes[key] = None
        return self.shapes[key]

    def _is_small(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return True
        return value.numel() <= (self.real_floats if value.is_floating_point() else _MAX_REAL_INTS)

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


def _grouped_mm_output(left: Tensor, right: Tensor, offs: Any = None, *_: Any, **__: Any) -> Tensor:
    """Return an empty result of a grouped GEMM, for which torch infers shapes only in bf16."""
    groups = [len(left if offs is None else offs)] * (left.dim() == right.dim())
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _to_meta(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
