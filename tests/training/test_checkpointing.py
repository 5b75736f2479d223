"""Checkpointing changes no gradient and no buffer."""

import copy

import pytest
import torch
from model_sweep import tiny_model
from support import hf_model, tokens
from torch import nn

import qrotary_bench as qr
from qrotary_bench.training.checkpointing import checkpoint_block, checkpoint_layers


class Centred(nn.Module):
    """It replaces its buffer, and its output depends on that."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.mean = (self.mean + x.detach().abs().mean()) / 2
        return (x - self.mean).tanh()


def outcome(model, loss):
    for _ in range(2):
        loss(model).backward()
    return dict(model.named_buffers()), {name: p.grad for name, p in model.named_parameters()}


def test_a_block_updates_its_buffers_once():
    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))
    plain, x = nn.Sequential(normed, nn.BatchNorm1d(8), Centred()), torch.randn(4, 8)
    checkpoint_block(block := copy.deepcopy(plain))
    ours, theirs = (outcome(each, lambda m: m(x).square().sum()) for each in (block, plain))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_a_transformers_layer_updates_its_buffers_once():
    plain = hf_model().train()
    plain.model.layers[1].mlp.act_fn = Centred()
    checkpoint_layers(model := copy.deepcopy(plain))
    ours, theirs = (outcome(e, lambda m: qr.next_token_loss(m, tokens())) for e in (model, plain))
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


@pytest.mark.parametrize("by_the_user", [False, True])
def test_a_model_that_adds_to_its_frozen_embedding_in_place(by_the_user):
    plain = tiny_model("git").train()
    model, grads = copy.deepcopy(plain), []
    model.gradient_checkpointing_enable() if by_the_user else checkpoint_layers(model)
    for each in (model, plain):
        rotation = qr.rotate(each, "dense")
        torch.manual_seed(0)
        qr.next_token_loss(each, tokens()).backward()
        grads.append([p.grad for p in rotation.parameters() if p.requires_grad])
    torch.testing.assert_close(*grads)
