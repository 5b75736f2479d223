"""The scripts that need a GPU, or stand in for one, run here at a small size."""

import json
import math
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import backend_or_skip

import qrotary_bench as qr
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.cli.common import settings_from_flags
from qrotary_bench.cli.main import cli as group
from qrotary_bench.machine.environment import describe_hardware

pytest.importorskip("triton", "3.6")

HERE = Path(__file__).parent


def run_part(part, out):
    command = [sys.executable, HERE / "cuda_parts.py", "--toy", "--part", part, "--out", out]
    alone = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    ended = subprocess.run(command, env=alone, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


@pytest.fixture
def compare_part(cli, forked_workers, monkeypatch, tmp_path):
    """Return a function that runs a part's toy comparison from here, and returns its summary."""
    backend_or_skip("fp8-rowwise", "triton")
    monkeypatch.chdir(HERE.parents[1])

    def run(part):
        ((_, _, *words),) = runpy.run_path(HERE / "cuda_parts.py")["commands"](
            part, True, tmp_path, []
        )
        status, out, err = cli(*words)
        assert status == 0, out + err
        return pd.read_csv(tmp_path / part / "summary.csv")

    return run


def test_the_tests_part(tmp_path):
    assert "6 passed, 1 skipped" in run_part("tests", tmp_path)


def test_the_matrix_part(tmp_path):
    run_part("matrix", tmp_path)
    table = pd.read_csv(tmp_path / "matrix/matrix.csv").dropna(subset="tokens")
    assert {"fp8-rowwise", "torchao's own Linear, rowwise"} <= set(table["backend"])
    times = ["seconds", "dense_seconds", "queued_seconds", "dense_queued_seconds"]
    assert (table[times] > 0).all(axis=None)
    page = (tmp_path / "matrix/matrix.md").read_text()
    assert "back to back" in page and "interpreter" in page


def test_the_comparison_part_holds_one_format_under_two_engines(compare_part):
    summary = compare_part("comparison")
    assert list(summary["engine"]) == ["emulated", "triton"]
    assert summary["export_loss"][0] == pytest.approx(summary["export_loss"][1], rel=1e-6)
    assert "interpreter" in summary["detail"][1]


def test_the_compiled_part(compare_part):
    (row,) = compare_part("compiled").itertuples()
    assert row.compile_seconds > 0 and row.tokens_per_s > 0 and row.export_loss < row.initial_loss


def test_the_part_on_unequal_rows_pads_none(compare_part, tmp_path):
    summary = compare_part("unequal")
    assert list(summary["status"]) == ["ok"] * 2 and list(summary["padding_share"]) == [0, 0]
    assert pd.read_csv(tmp_path / "unequal/steps.csv")["tokens"].max() < 2 * 16


def test_the_part_beside_torchao_trains_the_same_weights(compare_part):
    summary = compare_part("float8")
    assert list(summary["trained_fraction"]) == [1, 1]
    assert summary["export_loss"][0] == pytest.approx(summary["export_loss"][1], rel=1e-3)


@pytest.mark.parametrize("part", ["comparison", "compiled", "unequal", "float8"])
def test_the_full_size_commands_parse(part, tmp_path):
    ((_, _, name, *words),) = runpy.run_path(HERE / "cuda_parts.py")["commands"](
        part, False, tmp_path, []
    )
    options = group.commands[name].make_context(name, list(map(str, words))).params
    del options["as_json"], options["quiet"]
    settings = settings_from_flags(CompareSettings, options)
    assert (HERE.parents[1] / settings.model).exists() and bool(settings.compile) == (
        part != "comparison"
    )


def test_a_part_that_fails_does_not_stop_the_others(tmp_path, monkeypatch):
    ran = []
    monkeypatch.setattr(subprocess, "call", lambda words, **options: ran.append(words) or 1)
    monkeypatch.setattr(sys, "argv", ["cuda_parts.py", "--toy", "--out", str(tmp_path)])
    message = runpy.run_path(HERE / "cuda_parts.py")["main"]()
    assert (
        message.endswith(": tests, matrix, comparison, compiled, unequal, float8") and len(ran) == 7
    )


def test_a_gpus_matrix_is_held_to_its_targets_back_to_back(tmp_path):
    case = {"engine": "triton", "shape": "4096 x 4096", "dtype": "bf16", "caveat": None}
    case.update(seconds=9, dense_seconds=1, dense_queued_seconds=1)
    case["hardware"] = {**describe_hardware(torch.device("cpu")), "gpu": "H100"}
    both = {"operation": "both", "tokens": 8192, "queued_seconds": 0.8}
    rows = [{"backend": "fp8-rowwise", **both}, {"backend": "int8", **both}]
    rows.append({"backend": "int8", "operation": "freeze"})
    source = tmp_path / "matrix.json"
    source.write_text(json.dumps({"benchmarks": [{"extra_info": case | row} for row in rows]}))
    page = runpy.run_path(HERE / "summarize.py")["summarize"](source, tmp_path)
    assert [line.split("|")[-2].strip() for line in page.splitlines()[-2:]] == ["MISSED", "met"]


@pytest.mark.parametrize("name", ["msamp-fp8", "fp8-rowwise", "int8"])
def test_a_frozen_forward_stays_within_its_ops_and_bytes(name, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # The script sets it, and this undoes that.
    script = runpy.run_path(str(HERE / "operations.py"))
    ops, _, moved = script["counted"](script["forward"], backend_or_skip(name, "triton"))
    most_ops, most_mb, _ = script["TARGETS"][name]
    assert 3 <= ops <= most_ops and 100 <= moved / 1e6 <= most_mb


def test_a_quantized_embedding_and_head_stay_within_their_ops_and_bytes(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    script, backend = runpy.run_path(str(HERE / "operations.py")), backend_or_skip("int8", "triton")
    ops, _, moved = script["counted"](script["look_up"], backend)
    assert ops <= 30 and 4096 * 4096 * 5 <= moved <= 1e9  # Its bytes in, and its fp32 values out.
    assert 8 * 4 * 2 <= script["counted"](script["loss"], backend)[0] <= 400


def test_a_compiled_block_with_adapters_stays_within_its_kernels_and_bytes(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.syspath_prepend(HERE)
    backend_or_skip("fp8-rowwise", "triton")
    script = runpy.run_path(str(HERE / "compiled_block.py"))
    options, (most_kernels, most_gb) = script["CASES"]["fp8-rowwise, with LoRA"]
    counts = script["counted"](**options)
    assert 40 < counts.kernels <= most_kernels and 4 < counts.bytes / 1e9 <= most_gb
    assert (counts.graphs, counts.fp8_matmuls, counts.bf16_matmuls) == (1, 14, 0)


def test_all_amax_histories_update_in_a_few_ops(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    script = runpy.run_path(str(HERE / "operations.py"))
    backend = backend_or_skip("te-fp8:scaling=delayed", "triton")
    assert 10 <= script["counted"](script["amax_update"], backend)[0] <= 80


def test_a_stored_report_keeps_its_table_its_command_and_only_the_plots_named(tmp_path):
    qr.load_report(HERE.parent / "reports/format-1").save(tmp_path / "whole")
    kept = tmp_path / "kept"
    runpy.run_path(HERE / "keep_report.py")["keep"](tmp_path / "whole", kept, "memory")
    assert {path.name for path in kept.rglob("*.*")} == {"summary.csv", "report.md", "memory.svg"}
    page = (kept / "report.md").read_text()
    assert page.count("](plots/") == 1 and "| dense |" in page and "qrotary-bench compare" in page


def test_the_check_of_two_commits_sees_one_bit_and_no_time():
    differences = runpy.run_path(HERE / "same_results.py")["differences"]
    old = {"run": {"steps": [{"loss": 1.0, "seconds": 2.0}], "kl": 0.0}}
    new = {"run": {"steps": [{"loss": math.nextafter(1, 2), "seconds": 3.0}]}}
    assert differences(old, new) == [
        "/run/steps/0/loss: 1.0, then 1.0000000000000002",
        "/run/kl: 0.0, then 'absent'",
    ]
