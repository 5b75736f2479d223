"""`save_rotary(quantized=True)`, with stock transformers as the oracle."""

import re

import pytest
import torch
from model_sweep import tiny_model
from serving import IDS, loaded_weights, quantization_config, rounded, stock, stored_tensors
from support import error, hf_model, train, uncalibrated

import qrotary_bench as qr
from qrotary_bench.models import export

pytestmark = [uncalibrated, pytest.mark.filterwarnings("ignore:.*no calibration that fits")]

WIDE = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
COMPRESSED = ["fp8-rowwise", "int8", "gptq-int4", "gptq-int8", "mxfp8", "mxfp4", "nvfp4"]
OPTIONS = ["int8:outliers=0", "gptq-int4:group_size=32", "mxfp8:operands=weight"]
OPTIONS += ["mxfp4:operands=all", "bnb-nf4:double_quant=true", "bnb-fp4:block_size=128"]
SERVED = [*COMPRESSED, "bnb-nf4", "bnb-fp4", "bnb-int8", "gguf-q8_0", "gguf-q4_0", *OPTIONS]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Return a function that saves a family's small model in bf16, once."""
    root = tmp_path_factory.mktemp("bases")

    def folder(kind="llama", **sizes):
        path = root / f"{kind}{sorted(sizes.items())}"
        if not path.exists():
            torch.manual_seed(0)
            hf_model(kind, **{**WIDE, **sizes}).bfloat16().save_pretrained(path)
        return path

    return folder


def tuned(folder, backend, **options):
    """Train adapters alone for two steps. Return the model and its merged weights."""
    options = {"adapter_rank": 4, "active_blocks": 0, **options}
    model, rotation = qr.load_rotary(folder, backend, device="cpu", **options)
    optimizer = torch.optim.AdamW(rotation.parameters(), lr=1e-3)
    rotation.attach(optimizer)
    train(model, optimizer, 2)
    state = {name: values.clone() for name, values in model.state_dict().items()}
    for name in [name for name in state if name.endswith("adapter.up")]:
        path = name.removesuffix(".adapter.up")
        key = path.replace(".adapted", "") if ".adapted." in path else f"{path}.weight"
        add = torch.baddbmm if state[key].dim() == 3 else torch.addmm
        up, down = state.pop(name), state.pop(f"{path}.adapter.down")
        factors = (down.mT, up.mT) if "transformer.h" in key else (up, down)
        state[key] = add(state[key], *factors, alpha=2)
    return model, state


def assert_served(folder, merged, backend_of):
    """Check each matrix against our own rounding, and that every other tensor keeps its bits."""
    loaded, quantized = loaded_weights(folder), 0
    for name in merged.keys() & loaded.keys():
        is_matrix = re.search(r"_proj(\.weight)?$", name) and "vision" not in name
        backend = backend_of(name) if is_matrix else None
        expected = rounded(backend, merged, name) if backend else merged[name]
        if (is_matrix and not backend) or "expert_gate" in name:
            assert error(loaded[name], expected) < 0.004, name
        else:
            assert torch.equal(loaded[name], expected.to(loaded[name].dtype)), name
        quantized += bool(backend)
    assert quantized >= 3


@pytest.mark.parametrize("backend", SERVED)
def test_transformers_loads_the_merged_weights_quantized_once(base, backend, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "SHARD_BYTES", 100_000)
    model, merged = tuned(base(), backend)
    qr.save_rotary(model, tmp_path / "out", quantized=True)
    assert_served(tmp_path / "out", merged, lambda name: backend)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    with torch.no_grad():
        assert error(stock(tmp_path / "out")(IDS).logits, model(IDS).logits) < 0.25


def test_fused_matrices_have_one_tensor_scale_in_the_files(base, tmp_path):
    qr.save_rotary(tuned(base(), "nvfp4")[0], tmp_path, quantized=True)
    scales = {k: v.item() for k, v in stored_tensors(tmp_path).items() if "global_scale" in k}
    for block in ("model.layers.0", "model.layers.1"):
        q, k, v, o = (scales[f"{block}.self_attn.{n}_proj.weight_global_scale"] for n in "qkvo")
        gate, up = (scales[f"{block}.mlp.{n}_proj.weight_global_scale"] for n in ("gate", "up"))
        assert q == k == v != o and gate == up != q


