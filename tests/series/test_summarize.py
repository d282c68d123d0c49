"""`summarize` on series whose law is known. Any warning that a test does not expect fails it."""

import re
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from scipy.stats import binomtest

from fedbias import DiagnosticWarning, FedbiasError, summarize


def ar1(seed, rho, chains, rounds, dim=1):
    """Return stationary AR(1) chains with mean 0 and variance 1."""
    shocks = np.random.default_rng(seed).normal(size=(chains, rounds, dim))
    shocks[:, 1:] *= np.sqrt(1 - rho**2)
    return lfilter([1], [1, -rho], shocks, axis=1)


def decay(size, rho, rounds):
    return size * rho ** np.arange(rounds)[:, None]


def assert_stderr(summary, exact):
    # An estimated standard error has a relative standard error of 1/√(2 freedom).
    assert (abs(summary.stderr / exact - 1) < 4 / np.sqrt(2 * summary.degrees_of_freedom)).all()


@pytest.mark.parametrize("rho", [-0.4, 0, 0.5, 0.95])
@pytest.mark.parametrize("chains", [1, 5])
def test_the_error_matches_ar1_theory(rho, chains):
    summary = summarize(ar1(0, rho, chains, 40_000, dim=2), burn_in=0)
    exact = np.sqrt((1 + rho) / (1 - rho) / (chains * 40_000))
    assert_stderr(summary, exact)
    assert (abs(summary.mean) < 4 * exact).all()


@pytest.mark.slow
@pytest.mark.parametrize(("rho", "chains"), [(0.3, 1), (0.9, 1), (0.8, 4)])
def test_the_error_matches_arviz(rho, chains):
    import arviz

    draws = ar1(1, rho, chains, 20_000)
    summary = summarize(draws, burn_in=0)
    # Two estimates from the same draws should differ by less than the error of either.
    error = np.sqrt(2 / summary.degrees_of_freedom[0])
    assert_allclose(summary.ess, arviz.ess(draws[..., 0], method="mean"), rtol=error)
    assert_allclose(summary.stderr, arviz.mcse(draws[..., 0], method="mean"), rtol=error / 2)


@pytest.mark.slow_beyond(1)
@pytest.mark.filterwarnings("ignore::fedbias.DiagnosticWarning")
@pytest.mark.parametrize(
    ("rho", "chains", "rounds", "start"),
    [(0, 1, 200, 0), (0.9, 1, 2000, 0), (0.9, 4, 500, 0), (0.9, 1, 2000, 50), (0.9, 32, 200, 5)],
)
def test_intervals_cover(rho, chains, rounds, start):
    hits = 0
    for seed in range(400):
        low, high = summarize(ar1(seed, rho, chains, rounds) + decay(start, rho, rounds)).interval()
        hits += bool(low[0] < 0 < high[0])
    assert binomtest(hits, 400, 0.95).pvalue > 1e-3


def test_a_slow_weak_component_is_counted():
    summary = summarize(ar1(0, 0, 1, 200_000) + 0.05 * ar1(1, 0.999, 1, 200_000), burn_in=0)
    assert_stderr(summary, np.sqrt((1 + 0.05**2 * 1999) / 200_000))


def test_the_three_shapes_agree():
    draws = ar1(0, 0.5, 1, 500, dim=3)
    full, table, vector = (summarize(d, burn_in=7) for d in (draws, draws[0], draws[0, :, 0]))
    assert (full.chains, full.rounds, full.burn_in, full.chain_means.shape) == (1, 493, 7, (1, 3))
    assert_allclose(full.mean, draws[0, 7:].mean(axis=0))
    assert_array_equal(full.stderr, table.stderr)
    assert_allclose(vector.stderr, full.stderr[:1])


@pytest.mark.parametrize("shape", [(4, 1000), (32, 500), (300, 100)])
def test_chains_by_rounds_is_refused(shape):
    with pytest.raises(ValueError, match=re.escape("iterates[:, :, None]")):
        summarize(ar1(0, 0.9, *shape)[..., 0])


@pytest.mark.filterwarnings("ignore:The series is too short")
def test_more_coordinates_than_rounds_is_accepted_when_time_runs_down():
    assert summarize(ar1(0, 0.5, 1, 200, dim=250)[0]).mean.shape == (250,)


