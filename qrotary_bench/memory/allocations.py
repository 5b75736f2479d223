"""A log of every tensor allocation and release on one device. It is slow: never on while timing."""

import collections
import dataclasses
import gc
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from qrotary_bench.machine import compat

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
