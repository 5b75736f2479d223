"""One tiny causal language model through loading, training, saving and plain transformers."""

import json

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import qrotary_bench as qr
from qrotary_bench.finetune.command import run_training
from qrotary_bench.finetune.settings import TrainSettings
from qrotary_bench.options import build_settings
from qrotary_bench.progress import SilentListener

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
_SIZES = {
    64: "hidden_size n_embd d_model emb_dim embed_dim dim word_embed_proj_dim intermediate_size "
    "n_inner ffn_dim d_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size lru_width attention_hidden_size embedding_dim "
    "output_proj_dims out_hidden_size mlp_hidden_size embedding_size input_embedding_size "
    "output_embedding_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size q_lora_rank kv_lora_rank "
    "expert_intermediate_size feed_forward_size",
    16: "head_dim d_head global_head_dim kv_channels swa_head_dim v_head_dim swa_v_head_dim "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input index_head_dim "
    "mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size qk_head_dim "
    "attention_head_dim linear_head_dim",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim laurel_rank sliding_window",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_key_value_heads num_local_experts num_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads "
    "swa_num_attention_heads swa_num_key_value_heads linear_num_heads zero_expert_num "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers num_blocks",
    2: "num_experts_per_tok moe_k moe_topk top_k_experts depth encoder_layers "
    "conf_num_hidden_layers",
    1: "n_group topk_group first_k_dense_replace n_shared_experts",
    0: "num_kv_shared_layers",
    300: "vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_MLA = {"head_dim": 8}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
# What the sizes above leave inconsistent.
OVERRIDES = {
    **dict.fromkeys(("axk1", "deepseek_v3", "youtu"), _MLA),
    **dict.fromkeys(("bamba", "granitemoehybrid"), _MAMBA),
    **{kind: {"head_dim": 16} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{kind: {"unpadded_vocab_size": 300} for kind in ("inkling2_text", "inkling2_loop_text")},
    "bailing_hybrid": {"num_expert_group": 1, "num_experts_per_token": 2, **_MLA},
    "blt": {"encoder_hash_byte_group_vocab": 300},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64},
    },
    "dory": {
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"] * 3,
        "num_hidden_layers": 12,
        **dict.fromkeys(("n_input_layers", "n_recurrent_layers", "n_output_layers"), 4),
    },
    "dots3_note": {
        "text_config": {"head_dim": 8, "shared_experts_intermediate_size": 32},
        "vision_config": {"adapter_in_dim": 64, "adapter_out_dim": 64},
        "audio_config": {
            "adapter_input_size": 64,
            "adapter_out_dim": 64,
            "downsample_hidden_size": 8,
            "conv_output_size": 128,
        },
    },
    "emu3": {
        "vocabulary_map": {"<image>": 298, "<|extra_200|>": 297},
        "vq_config": {"base_channels": 32},
    },
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": {
        "index_layers": [3],
        "kv_source_layers": [0, 1, 2, 3],
        "index_pool_size": 16,
        "index_topk": 8,
        "index_num_heads": 1,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {**_MLA, "num_layers": 2},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "marian": {"decoder_vocab_size": 300},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "nemotron": {"num_key_value_heads": 4},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {
        "attn_layers": ["local"] * 2,
        "axial_pos_embds": False,
        "local_attn_chunk_length": 4,
    },
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "mamba_headdim": 16,
        "hybrid_layer_ids": [1, 3],
    },
    "zaya": {"num_experts_per_tok": 1},
}


