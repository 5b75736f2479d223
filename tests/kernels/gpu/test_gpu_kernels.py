"""Each Triton kernel against the plain-torch reference, on a GPU or in Triton's interpreter."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from micro_cases import ALL_OPERANDS, hard_matrices
from support import VARIANTS, error, uncalibrated

pytest.importorskip("triton", "3.6")

from qrotary_bench.backends.fp8 import E4M3, E5M2, AmaxWindow, msamp_scale, saturating_cast
from qrotary_bench.backends.quantizers import Int8Quantizer
from qrotary_bench.backends.registry import build_backend
from qrotary_bench.kernels.gpu import fp8 as fp8_cast
from qrotary_bench.kernels.gpu import int8, launch, low_rank
from qrotary_bench.kernels.gpu import micro as micro_cast
from qrotary_bench.kernels.gpu.cross_entropy import cross_entropy_
from qrotary_bench.kernels.gpu.decode import decode, transposed
from qrotary_bench.kernels.gpu.int8 import rescale
from qrotary_bench.kernels.micro import GemmOperand, Recast, weight_operand
from qrotary_bench.machine.devices import default_device

DEVICE = default_device()
pytestmark = uncalibrated

GUARD = 4096
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# (rows, columns, dtype in memory, compute dtype). The last rows are wider than a program's block.
INPUTS = [
    (1, 1, FP32, FP32),
    (37, 133, FP32, BF16),
    (131, 272, BF16, BF16),
    (5, 515, FP32, FP16),
    (3, 2**14 + 77, FP16, FP16),
]
RULES = {"msamp-fp8": "log2", "te-fp8": "exact", "fp8-rowwise": "power"}


@pytest.fixture(autouse=True)
def _guarded(monkeypatch):
    """Use a GPU's tile sizes, and surround every tensor with NaN guards that must not change."""
    original = launch.Kernel.launch

    def guarded_launch(kernel, grid, args, constants, options):
        buffers = {}
        for tensor in filter(torch.is_tensor, args):
            # Only the LoRA kernels take strides. For those, copy all that the tensor spans.
            assert tensor.is_contiguous() or "RANK" in constants
            size = 1 + sum(
                (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
            flat = tensor.as_strided([size if tensor.numel() else 0], [1])
            buffer = torch.full((flat.nbytes + 2 * GUARD,), 255, dtype=torch.uint8, device=DEVICE)
            buffers[id(tensor)] = flat, buffer, buffer[GUARD:-GUARD].view(tensor.dtype)
            buffers[id(tensor)][2].copy_(flat)
        inner = [buffers[id(a)][2] if torch.is_tensor(a) else a for a in args]
        original(kernel, grid, inner, constants, options)
        for tensor, buffer, values in buffers.values():
            assert (buffer[:GUARD] == 255).all() and (buffer[-GUARD:] == 255).all()
            tensor.copy_(values.view(tensor.shape))

    monkeypatch.setattr(launch.Kernel, "launch", guarded_launch)
    monkeypatch.setattr(launch, "LARGE_TILES", False)


@pytest.fixture(params=["32-bit", "64-bit"])
def _offsets(request, monkeypatch):
    if request.param == "64-bit":
        monkeypatch.setattr(launch, "INDEX64_FROM", 0)


def gaussian(rows, columns, dtype=FP32):
    """Return a random matrix whose rows differ in magnitude, with one row of zeros."""
    values = torch.randn(rows, columns) * torch.logspace(1, -3, rows).unsqueeze(1)
    values[1:2] = 0
    return values.to(DEVICE, dtype)


def assert_decodes(name, shape, dtype):
    backend = build_backend(name, "emulated")
    packed = backend.pack(gaussian(*shape))
    ours = decode(backend.stored(packed, shape), dtype)
    assert torch.equal(ours, backend.unpack(packed, shape, dtype))


@pytest.mark.parametrize("name", [name for name in VARIANTS if build_backend(name).coded])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((1, 1), FP32), ((37, 133), BF16), ((130, 144), FP16), ((9, 130), FP32)]
)
def test_one_decoder_gives_every_format_bit_for_bit(name, shape, dtype):
    assert_decodes(name, shape, dtype)


