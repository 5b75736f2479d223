"""Engines, which run a format on a device. A new one is a class here and an entry below."""

from typing import TYPE_CHECKING

from qrotary_bench.backends.engines import base, fused, torch_mm, triton, vendors
from qrotary_bench.backends.engines.base import Engine

if TYPE_CHECKING:
    from qrotary_bench.backends.base import Backend

# In the order that `auto` tries them. Several may share a name, if no two support one format.
ENGINES: tuple[Engine, ...] = (
    torch_mm.BlockScaledMm(),
    triton.TritonWeightOnly(),
    triton.TritonFp8(),
    triton.TritonInt8(),
    triton.TritonMicro(),
    fused.Fused(),
    fused.FusedInt8(),
    vendors.TorchVendor(),
    vendors.BnbBlockwiseVendor(),
    vendors.Bnb4bitVendor(),
    vendors.BnbInt8Vendor(),
    vendors.TorchaoVendor(),
    vendors.MsampVendor(),
    vendors.TeVendor(),
    vendors.TeBlockVendor(),
    # These two multiply in the compute dtype, so they gain nothing over a vendor's engine.
    triton.TritonFloats(),
    triton.TritonFp8Blocks(),
    torch_mm.ScaledMm(),
    torch_mm.IntMm(),
    base.Emulated(),
    base.EmulatedInt8(),
)
ENGINE_NAMES = ("auto", *dict.fromkeys(engine.name for engine in ENGINES))


def engines_for(backend: "Backend") -> dict[str, Engine]:
    return {engine.name: engine for engine in ENGINES if engine.supports(backend)}
