import pytest
import torch

import qrotary_bench as qr
from qrotary_bench.machine.devices import Placement
from qrotary_bench.machine.precision import Precision
from qrotary_bench.machine.ranks import own_device


@pytest.mark.parametrize("name", ["fp32", "bf16", "fp16"])
def test_a_precision_computes_in_its_own_dtype(name):
    precision, x = Precision.named(name), torch.ones(2, 2)
    with precision.autocast(x.device):
        assert (x @ x).dtype == precision.dtype
    assert torch.finfo(precision.dtype).bits == int(name[2:])


@pytest.mark.parametrize(("capability", "name"), [((7, 5), "fp32"), ((8, 0), "bf16")])
def test_bf16_is_the_default_only_where_it_is_native(capability, name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert Placement.resolve("CUDA:0", None) == Placement.named("cuda:0", name)
    assert Placement.resolve("cpu", None) == Placement.named("cpu", "fp32")


def test_under_torchrun_each_rank_takes_its_own_gpu(monkeypatch):
    assert own_device("cuda:3") == "cuda:3"
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert (own_device("cuda"), own_device("cpu")) == ("cuda:1", "cpu")
    with pytest.raises(qr.InputError, match="its own GPU"):
        own_device("cuda:0")
