"""The docs' Python runs, their commands parse, and their links lead somewhere."""

import json
import re
import shlex
from pathlib import Path

import pytest

from qrotary_bench.cli.main import cli as group

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "reports" / "README.md"]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}", marks=[pytest.mark.hub] * ("SmolLM" in code))
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "tuned/model" not in code  # It ends the walk-through.
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_python_examples_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": __name__}
    exec(code, scope)
    assert scope.keys() & {"qr", "check_backend"}


def test_the_walk_through_leads_from_pick_to_a_loaded_model(cli, capsys):
    """As written, but with the built-in model."""
    rows = ({"prompt": f"What is {n} + 3?", "completion": f"It is {n + 3}."} for n in range(90))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    page = (ROOT / "docs/training.md").read_text().replace("HuggingFaceTB/SmolLM2-135M", "tiny")
    commands, python = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:2]
    for line in commands.splitlines():
        status, _, err = cli(*shlex.split(line)[1:], *["--timing-runs", 1] * ("compare" in line))
        assert status == 0, err
    exec(python, {})
    assert "What is 2 + 3?\nIt is" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_commands_parse_and_links_exist(page):
    text = page.read_text()
    for line in re.findall(r"(?m)(?:^|`|/bin/|-m )qrotary[-_]bench ([a-z][^`#\n]*)", text):
        name, *words = shlex.split(line)
        assert name in group.commands
        group.commands[name].make_context(name, words + ["DIR"] * (name == "report"))
    for target in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (page.parent / target).exists()
