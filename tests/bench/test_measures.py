"""The gradient error and the noise-floor run, against the unmodified model."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from runs import measured
from transformers import AutoModelForCausalLM

import qrotary_bench as qr
from qrotary_bench.bench.measures import (
    ReferenceCache,
    count_sketch,
    gradient_errors,
    train_noise_floor,
)


def errors_of(run):
    training = run.training
    training.method.freeze_all()
    references = ReferenceCache(run.job, training.device)
    return gradient_errors(training, training.task.weights.read, references, lambda: None)


@pytest.mark.parametrize(
    "options", [{}, {"checkpointing": True}, {"active_blocks": 3, "master": "none"}]
)
def test_gradient_error_against_two_unmodified_models(start, options):
    run, backend = start("bnb-nf4", **options), qr.get_backend("bnb-nf4", "vendor")
    dense = AutoModelForCausalLM.from_pretrained(run.training.task.weights.folder).double()
    depths, batches = (
        run.training.method.probe_groups(),
        run.training.task.held_out("heldout", 1)[:4],
    )
    assert len({name.split(".")[2] for names in depths for name in names}) == 3

    def gradient(model, names, batch):
        labels = torch.full_like(batch.ids, -100)
        labels[0, batch.label_positions + 1] = batch.targets
        loss = model(batch.ids, labels=labels).loss
        return torch.cat(
            [g.flatten() for g in torch.autograd.grad(loss, [*map(model.get_parameter, names)])]
        )

    squares = np.zeros((2, 4))
    for names in depths:
        quantized = copy.deepcopy(dense)
        for name, p in quantized.model.layers.named_parameters("model.layers"):
            # With no master weights, even an active matrix has been quantized.
            if p.dim() == 2 and (name not in names or "master" in options):
                p.data = backend.unpack(backend.pack(p.float()), p.shape, torch.float32).double()
        for index, batch in enumerate(batches):
            exact, found = (gradient(model, names, batch) for model in (dense, quantized))
            squares[:, index] += [(found - exact).square().sum(), exact.square().sum()]
    assert errors_of(run) == pytest.approx(np.sqrt(squares[0] / squares[1]), rel=0.02)


def test_a_wrong_backward_shows_where_kl_and_the_weights_do_not(start, plugins):
    right, wrong = (measured(start(name, steps=1)) for name in ("example-int8", "backwards"))
    assert wrong["metrics"]["kl"] == pytest.approx(right["metrics"]["kl"], rel=1e-2)
    assert min(wrong["gradient_errors"]) > 10 * max(right["gradient_errors"]) > 0


@pytest.mark.parametrize("spec", ["gptq-int4", "msamp-fp8", "te-fp8"])
def test_measuring_gradients_does_not_change_the_training(start, spec):
    losses = []
    for measure in (errors_of, lambda run: run.training.method.freeze_all()):
        run = start(spec, steps=3, interval=1)
        measure(run)
        run.training.method.resume()
        run._train(is_warm=True)
        losses.append([step["loss"] for step in run.result["steps"]])
    assert losses[0] == losses[1]


def test_dense_is_warmed_up_even_if_its_gradient_is_cached(start):
    run, passes = start(), []
    errors_of(run)
    run.training.method.model.get_decoder().register_forward_hook(lambda *_: passes.append(1))
    assert errors_of(run) == [0.0] * 4 and passes


def test_held_out_batches_are_no_part_of_the_peak(start):
    plain = measured(start(steps=1))["metrics"]["peak_device_bytes"]
    run = start(steps=1)
    assert run.training.task.held_out("validation", 1)
    assert measured(run)["metrics"]["peak_device_bytes"] == plain


@given(st.integers(1, 700), st.sampled_from([64, 576, 16_381]), st.booleans())
def test_a_sketch_is_linear_and_keeps_the_norm(rows, columns, low_rank):
    shape = min(rows, 2**20 // columns), columns
    a = torch.randn(shape[0], 1) * torch.randn(columns) if low_rank else torch.randn(shape) + 1
    b = torch.randn(shape)
    assert count_sketch(a).norm().item() == pytest.approx(a.norm().item(), rel=0.03)
    torch.testing.assert_close(
        count_sketch(a) - count_sketch(b), count_sketch(a - b), atol=1e-3, rtol=1e-3
    )


def test_the_noise_floor_run_drifts_from_the_reference_only_as_it_trains(start):
    reference, run = measured(start(lr=1e-2)), start(lr=1e-2)
    run.training.reseed()
    noisy = train_noise_floor(run.training, run.job, lambda done: None)
    gaps = np.abs(np.subtract(noisy["losses"], [step["loss"] for step in reference["steps"]]))
    assert gaps[0] == 0 < gaps[-1] < 0.1
    ours, theirs = noisy["export_loss_sums"], reference["heldout"]["export_loss_sums"]
    assert ours != theirs and ours == pytest.approx(theirs, rel=0.05)
