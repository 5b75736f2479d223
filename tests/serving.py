"""Stock transformers as the oracle of what a server loads."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import qrotary_bench as qr

FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
IDS = torch.arange(3, 35)[None]


def stock(folder):
    """Load a folder with no argument of ours, and with every tensor accounted for."""
    # Even on a CPU, transformers would otherwise fetch kernels for gpt-oss from the Hub.
    options = {}
    if '"quant_method": "mxfp4"' in (Path(folder) / "config.json").read_text():
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    model, found = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(found.values()), found
    return model


def loaded_weights(folder):
    """Return the values that stock transformers computes with, by the Parameters' names."""
    from bitsandbytes.functional import dequantize_4bit

    model, weights = stock(folder), {}
    if getattr(model, "is_loaded_in_4bit", False) or getattr(model, "is_loaded_in_8bit", False):
        for name, parameter in model.named_parameters():
            if state := getattr(parameter, "quant_state", None):
                parameter = dequantize_4bit(parameter.data, state)
            elif (scales := getattr(parameter, "SCB", None)) is not None:
                parameter = parameter.data * scales[:, None] * (1 / 127)
            weights[name] = parameter.detach()
        return weights
    with torch.no_grad():
        model(IDS)  # compressed-tensors dequantizes in the first forward.
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def rounded(backend, weights, name):
    """Return `unpack(pack(...))` of a matrix. Under NVFP4 it is a part of the fused one."""
    backend = qr.get_backend(backend)

    def round_trip(matrix):
        packed = backend.pack_calibrated(matrix, None)
        return backend.unpack(packed, matrix.shape, torch.float32)

    if weights[name].dim() == 3:
        return torch.stack([round_trip(expert) for expert in weights[name]])
    parent, _, layer = name.removesuffix(".weight").rpartition(".")
    layers = next((g for g in FUSED if layer in g and backend.name == "nvfp4"), [layer])
    parts = [weights[f"{parent}.{each}.weight"] for each in layers]
    return round_trip(torch.cat(parts)).split([*map(len, parts)])[layers.index(layer)]


def stored_tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@torch.no_grad()
def stock_loss(folder, heldout):
    """Return stock transformers' mean loss on the rows of a `heldout.jsonl`, one at a time."""
    model, total, count = stock(folder), 0.0, 0
    for line in heldout.read_text().splitlines():
        row = {key: torch.tensor([values]) for key, values in json.loads(line).items()}
        terms = int((row["labels"][0, 1:] != -100).sum())
        total, count = total + model(**row).loss.item() * terms, count + terms
    return total / count
