"""NVFP4's tensor scale, which q, k and v share in training as they do in a server."""

import copy

import pytest
import torch
from support import tokens, train
from torch import nn

import qrotary_bench as qr
from qrotary_bench.rotary.fusing import fused_groups
from qrotary_bench.rotary.linear import rotary_weights


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        for name, size in {"q_proj": 1, "k_proj": 3, "v_proj": 0.3, "o_proj": 1}.items():
            setattr(self, name, layer := nn.Linear(32, 32, bias=False))
            layer.weight.data *= size

    def forward(self, x):
        return x + self.o_proj(self.q_proj(x).sigmoid() * self.k_proj(x) + self.v_proj(x))


def network():
    blocks = nn.Sequential(Block(), Block(), Block())
    return nn.Sequential(nn.Embedding(50, 32), blocks, nn.Linear(32, 50))


def assert_quantized_as_one(model):
    backend, exact, checked = qr.get_backend("nvfp4"), model.state_dict(), 0
    frozen = {weight.name: weight for weight in rotary_weights(model) if weight.frozen}
    for names in [*fused_groups(frozen), *([name] for name in frozen if "o_proj" in name)]:
        whole = torch.cat([exact[name] for name in names])
        expected = backend.unpack(backend.pack(whole), whole.shape, torch.float32)
        assert torch.equal(torch.cat([frozen[name].dequantize() for name in names]), expected)
        checked += len(names)
    assert checked == 8


def test_the_scale_is_shared_at_the_start_after_each_rotation_and_after_loading():
    model = network()
    rotation = qr.rotate(model, "nvfp4", interval=1, order="ascending")
    rotation.attach(optimizer := torch.optim.AdamW(rotation.parameters(), lr=0.05))
    for step in range(4):
        assert_quantized_as_one(model)
        train(model, optimizer, 1, step)
    other = network()
    resumed = qr.rotate(other, "nvfp4", interval=1, order="ascending")
    other.load_state_dict(model.state_dict())
    assert_quantized_as_one(other)
    resumed.load_state_dict(rotation.state_dict())
    assert torch.equal(other(tokens()), model(tokens()))
    assert torch.equal(copy.deepcopy(model)(tokens()), model(tokens()))


def test_a_matrix_that_diverged_is_named_and_its_siblings_are_not():
    model = network()
    rotation = qr.rotate(model, "nvfp4", order="ascending")
    model[1][0].v_proj.weight.data[0, 0] = torch.inf
    with pytest.raises(qr.InputError, match=r"0\.v_proj"):
        rotation.advance()


def test_only_layers_of_one_parent_are_fused():
    names = [
        "a.q_proj",
        "a.k_proj",
        "b.v_proj",
        "a.o_proj",
        "m.gate_proj",
        "m.up_proj",
        "n.up_proj",
    ]
    groups = fused_groups([*(f"{name}.weight" for name in names), "a.q_proj.bias", "e.up_proj"])
    assert groups == [
        ["a.q_proj.weight", "a.k_proj.weight"],
        ["m.gate_proj.weight", "m.up_proj.weight"],
    ]
