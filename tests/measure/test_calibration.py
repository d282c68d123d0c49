"""A part of benchmarks/calibration.py, and the truths that it relies on."""

import numpy as np
import pytest
from calibration import FARTHEST, LEAST_WARNED, trial
from calibration_families import FAMILIES, SIGNS, STRAINED, UNSETTLED, sgd_bias
from collocation import chebyshev
from scipy import stats


def test_collocation_gives_a_mean_that_is_known_in_closed_form():
    law = [(1.0, 0.3), (-2.0, 0.7)]
    assert sgd_bias(0.2, law, gradient=lambda x: 2 * x) == pytest.approx(1.1 / 2, rel=1e-9)


def test_its_two_bases_agree_on_the_papers_gradient():
    assert sgd_bias(0.3, SIGNS) == pytest.approx(sgd_bias(0.3, SIGNS, axis=chebyshev(-3, 3, 60)))


def test_the_truth_for_noise_with_memory_is_far_finer_than_a_runs_error():
    # Nyström's method on the transition density gives this. A default run's error is 1e-6.
    *_, truth = FAMILIES["noise with memory"]()
    assert truth == pytest.approx([-0.01714551851], abs=1e-9)


def test_unsettled_histories_are_warned_about():
    assert np.mean([trial(UNSETTLED, seed).warned for seed in range(100)]) >= LEAST_WARNED


@pytest.mark.slow
def test_default_calls_cover_their_truths():
    trials = {name: [trial(name, seed) for seed in range(4)] for name in FAMILIES}
    del trials[UNSETTLED]
    assert max(each.distance for own in trials.values() for each in own) < FARTHEST / 2
    healthy = [each for name, own in trials.items() if name not in STRAINED for each in own]
    covered = sum(each.covered for each in healthy)
    assert stats.binomtest(covered, len(healthy), 0.95).pvalue > 0.002
    assert sum(each.warned for each in healthy) <= 1
    # Intervals that are too wide would put every estimate close to its truth.
    assert np.median([each.distance for each in healthy]) > 0.4
