"""`train` with a backend for each matrix."""

import json
import re
import shlex
from pathlib import Path

from qrotary_bench.backends.spec import parse_spec

PLAN = {"*.down_proj": "msamp-fp8:scaling=delayed", "*": "bnb-nf4"}


def test_a_run_goes_on_under_the_same_content_and_under_no_other(cli, command):
    Path("plan.json").write_text(json.dumps(PLAN))
    assert cli(*command, "--backend", json.dumps(PLAN), "--steps", 5, "--out", "whole")[0] == 0
    assert cli(*command, "--backend", "plan.json", "--steps", 2, "--out", "cut")[0] == 0
    longer = [*command, "--steps", 5, "--out", "cut", "--resume", "--backend"]

    Path("plan.json").rename("moved.json")
    Path("plan.json").write_text(json.dumps({**PLAN, "*": "int8"}))
    for backend, change in [
        ("plan.json", r"'\*': bnb-nf4.*plan.json.*'\*': int8"),
        ("int8", r"msamp-fp8\+bnb-nf4.*int8"),
    ]:
        status, _, err = cli(*longer, backend)
        assert status == 2 and re.search(change, " ".join(err.split()))

    assert cli(*longer, "moved.json")[0] == 0
    weights = {Path(out, "model/model.safetensors").read_bytes() for out in ("cut", "whole")}
    assert len(weights) == 1
    record, card = (Path("cut", name).read_text() for name in ("run.json", "model/README.md"))
    assert json.loads(record)["backend"] == "moved.json" and ": moved.json" in card
    assert json.loads(re.search(r"(?s)```json\n(.*?)```", card)[1]) == PLAN
    words = shlex.split(re.search(r"(?s)```sh\n(.*?)```", card)[1].replace("\\\n", ""))
    assert json.loads(parse_spec(words[words.index("--backend") + 1]).content) == PLAN
