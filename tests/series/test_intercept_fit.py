"""`fit_intercept` against a plain loop, and against theory."""

import numpy as np
import pytest

import fedbias

X = np.array([0.5, 0.25, 0.1, 0.05])


@pytest.fixture(scope="module")
def samples():
    generator = np.random.default_rng(0)
    return [generator.normal(2 - 3 * x, x, n) for x, n in zip(X, (5, 8, 6, 9), strict=True)]


def test_the_fit_equals_a_plain_loop(samples):
    fit, count = fedbias.fit_intercept(X, samples), 2000
    slope, intercept = np.polyfit(X, [sample.mean() for sample in samples], 1)
    assert (fit.intercept, fit.slope) == pytest.approx((intercept, slope), rel=1e-12)
    generator, refitted = np.random.default_rng(1), []
    for _ in range(count):
        means = [s[generator.integers(len(s), size=len(s))].mean() for s in samples]
        refitted.append(np.polyfit(X, means, 1)[1])
    # A 2.5% quantile has a standard error of 2.7 σ/√count; the fit's own adds a tenth.
    error = 3 * fit.stderr / np.sqrt(count)
    assert fit.interval() == pytest.approx(np.quantile(refitted, [0.025, 0.975]), abs=4 * error)


def test_the_error_is_the_bootstraps_exact_one(samples):
    weights = np.linalg.pinv(np.stack([np.ones(4), X], 1))[0]
    exact = np.sqrt(weights**2 @ [sample.var() / len(sample) for sample in samples])
    fit = fedbias.fit_intercept(X, samples, resamples=80_000)
    assert fit.stderr == pytest.approx(exact, rel=4 / np.sqrt(2 * 80_000))


def test_the_seed_decides_the_resamples(samples):
    first, again, other = (fedbias.fit_intercept(X, samples, seed=s).stderr for s in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(("resamples", "chains"), [(10**11, 3), (10**6, 10**5)])
def test_absurdly_many_resamples_are_refused_with_the_limit(resamples, chains):
    with pytest.raises(fedbias.SettingError, match="10,000,000 resamples"):
        fedbias.fit_intercept([1, 2], np.ones((2, chains)), resamples=resamples)


@pytest.mark.slow
def test_a_sweeps_intercept_is_the_floor_of_infinitely_many_clients():
    # With this little noise the bias is second order, and so affine in 1/N, to 1e-4 or so.
    problem = {"step_size": 0.2, "noise": fedbias.noise.Gaussian(0.02)}
    frame = fedbias.sweep(**problem, clients=[2, 4, 8], chains=16, rounds=100, estimator="coupled")
    fit = fedbias.fit_intercept(1 / frame.clients, frame.per_chain)
    floor = fedbias.predict(**problem, clients=float("inf")).bias[0]
    assert fit.intercept == pytest.approx(floor, rel=1e-4)


@pytest.mark.parametrize(
    ("x", "per_chain", "cause"),
    [
        ([1, 1], [[1, 2], [3, 4]], "two different values"),
        ([1, 2, 3], [[1, 2], [3, 4]], "each of the 2 settings"),
        ([1, 2], [[1, 2], [3]], "two at least"),
        ([1, 2], [[1, 2], np.nan], "finite"),
        ([1, 2], 3, "each setting's values"),
    ],
)
def test_bad_input(x, per_chain, cause):
    with pytest.raises(fedbias.FedbiasError, match=cause):
        fedbias.fit_intercept(x, per_chain)
