"""Writing a model's adapters as the files of a PEFT LoRA adapter."""

import json
from pathlib import Path
from typing import Any

from qrotary_bench.models.files.tensor_tree import save_tensors
from qrotary_bench.rotary.adapters import adapted_layers
from qrotary_bench.rotary.layers.adapter import is_transposed
from qrotary_bench.rotary.layers.low_rank_op import SCALE


def write_adapter(model: Any, folder: Path, base: str | None, revision: str | None = None) -> None:
    """`base` names the weights that the adapters are to be added to."""
    layers, tensors = adapted_layers(model), {}
    for path, layer in layers.items():
        for side, factor in (("A", layer.adapter.down), ("B", layer.adapter.up)):
            key = f"base_model.model.{path}.lora_{side}.weight"
            tensors[key] = factor.detach().to("cpu", copy=True)
    first = next(iter(layers.values()))
    rank, causal = (
        len(first.adapter.down),
        model.can_generate() and not model.config.is_encoder_decoder,
    )
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if causal else None,
        "base_model_name_or_path": base,
        "revision": revision,
        "r": rank,
        "lora_alpha": SCALE * rank,
        "target_modules": list(layers),
        "fan_in_fan_out": is_transposed(first),
        "inference_mode": True,
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_tensors(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))
