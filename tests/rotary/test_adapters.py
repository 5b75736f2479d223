import copy
import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from support import (
    VARIANTS,
    Net,
    backend_or_skip,
    changed,
    error,
    hf_model,
    loss_of,
    needs_new_torch,
    rotating,
    saved_for_backward,
    snapshot,
    tokens,
    train,
    uncalibrated,
)
from torch import nn

import qrotary_bench as qr
from qrotary_bench.rotary.rotation import driver_of

pytestmark = uncalibrated
ALONE = {"adapter_rank": 4, "active_blocks": 0}


def adapters(model):
    return {name: p for name, p in model.named_parameters() if ".adapter." in name}


def adapted_layer(backend, inputs=40, outputs=24, dtype=torch.float32, **options):
    """Return the first of two layers, with an adapter that is not zero."""
    model = nn.Sequential(*(nn.Sequential(nn.Linear(inputs, outputs)) for _ in range(2))).to(dtype)
    qr.rotate(model, backend, blocks="?", **{**ALONE, **options})
    nn.init.normal_(model[0][0].adapter.up)
    return model[0][0]


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_under_dense_it_is_peft(kind):
    peft = pytest.importorskip("peft")
    original = hf_model(kind)
    model, _, optimizer = rotating(copy.deepcopy(original), "dense", **ALONE)
    downs = {
        n.removesuffix(".adapter.down"): p for n, p in adapters(model).items() if "own" in n[-4:]
    }
    config = {"target_modules": "all-linear", "fan_in_fan_out": kind == "gpt2"}
    theirs = peft.get_peft_model(original, peft.LoraConfig(r=4, lora_alpha=8, **config))
    for path, down in downs.items():
        start = original.get_submodule(path).lora_A["default"].weight.detach()
        assert down.std().item() == pytest.approx(start.std().item(), rel=0.25)
        start.copy_(down)
    trained = [p for p in theirs.parameters() if p.requires_grad]
    assert len(trained) == 2 * len(downs)
    expected = train(theirs, torch.optim.AdamW(trained, lr=1e-2), 6)
    assert train(model, optimizer, 6) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", VARIANTS)
def test_an_adapter_adds_its_low_rank_term_to_any_format(name):
    layer = adapted_layer(backend_or_skip(name))
    x, grad = torch.randn(2, 5, 40, requires_grad=True), torch.randn(2, 5, 24)
    factors = layer.adapter.down, layer.adapter.up
    base, out = qr.RotaryLinear.forward(copy.deepcopy(layer), x), layer(x)
    exact = base.double() + 2 * x.double() @ (factors[1].double() @ factors[0].double()).t()
    assert error(out, exact) < 1e-5
    actual, expected_grads = (
        torch.autograd.grad(y, (x, *factors), grad.to(y)) for y in (out, exact)
    )
    assert max(map(error, actual, expected_grads)) < 1e-5


@given(st.integers(1, 9), st.integers(1, 9), st.lists(st.integers(0, 3), max_size=3), st.booleans())
def test_any_shape_agrees_with_the_merged_weight(inputs, outputs, leading, active):
    layer = adapted_layer("dense", inputs, outputs, torch.float64, active_blocks=2 * active)
    x = torch.randn(*leading, inputs, dtype=torch.float64, requires_grad=True)
    out, exact = layer(x), F.linear(x, layer.exported("weight"), layer.bias)
    torch.testing.assert_close(out, exact)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, exact)))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"active_blocks": 2}, {"active_blocks": 2, "active_precision": "fp8"}], ids=str
)
def test_the_input_is_saved_once(options, autocast):
    layer, x = adapted_layer("int8", **options), torch.randn(7, 40, requires_grad=True) * 1
    outputs = []
    with torch.autocast("cpu", enabled=autocast):
        saved = saved_for_backward(lambda: outputs.append(layer(x)))
    assert len({t.data_ptr() for t in saved if t.numel() == x.numel()}) == 1
    assert not [t for t in saved if t.numel() == 7 * 24]
    outputs[0].sum().backward()
    expected = 2 * (x @ layer.adapter.down.t()).sum(0).expand(24, 4)
    assert error(layer.adapter.up.grad, expected) < 0.02
    if layer.weight.requires_grad:
        assert error(layer.weight.grad, x.sum(0).expand(24, 40)) < 0.1


