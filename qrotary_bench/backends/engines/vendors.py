"""The `vendor` engine: each format run by the library that defines it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor

from qrotary_bench.backends.engines.base import Engine, QuantizedWeight
from qrotary_bench.backends.engines.triton import fp8_granularity, kernel_dtype
from qrotary_bench.backends.fp8 import AmaxWindow, flag_overflow
from qrotary_bench.backends.packed import Packed, Shape, crop, pad
from qrotary_bench.errors import UnavailableError
from qrotary_bench.kernels.coded import amax
from qrotary_bench.machine.devices import gpu_unavailable_reason, import_unavailable_reason

if TYPE_CHECKING:
    from qrotary_bench.backends.base import Backend
    from qrotary_bench.backends.formats.bnb import Bnb4bit, BnbBlockwise, BnbInt8
    from qrotary_bench.backends.formats.torchao import TorchaoBackend

F = TypeVar("F", bound=Callable[..., Any])
_TE_MODULE = "transformer_engine.pytorch"


def _on_operand_device(method: F) -> F:
    """Make the operands' GPU the current one, where the FP8 vendors launch and allocate."""

    @functools.wraps(method)
    def guarded(*args: Any) -> Any:
        tensors = (a.packed[0] if isinstance(a, QuantizedWeight) else a for a in args)
        with torch.cuda.device_of(next(t for t in tensors if isinstance(t, Tensor))):
            return method(*args)

    return cast(F, guarded)


class TorchVendor(Engine["Backend"]):
    """Runs the plain floating-point formats on torch's own cast and matmul."""

    name = "vendor"

    def supports(self, backend: Backend) -> bool:
        return not backend.coded


