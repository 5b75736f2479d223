import copy

import pytest
import torch
from support import Net, error, hf_model, rotating, saved_for_backward, train
from torch import nn

import qrotary_bench as qr
from qrotary_bench.memory.allocations import storage_bytes
from qrotary_bench.training.optimizers import AdamWFp8


def cast(values, dtype):
    scale = 2 ** (torch.finfo(dtype).max / values.abs().max()).log2().floor()
    return (values.detach().float() * scale).to(dtype).double() / scale


def test_each_tensor_has_fp8linears_format():
    layer = qr.RotaryLinear.from_linear(nn.Linear(37, 21), "dense", active_precision="fp8")
    x, grad = torch.randn(9, 37, requires_grad=True), torch.randn(9, 21)
    out = layer(x)
    out.backward(grad)
    x8, w8 = cast(x, torch.float8_e4m3fn), cast(layer.weight, torch.float8_e4m3fn)
    grad8 = cast(grad, torch.float8_e5m2)
    assert error(out, x8 @ w8.t() + layer.bias) < 1e-6
    assert error(x.grad, grad8 @ w8) < 1e-6
    assert error(layer.weight.grad, cast(grad8.t() @ x8, torch.float8_e4m3fn)) < 1e-6
    assert torch.equal(layer.bias.grad, grad.sum(0))
    saved = [
        t for t in saved_for_backward(lambda: layer(x)) if t.data_ptr() != layer.weight.data_ptr()
    ]
    assert sum(tensor.nbytes for tensor in saved) == x.numel() + 4


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_recomputation_does_not_advance_the_windows(kind):
    start, runs = hf_model(kind, use_cache=False).train(), []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        model = copy.deepcopy(start)
        if checkpointing:
            model.gradient_checkpointing_enable()
        options = {"active_precision": "fp8", "interval": 19, "order": "ascending"}
        model, _, optimizer = rotating(model, "msamp-fp8:scaling=delayed", **options)
        runs.append(train(model, optimizer, 20))
    assert runs[0] == runs[1]


def test_adamw_fp8_follows_adamw_in_three_bytes_a_weight():
    start = torch.randn(64, 64)
    ours, theirs = nn.Parameter(start.clone()), nn.Parameter(start.clone())
    optimizers = AdamWFp8([ours], 1e-2, 0.1), torch.optim.AdamW([theirs], 1e-2, weight_decay=0.1)
    for _ in range(20):
        ours.grad = theirs.grad = torch.randn(64, 64) * 1e-5
        for optimizer in optimizers:
            optimizer.step()
    assert error(ours - start, theirs - start) < 0.1
    assert storage_bytes(optimizers[0].state[ours].values(), ours.device) / ours.numel() < 3.01


def test_with_adamw_fp8_gradients_take_one_byte_and_the_loss_falls():
    model = Net()
    rotation = qr.rotate(model, "msamp-fp8", active_precision="fp8", interval=5, order="ascending")
    optimizer = AdamWFp8(rotation.parameters(), 1e-2)
    rotation.attach(optimizer)
    model(torch.tensor([[1, 2]])).sum().backward()
    weight = model.blocks[0].fc.weight
    assert weight.grad is None and weight.packed_grad.total.codes.nbytes == weight.numel()
    optimizer.zero_grad()
    losses = [train(model, optimizer, 1)[0] for _ in range(20)]
    assert losses[-1] < 0.8 * losses[0]
