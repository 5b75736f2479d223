"""What torch releases lack or spell differently, back to 2.1, the only one that MS-AMP runs on."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

# Every feature that torch 2.1, the only release MS-AMP runs on, lacks or spells otherwise.

_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

HAS_CUDNN_ATTENTION = _VERSION >= (2, 3)
HAS_CUSTOM_OP = _VERSION >= (2, 4)
HAS_FUSED_CPU_ADAMW = _VERSION >= (2, 4)
HAS_CPU_INT_MM = _VERSION >= (2, 6)
HAS_STORAGE_WEAKREFS = _VERSION >= (2, 2)
HAS_SCALED_MM = _VERSION >= (2, 5)
HAS_TRITON_KERNELS = _VERSION >= (2, 11)
HAS_VARLEN_ATTENTION = _VERSION >= (2, 11)
HAS_CPU_ROW_SCALES = _VERSION >= (2, 13)  # In `torch._scaled_mm`.


def is_compiling() -> bool:
    return HAS_CUSTOM_OP and torch.compiler.is_compiling()


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast gives a matmul on this device, or None when it is off."""
    if device.type == "meta":
        return None
    if _VERSION >= (2, 4):
        enabled = torch.is_autocast_enabled(device.type)
        return torch.get_autocast_dtype(device.type) if enabled else None
    if device.type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None


def without_autocast() -> Any:
    """On every device. `torch.autocast(enabled=False)` takes twenty times as long to enter."""
    return torch._C._DisableAutocast()


def stream_of(device: torch.device) -> int | None:
    """What tells one CUDA stream from another, without building a `Stream`."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return None
    return torch._C._cuda_getCurrentRawStream(device.index)


def aminmax(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if _VERSION < (2, 3) and x.element_size() == 2:
        return x.min(), x.max()
    return torch.aminmax(x)


def in_backward() -> bool:
    """True while autograd runs, which is when checkpointing recomputes a forward."""
    return backward_id() != -1


def backward_id() -> int:
    """What tells one backward from another."""
    return torch._C._current_graph_task_id()


def after_backward(work: Callable[[], None]) -> None:
    """Do it when the backward that is running ends, as DDP and FSDP do theirs."""
    torch.autograd.Variable._execution_engine.queue_callback(work)


def saved_tensor_hooks() -> Any:
    """The pair that is set now, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def onednn_op(name: str) -> Any | None:
    """One of oneDNN's quantized operators, if this build has it."""
    if _VERSION < (2, 4) or not torch.backends.mkldnn.is_available():
        return None
    return getattr(torch.ops.onednn, name, None)


def has_fast_cpu_int_mm() -> bool:
    """`torch._int_mm` calls oneDNN only with AVX-512 VNNI. Elsewhere it is a plain loop."""
    if not HAS_CPU_INT_MM or not torch.backends.mkldnn.is_available():
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_vnni"))
    return getattr(torch.cpu, "_is_vnni_supported", bool)()


def onednn_beats_mkl() -> bool:
    """torch's fp32 matmul is MKL's, which leaves AVX-512 unused on AMD's CPUs. oneDNN does not."""
    return bool(torch.backends.mkldnn.enabled) and _is_amd_with_avx512()


@functools.cache
def _is_amd_with_avx512() -> bool:
    if not hasattr(torch.cpu, "get_capabilities") or not torch.backends.mkldnn.is_available():
        return False
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkl.is_available()
    return wide and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))


def turn_off_encoder_fast_path() -> None:
    """To evaluate, it passes over a layer's linears, and gives other values at padded places."""
    if _VERSION >= (2, 3):
        torch.backends.mha.set_fastpath_enabled(False)


def has_native_cpu(dtype: str) -> bool:
    """`bf16` or `fp16`."""
    supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{dtype}_supported", bool)
    return torch.backends.mkldnn.is_available() and supported()


# How often this process has compiled something, so that a timer can tell when that happened.

KERNELS: set[object] = set()  # Every compiled Triton kernel that we have launched.
FAILURES: list[str] = []  # An attempt that failed has taken its time too.


def num_compilations() -> int:
    dynamo = sys.modules.get("torch._dynamo.utils")
    return (
        len(KERNELS) + len(FAILURES) + (dynamo.counters["stats"]["unique_graphs"] if dynamo else 0)
    )


# Keeping cuDNN's attention away from inputs whose length changes.
#
# On Hopper and Blackwell torch tries it first, and it builds a plan for each new shape, which can
# take longer than a training step. torch's other attention kernels have no plans.


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Unlike `sdpa_kernel`, it leaves the other kernels as the user set them."""
    enabled = HAS_CUDNN_ATTENTION and torch.backends.cuda.cudnn_sdp_enabled()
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
    after_backward(stack.close)
