"""Reading bitsandbytes' NF4, FP4 and LLM.int8, as transformers saves them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.formats.bnb import Bnb4bit, BnbInt8
from qrotary_bench.backends.packed import Packed
from qrotary_bench.models.files import WeightFiles
from qrotary_bench.models.quantized.scheme import Layer, Scheme, Tensors, is_skipped, paths_with


class Bitsandbytes(Scheme):
    name = "bitsandbytes"

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        self._declared, threshold = (
            fields,
            float(fields.get("llm_int8_threshold", BnbInt8.threshold)),
        )
        self._int8 = ["bnb-int8" + f":threshold={threshold:g}" * (threshold != BnbInt8.threshold)]

    def expected_formats(self, path: str, is_experts: bool) -> Sequence[str] | None:
        fields = self._declared
        if is_experts or is_skipped(path, fields.get("llm_int8_skip_modules")):
            return None
        if fields.get("load_in_8bit"):
            return self._int8
        kind, nested = fields.get("bnb_4bit_quant_type", "fp4"), "bnb_4bit_use_double_quant"
        return _4bit_formats(kind, Bnb4bit.block_size, bool(fields.get(nested)))

    def layers(self, files: WeightFiles) -> Iterator[Layer]:
        for path in paths_with(files, "SCB"):
            layout = f"{path}.weight_format"
            if layout in files.shapes and files.read(layout).item():
                raise ValueError(
                    f"{path} is in a GPU's tiled layout, which bitsandbytes has dropped"
                )
            yield Layer.linear(files, path, files.shapes[f"{path}.weight"], self._int8)
        for kind in ("nf4", "fp4"):
            for path in paths_with(files, name := f"weight.quant_state.bitsandbytes__{kind}"):
                state = json.loads(files.read(f"{path}.{name}").numpy().tobytes())
                formats = _4bit_formats(kind, state["blocksize"], "nested_offset" in state)
                yield Layer.linear(files, path, state["shape"], formats)

    def dequantize(self, layer: Layer, tensors: Tensors) -> Tensor:
        from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_dequant

        if "SCB" in tensors:
            return int8_vectorwise_dequant(tensors["weight"], tensors["SCB"].float())
        codes, state = _4bit_state(tensors)
        # As one long row, since its AVX-512 kernel misplaces scales unless rows hold whole blocks.
        state.dtype, state.shape = torch.float32, torch.Size((1, state.shape.numel()))
        return dequantize_4bit(codes, state).view(layer.shape)

    def codes(self, layer: Layer, tensors: Tensors, backend: Backend) -> list[Packed]:
        from bitsandbytes.functional import dequantize_blockwise

        if not isinstance(backend, Bnb4bit):
            return [(tensors["weight"], tensors["SCB"].float())]
        codes, state = _4bit_state(tensors)
        if backend.double_quant:
            return [(codes, state.absmax, state.state2.absmax, state.offset.float())]
        if state.nested:
            return [(codes, dequantize_blockwise(state.absmax, state.state2).add_(state.offset))]
        return [(codes, state.absmax.float())]


def _4bit_formats(kind: str, block_size: int, double_quant: bool) -> list[str]:
    plain = f"bnb-{kind}" + f":block_size={block_size}" * (block_size != Bnb4bit.block_size)
    return [f"{plain}:double_quant=true"] * double_quant + [plain]


def _4bit_state(tensors: Tensors) -> tuple[Tensor, Any]:
    """Return the codes as bytes, whatever dtype they are stored as, and their `QuantState`."""
    from bitsandbytes.functional import QuantState

    codes = tensors["weight"].view(-1).view(torch.uint8).view(-1, 1)
    state = {name: values for name, values in tensors.items() if name.startswith("weight.")}
    return codes, QuantState.from_dict(state, codes.device)
