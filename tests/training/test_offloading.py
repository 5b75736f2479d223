"""Offloaded activations on a CPU, where they wait on disk."""

import copy
import errno
import multiprocessing
import os
import signal
import tempfile

import psutil
import pytest
import torch
from long_row_support import gradients
from runs import measured
from support import Net, error, hf_model, loss_of, tokens

import qrotary_bench as qr
from qrotary_bench.machine.devices import FP32
from qrotary_bench.memory import AllocationLog
from qrotary_bench.models.empty import streamed_model
from qrotary_bench.models.pretrained_weights import PretrainedWeights
from qrotary_bench.training import offloading
from qrotary_bench.training.checkpointing import checkpoint_block
from qrotary_bench.training.offloading import Offloader
from qrotary_bench.training.tasks.causal_lm import CausalLm

IDS, CPU = tokens(0, (4, 32)), torch.device("cpu")
INPUT_BYTES = IDS.numel() * 32 * 4


def offloaded_model(folder, blocks=6):
    model = hf_model(num_hidden_layers=blocks).train()
    qr.checkpoint_blocks(model, offload_activations=True, master_dir=folder)
    return model


def open_sizes(folder):
    """Return the sizes of this process's files in `folder`, named or not."""
    links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]  # noqa: PTH208
    inside = [link for link in links if os.path.realpath(link).startswith(f"{folder}/")]
    return [os.stat(link).st_size for link in inside]  # noqa: PTH116


def test_the_gradients_are_exact_and_depth_costs_no_memory(tmp_path):
    def run(blocks, offload):
        torch.manual_seed(0)
        qr.rotate(model := hf_model(num_hidden_layers=blocks).train(), "bf16", order="ascending")
        qr.checkpoint_blocks(model, offload_activations=offload)
        with AllocationLog(CPU) as log:
            return gradients(model, IDS), sum(log.peak().values())

    (exact, kept), (ours, deep), (_, shallow) = run(12, False), run(12, True), run(3, True)
    assert torch.equal(ours, exact)
    assert deep < shallow + INPUT_BYTES and deep < kept - 6 * INPUT_BYTES


@pytest.mark.skipif(not psutil.LINUX, reason="it reads /proc")
def test_the_files_exist_only_between_forward_and_backward(tmp_path):
    model = offloaded_model(tmp_path / "new")
    model.gradient_checkpointing_enable()  # As a Trainer does.
    loss = qr.next_token_loss(model, IDS)
    assert open_sizes(tmp_path) == [INPUT_BYTES] * 5
    loss.backward()
    assert not open_sizes(tmp_path)
    loss = qr.next_token_loss(model, IDS)
    del loss
    with torch.no_grad():
        qr.next_token_loss(model, IDS)
    assert not open_sizes(tmp_path)


def test_a_killed_process_leaves_no_file(tmp_path):
    def die_before_backward():
        loss = qr.next_token_loss(offloaded_model(tmp_path), IDS)
        os.kill(os.getpid(), signal.SIGKILL if loss.requires_grad else signal.SIGTERM)

    (child := multiprocessing.get_context("fork").Process(target=die_before_backward)).start()
    child.join()
    assert child.exitcode == -signal.SIGKILL and not list(tmp_path.iterdir())


def test_two_forwards_and_a_repeated_backward(tmp_path):
    plain = hf_model().train()
    qr.checkpoint_blocks(model := copy.deepcopy(plain), offload_activations=True)
    for each in (model, plain):
        loss = loss_of(each, 0) * loss_of(each, 1)
        loss.backward(retain_graph=True)
        loss.backward()
    for a, b in zip(model.parameters(), plain.parameters(), strict=True):
        assert error(a.grad, b.grad) < 1e-6


def test_any_module_can_be_offloaded(tmp_path):
    plain, offloader = Net(), Offloader(tmp_path)
    model = copy.deepcopy(plain)
    for block in model.blocks:
        checkpoint_block(block, offloader)
    assert offloader.notes()
    (loss_of(model) + loss_of(plain)).backward()
    assert torch.equal(model.embed.weight.grad, plain.embed.weight.grad) and not offloader.notes()


def test_an_input_that_is_changed_in_place_is_an_error(tmp_path):
    model, offloader = Net(), Offloader(tmp_path)
    x = model.embed(IDS)
    for block in model.blocks:
        checkpoint_block(block, offloader)
        x = x.clone()
        x += block(x)
    with pytest.raises(RuntimeError, match="in place"):
        x.sum().backward()


def test_the_reference_models_backward_is_right_and_as_lean(tmp_path, small_tiles):
    original = hf_model(intermediate_size=512).train()
    original.save_pretrained(tmp_path)
    task, name = (
        CausalLm(PretrainedWeights(tmp_path), 32, FP32),
        "model.layers.0.mlp.up_proj.weight",
    )
    peaks = []
    for build in (task.weights.empty_model, task.reference_model):
        model = streamed_model(build(CPU), task.weights.read, CPU, [name]).train()
        with AllocationLog(CPU) as log:
            ours = gradients(model, IDS)
        peaks.append(sum(log.peak().values()))
    gradients(original, IDS)
    assert error(ours, original.get_parameter(name).grad.flatten()) < 1e-5
    assert peaks[1] < 0.6 * peaks[0]


def test_a_disk_without_room_is_refused_before_a_block_runs(tmp_path, monkeypatch):
    model, ran = offloaded_model(tmp_path), []
    qr.next_token_loss(model, IDS[:1])
    model.model.layers[0].self_attn.register_forward_hook(lambda *_: ran.append(1))
    usage = psutil.disk_usage(str(tmp_path))._replace(free=5 * INPUT_BYTES)
    monkeypatch.setattr("shutil.disk_usage", lambda path: usage)
    with pytest.raises(qr.InputError, match="master_dir"):
        qr.next_token_loss(model, IDS)
    assert not ran


def test_too_little_host_memory_is_refused(monkeypatch):
    monkeypatch.setattr(offloading, "available_host_bytes", lambda: 2**30)
    Offloader().check_room(2**30, on_gpu=True)
    with pytest.raises(qr.InputError, match="2,048 MiB"):
        Offloader().check_room(2**31, on_gpu=True)


def test_a_disk_that_fills_is_named(tmp_path, monkeypatch):
    def full(**options):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(qr.InputError, match=str(tmp_path)):
        qr.next_token_loss(offloaded_model(tmp_path), IDS)


@pytest.mark.parametrize(
    ("model", "options"), [(Net, {}), (hf_model, {"master_dir": "."})], ids=["plain", "unused"]
)
def test_what_cannot_be_done_is_refused(model, options):
    with pytest.raises(qr.InputError):
        qr.checkpoint_blocks(model(), **options)


@pytest.mark.filterwarnings("ignore:BAdam expect")
@pytest.mark.parametrize("name", ["full", "lora", "qlora", "badam", "bnb-nf4"])
def test_every_method_trains_the_same_in_less_memory(start, name, small_tiles, monkeypatch):
    is_baseline, options = name != "bnb-nf4", {"steps": 2, "batch_size": 8, "checkpointing": True}
    ours = measured(start(name, is_baseline, offload_activations=True, **options))
    monkeypatch.undo()
    plain = measured(start(name, is_baseline, **options))
    assert ours["notes"] == plain["notes"]
    ours, plain = ours["metrics"], plain["metrics"]
    assert ours["export_loss"] == pytest.approx(plain["export_loss"], abs=2e-4)
    assert ours["peak_device_bytes"] <= plain["peak_device_bytes"]
