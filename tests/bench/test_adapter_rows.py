import re
from pathlib import Path

import pytest
import torch
from runs import measured, prepared

import qrotary_bench as qr
from qrotary_bench.bench.scheduling import ignored_option_notes, learning_rates, resolve_specs
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.options import build_settings

ALONE = "dense:adapter_rank=16:active_blocks=0"


@pytest.mark.plots
def test_one_comparison_has_configurations_with_and_without_lora(tmp_path, forked_workers):
    pytest.importorskip("peft")
    options = {"model": "tiny", "seq_len": 16, "device": "cpu", "interval": 1}
    backends = ["int8", "int8:adapter-rank=2", ALONE]
    report = qr.compare(
        **options, backends=backends, baselines="lora", no_reference=True, steps=4,
        eval_sequences=2, timing_runs=1, out=tmp_path,
    )  # fmt: skip
    rows, losses = report.summary.set_index("backend"), report.steps.groupby("backend")["loss"]
    assert set(rows["status"]) == {"ok"} and rows["tokens_per_s"].notna().all()
    assert list(losses.get_group(ALONE)) == pytest.approx(list(losses.get_group("lora")), rel=1e-5)
    assert rows["export_loss"][ALONE] == pytest.approx(rows["export_loss"]["lora"], rel=1e-5)
    assert rows["trained_fraction"][ALONE] == rows["trained_fraction"]["lora"]
    assert rows["export_loss"]["int8"] != rows["export_loss"]["int8:adapter-rank=2"]
    predicted = qr.estimate(**options, backends=backends).set_index("backend")
    for spec in backends:
        peaks = (table["peak_device_bytes"][spec] for table in (predicted, rows))
        assert next(peaks) == pytest.approx(next(peaks), rel=0.05)


@pytest.mark.parametrize(
    ("options", "ours", "loras", "num_notes"),
    [
        ({"lr": 1e-5}, (1e-5,), (1e-4,), 1),
        ({"lr": "1e-6,2e-6"}, (1e-6, 2e-6), (1e-6, 2e-6, 1e-5, 2e-5, 5e-4), 0),
        ({"lr": "1e-5,1e-4"}, (1e-5, 1e-4), (1e-5, 1e-4, 5e-4), 0),
        ({"active_blocks": 0}, (5e-4,), (5e-4,), 0),
        ({"active_blocks": 0, "lr": "1e-3,2e-3"}, (1e-3, 2e-3), (1e-3, 2e-3), 0),
        ({"active_blocks": 0, "lr": 1e-5, "adapter_lr": 2e-3}, (2e-3,), (2e-3,), 2),
        ({"lr": 1e-5, "backends": "dense:active_blocks=0"}, (1e-5,), (1e-5,), 0),
        (
            {"lr": 1e-5, "adapter_rank": None, "backends": "dense:adapter_rank=16"},
            (1e-5,),
            (1e-4,),
            1,
        ),
    ],
    ids=str,
)
def test_lora_gets_our_adapters_learning_rate(tmp_path, options, ours, loras, num_notes):
    options = {"model": "tiny", "adapter_rank": 4, "backends": "dense", **options}
    options.update(baselines="lora", device="cpu", no_reference=True)
    inputs = prepared(tmp_path, **options)
    specs = resolve_specs(inputs.settings, torch.device("cpu"), print)
    assert [learning_rates(spec, inputs) for spec in specs] == [ours, loras]
    given = build_settings(CompareSettings, options)
    notes = [note for spec in specs for note in ignored_option_notes(spec, given, inputs)]
    assert [re.findall(r"--[\w-]+", note) for note in notes] == [["--lr"]] * num_notes


def test_baselines_alone_take_the_lr_and_an_earlier_comparison_keeps_its_own(tmp_path):
    def tried(rules, **options):
        inputs = prepared(tmp_path, model="tiny", baselines="lora", no_reference=True, **options)
        inputs.shared["data"]["rules"] = rules
        specs = resolve_specs(inputs.settings, torch.device("cpu"), print)
        return [learning_rates(spec, inputs) for spec in specs]

    assert tried(3, backends="", adapter_rank=16, lr=2e-6) == [(2e-6,)]
    assert tried(2, backends="int8:adapter_rank=4", lr=2e-6) == [(2e-6,), (5e-4,)]


def test_a_comparison_of_adapters_alone_has_its_page(cli, forked_workers):
    words = "compare --model tiny --seq-len 16 --adapter-rank 2 --active-blocks 0 --steps 2"
    words += " --backends fp16 --eval-sequences 2 --timing-runs 1 --out out"
    assert cli(*words.split())[0] == 0
    page = Path("out/report.md").read_text()
    assert re.search(r"trains LoRA[\w ]* rank 2\b", page) and "--active-blocks 0" in page


def test_under_rotation_with_lora_the_lr_is_only_for_the_blocks(tmp_path):
    backends = ["int8:adapter_rank=4", "int8:adapter_rank=4:active_blocks=0"]
    inputs = prepared(tmp_path, model="tiny", backends=backends, baselines="lora", lr=1e-5)
    specs = resolve_specs(inputs.settings, torch.device("cpu"), print)
    assert [learning_rates(spec, inputs)[0] for spec in specs] == [1e-5, 1e-5, 1e-4, 1e-4]
    note = ignored_option_notes(specs[-1], inputs.settings, inputs)[-1]
    assert "16" in note and "lora:rank=" in note


def test_in_bf16_the_reference_too_is_scored_merged(start):
    run = start("dense", compute_dtype="bf16", adapter_rank=2, steps=1)
    metrics = measured(run)["metrics"]
    assert metrics["export_loss"] != metrics["eval_loss"]


def test_with_no_active_block_badam_still_makes_a_pass(tmp_path):
    settings = prepared(tmp_path, model="tiny", adapter_rank=2, active_blocks=0).settings
    assert (settings.steps, settings.interval) == (20, 5)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("int8:active_blocks=0:adapter_rank=0", "active_blocks=0[^:].*adapter_rank"),
        ("int8:adapter_rank=2:active_blocks=2", "--active-blocks"),
        ("int8:embeddings=rotate", "--embeddings rotate"),
        ("int8:adapter_rank=many", "--adapter-rank.*'many'"),
        ("int8:adapter_rank=2:rank=2", "int8.*'rank'"),
    ],
)
def test_a_configurations_options_are_checked_first(spec, message):
    with pytest.raises(qr.InputError, match=message):
        qr.compare(model="tiny", backends=spec)


def test_the_baselines_follow_alpha_dropout_and_targets(start):
    pytest.importorskip("peft")
    lora = {"adapter_rank": 4, "adapter_alpha": 20, "adapter_targets": ("v_proj", "*.3.mlp")}
    lora.update(active_blocks=0, adapter_dropout=0.2)
    ours, theirs = (measured(start(s, s == "lora", **lora)) for s in ("dense", "lora"))
    losses = [[step["loss"] for step in run["steps"]] for run in (ours, theirs)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5)
    for name in ("export_loss", "trained_fraction", "frozen_bytes_per_param"):
        assert ours["metrics"][name] == pytest.approx(theirs["metrics"][name], abs=1e-5)
    quantized = measured(start("qlora", True, **lora))["metrics"]  # Untargeted layers are too.
    assert quantized["frozen_bytes_per_param"] < 0.6
    assert quantized["trained_fraction"] == ours["metrics"]["trained_fraction"]
