"""Loading, a step, a rotation and saving, with 40 and with 400 blocks. Usage: depth.py

The blocks are narrow, so that our own work per block is most of the time.
"""

import gc
import statistics
import tempfile
import time
from pathlib import Path

import pandas as pd
import torch
import transformers

import qrotary_bench as qr

SIZES = {"vocab_size": 257, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}


def seconds(work, repeats=3):
    times = []
    for _ in range(repeats):
        gc.collect()
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def measure(folder, blocks):
    stock = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=blocks, **SIZES)
    )
    stock.save_pretrained(folder / "in")

    def load():  # The lowest block is active, so that backward goes through all.
        return qr.load_rotary(folder / "in", device="cpu", order="ascending")

    (model, rotation), ids = load(), torch.randint(257, (2, 32))
    optimizer = torch.optim.AdamW(rotation.parameters())
    rotation.attach(optimizer)

    def step():
        qr.next_token_loss(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return {
        "Loading": seconds(load),
        "A step": seconds(step, 9),
        "A stock model's step": seconds(lambda: stock(ids, labels=ids).loss.backward(), 9),
        "A rotation": seconds(rotation.advance),
        "Saving": seconds(lambda: qr.save_rotary(model, tempfile.mkdtemp(dir=folder))),
    }


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    rows = {}
    for blocks in (4, 40, 400):  # The first warms up.
        with tempfile.TemporaryDirectory() as folder:
            rows[f"{blocks} blocks, s"] = measure(Path(folder), blocks)
    table = pd.DataFrame(rows).iloc[:, 1:]
    table["Ratio"] = table.iloc[:, 1] / table.iloc[:, 0]
    print(table.to_markdown(floatfmt=".3f"))
