"""`mix --serve` and `pick --serve`: whatever they choose can be exported."""

import pytest
from serving import stock
from support import hf_config, hf_model

import qrotary_bench as qr

pytestmark = pytest.mark.filterwarnings("ignore:.*no calibration")
SMALL = {"seq_len": 24, "sequences": 2, "eval_sequences": 2, "device": "cpu"}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(kind="llama", **fields):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, **fields}
    hf_model(kind, vocab_size=257, **sizes).bfloat16().save_pretrained("model")


def exported(mix):
    qr.save_rotary(qr.load_rotary("model", mix, device="cpu")[0], "out", quantized=True)
    return stock("out")


def test_a_mix_for_vllm_keeps_fused_matrices_together_within_its_budget():
    save()
    options = {"backends": "nvfp4,fp8-rowwise", "bytes_per_weight": 0.8, **SMALL}
    with pytest.raises(qr.InputError, match="fuse"):
        exported(qr.mix_backends("model", **options))
    mix = qr.mix_backends("model", serve="vllm", **options)
    assert len(set(mix.values())) == 2 and 0.74 < mix.summary["bytes_per_weight"].iloc[-1] <= 0.8
    assert exported(mix).config.quantization_config.to_dict()["format"] == "mixed-precision"


def test_a_matrix_gets_only_a_format_that_holds_its_shape():
    save(intermediate_size=96)
    mix = qr.mix_backends("model", serve="transformers", bytes_per_weight=0.72, **SMALL)
    chosen = mix.matrices[mix.matrices["chosen"]].set_index("layer")["backend"]
    assert set(chosen) == {"gptq-int4", "int8"} and set(chosen.filter(like="down")) == {"int8"}
    exported(mix)


def test_experts_get_one_format_that_transformers_reads():
    save("mixtral", num_local_experts=4)
    options = {"backends": "nvfp4,mxfp4,fp8-rowwise", "bytes_per_weight": 0.8, **SMALL}
    mix = qr.mix_backends("model", serve="transformers", **options)
    chosen = mix.matrices[mix.matrices["chosen"]].set_index("layer")["backend"]
    assert set(chosen.filter(like="experts")) == {"mxfp4"}
    exported(mix)


@pytest.mark.parametrize(
    ("server", "backends", "named"),
    [
        ("vllm", "bnb-nf4,bnb-blockwise", "bnb-nf4"),
        ("llama.cpp", "gguf-q4_0,int8", "int8"),
        ("transformers", "bnb-nf4,int8", "bnb-nf4"),
    ],
)
def test_a_named_backend_that_the_server_cannot_load_is_refused(server, backends, named):
    with pytest.raises(qr.InputError, match=named):
        qr.mix_backends("tiny", serve=server, backends=backends, bytes_per_weight=1, **SMALL)


@pytest.mark.parametrize(
    ("server", "left"),
    [
        ("vllm", {"bf16", "int8", "nvfp4"}),
        ("transformers", {"bf16", "int8", "nvfp4", "bnb-nf4"}),
        ("llama.cpp", {"bf16", "gguf-q4_0"}),
    ],
)
def test_pick_ranks_only_what_the_server_loads(server, left):
    hf_config(hidden_size=64, intermediate_size=192).save_pretrained("model")
    backends = "bf16,bnb-blockwise,int8,gptq-int8,nvfp4,bnb-nf4,gguf-q4_0"
    options = {"backends": backends, "baselines": "none", "seq_len": 16, "device": "cpu"}
    table = qr.pick_backend("model/config.json", "4GB", serve=server, **options).candidates
    reasons = table.set_index("backend")["reason"]
    assert set(reasons.index[~reasons.str.contains("load|be served")]) == left
    assert "group_size=64" in reasons["gptq-int8"]
