"""The conformance suite for backends. A plug-in's own test calls `check_backend`."""

import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.registry import as_backend
from qrotary_bench.rotary.linear import RotaryLinear

__all__ = ["check_backend"]

# Whole tiles; ragged rows and blocks; more than one tile; a single row; a single column.
_SHAPES = ((64, 256), (37, 53), (530, 130), (1, 7), (5, 1))
_TOKENS = 24


def check_backend(
    backend: Any, *, device: str | torch.device = "cpu", tolerance: float = 0.2
) -> None:
    """Raise `AssertionError`, naming the broken rule, unless `backend` keeps the contract.

    `backend` is a name or an instance. `tolerance` is the relative error allowed in a dequantized
    Gaussian matrix, and in a layer's output and input gradient; the default admits 4-bit formats.
    """
    backend = as_backend(backend)
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.filterwarnings("ignore", ".*no calibration data")
        for case, weight in _test_weights(torch.device(device)):
            try:
                _check_round_trip(backend, weight, tolerance)
                _check_layer(backend, weight, tolerance)
            except Exception as error:
                cause = str(error) if isinstance(error, AssertionError) else repr(error)
                raise AssertionError(f"{backend.name}, on {case}: {cause}") from error


def _test_weights(device: torch.device) -> Iterator[tuple[str, Tensor]]:
    generator = torch.Generator().manual_seed(0)

    def gaussian(*shape: int) -> Tensor:
        return (torch.randn(shape, generator=generator) * 0.02).to(device)

    for shape in _SHAPES:
        yield f"a {shape[0]} x {shape[1]} matrix", gaussian(*shape)
    yield "a transposed matrix", gaussian(48, 40).t()
    yield "a bfloat16 matrix", gaussian(40, 48).bfloat16()
    yield "a matrix with rows of zeros", torch.cat([gaussian(8, 128), gaussian(8, 128) * 0])
    yield "a matrix of zeros", gaussian(16, 32) * 0


def _check_round_trip(backend: Backend, weight: Tensor, tolerance: float) -> None:
    original, shape = weight.clone(), (weight.shape[0], weight.shape[1])
    scratch = weight.clone()
    packed = backend.pack(scratch)
    _require(torch.equal(scratch, original), "pack must not change the weight")
    on_device = all(tensor.device == weight.device for tensor in packed)
    _require(on_device, "pack must stay on the weight's device")
    _require(not any(t.requires_grad for t in packed), "pack's tensors must not require gradients")
    values = backend.unpack(packed, shape, torch.float32).clone()
    _require(_is_close(values, original, tolerance), "unpack must give back nearly the weight")
    scratch.fill_(1)
    backend.pack(scratch[:1] * 3)
    moved = tuple(tensor.cpu().clone().to(weight.device) for tensor in packed)
    for tensors in (packed, moved):
        _require(
            torch.equal(backend.unpack(tensors, shape, torch.float32), values),
            "pack's tensors must hold everything: no view of the weight, no state in the class",
        )
    again = backend.unpack(backend.pack(weight), shape, torch.float32)
    _require(torch.equal(again, values), "pack must give the same result each time")
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        result = backend.unpack(packed, shape, dtype)
        _require(result.dtype == dtype, f"unpack must return the dtype asked for, {dtype}")
        _require(_is_close(result, values, 0.02), f"unpack must give the same values in {dtype}")


def _check_layer(backend: Backend, weight: Tensor, tolerance: float) -> None:
    torch.manual_seed(0)
    linear = nn.Linear(weight.shape[1], weight.shape[0]).to(weight.device)
    linear.weight.data = weight.float().clone()
    oracle = copy.deepcopy(linear).double()
    layer = RotaryLinear.from_linear(linear, backend, master="host")
    layer.freeze()
    x = torch.randn(2, _TOKENS // 2, weight.shape[1]).to(weight.device).requires_grad_()
    grad = torch.randn(2, _TOKENS // 2, weight.shape[0]).to(weight.device)
    out, exact = layer(x), oracle(x.double())
    is_right = _is_close(out - linear.bias, exact - oracle.bias, tolerance)
    _require(is_right, "the output must be right")
    x_grad, exact_grad = (torch.autograd.grad(y, x, grad)[0] for y in (out, exact))
    _require(_is_close(x_grad, exact_grad, tolerance), "the input gradient must be right")
    layer.activate()
    restored = torch.equal(layer.weight, weight.float())
    _require(restored, "activating must restore the weight exactly")


def _is_close(values: Tensor, exact: Tensor, tolerance: float) -> bool:
    if values.shape != exact.shape:
        return False
    error = (values.double() - exact.double()).norm()
    return bool(error <= tolerance * exact.double().norm() + 1e-6 * exact.numel() ** 0.5)


def _require(holds: bool, rule: str) -> None:
    if not holds:  # Not `assert`, which -O would remove.
        raise AssertionError(rule)
