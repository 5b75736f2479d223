"""A table of GPUs, lookup by name, and an upper bound on the training speed of each.

Memory is the total that CUDA reports on Linux with default settings, before a context is made.
NVIDIA does not publish it, so it is the lower common value in public logs, rounded down to 0.1
GiB. ECC is on for data-centre GPUs and off for workstation GPUs: a host that turns it on leaves
an RTX A6000 with 44.4 GiB.

FLOPS are dense (no sparsity) at the boost clock, and floats accumulate in fp32, which halves
fp16, bf16 and fp8 on GeForce GPUs. They are peaks, which training does not sustain. FLOPS and
bandwidth are NVIDIA's, taken from public quotations of its data sheets and of its whitepapers on
GA102, Ada, Hopper, RTX Blackwell and RTX PRO Blackwell. Where NVIDIA's documents disagree, the T4
has its product brief's 320 GB/s (not 300), and the B200 its data sheet's 7.7 TB/s (not 8).

These figures are derived instead:

- RTX 3060 and 4060 Ti, which no whitepaper covers: fp32 and bandwidth are from TechPowerUp's
  database, and the tensor cores' FLOPS are fp32 times the ratios of the RTX 3090 and 4090.
- RTX 4080 (fp16, bf16, fp8) and 5080 (int8, fp4): fp32 times the ratios of the RTX 4090 and 5090.
- RTX A5000: its data sheet gives one sparse tensor figure and no precision. It is read as fp16,
  which is what the same line means for the RTX A6000.
- V100 PCIe 32GB and RTX PRO 6000 WS (Workstation Edition): the memory is that of other editions.

The V100 needs torch's build for CUDA 12.6. From torch 2.11 on, the one on PyPI has no kernels for
a GPU below compute capability 7.5.
"""

import difflib
import re
import statistics
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from qrotary_bench.errors import InputError
from qrotary_bench.rotary.schedule import Schedule
from qrotary_bench.training.settings import StepSettings

SPEED_BOUND_NOTE = "an upper bound from the GPU's peak FLOPS and bandwidth, not a measurement"
# The sizes that GPUs are sold as, in GB. A GPU's is the first that holds its usable memory.
_NOMINAL_SIZES = (12, 16, 24, 32, 40, 48, 80, 96, 141, 180)
# By the major compute capability. Another socket is another GPU: the V100 SXM3 is faster.
_SOCKETS = {7: "sxm2", 8: "sxm4", 9: "sxm5", 10: "sxm6"}
_OPTIONAL_WORDS = {
    "B200 SXM": ("192gb", "192g"),  # As it was announced, and as some clouds list it.
    "H100 SXM": ("hbm3",),
    "RTX 6000 Ada": ("generation",),
    "RTX PRO 6000 WS": ("blackwell", "workstation", "edition", "ws"),
}
_TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts")


class Gpu(NamedTuple):
    name: str
    memory_bytes: int
    capability: tuple[int, int]
    bandwidth: float  # Bytes per second.
    # Operations per second, by precision. fp32 is for the plain CUDA cores, without TF32. The
    # others are for the tensor cores, and a precision that those lack has no key.
    peak_flops: Mapping[str, float]


def _gpu(
    name: str, gib: float, capability: tuple[int, int], gb_per_s: float, *tflops: float
) -> Gpu:
    # Each generation adds precisions in this order, so an older GPU's row is only shorter.
    precisions = ("fp32", "fp16", "int8", "bf16", "fp8", "fp4")
    flops = {precision: peak * 1e12 for precision, peak in zip(precisions, tflops, strict=False)}
    return Gpu(name, int(gib * 2**30), capability, gb_per_s * 1e9, flops)


