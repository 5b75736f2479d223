import contextlib
import signal
import threading

import pytest
import torch
from support import hf_model, simulate_gpu
from torch._subclasses.fake_tensor import FakeTensorMode

import qrotary_bench as qr
from qrotary_bench.errors import InputError
from qrotary_bench.machine import distributed
from qrotary_bench.machine.devices import Placement, Precision, gpu_unavailable_reason, local_device
from qrotary_bench.planning.gpus import GPUS
from qrotary_bench.planning.settings import EstimateSettings
from qrotary_bench.planning.target import resolve_target


@pytest.mark.parametrize("name", ["fp32", "bf16", "fp16"])
def test_a_precision_computes_in_its_own_dtype(name):
    precision, x = Precision.from_name(name), torch.ones(2, 2)
    with precision.autocast(x.device):
        assert (x @ x).dtype == precision.dtype
    assert torch.finfo(precision.dtype).bits == int(name[2:])


@pytest.mark.parametrize(
    ("gpu", "capability", "name"),
    [
        ("Tesla P100-PCIE-16GB", (6, 0), "fp32"),
        ("Tesla V100-SXM2-16GB", (7, 0), "fp16"),
        ("Tesla T4", (7, 5), "fp16"),
        ("NVIDIA GeForce RTX 2080 Ti", (7, 5), "fp16"),
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), "fp32"),
        ("NVIDIA T1000 8GB", (7, 5), "fp32"),
        ("NVIDIA A100-SXM4-40GB", (8, 0), "bf16"),
    ],
)
def test_the_default_dtype_is_that_of_the_tensor_cores(gpu, capability, name, monkeypatch):
    simulate_gpu(monkeypatch, capability, gpu)
    assert Placement.resolve("CUDA:0", None) == Placement.from_name("cuda:0", name)
    assert Placement.resolve("cuda", "fp32") == Placement.from_name("cuda", "fp32")
    assert Placement.resolve("cpu", None) == Placement.from_name("cpu", "fp32")
    assert (Placement.from_name("cuda", "bf16").warning() is None) == (name == "bf16")


def test_a_run_on_each_gpu_takes_the_dtype_that_was_planned_for_it(monkeypatch):
    planned = [resolve_target(EstimateSettings(gpu=gpu.name))[1].dtype for gpu in GPUS]
    for gpu, dtype in zip(GPUS, planned, strict=True):
        simulate_gpu(monkeypatch, gpu.capability, gpu.name)
        assert Placement.resolve("cuda", None).precision.dtype == dtype
        assert dtype == (torch.bfloat16 if "bf16" in gpu.peak_flops else torch.float16)


def test_under_torchrun_each_rank_takes_its_own_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert distributed.rank_device("cuda:3") == "cuda:3"
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert (distributed.rank_device("cuda"), distributed.rank_device("cpu")) == ("cuda:1", "cpu")
    with pytest.raises(qr.InputError, match=r"torchrun.*--device cuda"):
        distributed.rank_device("cuda:0")


@pytest.mark.parametrize(
    ("rank", "gpus", "current", "device"),
    [(0, 4, 0, "cuda"), (2, 4, 0, "cuda:2"), (2, 1, 0, "cuda:0"), (2, 4, 3, "cuda")],
)
def test_the_library_loads_onto_its_ranks_gpu(rank, gpus, current, device, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    for name, answer in {
        "is_available": 1,
        "device_count": gpus,
        "current_device": current,
    }.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    assert local_device() == torch.device(device)


def test_an_amd_gpus_number_is_not_taken_for_fp8_hardware(monkeypatch):
    answers = {"is_available": True, "get_device_capability": (9, 0), "get_device_name": "MI250"}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *device, answer=answer: answer)
    monkeypatch.setattr(torch.version, "hip", "6.4")
    problem, gpu = gpu_unavailable_reason.__wrapped__, torch.device("cuda")
    assert "MI250" in problem(gpu, (8, 9)) and problem(gpu) is None


@pytest.fixture
def nccl(monkeypatch):
    """Mock NCCL for one of two ranks on a machine with two GPUs, and return the calls made."""
    calls, dist = [], torch.distributed
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(dist, "init_process_group", lambda name, **options: calls.append(name))
    monkeypatch.setattr(dist, "is_initialized", lambda: calls[-1:] == ["nccl"])
    monkeypatch.setattr(dist, "get_rank", lambda: 1)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "destroy_process_group", lambda: calls.append("destroyed"))
    monkeypatch.setattr(
        dist.distributed_c10d, "_abort_process_group", lambda: calls.append("aborted")
    )
    return calls