class BnbBlockwiseVendor(Engine["BnbBlockwise"]):
    name = "vendor"
    dequantizes_whole_matrix = True

    def supports(self, backend: Backend) -> bool:
        return backend.name == "bnb-blockwise"

    def unpack(self, weight: QuantizedWeight[BnbBlockwise], dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import QuantState, dequantize_blockwise

        coded, out_dtype = weight.stored(), kernel_dtype(dtype)
        state = QuantState(
            coded.scales, code=coded.table, blocksize=coded.group_size, dtype=out_dtype
        )
        return dequantize_blockwise(coded.codes, state).to(dtype)


class Bnb4bitVendor(Engine["Bnb4bit"]):
    name = "vendor"
    dequantizes_whole_matrix = True

    def supports(self, backend: Backend) -> bool:
        return backend.name in ("bnb-nf4", "bnb-fp4")

    def unpack(self, weight: QuantizedWeight[Bnb4bit], dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit

        # The AVX-512 kernel misplaces scales unless rows hold whole blocks; one long row does.
        rows, columns = shape = weight.shape
        layout = shape if columns % weight.backend.block_size == 0 else (1, rows * columns)
        values = dequantize_4bit(weight.packed[0], self._state(weight, layout, kernel_dtype(dtype)))
        return values.reshape(shape).to(dtype)

    def linear(self, x: Tensor, weight: QuantizedWeight[Bnb4bit], bias: Tensor | None) -> Tensor:
        # On a CPU, `matmul_4bit` only dequantizes and multiplies, as the base class does.
        if not x.is_cuda or x.dtype == torch.float64:
            return super().linear(x, weight, bias)
        from bitsandbytes import matmul_4bit

        state = self._state(weight, weight.shape, x.dtype)
        return matmul_4bit(x, weight.packed[0], state, bias=bias)

    def _state(self, weight: QuantizedWeight[Bnb4bit], layout: Shape, dtype: torch.dtype) -> Any:
        from bitsandbytes.functional import QuantState

        coded, kind = weight.stored(), weight.backend.quant_type
        return QuantState(
            coded.scales, torch.Size(layout), coded.table, coded.group_size, kind, dtype
        )


class BnbInt8Vendor(Engine["BnbInt8"]):
    name = "vendor"

    def supports(self, backend: Backend) -> bool:
        return backend.name == "bnb-int8"

    def gemm_dtypes(self, backend: BnbInt8) -> tuple[str, ...]:
        return ("int8",)

    def unpack(self, weight: QuantizedWeight[BnbInt8], dtype: torch.dtype) -> Tensor:
        from bitsandbytes.functional import int8_vectorwise_dequant

        return int8_vectorwise_dequant(*weight.packed).to(dtype)

    def linear(self, x: Tensor, weight: QuantizedWeight[BnbInt8], bias: Tensor | None) -> Tensor:
        quantizer, (weight_codes, scales) = weight.backend.quantizer, weight.packed
        # oneDNN's integer GEMM misreads the strides of a matrix with a single column.
        if x.dtype == torch.float64 or weight.shape[1] == 1:
            return super().linear(quantizer.fake_quantize(x), weight, bias)
        codes, absmax, outliers = quantizer.quantize(x)
        mixed = torch.ops.bitsandbytes.int8_mixed_scaled_mm
        out = mixed(x, codes, weight_codes, absmax, scales, outliers, None)[0]
        return out if bias is None else out.add_(bias)  # CUDA's kernel would round it to fp16.


class TorchaoVendor(Engine["TorchaoBackend"]):
    """Dequantizes with torchao and then multiplies.

    torchao's own int8 linear scales after the matmul, which overflows in fp16.
    """

    name = "vendor"

    def supports(self, backend: Backend) -> bool:
        return backend.name in ("torchao-int8", "torchao-fp8")

    def unpack(self, weight: QuantizedWeight[TorchaoBackend], dtype: torch.dtype) -> Tensor:
        (codes, scale), backend, columns = weight.packed, weight.backend, weight.shape[1]
        if columns == 1:  # torchao would take rows of a single value for one block.
            return super().unpack(weight, dtype)
        cls = backend.tensor_class()
        tensor = cls(codes.view(backend.storage), scale, [1, columns], dtype=torch.float32)
        return tensor.dequantize().to(dtype)


class _Fp8Vendor(Engine["Backend"]):
    name = "vendor"

    def runs_on(self, backend: Backend, capability: tuple[int, int]) -> bool:
        # Its library is installed separately, which a plan assumes only if the user named it.
        return backend.engine == self.name and super().runs_on(backend, capability)

    def gemm_dtypes(self, backend: Backend) -> tuple[str, ...]:
        return ("fp8",) * 2


class MsampVendor(_Fp8Vendor):
    """Runs MS-AMP, whose import patches torch for the whole process, and so is put off."""

    def supports(self, backend: Backend) -> bool:
        return backend.name == "msamp-fp8"

    def unavailable_reason(self, backend: Backend, device: torch.device) -> str | None:
        return gpu_unavailable_reason(device) or import_unavailable_reason("msamp")

    def caveat(self, backend: Backend, device: torch.device) -> str | None:
        if "h100" in torch.cuda.get_device_name(device).lower():
            return None
        return "MS-AMP uses its FP8 GEMM only on an H100; here it dequantizes and multiplies."

    @_on_operand_device
    def pack(self, backend: Backend, weight: Tensor) -> Packed:
        cast = _msamp_cast(weight.float(), "kfloat8_e4m3", None)
        return cast.value, cast.meta.scale_inv

    @_on_operand_device
    def unpack(self, weight: QuantizedWeight[Backend], dtype: torch.dtype) -> Tensor:
        return _msamp_weight(weight.packed).float().to(dtype)

    @_on_operand_device
    def linear(self, x: Tensor, weight: QuantizedWeight[Backend], bias: Tensor | None) -> Tensor:
        cast = _msamp_cast(x, "kfloat8_e4m3", weight.input_window)
        out = _msamp_gemm(_msamp_weight(weight.packed), cast, x.dtype)
        return out if bias is None else out.add_(bias)

    @_on_operand_device
    def input_grad(self, grad: Tensor, weight: QuantizedWeight[Backend]) -> Tensor:
        cast = _msamp_cast(grad, "kfloat8_e5m2", weight.grad_window)
        transposed = _msamp_weight(weight.packed).fp8_transpose()
        return _msamp_gemm(transposed, cast, grad.dtype, use_split_accumulator=True)


def _msamp_gemm(weight: Any, operand: Any, dtype: torch.dtype, **options: bool) -> Tensor:
    from msamp.common.dtype import Dtypes
    from msamp.operators.gemm import Gemm

    return Gemm.fp8_gemm(weight, operand, Dtypes.dtype_to_qtype[dtype], **options)


def _msamp_weight(packed: Packed) -> Any:
    from msamp.common.dtype import Dtypes
    from msamp.common.tensor import ScalingMeta, ScalingTensor

    codes, inverse = packed
    meta = ScalingMeta(Dtypes.kfloat8_e4m3, scale=inverse.reciprocal(), scale_inv=inverse)
    return ScalingTensor(codes, meta)


def _msamp_cast(x: Tensor, format_name: str, window: AmaxWindow | None) -> Any:
    """Quantize with the window's scale, or without one let MS-AMP take it from `x`."""
    from msamp.common.dtype import Dtypes
    from msamp.common.tensor import ScalingMeta, ScalingTensor, TypeCast

    meta = ScalingMeta(getattr(Dtypes, format_name), scale=window.scale_for(x) if window else None)
    with ScalingMeta.in_time_scaling_context(window is None):
        codes = TypeCast.cast_to_fp8(x.contiguous(), meta)
    if window is None:  # MS-AMP saturates an infinity, and keeps its old scale.
        meta.scale_inv.copy_(flag_overflow(meta.scale_inv, meta.amax[0]))
    return ScalingTensor(codes, meta)


class TeVendor(_Fp8Vendor):
    """Runs Transformer Engine 2's quantizers and the GEMM of its Linear, with a scale per tensor.

    The weight is wrapped anew for each call, so the transposed copy that the backward GEMM makes on
    Ada and Hopper is freed with the wrapper. A `te.Linear` would keep it, at 2 bytes a weight.
    """

    capability = (8, 9)
    granularity = "tensor"
    multiple = 16  # Transformer Engine does not pad, so we pad sizes to this.
    grad_format = "kFloat8E5M2"
    inverse_name = "_scale_inv"

    def supports(self, backend: Backend) -> bool:
        return backend.name == "te-fp8" and fp8_granularity(backend) == self.granularity

    def unavailable_reason(self, backend: Backend, device: torch.device) -> str | None:
        reason = gpu_unavailable_reason(device, self.capability) or import_unavailable_reason(
            _TE_MODULE
        )
        return reason or _te_unavailable_reason(self.granularity == "block")

    def caveat(self, backend: Backend, device: torch.device) -> str | None:
        return "The time includes our own scan of each operand for NaN and infinity."

    @_on_operand_device
    def pack(self, backend: Backend, weight: Tensor) -> Packed:
        cast = self._cast(weight.float(), "kFloat8E4M3", None)
        return crop(cast._data, *weight.shape), cast._scale_inv.reshape(())

    @_on_operand_device
    def unpack(self, weight: QuantizedWeight[Backend], dtype: torch.dtype) -> Tensor:
        values = self._weight(weight.packed, torch.float32).dequantize()
        return crop(values, *weight.shape).to(dtype)

    @_on_operand_device
    def linear(self, x: Tensor, weight: QuantizedWeight[Backend], bias: Tensor | None) -> Tensor:
        cast = self._cast(x, "kFloat8E4M3", weight.input_window)
        out = _te_gemm(self._weight(weight.packed, x.dtype), cast, out_dtype=x.dtype)
        out = crop(out, len(x), weight.shape[0])
        return out if bias is None else out.add_(bias)

    @_on_operand_device
    def input_grad(self, grad: Tensor, weight: QuantizedWeight[Backend]) -> Tensor:
        wrapped = self._weight(weight.packed, grad.dtype)
        cast = self._cast(grad, self.grad_format, weight.grad_window)
        wrapped.update_usage(rowwise_usage=True, columnwise_usage=True)
        out = _te_gemm(
            wrapped, cast, out_dtype=grad.dtype, layout="NN", grad=True, use_split_accumulator=True
        )
        return crop(out, len(grad), weight.shape[1])

    def _cast(self, x: Tensor, format_name: str, window: AmaxWindow | None) -> Any:
        scale = window.scale_for(x) if window else None
        quantizer = self._quantizer(getattr(_te().DType, format_name), x.device, scale)
        cast = quantizer(pad(x, self.multiple, self.multiple))
        if window is None:  # It saturates an infinity at a scale of 1, and does not show its amax.
            inverse = getattr(cast, self.inverse_name)
            inverse.copy_(flag_overflow(inverse, amax(x)))
        return cast

    def _quantizer(self, fp8: Any, device: torch.device, scale: Tensor | None) -> Any:
        if scale is None:
            return _te().Float8CurrentScalingQuantizer(fp8, device, rowwise=True, columnwise=False)
        scale, unread_amax = scale.reshape(1), scale.new_zeros(1)
        return _te().Float8Quantizer(scale, unread_amax, fp8, rowwise=True, columnwise=False)

    def _weight(self, packed: Packed, dtype: torch.dtype) -> Any:
        codes, fp8 = pad(packed[0], self.multiple, self.multiple), _te().DType.kFloat8E4M3
        return _te().Float8Tensor(
            shape=codes.shape,
            dtype=dtype,
            data=codes,
            fp8_scale_inv=packed[1].reshape(1),
            fp8_dtype=fp8,
            quantizer=self._quantizer(fp8, codes.device, None),
            device=codes.device,
        )


class TeBlockVendor(TeVendor):
    """Has a scale per 128 x 128 weights, and per 1 x 128 activations or gradients."""

    capability = (9, 0)
    granularity = "block"
    multiple = 128
    grad_format = "kFloat8E4M3"
    inverse_name = "_rowwise_scale_inv"

    def check_foreign(self, packed: Packed) -> None:
        scales = packed[1]
        is_blackwell = scales.is_cuda and torch.cuda.get_device_capability(scales.device) >= (10, 0)
        if is_blackwell and (scales.frexp().mantissa != 0.5).any():
            raise UnavailableError(
                "On this GPU, Transformer Engine takes only scales that are powers of two, and the "
                "checkpoint has others. Use the engine triton."
            )

    @_on_operand_device
    def pack(self, backend: Backend, weight: Tensor) -> Packed:
        values = pad(weight.float(), 128, 128)
        cast = _block_quantizer(dimensions=2)(values)
        grid = crop(cast._rowwise_scale_inv, len(values) // 128, values.shape[1] // 128)
        return crop(cast._rowwise_data, *weight.shape), grid

    def _quantizer(self, fp8: Any, device: torch.device, scale: Tensor | None) -> Any:
        return _block_quantizer(dimensions=1)

    def _weight(self, packed: Packed, dtype: torch.dtype) -> Any:
        codes = pad(packed[0], 128, 128)
        return _te().Float8BlockwiseQTensor(
            shape=codes.shape,
            dtype=dtype,
            rowwise_data=codes,
            rowwise_scale_inv=pad(packed[1], 1, 4),
            columnwise_data=None,
            columnwise_scale_inv=None,
            fp8_dtype=_te().DType.kFloat8E4M3,
            quantizer=_block_quantizer(dimensions=2),
            is_2D_scaled=True,
            device=codes.device,
        )


@functools.cache
def _te() -> Any:
    return importlib.import_module(_TE_MODULE)


@functools.cache
def _te_unavailable_reason(block: bool) -> str | None:
    te = _te()
    if not hasattr(te, "DType"):
        return "this Transformer Engine is too old. Upgrade it to 2.20 or newer."
    check = te.is_fp8_block_scaling_available if block else te.is_fp8_available
    available, reason = check(return_reason=True)
    return None if available else f"{reason} Use engine auto."


def _te_gemm(weight: Any, operand: Any, **options: Any) -> Tensor:
    from transformer_engine.pytorch.cpp_extensions import general_gemm

    return general_gemm(weight, operand, **options)[0]


def _block_quantizer(dimensions: int) -> Any:
    return _te().Float8BlockQuantizer(
        _te().DType.kFloat8E4M3, rowwise=True, columnwise=False, block_scaling_dim=dimensions
    )