# fmt: off
GPUS: tuple[Gpu, ...] = (
    #                          GiB            GB/s   fp32    fp16    int8    bf16     fp8     fp4
    _gpu("RTX 3060 12GB",     11.6,  (8, 6),   360,  12.7,   25.5,  101.9,   25.5),
    _gpu("T4",                14.5,  (7, 5),   320,   8.1,     65,    130),
    _gpu("RTX 5080",          15.4, (12, 0),   960,  56.3,  112.6,  450.2,  112.6,  225.1,  900.4),
    _gpu("RTX 4060 Ti 16GB",  15.5,  (8, 9),   288,  22.1,   44.1,  176.5,   44.1,   88.2),
    _gpu("RTX 4080",          15.5,  (8, 9), 716.8,  48.7,   97.5,  389.9,   97.5,  194.9),
    _gpu("V100 PCIe 16GB",    15.7,  (7, 0),   900,    14,    112),
    _gpu("V100 SXM 16GB",     15.7,  (7, 0),   900,  15.7,    125),
    _gpu("L4",                21.9,  (8, 9),   300,  30.3,    121,    242,    121,    242),
    _gpu("A10G",              21.9,  (8, 6),   600,    35,     70,    140,     70),
    _gpu("A10",               21.9,  (8, 6),   600,  31.2,    125,    250,    125),
    _gpu("RTX 3090",          23.5,  (8, 6),   936,  35.6,     71,    284,     71),
    _gpu("RTX A5000",         23.5,  (8, 6),   768,  27.8,  111.1,  222.2,  111.1),
    _gpu("RTX 4090",          23.5,  (8, 9),  1008,  82.6,  165.2,  660.6,  165.2,  330.3),
    _gpu("RTX 5090",          31.3, (12, 0),  1792, 104.8,  209.5,    838,  209.5,    419,   1676),
    _gpu("V100 PCIe 32GB",    31.7,  (7, 0),   900,    14,    112),
    _gpu("V100 SXM 32GB",     31.7,  (7, 0),   900,  15.7,    125),
    _gpu("A100 PCIe 40GB",    39.3,  (8, 0),  1555,  19.5,    312,    624,    312),
    _gpu("A100 SXM 40GB",     39.3,  (8, 0),  1555,  19.5,    312,    624,    312),
    _gpu("A40",               44.3,  (8, 6),   696,  37.4,  149.7,  299.3,  149.7),
    _gpu("L40S",              44.3,  (8, 9),   864,  91.6,    362,    733,    362,    733),
    _gpu("RTX A6000",         47.4,  (8, 6),   768,  38.7,  154.8,  309.7,  154.8),
    _gpu("RTX 6000 Ada",      47.4,  (8, 9),   960,  91.1,  364.2,  728.5,  364.2,  728.5),
    _gpu("H100 SXM",          79.0,  (9, 0),  3350,  66.9,  989.4, 1978.9,  989.4, 1978.9),
    _gpu("H100 PCIe",         79.1,  (9, 0),  2000,  51.2,    756,   1513,    756,   1513),
    _gpu("A100 PCIe 80GB",    79.1,  (8, 0),  1935,  19.5,    312,    624,    312),
    _gpu("A100 SXM 80GB",     79.1,  (8, 0),  2039,  19.5,    312,    624,    312),
    _gpu("RTX PRO 6000 WS",   94.9, (12, 0),  1792,   126,  503.8, 1007.6,  503.8, 1007.6, 2015.2),
    _gpu("H200 SXM",         139.7,  (9, 0),  4800,  66.9,  989.4, 1978.9,  989.4, 1978.9),
    _gpu("B200 SXM",         178.3, (10, 0),  7700,    75,   2250,   4500,   2250,   4500,   9000),
)
# fmt: on


def find_gpu(text: str) -> Gpu:
    """Look up a GPU by its name, as people type it or as the driver prints it.

    Every part of the text must be true of the GPU. A part that is left over, such as `Ti`, `Laptop`
    or `NVL`, names another GPU, for which the figures of a similar one would be wrong. No form
    factor means SXM. No memory size is an error if the GPU is sold in several.
    """
    typed = _normalize(re.sub(r"(?i)^\s*(\d+ ?gi?b)[\s_-]+(.+)", r"\2 \1", text))  # 80GB A100
    matches = [(gpu, match) for gpu in GPUS if (match := re.fullmatch(_name_pattern(gpu), typed))]
    if not matches:
        raise InputError(f"Unknown GPU {text!r}. The nearest are: {_suggest(_most_similar(typed))}")
    # The table's name has a size only if the GPU is sold in several, listed here or not.
    gpus = [gpu for gpu, match in matches if match["size"] or not gpu.name.endswith("GB")]
    if not gpus:
        choices = _suggest([gpu for gpu, _ in matches])
        raise InputError(f"The GPU {text!r} has several memory sizes. Choose from: {choices}")
    return next((gpu for gpu in gpus if "SXM" in gpu.name), gpus[0])


def _normalize(text: str) -> str:
    """Return a name in lower case, without separators or leading brands."""
    return re.sub(r"^(nvidia|geforce|tesla|rtx)+", "", re.sub(r"[\s_-]", "", text.lower()))


