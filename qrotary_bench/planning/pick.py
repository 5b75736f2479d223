"""`pick`: the best set-up that fits the budgets, as a command and as Python."""

import dataclasses
from collections.abc import Callable
from typing import Any

import pandas as pd
from transformers import PreTrainedModel

from qrotary_bench.backends.spec import (
    RunSpec,
)
from qrotary_bench.errors import InputError, UnavailableError, one_line
from qrotary_bench.options import format_flags, shared_fields
from qrotary_bench.planning.advice import shortfall, statement
from qrotary_bench.planning.budgets import (
    Candidate,
    Fitter,
    Limits,
    describe,
    excess_text,
    leanest,
    peer_table,
    search_space,
)
from qrotary_bench.planning.planner import Request, resolve
from qrotary_bench.planning.scores import Score, blended, bounded, from_report, probe
from qrotary_bench.planning.settings import PickSettings
from qrotary_bench.planning.sharded import planner_for
from qrotary_bench.planning.target import CUDA_NOTE
from qrotary_bench.rotary.schedule import RotationSettings
from qrotary_bench.training.inputs import with_overrides
from qrotary_bench.training.settings import StepSettings
from qrotary_bench.training.tasks.causal_lm import checkpointing_switch

# What `pick` chose, as a command and as Python.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choice:
    """`qr.load_rotary(name, choice.backend, **choice.options)` sets it up, as does `qr.rotate`.

    With `ranks`, only the first does. Turn checkpointing on yourself if `checkpointing` is true;
    `python` shows how.
    """

    backend: str
    active_blocks: int | None
    checkpointing: bool
    embeddings: str
    options: dict[str, Any]
    need_bytes: int
    budget_bytes: int
    host_bytes: int = 0
    disk_bytes: int = 0  # The masters'.
    sent_bytes_per_step: int = 0  # By each rank.
    command: str = dataclasses.field(repr=False)
    python: str = dataclasses.field(repr=False)
    notes: list[str] = dataclasses.field(repr=False)
    candidates: pd.DataFrame = dataclasses.field(repr=False, compare=False)
    baselines: pd.DataFrame = dataclasses.field(
        repr=False, compare=False, default_factory=pd.DataFrame
    )


def make_choice(
    backend: str, candidate: Candidate, fitter: Fitter, table: pd.DataFrame, peers: pd.DataFrame
) -> Choice:
    settings, row, need, _ = fitter.fitted(candidate)
    on_cpu = fitter.target.on_cpu
    defaults = dataclasses.asdict(StepSettings(compute_dtype="fp32" if on_cpu else None))
    values = shared_fields(settings, StepSettings)
    values["seq_len"] = fitter.planner.request.given.seq_len  # Without one, rows stay whole.
    always = ("model", "batch_size", "embeddings")
    values = {
        name: value for name, value in values.items() if value != defaults[name] or name in always
    }
    options = {k: v for k, v in values.items() if hasattr(RotationSettings, k)}
    compare = " ".join(
        [
            "qrotary-bench compare",
            *format_flags({**values, "backends": backend, "no_reference": True}),
        ]
    )
    train, ranks = (
        " ".join(["train", *format_flags({**values, "backend": backend})]),
        fitter.target.ranks,
    )
    if ranks > 1:  # A comparison cannot shard.
        values["shard"] = options["shard"] = True
    sharded = f"torchrun --nproc-per-node {ranks} -m qrotary_bench {train} --shard"

    spec = backend if settings.engine == "auto" else f"{backend}:engine={settings.engine}"
    loading = {
        k: v
        for k, v in values.items()
        if k in (*options, "device", "trust_remote_code", "revision")
    }
    arguments = ", ".join(
        [repr(settings.model), repr(spec), *(f"{k}={v!r}" for k, v in loading.items())]
    )
    lines = ["import qrotary_bench as qr", f"model, rotation = qr.load_rotary({arguments})"]
    lines += [f"model.{checkpointing_switch(PreTrainedModel)}()"] * bool(settings.checkpointing)
    notes = [
        *statement(fitter, candidate),
        f"The need is for batches of {settings.batch_size} x {settings.seq_len} tokens, with the "
        "loss from qr.next_token_loss: whole logits take more.",
    ]
    if settings.compute_dtype == "fp16":
        notes.append("In your own loop, use torch.autocast in float16 and a GradScaler.")
    notes += [f"To fine-tune: qrotary-bench {train}"] * (ranks == 1)
    if not on_cpu:
        notes.append("It is an estimate, whose method was checked on one kind of GPU, an H200.")
        notes += filter(None, [row["detail"].removeprefix(CUDA_NOTE).strip()])
    return Choice(
        backend=backend,
        active_blocks=settings.active_blocks,
        checkpointing=bool(settings.checkpointing),
        embeddings=str(settings.embeddings),
        options=options,
        need_bytes=need.device,
        budget_bytes=fitter.limits.device or 0,
        host_bytes=need.host,
        disk_bytes=need.disk,
        sent_bytes_per_step=row.get("sent_bytes_per_step", 0),
        command=sharded if ranks > 1 else compare,
        python="\n".join(lines),
        notes=notes,
        candidates=table,
        baselines=peers,
    )


# `pick`: the best set-up that fits the budgets.

_CHECKPOINTING_TIME = 4 / 3  # One more forward through the half of the model that backward covers.

