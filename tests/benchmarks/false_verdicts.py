"""How often training noise is called a difference. Usage: false_verdicts.py [N [OPTION=VALUE...]]

Each comparison has its own seed, and two configurations that differ only by rounding: dense, and a
format with exact master weights. The options are those of `compare`, on `tiny` by default. A Hub
model must be in the cache.
"""

import collections
import itertools
import os
import sys
import tempfile
from pathlib import Path

import qrotary_bench as qr

FORMATS = ("fp16", "bf16", "bnb-blockwise")
LEARNING_RATES = "2e-4,2e-3,1e-2,3e-2"


def outcome(backend, seed, lr, options):
    with tempfile.TemporaryDirectory() as out:
        report = qr.compare(backends=backend, seeds=seed, lr=lr, timing_runs=1, out=out, **options)
    row = report.summary.iloc[1]
    if set(report.summary["status"]) != {"ok"}:
        return "failed"
    gap = "{loss_delta:+.5f} ({loss_delta_low:+.5f} to {loss_delta_high:+.5f})".format(**row)
    print(f"{backend} at {lr}, seed {seed}: {gap} {row['loss_outcome']}", flush=True)
    return row["loss_outcome"]


def main(count=48, *pairs):
    options = {"model": "tiny", "lr": LEARNING_RATES, "adapter_rank": 0, "clip": 0}
    options.update(pair.split("=", 1) for pair in pairs)
    cases = itertools.cycle(itertools.product(FORMATS, options.pop("lr").split(",")))
    seen = collections.defaultdict(collections.Counter)
    for seed, (backend, lr) in zip(range(int(count)), cases, strict=False):
        seen[lr][outcome(backend, seed, lr, options)] += 1
    for lr, counts in seen.items():
        print(f"At {lr}: {dict(counts)}")
    total = sum(seen.values(), collections.Counter())
    false, finished = total["better"] + total["worse"], total.total() - total["failed"]
    print(f"{false} of {finished} were called better or worse.")
    return false > 0.1 * finished


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # As in a worker, before the forks' server imports anything.
    sys.path.append(str(Path(__file__).parents[1]))
    from forked import ForkedWorker

    from qrotary_bench.bench import launcher

    launcher.start_worker = lambda python, *rest: ForkedWorker(*rest)
    sys.exit(main(*sys.argv[1:]))
