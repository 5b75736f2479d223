import copy
import dataclasses
import math
import random

import numpy as np
import pytest
import torch
from support import backend_or_skip, error, frozen_layer, needs_new_torch, rotating, train

import qrotary_bench as qr
from qrotary_bench.backends.fp8 import (
    E4M3,
    E5M2,
    AmaxWindow,
    advance_together,
    msamp_scale,
    te_block_scale,
    te_scale,
)

AMAX = [1e-8, 1e-3, 0.02, 0.1, 1, 3.5, 448, 449, 1e5]


@pytest.mark.parametrize(
    ("largest", "exponents"),
    [
        (448, [35, 18, 14, 12, 8, 7, 0, -1, -8]),
        (57344, [42, 25, 21, 19, 15, 14, 7, 6, -1]),
        (65504, [42, 25, 21, 19, 15, 14, 7, 7, -1]),
    ],
)
def test_msamp_scales_equal_its_own(largest, exponents):
    assert msamp_scale(torch.tensor(AMAX), largest).tolist() == [2.0**e for e in exponents]


def test_transformer_engine_scales_equal_its_own():
    amax = torch.tensor([0.02, 1, 449, 0, math.inf, math.nan])
    assert torch.equal(te_scale(amax, 448), torch.tensor([22400, 448, 0.99777281, 1, 1, 1]))
    assert te_block_scale(amax, 448).tolist() == [16384, 256, 0.5, 1, 1, 1]


def test_the_vendors_rules_differ():
    assert (msamp_scale(torch.tensor(0.02), 448), te_scale(torch.tensor(0.02), 448)) == (
        16384,
        22400,
    )
    # Both give powers of two here, but MS-AMP's fp32 logarithm rounds up at the boundary.
    above = torch.nextafter(torch.tensor(3.5), torch.tensor(4.0))
    assert (msamp_scale(above, 448), te_block_scale(above, 448)) == (128, 64)


def test_an_unusable_amax_keeps_the_old_scale_and_a_tiny_one_stays_finite():
    assert msamp_scale(torch.tensor([0, math.nan]), 448, 8.0).tolist() == [8, 8]
    assert msamp_scale(torch.tensor(1e-38), 448) == 2.0**127


def fp8_oracle(values, mantissa, largest, power_of_two, tile=None):
    """Fake-quantize in float64, from the format's definition and with no FP8 dtype."""
    values = values.detach().double().numpy()
    rows, columns = tile or values.shape
    out = np.empty_like(values)
    for r in range(0, values.shape[0], rows):
        for c in range(0, values.shape[1], columns):
            part = values[r : r + rows, c : c + columns]
            scale = largest / np.abs(part).max()
            scale = 2.0 ** np.floor(np.log2(scale)) if power_of_two else scale
            exponent = np.maximum(np.frexp(part * scale)[1] - 1, -6 if mantissa == 3 else -14)
            step = 2.0 ** (exponent - mantissa)
            out[r : r + rows, c : c + columns] = np.rint(part * scale / step) * step / scale
    return torch.from_numpy(out)


@pytest.mark.parametrize("engine", ["triton", "fused", "emulated", "scaled-mm"])
@pytest.mark.parametrize("shape", [(10, 72, 40), (7, 133, 259), (1, 3, 5)])
@pytest.mark.parametrize("name", ["msamp-fp8", "te-fp8", "te-fp8:scaling=block"])
def test_layers_match_a_float64_oracle(name, engine, shape):
    (count, inputs, outputs), block, power = shape, "block" in name, name != "te-fp8"
    layer, original = frozen_layer(backend_or_skip(name, engine), inputs, outputs)
    x, grad = torch.randn(count, inputs, requires_grad=True), torch.randn(count, outputs) * 1e-4
    out = layer(x)
    out.backward(grad)
    weight = fp8_oracle(original.weight, 3, 448, power, (128, 128) if block else None)
    cast_x = fp8_oracle(x, 3, 448, power, (1, 128) if block else None)
    cast_grad = fp8_oracle(grad, *((3, 448, True, (1, 128)) if block else (2, 57344, power)))
    assert error(out, cast_x @ weight.t() + original.bias.double()) < 1e-5
    assert error(x.grad, cast_grad @ weight) < 1e-5


def feed(window, *amaxes):
    scales = []
    for amax in amaxes:
        scales.append(window.scale_for(torch.tensor([amax])).item())
        window.advance()
    return scales


def test_msamps_window_warms_up_and_then_remembers_sixteen_steps():
    window = AmaxWindow(msamp_scale, E4M3, 16, warm_up=True)
    assert feed(window, *[1.0] * 15, 100.0) == [256] * 15 + [4]
    assert feed(window, *[1.0] * 17) == [4] * 16 + [256]
    assert feed(window, 100.0) == [256]  # Delayed: this step saturates.


def test_an_overflow_restarts_the_warm_up_and_is_not_hidden():
    window = AmaxWindow(msamp_scale, E4M3, 2, warm_up=True)
    scales = feed(window, 1.0, 1.0, math.inf, 100.0)
    assert math.isnan(scales[2])
    assert scales[3] == 4


def test_transformer_engines_window_starts_at_one():
    assert feed(AmaxWindow(te_scale, E4M3, 1024, warm_up=False), 2.0, 1.0, 1.0) == [1, 224, 224]


def test_a_step_that_never_reached_the_layer_leaves_its_window():
    window = AmaxWindow(msamp_scale, E4M3, 2, warm_up=True)
    for _ in range(5):
        window.advance()
    assert feed(window, 1e-3) == [2**18]


