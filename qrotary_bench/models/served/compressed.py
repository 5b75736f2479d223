"""The layouts of compressed-tensors, which vLLM, SGLang and transformers load.

Our codes and scales are written as they are. The library supplies the schemes and the config.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.formats.integers import Gptq, Int8
from qrotary_bench.backends.formats.micro import MicroBackend
from qrotary_bench.backends.fp8 import FP8_BLOCK
from qrotary_bench.backends.packed import Packed
from qrotary_bench.errors import UnavailableError
from qrotary_bench.kernels.coded import Coded
from qrotary_bench.machine.devices import import_unavailable_reason
from qrotary_bench.models.quantized.scheme import swap_nibbles
from qrotary_bench.models.served.container import (
    Container,
    InputRounding,
    Matrix,
    UnservableError,
    width_refusal,
)
from qrotary_bench.rotary.fusing import fused_module

_GROUP_SIZES = (128, 64, 32)  # What the servers' Marlin kernels take.
_PACKED = "pack-quantized"
# By backend: the library's preset, and its name for the layout.
_SCHEMES = {
    "fp8-rowwise": ("FP8_DYNAMIC", "float-quantized"),
    "te-fp8": ("FP8_BLOCK", "float-quantized"),
    "int8": ("W8A8", "int-quantized"),
    "gptq-int4": ("W4A16", _PACKED),
    "gptq-int8": ("W8A16", _PACKED),
    "mxfp8": ("MXFP8", "mxfp8-quantized"),
    "mxfp4": ("MXFP4", "mxfp4-pack-quantized"),
    "nvfp4": ("NVFP4A16", "nvfp4-pack-quantized"),
}
# transformers dequantizes experts with code of its own, which gets only these layouts right.
_EXPERT_LAYOUTS = (_PACKED, "float-quantized", "mxfp4-pack-quantized")


def _preset_and_layout(backend: Backend) -> tuple[str, str]:
    preset, layout = _SCHEMES[backend.name]
    if isinstance(backend, Int8) and backend.outliers:
        return "W8A16", _PACKED  # No server exempts outliers, and rounding them costs loss.
    is_weight_only = backend.name.startswith("mx") and not backend.quantizer
    return preset + "A16" * is_weight_only, layout


def _scheme(backend: Backend, targets: Sequence[str] = ("Linear",)) -> Any:
    if reason := import_unavailable_reason("compressed_tensors"):
        raise UnavailableError(reason)
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

    preset, layout = _preset_and_layout(backend)
    fields = preset_name_to_scheme(preset, list(targets)).model_dump()
    if isinstance(backend, Gptq) and backend.group_size != -1:
        fields["weights"]["group_size"] = backend.group_size
    elif layout == _PACKED:
        fields["weights"].update(strategy="channel", group_size=None)
    return QuantizationScheme.model_validate({**fields, "format": layout})


def _round_input(arguments: Any, x: Tensor) -> Tensor:
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    tokens = x.reshape(1, -1, x.shape[-1])  # The library takes the first two axes for the tokens.
    scales = compute_dynamic_scales_and_zp(tokens, arguments, None)
    return fake_quantize(tokens, *scales, arguments).view(x.shape)


class CompressedTensors(Container):
    name = "compressed-tensors"
    backends = tuple(_SCHEMES)
    servers = ("vllm", "transformers")
    stores_codes = fuses = True

    def holds(self, backend: Backend) -> bool:
        return super().holds(backend) and getattr(backend, "scaling", "block") == "block"

    def refusal(self, matrix: Matrix) -> str | None:
        backend, inputs = matrix.backend, matrix.part_shape[1]
        if matrix.layout.transposed and not matrix.is_experts:
            return "it is a Conv1D, and servers quantize only nn.Linear. Use bnb-nf4 or bf16."
        if isinstance(backend, MicroBackend):
            return width_refusal(matrix, backend.micro.block_size, "fp8-rowwise")
        if backend.name == "te-fp8":
            is_pair = matrix.is_experts and matrix.name.endswith("gate_up_proj")
            if is_pair and matrix.part_shape[0] % (2 * FP8_BLOCK):
                return "its gate and up projections would share a block. Use fp8-rowwise."
            return width_refusal(matrix, FP8_BLOCK, "fp8-rowwise")
        if not isinstance(backend, Gptq) or backend.group_size == -1:
            is_packed = _preset_and_layout(backend)[1] == _PACKED
            per_word = 32 // getattr(backend, "bits", 8) if is_packed else 1
            return width_refusal(matrix, per_word, "fp8-rowwise")
        sizes = [f"{backend.name}:group_size={n}" for n in _GROUP_SIZES if inputs % n == 0]
        remedy = next(iter(sizes), "fp8-rowwise")
        if backend.group_size not in _GROUP_SIZES:
            return f"servers take only groups of 32, 64, 128 or a row. Use {remedy}."
        return width_refusal(matrix, backend.group_size, remedy)

    def check(self, matrices: Sequence[Matrix]) -> None:
        first: dict[str, Matrix] = {}
        for matrix in filter(lambda matrix: matrix.is_experts, matrices):
            if (other := first.setdefault(matrix.module, matrix)).format != matrix.format:
                raise UnservableError(
                    f"A server takes one format for a layer's experts, but {other.name} has "
                    f"{other.format} and {matrix.name} has {matrix.format}. Give both the same."
                )

    def transformers_fault(self, matrices: Sequence[Matrix]) -> str | None:
        experts = {m.format: m.backend for m in matrices if m.is_experts}
        quantized = {name: b for name, b in experts.items() if b.name in _SCHEMES}
        if len(experts) > 1 and quantized:
            return "it takes one format for the experts of all layers"
        for name, backend in quantized.items():
            if _preset_and_layout(backend)[1] not in _EXPERT_LAYOUTS:
                return f"it dequantizes experts in {name} wrongly"
        return None

    def needs_bf16(self, backend: Backend) -> bool:
        return backend.microscaled

    def note(self, matrix: Matrix) -> str | None:
        backend, preset = matrix.backend, _preset_and_layout(matrix.backend)[0]
        if backend.name == "int8" and preset == "W8A16":
            return (
                "int8 is served with 16-bit inputs (W8A16), since no server exempts outliers. "
                "For W8A8, use int8:outliers=0."
            )
        if backend.name == "nvfp4" and backend.quantizer:
            return "The served nvfp4 model has 16-bit inputs, although training quantized them."
        if preset.startswith("MX") and preset.endswith("A16"):
            return (
                f"The served loss is for 16-bit inputs, but vLLM may quantize them. To allow for "
                f"that, use {backend.name}:operands=all."
            )
        if matrix.is_experts and not preset.endswith("A16"):
            return (
                "The served loss leaves the experts' inputs unquantized, which a server does not."
            )
        return None

    def input_rounding(self, backend: Backend) -> InputRounding | None:
        if _preset_and_layout(backend)[0].endswith("A16"):
            return None
        return functools.partial(_round_input, _scheme(backend).input_activations)

    def encode(
        self, matrix: Matrix, packed: Packed, rows: slice, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        coded = matrix.backend.stored(packed, matrix.part_shape)
        assert isinstance(coded, Coded)
        height, layout = coded.shape[0], _preset_and_layout(matrix.backend)[1]
        codes = coded.codes.view(torch.uint8).view(height, -1)[rows]
        groups = slice(rows.start // coded.group_rows, -(-rows.stop // coded.group_rows))
        scales = coded.scales.view(-(-height // coded.group_rows), -1)[groups]
        codes = swap_nibbles(codes) if coded.nibbles else codes
        if layout == _PACKED:
            codes = codes ^ 0x80 if matrix.backend.name == "int8" else codes  # They add 128.
            return {
                "weight_packed": codes.view(torch.int32),
                "weight_scale": scales.to(dtype),
                "weight_shape": torch.tensor([len(codes), coded.shape[1]]),
            }
        if coded.tensor_scale is not None:
            return {
                "weight_packed": codes,
                "weight_scale": scales.view(torch.float8_e4m3fn),
                "weight_global_scale": coded.tensor_scale.reciprocal().view(1),
            }
        if coded.nibbles:
            return {"weight_packed": codes, "weight_scale": scales}
        kind = torch.int8 if layout == "int-quantized" else torch.float8_e4m3fn
        return {"weight": codes.view(kind), "weight_scale": scales}

    def config(
        self, paths: Mapping[Matrix, Sequence[str]], ignored: Sequence[str], dtype: torch.dtype
    ) -> dict[str, Any]:
        backends = {matrix.format: matrix.backend for matrix in paths}
        targets: dict[str, list[str]] = {name: [] for name in backends}
        for matrix, modules in paths.items():
            # transformers finds the experts' scheme by a regular expression that mentions them.
            targets[matrix.format] += [_target(m + "." * matrix.is_experts) for m in modules]
            targets[matrix.format] += map(_fused_target, filter(fused_module, modules))
        # A map gets no group for "Linear": SGLang would prefer that to the names of fused layers.
        schemes = [
            _scheme(backend, [*dict.fromkeys(targets[name])] if len(backends) > 1 else ["Linear"])
            for name, backend in backends.items()
        ]
        from compressed_tensors.quantization import QuantizationConfig

        layouts = {_preset_and_layout(backend)[1] for backend in backends.values()}
        # Each group has its own format, but for these experts SGLang looks only at the overall one.
        experts = {_preset_and_layout(m.backend)[1] for m in paths if m.is_experts}
        overall = _PACKED if _PACKED in experts else None
        return QuantizationConfig(
            config_groups={f"group_{index}": scheme for index, scheme in enumerate(schemes)},
            format=overall or (layouts.pop() if len(layouts) == 1 else "mixed-precision"),
            quantization_status="compressed",
            ignore=[*dict.fromkeys(map(_target, ignored))],
        ).model_dump(mode="json", exclude_none=True)


def _fused_target(path: str) -> str:
    """Match a layer's fused name, which SGLang asks for. transformers wants a match, too."""
    parent, _, layer = path.rpartition(".")
    return rf"re:{re.escape(parent)}\.({layer}|{str(fused_module(path)).rpartition('.')[2]})$"


def _target(path: str) -> str:
    """Name a module. For one that ends in a dot, match all within it, whatever lies before."""
    if not path.endswith("."):
        return path
    return rf"re:(.*\.)?{re.escape(path.removeprefix('model.')[:-1])}(\..*)?$"
