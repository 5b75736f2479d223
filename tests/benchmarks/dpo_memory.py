"""The peak memory of tensors in two steps of TRL's DPO on `bnb-nf4`, and its first margin.

python tests/benchmarks/dpo_memory.py
"""

import tempfile

import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

import qrotary_bench as qr
from qrotary_bench.memory import AllocationLog

PAIRS = [{"prompt": f"{n} + 2 =", "chosen": f" {n + 2}", "rejected": f" {n}"} for n in range(4)]


def measure(precomputes, folder):
    options = {"max_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 2}
    options.update(use_cpu=True, bf16=False, save_strategy="no", disable_tqdm=True)
    arguments = DPOConfig(folder, precompute_ref_log_probs=precomputes, **options)
    with AllocationLog(torch.device("cpu")) as log:
        lora = {"adapter_rank": 16, "active_blocks": 0, "device": "cpu"}
        model, rotation = qr.load_rotary("HuggingFaceTB/SmolLM2-135M", "bnb-nf4", **lora)
        trainer = DPOTrainer(model, args=arguments, train_dataset=Dataset.from_list(PAIRS))
        if precomputes:  # Otherwise it refuses. LoRA alone can train without it.
            qr.attach_trainer(trainer, rotation)
        trainer.train()
    return sum(log.peak().values()) / 2**20, trainer.state.log_history[0]["rewards/margins"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results = {precomputes: measure(precomputes, scratch) for precomputes in (True, False)}
    for precomputes, (peak, margin) in results.items():
        print(f"precompute_ref_log_probs={precomputes}: {peak:.0f} MiB, first margin {margin:.2g}")
