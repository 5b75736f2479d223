"""Sharing an optimizer's state out among another number of ranks.

torch's optimizers keep DTensors. Those that quantize their moments do so for a rank's rows alone,
so these are dequantized, divided and quantized again.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.machine.distributed import is_sharded, local
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.weights.gradients import ScaledTensor

_BLOCK = 256  # Of bitsandbytes' 8-bit optimizers.
State = Mapping[str, Any]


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
