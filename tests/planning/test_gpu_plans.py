"""Planning for a GPU that is not in this machine, and for host memory and disk."""

import json
import re
import warnings

import pytest
import torch
from support import hf_config, hf_model

import qrotary_bench as qr
from qrotary_bench.backends.engines import torch_mm, triton
from qrotary_bench.backends.engines.self_check import SelfChecked
from qrotary_bench.backends.registry import build_backend
from qrotary_bench.planning.advice import suggest_smaller_batches
from qrotary_bench.planning.gpus import find_gpu
from qrotary_bench.planning.scores import Score
from qrotary_bench.planning.settings import PickSettings
from qrotary_bench.units import format_size

# Two blocks of a 7B model: its sizes, and quick to trace.
BLOCKS = {"hidden_size": 4096, "intermediate_size": 11008, "vocab_size": 2000}
BLOCKS.update(num_hidden_layers=2, num_attention_heads=32, num_key_value_heads=32)
BLOCKS["max_position_embeddings"] = 8192
WEIGHTS = 2 * (4 * 4096**2 + 3 * 4096 * 11008)
FEW = {"backends": "bnb-nf4", "baselines": [], "gpu": "T4"}


@pytest.fixture
def model(tmp_path):
    hf_config(**BLOCKS).save_pretrained(tmp_path / "model")
    return tmp_path / "model/config.json"


@pytest.mark.parametrize(
    ("gpu", "engines", "emulated"),
    [
        ("T4", "vendor emulated emulated emulated emulated", "01111"),
        ("3090", "triton triton emulated triton triton", "00111"),
        ("4090", "triton triton triton triton triton", "00011"),
        ("5090", "triton triton triton scaled-mm triton", "00001"),
        ("B200", "triton triton triton scaled-mm scaled-mm", "00000"),
    ],
)
def test_the_gpu_decides_the_engines_and_what_is_emulated(gpu, engines, emulated):
    specs = "bnb-nf4,int8,fp8-rowwise,nvfp4:operands=all,mxfp4:operands=all"
    table = qr.estimate("tiny", backends=specs, gpu=gpu, seq_len=8)
    assert list(table["engine"]) == engines.split()
    assert list(table["detail"].str.contains("emulated")) == [bit == "1" for bit in emulated]


@pytest.mark.parametrize("capability", [(7, 5), (8, 0), (8, 9), (9, 0), (12, 0)])
def test_a_planned_engine_has_the_limits_that_the_real_one_checks(capability, monkeypatch):
    def unavailable_reason(device, needed=(0, 0), *named):
        return "too old" if capability < needed else None

    monkeypatch.setattr(torch_mm, "gpu_unavailable_reason", unavailable_reason)
    monkeypatch.setattr(
        triton, "triton_unavailable_reason", lambda d, needed, named: unavailable_reason(d, needed)
    )
    for spec in ("int8", "int8:outliers=65", "te-fp8", "te-fp8:scaling=block", "gptq-int4"):
        backend = build_backend(spec)
        engines = [e for e in backend.candidates.values() if isinstance(e, SelfChecked)]
        real = [
            engine.unmet_requirement(backend, torch.device("cuda")) is None for engine in engines
        ]
        assert real and [engine.runs_on(backend, capability) for engine in engines] == real, spec


def test_a_named_engine_that_the_gpu_lacks_is_unavailable():
    old, new = (qr.estimate("tiny", backends="int8", engine="triton", gpu=g) for g in ("t4", "l4"))
    assert (old["status"][0], new["engine"][0]) == ("unavailable", "triton")
    assert "7.5" in old["detail"][0]


def test_a_weight_only_formats_workspace_is_one_dequantized_matrix(model):
    table = qr.estimate(
        model, backends="bnb-nf4,nvfp4", gpu="4090", active_blocks=0, adapter_rank=1
    )
    nf4, nvfp4 = table["peak_device_bytes"]
    assert nvfp4 == pytest.approx(nf4, rel=0.001)


