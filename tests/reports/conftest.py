import copy
import json
from pathlib import Path

import numpy as np
import pytest

FORMAT_1 = Path(__file__).with_name("format-1")


@pytest.fixture
def results(tmp_path):
    """Writes a folder of made-up records, each a real one with a few figures replaced."""
    template = json.loads(next((FORMAT_1 / "runs").glob("*dense*")).read_text())
    random = np.random.default_rng(0)

    def record(label, loss=2.0, memory=100, speed=1000, noise=0.01, **fields):
        made = {**copy.deepcopy(template), "label": label, "spec": label, **fields}
        tokens = np.array(made["heldout"]["tokens"])
        wobble = random.normal(0, noise, len(tokens))
        made["heldout"]["export_loss_sums"] = list(tokens * (loss + wobble - wobble.mean()))
        made["metrics"].update(
            export_loss=loss, peak_device_bytes=memory * 2**20, tokens_per_s=speed
        )
        made["metrics"].update(fields.get("more", {}))
        made["probe_seconds"] = fields.get("probe_seconds", [1.0, 1.02])
        return made

    def write(name, *rows):
        (tmp_path / name / "runs").mkdir(parents=True)
        for index, row in enumerate(rows):
            (tmp_path / name / "runs" / f"{index:04d}.json").write_text(json.dumps(record(**row)))
        return tmp_path / name

    write.template = template
    return write
