"""Whether two commits compute the same, bit for bit. Usage: same_results.py OLD [NEW]

NEW is the working tree if it is left out. Each runs `compare`, `train` and `estimate` on `tiny`
with this interpreter's libraries, under every backend and baseline. Times, resident memory and
what only NEW records are not compared. It exits 1 if anything else differs, and takes about six
minutes on two cores.
"""

import concurrent.futures
import hashlib
import io
import json
import os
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
COMPARISONS = [
    f"--backends all {BASELINES}",
    f"--backends te-fp8:scaling=delayed --baselines lora {SAVINGS} {FP8}",
    "--backends gptq-int4 --no-reference --lr 1e-4,1e-3 --master none --timing-runs 2",
    "--backends bnb-nf4 --no-reference --baselines lora,badam --compute-dtype bf16 --checkpointing",
]
MORE_FINE_TUNES = [f"--backend msamp-fp8:scaling=delayed {SAVINGS} {FP8}"]
UNSTEADY = {"seconds", "tokens_per_s", "compile_seconds", "peak_rss_bytes", "probe_seconds"}
UNSTEADY |= {"versions", "hardware", "turns", "timings", "code"}
# Several commands in one process, through the entry point alone, which every release has.
DRIVER = """
import contextlib, io, json, sys
import qrotary_bench.cli.main as cli
assert cli.__file__.startswith(sys.argv[1]), cli.__file__
for line in sys.stdin:
    sys.argv, out = ["qrotary-bench", *line.split()], io.StringIO()
    try:
        with contextlib.redirect_stdout(out):
            cli.main()
    except SystemExit as end:
        assert not end.code, line + out.getvalue()
    print(json.dumps(out.getvalue()))
"""


def checked_out(commit, folder):
    if commit is None:
        return ROOT
    archive = subprocess.check_output(["git", "archive", commit, "qrotary_bench"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "code", filter="data")
    return folder / "code"


def outputs(code, folder, commands):
    environment = {**os.environ, "PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}
    words, lines = [sys.executable, "-c", DRIVER, str(code)], "\n".join(commands)
    ended = subprocess.run(
        words, input=lines, cwd=folder, env=environment, text=True, capture_output=True
    )
    if ended.returncode:
        raise SystemExit(ended.stderr[-4000:])
    return [json.loads(line) for line in ended.stdout.splitlines()[-len(commands) :]]


def results(commit, folder):
    """{what it is: its value}"""
    folder.mkdir()
    code = checked_out(commit, folder)
    rows = json.loads(outputs(code, folder, ["backends --json"])[0])
    fine_tunes = [f"--backend {row['backend']}" for row in rows] + MORE_FINE_TUNES
    estimates = [f"estimate {TINY} --json", f"estimate {TINY} {SAVINGS} --device cuda:7 --json"]
    commands = [
        f"compare {TINY} --steps 8 --timing-runs 1 {flags} --out compare-{number}"
        for number, flags in enumerate(COMPARISONS)
    ]
    commands += [f"train {TINY} {RECIPE} {f} --out train-{n}" for n, f in enumerate(fine_tunes)]
    printed = outputs(code, folder, estimates + commands)
    found = {name: json.loads(text) for name, text in zip(estimates, printed, strict=False)}
    for path in folder.glob("compare-*/runs/*.json"):
        found[f"{path.parents[1].name} {path.stem[5:]}"] = json.loads(path.read_text())
    for number, flags in enumerate(fine_tunes):
        out = folder / f"train-{number}"
        found[f"train {flags}"] = {
            "weights": hashlib.sha256((out / "model/model.safetensors").read_bytes()).hexdigest(),
            "record": json.loads((out / "run.json").read_text()),
            "history": json.loads(max(out.glob("checkpoints/*/progress.json")).read_text()),
        }
    return found


def flat(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    parts = (flat(item, f"{path}/{key}") for key, item in items if key not in UNSTEADY)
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
