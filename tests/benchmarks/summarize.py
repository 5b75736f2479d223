"""Turns the matrix's JSON into `matrix.csv` and `matrix.md`. Usage: summarize.py JSON FOLDER"""

import json
import sys
from pathlib import Path

import pandas as pd

from qrotary_bench.reports.records import Hardware
from qrotary_bench.reports.tables import group_details

# (backend, shape, tokens) -> the most that forward plus input gradient may take, over dense fp32.
CPU_TARGETS = {
    ("fp16", "4096 x 4096", 512): 1.10,
    ("fp16", "4096 x 4096", 64): 1.35,
    ("bnb-blockwise", "4096 x 4096", 512): 1.10,
    ("bnb-blockwise", "4096 x 4096", 64): 1.35,
    ("msamp-fp8", "4096 x 4096", 512): 1.25,
    ("int8", "2048 x 2048", 2048): 0.70,
    ("int8", "4096 x 4096", 512): 0.85,
}
# The same over dense bf16, back to back, on a Hopper GPU.
GPU_TARGETS = {
    (backend, "4096 x 4096", 8192): target
    for target, backends in (
        (0.75, "msamp-fp8 te-fp8 fp8-rowwise"),
        (0.85, "int8"),
        (1.10, "bnb-blockwise bnb-nf4 bnb-fp4 torchao-int8 torchao-fp8 gptq-int4 gptq-int8"),
    )
    for backend in backends.split()
}
ROW = ["backend", "engine"]


def summarize(source, folder):
    folder.mkdir(parents=True, exist_ok=True)
    runs = json.loads(source.read_text())["benchmarks"]
    table = pd.DataFrame([run["extra_info"] for run in runs])
    hardware, dtype = table.pop("hardware")[0], table["dtype"][0]
    table.to_csv(folder / "matrix.csv", index=False, float_format="%.6g")

    both = table[table["operation"] == "both"].astype({"tokens": int})
    both = both.assign(case=both["shape"] + ", " + both["tokens"].astype(str) + " tokens")
    ratios = both.assign(ratio=both["seconds"] / both["dense_seconds"])
    parts = [
        "# One frozen layer",
        f"{Hardware.from_json(hardware)}, computing in {dtype}.",
        "## Forward plus input gradient, over a dense layer's time in the same rounds",
        wide(ratios, "ratio").to_markdown(index=False, floatfmt=".2f"),
    ]
    if "queued_seconds" in both:
        ratios = both.assign(ratio=both["queued_seconds"] / both["dense_queued_seconds"])
        parts += [
            "## The same with calls back to back, as in a training step",
            wide(ratios, "ratio").to_markdown(index=False, floatfmt=".2f"),
        ]
    if "gpu_seconds" in both:
        alone = both.assign(ratio=both["gpu_seconds"] / both["dense_gpu_seconds"])
        parts += [
            "## The GPU's time alone, with every call queued beforehand",
            wide(alone, "ratio").to_markdown(index=False, floatfmt=".2f"),
        ]
    moves = table[table["tokens"].isna()].assign(ms=lambda t: t["seconds"] * 1000)
    moves["case"] = moves["operation"] + " " + moves["shape"]
    notes = table.dropna(subset="caveat").assign(
        backend=lambda t: t["backend"] + " on " + t["engine"]
    )
    parts += [
        "## Freezing and activating, in milliseconds",
        wide(moves, "ms").to_markdown(index=False, floatfmt=".0f"),
        "\n".join(
            f"- {note}" for note in group_details(notes.rename(columns={"caveat": "detail"}))
        ),
    ]
    if hardware["gpu"] is None:
        parts += targets(ratios, "fused", CPU_TARGETS, "## Targets of the fused engine")
    else:
        parts += targets(ratios, "triton", GPU_TARGETS, "## Targets of the triton engine on Hopper")
    text = "\n\n".join(parts) + "\n"
    (folder / "matrix.md").write_text(text)
    return text


def targets(ratios, engine, limits, title):
    rows = ratios[ratios["engine"].str.startswith(engine)]
    keys = rows[["backend", "shape", "tokens"]].itertuples(index=False, name=None)
    rows = rows.assign(target=[limits.get(key) for key in keys]).dropna(subset="target")
    rows["result"] = (rows["ratio"] <= rows["target"]).map({True: "met", False: "MISSED"})
    columns = [*ROW, "case", "ratio", "target", "result"]
    return [title, rows[columns].to_markdown(index=False, floatfmt=".2f")] if len(rows) else []


def wide(table, values):
    return table.pivot_table(values, ROW, "case", sort=False).reset_index()


if __name__ == "__main__":
    print(summarize(*map(Path, sys.argv[1:])))