@pytest.mark.usefixtures("_offsets")
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(rows=st.integers(1, 40), columns=st.integers(1, 150), group=st.integers(1, 70))
def test_the_decoder_takes_any_shape_and_group(rows, columns, group):
    assert_decodes(f"gptq-int4:group_size={group}", (rows, columns), BF16)


@pytest.mark.usefixtures("_offsets")
@pytest.mark.parametrize("shape", [(1, 1), (67, 133), (128, 64)])
def test_transposing_pads_with_zeros(shape):
    codes = torch.randint(1, 256, shape, dtype=torch.uint8, device=DEVICE)
    expected = torch.nn.functional.pad(codes.t(), (0, -shape[0] % 16, 0, -shape[1] % 16))
    assert torch.equal(transposed(codes), expected)


@pytest.mark.usefixtures("_offsets")
@pytest.mark.parametrize(("rows", "columns", "stored", "dtype"), INPUTS)
@pytest.mark.parametrize(("name", "fp8"), [*zip(RULES, (E4M3, E5M2, E4M3), strict=True)])
def test_the_fp8_cast_gives_the_same_bytes(name, fp8, rows, columns, stored, dtype):
    x, quantizer = gaussian(rows, columns, stored), build_backend(name).quantizer
    by_row = quantizer.granularity == "row"
    factors = torch.rand(columns, device=DEVICE) if by_row and rows % 4 > 1 else None
    codes, scales = fp8_cast.cast_fp8(x, dtype, fp8, RULES[name], by_row, factors)
    values = x.to(dtype) if factors is None else x.to(dtype) * factors
    scale = quantizer.scale(values, fp8)
    assert torch.equal(codes[:, :columns], saturating_cast(values, scale, fp8).view(torch.uint8))
    assert not codes[:, columns:].any()
    assert torch.equal(scales if by_row else scales[:1], scale.reciprocal().flatten())


@pytest.mark.parametrize("name", ALL_OPERANDS)
def test_the_microscaling_cast_rounds_hard_values_bit_for_bit(name):
    quantizer = build_backend(name).quantizer
    for x in (*(x.to(DEVICE) for x in hard_matrices(name)), gaussian(5, 133, FP16)):
        assert torch.equal(
            micro_cast.fake_quantize(quantizer.micro, x), quantizer.fake_quantize(x).to(x.dtype)
        )


@pytest.mark.usefixtures("_offsets")
@pytest.mark.parametrize(
    ("rows", "columns", "stored", "dtype"), [*INPUTS[:2], (160, 48, BF16, BF16)]
)
@pytest.mark.parametrize("name", ALL_OPERANDS[::2])
def test_the_microscaling_cast_gives_the_bytes_that_pack_stores(name, rows, columns, stored, dtype):
    backend, x = build_backend(name, "emulated"), gaussian(rows, columns, stored)
    matrix = backend.stored(backend.pack(x.to(dtype)), x.shape)
    expected, micro = weight_operand(matrix), backend.micro
    ours = GemmOperand.from_buffers(micro, *micro_cast.cast_operand(micro, x, dtype))
    assert torch.equal(ours.codes, expected.codes[:rows])
    unpadded = weight_operand(matrix._replace(scales=torch.ones_like(matrix.scales))).scales > 0
    assert torch.equal(ours.scales[unpadded], expected.scales[unpadded])
    assert ours.tensor_scale == expected.tensor_scale
    recast = Recast(matrix, micro)
    assert torch.equal(micro_cast.recast(recast, dtype), recast.decode().to(dtype))


@pytest.mark.parametrize("fp8", [E4M3, E5M2])
def test_every_fp16_value_rounds_and_saturates_as_in_torch(fp8):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=DEVICE).view(FP16)
    x, one = x[x.isfinite()].view(31, -1), torch.ones((), device=DEVICE)
    window = fp8_cast.DelayedScaling(None, one, one.int(), 0)
    codes, _ = fp8_cast.cast_fp8(x, FP16, fp8, "exact", False, window=window)
    assert torch.equal(codes, saturating_cast(x, one, fp8).view(torch.uint8))


