"""What reading FP8 codes costs the adapters' gradients. Usage: fp8_adapters.py

Adapters of SmolLM2-135M train for a few steps on `dense`. Their gradient on a further batch is then
taken under `fp8-rowwise` on the `triton` engine, uncompiled and compiled, and set beside the dense
one. Without a GPU the kernels run in Triton's interpreter.
"""

import os
import sys
from pydoc_data.topics import topics

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.

from transformers import AutoTokenizer

import qrotary_bench as qr

MODEL = "HuggingFaceTB/SmolLM2-135M"


def loaded(backend):
    model, rotation = qr.load_rotary(MODEL, backend, adapter_rank=16, active_blocks=0)
    return model.train(), list(rotation.parameters())


def gradient(model, parameters, ids):
    grads = torch.autograd.grad(qr.next_token_loss(model, ids), parameters)
    return torch.cat([grad.flatten() for grad in grads]).double()


def main():
    model, parameters = loaded("dense")
    tokens = AutoTokenizer.from_pretrained(MODEL)(topics["types"])["input_ids"][: 6 * 256]
    *batches, last = torch.tensor(tokens, device=model.device).view(6, 2, 128)
    optimizer = torch.optim.AdamW(parameters, 5e-4)
    for ids in batches:
        qr.next_token_loss(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    exact = gradient(model, parameters, last)
    model, copies = loaded(qr.get_backend("fp8-rowwise", "triton"))
    for own, trained in zip(copies, parameters, strict=True):
        own.data.copy_(trained)
    for name in ("uncompiled", "compiled"):
        with torch.compiler.set_stance(force_backend="aot_eager"):
            found = gradient(model, copies, last)
        print(f"{name}: {(found - exact).norm() / exact.norm():.3f} of the dense gradient's norm")
        qr.compile_blocks(model)


if __name__ == "__main__":
    sys.exit(main())
