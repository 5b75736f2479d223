"""Counts the work of the `triton` engine and the GPU's loss, with no GPU. Usage: operations.py

An op is a torch operator that is not a view, or a Triton launch: about one kernel launch each,
though the allocations among them launch nothing. The bytes are those of the tensors that ops other
than products read and write. Nothing large is computed.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.

import sys
import warnings
from pathlib import Path
from unittest import mock

import pandas as pd
import torch

import qrotary_bench as qr
from qrotary_bench import compat, head_loss
from qrotary_bench.bench.learner import Learner
from qrotary_bench.bench.ledger import leaves
from qrotary_bench.bench.memory import full_batches
from qrotary_bench.bench.method import Method
from qrotary_bench.bench.settings import StepSettings
from qrotary_bench.kernels.gpu.launch import Kernel
from qrotary_bench.planning.hollow import HollowLedger, is_view
from qrotary_bench.planning.trace import Nowhere, Unread
from qrotary_bench.rotary.assembly import Assembly
from qrotary_bench.workload.skeleton import build_skeleton, read_config

FP8 = ["msamp-fp8", "te-fp8", "fp8-rowwise"]
UNFUSED = ["dense", "msamp-fp8:engine=scaled-mm", "int8:engine=int-mm"]
BACKENDS = [*UNFUSED, *FP8, "int8", "bnb-blockwise", "gptq-int4"]
# backend -> the most forward ops, forward MB and step ops
TARGETS = {**dict.fromkeys(FP8, (6, 250, 4500)), "int8": (8, 400, None)}
STEP = StepSettings(
    batch_size=8,
    seq_len=1024,
    active_blocks=2,
    checkpointing=True,
    device="cuda",
    compute_dtype="bf16",
)
PRODUCTS = ("mm", "addmm", "bmm", "_scaled_mm", "_int_mm", "_scaled_dot_product")


class Counter(HollowLedger):
    def __init__(self):
        super().__init__()
        self.ops = self.allocations = self.bytes = 0

    def add(self, tensors):
        self.ops += 1
        stored = (
            min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors if torch.is_tensor(t)
        )
        self.bytes += sum(stored)

    def execute(self, func, args, kwargs):
        result, name = super().execute(func, args, kwargs), func.__name__
        if "empty" in name:
            self.allocations += 1
            self.add([])
        elif name.startswith(PRODUCTS):
            self.add([])
        elif not is_view(func) and func.namespace != "profiler":
            shaped_by_input = name.startswith("new_") or "_like" in name
            self.add(leaves(result) if shaped_by_input else leaves(args, kwargs, result))
        return result

    def count(self, work):
        """Of a second call, as the first also makes tables."""
        work()
        self.ops = self.allocations = self.bytes = 0
        work()
        return self.ops, self.allocations, self.bytes


def forward(backend, counter):
    with counter:
        linear = torch.nn.Linear(4096, 4096, bias=False, dtype=torch.bfloat16)
        layer = qr.RotaryLinear.from_linear(linear, backend, master="none")
        layer.freeze()
        x = torch.empty(8192, 4096, dtype=torch.bfloat16, requires_grad=True)
        return counter.count(lambda: layer(x))


def step(backend, counter):
    """Forward and backward with blocks 10 and 11 active, and no optimizer."""
    config = read_config(Path(__file__).with_name("llama_1b.json"))
    method = Method()
    method.model = model = build_skeleton(config)
    with counter:
        Assembly(model, backend, STEP.rotation(), Nowhere("host")).install(
            (10, 11), None, Unread(model)
        )
        learner, batches = Learner(method, STEP, 1e-4, True), full_batches(STEP, config.vocab_size)
        return counter.count(lambda: (learner.accumulate(batches), learner.discard_gradients()))


def counted(work, backend):
    """(ops, allocations, bytes) on the paths that a GPU takes."""
    counter = Counter()
    with (
        mock.patch.object(Kernel, "launch", lambda kernel, grid, args, *rest: counter.add(args)),
        mock.patch.object(head_loss, "kernel_problem", lambda device: None),
        mock.patch.object(compat, "HAS_CPU_ROW_SCALES", True),
    ):
        return work(backend, counter)


def main():
    warnings.simplefilter("ignore")
    backends, rows = {spec: qr.get_backend(spec, "triton") for spec in BACKENDS}, []
    for spec, backend in backends.items():
        (ops, empty, moved), (all_ops, all_empty, all_moved) = (
            counted(work, backend) for work in (forward, step)
        )
        figures, limits = (ops, moved / 1e6, all_ops), TARGETS.get(spec, ())
        met = all(limit is None or x <= limit for x, limit in zip(figures, limits, strict=False))
        rows.append(
            {
                "Backend": backend.name,
                "Engine": backend.engine_on(torch.device("cpu")),
                "Forward ops (allocations)": f"{ops} ({empty})",
                "Forward MB": round(moved / 1e6),
                "Step ops (allocations)": f"{all_ops:,} ({all_empty:,})",
                "Step GB": round(all_moved / 1e9),
                "Targets": "" if not limits else "met" if met else "MISSED",
            }
        )
    table = pd.DataFrame(rows)
    print(table.to_markdown(index=False))
    return int((table["Targets"] == "MISSED").any())


if __name__ == "__main__":
    sys.exit(main())
