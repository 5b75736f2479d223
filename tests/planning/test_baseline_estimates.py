"""`estimate --baselines`, against steps of the real PEFT and bitsandbytes."""

import json
import sys

import pytest
import torch
from support import hf_model

import qrotary_bench as qr
from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.memory import AllocationLog, StepMeter, worst_case_batches
from qrotary_bench.models.pretrained_weights import PretrainedWeights
from qrotary_bench.training.inputs import resolve_placement
from qrotary_bench.training.optimizers import UpdateSettings
from qrotary_bench.training.run import TrainingRun
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.training.tasks.causal_lm import CausalLm

WIDE = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 3000, "num_hidden_layers": 3}


def real_peak(folder, spec, options):
    settings, placement = resolve_placement(RunSettings(**options))
    update = UpdateSettings(optimizer=settings.optimizer, lr=1e-4)
    task = CausalLm(PretrainedWeights(folder), settings.seq_len, placement.precision)
    run = TrainingRun(task, RunSpec.parse(spec, True), settings, placement, update, 0)
    with AllocationLog(torch.device("cpu")) as log:
        log.tag([*run.method.model.parameters(), *run.method.model.buffers()], "other")
        meter = StepMeter(run.step, log)
        meter.run_steps(
            worst_case_batches(task, settings.batch_size, settings.grad_accum), 2, lambda: None
        )
    return sum(log.peak().values())


@pytest.mark.filterwarnings("ignore:.*fan_in_fan_out")
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"grad_accum": 2, "adapter_rank": 32}),
        ("llama", {"adapter_targets": ("q_proj", "down_proj"), "adapter_dropout": 0.1}),
        ("gpt2", {"checkpointing": True, "optimizer": "adamw-fp8"}),
        ("mixtral", {"compute_dtype": "bf16", "seq_len": 32}),
    ],
)
def test_each_baseline_is_within_five_percent_of_a_real_step(kind, options, tmp_path):
    pytest.importorskip("peft")
    hf_model(kind, **WIDE).save_pretrained(tmp_path)
    options = {"device": "cpu", "seq_len": 64, **options}
    table = qr.estimate(tmp_path / "config.json", backends=[], baselines=True, **options)
    assert list(table["backend"]) == ["full", "lora", "qlora"]
    for row in table.itertuples():
        real = real_peak(tmp_path, row.backend, options)
        assert row.peak_device_bytes == pytest.approx(real, rel=0.05), row.backend


def test_the_flag_may_be_bare_or_a_list_and_needs_no_peft(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    command = ["estimate", "--model", "tiny", "--backends", "bf16", "--embeddings", "packed"]
    bare = json.loads(cli(*command, "--baselines", "--json")[1])
    assert [row["backend"] for row in bare] == ["bf16", "full", "lora", "qlora"]
    assert ["--embeddings" in row["detail"] for row in bare] == [False, True, True, True]
    status, out, err = cli(*command, "--json", "--baselines", "lora:rank=64,badam")
    _, wide = json.loads(out)
    assert status == 0 and "badam" in err
    assert wide["active_weights_bytes"] == 4 * bare[2]["active_weights_bytes"]
    status, _, err = cli(*command, "--baselines", "qlor")
    assert status == 2 and "'qlor'" in err and "'qlora'" in err
