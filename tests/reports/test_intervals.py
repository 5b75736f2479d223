"""Each kind of interval, on made-up runs whose true effect is known."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from qrotary_bench.reports.intervals import (
    Interval,
    gain_kept,
    loss_gap,
    mean_distance,
    noise_floor_ratio,
    outcome,
    pooled_drift,
    speed,
    speed_ratio,
)
from qrotary_bench.reports.records import StepRecord

TRIALS = 1000


def test_with_no_training_noise_it_is_the_paired_t_interval():
    gaps = np.random.default_rng(0).normal(size=12)
    gap = loss_gap([gaps * 7], [7] * 12, noise_ratio=0)
    for rows, level in ((1, 0.95), (5, 0.99)):
        expected = stats.ttest_1samp(gaps, 0).confidence_interval(level)
        assert gap.interval(rows) == pytest.approx((gaps.mean(), *expected))


def test_long_sequences_weigh_more_and_unmeasured_noise_gives_no_interval():
    assert loss_gap([[1.0, 0.0]], [1, 9], None).interval() == (0.1, None, None)
    assert loss_gap([[2.0]], [4], 1.0).interval() == (0.5, None, None)
    assert loss_gap([[0.0, 0.0]], [4, 4], None).interval() == (0, 0, 0)


@pytest.mark.parametrize("noise_floor", [False, True])
@pytest.mark.parametrize(
    ("seeds", "seed_noise", "sequence_noise"),
    [(1, 0.3, 0), (1, 1.5, 0), (2, 1, 1), (3, 0, 1), (3, 0.3, 1), (3, 1, 0.2), (5, 0.2, 0.5)],
)
def test_loss_intervals_cover_a_known_effect(seeds, seed_noise, sequence_noise, noise_floor):
    random, covered = np.random.default_rng(1), []

    def noise(count):
        return random.normal(0, seed_noise, (count, 1)) + random.normal(0, 0.5, (count, 16))

    for _ in range(TRIALS // 2):
        tokens = random.integers(40, 200, size=16)
        gaps = 0.3 + noise(seeds) + random.normal(0, sequence_noise, 16)
        ratio = (
            noise_floor_ratio(noise(1) * tokens, tokens, noise(20)[:, 0]) if noise_floor else None
        )
        covered.append(loss_gap(gaps * tokens, tokens, ratio).interval().covers(0.3))
    if seeds == 1 and not noise_floor:
        assert set(covered) == {None}
    else:  # A noise-floor run errs wide, since it stands in for seeds that were never run.
        assert 0.93 <= np.mean(covered) <= (1 if noise_floor else 0.99)


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (-0.04, 0.05, "equivalent"),
        (0.01, 0.04, "equivalent"),
        (-0.04, -0.01, "equivalent"),
        (-0.04, 0.06, "undecided"),
        (None, None, "undecided"),
        (0.01, 0.06, "worse"),
        (-0.06, -0.01, "better"),
    ],
)
def test_outcomes(low, high, expected):
    assert outcome(Interval(0.0, low, high), tolerance=0.05) == expected


@given(st.integers(0, 1000), st.integers(1, 4), st.floats(0.5, 3))
def test_swapping_rows_mirrors_the_interval_and_more_runs_narrow_it(seed, seeds, ratio):
    gaps, tokens = np.random.default_rng(seed).normal(size=(seeds, 6)), [9] * 6
    gap, swapped = (loss_gap(sign * gaps, tokens, ratio) for sign in (1, -1))
    _, low, high = gap.interval()
    assert swapped.interval()[1:] == pytest.approx((-high, -low))
    assert low < gap.with_more(seeds + 2, 12).interval().low
    assert gap.interval(comparisons=3).low < low


def test_a_distance_has_the_t_interval_cut_at_zero():
    values = [0.8, 1.0, 1.1, 1.3]
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert mean_distance(values) == pytest.approx((1.05, *expected))
    assert mean_distance([0.0, 1.0]).low == 0 and mean_distance([1.0]).low is None


@pytest.mark.parametrize(("rows", "runs"), [(2, 1), (4, 1), (5, 3)])
def test_speed_intervals_cover_a_known_ratio_under_drift(rows, runs):
    random, covered = np.random.default_rng(2), 0
    for _ in range(TRIALS):
        drift = pooled_drift(random.lognormal(0, 0.15, (rows, 2)) * np.arange(1, rows + 1)[:, None])
        own, other = (list(base * random.lognormal(0, 0.15, runs)) for base in (120, 100))
        covered += speed(own, drift, other).covers(1.2)
    assert 0.93 <= covered / TRIALS <= 0.97


def timed(seconds):
    steps = [
        StepRecord(step=n, loss=1, round=n, seconds=s, tokens=64, active=[], compiled=False)
        for n, s in enumerate(seconds, 1)
    ]
    metrics = {"tokens_per_s": 64 / np.mean(seconds)}
    fixed = {"timed_steps": len(steps), "layers": [], "settings": {"interval": 2}}
    return SimpleNamespace(steps=steps, metrics=metrics, **fixed)


def test_interleaving_cancels_the_drift_and_the_rotations_and_covers_a_known_ratio():
    random, intervals, rotating = np.random.default_rng(3), [], np.tile([0.6, 1.4], 10)
    for _ in range(TRIALS // 2):
        machine = np.repeat(random.lognormal(0, 0.2, 5), 4)
        ours, theirs = (
            work * machine * random.lognormal(0, 0.05, 20) for work in (1.2 * rotating, 1)
        )
        intervals.append(speed_ratio([(timed(ours), timed(theirs))]))
    assert np.mean([interval.covers(1 / 1.2) for interval in intervals]) >= 0.93
    assert np.median([interval.high / interval.value for interval in intervals]) < 1.07


@pytest.mark.parametrize("lost", [0.0, 0.6])
def test_gain_kept_covers_the_truth_where_the_gain_is_uncertain_too(lost):
    random, covered = np.random.default_rng(0), 0
    for _ in range(TRIALS):
        draws = random.normal(lost, 0.1, (1, 12)), random.normal(1, 0.5, (1, 12))
        gap, gain = (loss_gap(each, [1] * 12, 0).interval() for each in draws)
        kept = gain_kept(gap, gain)
        covered += kept.covers(1 - lost)
        assert kept.covers(1) == gap.covers(0)
    assert 0.93 < covered / TRIALS < 0.98
    assert gain_kept(Interval(0.1, 0, 0.2), Interval(1, -0.5, 2.5)) is None


def test_a_second_look_calls_noise_a_difference_no_more_often_than_one_look():
    random, wrong = np.random.default_rng(0), {1: 0, 2: 0}
    for _ in range(2 * TRIALS):
        gaps = [
            loss_gap(g, [1] * g.size, 0)
            for d in [random.normal(size=(1, 48))]
            for g in (d[:, :12], d)
        ]
        for looks in wrong:
            wrong[looks] += any(not gap._replace(looks=looks).interval().covers(0) for gap in gaps)
    assert wrong[2] / (2 * TRIALS) < 0.055 < 0.07 < wrong[1] / (2 * TRIALS)


@given(st.floats(-0.08, 0.08), st.floats(0, 0.06), st.floats(0, 0.9))
def test_equivalent_means_that_gain_kept_lies_within_the_tolerance(value, margin, gain_margin):
    gap = Interval(value, value - margin, value + margin)
    kept = gain_kept(gap, Interval(1, 1 - gain_margin, 1 + gain_margin))
    room = min(kept.low - 0.95, 1.05 - kept.high)
    is_equivalent = outcome(gap, 0.05, 0.05 * gain_margin) == "equivalent"
    assert is_equivalent == (room > 0) or abs(room) < 1e-9
