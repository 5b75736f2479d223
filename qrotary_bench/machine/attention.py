"""Keeping cuDNN's attention away from inputs whose length changes.

On Hopper and Blackwell torch tries it first, and it builds a plan for each new shape, which can
take longer than a training step. torch's other attention kernels have no plans.
"""

import contextlib
from collections.abc import Iterator

import torch

from qrotary_bench.machine import compat


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Unlike `sdpa_kernel`, it leaves the other kernels as the user set them."""
    enabled = compat.HAS_CUDNN_ATTENTION and torch.backends.cuda.cudnn_sdp_enabled()
    if enabled:
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if enabled:
            torch.backends.cuda.enable_cudnn_sdp(True)


def without_cudnn_attention_in_backward() -> None:
    """From now until the backward that is running ends."""
    stack = contextlib.ExitStack()
    stack.enter_context(without_cudnn_attention())
    compat.after_backward(stack.close)
