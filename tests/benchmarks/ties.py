"""How often the verdict on speed is right. Usage: ties.py [TRIALS [OPTION=VALUE...]]

Each comparison has one plug-in twice, and then the same with 15% added to every step.
The options are those of `compare`, on `tiny` by default.
"""

import sys
import tempfile
from pathlib import Path

import qrotary_bench as qr
from qrotary_bench.reports.report import summary_rows

SLOWER = """
import time
from qrotary_bench.machine.devices import timed
from qrotary_bench.training.loop import TrainingStep

original = TrainingStep.take

def take(step, batches):
    loss, seconds = timed(step.device, lambda: original(step, batches))
    end = time.perf_counter() + 0.15 * seconds
    while time.perf_counter() < end:
        pass
    return loss

class Same:
    def pack(self, weight):
        return (weight.clone(),)

    def unpack(self, packed, shape, dtype):
        return packed[0].to(dtype)

class Slower(Same):
    def __init__(self):
        TrainingStep.take = take
"""


def install(site):
    (site / "slower-1.dist-info").mkdir()
    (site / "slower-1.dist-info/METADATA").write_text("Name: slower\nVersion: 1\n")
    points = "[qrotary_bench.backends]\nsame = slower:Same\nslower = slower:Slower\n"
    (site / "slower-1.dist-info/entry_points.txt").write_text(points)
    (site / "slower.py").write_text(SLOWER)
    sys.path.insert(0, str(site))


def trial(out, options):
    report = qr.compare(backends="same,same,slower", no_reference=True, out=out, **options)
    first, *others = summary_rows(report)
    twice, slower = (row.speed_over(first) for row in others)
    print(
        "twice {:.2f} ({:.2f} to {:.2f}), slower {:.2f} ({:.2f} to {:.2f})".format(*twice, *slower)
    )
    return twice.covers(1), slower.high < 1


def main(trials=10, *pairs):
    options = {"model": "tiny", "adapter_rank": 0, **dict(pair.split("=", 1) for pair in pairs)}
    with tempfile.TemporaryDirectory() as folder:
        install(Path(folder))
        results = [trial(Path(folder) / str(number), options) for number in range(int(trials))]
    ties, caught = map(sum, zip(*results, strict=True))
    print(f"Of {trials}: the same backend tied in {ties}, and the slower one lost in {caught}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
