import pytest

import qrotary_bench as qr
from qrotary_bench.migrations import upgrade_run_record
from qrotary_bench.reports.records import RunRecord
from qrotary_bench.reports.sharing import bare_name, redact

HOME = "/home/ada/secret work"


@pytest.fixture(autouse=True)
def _known_machine(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "engine7.lab.example")
    monkeypatch.setattr("getpass.getuser", lambda: "lovelace")


def redacted(stored):
    return redact(RunRecord.from_json(upgrade_run_record(stored))).to_json()


def test_an_old_records_pages_have_no_path_and_no_row(results, tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr("qrotary_bench.reports.plots.make_plots", lambda r: drawn.extend(r) or [])
    old = results.template
    old["settings"].update(model=f"{HOME}/llama", data=f"{HOME}/rows.csv", eval_data="secret/held")
    old["data"]["source"] = f"{HOME}/rows.csv"
    general = {"asked": "0", "notes": [], "sequences": 1}
    old["checks"] = {"forgetting": {**general, "given": "~/secret", "source": "~/secret"}}
    maps = [f"{HOME}/{side}/plan.json" for side in "ab"]
    folder = results(
        "secret-out",
        {"label": "dense", "noise": 0.5},
        *({"label": m, "spec": m + '={"*":"int8"}', "memory": 9, "noise": 0.5} for m in maps),
        {"label": "a", "status": "crashed", "detail": "BadRow: Patient 7 is ill"},
        {"label": "b", "status": "crashed", "detail": "The worker exited with status 1. Patient"},
        {"label": "c", "status": "unavailable", "detail": "Cannot start secret/python: no."},
    )
    report = qr.load_report(folder)
    report.save(folder)
    assert "/home/ada" in report.verdict and "Patient" in report.summary["detail"][3]
    for file in (folder / "report.html", folder / "report.md"):
        for private in ("/home", "secret", "Patient", tmp_path.name):
            assert private not in file.read_text(), file
    assert [row.label for row in drawn[1:3]] == ["plan.json", "plan.json#2"]
    page = (folder / "report.md").read_text()
    assert "| plan.json |" in page and "| plan.json#2 |" in page and "--data rows.csv" in page


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("No /home/Ada King/env/lib.so here.", "No lib.so here."),
        ("No '/mnt/my own disk' here.", "No 'PATH' here."),
        (r"No C:\Users\ada\env here.", "No PATH here."),
        ("See ../ada/notes, or ada/env/bin.", "See PATH, or PATH."),
        (
            "It ran on engine7 as lovelace, for ada@other.example.",
            "It ran on NAME as NAME, for PATH.",
        ),
        ("3 tokens/s and 1/2 of A/B.", "3 tokens/s and 1/2 of A/B."),
    ],
)
def test_paths_in_messages(results, given, shown):
    assert redacted({**results.template, "notes": [given]})["notes"] == [shown]


def test_names(results):
    names = ["rows.csv", "a/rows.csv", "set", "a/set", "..", "~", "a/lovelace-rows.csv"]
    assert [bare_name(name, "X") for name in names] == ["rows.csv"] * 2 + ["set"] + ["X"] * 4
    record = results.template
    record["settings"]["model"] = "org/name"
    for commit, shown in (("abc", "org/name"), (None, "MODEL")):
        record["model"]["commit"] = commit
        assert redacted(record)["settings"]["model"] == shown
    record["settings"].update(model=None, task=f"{HOME}/task.py:make")
    record["data"]["source"] = f"the batches of {HOME}/task.py:make"
    shown = redacted({**record, "status": "unavailable", "detail": "loss failed: Odd: Patient"})
    assert shown["settings"]["task"] == "task.py:make"
    assert "secret" not in str(shown) and "Patient" not in str(shown)
