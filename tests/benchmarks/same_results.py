"""Whether two commits compute the same, bit for bit. Usage: same_results.py OLD [NEW]

NEW is the working tree if it is left out. Each runs the commands on `tiny` with this interpreter's
libraries: every backend and baseline, each training mode, a backend map, `--compile`, `--task`,
and `--shard` on two ranks. Times, resident memory, prose, format versions and what only NEW
records are not compared. It exits 1 if anything else differs, and takes about 13 minutes on two
cores.
"""

import concurrent.futures
import hashlib
import io
import json
import os
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TINY = "--model tiny --device cpu --seq-len 32"
RECIPE = "--steps 9 --warmup-steps 2 --schedule cosine --clip 0.5 --weight-decay 0.1 --eval-every 4"
BASELINES = "--baselines full,lora,qlora,lora-torchao,badam"
SAVINGS = "--checkpointing --embeddings packed --grad-accum 2"
FP8 = "--active-precision fp8 --optimizer adamw-fp8"
MAP = {"*.down_proj": "int8", "*.q_proj": "mxfp8", "*": "bnb-nf4:double_quant=true"}
MODES = (
    "int8:adapter_rank=0,int8:active_blocks=0:adapter_rank=8,int8:adapter_rank=4:adapter_lr=1e-3"
)
TASK = """
import torch
from torch import nn
import qrotary_bench as qr

def task(seed):
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)) for _ in range(3)]
    batches = [(x, (x[:, :8].sum(1) > 0).long()) for x in torch.randn(42, 32, 64)]
    return qr.Task(
        model=nn.Sequential(*blocks, nn.Linear(64, 2)),
        train=batches[:30],
        heldout=batches[30:],
        loss=lambda model, b: nn.functional.cross_entropy(model(b[0]), b[1]),
        metrics={"accuracy": lambda model, b: (model(b[0]).argmax(1) == b[1]).float().mean()},
    )
"""
ROWS = [{"prompt": f"What is {n} + 3?", "completion": f"It is {n + 3}."} for n in range(200)]
INPUTS = {
    "plan.json": json.dumps(MAP),
    "task.py": TASK,
    "rows.jsonl": "\n".join(map(json.dumps, ROWS)),
}

COMPARISONS = [
    f"{TINY} --backends all {BASELINES}",
    f"{TINY} --backends te-fp8:scaling=delayed --baselines lora --adapter-rank 0 {SAVINGS} {FP8}",
    f"{TINY} --backends gptq-int4 --no-reference --lr 1e-4,1e-3 --master none --adapter-rank 0 "
    "--timing-runs 2",
    f"{TINY} --backends bnb-nf4 --no-reference --baselines lora,badam --compute-dtype bf16 "
    "--checkpointing",
    f"--model tiny --data rows.jsonl --backends {MODES},plan.json --exact-match --forgetting",
    "--task task.py:task --device cpu --backends int8,bnb-nf4:adapter_rank=4",
]
MORE_FINE_TUNES = [
    f"--backend msamp-fp8:scaling=delayed --adapter-rank 0 {SAVINGS} {FP8}",
    "--backend fp8-rowwise --engine emulated --adapter-rank 0",
    "--backend bnb-nf4 --active-blocks 0 --data rows.jsonl",
    "--backend plan.json --compute-dtype fp16",
    "--backend fp8-rowwise --compile",
]
SHARDED_FINE_TUNES = ["--backend plan.json --shard", "--backend int8 --active-blocks 0 --shard"]
# These are compared by what they print.
PLANS = [
    f"estimate {TINY}",
    f"estimate {TINY} {SAVINGS} --device cuda:7",
    f"estimate --model tiny --seq-len 32 --gpu h100 --backends {MODES},plan.json {BASELINES}",
    f"estimate {TINY} --backends int8,plan.json --ranks 2",
    "pick --model tiny --seq-len 32 --gpu 4090 --backends int8,bnb-nf4",
    f"mix {TINY} --backends bnb-nf4,int8 --bytes-per-weight 0.7 --sequences 4 --out mixed.json",
    "data --model tiny --data rows.jsonl",
]
UNSTEADY = re.compile(
    r"(.*_)?seconds|(tokens|examples)_per_s.*|speed_ratio.*|peak_rss_bytes|versions|hardware|turns"
    r"|all_ranks_host_bytes|timings|code|directory|format_version"
)
PROSE = {"notes", "reason", "detail", "verdict", "caveats"}
# Several commands in one process, through the entry point alone, which every release has.
DRIVER = """
import contextlib, io, json, sys
import qrotary_bench.cli.main as cli
assert cli.__file__.startswith(sys.argv[1]), cli.__file__
for words in json.load(sys.stdin):
    sys.argv, out = ["qrotary-bench", *words, "--json"], io.StringIO()
    try:
        with contextlib.redirect_stdout(out):
            cli.main()
    except SystemExit as end:
        assert not end.code, (words, out.getvalue())
    print(json.dumps(json.loads(out.getvalue())))
"""


