"""Rows of unequal length, against the unmodified model on a padded batch with a mask."""

import copy

import numpy as np
import pytest
import torch
import transformers
from model_sweep import tiny_model
from runs import measured, prepared, task_of
from support import hf_model, rotating

import qrotary_bench as qr
from qrotary_bench.data.corpus import PAD, Batch
from qrotary_bench.machine.devices import FP32
from qrotary_bench.memory import AllocationLog
from qrotary_bench.training import padding_free
from qrotary_bench.training.generation import Request, generate_greedy
from qrotary_bench.training.loss import NextTokenLoss
from qrotary_bench.training.tasks.causal_lm import CausalLm, supports_padding_free


def rows_of(*lengths, limit=24):
    """Return rows of these lengths, whose first two tokens are a prompt."""
    rows = np.random.RandomState(sum(lengths)).randint(3, 30, (len(lengths), limit), np.int32)
    rows[:, :2] = ~rows[:, :2]
    return np.where(np.arange(limit) < np.array(lengths)[:, None], rows, PAD)


def laid_out(model, rows, **options):
    return task_of(model, **options)._with_layout(Batch.from_rows(rows))


def padded_output(model, rows):
    mask = torch.from_numpy(rows != PAD)
    ids = torch.from_numpy(np.where(rows < 0, ~rows, rows)).long() * mask
    labels = ids.masked_fill(torch.from_numpy(rows < 0), -100)
    return model(input_ids=ids, attention_mask=mask.long(), labels=labels, use_cache=False), labels


def tiny(kind, **fields):
    model = tiny_model(kind).eval()
    for name, value in fields.items():
        setattr(model.config, name, value)
    return model


BALANCED = {"output_router_logits": True}
LLAMA_4 = {"num_hidden_layers": 4, "intermediate_size": 64}


@pytest.mark.parametrize(
    ("kind", "fields", "layout"),
    [
        ("llama", {}, "joined"),
        ("llama", {}, "gathered"),
        ("gpt2", {}, "joined"),  # Learned positions.
        ("gemma2", {}, "joined"),  # A sliding window that the rows exceed, and soft caps.
        ("gpt_oss", BALANCED, "joined"),  # Eager attention with sinks.
        ("mixtral", BALANCED, "joined"),
        ("jamba", BALANCED, "masked"),
        ("bloom", {}, "masked"),
        ("mamba", {}, "masked"),
        ("qwen3_5_text", {}, "masked"),
    ],
)
def test_loss_gradients_and_scores_are_the_original_models(kind, fields, layout):
    original, rows = tiny(kind, **fields), rows_of(19, 4, 11)
    model = copy.deepcopy(original)
    batch = laid_out(model, rows, joined="joined" if layout == "masked" else layout)
    assert (batch.layout, batch.padding) == (layout, 23 if layout == "masked" else 0)
    seen, loss = [], NextTokenLoss(model)
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0]))
    ours, (exact, labels) = loss.total(batch) / batch.num_loss_terms, padded_output(original, rows)
    assert seen[0].numel() == batch.tokens + batch.padding
    assert ours.item() == pytest.approx(exact.loss.item(), abs=2e-6)
    assert not fields or exact.aux_loss > 1
    (ours + exact.loss).backward()
    for a, b in zip(model.parameters(), original.parameters(), strict=True):
        torch.testing.assert_close(a.grad, b.grad, atol=2e-5, rtol=1e-3)
    each = torch.nn.functional.cross_entropy(
        exact.logits[:, :-1].mT, labels[:, 1:], reduction="none"
    )
    assert loss.scores(batch).sums == pytest.approx(each.sum(1).tolist(), rel=1e-5)
    with torch.no_grad():  # On any other input it is still the original model.
        assert torch.equal(*(padded_output(m, rows)[0].logits for m in (model, original)))


@pytest.mark.parametrize(
    ("kind", "fields", "apart"),
    [
        ("llama", {"hidden_size": 8192, "intermediate_size": 28672}, True),
        ("qwen3_moe", {}, True),
        ("bart", {}, False),  # It ignores the positions that it is given.
        ("roberta", {"is_decoder": True}, False),  # Its positions start at 2.
        ("llama4_text", LLAMA_4, False),  # It counts positions in attention.
        ("llama4_text", {**LLAMA_4, "attn_temperature_tuning": False}, True),
        ("mamba2", {}, False),
    ],
)
def test_models_of_full_width_are_tried_without_their_weights(kind, fields, apart):
    config = transformers.CONFIG_MAPPING[kind](**{"num_hidden_layers": 2, **fields})
    state = torch.get_rng_state()
    assert supports_padding_free(config) is apart
    assert torch.equal(state, torch.get_rng_state())


def test_checkpointing_recomputes_the_rows_of_each_batch():
    start, grads = hf_model().train(), []
    batches = [laid_out(start, rows_of(*lengths)) for lengths in ((9, 5), (5, 9))]
    for checkpointing in (False, True):
        model = copy.deepcopy(start)
        if checkpointing:
            task_of(model).enable_checkpointing(model)
        sum(map(NextTokenLoss(model).total, batches)).backward()
        grads.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize(
    ("kind", "layout"), [("llama", "joined"), ("llama", "gathered"), ("falcon_h1", "masked")]
)
def test_no_batch_takes_more_memory_than_the_largest(kind, layout):
    model = tiny(kind).train()
    task, loss = task_of(model, joined=layout), NextTokenLoss(model)

    def peak(batch):
        model.zero_grad()
        with AllocationLog(torch.device("cpu")) as log:
            loss.total(batch).backward()
        return sum(log.peak().values())

    lengths = [(24, 24, 24), (24, 24, 23), (24, 3, 3)]
    batches = [
        task._with_layout(Batch.from_rows(np.where(r == PAD, r, 5)))
        for r in (rows_of(*n) for n in lengths)
    ]
    assert max(map(peak, batches)) <= peak(task.largest_batch(3))


