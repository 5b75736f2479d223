"""`pick`: the best set-up that fits a memory budget."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import pandas as pd
import torch

from qrotary_bench.backends.maps.rows import content_of, shortest
from qrotary_bench.errors import InputError, UnavailableError, one_line
from qrotary_bench.machine.host import available_bytes
from qrotary_bench.planning.choice import Choice, make_choice
from qrotary_bench.planning.estimate import Planner, Request, resolve
from qrotary_bench.planning.runtime import cuda_need
from qrotary_bench.planning.scores import Score, blended, from_report, probe
from qrotary_bench.planning.settings import PickSettings
from qrotary_bench.planning.setups import describe, search_space
from qrotary_bench.training.row_options import backend_part
from qrotary_bench.units import parse_size, size

_CHECKPOINTING_TIME = 4 / 3  # One more forward through the half of the model that backward covers.

_COLUMNS = [
    "backend",
    "chosen",
    "active_blocks",
    "checkpointing",
    "embeddings",
    "need_bytes",
    "reason",
    "adapter_rank",
]
_SEARCHED = ("active_blocks", "checkpointing", "embeddings", "adapter_rank")


def pick_backend(model: Any = None, memory: str | int | None = None, **options: Any) -> Choice:
    """Choose the backend, active blocks, checkpointing and embeddings for a memory budget.

    `model` is as for `estimate`, and the other arguments are the flags of `qrotary-bench pick`.
    Raises `UnavailableError`, saying by how much, if nothing fits.
    """
    budget = None if memory is None else str(memory)
    request = resolve(PickSettings, model, {**options, "memory": budget})
    search = Search(request, lambda message: None)
    if search.choice is None:
        raise UnavailableError(search.shortfall())
    return search.choice


class _Candidate(NamedTuple):
    backend: str
    settings: PickSettings


class Search:
    """Tries set-ups from the most preferred down, and stops at the first that fits."""

    def __init__(self, request: Request, say: Callable[[str], None]) -> None:
        model, settings, _ = request
        budget = parse_size(settings.memory) if settings.memory else None
        measured, source = from_report(settings.report) if settings.report else (None, model.name)
        if source != model.name:
            say(f"The report was measured on {source}, not on {model.name}.")
        if measured and settings.backends == ("all",):
            settings = dataclasses.replace(settings, backends=tuple(measured))
        self._planner = planner = Planner(request._replace(settings=settings), say)
        self._labels = planner.labels
        self._prefer, self.budget = settings.prefer, budget or _free(planner)
        self._setups = {s: search_space(s, settings, planner.skeleton) for s in planner.specs}
        self._excluded: dict[str, str] = {}
        measured = measured and {content_of(spec): score for spec, score in measured.items()}
        self._scores = {s: score for s in planner.specs if (score := self._score(s, measured))}
        if not self._scores:
            raise InputError(f"No backend can be weighed. {' '.join(set(self._excluded.values()))}")
        candidates = [_Candidate(s, setup) for s in self._scores for setup in self._setups[s]]
        self._order = sorted(candidates, key=lambda c: (self._is_fallback(c), self._rank(c)))
        self._winner = next(filter(self._fits, self._order), None)
        self.table = pd.DataFrame([self._row(spec) for spec in planner.specs], columns=_COLUMNS)
        self.choice = None
        if self._winner:
            need = self._need(self._winner)
            self.choice = make_choice(
                shortest(backend_part(self._winner.backend)),
                self._winner.settings,
                need,
                self.budget,
                self.table,
            )

    def shortfall(self) -> str:
        least = min((self._leanest(spec) for spec in self._scores), key=self._need)
        need, label = self._need(least), self._labels[least.backend]
        return (
            f"Nothing fits in {size(self.budget)}. The leanest set-up, {label} with "
            f"{describe(least.settings)}, needs {size(need)}: {size(need - self.budget)} more. "
            "Lower --batch-size or --seq-len, or use a smaller model."
        )

    def _score(self, spec: str, measured: dict[str, Score] | None) -> Score | None:
        planner, clock = self._planner, self._prefer == "speed"
        if clock and measured is None and not planner.is_here:
            raise InputError("Speed cannot be probed without that GPU. Give a --report made on it.")
        shapes = planner.inventory(self._setups[spec][0]).shapes
        shape = max(shapes, key=lambda shape: shape[0] * shape[1] * shapes[shape])
        tokens = planner.settings.batch_size * planner.settings.seq_len
        try:
            shares = planner.shares(spec, self._setups[spec][0])
            backends = [planner.backend(member) for member in shares]
            if measured is None:
                own = [
                    probe(b, shape, tokens, planner.device, planner.dtype, clock) for b in backends
                ]
                return blended(own, [share.packed_weights for share in shares.values()])
        except Exception as error:  # Unavailable, or a plug-in's own code.
            self._excluded[spec] = f"It cannot run: {one_line(error)}"
            return None
        score = measured.get(content_of(spec))
        if score is None or (clock and score.time is None):
            self._excluded[spec] = f"The report has no {self._prefer} for it."
            return None
        return score

    def _is_fallback(self, candidate: _Candidate) -> bool:
        """Adapters that nobody asked for are chosen only if no rotation fits."""
        return candidate.settings.adapter_rank != self._setups[candidate.backend][-1].adapter_rank

    def _rank(self, candidate: _Candidate) -> tuple[Any, ...]:
        score, settings = self._scores[candidate.backend], candidate.settings
        packed, blocks = settings.embeddings == "packed", settings.active_blocks or 0
        time = score.time_class(_CHECKPOINTING_TIME if settings.checkpointing else 1)
        if self._prefer == "speed":
            return time, score.loss, bool(settings.checkpointing), packed, blocks
        return score.loss, packed, -blocks, time

    def _fits(self, candidate: _Candidate) -> bool:
        return self._floor(candidate) <= self.budget and self._need(candidate) <= self.budget

    def _floor(self, candidate: _Candidate) -> int:
        """A need that takes no trace: the weights, and the active ones' gradients and state."""
        inventory = self._planner.inventory(candidate.settings)
        packed = self._planner.packed_bytes(self._planner.shares(*candidate))
        active = sum(sorted(inventory.block_sizes)[: candidate.settings.rotation().most_blocks])
        extra = 12 if candidate.settings.optimizer == "adamw" else 3
        return self._seen(packed + inventory.dense_bytes + extra * active)

    def _need(self, candidate: _Candidate) -> int:
        row = self._planner.row(*candidate)
        on_cpu = self._planner.target.type == "cpu"
        return row["peak_rss_bytes"] if on_cpu else self._seen(row["peak_device_bytes"])

    def _seen(self, tensors: int) -> int:
        if self._planner.target.type == "cpu":
            return self._planner.resident(tensors)
        return cuda_need(tensors)

    def _leanest(self, spec: str) -> _Candidate:
        """Adapters can take more than one small block does."""
        lean = [s for s in self._setups[spec] if (s.active_blocks or 0) <= 1] or self._setups[spec]
        recomputing = [setup for setup in lean if setup.checkpointing] or lean
        return min((_Candidate(spec, setup) for setup in recomputing), key=self._need)

    def _row(self, spec: str) -> dict[str, Any]:
        label = self._labels[spec]
        if spec in self._excluded:
            return {"backend": label, "chosen": False, "reason": self._excluded[spec]}
        winner, own = self._winner, self._scores[spec]
        figure = {"loss": "loss_text", "speed": "speed_text"}[self._prefer]
        if winner and spec == winner.backend:
            candidate, reason = winner, f"Chosen, with {getattr(own, figure)}."
        else:
            first = next(candidate for candidate in self._order if candidate.backend == spec)
            if winner and self._rank(first)[0] > self._rank(winner)[0]:
                theirs = getattr(self._scores[winner.backend], figure)
                reason = f"Worse in {self._prefer}: {getattr(own, figure)}, against {theirs}."
                return {"backend": label, "chosen": False, "reason": reason}
            candidate = self._leanest(spec)
            over = self._need(candidate) - self.budget
            if over > 0 or winner is None:
                reason = f"Does not fit: at its leanest it needs {size(over)} more."
            else:
                candidate = next(c for c in self._order if c.backend == spec and self._fits(c))
                reason = self._narrow_loss(candidate, winner)
        settings = {name: getattr(candidate.settings, name) for name in _SEARCHED}
        row = {"backend": label, "chosen": candidate is winner, "need_bytes": self._need(candidate)}
        return {**row, **settings, "reason": reason}

    def _narrow_loss(self, candidate: _Candidate, winner: _Candidate) -> str:
        own, theirs = self._scores[candidate.backend], self._scores[winner.backend]
        if self._rank(candidate) == self._rank(winner):
            return f"Ties with {self._labels[winner.backend]}, which is listed first."
        tied = self._rank(candidate)[0] == self._rank(winner)[0]
        if tied and own.loss > theirs.loss:
            return f"Ties on speed, but has {own.loss_text}, against {theirs.loss_text}."
        if candidate.settings == winner.settings:
            lead = "Ties on loss, but has" if tied else "Worse in speed:"
            return f"{lead} {own.speed_text}, against {theirs.speed_text}."
        return f"Fits only with {describe(candidate.settings)}."


def _free(planner: Planner) -> int:
    if not planner.is_here:
        raise InputError(f"There is no {planner.target} here to ask. Give its size as --memory.")
    if planner.target.type == "cuda":
        return torch.cuda.mem_get_info(planner.target.index or 0)[0]
    return available_bytes()
