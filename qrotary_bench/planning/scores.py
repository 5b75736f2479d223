"""How each backend ranks in loss and in time: from a report, or from a quick probe."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from qrotary_bench.backends.base import Backend
from qrotary_bench.backends.packed import Shape
from qrotary_bench.backends.spec import RunSpec
from qrotary_bench.errors import InputError
from qrotary_bench.machine.devices import timed
from qrotary_bench.reports.report import load_report, summary_rows
from qrotary_bench.reports.verdict import choose, losses_are_meaningful

# An output error below this counts as none, so that fp16 ties with dense.
_NEGLIGIBLE_ERROR = 1e-3
# Times within about 12% of each other are a tie for a probe this short.
_TIME_STEP = 1.25

_APART = 1e6  # Puts a row that is shown to be worse behind all that are not.


class Score(NamedTuple):
    loss: float  # 0 for all that tie with the best.
    loss_text: str
    time: float | None  # Relative.
    time_text: str = ""
    emulated: bool = False  # Whether the time is a stand-in's, and not the format's own.

    @property
    def speed_text(self) -> str:
        return self.time_text + " (emulated)" * self.emulated

    def time_class(self, factor: float = 1.0) -> int:
        return round(math.log((self.time or 1.0) * factor, _TIME_STEP))


def probe(
    backend: Backend,
    shape: Shape,
    tokens: int,
    device: torch.device,
    dtype: torch.dtype,
    clock: bool,
) -> Score:
    """One frozen layer of the model's own width, on Gaussian data, beside a dense one."""
    # At a CPU's sizes, a GPU would only show how fast Python launches kernels.
    rows, most = (16384, 8192) if clock and device.type == "cuda" else (2048, 512)
    rows = rows if clock else 512  # The error needs no more.
    generator, shape = torch.Generator().manual_seed(0), (min(shape[0], rows), shape[1])
    tokens = min(tokens, most) if clock else 32
    weight, x, grad = (
        torch.randn(size, generator=generator).to(device)
        for size in (shape, (tokens, shape[1]), (tokens, shape[0]))
    )
    packed, exact = backend.pack_calibrated(weight, None), F.linear(x, weight)
    error = ((backend.linear(x, packed, shape, None) - exact).norm() / exact.norm()).item()
    score = Score(
        error if error > _NEGLIGIBLE_ERROR else 0.0, f"an output error of {error:.2g}", None
    )
    if not clock:
        return score
    weight, x, grad = weight.to(dtype), x.to(dtype), grad.to(dtype)
    ratios = [
        timed(
            device,
            lambda: (
                backend.linear(x, packed, shape, None),
                backend.input_grad(grad, packed, shape),
            ),
        )[1]
        / timed(device, lambda: (F.linear(x, weight), grad @ weight))[1]
        for _ in range(6)
    ]
    ratio = statistics.median(ratios[1:])
    text, emulated = f"{ratio:.2f} times a dense layer's time", backend.is_emulated(device)
    return score._replace(time=ratio, time_text=text, emulated=emulated)


def blended(scores: Sequence[Score], weights: Sequence[int]) -> Score:
    """Of a map, from its backends' probes. It cannot know which matrices matter most."""
    if len(scores) == 1:
        return scores[0]
    shares = [(score, count / sum(weights)) for score, count in zip(scores, weights, strict=True)]
    error = math.sqrt(sum(share * score.loss**2 for score, share in shares))
    ratio = sum(share * (score.time or 0) for score, share in shares)
    speed = f"{ratio:.2f} times a dense layer's time" * bool(ratio)
    emulated = any(score.emulated for score in scores)
    return Score(error, f"an output error of {error:.2g}", ratio or None, speed, emulated)


def bounded(score: Score, tokens_per_s: float | None) -> Score:
    """With a card's bound as its speed."""
    if tokens_per_s is None:
        return score
    text = f"a bound of {tokens_per_s:,.0f} tokens/s at best"
    return score._replace(time=1 / tokens_per_s, time_text=text)


def from_report(folder: str) -> tuple[dict[RunSpec, Score], str]:
    """Scores by backend, and the model that they were measured on."""
    rows = [r for r in summary_rows(load_report(folder)) if not r.failure and not r.first.baseline]
    if not rows:
        raise InputError(f"No backend finished in {folder}. Give another report, or none.")
    if rows[0].first.is_custom_task:
        raise InputError(f"{folder} is of a --task, and not of a language model. Give another.")
    best = choose(rows).leader
    fastest = max(rows, key=lambda row: statistics.fmean(row.speeds or [0]))
    scores: dict[RunSpec, Score] = {}
    for row in rows:
        outcome, ratio = row.outcome_over(best), row.speed_over(fastest)
        loss = row.metric("export_loss") or 0
        # A loss that cannot be told from the best leaves it to KL, which every record has.
        by_outcome = {"equivalent": 0.0, "worse": _APART + loss}
        behind = by_outcome.get(
            str(outcome) if losses_are_meaningful(best) else "", row.metric("kl") or 0.0
        )
        score = Score(behind, f"an export loss of {loss:.4f}", None, emulated=row.first.emulated)
        if ratio:
            text = f"{statistics.geometric_mean(row.speeds):,.0f} tokens/s"
            score = score._replace(time=1.0 if ratio.covers(1) else 1 / ratio.value, time_text=text)
        scores.setdefault(RunSpec.of(row.first.run_spec.given), score)
    return scores, best.first.settings["model"]
