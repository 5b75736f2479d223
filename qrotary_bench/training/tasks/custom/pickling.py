"""Serializing a custom task's objects and code for the workers, and computing their digest.

Tensors are kept apart from the pickle, so that an object can be rebuilt on any device. Only this
command's own workers read these pickles, from its scratch folder.
"""

import contextlib
import copy
import dis
import functools
import hashlib
import io
import marshal
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor, nn

from qrotary_bench.errors import InputError, UnavailableError, one_line
from qrotary_bench.files import hash_files
from qrotary_bench.machine.environment import import_closure, package_files, user_modules
from qrotary_bench.models.empty import placeholder_like

_PLAIN = (type(None), bool, int, float, complex, str, type(...), type(NotImplemented))
# What Python adds to a class or a module, at once or when it is first used.
_INCIDENTAL = {"__module__", "__doc__", "__dict__", "__weakref__", "__slotnames__", "_abc_impl"}
_INCIDENTAL |= {"__firstlineno__", "__annotations__", "__builtins__", "__warningregistry__"}
_INCIDENTAL |= {"__file__", "__cached__", "__loader__", "__spec__", "__path__"}
_PER_PROCESS = {"_original_object_hash"}  # A `hash()` that transformers' GenerationConfig keeps.
# A digest names an imported object by its module. Our public names count under the modules that
# they were first released in, so that moving one changes no stored digest. Never update these.
_RELEASED_PATHS = """
    planning.choice.Choice errors.InputError reports.report.Report rotary.layers.linear.RotaryLinear
    rotary.rotation.Rotation training.tasks.own.definition.Task errors.UnavailableError
    integrations.trainer.attach_trainer testing.check_backend bench.compare.compare
    rotary.compiling.compile_blocks planning.estimate.estimate backends.registry.get_backend
    reports.report.load_report models.pretrained.load_rotary planning.mixing.mix.mix_backends
    training.loss.next_token_loss planning.pick.pick_backend rotary.rotation.rotate
    integrations.distributed.reduce_gradients models.pretrained.save_rotary
"""
_RELEASED_MODULES = dict(f"qrotary_bench.{p}".rsplit(".", 1)[::-1] for p in _RELEASED_PATHS.split())


class SerializedTensor(NamedTuple):
    """A tensor as bytes, which count in no memory peak and leave out a view's base."""

    values: bytes | None  # None for one of the model's Parameters, which are filled later.
    dtype: torch.dtype
    shape: tuple[int, ...]
    is_parameter: bool
    requires_grad: bool

    def load(self, device: torch.device) -> Tensor:
        if self.values is None:
            like = torch.empty(self.shape, dtype=self.dtype, device="meta")
            return nn.Parameter(placeholder_like(like, device), self.requires_grad)
        tensor = torch.empty(self.shape, dtype=self.dtype, device=device)
        if self.values:
            raw = torch.from_numpy(np.frombuffer(bytearray(self.values), np.uint8))
            tensor.view(-1).view(torch.uint8).copy_(raw)
        if self.is_parameter:  # Of another model, such as a teacher. No optimizer holds it.
            return nn.Parameter(tensor, requires_grad=False)
        return tensor.requires_grad_(self.requires_grad)


class Serialized(NamedTuple):
    structure: bytes
    tensors: list[SerializedTensor]

    def load(self, device: torch.device) -> Any:
        """Rebuild the object in a worker. In the parent, cloudpickle would rewrite user classes."""
        try:
            return _Unpickler(self.structure, [each.load(device) for each in self.tensors]).load()
        except (ImportError, AttributeError) as error:
            raise UnavailableError(
                f"The worker cannot rebuild the task ({one_line(error)}). Put what it names in a "
                "module that the worker's interpreter can import."
            ) from error


def serialize(value: Any, what: str, shape_only: Any = ()) -> tuple[Serialized, list[Tensor]]:
    """Return `value` serialized, and the tensors in it. `shape_only` ones go without values."""
    file, empty = io.BytesIO(), set(shape_only)
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
        tensors = [_serialize_tensor(tensor, tensor in empty) for tensor in pickler.tensors]
    except Exception as error:
        raise InputError(
            f"{what} cannot be sent to a worker ({one_line(error)}). Keep open files, locks, "
            "generators and the like out of it, and out of the variables that its code uses."
        ) from error
    return Serialized(file.getvalue(), tensors), list(pickler.tensors)


def _raw_bytes(tensor: Tensor) -> Any:
    flat = tensor.detach().cpu().resolve_conj().flatten()
    if flat.stride() != (1,):  # Even with one element or none, which count as contiguous.
        flat = flat.new_empty(flat.shape).copy_(flat)
    return flat.view(torch.uint8).numpy()


def copy_with(value: Any, tensors: list[Tensor], convert: Callable[[Tensor], Tensor]) -> Any:
    """Deep-copy `value`, with each of its `tensors` converted."""
    return copy.deepcopy(value, {id(tensor): convert(tensor) for tensor in tensors})


