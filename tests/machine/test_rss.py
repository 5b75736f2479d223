"""Work that is left out of a process's peak RSS."""

import subprocess
import sys

import pytest

SCRIPT = """
from qrotary_bench.machine.host import RssMeter
meter, fill = RssMeter(), lambda mib: b"1" * (mib * 2**20)
start = meter.peak()
fill(50)
with meter.aside():
    kept = fill(100)
    fill(200)
first = meter.peak()
fill(80)
print((first - start) / 2**20, (meter.peak() - start) / 2**20)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak")
def test_neither_the_peak_of_work_aside_nor_what_it_keeps_is_counted():
    out = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    assert [*map(float, out.stdout.split())] == pytest.approx([50, 80], abs=5)
