"""`pick`: searching for the best configuration within the budgets, as a command and as Python."""

import dataclasses
from collections.abc import Callable
from typing import Any

import pandas as pd
from transformers import PreTrainedModel

from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.errors import InputError, UnavailableError, one_line
from qrotary_bench.options import format_flags, shared_fields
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
from qrotary_bench.planning.scores import (
    Score,
    combine_scores,
    probe_layer,
    scores_from_report,
    with_speed_bound,
)
from qrotary_bench.planning.settings import PickSettings
from qrotary_bench.planning.sharded import make_planner
from qrotary_bench.planning.target import CUDA_NOTE
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.training.inputs import with_overrides
from qrotary_bench.training.settings import StepSettings
from qrotary_bench.training.tasks.causal_lm import checkpointing_method_name

_CHECKPOINTING_TIME = 4 / 3  # One more forward through the half of the model that backward covers.
_NF4 = RunSpec.parse("bnb-nf4")
_SEARCHED = ("active_blocks", "checkpointing", "embeddings")
_COLUMNS = ["backend", "chosen", *_SEARCHED, "need_bytes", "reason", "adapter_rank"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choice:
    """The backend and the settings that `pick_backend` chose.

    Apply them with `qr.load_rotary(name, choice.backend, **choice.options)`, or with `qr.rotate`
    unless you gave `ranks`. If `checkpointing` is true, turn it on yourself, as `python` shows.
    """

    backend: str
    active_blocks: int | None
    checkpointing: bool
    embeddings: str
    options: dict[str, Any]
    need_bytes: int
    budget_bytes: int
    host_bytes: int = 0
    disk_bytes: int = 0  # For the master weights.
    sent_bytes_per_step: int = 0  # By each rank.
    command: str = dataclasses.field(repr=False)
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
        self._emulated = {spec for spec in self._scores if self._is_emulated_on_gpu(spec)}
        candidates = [Candidate(s, variant) for s in self._scores for variant in self._spaces[s]]
        self._order = sorted(candidates, key=lambda c: (self._last_resorts(c), self._sort_key(c)))
        self._winner = winner = next(filter(self._fits, self._order), None)
        self.table = pd.DataFrame([self._row(spec) for spec in planner.specs], columns=_COLUMNS)
        native = [spec for spec in self._scores if spec not in self._emulated] or self._scores
        self._best = winner or fitter.nearest(map(self._leanest, native))
        self.baselines = baseline_table(fitter, self._best.settings)
        self.choice = _make_choice(winner, fitter, self.table, self.baselines) if winner else None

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
            parts = planner.inventories(spec, settings)
            backends = [target.local_backend(member) for member in parts]
            if measured is None:
                probes = [probe_layer(b, *workload, by_speed and target.is_local) for b in backends]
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
        """Flag, worst first, an emulated format, one less accurate than NF4, and LoRA alone."""
        nf4, score = self._scores.get(_NF4), self._scores[candidate.spec]
        inaccurate = self._prefer == "loss" and nf4 is not None and score.loss > nf4.loss
        return candidate.spec in self._emulated, inaccurate, self._is_fallback(candidate)

    def _sort_key(self, candidate: Candidate) -> tuple[float, ...]:
        score, settings = self._scores[candidate.spec], candidate.settings
        quantized_embeddings, blocks = settings.embeddings == "packed", settings.active_blocks or 0
        time = score.time_bucket(_CHECKPOINTING_TIME if settings.checkpointing else 1)
        if self._prefer == "speed":
            return time, score.loss, bool(settings.checkpointing), quantized_embeddings, blocks
        return score.loss, quantized_embeddings, -blocks, time

    def _fits(self, candidate: Candidate) -> bool:
        spec, settings = candidate
        same_mode = [s for s in self._spaces[spec] if s.mode.rotates == settings.mode.rotates]
        return self._fitter.fits(candidate, Candidate(spec, leanest(same_mode)[0]))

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
            if winner and self._sort_key(first)[0] > self._sort_key(winner)[0]:
                worse, best = getattr(score, text), getattr(self._scores[winner.spec], text)
                return {**row, "reason": f"Worse in {self._prefer}: {worse}, against {best}."}
            candidate = self._leanest(spec)
            excess = self._fitter.fit(candidate).excess
            if excess or winner is None:
                reason = f"Does not fit: its smallest configuration needs {format_excess(excess)}."
            else:
                candidate = next(c for c in self._order if c.spec == spec and self._fits(c))
                reason = self._explain_runner_up(candidate, winner)
        row |= {name: getattr(candidate.settings, name) for name in (*_SEARCHED, "adapter_rank")}
        need = self._fitter.fit(candidate).need.device
        return {**row, "chosen": candidate is winner, "need_bytes": need, "reason": reason}

    def _explain_runner_up(self, candidate: Candidate, winner: Candidate) -> str:
        score, best = self._scores[candidate.spec], self._scores[winner.spec]
        if self._sort_key(candidate) == self._sort_key(winner):
            return f"Ties with {winner.spec.label}, which is listed first."
        tied = self._sort_key(candidate)[0] == self._sort_key(winner)[0]
        if tied and score.loss > best.loss:
            return f"Ties on speed, but has {score.loss_text}, against {best.loss_text}."
        if candidate.settings == winner.settings:
            lead = "Ties on loss, but has" if tied else "Worse in speed:"
            return f"{lead} {score.speed_text}, against {best.speed_text}."
        return f"Fits only with {describe(candidate.settings)}."


def _make_choice(
    winner: Candidate, fitter: Fitter, table: pd.DataFrame, baselines: pd.DataFrame
) -> Choice:
    settings, prediction, need, _ = fitter.fit(winner)
    backend = winner.spec.backend.shortest
    on_cpu, world_size = fitter.target.on_cpu, fitter.target.world_size
    defaults = dataclasses.asdict(StepSettings(compute_dtype="fp32" if on_cpu else None))
    values = shared_fields(settings, StepSettings)
    values["seq_len"] = fitter.planner.request.given.seq_len  # Without one, no row is truncated.
    always_shown = ("model", "batch_size", "embeddings")
    values = {k: v for k, v in values.items() if v != defaults[k] or k in always_shown}
    options = {k: v for k, v in values.items() if hasattr(RotationSettings, k)}
    compare_flags = format_flags({**values, "backends": backend, "no_reference": True})
    command = " ".join(["qrotary-bench compare", *compare_flags])
    train = " ".join(["train", *format_flags({**values, "backend": backend})])
    if world_size > 1:  # A comparison cannot shard.
        values["shard"] = options["shard"] = True
        command = f"torchrun --nproc-per-node {world_size} -m qrotary_bench {train} --shard"

    spec = backend if settings.engine == "auto" else f"{backend}:engine={settings.engine}"
    accepted = (*options, "device", "trust_remote_code", "revision")
    keywords = [f"{k}={v!r}" for k, v in values.items() if k in accepted]
    arguments = ", ".join([repr(settings.model), repr(spec), *keywords])
    lines = ["import qrotary_bench as qr", f"model, rotation = qr.load_rotary({arguments})"]
    lines += [f"model.{checkpointing_method_name(PreTrainedModel)}()"] * bool(
        settings.checkpointing
    )
    notes = [
        *resource_notes(fitter, winner),
        f"These figures are for batches of {settings.batch_size} x {settings.seq_len} tokens. In "
        "your own loop, take the loss from qr.next_token_loss, as train does: full logits need "
        "more memory.",
    ]
    if settings.compute_dtype == "fp16":
        notes.append("In your own loop, use torch.autocast in float16 and a GradScaler.")
    notes += [f"To fine-tune: qrotary-bench {train}"] * (world_size == 1)
    if not on_cpu:
        notes.append("These are estimates, by a method that was checked on only one GPU, an H200.")
        notes += filter(None, [prediction["detail"].removeprefix(CUDA_NOTE).strip()])
    return Choice(
        backend=backend,
        active_blocks=settings.active_blocks,
        checkpointing=bool(settings.checkpointing),
        embeddings=str(settings.embeddings),
        options=options,
        need_bytes=need.device,
        budget_bytes=fitter.device_budget,
        host_bytes=need.host,
        disk_bytes=need.disk,
        sent_bytes_per_step=prediction.get("sent_bytes_per_step", 0),
        command=command,
        python="\n".join(lines),
        notes=notes,
        candidates=table,
        baselines=baselines,
    )
