"""The peak RSS of `export` for a model of Llama-2-7B's shape, with random bf16 weights.

    python tests/benchmarks/export_memory.py FOLDER BLOCKS --backend nvfp4 [more flags of export]

The model is written to FOLDER once, and kept. With all 32 blocks it takes 13 GiB.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

WRITE = """
import sys, torch
from pathlib import Path
from qrotary_bench.models.configs import read_config
from qrotary_bench.models.empty import build_empty_model
from qrotary_bench.models.export import write_model

folder, config = Path(sys.argv[1]), read_config(Path(sys.argv[2]))
config.num_hidden_layers = int(sys.argv[3])
model, pool = build_empty_model(config), (torch.randn(2**27) * 0.02).bfloat16()

def read(name):
    shape = model.get_parameter(name).shape
    return pool[: shape.numel()].view(shape) + (len(shape) == 1)

write_model(model, read, folder, torch.bfloat16)
"""


def main(folder, blocks, *flags):
    if not Path(folder).exists():
        config = Path(__file__).with_name("llama_7b.json")
        subprocess.run([sys.executable, "-c", WRITE, folder, config, blocks], check=True)
    with tempfile.TemporaryDirectory(dir=Path(folder).parent) as out:
        command = [sys.executable, "-m", "qrotary_bench", "export", folder, "--out", out, "--json"]
        process = subprocess.Popen([*command, *flags], stdout=subprocess.PIPE)
        result, usage = json.load(process.stdout), os.wait4(process.pid, 0)[2]
    size, peak = result["model_bytes"] / 2**30, usage.ru_maxrss / 2**20
    print(f"{result['backend']}: wrote {size:.2f} GiB, with a peak RSS of {peak:.2f} GiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
