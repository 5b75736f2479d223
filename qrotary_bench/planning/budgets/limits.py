"""What a run needs in each place, and what each place has."""

import shutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from qrotary_bench.errors import InputError
from qrotary_bench.machine.disk import scratch_root
from qrotary_bench.machine.host import available_bytes
from qrotary_bench.planning.runtime import cuda_need
from qrotary_bench.planning.settings import EstimateSettings, PickSettings
from qrotary_bench.planning.target import Target
from qrotary_bench.units import parse_size, size

PLACES = {"device": "on the device", "host": "of host memory", "disk": "on disk"}


class Need(NamedTuple):
    """On a CPU the device is the whole process. The host and the disk are all the ranks'."""

    device: int
    host: int
    disk: int

    @classmethod
    def of(cls, row: Mapping[str, Any], target: Target) -> "Need":
        host, tensors = (
            row["peak_rss_bytes"],
            max(row["peak_device_bytes"], row.get("evaluating", 0)),
        )
        device = host if target.on_cpu else cuda_need(tensors)
        disk = row.get("all_ranks_disk_bytes", row["disk_bytes"])
        return cls(device, row.get("all_ranks_host_bytes", host), disk)


class Limits(NamedTuple):
    """None where nothing is known."""

    device: int | None
    host: int | None
    disk: int | None

    @classmethod
    def given(cls, settings: EstimateSettings, target: Target) -> "Limits":
        host, disk = (parse_size(s) if s else None for s in (settings.host_memory, settings.disk))
        if target.on_cpu:
            return cls(host, host if target.ranks > 1 else None, disk)
        return cls(target.card.memory_bytes if target.card else None, host, disk)

    @classmethod
    def to_pick(
        cls, settings: PickSettings, target: Target, say: Callable[[str], None]
    ) -> "Limits":
        """This machine's free room fills the gaps, but only if the run will be on this machine."""
        device, host, disk = cls.given(settings, target)
        asked = parse_size(settings.memory) if settings.memory else device
        if device and asked and asked > device:
            owner = f"The {target.card.name} has" if target.card else "--host-memory allows"
            say(f"{owner} {size(device)}, so that is the budget, and not --memory.")
        device = min(filter(None, (asked, device)), default=None)
        if not target.is_here and device is None:
            raise InputError(
                f"There is no {target.device} here to ask. Name it with --gpu, or give its size "
                "as --memory."
            )
        if not target.is_here:
            return cls(device, host, disk)
        disk = disk or shutil.disk_usage(scratch_root()).free
        if target.on_cpu:
            shared = (host or available_bytes()) if target.ranks > 1 else None
            return cls(device or available_bytes(), shared, disk)
        device = device or torch.cuda.mem_get_info(target.device.index or 0)[0]
        return cls(device, host or available_bytes(), disk)

    def excess(self, need: Need) -> dict[str, int]:
        """By place, where it does not fit."""
        pairs = zip(PLACES, need, self, strict=True)
        return {place: own - most for place, own, most in pairs if most is not None and own > most}


def excess_text(excess: Mapping[str, int]) -> str:
    """`3 GiB more`, with the places unless it is the device alone."""
    if list(excess) == ["device"]:
        return f"{size(excess['device'])} more"
    return " and ".join(f"{size(over)} more {PLACES[place]}" for place, over in excess.items())
