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


def test_every_kernel_compiles_with_no_spill_and_within_shared_memory():
    pytest.importorskip("triton", "3.6")
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [
        sys.executable,
        Path(__file__).with_name("compile_for_gpus.py"),
        *map(str, SHARED_KIB),
    ]
    lines = subprocess.check_output(command, env=environment, text=True).splitlines()
    builds = [json.loads(line) for line in lines]
    assert {(build["kernel"], build["capability"]) for build in builds} == set(
        itertools.product(defined_kernels(), SHARED_KIB)
    )
    for build in builds:
        assert build["spilled"] == 0, build
        assert build["shared"] <= SHARED_KIB[build["capability"]] * 1024, build
        assert build["registers"] * build["threads"] <= 2**16, build
        assert build["grid"][0] < 2**31 and max(build["grid"][1:], default=0) < 2**16, build
        if build["columns"] % 16 == 0 and ".amax." not in build["kernel"]:
            assert build["vector_stores"], build
    wide = {build["kernel"] for build in builds if build["wide"]}
    assert set(defined_kernels()) - wide == {"qrotary_bench.kernels.gpu.amax._rank"}
