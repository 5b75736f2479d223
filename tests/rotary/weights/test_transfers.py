"""What a rotation asks of the device. `tests/cuda` has the same on a real one."""

import contextlib
from unittest import mock

import pytest
import torch
from support import Net, backend_or_skip, rotating, snapshot, train

import qrotary_bench as qr
from qrotary_bench.machine import devices


@pytest.mark.parametrize("name", ["dense", "fp16", "bnb-blockwise", "fp8-rowwise", "int8"])
def test_a_rotation_reads_from_the_device_once(name, monkeypatch):
    backend = backend_or_skip(name, "emulated")
    model, rotation, optimizer = rotating(
        backend=backend, active_blocks=2, interval=9, master="host"
    )
    train(model, optimizer, 1)
    read, strays, original = [], [], torch.Tensor.cpu

    def note(method):
        def noted(*tensors):
            if tensors[-1].untyped_storage().data_ptr() not in read:
                strays.append(method)
            return method(*tensors)

        return noted

    monkeypatch.setattr(
        torch.Tensor, "cpu", lambda t: read.append(t.untyped_storage().data_ptr()) or original(t)
    )
    for owner, method in ((torch.Tensor, "item"), (torch.Tensor, "__bool__"), (torch, "equal")):
        monkeypatch.setattr(owner, method, note(getattr(owner, method)))
    rotation.advance()
    monkeypatch.undo()
    assert len(read) == 1 and not strays


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_change_past_the_first_row_is_kept(dtype):
    model = Net().to(dtype)
    with pytest.warns(UserWarning) if dtype.itemsize == 2 else contextlib.nullcontext():
        rotation = qr.rotate(model, "int8", order="ascending")
    for _ in range(4):
        rotation.advance()
    model.blocks[0].fc.weight.data[-1, -1] += 1
    before = snapshot(model)
    rotation.advance()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("value", "refused"), [(65519.0, False), (65520.0, True)])
def test_fp16_refuses_exactly_what_would_round_to_infinity(value, refused):
    model = Net()
    rotation = qr.rotate(model, "fp16", order="ascending")
    model.blocks[0].fc.weight.data[3, 3] = -value
    assert torch.tensor(value).half().isinf() == refused
    with pytest.raises(qr.InputError, match="65504") if refused else contextlib.nullcontext():
        rotation.advance()


def test_a_download_waits_for_the_weights_and_keeps_their_memory(monkeypatch):
    log = mock.MagicMock()
    log.cuda.current_stream.return_value, log.cuda.Stream.return_value = log.main, log.side
    monkeypatch.setattr(torch, "cuda", log.cuda)
    monkeypatch.setattr(devices, "_COPY_STREAMS", {})
    devices.start_copy_to_host(log.values, log.pinned)
    devices.wait_for_host_copies(torch.device("cuda"))
    assert [call for call in log.method_calls if not call[0].startswith("cuda")] == [
        mock.call.side.wait_stream(log.main),
        mock.call.pinned.copy_(log.values, non_blocking=True),
        mock.call.values.record_stream(log.side),
        mock.call.side.record_event(),
        mock.call.main.wait_stream(log.side),
    ]
    log.cuda.stream.assert_called_once_with(log.side)
