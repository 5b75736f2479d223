"""Four gloo ranks through a whole pass: their shares, their peaks and what they send.

Usage: sharding.py [MODEL ...]
"""

import os
import sys
import tempfile
from pathlib import Path

import pandas as pd

import qrotary_bench as qr

sys.path.insert(0, str(Path(__file__).parents[1]))
from shard_meters import fsdp2_rotating, fsdp2_step, measured, whole_pass

RANKS = 4
MODELS = ["HuggingFaceTB/SmolLM2-135M"]
CASES = {
    "bnb-blockwise": {"backend": "bnb-blockwise"},
    "bnb-nf4, checkpointing": {"backend": "bnb-nf4", "checkpointing": True},
    "bnb-nf4, adapters alone": {"backend": "bnb-nf4", "active_blocks": 0, "adapter_rank": 16},
}


def rows(model):
    (fsdp2, *_), shape = measured(RANKS, fsdp2_step, model), {"batch_size": 1, "seq_len": 64}
    rotating, lora = (
        measured(RANKS, fsdp2_rotating, model),
        measured(RANKS, fsdp2_step, model, "lora"),
    )
    for name, case in CASES.items():
        alike = (lora if "adapter_rank" in case else rotating)[0]
        options = {"adapter_rank": 0, **case, **shape, "model": model}
        each = pd.DataFrame(measured(RANKS, _whole_pass, options))
        backend = options.pop("backend")
        (guess,) = qr.estimate(**options, backends=backend, ranks=RANKS, device="cpu").itertuples()
        yield {
            "model": model,
            "case": name,
            "top quantized share": each["packed"].max() / each["packed"].sum(),
            "top master share": each["masters"].max() / (each["masters"].sum() or float("nan")),
            "lowest peak MiB": each["peak"].min() / 2**20,
            "highest peak MiB": each["peak"].max() / 2**20,
            "estimated MiB": guess.peak_device_bytes / 2**20,
            "sent MiB": each["sent"].mean() / 2**20,
            "sent in a rotation, MiB": each["sent in a rotation"].mean() / 2**20,
            "estimated sent MiB": guess.sent_bytes_per_step / 2**20,
            "FSDP2 MiB": fsdp2 / 2**20,
            "of FSDP2": each["sent"].mean() / fsdp2,
            "FSDP2 training the same, MiB": alike / 2**20,
            "of that": each["sent"].mean() / alike,
        }


def _whole_pass(options):
    return whole_pass(**options)


if __name__ == "__main__":
    models = [str(Path(m).resolve()) if Path(m).exists() else m for m in sys.argv[1:]] or MODELS
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # For the ranks' logs.
        table = pd.DataFrame([row for model in models for row in rows(model)])
    print(table.to_markdown(index=False, floatfmt=".3f"))