@pytest.mark.parametrize("size", [30, 1e12])
def test_a_transient_is_dropped_by_default_and_reported_if_kept(size):
    draws = ar1(0, 0.9, 3, 4000, dim=2) + decay(size, 0.9, 4000) * [0, 1]
    summary = summarize(draws)
    assert summary.burn_in == summary.suggested_burn_in
    assert 1e-9 < size * 0.9**summary.burn_in < 0.1
    assert (abs(summary.mean) < 4 * summary.stderr).all()
    with pytest.warns(DiagnosticWarning, match=f"coordinate 1 .*burn_in={summary.burn_in}"):
        assert summarize(draws, burn_in=0).burn_in == 0


def test_starts_on_opposite_sides_are_a_transient():
    draws = ar1(0, 0.9, 2, 3000) + decay(100, 0.9, 3000) * np.array([1, -1])[:, None, None]
    assert 100 * 0.9 ** summarize(draws).burn_in < 0.1


@pytest.mark.parametrize("chains", [1, 16])
def test_a_transient_that_outlasts_the_series_is_reported(chains):
    with pytest.warns(DiagnosticWarning):
        summary = summarize(ar1(0, 0.9, chains, 1000) + decay(10, 0.997, 1000))
    assert summary.warnings[0] in repr(summary)


def outcomes(histories):
    """Return the share of histories that are called unsettled, and of intervals that hold 0."""
    with warnings.catch_warnings(action="ignore", category=DiagnosticWarning):
        summaries = [summarize(history) for history in histories]
    unsettled = [any("not settled" in text for text in each.warnings) for each in summaries]
    return np.mean(unsettled), np.mean([np.prod(each.interval()) < 0 for each in summaries])


@pytest.mark.parametrize(
    ("rho", "chains", "fall"),
    [
        (0, 1, decay(3, np.exp(-1 / 300), 300)),
        (0, 1, decay(3, np.exp(-1 / 300), 300) + decay(50, 0.8, 300)),
        (0.5, 4, decay(-2, np.exp(-1 / 400), 400)),
        (0, 1, 10 / np.sqrt(np.arange(1, 1001))[:, None]),
        (0, 1, np.linspace(1.5, 0.5, 600)[:, None]),
    ],
)
def test_a_history_that_is_still_falling_has_not_settled(rho, chains, fall):
    assert outcomes(ar1(seed, rho, chains, len(fall)) + fall for seed in range(100))[0] >= 0.9


def test_the_error_counts_what_is_left_of_the_fall():
    fall = decay(3, np.exp(-1 / 300), 300)
    assert outcomes(ar1(seed, 0, 1, 300) + fall for seed in range(100))[1] >= 0.9


@pytest.mark.parametrize(
    ("rho", "rounds", "start"),
    [(0, 300, 0), (0.9, 2000, 0), (0.5, 1000, 10 * np.maximum(1 - np.arange(1000) / 200, 0))],
)
def test_a_settled_history_is_seldom_called_unsettled(rho, rounds, start):
    assert outcomes(ar1(seed, rho, 1, rounds)[0, :, 0] + start for seed in range(100))[0] <= 0.05


@pytest.mark.parametrize("fall", [0, decay(6, np.exp(-1 / 320), 320)])
def test_settling_shows_in_a_few_dozen_batch_means(fall):
    batches = ((ar1(seed, 0.5, 1, 320)[0] + fall).reshape(32, -1).mean(1) for seed in range(100))
    assert outcomes(batches)[0] == pytest.approx(float(np.any(fall)), abs=0.1)


def test_identical_chains_have_the_error_of_one():
    chain = ar1(0, 0.6, 1, 700, dim=3)
    with pytest.warns(DiagnosticWarning, match="share their noise"):
        copies = summarize(np.repeat(chain, 8, axis=0))
    assert_allclose([copies.stderr, copies.ess], [(one := summarize(chain)).stderr, one.ess])


@pytest.mark.parametrize(("rho", "size"), [(0, 0.5), (0.95, 0.3), (0.5, 30)])
def test_noise_that_chains_share_in_part_is_counted(rho, size):
    draws = ar1(0, 0, 6, 8000) + size * ar1(1, rho, 1, 8000)
    with pytest.warns(DiagnosticWarning, match="share their noise"):
        summary = summarize(draws, burn_in=0)
    assert_stderr(summary, np.sqrt((1 / 6 + size**2 * (1 + rho) / (1 - rho)) / 8000))


def test_chains_that_share_their_noise_can_still_disagree():
    offsets = np.array([0.0, 4, 9, 2])
    with pytest.warns(DiagnosticWarning) as caught:
        summary = summarize(ar1(0, 0.5, 1, 500) + offsets[:, None, None])
    assert "disagree" in str(caught[-1].message)
    assert_allclose(summary.stderr, offsets.std(ddof=1) / 2, rtol=0.01)


