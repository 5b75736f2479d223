"""Whole models on a GPU: the families, the options and `Trainer`."""

import copy

import numpy as np
import pytest
import torch
from support import changed, error, hf_model, loss_of, rotating, snapshot, train
from user_loops import make_trainer

import qrotary_bench as qr
from qrotary_bench.data.corpus import PAD, Batch
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import Precision
from qrotary_bench.training.loss import NextTokenLoss

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_neox", "mixtral", "qwen2_moe"])
@pytest.mark.parametrize("name", ["bnb-blockwise", "bnb-nf4", "te-fp8"])
def test_a_pass_under_autocast_trains_every_quantized_weight(kind, name):
    model, rotation, optimizer = rotating(hf_model(kind).cuda(), name, embeddings="rotate")
    before, dense = snapshot(model), {tensor.name for tensor in rotation.dense_tensors}
    for step in range(4):
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(model, step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert rotation.passes == 1
    assert {n for n, _ in model.named_parameters()} - dense <= changed(before, model)


@pytest.mark.parametrize("blocks", [0, 1])
@pytest.mark.parametrize("name", ["bnb-nf4", "int8", "fp8-rowwise"])
def test_lora_gradients_match_the_cpus_under_autocast(name, blocks):
    start, grads = hf_model(hidden_size=64, intermediate_size=128), []
    for device in ("cpu", "cuda"):
        model = copy.deepcopy(start).to(device)
        qr.rotate(model, name, adapter_rank=4, active_blocks=blocks)
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of(model)
        loss.backward()
        ups = [p for n, p in model.named_parameters() if n.endswith("adapter.up")]
        grads.append(torch.cat([p.grad.flatten().cpu() for p in ups]))
    assert error(*grads) < 0.2


@pytest.mark.parametrize("master", ["host", "disk", "none"])
def test_load_rotary_trains_and_saves(master, tmp_path):
    original = hf_model()
    original.save_pretrained(tmp_path / "start")
    model, rotation = qr.load_rotary(tmp_path / "start", "bnb-blockwise", master=master, interval=1)
    assert all(parameter.is_cuda for parameter in model.parameters())
    assert error(loss_of(model).cpu(), loss_of(original)) < 1e-2
    optimizer = torch.optim.AdamW(rotation.parameters(), lr=1e-2)
    rotation.attach(optimizer)
    train(model, optimizer, 3)
    model.save_pretrained(tmp_path / "end")
    assert not changed(snapshot(model), type(original).from_pretrained(tmp_path / "end"))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bnb-blockwise", {}),
        ("fp8-rowwise", {}),
        ("fp8-rowwise", {"adapter_rank": 16, "active_blocks": 0}),
        ("bf16", {"active_precision": "fp8"}),
    ],
)
def test_compiled_blocks_train_as_eager_ones_do(name, options):
    torch.compiler.reset()
    start, runs = hf_model().cuda().train(), []
    for compiled in (False, True):
        model, _, optimizer = rotating(
            copy.deepcopy(start), name, 1e-3, order="ascending", **options
        )
        model.gradient_checkpointing_enable()
        if compiled:
            qr.compile_blocks(model)
        before = compat.num_compilations()
        runs.append(train(model, optimizer, 4))
    assert runs[1] == pytest.approx(runs[0], rel=2e-3) and compat.num_compilations() > before


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["bnb-blockwise", "msamp-fp8:scaling=delayed"])
def test_trainer_trains_every_block_and_resumes(name, precision, tmp_path):
    models = []
    for out, resume in (("whole", None), ("resumed", str(tmp_path / "whole/checkpoint-4"))):
        trainer, rotation = make_trainer(tmp_path / out, name, use_cpu=False, **{precision: True})
        before = snapshot(trainer.model)
        qr.attach_trainer(trainer, rotation)
        trainer.train(resume_from_checkpoint=resume)
        assert changed(before, trainer.model) == {key for key in before if ".layers." in key}
        models.append(snapshot(trainer.model))
    torch.testing.assert_close(*models, rtol=0, atol=1e-3)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_a_padding_free_batch_gives_the_masked_loss_and_compiles_once(dtype):
    torch.compiler.reset()
    model = hf_model(hidden_size=128, num_key_value_heads=2).cuda().train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    masked = NextTokenLoss(copy.deepcopy(model), Precision.from_name(dtype))
    qr.compile_blocks(model)
    joined, counts = NextTokenLoss(model, Precision.from_name(dtype)), []
    for length in (9, 16, 31, 40):
        rows = np.random.RandomState(length).randint(3, 64, (3, 48), np.int32)
        batch = Batch.from_rows(np.where(np.arange(48) < [[length], [7], [20]], rows, PAD)).to(
            model.device
        )
        ours, exact = joined.total(batch._replace(layout="joined")), masked.total(batch)
        (ours + exact).backward()
        assert ours.item() == pytest.approx(exact.item(), rel=2e-3)
        counts.append(compat.num_compilations())
    grads = [m.model.layers[0].self_attn.k_proj.weight.grad for m in (model, masked.model)]
    assert error(*grads) < 0.05 and len(set(counts)) == 1
