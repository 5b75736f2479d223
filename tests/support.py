"""Small models, and the helpers that several test files share."""

import copy
import gc
import time

import pytest
import torch
from torch import nn

import qrotary_bench as qr
from qrotary_bench.backends.formats import BUILT_IN
from qrotary_bench.memory import storage_bytes

needs_new_torch = pytest.mark.skipif(torch.__version__ < "2.6", reason="needs a current torch")
uncalibrated = pytest.mark.filterwarnings("ignore:.*no calibration data")


VARIANTS = [
    *BUILT_IN,
    "bnb-blockwise:block_size=4096",
    "bnb-nf4:double_quant=true",
    "msamp-fp8:scaling=delayed",
    "te-fp8:scaling=delayed",
    "te-fp8:scaling=block",
    "mxfp8:operands=weight",
    "mxfp4:operands=all:scale_rule=rceil",
    "nvfp4:operands=all",
]


def backend_or_skip(name, engine="auto"):
    try:
        backend = qr.get_backend(name, engine)
        backend.require(torch.device("cpu"))
        return backend
    except qr.UnavailableError as error:
        if "Try a newer torch" in str(error):  # A failed self-check is our fault.
            raise
        pytest.skip(str(error))


def simulate_gpu(monkeypatch, capability, name="Some GPU", built="compute_50"):
    """Fake a GPU that can be queried but not used. `built` is what torch has kernels for."""
    answers = {"device_count": 1, "get_device_capability": capability, "get_device_name": name}
    for question, answer in {**answers, "get_arch_list": built.split()}.items():
        monkeypatch.setattr(torch.cuda, question, lambda *device, answer=answer: answer)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def error(values, exact):
    return ((values.double() - exact.double()).norm() / exact.double().norm()).item()


def frozen_layer(backend, inputs=40, outputs=24, **options):
    """Return a frozen layer, and a copy of the `nn.Linear` that it was made from."""
    linear = nn.Linear(inputs, outputs)
    original = copy.deepcopy(linear)
    backend = backend_or_skip(backend) if isinstance(backend, str) else backend
    layer = qr.RotaryLinear.from_linear(linear, backend, **options)
    layer.freeze()
    return layer, original


def saved_for_backward(work):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        work()
    return saved


def live_bytes():
    gc.collect()
    tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, nn.Parameter)]
    return storage_bytes(tensors, torch.device("cpu"))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.fc = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.fc(self.up(self.norm(x)).relu_())


class Net(nn.Module):
    """A plain language model."""

    def __init__(self, blocks=4, width=16):
        super().__init__()
        self.embed = nn.Embedding(50, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(blocks))
        self.head = nn.Linear(width, 50, bias=False)

    def forward(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def tokens(step=0, shape=(4, 12)):
    return torch.randint(3, 50, shape, generator=torch.Generator().manual_seed(step))


def loss_of(model, step=0):
    ids = tokens(step).to(next(model.parameters()).device)
    if hasattr(model, "config"):
        return model(input_ids=ids, labels=ids).loss
    return nn.functional.cross_entropy(model(ids).flatten(0, 1).float(), ids.roll(1, 1).flatten())


def train(model, optimizer, steps, start=0):
    losses = []
    for step in range(start, start + steps):
        loss = loss_of(model, step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def rotating(model=None, backend="fp16", lr=1e-2, **options):
    """Return a model, its rotation and an attached AdamW."""
    model = model or Net()
    rotation = qr.rotate(model, backend, **{"interval": 1, **options})
    optimizer = torch.optim.AdamW(rotation.parameters(), lr=lr)
    rotation.attach(optimizer)
    return model, rotation, optimizer


def snapshot(model):
    return {name: values.clone() for name, values in model.state_dict().items()}


def changed(before, model):
    now = model.state_dict()
    return {name for name in now if not torch.equal(now[name].cpu(), before[name].cpu())}


def hf_config(kind="llama", **fields):
    from transformers import AutoConfig

    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
    sizes.update(bos_token_id=1, eos_token_id=2, pad_token_id=0)
    if kind not in ("gpt2", "falcon", "t5"):
        sizes.update(intermediate_size=48, num_key_value_heads=4)
    extras = {
        "gemma2": {"head_dim": 8},
        "gemma3_text": {"head_dim": 8},
        "mixtral": {"num_local_experts": 12},
        "qwen2_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24,
                      "shared_expert_intermediate_size": 24},
        "t5": {"d_ff": 48, "d_kv": 8, "num_decoder_layers": 3, "decoder_start_token_id": 0},
    }  # fmt: skip
    return AutoConfig.for_model(kind, **{**sizes, **extras.get(kind, {}), **fields})


def hf_model(kind="llama", **fields):
    import transformers

    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    return auto.from_config(hf_config(kind, **fields)).eval()
