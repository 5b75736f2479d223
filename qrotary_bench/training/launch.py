"""Joining the other processes that torchrun started."""

import contextlib
import dataclasses
import datetime
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist

from qrotary_bench.bench.defaults import with_device
from qrotary_bench.errors import InputError
from qrotary_bench.integrations.distributed import reaching_others
from qrotary_bench.training.settings import TrainSettings


@contextlib.contextmanager
def joined(settings: TrainSettings) -> Iterator[TrainSettings]:
    """The settings with this process's own device."""
    settings = with_device(settings)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield settings
        return
    if settings.device != "cpu":
        if settings.device != "cuda":
            raise InputError("Under torchrun each rank takes its own GPU. Use --device cuda.")
        own = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        settings = with_device(dataclasses.replace(settings, device=own))
        torch.cuda.set_device(own)
    timeout = datetime.timedelta(seconds=settings.timeout)
    with reaching_others():
        dist.init_process_group("gloo" if settings.device == "cpu" else "nccl", timeout=timeout)
    try:
        yield settings
    finally:
        dist.destroy_process_group()