@contextlib.contextmanager
def pickle_user_code_by_value() -> Iterator[None]:
    """Pickle the user's modules by value, as cloudpickle does a notebook's code.

    A worker that imported one would create its globals again, and a loss that uses a global model
    would then bypass the one that trains.
    """
    known = cloudpickle.list_registry_pickle_by_value()
    modules = [sys.modules[name] for name in user_modules() if name not in known]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def _is_pickled_by_value(module: str) -> bool:
    """Return whether a module's code is sent to a worker, rather than imported there."""
    by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
    return module in by_value or module not in sys.modules


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: dict[Tensor, int] = {}

    def persistent_id(self, part: Any) -> int | None:
        is_dense = isinstance(part, Tensor) and part.layout == torch.strided
        return self.tensors.setdefault(part, len(self.tensors)) if is_dense else None

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, types.CodeType):  # cloudpickle would drop the file's name.
            return marshal.loads, (marshal.dumps(part),)
        if hasattr(type(part), "cache_info") and _is_pickled_by_value(part.__module__):
            return _make_cached, (part.__wrapped__, part.cache_info().maxsize)  # Not by its name.
        if isinstance(part, types.FunctionType):
            # Its globals go without `__name__`, or torch.compile would look for them in the
            # worker's module of that name.
            scope = part.__globals__
            self.globals_ref.setdefault(id(scope), {"__package__": scope.get("__package__")})
        return super().reducer_override(part)


class _Unpickler(pickle.Unpickler):
    def __init__(self, structure: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(structure))
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]


def _make_cached(function: Any, size: int | None) -> Any:
    return functools.lru_cache(size)(function)


def _serialize_tensor(tensor: Tensor, shape_only: bool) -> SerializedTensor:
    values = None if shape_only else _raw_bytes(tensor).tobytes()
    kind = isinstance(tensor, nn.Parameter), tensor.requires_grad and tensor.is_leaf
    return SerializedTensor(values, tensor.dtype, tuple(tensor.shape), *kind)


def fingerprint(value: Any) -> str:
    """Hash an object and its code. Call it under `pickle_user_code_by_value`, like `serialize`.

    A pickle's bytes differ between processes: they hold random class ids, the order of sets and the
    names of notebook cells. Comments, line numbers and code that is not reached do not count.
    """
    hasher = _Hasher()
    hasher.add(value)
    files = import_closure(
        {file for name in hasher.imported for file in package_files(name, False)}
    )
    hasher.add(sorted(hash_files([file]) for file in files))
    return hasher.digest.hexdigest()


class _Hasher:
    def __init__(self) -> None:
        self.digest = hashlib.sha256()
        self.imported: set[str] = set()  # Modules that a worker imports. The user's count whole.
        self._seen: dict[int, tuple[int, Any]] = {}  # Holds each object, or its id could recur.

    def add(self, value: Any) -> None:
        if type(value) in _PLAIN:
            self.digest.update(f"{value!a},".encode())
        elif type(value) in (bytes, bytearray, memoryview):
            self.digest.update(hashlib.sha256(value).digest())
        elif id(value) in self._seen:
            self.add(f"again {self._seen[id(value)][0]}")
        else:
            if type(value) not in (tuple, frozenset, types.CodeType):  # Python may share those.
                self._seen[id(value)] = len(self._seen), value
            self.digest.update(f"{type(value).__name__}(".encode())
            for part in self._parts(value):
                self.add(part)
            self.digest.update(b")")

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, Tensor):
            dense = value if value.layout == torch.strided else value.to_dense()
            return str(value.dtype), *value.shape, value.requires_grad, _raw_bytes(dense).data
        if type(value) in (list, tuple):
            return value
        if type(value) is dict:
            return [item for item in value.items() if item[0] not in _PER_PROCESS]
        if type(value) in (set, frozenset):
            return sorted(value, key=repr)
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names, value.co_varnames
        if isinstance(value, types.ModuleType):
            return _members(value) if self._is_by_value(value.__name__) else [value.__name__]
        if isinstance(value, type):
            if self._is_by_value(value.__module__):
                return value.__qualname__, value.__bases__, _members(value)
            return _import_path(value)
        if isinstance(value, types.FunctionType):
            if self._is_by_value(value.__module__) or "<" in value.__qualname__:
                return self._function_parts(value)
            return _import_path(value)
        return self._reduced_parts(value)

    def _function_parts(self, function: types.FunctionType) -> Iterable[Any]:
        ops = list(_instructions(function.__code__))
        self.imported.update(op.argval for op in ops if op.opname == "IMPORT_NAME" and op.argval)
        names = {op.argval for op in ops if op.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        scope = function.__globals__
        used = {name: scope[name] for name in sorted(names & {*scope})}
        defaults = function.__defaults__, function.__kwdefaults__
        return function.__code__, defaults, function.__closure__, used, vars(function)

    def _reduced_parts(self, value: Any) -> Iterable[Any]:
        reduce = cloudpickle.Pickler.dispatch_table.get(type(value))
        parts = reduce(value) if reduce else value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        if isinstance(parts, str):  # By name, as a cached function goes.
            return parts, getattr(value, "__wrapped__", None)
        parts = [list(part) if isinstance(part, Iterator) else part for part in parts]
        if isinstance(value, torch.nn.Module) and len(parts) > 2 and isinstance(parts[2], dict):
            parts[2] = {name: _without_hook_ids(name, member) for name, member in parts[2].items()}
        return parts

    def _is_by_value(self, module: str) -> bool:
        if _is_pickled_by_value(module):
            return True
        self.imported.add(module)
        return False


def _import_path(value: type | types.FunctionType) -> tuple[str, str]:
    module, name = value.__module__, value.__qualname__
    is_ours = module.startswith("qrotary_bench.")
    return _RELEASED_MODULES.get(name, module) if is_ours else module, name


def _without_hook_ids(name: str, member: Any) -> Any:
    """Drop the keys of a module's hooks, which come from a process-wide counter."""
    return list(member.values()) if "_hooks" in name and isinstance(member, dict) else member


def _members(owner: Any) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in vars(owner).items() if name not in _INCIDENTAL]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)
