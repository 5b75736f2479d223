"""LoRA adapters on experts, against the original module with the adapters added to its tensors."""

import copy
from pathlib import Path

import pytest
import torch
import transformers
from support import (
    VARIANTS,
    backend_or_skip,
    changed,
    error,
    hf_model,
    rotating,
    saved_for_backward,
    snapshot,
    train,
    uncalibrated,
)
from torch import nn

import qrotary_bench as qr

pytestmark = [
    uncalibrated,
    pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 5"),
]
SMALL = {"num_hidden_layers": 2, "num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}
EXTRA_CONFIG = {
    "jetmoe": {"kv_channels": 8},
    "ergo": {"num_experts": 4, "moe_intermediate_size": 24, "first_dense_intermediate_size": 48},
}
# No token reaches expert 2.
CHOICES = torch.tensor([[0, 3], [1, 0], [3, 1], [0, 1], [3, 0], [0, 1]])
# For each family: its experts' path, whether they are stored as (in, out), and their other inputs.
FAMILIES = {
    "mixtral": ("mlp.experts", False, lambda: (CHOICES, torch.rand(6, 2).requires_grad_())),
    "gpt_oss": ("mlp.experts", True, lambda: (CHOICES, torch.rand(6, 2).requires_grad_())),
    "ergo": ("mlp.experts", True, lambda: (CHOICES, torch.rand(6, 2).requires_grad_())),
    "llama4_text": ("feed_forward.experts", True, tuple),
    "jetmoe": ("mlp.input_linear", False, lambda: ([1, 3, 0, 2],)),
}


def adapted(kind, backend="dense", active=False):
    """Return the last block's experts, unmodified and with adapters that are not zero."""
    model = hf_model(kind, **{**SMALL, **(EXTRA_CONFIG.get(kind, {}))})
    path = f"model.layers.1.{FAMILIES[kind][0]}"
    for parameter in model.get_submodule(path).parameters():
        nn.init.normal_(parameter, std=0.2)
    original = copy.deepcopy(model.get_submodule(path))
    qr.rotate(model, backend, adapter_rank=3, active_blocks=2 * active)
    for adapter in (experts := model.get_submodule(path)).adapters().values():
        nn.init.normal_(adapter.up, std=0.2)
    return original, experts


@pytest.mark.parametrize("active", [False, True])
@pytest.mark.parametrize("kind", FAMILIES)
def test_outputs_and_gradients_are_those_of_the_merged_tensors(kind, active):
    (original, experts), (_, transposed, others) = adapted(kind, active=active), FAMILIES[kind]
    inputs = torch.randn(8 if kind == "llama4_text" else 6, 32, requires_grad=True), *others()
    values = dict(original.named_parameters())
    for name, adapter in experts.adapters().items():
        update = 2 * adapter.up @ adapter.down
        values[name] = values[name] + (update.mT if transposed else update)
    ours, exact = experts(*inputs), torch.func.functional_call(original, values, inputs)
    assert error(ours, exact) < 1e-5
    shared = [t for t in inputs if getattr(t, "requires_grad", False)]
    shared += [p for adapter in experts.adapters().values() for p in adapter.parameters()]
    grad, own = torch.randn_like(exact), list(values) * active
    actual = torch.autograd.grad(ours, [*shared, *map(experts.get_parameter, own)], grad)
    expected = torch.autograd.grad(exact, [*shared, *map(original.get_parameter, own)], grad)
    assert max(map(error, actual, expected)) < 1e-5
    with torch.autocast("cpu"):
        in_bf16 = experts(*inputs)
    assert error(in_bf16, exact) < 0.03
    assert max(map(error, torch.autograd.grad(in_bf16, shared, grad.to(in_bf16)), expected)) < 0.05


@pytest.mark.parametrize("name", VARIANTS)
def test_under_any_format_they_add_to_the_frozen_matmuls(name):
    experts = adapted("jetmoe", backend_or_skip(name))[1]
    plain, adapter, counts = copy.deepcopy(experts), experts.adapters()["weight"], [1, 3, 0, 2]
    del plain.adapted
    x, updates = torch.randn(6, 32, requires_grad=True), 2 * adapter.up @ adapter.down
    added = [rows @ update.t() for rows, update in zip(x.split(counts), updates, strict=True)]
    ours, exact = experts(x, counts), plain(x, counts) + torch.cat(added)
    grad, inputs = torch.randn_like(ours), (x, adapter.down, adapter.up)
    actual, expected = (torch.autograd.grad(y, inputs, grad) for y in (ours, exact))
    assert max(map(error, (ours, *actual), (exact, *expected))) < 1e-5


@pytest.mark.parametrize("active", [False, True])
def test_no_dense_copy_is_saved(active):
    experts = adapted("mixtral", "int8", active)[1]
    x, own = torch.randn(6, 32, requires_grad=True), {p.data_ptr() for p in experts.parameters()}
    with torch.autocast("cpu"):
        saved = saved_for_backward(lambda: experts(x, CHOICES, torch.rand(6, 2)))
    floats = [t for t in saved if t.is_floating_point() and t.data_ptr() not in own]
    assert max(t.numel() for t in floats) < 32 * 48


def test_a_state_of_release_bbff008_goes_on_as_it_did_there():
    """It has no adapters on its experts, and the four losses that came next. Never remake it."""
    stored = torch.load(Path(__file__).parent / "format-1-bbff008/mixture.pt")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2}
    sizes.update(num_local_experts=3, num_attention_heads=2, num_key_value_heads=2)
    states, losses = stored["states"], []
    for first in (3, 5):  # What it saves then goes on too.
        parts = rotating(hf_model("mixtral", **sizes), "dense", interval=2, adapter_rank=2)
        with_experts = parts[1].state_dict()
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
        losses += train(parts[0], parts[2], 2, first)
        states = [part.state_dict() for part in parts]
    assert losses == pytest.approx(stored["losses"], rel=1e-5)
    with pytest.raises(qr.InputError, match="experts"):
        parts[1].load_state_dict(with_experts)


def test_they_train_alone_and_resume_exactly():
    start = hf_model("mixtral", **SMALL).train()
    start.gradient_checkpointing_enable()
    first, second = (
        rotating(copy.deepcopy(start), "int8", adapter_rank=2, active_blocks=0) for _ in range(2)
    )
    train(first[0], first[2], 2)
    without = {key: t for key, t in first[0].state_dict().items() if ".adapted." not in key}
    with pytest.raises(RuntimeError, match="Missing key"):  # The trained ones would stay on.
        first[0].load_state_dict(without)
    for ours, theirs in zip(second, first, strict=True):
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert train(first[0], first[2], 2, 2) == train(second[0], second[2], 2, 2)
    moved = changed(snapshot(start), first[1].unwrap())
    assert moved == {name for name in start.state_dict() if "_proj" in name}
