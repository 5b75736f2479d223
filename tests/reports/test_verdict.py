"""What the verdict says of made-up runs, and of real ones."""

import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

import qrotary_bench as qr
from qrotary_bench.bench.settings import CompareSettings
from qrotary_bench.planning.scores import from_report
from qrotary_bench.reports import tables
from qrotary_bench.reports.records import ResultsFolder, default_folder

RECORDED = Path(__file__).with_name("recorded")
DENSE = {"label": "dense", "bend": 0}


@pytest.mark.parametrize(
    ("other", "outcome", "verdict"),
    [
        ({"loss": 2.001, "memory": 50}, "equivalent", "Use b: .*50% less memory and ties on speed"),
        ({"loss": 2.02, "memory": 50, "noise": 0}, "equivalent", "Use b: it learns as well"),
        ({"loss": 2.1, "memory": 50}, "worse", "Use dense: .*If 100 MiB do not fit, b .*0.1 high"),
        ({"loss": 2.0, "memory": 50, "noise": 0.2}, "undecided", "Use dense if it fits"),
        ({"loss": 1.8, "memory": 150, "speed": 500}, "better", "Use b: .*0.50 times the speed"),
        ({"loss": 3.0, "memory": 50}, "worse", "Use dense: (?!.*do not fit)"),
        ({"status": "oom"}, "", "Only dense finished"),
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
    assert status == 2 and "For 5%, give 0.05" in err
    (folder / "tolerance.json").write_text("much")
    with pytest.raises(qr.InputError, match=r"tolerance.json is damaged"):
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
        ((9, 8), True, "No run lowered"),
        ((2, 1), False, "The weights are random"),
        ((2.999, 3.0), True, "dense did not clearly lower"),
    ],
)
def test_no_row_is_recommended_for_a_loss_that_means_nothing(results, losses, pretrained, verdict):
    model = {"model": {**results.template["model"], "pretrained": pretrained}}
    other = {"label": "b", "loss": losses[1], "memory": 50, "bend": 0.2, **model}
    report = qr.load_report(results("a", {**DENSE, "loss": losses[0], **model}, other))
    assert report.verdict.startswith(verdict) and "Use " not in report.verdict
    assert "nearest to dense are b (0.2, 50" in report.verdict


def test_with_no_twin_one_seed_has_no_interval_and_the_verdict_asks_for_seeds(results):
    report = qr.load_report(results("a", {**DENSE, "twin": None}, {"label": "b", "memory": 50}))
    row = report.summary.iloc[1]
    assert pd.isna(row["loss_delta_low"]) and row["loss_outcome"] == "undecided"
    assert "takes 2 more seeds" in report.verdict and "--seeds 0,1,2" in report.verdict


def test_an_undecided_row_comes_with_the_command_that_would_decide_it(results):
    folder = results("my results", DENSE, {"label": "fp16", "memory": 50, "noise": 0.05})
    text, command = qr.load_report(folder).verdict.split("qrotary-bench compare")
    words, more = shlex.split(command), int(re.search(r"about (\d+) more seeds? would", text)[1])
    assert words[words.index("--seeds") + 1].split(",") == [str(n) for n in range(1 + more)]
    assert words[words.index("--out") + 1] == str(folder)


def test_a_printed_command_leaves_out_only_real_defaults():
    assert all(getattr(CompareSettings, name) == value for name, value in tables._DEFAULTS)


def test_an_emulated_time_is_marked_and_decides_nothing(results):
    fast = {"label": "fast", "memory": 50, "speed": 9000, "engine": "emulated"}
    for number, (bend, winner) in enumerate([(0.3, "slow"), (0.01, "fast")]):
        slow = {"label": "slow", "memory": 50, "speed": 100, "bend": 0.1}
        verdict = qr.load_report(results(str(number), DENSE, {**fast, "bend": bend}, slow)).verdict
        assert verdict.startswith(f"Use {winner}")
    assert "since a time here is emulated" in verdict and "times the speed" not in verdict


@pytest.mark.parametrize(("masters", "winner"), [(10, "b"), (120, "lora")])
def test_masters_off_the_device_are_weighed(results, masters, winner):
    ours = {"label": "b", "memory": 45, "more": {"master_bytes": masters * 2**20}}
    results.template["settings"]["master"] = "disk"
    lora = {"label": "lora", "memory": 50, "baseline": True}
    verdict = qr.load_report(results("a", DENSE, ours, lora)).verdict
    assert verdict.startswith(f"Use {winner}")
    assert ("takes 120 MiB of disk for masters" in verdict) == (winner == "lora")


