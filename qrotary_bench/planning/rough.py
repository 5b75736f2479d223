"""A run's memory from its shapes alone. It errs high."""

from typing import Any, NamedTuple

from qrotary_bench.rotary.weights.masters import MasterStore
from qrotary_bench.training.inputs import PreparedInputs
from qrotary_bench.training.methods.registry import MethodSpec, parse_baseline

_PROCESS_BYTES = {"cpu": 768 * 2**20, "cuda": 2**31}


class Bytes(NamedTuple):
    device: float  # On a CPU, all of it is in `host` too.
    host: float
    disk: float


def rough_need(method: MethodSpec, inputs: PreparedInputs[Any]) -> Bytes:
    """From the shapes alone, as if nothing were packed. `estimate` is closer, but takes seconds."""
    settings, schedule, device = inputs.settings, inputs.schedule, inputs.placement.device
    shapes = [parameter.shape for parameter in inputs.source.skeleton.parameters()]
    weights = sum(shape.numel() for shape in shapes)
    trained = max(sum(schedule.sizes[i] for i in p.active) for p in schedule.positions())
    rank = (
        inputs.schedule if method.baseline else inputs.schedule_of(method.spec)
    ).settings.adapter_rank
    trained += (rank or 0) * sum(sum(shape) for shape in shapes if len(shape) == 2)
    if method.baseline and parse_baseline(method.spec)[0].trains_everything:
        trained = weights
    # A token leaves about each matrix's input and output behind for backward.
    widths = sum(sum(shape[-2:]) for shape in shapes if len(shape) > 1)
    if settings.checkpointing:
        widths *= min(1, 0.1 + 2 / len(schedule.sizes))
    tensors = 4 * weights + 12 * trained + 5 * widths * settings.batch_size * settings.seq_len
    place = "none" if method.baseline else MasterStore(settings.master).kind_for(device)
    # Pinned masters are rounded up to a power of two.
    host = _PROCESS_BYTES[device.type] + (place == "host") * 4 * weights * (
        1 + (device.type == "cuda")
    )
    return Bytes(tensors, host + tensors * (device.type == "cpu"), (place == "disk") * 4 * weights)
