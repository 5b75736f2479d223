"""The model, the data and the settings of a command, checked and prepared before any training."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from qrotary_bench.errors import InputError
from qrotary_bench.machine.devices import Placement
from qrotary_bench.options import recorded_values
from qrotary_bench.rotary.schedule import Schedule, make_schedule
from qrotary_bench.training.defaults import (
    default_rate,
    with_compile,
    with_length,
    with_rotation,
    with_safeguards,
)
from qrotary_bench.training.row_options import check_map, row_settings
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.training.tasks.base import TaskInputs
from qrotary_bench.training.tasks.registry import task_inputs
from qrotary_bench.training.tasks.spec import TaskSpec

S = TypeVar("S", bound=RunSettings)


@dataclasses.dataclass(frozen=True)
class PreparedInputs(Generic[S]):
    settings: S  # With every default settled.
    placement: Placement
    source: TaskInputs
    task: TaskSpec  # Of the first seed.
    shared: dict[str, Any]  # The part of every record that says what was run.
    schedule: Schedule
    compiles_unasked: bool = False  # The run then goes on uncompiled if compiling fails.
    notes: tuple[str, ...] = ()  # On settings that were changed to fit the memory.

    @property
    def begun_early(self) -> bool:
        """By a release whose adapters left experts out, and did not follow `--lr`."""
        return self.shared["data"].get("rules", 3) < 3

    def schedule_of(self, spec: str) -> Schedule:
        """Under the row's own options."""
        own = row_settings(spec, self.settings).rotation(seed=self.settings.seeds[0])
        return make_schedule(self.schedule.sizes, own)

    def rates(self, spec: str) -> tuple[float, ...]:
        """Those of a backend's runs. With no active block, they are the adapters'."""
        schedule = self.schedule_of(spec)
        fixed = schedule.settings.adapter_lr and not schedule.settings.rotates
        return self.settings.lr if self.settings.lr and not fixed else (default_rate(schedule),)

    def announce(self, say: Callable[[str], None]) -> None:
        """What was read, and what the user should know before waiting for a run."""
        for line in (*self.source.describe(self.shared["data"]).splitlines(), *self.notes):
            say(line)
        if self.compiles_unasked:
            say(
                "The blocks are compiled, so the first steps are slow. --no-compile turns that off."
            )
        short = self.settings.steps and self.schedule.too_short(self.settings.steps)
        for warning in filter(None, (short, self.placement.warning())):
            say(f"Warning: {warning}")


def prepare(
    settings: S,
    placement: Placement,
    scratch: Path,
    epochs: float | None = None,
    ranks: int = 1,
    earlier: Mapping[str, Any] | None = None,
    specs: Sequence[str] = (),
    make_source: Callable[[S], tuple[S, TaskInputs]] | None = None,
) -> PreparedInputs[S]:
    """With `epochs`, all the data is read, and it sets the steps.

    `earlier` is the record of a run that this one continues or joins. `specs` are the backends
    that will run. `make_source` gives the user's own task, and the settings that it implies.
    """
    if not settings.seeds or len(set(settings.seeds)) < len(settings.seeds):
        raise InputError("--seeds needs one or more different seeds, such as 0,1,2.")
    settings, source = (
        make_source(settings) if make_source else (settings, task_inputs(settings, earlier))
    )
    settings, schedule = with_rotation(settings, source.skeleton)
    for spec in specs:
        check_map(spec, settings, source.skeleton)
    per_step, wanted = settings.batch_size * settings.grad_accum * ranks, None
    if epochs is None:
        settings = with_length(settings, schedule)
        wanted = (settings.steps or 0) * per_step
    data = source.write_data(scratch, wanted, earlier["data"] if earlier else None)
    settings = dataclasses.replace(settings, seq_len=settings.seq_len or data["longest"])
    if data.get("unread") and not settings.steps:  # Or it would repeat batches before the rest.
        settings = dataclasses.replace(settings, steps=data["sequences"]["train"] // per_step)
    if epochs is not None:
        steps = math.ceil(epochs * data["sequences"]["train"] / per_step)
        settings = with_length(dataclasses.replace(settings, steps=steps), schedule)
    settings = with_safeguards(settings)
    asked, settings = settings.compile, with_compile(settings, schedule, data, earlier)
    settings = dataclasses.replace(settings, lr=tuple(dict.fromkeys(settings.lr)))
    if len(settings.lr) > 1 and not data["sequences"]["validation"]:
        raise InputError("There is too little data to choose among rates. Give more, or one --lr.")
    model = {} if settings.dry_run else source.write_model(scratch)  # That reads every weight.
    shared = {"settings": recorded_values(settings), "model": model, "data": data}
    schedule = make_schedule(schedule.sizes, settings.rotation(seed=settings.seeds[0]))
    task = source.spec(scratch, settings.seeds[0])
    unasked = bool(settings.compile and not asked and settings.may_compile_unasked)
    return PreparedInputs(settings, placement, source, task, shared, schedule, unasked)
