"""Old stored data opens in today's shape, loses nothing, and names its damage."""

import copy
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

import qrotary_bench as qr
from qrotary_bench import migrations
from qrotary_bench.finetune.checkpoints import Manifest
from qrotary_bench.finetune.results import model_card, read_record, samples_page, summary_bytes
from qrotary_bench.reports.records import RunRecord, TrainRecord, read_records
from qrotary_bench.reports.report import compare_reports, summary_rows
from qrotary_bench.reports.tables import display_table

TESTS = Path(__file__).parent
RELEASED = TESTS / "reports/format-1-bbff008"
RUN_JSON = TESTS / "finetune/format-1-bbff008/adapters/run.json"
KINDS = {
    "reports/**/runs/000[1-4]*.json": (RunRecord, migrations.upgrade_run_record),
    "finetune/**/run.json": (TrainRecord, migrations.upgrade_train_record),
    "finetune/**/checkpoint.json": (Manifest, migrations.upgrade_manifest),
}
MISSING = object()
DAMAGE = [MISSING, None, True, 0, -1, 0.5, 7, 10**30, 10**400, 1e-300, 1e300, float("nan")]
DAMAGE += ["", "mxfp8:x", "\udc80", [], [None], [1], {}, {"a": []}]


def released(index=0):
    return json.loads(sorted(RELEASED.glob("runs/*"))[index].read_text())


def write(folder, *records):
    (folder / "runs").mkdir(exist_ok=True)
    for index, record in enumerate(records):
        (folder / f"runs/{index}.json").write_text(json.dumps(record))
    return folder


def places(value, path=()):
    """Every (path, value) inside a JSON value."""
    items = enumerate(value) if isinstance(value, list) else ()
    for key, item in value.items() if isinstance(value, dict) else items:
        yield (*path, key), item
        yield from places(item, (*path, key))


def leaves(stored):
    return {path: v for path, v in places(stored) if not v or not isinstance(v, dict | list)}


@pytest.mark.parametrize("pattern", KINDS)
def test_an_upgrade_keeps_every_value_and_is_idempotent(pattern):
    (cls, upgrade), paths = KINDS[pattern], list(TESTS.glob(pattern))
    assert len(paths) > 1
    for path in paths:
        stored = json.loads(path.read_text())
        written = cls.from_json(upgrade(stored)).to_json()
        assert stored == json.loads(path.read_text()) and upgrade(written) == written
        now = leaves(written)
        changed = {key for key, value in leaves(stored).items() if now[key] != value}
        assert changed <= {("format_version",), ("settings", "adapter_rank")}
        assert written["format_version"] == (1 if cls is Manifest else 2)


@pytest.mark.parametrize("pattern", KINDS)
def test_unknown_keys_survive_at_every_level(pattern):
    cls, upgrade = KINDS[pattern]
    stored = json.loads(max(TESTS.glob(pattern.replace("**", "*bbff008/**"))).read_text())
    tables = {"metrics": 1, "memory": 1, "sequences": 1, "checks": {}}  # Their items have a type.
    for path, value in [((None,), stored), *places(stored)]:
        if isinstance(value, dict):
            value["unknown"] = tables.get(path[-1], "kept")
    stored = upgrade(stored)
    assert cls.from_json(stored).to_json() == stored
    assert sum(path[-1] == "unknown" for path, _ in places(stored)) >= 6


@pytest.mark.parametrize(
    ("fields", "emulated"),
    [
        ({}, False),
        ({"engine": "fused+emulated"}, True),
        ({"notes": ['"Quoted."', "These times are those of Triton's interpreter."]}, True),
        ({"notes": ["FP8 arithmetic is emulated."], "format_defaults": 2}, True),
        ({"notes": ["FP8 arithmetic is emulated."], "emulated": False}, False),
        ({"emulated": True}, True),
    ],
)
def test_the_flag_says_what_is_emulated_and_the_notes_only_without_it(tmp_path, fields, emulated):
    report = qr.load_report(write(tmp_path, released(), {**released(1), **fields}))
    titles, cells = display_table(report.summary, summary_rows(report))
    assert [row[titles.index("Engine")].interval for row in cells] == ["", "emulated" * emulated]
    train = migrations.upgrade_train_record(
        {**json.loads(RUN_JSON.read_text()), "notes": []} | fields
    )
    assert train["emulated"] is emulated


@pytest.mark.parametrize(("rules", "repeated"), [(2, 5e-4), (3, None)])
def test_adapters_that_did_not_follow_lr_are_repeated_at_their_own(tmp_path, rules, repeated):
    stored = released()
    stored["settings"]["adapter_rank"], stored["data"]["rules"] = 4, rules
    (record,) = read_records(write(tmp_path, stored))
    assert record.repeat_options()["adapter_lr"] == repeated and not record.settings["adapter_lr"]


