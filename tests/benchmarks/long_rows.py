"""Measure what long rows cost.

Usage: long_rows.py offload | growth | classes | stream DATA | gpu TOKENS ACTIVE_BLOCKS [compile]

- `offload` compares the memory, the time and the gradients with those of checkpointing.
- `growth` measures memory from 1,000 to 10,000 tokens, under three kinds of attention.
- `classes` checks the gradients of each model class, with tiny tiles and offloading.
- `stream` measures what a bf16 residual stream would cost SmolLM2-135M.
- `gpu` trains Llama-3-8B's shape on one row, within the memory of an RTX 4090.
"""

import collections
import copy
import dataclasses
import functools
import statistics
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).parents[1]))

import model_sweep
from long_row_support import shrink_tiles
from runs import task_of
from support import error

import qrotary_bench as qr
from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.data.corpus import Batch
from qrotary_bench.machine.cpu_matmul import one_library
from qrotary_bench.machine.devices import timed
from qrotary_bench.machine.host import peak_rss_bytes
from qrotary_bench.memory import measure_memory
from qrotary_bench.models.empty import build_empty_model
from qrotary_bench.options import build_settings
from qrotary_bench.planning.gpus import find_gpu
from qrotary_bench.planning.target import process_cuda_bytes
from qrotary_bench.rotary.discovery import find_blocks
from qrotary_bench.training.checkpointing import checkpoint_layers
from qrotary_bench.training.inputs import prepare, resolve_placement, resolve_rotation
from qrotary_bench.training.loop import History
from qrotary_bench.training.loss import NextTokenLoss
from qrotary_bench.training.offloading import Offloader
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.run import TrainingRun
from qrotary_bench.training.tasks.causal_lm import CausalLm
from qrotary_bench.training.tiling import tile_blocks

LLAMA_8B = Path(__file__).with_name("llama_8b.json")
# Llama-3-8B's proportions, at a sixteenth of its width.
NARROW = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 16}
NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 64}
NARROW |= {"vocab_size": 1024, "max_position_embeddings": 2**14}
STEP = {"batch_size": 1, "adapter_rank": 16, "active_blocks": 1, "interval": 50}
MIB, GIB = 2**20, 2**30


class RandomWeights:
    """Weights that are drawn on the device as they are read, so that no file is written."""

    trust_remote_code = False

    def __init__(self, config, device):
        self.config, self._device = config, device
        self._shapes = {n: p.shape for n, p in build_empty_model(config).named_parameters()}
        self.names = list(self._shapes)

    def empty_model(self, device):
        return build_empty_model(self.config, device)

    def read(self, name):
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        values = torch.empty(self._shapes[name], device=self._device)
        return values.normal_(values.dim() == 1, 0.02, generator=generator)

    def prefetch(self, name):
        pass


def start(config, backend, tokens, **options):
    """Return a run as `train` builds it, and a batch of one full row."""
    given = build_settings(CompareSettings, {**STEP, "seq_len": tokens, **options})
    settings, placement = resolve_placement(given)
    weights = RandomWeights(config, placement.device)
    settings = resolve_rotation(settings, weights.empty_model(placement.device))[0]
    task, update = (
        CausalLm(weights, tokens, placement.precision),
        UpdateSettings(lr=1e-5, optimizer="adamw"),
    )
    run = TrainingRun(task, RunSpec.parse(backend), settings, placement, update, 0)
    return run, [task.largest_batch(settings.batch_size)]


def memory(run, batches):
    return measure_memory(run.step, batches, 0, lambda: None, False, [run.task.smallest_batch()])


def offload(rounds=7, tokens=4096):
    config, backend = transformers.LlamaConfig(**NARROW), "bnb-blockwise"
    kinds = {name: {"checkpointing": True} for name in ("--checkpointing", "with small tiles")}
    kinds["--offload-activations"] = {"offload_activations": True}

    def start_kind(name):
        run, batches = start(config, backend, tokens, **kinds[name])
        if "tiles" in name:
            tile_blocks(run.method.model, "cpu", small=True)
        return run, batches

    runs = {name: start_kind(name) for name in kinds}
    seconds, grads = {name: [] for name in runs}, {}
    for name, (run, batches) in runs.items():
        run.step.take([run.task.smallest_batch()])  # At first half of LoRA has no gradient.
        run.step.accumulate_gradients(batches)
        grads[name] = [p.grad for p in run.method.model.parameters() if p.grad is not None]
        run.step.discard_gradients()
    for _ in range(int(rounds)):
        for name, (run, batches) in runs.items():
            seconds[name].append(timed(run.device, functools.partial(run.step.take, batches))[1])
    first, _, last = runs
    pairs = {name: list(zip(grads[name], grads[first], strict=True)) for name in runs}
    errors = {n: max(((a - b).norm() / b.norm()).item() for a, b in pairs[n]) for n in runs}
    del runs, grads, pairs, run
    for name in kinds:
        peak = memory(*start_kind(name))
        ratio = statistics.median(a / b for a, b in zip(seconds[last], seconds[name], strict=True))
        print(
            f"{name}: activations {peak['components']['activations'] / MIB:.1f} MiB, peak "
            f"{peak['peak_device_bytes'] / MIB:.1f} MiB, {statistics.median(seconds[name]):.2f} s "
            f"(offloading takes {ratio:.2f} times that), worst gradient error {errors[name]:.1e}"
        )
    guess = qr.estimate(config, backends=backend, seq_len=tokens, **STEP, **kinds[last]).iloc[0]
    print(f"estimate: peak {guess['peak_device_bytes'] / MIB:.1f} MiB")


