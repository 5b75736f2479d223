"""Counts the work of the `triton` engine and the GPU's loss, with no GPU. Usage: operations.py

An op is a torch operator that is not a view, or a Triton launch: about one kernel launch each,
though the allocations among them launch nothing. The bytes are those of the tensors that ops other
than matmuls read and write. Nothing large is computed.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.

import sys
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import torch

import qrotary_bench as qr
from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.registry import as_backend_map
from qrotary_bench.data.corpus import Batch
from qrotary_bench.kernels.gpu.launch import Kernel
from qrotary_bench.machine import compat
from qrotary_bench.machine.devices import Precision
from qrotary_bench.memory import DryRunLog, is_view, leaves
from qrotary_bench.models.configs import read_config
from qrotary_bench.models.empty import build_empty_model
from qrotary_bench.planning.trace import StubMasterStore, StubWeightSource
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.rotation import RotationDriver
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.training import loss as head_loss
from qrotary_bench.training.loop import TrainingStep
from qrotary_bench.training.methods.base import Method
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.settings import StepSettings
from qrotary_bench.training.tasks.causal_lm import CausalLm

FP8 = ["msamp-fp8", "te-fp8", "fp8-rowwise"]
UNFUSED = ["dense", "msamp-fp8:engine=scaled-mm", "int8:engine=int-mm"]
BACKENDS = [*UNFUSED, *FP8, "int8", "bnb-blockwise", "gptq-int4"]
# backend -> the limits on forward ops, forward MB and step ops
TARGETS = {**dict.fromkeys(FP8, (6, 250, 4500)), "int8": (8, 400, None)}
STEP = StepSettings(
    batch_size=8,
    seq_len=1024,
    active_blocks=2,
    checkpointing=True,
    device="cuda",
    compute_dtype="bf16",
)
VOCABULARY = ["fp8-rowwise", "int8", "bnb-nf4", "bnb-nf4:double_quant=true", "te-fp8"]
DELAYED = ["msamp-fp8:scaling=delayed", "te-fp8:scaling=delayed"]
MATMULS = ("mm", "addmm", "bmm", "_scaled_mm", "_int_mm", "_scaled_dot_product")


class Counter(DryRunLog):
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
        elif name.startswith(MATMULS):
            self.add([])
        elif not is_view(func) and func.namespace != "profiler":
            shaped_by_input = name.startswith("new_") or "_like" in name
            self.add(leaves(result) if shaped_by_input else leaves(args, kwargs, result))
        return result

    def count(self, work):
        """Count a second call of `work`, because the first also builds lookup tables."""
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
    """Count a forward and backward with blocks 10 and 11 active, and no optimizer."""
    config = read_config(Path(__file__).with_name("llama_1b.json"))
    method = Method()
    method.model = model = build_empty_model(config)
    weights = StubWeightSource(model)
    with counter:
        rotary = RotaryModel(
            model, as_backend_map(backend), STEP.rotation(), StubMasterStore("host")
        )
        rotary.install((10, 11), None, weights)
        task = CausalLm(
            weights, STEP.seq_len, Precision.from_name(STEP.compute_dtype), None, True, "cuda"
        )
        update = UpdateSettings(optimizer=STEP.optimizer, lr=1e-4)
        taken = TrainingStep(method, task, update, STEP.checkpointing)
        plain_text = np.ones((STEP.batch_size, STEP.seq_len), np.int32)
        batches = [Batch.from_rows(plain_text)]
        return counter.count(
            lambda: (taken.accumulate_gradients(batches), taken.discard_gradients())
        )


def vocabulary(backend, counter):
    """Return a quantized embedding and head of Llama 3 8B's size, and the ids of 4,096 tokens."""
    config = read_config(Path(__file__).with_name("llama_toy.json"))
    config.vocab_size, config.hidden_size = 128_256, 4096
    model, settings = build_empty_model(config), RotationSettings(embeddings="packed")
    with counter:
        rotary = RotaryModel(model, as_backend_map(backend), settings, StubMasterStore("host"))
        rotary.install((), None, StubWeightSource(model))
    return model.get_input_embeddings(), model.get_output_embeddings(), torch.arange(4096) * 31


def look_up(backend, counter):
    embedding, _, ids = vocabulary(backend, counter)
    with counter:
        return counter.count(lambda: embedding(ids))


def loss(backend, counter):
    """Count the head's matmuls and the cross-entropy, with the gradient of the head's input."""
    _, layer, ids = vocabulary(backend, counter)
    head, size = head_loss.Head.of(layer, None), head_loss.chunk_tokens("cuda", layer.out_features)
    with counter:
        hidden = torch.empty(len(ids), layer.in_features, dtype=torch.bfloat16)
        return counter.count(lambda: head_loss.ChunkedLoss.apply(head, size, ids, hidden))


def amax_update(backend, counter):
    """Count what follows an optimizer step within an active period: the amax history update."""
    model = build_empty_model(read_config(Path(__file__).with_name("llama_1b.json")))
    with counter:
        settings = RotationSettings(active_blocks=1, interval=9)
        rotary = RotaryModel(model, as_backend_map(backend), settings, StubMasterStore("host"))
        driver = RotationDriver(rotary, None, StubWeightSource(model))
        driver.attach([optimizer := torch.optim.SGD(rotary.trainable_parameters().values(), lr=0)])
        return counter.count(optimizer.step)


def counted(work, backend):
    """Return (ops, allocations, bytes) on the paths that a GPU takes."""
    counter = Counter()
    with (
        mock.patch.object(Kernel, "launch", lambda kernel, grid, args, *rest: counter.add(args)),
        mock.patch.object(head_loss, "kernel_unavailable_reason", lambda device: None),
        mock.patch.object(
            Backend, "merges_chunks_on", lambda backend, device: backend.can_merge_chunks
        ),
        mock.patch.object(compat, "HAS_CPU_ROW_SCALES", True),
    ):
        return work(backend, counter)


def vocabulary_table():
    rows = []
    for spec in VOCABULARY:
        rows.append({"Quantized embedding and head": spec})
        for name, work in (("Look-up", look_up), ("Loss", loss)):
            ops, empty, moved = counted(work, qr.get_backend(spec, "triton"))
            rows[-1][f"{name} ops (allocations)"] = f"{ops:,} ({empty:,})"
            rows[-1][f"{name} GB"] = round(moved / 1e9, 1)
    return pd.DataFrame(rows)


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
    print(f"\n{vocabulary_table().to_markdown(index=False)}")
    for spec in DELAYED:
        ops = counted(amax_update, qr.get_backend(spec, "triton"))[0]
        print(f"\nUnder {spec}, updating the amax histories takes {ops:,} ops a step.")
    return int((table["Targets"] == "MISSED").any())


if __name__ == "__main__":
    sys.exit(main())
