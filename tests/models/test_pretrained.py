import gc
import hashlib
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import hf_model, rotating, tokens, train
from transformers import AutoModelForCausalLM

import qrotary_bench as qr
from qrotary_bench.memory import AllocationLog
from qrotary_bench.models import export

exactly = {"rtol": 0, "atol": 0}


@pytest.fixture
def folder(tmp_path):
    hf_model().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def attached(*args, **options):
    model, rotation = qr.load_rotary(*args, interval=1, device="cpu", **options)
    optimizer = torch.optim.AdamW(rotation.parameters(), lr=1e-2)
    rotation.attach(optimizer)
    return model.eval(), rotation, optimizer


@pytest.mark.parametrize("embeddings", ["dense", "rotate"])
@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "mixtral", "qwen2_moe", "gemma2"])
def test_it_trains_as_rotate_does_and_saves_an_ordinary_model(
    kind, embeddings, tmp_path, monkeypatch
):
    hf_model(kind).bfloat16().save_pretrained(tmp_path / "in", max_shard_size="20KB")
    plain = AutoModelForCausalLM.from_pretrained(tmp_path / "in", dtype=torch.float32)
    runs = (
        attached(tmp_path / "in", "msamp-fp8", embeddings=embeddings),
        rotating(plain, "msamp-fp8", embeddings=embeddings),
    )
    assert train(runs[0][0], runs[0][2], 4) == train(plain, runs[1][2], 4)
    monkeypatch.setattr(export, "SHARD_BYTES", 30_000)
    qr.save_rotary(runs[0][0], tmp_path / "out")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), plain.state_dict(), **exactly)
    keys = [
        json.loads((tmp_path / side / "model.safetensors.index.json").read_text())[
            "weight_map"
        ].keys()
        for side in ("in", "out")
    ]
    assert keys[0] == keys[1]
    with pytest.raises(qr.InputError, match=re.escape(str(tmp_path / "in")) + r".*\bmodel\b"):
        qr.save_rotary(runs[0][0], tmp_path / "in")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "weights.pth"])
def test_torch_files_and_a_missing_prefix(name, tmp_path):
    plain = hf_model("gpt2")
    plain.config.save_pretrained(tmp_path)
    torch.save(plain.transformer.state_dict(), tmp_path / name)
    torch.testing.assert_close(
        attached(tmp_path, "fp16")[0].state_dict(), plain.state_dict(), **exactly
    )


def test_a_pickle_that_runs_code_is_refused(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    hf_model().config.save_pretrained(tmp_path)
    torch.save({"weight": Payload()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(qr.InputError, match=r"pytorch_model\.bin"):
        qr.load_rotary(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_head_that_is_stored_separately_is_not_tied(folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "tie_word_embeddings": True}))
    plain = AutoModelForCausalLM.from_pretrained(folder)
    assert torch.equal(attached(folder, "dense")[0](tokens()).logits, plain(tokens()).logits)


@pytest.mark.parametrize(
    ("kind", "key", "named"),
    [
        ("llama", "model.layers.1.mlp.up_proj.weight", "model.layers.1.mlp.up_proj.weight"),
        (
            "mixtral",
            "model.layers.1.block_sparse_moe.experts.3.w2.weight",
            "layers.1.mlp.experts.down_proj",
        ),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "misshapen"])
def test_a_faulty_tensor_is_named(kind, key, named, fault, tmp_path):
    hf_model(kind).save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    values = tensors.pop(key)
    if fault == "misshapen":
        tensors[key] = values.t().contiguous()
    save_file({k: v.clone() for k, v in tensors.items()}, tmp_path / "model.safetensors")
    with pytest.raises(qr.InputError, match=named):
        qr.load_rotary(tmp_path, "fp16")


def test_a_truncated_file_is_named(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(qr.InputError, match=r"model\.safetensors.*truncated"):
        qr.load_rotary(folder)


def test_only_trained_blocks_are_stored_and_the_checkpoint_is_never_written(folder, tmp_path):
    def digest():
        return hashlib.sha256((folder / "model.safetensors").read_bytes()).digest()

    before, masters = digest(), tmp_path / "masters"
    model, rotation, optimizer = attached(folder, "fp16", master_dir=masters)
    rotation.advance()
    assert not list(masters.rglob("*.master"))
    train(model, optimizer, 1)
    for values in model.state_dict().values():
        values.detach().zero_()
    gc.collect()
    assert len(list(masters.rglob("*.master"))) == 7
    assert digest() == before


def test_a_checkpoint_that_changed_is_noticed(folder):
    _, rotation, _ = attached(folder, "fp16")
    hf_model().save_pretrained(folder)
    with pytest.raises(qr.InputError, match=r"model\.safetensors.*changed"):
        rotation.advance()


def test_the_dense_model_never_exists_while_loading_or_saving(tmp_path, monkeypatch):
    plain = hf_model(num_hidden_layers=24, hidden_size=64, intermediate_size=256)
    plain.save_pretrained(tmp_path / "in")
    dense = sum(parameter.nbytes for parameter in plain.parameters())
    monkeypatch.setattr(export, "SHARD_BYTES", dense // 24)
    with AllocationLog(torch.device("cpu")) as log:
        qr.save_rotary(attached(tmp_path / "in", "msamp-fp8")[0], tmp_path / "out")
    assert dense / 4 < sum(log.peak().values()) < 0.45 * dense


def test_options_are_checked(folder):
    with pytest.raises(qr.InputError, match="'active_blocks'"):
        qr.load_rotary(folder, active_block=2)


@pytest.mark.hub
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "EleutherAI/pythia-70m"])
def test_published_checkpoints_load_as_transformers_loads_them(name):
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert torch.equal(attached(name, "dense")[0](tokens()).logits, plain(tokens()).logits)