def _base_name(gpu: Gpu) -> str:
    """Return the part of a GPU's name that cannot be left out."""
    return _normalize(re.sub(r" (SXM|PCIe|WS|\d+GB)", "", gpu.name))


def _name_pattern(gpu: Gpu) -> str:
    """Return a regex for the base name, and then anything that is true of the GPU, in any order."""
    size = next(size for size in _NOMINAL_SIZES if size * 2**30 >= gpu.memory_bytes)
    forms = ("sxm", _SOCKETS[gpu.capability[0]]) if "SXM" in gpu.name else ("pcie",)
    words = "|".join((*forms, *_OPTIONAL_WORDS.get(gpu.name, ())))
    return f"{_base_name(gpu)}(?:(?P<size>{size})(?:gib|gb|g)?|{words})*"


def _most_similar(typed: str) -> list[Gpu]:
    def similarity(gpu: Gpu) -> tuple[int, float]:
        # A base name that is spelled out comes first, however much else was typed around it.
        base = _base_name(gpu)
        ratio = difflib.SequenceMatcher(None, typed, _normalize(gpu.name)).ratio()
        return len(base) if base in typed else 0, ratio

    return sorted(GPUS, key=similarity, reverse=True)[:4]


def _suggest(gpus: list[Gpu]) -> str:
    names = ", ".join(gpu.name for gpu in gpus)
    return f"{names}. To plan for any other GPU, give --device cuda --memory SIZE."


class MatmulCounts(NamedTuple):
    """The mean number of matmuls that a step runs with each of the blocks' matrices."""

    frozen_forward: float
    frozen_backward: float
    active: float

    @classmethod
    def from_fractions(cls, active: float, reached: float, checkpointing: bool) -> "MatmulCounts":
        """Count from the fractions of the blocks that are active, and that backward reaches."""
        backward = reached - active
        return cls(1 - active + backward * checkpointing, backward, active * (3 + checkpointing))

    @classmethod
    def from_schedule(cls, schedule: Schedule, checkpointing: bool) -> "MatmulCounts":
        if not schedule.settings.mode.rotates:
            return cls.from_fractions(0, 1, checkpointing)
        sizes, active_sets = schedule.sizes, [position.active for position in schedule.positions()]
        active = statistics.fmean(sum(sizes[block] for block in blocks) for blocks in active_sets)
        reached = statistics.fmean(sum(sizes[min(blocks) :]) for blocks in active_sets)
        reached = sum(sizes) if schedule.settings.adapter_rank else reached
        return cls.from_fractions(active / sum(sizes), reached / sum(sizes), checkpointing)


class MatrixGroup(NamedTuple):
    """The blocks' matrices that share a format."""

    weights_per_token: float
    bytes_per_weight: float
    gemm_dtypes: tuple[str, ...] = ()  # In forward and backward, if not the compute dtype.


def weights_per_token(parameters: Iterable[list[tuple[int, int]]], config: Any) -> float:
    """Count the weights that a token uses. A Parameter with several matrices holds experts."""
    counts = (getattr(config.get_text_config(), name, None) for name in _TOP_K_KEYS)
    top_k = next((count for count in counts if isinstance(count, int)), 1)
    return sum(shapes[0][0] * shapes[0][1] * min(top_k, len(shapes)) for shapes in parameters)


def speed_bound(
    gpu: Gpu, settings: StepSettings, matmuls: MatmulCounts, groups: Iterable[MatrixGroup]
) -> float | None:
    """Return a roofline bound on the tokens per second, which no run reaches.

    A matmul takes at least its arithmetic at peak FLOPS, and at least one read of its matrix. The
    rest of a step counts as free: attention, the head, dequantization and the optimizer.
    """
    tokens, flops = (
        settings.batch_size * settings.seq_len,
        gpu.peak_flops[str(settings.compute_dtype)],
    )

    def seconds_per_weight(nbytes: float, dtype: str = "") -> float:
        return max(2 * tokens / gpu.peak_flops.get(dtype, flops), nbytes / gpu.bandwidth)

    total = 0.0
    for weights, nbytes, dtypes in groups:
        forward, backward = (seconds_per_weight(nbytes, dtype) for dtype in (*dtypes, "", "")[:2])
        frozen = matmuls.frozen_forward * forward + matmuls.frozen_backward * backward
        total += weights * (frozen + matmuls.active * seconds_per_weight(2))
    return tokens / total if total else None
