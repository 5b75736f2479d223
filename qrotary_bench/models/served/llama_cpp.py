"""A folder for llama.cpp's own converter and quantizer.

Its matrices hold the dequantized values in fp32. Each block's largest value is a whole multiple of
its fp16 scale, so `llama-quantize` finds the same scales and codes again.
"""

import collections
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import torch

from qrotary_bench.backends.formats.gguf import GGUF_BLOCK
from qrotary_bench.models.served.container import Container, Matrix, UnservableError, width_refusal

_TYPES_FILE = "tensor-types.txt"
_TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}
_EXPERTS = {
    "gate_up_proj": ["ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps"],
    "down_proj": ["ffn_down_exps"],
}


class LlamaCpp(Container):
    name = "GGUF"
    backends = ("gguf-q8_0", "gguf-q4_0")
    servers = ("llama.cpp",)

    def refusal(self, matrix: Matrix) -> str | None:
        return width_refusal(matrix, GGUF_BLOCK, "bf16")

    def note(self, matrix: Matrix) -> str | None:
        return "The served loss leaves out that llama.cpp also rounds a matmul's input to 8 bits."

    def extra_files(
        self, matrices: Sequence[Matrix], unquantized: Sequence[str], dtype: torch.dtype
    ) -> dict[str, bytes]:
        """List the matrices that do not have the most common type, for `llama-quantize`."""
        usual = _usual_type(matrices)
        types = {m.name: _type_of(m) for m in matrices if _type_of(m) != usual}
        types |= dict.fromkeys(unquantized, _TYPE_NAMES[dtype])
        lines = [f"{_gguf_pattern(name)}={kind}\n" for name, kind in types.items()]
        rest = rf"^blk\.={usual}"  # The first pattern that matches decides.
        return {_TYPES_FILE: "".join([*lines, f"{rest}\n"]).encode()} if lines else {}

    def commands(self, matrices: Sequence[Matrix], folder: Path, dtype: torch.dtype) -> list[str]:
        kind, floats = _usual_type(matrices), _TYPE_NAMES[dtype]
        exact, final = (shlex.quote(f"{folder}-{ending}.gguf") for ending in ("f32", kind))
        types = f"--token-embedding-type {floats} --output-tensor-type {floats}"
        # Some builds ignore the file under --pure. Its last line does the same job.
        file = folder / _TYPES_FILE
        types += f" --tensor-type-file {shlex.quote(str(file))}" if file.exists() else " --pure"
        source = shlex.quote(str(folder))
        return [
            f"python convert_hf_to_gguf.py {source} --outtype f32 --outfile {exact}",
            f"llama-quantize {types} {exact} {final} {kind}",
            f"llama-server --model {final}",
        ]


def _type_of(matrix: Matrix) -> str:
    return matrix.backend.name.removeprefix("gguf-")


def _usual_type(matrices: Sequence[Matrix]) -> str:
    return collections.Counter(map(_type_of, matrices)).most_common(1)[0][0]


def _gguf_pattern(name: str) -> str:
    """Return a regular expression for what a GGUF file calls the Parameter."""
    import gguf

    if block := re.search(r"\.(\d+)\.", name):
        template = name.removesuffix(".weight").replace(block[0], ".{bid}.", 1)
        known = gguf.TensorNameMap.block_mappings_cfg  # For all architectures.
        names = [gguf.TENSOR_NAMES[tensor] for tensor in known if template in known[tensor]]
        names = _EXPERTS.get(name.partition(".experts.")[2]) or [n.split(".")[-1] for n in names]
        if names:
            return rf"^blk\.{block[1]}\.({'|'.join(dict.fromkeys(names))})\.weight$"
    raise UnservableError(
        f"{name} has another format than most matrices, and we do not know llama.cpp's name for "
        "it. Use one gguf backend for the whole model, without --skip."
    )
