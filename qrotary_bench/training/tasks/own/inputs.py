"""The user's function, called once for each seed in the parent, and written out for the runs.

So all rows of a seed get the same model and batches, and a worker imports nothing of the user's.
"""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from qrotary_bench.data.options import Rules
from qrotary_bench.errors import InputError
from qrotary_bench.rotary.plan.parameters import make_plan
from qrotary_bench.training.settings import RunSettings
from qrotary_bench.training.tasks.own.finding import TaskFunction
from qrotary_bench.training.tasks.own.made import Made
from qrotary_bench.training.tasks.own.objects.fingerprint import fingerprint
from qrotary_bench.training.tasks.spec import TaskSpec


class OwnInputs:
    """`joined` are the seeds of the runs in `--out`, whose task is made to see if it changed."""

    def __init__(
        self, settings: RunSettings, name: str, function: TaskFunction, joined: Sequence[int]
    ) -> None:
        self._settings, self._name, self._function, self._joined = settings, name, function, joined
        self._first = [Made(function, name, settings.seeds[0])]
        first = self._first[0]
        self.skeleton, self.positions = first.skeleton, first.findings.positions
        self._doubtful = first.findings.doubtful_examples
        self._metrics, self._model_digest = list(first.metrics), first.digest

    def write_data(
        self, folder: Path, wanted: int | None, earlier: dict[str, Any] | None
    ) -> dict[str, Any]:
        """One model at a time is in memory, and none once the runs start."""
        settings, digests, accounts = self._settings, {}, []
        wanted = settings.steps and settings.steps * settings.grad_accum
        for seed in dict.fromkeys([*settings.seeds, *self._joined]):
            made = self._first.pop() if self._first else Made(self._function, self._name, seed)
            if list(made.metrics) != self._metrics or _shapes(made.skeleton) != _shapes(
                self.skeleton
            ):
                raise InputError(
                    f"{self._name} gives other metrics, or a model of another shape, for seed "
                    f"{seed} than for {settings.seeds[0]}. A row is a mean over seeds, so let only "
                    "the weights and the data depend on the seed."
                )
            splits = made.write(folder / f"task-{seed}", seed, wanted, settings)
            # Which training batches are read depends on the settings, so those count apart.
            digests[str(seed)] = {
                "task": fingerprint([made.digest, splits.digests["heldout"]]),
                "train": fingerprint([splits.digests["train"], splits.digests["validation"]]),
            }
            del made
            if seed in settings.seeds:
                accounts.append(splits)
            else:
                shutil.rmtree(folder / f"task-{seed}")
        names, rules = accounts[0].entries, earlier.get("rules", 1) if earlier else Rules.version
        return {
            "rules": rules,
            "unread": rules >= 3 and any(each.unread for each in accounts),
            "source": f"the batches of {self._name}",
            "digest": fingerprint(digests[str(settings.seeds[0])]),
            "by_seed": digests,
            "sequences": {n: min(len(each.entries[n]) for each in accounts) for n in names},
            "examples": {n: sum(entry.examples for entry in names[n]) for n in names},
            "metrics": self._metrics,
            "doubtful_examples": self._doubtful,
            "trains_on_heldout": any(
                set(each.digests["train"]) & set(each.digests["heldout"]) for each in accounts
            ),
        }

    def write_model(self, folder: Path) -> dict[str, Any]:
        """`write_data` has. Whether the weights are pretrained, only the user knows."""
        count = sum(parameter.numel() for parameter in self.skeleton.parameters())
        facts = {"digest": self._model_digest, "parameters": count, "pretrained": None}
        packed = make_plan(self.skeleton, self._settings.rotation()).packed
        facts["packed_parameters"] = sum(parameter.numel() for parameter in packed)
        return {**facts, "class": type(self.skeleton).__name__, **self._outside_blocks()}

    def describe(self, data: dict[str, Any]) -> str:
        counts = [
            f"{count:,} {name} batches of {data['examples'][name]:,} examples in all"
            for name, count in data["sequences"].items()
            if count and (name != "validation" or len(self._settings.lr) > 1)
        ]
        lines = [f"{self._name} gives {', '.join(counts)}."]
        lines += ["No more are read, so a run ends when it has had them all."] * data["unread"]
        outside = self._outside_blocks()
        for key, how in (("heads", "Trained at every step"), ("fixed", "Trained only by full")):
            lines += [f"{how}: {', '.join(outside[key])}."] * bool(outside[key])
        leak = "Warning: a held-out batch is also in train, which flatters the held-out loss."
        return "\n".join(lines + [leak] * data["trains_on_heldout"])

    def spec(self, folder: Path, seed: int) -> TaskSpec:
        arguments = {"folder": str(folder / f"task-{seed}"), "python": sys.implementation.cache_tag}
        return TaskSpec(f"{__package__}.opened:OwnTask", arguments)

    def _outside_blocks(self) -> dict[str, list[str]]:
        """The modules that a rotation trains throughout, and those that it never does."""
        plan = make_plan(self.skeleton, self._settings.rotation())
        heads, rotated = set(plan.throughout), {p for b in plan.blocks for p in b.parameters}
        found: dict[str, dict[str, None]] = {"heads": {}, "fixed": {}}
        for name, parameter in self.skeleton.named_parameters():
            if parameter.requires_grad and parameter not in rotated:
                owner = name.removesuffix(".weight").removesuffix(".bias")
                found["heads" if parameter in heads else "fixed"][owner] = None
        return {key: list(names) for key, names in found.items()}


def _shapes(model: nn.Module) -> list[Any]:
    return [(name, p.shape, p.requires_grad) for name, p in model.named_parameters()]