def test_they_train_throughout_at_their_own_learning_rate():
    model, _, optimizer = rotating(lr=1e-4, adapter_rank=2, order="ascending")
    before = snapshot(model)
    train(model, optimizer, 1)
    moved = {name: (model.state_dict()[name] - before[name]).abs().max() for name in before}
    assert moved["blocks.0.up.weight"] == pytest.approx(1e-4, rel=0.02)
    assert moved["blocks.3.fc.adapter.up"] == pytest.approx(5e-4, rel=0.02)
    train(model, optimizer, 4, start=1)
    assert {int(optimizer.state[p]["step"]) for p in adapters(model).values()} == {5}


@pytest.mark.parametrize(
    ("options", "learning_rates"),
    [
        ({"lr": 1e-6}, [1e-6, 1e-5]),
        ({"lr": 2e-4}, [2e-4, 5e-4]),
        ({"lr": 1e-2}, [1e-2, 1e-2]),
        ({"lr": 1e-6, "adapter_lr": 3e-3}, [1e-6, 3e-3]),
        (ALONE, [1e-2]),
        ({**ALONE, "adapter_lr": 3e-3}, [3e-3]),
    ],
    ids=str,
)
def test_the_learning_rates_of_the_optimizers_groups(options, learning_rates):
    _, rotation, optimizer = rotating(**{"adapter_rank": 2, **options})
    torch.optim.lr_scheduler.LinearLR(optimizer)
    rotation.attach(optimizer)
    assert [group["initial_lr"] for group in optimizer.param_groups] == pytest.approx(
        learning_rates
    )


def test_a_scheduler_that_would_not_know_their_group_is_refused():
    rotation = qr.rotate(Net(), "fp16", adapter_rank=2)
    optimizer = torch.optim.AdamW(rotation.parameters())
    torch.optim.lr_scheduler.LinearLR(optimizer)
    with pytest.raises(qr.InputError, match=r"scheduler.*rotation\.attach"):
        rotation.attach(optimizer)


def test_with_no_active_block_only_they_train():
    model, rotation, optimizer = rotating(backend="nvfp4", **ALONE)
    before = snapshot(model)
    train(model, optimizer, 3)
    assert rotation.active == [] and set(rotation.parameters()) == set(adapters(model).values())
    assert changed(before, model) == set(adapters(model))


@pytest.mark.parametrize("options", [ALONE, {"adapter_rank": 4}], ids=str)
def test_a_loop_of_ones_own_resumes_exactly(options):
    first, second = (rotating(backend="int8", interval=2, **options) for _ in range(2))
    train(first[0], first[2], 3)
    torch.save([part.state_dict() for part in first], file := io.BytesIO())
    for part, state in zip(second, torch.load(io.BytesIO(file.getvalue())), strict=True):
        part.load_state_dict(state)
    assert train(first[0], first[2], 4, 3) == train(second[0], second[2], 4, 3)
    with pytest.raises(qr.InputError, match=r"adapter_rank=4.*adapter_rank=2"):
        rotating(interval=2, **{**options, "adapter_rank": 2})[1].load_state_dict(
            first[1].state_dict()
        )


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@needs_new_torch
def test_every_way_to_export_merges_them(kind, tmp_path):
    model, rotation, optimizer = rotating(hf_model(kind), "dense", adapter_rank=4, adapter_lr=0.02)
    train(model, optimizer, 3)
    logits = model(tokens()).logits
    model.save_pretrained(tmp_path / "original")
    qr.save_rotary(model, tmp_path / "ours")
    exported = [rotation.unwrap()]
    assert not adapters(model) and "save_pretrained" not in vars(model)
    for name in ("original", "ours"):
        loaded, info = type(model).from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(info.values())
        exported.append(loaded)
    assert max(error(each(tokens()).logits, logits) for each in exported) < 1e-5


