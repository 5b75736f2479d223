"""Layers that read one input cast it once, and never take a stale cast."""

import copy
import weakref

import pytest
import torch
from support import backend_or_skip, frozen_layer, hf_model, needs_new_torch, tokens

import qrotary_bench as qr
from qrotary_bench.backends.base import Backend
from qrotary_bench.rotary.weights import ops


@pytest.fixture
def casts(monkeypatch):
    """Collect a weak reference to each cast's first tensor."""
    references, original = [], Backend.cast

    def cast(*args):
        result = original(*args)
        references.append(weakref.ref(result if torch.is_tensor(result) else result.codes))
        return result

    monkeypatch.setattr(Backend, "cast", cast)
    return references


def pair(name):
    return [frozen_layer(backend_or_skip(name, "triton"))[0] for _ in range(2)]


@needs_new_torch
@pytest.mark.parametrize("name", ["msamp-fp8", "fp8-rowwise", "int8", "bnb-nf4", "dense"])
def test_a_block_casts_four_inputs_for_its_seven_layers(name, casts, monkeypatch):
    model = hf_model(num_hidden_layers=2)
    qr.rotate(model, backend_or_skip(name, "triton"), order="ascending")

    def step():
        casts.clear()
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(tokens(), labels=tokens()).loss
        return len(casts), loss, torch.autograd.grad(loss, model.model.layers[0].mlp.up_proj.weight)

    shared = step()
    monkeypatch.setattr(ops, "_CachedCast", lambda *fields: None)
    apart = step()
    assert (shared[0], apart[0]) == (4, 7)
    torch.testing.assert_close(shared[1:], apart[1:], rtol=0, atol=0)


@needs_new_torch
@pytest.mark.parametrize(
    ("name", "order", "lengths"),
    [
        ("fp8-rowwise", "ascending", [9]),
        ("msamp-fp8", "descending", [9]),
        ("int8", "ascending", [12, 9]),
    ],
)
def test_compiled_blocks_share_them_too(name, order, lengths, casts):
    torch.compiler.reset()
    eager = hf_model(num_hidden_layers=2)
    qr.rotate(eager, backend_or_skip(name, "triton"), order=order)
    model = copy.deepcopy(eager)
    qr.compile_blocks(model)
    for length in lengths:  # A second one makes the shapes dynamic.
        ids, results = tokens(shape=(4, length)), []
        for each in (eager, model):
            casts.clear()
            with torch.compiler.set_stance(force_backend="aot_eager"):
                loss = each(ids, labels=ids).loss
            # The compiler makes FP8's casts itself, and `compiled_block.py` counts them.
            assert len(casts) == (0 if each is model and "fp8" in name else 4)
            results.append(
                torch.autograd.grad(loss, [p for p in each.parameters() if p.requires_grad])
            )
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def test_one_layer_called_again_casts_again(casts):
    (layer, _), x = pair("fp8-rowwise"), torch.randn(3, 40)
    first = layer(x)
    x.data.mul_(2)  # No version counter sees this.
    assert not torch.equal(layer(x), first) and len(casts) == 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_input_that_changed_in_place_is_cast_again(mode):
    first, second = pair("int8")
    with mode():
        x = torch.randn(3, 40)
        first(x)
        assert torch.equal(second(x.mul_(2)), second(x.clone()))


def test_another_format_or_dtype_gets_its_own_cast():
    (first, second), (other, _), x = pair("fp8-rowwise"), pair("int8"), torch.randn(3, 40)
    expected = other(x.clone())
    first(x)
    assert torch.equal(other(x), expected)
    first(x)
    with torch.autocast("cpu", torch.bfloat16):
        assert second(x).dtype == torch.bfloat16


def test_each_amax_window_sees_the_input():
    layers, x = pair("te-fp8:scaling=delayed"), torch.randn(3, 40)
    for layer in layers:
        layer(x)
        assert layer._weights["weight"].scaling[0].input.history[0] == x.abs().max()


def test_a_cast_goes_with_its_input_or_when_backward_begins(casts):
    (layer, _), x = pair("fp8-rowwise"), torch.randn(3, 40, requires_grad=True)
    outputs = [layer(x * 2)]
    assert casts[0]() is None
    outputs.append(layer(x))
    assert casts[1]() is not None
    outputs[1].sum().backward()
    assert casts[1]() is None
