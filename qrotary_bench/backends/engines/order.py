"""Every engine, in the order in which `auto` tries them. A new one is added here alone."""

from typing import Any

from qrotary_bench.backends.engines import (
    block_scaled_mm,
    emulated,
    fused,
    int_mm,
    scaled_mm,
    triton,
    triton_micro,
)
from qrotary_bench.backends.engines.base import Engine
from qrotary_bench.backends.engines.vendors import bnb, msamp, te, torch, torchao

# Several may share a name, if no format is served by two of them.
ENGINES: tuple[Engine, ...] = (
    block_scaled_mm.BlockScaledMm(),
    triton.TritonDecoder(),
    triton.TritonFp8(),
    triton.TritonInt8(),
    triton_micro.TritonMicro(),
    fused.Fused(),
    fused.FusedInt8(),
    torch.TorchVendor(),
    bnb.BnbBlockwiseVendor(),
    bnb.Bnb4bitVendor(),
    bnb.BnbInt8Vendor(),
    torchao.TorchaoVendor(),
    msamp.MsampVendor(),
    te.TeVendor(),
    te.TeBlockVendor(),
    # These two multiply in the compute dtype, so they gain nothing on a vendor's engine.
    triton.TritonFloats(),
    triton.TritonFp8Blocks(),
    scaled_mm.ScaledMm(),
    int_mm.IntMm(),
    emulated.Emulated(),
    emulated.EmulatedInt8(),
)
ENGINE_NAMES = ("auto", *dict.fromkeys(engine.name for engine in ENGINES))


def engines_for(backend: Any) -> dict[str, Engine]:
    return {engine.name: engine for engine in ENGINES if engine.serves(backend)}
