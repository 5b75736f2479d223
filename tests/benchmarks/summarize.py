"""Turns the matrix's JSON into `matrix.csv` and `matrix.md`. Usage: summarize.py JSON FOLDER"""

import json
import sys
from pathlib import Path

import pandas as pd

from qrotary_bench.reports.display import remarks
from qrotary_bench.reports.tables import hardware_name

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
ROW = ["backend", "engine"]


def summarize(source, folder):
    folder.mkdir(parents=True, exist_ok=True)
    runs = json.loads(source.read_text())["benchmarks"]
    table = pd.DataFrame([run["extra_info"] for run in runs])
    hardware, dtype = table.pop("hardware")[0], table["dtype"][0]
    table.to_csv(folder / "matrix.csv", index=False, float_format="%.6g")

    matmuls = table.dropna(subset="tokens").astype({"tokens": int})
    sums = matmuls.groupby([*ROW, "shape", "tokens"], sort=False)[
        ["seconds", "dense_seconds"]
    ].sum()
    ratios = (sums["seconds"] / sums["dense_seconds"]).rename("ratio").reset_index()
    ratios["case"] = ratios["shape"] + ", " + ratios["tokens"].astype(str) + " tokens"
    moves = table[table["tokens"].isna()].assign(ms=lambda t: t["seconds"] * 1000)
    moves["case"] = moves["operation"] + " " + moves["shape"]
    parts = [
        "# One frozen layer",
        f"{hardware_name(hardware)}, computing in {dtype}.",
        "## Forward plus input gradient, over a dense layer's time in the same rounds",
        wide(ratios, "ratio").to_markdown(index=False, floatfmt=".2f"),
        "## Freezing and activating, in milliseconds",
        wide(moves, "ms").to_markdown(index=False, floatfmt=".0f"),
    ]
    notes = table.dropna(subset="caveat").assign(
        backend=lambda t: t["backend"] + " on " + t["engine"]
    )
    notes = notes.rename(columns={"caveat": "detail"})
    parts.append("\n".join(f"- {note}" for note in remarks(notes)))
    if hardware["gpu"] is None:
        fused = ratios[ratios["engine"].str.startswith("fused")]
        keys = fused[["backend", "shape", "tokens"]].itertuples(index=False, name=None)
        held = fused.assign(target=[CPU_TARGETS.get(key) for key in keys]).dropna(subset="target")
        held["result"] = (held["ratio"] <= held["target"]).map({True: "met", False: "MISSED"})
        columns = [*ROW, "case", "ratio", "target", "result"]
        parts += [
            "## Targets of the fused engine",
            held[columns].to_markdown(index=False, floatfmt=".2f"),
        ]
    text = "\n\n".join(parts) + "\n"
    (folder / "matrix.md").write_text(text)
    return text


def wide(table, values):
    return table.pivot_table(values, ROW, "case", sort=False).reset_index()


if __name__ == "__main__":
    print(summarize(*map(Path, sys.argv[1:])))
