"""Scoring backends by loss and by time for `pick`, from a report or from a probe of one layer."""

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
from qrotary_bench.machine.cpu_matmul import one_library
from qrotary_bench.machine.devices import timed
from qrotary_bench.reports.report import load_report, summary_rows
from qrotary_bench.reports.verdict import choose, losses_are_meaningful

_NEGLIGIBLE_ERROR = 1e-3  # An output error below this counts as none, so fp16 ties with dense.
_ROUNDING_ERROR = 1e-5  # Below this, only the order of summation differs.
_TINY_WEIGHT = 2**-30  # Real matrices have a few such weights, which fp16 cannot hold.
_TIME_BUCKET_RATIO = 1.25  # Times within about 12% of each other tie, in a probe this short.
_WORSE_PENALTY = 1e6  # Ranks a backend whose loss is shown to be worse behind all the others.


class Score(NamedTuple):
    loss: float  # 0 for all that tie with the best.
    loss_text: str
    time: float | None  # Relative to that of the other scores.
    time_text: str = ""
    emulated: bool = False  # Whether the time is that of an emulation of the format.
    tiebreak: float = 0.0  # Among equal losses and settings, the lowest wins.
    tiebreak_text: str = "is more exact"

    @property
    def speed_text(self) -> str:
        return self.time_text + " (emulated)" * self.emulated

    def time_bucket(self, factor: float = 1.0) -> int:
        return round(math.log((self.time or 1.0) * factor, _TIME_BUCKET_RATIO))


def probe_layer(
    backend: Backend,
    shape: Shape,
    tokens: int,
    device: torch.device,
    dtype: torch.dtype,
    measure_time: bool,
    checkpoint_dtype: torch.dtype,
) -> Score:
    """Compare a frozen layer of the model's width with an unquantized one, on Gaussian data.

    The weights have only the bits that the checkpoint has, and that the compute `dtype` uses.
    """
    # At a CPU's sizes, a GPU would only show how fast Python launches kernels.
    max_rows, max_tokens = (16384, 8192) if device.type == "cuda" else (2048, 512)
    # Measuring only the error takes much less.
    max_rows, tokens = (max_rows, min(tokens, max_tokens)) if measure_time else (512, 32)
    generator, shape = torch.Generator().manual_seed(0), (min(shape[0], max_rows), shape[1])
    weight, x, grad = (
        torch.randn(size, generator=generator).to(device)
        for size in (shape, (tokens, shape[1]), (tokens, shape[0]))
    )
    weight[0, 0] = _TINY_WEIGHT
    weight = weight.to(checkpoint_dtype).to(dtype).float()
    packed, exact = backend.pack_calibrated(weight, None), F.linear(x, weight)
    error = ((backend.linear(x, packed, shape, None) - exact).norm() / exact.norm()).item()
    loss = error if error > _NEGLIGIBLE_ERROR else 0.0
    error = error if error > _ROUNDING_ERROR else 0.0
    inexact = not torch.equal(backend.unpack(packed, shape, torch.float32), weight)
    score = Score(loss, f"an output error of {error:.2g}", None, tiebreak=inexact)
    if not measure_time:
        return score
    weight, x, grad = weight.to(dtype), x.to(dtype), grad.to(dtype)

    def quantized() -> object:
        return backend.linear(x, packed, shape, None), backend.input_grad(grad, packed, shape)

    def dense() -> object:
        return F.linear(x, weight), grad @ weight

    with one_library(device.type):
        ratios = [timed(device, quantized)[1] / timed(device, dense)[1] for _ in range(6)]
    ratio = statistics.median(ratios[1:])
    text, emulated = f"{ratio:.2f} times a dense layer's time", backend.is_emulated(device)
    return score._replace(time=ratio, time_text=text, emulated=emulated)


def combine_scores(scores: Sequence[Score], num_weights: Sequence[int]) -> Score:
    """Average the probes of a map's backends. This cannot know which matrices matter most."""
    if len(scores) == 1:
        return scores[0]
    shares = [(score, n / sum(num_weights)) for score, n in zip(scores, num_weights, strict=True)]
    error = math.sqrt(sum(share * score.loss**2 for score, share in shares))
    ratio = sum(share * (score.time or 0) for score, share in shares)
    speed = f"{ratio:.2f} times a dense layer's time" * bool(ratio)
    emulated = any(score.emulated for score in scores)
    return Score(error, f"an output error of {error:.2g}", ratio or None, speed, emulated)


def with_speed_bound(score: Score, tokens_per_s: float | None) -> Score:
    if tokens_per_s is None:
        return score
    text = f"an upper bound of {tokens_per_s:,.0f} tokens/s"
    return score._replace(time=1 / tokens_per_s, time_text=text)


def scores_from_report(folder: str) -> tuple[dict[RunSpec, Score], str]:
    """Return the score of each backend in a results folder, and the name of the model."""
    rows = [r for r in summary_rows(load_report(folder)) if not r.failure and not r.first.baseline]
    if not rows:
        raise InputError(f"No backend finished in {folder}. Give another --report, or none.")
    if rows[0].first.is_custom_task:
        raise InputError(f"{folder} is for a --task, not a language model. Give another --report.")
    best, winner, *_ = choose(rows)
    by_gradient = all(row.gradient_error for row in rows)
    fastest = max(rows, key=lambda row: statistics.fmean(row.speeds or [0]))
    scores: dict[RunSpec, Score] = {}
    for row in rows:
        outcome, ratio = row.outcome_over(best), row.speed_over(fastest)
        loss = row.metric("export_loss") or 0
        # Where the losses are undecided or uninformative, this ranks as the verdict does.
        by_outcome = {"equivalent": 0.0, "worse": _WORSE_PENALTY + loss}
        error = row.gradient_error.value if by_gradient and row.gradient_error else row.metric("kl")
        gap, text = (
            error or 0.0,
            f"a {'gradient error' if by_gradient else 'KL'} of {error or 0:.2g}",
        )
        if losses_are_meaningful(best) and outcome in by_outcome:
            gap, text = by_outcome[outcome], f"an export loss of {loss:.4f}"
        score = Score(gap, text, None, emulated=row.first.emulated)
        if losses_are_meaningful(best):
            score = score._replace(
                tiebreak=row is not winner, tiebreak_text="the report recommends"
            )
        if ratio:
            text = f"{statistics.geometric_mean(row.speeds):,.0f} tokens/s"
            score = score._replace(time=1.0 if ratio.covers(1) else 1 / ratio.value, time_text=text)
        scores.setdefault(RunSpec.of(row.first.run_spec.given), score)
    return scores, best.first.settings["model"]
