"""What a user may get wrong, what counts as a change, and the command line."""

import functools
import json
import re
import sys
import threading
from pathlib import Path

import pytest
import torch
from custom_tasks import QUICK, Classifier, accuracy, batches, loss, task
from forked import command_line, outcome, started
from torch import nn

import qrotary_bench as qr
from qrotary_bench.reports.records import read_records

DOCS = Path(__file__).parents[4] / "docs/custom-task.md"
FLAGS = ["--backends", "dense", "--steps", 3, "--timing-runs", 1, "--device", "cpu", "--out", "out"]


def penalised(model, batch):
    return loss(model, batch) + sum(p.square().sum() for p in model.parameters())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": []}, "train.*no batch"),
        ({"heldout": iter(())}, "heldout.*no batch"),
        ({"train": torch.zeros(4, 4)}, "train.*Tensor"),
        ({"heldout": (torch.zeros(4, 4), torch.zeros(4))}, "heldout.*one batch"),
        ({"model": "bert"}, "str.*nn.Module"),
        ({"model": nn.Linear(4, 2)}, "nn.ModuleList"),
        ({"model": Classifier().bfloat16()}, r"model.float\(\)"),
        ({"loss": lambda m, b: m(b["x"])}, r"shape \(16, 2\)"),
        ({"loss": lambda m, b: loss(m, b).item()}, "loss.* float"),
        ({"loss": lambda m, b, other=Classifier(): loss(other, b)}, r"no_grad\(\)"),  # noqa: B008
        ({"loss": penalised}, r"block\(x\)"),
        ({"loss": lambda m, b, lock=threading.Lock(): 0}, "_thread.lock"),  # noqa: B008
        ({"metrics": {"all": lambda m, b: m(b["x"])}}, r"'all'.*\(16, 2\)"),
        ({"metrics": [accuracy]}, "metrics.*dict"),
    ],
)
def test_a_faulty_task_is_refused_before_any_run(changes, message, tmp_path):
    with pytest.raises(qr.InputError, match=message):
        qr.compare(task=functools.partial(task, **changes), out=tmp_path / "out", **QUICK)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": lambda seed: None}, "NoneType"),
        ({"task": "custom_tasks"}, "module:function"),
        ({"task": "custom_tasks:tsak"}, "'tsak'.*'task'"),
        ({"task": "absent_module:task"}, "--task.*absent_module"),
        ({"task": task, "batch_size": 2, "model": "tiny"}, "--model, --batch-size"),
        ({"task": task, "forgetting": True}, "--forgetting"),
        ({"task": lambda s: task(s, model=Classifier(2 + s)), "seeds": [0, 1]}, "shape.*seed 1"),
    ],
)
def test_faulty_options_are_refused(options, message):
    with pytest.raises(qr.InputError, match=message):
        qr.compare(dry_run=True, **options)


def test_a_dry_run_predicts_nothing_and_warns_of_a_leak(capsys):
    same = batches(4, 4)
    runs = qr.compare(task=lambda seed: task(seed, train=same, heldout=same), dry_run=True)
    assert runs["peak_device_bytes"].isna().all() and "memory" in runs["detail"][0].lower()
    assert re.search("Warning.*held-out.*train", capsys.readouterr().err)


def test_an_installed_packages_global_model_is_not_taken_for_the_one_that_trains(
    tmp_path, monkeypatch, quick_runs
):
    (site := tmp_path / "site-packages").mkdir()
    (site / "installed_task.py").write_text(
        "import custom_tasks\n"
        "MODEL = custom_tasks.Classifier()\n"
        "def loss(model, batch): return custom_tasks.loss(MODEL, batch)\n"
        "def task(seed): return custom_tasks.task(seed, model=MODEL, loss=loss)\n"
    )
    monkeypatch.syspath_prepend(site)
    report = qr.compare(task="installed_task:task", backends="dense", out=tmp_path / "o", **QUICK)
    assert "global" in report.summary["detail"][0]


CELL = """
import functools, torch, qrotary_bench as qr
from custom_tasks import batches
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(4, 4) for _ in range(2))
    def forward(self, x):
        return self.layers[1](self.layers[0](x).relu())
@functools.cache
def power(): return 1
def helper(out):
    return out.square() ** power()
def task(seed, scale=1.0):
    loss = lambda model, batch: scale * helper(model(batch["x"])).mean()
    return qr.Task(model=Net(), train=batches(5, 5), heldout=batches(6, 6), loss=loss)
"""


