"""What `tox -e cuda` runs. It needs no network, and also runs in any environment of your own."""

import argparse
import json
import os
import random
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider"]
RUN = "--model tests/benchmarks/llama_1b.json --device cuda --batch-size 8 --seq-len 1024"
RUN += " --checkpointing --active-blocks 2 --interval 4 --eval-sequences 8 --timing-runs 1"
RUN += " --adapter-rank 0"  # Unless a part names another, after this.
TOY_RUN = "--model tests/benchmarks/llama_toy.json --device cpu --seq-len 16 --checkpointing"
TOY_RUN += " --steps 2 --eval-sequences 2 --timing-runs 1 --engine triton --no-reference"
TOY_RUN += " --adapter-rank 0"
# Each comparison's flags, at full size and with --toy.
COMPARISONS = {
    "comparison": (
        "--backends bf16,bnb-blockwise,bnb-nf4,msamp-fp8,fp8-rowwise,int8 --baselines lora,qlora",
        "--backends bnb-nf4:engine=emulated,bnb-nf4",
    ),
    "compiled": (
        "--compile --no-reference --backends bf16,fp8-rowwise --baselines lora",
        "--compile --backends fp8-rowwise --active-blocks 2",
    ),
    "unequal": (
        "--compile --no-reference --backends bf16,fp8-rowwise --baselines lora --batch-size 16 "
        "--adapter-rank 16 --active-blocks 0 --steps 24",
        "--backends fp8-rowwise --baselines lora --adapter-rank 4 --active-blocks 0",
    ),
    # Both train every weight at once, so that only the FP8 layers differ.
    "float8": (
        "--compile --no-reference --backends bf16 --baselines full,full-float8 --steps 16 "
        "--active-precision fp8 --embeddings rotate --active-blocks 23 --interval 16 --lr 1e-4",
        "--backends bf16 --baselines full-float8 --active-precision fp8 --embeddings rotate "
        "--active-blocks 3 --lr 1e-4",
    ),
}
PARTS = ["tests", "matrix", *COMPARISONS]


def commands(part, toy, out, more):
    """Return the Python arguments of each command in a part."""
    if part == "tests":
        size = ["-k", "transposing or clock"] if toy else ["--require-cuda", "-n", "4"]
        return [[*PYTEST, "tests/cuda", "tests/kernels/gpu/test_gpu_kernels.py", *size, *more]]
    if part == "matrix":
        times = out / "matrix.json"
        options = ["-m", "matrix", "--benchmark-quiet", f"--benchmark-json={times}"]
        size = "--toy" if toy else "--require-cuda"
        return [
            [*PYTEST, "tests/benchmarks/test_matrix.py", *options, size, *more],
            ["tests/benchmarks/summarize.py", times, out / "matrix"],
        ]
    flags = f"{TOY_RUN if toy else RUN} {COMPARISONS[part][toy]}".split()
    if part == "unequal":
        flags += ["--data", write_unequal_rows(out / "rows.jsonl", 7 if toy else 500)]
    return [["-m", "qrotary_bench", "compare", *flags, "--out", out / part, *more]]


def write_unequal_rows(path, median):
    """Write prompts and answers of random digits, a token each. Their lengths are log-normal, so
    that about 40% of a padded batch of 16 would be padding."""
    draw, lines = random.Random(0), []
    for _ in range(600):
        length = max(4, round(median * draw.lognormvariate(0, 0.35)))
        digits = "".join(draw.choices("0123456789", k=length))
        lines.append(json.dumps({"prompt": digits[: length // 3], "answer": digits[length // 3 :]}))
    path.write_text("\n".join(lines))
    return path


def has_gpu():
    import torch

    return torch.cuda.is_available()


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.epilog = "Other arguments go to the part, or with several parts to the matrix's pytest."
    parser.add_argument("--part", action="append", choices=PARTS, help="Default: all.")
    # `compare` does not repeat the runs that a folder has, and a benchmark wants new times.
    fresh = Path("qrotary-results/cuda", time.strftime("%Y%m%d-%H%M%S"))
    parser.add_argument("--out", type=Path, default=fresh, help="Default: a new folder.")
    parser.add_argument("--toy", action="store_true", help="Check the wiring, small, on the CPU.")
    options, more = parser.parse_known_args()
    parts = options.part or PARTS
    receiver = parts[0] if len(parts) == 1 else "matrix"
    if more and receiver not in parts:
        parser.error(f"{' '.join(more)} would go to the matrix. Add that part, or name only one.")
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    if options.toy:
        environment.update(CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")
    elif not has_gpu():
        return (
            "This needs an NVIDIA GPU, and torch sees none. Check the driver, and that torch is a "
            "CUDA build. `tox -e bench` runs the same matrix on the CPU."
        )
    out, failed = options.out.resolve(), []
    out.mkdir(parents=True, exist_ok=True)
    for part in parts:  # One case that fails must not cost the times of the others.
        for words in commands(part, options.toy, out, more * (part == receiver)):
            print(f"{part}: python", *words, flush=True)
            if subprocess.call([sys.executable, *words], cwd=ROOT, env=environment):
                failed.append(part)
    print(f"The results are in {out}")
    return f"These parts failed: {', '.join(dict.fromkeys(failed))}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
