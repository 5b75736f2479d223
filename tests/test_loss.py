import pytest
import torch
from support import hf_model, tokens

import qrotary_bench as qr
from qrotary_bench.bench.ledger import Ledger
from qrotary_bench.loss import is_plain_cross_entropy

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
def test_whole_logits_never_exist(embeddings):
    model, ids = hf_model(vocab_size=20_000, tie_word_embeddings=True), tokens(shape=(8, 256))
    qr.rotate(model, "fp16", embeddings=embeddings, order="ascending")
    with Ledger(torch.device("cpu")) as ledger:
        loss = qr.next_token_loss(model, ids)
        loss.backward()
    assert max(event.allocation.nbytes for event in ledger.events) <= 128 * 20_000 * 4
    torch.testing.assert_close(loss, model(ids, labels=ids).loss)


def test_it_follows_autocast():
    model, ids = hf_model(), tokens()
    with torch.autocast("cpu", torch.bfloat16):
        losses = qr.next_token_loss(model, ids), model(ids, labels=ids).loss
    torch.testing.assert_close(*losses)
    grads = (torch.autograd.grad(loss, model.lm_head.weight)[0] for loss in losses)
    torch.testing.assert_close(*grads, rtol=0.05, atol=2e-3)
