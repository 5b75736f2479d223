"""Every Triton kernel compiles for the GPUs that people use, and fits on them."""

import itertools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import qrotary_bench

# Compute capability -> KiB of shared memory that one block may ask for.
SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}


def defined_kernels():
    for path in (Path(qrotary_bench.__file__).parent / "kernels/gpu").glob("*.py"):
        for name in re.findall(r"@Kernel\ndef (\w+)", path.read_text()):
            yield f"qrotary_bench.kernels.gpu.{path.stem}.{name}"


def compiled(*arguments):
    pytest.importorskip("triton", "3.6")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_for_gpus.py")
    command = [sys.executable, script, *map(str, arguments)]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    return [json.loads(line) for line in lines]


def test_every_kernel_compiles_with_no_spill_and_within_shared_memory():
    builds = compiled(*SHARED_KIB)
    assert {(build["kernel"], build["capability"]) for build in builds} == set(
        itertools.product(defined_kernels(), SHARED_KIB)
    )
    for build in builds:
        assert build["spilled"] == 0, build
        assert build["shared"] <= SHARED_KIB[build["capability"]] * 1024, build
        assert build["registers"] * build["threads"] <= 2**16, build
        assert build["grid"][0] < 2**31 and max(build["grid"][1:], default=0) < 2**16, build
        if build["columns"] % 16 == 0 and not build["kernel"].endswith(("._amax", "._rank")):
            assert build["vector_stores"], build
    index64 = {build["kernel"] for build in builds if build["index64"]}
    assert set(defined_kernels()) - index64 == {"qrotary_bench.kernels.gpu.int8._rank"}
    converting = {
        (b["kernel"].split(".")[-2], b["capability"]) for b in builds if b["fp8_conversions"]
    }
    encoding = itertools.product(("fp8", "micro"), (90, 100))
    assert converting == {*encoding, *itertools.product(["low_rank"], (89, 90, 100))}


def test_an_fp8_cast_takes_at_most_14_instructions_a_value_on_hopper():
    """To keep up with its memory, an H200 can issue about 23, and half of them on integers."""
    builds = compiled("--fp8-casts", 90)
    assert [build["columns"] for build in builds] == sorted([2048, 4096, 5632, 14336] * 3)
    for build, fp8 in zip(builds, itertools.cycle(["e4m3", "e4m3", "e5m2"])):
        assert 2 < build["instructions_per_value"] <= 14, build
        # To nearest even, saturating, and straight from fp32.
        assert build["fp8_conversions"] == [f"cvt.rn.satfinite.{fp8}x2.f32"], build
