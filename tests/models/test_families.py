"""A sample of `tests/benchmarks/model_classes.py`, and what is particular to some checkpoints."""

import copy
import json
import os
import shutil

import model_sweep
import pytest
import torch
import transformers
from chats import PLAIN, chat_tokenizer
from model_sweep import assert_close, load_plain, logits, stored, tiny_model
from safetensors.torch import save_file
from support import hf_model, train

import qrotary_bench as qr
from qrotary_bench.models import configs, export

SAMPLE = "bart gemma3 gemma3n_text git gpt_oss jetmoe llama4 mamba2 nemotron_h qwen3_5_moe rwkv"


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), **changes}))


@pytest.mark.filterwarnings("ignore:BartForCausalLM")
@pytest.mark.parametrize("kind", SAMPLE.split())
def test_a_family_is_exact_and_keeps_every_tensor(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 50_000)
    assert model_sweep.outcome(kind, tmp_path) == ("exact", "")


def test_a_decoder_that_does_not_shift_its_labels_is_warned_of():
    with pytest.warns(UserWarning, match="BartForCausalLM"):
        qr.next_token_loss(tiny_model("bart"), torch.ones(1, 4, dtype=torch.long))


@pytest.mark.parametrize("kind", ["gpt_oss", "llama4_text", "jetmoe", "nemotron_h"])
def test_experts_of_every_kind_are_quantized(kind):
    rotation = qr.rotate(tiny_model(kind), "fp16")
    assert not [tensor for tensor in rotation.dense_tensors if "Experts" in tensor.reason]


def test_an_input_projection_is_frozen():
    model = tiny_model("gemma4_text")
    qr.rotate(model, "fp16")
    assert all(".layers." in name for name, p in model.named_parameters() if p.requires_grad)


def test_a_tower_rotates_only_when_named_and_a_state_that_had_it_loads(tmp_path):
    tiny_model("gemma3").save_pretrained(tmp_path)
    _, whole = qr.load_rotary(tmp_path, "fp16", blocks="*.layers.?", order="ascending")
    _, text = qr.load_rotary(tmp_path, "fp16", order="ascending")
    assert "vision" in whole.active[0] and "language" in text.active[0]
    for _ in range(5):
        whole.advance()
    text.load_state_dict(whole.state_dict())
    assert text.active == whole.active == ["model.language_model.layers.1"]


@pytest.mark.parametrize("kind", ["gemma3", "mllama"])
def test_rotate_leaves_out_what_text_does_not_reach(kind):
    model = tiny_model(kind)
    rotation = qr.rotate(model, "fp16")
    for _ in range(6):
        assert "language" in rotation.active[0]
        qr.next_token_loss(model, torch.arange(8).view(1, 8)).backward()
        rotation.advance()


