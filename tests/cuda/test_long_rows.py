"""Offloading and tiling on a GPU, where the copies run beside the computation."""

import copy

import pytest
import torch
from support import error, hf_model

import qrotary_bench as qr
from qrotary_bench.training import offloading, tiling

pytestmark = pytest.mark.cuda

SIZES = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 8}


def gradients(model, ids):
    model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.autocast("cuda", torch.bfloat16):
        loss = qr.next_token_loss(model, ids)
    loss.backward()
    grads = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
    return grads, torch.cuda.max_memory_allocated() - before


def prepared(start, backend, offload, compiled=False):
    model = copy.deepcopy(start)
    qr.rotate(model, backend, adapter_rank=16, order="ascending")
    if offload:
        qr.checkpoint_blocks(model, offload_activations=True)
    else:
        model.gradient_checkpointing_enable()
    if compiled:
        qr.compile_blocks(model)
    return model


@pytest.mark.parametrize("delayed", ["copies", "computation"])
def test_offloading_is_right_whichever_stream_is_behind(delayed, monkeypatch):
    monkeypatch.setattr(offloading, "_PINNED_PIECE_BYTES", 2**20)
    start, side = hf_model(**SIZES).cuda().train(), offloading.copy_stream(torch.device("cuda"))
    plain, ours = (prepared(start, "bnb-nf4", offload) for offload in (False, True))

    def delay(*_):
        with torch.cuda.stream(side if delayed == "copies" else torch.cuda.current_stream()):
            torch.cuda._sleep(20_000_000)

    for block in ours.model.layers:
        block.input_layernorm.register_forward_hook(delay)
    for _ in range(3):
        ids = torch.randint(64, (63, 65), device="cuda")
        (exact, most), (actual, least) = gradients(plain, ids), gradients(ours, ids)
        assert error(actual, exact) < 5e-3
    assert most - least >= 2 * ids.numel() * 512 * 4


@pytest.mark.parametrize(
    ("backend", "compiled"), [("bnb-nf4", False), ("fp8-rowwise", False), ("fp8-rowwise", True)]
)
def test_tiles_give_the_gradients_of_whole_rows(backend, compiled, monkeypatch):
    torch.compiler.reset()
    monkeypatch.setitem(tiling._SMALL_TILE_TOKENS, "cuda", 256)
    start = hf_model(**{**SIZES, "num_hidden_layers": 2}).cuda().train()
    ids = torch.randint(64, (17, 64), device="cuda")
    plain, ours = (prepared(start, backend, offload, compiled) for offload in (False, True))
    assert error(gradients(ours, ids)[0], gradients(plain, ids)[0]) < (0.1 if compiled else 0.01)
