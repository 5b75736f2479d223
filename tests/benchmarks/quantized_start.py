"""How much of a fine-tune of an NF4 checkpoint is left when it is exported to NF4 again.

    python tests/benchmarks/quantized_start.py gsm8k.jsonl [--seeds 0,1,2] [--steps 40] [--jobs 2]

transformers and bitsandbytes quantize SmolLM2-135M, and `train` and `export` run with no backend
given. The losses of quantized folders are stock transformers'. For the last of them, those two
libraries quantize `train`'s exact model, which rounds to nearest.
"""

import argparse
import concurrent.futures
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

sys.path.insert(0, str(Path(__file__).parents[1]))

from serving import stock_loss

MODEL = "HuggingFaceTB/SmolLM2-135M"
MODES = {"LoRA alone": ["--active-blocks", 0], "Rotation with LoRA": []}


def quantize(source, folder):
    config = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    options = {"quantization_config": config, "device_map": "cpu", "dtype": torch.bfloat16}
    AutoModelForCausalLM.from_pretrained(source, **options).save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder


def command(threads, *words):
    words = [sys.executable, "-m", "qrotary_bench", *map(str, words), "--json", "--quiet"]
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    return json.loads(subprocess.check_output(words, env=environment))


def train_and_export(base, out, flags, arguments):
    threads, brief = max(1, os.cpu_count() // arguments.jobs), base.parent / "general.txt"
    flags = [*flags, "--steps", arguments.steps, "--eval-sequences", arguments.sequences]
    flags += ["--samples", 0, "--general-data", brief]
    command(threads, "train", "--model", base, "--data", arguments.data, "--out", out, *flags)
    return command(threads, "export", out, "--out", out / "served")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--modes", default=",".join(MODES))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--sequences", type=int, default=24)
    parser.add_argument("--jobs", type=int, default=1)
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        base, futures = quantize(MODEL, Path(scratch, "nf4")), {}
        Path(scratch, "general.txt").write_text("Forgetting is not measured here.")
        with concurrent.futures.ThreadPoolExecutor(arguments.jobs) as pool:
            for mode in arguments.modes.split(","):
                for seed in arguments.seeds.split(","):
                    out, flags = (
                        Path(scratch, f"run-{len(futures)}"),
                        [*MODES[mode], "--seed", seed],
                    )
                    futures[mode, out] = pool.submit(train_and_export, base, out, flags, arguments)
        for (mode, out), future in futures.items():
            result, nearest = future.result(), quantize(out / "model", out / "nearest")
            folders = {"checkpoint": base, "served": out / "served", "nearest": nearest}
            losses = {name: stock_loss(f, out / "heldout.jsonl") for name, f in folders.items()}
            ours = {"trained": result["export_loss"], "reported": result["served_loss"]}
            rows.append({"mode": mode, **losses, **ours})
            print(json.dumps(rows[-1]), flush=True)
    table = pd.DataFrame(rows)
    for name in ("served", "nearest"):
        gains = (table["checkpoint"] - table[column] for column in (name, "trained"))
        table[f"{name} keeps"] = next(gains) / next(gains)
    print(table.groupby("mode", sort=False).agg(["mean", "min"]).round(3).T.to_string())


if __name__ == "__main__":
    main()
