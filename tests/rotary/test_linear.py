import copy
import io
import sys
from pathlib import Path

import pytest
import torch
from support import error, frozen_layer, needs_new_torch, saved_for_backward, uncalibrated
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import qrotary_bench as qr

pytestmark = uncalibrated

each_format = pytest.mark.parametrize(
    "name", ["dense", "fp16", "bnb-blockwise", "bnb-nf4", "msamp-fp8", "int8", "gptq-int4"]
)


@pytest.mark.parametrize("autocast", [False, True])
def test_dense_is_bit_equal_to_nn_linear(autocast):
    layer, original = frozen_layer("dense")
    x, grad = torch.randn(3, 5, 40, requires_grad=True), torch.randn(3, 5, 24)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        outs = layer(x), original(x)
    assert outs[0].dtype == outs[1].dtype
    assert torch.equal(*outs)
    assert torch.equal(*(torch.autograd.grad(out, x, grad.to(out.dtype))[0] for out in outs))


@each_format
def test_only_quantized_tensors_are_saved(name):
    layer, _ = frozen_layer(name)
    saved = saved_for_backward(lambda: layer(torch.randn(7, 40, requires_grad=True)))
    assert [t.data_ptr() for t in saved] == [
        t.data_ptr() for t in layer._weights["weight"].packed[0]
    ]


@each_format
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_equal_gradients(name, reentrant):
    layer, _ = frozen_layer(name)
    x, y = torch.randn(7, 40).requires_grad_(), torch.empty(7, 40, requires_grad=True)
    y.data.copy_(x)
    layer(x).relu_().square().sum().backward()
    checkpoint(lambda x: layer(x).relu_(), y, use_reentrant=reentrant).square().sum().backward()
    assert torch.equal(x.grad, y.grad)


@each_format
@pytest.mark.parametrize("shape", [(40,), (0, 40), (2, 3, 1, 40)])
def test_any_leading_axes_under_autocast(name, shape):
    layer, _ = frozen_layer(name)
    x = torch.randn(shape, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x)
        out.sum().backward()
    assert (out.shape, out.dtype, x.grad.shape) == ((*shape[:-1], 24), torch.bfloat16, shape)


@pytest.mark.parametrize("master", ["auto", "host", "disk"])
def test_small_updates_survive_a_hundred_rotations_exactly(master):
    layer, original = frozen_layer("msamp-fp8", master=master)
    for _ in range(100):
        layer.activate()
        layer.weight.data += 1e-6
        original.weight.data += 1e-6
        layer.freeze()
    assert torch.equal(layer.state_dict()["weight"], original.weight)


@each_format
def test_without_master_weights_idle_rotations_do_not_drift(name):
    layer, _ = frozen_layer(name, master="none")
    first = layer.state_dict()["weight"].clone()
    for _ in range(20):
        layer.activate()
        layer.freeze()
    assert torch.equal(layer.state_dict()["weight"], first)


def test_a_failed_freeze_leaves_the_layer_as_it_was():
    layer = qr.RotaryLinear.from_linear(nn.Linear(4, 4), "fp16")
    layer.weight.data[0, 0] = 1e5
    before = layer.weight.detach().clone()
    with pytest.raises(qr.InputError, match=r"weight.*65504"):
        layer.freeze()
    assert not layer.frozen and layer.weight.requires_grad and layer.bias.requires_grad
    assert torch.equal(layer.weight, before)


def test_one_parameter_for_life_and_an_exact_bias():
    linear, rng = nn.Linear(40, 24), torch.get_rng_state()
    weight, bias = linear.weight, linear.bias.detach().clone()
    layer = qr.RotaryLinear.from_linear(linear, "msamp-fp8")
    layer.freeze()
    assert layer.weight is weight and weight.shape == (24, 40) and isinstance(weight, nn.Parameter)
    assert weight.isnan().all() and weight.untyped_storage().nbytes() == 4
    assert torch.equal(layer(torch.zeros(40)), bias) and not layer.bias.requires_grad
    layer.activate()
    assert layer.weight is weight and weight.requires_grad and layer.bias.requires_grad
    assert torch.equal(torch.get_rng_state(), rng)


@pytest.mark.parametrize(
    "read", [nn.functional.linear, lambda x, w: x @ w.T, lambda x, w: w.float()[:3] @ x.t()]
)
def test_a_direct_reader_fails_loudly(read):
    layer, _ = frozen_layer("fp16")
    with pytest.raises(qr.InputError, match="skip="):
        read(torch.randn(2, 40), layer.weight)


@each_format
@pytest.mark.parametrize("assign", [False, True])
def test_loading_while_frozen_requantizes(name, assign):
    (layer, _), (other, original), x = frozen_layer(name), frozen_layer(name), torch.randn(3, 40)
    weight = layer.weight
    layer.load_state_dict(original.state_dict(), assign=assign)
    assert (
        layer.frozen and layer.weight is weight and list(layer.state_dict()) == ["weight", "bias"]
    )
    assert torch.equal(layer(x), other(x))


