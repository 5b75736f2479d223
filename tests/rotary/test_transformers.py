"""Rotation on Hugging Face's model families."""

import copy

import pytest
import torch
import transformers
from support import (
    changed,
    error,
    hf_config,
    hf_model,
    loss_of,
    needs_new_torch,
    rotating,
    saved_for_backward,
    snapshot,
    tokens,
    train,
)  # fmt: skip

import qrotary_bench as qr

needs_fused_experts = pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 5")
FAMILIES = ["llama", "gpt2", "gpt_neox", "falcon", "t5", "mamba", "mixtral", "qwen2_moe", "gemma2"]


@pytest.mark.parametrize("kind", FAMILIES)
def test_frozen_dense_computes_what_the_original_model_does(kind):
    original = hf_model(kind)
    model = copy.deepcopy(original)
    rotation = qr.rotate(model, "dense", order="ascending")
    losses = loss_of(model), loss_of(original)
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    for name, parameter in model.get_submodule(rotation.active[0]).named_parameters(
        rotation.active[0]
    ):
        torch.testing.assert_close(parameter.grad, original.get_parameter(name).grad)
    assert list(model.state_dict()) == list(original.state_dict())


@pytest.mark.parametrize("kind", FAMILIES)
def test_nearly_all_of_the_blocks_is_quantized_and_a_pass_trains_it(kind):
    model, rotation, optimizer = rotating(hf_model(kind), "msamp-fp8")
    before, dense = snapshot(model), {tensor.name for tensor in rotation.dense_tensors}
    quantized = {name: p for name, p in model.named_parameters() if name not in dense}
    train(model, optimizer, 6 if kind == "t5" else 3)
    assert rotation.passes == 1 and quantized.keys() <= changed(before, model)
    share = sum(p.numel() for p in quantized.values()) / sum(
        p.numel() for p in rotation.parameters()
    )
    assert share > (0.75 if kind == "mamba" else 0.9)


@needs_fused_experts
def test_frozen_experts_save_no_dense_weight():
    model = hf_model("mixtral")
    qr.rotate(model, "msamp-fp8", order="ascending")
    experts, x = model.model.layers[2].mlp.experts, torch.randn(5, 32, requires_grad=True)
    saved = saved_for_backward(lambda: experts(x, torch.tensor([[0, 7]] * 5), torch.rand(5, 2)))
    assert max(t.numel() for t in saved if t.is_floating_point()) < 32 * 48


def test_a_square_conv1d_is_not_transposed():
    original = transformers.pytorch_utils.Conv1D(16, 16)
    layer, x = qr.RotaryLinear.from_linear(copy.deepcopy(original), "fp16"), torch.randn(3, 16)
    layer.freeze()
    assert error(layer(x), original(x)) < 1e-3


def test_a_fresh_classifier_trains_at_every_step():
    model = transformers.AutoModelForSequenceClassification.from_config(hf_config("bert"))
    rotation = qr.rotate(model, "fp16", order="descending")
    trains = {n.rsplit(".", 1)[0] for n, p in model.named_parameters() if p.requires_grad}
    assert {n for n in trains if rotation.active[0] not in n} == {"classifier", "bert.pooler.dense"}
    assert type(model.classifier) is torch.nn.Linear


@pytest.mark.parametrize("when", ["never", "before", "after"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_no_backward_work_below_the_lowest_active_block(when, reentrant):
    original, options = hf_model(use_cache=False).train(), {"use_reentrant": reentrant}
    model, calls = copy.deepcopy(original), []
    if when == "before":
        model.gradient_checkpointing_enable(options)
    rotation = qr.rotate(model, "dense", order="ascending")
    rotation.advance()
    if when == "after":
        model.gradient_checkpointing_enable(options)
    hook = model.model.layers[0].mlp.up_proj.register_forward_hook
    hook(lambda module, args, out: calls.append(out.requires_grad))
    (loss_of(model) + loss_of(original)).backward()
    assert calls == [False]
    assert torch.equal(*(m.model.layers[1].mlp.up_proj.weight.grad for m in (model, original)))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("embeddings", ["dense", "packed", "rotate"])
def test_embeddings_and_save_pretrained(tied, embeddings, tmp_path):
    original = hf_model(tie_word_embeddings=tied, vocab_size=2100)
    model, rotation, optimizer = rotating(copy.deepcopy(original), embeddings=embeddings)
    ids = torch.tensor([[5, 2047, 2048, 2099]])
    assert error(model(ids).logits, original(ids).logits) < 2e-3
    dense = {tensor.name for tensor in rotation.dense_tensors}
    assert ("model.embed_tokens.weight" in dense) == (embeddings == "dense")
    train(model, optimizer, 4)
    outside = {"model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"}
    moved = changed(original.state_dict(), model) & outside
    assert moved == (outside if embeddings == "rotate" else set())
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), rotation.unwrap().state_dict(), rtol=0, atol=0)
    assert all((m.lm_head.weight is m.model.embed_tokens.weight) == tied for m in (model, loaded))


@needs_fused_experts
def test_a_scaled_embedding_is_quantized_with_its_scale():
    original = hf_model("gemma3_text")
    model = copy.deepcopy(original)
    qr.rotate(model, "dense", embeddings="packed")
    assert model.model.embed_tokens.frozen
    assert torch.equal(model(tokens()).logits, original(tokens()).logits)


def test_generate_works_while_frozen():
    original = hf_model()
    model = copy.deepcopy(original)
    qr.rotate(model, "dense")
    assert torch.equal(*(m.generate(tokens(), max_new_tokens=4) for m in (model, original)))


@needs_new_torch
def test_compiling_each_block_trains_as_eager_does():
    torch.compiler.reset()
    start, runs = hf_model(use_cache=False), []
    for compiled in (False, True):
        model, _, optimizer = rotating(copy.deepcopy(start), "bnb-blockwise", order="ascending")
        for block in model.model.layers if compiled else ():
            block.compile(backend="aot_eager", fullgraph=True)
        runs.append(train(model, optimizer, 4))
    assert runs[1] == pytest.approx(runs[0], rel=1e-5)
