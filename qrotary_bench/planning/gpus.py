"""The table of GPUs, finding one by name, and the bound on its speed."""

import difflib
import re
import statistics
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from qrotary_bench.backends.packed import Shape
from qrotary_bench.errors import InputError
from qrotary_bench.rotary.schedule import Schedule
from qrotary_bench.training.settings import StepSettings

# The cards' usable memory, compute capability, bandwidth and peak rates.
#
# Memory is the total that CUDA reports on Linux with default settings, before a context is made.
# NVIDIA does not publish it, so it is the lower common value in public logs, rounded down to 0.1
# GiB. ECC is on for data-centre cards and off for workstation cards: a host that turns it on leaves
# an RTX A6000 with 44.4 GiB.
#
# Rates are dense (no sparsity) at the boost clock, and floats accumulate in fp32, which halves
# fp16, bf16 and fp8 on GeForce cards. They are peaks, which training does not sustain. Rates and
# bandwidth are NVIDIA's, taken from public quotations of its data sheets and of its whitepapers on
# GA102, Ada, Hopper, RTX Blackwell and RTX PRO Blackwell. Where NVIDIA's documents disagree, the T4
# has its product brief's 320 GB/s (not 300), and the B200 its data sheet's 7.7 TB/s (not 8).
#
# These figures are derived instead:
#
# - RTX 3060 and 4060 Ti, which no whitepaper covers: fp32 and bandwidth are from TechPowerUp's
# database, and the tensor rates are fp32 times the ratios of the RTX 3090 and 4090. - RTX 4080
# (fp16, bf16, fp8) and 5080 (int8, fp4): fp32 times the ratios of the RTX 4090 and 5090. - RTX
# A5000: its data sheet gives one sparse tensor rate and no precision. It is read as fp16, which is
# what the same line means for the RTX A6000. - V100 PCIe 32GB and RTX PRO 6000 WS (Workstation
# Edition): the memory is that of other editions.
#
# The V100 needs torch's build for CUDA 12.6. From torch 2.11 on, the one on PyPI has no kernels for
# a card below compute capability 7.5.


class Card(NamedTuple):
    """Bandwidth is in bytes a second, and rates are in operations a second.

    `rates["fp32"]` is for the plain CUDA cores, without TF32. The others are for the tensor
    cores, and a precision that those lack has no key.
    """

    name: str
    memory_bytes: int
    capability: tuple[int, int]
    bandwidth: float
    rates: Mapping[str, float]


def _card(
    name: str, gib: float, capability: tuple[int, int], gb_per_s: float, *tera: float
) -> Card:
    # Each generation adds precisions in this order, so an older card's row is only shorter.
    precisions = ("fp32", "fp16", "int8", "bf16", "fp8", "fp4")
    rates = {precision: rate * 1e12 for precision, rate in zip(precisions, tera, strict=False)}
    return Card(name, int(gib * 2**30), capability, gb_per_s * 1e9, rates)


