"""Small quantized checkpoints, written by the formats' own libraries."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file
from support import hf_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
BNB = {
    "nf4": NF4,
    "nf4-double": {**NF4, "bnb_4bit_use_double_quant": True},
    "nf4-in-bf16": {**NF4, "bnb_4bit_quant_storage": torch.bfloat16},
    "nf4-partly": {
        **NF4,
        "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp.up_proj", "o_proj"],
    },
    "fp4": {"load_in_4bit": True},
    "llm-int8": {"load_in_8bit": True},
}
# Our names for schemes of compressed-tensors: a preset, and changes to its weights' arguments.
CHANGED_PRESETS = {
    "W8A16-rows": ("W8A16", {"strategy": "channel", "group_size": None}),
    "W4A16-rows": ("W4A16", {"strategy": "channel", "group_size": None}),
}


def write_checkpoint(folder, layout, kind="llama", **sizes):
    torch.manual_seed(0)
    if layout == "gpt-oss":
        return _write_gpt_oss(folder)
    model = hf_model(kind, **{**WIDE, "initializer_range": 0.05, **sizes}).bfloat16()
    model.save_pretrained(folder)
    if layout == "unquantized":
        return None
    if layout in BNB:
        config = BitsAndBytesConfig(**BNB[layout])
        model = AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=config, device_map="cpu"
        )
        return model.save_pretrained(folder)
    if layout == "block-fp8":
        return _rewrite(folder, _block_fp8, quant_method="fp8", weight_block_size=[128, 128])
    if layout == "tensor-fp8":  # As AutoFP8 wrote it.
        return _rewrite(folder, _tensor_fp8, quant_method="fp8", ignored_layers=["lm_head"])
    return _write_compressed(folder, layout)


def _rewrite(folder, encode, **quantization):
    """Replace the tensors of each projection, which for experts are stored one by one."""
    tensors = load_file(folder / "model.safetensors")
    for key in [k for k, v in tensors.items() if v.dim() > 1 and ".layers." in k]:
        if not key.endswith(("gate.weight", "router.weight", "bias")):
            tensors.update(encode(key, tensors.pop(key).clone()))
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": quantization}))


def _block_fp8(key, weight):
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config())
    return Fp8Quantize(quantizer).convert({key: [weight]})


def _tensor_fp8(key, weight):
    scale = weight.float().abs().max() / 448
    return {key: (weight / scale).to(torch.float8_e4m3fn), f"{key}_scale": scale}


def _write_compressed(folder, layout):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.format import infer_module_format
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def scheme_of(name, target):
        preset, changes = CHANGED_PRESETS.get(name, (name, {}))
        fields = preset_name_to_scheme(preset, [target]).model_dump()
        scheme = QuantizationScheme.model_validate(
            {**fields, "weights": fields["weights"] | changes}
        )
        scheme.format = infer_module_format(torch.nn.Linear, scheme).value
        return scheme

    attention, _, mlp = layout.partition("+")
    groups = {"rest": scheme_of(attention, "Linear")}
    groups |= {"mlp": scheme_of(mlp, "re:.*mlp.*_proj")} if mlp else {}

    def encode(key, weight):
        scheme = groups["mlp" if mlp and "mlp" in key else "rest"]
        args, state = scheme.weights, {"weight": weight}
        if args.strategy == "block":
            blocks = weight.view(-1, 128, weight.shape[1] // 128, 128).transpose(1, 2).flatten(2)
        else:
            width = args.group_size or weight.shape[1]
            blocks = (
                weight.view(1, -1)
                if args.strategy == "tensor"
                else weight.view(len(weight), -1, width)
            )
        if args.strategy == "tensor_group":  # One for all, as fused layers need.
            state["weight_global_scale"] = generate_gparam(torch.tensor(-0.3), torch.tensor(0.3))
        overall = state.get("weight_global_scale")
        state["weight_scale"], zeros = calculate_qparams(
            blocks.amin(-1), blocks.amax(-1), args, overall
        )
        state |= {} if args.symmetric else {"weight_zero_point": zeros}
        if (inputs := scheme.input_activations) and inputs.dynamic is not True:
            is_global = inputs.strategy == "tensor_group"
            name, value = (
                ("input_global_scale", 448 * 6 / 8) if is_global else ("input_scale", 8 / 448)
            )
            state[name] = torch.tensor([value], dtype=torch.float32 if is_global else weight.dtype)
        stored = BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme)
        return {key.replace(".weight", f".{name}"): values for name, values in stored.items()}

    _rewrite(
        folder,
        encode,
        quant_method="compressed-tensors",
        quantization_status="compressed",
        format="mixed-precision" if mlp else groups["rest"].format,
        ignore=["lm_head", r"re:.*\.gate$"],
        config_groups={name: scheme.model_dump(mode="json") for name, scheme in groups.items()},
    )


def _write_gpt_oss(folder):
    """OpenAI's own quantizer needs a GPU, so torchao's casts the experts to MXFP4."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    def encode(key, weight):
        if weight.dim() == 2:
            return {key: weight}
        scales, codes = to_mx(weight.mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        scales = scales.view(torch.uint8).view(*weight.mT.shape[:2], -1)
        return {f"{key}_blocks": codes.view(*scales.shape, 16), f"{key}_scales": scales}

    sizes = {**WIDE, "intermediate_size": 96, "num_local_experts": 4, "head_dim": 16}
    hf_model("gpt_oss", **sizes, initializer_range=0.05).bfloat16().save_pretrained(folder)
    rest = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    _rewrite(folder, encode, quant_method="mxfp4", modules_to_not_convert=rest)


def as_float_model(folder, weights):
    """Return the checkpoint's architecture in fp32, unquantized, with these weights."""
    from transformers import AutoConfig

    config = copy.deepcopy(AutoConfig.from_pretrained(folder))
    vars(config).pop("quantization_config", None)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    return model
