"""Optimizers that take no DTensor: bitsandbytes' get local rows, and a few get whole tensors."""

import functools
import inspect
from typing import Any

import torch
from torch import nn

from qrotary_bench.machine.distributed import is_sharded, local
from qrotary_bench.rotary.sharding.mesh import Mesh


def step_on_rows(optimizer: Any) -> None:
    for name in ("init_state", "update_step") if hasattr(optimizer, "get_state_buffer") else ():
        method = getattr(type(optimizer), name)
        setattr(optimizer, name, functools.partial(_on_rows, optimizer, method))


def _on_rows(optimizer: Any, method: Any, group: Any, parameter: Any, *indices: int) -> None:
    rows = nn.Parameter(local(parameter))
    rows.grad, optimizer.state[rows] = local(parameter.grad), optimizer.state[parameter]
    try:
        if rows.numel() or method.__name__ == "init_state":
            method(optimizer, group, rows, *indices)
    finally:
        del optimizer.state[rows]


def needs_whole(optimizer: Any) -> bool:
    return any(each.__name__ in ("Adafactor", "Rprop") for each in type(optimizer).__mro__)


def step_on_wholes(optimizer: Any, mesh: Mesh, args: Any, kwargs: Any) -> Any:
    """Step on one gathered Parameter at a time. Return arguments that leave the step no work."""
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    loss, copy = closure and torch.enable_grad()(closure)(), object.__new__(type(optimizer))
    vars(copy).update(vars(optimizer))
    for group in optimizer.param_groups:
        for parameter in (p for p in group["params"] if p.grad is not None):
            whole = parameter
            if is_sharded(parameter):
                whole = nn.Parameter(mesh.whole(parameter))
                whole.grad = mesh.whole(parameter.grad)
            copy.param_groups = [{**group, "params": [whole]}]
            copy.state = {whole: optimizer.state[parameter]}
            torch.no_grad()(inspect.unwrap(type(optimizer).step))(copy)
            if whole is not parameter:
                local(parameter).copy_(mesh.rows(whole.detach()))
    copy.param_groups = []
    return (copy, lambda: loss), {}
