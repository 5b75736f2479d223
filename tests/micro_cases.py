"""For the microscaling formats: hard inputs, a float64 oracle, and a stand-in for their GEMM.

Nothing here uses the package, so it can judge it.
"""

import math

import pytest
import torch
import torch.nn.functional as F

FORMATS = [
    "mxfp8:scale_rule=floor",
    "mxfp8:scale_rule=rceil",
    "mxfp4",
    "mxfp4:scale_rule=rceil",
    "nvfp4",
]
ALL_OPERANDS = [f"{name}:operands=all" for name in FORMATS]

# Magnitudes in the order of their codes, so an even place is an even mantissa.
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E4M3 = torch.tensor(
    [m / 8 * 2.0**-6 for m in range(8)]
    + [(1 + m / 8) * 2.0**e for e in range(-6, 9) for m in range(8)][:-1],
    dtype=torch.float64,
)


def hard_matrices(name):
    """32 columns wide: ties, zeros, every magnitude, and maxima beside the scales' boundaries."""
    grid, generator = E4M3 if "fp8" in name else E2M1, torch.Generator().manual_seed(0)
    ties = ((grid[1:] + grid[:-1]) / 2).float()
    ties = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    ties = torch.cat([ties, -ties]).repeat(15).view(-1, 15)
    yield F.pad(ties, (1, 0), value=grid[-1].item()).reshape(-1, 32)
    gaussian = torch.randn(276, 32, generator=generator)
    gaussian[::5, :16], gaussian[7] = 0, 0
    yield gaussian * 0.02
    yield gaussian.bfloat16()
    yield (gaussian.double() * 2.0 ** torch.arange(-150.0, 126).double()[:, None]).float()
    yield gaussian * torch.logspace(-7, 0, 276)[:, None] * 1e-25
    powers = 2.0 ** torch.tensor([-128, -127, -126, -65, -64, -17, -16, -8, -1, 0, 1, 4, 64, 118])
    edges = (powers.double()[:, None] * torch.stack([grid[-1], grid[-2]])).float().view(-1, 1)
    edges = torch.cat([edges, powers[:, None]]).view(torch.int32)
    nudges = torch.tensor([-1, 0, 1, 2, 3, 5, 6, 10, 11, 20, 22, 39, 45, 80], dtype=torch.int32)
    maxima = (edges + nudges).view(torch.float32).view(-1, 1)
    yield maxima * F.pad(torch.rand(len(maxima), 31, generator=generator), (1, 0), value=-1)


def nearest(values, grid):
    distances = (values.abs().unsqueeze(-1) - grid).abs()
    closest = distances == distances.amin(-1, keepdim=True)
    even = torch.arange(len(grid)) % 2 == 0
    return grid[(closest * (1 + even)).argmax(-1)] * values.sign()


def quantized(name, x, overall=None):
    """In float64, by the formats' definitions: `x` over the tensor's scale, and that scale."""
    x, grid = x.double(), E4M3 if "fp8" in name else E2M1
    if overall is None:
        overall = x.abs().max() / (448 * 6) if "nv" in name else 1
    blocks = []
    for block in (x / overall).split(16 if "nv" in name else 32, dim=1):
        amax = block.abs().amax(1, keepdim=True).clamp(min=1e-300)
        if "nv" in name:
            scale = nearest((amax / 6).clamp(min=2**-6), E4M3)
        elif "rceil" in name:
            scale = 2 ** (amax / grid[-1]).log2().ceil()
        else:
            scale = 2 ** (amax.log2().floor() - math.floor(math.log2(grid[-1])))
        blocks.append(nearest(block / scale, grid) * scale)
    return torch.cat(blocks, dim=1), overall


def products(name, weight, x, grad):
    """`x @ weight.T` and `grad @ weight`, with every operand in blocks along the summed axis."""
    (stored, overall), (x, of_x), (grad, of_grad) = (quantized(name, t) for t in (weight, x, grad))
    columns = quantized(name, stored.t(), overall=1)[0]
    return x @ stored.t() * of_x * overall, grad @ columns.t() * of_grad * overall


def block_scaled_mm(real):
    """`F.scaled_mm` as Blackwell runs it, with the demands of torch's ScaledBlas.cpp."""
    utils = pytest.importorskip("torchao.prototype.mx_formats.utils")
    kinds, orders = F.ScalingType, F.SwizzleType

    def decoded(codes, scales, recipe, swizzle):
        nv, fp4 = scales[0].dtype == torch.float8_e4m3fn, codes.dtype == torch.float4_e2m1fn_x2
        assert recipe == ([kinds.BlockWise1x16, kinds.TensorWise] if nv else [kinds.BlockWise1x32])
        assert swizzle == [orders.SWIZZLE_32_4_4, orders.NO_SWIZZLE][: 1 + nv]
        assert len(scales) == 1 + nv and (fp4 if nv else scales[0].dtype == torch.float8_e8m0fnu)
        assert codes.is_contiguous() and codes.shape[1] % 16 == 0 and scales[0].is_contiguous()
        assert codes.data_ptr() % 16 == scales[0].data_ptr() % 16 == 0
        if fp4:
            pairs = codes.view(torch.uint8).long()
            nibbles = torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
            values = torch.cat([E2M1, -E2M1])[nibbles]
        else:
            assert codes.dtype == torch.float8_e4m3fn
            values = codes.double()
        size = 16 if nv else 32
        rows, blocks = len(values), values.shape[1] // size
        places = utils.to_blocked(torch.arange(1, rows * blocks + 1).view(rows, blocks))
        assert (
            scales[0].numel() == len(places) and not scales[0].view(torch.uint8)[places == 0].any()
        )
        grid = torch.empty(rows * blocks, dtype=torch.float64)
        grid[places[places > 0] - 1] = scales[0].double()[places > 0]
        values = values * grid.view(rows, blocks).repeat_interleave(size, dim=1)
        assert not nv or (scales[1].dtype, scales[1].numel()) == (torch.float32, 1)
        return values * scales[1].double() if nv else values

    def product(a, b, of_a, recipe_a, of_b, recipe_b, swizzle_a, swizzle_b, *, output_dtype):
        a_meta, b_meta, *metas = (tensor.to("meta") for tensor in (a, b, *of_a, *of_b))
        recipes = metas[: len(of_a)], recipe_a, metas[len(of_a) :], recipe_b, swizzle_a, swizzle_b
        assert a.dtype == b.dtype and b.shape[1] % 16 == 0
        mxfp4 = a.dtype == torch.float4_e2m1fn_x2 and len(of_a) == 1
        if not mxfp4:  # torch's own checks. For MXFP4 they count bytes, where CUDA's count values.
            real(a_meta, b_meta, *recipes, output_dtype=output_dtype)
        assert output_dtype in (torch.bfloat16, torch.float16, torch.float32)[: 1 if mxfp4 else 3]
        left = decoded(a, of_a, recipe_a, swizzle_a)
        return (left @ decoded(b.t(), of_b, recipe_b, swizzle_b).t()).to(output_dtype)

    return product
