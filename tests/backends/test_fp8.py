import math

import numpy as np
import pytest
import torch
from support import backend_or_skip, error, frozen_layer, needs_new_torch, rotating, train

from qrotary_bench.backends.fp8.cast import E4M3, msamp_scale, te_block_scale, te_scale
from qrotary_bench.backends.fp8.window import AmaxWindow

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
    """Scaled rounding in float64, from the format's definition and with no FP8 dtype."""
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


@pytest.mark.parametrize("engine", ["fused", "emulated", "scaled-mm"])
@pytest.mark.parametrize("shape", [(10, 72, 40), (7, 133, 259), (1, 3, 5)])
@pytest.mark.parametrize("name", ["msamp-fp8", "te-fp8", "te-fp8:scaling=block"])
def test_layers_match_a_float64_oracle(name, engine, shape):
    (count, inputs, outputs), block, power = shape, "block" in name, name != "te-fp8"
    layer, stock = frozen_layer(backend_or_skip(name, engine), inputs, outputs)
    x, grad = torch.randn(count, inputs, requires_grad=True), torch.randn(count, outputs) * 1e-4
    out = layer(x)
    out.backward(grad)
    weight = fp8_oracle(stock.weight, 3, 448, power, (128, 128) if block else None)
    cast_x = fp8_oracle(x, 3, 448, power, (1, 128) if block else None)
    cast_grad = fp8_oracle(grad, *((3, 448, True, (1, 128)) if block else (2, 57344, power)))
    assert error(out, cast_x @ weight.t() + stock.bias.double()) < 1e-5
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


@pytest.mark.parametrize("name", ["msamp-fp8", "te-fp8:scaling=block", "int8"])
def test_an_infinite_gradient_reaches_the_grad_scaler(name):
    layer, _ = frozen_layer(name)
    x, grad = torch.randn(4, 40, requires_grad=True), torch.randn(4, 24)
    grad[0, 0] = math.inf
    layer(x).backward(grad)
    assert not x.grad.isfinite().all()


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
@pytest.mark.parametrize("shape", [(16, 32, 48), (7, 37, 53), (1, 1, 1)])
def test_cuda_shapes_and_layouts_without_a_gpu(shape):
    from torch._subclasses import FakeTensorMode

    from qrotary_bench.backends.fp8 import scaled_mm

    count, inputs, outputs = shape
    with FakeTensorMode():
        one, codes = (
            torch.ones((), device="cuda"),
            torch.empty(outputs, inputs, device="cuda").byte(),
        )
        x, grad = (torch.empty(count, n, device="cuda").bfloat16() for n in (inputs, outputs))
        assert scaled_mm.linear(x, one, codes, one).shape == grad.shape
        assert scaled_mm.input_grad(grad, one, codes, one).shape == x.shape
        odd = torch.empty(16, 40, device="cuda", dtype=E4M3)
        with pytest.raises(RuntimeError, match="divisible by 16"):  # So the mode does check.
            torch._scaled_mm(odd, odd.t(), one, one, out_dtype=torch.bfloat16)
