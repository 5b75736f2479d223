"""The checks of an exported model, which complete its record and its card.

They follow the export, so nothing that happens in them can lose it, and the trained model has
left memory. A finished run gets those that it lacks in the same way.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from qrotary_bench.errors import FailedError
from qrotary_bench.files import publish, write_whole
from qrotary_bench.finetune.model_card import is_old_card, model_card, samples_page
from qrotary_bench.finetune.results import record_bytes, summary_bytes
from qrotary_bench.finetune.run_folder import RunFolder
from qrotary_bench.finetune.settings import DEFAULT_SAMPLES, TrainSettings
from qrotary_bench.machine.host import peak_rss_bytes
from qrotary_bench.progress import ProgressListener
from qrotary_bench.reports.checks import CHECK_FIGURES
from qrotary_bench.training.checks.outputs import Examiner, Outputs
from qrotary_bench.training.checks.plan import CheckPlan, plan_checks
from qrotary_bench.training.checks.scoring import scored
from qrotary_bench.training.inputs import PreparedInputs
from qrotary_bench.training.tasks.causal_lm import task_spec

Record = dict[str, Any]


class Checking:
    """Made before training, which a check that cannot be done then never starts."""

    def __init__(
        self, inputs: PreparedInputs[TrainSettings], scratch: Path, listener: ProgressListener
    ) -> None:
        self._inputs, self._scratch, self._listener = inputs, scratch, listener
        self._settings, self._said = inputs.settings, list[str]()
        samples = DEFAULT_SAMPLES if self._settings.samples is None else self._settings.samples
        self._plan = plan_checks(inputs, scratch, self._said.append, samples=samples)

    def announce(self) -> None:
        while self._said:
            self._listener.say(self._said.pop(0))

    def completed(self, record: Record, folder: RunFolder) -> Record:
        """With the checks that it lacks, which are also written to the folder."""
        plan = self._missing(record)
        if not plan.entries:
            return record
        self.announce()
        metrics, checks = scored(plan, *self._outputs(plan, folder.model))
        outdated = [figure for name in checks for figure in CHECK_FIGURES.get(name, ())]
        metrics = {k: v for k, v in record["metrics"].items() if k not in outdated} | metrics
        if peak := peak_rss_bytes():
            metrics["peak_rss_bytes"] = max(peak, metrics.get("peak_rss_bytes") or 0)
        new = {**record, "metrics": metrics, "checks": {**record.get("checks", {}), **checks}}
        new.setdefault("epochs", self._settings.epochs)
        try:
            card = folder.model / "README.md"
            if card.exists() and is_old_card(card.read_bytes()):
                publish(card, kept := folder.path / "earlier" / "model-card.md")
                self._listener.say(f"The earlier card quotes the data, and is now {kept}.")
            self._renew(card, model_card, record, new)
            self._renew(folder.path / "samples.md", samples_page, record, new)
            self._renew(folder.path / "summary.csv", summary_bytes, record, new)
            write_whole(folder.path / "run.json", record_bytes(new))
        except OSError as error:
            raise FailedError(
                f"The model is in {folder.model}, but its checks cannot be written: "
                f"{error.strerror}. Once that is mended, --resume adds them."
            ) from error
        return new

    def _missing(self, record: Record) -> CheckPlan:
        """A default does not replace what the record holds. A check that failed is tried again."""
        held = {k: v for k, v in record.get("checks", {}).items() if not v.get("failed")}
        given = {"samples": self._settings.samples, "forgetting": self._settings.general_data}
        kept = [name for name, value in given.items() if value is None and name in held]
        return self._plan.only([n for n in self._plan.lacking({"checks": held}) if n not in kept])

    def _outputs(self, plan: CheckPlan, model: Path) -> list[Outputs]:
        settings, placement, found = self._settings, self._inputs.placement, []
        exported = task_spec(model, self._scratch, settings.seq_len, settings.trust_remote_code)
        original = self._inputs.task
        original = original._replace(arguments={**original.arguments, "renewed": []})
        for name, spec in (("original", original), ("exported", exported)):
            progress = functools.partial(
                self._listener.progress, 1, 1, f"checking the {name} model"
            )
            found.append(Examiner(plan.work, settings, placement, progress).outputs_of(spec))
        return found

    def _renew(self, path: Path, make: Callable[[Record], bytes], old: Record, new: Record) -> None:
        if path.exists() and path.read_bytes() != make(old):
            self._listener.say(f"{path} has been edited, so it is left without the new results.")
        elif content := make(new):
            write_whole(path, content)
        else:
            path.unlink(missing_ok=True)
