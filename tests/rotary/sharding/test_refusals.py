"""What a sharded model cannot do ends in our own error, on every rank."""

import functools

import pytest
import torch
import transformers
from sharded_loops import loaded, mine, on_ranks, place, save_base
from torch.utils.checkpoint import checkpoint

import qrotary_bench as qr
from qrotary_bench.errors import FailedError


def refused():
    rank = place()[0]
    for message, options in {
        "differ in interval": {"interval": 1 + rank},
        "differ in what is packed": {"skip": ["*.o_proj"] * rank},
        "layerdrop": {"base": "dropping"},
    }.items():
        with pytest.raises(qr.InputError, match=message):
            loaded(**options)
    with pytest.raises(qr.InputError, match="calibration batches"):
        qr.load_rotary("base", "gptq-int8", shard=True, calibration=[mine(0)] * (1 + rank))

    model, rotation, optimizer = loaded(interval=9)
    trainer = transformers.Trainer(model, transformers.TrainingArguments("out", use_cpu=True))
    for message, call in {
        "save_pretrained needs the whole": lambda: model.save_pretrained("whole"),
        "pretrained needs the whole": lambda: model.model.save_pretrained("whole"),
        "unwrap.. needs the whole": rotation.unwrap,
        "Trainer evaluates": lambda: qr.attach_trainer(trainer, rotation),
        "tokens differ": lambda: qr.reduce_gradients(rotation, tokens=1 + rank),
        "used outside its block": lambda: model.model.layers[0].mlp(torch.ones(1, 32)),
    }.items():
        with pytest.raises(qr.InputError, match=message):
            call()
    with pytest.raises(FailedError if rank else qr.InputError, match="holds a model already"):
        qr.save_rotary(model, "base")
    for change in (rotation.advance, optimizer.step):
        first, second = (qr.next_token_loss(model, mine(step)) for step in range(2))
        first.backward()
        change()
        with pytest.raises(qr.InputError, match="changed between this loss and its backward"):
            second.backward()

    block = model.get_submodule(rotation.active[0])
    with block.mlp.act_fn.register_forward_hook(lambda _, inputs, out: inputs[0].mul_(2) * out):
        loss = qr.next_token_loss(model, mine(0))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    block.mlp.forward = functools.partial(checkpoint, block.mlp.forward, use_reentrant=True)
    with pytest.raises(qr.InputError, match="use_reentrant=False"):
        qr.next_token_loss(model, mine(0)).backward()
    del block.mlp.forward

    before, matrix = rotation.active, block.mlp.up_proj.weight.detach()
    good = matrix.clone()
    matrix.fill_(torch.inf)
    with pytest.raises((qr.InputError, FailedError), match=r"Cannot pack .*up_proj"):
        rotation.advance()
    matrix.copy_(good)
    assert rotation.active == before
    qr.next_token_loss(model, mine(0)).backward()  # None of that has harmed it.


def test_refusals():
    save_base("opt", "dropping", layerdrop=0.1, ffn_dim=50)
    on_ranks(2, (refused,))


def test_one_process_is_told_that_it_does_not_shard():
    with pytest.warns(UserWarning, match="does nothing in one process"):
        model, rotation = qr.load_rotary("base", shard=True, device="cpu")
    assert rotation.unwrap() is model


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_that_is_asked_for_is_not_replaced_by_the_cpu():
    with pytest.raises((AssertionError, RuntimeError), match=r"CUDA|NVIDIA"):
        qr.load_rotary("base", shard=True, device="cuda")
