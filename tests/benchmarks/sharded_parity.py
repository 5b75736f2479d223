"""Ranks under real `torchrun` agents on loopback against one process, through `train --shard`.

Usage: sharded_parity.py
It prints the mean absolute difference of the exported weights, and fails if one is over 1e-5.
"""

import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

sys.path.insert(0, str(Path(__file__).parents[1]))
from sharded_loops import mean_error

TRAIN = "-m qrotary_bench train --model tiny --device cpu --seq-len 32 --steps 12 --lr 1e-3 "
TRAIN += "--backend bnb-blockwise --samples 0"
MODES = {
    "rotation": "--adapter-rank 0 --interval 2",
    "adapters": "--adapter-rank 4 --active-blocks 0",
    "both": "--adapter-rank 4 --interval 2",
}
LAYOUTS = [(1, 2), (1, 3), (1, 4), (2, 2)]  # Agents, and the ranks of each.


def trained(out, flags, agents, ranks):
    words = [*TRAIN.split(), *flags.split(), "--out", out]
    words += ["--batch-size", str(12 // (agents * ranks))]
    if agents * ranks > 1:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launch = f"--nnodes {agents} --nproc-per-node {ranks} --rdzv-backend c10d"
        launch += f" --rdzv-endpoint 127.0.0.1:{port} --local-addr 127.0.0.1"
        words = ["-m", "torch.distributed.run", *launch.split(), *words, "--shard"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with Path(f"{out}.log").open("w") as log:
        run = {"env": environment, "stdout": log, "stderr": log}
        processes = [subprocess.Popen([sys.executable, *words], **run) for _ in range(agents)]
        statuses = [process.wait() for process in processes]
        assert not any(statuses), Path(log.name).read_text()
    return Path(out)


def rows():
    for mode, flags in MODES.items():
        one = trained(mode, flags, 1, 1)
        for agents, ranks in LAYOUTS:
            out = trained(f"{mode}-{agents}-{ranks}", flags, agents, ranks)
            writers = len(list(max(out.glob("checkpoints/*")).glob("optimizer-*")))
            row = {"mode": mode, "agents": agents, "ranks of each": ranks, "shard size": writers}
            yield {**row, "mean error": mean_error(out / "model", one / "model")}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        table = pd.DataFrame(rows())
    print(table.to_markdown(index=False, floatfmt=".2g"))
    sys.exit(int(table["mean error"].max() > 1e-5))
