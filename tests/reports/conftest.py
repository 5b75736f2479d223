import copy
import json
from pathlib import Path

import numpy as np
import pytest

FORMAT_1 = Path(__file__).with_name("format-1")
START = 3.0


@pytest.fixture
def results(tmp_path):
    """Writes a folder of made-up records, each a real one with a few figures replaced.

    The model is pretrained, every loss starts from `START`, and dense has a noise-floor run.
    """
    template = json.loads(next((FORMAT_1 / "runs").glob("*dense*")).read_text())
    template["model"]["pretrained"], template["code"] = True, {"ours": "0"}
    random, tokens = np.random.default_rng(0), np.array(template["heldout"]["tokens"])

    def sums(loss, noise):
        wobble = random.normal(0, noise, len(tokens))
        return tokens * (loss + wobble - wobble.mean())

    def record(label, loss=2.0, memory=100, speed=1000, noise=0.01, error=None, **fields):
        stored = {**copy.deepcopy(template), "label": label, "spec": label}
        stored["heldout"]["initial_loss_sums"] = list(tokens * START)
        final = sums(loss, noise)
        stored["heldout"]["export_loss_sums"] = list(final)
        stored["metrics"].update(initial_loss=START, export_loss=loss, eval_loss=loss)
        stored["metrics"]["tokens_per_s"] = speed
        stored["metrics"].update(peak_device_bytes=memory * 2**20, **fields.pop("more", {}))
        stored["probe_seconds"] = [1.0, 1.02]
        if error is not None:
            stored["gradient_errors"] = [error * share for share in (0.9, 1, 1, 1.1)]
        if label == "dense":
            losses = [step["loss"] for step in stored["steps"]]
            stored["twin"] = {"losses": losses, "export_loss_sums": list(final + sums(0, noise))}
        return {**stored, **fields}

    def write(name, *rows):
        (tmp_path / name / "runs").mkdir(parents=True)
        for index, row in enumerate(rows):
            (tmp_path / name / "runs" / f"{index:04d}.json").write_text(json.dumps(record(**row)))
        return tmp_path / name

    write.template = template
    return write
