"""The `vendor` engine of `msamp-fp8`. Importing MS-AMP patches torch for the whole process."""

from typing import Any

import torch
from msamp.common.dtype import Dtypes
from msamp.common.tensor import ScalingMeta, ScalingTensor, TypeCast
from msamp.operators.gemm import Gemm
from torch import Tensor

from qrotary_bench.backends.base import Packed


class MsampVendor:
    def pack(self, weight: Tensor) -> Packed:
        cast = _cast(weight.float(), Dtypes.kfloat8_e4m3, None)
        return cast.value, cast.meta.scale_inv

    def unpack(self, packed: Packed, dtype: torch.dtype) -> Tensor:
        return _weight(packed).float().to(dtype)

    def linear(self, x: Tensor, packed: Packed, scale: Tensor | None) -> Tensor:
        cast = _cast(x, Dtypes.kfloat8_e4m3, scale)
        return Gemm.fp8_gemm(_weight(packed), cast, Dtypes.dtype_to_qtype[x.dtype])

    def input_grad(self, grad: Tensor, packed: Packed, scale: Tensor | None) -> Tensor:
        cast = _cast(grad, Dtypes.kfloat8_e5m2, scale)
        transposed, out = _weight(packed).fp8_transpose(), Dtypes.dtype_to_qtype[grad.dtype]
        return Gemm.fp8_gemm(transposed, cast, out, use_split_accumulator=True)


def _weight(packed: Packed) -> ScalingTensor:
    codes, inverse = packed
    meta = ScalingMeta(Dtypes.kfloat8_e4m3, scale=inverse.reciprocal(), scale_inv=inverse)
    return ScalingTensor(codes, meta)


def _cast(x: Tensor, qtype: Any, scale: Tensor | None) -> ScalingTensor:
    meta = ScalingMeta(qtype, scale=scale)
    with ScalingMeta.in_time_scaling_context(scale is None):
        return ScalingTensor(TypeCast.cast_to_fp8(x.contiguous(), meta), meta)
