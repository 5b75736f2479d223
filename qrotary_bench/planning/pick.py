"""`pick`: searching for the best configuration within the budgets, as a command and as Python."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import pandas as pd

from qrotary_bench.backends.registry import build_backend_map
from qrotary_bench.backends.spec import DEFAULT_BACKEND, RunSpec
from qrotary_bench.errors import InputError, UnavailableError, one_line
from qrotary_bench.models.served.plan import planned_matrices
from qrotary_bench.planning.advice import explain_shortfall, resource_notes
from qrotary_bench.planning.budgets import (
    Budgets,
    Candidate,
    Fitter,
    baseline_table,
    describe,
    format_excess,
    leanest,
    search_space,
)
from qrotary_bench.planning.planner import Request, resolve_request
from qrotary_bench.planning.recipes import Recipes, write_recipes
from qrotary_bench.planning.scores import (
    Score,
    combine_scores,
    probe_layer,
    scores_from_report,
    with_speed_bound,
)
from qrotary_bench.planning.serving import refusal
from qrotary_bench.planning.settings import PickSettings
from qrotary_bench.planning.sharded import make_planner
from qrotary_bench.planning.target import CUDA_NOTE
from qrotary_bench.reports.records import REFERENCE
from qrotary_bench.training.inputs import with_overrides

_CHECKPOINTING_TIME = 4 / 3  # One more forward through the half of the model that backward covers.
_NF4, _DEFAULT = RunSpec.parse("bnb-nf4"), RunSpec.parse(DEFAULT_BACKEND)
_PROBE_FACTOR = 2  # Output errors within this factor may rank otherwise on a real model.
_SMALLER = 0.9  # A format is worth comparing if its weights take under this share of the bytes.
_SETTINGS = ("active_blocks", "checkpointing", "embeddings", "adapter_rank", "offload_activations")
_COLUMNS = ["backend", "chosen", *_SETTINGS[:3], "need_bytes", "reason", *_SETTINGS[3:]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choice:
    """The backend and the settings that `pick_backend` chose.

    Apply them with `qr.load_rotary(name, choice.backend, **choice.options)`, or with `qr.rotate`
    unless you gave `ranks`. If `checkpointing` is true, call `qr.checkpoint_blocks` with
    `offload_activations`, as `python` shows.
    """

    backend: str
    active_blocks: int | None
    checkpointing: bool
    embeddings: str
    options: dict[str, Any]
    need_bytes: int
    budget_bytes: int
    host_bytes: int = 0
    disk_bytes: int = 0  # For the master weights, and on a CPU any offloaded activations.
    offload_activations: bool = False
    sent_bytes_per_step: int = 0  # By each rank.
    command: str = dataclasses.field(repr=False)
    train_command: str = dataclasses.field(repr=False, default="")
    python: str = dataclasses.field(repr=False)
    notes: list[str] = dataclasses.field(repr=False)
    candidates: pd.DataFrame = dataclasses.field(repr=False, compare=False)
    baselines: pd.DataFrame = dataclasses.field(
        repr=False, compare=False, default_factory=pd.DataFrame
    )


def pick_backend(model: Any = None, memory: str | int | None = None, **options: Any) -> Choice:
    """Choose the backend, active blocks, checkpointing and embeddings for a memory budget.

    `model` is as for `estimate`, and the other arguments are the flags of `qrotary-bench pick`.
    If nothing fits, raises an `UnavailableError` that says by how much, and what would fit.
    """
    budget = None if memory is None else str(memory)
    request = resolve_request(PickSettings, model, {**options, "memory": budget})
    search = Search(request, lambda message: None)
    if search.choice is None:
        raise UnavailableError(search.explain_shortfall())
    return search.choice


class Search:
    """Tries configurations from the most preferred down, and stops at the first that fits.

    `choice` is None if none does. `table` says why each backend won or lost.
    """

    def __init__(self, request: Request[PickSettings], log: Callable[[str], None]) -> None:
        name, settings, self._given = request.model.name, request.settings, request.given
        self._checkpoint_dtype = request.model.dtype  # Building the model resets it to fp32.
        budgets = Budgets.for_pick(settings, request.target, log)
        measured, measured_on = (
            scores_from_report(settings.report) if settings.report else (None, name)
        )
        if measured_on != name:
            log(f"The report was measured on {measured_on}, not on {name}.")
        if measured and settings.backends == PickSettings.backends:
            settings = dataclasses.replace(settings, backends=tuple(measured))
        self._planner = planner = make_planner(dataclasses.replace(request, settings=settings), log)
        self._fitter = fitter = Fitter(planner, budgets)
        self._prefer, self._excluded = settings.prefer, dict[RunSpec, str]()
        self._spaces = {s: search_space(s, settings, planner.empty_model) for s in planner.specs}
        by_content = {spec.given.content: score for spec, score in (measured or {}).items()} or None
        self._scores = {s: score for s in planner.specs if (score := self._score(s, by_content))}
        if not self._scores:
            raise InputError(f"No backend can be ranked. {' '.join(set(self._excluded.values()))}")
        self._flattered = [] if measured else self._rank_behind_default()
        self._emulated = {spec for spec in self._scores if self._is_emulated_on_gpu(spec)}
        candidates = [Candidate(s, variant) for s in self._scores for variant in self._spaces[s]]
        self._order = sorted(candidates, key=lambda c: (self._last_resorts(c), self._sort_key(c)))
        roomy = (c for c in self._order if self._fits(c) and not fitter.is_tight(c))
        self._winner = winner = next(roomy, None) or next(filter(self._fits, self._order), None)
        self.table = pd.DataFrame([self._row(spec) for spec in planner.specs], columns=_COLUMNS)
        native = [spec for spec in self._scores if spec not in self._emulated] or self._scores
        self._best = winner or fitter.nearest(map(self._leanest, native))
        self.baselines = baseline_table(fitter, self._best.settings)
        self.choice = None
        if winner:
            recipes = write_recipes(winner, self._rivals(winner), fitter)
            self.choice = _make_choice(winner, recipes, fitter, self.table, self.baselines)
            if (first := next(filter(self._fits, self._order))) != winner:
                share = fitter.fit(first).need.device / fitter.device_budget
                self.choice.notes.append(
                    f"{first.spec.label} with {describe(first.settings)} ranks higher, but would "
                    f"fill {share:.0%} of the memory. To take it anyway: "
                    f"{write_recipes(first, [], fitter).train}"
                )

    @property
    def label(self) -> str:
        """The backend that was chosen, or that came nearest to fitting."""
        return self._best.spec.backend.label

    def explain_shortfall(self) -> str:
        return explain_shortfall(self._fitter, self._best, self.baselines)

    def _score(self, spec: RunSpec, measured: dict[str, Score] | None) -> Score | None:
        """Score a backend, or else note in `_excluded` why it has no score."""
        planner, target, settings = self._planner, self._planner.target, self._spaces[spec][0]
        by_speed = self._prefer == "speed"
        if by_speed and measured is None and not (target.is_local or target.gpu):
            raise InputError(
                "--prefer speed cannot time a GPU that is not in this machine. Name it with --gpu, "
                "or give a --report that was made on it."
            )
        shapes = planner.inventory(settings).shapes
        shape = max(shapes, key=lambda shape: shape[0] * shape[1] * shapes[shape])
        workload = shape, settings.batch_size * settings.seq_len, target.local_device, target.dtype
        try:
            if settings.serve and (reason := self._serving_refusal(spec, settings)):
                self._excluded[spec] = reason
                return None
            parts = planner.inventories(spec, settings)
            backends = [target.local_backend(member) for member in parts]
            if measured is None:
                how = by_speed and target.is_local, self._checkpoint_dtype
                probes = [probe_layer(b, *workload, *how) for b in backends]
                score = combine_scores(probes, [p.num_quantized_weights for p in parts.values()])
                return with_speed_bound(score, self._speed_bound(spec)) if target.gpu else score
        except Exception as error:  # It is unavailable, or a plug-in's code failed.
            self._excluded[spec] = f"It cannot run: {one_line(error)}"
            return None
        reported = measured.get(spec.given.content)
        if reported is None or (by_speed and reported.time is None):
            self._excluded[spec] = f"The report has no {self._prefer} for it."
            return None
        return reported

    def _serving_refusal(self, spec: RunSpec, settings: PickSettings) -> str | None:
        model, backends = self._planner.empty_model, build_backend_map(spec.backend)
        matrices = planned_matrices(model, backends, settings.rotation())
        return refusal(str(settings.serve), model, matrices)

    def _rank_behind_default(self) -> list[RunSpec]:
        """Rank `train`'s default first among the formats that the probe cannot tell from it.

        Gaussian data has no outliers, and so flatters integer formats. Return those that moved.
        """
        if not (default := self._scores.get(_DEFAULT)):
            return []
        scores, behind = self._scores, math.nextafter(default.loss, math.inf)
        near = [s for s in scores if default.loss / _PROBE_FACTOR < scores[s].loss < default.loss]
        scores.update({spec: scores[spec]._replace(loss=behind) for spec in near})
        return near

    def _rivals(self, winner: Candidate) -> list[RunSpec]:
        """Return what to compare the winner with: dense and a smaller format, if they fit."""
        if self._fitter.target.world_size > 1:
            return []
        planner, settings = self._planner, winner.settings

        def size(spec: RunSpec) -> int:
            return planner.quantized_bytes(planner.inventories(spec, settings))

        def fits(spec: RunSpec) -> bool:
            return self._fitter.fits(Candidate(spec, settings), Candidate(spec, settings))

        usable = [s for s in self._scores if settings in self._spaces[s] and not s.overrides]
        usable = [s for s in usable if s not in self._emulated and s != winner.spec]
        smaller = [s for s in usable if size(s) < _SMALLER * size(winner.spec)]
        nearest = sorted(smaller, key=lambda spec: self._scores[spec].loss)[:1]
        return [*filter(fits, [s for s in usable if s.label == REFERENCE] + nearest)]

    def _speed_bound(self, spec: RunSpec) -> float | None:
        """Bound the speed with the fewest blocks active, where the format matters most."""
        variants = [s for s in self._spaces[spec] if not self._is_fallback(Candidate(spec, s))]
        return self._planner.speed_bound(spec, variants[0])

    def _is_emulated_on_gpu(self, spec: RunSpec) -> bool:
        target, parts = self._planner.target, self._planner.inventories(spec, self._spaces[spec][0])
        return bool(target.gpu) and any(map(target.emulates, parts))

    def _is_fallback(self, candidate: Candidate) -> bool:
        """Return whether it trains LoRA alone, where the options imply rotation with LoRA."""
        explicit = with_overrides(candidate.spec, self._given).adapter_rank is not None
        can_rotate = self._spaces[candidate.spec][-1].mode.rotates
        return can_rotate and not explicit and not candidate.settings.mode.rotates

    def _last_resorts(self, candidate: Candidate) -> tuple[bool, ...]:
        """Flag an emulated format, one less accurate than NF4, LoRA alone, and offloading."""
        nf4, score = self._scores.get(_NF4), self._scores[candidate.spec]
        inaccurate = self._prefer == "loss" and nf4 is not None and score.loss > nf4.loss
        offloads = bool(candidate.settings.offload_activations)
        return candidate.spec in self._emulated, inaccurate, self._is_fallback(candidate), offloads

    def _sort_key(self, candidate: Candidate) -> tuple[float, ...]:
        score, settings = self._scores[candidate.spec], candidate.settings
        quantized_embeddings, blocks = settings.embeddings == "packed", settings.active_blocks or 0
        time = score.time_bucket(_CHECKPOINTING_TIME if settings.checkpointing else 1)
        if self._prefer == "speed":
            checkpointing = bool(settings.checkpointing)
            return time, score.loss, checkpointing, quantized_embeddings, blocks, score.tiebreak
        return score.loss, quantized_embeddings, -blocks, score.tiebreak, time

    def _fits(self, candidate: Candidate) -> bool:
        spec, settings = candidate
        same_mode = [s for s in self._spaces[spec] if s.mode.rotates == settings.mode.rotates]
        alike = [s for s in same_mode if s.offload_activations == settings.offload_activations]
        return self._fitter.fits(candidate, Candidate(spec, leanest(alike)[0]))

    def _leanest(self, spec: RunSpec) -> Candidate:
        return self._fitter.nearest(Candidate(spec, s) for s in leanest(self._spaces[spec]))

    def _row(self, spec: RunSpec) -> dict[str, Any]:
        row = {"backend": spec.label, "chosen": False}
        if spec in self._excluded:
            return {**row, "reason": self._excluded[spec]}
        winner, score = self._winner, self._scores[spec]
        text = {"loss": "loss_text", "speed": "speed_text"}[self._prefer]
        if winner and spec == winner.spec:
            candidate, reason = winner, f"Chosen, with {getattr(score, text)}."
        elif winner and spec in self._emulated and winner.spec not in self._emulated:
            reason = "It is emulated on that GPU, which lacks its kernels or its arithmetic."
            return {**row, "reason": reason}
        else:
            first = next(candidate for candidate in self._order if candidate.spec == spec)
            if (
                winner
                and winner.spec == _DEFAULT
                and spec in self._flattered
                and text == "loss_text"
            ):
                reason = (
                    f"Its output error is too close to that of {_DEFAULT.label}, train's default."
                )
                return {**row, "reason": reason}
            if winner and self._sort_key(first)[0] > self._sort_key(winner)[0]:
                worse, best = getattr(score, text), getattr(self._scores[winner.spec], text)
                return {**row, "reason": f"Worse in {self._prefer}: {worse}, against {best}."}
            candidate = self._leanest(spec)
            excess = self._fitter.fit(candidate).excess
            if excess or winner is None:
                reason = f"Does not fit: its smallest configuration needs {format_excess(excess)}."
            else:
                fitting = (c for c in self._order if c.spec == spec and self._fits(c))
                candidate = next((c for c in fitting if not self._fitter.is_tight(c)), candidate)
                reason = self._explain_runner_up(candidate, winner)
        row |= {name: getattr(candidate.settings, name) for name in _SETTINGS}
        need = self._fitter.fit(candidate).need.device
        return {**row, "chosen": candidate is winner, "need_bytes": need, "reason": reason}

    def _explain_runner_up(self, candidate: Candidate, winner: Candidate) -> str:
        score, best = self._scores[candidate.spec], self._scores[winner.spec]
        if self._fitter.is_tight(candidate) and not self._fitter.is_tight(winner):
            share = self._fitter.fit(candidate).need.device / self._fitter.device_budget
            return f"Too tight: its smallest configuration needs {share:.0%} of the memory."
        if self._sort_key(candidate) == self._sort_key(winner):
            return f"Ties with {winner.spec.label}, which is listed first."
        tied = self._sort_key(candidate)[0] == self._sort_key(winner)[0]
        if tied and score.loss > best.loss:
            return f"Ties on speed, but has {score.loss_text}, against {best.loss_text}."
        if tied and candidate.settings == winner.settings and score.tiebreak > best.tiebreak:
            return f"Ties with {winner.spec.label}, which {best.tiebreak_text}."
        if candidate.settings == winner.settings:
            lead = "Ties on loss, but has" if tied else "Worse in speed:"
            return f"{lead} {score.speed_text}, against {best.speed_text}."
        return f"Fits only with {describe(candidate.settings)}."


def _make_choice(
    winner: Candidate,
    recipes: Recipes,
    fitter: Fitter,
    table: pd.DataFrame,
    baselines: pd.DataFrame,
) -> Choice:
    settings, prediction, need, _ = fitter.fit(winner)
    notes = [
        *resource_notes(fitter, winner),
        f"These figures are for batches of {settings.batch_size} x {settings.seq_len} tokens. In "
        "your own loop, take the loss from qr.next_token_loss, as train does: full logits need "
        "more memory.",
    ]
    if settings.serve:
        notes.append(f"train ends with the export command, whose folder is for {settings.serve}.")
    if settings.compute_dtype == "fp16":
        notes.append("In your own loop, use torch.autocast in float16 and a GradScaler.")
    if fitter.is_tight(winner):
        notes.append(
            "Nothing fits with room to spare. If this runs out of memory, lower --batch-size and "
            "raise --grad-accum."
        )
    if not fitter.target.on_cpu:
        notes.append(
            "These are estimates, by a method that was checked only on an H100 and an H200."
        )
        notes += filter(None, [prediction["detail"].removeprefix(CUDA_NOTE).strip()])
    return Choice(
        backend=winner.spec.backend.shortest,
        active_blocks=settings.active_blocks,
        checkpointing=bool(settings.checkpointing),
        offload_activations=bool(settings.offload_activations),
        embeddings=str(settings.embeddings),
        options=recipes.options,
        need_bytes=need.device,
        budget_bytes=fitter.device_budget,
        host_bytes=need.host,
        disk_bytes=need.disk,
        sent_bytes_per_step=prediction.get("sent_bytes_per_step", 0),
        command=recipes.compare or recipes.train,
        train_command=recipes.train,
        python=recipes.python,
        notes=notes,
        candidates=table,
        baselines=baselines,
    )
