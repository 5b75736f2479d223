"""Optimizers on sharded Parameters: their step, and their state on another number of ranks.

Most of torch's keep DTensors. Those that quantize their moments see only a rank's rows, and
Adafactor and Rprop see whole tensors.
"""

import functools
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from qrotary_bench.machine.distributed import is_sharded, local
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.weights.gradients import ScaledTensor

_BLOCK = 256  # Of bitsandbytes' 8-bit optimizers.
State = Mapping[str, Any]


def prepare_step(rotary: Any, optimizer: Any, args: Any, kwargs: Any) -> Any:
    """Act as any optimizer's pre-hook, which may return other arguments for the step."""
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if not (own := [p for p in rotary._trainable.values() if p in held]):
        return None
    rotary.engine.num_updates += 1
    rotary.check_rows(moments := tree_leaves([*optimizer.state.values()]), "The optimizer's state")
    needs_whole = any(each.__name__ in ("Adafactor", "Rprop") for each in type(optimizer).__mro__)
    # Legacy: one rank had all of a matrix's state. Only the live optimizer shows that.
    legacy = () if any(map(is_sharded, moments)) else rotary.with_whole_moments
    for parameter in filter(legacy.__contains__, own):
        state = tree_map_only(Tensor, Tensor.cpu, optimizer.state.get(parameter, {}))
        if whole := max(rotary.ranks.all_gather_object(state), key=_num_values):
            whole = tree_map_only(Tensor, lambda values: values.to(rotary.ranks.device), whole)
            optimizer.state[parameter] = (
                whole if needs_whole else regroup([whole], parameter, rotary)
            )
    rotary.with_whole_moments -= held
    for name in ("init_state", "update_step") if hasattr(optimizer, "get_state_buffer") else ():
        method = getattr(type(optimizer), name)  # One of bitsandbytes'.
        setattr(optimizer, name, functools.partial(_on_rows, optimizer, method))
    return _step_on_wholes(optimizer, rotary.mesh, args, kwargs) if needs_whole else None


def _num_values(state: State) -> int:
    return sum(values.numel() for values in state.values() if torch.is_tensor(values))


def _on_rows(optimizer: Any, method: Any, group: Any, parameter: Any, *indices: int) -> None:
    rows = nn.Parameter(local(parameter))
    rows.grad, optimizer.state[rows] = local(parameter.grad), optimizer.state[parameter]
    try:
        if rows.numel() or method.__name__ == "init_state":
            method(optimizer, group, rows, *indices)
    finally:
        del optimizer.state[rows]


def _step_on_wholes(optimizer: Any, mesh: Any, args: Any, kwargs: Any) -> Any:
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


def regroup(pieces: Sequence[State], parameter: Any, rotary: RotaryModel) -> Any:
    """Return this rank's state for a Parameter, from those of the ranks that shared it before."""
    state = dict(pieces[0])
    is_quantized = "state1" in state or "exp_avg_inverse" in state

    def cut(rows: Iterable[Tensor], wrap: bool = False) -> Tensor:
        return rotary.own_part(parameter, join(list(rows), parameter.shape), wrap)

    if is_quantized and len(pieces) == rotary.shard_size:
        state = dict(pieces[rotary.shard[0] % len(pieces) if rotary.shard else 0])
    elif is_quantized and not local(parameter).numel():
        state = {}
    elif "state1" in state:
        for n in (n for n in "12" if f"state{n}" in state):
            state.update(_blockwise(cut(_from_blockwise(p, n) for p in pieces if p), state, n))
    elif is_quantized:
        for key in ("exp_avg", "exp_avg_sq"):
            own = cut(ScaledTensor(p[key], p[f"{key}_inverse"]).dequantize() for p in pieces if p)
            state[key], state[f"{key}_inverse"] = ScaledTensor.of(own, state[key].dtype)
    else:
        for key in (k for k, value in state.items() if k != "step" and torch.is_tensor(value)):
            state[key] = cut((piece[key] for piece in pieces), wrap=True)
    plain = {k: v for k, v in state.items() if torch.is_tensor(v) and not is_sharded(v)}
    return state | {key: values.to(parameter.device, copy=True) for key, values in plain.items()}


def join(rows: Sequence[Tensor], shape: torch.Size) -> Tensor:
    return torch.cat(list(map(torch.atleast_1d, rows))).reshape(shape)


def _from_blockwise(state: State, n: str) -> Tensor:
    from bitsandbytes.functional import dequantize_blockwise

    if f"absmax{n}" not in state:  # A small tensor's moments are in fp32.
        return state[f"state{n}"]
    scales, table = state[f"absmax{n}"], state[f"qmap{n}"]
    return dequantize_blockwise(state[f"state{n}"], absmax=scales, code=table, blocksize=_BLOCK)


def _blockwise(values: Tensor, like: State, n: str) -> State:
    from bitsandbytes.functional import quantize_blockwise

    if f"absmax{n}" not in like:
        return {f"state{n}": values}
    codes, found = quantize_blockwise(values, code=like[f"qmap{n}"], blocksize=_BLOCK)
    return {f"state{n}": codes, f"absmax{n}": found.absmax}
