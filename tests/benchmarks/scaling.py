"""Time and memory with ten times the blocks, the steps or the data. Usage: scaling.py"""

import random
import tempfile
import time
from pathlib import Path

import pandas as pd

import qrotary_bench as qr
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.models.choice import ModelChoice
from qrotary_bench.models.configs import tiny_config
from qrotary_bench.options import build_settings
from qrotary_bench.training.tasks.causal_lm import open_reader

CASES = {
    "base": {},
    "10 x blocks": {"blocks": 40},
    "10 x steps": {"steps": 400},
    "10 x data": {"words": 1_000_000},
}


def measure(folder, blocks=4, steps=40, words=100_000):
    config = tiny_config()
    config.num_hidden_layers = blocks
    config.save_pretrained(folder)
    numbers = random.Random(0).choices(range(10**6), k=words)
    (folder / "data.txt").write_text(" ".join(map(str, numbers)))
    options = {"model": folder / "config.json", "data": folder / "data.txt", "steps": steps}
    options.update(backends=["bnb-blockwise"], no_reference=True, active_blocks=1, interval=1)
    options.update(adapter_rank=0, clip=0)
    began = time.perf_counter()
    report = qr.compare(**options, timing_runs=1, out=folder / "out")
    middle = time.perf_counter()
    settings = build_settings(CompareSettings, options)
    for _ in open_reader(ModelChoice.find("tiny"), 128, settings.read_options(), settings.data):
        pass
    return {
        "Whole command, s": middle - began,
        "Training, s": report.steps["seconds"].sum(),
        "Reading all the data, s": time.perf_counter() - middle,
        "Peak tensors, MiB": report.summary["peak_device_bytes"][0] / 2**20,
        "Peak RSS, MiB": report.summary["peak_rss_bytes"][0] / 2**20,
    }


if __name__ == "__main__":
    rows = {}
    for name, change in {"warm-up": {"steps": 4}, **CASES}.items():
        with tempfile.TemporaryDirectory() as folder:
            rows[name] = measure(Path(folder), **change)
    print(pd.DataFrame(rows).T.drop("warm-up").to_markdown(floatfmt=".1f"))
