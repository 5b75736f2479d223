"""Clipping, the overflow test and the all-reduce, against torch's own and by their counts."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from qrotary_bench.memory import AllocationLog
from qrotary_bench.rotary.weights import gradients
from qrotary_bench.rotary.weights.gradients import Fp8Gradient

each_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
)


class Ops(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


class TwoRanks:
    """The other rank has a gradient of ones for every Parameter."""

    world_size = 2

    def __init__(self):
        self.reduced = []

    def all_reduce_sum(self, *values):
        return [value + 1 for value in values]

    def all_reduce_(self, values):
        self.reduced.append(values.add_(1).nbytes)


def with_gradients(sizes, device="cpu"):
    parameters = [nn.Parameter(torch.zeros(size, 4, device=device)) for size in sizes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def move_gradient_to_fp8(parameter):
    parameter.fp8_grad = Fp8Gradient()
    parameter.fp8_grad.add(parameter.grad)
    parameter.grad = None


@each_device
@pytest.mark.parametrize("limit", [0.5, 1e6])
@pytest.mark.parametrize("scale", [1, 1024])
def test_clipping_and_unscaling_equal_torchs_own(limit, scale, device):
    ours = with_gradients(range(1, 40), device)
    theirs = [nn.Parameter(parameter.detach()) for parameter in ours]
    for parameter, other in zip(ours, theirs, strict=True):
        parameter.grad, other.grad = parameter.grad * scale, parameter.grad
    ours[3].grad = theirs[3].grad = None
    gradients.clip_gradients(ours, limit, scale)
    gradients.scale_gradients(ours, 1 / scale)
    nn.utils.clip_grad_norm_(theirs, limit)
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs], atol=0, rtol=0)


def test_fp8_and_sixteen_bit_gradients_count_toward_the_norm():
    ours = with_gradients([5, 6, 7])
    move_gradient_to_fp8(ours[0])
    ours[1].data, ours[1].grad.data = ours[1].data.half(), ours[1].grad.half()
    before = torch.cat([gradients.get_gradient(parameter).double() for parameter in ours])
    gradients.clip_gradients(ours, 0.5)
    after = torch.cat([gradients.get_gradient(parameter).double() for parameter in ours])
    torch.testing.assert_close(after, before * 0.5 / before.norm(), atol=0, rtol=2e-3)


@each_device
@pytest.mark.parametrize("fault", [math.inf, -math.inf, math.nan])
def test_one_overflow_is_found_anywhere_and_a_large_norm_is_none(fault, device):
    for index, place, in_fp8 in ((0, 0, False), (1, -1, False), (1, 70_000, False), (2, 5, True)):
        parameters = with_gradients([3, 20_000, 3], device)
        parameters[0].grad.fill_(3e38)
        assert gradients.are_finite(parameters)
        parameters[index].grad.view(-1)[place] = fault
        if in_fp8:
            move_gradient_to_fp8(parameters[index])
        assert not gradients.are_finite(parameters)


@pytest.mark.parametrize(
    "work",
    [
        lambda parameters: gradients.clip_gradients(parameters, 1.0),
        lambda parameters: gradients.scale_gradients(parameters, 0.5),
        lambda parameters: gradients.all_reduce_gradients(parameters, TwoRanks()),
        gradients.are_finite,
    ],
)
def test_the_ops_do_not_grow_with_the_parameters(work):
    parameters = with_gradients([2] * 448)
    with Ops() as ops:
        work(parameters)
    assert 1 <= ops.count <= 12


@pytest.mark.parametrize("weight", [0.25, 0.0])
def test_small_gradients_share_bounded_buckets_and_a_large_one_is_not_copied(weight, monkeypatch):
    monkeypatch.setattr(gradients, "BUCKET_BYTES", 1600)
    parameters, ranks = with_gradients([30] * 4 + [500] + [30] * 4), TwoRanks()
    parameters[1].grad = torch.randn(4, 30).t()
    parameters[2].grad[0] = 1 if weight else math.nan
    parameters[3].grad = None  # Only the other rank took this branch.
    parameters.append(nn.Parameter(torch.zeros(5, dtype=torch.float64)))
    parameters.append(frozen := nn.Parameter(torch.zeros(5), requires_grad=False))
    before = copy.deepcopy([gradients.get_gradient(parameter) for parameter in parameters[:-1]])
    with AllocationLog(torch.device("cpu")) as log:
        gradients.all_reduce_gradients(parameters, ranks, weight)
    assert ranks.reduced == [1440, 8000, 1440, 960, 40] and frozen.grad is None
    assert sum(log.peak().values()) <= 1600 + 2 * 480  # And the two gradients that had to be made.
    expected = [weight * grad.nan_to_num() + 1 for grad in before]
    torch.testing.assert_close([parameter.grad for parameter in parameters[:-1]], expected)


def test_an_fp8_gradient_stays_in_fp8_through_a_bucket():
    parameters = with_gradients([6, 6])
    move_gradient_to_fp8(parameters[0])
    expected = [gradients.get_gradient(parameter) + 1 for parameter in parameters]
    gradients.all_reduce_gradients(parameters, TwoRanks())
    assert parameters[0].grad is None
    actual = [gradients.get_gradient(parameter) for parameter in parameters]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=2**-4)
