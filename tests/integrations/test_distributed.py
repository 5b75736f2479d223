"""Two gloo ranks on loopback, against one process."""

import pytest
import torch
import torch.distributed as dist
from forked import outcome, ranks, started
from safetensors.torch import load_file
from support import rotating
from user_loops import own_loop, under_trainer

import qrotary_bench as qr


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_users_own_loop_with_unequal_batches():
    for status, log in ranks([(own_loop, "0.pt", 0, False, True)], [(own_loop, "1.pt")]):
        assert status == 0, log
    own_loop("alone.pt")
    first, second, alone = (torch.load(f"{name}.pt") for name in (0, 1, "alone"))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, alone, atol=1e-12, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ((1,), "embed.weight"),
        ((0, True), "advance()"),
        (
            (0, False, False, {"*.up": "bnb-blockwise:block_size=64", "*": "bnb-blockwise"}),
            "backend",
        ),
    ],
)
def test_ranks_that_disagree_all_raise(change, message):
    for status, log in ranks([(own_loop, "0.pt")], [(own_loop, "1.pt", *change)]):
        assert status == 1 and message in log.rpartition("InputError: ")[2], log


def test_under_trainer():
    for arguments in (("pair", 1), ("resumed", 1, "pair/checkpoint-4")):
        for status, log in ranks(*[[(under_trainer, *arguments)]] * 2):
            assert status == 0, log
    assert outcome(started((under_trainer, "alone", 2)))[0] == 0
    pair, resumed, alone = (
        load_file(f"{out}/checkpoint-12/model.safetensors") for out in ("pair", "resumed", "alone")
    )
    torch.testing.assert_close(pair, resumed, atol=0, rtol=0)
    torch.testing.assert_close(pair, alone, atol=1e-5, rtol=0)


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("one_rank")
@pytest.mark.parametrize("wrapper", ["DistributedDataParallel", "FSDP", "fully_shard"])
def test_a_wrapper_that_is_put_on_afterwards_gets_our_advice(wrapper):
    from torch.distributed import fsdp

    wrap = {
        "DistributedDataParallel": torch.nn.parallel.DistributedDataParallel,
        "FSDP": lambda model: fsdp.FullyShardedDataParallel(model, device_id=torch.device("cpu")),
        "fully_shard": fsdp.fully_shard,
    }[wrapper]
    model = rotating()[0]
    with pytest.raises(qr.InputError, match="reduce_gradients"):
        wrap(model)