def test_padding_that_was_not_measured_is_estimated_and_stays_out_of_the_summary(tmp_path):
    full = json.loads(min(TESTS.glob("reports/format-1/runs/*")).read_text())
    halved = {**full, "steps": [{**step, "tokens": step["tokens"] // 2} for step in full["steps"]]}
    records = read_records(write(tmp_path, full, {**halved, "label": "b"}))
    assert [record.is_padded for record in records] == [False, True]
    assert qr.load_report(tmp_path).summary["padding_share"].isna().all()


def test_a_former_default_is_spelled_out_once(tmp_path):
    (first,) = read_records(write(tmp_path, {**released(), "label": "mxfp8", "spec": "mxfp8"}))
    assert read_records(write(tmp_path, first.to_json())) == [first]
    assert first.spec == "mxfp8:scale_rule=floor" and first.spec in first.notes[-1]


def test_a_card_in_earlier_words_counts_as_unedited():
    card = model_card(read_record(RUN_JSON.parent))
    earlier = (RUN_JSON.parent / "model/README.md").read_bytes()
    assert migrations.upgrade_card(earlier).startswith(card.partition(b"## Command")[0])
    assert migrations.upgrade_card(card) == card


def damaged(stored, chance):
    """Return a copy with one to three values replaced, removed or cut short, and their keys."""
    stored, keys = copy.deepcopy(stored), []
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        # The first two items of a list stand for all, or layers would get most of the damage.
        paths = [p for p, _ in places(stored) if all(isinstance(k, str) or k < 2 for k in p)]
        *parents, key = chance.choice(paths)
        holder = stored
        for parent in parents:
            holder = holder[parent]
        shorter = [holder[key][:-1]] * 5 if isinstance(holder[key], list) else []
        value = chance.choice(DAMAGE + shorter)
        if value is MISSING:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(value)
        keys.append((*parents, key))
    return stored, keys


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(3))
def test_any_damage_to_a_record_gives_a_report_or_an_error_that_says_where(tmp_path, seed):
    chance, whole = random.Random(seed), qr.load_report(write(tmp_path, released(), released(1)))
    refused = 0
    for _ in range(60):
        records, index = [released(), released(1)], chance.randrange(2)
        records[index], keys = damaged(records[index], chance)
        try:
            report = qr.load_report(write(tmp_path, *records))
            vars(report)["_plots"] = []  # They take seconds.
            report._page("report.md"), compare_reports(report, whole)
        except qr.InputError as error:
            refused += 1
            assert str(tmp_path) in str(error), keys
    assert 20 < refused < 60


def test_and_so_does_any_damage_to_run_json(tmp_path):
    chance, stored = random.Random(0), json.loads(RUN_JSON.read_text())
    for _ in range(300):
        changed, keys = damaged(stored, chance)
        (tmp_path / "run.json").write_text(json.dumps(changed))
        try:
            record = read_record(tmp_path)
        except qr.InputError as error:
            assert "run.json" in str(error), keys
        else:
            model_card(record), samples_page(record), summary_bytes(record)


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        (("steps", 2, "seconds"), "1", "steps[2].seconds"),
        (("steps", 1, "round"), 10**9, "round"),
        (("hardware", "threads"), [], "hardware.threads"),
        (("settings", "lr"), 0.1, "settings.lr"),
        (("metrics", "peak_device_bytes"), 0, "metrics.peak_device_bytes"),
        (("heldout", "export_loss_sums"), [1.0], "heldout.export_loss_sums"),
        (("twin", "losses"), [], "twin.losses"),
    ],
)
def test_an_error_names_the_file_and_the_key(tmp_path, path, value, named):
    holder = stored = released()
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    with pytest.raises(qr.InputError) as raised:
        qr.load_report(write(tmp_path, stored))
    assert "0.json" in str(raised.value) and named in str(raised.value)


def test_runs_whose_held_out_sums_cannot_be_paired_are_refused(tmp_path):
    other = released(1)
    other["heldout"] = {key: values[:-1] for key, values in other["heldout"].items()}
    with pytest.raises(qr.InputError, match=r"heldout\.tokens"):
        qr.load_report(write(tmp_path, released(), other))


def test_a_bug_of_ours_is_not_blamed_on_a_record(monkeypatch):
    monkeypatch.setattr("qrotary_bench.reports.report.make_rows", None)
    with pytest.raises(TypeError):
        qr.load_report(RELEASED)


def test_reading_records_needs_neither_torch_nor_pandas():
    code = "import sys; sys.modules.update(torch=None, pandas=None)\n"
    code += "from qrotary_bench.reports.records import Path, read_records\n"
    code += "assert read_records(Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", code, RELEASED], check=True)
