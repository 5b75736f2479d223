"""Loading, a step, a rotation and saving, with 40 and with 400 blocks. Usage: depth.py

The blocks are narrow, so that our own work per block is most of the time. Function calls are
counted too: unlike seconds, they do not depend on the machine.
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


def seconds(work):
    gc.collect()
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def calls(work):
    profile = cProfile.Profile()
    profile.runcall(work)
    return sum(entry.callcount for entry in profile.getstats())


def compared(shallow, deep):
    """Time the two interleaved, so that a drift in the machine's speed affects both."""
    shallow(), deep()
    times = [(seconds(shallow), seconds(deep)) for _ in range(9)]
    few, many = map(statistics.median, zip(*times, strict=True))
    return few, many, many / few, calls(deep) / calls(shallow)


def works(folder, blocks):
    original = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(num_hidden_layers=blocks, **SIZES)
    )
    original.save_pretrained(folder / "in")

    def load():  # The lowest block is active, so that backward goes through all.
        return qr.load_rotary(folder / "in", device="cpu", order="ascending")

    (model, rotation), ids = load(), torch.randint(257, (2, 32))
    optimizer = torch.optim.AdamW(rotation.parameters())
    rotation.attach(optimizer)

    def original_step():
        original(ids, labels=ids).loss.backward()

    def step():
        qr.next_token_loss(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()

    return {
        "Loading": load,
        "A step": step,
        "An unmodified model's step": original_step,
        "A rotation": rotation.advance,
        "Saving": lambda: qr.save_rotary(model, tempfile.mkdtemp(dir=folder)),
    }


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        shallow, deep = (works(Path(folder, str(blocks)), blocks) for blocks in (40, 400))
        rows = {name: compared(shallow[name], deep[name]) for name in shallow}
    columns = ["40 blocks, s", "400 blocks, s", "Ratio of seconds", "Ratio of calls"]
    print(pd.DataFrame(rows, index=columns).T.to_markdown(floatfmt=".3f"))