def test_without_flash_attention_only_short_rows_keep_all_scores_of_grouped_queries():
    config = hf_config(**{**BLOCKS, "num_key_value_heads": 8})
    options = {"backends": "bnb-nf4", "seq_len": 1024, "batch_size": 8, "checkpointing": True}
    old, new = (qr.estimate(config, gpu=gpu, **options).iloc[0] for gpu in ("T4", "L4"))
    assert old["activations_bytes"] > new["activations_bytes"] + 8 * 4 * 32 * 1024**2
    assert "unfused" in old["detail"] and "unfused" not in new["detail"]
    long = qr.estimate(config, gpu="T4", **{**options, "seq_len": 8192, "batch_size": 1}).iloc[0]
    assert long["peak_device_bytes"] < 1.1 * new["peak_device_bytes"]
    assert "unfused" not in long["detail"]


def test_the_speed_is_a_labelled_bound_from_the_gpus_peak_flops(model):
    options = {"backends": "bf16,int8", "baselines": "full,lora", "gpu": "A100 80GB"}
    options.update(active_blocks=0, adapter_rank=8)
    table, gpu = qr.estimate(model, seq_len=2048, **options), find_gpu("A100 80GB")
    expected = [312e12 / 4, 624e12 / 4, 312e12 / 6, 312e12 / 4]  # Operations for each weight.
    assert list(table["tokens_per_s_bound"] * WEIGHTS) == pytest.approx(expected)
    assert table["detail"].str.contains("bound").all()
    short = qr.estimate(model, seq_len=2, batch_size=1, **options)["tokens_per_s_bound"]
    assert short[0] == pytest.approx(2 * gpu.bandwidth / (2 * 2 * WEIGHTS))  # Read twice.