def near_every_tie():
    """Return each finite bf16 value and its fp32 neighbours. FP8's values and ties are in bf16."""
    bits = torch.arange(-(2**15), 2**15, dtype=torch.int32, device=DEVICE) << 16
    x = torch.stack([bits - 1, bits, bits + 1], dim=1).view(FP32)
    return x.nan_to_num(0.0, 0.0, 0.0).view(-1, 768)


def unscaled_cast(x, fp8):
    one = torch.ones((), device=DEVICE)
    window = fp8_cast.DelayedScaling(None, one, one.int(), 0)
    return fp8_cast.cast_fp8(x, FP32, fp8, "exact", False, window=window)


@pytest.mark.parametrize("fp8", [E4M3, E5M2])
def test_fp32_values_beside_a_tie_are_rounded_once(fp8):
    x, largest = near_every_tie(), torch.finfo(fp8).max
    expected = x.cpu().clamp(-largest, largest).to(fp8).view(torch.uint8)
    assert torch.equal(unscaled_cast(x, fp8)[0].cpu(), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("fp8", [E4M3, E5M2])
def test_the_hardwares_conversion_agrees_with_the_integer_path(fp8, monkeypatch):
    if not launch.has_fp8_cast(DEVICE):
        pytest.skip("needs compute capability 9.0")
    ties, wide, faulty = near_every_tie(), gaussian(3, 2**14 + 77), gaussian(5, 133)
    faulty[2, 7], faulty[3, 7], faulty[4, 7] = math.inf, -math.inf, math.nan
    factors, mxfp8 = torch.rand(2**14 + 77, device=DEVICE), build_backend("mxfp8").micro

    def results():
        codes, inverses = fp8_cast.cast_fp8(faulty, FP32, fp8, "power", True)
        assert inverses.isnan().tolist() == [False, False, True, True, True]
        codes[4, 7] = 0  # A NaN's own byte differs, under a scale that is NaN on both paths.
        return [
            codes,
            inverses,
            *unscaled_cast(ties, fp8),
            *fp8_cast.cast_fp8(wide, BF16, fp8, "power", True, factors),
            *fp8_cast.cast_fp8(wide, FP16, fp8, "log2", False),
            micro_cast.cast_operand(mxfp8, ties, FP32)[0],
            micro_cast.fake_quantize(mxfp8, faulty),
        ]

    hardware = results()
    monkeypatch.setattr(launch, "capability", lambda device: (8, 9))
    torch.testing.assert_close(hardware, results(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", RULES)
def test_scales_agree_at_their_boundaries_and_extremes(name):
    edges = torch.tensor([448, 3.5, 449, 1, 1e-30, 1e30, 0, math.inf, math.nan, 2e-36, 1e-37, 3e38])
    amaxes = torch.cat([edges, *(torch.nextafter(edges[:2], edges[i]) for i in (5, 6))])
    x, quantizer = amaxes.unsqueeze(1).to(DEVICE), build_backend(name).quantizer
    inverses = fp8_cast.cast_fp8(x, FP32, E4M3, RULES[name], True)[1]
    expected = torch.stack([quantizer.scale(row[None], E4M3).reciprocal().sum() for row in x])
    torch.testing.assert_close(inverses, expected, rtol=0, atol=0, equal_nan=True)


def test_the_fp8_cast_keeps_an_amax_window_as_torch_does():
    ours, theirs = (AmaxWindow(msamp_scale, E4M3, 2, warm_up=True) for _ in range(2))
    ours.move_to(DEVICE)
    for size in (1.0, 30.0, 0.01, 500.0, math.inf, 2.0, 1.0, 1.0):
        for x in (gaussian(40, 133) * size, gaussian(40, 133) * size / 4):
            state = fp8_cast.DelayedScaling(ours.history, ours.scale, ours.steps, 2)
            inverse = fp8_cast.cast_fp8(x, FP32, E4M3, "log2", False, window=state)[1][0]
            expected = theirs.scale_for(x).reciprocal()
            torch.testing.assert_close(inverse, expected, rtol=0, atol=0, equal_nan=True)
        ours.advance()
        theirs.advance()
        torch.testing.assert_close(ours.tensors(), theirs.tensors(), rtol=0, atol=0)


@pytest.mark.usefixtures("_offsets")
@pytest.mark.parametrize(
    ("rows", "columns", "stored", "dtype", "outliers"),
    [(*case, outliers) for case, outliers in zip(INPUTS, (32, 32, 5, 64, 0), strict=True)],
)
def test_the_int8_cast_gives_the_same_codes_and_outliers(
    rows, columns, stored, dtype, outliers, monkeypatch
):
    monkeypatch.setattr(launch, "LARGE_TILES", columns > 1000 and launch.INTERPRETED)
    x, quantizer = gaussian(rows, columns, stored), Int8Quantizer(outliers)
    x[0, ::7] = 64  # More equal channels than there are outliers.
    pre_scale, count = (
        torch.randint(1, 3, (columns,), device=DEVICE) / 3,
        quantizer.num_outliers(columns),
    )
    codes, extras = int8.cast_int8(x, dtype, pre_scale, count)
    parts = int8.Extras.from_buffers(extras, codes, count)
    # On a CPU, where torch divides by 127 and does not multiply by its reciprocal.
    x_codes, scales, channels, exact = quantizer.quantize(
        x.to(dtype).float().cpu(), pre_scale.cpu()
    )
    padded = torch.nn.functional.pad(x_codes, (0, -columns % 16, 0, -rows % 32))
    assert torch.equal(codes.cpu().float(), padded)
    assert torch.equal(parts.scales[:rows].cpu(), scales.flatten())
    assert parts.channels.tolist() == channels.tolist()
    assert torch.equal(parts.outliers[: rows * count].cpu(), exact.flatten())


@pytest.mark.usefixtures("_offsets")
@pytest.mark.parametrize(
    ("rows", "columns", "count", "dtype"),
    [(1, 1, 0, FP32), (530, 67, 5, BF16), (37, 133, 64, FP32)],
)
def test_rescaling_matches_float64(rows, columns, count, dtype):
    codes, extras = int8.empty_int8(gaussian(rows, 520), count)
    parts = int8.Extras.from_buffers(extras.normal_(), codes, count)
    parts.channels.copy_(torch.randperm(520)[:count])
    weight = torch.randint(-127, 128, (columns + 3, 528), dtype=torch.int8, device=DEVICE)
    sums = torch.randint(-999, 999, (len(codes), columns + 3), dtype=torch.int32, device=DEVICE)
    post_scale, bias = torch.rand(2, columns, device=DEVICE).unbind()
    out = rescale(sums, parts, weight, post_scale, bias * 99, (rows, columns), dtype)
    outliers = parts.outliers[: rows * count].view(rows, count).double()
    exact = sums[:rows, :columns].double() * parts.scales[:rows, None]
    exact += outliers @ weight[:columns, parts.channels.long()].double().t()
    assert error(out, exact * post_scale + bias * 99) < (3e-3 if dtype == BF16 else 2e-6)


@pytest.mark.usefixtures("_offsets")
@pytest.mark.parametrize(
    ("rows", "columns", "dtype"), [(1, 2, FP32), (37, 257, BF16), (3, 2**13 + 77, FP32)]
)
def test_cross_entropy_and_its_gradient_match_float64(rows, columns, dtype):
    logits = gaussian(rows, columns, dtype) * 9
    targets, exact = (
        torch.randint(columns, (rows,), device=DEVICE),
        logits.double().requires_grad_(),
    )
    targets[0] = logits[0].argmin()
    losses = torch.nn.functional.cross_entropy(exact, targets, reduction="none")
    losses.sum().backward()
    assert error(cross_entropy_(logits, targets), losses) < 1e-6
    assert error(logits, exact.grad) < (4e-3 if dtype == BF16 else 1e-5)


def test_cross_entropy_hides_neither_an_overflow_nor_a_wrong_target():
    logits = gaussian(5, 50)
    logits[0, 3], logits[1, 3], logits[4, 3] = math.nan, math.inf, -math.inf
    losses = cross_entropy_(logits, torch.tensor([0, 0, 50, -1, 0], device=DEVICE))
    assert losses.isfinite().tolist() == [False, False, False, False, True]
    assert not logits[:2].isfinite().all(1).any()


@pytest.mark.skipif(not launch.INTERPRETED, reason="picks one program of the interpreter's grid")
def test_a_row_past_two_billion_values_lands_in_its_place(monkeypatch):
    """Only the last program runs, so the tensors' other pages are never touched."""
    from triton.runtime.interpreter import interpreter_builder as builder

    def last_program(kernel, grid, args, constants, options):
        monkeypatch.setattr(builder, "set_grid_idx", lambda *_: choose(grid[0] - 1, 0, 0))
        monkeypatch.setattr(builder, "set_grid_dim", lambda *_: size(grid[0], 1, 1))
        kernel.function[(1,)](*args, **constants)

    choose, size = builder.set_grid_idx, builder.set_grid_dim
    monkeypatch.setattr(launch.Kernel, "launch", last_program)
    x = torch.empty(2**19 + 1, 4096, dtype=BF16)
    x[-1] = torch.randn(4096)
    codes, inverses = fp8_cast.cast_fp8(x, BF16, E4M3, "power", True)
    assert torch.equal(codes[-1], saturating_cast(x[-1], 1 / inverses[-1], E4M3).view(torch.uint8))


@pytest.mark.parametrize(("rows", "columns", "source", "dtype"), INPUTS[:4])
def test_a_transposed_cast_is_the_row_cast_of_the_transpose(rows, columns, source, dtype):
    x = (torch.randn(rows, columns) * torch.randn(columns).mul(4).exp()).to(DEVICE, source)
    x[0, columns // 2 :: 7] = math.inf
    codes, scales = fp8_cast.cast_transposed(x, dtype)
    exact, inverse = build_backend("fp8-rowwise", "emulated").quantizer.cast(x.to(dtype).t(), E4M3)
    finite = x.to(dtype).isfinite().all(0)
    assert torch.equal(scales.isnan(), ~finite) and torch.equal(scales[finite], inverse[finite])
    assert torch.equal(codes[finite, :rows], exact.view(torch.uint8)[finite])
    assert codes.shape[1] % 16 == 0 and not codes[finite, rows:].any()


@pytest.mark.parametrize(
    ("rows", "columns", "rank", "dtype"),
    [(5, 7, 3, FP32), (515, 530, 16, BF16), (70, 133, 72, FP16)],
)
def test_lora_matmuls_on_fp8_codes_match_float64(rows, columns, rank, dtype):
    codes = torch.randint(0, 256, (rows, columns), dtype=torch.uint8)
    codes = codes.masked_fill(codes & 127 == 127, 3).view(E4M3)  # Subnormal ones too, but no NaN.
    scales, divisors = (
        2.0 ** torch.randint(-9, -5, (rows,)),
        2.0 ** torch.randint(-2, 2, (columns,)),
    )
    up, base = torch.randn(columns, rank), torch.randn(rows, columns).to(dtype)
    thin = torch.randn(rows, 2 * rank).to(DEVICE, dtype)[:, rank:]
    codes, scales, divisors, up, base = (t.to(DEVICE) for t in (codes, scales, divisors, up, base))
    values, thin64 = codes.double() * scales[:, None], thin.double()
    up_grad, terms = low_rank.up_gradients(codes, scales, divisors, thin, up)
    for ours, exact in (
        (low_rank.project(codes, scales, up.t(), 2, dtype), 2 * values @ up.double()),
        (low_rank.expand(base, thin, up.t(), 2), base + 2 * thin64 @ up.double().t()),
        (low_rank.down_gradient(codes, scales, thin, 2), 2 * thin64.t() @ values),
        (up_grad, (values / divisors).t() @ thin64),
        (terms.double().sum(0), (values / divisors) @ up.double()),
    ):
        assert ours.shape == exact.shape and ours.is_contiguous() and error(ours, exact) < 8e-3
