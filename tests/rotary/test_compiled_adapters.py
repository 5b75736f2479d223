"""Compiled LoRA adapters, against float64 and against the same layers uncompiled."""

import copy

import pytest
import torch
from support import backend_or_skip, error, hf_model, needs_new_torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import qrotary_bench as qr
from qrotary_bench.rotary.weights import lora_ops

pytestmark = needs_new_torch


class Gated(nn.Module):
    def __init__(self, same_input):
        super().__init__()
        self.same_input = same_input
        self.gate, self.up, self.down = nn.Linear(48, 80), nn.Linear(48, 80), nn.Linear(80, 48)

    def forward(self, x):
        return x + self.down(self.gate(x).sigmoid() * self.up(x if self.same_input else x.flip(1)))


def adapted(backend, same_input=True):
    """Return the model, a float64 forward that merges its adapters, and that one's factors."""
    model = nn.Sequential(Gated(same_input), Gated(same_input))
    exact = copy.deepcopy(model).double()
    qr.rotate(model, backend, adapter_rank=4, adapter_alpha=7, active_blocks=0)
    for name, parameter in model.named_parameters():
        if name.endswith("adapter.up"):
            parameter.data.normal_(std=0.1)
    factors = {
        n: p.detach().double().requires_grad_()
        for n, p in model.named_parameters()
        if "adapter" in n
    }

    def merged(x):
        weights = dict(exact.named_parameters())
        for path in (name[:-7] for name in list(weights) if name.endswith("weight")):
            update = factors[f"{path}.adapter.up"] @ factors[f"{path}.adapter.down"]
            weights[f"{path}.weight"] = weights[f"{path}.weight"] + 1.75 * update
        return torch.func.functional_call(exact, weights, x.double())

    return model, merged, list(factors.values())


def results(run, parameters, x, grad):
    x = x.clone().requires_grad_()
    out = run(x)
    return [out, *torch.autograd.grad(out, [x, *parameters], grad.to(out.dtype))]


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


@pytest.mark.parametrize("same_input", [True, False])
def test_shared_matmuls_are_exact_whether_or_not_the_layers_share_an_input(same_input, graphs):
    (model, merged, factors), (x, grad) = adapted("dense", same_input), torch.randn(2, 3, 11, 48)
    qr.compile_blocks(model)
    ours, exact = results(model, trained(model), x, grad), results(merged, factors, x, grad)
    assert max(map(error, ours, exact)) < 1e-5 and graphs.calls == 2


@pytest.mark.parametrize("same_input", [True, False])
def test_on_fp8_codes_they_are_about_as_near_to_float64_as_uncompiled(same_input, graphs):
    model, merged, factors = adapted(backend_or_skip("fp8-rowwise", "triton"), same_input)
    x, grad = torch.randn(2, 3, 11, 48)
    eager, exact = results(model, trained(model), x, grad), results(merged, factors, x, grad)
    qr.compile_blocks(model)
    ours = results(model, trained(model), x, grad)
    assert max(map(error, eager, exact)) < 0.07 and max(map(error, ours, eager)) > 0.01
    assert max(map(error, ours, exact)) < 0.09 and graphs.calls == 2


def test_kernels_that_fail_their_check_are_not_used(graphs, monkeypatch):
    model = adapted(backend_or_skip("fp8-rowwise", "triton"))[0]
    monkeypatch.setattr("qrotary_bench.kernels.gpu.low_rank.expand", lambda base, *rest: base)
    monkeypatch.setattr(lora_ops, "_kernels_work", lora_ops._kernels_work.__wrapped__)
    x, grad = torch.randn(2, 3, 11, 48)
    eager = results(model, trained(model), x, grad)
    qr.compile_blocks(model)
    with pytest.warns(UserWarning, match="self-check"):
        assert max(map(error, results(model, trained(model), x, grad), eager)) < 1e-2


def test_through_inductor_an_overflow_reaches_every_gradient():
    torch.compiler.reset()
    model = adapted(backend_or_skip("fp8-rowwise", "triton"))[0][:1]
    x, grad = torch.randn(2, 3, 11, 48)
    eager = results(model, trained(model), x, grad)
    compiled = torch.compile(model, fullgraph=True)
    assert max(map(error, results(compiled, trained(model), x, grad), eager)) < 0.08
    for tensor in (grad, x):
        kept, tensor[1, 2, 3] = tensor[1, 2, 3].item(), torch.inf
        _, x_grad, *others = results(compiled, trained(model), x, grad)
        assert x_grad[1, 2].isnan().all() and x_grad[0].isfinite().all()
        assert all(other.isnan().any() for other in others)
        tensor[1, 2, 3] = kept


@pytest.mark.parametrize("name", ["bf16", "int8"])
def test_uncompiled_no_input_is_downcast_twice(name):
    downcast = []

    class DowncastRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            if func is torch.ops.aten._to_copy.default and out.dtype == torch.bfloat16:
                downcast.append(args[0])
            return out

    model = hf_model(num_hidden_layers=2)
    qr.rotate(model, name, adapter_rank=2, active_blocks=0)
    block, inputs = model.model.layers[1], []
    for norm in (block.input_layernorm, block.post_attention_layernorm):
        norm.register_forward_hook(lambda _, __, out: inputs.append(out))
    with DowncastRecorder():
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(torch.arange(10).view(2, 5)).logits
        logits.sum().backward()
    assert [sum(t.data_ptr() == x.data_ptr() for t in downcast) for x in inputs] == [1, 1]
