from pathlib import Path

import pytest
from sharded_loops import save_base


@pytest.fixture(autouse=True)
def _base(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parents[3])  # The ranks import these files.
    save_base()
