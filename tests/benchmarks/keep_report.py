"""Store a comparison under reports/. Usage: keep_report.py RESULTS reports/NAME [PLOT...]

It keeps the summary, the page, and the plots that are named, such as `memory`. Name only those
that the docs show: a plot is up to 3,000 lines.
"""

import re
import sys
from pathlib import Path


def keep(results, target, *plots):
    results, target = Path(results), Path(target)
    names = ["summary.csv", *(f"plots/{plot}.svg" for plot in plots)]
    files = {name: (results / name).read_bytes() for name in names}
    sections = re.split(r"(?m)^(?=## )", (results / "report.md").read_text(encoding="utf-8"))
    shown = (s for s in sections if all(n in files for n in re.findall(r"\]\((plots/.*)\)", s)))
    files["report.md"] = "".join(shown).encode()
    for old in target.glob("plots/*.svg"):
        old.unlink()
    for name, content in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes(content)


if __name__ == "__main__":
    sys.exit(keep(*sys.argv[1:]) if len(sys.argv) > 2 else __doc__)
