"""`--ranks` against four real gloo ranks."""

import json
import math
import re
import shlex
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from shard_meters import measured, whole_passes
from support import hf_config
from torch.distributed.run import get_args_parser

import qrotary_bench as qr
from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.machine.distributed import Ranks
from qrotary_bench.planning import fitting_rows
from qrotary_bench.training.inputs import prepare, resolve_placement
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.units import format_size

SHAPE = {"model": "base/config.json", "batch_size": 1, "seq_len": 8, "adapter_rank": 0}
CASES = [
    {"backend": "bnb-blockwise"},
    {"backend": "bnb-nf4", "active_blocks": 3, "adapter_rank": 4, "embeddings": "rotate"},
    {"backend": "fp16", "active_blocks": 2, "grad_accum": 2, "compute_dtype": "bf16"},
]


@pytest.fixture(autouse=True)
def _base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 96, "intermediate_size": 250, "num_hidden_layers": 4}
    hf_config(vocab_size=257, **sizes).save_pretrained("base")


def test_each_ranks_master_weights_peak_and_traffic_are_predicted():
    by_case = zip(*measured(4, whole_passes, [{**SHAPE, **c} for c in CASES]), strict=True)
    tables = [pd.DataFrame(figures) for figures in by_case]
    for case, table in zip(CASES, tables, strict=True):
        options = {**SHAPE, **case, "ranks": 4, "device": "cpu"}
        (row,) = qr.estimate(backends=options.pop("backend"), **options).itertuples()
        # The least, because gloo's threads sometimes hold on to a buffer for a moment.
        assert 0.97 < row.peak_device_bytes / table["peak"].min() < 1.07, case
        assert row.sent_bytes_per_step == pytest.approx(table["sent"].mean(), rel=0.03), case
        assert row.all_ranks_disk_bytes == 4 * table["masters"].max()
        assert row.master_bytes == table["masters"].max() <= 0.3 * table["masters"].sum()
    (whole,) = qr.estimate(backends="bnb-blockwise", device="cpu", **SHAPE).itertuples()
    weights = whole.master_bytes / 4
    assert tables[0]["masters"].sum() == whole.master_bytes
    assert tables[0]["packed"].max() <= 0.3 * weights * whole.frozen_bytes_per_param


def test_a_run_is_sharded_within_a_machine_only_if_it_fits_one(tmp_path, monkeypatch):
    inputs = prepare(*resolve_placement(RunSettings(device="cpu", steps=1, **SHAPE)), tmp_path)
    (row,) = qr.estimate(backends="fp16", device="cpu", ranks=2, **SHAPE).itertuples()
    arguments = inputs, [RunSpec.parse("fp16")], tmp_path, Ranks(torch.device("cpu")), 2
    monkeypatch.setattr(fitting_rows, "_upper_bound", lambda *_: math.inf)
    for spare in (-(2**24), 2**24):
        monkeypatch.setattr(
            fitting_rows, "free_bytes", lambda *_, n=spare, **__: row.peak_rss_bytes + n
        )
        assert fitting_rows.fits(*arguments) == (spare > 0)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=row.master_bytes - 1))
    assert not fitting_rows.fits(*arguments)


def test_pick_gives_a_sharded_command_and_counts_every_ranks_host(cli):
    words = "pick --model base/config.json --gpu A40 --backends bnb-nf4 --ranks 4 --seq-len 8"
    status, out, _ = cli(*words.split(), "--baselines", "lora", "--json")
    (row,) = json.loads(out)
    command = shlex.split(row["command"])
    assert status == 0 and command[:3] == ["torchrun", "--nproc-per-node", "4"]
    assert get_args_parser().parse_args([*command[1:], "--master", "disk"]).training_script_args
    assert "--shard" in command and "shard=True" in row["python"]
    assert row["sent_bytes_per_step"] > 0 and "FSDP" in row["baselines"][0]["reason"]
    options = {
        "backends": "bnb-nf4",
        "gpu": "A40",
        "ranks": 4,
        "active_blocks": row["active_blocks"],
    }
    (rank,) = qr.estimate("base/config.json", seq_len=8, **options).itertuples()
    assert row["host_bytes"] == rank.all_ranks_host_bytes > 3.9 * rank.peak_rss_bytes
    tight = qr.estimate(
        "base/config.json", host_memory=f"{2 * int(rank.peak_rss_bytes)}B", **options
    )
    assert not tight["fits"][0]


@pytest.mark.parametrize("device", [{"gpu": "A40"}, {"device": "cpu"}])
def test_a_baseline_is_not_charged_for_our_ranks(device):
    options = {"backends": "fp16", "baselines": "lora", "host_memory": "3GB", **SHAPE, **device}
    (_, alone), (ours, beside) = (qr.estimate(ranks=n, **options).itertuples() for n in (1, 4))
    assert (beside.need_bytes, beside.fits) == (alone.need_bytes, True)
    excess = format_size(ours.all_ranks_host_bytes - 3e9)
    assert not ours.fits and re.search(f"{excess}[^.]*host", ours.detail)


def test_ranks_cannot_share_a_named_gpu():
    with pytest.raises(qr.InputError, match=r"--ranks.*--device"):
        qr.estimate("tiny", ranks=2, device="cuda:1")


def test_the_table_says_that_its_figures_are_for_one_rank(cli):
    words = "estimate --model tiny --backends fp16 --ranks 3 --baselines lora"
    status, out, _ = cli(*words.split())
    assert status == 0 and "rank" in out.splitlines()[0]
    ours, _ = json.loads(cli(*words.split(), "--json")[1])
    assert format_size(ours["sent_bytes_per_step"]) in out
