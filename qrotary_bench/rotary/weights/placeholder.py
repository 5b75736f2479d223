"""What a Parameter holds while its matrix is frozen: one NaN, expanded to the matrix's shape.

Ties, optimizers and parameter counts stay valid. Code that multiplies by the weight itself, instead
of calling its layer, gets an error that names it rather than a NaN loss. So does a data
parallel wrapper, which would copy the placeholder between the ranks.
"""

import re
import sys
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.errors import InputError
from qrotary_bench.machine import compat

_PRODUCTS = frozenset(
    [
        "linear",
        "matmul",
        "__matmul__",
        "__rmatmul__",
        "mm",
        "bmm",
        "mv",
        "addmm",
        "baddbmm",
        "einsum",
        "tensordot",
        "embedding",
        "conv1d",
        "conv2d",
        "grouped_mm",
        "_grouped_mm",
        "multi_head_attention_forward",
    ]
)
_IN_PLACE = frozenset(["mul_", "div_", "add_", "sub_", "clamp_"])
# Results that still stand for the weight, so that `x @ weight.t()` is caught as well.
_FORMS = frozenset(
    [
        "t",
        "T",
        "mT",
        "transpose",
        "permute",
        "view",
        "reshape",
        "flatten",
        "squeeze",
        "unsqueeze",
        "expand",
        "contiguous",
        "to",
        "float",
        "half",
        "bfloat16",
        "type_as",
        "__getitem__",
    ]
)
_WRAPPERS = {
    "torch.nn.parallel.distributed": "DistributedDataParallel",
    "torch.distributed.fsdp": "FSDP",
    "deepspeed.runtime": "DeepSpeed",
}


class _Guarded(Tensor):
    frozen_name: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _PRODUCTS:
            _refuse([*args, *(kwargs or {}).values()], "multiplies by")
        if name in _IN_PLACE:
            _refuse(list(args[:1]), "changes")
        if not compat.is_compiling():
            _refuse_wrapper()
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if name in _FORMS and isinstance(args[0], _Guarded) and result is not args[0]:
                result = result.as_subclass(_Guarded)
                result.frozen_name = args[0].frozen_name
        return result


class FrozenParameter(_Guarded, nn.Parameter):
    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        # Parameter's own copy would fill a whole matrix with NaN.
        copy = memo[id(self)] = nn.Parameter(self.new_empty(0), requires_grad=False)
        park(copy, self.shape, self.frozen_name)
        return copy

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Frozen parameter of shape {tuple(self.shape)}; its values are in state_dict()"


def park(parameter: nn.Parameter, shape: torch.Size, name: str) -> None:
    parameter.grad = None
    parameter.requires_grad_(False)
    parameter.data = parameter.new_full((), torch.nan).expand(shape)
    parameter.__class__ = FrozenParameter
    vars(parameter)["frozen_name"] = name


def unpark(parameter: nn.Parameter, values: Tensor) -> None:
    parameter.__class__ = nn.Parameter
    vars(parameter).pop("frozen_name", None)
    parameter.data = values


def parallel_error(wrapper: str) -> InputError:
    return InputError(
        f"A rotation cannot run inside {wrapper}: it fixes the trainable parameters once, and "
        "would stop reducing gradients after the first rotation. Use the plain model, with "
        "qr.reduce_gradients() in your own loop or qr.attach_trainer() under Trainer."
    )


def _refuse_wrapper() -> None:
    """A wrapper that is put on later calls no hook of ours, but it does look at each Parameter."""
    # No name for this frame: the cycle would keep every caller's tensors until a collection.
    caller = sys._getframe(2).f_globals.get("__name__")
    for module, wrapper in _WRAPPERS.items():
        if str(caller).startswith(module):
            raise parallel_error(wrapper)


def _refuse(arguments: list[Any], verb: str) -> None:
    for argument in arguments:
        if isinstance(argument, list | tuple):
            _refuse(list(argument), verb)
        elif isinstance(argument, _Guarded):
            name = argument.frozen_name
            glob = re.sub(r"\b\d+\b", "*", name)
            raise InputError(
                f"The model {verb} {name} directly, but that matrix is frozen and exists "
                f"only packed. Leave it dense with skip={glob!r}, or call its layer."
            )
