"""Whether a library or a GPU is there to be used. Each answer is a reason with its remedy."""

import functools
import importlib
import logging

import torch

from qrotary_bench.errors import one_line

_REMEDIES = {
    "triton": "It comes with CUDA builds of torch. Otherwise run: pip install triton",
    "qrotary_bench": "Use the Triton that comes with your torch.",
    "msamp": "Run it in MS-AMP's container, or give --python msamp-fp8=PATH.",
    "transformer_engine": 'Run: pip install --no-build-isolation "transformer_engine[pytorch]"',
}


@functools.cache
def import_problem(module: str) -> str | None:
    package = module.partition(".")[0]
    remedy = _REMEDIES.get(package, f"Run: pip install {package}")
    logger = logging.getLogger(package)
    level = logger.level
    logger.setLevel(logging.ERROR)  # bitsandbytes and torchao warn of extras that we do not use.
    try:
        importlib.import_module(module)
    except Exception as error:  # A Transformer Engine without its binaries raises RuntimeError.
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            return f"{package} is not installed. {remedy}"
        return f"{package} failed to import ({one_line(error)}). {remedy}"
    finally:
        logger.setLevel(level)
    return None


@functools.cache
def gpu_problem(device: torch.device, capability: tuple[int, int] = (0, 0)) -> str | None:
    remedy = "Use such a GPU, or engine auto for the same format here."
    need = "an NVIDIA GPU"
    if any(capability):
        need += " of compute capability {}.{} or more".format(*capability)
    if device.type != "cuda" or not torch.cuda.is_available():
        return f"it needs {need}. {remedy}"
    # ROCm reports a gfx number as the capability, and that says nothing about FP8.
    lacks_fp8 = bool(torch.version.hip) and capability >= (8, 9)
    if lacks_fp8 or torch.cuda.get_device_capability(device) < capability:
        return f"it needs {need}, not {torch.cuda.get_device_name(device)}. {remedy}"
    return None
