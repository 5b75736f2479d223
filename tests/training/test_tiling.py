"""Tiled MLPs, norms and attention, against the unmodified model on whole rows."""

import copy
import pickle

import numpy as np
import pytest
import torch
from long_row_support import gradients
from model_sweep import tiny_model
from runs import task_of
from support import backend_or_skip, error, hf_model, tokens
from torch import nn

import qrotary_bench as qr
from qrotary_bench.backends.registry import BUILT_IN
from qrotary_bench.data.corpus import PAD, Batch
from qrotary_bench.memory import AllocationLog
from qrotary_bench.training.loss import NextTokenLoss

pytestmark = pytest.mark.usefixtures("small_tiles")
IDS = tokens(0, (3, 23))


def lengths_seen(module):
    """Return a list that gets the token count of each call of a module's forward."""
    seen, forward = [], module.forward
    module.__class__ = type(
        type(module).__name__,
        (type(module),),
        {"forward": lambda _, x: seen.append(x.shape[:-1].numel()) or forward(x)},
    )
    return seen


@pytest.mark.filterwarnings("ignore:.*no calibration data")
@pytest.mark.parametrize("name", [*BUILT_IN, "int8:outliers=0", "te-fp8:scaling=block"])
def test_no_format_changes_its_result(name):
    backend_or_skip(name)
    start, results = hf_model(hidden_size=64, intermediate_size=128).train(), []
    for checkpoint in (None, qr.checkpoint_blocks):
        torch.manual_seed(0)
        qr.rotate(model := copy.deepcopy(start), name, adapter_rank=2, order="descending")
        if checkpoint:
            checkpoint(model, offload_activations=True)
        results.append(gradients(model, IDS))
    assert error(*results) < 1e-4  # Sums in another order can flip a rare rounding.


@pytest.mark.parametrize(
    ("name", "options", "most"),
    [
        ("bnb-nf4", {}, 16),
        ("fp8-rowwise", {}, 16),
        ("msamp-fp8", {}, 69),
        ("int8", {}, 69),
        ("bf16", {"active_precision": "fp8"}, 69),
    ],
)
def test_an_mlp_is_tiled_unless_a_scale_spans_its_tokens(name, options, most):
    qr.rotate(model := hf_model().train(), name, adapter_rank=2, **options)
    qr.checkpoint_blocks(model)
    gradients(model, IDS)  # The first call also tests the model's loss.
    seen = lengths_seen(model.model.layers[1].mlp.act_fn)
    gradients(model, IDS)
    assert max(seen) == most
    assert sum(seen) == 2 * IDS.numel()  # As under plain checkpointing, and no third time.


class Mixing(nn.Module):
    def forward(self, x):
        return x.cumsum(1)


@pytest.mark.parametrize("how", ["mixes tokens", "has a hook", "has dropout"])
def test_an_unusual_mlp_gets_right_gradients(how):
    plain, seen = hf_model().double().train(), []
    if how != "has a hook":
        plain.model.layers[1].mlp.act_fn = Mixing() if how == "mixes tokens" else nn.Dropout(0.5)
    model = copy.deepcopy(plain)
    if how == "has a hook":
        model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, x, y: seen.append(len(y)))
    qr.checkpoint_blocks(model)
    if how != "has dropout":
        assert error(gradients(model, IDS), gradients(plain, IDS)) < 1e-6
        assert not seen or seen[-1] == len(IDS)
        return
    # Tiles draw other masks, so the oracle is a finite difference under the same seed.
    weight = model.model.layers[1].mlp.gate_proj.weight

    def loss(shift):
        weight.data += shift
        torch.manual_seed(0)
        return model(input_ids=IDS).logits.sum()

    loss(0).backward()
    step = 1e-2 * weight.grad / weight.grad.norm()
    slope = (loss(step) - loss(-2 * step)).item() / 2e-2
    assert slope == pytest.approx(weight.grad.norm().item(), rel=1e-2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_the_model_is_tiled_and_independent(duplicate):
    qr.checkpoint_blocks(model := hf_model().train(), offload_activations=True)
    exact, other = gradients(model, IDS), duplicate(model)
    model.model.layers[0].mlp.up_proj.weight.data.zero_()
    seen = lengths_seen(other.model.layers[1].mlp.act_fn)
    assert torch.equal(gradients(other, IDS), exact) and max(seen) == 16


def test_compiled_tiles_share_their_graphs(graphs):
    qr.rotate(model := hf_model().train(), "bf16", adapter_rank=2, active_blocks=0)
    qr.checkpoint_blocks(model, offload_activations=True)
    exact = gradients(model, IDS)
    qr.compile_blocks(model)
    assert error(gradients(model, IDS), exact) < 1e-5
    count = graphs.compiled
    gradients(model, tokens(1, IDS.shape))
    assert graphs.compiled == count <= 6 and graphs.calls > 2 * 3 * 5


@pytest.mark.parametrize("lengths", [(50, 50), (50, 9, 31), (47,)])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "gpt2"])
def test_attention_in_tiles_is_the_original_models(kind, lengths):
    original = tiny_model(kind).eval()
    model, mask = copy.deepcopy(original), torch.arange(50) < torch.tensor(lengths)[:, None]
    ids = tokens(0, mask.shape)
    rows = np.where(mask, ids, PAD).astype(np.int32)
    batch = task_of(model, 50)._with_layout(Batch.from_rows(rows))
    ours = NextTokenLoss(model).total(batch) / batch.num_loss_terms
    exact = original(ids, attention_mask=mask.long(), labels=ids.masked_fill(~mask, -100)).loss
    (ours + exact).backward()
    assert ours.item() == pytest.approx(exact.item(), abs=3e-6)
    for a, b in zip(model.parameters(), original.parameters(), strict=True):
        torch.testing.assert_close(a.grad, b.grad, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 40}),
        ("llama", {"attn_implementation": "eager"}),
    ],
)
def test_memory_grows_no_faster_than_the_row(kind, fields):
    def peak(length):
        model = hf_model(kind, num_hidden_layers=1, **fields).train()
        task = task_of(model, length)
        task.enable_checkpointing(model)
        batch = task._with_layout(Batch.from_rows(tokens(0, (1, length)).int().numpy()))
        with AllocationLog(torch.device("cpu")) as log:
            task.loss(model).total(batch).backward()
        return sum(log.peak().values())

    assert peak(512) < 4 * peak(128)
