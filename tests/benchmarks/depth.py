"""Loading, a step, a rotation and saving, with 40 and with 400 blocks. Usage: depth.py

The blocks are narrow, so that our own work per block is most of the time. Function calls are
counted too: unlike seconds, they do not depend on what fits the CPU's caches.
"""

import cProfile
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


def cost(work, repeats=5):
    """The median seconds, and the function calls."""
    times, profile = [], cProfile.Profile()
    for _ in range(repeats):
        gc.collect()
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    profile.runcall(work)
    return statistics.median(times), sum(entry.callcount for entry in profile.getstats())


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

    def stock_step():
        stock(ids, labels=ids).loss.backward()

    def step():
        qr.next_token_loss(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    costs = {
        "Loading": cost(load),
        "A step": cost(step, 9),
        "A stock model's step": cost(stock_step, 9),
        "A rotation": cost(rotation.advance),
        "Saving": cost(lambda: qr.save_rotary(model, tempfile.mkdtemp(dir=folder))),
    }
    return pd.DataFrame(costs, index=["seconds", "calls"]).T


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    costs = {}
    for blocks in (4, 40, 400):  # The first warms up.
        with tempfile.TemporaryDirectory() as folder:
            costs[blocks] = measure(Path(folder), blocks)
    table = pd.DataFrame({f"{blocks} blocks, s": costs[blocks].seconds for blocks in (40, 400)})
    table[["Ratio of seconds", "Ratio of calls"]] = costs[400] / costs[40]
    print(table.to_markdown(floatfmt=".3f"))