def test_pick_for_a_t4_reports_every_resource_and_shows_the_baselines(cli, model, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", None)  # This machine's free space does not count.
    monkeypatch.setattr("qrotary_bench.planning.budgets.available_host_bytes", None)
    command = ["pick", "--model", model, "--gpu", "tesla-t4", "--backends", "int8,bnb-nf4"]
    status, out, _ = cli(*command)
    assert status == 0 and "--backends bnb-nf4" in out and re.search(r"int8 .*emulated", out)
    assert out.count("--compute-dtype fp16") == 2 and "qlora" in out
    for line in ("Device.*14.5 GiB.*T4", "Host", "Disk", "Speed.*bound"):
        assert re.search(f"^{line}", out, re.MULTILINE)
    chosen = json.loads(cli(*command, "--json", "--baselines", "qlora")[1])[0]
    assert chosen["host_bytes"] > 4 * WEIGHTS and chosen["baselines"][0]["fits"]


def test_the_master_weights_go_where_there_is_room(model):
    roomy = qr.pick_backend(model, host_memory="64GB", **FEW)
    assert "master" not in roomy.options and roomy.disk_bytes == 0
    tight = qr.pick_backend(model, host_memory=str(roomy.host_bytes - 1), **FEW)
    assert "--master disk" in tight.command and tight.disk_bytes == 4 * WEIGHTS
    assert tight.host_bytes < roomy.host_bytes - 4 * WEIGHTS + 2**29
    budgets = {"host_memory": str(tight.host_bytes), "disk": "1GB", **FEW}
    neither = qr.pick_backend(model, **budgets)
    assert neither.active_blocks == 0 == neither.disk_bytes  # LoRA alone has no master weights.
    with pytest.raises(qr.UnavailableError, match=r"--disk.*\blora\b") as caught:
        qr.pick_backend(model, adapter_rank=0, **{**budgets, "baselines": "lora"})
    embeddings = 2 * 2000 * 4096  # The smallest configuration quantizes these too.
    assert format_size(4 * (WEIGHTS + embeddings) - 10**9) in str(caught.value)


def test_on_a_cpu_master_weights_without_room_on_disk_count_in_the_budget():
    options = {"backends": "bnb-nf4", "baselines": [], "device": "cpu", "active_blocks": 1}
    usual, tight = (
        qr.pick_backend("tiny", "8GiB", disk=disk, **options) for disk in ("1GB", "1kb")
    )
    assert tight.options["master"] == "host" and tight.need_bytes > usual.need_bytes
    assert qr.pick_backend("tiny", "8GiB", host_memory="4GiB", **options).budget_bytes == 2**32


@pytest.mark.parametrize(
    ("tokens", "changes"),
    [
        (5000, ["--batch-size 4 --grad-accum 6", "--seq-len 416"]),
        (900, ["--seq-len 75", "--batch-size 1 --grad-accum 24 --seq-len 900"]),
        (100, ["--batch-size 1 --grad-accum 24 --seq-len 100"]),
        (10, []),
    ],
)
def test_the_smallest_changes_that_fit_are_suggested(tokens, changes):
    settings = PickSettings(batch_size=12, grad_accum=2, seq_len=1000)
    suggested = suggest_smaller_batches(settings, lambda s: s.batch_size * s.seq_len / tokens)
    assert suggested == changes


def test_each_change_that_is_suggested_fits_and_a_smaller_one_does_not(cli, model):
    command = ["pick", "--model", model, "--gpu", "T4", "--backends", "bnb-nf4", "--memory", "6g"]
    command += ["--batch-size", 32, "--seq-len", 1024, "--active-blocks", 0, "--baselines", "none"]
    command += ["--adapter-rank", 4, "--embeddings", "dense", "--checkpointing"]
    status, _, err = cli(*command)
    changes = re.findall(r"--batch-size \d+ --grad-accum \d+|--seq-len \d+", err)
    assert status == 1 and len(changes) == 2 and re.search("T4.*--memory", err)
    for change in changes:
        flag, value, *_ = words = change.split()
        assert cli(*command, *words)[0] == 0
        assert cli(*command, *words, flag, 2 * int(value))[0] == 1


def test_the_suggested_gpu_is_sized_with_its_own_attention_kernel():
    config = hf_config(**{**BLOCKS, "num_key_value_heads": 8})
    options = {**FEW, "active_blocks": 1, "batch_size": 32, "seq_len": 1024}
    with pytest.raises(qr.UnavailableError, match=r"11.6 GiB.*RTX 3060.*unfused"):
        qr.pick_backend(config, **options)
    assert "bf16" in qr.pick_backend(config, **{**options, "gpu": "3060 12GB"}).command


def test_a_baseline_is_not_slowed_by_the_checkpointing_that_only_we_need(model):
    options = {"backends": "dense", "baselines": "qlora", "gpu": 4090, "compute_dtype": "fp32"}
    options.update(active_blocks=2, embeddings="dense", batch_size=2, seq_len=2048)
    free = qr.pick_backend(model, **options)
    tight = qr.pick_backend(model, free.need_bytes - 1, **options)
    (qlora,) = tight.baselines.itertuples()
    assert tight.checkpointing and qlora.fits and not qlora.checkpointing
    assert "checkpointing" not in qlora.reason and "--" not in qlora.reason
    assert "--compute-dtype fp32" in tight.command


def test_a_baseline_names_the_options_that_it_does_not_support():
    options = {**FEW, "baselines": "qlora", "embeddings": "packed"}
    (qlora,) = qr.pick_backend("tiny", **options).baselines.itertuples()
    assert qlora.fits and re.findall(r"--[\w-]+", qlora.reason) == ["--embeddings"]


def test_lora_baselines_keep_experts_in_float32_and_say_so():
    config = hf_config("mixtral", **{**BLOCKS, "num_local_experts": 8, "num_experts_per_tok": 2})
    table = qr.estimate(config, backends=[], baselines=True, gpu="H200")
    assert list(table["detail"].str.contains("experts.*float32")) == [False, True, True]
    assert table["dense_weights_bytes"][2] > 2 * 8 * 3 * 4096 * 11008 * 4


def test_lora_on_nf4_comes_before_a_rotation_on_a_less_accurate_format(monkeypatch):
    scores = {"bnb-nf4": Score(0.09, "", None), "mxfp4": Score(0.11, "", None)}
    monkeypatch.setattr("qrotary_bench.planning.pick.probe_layer", lambda b, *rest: scores[b.name])

    def fits(self, candidate):
        return candidate.spec.label == "mxfp4" or not candidate.settings.mode.rotates

    monkeypatch.setattr("qrotary_bench.planning.pick.Search._fits", fits)
    choice = qr.pick_backend("tiny", "8GiB", backends=list(scores), baselines=[], device="cpu")
    assert (choice.backend, choice.active_blocks) == ("bnb-nf4", 0)


@pytest.mark.parametrize(
    ("words", "pattern"),
    [
        ("--gpu 4095", "4095.*RTX 4090"),
        ("--gpu T4 --compute-dtype bf16", "T4.*bf16.*--compute-dtype"),
        ("--gpu T4 --device cpu", "--gpu.*--device"),
        ("--gpu T4 --host-memory 32", "32.*unit"),
        ("--device cuda:7", "cuda:7.*--gpu.*--memory"),
    ],
)
def test_bad_flags_are_refused(cli, words, pattern):
    status, _, err = cli("pick", "--model", "tiny", *words.split())
    assert status == 2 and re.search(pattern, err, re.DOTALL)


def test_a_budget_beyond_the_gpus_memory_is_lowered_with_a_note(cli):
    words = "pick --model tiny --backends bf16 --baselines lora --gpu 4090 --memory 24GiB"
    _, out, err = cli(*words.split())
    assert "23.5 GiB" in out and "23.5 GiB" in err and "--memory" in err


def test_a_gpu_is_filled_to_the_brim_only_if_nothing_else_fits(model):
    options = {"baselines": [], "device": "cuda:7", "active_blocks": 1, "seq_len": 8}
    options.update(checkpointing=False, embeddings="dense")
    need = qr.pick_backend(model, "80GiB", backends="bf16", **options).need_bytes
    for share, backends, expected in [
        (0.9, "bf16,bnb-nf4", "bf16"),
        (0.98, "bf16,bnb-nf4", "bnb-nf4"),
        (0.98, "bf16", "bf16"),
    ]:
        choice = qr.pick_backend(model, round(need / share), backends=backends, **options)
        assert choice.backend == expected
        assert any("98%" in note for note in choice.notes) == (expected == "bnb-nf4")


@pytest.mark.parametrize(("dtype", "expected"), [("bfloat16", "bf16"), ("float16", "fp16")])
def test_a_format_that_holds_the_checkpoint_exactly_is_preferred(dtype, expected):
    options = {"backends": "fp16,bf16", "baselines": [], "device": "cpu", "seq_len": 8}
    config = hf_config(dtype=dtype)
    assert qr.pick_backend(config, "64GiB", **options).backend == expected
    assert config.dtype == getattr(torch, dtype)


def test_the_answer_comes_first_and_is_trains_default_among_the_8_bit_formats(cli):
    backends = "gptq-int8,torchao-int8,int8,bnb-blockwise,bnb-nf4"
    _, out, _ = cli("pick", "--model", "tiny", "--gpu", "4090", "--backends", backends)
    assert out.startswith("Use bnb-blockwise") and "--backends bnb-blockwise,bnb-nf4 " in out
    assert out.index("qrotary-bench compare") < out.index("qrotary-bench train") < out.index("gptq")
    assert re.findall(r"(?m)^([\w-]+)  ", out)[1:3] == ["bnb-blockwise", "gptq-int8"]


@pytest.mark.parametrize("backend", ["gptq-int8", "msamp-fp8"])
def test_the_printed_python_trains_as_train_does_and_does_not_warn(tmp_path, cli, backend):
    hf_model().save_pretrained(tmp_path / "model")
    options = {"backends": backend, "baselines": [], "device": "cpu", "seq_len": 8}
    choice, scope = qr.pick_backend("model", "64GiB", checkpointing=True, **options), {}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        exec(choice.python, scope)
        qr.next_token_loss(scope["model"], torch.arange(8)[None]).backward()
        scope["optimizer"].step()
    assert cli(*choice.train_command.split()[1:], "--steps", 1, "--out", "out")[0] == 0
    settings = json.loads((tmp_path / "out/run.json").read_text())["settings"]
    lrs = [group["lr"] for group in scope["optimizer"].param_groups]
    assert lrs == pytest.approx([*settings["lr"], settings["adapter_lr"]])
