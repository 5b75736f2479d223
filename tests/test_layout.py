"""The rules of the tree that import-linter cannot hold. `docs/architecture.md` gives them."""

import ast
import collections
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "qrotary_bench"


def test_each_folder_of_tests_is_named_after_a_part_of_the_package():
    folders = {path.parent.relative_to(ROOT / "tests") for path in ROOT.glob("tests/**/test_*.py")}
    assert {str(folder) for folder in folders if not (PACKAGE / folder).is_dir()} == {
        "benchmarks",
        "cuda",
    }


def test_no_layer_uses_a_private_member_of_another():
    defined, used = collections.defaultdict(set), collections.defaultdict(set)
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).parts[0]
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                defined[node.name].add(layer)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                defined[node.id].add(layer)
            elif isinstance(node, ast.Attribute):
                own = isinstance(node.value, ast.Name) and node.value.id == "self"
                (defined if own else used)[node.attr].add(layer)
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("qrotary_bench"):
                assert not [name.name for name in node.names if name.name.startswith("_")], path
    # Members of torch, Transformer Engine and named tuples, whose names we have too.
    foreign = {"_parameters", "_modules", "_schema", "_data", "_replace", "_spec"}
    private = {name for name in used if re.match("_[^_]", name) and defined[name]} - foreign
    assert "_driver" in private
    assert {
        name: used[name] - defined[name] for name in private if used[name] - defined[name]
    } == {}


def test_the_stored_reports_are_few_lines_and_hold_only_what_a_reader_needs():
    """`tests/benchmarks/keep_report.py` stores one so."""
    files = [path for path in (ROOT / "reports").rglob("[!.]*") if path.is_file()]
    assert sum(len(path.read_bytes().splitlines()) for path in files) < 10_000
    docs = "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    pages = {"README.md", "summary.csv", "report.md", "matrix.csv", "matrix.md"}
    for path in files:
        assert path.name in pages or f"{path.relative_to(ROOT).as_posix()})" in docs, path
