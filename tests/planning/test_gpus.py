"""The table of GPUs, and looking one up by name."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qrotary_bench.errors import InputError
from qrotary_bench.planning.gpus import GPUS, find_gpu

every_gpu = pytest.mark.parametrize("gpu", GPUS, ids=lambda gpu: gpu.name)

SPELLINGS = {
    "RTX 4090": ["4090", "rtx-4090", "rtx4090", "NVIDIA GeForce RTX 4090", " RTX 4090 24GB\n"],
    "RTX 3060 12GB": ["3060 12g", "12GB RTX 3060"],
    "RTX 4060 Ti 16GB": ["4060ti-16gb"],
    "T4": ["Tesla T4", "nvidia-tesla-t4", "T4 16 GiB"],
    "V100 SXM 16GB": ["Tesla V100-SXM2-16GB", "v100 16gb"],
    "V100 PCIe 32GB": ["Tesla V100-PCIE-32GB"],
    "A10": ["NVIDIA A10", "a10 24g", "A10 PCIe"],
    "A10G": ["NVIDIA A10G", "a10g 24gb"],
    "A100 SXM 40GB": ["a100-40", "a100sxm40gb", "NVIDIA A100-SXM4-40GB"],
    "A100 PCIe 40GB": ["NVIDIA A100-PCIE-40GB"],
    "A100 SXM 80GB": ["A100 80GB", "a100-80g", "A100_80GB", "NVIDIA A100-SXM4-80GB"],
    "A100 PCIe 80GB": ["NVIDIA A100 80GB PCIe"],
    "RTX A6000": ["a6000", "NVIDIA RTX A6000 48GB"],
    "RTX 6000 Ada": ["6000ada", "NVIDIA RTX 6000 Ada Generation"],
    "H100 SXM": ["H100", "h100sxm", "H100 SXM5 80GB", "NVIDIA H100 80GB HBM3"],
    "H100 PCIe": ["NVIDIA H100 PCIe", "h100-80gb-pcie"],
    "RTX PRO 6000 WS": [
        "rtx pro 6000 96GB",
        "NVIDIA RTX PRO 6000 Blackwell Workstation Edition",
    ],
    "H200 SXM": ["NVIDIA H200", "H200 141GB"],
    "B200 SXM": ["NVIDIA B200", "b200 180gb"],
}


def suggestions(text):
    """Return the GPUs that the error for `text` lists, after checking its value and remedy."""
    with pytest.raises(InputError, match="--device cuda --memory SIZE") as caught:
        find_gpu(text)
    _, quoted, rest = str(caught.value).partition(repr(text))
    assert quoted
    names = "|".join(re.escape(gpu.name) for gpu in GPUS)
    return re.findall(rf"\b(?:{names})\b", rest)


@pytest.mark.parametrize(
    ("text", "name"), [(text, name) for name, texts in SPELLINGS.items() for text in texts]
)
def test_a_name_is_matched_as_typed(text, name):
    assert find_gpu(text).name == name


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.randoms(use_true_random=True))
def test_every_gpu_is_found_in_any_case_and_with_any_separators(rng):
    for gpu in GPUS:
        words = [*rng.choice([[], ["NVIDIA"]]), *gpu.name.split()]
        text = "".join(word + rng.choice(["", " ", "  ", "-", "_"]) for word in words)
        assert find_gpu("".join(rng.choice([c.lower(), c.upper()]) for c in text)) is gpu


@pytest.mark.parametrize(
    ("text", "choices"),
    [
        ("A100", "A100 PCIe 40GB, A100 SXM 40GB, A100 PCIe 80GB, A100 SXM 80GB"),
        ("A100 SXM4", "A100 SXM 40GB, A100 SXM 80GB"),
        ("V100", "V100 PCIe 16GB, V100 SXM 16GB, V100 PCIe 32GB, V100 SXM 32GB"),
        # Both are also sold with 8 GB, under the same name from the driver.
        ("NVIDIA GeForce RTX 3060", "RTX 3060 12GB"),
        ("4060 Ti", "RTX 4060 Ti 16GB"),
    ],
)
def test_a_missing_memory_size_is_refused_with_the_choices(text, choices):
    assert suggestions(text) == choices.split(", ")
    with pytest.raises(InputError, match="memory size"):
        find_gpu(text)


@pytest.mark.parametrize(
    ("text", "near"),
    [
        ("3090 Ti", "RTX 3090"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "RTX 4090"),
        ("4090 D", "RTX 4090"),
        ("4090 48GB", "RTX 4090"),
        ("2x4090", "RTX 4090"),
        ("4090x2", "RTX 4090"),
        ("4009", "RTX 4090"),
        ("4080 Super", "RTX 4080"),
        ("3060 8GB", "RTX 3060 12GB"),
        ("4060 16GB", "RTX 4060 Ti 16GB"),
        ("A100 48GB", "A100 SXM 40GB"),
        ("A100 40GB 80GB", "A100 SXM 80GB"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "A100 SXM 40GB"),
        ("A10 80GB", "A10"),
        ("A4000", "A40"),
        ("T400", "T4"),
        ("L40", "L40S"),
        ("Tesla V100S-PCIE-32GB", "V100 PCIe 32GB"),
        ("Tesla V100-SXM3-32GB", "V100 SXM 32GB"),
        ("H100 NVL", "H100 SXM"),
        ("H100 SXM PCIe", "H100 PCIe"),
        ("H200 NVL", "H200 SXM"),
        ("H200 PCIe", "H200 SXM"),
        ("GH200", "H200 SXM"),
        ("GB200", "B200 SXM"),
        ("RTX 6000", "RTX 6000 Ada"),
        ("RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000 WS"),
        ("RTX PRO 6000 Blackwell Max-Q Workstation Edition", "RTX PRO 6000 WS"),
    ],
)
def test_another_gpu_is_refused_with_the_nearest(text, near):
    assert near in suggestions(text)
    with pytest.raises(InputError, match=r"(?i)unknown"):
        find_gpu(text)


@pytest.mark.parametrize("text", ["", " ", "NVIDIA", "80GB", "(", "MI300X"])
def test_text_that_names_no_gpu_is_refused(text):
    with pytest.raises(InputError, match=rf"(?i)unknown.*{re.escape(repr(text))}"):
        find_gpu(text)


def test_the_table_is_ordered_by_memory():
    sizes = [gpu.memory_bytes for gpu in GPUS]
    assert sizes == sorted(sizes)


@every_gpu
def test_the_precisions_are_those_of_the_capability(gpu):
    since = {"fp32": 0, "fp16": 70, "int8": 75, "bf16": 80, "fp8": 89, "fp4": 100}
    major, minor = gpu.capability
    assert set(gpu.peak_flops) == {
        key for key, first in since.items() if 10 * major + minor >= first
    }


@every_gpu
def test_the_peak_flops_keep_the_ratios_of_the_architecture(gpu):
    """A figure with sparsity, or with fp16 accumulation, would be twice too high."""
    geforce = gpu.name.startswith(("RTX 30", "RTX 40", "RTX 50"))
    over_fp32 = {(7, 0): 8, (7, 5): 8, (8, 0): 16, (9, 0): 14.8, (10, 0): 30}
    halved = geforce or gpu.name == "A10G"
    expected = over_fp32.get(gpu.capability, 2 if halved else 4)
    assert gpu.peak_flops["fp16"] / gpu.peak_flops["fp32"] == pytest.approx(expected, rel=0.02)
    over_fp16 = {"bf16": 1, "fp8": 2, "int8": 4 if geforce else 2, "fp4": 8 if geforce else 4}
    for key in over_fp16.keys() & gpu.peak_flops.keys():
        assert gpu.peak_flops[key] / gpu.peak_flops["fp16"] == pytest.approx(
            over_fp16[key], rel=0.02
        )


@pytest.mark.parametrize(
    ("text", "cores", "mhz"),
    [
        ("T4", 2560, 1590),
        ("3060 12GB", 3584, 1777),
        ("3090", 10496, 1695),
        ("4060 Ti 16GB", 4352, 2535),
        ("4090", 16384, 2520),
        ("5090", 21760, 2407),
        ("A100 80GB", 6912, 1410),
        ("H100", 16896, 1980),
    ],
)
def test_fp32_is_two_operations_per_core_per_cycle(text, cores, mhz):
    assert find_gpu(text).peak_flops["fp32"] == pytest.approx(2 * cores * mhz * 1e6, rel=0.01)


@pytest.mark.parametrize(
    ("text", "reported_gib"),
    [("T4", 14.56), ("4090", 23.51), ("L40S", 44.39), ("H200", 139.72), ("B200", 178.35)],
)
def test_memory_is_just_under_what_torch_reports(text, reported_gib):
    assert reported_gib - 0.1 < find_gpu(text).memory_bytes / 2**30 <= reported_gib


def test_a_recorded_run_is_within_the_limits_of_its_gpu():
    runs = Path(__file__).parents[1] / "reports/recorded/h200/runs"
    run = json.loads(next(runs.glob("*-full-*.json")).read_text())
    gpu = find_gpu(run["hardware"]["gpu"])
    assert run["metrics"]["peak_reserved_bytes"] < gpu.memory_bytes
    flops = 6 * run["model"]["parameters"] * run["metrics"]["tokens_per_s"]
    assert 0.1 < flops / gpu.peak_flops["bf16"] < 1


def test_finding_a_gpu_does_not_import_torch():
    code = "import sys, qrotary_bench.planning.gpus; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
