from pathlib import Path

import pytest
from support import hf_config


@pytest.fixture
def command(cli):
    """A short run of a small model with dropout, on rows of unequal length."""
    hf_config(vocab_size=257, attention_dropout=0.1).save_pretrained("base")
    rows = "".join(f"{n}+{n},{'#' * (n % 9)}{2 * n}\n" for n in range(60))
    Path("rows.csv").write_text(f"prompt,answer\n{rows}")
    Path("general.txt").write_text("One sequence.")
    words = "train --samples 0 --general-data general.txt"  # So that the checks take no time.
    words += " --model base/config.json --data rows.csv --seq-len 24 --device cpu --lr 3e-3"
    words += " --adapter-rank 0"  # It is quicker. Tests of adapters give another.
    return [*words.split(), "--interval", "3"]
