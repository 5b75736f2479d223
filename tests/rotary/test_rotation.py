import copy
import errno
import gc
import io
import os
import shutil

import pytest
import torch
from support import (
    Net,
    changed,
    error,
    live_bytes,
    loss_of,
    needs_new_torch,
    rotating,
    snapshot,
    tokens,
    train,
)  # fmt: skip
from torch import nn

import qrotary_bench as qr
from qrotary_bench.memory import AllocationLog

exactly = {"rtol": 0, "atol": 0}


def test_all_blocks_active_equals_plain_adamw_bit_for_bit():
    plain = Net()
    model, rotation, optimizer = rotating(
        copy.deepcopy(plain), "dense", active_blocks=4, interval=2
    )
    reference = torch.optim.AdamW(plain.blocks.parameters(), lr=1e-2)
    assert train(model, optimizer, 7) == train(plain, reference, 7)
    torch.testing.assert_close(rotation.unwrap().state_dict(), plain.state_dict(), **exactly)


def test_dense_rotation_equals_a_fresh_adamw_for_each_active_period():
    plain = Net()
    model, _, optimizer = rotating(copy.deepcopy(plain), "dense", interval=3, order="descending")
    train(model, optimizer, 15)
    for period, index in enumerate([3, 2, 1, 0, 3]):
        plain.zero_grad()
        train(plain, torch.optim.AdamW(plain.blocks[index].parameters(), lr=1e-2), 3, 3 * period)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), **exactly)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "NAdam", "Adamax"])
def test_a_step_changes_exactly_the_active_weights_and_a_pass_changes_all(name):
    model = Net()
    rotation = qr.rotate(model, "msamp-fp8", active_blocks=2, interval=1)
    optimizer = getattr(torch.optim, name)(rotation.parameters(), lr=1e-2, weight_decay=0.1)
    rotation.attach(optimizer)
    start = snapshot(model)
    for step in range(4):
        before, active = snapshot(model), tuple(f"{block}." for block in rotation.active)
        train(model, optimizer, 1, step)
        assert changed(before, model) == {key for key in before if key.startswith(active)}
        assert all(p.requires_grad for p, state in optimizer.state.items() if state)
    assert rotation.passes == 2
    assert changed(start, model) == {key for key in start if key.startswith("blocks")}


def test_two_optimizers_make_one_step():
    model = Net()
    rotation = qr.rotate(model, "fp16", interval=1, order="ascending")
    optimizers = [
        torch.optim.SGD([p for p in rotation.parameters() if p.dim() == d], lr=0.1) for d in (1, 2)
    ]
    rotation.attach(*optimizers)
    loss_of(model).backward()
    seen = [(optimizer.step(), rotation.active)[1] for optimizer in optimizers]
    assert seen == [["blocks.0"], ["blocks.1"]]


def test_attach_refuses_an_optimizer_that_lacks_some_or_cannot_follow():
    model = Net()
    rotation = qr.rotate(model, "fp16")
    with pytest.raises(qr.InputError, match=r"\b18\b.*\b24\b.*rotation.parameters\(\)"):
        rotation.attach(torch.optim.AdamW(p for p in model.parameters() if p.requires_grad))
    with pytest.raises(qr.InputError, match="LBFGS"):
        rotation.attach(torch.optim.LBFGS(rotation.parameters()))


def test_live_bytes_are_flat_over_three_passes():
    model, _, optimizer = rotating(interval=2, order="ascending")
    sizes = [(train(model, optimizer, 8), live_bytes())[1] for _ in range(3)]
    assert sizes[0] == sizes[1] == sizes[2]


def test_the_learning_rate_follows_its_scheduler_through_clipping_and_accumulation():
    traces, plain = [], Net()
    for model, optimizer in (
        rotating(interval=2)[::2],
        (plain, torch.optim.AdamW(plain.parameters(), 1e-2)),
    ):
        scheduler, trace = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9), []
        for step in range(9):
            for part in range(2):
                loss_of(model, 2 * step + part).backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.1).isfinite()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
            scheduler.step()
            trace.append(optimizer.param_groups[0]["lr"])
        traces.append(trace)
    assert traces[0] == traces[1]


class Subclassed(torch.optim.AdamW):
    fail = False

    def step(self, closure=None):
        if self.fail:
            raise MemoryError
        return super().step(closure)


def test_a_subclass_counts_once_also_after_a_step_that_raised():
    model, rotation, _ = rotating(interval=2, order="ascending")
    optimizer = Subclassed(rotation.parameters())
    rotation.attach(optimizer)
    rotation.attach(optimizer)
    optimizer.fail = True
    with pytest.raises(MemoryError):
        optimizer.step()
    optimizer.fail = False
    seen = [(train(model, optimizer, 1), rotation.active[0][-1])[1] for _ in range(4)]
    assert seen == ["0", "1", "1", "2"]