def test_a_short_series_is_told_how_much_longer_to_run():
    with pytest.warns(DiagnosticWarning, match="times as long") as caught:
        summary = summarize(ar1(0, 0.95, 1, 400), burn_in=0)
    factor = float(re.search(r"([\d.]+) times", str(caught[0].message))[1])
    assert factor == pytest.approx(50 / summary.ess[0], abs=0.1)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("value", [0, 0.1, -3e200])
@pytest.mark.parametrize("chains", [1, 3])
def test_constant_chains_do_not_look_healthy(value, chains):
    with pytest.warns(DiagnosticWarning, match="constant"):
        summary = summarize(np.full((chains, 100, 1), value))
    assert (summary.mean, summary.stderr, summary.ess, summary.burn_in) == (value, 0, 1, 0)
    assert_array_equal(summary.interval(), [[value], [value]])


def test_chains_stuck_at_different_values_disagree():
    with pytest.warns(DiagnosticWarning, match="disagree"):
        summary = summarize(np.array([0.1, 0.2, 0.6])[:, None, None] * np.ones((100, 1)))
    assert_allclose(summary.stderr, np.std([0.1, 0.2, 0.6], ddof=1) / np.sqrt(3))


@pytest.mark.parametrize("chains", [2, 4, 64])
def test_chains_with_different_means_disagree(chains):
    draws = ar1(0, 0.8, chains, 2000)
    draws[0] += 3
    with pytest.warns(DiagnosticWarning, match="disagree"):
        assert summarize(draws).degrees_of_freedom == chains - 1


@pytest.mark.parametrize("rho", [0.5, 0.9, 0.98])
def test_many_short_stationary_chains_give_no_warning(rho):
    for seed in range(10):
        assert summarize(ar1(seed, rho, 256, round(10 / (1 - rho)))).warnings == ()


@pytest.mark.parametrize(("scale", "offset"), [(1e-200, 0), (1e200, 0), (-3, 0), (1, 1e9)])
def test_units_do_not_matter(scale, offset):
    draws = ar1(0, 0.8, 3, 1000, dim=2) + decay(20, 0.8, 1000)
    plain = summarize(draws)
    with warnings.catch_warnings(action="error"):
        moved = summarize(scale * draws + offset)
    assert moved.burn_in == plain.burn_in
    assert_allclose(moved.stderr / abs(scale), plain.stderr, rtol=1e-5)
    assert_allclose((moved.mean - offset) / scale, plain.mean, atol=1e-5)


@pytest.mark.filterwarnings("ignore::fedbias.DiagnosticWarning")
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("rounds", [8, 9, 17, 300])
@pytest.mark.parametrize("chains", [1, 2])
def test_degenerate_series_give_finite_numbers(chains, rounds):
    t = np.arange(rounds)
    table = np.stack([t, (-1) ** t, t == 0, t == rounds - 1, 0.5**t, 1 + 0.1**t], axis=1)
    for index in range(table.shape[1]):
        summary = summarize(np.stack([table[:, [index]]] * chains))
        assert np.isfinite([summary.ess, *summary.interval()]).all()


def test_the_frame_and_the_text():
    summary = summarize(ar1(0, 0.5, 2, 400, dim=23))
    frame = summary.to_frame()
    assert list(frame) == ["coordinate", "mean", "stderr", "low", "high", "ess"]
    assert_array_equal(frame["high"], summary.interval()[1])
    assert (summary.interval(0.99)[1] > frame["high"]).all()
    assert "±" in repr(summary)
    assert "3 more" in repr(summary)


@pytest.mark.parametrize(
    ("iterates", "burn_in", "message"),
    [
        ([[1, 2], [3]], None, "ragged"),
        ([np.nan] * 20, None, "finite"),
        (["a"] * 20, None, "real numbers"),
        ([1, 2, 3], None, "too short"),
        ([], None, "empty"),
        (1.0, None, "shape"),
        (np.ones((2, 20, 3, 4)), None, "shape"),
        (np.arange(20), 15, "burn_in=15 is too long"),
        (np.arange(20), -1, "burn_in"),
        (np.arange(20), 0.5, "burn_in"),
    ],
)
def test_bad_input_names_its_cause(iterates, burn_in, message):
    with pytest.raises(FedbiasError, match=message):
        summarize(iterates, burn_in=burn_in)
