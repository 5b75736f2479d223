"""Reading the layouts of compressed-tensors, and block FP8, which is one of them renamed."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.formats.integers import Gptq, pack_integers
from qrotary_bench.backends.fp8 import FP8_BLOCK
from qrotary_bench.backends.packed import Packed
from qrotary_bench.errors import UnavailableError
from qrotary_bench.machine.devices import import_unavailable_reason
from qrotary_bench.models.files import WeightFiles
from qrotary_bench.models.quantized.scheme import (
    Layer,
    Scheme,
    Tensors,
    UnsupportedSchemeError,
    is_skipped,
    paths_with,
    swap_nibbles,
)

_LAYOUTS = "pack int float naive nvfp4-pack mxfp4-pack mxfp8"
_KNOWN = ("mixed-precision", *(f"{layout}-quantized" for layout in _LAYOUTS.split()))
_MICRO = {(8, 32): "mxfp8", (4, 32): "mxfp4", (4, 16): "nvfp4"}  # By bits and block size.
_STATIC_SCALES = (
    "The checkpoint's calibrated scales of activations are not used, and no export keeps them."
)


class CompressedTensors(Scheme):
    name = "compressed-tensors"

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        _refuse_unknown(fields)
        if reason := import_unavailable_reason("compressed_tensors"):
            raise UnavailableError(reason)
        from compressed_tensors.quantization import QuantizationConfig

        config = QuantizationConfig(config_groups=fields["config_groups"])
        self._groups = [group for group in config.config_groups.values() if group.weights]
        self._ignored = fields.get("ignore") or []
        for group in self._groups:
            self.notes += _notes(group)
        self.notes += [_STATIC_SCALES] * bool(fields.get("kv_cache_scheme"))
        self.notes = list(dict.fromkeys(self.notes))

    def expected_formats(self, path: str, is_experts: bool) -> Sequence[str] | None:
        path += ".0.down_proj" * is_experts
        group = None if _matches(path, self._ignored) else self._group_of(path)
        return _formats(group) if group else None

    def layers(self, files: WeightFiles) -> Iterator[Layer]:
        for path in paths_with(files, "weight_scale"):
            if (group := self._group_of(path)) is None:
                raise ValueError(f"none of its config_groups is for {path}")
            if f"{path}.weight_shape" in files.shapes:
                shape = tuple(files.read(f"{path}.weight_shape").tolist())
            elif packed := files.shapes.get(f"{path}.weight_packed"):
                shape = packed[0], packed[1] * 2
            else:
                shape = files.shapes[f"{path}.weight"]
            if re.search("F(LOAT)?(16|32)", files.dtypes.get(f"{path}.weight", "").upper()):
                raise ValueError(f"{path} has scales, but its weights were saved uncompressed")
            if not _scales_fit(group.weights, shape, files.shapes[f"{path}.weight_scale"]):
                raise ValueError(f"the shape of {path}.weight_scale does not fit its scheme")
            yield Layer.linear(files, path, shape, _formats(group), group)

    def dequantize(self, layer: Layer, tensors: Tensors) -> Tensor:
        from compressed_tensors.compressors import BaseCompressor

        group, scales = layer.details, tensors["weight_scale"]
        if micro := _micro_format(group.weights):
            layout = f"{micro}-quantized" if micro == "mxfp8" else f"{micro}-pack-quantized"
        else:
            layout = "pack-quantized" if "weight_packed" in tensors else "naive-quantized"
            tensors = {**tensors, "weight_scale": scales.float()}
        # The library gives microscaled formats in bf16, which is exact only without this divisor.
        rest = {name: values for name, values in tensors.items() if name != "weight_global_scale"}
        values = BaseCompressor.get_value_from_registry(layout).decompress(rest, group)["weight"]
        return values.float().div_(tensors["weight_global_scale"] if micro == "nvfp4" else 1)

    def codes(self, layer: Layer, tensors: Tensors, backend: Backend) -> list[Packed]:
        scales, (rows, _) = tensors["weight_scale"], layer.shape
        if backend.microscaled:
            nibbles = tensors.get("weight_packed")
            codes = tensors["weight"] if nibbles is None else swap_nibbles(nibbles).view(-1)
            overall = [tensors["weight_global_scale"]] if backend.shares_scale else []
            overall = [divisor.float().reciprocal().view(()) for divisor in overall]
            return [(codes.view(torch.uint8), scales.view(torch.uint8), *overall)]
        if backend.name == "te-fp8":
            return [(tensors["weight"].view(torch.uint8), scales.float())]
        scales = scales.float().view(len(scales) if scales.dim() else 1, -1)
        scales = scales.expand(rows, -1).contiguous()  # A tensor's scale serves each of its rows.
        if backend.name == "fp8-rowwise":
            return [(tensors["weight"].view(torch.uint8), scales.view(-1))]
        signed = _signed_codes(layer, tensors)
        if isinstance(backend, Gptq):
            return [(pack_integers(signed.short(), backend.bits), scales)]
        return [(signed, scales.view(-1))]

    def _group_of(self, path: str) -> Any:
        """Return a layer's scheme. As in the library, names go first, and classes last."""
        groups = self._groups
        named = [group for group in groups if path in group.targets]
        named += [group for group in groups if _matches(path, group.targets)]
        named += [group for group in groups if any(map(str.isidentifier, group.targets))]
        return next(iter(named or groups * (len(groups) == 1)), None)