@needs_new_torch
@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_grad_scaler_skips_does_not_count(fused):
    model, scaler = Net(), torch.amp.GradScaler("cpu")
    rotation, seen = qr.rotate(model, "fp16", interval=1, order="ascending"), []
    optimizer = torch.optim.AdamW(rotation.parameters(), fused=fused)
    rotation.attach(optimizer)
    for factor in (torch.inf, 1.0):
        scaler.scale(loss_of(model) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        seen += rotation.active
    assert seen == ["blocks.0", "blocks.1"]


def test_accelerates_wrapper_counts_real_steps():
    accelerator = pytest.importorskip("accelerate").Accelerator(gradient_accumulation_steps=2)
    model = Net()
    rotation, seen = qr.rotate(model, "fp16", interval=1, order="ascending"), []
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(rotation.parameters()))
    rotation.attach(optimizer)
    for step in range(4):
        with accelerator.accumulate(model):
            train(model, optimizer, 1, step)
        seen.append(rotation.active[0][-1])
    assert seen == ["0", "1", "1", "2"]


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("stop", [3, 4, 19])
@pytest.mark.parametrize(
    "options",
    [
        {"order": "random", "active_blocks": 2, "churn": 0.5},
        {"backend": "te-fp8:scaling=delayed", "active_precision": "fp8"},
        {"backend": "gptq-int4", "calibration": [tokens()]},
        {"backend": "te-fp8", "master": "none"},
    ],
    ids=["random", "windows", "calibrated", "masterless"],
)
def test_a_resumed_run_equals_an_unbroken_one(options, stop):
    start = Net()
    model, rotation, optimizer = rotating(copy.deepcopy(start), interval=2, **options)
    train(model, optimizer, stop)
    states = through_a_file([part.state_dict() for part in (model, rotation, optimizer)])
    resumed = rotating(start, interval=2, **options)
    for part, state in zip(resumed, states, strict=True):
        part.load_state_dict(state)
    assert train(resumed[0], resumed[2], 9, stop) == train(model, optimizer, 9, stop)
    torch.testing.assert_close(resumed[0].state_dict(), model.state_dict(), **exactly)


def test_a_state_of_other_settings_or_a_later_format_is_refused():
    state = qr.rotate(Net(), "fp16", interval=5).state_dict()
    with pytest.raises(qr.InputError, match="interval=5"):
        qr.rotate(Net(), "fp16", interval=6).load_state_dict(state)
    with pytest.raises(qr.InputError, match=r"version 4"):
        qr.rotate(Net(), "fp16", interval=5).load_state_dict({**state, "format_version": 4})
    with pytest.raises(qr.InputError, match="format_version"):
        qr.rotate(Net(), "fp16", interval=5).load_state_dict(Net().state_dict())


def test_a_state_of_format_1_resumes_where_it_was():
    schedule = {"active_blocks": 1, "active_params": None, "interval": 3, "order": "shuffled"}
    schedule.update(churn=1.0, seed=0, blocks=[f"blocks.{index}" for index in range(4)])
    state = {"format_version": 1, "schedule": schedule, "active": [2], "waiting": [[0], [3]]}
    state.update(laps=1, visits=1, steps=2, weights={})
    state["packing"] = {"backend": "fp16", "masterless": False, "precision": "full"}
    model, rotation, optimizer = rotating(interval=3)
    rotation.load_state_dict(state)
    assert rotation.state_dict() == state
    train(model, optimizer, 1)
    assert rotation.active == ["blocks.0"]


def test_unwrap_returns_the_plain_model_and_clears_the_disk(tmp_path):
    model, rotation, optimizer = rotating(backend="msamp-fp8", master_dir=tmp_path)
    train(model, optimizer, 5)
    masters, earlier = snapshot(model), model.state_dict()
    assert list(tmp_path.rglob("*.master"))
    assert rotation.unwrap() is model
    assert [type(m) for m in model.modules()] == [type(m) for m in Net().modules()]
    assert all(type(p) is nn.Parameter and p.requires_grad for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), masters, **exactly)
    torch.testing.assert_close(earlier, masters, **exactly)
    gc.collect()
    assert not list(tmp_path.iterdir())
    train(model, optimizer, 2)
    with pytest.raises(qr.InputError, match="unwrapped"):
        rotation.advance()


def test_later_training_does_not_alter_an_earlier_state_dict():
    model, _rotation, optimizer = rotating(order="ascending")
    earlier = model.state_dict()["blocks.2.fc.weight"]
    before = earlier.clone()
    train(model, optimizer, 4)
    assert torch.equal(earlier, before)
    assert not torch.equal(model.state_dict()["blocks.2.fc.weight"], before)


