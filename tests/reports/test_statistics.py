import numpy as np
import pytest
from scipy import stats

from qrotary_bench.reports.statistics import paired_loss, pooled_drift, speed

TRIALS = 1500


def test_one_seed_of_equal_sequences_is_the_paired_t_interval():
    gaps = np.random.default_rng(0).normal(size=12)
    interval = stats.ttest_1samp(gaps, 0).confidence_interval()
    assert paired_loss([gaps * 7], [7] * 12) == pytest.approx((gaps.mean(), *interval))


def test_long_sequences_weigh_more_and_one_sequence_has_no_interval():
    assert paired_loss([[1.0, 0.0]], [1, 9]).value == 0.1
    assert paired_loss([[2.0]], [4]) == (0.5, None, None)


@pytest.mark.parametrize(
    ("seeds", "seed_noise", "sequence_noise"),
    [(1, 0, 1), (2, 1, 1), (3, 0, 1), (3, 0.3, 1), (3, 1, 0.2), (5, 0.2, 0.5)],
)
def test_loss_intervals_cover_a_known_effect(seeds, seed_noise, sequence_noise):
    random, covered = np.random.default_rng(1), 0
    for _ in range(TRIALS):
        tokens = random.integers(40, 200, size=16)
        noise = random.normal(0, seed_noise, (seeds, 1)) + random.normal(0, sequence_noise, 16)
        gaps = 0.3 + noise + random.normal(0, 0.5, (seeds, 16))
        covered += paired_loss(gaps * tokens, tokens).covers(0.3)
    assert 0.93 <= covered / TRIALS <= 0.985


@pytest.mark.parametrize(("rows", "runs"), [(2, 1), (4, 1), (5, 3)])
def test_speed_intervals_cover_a_known_ratio_under_drift(rows, runs):
    random, covered = np.random.default_rng(2), 0
    for _ in range(TRIALS):
        drift = pooled_drift(random.lognormal(0, 0.15, (rows, 2)) * np.arange(1, rows + 1)[:, None])
        own, other = (list(base * random.lognormal(0, 0.15, runs)) for base in (120, 100))
        covered += speed(own, drift, other).covers(1.2)
    assert 0.93 <= covered / TRIALS <= 0.97