def run_cell(source, out, **options):
    scope = {"__name__": "__main__"}
    exec(source, scope)
    return qr.compare(task=scope["task"], backends=["dense"], out=out, **{**QUICK, **options})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("square", "abs"),
        ("relu", "tanh"),
        ("1.0", "2.0"),
        ("(5, 5)", "(5, 5)[::-1]"),
        ("(6, 6)", "(6, 7)"),
        ("range(2)", "range(3)"),
    ],
)
def test_a_notebooks_task_runs_again_only_if_changed(old, new, tmp_path, quick_runs, capsys):
    first = run_cell(CELL, tmp_path).steps
    assert run_cell(f"# A remark.\nunused = 1\n{CELL}", tmp_path).steps.equals(first)
    edited = run_cell(CELL.replace(old, new), tmp_path).steps
    assert not edited["seconds"].equals(first["seconds"])
    assert qr.load_report(tmp_path / "earlier/1").steps.equals(first)
    assert capsys.readouterr().err.count("earlier/1") == 1


def test_a_notebooks_blocks_compile_with_their_globals(tmp_path, quick_runs, monkeypatch):
    """Only Dynamo's tracing, which is what looks globals up. Inductor would take half a minute."""
    original, traced = torch.compile, torch.compile(backend="eager")
    monkeypatch.setattr(
        torch, "compile", lambda f=None, **_: original(f, backend="eager") if f else traced
    )
    source = CELL.replace("torch.nn.Linear(4, 4)", "Layer(torch.nn.Linear(4, 4))").replace(
        "class Net",
        "def shifted(x): return x + SHIFT\nSHIFT = 0.5\n"
        "class Layer(torch.nn.Sequential):\n"
        "    def forward(self, x): return shifted(self[0](x))\n"
        "class Net",
    )
    plain = run_cell(source, tmp_path / "plain").steps
    compiled = run_cell(source, tmp_path / "compiled", compile=True, checkpointing=True).steps
    assert list(compiled["loss"]) == pytest.approx(list(plain["loss"]))


def test_seeds_join_a_folder_only_on_the_same_task_and_settings(tmp_path, quick_runs):
    run_cell(CELL, tmp_path)
    assert run_cell(CELL, tmp_path, seeds=[1]).summary["seeds"][0] == 2
    with pytest.raises(qr.InputError, match="steps"):
        run_cell(CELL, tmp_path, steps=1)
    run_cell(CELL.replace("relu", "tanh"), tmp_path, seeds=[2])
    assert [record.seed for record in read_records(tmp_path)] == [2]
    with pytest.raises(qr.InputError, match="paired"):
        qr.load_report(tmp_path, tmp_path / "earlier/1")


def test_a_module_goes_from_nothing_to_a_report_and_is_kept_by_other_processes(
    cli, forked_workers, monkeypatch
):
    source = re.findall(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[0]
    source = source.partition("report =")[0].replace('"accuracy"', '"=<b>|Loss"')
    Path("mine.py").write_text(source.replace("F.cross", "helper.cross") + "import helper\n")
    Path("helper.py").write_text("from torch.nn.functional import cross_entropy\n")
    Path("options.toml").write_text('task = "mine:task"')
    status, out, err = cli("compare", "--config", "options.toml", *FLAGS)
    assert status == 0, err
    page, text = (Path(f"out/report.{kind}").read_text() for kind in ("html", "md"))
    assert "Examples/s" in out and "=<b>|Loss" in out and "Tokens" not in out + text
    assert "=&lt;b&gt;|Loss (after)" in page and r"=&lt;b&gt;\|Loss (after)" in text
    assert "--task mine:task" in text and "--model" not in text and "--batch-size" not in text
    assert cli("train", "--config", "options.toml")[0] == 2
    records = read_records(Path("out"))
    for name in ("mine", "helper"):
        del sys.modules[name]
    status, log = outcome(started((command_line, "compare", "--task", "mine:task", *FLAGS)))
    assert status == 0 and not Path("out/earlier").exists(), log
    assert read_records(Path("out")) == records
    Path("helper.py").write_text("from torch.nn.functional import nll_loss as cross_entropy\n")
    status, out, err = cli("compare", "--task", "mine.py:task", "--json", *FLAGS)
    assert Path("out/earlier/1").exists() and json.loads(out)["summary"][0]["kl"] is None
    del sys.modules["helper"]


def test_the_users_traceback_is_shown_from_the_parent_and_from_a_worker(cli, forked_workers):
    Path("faulty.py").write_text(
        "import custom_tasks\n"
        "def early(seed):\n"
        "    open('absent.csv')\n"
        "def loss(model, batch):\n"
        "    assert len(batch['x']) != 9, 'an odd batch'\n"
        "    return custom_tasks.loss(model, batch)\n"
        "def late(seed):\n"
        "    return custom_tasks.task(seed, loss=loss)\n"
    )
    status, _, err = cli("compare", "--task", "faulty.py:early", *FLAGS)
    assert status == 2 and 'faulty.py", line 3, in early' in err and "open('absent.csv')" in err
    status, _, err = cli("compare", "--task", "faulty.py:late", *FLAGS)
    assert status == 1 and 'faulty.py", line 5, in loss' in err and "len(batch['x']) != 9" in err
    assert "faulty.py, line 5: AssertionError" in qr.load_report("out").summary["detail"][0]