def test_a_full_disk_loses_nothing(monkeypatch):
    model, rotation, optimizer = rotating(interval=9)
    train(model, optimizer, 1)
    before, active, real = snapshot(model), rotation.active, os.fdopen
    room = iter([True])

    def fdopen(*args):
        if next(room, False):
            return real(*args)
        os.close(args[0])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*master_dir"):
        patch.setattr(os, "fdopen", fdopen)
        rotation.advance()
    assert rotation.active == active and not changed(before, model)
    assert not any(
        layer.frozen
        for layer in model.get_submodule(active[0]).children()
        if hasattr(layer, "frozen")
    )
    rotation.advance()
    assert not changed(before, model)


def test_free_space_is_checked_first(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=3 * 1024)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(qr.InputError, match=r"\b3 KiB.*master_dir"):
        qr.rotate(Net(), "fp16")


@pytest.mark.parametrize("master", ["auto", "none"])
def test_a_failed_rotate_names_the_layer_and_restores_the_model(master):
    model = Net()
    model.blocks[3].fc.weight.data[0, 0] = 1e6
    before = snapshot(model)
    with pytest.raises(qr.InputError, match=r"blocks\.3\.fc\.weight"):
        qr.rotate(model, "fp16", order="ascending", master=master)
    assert type(model.blocks[1].fc) is nn.Linear and not changed(before, model)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_wrapping_leaves_the_rng_alone_and_adds_at_most_one_layer():
    model = Net(blocks=8, width=128)
    rng, size = torch.get_rng_state(), sum(p.nbytes for p in model.parameters())
    with AllocationLog(torch.device("cpu")) as log:
        log.tag(model.parameters(), "weights")
        qr.rotate(model, "fp16")
    assert size <= sum(log.peak().values()) <= size + 128 * 256 * 4
    assert torch.equal(torch.get_rng_state(), rng)


@pytest.mark.parametrize(("lr", "low", "high"), [(1e-7, 0, 0.2), (1e-2, 0.99, 1.01)])
def test_without_master_weights_the_surviving_fraction_is_reported(lr, low, high):
    model, rotation, optimizer = rotating(master="none", lr=lr)
    train(model, optimizer, 8)
    assert low <= rotation.update_survival <= high


def test_the_next_master_weights_are_prefetched(monkeypatch):
    from qrotary_bench.rotary.weights.masters import DiskMaster

    model, _, optimizer = rotating(interval=2, order="ascending")
    fetched = []
    monkeypatch.setattr(DiskMaster, "prefetch", lambda self: fetched.append(self))
    train(model, optimizer, 1)
    assert set(fetched) == {
        getattr(model.blocks[1], n)._weights["weight"].master for n in ("up", "fc")
    }


def test_a_model_inside_ddp_is_refused(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with pytest.raises(qr.InputError, match="DistributedDataParallel"):
            qr.rotate(nn.parallel.DistributedDataParallel(Net()), "fp16")
        model = rotating(active_blocks=4)[0]
        with pytest.raises(qr.InputError, match="DistributedDataParallel"):
            nn.parallel.DistributedDataParallel(model)(tokens())
    finally:
        torch.distributed.destroy_process_group()


def test_sixteen_bit_weights_get_a_warning_and_rotating_twice_an_error():
    model = Net().bfloat16()
    with pytest.warns(UserWarning, match="16-bit"):
        qr.rotate(model, "fp16")
    with pytest.raises(qr.InputError, match=r"unwrap\(\)"):
        qr.rotate(model, "fp16")


def test_an_int8_head_keeps_the_tail_of_the_logits_gradient():
    model = Net()
    model.head = nn.Linear(16, 4096, bias=False)
    model.embed = nn.Embedding(4096, 16)
    model.head.weight.data.add_(1)  # As in a real head, the rows share a direction.
    weight = model.head.weight.detach().double()
    qr.rotate(model, "int8", embeddings="packed")
    grad = torch.full((64, 4096), 1 / 4096).scatter_add(
        1, torch.randperm(4096)[:64, None], -torch.ones(64, 1)
    )
    x = torch.randn(64, 16, requires_grad=True)
    assert model.head.frozen
    assert error(torch.autograd.grad(model.head(x), x, grad)[0], grad.double() @ weight) < 0.05


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4:operands=all", "nvfp4:operands=all"])
def test_a_microscaled_head_does_not_quantize_the_logits_gradient(name):
    model, backend = Net(), qr.get_backend(name)
    weight = backend.unpack(backend.pack(model.head.weight), (50, 16), torch.float64)
    qr.rotate(model, name, embeddings="packed")
    x, grad = torch.randn(50, 16, requires_grad=True), 1 / 50 - torch.eye(50)
    assert model.head.frozen
    assert error(torch.autograd.grad(model.head(x), x, grad)[0], grad.double() @ weight) < 1e-6
