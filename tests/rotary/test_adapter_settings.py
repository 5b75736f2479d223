"""LoRA's alpha, dropout and targets, against PEFT."""

import copy

import pytest
import torch
import transformers
from support import Net, error, hf_model, rotating, tokens, train
from torch import nn

import qrotary_bench as qr

ALONE = {"adapter_rank": 4, "active_blocks": 0}
fused_experts = pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 5")


def adapted_paths(model):
    return {n.partition(".adapt")[0] for n, _ in model.named_parameters() if ".adapter." in n}


def as_peft(original, model, **config):
    """Wrap the original in PEFT, with the initial values of our adapters."""
    peft = pytest.importorskip("peft")
    theirs = peft.get_peft_model(original, peft.LoraConfig(r=4, **config))
    layers = {n: m for n, m in original.named_modules() if hasattr(m, "lora_A")}
    assert set(layers) == adapted_paths(model)
    for path, layer in layers.items():
        layer.lora_A["default"].weight.detach().copy_(model.get_submodule(path).adapter.down)
    return theirs, torch.optim.AdamW([p for p in theirs.parameters() if p.requires_grad], lr=1e-2)


@pytest.mark.parametrize(
    ("alpha", "ours", "theirs", "dropout"),
    [
        (3, ["q_proj", "v_proj"], ["q_proj", "v_proj"], 0),
        (32, "*.mlp.*", r".*\.mlp\..*_proj", 0),
        (0.5, "model.layers.2", r"model\.layers\.2\..*_proj", 0),
        (4, "all-linear", "all-linear", 0.3),
    ],
)
def test_under_dense_the_losses_are_those_of_peft(alpha, ours, theirs, dropout):
    original = hf_model().train()
    options = {"adapter_alpha": alpha, "adapter_targets": ours, "adapter_dropout": dropout}
    model, rotation, optimizer = rotating(copy.deepcopy(original), "dense", **ALONE, **options)
    peer = as_peft(original, model, lora_alpha=alpha, target_modules=theirs, lora_dropout=dropout)
    torch.manual_seed(1)  # Both then draw the same masks.
    expected = train(*peer, 8)
    torch.manual_seed(1)
    assert train(model, optimizer, 8) == pytest.approx(expected, abs=1e-5)
    logits = peer[0].eval()(tokens()).logits
    assert error(model.eval()(tokens()).logits, logits) < 1e-4
    assert error(rotation.unwrap()(tokens()).logits, logits) < 1e-4


@pytest.mark.parametrize("blocks", [0, 2])
def test_dropout_touches_only_the_adapter_and_only_in_training(blocks):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 8)) for _ in range(2)))
    qr.rotate(model, "int8", blocks="?", adapter_rank=4, adapter_dropout=0.5, active_blocks=blocks)
    layer, x = model[0][0], torch.randn(1, 64).expand(4000, 64)
    base = layer(x)
    assert torch.equal(base, layer(x))  # `up` is still zero.
    nn.init.normal_(layer.adapter.up)
    noisy, exact = layer(x) - base, layer.eval()(x) - base
    assert error(noisy, exact) > 0.3 and error(noisy.mean(0), exact[0]) < 0.1
    assert error(exact, 2 * x @ (layer.adapter.up @ layer.adapter.down).t()) < 1e-4


@fused_experts
def test_experts_follow_alpha_and_targets_and_take_no_dropout():
    options = {"adapter_alpha": 20, "adapter_targets": "down_proj", "adapter_dropout": 0.5}
    with pytest.warns(UserWarning, match="dropout"):
        model, rotation, optimizer = rotating(
            hf_model("mixtral").train(), "dense", **ALONE, **options
        )
    before, experts = model.state_dict(), model.model.layers[0].mlp.experts
    train(model, optimizer, 3)
    (adapter,), logits = experts.adapters().values(), model(tokens()).logits
    update = experts.exported("down_proj") - before["model.layers.0.mlp.experts.down_proj"]
    assert error(update, 5 * adapter.up @ adapter.down) < 1e-5
    assert error(rotation.unwrap()(tokens()).logits, logits) < 1e-5


@pytest.mark.parametrize("targets", [["gate_proj", "up_proj", "down_proj"], ["w1", "w2", "w3"]])
@fused_experts
def test_experts_go_by_the_names_that_they_had_before_they_were_fused(targets):
    model = hf_model("qwen2_moe")
    qr.rotate(model, "dense", **ALONE, adapter_targets=targets)
    assert set(model.model.layers[0].mlp.experts.adapters()) == {"gate_up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({**ALONE, "adapter_targets": ["up", "q_proj"]}, "'q_proj'.*up, fc"),
        ({**ALONE, "adapter_targets": "head"}, "'head'"),
        ({**ALONE, "adapter_targets": "up", "skip": "*.up"}, "'up'.*: fc"),
        ({**ALONE, "adapter_dropout": 1}, "adapter_dropout"),
        ({**ALONE, "adapter_alpha": 0}, "adapter_alpha"),
        ({"adapter_alpha": 8}, "adapter_rank"),
        ({"adapter_targets": "up"}, "adapter_rank"),
    ],
    ids=str,
)
def test_bad_settings_are_refused(options, cause):
    with pytest.raises(qr.InputError, match=cause):
        qr.rotate(Net(), "dense", **options)


def test_a_state_loads_only_under_its_alpha_and_targets():
    def rotation(**options):
        return qr.rotate(Net(), "dense", **ALONE, **options)

    assert rotation(adapter_alpha=8).state_dict() == rotation().state_dict()
    for name, value in (("adapter_alpha", 4), ("adapter_targets", "up")):
        state = rotation(**{name: value}).state_dict()
        assert state["format_version"] == 2
        rotation(**{name: value}).load_state_dict(state)
        with pytest.raises(qr.InputError, match=name):
            rotation().load_state_dict(state)
        with pytest.raises(qr.InputError, match=name):
            rotation(**{name: value}).load_state_dict(rotation().state_dict())
