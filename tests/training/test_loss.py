import pytest
import torch
from support import backend_or_skip, error, hf_model, tokens
from torch.utils._python_dispatch import TorchDispatchMode

import qrotary_bench as qr
from qrotary_bench.data.corpus import Batch
from qrotary_bench.kernels.trial import self_check_failure
from qrotary_bench.machine.devices import Precision
from qrotary_bench.memory import AllocationLog
from qrotary_bench.training import loss as head_loss
from qrotary_bench.training.loss import NextTokenLoss, is_plain_cross_entropy

MODELS = [
    ("llama", {}, True),
    ("llama", {"tie_word_embeddings": True}, True),
    ("gpt2", {}, True),
    ("gpt_neox", {}, True),
    ("mixtral", {}, True),
    ("mixtral", {"output_router_logits": True}, False),
    ("gemma2", {}, False),
    ("cohere", {}, False),
    ("granite", {"logits_scaling": 8.0}, False),
]


@pytest.mark.parametrize(("kind", "fields", "chunked"), MODELS)
def test_it_equals_the_models_own_loss_at_large_logits(kind, fields, chunked):
    model, ids = hf_model(kind, **fields), tokens(shape=(3, 100))
    model.get_output_embeddings().weight.data *= 100
    labels, mask = ids.masked_fill(ids < 9, -100), torch.ones_like(ids)
    mask[0, :5] = 0
    labels[0, :6] = -100
    ours = qr.next_token_loss(model, ids, labels, attention_mask=mask)
    own = model(ids, labels=labels, attention_mask=mask).loss
    assert is_plain_cross_entropy(model) == chunked
    torch.testing.assert_close(ours, own)
    grads = [torch.autograd.grad(3 * loss, list(model.parameters())) for loss in (ours, own)]
    torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-4)
    with torch.no_grad():
        torch.testing.assert_close(qr.next_token_loss(model, ids, labels, attention_mask=mask), own)


@pytest.mark.parametrize("embeddings", ["dense", "packed", "rotate"])
def test_full_logits_never_exist(embeddings):
    model, ids = hf_model(vocab_size=20_000, tie_word_embeddings=True), tokens(shape=(8, 256))
    qr.rotate(model, "fp16", embeddings=embeddings, order="ascending")
    with AllocationLog(torch.device("cpu")) as log:
        loss = qr.next_token_loss(model, ids)
        loss.backward()
    assert max(event.allocation.nbytes for event in log.events) <= 128 * 20_000 * 4
    torch.testing.assert_close(loss, model(ids, labels=ids).loss)


def test_it_follows_autocast():
    model, ids = hf_model(), tokens()
    with torch.autocast("cpu", torch.bfloat16):
        losses = qr.next_token_loss(model, ids), model(ids, labels=ids).loss
    torch.testing.assert_close(*losses)
    grads = (torch.autograd.grad(loss, model.lm_head.weight)[0] for loss in losses)
    torch.testing.assert_close(*grads, rtol=0.05, atol=2e-3)


class Casts(TorchDispatchMode):
    def __init__(self, shape):
        super().__init__()
        self.shape, self.count = shape, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._to_copy.default and args[0].shape == self.shape
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("embeddings", ["dense", "rotate"])
@pytest.mark.parametrize("grad", [False, True])
def test_the_head_is_cast_once_for_all_chunks(embeddings, grad):
    model, ids = hf_model(vocab_size=70), tokens(shape=(4, 100))
    qr.rotate(model, "fp16", embeddings=embeddings, order="ascending")
    with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(grad):
        qr.next_token_loss(model, ids)
        with Casts((70, 32)) as casts:
            loss = qr.next_token_loss(model, ids)
        torch.testing.assert_close(loss, model(ids, labels=ids).loss)
    assert casts.count == 1


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_a_gpus_chunks_and_kernel_give_the_models_own_loss(fused, dtype, monkeypatch):
    if fused:
        backend_or_skip("int8", "triton")
        assert (
            self_check_failure(lambda: head_loss._compare_kernel(torch.device("cpu")), "") is None
        )
        monkeypatch.setattr(head_loss, "kernel_unavailable_reason", lambda device: None)
    monkeypatch.setattr(head_loss, "_GPU_LOGITS", 300 * 64)
    model, ids, sizes = hf_model("gpt2"), tokens(shape=(4, 100)), []
    loss = NextTokenLoss(model, Precision.from_name(dtype), sized_for="cuda")
    with model.lm_head.register_forward_hook(lambda _, x, out: sizes.append(len(out))):
        ours = loss.total(Batch.from_rows(ids.int().numpy())) / 396
    with loss.autocast():
        own = model(ids, labels=ids).loss
    assert sizes == [256, 140]
    torch.testing.assert_close(ours, own)
    grads = (torch.autograd.grad(value, model.lm_head.weight)[0] for value in (ours, own))
    assert error(*grads) < (1e-5 if dtype == "fp32" else 0.01)


def test_a_gpus_chunk_holds_at_most_128_mib_of_bf16_logits():
    sizes = [head_loss.chunk_tokens("cuda", words) for words in (32_000, 128_256, 10**6)]
    assert sizes == [2048, 512, 128] and head_loss.chunk_tokens("cpu", 32_000) == 128


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt2", "biogpt"])
@pytest.mark.parametrize(
    "inputs",
    [
        {"num_items_in_batch": 88},
        {"num_items_in_batch": torch.tensor(7)},
        {"shift_labels": tokens(1)},
        {"ignore_index": 5},
    ],
    ids=str,
)
def test_arguments_of_the_models_loss_mean_what_they_mean_to_the_model(kind, inputs):
    model, ids = hf_model(kind), tokens()
    own = model(ids, labels=ids, **inputs).loss
    torch.testing.assert_close(qr.next_token_loss(model, ids, ids, **inputs), own)


def test_a_heads_own_forward_is_used_and_stays():
    model, ids, calls = hf_model(), tokens(), []
    original = model.lm_head.forward
    hook = model.lm_head.forward = lambda hidden: calls.append(1) or original(hidden)
    qr.next_token_loss(model, ids)
    assert calls and vars(model.lm_head)["forward"] is hook


def test_labels_with_no_target_give_what_torch_gives():
    model, ids = hf_model(), tokens()
    loss = qr.next_token_loss(model, ids, torch.full_like(ids, -100))
    loss.backward()
    assert loss.isnan() and not any(parameter.grad.any() for parameter in model.parameters())
