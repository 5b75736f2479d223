"""Counts the kernels and bytes of one compiled block, with no GPU. Usage: compiled_block.py

The block is the 1.1B model's, forward and backward, on 16,384 tokens under bf16 autocast. Inductor
plans Triton kernels for it as it would on a GPU, and builds none. Its scheduler gives the fused
kernels and their bytes. The graph then runs without computing, which shows the matmuls, the
attention and what our custom operators launch. The bytes leave out the large matmuls and attention.
The script uses private names of torch 2.13.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.

import contextlib
import copy
import dataclasses
import sys
import warnings
from pathlib import Path
from unittest import mock

import pandas as pd
import torch
from torch._inductor import compile_fx, scheduler
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

import qrotary_bench as qr
from qrotary_bench.backends.registry import as_backend_map
from qrotary_bench.kernels.gpu.launch import Kernel
from qrotary_bench.kernels.trial import unobserved
from qrotary_bench.memory import DryRunLog, is_view, leaves
from qrotary_bench.models.configs import read_config
from qrotary_bench.models.empty import build_empty_model
from qrotary_bench.planning.trace import StubMasterStore, StubWeightSource
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.rotation import RotationDriver
from qrotary_bench.rotary.schedule import RotationSettings

ADAPTERS, ACTIVE = {"adapter_rank": 16, "active_blocks": 0}, {"active_blocks": 1}
# name -> (options, the limits on kernels and GB)
CASES = {
    "bf16": ({"backend": "bf16"}, None),
    "fp8-rowwise": ({"backend": "fp8-rowwise"}, (40, 4.0)),
    "bf16, with LoRA": ({"backend": "bf16", **ADAPTERS}, None),
    "fp8-rowwise, with LoRA": ({"backend": "fp8-rowwise", **ADAPTERS}, (85, 6.8)),
    "active, in bf16": ({"backend": "bf16", **ACTIVE}, None),
    "active, in FP8": ({"backend": "bf16", "active_precision": "fp8", **ACTIVE}, None),
}
MATMULS = {"mm": 0, "_scaled_mm": 0, "addmm": 1}  # Where the left operand is among the arguments.


@dataclasses.dataclass
class Counts:
    kernels: int = 0
    bytes: int = 0
    fp8_matmuls: int = 0
    bf16_matmuls: int = 0  # Like the FP8 ones, only the large ones count.
    graphs: int = 0

    def add(self, *values):
        self.kernels += 1
        self.bytes += sum(value.nbytes for value in leaves(values) if torch.is_tensor(value))


class Unfused(DryRunLog):
    """Counts what Inductor does not fuse: matmuls, attention and the ops inside our operators."""

    def __init__(self, counts):
        super().__init__()
        self.counts, self.in_operator = counts, False

    def execute(self, func, args, kwargs):
        if func.namespace == "qrotary_bench":
            with self, mock.patch.object(self, "in_operator", True):
                return func.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:  # Below autograd, `linear` and its like arrive whole.
                return func.decompose(*args, **kwargs)
        result, name = super().execute(func, args, kwargs), func.overloadpacket.__name__
        if name in MATMULS and min(*args[MATMULS[name]].shape, result.shape[1]) > 64:
            self.counts.add()
            self.counts.fp8_matmuls += name == "_scaled_mm"
            self.counts.bf16_matmuls += name != "_scaled_mm"
        elif "attention" in name:
            self.counts.add()
        elif name in MATMULS or (self.in_operator and not is_view(func) and "empty" not in name):
            self.counts.add(args, result)
        return result


def fused_kernels(graph, inputs, backward):
    """Return the bytes of each kernel that Inductor would generate, and the lowered graph."""
    graph = torch.fx.GraphModule(graph, copy.deepcopy(graph.graph))
    mode = torch._guards.detect_fake_mode(inputs)
    with V.set_fake_mode(mode), V.set_debug_handler(compile_fx.DebugContext()), unobserved():
        compile_fx.view_to_reshape(graph)
        compile_fx.fake_tensor_prop(graph, inputs)
        compile_fx._recursive_record_original_output_strides(graph)
        compile_fx._recursive_post_grad_passes(graph, is_inference=False)
        graph.recompile()
        lowering = GraphLowering(graph, inputs, mode.shape_env, is_backward=backward)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            lowering.init_wrapper_code()
            lowering._update_scheduler()
            others = scheduler.ExternKernelSchedulerNode, scheduler.NopKernelSchedulerNode
            nodes = [node for node in lowering.scheduler.nodes if not isinstance(node, others)]
            return [node.get_read_write_buffers_sizes() for node in nodes], graph


def compiler(counts):
    def plan(graph, inputs, is_backward=False, **options):
        sizes, graph = fused_kernels(graph, inputs, is_backward)

        def launched(kernel, grid, args, *rest):
            counts.add(args)

        def run(values):
            counts.kernels += len(sizes)
            counts.bytes += sum(sizes)
            counts.graphs += not is_backward
            with Unfused(counts), mock.patch.object(Kernel, "launch", launched):
                return graph(*values)

        run._boxed_call = True
        return run

    return lambda graph, inputs: compile_fx.compile_fx(graph, inputs, inner_compile=plan)


@contextlib.contextmanager
def as_on_a_gpu():
    with (
        torch._inductor.config.patch(cpu_backend="triton", force_pointwise_cat=True),
        torch._functorch.config.patch(enable_autograd_cache=False, check_custom_op_aliasing=False),
        torch.backends.mkldnn.flags(enabled=False),
    ):
        yield


def counted(backend, **options):
    config = read_config(Path(__file__).with_name("llama_1b.json"))
    config.num_hidden_layers, counts = 2, Counts()
    model, backends = build_empty_model(config), as_backend_map(qr.get_backend(backend, "triton"))
    settings = RotationSettings(order="ascending", **(options or ACTIVE))
    with DryRunLog():
        RotationDriver(
            RotaryModel(model, backends, settings, StubMasterStore("host")),
            None,
            StubWeightSource(model),
        )
    block = model.train().model.layers[0 if options.get("active_blocks") else 1]
    hidden = torch.empty(16, 1024, config.hidden_size, requires_grad=True)
    angles = model.model.rotary_emb(hidden, torch.arange(1024)[None])
    qr.compile_blocks(model)
    torch.compiler.reset()
    with as_on_a_gpu(), torch.compiler.set_stance(force_backend=compiler(counts)):
        for _ in range(2):  # The first call also builds lookup tables.
            vars(counts).update(vars(Counts()))
            model.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                out = block(hidden, position_embeddings=angles)
            wanted = [hidden, *(p for p in block.parameters() if p.requires_grad)]
            torch.autograd.grad(out, wanted, torch.empty_like(out))
    return counts


def main():
    warnings.simplefilter("ignore")
    rows = []
    for name, (options, most) in CASES.items():
        counts = counted(**options)
        met = counts.graphs == 1 and (
            not most or (counts.kernels <= most[0] and counts.bytes / 1e9 <= most[1])
        )
        rows.append(
            {
                "Block": name,
                "Kernels": counts.kernels,
                "GB": round(counts.bytes / 1e9, 2),
                "Large matmuls in FP8": counts.fp8_matmuls,
                "In bf16": counts.bf16_matmuls,
                "Graph breaks": counts.graphs - 1,
                "Targets": "met" if met else "MISSED",
            }
        )
    table = pd.DataFrame(rows)
    print(table.to_markdown(index=False))
    return int((table["Targets"] == "MISSED").any())


if __name__ == "__main__":
    sys.exit(main())
