"""`pick`: the best set-up that fits the budgets."""

import dataclasses
from collections.abc import Callable
from typing import Any

import pandas as pd

from qrotary_bench.backends.maps.rows import content_of, shortest
from qrotary_bench.errors import InputError, UnavailableError, one_line
from qrotary_bench.planning.budgets.fitting import Candidate, Fitter
from qrotary_bench.planning.budgets.limits import Limits, excess_text
from qrotary_bench.planning.budgets.peers import peer_table
from qrotary_bench.planning.budgets.statement import shortfall
from qrotary_bench.planning.choice import Choice, make_choice
from qrotary_bench.planning.planner import Request, resolve
from qrotary_bench.planning.scores import Score, blended, bounded, from_report, probe
from qrotary_bench.planning.settings import PickSettings
from qrotary_bench.planning.setups import describe, leanest, search_space
from qrotary_bench.planning.sharded.planner import planner_for
from qrotary_bench.training.row_options import backend_part, row_settings

_CHECKPOINTING_TIME = 4 / 3  # One more forward through the half of the model that backward covers.

_QLORA_FORMAT = "bnb-nf4"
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
    Raises `UnavailableError`, saying by how much and what would, if nothing fits.
    """
    budget = None if memory is None else str(memory)
    request = resolve(PickSettings, model, {**options, "memory": budget})
    search = Search(request, lambda message: None)
    if search.choice is None:
        raise UnavailableError(search.shortfall())
    return search.choice


class Search:
    """Tries set-ups from the most preferred down, and stops at the first that fits."""

    def __init__(self, request: Request, say: Callable[[str], None]) -> None:
        model, settings, target, self._given = request
        limits = Limits.to_pick(settings, target, say)
        measured, source = from_report(settings.report) if settings.report else (None, model.name)
        if source != model.name:
            say(f"The report was measured on {source}, not on {model.name}.")
        if measured and settings.backends == ("all",):
            settings = dataclasses.replace(settings, backends=tuple(measured))
        self._planner = planner = planner_for(request._replace(settings=settings), say)
        self._fitter, self._labels = Fitter(planner, limits), planner.labels
        self._prefer, self._excluded = settings.prefer, dict[str, str]()
        self._setups = {s: search_space(s, settings, planner.skeleton) for s in planner.specs}
        measured = measured and {content_of(spec): score for spec, score in measured.items()}
        self._scores = {s: score for s in planner.specs if (score := self._score(s, measured))}
        if not self._scores:
            raise InputError(f"No backend can be weighed. {' '.join(set(self._excluded.values()))}")
        self._unreal = {spec for spec in self._scores if self._is_emulated_on_card(spec)}
        candidates = [Candidate(s, setup) for s in self._scores for setup in self._setups[s]]
        self._order = sorted(candidates, key=lambda c: (self._tier(c), self._rank(c)))
        self._winner = next(filter(self._fits, self._order), None)
        self.table = pd.DataFrame([self._row(spec) for spec in planner.specs], columns=_COLUMNS)
        real = [spec for spec in self._scores if spec not in self._unreal] or self._scores
        self._best = self._winner or self._fitter.nearest(map(self._leanest, real))
        self.baselines, self.choice = peer_table(self._fitter, self._best.settings), None
        if self._winner:
            backend = shortest(backend_part(self._winner.backend))
            self.choice = make_choice(
                backend, self._winner, self._fitter, self.table, self.baselines
            )

    def shortfall(self) -> str:
        return shortfall(self._fitter, self._best, self._labels[self._best.backend], self.baselines)

    def _score(self, spec: str, measured: dict[str, Score] | None) -> Score | None:
        planner, target, setup = self._planner, self._planner.target, self._setups[spec][0]
        by_speed = self._prefer == "speed"
        if by_speed and measured is None and not (target.is_here or target.card):
            raise InputError(
                "Speed cannot be probed without that GPU. Name it with --gpu, or give a --report "
                "made on it."
            )
        shapes = planner.inventory(setup).shapes
        shape = max(shapes, key=lambda shape: shape[0] * shape[1] * shapes[shape])
        probing = setup.batch_size * setup.seq_len, target.local, target.dtype
        try:
            shares = planner.shares(spec, setup)
            backends = [target.backend(member) for member in shares]
            if measured is None:
                own = [probe(b, shape, *probing, by_speed and target.is_here) for b in backends]
                score = blended(own, [share.packed_weights for share in shares.values()])
                return bounded(score, self._bound(spec)) if target.card else score
        except Exception as error:  # Unavailable, or a plug-in's own code.
            self._excluded[spec] = f"It cannot run: {one_line(error)}"
            return None
        found = measured.get(content_of(spec))
        if found is None or (by_speed and found.time is None):
            self._excluded[spec] = f"The report has no {self._prefer} for it."
            return None
        return found

    def _bound(self, spec: str) -> float | None:
        """With the fewest blocks active, where the format counts the most."""
        setups = [s for s in self._setups[spec] if not self._is_fallback(Candidate(spec, s))]
        return self._planner.speed_bound(spec, setups[0])

    def _is_emulated_on_card(self, spec: str) -> bool:
        target, members = self._planner.target, self._planner.shares(spec, self._setups[spec][0])
        return bool(target.card) and any(map(target.emulates, members))

    def _is_fallback(self, candidate: Candidate) -> bool:
        """Adapters alone, where no option named a method: that means a rotation with them."""
        named = row_settings(candidate.backend, self._given).adapter_rank is not None
        rotates = self._setups[candidate.backend][-1].rotates
        return rotates and not named and not candidate.settings.rotates

    def _tier(self, candidate: Candidate) -> tuple[bool, ...]:
        """Last resorts: a format that the card emulates, one that is coarser than QLoRA's, and
        adapters alone."""
        usual, own = self._scores.get(_QLORA_FORMAT), self._scores[candidate.backend]
        coarse = self._prefer == "loss" and usual is not None and own.loss > usual.loss
        return candidate.backend in self._unreal, coarse, self._is_fallback(candidate)

    def _rank(self, candidate: Candidate) -> tuple[Any, ...]:
        score, settings = self._scores[candidate.backend], candidate.settings
        packed, blocks = settings.embeddings == "packed", settings.active_blocks or 0
        time = score.time_class(_CHECKPOINTING_TIME if settings.checkpointing else 1)
        if self._prefer == "speed":
            return time, score.loss, bool(settings.checkpointing), packed, blocks
        return score.loss, packed, -blocks, time

    def _fits(self, candidate: Candidate) -> bool:
        spec, settings = candidate
        alike = [setup for setup in self._setups[spec] if setup.rotates == settings.rotates]
        return self._fitter.fits(candidate, Candidate(spec, leanest(alike)[0]))

    def _leanest(self, spec: str) -> Candidate:
        return self._fitter.nearest(Candidate(spec, setup) for setup in leanest(self._setups[spec]))

    def _row(self, spec: str) -> dict[str, Any]:
        label = self._labels[spec]
        if spec in self._excluded:
            return {"backend": label, "chosen": False, "reason": self._excluded[spec]}
        winner, own = self._winner, self._scores[spec]
        figure = {"loss": "loss_text", "speed": "speed_text"}[self._prefer]
        if winner and spec == winner.backend:
            candidate, reason = winner, f"Chosen, with {getattr(own, figure)}."
        elif winner and spec in self._unreal and winner.backend not in self._unreal:
            reason = "It is emulated on that card, which lacks its kernels or its arithmetic."
            return {"backend": label, "chosen": False, "reason": reason}
        else:
            first = next(candidate for candidate in self._order if candidate.backend == spec)
            if winner and self._rank(first)[0] > self._rank(winner)[0]:
                theirs = getattr(self._scores[winner.backend], figure)
                reason = f"Worse in {self._prefer}: {getattr(own, figure)}, against {theirs}."
                return {"backend": label, "chosen": False, "reason": reason}
            candidate = self._leanest(spec)
            excess = self._fitter.fitted(candidate).excess
            if excess or winner is None:
                reason = f"Does not fit: at its leanest it needs {excess_text(excess)}."
            else:
                candidate = next(c for c in self._order if c.backend == spec and self._fits(c))
                reason = self._narrow_loss(candidate, winner)
        settings = {name: getattr(candidate.settings, name) for name in _SEARCHED}
        need = self._fitter.fitted(candidate).need.device
        row = {"backend": label, "chosen": candidate is winner, "need_bytes": need}
        return {**row, **settings, "reason": reason}

    def _narrow_loss(self, candidate: Candidate, winner: Candidate) -> str:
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
