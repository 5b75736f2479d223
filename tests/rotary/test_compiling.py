import copy
import io

import pytest
import torch
from support import Net, hf_model, loss_of, needs_new_torch, rotating, tokens, train, uncalibrated

import qrotary_bench as qr
from qrotary_bench.machine import compat

pytestmark = [needs_new_torch, uncalibrated]


@pytest.mark.parametrize(("depth", "checkpointing"), [(4, "before"), (12, "after"), (6, "never")])
def test_blocks_really_compile_and_share_their_graphs(depth, checkpointing, graphs):
    start, runs, steps = hf_model(num_hidden_layers=depth).train(), [], 3 * depth // 2
    for compiled in (False, True):
        model, rotation, optimizer = rotating(
            copy.deepcopy(start), "fp8-rowwise", 1e-4, active_blocks=2
        )
        if checkpointing == "before":
            model.gradient_checkpointing_enable()
        if compiled:
            qr.compile_blocks(model)
        if checkpointing == "after":
            model.gradient_checkpointing_enable()
        runs.append(train(model, optimizer, steps))
        assert rotation.passes == 3
    assert runs[1] == pytest.approx(runs[0], rel=1e-3)
    assert graphs.compiled == 4  # Frozen or active, with an input that needs a gradient or not.
    # Checkpointing runs the lowest active block and all above it a second time.
    recomputed = 3 * sum(range(2, depth + 1, 2)) * (checkpointing != "never")
    assert graphs.calls == steps * depth + recomputed


def test_blocks_whose_matrices_differ_in_format_all_compile(graphs, monkeypatch):
    """The limits on graphs are lowered, so that three kinds of block stand for dozens."""
    monkeypatch.setattr("qrotary_bench.rotary.compiling._MIN_GRAPHS", 2)
    formats, start, runs = ["int8", "bnb-nf4", "dense"], Net(blocks=3), []
    plan = {f"blocks.{number}.up": name for number, name in enumerate(formats)} | {"*": "fp16"}
    for compiled in (False, True):
        model, _, optimizer = rotating(copy.deepcopy(start), plan, 1e-4, order="ascending")
        if compiled:
            qr.compile_blocks(model)
        with torch._dynamo.config.patch(accumulated_recompile_limit=2):
            runs.append(train(model, optimizer, 2))
    assert runs[1] == pytest.approx(runs[0], rel=1e-4) and graphs.calls == 2 * 3


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "mixtral", "plain"])
def test_other_models_train_as_they_do_uncompiled(kind, graphs):
    sizes = {"num_hidden_layers": 2, **({"num_local_experts": 2} if kind == "mixtral" else {})}
    start, runs = Net(blocks=2) if kind == "plain" else hf_model(kind, **sizes), []
    for compiled in (False, True):
        model = copy.deepcopy(start)
        if compiled:
            qr.compile_blocks(model)  # Before the rotation, which the other tests do not try.
        runs.append(train(model, rotating(model, adapter_rank=2 * (kind == "mixtral"))[2], 2))
    assert runs[1] == pytest.approx(runs[0], rel=1e-4) and graphs.calls >= 4


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "gptq-int8"},
        {"backend": "te-fp8:scaling=delayed"},
        {"backend": "gptq-int8", "active_precision": "fp8"},
    ],
)
def test_layers_with_state_keep_it_right(options, graphs):
    start, runs = Net(blocks=2), []
    for compiled in (False, True):
        model, _, optimizer = rotating(copy.deepcopy(start), **{"interval": 2, **options})
        if compiled:
            qr.compile_blocks(model)
        runs.append(train(model, optimizer, 5))
    assert runs[1] == pytest.approx(runs[0], rel=1e-4) and graphs.calls


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_microscaled_layers_with_adapters_train_as_they_do_uncompiled(name, graphs):
    start, runs = Net(blocks=2), []
    for compiled in (False, True):
        torch.manual_seed(0)
        model, _, optimizer = rotating(copy.deepcopy(start), name, adapter_rank=2, active_blocks=0)
        if compiled:
            qr.compile_blocks(model)
        runs.append(train(model, optimizer, 3))
    assert runs[1] == pytest.approx(runs[0], rel=1e-4) and graphs.calls


def test_inductor_draws_the_dropout_of_a_reentrant_checkpoints_first_forward():
    class Dropping(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(8, 8, bias=False)
            self.linear.weight.data = torch.eye(8)

        def forward(self, x):
            return torch.nn.functional.dropout(self.linear(x))

    model, x = torch.nn.Sequential(Dropping(), Dropping()), torch.ones(16, 8, requires_grad=True)
    qr.compile_blocks(model)
    before = compat.num_compilations()
    out = torch.utils.checkpoint.checkpoint(model, x, use_reentrant=True)
    out.sum().backward()
    assert out.any() and torch.equal(x.grad, out) and compat.num_compilations() > before


def test_the_model_stays_an_ordinary_one(graphs, tmp_path):
    original = hf_model()
    model = copy.deepcopy(original)
    for _ in range(2):
        qr.compile_blocks(model)
    assert type(model.model.layers[0]).__mro__[1] is type(original.model.layers[0])
    assert torch.equal(*(m.generate(tokens(), max_new_tokens=3) for m in (model, original)))
    assert graphs.compiled == 0
    model.save_pretrained(tmp_path)
    loaded = type(original).from_pretrained(tmp_path)
    assert loaded.config.use_cache and torch.equal(loss_of(loaded), loss_of(original))
    file = io.BytesIO()
    torch.save(model, file)
    for clone in (
        copy.deepcopy(model),
        torch.load(io.BytesIO(file.getvalue()), weights_only=False),
    ):
        torch.testing.assert_close(loss_of(clone), loss_of(original))
    assert (graphs.compiled, graphs.calls) == (1, 6)


def test_what_cannot_be_compiled_is_refused():
    def no_compiler(graph, inputs):
        raise OSError("no g++")

    model = Net()
    with pytest.raises(qr.InputError, match=r"nn\.Module.*\bstr\b"):
        qr.compile_blocks("gpt2")
    with pytest.raises(qr.InputError, match=r"blocks='layers\.\*'"):
        qr.compile_blocks(model, blocks="layers.*")
    model.blocks[1].forward = model.blocks[1].forward
    with pytest.raises(qr.InputError, match=r"blocks\.1\b.*forward"):
        qr.compile_blocks(model)
    qr.compile_blocks(model, blocks="blocks.[02]")
    with (
        torch.compiler.set_stance(force_backend=no_compiler),
        pytest.raises(qr.UnavailableError, match=r"Block.*OSError: no g\+\+"),
    ):
        loss_of(model)


@pytest.mark.parametrize("blocks", [0, 1])
def test_adapters_compile(blocks, graphs):
    start, runs = hf_model().train(), []
    for compiled in (False, True):
        model, _, optimizer = rotating(copy.deepcopy(start), adapter_rank=2, active_blocks=blocks)
        if compiled:
            qr.compile_blocks(model)
        runs.append(train(model, optimizer, 4))
    assert runs[1] == pytest.approx(runs[0], rel=1e-4)
    assert graphs.calls == 3 * 4 and graphs.compiled <= 2 + 2 * blocks
