"""Makes short rows count as long ones."""

import torch

import qrotary_bench as qr
from qrotary_bench.training import padding_free, tiling
from qrotary_bench.training.tasks import causal_lm


def shrink_tiles(monkeypatch):
    monkeypatch.setitem(tiling._TILE_VALUES, "cpu", 1)
    monkeypatch.setitem(tiling._SMALL_TILE_TOKENS, "cpu", 16)
    monkeypatch.setattr(padding_free, "_MIN_QUERIES", 8)
    for module in (padding_free, causal_lm):
        monkeypatch.setattr(module, "LONG_ROW_TOKENS", 12)


def gradients(model, ids):
    model.zero_grad()
    qr.next_token_loss(model, ids).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