def test_windows_that_advance_together_each_follow_their_own_steps():
    """Check windows of several kinds, some idle and some overflowing, against lists of floats."""
    kinds = [(te_scale, E4M3, 3), (te_scale, E5M2, 3), (msamp_scale, E4M3, 3), (te_scale, E4M3, 5)]
    windows, chance = [AmaxWindow(*kind, warm_up=False) for kind in kinds * 3], random.Random(0)
    states = [([0.0] * len(window.history), 1.0, 0) for window in windows]
    for _ in range(20):
        for index, window in enumerate(windows):
            if amax := chance.choice([0, math.inf, *[chance.randint(1, 999) / 8] * 4]):
                window.scale_for(torch.tensor([amax]))
                (past, scale, steps), finite = states[index], math.isfinite(amax)
                past = [amax if finite else 0.0, *past[1:]]
                if max(past):
                    scale = torch.finfo(window.dtype).max / max(past)
                    scale = scale if window.rule is te_scale else 2 ** math.floor(math.log2(scale))
                states[index] = [0.0, *past[:-1]], scale, (steps + 1) * finite
        advance_together(windows)
        for window, (past, scale, steps) in zip(windows, states, strict=True):
            assert (window.history.tolist(), window.steps.item()) == (past, steps)
            assert window.scale.item() == pytest.approx(scale, rel=1e-7)


@pytest.mark.parametrize("engine", ["auto", "triton"])
@pytest.mark.parametrize("fault", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize(
    "name", ["msamp-fp8", "te-fp8:scaling=delayed", "te-fp8:scaling=block", "fp8-rowwise", "int8"]
)
def test_an_overflow_reaches_the_grad_scaler(name, fault, engine):
    layer, _ = frozen_layer(backend_or_skip(name, engine))
    x, grad = torch.randn(4, 40, requires_grad=True), torch.randn(4, 24)
    grad[2, 1] = fault
    layer(x).backward(grad)
    assert not x.grad[2].isfinite().any()
    x.data[2, 1] = fault
    with torch.autocast("cpu", torch.bfloat16):
        assert not layer(x)[2].isfinite().any()


def test_evaluating_does_not_change_training():
    runs = []
    for evaluates in (False, True):
        torch.manual_seed(0)
        model, _, optimizer = rotating(backend="te-fp8:scaling=delayed", interval=9)
        losses = train(model, optimizer, 2)
        with torch.no_grad():
            for block in model.blocks if evaluates else ():
                block.fc(torch.full((1, 32), 1e3))
        runs.append(losses + train(model, optimizer, 3, start=2))
    assert runs[0] == runs[1]


@needs_new_torch
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(16, 32, 48), (7, 37, 53), (7, 37, 48), (1, 1, 1)])
@pytest.mark.parametrize("name", ["msamp-fp8", "fp8-rowwise"])
@pytest.mark.parametrize("engine", ["triton", "scaled-mm"])
def test_operands_are_what_cudas_gemm_takes(engine, name, shape, dtype, monkeypatch):
    def strict(a, b, a_scale, b_scale, bias=None, *, out_dtype, use_fast_accum):
        assert a.stride() == (a.shape[1], 1) and b.stride() == (1, len(b))
        assert len(b) % 16 == b.shape[1] % 16 == 0 and b.dtype == E4M3
        assert a_scale.dtype == b_scale.dtype == torch.float32
        if b_scale.numel() > 1:
            assert (a_scale.shape, b_scale.shape) == ((len(a), 1), (1, b.shape[1]))
            assert a_scale.is_contiguous() and out_dtype == torch.bfloat16
        else:
            assert a_scale.numel() == 1
        assert bias is None or bias.dtype == out_dtype != torch.float32
        calls.append(use_fast_accum)
        out = (a.float() * a_scale) @ (b.float() * b_scale)
        return (out if bias is None else out + bias).to(out_dtype)

    (count, inputs, outputs), calls = shape, []
    layer, original = frozen_layer(backend_or_skip(name, engine), inputs, outputs)
    monkeypatch.setattr(torch, "_scaled_mm", strict)
    monkeypatch.setattr("qrotary_bench.machine.compat.HAS_CPU_ROW_SCALES", True)
    monkeypatch.setattr("qrotary_bench.backends.fp8._passes_self_check", lambda *args: False)
    x = torch.randn(count, inputs, dtype=dtype, requires_grad=True)
    out = layer(x)
    out.sum().backward()
    assert error(out, original(x.float())) < 0.1 and out.dtype == dtype
    assert calls == [engine == "triton", False]


@pytest.mark.parametrize("engine", ["triton", "fused", "scaled-mm", "emulated"])
@pytest.mark.parametrize("shape", [(48, 256, 128), (7, 133, 259)])
def test_rowwise_agrees_with_torchaos_emulated_recipe(engine, shape):
    float8 = pytest.importorskip("torchao.float8")
    (count, inputs, outputs), backend = shape, backend_or_skip("fp8-rowwise", engine)
    linear = torch.nn.Linear(inputs, outputs)
    linear.weight.data *= torch.logspace(-1, 1, outputs).unsqueeze(1)  # Unlike scales.
    linear.weight.data[5] = 0
    recipe = float8.Float8LinearConfig.from_recipe_name("rowwise")
    theirs = float8.convert_to_float8_training(
        torch.nn.Sequential(copy.deepcopy(linear)), config=dataclasses.replace(recipe, emulate=True)
    )
    ours = qr.RotaryLinear.from_linear(linear, backend)
    ours.freeze()
    x = (torch.randn(count, inputs) * torch.logspace(-2, 2, count).unsqueeze(1)).requires_grad_()
    grad = torch.randn(count, outputs) * 1e-8
    outs = ours(x), theirs(x)
    assert error(*outs) < 1e-6
    # Only subnormal codes differ. The format's own error is 0.04.
    assert error(*(torch.autograd.grad(out, x, grad)[0] for out in outs)) < 2e-4
