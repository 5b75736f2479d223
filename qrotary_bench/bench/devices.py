"""The devices that a comparison's runs are spread over."""

import concurrent.futures
import dataclasses
import queue
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from qrotary_bench.bench.launcher import Launcher
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.errors import InputError
from qrotary_bench.machine.devices import Placement
from qrotary_bench.training.defaults import placed

T = TypeVar("T")


def with_devices(settings: CompareSettings) -> tuple[CompareSettings, Placement]:
    """`devices` is never empty afterwards. With several, `device` is their kind.

    The placement is the first one's, and the others are like it.
    """
    if settings.devices and settings.device:
        raise InputError("Give --device or --devices, not both.")
    each = [placed(settings, name) for name in settings.devices or (settings.device,)]
    devices = [placement.device for _, placement in each]
    if len(devices) > 1 and len(kinds := set(map(_kind, devices))) > 1:
        raise InputError(
            f"--devices mixes {' and '.join(sorted(kinds))}, whose times cannot be compared. Give "
            "devices of one kind, or make a comparison on each and merge them with report."
        )
    if settings.time_budget and are_shared(list(map(str, devices))):
        raise InputError("Runs that share a device have no fair --time-budget. Name each once.")
    device = str(devices[0]) if len(devices) == 1 else devices[0].type
    settings, placement = each[0]
    return dataclasses.replace(settings, device=device, devices=tuple(map(str, devices))), placement


def are_shared(names: Sequence[str]) -> bool:
    return len({(d.type, d.index or 0) for d in map(torch.device, names)}) < len(names)


def spread(
    tasks: Sequence[Callable[[str], T]], devices: Sequence[str], launcher: Launcher
) -> list[T]:
    """Run the tasks in order, each on the next device that is free."""
    free: queue.SimpleQueue[str] = queue.SimpleQueue()
    for name in devices:
        free.put(name)

    def run(task: Callable[[str], T]) -> T:
        device = free.get()
        try:
            return task(device)
        finally:
            free.put(device)

    with concurrent.futures.ThreadPoolExecutor(len(devices)) as pool:
        try:
            futures = [pool.submit(run, task) for task in tasks]
            for future in concurrent.futures.as_completed(futures):
                future.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            launcher.stop()
            raise
    return [future.result() for future in futures]


def _kind(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
