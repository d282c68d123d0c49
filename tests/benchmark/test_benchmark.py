"""The benchmark's scripts measure what fedbias does, and its checks can tell when they do not."""

import importlib.util

import numpy as np
import peers
import problems
import pytest
from harness import fresh, scaled
from harness.answers import Answer, DisagreementError, require_agreement, require_same

import fedbias

SIZE = {"chains": 256, "burn_in": 100, "rounds": 400}


def table(labels):
    """Return three unlike clients, whose small batches and long steps make a large bias."""
    rng, owner = np.random.default_rng(0), np.repeat(np.arange(3), (20, 30, 50))
    features = rng.normal(size=(100, 2)) + owner[:, None]
    ranks = np.argsort(np.argsort(features @ [1, -0.5] + rng.normal(size=100) / 2))
    data = problems.rows(features, ranks * labels // 100, owner)
    return data | {"step_size": 0.5, "l2": 0.2, "local_steps": 4, "batch_size": 2}


PROBLEMS = {
    "logcosh": problems.paper(5, 3),
    "sampled": problems.Unlike(clients=7, present=2, local_steps=3, step_size=0.3),
    "fedadam": problems.Unlike(
        algorithm="fedadam", clients=4, present=4, local_steps=3, step_size=0.3, betas=(0.5, 0.9)
    ),
    "logistic": problems.Logistic(**table(2)),
    "logistic-fedavg": problems.Logistic(**table(2), algorithm="fedavg"),
    "softmax": problems.Softmax(**table(problems.CLASSES)),
}


@pytest.fixture(scope="module", params=PROBLEMS)
def measured(request):
    problem = PROBLEMS[request.param]
    result = fedbias.run(**problem.settings(), **SIZE)
    return problem, Answer(result.bias, result.stderr, result.chains)


@pytest.mark.study_beyond(3)
@pytest.mark.slow
@pytest.mark.parametrize("name", peers.SCRIPTS)
def test_a_script_measures_the_bias(measured, name):
    if importlib.util.find_spec(name.lower()) is None:
        pytest.skip(f"{name} comes with the extra `bench`")
    problem, answer = measured
    # JAX and Numba change settings of their whole process.
    estimates = fresh.call(peers.solve, name, problem, 1, *SIZE.values())
    require_agreement(name, estimates, answer)
    with pytest.raises(DisagreementError):
        require_agreement(name, estimates - answer.bias / 2, answer)


@pytest.mark.slow
def test_an_error_of_scale_shows_though_no_coordinate_shows_it():
    bias, rng = np.full(400, 0.1), np.random.default_rng(0)
    reference, noise = Answer(bias, np.full(400, 1e-4), 64), rng.normal(size=(100, 400))
    require_agreement("sound", bias + noise, reference)
    assert np.abs((noise - bias / 2).mean(0)).max() < 4.5 * 0.1
    with pytest.raises(DisagreementError):
        require_agreement("halved", bias / 2 + noise, reference)


@pytest.mark.parametrize("wrong", [1 + 1e-6, np.nan])
def test_runs_on_the_same_noise_may_differ_by_round_off_alone(wrong):
    require_same("sound", np.array([1 + 1e-14, 0]), np.array([1.0, 0]))
    with pytest.raises(DisagreementError):
        require_same("wrong", np.array([wrong, 0]), np.array([1.0, 0]))


def test_a_short_run_scales_to_the_time_of_a_precision():
    # Means of 50 and of 200 independent rounds, with variances 1, 4 and 4 in three coordinates.
    rng = np.random.default_rng(0)
    times = {"importing": 9, "fitting": 1, "compiling": 2, "paces": {10: 2e-3, 1000: 1e-3}}
    samples = [
        scaled.Sample(
            **times,
            burn_in=20,
            rounds=rounds,
            estimates=7 + rng.normal(size=(500, rounds, 3)).mean(1) * [1, 2, 2],
        )
        for rounds in (50, 200)
    ]
    variance, doubt = scaled.variance(samples)
    assert doubt == pytest.approx((2 * 33 / 1000) ** 0.5 / 9, rel=0.2)
    assert variance == pytest.approx(9, rel=4 * doubt)
    # Few chains spare burn-in in a short run, and many are faster in a long one.
    assert samples[0].seconds(800) == pytest.approx(1 + 2 + 2e-3 * (800 + 200))


@pytest.mark.study
def test_the_loops_that_forecasts_are_timed_against_reach_the_same_loss():
    from parts import forecasts

    size = forecasts.Size((6,), runs=8, rounds=4, looped=8)
    ours, *loops = (
        forecasts.timed(way, size)[0]
        for way in (forecasts.forecast, forecasts.usual_loop, forecasts.batched_loop)
    )
    for theirs in loops:
        forecasts.require_agreement(ours, theirs)
    with pytest.raises(DisagreementError):
        forecasts.require_agreement(
            ours, forecasts.timed(forecasts.forecast, size._replace(rounds=3))[0]
        )
