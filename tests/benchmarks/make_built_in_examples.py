"""Prints `qrotary_bench/data/built_in/examples.jsonl`, if it runs under CPython 3.11.7.

Each prompt is a short function of the standard library without its docstring, and each answer is
that function's entry in an API reference. Stored runs have a digest of these rows, so never replace
the shipped file.
"""

import ast
import json
import re
import sysconfig
from pathlib import Path

SKIPPED = {"site-packages", "test", "tests", "idlelib", "lib2to3", "turtledemo", "distutils"}
ENTRY = "<api lang=python>\nsymbol: {}\ninputs: {}\npurpose: {}\n</api>"


def functions():
    root = Path(sysconfig.get_paths()["stdlib"])
    for path in sorted(root.rglob("*.py")):
        if SKIPPED.isdisjoint(path.relative_to(root).parts):
            source = path.read_text(encoding="utf-8")
            if not re.search("(?i)copyright|licen[sc]e", source):  # It may have terms of its own.
                yield from (n for n in ast.walk(ast.parse(source)) if type(n) is ast.FunctionDef)


def main():
    seen = set()
    for function in functions():
        purpose = " ".join((ast.get_docstring(function) or "").split("\n\n")[0].split())
        arguments = [a.arg for a in ast.walk(function.args) if isinstance(a, ast.arg)]
        inputs = [name for name in arguments if name not in ("self", "cls")]
        function.body = function.body[1:]
        if function.name.startswith("_") or not (
            20 < len(purpose) < 90 and function.body and inputs
        ):
            continue
        code, answer = (
            ast.unparse(function),
            ENTRY.format(function.name, ", ".join(inputs), purpose),
        )
        if len(code) < 170 and (code + answer).isascii() and seen.isdisjoint((code, purpose)):
            seen.update((code, purpose))  # Or a held-out answer could be trained on.
            print(json.dumps({"prompt": f"{code}\n", "answer": answer}))


if __name__ == "__main__":
    main()