def shrink(config):
    fields, layers = config.to_dict(), getattr(config, "num_hidden_layers", None)
    for name, value in list(fields.items()):
        if name in config.sub_configs and getattr(config, name, None) is not None:
            fields[name] = shrink(getattr(config, name))
        elif name in SIZES and (type(value) is int or (value is None and "expert" in name)):
            fields[name] = SIZES[name]
        elif isinstance(value, list) and len(value) == layers and "token" not in name:
            fields[name] = [*value[:2], *value[-2:]]
            kinds = list(dict.fromkeys(value)) if isinstance(value[0], str | int) else []
            if 1 < len(kinds) <= 4 and set(fields[name]) != set(kinds):
                fields[name] = (kinds * 4)[:4]
            if name in SIZES:
                fields[name] = [SIZES[name]] * 4
        elif name.endswith(("token_id", "token_index")) and isinstance(value, int | list):
            fields[name] = (
                299 - len(name) if value and not name.startswith(("pad", "bos", "eos")) else 1
            )
    if "is_decoder" in fields:
        fields["is_decoder"] = True
    fields.pop("per_layer_config", None)
    for name, value in OVERRIDES.get(config.model_type, {}).items():
        fields[name] = {**(fields.get(name) or {}), **value} if isinstance(value, dict) else value
    return fields


def tiny_model(kind):
    """Build the whole checkpoint's model, with any tower that the language model leaves out."""
    cls = transformers.CONFIG_MAPPING[kind]
    fields = shrink(cls())
    config = cls.from_dict(fields)
    auto = transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        size = auto.from_config(cls.from_dict(fields)).num_parameters()
    if size > 60e6:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    model = auto.from_config(config)
    for parameter in model.parameters():  # Zeros and ones would hide a tensor that is not loaded.
        if parameter.is_floating_point():
            parameter.data += 0.02 * torch.randn_like(parameter)
    return model


def load_plain(folder):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, found = load(folder, dtype=torch.float32, output_loading_info=True)
    assert not found["missing_keys"], "plain transformers leaves some of its weights random"
    return model.eval()


def stored(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def logits(model):
    torch.manual_seed(1)
    with torch.no_grad():
        return model.eval()(input_ids=torch.randint(3, 120, (2, 16)), use_cache=False).logits


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def check_train(folder):
    """Check that `train` reports the loss that plain transformers gives for its export."""
    (folder / "text.txt").write_text(" ".join(f"Bed {n} is dry." for n in range(12)))
    options = {"model": folder / "in", "data": folder / "text.txt", "out": folder / "run"}
    options.update(backend="fp16", seq_len=16, steps=2, batch_size=1, device="cpu")
    exported, record = run_training(build_settings(TrainSettings, options), SilentListener())
    ids = torch.tensor([json.loads((folder / "run/heldout.jsonl").read_text())["input_ids"]])
    scores = load_plain(exported)(input_ids=ids, use_cache=False).logits[0, :-1]
    loss = torch.nn.functional.cross_entropy(scores, ids[0, 1:]).item()
    assert abs(loss - record.metrics["export_loss"]) < 1e-3, (loss, record.metrics)
    assert stored(exported).keys() == stored(folder / "in").keys()


def outcome(kind, folder):
    """Return `exact`, `refused` or `untried`, and the cause. Raise on any later difference."""
    try:
        tiny_model(kind).save_pretrained(folder / "in")
        expected = logits(load_plain(folder / "in"))
        assert expected.isfinite().all(), "its logits are not finite"
    except Exception as error:
        return "untried", f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    try:
        model, rotation = qr.load_rotary(folder / "in", "dense", device="cpu", interval=1)
    except qr.InputError as error:
        return "refused", str(error).replace(str(folder), "")
    assert_close(logits(model), expected)
    optimizer = torch.optim.SGD(rotation.parameters(), lr=0.01)
    rotation.attach(optimizer)
    model.train()
    while not rotation.passes:
        qr.next_token_loss(model, torch.randint(3, 120, (2, 16))).backward()
        assert any(p.grad is not None for p in rotation.parameters()), rotation.active
        optimizer.step()
        optimizer.zero_grad()
    qr.save_rotary(model, folder / "out")
    before, after = stored(folder / "in"), stored(folder / "out")
    assert {k: v.shape for k, v in before.items()} == {k: v.shape for k, v in after.items()}
    assert any(not torch.equal(before[key], after[key]) for key in before), "nothing has trained"
    assert_close(logits(load_plain(folder / "out")), logits(model))
    check_train(folder)
    return "exact", ""
