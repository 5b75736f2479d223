import os
import platform
import subprocess
import sys

import numba
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import error, needs_new_torch

from qrotary_bench.kernels.coded import Coded
from qrotary_bench.kernels.cpu import float_matmul, int8_matmul
from qrotary_bench.kernels.cpu.float_matmul import fake_quantize_fp8
from qrotary_bench.kernels.cpu.jit import has_avx2
from qrotary_bench.memory import AllocationLog


def random_coded(rows, columns, group_size=64, group_rows=1, wraps=True, nibbles=False):
    size = rows * columns
    codes = torch.randint(256, ((size + 1) // 2 if nibbles else size,), dtype=torch.uint8)
    count = -(-size // group_size) if wraps else -(-rows // group_rows) * -(-columns // group_size)
    table = torch.randn(16 if nibbles else 256)
    return Coded(
        codes,
        table,
        torch.rand(count),
        (rows, columns),
        group_size,
        1 if wraps else group_rows,
        wraps,
    )


@given(*[st.integers(1, 24)] * 4, st.booleans(), st.booleans())
def test_both_decoders_follow_the_definition(rows, columns, group_size, group_rows, wraps, nibbles):
    matrix = random_coded(rows, columns, group_size, group_rows, wraps, nibbles)
    expected = torch.empty(rows, columns)
    for flat in range(rows * columns):
        row, column = divmod(flat, columns)
        code = divmod(int(matrix.codes[flat // 2]), 16)[flat % 2] if nibbles else matrix.codes[flat]
        scale = (
            flat // group_size
            if wraps
            else row // group_rows * -(-columns // group_size) + column // group_size
        )
        expected[row, column] = matrix.table[int(code)] * matrix.scales[scale]
    assert torch.equal(float_matmul.decode(matrix), expected)
    assert torch.equal(matrix.decode(), expected)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("tokens", [3, 300])
def test_tiled_matmuls_match_float64_across_tiles(dtype, limit, tokens):
    matrix = random_coded(1101, 35, nibbles=True)
    x, grad, bias = (torch.randn(s).to(dtype) for s in ((tokens, 35), (tokens, 1101), (1101,)))
    exact = matrix.decode().double()
    assert (
        error(float_matmul.linear(x, matrix, bias), x.double() @ exact.t() + bias.double()) < limit
    )
    assert error(float_matmul.input_grad(grad, matrix), grad.double() @ exact) < limit


@needs_new_torch
@pytest.mark.parametrize("onednn", [False, True])
@pytest.mark.parametrize("rows", [601, 1101])
def test_either_matmul_library_matches_float64(rows, onednn, monkeypatch):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr("qrotary_bench.machine.compat.onednn_beats_mkl", lambda: onednn)
    matrix, bias = random_coded(rows, 135), torch.randn(rows)
    x, grad = torch.randn(135, 301).t(), torch.randn(1, rows).expand(301, -1)
    exact = matrix.decode().double()
    assert (
        error(float_matmul.linear(x, matrix, bias), x.double() @ exact.t() + bias.double()) < 1e-6
    )
    assert error(float_matmul.input_grad(grad, matrix), grad.double() @ exact) < 1e-6


@pytest.mark.parametrize("nibbles", [False, True])
@pytest.mark.parametrize("columns", [64, 203])
def test_large_groups_decode_bit_for_bit(nibbles, columns):
    matrix = random_coded(9, columns, nibbles=nibbles)._replace(factor=0.3)
    assert torch.equal(float_matmul.decode(matrix), matrix.decode())


@pytest.mark.skipif(not has_avx2(), reason="needs AVX2")
@given(*[st.integers(1, 11)] * 3, st.integers(0, 4), st.booleans(), st.booleans())
def test_the_avx2_int8_matmul_is_exact(tokens, fours, panels, count, row_major, extreme):
    tokens, inputs, outputs = tokens + 3, 4 * fours, 16 * panels
    x_codes, codes = (
        torch.randint(-63, 64, (tokens, inputs)),
        torch.randint(-127, 128, (inputs, outputs)),
    )
    if extreme:  # Where a sum of pairs would saturate first.
        x_codes, codes = x_codes.sign() * 63, codes.sign() * 127
    stored = (codes if row_major else codes.t().contiguous().t()).to(torch.int8)
    # With integers and powers of two, fp32 rounds nothing.
    scales, post_scale = (2.0 ** torch.randint(-1, 1, (size,)) for size in (tokens, outputs))
    channels, outliers = torch.randperm(inputs)[:count], torch.randint(-99, 99, (tokens, count))
    assert int8_matmul.supports(tokens, stored)
    result = int8_matmul.matmul(
        x_codes.to(torch.int8), scales, outliers.float(), channels, stored, post_scale
    )
    assert torch.equal(
        result, (x_codes @ codes * scales[:, None] + outliers @ codes[channels]) * post_scale
    )


def test_no_whole_dense_matrix_exists():
    matrix, x, grad = random_coded(4096, 256), torch.randn(4, 256), torch.randn(4, 4096)
    with AllocationLog(torch.device("cpu")) as log:
        float_matmul.linear(x, matrix, None)
        float_matmul.input_grad(grad, matrix)
    assert 0 < sum(log.peak().values()) < 4096 * 256 * 4 / 6


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("scale", [1.0, 2.0**-7, 37.3])
def test_fp8_rounding_equals_torch_for_every_fp16_value(dtype, scale):
    x = torch.arange(-(2**15), 2**15).short().view(torch.float16).float().view(256, 256)
    scale, largest = torch.tensor(scale), torch.finfo(dtype).max
    expected = (x * scale).clamp(-largest, largest).to(dtype).float() * scale.reciprocal()
    torch.testing.assert_close(
        fake_quantize_fp8(x, scale, dtype), expected, rtol=0, atol=0, equal_nan=True
    )


def test_kernels_follow_torchs_thread_count():
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        float_matmul.decode(random_coded(4, 4))
        assert (numba.get_num_threads(), torch.get_num_threads()) == (1, 1)
    finally:
        torch.set_num_threads(threads)


@needs_new_torch
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 CPU")
def test_the_integer_gemm_stays_exact_where_avx2_saturates():
    script = """
import torch
from qrotary_bench.backends.engines.fused import integer_gemm
gemm = integer_gemm()
a = (torch.randint(2, (40, 333)) * 2 - 1).mul(gemm.max_code).to(torch.int8)
b = (torch.randint(2, (333, 50)) * 2 - 1).mul(127).to(torch.int8)
for layout in (b, b.t().contiguous().t()):
    assert torch.equal(gemm.multiply(a, layout).long(), a.long() @ b.long())
print(gemm.max_code)
"""
    environment = {**os.environ, "ONEDNN_MAX_CPU_ISA": "AVX2"}
    max_code = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert int(max_code) in (63, 127)
