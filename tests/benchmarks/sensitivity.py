"""Each matrix's sensitivity against the KL of quantizing it alone.

Usage: sensitivity.py [MODEL [N]]
It takes the three most sensitive matrices under bnb-nf4, and N more that are spread over the rest.
"""

import sys
import tempfile

import numpy as np
import torch
import transformers

import qrotary_bench as qr
from qrotary_bench.data.sources import built_in_text


def main(name="HuggingFaceTB/SmolLM2-135M", more="12"):
    with tempfile.TemporaryDirectory() as folder:
        options = {"backends": "bnb-nf4,dense", "bytes_per_weight": 1, "eval_sequences": 1}
        table = qr.mix_backends(name, out=f"{folder}/plan.json", **options).matrices
    ranked = table[table["backend"] == "bnb-nf4"].set_index("layer")["sensitivity"]
    places = [0, 1, 2, *np.linspace(3, len(ranked) - 1, int(more)).round().astype(int)]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = transformers.AutoTokenizer.from_pretrained(name)(built_in_text()).input_ids
    ids = torch.tensor(ids[: len(ids) // 128 * 128]).view(-1, 128)
    ids, ratios = ids[:: len(ids) // 8][:8], []
    with torch.no_grad():
        exact = model(ids).logits.log_softmax(-1)
        for layer, sensitivity in ranked.iloc[places].items():
            path, _, child = layer.removesuffix(".weight").rpartition(".")
            parent = model.get_submodule(path)
            rotary = qr.RotaryLinear.from_linear(getattr(parent, child), "bnb-nf4", master="host")
            setattr(parent, child, rotary)
            rotary.freeze()
            kl = (exact.exp() * (exact - model(ids).logits.log_softmax(-1))).sum(-1).mean().item()
            rotary.activate()
            ratios.append(sensitivity / kl)
            print(f"{layer}: sensitivity {sensitivity:.2g}, KL {kl:.2g}", flush=True)
    low, median, high = np.quantile(ratios, [0, 0.5, 1])
    print(f"Sensitivity over KL: {low:.2f} to {high:.2f}, with a median of {median:.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