def test_loading_reports_bad_keys_and_shapes_as_torch_does():
    layer, original = frozen_layer("fp16")
    assert layer.load_state_dict({"bias": original.bias, "x": original.bias}, strict=False) == (
        ["weight"],
        ["x"],
    )
    with pytest.raises(RuntimeError, match="size mismatch for weight"):
        layer.load_state_dict({"weight": torch.zeros(3, 3), "bias": original.bias})


@each_format
def test_dtype_moves_keep_the_scales_and_the_master_weights(name):
    (layer, original), x = frozen_layer(name), torch.randn(3, 40)
    layer.bias.data.zero_()
    before = layer(x)
    assert layer.bfloat16().weight.untyped_storage().nbytes() == 2
    assert error(layer(x.bfloat16()), before) < 0.05
    assert torch.equal(layer.float()(x), before)
    assert torch.equal(layer.state_dict()["weight"], original.weight)


def test_quantized_tensors_move_with_the_layer():
    layer = frozen_layer("msamp-fp8")[0].to("meta")
    assert {tensor.device.type for tensor in layer._weights["weight"].packed[0]} == {"meta"}
    assert layer(torch.empty(2, 40, device="meta")).shape == (2, 24)


def pickled(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("master", ["host", "disk", "none"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_independent_and_stays_small(master, duplicate):
    (layer, _), x = frozen_layer("msamp-fp8", master=master), torch.randn(3, 40)
    clone, before = duplicate(layer), layer.state_dict()["weight"].clone()
    assert clone.weight.untyped_storage().nbytes() == 4 and torch.equal(clone(x), layer(x))
    clone.activate()
    assert torch.equal(clone(x), nn.functional.linear(x, before, layer.bias))
    clone.weight.data += 1
    clone.freeze()
    assert layer.frozen and torch.equal(layer.state_dict()["weight"], before)


@pytest.mark.parametrize(
    "name", ["fp16", "msamp-fp8:scaling=delayed", "te-fp8:scaling=block", "int8"]
)
def test_the_hot_path_never_synchronizes(name):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls.append(func.__name__)
            return func(*args, **(kwargs or {}))

    calls, (layer, _) = [], frozen_layer(qr.get_backend(name, "emulated"))
    with Recorder():
        layer(torch.randn(3, 40, requires_grad=True)).sum().backward()
    assert calls and not [c for c in calls if c.startswith(("_local_scalar", "nonzero", "equal"))]


@needs_new_torch
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(
    "name",
    ["fp8-rowwise", "te-fp8", "te-fp8:scaling=delayed", "msamp-fp8", "msamp-fp8:scaling=delayed"],
)
def test_a_reader_can_follow_an_emulated_fp8_forward_through_seven_files(name, autocast):
    layer, files = frozen_layer(qr.get_backend(name, "emulated"))[0], set()
    x, profiler = torch.randn(3, 40, requires_grad=True), sys.getprofile()
    sys.setprofile(lambda frame, event, arg: files.add(Path(frame.f_code.co_filename)))
    try:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            layer(x)
    finally:
        sys.setprofile(profiler)
    ours = {path for path in files if path.is_relative_to(Path(qr.__file__).parent)}
    assert 0 < len(ours) <= 7, ours


@needs_new_torch
@pytest.mark.parametrize("name", ["bnb-blockwise", "int8", "msamp-fp8:scaling=delayed"])
def test_compiled_it_agrees_and_saves_no_dense_weight(name):
    torch.compiler.reset()
    (layer, _), x = frozen_layer(name), torch.randn(7, 40, requires_grad=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph="delayed" not in name)
    outs = layer(x), compiled(x)
    assert torch.equal(*outs)
    assert torch.equal(*(torch.autograd.grad(out.square().sum(), x)[0] for out in outs))
    saved = saved_for_backward(lambda: compiled(x))
    assert saved and sum(tensor.nbytes for tensor in saved) < 1.2 * 40 * 24
    layer.activate()
    assert torch.equal(compiled(x), layer(x))


def test_a_second_derivative_is_refused():
    layer, x = frozen_layer("fp16")[0], torch.randn(2, 40, requires_grad=True)
    (grad,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        grad.sum().backward()


def test_other_modules_and_wrong_inputs_are_refused():
    with pytest.raises(qr.InputError, match="Embedding"):
        qr.RotaryLinear.from_linear(nn.Embedding(4, 4), "fp16")
    with pytest.raises(RuntimeError, match=r"\b40\b.*\b41\b"):
        frozen_layer("int8")[0](torch.randn(2, 41))


@pytest.mark.parametrize("master", ["host", "disk", "none"])
@pytest.mark.parametrize("name", ["dense", "bnb-blockwise", "gptq-int8"])
def test_loading_requantizes_only_what_changed_even_in_place(name, master):
    (layer, original), x = frozen_layer(name, master=master), torch.randn(8, 40)
    packed = layer._weights["weight"].packed
    layer.load_state_dict(copy.deepcopy(layer.state_dict()))
    assert layer._weights["weight"].packed is packed
    state = layer.state_dict()
    state["weight"].neg_()
    layer.load_state_dict(state)
    original.weight.data.neg_()
    assert error(layer(x), original(x)) < 0.05