def test_an_export_carries_what_did_not_train(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    tiny_model("qwen3_5").save_pretrained(source)
    chat_tokenizer(PLAIN).save_pretrained(source)
    (source / "additional_chat_templates").mkdir()
    for name in ("preprocessor_config.json", "additional_chat_templates/tool_use.jinja", "a.spm"):
        (source / name).write_text("{}")
    tensors = {**stored(source), "mtp.fc.weight": torch.randn(4, 4)}
    save_file({k: v.clone() for k, v in tensors.items()}, source / "model.safetensors")
    model, _ = qr.load_rotary(source, "dense")
    before = os.umask(0o027)
    try:
        qr.save_rotary(copy.deepcopy(model), out)
    finally:
        os.umask(before)
    torch.testing.assert_close(stored(out), stored(source), rtol=0, atol=0)
    assert {path.name for path in source.iterdir()} == {path.name for path in out.iterdir()}
    assert {path.stat().st_mode & 0o777 for path in out.rglob("*.*")} == {0o640}
    load = transformers.AutoModelForImageTextToText.from_pretrained
    assert not load(out, output_loading_info=True)[1]["missing_keys"]
    (out / "model.safetensors").unlink()
    qr.save_rotary(model, out)
    shutil.rmtree(source)
    with pytest.warns(UserWarning, match=r"model\.visual\."):
        qr.save_rotary(model, tmp_path / "text")
    assert_close(logits(load_plain(tmp_path / "text")), logits(model))
    assert (tmp_path / "text/tokenizer.json").read_text() == (out / "tokenizer.json").read_text()


def test_another_models_tower_is_not_exported(tmp_path):
    whole = tiny_model("qwen3_5")
    whole.save_pretrained(tmp_path / "in")
    model, _ = qr.load_rotary(tmp_path / "in", "dense")
    whole.model.visual.merger.norm.bias.data += 1
    whole.save_pretrained(tmp_path / "in")
    with pytest.warns(UserWarning, match=r"model\.visual\..*model\.safetensors"):
        qr.save_rotary(model, tmp_path / "out")


def test_a_head_that_is_untied_after_loading(tmp_path):
    hf_model(tie_word_embeddings=True).save_pretrained(tmp_path / "in")
    model, _ = qr.load_rotary(tmp_path / "in", "dense")
    model.lm_head.weight = torch.nn.Parameter(2 * model.lm_head.weight.data)
    model.config.tie_word_embeddings = False
    qr.save_rotary(model, tmp_path / "out")
    ids = torch.arange(8).view(1, 8)
    assert_close(load_plain(tmp_path / "out")(ids).logits, model(ids).logits)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss"])
def test_a_16_bit_export_keeps_in_fp32_what_transformers_keeps(kind, dtype, tmp_path):
    tiny_model(kind).save_pretrained(tmp_path / "in")
    load = transformers.AutoModelForCausalLM.from_pretrained
    load(tmp_path / "in", dtype=dtype).save_pretrained(tmp_path / "plain")
    qr.save_rotary(qr.load_rotary(tmp_path / "in", "dense")[0], tmp_path / "out", dtype=dtype)
    step = {"rtol": torch.finfo(dtype).eps, "atol": 1e-7}  # We may take the other neighbour.
    torch.testing.assert_close(stored(tmp_path / "out"), stored(tmp_path / "plain"), **step)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (
            "llama",
            {"use_rslora": True, "alpha_pattern": {"up_proj": 3}, "rank_pattern": {"q_proj": 2}},
        ),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("mixtral", {}),
        ("mixtral", {"target_modules": [], "target_parameters": ["1.mlp.experts.gate_up_proj"]}),
        ("tied", {"target_modules": ["q_proj", "lm_head"]}),
        ("tied", {"modules_to_save": ["embed_tokens"]}),
        ("tied", {"modules_to_save": ["embed_tokens", "lm_head"]}),
        ("tied", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    ],
)
def test_an_adapter_beside_the_weights_is_applied(kind, options, tmp_path):
    peft = pytest.importorskip("peft")
    model = hf_model(tie_word_embeddings=True) if kind == "tied" else hf_model(kind)
    model.save_pretrained(tmp_path / "in")
    config = peft.LoraConfig(init_lora_weights=False, **{"target_modules": "all-linear", **options})
    adapted = peft.get_peft_model(model, config)
    for name, parameter in adapted.named_parameters():
        parameter.data += 0.1 * ("modules_to_save" in name) * torch.randn_like(parameter)
    adapted.save_pretrained(tmp_path / "in")
    qr.save_rotary(qr.load_rotary(tmp_path / "in", "fp16")[0], tmp_path / "out")
    ids = torch.arange(8).view(1, 8)
    assert_close(load_plain(tmp_path / "out")(ids).logits, adapted.eval()(ids).logits)
    file = tmp_path / "in/adapter_config.json"
    file.write_text(json.dumps({**json.loads(file.read_text()), "use_dora": True}))
    with pytest.raises(qr.InputError, match=r"LoRA.*merge_and_unload"):
        qr.load_rotary(tmp_path / "in")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8])
