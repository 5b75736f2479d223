"""The hooks on optimizers that skip steps, or whose state cannot be freed."""

import pytest
import torch
from support import Net, hf_model, loss_of, needs_new_torch, train

import qrotary_bench as qr


def two_optimizers(rotation, **options):
    parts = ([p for p in rotation.parameters() if p.dim() == dims] for dims in (1, 2))
    return [torch.optim.AdamW(part, **options) for part in parts]


@needs_new_torch
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("overflows", ["0....", "1....", ".0...", "01..."])
def test_two_optimizers_under_a_scaler_rotate_only_after_whole_steps(overflows, fused):
    model, scaler = Net(blocks=6), torch.amp.GradScaler("cpu")
    rotation = qr.rotate(model, "fp16", interval=1, order="ascending")
    optimizers = two_optimizers(rotation, fused=fused)
    rotation.attach(*reversed(optimizers))
    for mark in overflows:
        before = rotation.active
        scaler.scale(loss_of(model)).backward()
        if mark != ".":
            parameters = optimizers[int(mark)].param_groups[0]["params"]
            next(p for p in parameters if p.grad is not None).grad.fill_(torch.inf)
        for optimizer in optimizers:
            assert rotation.active == before
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
        assert (rotation.active == before) == (mark != ".")


@needs_new_torch
def test_two_optimizers_may_alternate_under_a_scaler():
    model, scaler = Net(), torch.amp.GradScaler("cpu")
    rotation, seen = qr.rotate(model, "fp16", interval=1, order="ascending"), []
    optimizers = two_optimizers(rotation)
    rotation.attach(*optimizers)
    for optimizer in optimizers * 2:
        scaler.scale(loss_of(model)).backward()
        scaler.step(optimizer)
        scaler.update()
        model.zero_grad()
        seen.append(rotation.active[0][-1])
    assert seen == ["0", "1", "1", "2"]


def test_a_paged_optimizers_buffers_are_used_again():
    """Paging needs a GPU, so a stand-in marks the buffers as the library does."""
    bnb, runs = pytest.importorskip("bitsandbytes"), []
    for paged in (False, True):
        torch.manual_seed(0)
        model, buffers = Net(), []
        rotation = qr.rotate(model, "fp16", interval=2)
        optimizer = bnb.optim.AdamW32bit(rotation.parameters())

        def allocate(parameter, dtype, buffers=buffers):
            buffers.append(torch.zeros_like(parameter, dtype=dtype))
            buffers[-1].is_paged = True
            return buffers[-1]

        if paged:
            vars(optimizer).update(is_paged=True, get_state_buffer=allocate, prefetch_state=id)
        rotation.attach(optimizer)
        runs.append(train(model, optimizer, 12))
    assert runs[0] == runs[1] and len(buffers) == 2 * len([*model.blocks[0].parameters()])


@pytest.mark.parametrize("attached", [False, True])
def test_a_parameter_that_was_replaced_is_not_left_untrained(attached):
    model = hf_model()
    rotation = qr.rotate(model, "fp16", train=["model.embed_tokens", "lm_head"])
    optimizer = torch.optim.AdamW(rotation.parameters())
    rotation.attach(optimizer)
    model.resize_token_embeddings(80)
    with pytest.raises(qr.InputError, match=r"lm_head\.weight.*resize_token_embeddings"):
        train(model, optimizer, 1) if attached else rotation.parameters()
