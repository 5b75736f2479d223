import dataclasses

import torch
from torch import Tensor

from qrotary_bench.backends.base import Packed, Shape
from qrotary_bench.backends.fp8 import cast
from qrotary_bench.backends.fp8.base import Fp8Backend, Vendor
from qrotary_bench.backends.fp8.cast import E4M3, E5M2, te_block_scale, te_scale
from qrotary_bench.backends.fp8.window import AmaxWindow, Scaling, tainted
from qrotary_bench.backends.requirements import gpu_problem, import_problem
from qrotary_bench.errors import check_choice
from qrotary_bench.kernels.coded import Coded, spread, tile_amax


@dataclasses.dataclass(frozen=True, kw_only=True)
class TeFp8(Fp8Backend):
    """Transformer Engine's FP8 recipes.

    `current`: one exact scale per tensor, taken just in time. `delayed`: inputs and gradients use
    the last 1024 steps and start at 1, while the weight, cast only once, uses its own amax.
    `block`: E4M3 throughout, with a power-of-two scale per 128 x 128 weights or 1 x 128 inputs.
    """

    name = "te-fp8"
    rule = te_scale

    scaling: str = "current"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("te-fp8 scaling", self.scaling, ("current", "delayed", "block"))

    def new_scaling(self) -> Scaling | None:
        if self.scaling != "delayed":
            return None
        return Scaling(*(AmaxWindow(te_scale, d, 1024, warm_up=False) for d in (E4M3, E5M2)))

    def problem(self, engine: str, device: torch.device) -> str | None:
        if engine == "scaled-mm" and self.scaling == "block":
            return "it takes only one scale per tensor. Use scaling=current, or engine auto."
        if engine != "vendor":
            return super().problem(engine, device)
        problem = gpu_problem(device, (8, 9)) or import_problem("transformer_engine.pytorch")
        if problem:
            return problem
        from qrotary_bench.backends.fp8.te_vendor import recipe_problem

        return recipe_problem(self.scaling == "block")

    def _encode(self, weight: Tensor) -> Packed:
        if self.scaling != "block":
            return super()._encode(weight)
        grid, scales = _block_scales(weight, band=128)
        return cast.encode(weight, scales, E4M3).view(torch.uint8), grid.reciprocal()

    def _rounded(self, x: Tensor, dtype: torch.dtype, window: AmaxWindow | None) -> Tensor:
        if self.scaling != "block":
            return super()._rounded(x, dtype, window)
        return cast.rounded(x, _block_scales(x, band=1)[1], E4M3).to(x.dtype)

    def _stored(self, packed: Packed, shape: Shape) -> Coded:
        coded = super()._stored(packed, shape)
        return coded._replace(run=128, band=128) if self.scaling == "block" else coded

    def _vendor(self) -> Vendor:
        from qrotary_bench.backends.fp8.te_vendor import TeBlockVendor, TeVendor

        return TeBlockVendor() if self.scaling == "block" else TeVendor()


def _block_scales(x: Tensor, band: int) -> tuple[Tensor, Tensor]:
    """One scale per tile, and the same spread over `x`."""
    largest = tile_amax(x, band, 128)
    grid = tainted(te_block_scale(largest, torch.finfo(E4M3).max), largest)
    return grid, spread(grid, (x.shape[0], x.shape[1]), band, 128)