def test_the_headline_says_when_masters_decided(results):
    results.template["settings"]["master"] = "disk"
    masters = {"more": {"master_bytes": 200 * 2**20}}
    lora = {"label": "lora", "memory": 105, "baseline": True}
    cases = {
        "Use dense: .*counting masters.*b needs 20% less": (
            DENSE,
            {"label": "b", "memory": 80, **masters},
        ),
        "Use lora: it learns as well as dense, and needs less in all": ({**DENSE, **masters}, lora),
        "Use dense: no row needs clearly less": (DENSE, {"label": "b", "memory": 99.5, "bend": 1}),
    }
    for number, (verdict, rows) in enumerate(cases.items()):
        assert re.match(verdict, qr.load_report(results(str(number), *rows)).verdict)


def test_an_emulated_time_that_set_the_steps_decides_no_loss(results):
    results.template["settings"]["time_budget"] = 60
    slowed = {"label": "slowed", "loss": 2.5, "memory": 50, "engine": "emulated"}
    report = qr.load_report(results("a", DENSE, slowed))
    assert report.summary["loss_outcome"][1] == "undecided"
    assert report.verdict.startswith("Only dense can be judged")
    assert any("leaves out slowed: under --time-budget" in caveat for caveat in report.caveats)


def test_exporting_exact_weights_does_not_pass_for_learning(results):
    packed = {"loss": 2.7, "more": {"eval_loss": 3.0}}
    rows = {"label": "a", **packed}, {"label": "b", "memory": 50, **packed}
    assert qr.load_report(results("a", *rows)).verdict.startswith("No run lowered")
    qlora = {"label": "qlora", "loss": 1.5, "baseline": True, "more": {"initial_loss": 9.0}}
    assert "5% of the 1 that dense gained" in qr.load_report(results("b", DENSE, qlora)).verdict


def test_the_command_recalls_another_interpreter(results):
    other = {"label": "fp16", "noise": 0.05, "own_interpreter": True}
    assert "Add your --python" in qr.load_report(results("a", DENSE, other)).verdict


def test_with_no_twin_a_loss_within_the_sequences_scatter_is_no_regression(results, cli):
    old = results("old", {**DENSE, "twin": None})
    for loss, status in ((2.003, 0), (2.1, 1)):
        new = results(str(loss), {**DENSE, "twin": None, "loss": loss, "noise": 0.05})
        assert cli("report", new, "--against", old)[0] == status


@pytest.mark.parametrize("pretrained", [True, False])
def test_pick_ranks_by_kl_where_losses_say_nothing(results, pretrained):
    results.template["model"]["pretrained"] = pretrained
    near = {"label": "near", "loss": 2.3, "more": {"kl": 0.001}}
    scores, _ = from_report(str(results("a", DENSE, near, {"label": "far", "more": {"kl": 0.1}})))
    assert (scores["far"].loss < scores["near"].loss) == pretrained


def test_the_default_folder_follows_the_first_seed_and_a_sweep_keeps_its_own(results):
    def shared(*seeds):
        settings = {**results.template["settings"], "seeds": list(seeds)}
        return {"settings": settings, **{key: results.template[key] for key in ("model", "data")}}

    assert default_folder(shared(0)) == default_folder(shared(0, 1)) != default_folder(shared(1))
    results.template["settings"]["lr"] = [1e-4, 1e-3]
    folder = results("a", DENSE)
    assert ResultsFolder(folder, shared(0, 1)).records
    with pytest.raises(qr.InputError, match="Begin --seeds with 0"):
        ResultsFolder(folder, shared(1, 2))


def test_a_sliver_of_memory_does_not_outweigh_a_much_lower_kl():
    report = qr.load_report(RECORDED / "gsm8k")
    table = report.summary.set_index("backend").loc[["msamp-fp8", "bnb-blockwise"]]
    assert (
        table["peak_device_bytes"].is_monotonic_increasing and table["kl"].is_monotonic_decreasing
    )
    assert "do not fit, bnb-blockwise needs" in report.verdict


def test_caveats_say_what_intervals_cover(results):
    quiet = " ".join(qr.load_report(results("a", DENSE)).caveats)
    assert "from a twin of dense" in quiet and "toy model" in quiet and "noisy" not in quiet
    rows = ({**DENSE, "seed": seed, "probe_seconds": [1.0 + seed / 3]} for seed in range(3))
    noisy = " ".join(qr.load_report(results("b", *rows)).caveats)
    assert "cover 3 seeds" in noisy and "machine is noisy" in noisy