def checked_out(commit, folder):
    if commit is None:
        return ROOT
    archive = subprocess.check_output(["git", "archive", commit, "qrotary_bench"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "code", filter="data")
    return folder / "code"


def python(code, folder, *words, stdin=""):
    environment = {**os.environ, "PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}
    ended = subprocess.run(
        [sys.executable, *words],
        input=stdin,
        cwd=folder,
        env=environment,
        text=True,
        capture_output=True,
    )
    if ended.returncode:
        raise SystemExit(ended.stderr[-4000:])
    return ended.stdout.replace(str(folder), ".")


def printed(code, folder, commands):
    stdin = json.dumps([shlex.split(command) for command in commands])
    lines = python(code, folder, "-c", DRIVER, str(code), stdin=stdin).splitlines()
    return dict(zip(commands, map(json.loads, lines[-len(commands) :]), strict=True))


def fine_tuned(out):
    return {
        "weights": {
            str(path.relative_to(out)): hashlib.sha256(path.read_bytes()).hexdigest()
            for name in ("model", "adapter")
            for path in (out / name).glob("*.safetensors")
        },
        "record": json.loads((out / "run.json").read_text()),
        "history": json.loads(max(out.glob("checkpoints/*/progress.json")).read_text()),
    }


def results(commit, folder):
    """Run every command under a commit, and return the results by name."""
    folder.mkdir()
    code = checked_out(commit, folder)
    for name, text in INPUTS.items():
        (folder / name).write_text(text)
    backends = printed(code, folder, ["backends"])["backends"]
    fine_tunes = [f"--backend {row['backend']}" for row in backends] + MORE_FINE_TUNES
    trainings = [
        f"train {TINY} {RECIPE} {flags} --out train-{number}"
        for number, flags in enumerate(fine_tunes + SHARDED_FINE_TUNES)
    ]
    comparisons = [
        f"compare --steps 8 --timing-runs 1 {flags} --out compare-{number}"
        for number, flags in enumerate(COMPARISONS)
    ]
    found = printed(code, folder, PLANS + comparisons + trainings[: len(fine_tunes)])
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    for command in trainings[len(fine_tunes) :]:
        python(code, folder, *shlex.split(f"{torchrun} -m qrotary_bench {command}"))
    for path in folder.glob("compare-*/runs/*.json"):
        found[f"{path.parents[1].name} {path.stem[5:]}"] = json.loads(path.read_text())
    for number, flags in enumerate(fine_tunes + SHARDED_FINE_TUNES):
        found[f"train {flags}"] = fine_tuned(folder / f"train-{number}")
    return found


def flat(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    parts = (
        flat(item, f"{path}/{key}")
        for key, item in items
        if key not in PROSE and not UNSTEADY.fullmatch(str(key))
    )
    return {key: leaf for part in parts for key, leaf in part.items()}


def differences(old, new):
    new = flat(new)
    pairs = ((key, value, new.get(key, "absent")) for key, value in flat(old).items())
    return [f"{key}: {before!r}, then {after!r}" for key, before, after in pairs if before != after]


def main(old, new=None):
    with tempfile.TemporaryDirectory() as scratch, concurrent.futures.ThreadPoolExecutor() as pool:
        folders = [Path(scratch).resolve() / name for name in ("old", "new")]
        before, after = pool.map(results, (old, new), folders)
    found = differences(before, after)
    print(*found[:100], sep="\n")
    print(f"{len(found)} of {len(flat(before)):,} values differ, in {len(before)} results.")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) in (2, 3) else __doc__)
