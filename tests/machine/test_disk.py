import os

from qrotary_bench.machine.host import clear_stale


def test_a_neighbours_folder_may_vanish_while_stale_ones_are_sought(tmp_path, monkeypatch):
    (leaving := tmp_path / "qrotary-leaving").mkdir()
    stock = os.scandir

    def scandir(path):
        if str(path).rstrip("/") == str(leaving) and leaving.exists():
            leaving.rmdir()
        return stock(path)

    monkeypatch.setattr(os, "scandir", scandir)
    clear_stale(tmp_path)
    assert not leaving.exists()
