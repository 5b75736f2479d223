"""Our LoRA against PEFT's, on one block of Llama-2-7B's shape. Usage: one_block.py

A step is forward, backward to the block's input, and AdamW, on 2 x 256 tokens. Runs interleave.
"""

import copy
import statistics
import time
from pathlib import Path

import peft
import torch
from transformers import AutoModel

import qrotary_bench as qr
from qrotary_bench.models.configs import read_config

ROUNDS, RANK = 9, 16


def stepper(model, rotation=None):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=5e-4, fused=True)
    if rotation:
        rotation.attach(optimizer)
    x = torch.randn(2, 256, model.config.hidden_size, requires_grad=True)
    grad = torch.randn_like(x)

    def step():
        start = time.perf_counter()
        model(inputs_embeds=x, use_cache=False).last_hidden_state.backward(grad)
        optimizer.step()
        optimizer.zero_grad()
        x.grad = None
        return time.perf_counter() - start

    return step


def main():
    config = read_config(Path(__file__).with_name("llama_7b.json"))
    config.num_hidden_layers, config.vocab_size = 1, 8
    original, steps = AutoModel.from_config(config, dtype=torch.float32), {}
    for backend in ("int8", "bnb-blockwise", "bnb-nf4"):
        model = copy.deepcopy(original)
        rotation = qr.rotate(model, backend, blocks="layers.0", adapter_rank=RANK, active_blocks=0)
        steps[backend] = stepper(model, rotation)
    lora = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    steps["lora"] = stepper(peft.get_peft_model(original, lora))
    rounds = [{name: step() for name, step in steps.items()} for _ in range(ROUNDS + 1)][1:]
    for name in steps:
        ratios = sorted(seconds["lora"] / seconds[name] for seconds in rounds)
        middle = statistics.median(ratios)
        print(f"{name}: {middle:.2f} times LoRA's speed ({ratios[0]:.2f} to {ratios[-1]:.2f})")


if __name__ == "__main__":
    main()
