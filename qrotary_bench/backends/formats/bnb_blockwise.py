import dataclasses
import functools

import torch
from torch import Tensor

from qrotary_bench.backends.bands import BAND_ROWS
from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Packed, Shape, checked
from qrotary_bench.errors import InputError
from qrotary_bench.kernels.coded import Coded


@dataclasses.dataclass(frozen=True, kw_only=True)
class BnbBlockwise(Backend):
    """bitsandbytes' dynamic 8-bit code, with one fp32 absmax per `block_size` weights."""

    name = "bnb-blockwise"
    library = "bitsandbytes"

    block_size: int = 128

    def __post_init__(self) -> None:
        super().__post_init__()
        check_block_size(self.block_size, smallest=64)

    @property
    def joins_bands(self) -> bool:
        return self.block_size <= BAND_ROWS  # Or a band may end in the middle of a block.

    def pack(self, weight: Tensor) -> Packed:
        self.require(weight.device)
        from bitsandbytes.functional import quantize_blockwise

        values = checked(weight).float().contiguous()
        codes, state = quantize_blockwise(values, blocksize=self.block_size)
        return codes, state.absmax

    def stored(self, packed: Packed, shape: Shape) -> Coded:
        codes, absmax = packed
        return Coded(codes, dynamic_table(codes.device), absmax, shape, self.block_size, wraps=True)


def check_block_size(size: int, smallest: int) -> None:
    """A CPU takes any size, but a result there should carry over to CUDA, which takes these."""
    allowed = [2**power for power in range(5, 13) if 2**power >= smallest]
    if not isinstance(size, int) or size not in allowed:
        raise InputError(f"block_size must be one of {allowed}, not {size!r}.")


@functools.cache
def dynamic_table(device: torch.device) -> Tensor:
    from bitsandbytes.functional import create_dynamic_map

    with torch.inference_mode(False):
        return create_dynamic_map().to(device, torch.float32)