def growth():
    sizes = {**NARROW, "num_hidden_layers": 2}
    configs = {
        "causal": transformers.LlamaConfig(**sizes),
        "sliding window": transformers.MistralConfig(**sizes, sliding_window=512),
        "eager": transformers.LlamaConfig(**sizes, attn_implementation="eager"),
    }
    for name, config in configs.items():
        for tokens in (1000, 2000, 5000, 10_000):
            peak = memory(*start(config, "bnb-blockwise", tokens, offload_activations=True))
            size = peak["components"]["activations"]
            print(f"{name}, {tokens} tokens: {size / MIB:.1f} MiB, {size / tokens:.0f} B a token")


def class_outcome(kind):
    ids = torch.randint(3, 250, (2, 33), generator=torch.Generator().manual_seed(0))
    whole = Batch.from_rows(ids.int().numpy())

    def gradients(model, batch):
        NextTokenLoss(model).total(batch).backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])

    try:
        original = model_sweep.tiny_model(kind).eval()
        checkpoint_layers(model := copy.deepcopy(original))
        for block in find_blocks(model).values():
            block.training = True  # That turns checkpointing on, and leaves most dropout off.
        exact = gradients(original, whole)
        assert error(gradients(copy.deepcopy(model), whole), exact) < 1e-4
    except Exception:
        return "not built, random, or without checkpointing"
    task, offloader = task_of(model, 33), Offloader()
    task.enable_checkpointing(model, offloader)
    if not error(gradients(model, task._with_layout(whole)), exact) < 1e-4:
        return "DIFFERS"
    tiled = any(vars(module).get("_is_mlp") for module in model.modules())
    return f"MLP {'tiled' if tiled else 'whole'}, {'kept' if offloader.notes() else 'offloaded'}"


def classes(*kinds):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    shrink_tiles(pytest.MonkeyPatch())
    found = collections.defaultdict(list)
    for kind in kinds or model_sweep.KINDS:
        try:
            found[class_outcome(kind)].append(kind)
        except Exception as failure:
            found[f"FAILS: {failure!r}"].append(kind)
    for result, names in found.items():
        print(f"{result} ({len(names)}): {' '.join(names)}")


class Fp32Accumulation(TorchDispatchMode):
    """Runs bf16 matmuls through fp32, which rounds as a GPU does and is fast on any CPU."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
            return function(*(a.float() for a in args), **kwargs or {}).to(args[0].dtype)
        return function(*args, **kwargs or {})


def with_bf16_stream(model):
    block = next(iter(find_blocks(model).values()))
    block.register_forward_pre_hook(lambda _, args: (args[0].bfloat16(), *args[1:]))


def stream(data, steps=20):
    """Compare with fp32, on the same batches: gradients at the start, and the loss at the end."""
    options = {"data": data, "steps": steps, "eval_sequences": 16, "adapter_rank": 16}
    with tempfile.TemporaryDirectory() as folder, Fp32Accumulation():
        inputs = prepare(*resolve_placement(build_settings(CompareSettings, options)), Path(folder))
        for seed in range(3):
            exact = None
            for name in ("fp32", "bf16", "bf16 stream"):
                given = dataclasses.replace(inputs.settings, compute_dtype=name.split()[0])
                settings, placement = resolve_placement(given)
                task, spec = inputs.task.open(placement.precision), RunSpec.parse("dense")
                update = UpdateSettings.of(settings, inputs.learning_rates(spec)[0])
                run = TrainingRun(task, spec, settings, placement, update, seed)
                if "stream" in name:
                    with_bf16_stream(run.method.model)
                for step in range(3):
                    run.step.accumulate_gradients(run.batches(step))
                parameters = run.method.model.parameters()
                grad = torch.cat([p.grad.flatten() for p in parameters if p.grad is not None])
                run.step.discard_gradients()
                exact = grad if exact is None else exact
                apart, before = error(grad, exact), run.evaluate().loss
                list(run.train(History()))
                print(
                    f"seed {seed}, {name}: gradient error {apart:.4f}, "
                    f"held-out loss {before:.4f} to {run.evaluate().loss:.4f}",
                    flush=True,
                )


def gpu(tokens, blocks, compile=False, steps=2):
    """The cap leaves out the allowance for the CUDA context, which is outside torch's allocator."""
    backend, cap = (
        "bnb-nf4:double_quant=true",
        find_gpu("4090").memory_bytes - process_cuda_bytes(0),
    )
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    options = {"active_blocks": int(blocks), "adapter_rank": 32, "offload_activations": True}
    options |= {"embeddings": "packed", "compile": bool(compile)}
    config = transformers.AutoConfig.from_pretrained(LLAMA_8B)
    run, batches = start(config, backend, int(tokens), **options)
    next(run.method.activate_worst_cases(0))
    for _ in range(steps):
        torch.cuda.reset_peak_memory_stats()
        result, seconds = timed(run.device, functools.partial(run.step.take, batches))
        print(
            f"{torch.cuda.get_device_name()}, {tokens} tokens, {blocks} active: loss "
            f"{result.loss:.3f}, {seconds:.1f} s, allocated "
            f"{torch.cuda.max_memory_allocated() / GIB:.2f} GiB, reserved "
            f"{torch.cuda.max_memory_reserved() / GIB:.2f} of {cap / GIB:.2f} GiB, host "
            f"{peak_rss_bytes() / GIB:.1f} GiB",
            flush=True,
        )


if __name__ == "__main__":
    if not sys.argv[1:] or sys.argv[1] not in ("offload", "growth", "classes", "stream", "gpu"):
        sys.exit(__doc__)
    with one_library("cuda" if torch.cuda.is_available() else "cpu"):
        globals()[sys.argv[1]](*sys.argv[2:])
