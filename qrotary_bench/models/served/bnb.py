"""bitsandbytes' own layouts for NF4, FP4 and LLM.int8, as transformers saves them."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.formats.bnb import Bnb4bit, BnbInt8
from qrotary_bench.backends.packed import Packed
from qrotary_bench.backends.quantizers import LlmInt8Quantizer
from qrotary_bench.models.served.container import (
    Container,
    InputRounding,
    Matrix,
    UnservableError,
    width_refusal,
)
from qrotary_bench.rotary.fusing import fused_module


def _round_input(quantizer: LlmInt8Quantizer, x: Tensor) -> Tensor:
    return quantizer.fake_quantize(x.reshape(-1, x.shape[-1])).view(x.shape)


class Bitsandbytes(Container):
    name = "bitsandbytes"
    backends = ("bnb-nf4", "bnb-fp4", "bnb-int8")
    servers = ("transformers",)
    stores_codes = True

    def refusal(self, matrix: Matrix) -> str | None:
        backend = matrix.backend
        if matrix.is_experts:
            other = "gptq-int4" if isinstance(backend, Bnb4bit) else "int8"
            return (
                f"transformers loads no experts in it. Use {other}, or give {matrix.skip_option}."
            )
        if not isinstance(backend, Bnb4bit):
            return None
        # The library's own kernels misplace the scales of blocks that cross the ends of rows.
        sizes = [f"{backend.name}:block_size={n}" for n in (64, 32) if not matrix.part_shape[1] % n]
        return width_refusal(matrix, backend.block_size, next(iter(sizes), "bnb-int8"))

    def check(self, matrices: Sequence[Matrix]) -> None:
        first, *others = {m.format: m for m in matrices if m.backend.name in self.backends}.values()
        if others:
            raise UnservableError(
                f"A folder holds one format of bitsandbytes, but {first.name} has {first.format} "
                f"and {others[0].name} has {others[0].format}. Use one, or mix formats such as "
                "gptq-int4 and int8."
            )

    def input_rounding(self, backend: Backend) -> InputRounding | None:
        if isinstance(backend, BnbInt8):
            return functools.partial(_round_input, backend.quantizer)
        return None

    def encode(
        self, matrix: Matrix, packed: Packed, rows: slice, dtype: torch.dtype
    ) -> dict[str, Tensor]:
        if not isinstance(matrix.backend, Bnb4bit):
            row_major = torch.tensor(0, dtype=torch.uint8)
            return {"weight": packed[0], "SCB": packed[1], "weight_format": row_major}
        state = matrix.backend.quant_state(packed, matrix.part_shape, dtype).as_dict(packed=True)
        return {"weight": packed[0], **{f"weight.{key}": value for key, value in state.items()}}

    def config(
        self, paths: Mapping[Matrix, Sequence[str]], ignored: Sequence[str], dtype: torch.dtype
    ) -> dict[str, Any]:
        backend = next(iter(paths)).backend
        # transformers matches these from the start of a name, and a multimodal class adds `model.`.
        trees = [path.removeprefix("model.")[:-1] for path in ignored if path.endswith(".")]
        skipped = [path.removesuffix(".") for path in ignored] + [f"model.{t}" for t in trees]
        skipped += filter(None, map(fused_module, list(skipped)))  # As SGLang names them.
        config = {
            "quant_method": "bitsandbytes",
            "load_in_4bit": isinstance(backend, Bnb4bit),
            "load_in_8bit": isinstance(backend, BnbInt8),
            "llm_int8_skip_modules": list(dict.fromkeys(skipped)),
        }
        if isinstance(backend, BnbInt8):
            return {**config, "llm_int8_threshold": float(backend.threshold)}
        assert isinstance(backend, Bnb4bit)
        return {
            **config,
            "bnb_4bit_quant_type": backend.quant_type,
            "bnb_4bit_use_double_quant": backend.double_quant,
            "bnb_4bit_compute_dtype": str(dtype).removeprefix("torch."),
        }

    def commands(self, matrices: Sequence[Matrix], folder: Path, dtype: torch.dtype) -> list[str]:
        return []