@pytest.mark.parametrize(
    ("backend", "layout", "options"),
    [
        ("bf16", "joined", {"adapter_rank": 2, "active_blocks": 0}),
        ("bnb-nf4", "gathered", {"adapter_rank": 2, "active_blocks": 0}),
        ("fp8-rowwise", "joined", {"active_blocks": 1, "interval": 100, "order": "ascending"}),
    ],
)
def test_the_first_graphs_serve_every_length(backend, layout, options, graphs):
    model = rotating(hf_model(num_hidden_layers=2).train(), backend, **options)[0]
    eager = NextTokenLoss(copy.deepcopy(model))
    qr.compile_blocks(model)
    loss, counts = NextTokenLoss(model), []
    for length in range(5, 24, 2):
        batch = laid_out(model, rows_of(length, 24 - length // 2, 3), joined=layout)
        total = loss.total(batch)
        total.backward()
        assert total.item() == pytest.approx(eager.total(batch).item(), rel=1e-3)
        counts.append(graphs.compiled)
    assert counts == [2] * 10 and graphs.calls == 20  # The first block's input needs no gradient.


def test_cudnn_attention_is_left_out_just_where_lengths_vary():
    model, seen = hf_model(num_hidden_layers=1).train(), []
    task_of(model).enable_checkpointing(model)
    loss, enabled = NextTokenLoss(model), torch.backends.cuda.cudnn_sdp_enabled
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda *_: seen.append(enabled()))
    for batch in (
        laid_out(model, rows_of(9, 5)),
        Batch.from_rows(rows_of(9)),
        Batch.from_rows(rows_of(24, 24)),
    ):
        loss.total(batch).backward()
    generate_greedy(model.eval(), [Request([3, 4], 2)], [], lambda: None)
    assert seen == [False] * 4 + [True] * 2 + [False] * 2 and enabled()


@pytest.mark.parametrize(("spec", "baseline"), [("int8", False), ("lora", True)])
def test_a_run_reports_the_padding_that_it_computed_on(start, spec, baseline, monkeypatch):
    joined = measured(start(spec, baseline, steps=4))["metrics"]
    monkeypatch.setattr(CausalLm, "_layout", "masked")
    run = start(spec, baseline, steps=4)
    batches = [batch for step in range(4) for batch in run.training.batches(step)]
    share = 1 - sum(b.tokens for b in batches) / sum(b.ids.numel() for b in batches)
    masked = measured(run)["metrics"]
    assert joined["padding_share"] == 0 < masked["padding_share"] == pytest.approx(share)
    assert joined["export_loss"] == pytest.approx(masked["export_loss"], rel=2e-3)


def test_calibration_sees_no_padding_and_ranks_share_its_rows(start):
    task = start().training.task
    whole = [row[0].tolist() for row in task.calibration(0, 4)]
    first = task.training_batch(0, 0, 4)
    assert whole[:4] == [row[:n].tolist() for row, n in zip(first.ids, first.lengths, strict=True)]
    halves = [[row[0].tolist() for row in task.calibration(0, 2, rank, 2)] for rank in (0, 1)]
    assert len(halves[0]) == len(halves[1]) and sorted(halves[0] + halves[1]) == sorted(whole)


def test_beside_another_interpreter_every_run_pads(tmp_path):
    (tmp_path / "rows.csv").write_text(
        "prompt,answer\n" + "".join(f"{n},{n**3}\n" for n in range(99))
    )
    inputs = prepared(tmp_path, model="tiny", data=tmp_path / "rows.csv", python="fp16=python")
    assert inputs.task.open(FP32).training_batch(0, 0, 8).layout == "masked"


def test_a_kernel_that_fails_its_check_is_skipped_with_a_note(monkeypatch):
    model, rows = hf_model(), rows_of(9, 5)
    monkeypatch.setattr(padding_free, "attend", None)
    monkeypatch.setattr(
        padding_free,
        "varlen_unavailable_reason",
        padding_free.varlen_unavailable_reason.__wrapped__,
    )
    loss, batch = NextTokenLoss(model), laid_out(model, rows)
    exact = padded_output(model, rows)[0].loss.item()
    assert loss.total(batch).item() / batch.num_loss_terms == pytest.approx(exact, abs=2e-6)
    assert "NoneType" in loss.notes()[0]


def test_frozen_experts_do_not_compile_again_as_the_routing_changes(graphs):
    model = hf_model("mixtral", num_hidden_layers=2).train()
    qr.rotate(model, "bf16", adapter_rank=2, active_blocks=0)
    qr.compile_blocks(model)
    loss, counts = NextTokenLoss(model), []
    for length in range(5, 24, 2):
        loss.total(laid_out(model, rows_of(length, 3))).backward()
        counts.append(graphs.compiled)
    assert counts[1] == counts[-1] <= 2 * counts[0]
