"""The peak RSS of two steps of TRL's DPO on `bnb-nf4`, and its first margin.

    python tests/benchmarks/dpo_memory.py

Each arm has a fresh process, and counts from after its imports. `SFTTrainer` on the same rows,
which has no reference, shows what one model takes.
"""

import multiprocessing
import tempfile
from unittest import mock

from datasets import Dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import qrotary_bench as qr
from qrotary_bench.integrations import trainer as integration
from qrotary_bench.machine.host import peak_rss_bytes

PAIRS = [{"prompt": f"{n} + 2 =", "chosen": f" {n + 2}", "rejected": f" {n}"} for n in range(4)]
ARMS = ("SFT", "DPO, precomputed", "DPO, TRL's own reference")


def measure(arm, folder):
    options = {"max_steps": 2, "logging_steps": 1, "use_cpu": True, "bf16": False}
    options.update(save_strategy="no", disable_tqdm=True)
    lora, before = {"adapter_rank": 16, "active_blocks": 0, "device": "cpu"}, peak_rss_bytes()
    model, rotation = qr.load_rotary("HuggingFaceTB/SmolLM2-135M", "bnb-nf4", **lora)
    if arm == "SFT":
        rows = [
            {"text": pair["prompt"] + pair[k]} for pair in PAIRS for k in ("chosen", "rejected")
        ]
        arguments = SFTConfig(folder, per_device_train_batch_size=4, **options)
        trainer = SFTTrainer(model, arguments, train_dataset=Dataset.from_list(rows))
    else:
        options.update(per_device_train_batch_size=2, precompute_ref_log_probs=arm == ARMS[1])
        arguments = DPOConfig(folder, **options)
        trainer = DPOTrainer(model, args=arguments, train_dataset=Dataset.from_list(PAIRS))
    with mock.patch.object(integration, "_holds_dense_reference", lambda _: False):
        qr.attach_trainer(trainer, rotation)  # It would refuse the last arm.
    trainer.train()
    return (peak_rss_bytes() - before) / 2**20, trainer.state.log_history[0].get("rewards/margins")


if __name__ == "__main__":
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, context.Pool(1, maxtasksperchild=1) as pool:
        results = {arm: pool.apply(measure, (arm, scratch)) for arm in ARMS}
    for arm, (peak, margin) in results.items():
        print(f"{arm}: {peak:.0f} MiB, first margin {margin}")
