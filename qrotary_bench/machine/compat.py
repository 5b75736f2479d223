"""torch's private APIs, and those that differ between releases. MS-AMP runs only on torch 2.1."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])

HAS_CUDNN_ATTENTION = _VERSION >= (2, 3)
HAS_CUSTOM_OP = _VERSION >= (2, 4)
HAS_FUSED_CPU_ADAMW = _VERSION >= (2, 4)
HAS_CPU_INT_MM = _VERSION >= (2, 6)
HAS_STORAGE_WEAKREFS = _VERSION >= (2, 2)
HAS_SCALED_MM = _VERSION >= (2, 5)
HAS_SAVED_TENSOR_HOOKS = _VERSION >= (2, 8)  # Whether `saved_tensor_hooks` can see them.
HAS_GET_KERNEL = _VERSION >= (2, 9)
HAS_TRITON_KERNELS = _VERSION >= (2, 11)
HAS_VARLEN_ATTENTION = _VERSION >= (2, 11)
HAS_CPU_ROW_SCALES = _VERSION >= (2, 13)  # In `torch._scaled_mm`.

COMPILED_KERNELS: set[object] = set()  # Every compiled Triton kernel that we have launched.
COMPILE_FAILURES: list[str] = []  # Attempts to compile that failed, which took their time too.


def _old_is_autocast_enabled(device_type: str, /) -> bool:
    return torch.is_autocast_cpu_enabled() if device_type == "cpu" else torch.is_autocast_enabled()


def _old_get_autocast_dtype(device_type: str, /) -> torch.dtype:
    on_cpu = device_type == "cpu"
    return torch.get_autocast_cpu_dtype() if on_cpu else torch.get_autocast_gpu_dtype()


def _old_aminmax(x: Tensor, /) -> tuple[Tensor, Tensor]:
    return (x.min(), x.max()) if x.element_size() == 2 else torch.aminmax(x)


# Every layer's forward calls these, so on a current torch they are torch's own, with no wrapper.
is_compiling = torch.compiler.is_compiling if HAS_CUSTOM_OP else lambda: False
is_autocast_enabled = torch.is_autocast_enabled if _VERSION >= (2, 4) else _old_is_autocast_enabled
get_autocast_dtype = torch.get_autocast_dtype if _VERSION >= (2, 4) else _old_get_autocast_dtype
aminmax = torch.aminmax if _VERSION >= (2, 3) else _old_aminmax
# It covers every device. `torch.autocast(enabled=False)` takes twenty times as long to enter.
without_autocast: Callable[[], Any] = torch._C._DisableAutocast


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """Return the dtype that autocast gives a matmul on this device, or None when it is off."""
    enabled = device.type != "meta" and is_autocast_enabled(device.type)
    return get_autocast_dtype(device.type) if enabled else None


def in_backward() -> bool:
    """Return whether autograd is running, which is when checkpointing recomputes a forward."""
    return backward_id() != -1


def backward_id() -> int:
    """Return a number that identifies the running backward, or -1 if there is none."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward ends, as DDP and FSDP do with theirs."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks() -> Any:
    """Return the innermost pair of autograd's saved-tensor hooks, or None."""
    if not HAS_SAVED_TENSOR_HOOKS:
        return None
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


@contextlib.contextmanager
def without_autocast_cache() -> Iterator[None]:
    """Make autocast cast a weight at each use, and keep none of the casts."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def onednn_op(name: str) -> Any | None:
    """Return one of oneDNN's quantized operators, if this build has it."""
    if _VERSION < (2, 4) or not torch.backends.mkldnn.is_available():
        return None
    return getattr(torch.ops.onednn, name, None)


def has_fast_cpu_int_mm() -> bool:
    """Return whether `torch._int_mm` calls oneDNN. Without AVX-512 VNNI it is a plain loop."""
    if not HAS_CPU_INT_MM or not torch.backends.mkldnn.is_available():
        return False
    if hasattr(torch.cpu, "get_capabilities"):
        return bool(torch.cpu.get_capabilities().get("avx512_vnni"))
    return getattr(torch.cpu, "_is_vnni_supported", bool)()


def onednn_beats_mkl() -> bool:
    """Return whether oneDNN has the faster fp32 matmul: MKL leaves AVX-512 unused on AMD's CPUs."""
    return bool(torch.backends.mkldnn.enabled) and _is_amd_with_avx512()


@functools.cache
def _is_amd_with_avx512() -> bool:
    if not hasattr(torch.cpu, "get_capabilities") or not torch.backends.mkldnn.is_available():
        return False
    wide = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkl.is_available()
    return wide and "AMD" in str(torch.cpu.get_capabilities().get("cpu_name"))


@contextlib.contextmanager
def cpu_kernels_replaced(kernels: Mapping[str, Callable[..., Tensor]]) -> Iterator[None]:
    """Replace the CPU kernels of aten operators. Each new one gets the original as an argument."""

    def replacement(name: str) -> Callable[..., Tensor]:
        original = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
        keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
        return functools.partial(kernels[name], functools.partial(original, keys))

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That a kernel is being overridden.
            for name in kernels:
                library.impl(name, replacement(name), "CPU")
        yield


def turn_off_encoder_fast_path() -> None:
    """Disable the path that bypasses an encoder layer's linears in eval, and alters its padding."""
    if _VERSION >= (2, 3):
        torch.backends.mha.set_fastpath_enabled(False)


def has_native_cpu(dtype: str) -> bool:
    """Return whether this CPU has instructions for `dtype`, which is `bf16` or `fp16`."""
    supported = getattr(torch.ops.mkldnn, f"_is_mkldnn_{dtype}_supported", bool)
    return torch.backends.mkldnn.is_available() and supported()


def num_compilations() -> int:
    """Count what this process has compiled, so that a timer can tell which steps included that."""
    dynamo = sys.modules.get("torch._dynamo.utils")
    graphs = dynamo.counters["stats"]["unique_graphs"] if dynamo else 0
    return len(COMPILED_KERNELS) + len(COMPILE_FAILURES) + graphs


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep cuDNN's attention away from inputs whose length changes.

    On Hopper and Blackwell torch tries it first, and it builds a plan for each new shape, which
    can take longer than a training step. torch's other attention kernels have no plans. Unlike
    `sdpa_kernel`, this leaves them as the user set them.
    """
    enabled = HAS_CUDNN_ATTENTION and torch.backends.cuda.cudnn_sdp_enabled()
    if enabled:
        torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if enabled:
            torch.backends.cuda.enable_cudnn_sdp(True)


def without_cudnn_attention_in_backward() -> None:
    """Disable cuDNN's attention until the running backward ends."""
    stack = contextlib.ExitStack()
    stack.enter_context(without_cudnn_attention())
    after_backward(stack.close)
