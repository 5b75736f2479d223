"""The error in LoRA's gradients from reading FP8 activations. Usage: fp8_adapters.py

Adapters of SmolLM2-135M train for a few steps on `dense`, which gives the exact gradients of eight
further batches. Each layer's are then recomputed from its input and its output's gradient, both
quantized as in a compiled `fp8-rowwise` layer. That error is compared with the one that the format
causes anyway, with uncompiled adapters. The quantization is emulated in plain torch.
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

import qrotary_bench as qr
from qrotary_bench.backends.fp8 import E4M3
from qrotary_bench.rotary.lora import adapted_layers

MODEL = "HuggingFaceTB/SmolLM2-135M"
FORMAT = qr.get_backend("fp8-rowwise", "emulated")


def loaded(backend):
    model, _ = qr.load_rotary(MODEL, backend, adapter_rank=16, active_blocks=0)
    layers = list(adapted_layers(model).values())
    return model, layers, [p for layer in layers for p in (layer.adapter.down, layer.adapter.up)]


def gradient(model, parameters, ids):
    grads = torch.autograd.grad(qr.next_token_loss(model, ids), parameters)
    return torch.cat([grad.flatten() for grad in grads])


def fake_quantize(values):
    codes, inverses = FORMAT.quantizer.cast(values.flatten(0, -2), E4M3)
    return codes.float() * inverses[:, None]


@torch.no_grad()
def gradients_from_fp8(layer, x, grad):
    scales, adapter = FORMAT.pack(layer.state_dict()["weight"].to(x.device))[1], layer.adapter
    x, grad = fake_quantize(x), fake_quantize(grad * scales) / scales
    scale = adapter.scale
    return scale * (grad @ adapter.up).t() @ x, scale * grad.t() @ (x @ adapter.down.t())


def main():
    (model, layers, parameters), (quantized, _, copies) = loaded("dense"), loaded(FORMAT)
    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["types"])["input_ids"][: 13 * 256]
    first, further = torch.tensor(tokens, device=model.device).view(13, 2, 128).split([5, 8])
    optimizer, seen, errors = torch.optim.AdamW(parameters, 5e-4), {}, []
    for ids in first:
        qr.next_token_loss(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    for own, trained in zip(copies, parameters, strict=True):
        own.data.copy_(trained)

    def watch(layer, inputs, output):
        output.register_hook(
            lambda grad: seen.update({layer: gradients_from_fp8(layer, inputs[0], grad)})
        )

    for layer in layers:
        layer.register_forward_hook(watch)
    for ids in further:
        exact = gradient(model, parameters, ids)
        ours = torch.cat([grad.flatten() for layer in layers for grad in seen[layer]])
        found = ours, gradient(quantized, copies, ids)
        errors.append([((each - exact).norm() / exact.norm()).item() for each in found])
    for name, each in zip(("reading FP8", "the format"), zip(*errors, strict=True), strict=True):
        print(f"{name}: {min(each):.3f} to {max(each):.3f} of the exact gradient's norm")


if __name__ == "__main__":
    main()