class BlockFp8(CompressedTensors):
    """`quant_method: fp8`, with a scale per block, as DeepSeek's and Qwen's, or per row or tensor.

    Its `weight_scale_inv` multiplies, despite its name.
    """

    name = "FP8"

    def __init__(self, fields: Mapping[str, Any]) -> None:
        if fields.get("fmt", "e4m3") != "e4m3":
            raise UnsupportedSchemeError(f"FP8 in {fields['fmt']}")
        self._has_blocks, fp8 = (
            bool(fields.get("weight_block_size")),
            {"num_bits": 8, "type": "float"},
        )
        block = {"block_structure": fields.get("weight_block_size") or [FP8_BLOCK, FP8_BLOCK]}
        inputs = {
            **fp8,
            "strategy": "tensor",
            "dynamic": fields.get("activation_scheme") != "static",
        }
        groups = {
            strategy: {
                "targets": ["Linear"],
                "weights": {**fp8, "strategy": strategy, **more},
                "input_activations": inputs,
            }
            for strategy, more in (("tensor", {}), ("channel", {}), ("block", block))
        }
        super().__init__({"config_groups": groups})
        self._skipped = fields.get("modules_to_not_convert") or fields.get("ignored_layers")

    def expected_formats(self, path: str, is_experts: bool) -> Sequence[str] | None:
        group = self._groups[-1 if self._has_blocks else 0]
        return None if is_skipped(path, self._skipped) else _formats(group)

    def layers(self, files: WeightFiles) -> Iterator[Layer]:
        for scale in files.shapes:
            key = scale.removesuffix("_inv").removesuffix("_scale")
            if key == scale or len(shape := files.shapes.get(key, ())) < 2:
                continue
            if "E4M3" not in files.dtypes[key].upper() or files.dtypes[scale] == "U8":
                raise ValueError(f"{key} is not in E4M3 with floating-point scales")
            fitting = [
                g for g in self._groups if _scales_fit(g.weights, shape, files.shapes[scale])
            ]
            if not fitting:
                raise ValueError(
                    f"{scale} has the shape {files.shapes[scale]}, which fits no block"
                )
            group = fitting[-1 if self._has_blocks else 0]
            if len(shape) == 2:
                layer = Layer.linear(files, key.rpartition(".")[0], shape, _formats(group), group)
            else:  # A stack of experts, whose layout may be (in, out) or (out, in).
                layer = Layer(key, shape, {"weight": key}, [], group)
            others = {name: each for name, each in layer.keys.items() if each != scale}
            yield layer._replace(keys={**others, "weight_scale": scale})

    def dequantize(self, layer: Layer, tensors: Tensors) -> Tensor:
        if len(layer.shape) == 2:
            return super().dequantize(layer, tensors)
        values = torch.empty(layer.shape, dtype=torch.float32)
        for expert, codes, scales in zip(
            values, tensors["weight"], tensors["weight_scale"], strict=True
        ):
            expert.copy_(super().dequantize(layer, {"weight": codes, "weight_scale": scales}))
        return values


