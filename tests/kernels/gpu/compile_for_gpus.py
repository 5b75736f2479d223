"""Compiles what the `triton` engine launches, with no GPU.

Usage: compile_for_gpus.py [--fp8-casts] CAPABILITY...

Prints a line of JSON for each kernel. With --fp8-casts it compiles only the FP8 casts of a training
step, and counts their machine instructions. Run it without TRITON_INTERPRET.
"""

import argparse
import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from qrotary_bench.kernels.coded import Coded
from qrotary_bench.kernels.gpu import cross_entropy, decode, fp8, int8, launch, low_rank
from qrotary_bench.kernels.gpu import micro as micro_cast
from qrotary_bench.kernels.gpu.decode import transposed
from qrotary_bench.kernels.micro import MicroFormat, Recast, code_tables

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def empty(*shape, dtype=FP32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_all():
    """Launch each branch of each kernel: at Llama's widths, an odd one, and past 2^31 values."""
    for columns, table_size, group_size, group_rows, wraps, dtype in (
        (4096, 256, 128, 1, True, BF16),
        (11008, 16, 64, 1, False, FP16),
        (4096, 256, 128, 128, False, FP32),
        (2**19 + 1, 16, 64, 1, True, BF16),
    ):
        codes, shape = empty(4096, columns, dtype=torch.uint8), (4096, columns)
        decode.decode(
            Coded(codes, empty(table_size), empty(99), shape, group_size, group_rows, wraps), dtype
        )
    for shape in ((11008, 4096), (2**16 + 1, 2**15 + 1)):
        transposed(empty(*shape, dtype=torch.uint8))
    for rows, columns, dtype in ((2048, 32000, BF16), (2**16, 50257, FP32), (256, 257, FP16)):
        cross_entropy.cross_entropy_(
            empty(rows, columns, dtype=dtype), empty(rows, dtype=torch.long)
        )
    for rows, columns, source, dtype, count in (
        (8192, 4096, FP32, BF16, 32),
        (8192, 11008, BF16, BF16, 64),
        (2**17, 28672, FP16, FP16, 64),
        (37, 133, FP32, FP32, 0),
    ):
        x = empty(rows, columns, dtype=source)
        codes, extras = int8.cast_int8(x, dtype, empty(columns), count)
        sums, parts = (
            empty(*codes.shape, dtype=torch.int32),
            int8.Extras.from_buffers(extras, codes, count),
        )
        post_scale, bias = (
            (empty(columns), empty(columns, dtype=dtype)) if count != 64 else (None, None)
        )
        int8.rescale(sums, parts, codes, post_scale, bias, (rows, columns), dtype)
    window = fp8.DelayedScaling(empty(16), empty(), empty(dtype=torch.int32), 16)
    for rows, columns, source, arguments in (
        (8192, 4096, FP32, (BF16, E4M3, "log2", False)),
        (8192, 5632, BF16, (BF16, E5M2, "exact", False, None, window)),
        (8192, 2048, FP32, (BF16, E4M3, "power", True)),
        (8192, 11008, BF16, (BF16, E4M3, "power", True, empty(11008))),
        (2**17, 28672, FP16, (FP16, E4M3, "power", True, empty(28672))),
        (8192, 128, BF16, (BF16, E4M3, "power", True)),
        (37, 133, FP32, (FP32, E5M2, "log2", False)),
        (5, 7, BF16, (BF16, E4M3, "exact", False)),
    ):
        fp8.cast_fp8(empty(rows, columns, dtype=source), *arguments)
    fp8.cast_transposed(empty(8192, 2048), BF16)
    fp8.cast_transposed(empty(2**17 + 1, 28672, dtype=FP16), FP16)
    launch_adapters(8192, 2048, 16, BF16)
    launch_adapters(2**17, 28672, 192, FP16)
    mxfp8, mxfp4, nvfp4 = (
        MicroFormat(8, "floor"),
        MicroFormat(4, "rceil"),
        MicroFormat(4, "nearest"),
    )
    micro_cast.fake_quantize(mxfp8, empty(8192, 4096, dtype=BF16))
    micro_cast.cast_operand(mxfp4, empty(2**19 + 1, 4099), FP16)
    micro_cast.cast_operand(nvfp4, empty(8192, 4096), BF16)
    micro_cast.recast(recast(nvfp4, empty()), BF16)
    micro_cast.recast_operand(recast(mxfp8, None))


def launch_adapters(rows, columns, rank, dtype):
    cast, thin = (empty(rows, columns, dtype=E4M3), empty(rows)), empty(rows, rank, dtype=dtype)
    down, up = empty(rank, columns), empty(columns, rank)
    low_rank.project(*cast, down, 2, dtype)
    low_rank.expand(empty(rows, columns, dtype=dtype), thin, up.t() if rank == 16 else down, 1)
    low_rank.down_gradient(*cast, thin, 2)
    low_rank.up_gradients(*cast, empty(columns), thin, up)


def launch_fp8_casts():
    """Launch `fp8-rowwise`'s two casts, and a per-tensor gradient cast, at Llama's widths."""
    for columns in (2048, 4096, 5632, 14336):
        x, grad = empty(8192, columns), empty(8192, columns, dtype=BF16)
        fp8.cast_fp8(x, BF16, E4M3, "power", True)
        fp8.cast_fp8(grad, BF16, E4M3, "power", True, empty(columns))
        fp8.cast_fp8(grad, BF16, E5M2, "exact", False)


def recast(micro, global_scale):
    codes, (table, scale_table) = (
        empty(99, dtype=torch.uint8),
        code_tables(micro, torch.device("meta")),
    )
    coded = Coded(codes, table, codes, (11008, 4096), micro.block_size)
    return Recast(coded._replace(scale_table=scale_table, tensor_scale=global_scale), micro)


def instructions_per_value(cubin, constants, threads):
    """Count the instructions per value in the kernel's body, which at these widths has no loop.

    The subroutine after it is left out: a division enters it only for an extreme amax, such as 0.
    """
    listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin], text=True)
    body = re.split(r"(?m)^\$__internal\S*slowpath:", listing)[0]
    count = len(re.findall(r"(?m)^\s+/\*[0-9a-f]{4,}\*/\s+(?!NOP)\S", body))
    return count * threads / (constants["ROWS"] * constants["COLUMNS"])


