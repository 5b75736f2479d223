"""The docs' Python runs, their commands parse, and their links lead somewhere."""

import ast
import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import Net

import qrotary_bench as qr
from qrotary_bench.cli.main import cli as group

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "reports/README.md"]
TUTORIAL = ROOT / "docs/tutorial.md"
EXAMPLES = {
    f"{page.stem}-{number}": code
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if page != TUTORIAL
}


def short(page):
    return str(page.relative_to(ROOT))


def holds_every_block(s):
    held = s["optimizer"].param_groups[0]["params"]
    return len(s["rotation"].active) == 3 and len(held) == len(
        [*s["model"].model.layers.parameters()]
    )


def saved_what_it_trained(s):
    tuned = load_file(next(Path("tuned").glob("model*.safetensors")))
    state = s["model"].state_dict()
    return s["rotation"].state_dict()["visits"] == 2 and all(
        map(torch.equal, tuned.values(), map(state.get, tuned))
    )


# What each example must have done, given its variables.
OUTCOMES = {
    "README-0": holds_every_block,
    "library-0": saved_what_it_trained,
    "library-1": lambda s: s["packed"][0].dtype == torch.uint8 and s["layer"].weight.requires_grad,
    "library-2": lambda s: s["choice"].backend == "fp16" and len(s["report"].steps) == 4,
    "long-rows-0": lambda s: s["model"].model.layers[-1].mlp.up_proj.weight.grad.norm() > 0,
    "custom-task-0": lambda s: s["report"].summary.eval("export_loss < initial_loss").all(),
    "planning-0": lambda s: 0.65 < s["memory"]["frozen_bytes_per_param"].item() <= 0.7,
    "sharding-0": lambda s: s["rotation"].state_dict()["steps"] == 2 and Path("tuned").exists(),
    "training-0": lambda s: s["trainer"].state.global_step == 3 and s["rotation"].passes == 1,
    "training-1": lambda s: abs(s["trainer"].state.log_history[0]["rewards/margins"]) < 1e-5,
    "writing-a-backend-0": lambda s: qr.rotate(Net(), s["Halves"]()).active != [],
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[pytest.mark.hub] * ("SmolLM" in code)) for n, code in EXAMPLES.items()],
)
def test_python_examples_do_what_they_say(name, tmp_path, monkeypatch, forked_workers):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": __name__}
    exec(EXAMPLES[name], scope)
    assert OUTCOMES[name](scope)


@pytest.mark.plots
def test_the_tutorial_leads_from_rows_to_a_loaded_model(cli, capsys, forked_workers):
    """As written, but with the built-in model. Each command prints what the page shows of it."""
    page = TUTORIAL.read_text()
    for model in ("HuggingFaceTB/SmolLM2-135M", "tests/benchmarks/llama_7b.json"):
        page = page.replace(model, "tiny")
    ran, printed = [], ""
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "python":
            exec(code, {})
            printed = capsys.readouterr().out
        elif language == "sh":
            name, *words = shlex.split(code)[1:]
            status, out, err = cli(name, *words, *["--timing-runs", 1] * (name == "compare"))
            assert status == 0, err
            ran, printed = [*ran, name], out + err
        else:
            assert [w for w in re.findall(r"(?m)^[A-Z][\w ]+:", code) if w not in printed] == []
            assert "Ship 7" not in code or printed.startswith(code.splitlines()[0])
    assert ran == ["data", "compare", "train", "export", "pick"]
    losses = json.loads(Path("tuned/run.json").read_text())["metrics"]
    assert losses["export_loss"] < 0.8 * losses["initial_loss"]


@pytest.mark.parametrize("page", PAGES, ids=short)
def test_commands_parse(page):
    text = page.read_text()
    for line in re.findall(r"(?m)(?:^|`|/bin/|-m )qrotary[-_]bench ([a-z][^`#\n]*)", text):
        name, *words = shlex.split(line)
        assert name in group.commands
        group.commands[name].make_context(name, words + ["DIR"] * (name == "report"))


def anchors(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted({*PAGES, *ROOT.glob("reports/**/*.md")}), ids=short)
def test_links_lead_to_a_file_and_a_heading(page):
    text = re.sub(r'<img src="([^"]*)"', r"](\1)", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_files_and_classes_that_the_architecture_names_exist():
    page, package = (ROOT / "docs/architecture.md").read_text(), ROOT / "qrotary_bench"
    paths = re.findall(r"`([\w/]+\.py)`", page)
    assert (
        paths and [p for p in paths if not (package / p).exists() and not (ROOT / p).exists()] == []
    )
    trees = (ast.parse(path.read_text()) for path in package.rglob("*.py"))
    classes = [node for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    defined = {cls.name for cls in classes}
    defined |= {f"{cls.name}.{getattr(node, 'name', '')}" for cls in classes for node in cls.body}
    assert set(re.findall(r"`([A-Z][a-z]\w*(?:\.\w+)?)`", page)) - defined == {"Linear"}  # torch's
