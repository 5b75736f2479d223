import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from qrotary_bench.machine.host import remove_stale_scratch, scratch_root


def test_another_process_may_remove_its_folder_during_the_search_for_stale_ones(
    tmp_path, monkeypatch
):
    (leaving := tmp_path / "qrotary-leaving").mkdir()
    original = os.scandir

    def scandir(path):
        if str(path).rstrip("/") == str(leaving) and leaving.exists():
            leaving.rmdir()
        return original(path)

    monkeypatch.setattr(os, "scandir", scandir)
    remove_stale_scratch(tmp_path)
    assert not leaving.exists()


@pytest.mark.skipif(not os.access("/var/tmp", os.W_OK), reason="needs /var/tmp")
@pytest.mark.parametrize(
    ("types", "in_ram"), [([], False), (["tmpfs"], True), (["tmpfs", "ext4"], False)]
)
def test_scratch_avoids_a_temp_folder_whose_top_mount_is_ram(types, in_ram, tmp_path, monkeypatch):
    mounts = [SimpleNamespace(mountpoint=str(tmp_path), fstype=name) for name in types]
    mounts.append(SimpleNamespace(mountpoint="/", fstype="ext4"))
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.delenv("TMPDIR", raising=False)
    assert scratch_root() == (Path("/var/tmp") if in_ram else tmp_path)