def test_codes_are_not_taken_for_weights(dtype, tmp_path):
    hf_model().save_pretrained(tmp_path)
    tensors, key = (
        {k: v.clone() for k, v in stored(tmp_path).items()},
        "model.layers.0.mlp.up_proj.weight",
    )
    tensors.update({key: tensors[key].to(dtype), f"{key}_scale": torch.ones(())})
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(qr.InputError, match=f"quantized.*{key}"):
        qr.load_rotary(tmp_path)


COMPRESSED = {"quant_method": "compressed-tensors"}


@pytest.mark.parametrize(
    ("scheme", "name"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"bits": 4, "group_size": 64}, "no quant_method"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({**COMPRESSED, "format": "marlin-24"}, "marlin-24"),
        ({**COMPRESSED, "transform_config": {"config_groups": {}}}, "transforms"),
        ({**COMPRESSED, "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity"),
        ({**COMPRESSED, "config_groups": {"g": {"weights": {"actorder": "group"}}}}, "actorder"),
        (COMPRESSED, "config_groups"),
    ],
)
def test_another_scheme_is_refused_by_name_before_the_download(tmp_path, monkeypatch, scheme, name):
    text = {"quantization_config": scheme}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    asked = []
    monkeypatch.setattr(
        configs, "_download", lambda name, patterns, _: asked.extend(patterns) or tmp_path
    )
    with pytest.raises(qr.InputError, match=name):
        qr.load_rotary("owner/name")
    assert "*.json" in asked and "safetensors" not in str(asked)


def test_a_config_is_read_as_transformers_reads_it(tmp_path):
    tiny_model("ministral").save_pretrained(tmp_path)
    kinds = ["sliding_attention", "full_attention"] * 2
    edit_config(tmp_path, model_type="mistral", layer_types=kinds, _name_or_path="elsewhere/stale")
    model, _ = qr.load_rotary(tmp_path, "dense")
    assert_close(logits(model), logits(load_plain(tmp_path)))
    assert model.name_or_path == model.config.name_or_path == str(tmp_path)


def test_transformers_4_is_given_the_rope_of_a_newer_file():
    rope = {"rope_type": "linear", "factor": 2.0}
    fields = configs.for_transformers_4({"rope_parameters": {**rope, "rope_theta": 5.0}})
    assert (fields["rope_theta"], fields["rope_scaling"]) == (5.0, rope)


def test_a_source_that_is_only_touched_can_still_be_read(tmp_path):
    hf_model().save_pretrained(tmp_path)
    runs = []
    for touch in (False, True):
        model, rotation = qr.load_rotary(tmp_path, "fp16", interval=1, master="disk")
        optimizer = torch.optim.SGD(rotation.parameters(), lr=0.1)
        rotation.attach(optimizer)
        if touch:
            os.utime(tmp_path / "model.safetensors", (1, 1))
        runs.append(train(model, optimizer, 3))
    assert runs[0] == runs[1]


def test_saving_replaces_no_file_of_the_users(tmp_path):
    model = hf_model()
    (tmp_path / "config.json").write_text('{"epochs": 3}')
    with pytest.raises(qr.InputError, match=r" config\.json"):
        qr.save_rotary(model, tmp_path)
    model.config.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 7}')
    model.config.use_cache = False
    with pytest.warns(UserWarning, match=r"generation_config\.json"):
        qr.save_rotary(model, tmp_path)
    assert load_plain(tmp_path).generation_config.max_new_tokens == 7
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(qr.InputError, match=str(tmp_path)):
        qr.save_rotary(model, tmp_path)
    assert not (tmp_path / "model.safetensors").exists()
    (tmp_path / "pytorch_model.bin").unlink()
    edit_config(tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    with pytest.raises(qr.InputError, match=r" config\.json"):
        qr.save_rotary(model, tmp_path)
