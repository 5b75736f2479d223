"""Rotation and our LoRA against full AdamW, LoRA, QLoRA and BAdam. Usage: peers.py [FOLDER]

Every method has a process of its own, so its memory is its own. Their steps are interleaved
evenly, so that a drift in the machine's speed affects them all alike.
"""

import dataclasses
import multiprocessing
import sys
import tempfile
from pathlib import Path

import pandas as pd

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.bench.job import Job
from qrotary_bench.bench.run import MeasuredRun
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.machine.environment import describe_hardware
from qrotary_bench.machine.host import peak_rss_bytes
from qrotary_bench.memory import measure_memory
from qrotary_bench.reports.records import Hardware
from qrotary_bench.training.inputs import prepare, resolve_placement
from qrotary_bench.training.loop import History

SETTINGS = CompareSettings(batch_size=2, seq_len=256, active_blocks=3, interval=2, steps=60)
ALONE = {"adapter_rank": 16, "active_blocks": 0}
# (label, spec, is a baseline, steps, changed settings). A rotation takes one whole pass.
METHODS = [
    ("LoRA", "lora", True, 12, {}),
    ("QLoRA", "qlora", True, 12, {}),
    ("full AdamW", "full", True, 6, {}),
    ("rotation, bnb-blockwise", "bnb-blockwise", False, 20, {}),
    ("rotation and adapters, int8", "int8", False, 20, {"adapter_rank": 16}),
    ("adapters, bnb-blockwise", "bnb-blockwise", False, 12, ALONE),
    ("adapters, int8", "int8", False, 12, ALONE),
    ("adapters, int8, quantized embeddings", "int8", False, 12, {**ALONE, "embeddings": "packed"}),
    ("adapters, bnb-nf4", "bnb-nf4", False, 12, ALONE),
    ("adapters, bnb-nf4, as in QLoRA", "bnb-nf4:double_quant=true", False, 12, ALONE),
]
ONE_BLOCK = [
    ("LoRA", "lora", True, 6, {}),
    ("rotation, bnb-blockwise", "bnb-blockwise", False, 60, {"active_blocks": 1}),
    ("BAdam", "badam", True, 59, {}),  # Its first active period is one step short.
]
# Together they would not fit in 24 GiB.
GROUPS = {
    "Without checkpointing": (METHODS, False),
    "With checkpointing": (METHODS, True),
    "One block at a time": (ONE_BLOCK, False),
}


def serve(job, pipe):
    measured, history = MeasuredRun(job, {}), History()
    run, steps = measured.training, measured.training.train(history)
    run.warm_up()
    pipe.send(None)
    while pipe.recv():
        next(steps)
        pipe.send(None)
    if not run.method.num_passes(len(history.steps)):
        raise SystemExit(f"{job.spec.label} made no whole pass")
    memory = measure_memory(run.step, measured.largest_batches, len(history.steps), lambda: None)
    peaks = (nbytes / 2**20 for nbytes in (memory["peak_device_bytes"], peak_rss_bytes()))
    pipe.send((run.method.engine, history.tokens_per_s, *peaks))


def start(inputs, folder, label, spec, baseline, steps, changes):
    settings = dataclasses.replace(inputs.settings, master_dir=folder, **changes)
    spec = RunSpec.parse(spec, baseline, label)
    job = Job(settings=settings, spec=spec, task=inputs.task, seed=0, lr=1e-4, scratch=folder)
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(job, theirs), daemon=True).start()
    return ours


def ask(pipe, go_on):
    pipe.send(go_on)
    return pipe.recv()


def time_group(methods, settings, placement):
    with tempfile.TemporaryDirectory() as folder:
        inputs = prepare(settings, placement, Path(folder))
        pipes = [start(inputs, folder, *method) for method in methods]
        for pipe in pipes:
            pipe.recv()
        order = [
            ((step + 0.5) / m[3], index) for index, m in enumerate(methods) for step in range(m[3])
        ]
        for _, index in sorted(order):
            ask(pipes[index], True)
        rows = [(method[0], *ask(pipe, False)) for method, pipe in zip(methods, pipes, strict=True)]
    table = pd.DataFrame(
        rows, columns=["Method", "Engine", "Tokens/s", "Peak tensors, MiB", "Peak RSS, MiB"]
    )
    table.insert(3, "Over LoRA", table["Tokens/s"] / table["Tokens/s"][0])
    return table.to_markdown(index=False, floatfmt=("", "", ".0f", ".2f", ".0f", ".0f"))


def main(out=Path("qrotary-results/peers")):
    (settings, placement), parts = resolve_placement(SETTINGS), []
    for title, (methods, checkpointing) in GROUPS.items():
        parts.append(f"## {title}")
        changed = dataclasses.replace(settings, checkpointing=checkpointing)
        parts.append(time_group(methods, changed, placement))
        print(*parts[-2:], sep="\n\n", flush=True)
    text = (
        "\n\n".join([*parts, str(Hardware.from_json(describe_hardware(placement.device)))]) + "\n"
    )
    out.mkdir(parents=True, exist_ok=True)
    (out / "peers.md").write_text(text)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
