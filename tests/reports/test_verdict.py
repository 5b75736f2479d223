"""What the verdict says of made-up runs, and of real ones."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

import qrotary_bench as qr
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.planning.scores import scores_from_report
from qrotary_bench.reports import commands
from qrotary_bench.reports.report import summary_rows
from qrotary_bench.reports.results_folder import ResultsFolder, default_folder
from qrotary_bench.reports.verdict import choose
from qrotary_bench.training.settings import ADAPTER_RANK, CLIP

RECORDED = Path(__file__).with_name("recorded")
DENSE = {"label": "dense", "error": 0}


@pytest.mark.parametrize(
    ("other", "outcome", "verdict"),
    [
        ({"loss": 2.001, "memory": 50}, "equivalent", "Use b: .*50% less.*\n.* ties"),
        ({"loss": 2.02, "memory": 50, "noise": 0}, "equivalent", "Use b: .*dense"),
        ({"loss": 2.1, "memory": 50}, "worse", "(?s)Use dense: .*100 MiB.*, b .*88.4% to 91.6%"),
        ({"loss": 2.0, "memory": 50, "noise": 0.2}, "undecided", "Undecided: b .*50% less"),
        ({"loss": 1.8, "memory": 150, "speed": 500}, "better", "Use b: .*\n.*0.46 to 0.54 times"),
        ({"loss": 3.0, "memory": 50}, "worse", "(?s)Use dense: (?!.*, b )"),
        ({"status": "oom"}, "", "(?!Use).*dense.*3.000 to 2.000"),
    ],
)
def test_the_verdict_follows_the_numbers(results, other, outcome, verdict):
    report = qr.load_report(results("a", DENSE, {"label": "b", **other}))
    assert report.summary["loss_outcome"].fillna("")[1] == outcome
    assert re.match(verdict, report.verdict)


def test_the_tolerance_is_a_share_of_the_gain(results, cli):
    folder = results("a", DENSE, {"label": "b", "loss": 2.1})
    for tolerance, outcome in ((0.1, "worse"), (0.15, "equivalent")):
        assert cli("report", folder, "--tolerance", tolerance)[0] == 0
        assert pd.read_csv(folder / "summary.csv")["loss_outcome"][1] == outcome
    status, _, err = cli("report", folder, "--tolerance", 5)
    assert status == 2 and "--tolerance" in err and "5.0" in err
    (folder / "tolerance.json").write_text("much")
    with pytest.raises(qr.InputError, match=r"tolerance\.json"):
        qr.load_report(folder)


def test_more_rows_widen_each_interval(results):
    rows = [{"label": name, "noise": 0} for name in ("dense", *"bcdef")]
    rows[0]["noise"] = 0.01
    few, many = (qr.load_report(results(str(n), *rows[:n])).summary.iloc[1] for n in (2, 6))
    spreads = [row["loss_delta_high"] - row["loss_delta"] for row in (few, many)]
    assert spreads[1] > spreads[0] > 0


@pytest.mark.parametrize(
    ("losses", "pretrained", "verdict"),
    [
        ((9, 8), True, "(?!.*--steps).*--lr"),
        ((2, 1), False, "(?!.*--lr).*random"),
        ((2.999, 3.0), True, "dense .*--steps"),
    ],
)
def test_no_row_is_recommended_for_a_loss_that_means_nothing(results, losses, pretrained, verdict):
    model = {"model": {**results.template["model"], "pretrained": pretrained}}
    other = {"label": "b", "loss": losses[1], "memory": 50, "error": 0.2, **model}
    report = qr.load_report(results("a", {**DENSE, "loss": losses[0], **model}, other))
    assert re.match(verdict, report.verdict) and "Use " not in report.verdict
    assert "b (0.2, 50" in report.verdict


def test_with_no_noise_floor_one_seed_has_no_interval_and_the_verdict_asks_for_seeds(results):
    report = qr.load_report(results("a", {**DENSE, "twin": None}, {"label": "b", "memory": 50}))
    row = report.summary.iloc[1]
    assert pd.isna(row["loss_delta_low"]) and row["loss_outcome"] == "undecided"
    assert " 2 more" in report.verdict and "--seeds 0,1,2" in report.verdict


def test_an_undecided_row_comes_with_the_command_that_would_decide_it(results):
    folder = results("my results", DENSE, {"label": "fp16", "memory": 50, "noise": 0.05})
    text, command = qr.load_report(folder).verdict.split("qrotary-bench compare")
    words, more = shlex.split(command), int(re.search(r"(\d+) more seed", text)[1])
    assert words[words.index("--seeds") + 1].split(",") == [str(n) for n in range(1 + more)]
    assert words[words.index("--out") + 1] == str(folder)


def test_a_printed_command_leaves_out_only_real_defaults():
    assert all(getattr(CompareSettings, name) == value for name, value in commands._DEFAULTS)
    assert commands._TRAIN_DEFAULTS[len(commands._DEFAULTS) :] == [
        ("adapter_rank", ADAPTER_RANK),
        ("clip", CLIP),
    ]


def test_an_emulated_time_is_marked_and_decides_nothing(results):
    fast = {"label": "fast", "memory": 50, "speed": 9000, "engine": "emulated"}
    for number, (error, winner) in enumerate([(0.3, "slow"), (0.01, "fast")]):
        slow = {"label": "slow", "memory": 50, "speed": 100, "error": 0.1}
        verdict = qr.load_report(
            results(str(number), DENSE, {**fast, "error": error}, slow)
        ).verdict
        assert verdict.startswith(f"Use {winner}")
    assert "emulated" in verdict and " times " not in verdict


@pytest.mark.parametrize(("masters", "winner"), [(10, "b"), (120, "lora")])
def test_master_weights_off_the_device_are_weighed(results, masters, winner):
    ours = {"label": "b", "memory": 45, "more": {"master_bytes": masters * 2**20}}
    results.template["settings"]["master"] = "disk"
    lora = {"label": "lora", "memory": 50, "baseline": True}
    verdict = qr.load_report(results("a", DENSE, ours, lora)).verdict
    assert verdict.startswith(f"Use {winner}")
    assert ("120 MiB of disk" in verdict) == (winner == "lora")


def test_the_headline_says_when_master_weights_decided(results):
    results.template["settings"]["master"] = "disk"
    masters = {"more": {"master_bytes": 200 * 2**20}}
    lora = {"label": "lora", "memory": 105, "baseline": True}
    cases = {
        "(?s)Use dense: [^.]*master.*b needs 20% less": (
            DENSE,
            {"label": "b", "memory": 80, **masters},
        ),
        "Use lora: .*dense.*master": ({**DENSE, **masters}, lora),
        "Use dense: (?![^.]*master)": (DENSE, {"label": "b", "memory": 99.5, "error": 1}),
    }
    for number, (verdict, rows) in enumerate(cases.items()):
        assert re.match(verdict, qr.load_report(results(str(number), *rows)).verdict)


def test_an_emulated_time_that_set_the_steps_decides_no_loss(results):
    results.template["settings"]["time_budget"] = 60
    slowed = {"label": "slowed", "loss": 2.5, "memory": 50, "engine": "emulated"}
    report = qr.load_report(results("a", DENSE, slowed))
    assert report.summary["loss_outcome"][1] == "undecided"
    assert "dense" in report.verdict and "slowed" not in report.verdict
    assert any("slowed" in caveat and "--time-budget" in caveat for caveat in report.caveats)


def test_exporting_exact_weights_does_not_pass_for_learning(results):
    quantized = {"loss": 2.7, "more": {"eval_loss": 3.0}}
    rows = {"label": "a", **quantized}, {"label": "b", "memory": 50, **quantized}
    verdict = qr.load_report(results("a", *rows)).verdict
    assert "--lr" in verdict and "--steps" not in verdict and "Use " not in verdict
    qlora = {"label": "qlora", "loss": 1.5, "baseline": True, "more": {"initial_loss": 9.0}}
    kept = qr.load_report(results("b", DENSE, qlora)).summary["gain_kept"]
    assert list(kept) == pytest.approx([1, 1.5])  # Both from the unquantized model's loss of 3.


def test_gain_kept_is_the_fall_in_loss_over_the_references(results):
    row = qr.load_report(results("a", DENSE, {"label": "b", "loss": 2.25})).summary.iloc[1]
    assert row["gain_kept"] == pytest.approx(0.75)
    ends = [row["gain_kept_low"], row["gain_kept_high"]]
    assert ends == pytest.approx([1 - row["loss_delta_high"], 1 - row["loss_delta_low"]], abs=2e-3)
    unclear = qr.load_report(results("b", {**DENSE, "loss": 2.999}, {"label": "b"})).summary
    assert unclear["gain_kept"].isna().all() and unclear["detail"].str.contains("gain_kept").all()


def test_the_fallback_is_the_nearest_that_saves_real_memory(results):
    def fallback(name, **fields):
        sizes = {"sliver": (97, 0.001), "near": (70, 0.08), "far": (68, 0.3), "least": (40, 0.7)}
        rows = [
            {"label": label, "memory": memory, "error": error, "loss": 2 + error / 2, **fields}
            for label, (memory, error) in sizes.items()
        ]
        rows[0]["noise"] = 0.3
        report = qr.load_report(results(name, DENSE, *rows))
        return choose(summary_rows(report)).fallback.label, report.verdict

    label, verdict = fallback("undecided", noise=0.3)
    assert label == "near" and verdict.startswith("Undecided: near") and "Use " not in verdict
    assert "--backend near" in verdict
    assert fallback("worse", noise=0.001)[0] == "near"


def test_where_seeds_would_not_decide_the_advice_is_a_longer_run_and_no_seeds(results):
    report = qr.load_report(results("a", DENSE, {"label": "b", "memory": 50, "noise": 0.3}))
    words = shlex.split(report.verdict.splitlines()[-1])
    assert int(words[words.index("--steps") + 1]) == 4 * results.template["settings"]["steps"]
    assert words[words.index("--seeds") + 1] == "0" and "--interval" not in words


@pytest.mark.parametrize("options", ["", "--interval 3 --lr 1e-3 --clip 0 --embeddings packed"])
def test_the_verdicts_train_command_takes_the_very_steps_that_were_compared(
    cli, options, forked_workers
):
    shared = ["--model", "tiny", "--backends", "int8:adapter_rank=4", "--no-reference"]
    assert cli("compare", *shared, "--timing-runs", 1, "--out", "a", *options.split())[0] == 0
    (row,) = summary_rows(report := qr.load_report("a"))
    command = shlex.split(commands.train_command(row))[1:]
    assert ("--interval" in command) == bool(options) and "--steps" not in command
    assert cli(*command, "--steps", len(report.steps), "--samples", 0, "--out", "b")[0] == 0
    assert list(pd.read_csv("b/steps.csv")["loss"]) == pytest.approx(list(report.steps["loss"]))


def test_the_command_recalls_another_interpreter(results):
    other = {"label": "fp16", "noise": 0.05, "own_interpreter": True}
    assert "--python" in qr.load_report(results("a", DENSE, other)).verdict
    decided = qr.load_report(results("b", DENSE, {**other, "noise": 0.01, "memory": 50})).verdict
    assert decided.startswith("Use fp16") and "--python" in decided


def test_with_no_noise_floor_a_loss_within_the_sequences_scatter_is_no_regression(results, cli):
    old = results("old", {**DENSE, "twin": None})
    for loss, status in ((2.003, 0), (2.1, 1)):
        new = results(str(loss), {**DENSE, "twin": None, "loss": loss, "noise": 0.05})
        assert cli("report", new, "--against", old)[0] == status


@pytest.mark.parametrize("pretrained", [True, False])
def test_pick_ranks_by_kl_where_losses_say_nothing(results, pretrained):
    results.template["model"]["pretrained"] = pretrained
    near = {"label": "near", "loss": 2.3, "more": {"kl": 0.001}}
    scores, _ = scores_from_report(
        str(results("a", DENSE, near, {"label": "far", "more": {"kl": 0.1}}))
    )
    losses = {spec.label: score.loss for spec, score in scores.items()}
    assert (losses["far"] < losses["near"]) == pretrained


def test_the_default_folder_follows_the_first_seed_and_a_sweep_keeps_its_own(results):
    def shared(*seeds):
        settings = {**results.template["settings"], "seeds": list(seeds)}
        return {"settings": settings, **{key: results.template[key] for key in ("model", "data")}}

    assert default_folder(shared(0)) == default_folder(shared(0, 1)) != default_folder(shared(1))
    results.template["settings"]["lr"] = [1e-4, 1e-3]
    folder = results("a", DENSE)
    assert ResultsFolder(folder, shared(0, 1)).records
    with pytest.raises(qr.InputError, match=r"--seeds.* 0"):
        ResultsFolder(folder, shared(1, 2))


def test_a_sliver_of_memory_does_not_outweigh_a_much_lower_kl():
    rows = {row.label: row for row in summary_rows(qr.load_report(RECORDED / "gsm8k"))}
    smaller, nearer = rows["msamp-fp8"], rows["bnb-blockwise"]
    assert smaller.peak_bytes < nearer.peak_bytes and smaller.metric("kl") > nearer.metric("kl")
    assert choose([rows["lora:lr=5e-4"], smaller, nearer]).fallback is nearer


def test_an_interrupted_seed_leaves_the_finished_ones_their_verdict(results):
    rows = [DENSE, {"label": "b", "memory": 50}]
    stopped = [{**row, "seed": 1, "status": "interrupted"} for row in rows]
    report = qr.load_report(results("a", *rows, *stopped))
    assert report.verdict.startswith("Use b") and list(report.summary["seeds"]) == [1, 1]
    assert any("interrupted" in caveat for caveat in report.caveats)


def test_speeds_under_two_matmul_libraries_are_not_compared(results):
    report = qr.load_report(results("a", DENSE, {"label": "b", "onednn": True, "speed": 2000}))
    assert pd.isna(report.summary["speed_ratio"][1]) and " times " not in report.verdict


@pytest.mark.parametrize(("blocks", "has_lr"), [(1, True), (0, False)])
def test_the_train_command_keeps_the_length_of_text_and_any_rate_that_counts(
    results, blocks, has_lr
):
    options = {"lr": [1e-3], "adapter_lr": 1e-3, "adapter_rank": 4, "text_column": "content"}
    results.template["settings"].update(options, active_blocks=blocks)
    results.template["data"].update(text_len=32, longest=32, columns=["content"], source="a.csv")
    verdict = qr.load_report(results("a", DENSE, {"label": "b", "memory": 50, "lr": 1e-3})).verdict
    assert ("--lr 0.001" in verdict) == has_lr and "--seq-len 32" in verdict


def test_caveats_say_what_intervals_cover(results):
    quiet = " ".join(qr.load_report(results("a", DENSE)).caveats)
    assert "noise-floor" in quiet and "toy" in quiet and "noisy" not in quiet
    rows = ({**DENSE, "seed": seed, "probe_seconds": [1.0 + seed / 3]} for seed in range(3))
    noisy = " ".join(qr.load_report(results("b", *rows)).caveats)
    assert "3 seeds" in noisy and "noisy" in noisy
