import copy
import warnings

import pytest
import torch
from support import Net, error, hf_model, rotating, tokens, train

import qrotary_bench as qr
from qrotary_bench.backends.formats import integers


def correlated(count, width):
    return torch.randn(count, 12) @ torch.randn(12, width) + 0.3 * torch.randn(count, width)


def test_the_solver_equals_the_papers_slow_algorithm():
    weight, x = torch.randn(6, 150), correlated(400, 150)
    steps, hessian = torch.full_like(weight, 0.4), x.t() @ x
    damped = hessian.double() + integers._DAMPING * hessian.diagonal().mean() * torch.eye(150)
    inverse, pending, expected = damped.inverse(), weight.double(), torch.empty(6, 150)
    for i in hessian.diagonal().argsort(descending=True):
        expected[:, i] = (pending[:, i] / 0.4).round().clamp(-8, 7)
        pending = pending - (pending[:, i] - expected[:, i] * 0.4).outer(inverse[i]) / inverse[i, i]
        inverse = inverse - inverse[:, i].outer(inverse[i]) / inverse[i, i]
    assert torch.equal(integers.gptq_codes(weight, steps, hessian, 8), expected)


@pytest.mark.parametrize("name", ["gptq-int4", "gptq-int8"])
def test_compensation_beats_rounding_on_unseen_inputs(name):
    backend, weight = qr.get_backend(name), torch.randn(48, 200)
    seen, unseen = correlated(1200, 200).split(1000)
    quantized = (backend.pack_calibrated(weight, h) for h in (None, seen.t() @ seen))
    plain, tuned = (backend.unpack(packed, weight.shape, torch.float32) for packed in quantized)
    assert error(unseen @ tuned.t(), unseen @ weight.t()) < 0.5 * error(
        unseen @ plain.t(), unseen @ weight.t()
    )


def test_inputs_of_zeros_give_plain_rounding():
    backend, weight = qr.get_backend("gptq-int4"), torch.randn(4, 70)
    plain, tuned = (backend.pack_calibrated(weight, h) for h in (None, torch.zeros(70, 70)))
    assert torch.equal(plain[0], tuned[0])


def test_without_calibration_data_it_says_so():
    with pytest.warns(UserWarning, match="calibration="):
        qr.rotate(Net(), "gptq-int4")
    with pytest.warns(UserWarning, match="calibration="):
        qr.get_backend("gptq-int4").pack(torch.randn(4, 4))


@pytest.mark.filterwarnings("ignore:.*no calibration data")
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_calibration_at_the_start_helps_and_keeps_the_master_weights(kind):
    original, ids, errors = hf_model(kind, initializer_range=0.2), tokens(shape=(2, 12)), []
    for calibration in (None, [{"input_ids": ids}]):
        model = copy.deepcopy(original)
        qr.rotate(model, "gptq-int4", calibration=calibration)
        errors.append(error(model(ids).logits, original(ids).logits))
        torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert errors[1] < 0.7 * errors[0]


def test_a_block_is_requantized_from_the_inputs_of_its_active_period():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model, rotation, optimizer = rotating(
            backend="gptq-int4", calibration=[tokens()], interval=2, order="ascending"
        )
        layer, seen = model.blocks[0].fc, []
        hook = layer.register_forward_pre_hook(
            lambda _, x: seen.append(x[0].detach().flatten(0, 1))
        )
        train(model, optimizer, 2)
        hook.remove()
        for _ in range(5):  # Idle active periods must not undo it.
            rotation.advance()
    backend, hessian = qr.get_backend("gptq-int4"), sum(x.t() @ x for x in seen)
    packed = backend.pack_calibrated(layer.state_dict()["weight"], hessian)
    expected = backend.unpack(packed, (16, 32), torch.float32)
    torch.testing.assert_close(layer(torch.eye(32)) - layer.bias, expected.t())
