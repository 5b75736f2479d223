import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from qrotary_bench.training import padding_free


def textbook(query, key, value, lengths, scale):
    """Compute softmax over the whole square, with a block-diagonal causal mask."""
    owner = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    seen = (owner[:, None] == owner).tril().to(query.device)
    key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~seen, -torch.inf).softmax(-1), value)


def errors(lengths, groups, device, dtype):
    shapes = [(sum(lengths), heads, 16) for heads in (4, groups, groups)]
    exact = [torch.randn(s, dtype=torch.float64, device=device).requires_grad_() for s in shapes]
    ours = [tensor.detach().to(dtype).requires_grad_() for tensor in exact]
    bounds = torch.tensor([0, *lengths], device=device).cumsum(0).int()
    outputs = padding_free.attend(*ours, bounds, 64, 0.3), textbook(*exact, lengths, 0.3)
    grad = torch.randn_like(outputs[1])
    for output in outputs:
        output.backward(grad.to(output.dtype))
    pairs = [outputs, *((a.grad, b.grad) for a, b in zip(ours, exact, strict=True))]
    return [(a - b).abs().max().item() for a, b in pairs]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.sampled_from([1, 2, 4]))
def test_outputs_and_gradients_are_those_of_float64(lengths, groups):
    assert max(errors(lengths, groups, "cpu", torch.float32)) < 2e-5


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_outputs_and_gradients_on_a_gpu_are_close_to_float64(dtype):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("FlashAttention needs Ampere or newer")
    assert padding_free.varlen_unavailable_reason(torch.device("cuda", 0)) is None
    assert max(errors([40, 1, 17], 2, "cuda", dtype)) < 0.15


def test_the_self_check_finds_a_kernel_that_looks_across_rows(monkeypatch):
    cpu, attend = torch.device("cpu"), padding_free.attend
    assert padding_free.varlen_unavailable_reason.__wrapped__(cpu) is None
    monkeypatch.setattr(
        padding_free, "attend", lambda q, k, v, b, *rest: attend(q, k, v, b[::3], *rest)
    )
    assert "attention over each row" in padding_free.varlen_unavailable_reason.__wrapped__(cpu)