# fmt: off
CARDS: tuple[Card, ...] = (
    #                           GiB            GB/s   fp32    fp16    int8    bf16     fp8     fp4
    _card("RTX 3060 12GB",     11.6,  (8, 6),   360,  12.7,   25.5,  101.9,   25.5),
    _card("T4",                14.5,  (7, 5),   320,   8.1,     65,    130),
    _card("RTX 5080",          15.4, (12, 0),   960,  56.3,  112.6,  450.2,  112.6,  225.1,  900.4),
    _card("RTX 4060 Ti 16GB",  15.5,  (8, 9),   288,  22.1,   44.1,  176.5,   44.1,   88.2),
    _card("RTX 4080",          15.5,  (8, 9), 716.8,  48.7,   97.5,  389.9,   97.5,  194.9),
    _card("V100 PCIe 16GB",    15.7,  (7, 0),   900,    14,    112),
    _card("V100 SXM 16GB",     15.7,  (7, 0),   900,  15.7,    125),
    _card("L4",                21.9,  (8, 9),   300,  30.3,    121,    242,    121,    242),
    _card("A10G",              21.9,  (8, 6),   600,    35,     70,    140,     70),
    _card("A10",               21.9,  (8, 6),   600,  31.2,    125,    250,    125),
    _card("RTX 3090",          23.5,  (8, 6),   936,  35.6,     71,    284,     71),
    _card("RTX A5000",         23.5,  (8, 6),   768,  27.8,  111.1,  222.2,  111.1),
    _card("RTX 4090",          23.5,  (8, 9),  1008,  82.6,  165.2,  660.6,  165.2,  330.3),
    _card("RTX 5090",          31.3, (12, 0),  1792, 104.8,  209.5,    838,  209.5,    419,   1676),
    _card("V100 PCIe 32GB",    31.7,  (7, 0),   900,    14,    112),
    _card("V100 SXM 32GB",     31.7,  (7, 0),   900,  15.7,    125),
    _card("A100 PCIe 40GB",    39.3,  (8, 0),  1555,  19.5,    312,    624,    312),
    _card("A100 SXM 40GB",     39.3,  (8, 0),  1555,  19.5,    312,    624,    312),
    _card("A40",               44.3,  (8, 6),   696,  37.4,  149.7,  299.3,  149.7),
    _card("L40S",              44.3,  (8, 9),   864,  91.6,    362,    733,    362,    733),
    _card("RTX A6000",         47.4,  (8, 6),   768,  38.7,  154.8,  309.7,  154.8),
    _card("RTX 6000 Ada",      47.4,  (8, 9),   960,  91.1,  364.2,  728.5,  364.2,  728.5),
    _card("H100 SXM",          79.0,  (9, 0),  3350,  66.9,  989.4, 1978.9,  989.4, 1978.9),
    _card("H100 PCIe",         79.1,  (9, 0),  2000,  51.2,    756,   1513,    756,   1513),
    _card("A100 PCIe 80GB",    79.1,  (8, 0),  1935,  19.5,    312,    624,    312),
    _card("A100 SXM 80GB",     79.1,  (8, 0),  2039,  19.5,    312,    624,    312),
    _card("RTX PRO 6000 WS",   94.9, (12, 0),  1792,   126,  503.8, 1007.6,  503.8, 1007.6, 2015.2),
    _card("H200 SXM",         139.7,  (9, 0),  4800,  66.9,  989.4, 1978.9,  989.4, 1978.9),
    _card("B200 SXM",         178.3, (10, 0),  7700,    75,   2250,   4500,   2250,   4500,   9000),
)
# fmt: on


# Finding a card by its name, as people type it or as the driver prints it.
#
# Every part of the text must be true of the card. A part that is left over, such as `Ti`, `Laptop`
# or `NVL`, names another card, and the figures of a near one would be wrong for it.

# The sizes that cards are sold as, in GB. A card's is the first that holds its usable memory.
_SOLD_SIZES = (12, 16, 24, 32, 40, 48, 80, 96, 141, 180)
# By the major compute capability. Another socket is another card: the V100 SXM3 is faster.
_SOCKETS = {7: "sxm2", 8: "sxm4", 9: "sxm5", 10: "sxm6"}
_OTHER_WORDS = {
    "B200 SXM": ("192gb", "192g"),  # As it was announced, and as some clouds list it.
    "H100 SXM": ("hbm3",),
    "RTX 6000 Ada": ("generation",),
    "RTX PRO 6000 WS": ("blackwell", "workstation", "edition", "ws"),
}
_REMEDY = "Any other card can be planned for with --device cuda --memory SIZE."


def find_card(text: str) -> Card:
    """The card of that name. An open form factor means SXM, and an open size is refused."""
    typed = _squeeze(re.sub(r"(?i)^\s*(\d+ ?gi?b)[\s_-]+(.+)", r"\2 \1", text))  # 80GB A100
    matches = [(card, match) for card in CARDS if (match := re.fullmatch(_pattern(card), typed))]
    if not matches:
        raise InputError(f"Unknown card {text!r}. The nearest: {_listed(_nearest(typed))}")
    # The table's name has a size only if the card is sold in several, listed here or not.
    cards = [card for card, match in matches if match["size"] or not card.name.endswith("GB")]
    if not cards:
        choices = _listed([card for card, _ in matches])
        raise InputError(f"The card {text!r} is sold in several memory sizes. We know: {choices}")
    return next((card for card in cards if "SXM" in card.name), cards[0])


