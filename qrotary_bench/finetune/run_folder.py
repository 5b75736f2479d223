"""The folder of one fine-tune. Whatever is not yet whole lives under `.partial`."""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

from qrotary_bench.errors import InputError
from qrotary_bench.files import held
from qrotary_bench.machine.disk import clear_stale, scratch_folder
from qrotary_bench.machine.processes.ranks import Ranks
from qrotary_bench.outputs import refuse_foreign

# What `.partial` may hold.
_OURS = re.compile(r"qrotary-.*|step-\d+|model|adapter|mark|[0-9a-f]{32}")


class RunFolder:
    def __init__(self, path: Path, ranks: Ranks) -> None:
        self.path, self.ranks, self.partial = path, ranks, path / ".partial"
        self.checkpoints, self.model = path / "checkpoints", path / "model"

    @contextlib.contextmanager
    def opened(self, master_dir: str | None) -> Iterator[Path]:
        """Yields this rank's scratch folder. What a killed run left behind is cleared first."""
        with contextlib.ExitStack() as stack:
            if self.ranks.rank == 0:
                stack.enter_context(held(self.path))
                if (self.path / "runs").exists():
                    raise InputError(f"{self.path} holds a comparison. Give another --out.")
                for path in (self.checkpoints, self.path / "logs", self.path / "earlier"):
                    if os.path.lexists(path) and not path.is_dir():
                        raise InputError(
                            f"We did not write {path}, and need a folder of that name. Move it, "
                            "or give another --out."
                        )
                if not all(_OURS.fullmatch(path.name) for path in self.partial.glob("*")):
                    raise InputError(f"We did not write {self.partial}. Give another --out.")
                stack.enter_context(_emptied(self.partial))
            self._check_shared()
            root = self.partial
            if master_dir:
                mark = hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()[:12]
                root = Path(master_dir).expanduser() / f"qrotary-{mark}-{self.ranks.rank}"
                clear_stale(root.parent)
                stack.enter_context(_emptied(root))
            yield stack.enter_context(scratch_folder(root))

    def discard(self, folder: Path) -> None:
        """Out of sight in one step, so that no half of it is ever found."""
        shutil.rmtree(folder.rename(self.partial / uuid.uuid4().hex))

    def make_way(self, names: Sequence[str]) -> Path | None:
        """For new results. Earlier ones are moved and not replaced: their owner may have added to
        them. Returns where to, if they held a model."""
        refuse_foreign(self.path, names)
        numbered = (self.path / "earlier" / str(number) for number in itertools.count(1))
        target = next(path for path in numbered if not path.exists())
        for name in names:
            if (self.path / name).exists():
                target.mkdir(parents=True, exist_ok=True)
                (self.path / name).rename(target / name)
        return target if (target / "model").exists() else None

    def _check_shared(self) -> None:
        mark = self.partial / "mark"
        if self.ranks.count == 1:
            return
        if self.ranks.rank == 0:
            mark.write_text(uuid.uuid4().hex)
        self.ranks.wait()
        if self.ranks.differing({"mark": mark.exists() and mark.read_text()}):
            raise InputError(f"Not every rank sees {self.path}. Give an --out that they share.")


@contextlib.contextmanager
def _emptied(folder: Path) -> Iterator[None]:
    shutil.rmtree(folder, ignore_errors=True)
    with scratch_folder(folder):  # Makes it, or says why it cannot.
        pass
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
