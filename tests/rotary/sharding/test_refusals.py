"""What a sharded model cannot do ends in our own error, on every rank."""

import pytest
import torch
import transformers
from sharded_loops import load_run, on_ranks, rank_and_world_size, rank_batch, save_base

import qrotary_bench as qr
from qrotary_bench.errors import FailedError


def check_refusals():
    rank = rank_and_world_size()[0]
    for message, options in {
        "ranks.*interval": {"interval": 1 + rank},
        "ranks.*quantized": {"skip": ["*.o_proj"] * rank},
        "divisor": {"shard_size": 3},
        "shard=True": {"shard_size": 2, "shard": False},
        "layerdrop": {"base": "dropping"},
    }.items():
        with pytest.raises(qr.InputError, match=message):
            load_run(**options)
    with pytest.raises(qr.InputError, match=r"rank.*calibration"):
        qr.load_rotary("base", "gptq-int8", shard=True, calibration=[rank_batch(0)] * (1 + rank))

    model, rotation, optimizer = load_run(interval=9)
    trainer = transformers.Trainer(model, transformers.TrainingArguments("out", use_cpu=True))
    for message, call in [
        ("save_pretrained.*save_rotary", lambda: model.save_pretrained("whole")),
        ("save_pretrained.*save_rotary", lambda: model.model.save_pretrained("whole")),
        ("unwrap.*save_rotary", rotation.unwrap),
        ("cast", model.half),
        ("shard=True", lambda: qr.attach_trainer(trainer, rotation)),
        ("tokens", lambda: qr.reduce_gradients(rotation, tokens=1 + rank)),
        (r"layers\.0\.mlp\.gate_proj", lambda: model.model.layers[0].mlp(torch.ones(1, 32))),
    ]:
        with pytest.raises(qr.InputError, match=message):
            call()
    assert model.to("cpu") is model
    with pytest.raises(FailedError if rank else qr.InputError, match=r"\bbase\b.*\bmodel\b"):
        qr.save_rotary(model, "base")
    fused = torch.optim.AdamW(rotation.parameters(), fused=True)
    for change in (rotation.advance, optimizer.step, fused.step):
        first, second = (qr.next_token_loss(model, rank_batch(step)) for step in range(2))
        first.backward()
        change()
        with pytest.raises(qr.InputError, match=r"weights.*backward"):
            second.backward()

    block = model.get_submodule(rotation.active[0])
    with block.mlp.act_fn.register_forward_hook(lambda _, inputs, out: inputs[0].mul_(2) * out):
        loss = qr.next_token_loss(model, rank_batch(0))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()

    before, matrix = rotation.active, block.mlp.up_proj.weight.detach().to_local()
    good = matrix.clone()
    matrix.fill_(torch.inf if rank else 0)
    with pytest.raises((qr.InputError, FailedError), match=r"up_proj\.weight"):
        rotation.advance()
    matrix.copy_(good)
    assert rotation.active == before
    qr.next_token_loss(model, rank_batch(0)).backward()  # None of that has harmed it.


def test_refusals():
    save_base("opt", "dropping", layerdrop=0.1, ffn_dim=50)
    on_ranks(2, (check_refusals,))


def test_one_process_is_warned_that_it_does_not_shard():
    with pytest.warns(UserWarning, match="shard=True"):
        model, rotation = qr.load_rotary("base", shard=True, device="cpu")
    assert rotation.unwrap() is model


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_is_asked_for_is_not_replaced_by_the_cpu():
    with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"):
        qr.load_rotary("base", shard=True, device="cuda")
