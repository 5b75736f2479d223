"""The memory that a worker takes beside its tensors."""

import functools
import os
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor

# If the system does not report a peak: a little above what Linux showed with torch's CPU build.
_FALLBACK_BYTES = 768 * 2**20

# What glibc and oneDNN hold beside the live tensors: an allowance set above the runs in reports/.
_HEAP_SLACK_BYTES = 448 * 2**20
_GROWING_SLACK, _MOST_GROWING_SLACK_BYTES = 0.15, 512 * 2**20

# The CUDA figures are set above what reports/h200 shows.
# cuBLAS keeps a workspace for the forward thread and one for backward: 32 MiB each on Hopper.
CUDA_WORKSPACE_BYTES = 72 * 2**20
# Host memory with CUDA's libraries loaded, which a CPU build of torch cannot show.
CUDA_HOST_BYTES = 1536 * 2**20
_CUDA_CONTEXT_BYTES = 2**30
# For the buffers of a communicator. This one is a guess: nothing has run over NCCL.
NCCL_BYTES = 2**30

_SCRIPT = """
import torch, transformers.models.llama.modeling_llama
import qrotary_bench as qr, qrotary_bench.memory.peak, qrotary_bench.training.run
from qrotary_bench.machine.requirements import import_problem
from qrotary_bench.machine.host import peak_rss_bytes
import_problem("bitsandbytes")
layer = qr.RotaryLinear.from_linear(torch.nn.Linear(64, 64), "msamp-fp8", master="none")
layer.freeze()
layer(torch.ones(64, 64, requires_grad=True)).sum().backward()
print(peak_rss_bytes())
"""


def resident(runtime: int, tensors: int) -> int:
    """What the system sees of a process that holds this much in tensors."""
    slack = min(_GROWING_SLACK * tensors, _MOST_GROWING_SLACK_BYTES) + _HEAP_SLACK_BYTES
    return round(runtime + tensors + slack)


def cuda_need(tensors: int) -> int:
    """What the driver sees of a process whose allocator peaks at that much."""
    cached = max(0.1 * tensors, min(0.35 * tensors, 1536 * 2**20))
    return round(_CUDA_CONTEXT_BYTES + tensors + cached)


@functools.cache
def runtime_bytes() -> "Future[int]":
    """Measured in a process like a worker. It starts at once, and runs while the caller traces."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(_measure)
    pool.shutdown(wait=False)
    return future


def _measure() -> int:
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    try:
        done = subprocess.run(
            [sys.executable, "-c", _SCRIPT],
            capture_output=True,
            env=environment,
            timeout=600,
            check=True,
        )
        return int(done.stdout.split()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return _FALLBACK_BYTES