@pytest.mark.parametrize(("error", "end"), [(None, "destroyed"), (KeyError, "aborted")])
def test_a_rank_that_fails_does_not_wait_for_the_others(error, end, nccl):
    with contextlib.suppress(KeyError), distributed.process_group(torch.device("cuda:1"), 1):
        if error:
            raise error
    assert nccl == [torch.device("cuda:1"), "nccl", end]


def test_an_abort_that_hangs_does_not_hide_the_error(nccl, monkeypatch):
    others = threading.Event()
    monkeypatch.setattr(torch.distributed.distributed_c10d, "_abort_process_group", others.wait)
    monkeypatch.setattr(distributed, "_ABORT_SECONDS", 0)
    monkeypatch.setattr(signal, "alarm", lambda seconds: nccl.append("alarm"))
    with pytest.raises(KeyError), distributed.process_group(torch.device("cuda:1"), 1):
        raise KeyError
    others.set()
    assert nccl[-1] == "alarm"


def test_more_ranks_than_gpus_are_refused(nccl, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(InputError, match=r"\b3\b.*\b2\b.*--nproc-per-node"):
        distributed.init_distributed(torch.device("cuda:0"))


def test_a_rank_that_is_shown_one_gpu_takes_it_unless_all_would_share_it(nccl, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    device = torch.device(distributed.rank_device("cuda"))
    with pytest.raises(InputError, match=r"\b2\b.*\b1\b.*--nproc-per-node"):
        distributed.init_distributed(device)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    assert distributed.init_distributed(device).rank == 1 and nccl == [
        torch.device("cuda:0"),
        "nccl",
    ]


PYPI = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


@pytest.mark.parametrize(
    ("built", "runs", "fails"),
    [
        (PYPI, [(7, 5), (8, 9), (10, 3), (12, 1), (13, 0)], [(6, 1), (7, 0), (11, 0)]),
        ("sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90", [(6, 1), (7, 0)], [(3, 7), (10, 0)]),
        ("sm_86", [(8, 6), (8, 9)], [(8, 0), (9, 0)]),
        ("compute_80", [(8, 0), (12, 0)], [(7, 5)]),
        ("sm_100a compute_90a", [(9, 0), (10, 0)], [(10, 3), (12, 0)]),
        ("compute_100f", [(10, 0), (10, 3)], [(12, 0)]),
        ("gfx90a", [(9, 0)], []),
    ],
)
def test_a_gpu_that_torch_has_no_kernels_for_is_refused(built, runs, fails, monkeypatch):
    for capability in runs:
        simulate_gpu(monkeypatch, capability, built=built)
        assert Placement.resolve("cuda", None).device.type == "cuda"
    for capability in fails:
        simulate_gpu(monkeypatch, capability, built=built)
        with pytest.raises(qr.UnavailableError, match=r"\b{}\.{}\b".format(*capability)) as e:
            Placement.resolve("cuda", None)
        assert ("whl/cu126" in str(e.value)) == (capability in [(6, 1), (7, 0)])


def test_every_entry_point_but_a_plan_refuses_an_unsupported_gpu(cli, monkeypatch):
    hf_model().save_pretrained("base")
    simulate_gpu(monkeypatch, (7, 0), "Tesla V100", PYPI)
    for command in ("train", "compare", "estimate"):
        status, _, err = cli(command, "--model", "tiny", "--device", "cuda")
        assert status and "Tesla V100" in err and "cu126" in err and "Traceback" not in err
    with pytest.raises(qr.UnavailableError, match="cu126"):
        qr.load_rotary("base", "bf16", device="cuda")
    with FakeTensorMode(), torch.device("cuda"):
        model = torch.nn.ParameterList([torch.empty(2, 2)])
    with pytest.raises(qr.UnavailableError, match="cu126"):
        qr.rotate(model, "bf16")
    old, new = (qr.estimate("tiny", backends="fp16", gpu=g, seq_len=8) for g in ("V100 16GB", "T4"))
    assert "12.6" in old["detail"][0] and "12.6" not in new["detail"][0]