def test_a_map_gives_each_matrix_its_own_scheme(base, tmp_path):
    plan = {"*.0.self_attn.*": "fp8-rowwise", "*.1.mlp.down_proj": "bf16", "*.o_proj": "int8"}
    model, merged = tuned(base(), {**plan, "*.0.mlp.*": "gptq-int4", "*": "nvfp4"})
    qr.save_rotary(model, tmp_path, quantized=True)
    cases = {".0.self": "fp8-rowwise", ".1.mlp.down": None, ".o_": "int8", ".0.": "gptq-int4"}
    assert_served(tmp_path, merged, lambda n: next((cases[c] for c in cases if c in n), "nvfp4"))
    config = quantization_config(tmp_path)
    assert config["format"] == "mixed-precision"
    assert config["ignore"] == ["model.layers.1.mlp.down_proj", "lm_head"]
    # SGLang looks a fused layer up by its own name, and takes "Linear" before any other target.
    groups = config["config_groups"].values()
    for layer, layout in {"0.self_attn.qkv": "float-", "0.mlp.gate_up": "pack-"}.items():
        name = f"model.layers.{layer}_proj"
        found = [
            g for g in groups if any(re.match(t.removeprefix("re:"), name) for t in g["targets"])
        ]
        assert [group["format"] for group in found] == [f"{layout}quantized"]
    assert not any("Linear" in group["targets"] for group in groups)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        *[("mixtral", name) for name in ("fp8-rowwise", "int8", "gptq-int4", "mxfp4")],
        ("qwen2_moe", "gptq-int8"),
        ("qwen2_moe", "gguf-q4_0"),
    ],
)
def test_experts_are_served(base, kind, backend, tmp_path):
    sizes = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "num_experts": 4}
    model, merged = tuned(base(kind, **sizes if kind != "mixtral" else {}), backend)
    qr.save_rotary(model, tmp_path, quantized=True)
    assert_served(tmp_path, merged, lambda name: backend)


@pytest.mark.parametrize("experts", ["gptq-int4", "dense"])
def test_experts_may_have_another_format_than_attention(base, experts, tmp_path):
    model, merged = tuned(base("mixtral"), {"*.experts": experts, "*": "fp8-rowwise"})
    qr.save_rotary(model, tmp_path, quantized=True)
    formats = [experts if experts != "dense" else None, "fp8-rowwise"]
    assert_served(tmp_path, merged, lambda name: formats["experts" not in name])


def test_experts_that_only_servers_read_are_written_with_a_warning(base, tmp_path):
    model, merged = tuned(base("mixtral"), "nvfp4")
    with pytest.warns(UserWarning, match="vLLM, and not transformers"):
        qr.save_rotary(model, tmp_path, quantized=True)
    files, name = stored_tensors(tmp_path), "model.layers.1.mlp.experts.gate_up_proj"
    e2m1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    halves, scales = [], []
    for layer in ("w1", "w3"):
        key = f"model.layers.1.block_sparse_moe.experts.2.{layer}.weight"
        codes = torch.stack([files[f"{key}_packed"] & 15, files[f"{key}_packed"] >> 4], 2).long()
        values = torch.cat([e2m1, -e2m1])[codes.flatten(1)]
        scales.append(files[f"{key}_global_scale"])
        halves.append(values * files[f"{key}_scale"].float().repeat_interleave(16, 1) / scales[-1])
    assert scales[0] == scales[1]
    assert error(torch.cat(halves), rounded("nvfp4", merged, name)[2]) < 1e-6


@pytest.mark.parametrize("backend", ["fp8-rowwise", "bnb-int8"])
def test_a_vision_tower_stays_unquantized(backend, tmp_path):
    tiny_model("gemma3").bfloat16().save_pretrained(tmp_path / "base")
    model, merged = tuned(tmp_path / "base", backend)
    qr.save_rotary(model, tmp_path / "out", quantized=True)
    assert_served(tmp_path / "out", merged, lambda name: backend)


def test_bitsandbytes_holds_a_conv1d(base, tmp_path):
    model, merged = tuned(base("gpt2"), "bnb-nf4")
    qr.save_rotary(model, tmp_path, quantized=True)
    name = "transformer.h.1.mlp.c_fc.weight"
    expected = rounded("bnb-nf4", {name: merged[name].t()}, name)
    assert torch.equal(loaded_weights(tmp_path)[name], expected.bfloat16())


def test_a_quantized_embedding_is_served_in_16_bits(base, tmp_path):
    model, merged = tuned(base(), "int8", embeddings="packed")
    qr.save_rotary(model, tmp_path, quantized=True)
    assert_served(tmp_path, merged, lambda name: "int8")


