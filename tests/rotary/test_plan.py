"""Finding the blocks of plain modules, and deciding what is quantized and what trains."""

import pytest
import torch
from support import Block, Net, changed, needs_new_torch, rotating, snapshot, train
from torch import nn

import qrotary_bench as qr


def quantized(model):
    return {name for name, module in model.named_modules() if isinstance(module, qr.RotaryLinear)}


def test_globs_match_whole_names_and_skipped_layers_still_train():
    model, rotation, optimizer = rotating(Net(blocks=12), skip=["blocks.1", "*.3.fc"])
    everything = {f"blocks.{index}.{name}" for index in range(12) for name in ("up", "fc")}
    assert everything - quantized(model) == {"blocks.1.up", "blocks.1.fc", "blocks.3.fc"}
    assert ("blocks.3.fc.weight", 16 * 32 * 4, "matched by skip") in rotation.dense_tensors
    before = snapshot(model)
    train(model, optimizer, 12)
    assert "blocks.1.up.weight" in changed(before, model)


@pytest.mark.parametrize("option", ["skip", "train", "blocks"])
def test_a_glob_that_matches_nothing_raises(option):
    with pytest.raises(qr.InputError, match=rf"{option}='fc'.*'\*\.fc'"):
        qr.rotate(Net(), "fp16", **{option: "fc"})


def test_every_dense_tensor_is_listed():
    model = Net()
    listed = {tensor.name for tensor in qr.rotate(model, "fp16").dense_tensors}
    assert listed == dict(model.named_parameters()).keys() - {
        f"{n}.weight" for n in quantized(model)
    }


def test_ties_and_aliases_hold():
    model = Net()
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.blocks[3].fc = model.blocks[1].fc
    model, rotation, optimizer = rotating(model, order="ascending")
    for step in range(4):
        assert model.blocks[0].up.frozen == model.blocks[2].up.frozen == bool(step % 2)
        assert model.blocks[3].fc is model.blocks[1].fc
        assert train(model, optimizer, 1, step)[0] > 0
    rotation.unwrap()
    assert model.blocks[2].up.weight is model.blocks[0].up.weight
    assert model.blocks[3].fc is model.blocks[1].fc and type(model.blocks[3].fc) is nn.Linear


def test_what_the_user_froze_stays_frozen():
    model = Net()
    model.blocks[0].requires_grad_(False)
    model.blocks[1].fc.weight.requires_grad_(False)
    before = snapshot(model)
    model, rotation, optimizer = rotating(model, "msamp-fp8")
    train(model, optimizer, 3)
    trainable = {n for n, p in rotation.unwrap().named_parameters() if p.requires_grad}
    assert changed(before, model) == {name for name in trainable if name.startswith("blocks")}
    assert "blocks.1.fc.weight" not in trainable and "blocks.1.fc.bias" in trainable


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.out = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 3))  # Declared first on purpose.
        self.stem = nn.Linear(5, 16)
        self.body = nn.Sequential(Block(16), nn.Dropout(0), Block(16))

    def forward(self, x):
        return self.out(self.body(self.stem(x)))


@pytest.mark.parametrize("more", [(), ("stem",)])
def test_a_task_head_trains_at_every_step_and_is_never_quantized(more):
    model, _rotation, optimizer = rotating(Classifier(), train=more)
    assert {name.split(".")[0] for name in quantized(model)} == {"body"}
    for _ in range(3):
        before = snapshot(model)
        model(torch.randn(4, 5)).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert {name.split(".")[0] for name in changed(before, model)} == {"out", "body", *more}


def test_a_bare_mlp_and_named_blocks():
    mlp = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
    assert qr.rotate(mlp, "fp16", active_blocks=2).active == ["0", "2"]
    model = nn.Module()
    model.layer1, model.layer2 = Block(8), Block(8)
    with pytest.raises(qr.InputError, match=r"Module.*blocks="):
        qr.rotate(model, "fp16")
    assert qr.rotate(model, "fp16", active_blocks=2, blocks="layer*").active == ["layer1", "layer2"]


def test_a_linear_with_its_own_forward_is_left_dense():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = Net()
    model.blocks[1].fc = Doubled(32, 16)
    reasons = {name: reason for name, _, reason in qr.rotate(model, "fp16").dense_tensors}
    assert reasons["blocks.1.fc.weight"] == "Doubled has a forward of its own"


def test_a_model_that_would_stay_mostly_unquantized_is_refused():
    model = Net()
    for block in model.blocks:
        block.table = nn.Parameter(torch.zeros(8, 32, 32))
    with pytest.raises(qr.InputError, match=r"89%.*blocks\.0\.table.*skip="):
        qr.rotate(model, "fp16")
    assert qr.rotate(model, "fp16", skip="*.table").active


@needs_new_torch
def test_torchs_own_transformer_also_in_its_inference_fast_path():
    model = nn.TransformerEncoder(
        nn.TransformerEncoderLayer(16, 2, 128, batch_first=True), 3
    ).eval()
    x, mask = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model(x, src_key_padding_mask=mask)
    qr.rotate(model, "dense")
    with torch.no_grad():
        torch.testing.assert_close(model(x, src_key_padding_mask=mask)[~mask], expected[~mask])
