"""Rotation beside full AdamW, LoRA, QLoRA and BAdam. Usage: peers.py [FOLDER]

Every method has a process of its own, so its memory is its own. The processes take turns, a step
at a time and evenly spread, so the machine's drift over minutes falls on all of them alike.
"""

import dataclasses
import multiprocessing
import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch

from qrotary_bench import compilations
from qrotary_bench.bench.clock import timed
from qrotary_bench.bench.defaults import with_device
from qrotary_bench.bench.environment import hardware
from qrotary_bench.bench.job import Entry, Job
from qrotary_bench.bench.memory import measure_memory
from qrotary_bench.bench.run import Run
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.bench.workspace import prepare
from qrotary_bench.host import peak_rss_bytes
from qrotary_bench.reports.tables import hardware_name

SETTINGS = CompareSettings(batch_size=2, seq_len=256, active_blocks=3, interval=5, steps=150)
# (label, spec, is a baseline, steps, changed settings). A rotation takes one whole pass.
SHARED = [
    ("dense", "dense", False, 50, {}),
    ("bnb-blockwise", "bnb-blockwise", False, 50, {}),
    ("full AdamW", "full", True, 8, {}),
    ("LoRA, rank 16", "lora", True, 8, {}),
    ("QLoRA, rank 16", "qlora", True, 8, {}),
]
# By whether all of them use checkpointing. Together they would not fit in 24 GiB.
GROUPS = {
    False: [
        *SHARED,
        ("int8", "int8", False, 50, {}),
        ("bnb-blockwise, one block", "bnb-blockwise", False, 150, {"active_blocks": 1}),
        ("BAdam, one block", "badam", True, 149, {}),  # Its first visit is one step short.
    ],
    True: [
        *SHARED,
        ("bnb-nf4", "bnb-nf4", False, 50, {}),
        ("bnb-blockwise, packed embeddings", "bnb-blockwise", False, 50, {"embeddings": "packed"}),
    ],
}


def serve(job, pipe):
    run = Run(job, {}, lambda *news: None)
    run.warm_up()
    pipe.send(None)
    tokens = seconds = step = 0
    while pipe.recv():
        batches, compiled_before, step = run.batches(step), compilations.count(), step + 1
        took = timed(run.device, lambda batches=batches: run.learner.step(batches))[1]
        if compilations.count() == compiled_before:
            tokens, seconds = tokens + sum(batch.tokens for batch in batches), seconds + took
        pipe.send(None)
    if not run.method.passes(step):
        raise SystemExit(f"{job.entry.label} made no whole pass")
    peak = measure_memory(run.learner, run.full_batches, step, lambda: None)["peak_device_bytes"]
    pipe.send((run.method.engine, tokens / seconds, peak / 2**20, peak_rss_bytes() / 2**20))


def start(workspace, folder, label, spec, baseline, steps, changes):
    settings = dataclasses.replace(workspace.settings, master_dir=folder, **changes)
    places = {"model_folder": str(workspace.model_folder), "data_folder": folder}
    job = Job(settings=settings, entry=Entry(label, spec, baseline), seed=0, lr=1e-4, **places)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(job, theirs), daemon=True).start()
    return ours


def ask(pipe, go_on):
    pipe.send(go_on)
    return pipe.recv()


def race(methods, settings):
    with tempfile.TemporaryDirectory() as folder:
        workspace = prepare(settings, Path(folder))
        pipes = [start(workspace, folder, *method) for method in methods]
        for pipe in pipes:
            pipe.recv()
        turns = [
            ((step + 0.5) / m[3], index) for index, m in enumerate(methods) for step in range(m[3])
        ]
        for _, index in sorted(turns):
            ask(pipes[index], True)
        rows = [(method[0], *ask(pipe, False)) for method, pipe in zip(methods, pipes, strict=True)]
    table = pd.DataFrame(
        rows, columns=["Method", "Engine", "Tokens/s", "Peak tensors, MiB", "Peak RSS, MiB"]
    )
    table.insert(3, "Over dense", table["Tokens/s"] / table["Tokens/s"][0])
    return table.to_markdown(index=False, floatfmt=("", "", ".0f", ".2f", ".0f", ".0f"))


def main(out=Path("qrotary-results/peers")):
    settings, parts = with_device(SETTINGS), []
    for checkpointing, methods in GROUPS.items():
        parts.append(f"## {'With' if checkpointing else 'Without'} checkpointing")
        parts.append(race(methods, dataclasses.replace(settings, checkpointing=checkpointing)))
    text = "\n\n".join([*parts, hardware_name(hardware(torch.device(settings.device)))]) + "\n"
    out.mkdir(parents=True, exist_ok=True)
    (out / "peers.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
