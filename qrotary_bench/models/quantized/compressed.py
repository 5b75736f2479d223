"""Reading the layouts of compressed-tensors, and block FP8, which is one of them renamed."""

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
    """DeepSeek's and Qwen's FP8. Its `weight_scale_inv` multiplies, despite its name."""

    name = "FP8"

    def __init__(self, fields: Mapping[str, Any]) -> None:
        block = fields.get("weight_block_size", [FP8_BLOCK, FP8_BLOCK])
        if fields.get("fmt", "e4m3") != "e4m3":
            raise UnsupportedSchemeError(f"FP8 in {fields['fmt']}")
        fp8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
        weights = {**fp8, "strategy": "block", "block_structure": block} if block else fp8
        inputs = {**fp8, "dynamic": fields.get("activation_scheme") != "static"}
        group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        super().__init__({"config_groups": {"all": group}, "format": "float-quantized"})
        self._skipped = fields.get("modules_to_not_convert") or fields.get("ignored_layers")

    def expected_formats(self, path: str, is_experts: bool) -> Sequence[str] | None:
        return None if is_skipped(path, self._skipped) else _formats(self._groups[0])

    def layers(self, files: WeightFiles) -> Iterator[Layer]:
        (group,), names = self._groups, ("weight_scale_inv", "weight_scale")
        for name, path in [(each, path) for each in names for path in paths_with(files, each)]:
            key = f"{path}.weight"
            if "E4M3" not in files.dtypes[key].upper() or files.dtypes[f"{path}.{name}"] == "U8":
                raise ValueError(f"{path} is not in E4M3 with floating-point scales")
            layer = Layer.linear(files, path, files.shapes[key], _formats(group), group)
            keys = {"weight_scale" if n == name else n: key for n, key in layer.keys.items()}
            yield layer._replace(keys=keys)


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
        "uncompressed weights": fields.get("quantization_status") not in (None, "compressed"),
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