def _scales_fit(weights: Any, shape: Sequence[int], scales: Sequence[int]) -> bool:
    """Return whether a matrix, or a stack of them, has as many scales as its scheme needs."""
    *stack, rows, columns = shape
    if weights.strategy == "tensor":
        return math.prod(scales) == math.prod(stack)
    height, width = weights.block_structure or (1, weights.group_size or -1)
    return list(scales) == [*stack, -(-rows // height), -(-columns // width) if width > 0 else 1]


def _refuse_unknown(fields: Mapping[str, Any]) -> None:
    groups = [g for g in (fields.get("config_groups") or {}).values() if isinstance(g, Mapping)]
    layouts = {str(part["format"]) for part in (fields, *groups) if part.get("format")} - {*_KNOWN}
    causes = {
        "sparsity": (fields.get("sparsity_config") or {}).get("format", "dense") != "dense",
        "transforms, such as Hadamard rotations": fields.get("transform_config"),
        "actorder=group": any(
            (g.get("weights") or {}).get("actorder") in ("group", "dynamic", True) for g in groups
        ),
        f"the format {min(layouts, default='')}": layouts,
    }
    for cause, applies in causes.items():
        if applies:
            raise UnsupportedSchemeError(f"compressed-tensors with {cause}")


def _matches(path: str, targets: Sequence[str]) -> bool:
    from compressed_tensors.utils.match import match_name

    return any(match_name(path, target) for target in targets)


def _micro_format(weights: Any) -> str | None:
    return _MICRO.get((weights.num_bits, weights.group_size)) if weights.type == "float" else None


def _formats(group: Any) -> list[str]:
    """Return the backends that hold a scheme's codes. Four-bit activations are left unquantized,
    because our backends would then quantize the gradients as coarsely."""
    weights, has_inputs = group.weights, group.input_activations is not None
    by_row = weights.strategy in ("tensor", "channel")
    if micro := _micro_format(weights):
        return [micro + ":operands=weight" * (micro == "mxfp8" and not has_inputs)]
    if weights.type == "float":
        is_block = list(weights.block_structure or ()) == [FP8_BLOCK, FP8_BLOCK]
        return ["fp8-rowwise"] if by_row else ["te-fp8:scaling=block"] * is_block
    if not weights.symmetric or weights.num_bits not in (4, 8) or weights.strategy == "block":
        return []
    grouped = f"gptq-int{weights.num_bits}:group_size={-1 if by_row else weights.group_size}"
    if by_row and weights.num_bits == 8:
        return ["int8:outliers=0", grouped] if has_inputs else [grouped, "int8"]
    return [grouped]


def _notes(group: Any) -> list[str]:
    inputs, formats = group.input_activations, _formats(group)
    notes = [_STATIC_SCALES] if inputs and inputs.dynamic is not True else []
    if inputs and not (formats and formats[0].startswith(("int8", "fp8", "te-fp8", "mxfp8"))):
        notes.append("The checkpoint quantizes activations too, but by default we do not.")
    return notes


def _signed_codes(layer: Layer, tensors: Tensors) -> Tensor:
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    if "weight_packed" not in tensors:
        return tensors["weight"]
    bits = layer.details.weights.num_bits
    return unpack_from_int32(tensors["weight_packed"], bits, torch.Size(layer.shape)).contiguous()