_QLORA_FORMAT = RunSpec.parse("bnb-nf4")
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
        if measured and settings.backends == PickSettings.backends:
            settings = dataclasses.replace(settings, backends=tuple(measured))
        self._planner = planner = planner_for(request._replace(settings=settings), say)
        self._fitter = Fitter(planner, limits)
        self._prefer, self._excluded = settings.prefer, dict[RunSpec, str]()
        self._setups = {s: search_space(s, settings, planner.empty_model) for s in planner.specs}
        by_content = {spec.given.content: score for spec, score in (measured or {}).items()}
        self._scores = {
            s: score for s in planner.specs if (score := self._score(s, by_content or None))
        }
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
            backend = self._winner.spec.backend.shortest
            self.choice = make_choice(
                backend, self._winner, self._fitter, self.table, self.baselines
            )

    @property
    def label(self) -> str:
        """The backend that was chosen, or that came nearest to fitting."""
        return self._best.spec.backend.label

    def shortfall(self) -> str:
        return shortfall(self._fitter, self._best, self._best.spec.label, self.baselines)

    def _score(self, spec: RunSpec, measured: dict[str, Score] | None) -> Score | None:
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
        found = measured.get(spec.given.content)
        if found is None or (by_speed and found.time is None):
            self._excluded[spec] = f"The report has no {self._prefer} for it."
            return None
        return found

    def _bound(self, spec: RunSpec) -> float | None:
        """With the fewest blocks active, where the format counts the most."""
        setups = [s for s in self._setups[spec] if not self._is_fallback(Candidate(spec, s))]
        return self._planner.speed_bound(spec, setups[0])

    def _is_emulated_on_card(self, spec: RunSpec) -> bool:
        target, members = self._planner.target, self._planner.shares(spec, self._setups[spec][0])
        return bool(target.card) and any(map(target.emulates, members))

    def _is_fallback(self, candidate: Candidate) -> bool:
        """Adapters alone, where no option named a method: that means a rotation with them."""
        named = with_overrides(candidate.spec, self._given).adapter_rank is not None
        rotates = self._setups[candidate.spec][-1].mode.rotates
        return rotates and not named and not candidate.settings.mode.rotates

    def _tier(self, candidate: Candidate) -> tuple[bool, ...]:
        """Last resorts: a format that the card emulates, one that is coarser than QLoRA's, and
        adapters alone."""
        usual, own = self._scores.get(_QLORA_FORMAT), self._scores[candidate.spec]
        coarse = self._prefer == "loss" and usual is not None and own.loss > usual.loss
        return candidate.spec in self._unreal, coarse, self._is_fallback(candidate)

    def _rank(self, candidate: Candidate) -> tuple[Any, ...]:
        score, settings = self._scores[candidate.spec], candidate.settings
        packed, blocks = settings.embeddings == "packed", settings.active_blocks or 0
        time = score.time_class(_CHECKPOINTING_TIME if settings.checkpointing else 1)
        if self._prefer == "speed":
            return time, score.loss, bool(settings.checkpointing), packed, blocks
        return score.loss, packed, -blocks, time

    def _fits(self, candidate: Candidate) -> bool:
        spec, settings = candidate
        alike = [
            setup for setup in self._setups[spec] if setup.mode.rotates == settings.mode.rotates
        ]
        return self._fitter.fits(candidate, Candidate(spec, leanest(alike)[0]))

    def _leanest(self, spec: RunSpec) -> Candidate:
        return self._fitter.nearest(Candidate(spec, setup) for setup in leanest(self._setups[spec]))

    def _row(self, spec: RunSpec) -> dict[str, Any]:
        label = spec.label
        if spec in self._excluded:
            return {"backend": label, "chosen": False, "reason": self._excluded[spec]}
        winner, own = self._winner, self._scores[spec]
        figure = {"loss": "loss_text", "speed": "speed_text"}[self._prefer]
        if winner and spec == winner.spec:
            candidate, reason = winner, f"Chosen, with {getattr(own, figure)}."
        elif winner and spec in self._unreal and winner.spec not in self._unreal:
            reason = "It is emulated on that card, which lacks its kernels or its arithmetic."
            return {"backend": label, "chosen": False, "reason": reason}
        else:
            first = next(candidate for candidate in self._order if candidate.spec == spec)
            if winner and self._rank(first)[0] > self._rank(winner)[0]:
                theirs = getattr(self._scores[winner.spec], figure)
                reason = f"Worse in {self._prefer}: {getattr(own, figure)}, against {theirs}."
                return {"backend": label, "chosen": False, "reason": reason}
            candidate = self._leanest(spec)
            excess = self._fitter.fitted(candidate).excess
            if excess or winner is None:
                reason = f"Does not fit: at its leanest it needs {excess_text(excess)}."
            else:
                candidate = next(c for c in self._order if c.spec == spec and self._fits(c))
                reason = self._narrow_loss(candidate, winner)
        settings = {name: getattr(candidate.settings, name) for name in _SEARCHED}
        need = self._fitter.fitted(candidate).need.device
        row = {"backend": label, "chosen": candidate is winner, "need_bytes": need}
        return {**row, **settings, "reason": reason}

    def _narrow_loss(self, candidate: Candidate, winner: Candidate) -> str:
        own, theirs = self._scores[candidate.spec], self._scores[winner.spec]
        if self._rank(candidate) == self._rank(winner):
            return f"Ties with {winner.spec.label}, which is listed first."
        tied = self._rank(candidate)[0] == self._rank(winner)[0]
        if tied and own.loss > theirs.loss:
            return f"Ties on speed, but has {own.loss_text}, against {theirs.loss_text}."
        if candidate.settings == winner.settings:
            lead = "Ties on loss, but has" if tied else "Worse in speed:"
            return f"{lead} {own.speed_text}, against {theirs.speed_text}."
        return f"Fits only with {describe(candidate.settings)}."