def test_an_fp16_model_stays_fp16_unless_its_format_needs_bf16(tmp_path):
    hf_model(**WIDE).half().save_pretrained(tmp_path / "base")
    for backend, dtype in (("gptq-int4", torch.float16), ("mxfp4", torch.bfloat16)):
        model, merged = tuned(tmp_path / "base", backend)
        qr.save_rotary(model, tmp_path / backend, quantized=True)
        assert stock(tmp_path / backend).dtype == dtype
    with pytest.raises(qr.InputError, match="bfloat16"):
        qr.save_rotary(model, tmp_path / "no", quantized=True, dtype=torch.float32)
    model, merged = tuned(tmp_path / "base", "gptq-int4")
    assert_served(tmp_path / "gptq-int4", merged, lambda name: "gptq-int4")


@pytest.mark.parametrize(
    ("kind", "sizes", "backend", "words"),
    [
        ("llama", {}, "bnb-blockwise", ["bnb-blockwise", "is int8"]),
        ("llama", {}, "msamp-fp8", ["is fp8-rowwise"]),
        ("llama", {"intermediate_size": 192}, "gptq-int8", ["0.mlp.down_proj", "group_size=64"]),
        ("llama", {}, "gptq-int4:group_size=16", ["q_proj", "group_size=128"]),
        ("llama", {"intermediate_size": 96}, "bnb-nf4", ["down_proj", "block_size=32"]),
        ("llama", {"intermediate_size": 40}, "nvfp4", ["down_proj", "--skip '*.down_proj'"]),
        ("llama", {"intermediate_size": 40}, "gguf-q4_0", ["down_proj", "multiple of 32"]),
        ("llama", {}, {"*.k_proj": "int8", "*": "nvfp4"}, ["0.self_attn.q_proj", "k_proj"]),
        ("llama", {}, {"*.1.mlp.up_proj": "dense", "*": "int8"}, ["1.mlp.gate_proj", "up_proj"]),
        ("llama", {}, {"*.o_proj": "bnb-nf4", "*": "int8"}, ["o_proj", "bitsandbytes"]),
        ("llama", {}, {"*.o_proj": "bnb-nf4", "*": "bnb-int8"}, ["o_proj", "one format"]),
        ("mixtral", {}, "bnb-nf4", ["experts.gate_up_proj", "gptq-int4"]),
        ("mixtral", {}, {"*.down_proj": "int8", "*": "mxfp4"}, ["experts.down_proj"]),
        ("gpt2", {}, "int8", ["c_attn", "bnb-nf4"]),
    ],
)
def test_what_no_server_loads_is_refused_by_name(base, kind, sizes, backend, words, tmp_path):
    model, _ = qr.load_rotary(base(kind, **sizes), backend, device="cpu")
    with pytest.raises(qr.InputError) as refusal:
        qr.save_rotary(model, tmp_path / "out", quantized=True)
    assert all(word in str(refusal.value) for word in words), refusal.value
    assert not list(tmp_path.iterdir())


def test_experts_that_the_files_hold_stacked_are_refused_unless_skipped(tmp_path):
    tiny_model("gpt_oss").save_pretrained(tmp_path / "base")
    model, _ = qr.load_rotary(tmp_path / "base", "fp8-rowwise", device="cpu")
    with pytest.raises(qr.InputError, match=r"experts.gate_up_proj .* --skip '\*.experts'"):
        qr.save_rotary(model, tmp_path / "out", quantized=True)
    model, _ = qr.load_rotary(tmp_path / "base", "fp8-rowwise", device="cpu", skip="*.experts")
    qr.save_rotary(model, tmp_path / "out", quantized=True)
    with torch.no_grad():
        assert error(stock(tmp_path / "out")(IDS).logits, model.eval()(IDS).logits) < 0.1


@pytest.mark.parametrize("exists", [False, True])
def test_a_failed_export_leaves_nothing(base, exists, tmp_path, monkeypatch):
    model, _ = tuned(base(), "int8")
    monkeypatch.setattr(export, "SHARD_BYTES", 100_000)
    written, save = [], export.save_tensors

    def fill_disk(tensors, path, metadata):
        assert not list((tmp_path / "out").glob("*.safetensors"))
        if len(written) == 2:
            raise OSError(28, "No space left on device")
        written.append(save(tensors, path, metadata))

    if exists:
        (tmp_path / "out").mkdir()
    monkeypatch.setattr(export, "save_tensors", fill_disk)
    with pytest.raises(OSError, match="No space"):
        qr.save_rotary(model, tmp_path / "out", quantized=True)
    assert [path.name for path in tmp_path.rglob("*")] == ["out"] * exists
