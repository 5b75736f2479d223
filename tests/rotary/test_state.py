"""A rotation's state across releases, and with several formats in one model."""

import copy
import dataclasses
from pathlib import Path

import pytest
import torch
from support import Net, backend_or_skip, changed, rotating, snapshot, train, uncalibrated
from torch import nn

import qrotary_bench as qr
from qrotary_bench.backends.formats.fp8 import MsampFp8
from qrotary_bench.backends.mapping import BackendMap
from qrotary_bench.rotary.model import RotaryModel
from qrotary_bench.rotary.rotation import RotationDriver
from qrotary_bench.rotary.schedule import RotationSettings

DELAYED = "msamp-fp8:scaling=delayed"


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithANewOption(MsampFp8):
    margin: int = 0


def histories(state):
    windows = (
        window for weight in state["weights"].values() for window in weight.get("windows", ())
    )
    return torch.cat([history for history, _, _ in windows])


@pytest.mark.parametrize(("margin", "kept"), [(0, True), (1, False)])
def test_a_state_that_predates_an_option_is_taken_to_have_had_its_default(margin, kept):
    model, rotation, optimizer = rotating(backend=DELAYED)
    train(model, optimizer, 3)
    state = rotation.state_dict()
    _, later, _ = rotating(backend=WithANewOption(scaling="delayed", margin=margin))
    later.load_state_dict(state)
    assert histories(state).any()
    assert torch.equal(histories(later.state_dict()), histories(state) * kept)


@uncalibrated
def test_a_state_and_a_map_of_release_bbff008_open_whole_and_resume():
    """With no master weights, only the state holds the quantized vocabulary. Never remake it."""
    backend_or_skip("bnb-nf4")
    folder, model = Path(__file__).with_name("format-1-bbff008"), Net(blocks=2, width=8)
    stored = torch.load(folder / "state.pt", weights_only=True)
    model.embed, model.head = nn.Embedding(2100, 8), nn.Linear(8, 2100, bias=False)
    options = {"interval": 3, "embeddings": "packed", "master": "none"}
    _, rotation, optimizer = rotating(model, str(folder / "map.json"), **options)
    model.load_state_dict(stored["model"], strict=False)
    rotation.load_state_dict(stored["rotation"])
    now, then = rotation.state_dict()["weights"], stored["rotation"]["weights"]
    for name, state in then.items():
        for key in state.keys() - {"packing"}:
            torch.testing.assert_close(now[name][key], state[key], atol=0, rtol=0)
    torch.testing.assert_close(model.embed(stored["ids"]), stored["rows"], atol=0, rtol=1e-6)
    assert rotation.active == stored["active"] and rotation.passes == 0
    train(model, optimizer, 2, start=4)
    assert rotation.passes == 1 and "blocks.0.fc.weight" in changed(
        {**snapshot(model), **stored["model"]}, model
    )


def with_two_backends(model):
    backends = BackendMap({"*.up.*": qr.get_backend("dense"), "*": qr.get_backend(DELAYED)})
    rotation = qr.Rotation(
        RotationDriver(RotaryModel(model, backends, RotationSettings(interval=2)), None)
    )
    optimizer = torch.optim.AdamW(rotation.parameters(), lr=1e-2)
    rotation.attach(optimizer)
    return model, rotation, optimizer


def test_each_matrix_has_its_own_backend_and_resumes_with_it():
    model, rotation, optimizer = with_two_backends(Net())
    assert "backend=dense" in repr(model.blocks[0].up) and "msamp-fp8" in repr(model.blocks[0].fc)
    train(model, optimizer, 5)
    states = copy.deepcopy([each.state_dict() for each in (model, rotation, optimizer)])
    train(model, optimizer, 5, start=5)
    resumed = with_two_backends(Net())
    for each, state in zip(resumed, states, strict=True):
        each.load_state_dict(state)
    assert torch.equal(histories(resumed[1].state_dict()), histories(states[1]))
    train(resumed[0], resumed[2], 5, start=5)
    assert not changed(snapshot(model), resumed[0])


@pytest.mark.parametrize("master", ["host", "none"])
def test_a_scale_rule_that_is_left_to_the_default_follows_the_state(master):
    model, rotation, optimizer = rotating(backend="mxfp8:scale_rule=floor", master=master)
    train(model, optimizer, 2)
    losses = []
    for backend in ("mxfp8", "mxfp8:scale_rule=rceil"):
        torch.manual_seed(1)
        other, resumed, its_optimizer = rotating(backend=backend, master=master)
        other.load_state_dict(model.state_dict())
        resumed.load_state_dict(rotation.state_dict())
        losses.append(train(other, its_optimizer, 3, 2))
    assert losses[0] == train(model, optimizer, 3, 2) != losses[1]