def _squeeze(text: str) -> str:
    """In lower case, without separators or leading brands."""
    return re.sub(r"^(nvidia|geforce|tesla|rtx)+", "", re.sub(r"[\s_-]", "", text.lower()))


def _model(card: Card) -> str:
    """The part of the name that cannot be left out."""
    return _squeeze(re.sub(r" (SXM|PCIe|WS|\d+GB)", "", card.name))


def _pattern(card: Card) -> str:
    """The model, and then anything that is true of the card, in any order."""
    size = next(size for size in _SOLD_SIZES if size * 2**30 >= card.memory_bytes)
    forms = ("sxm", _SOCKETS[card.capability[0]]) if "SXM" in card.name else ("pcie",)
    words = "|".join((*forms, *_OTHER_WORDS.get(card.name, ())))
    return f"{_model(card)}(?:(?P<size>{size})(?:gib|gb|g)?|{words})*"


def _nearest(typed: str) -> list[Card]:
    def likeness(card: Card) -> tuple[int, float]:
        # A model that is spelled out comes first, however much else was typed around it.
        model = _model(card)
        ratio = difflib.SequenceMatcher(None, typed, _squeeze(card.name)).ratio()
        return len(model) if model in typed else 0, ratio

    return sorted(CARDS, key=likeness, reverse=True)[:4]


def _listed(cards: list[Card]) -> str:
    return f"{', '.join(card.name for card in cards)}. {_REMEDY}"


# The most tokens a second that a card's peak rates allow. No run reaches it.

BOUND = "a bound from the card's peak rates, not a measurement"
_ROUTED = ("num_experts_per_tok", "num_experts_per_token", "moe_topk", "top_k_experts")


class Products(NamedTuple):
    """How many a step makes with each matrix, on average, by how the matrix is held then."""

    forward: float  # Frozen.
    backward: float  # Frozen.
    dense: float

    @classmethod
    def of(cls, active: float, reached: float, checkpointing: bool) -> "Products":
        """From the shares of the blocks that are active, and that backward goes through."""
        above = reached - active
        return cls(1 - active + above * checkpointing, above, active * (3 + checkpointing))

    @classmethod
    def rotating(cls, schedule: Schedule, checkpointing: bool) -> "Products":
        if not schedule.settings.mode.rotates:
            return cls.of(0, 1, checkpointing)
        sizes, sets = schedule.sizes, [position.active for position in schedule.positions()]
        active = statistics.fmean(sum(sizes[block] for block in each) for each in sets)
        reached = statistics.fmean(sum(sizes[min(each) :]) for each in sets)
        reached = sum(sizes) if schedule.settings.adapter_rank else reached
        return cls.of(active / sum(sizes), reached / sum(sizes), checkpointing)


# The blocks' matrices that are held alike: how many weights a token meets, the bytes of each, and
# the arithmetic of forward and of backward, unless that is the compute dtype's.
Matrices = tuple[float, float, tuple[str, ...]]


def weights_met(tensors: Iterable[list[Shape]], config: Any) -> float:
    """Of a tensor's several matrices, which are experts, a token meets only a few."""
    counts = (getattr(config.get_text_config(), name, None) for name in _ROUTED)
    routed = next((count for count in counts if isinstance(count, int)), 1)
    return sum(parts[0][0] * parts[0][1] * min(routed, len(parts)) for parts in tensors)


def speed_bound(
    card: Card, settings: StepSettings, products: Products, groups: Iterable[Matrices]
) -> float | None:
    """A product takes at least its arithmetic, and at least one read of its matrix.

    The rest of a step is taken to be free: attention, the head, decoding and the optimizer.
    """
    tokens, usual = settings.batch_size * settings.seq_len, card.rates[str(settings.compute_dtype)]

    def seconds(nbytes: float, unit: str = "") -> float:
        return max(2 * tokens / card.rates.get(unit, usual), nbytes / card.bandwidth)

    total = 0.0
    for weights, nbytes, units in groups:
        forward, backward = (seconds(nbytes, unit) for unit in (*units, "", "")[:2])
        frozen = products.forward * forward + products.backward * backward
        total += weights * (frozen + products.dense * seconds(2))
    return tokens / total if total else None