class Wrapper(nn.Module):
    """Has a `save_pretrained` that takes no state dict."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def save_pretrained(self, folder):
        self.model.save_pretrained(folder)


@needs_new_torch
def test_they_are_merged_by_whichever_model_around_them_is_saved(tmp_path):
    inner, outer = hf_model(), hf_model()
    rotation = qr.rotate(wrapper := Wrapper(inner), "dense", **ALONE)
    qr.rotate(outer.model, "dense", **ALONE)
    for parameter in (*adapters(inner).values(), *adapters(outer).values()):
        nn.init.normal_(parameter, std=0.1)
    savers = [
        (inner, wrapper.save_pretrained),
        (inner, copy.deepcopy(inner).save_pretrained),
        (inner, lambda folder: inner.save_pretrained(folder, state_dict=inner.state_dict())),
        (inner.model, inner.model.save_pretrained),
        (inner.model, lambda folder: qr.save_rotary(inner.model, folder)),
        (outer, outer.save_pretrained),
    ]
    for number, (model, save) in enumerate(savers):
        save(folder := tmp_path / str(number))
        loaded, info = type(model).from_pretrained(folder, output_loading_info=True)
        assert not any(info.values()) and error(loaded(tokens())[0], model(tokens())[0]) < 1e-5
        assert adapters(model).keys() <= model.state_dict().keys()
    assert not any("save_pretrained" in vars(module) for module in rotation.unwrap().modules())


def test_a_rotation_with_no_place_for_them_goes_on_without():
    with pytest.warns(UserWarning, match="linear"):
        model, _, optimizer = rotating(adapter_rank=2, skip=["*.up", "*.fc"])
    before = snapshot(model)
    train(model, optimizer, 4)
    assert changed(before, model) == {name for name in before if name.startswith("blocks.")}


def test_a_loaded_model_needs_no_disk_for_master_weights(tmp_path, monkeypatch):
    hf_model().save_pretrained(tmp_path)
    monkeypatch.setattr("qrotary_bench.rotary.weights.masters.disk_shortfall", lambda *_: "room")
    model, rotation = qr.load_rotary(tmp_path, "int8", device="cpu", **ALONE)
    loss_of(model).backward()
    assert not any(weight.master.nbytes for weight in driver_of(rotation).rotary.weights.values())
    with pytest.raises(qr.InputError, match="master_dir"):
        qr.load_rotary(tmp_path, "int8", device="cpu", adapter_rank=4)


def test_with_no_master_a_loaded_model_still_exports_the_exact_weights(tmp_path):
    (original := hf_model()).save_pretrained(tmp_path)
    rotation = qr.load_rotary(tmp_path, "nvfp4", device="cpu", master="none", **ALONE)[1]
    assert not changed(snapshot(original), rotation.unwrap())


@pytest.mark.parametrize("options", [{}, ALONE], ids=str)
def test_a_rotation_can_be_copied_with_its_model(options):
    model, rotation = copy.deepcopy((net := Net(), qr.rotate(net, "int8", **options)))
    assert set(rotation.parameters()) <= set(model.parameters()) - set(net.parameters())
    assert loss_of(model) == loss_of(net)


def test_an_optimizer_that_is_not_attached_warns():
    optimizer = torch.optim.AdamW(qr.rotate(model := Net(), "fp16", **ALONE).parameters())
    with pytest.warns(UserWarning, match="adapter_lr"):
        train(model, optimizer, 1)


@needs_new_torch
def test_matrices_without_an_adapter_are_listed_with_the_reason():
    model = hf_model("mixtral")
    model.model.layers[0].self_attn.k_proj.requires_grad_(False)
    model.model.layers[1].mlp.experts.down_proj.requires_grad_(False)
    expected = loss_of(model).item()
    rotation = qr.rotate(model, "dense", embeddings="packed", adapter_rank=2, active_blocks=3)
    assert len(adapters(model)) == 2 * (3 * 6 - 2)
    assert loss_of(model).item() == pytest.approx(expected)
    reasons = driver_of(rotation).rotary.plan.unadapted
    frozen_by_user = reasons["model.layers.1.mlp.experts.down_proj"]
    assert reasons["model.layers.0.self_attn.k_proj.weight"] == frozen_by_user
    assert "train" in frozen_by_user and "head" in reasons["lm_head.weight"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"active_blocks": 0}, "adapter_rank"),
        ({"adapter_lr": 1e-3}, "adapter_rank"),
        ({"adapter_rank": -1}, "adapter_rank.*-1"),
        ({"adapter_rank": 2, "adapter_lr": 0}, "adapter_lr.*0"),
        ({**ALONE, "embeddings": "rotate"}, "embeddings.*active"),
        ({**ALONE, "skip": ["*.up", "*.fc"]}, "linear"),
    ],
    ids=str,
)
def test_refusals(options, message):
    with pytest.raises(qr.InputError, match=message):
        qr.rotate(Net(), "fp16", **options)