def compile_launch(capability, function, args, constants, options, counting):
    """Compile a kernel, specialized as at a launch: on None and on 16-byte-aligned pointers."""
    given = dict(zip(function.arg_names, args, strict=False))
    constants = {**constants, **{name: None for name, value in given.items() if value is None}}
    signature = {
        name: "constexpr"
        if name in constants
        else "i32"
        if name == "rows"
        else mangle_type(given[name])
        for name in function.arg_names
    }
    aligned = {
        (index,): [["tt.divisibility", 16]]
        for index, value in enumerate(args)
        if torch.is_tensor(value) and value.storage_offset() * value.element_size() % 16 == 0
    }
    source = ASTSource(function, signature, constants, aligned)
    kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    threads, ptx = 32 * options["num_warps"], kernel.asm["ptx"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
        per_value = instructions_per_value(file.name, constants, threads) if counting else None
    resources = {key: int(value) for key, value in re.findall(r"\b(REG|STACK|LOCAL):(\d+)", usage)}
    return {
        "kernel": f"{function.fn.__module__}.{function.fn.__name__}",
        "columns": constants["COLUMNS"],
        "index64": constants["INDEX64"],
        "registers": resources["REG"],
        "threads": threads,
        "spilled": resources["STACK"] + resources["LOCAL"],
        "shared": kernel.metadata.shared,
        "vector_stores": bool(re.search(r"st\.global\S*\.v[248]\.", ptx)),
        "fp8_conversions": sorted(set(re.findall(r"cvt\S*\.e[45]m[23]x2\S*", ptx))),
        "instructions_per_value": per_value,
    }


def compile_for(capability, only_fp8_casts):
    def compile_instead(kernel, grid, *rest):
        if only_fp8_casts and kernel is not fp8._cast:
            return
        build = compile_launch(capability, kernel.function, *rest, counting=only_fp8_casts)
        print(json.dumps({**build, "capability": capability, "grid": grid}))

    launch.Kernel.launch = compile_instead
    launch.capability = lambda device: divmod(capability, 10)
    (launch_fp8_casts if only_fp8_casts else launch_all)()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--fp8-casts", action="store_true")
    parser.add_argument("capabilities", nargs="+", type=int)
    arguments = parser.parse_args()
    for capability in arguments.capabilities:
        compile_for(capability, arguments.fp8_casts)
