"""The mean squared error and the excess loss, against exact laws and a plain loop."""

import json
from statistics import NormalDist

import numpy as np
import pytest
import scipy.linalg
import torch
from cases import toy
from fedbias.objectives import FromGradient, FromLoss, Quadratic
from job_support import assert_same, ctrl_c, logistic
from matplotlib.figure import Figure
from scipy.special import stdtrit

import fedbias
from fedbias._verbs.measure import losses

NAMES = ("norm", "mse", "excess_loss", "bias_loss", "variance_loss")
STEP, STEPS, SIGMA = 0.15, 2, 0.4


def quadratic(apart):
    """Return FedAvg on five unlike clients in three dimensions, and its exact stationary errors."""
    rng = np.random.default_rng(5)
    roots = rng.normal(size=(5, 3, 3))
    hessians = roots @ roots.mT / 6 + np.diag([0.6, 1, 2])
    centres, weights = 1 + apart * rng.normal(size=(5, 3)), np.arange(1, 6) / 15
    mean = np.tensordot(weights, hessians, 1)
    optimum = np.linalg.solve(mean, np.einsum("c,cij,cj->i", weights, hessians, centres))
    one = np.eye(3) - STEP * hessians
    local = one @ one
    matrix = np.tensordot(weights, local, 1)
    pull = np.einsum("c,cij,cj->i", weights, np.eye(3) - local, centres)
    bias = np.linalg.solve(np.eye(3) - matrix, pull) - optimum
    noise = (STEP * SIGMA) ** 2 * np.tensordot(weights**2, np.eye(3) + local, 1)
    covariance = scipy.linalg.solve_discrete_lyapunov(matrix, noise)
    parts = bias @ mean @ bias / 2, np.trace(mean @ covariance) / 2
    exact = np.linalg.norm(bias), bias @ bias + np.trace(covariance), sum(parts), *parts
    settings = {"algorithm": "fedavg", "objective": Quadratic(hessians, centres, weights)}
    settings |= {"noise": fedbias.noise.Gaussian(SIGMA), "step_size": STEP, "local_steps": STEPS}
    return settings | {"compile": False}, np.array(exact)


def measured(result):
    return np.array([[getattr(result, n + suffix) for n in NAMES] for suffix in ("", "_stderr")])


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize(("apart", "estimator"), [(0, "direct"), (1, "direct"), (1, "auto")])
def test_a_quadratic_has_its_exact_errors(apart, estimator):
    settings, exact = quadratic(apart)
    result = fedbias.run(**settings, estimator=estimator, chains=64, rounds=600)
    values, errors = measured(result)
    assert (abs(values - exact) <= 4 * errors).all()
    assert (errors < 0.03 * exact)[[1, 2, 4]].all()
    assert result.excess_loss == pytest.approx(result.bias_loss + result.variance_loss, rel=1e-12)


@pytest.mark.study
def test_intervals_cover_where_the_bias_is_zero():
    (settings, exact), seeds, chains = quadratic(0), 60, 12
    settings |= {"estimator": "direct", "chains": chains, "rounds": 120}
    found = np.array([measured(fedbias.run(**settings, seed=seed)) for seed in range(seeds)])
    misses, errors = found[:, 0] - exact, found[:, 1]
    covered = (abs(misses) <= stdtrit(chains - 1, 0.975) * errors).mean(0)
    assert (covered >= 0.95 - 3 * (0.95 * 0.05 / seeds) ** 0.5).all()
    assert (abs(misses.mean(0)) < 4 * misses.std(0) / seeds**0.5)[[1, 2]].all()
    assert (errors.mean(0) < 1.4 * misses.std(0))[[1, 2]].all()


@pytest.mark.slow
@pytest.mark.parametrize("chance", [0.3, 0.003])
def test_a_skewed_loss_agrees_with_a_plain_loop(chance):
    rng, x, sums = np.random.default_rng(0), np.zeros(4000), np.zeros((3, 4000))
    for index in range(700):
        noise = ((rng.random(len(x)) < chance) - chance) / np.sqrt(chance * (1 - chance))
        x = x - 0.25 * (np.tanh(x) + 0.5 * x + 0.3 * x / (1 + x * x) ** 0.5 * (x > 0) * x + noise)
        sums += (index >= 100) * np.array([x, x * x, skewed(torch.from_numpy(x)).numpy()]) / 600
    mean, square, excess = sums.mean(1)
    of_bias = float(skewed(torch.tensor(mean)))
    errors = sums.std(1) / len(x) ** 0.5
    result = fedbias.run(
        algorithm="fedavg",
        objective=FromLoss(lambda theta: 7 + skewed(theta[:, 0]), 1),
        noise=fedbias.noise.TwoPoint(chance),
        step_size=0.25,
        clients=1,
        local_steps=1,
        chains=256,
        rounds=600,
        compile=False,
    )
    assert abs(result.mse - square) < 4 * np.hypot(result.mse_stderr, errors[1])
    assert abs(result.excess_loss - excess) < 4 * np.hypot(result.excess_loss_stderr, errors[2])
    doubt = np.hypot(result.bias_loss_stderr, 1.5 * abs(mean) * errors[0] + errors[0] ** 2)
    assert abs(result.bias_loss - of_bias) < 4 * doubt


def skewed(x):
    right = x.clamp(min=0)
    return x.cosh().log() + x * x / 4 + 0.15 * (right * (1 + right**2).sqrt() - right.asinh())


def test_variance_that_no_chain_has_met_widens_the_errors():
    class Spiked(fedbias.AdditiveNoise):
        """One draw in 1e7 is so large that it holds 2% of the variance."""

        symmetric = True

        def sample(self, stream, shape):
            spikes = stream.uniform(shape) < 1e-7
            return torch.where(
                spikes, 2e5**0.5 * stream.signs(shape), 0.98**0.5 * stream.normal(shape)
            )

        def tail(self, objective, chance):
            return 2e5**0.5 if chance < 1e-7 else -NormalDist().inv_cdf(chance / 2)

    settings = {"step_size": 0.5, "clients": 1, "local_steps": 1, "chains": 256, "rounds": 600}
    result = fedbias.run(objective="quadratic", noise=Spiked(), compile=False, **settings)
    assert 0.01 < result.mse_stderr / result.mse < 0.05  # sampling error alone is 0.005
    assert abs(result.mse - 1 / 3) < 2 * result.mse_stderr
    assert abs(result.excess_loss - 1 / 6) < 2 * result.excess_loss_stderr


def test_without_noise_all_the_loss_comes_from_the_bias():
    result = fedbias.run(algorithm="fedavg", objective=toy(), noise="none", step_size=0.1)
    square = (0.51 * 4 / 0.7 - 3) ** 2  # and the mean curvature is 2
    values, errors = measured(result)
    np.testing.assert_allclose(values, [square**0.5, square, square, square, 0], rtol=1e-11)
    assert (errors < 1e-12).all()


def test_a_field_has_an_mse_and_no_loss():
    settings = {"step_size": 0.5, "clients": 1, "local_steps": 1, "rounds": 100, "compile": False}
    result = fedbias.run(objective=FromGradient(lambda x: x, 2), **settings)
    assert abs(result.mse - 2 / 3) < 4 * result.mse_stderr
    assert result.excess_loss is result.bias_loss_stderr is None


@pytest.mark.slow
def test_the_errors_are_stored_and_in_json_and_follow_the_units(tmp_path):
    settings = {"objective": logistic(), "step_size": 0.2, "local_steps": 2, "compile": False}
    result = fedbias.run(**settings, chains=8, rounds=60, estimator="balance")
    result.save(tmp_path / "result")
    assert (measured(fedbias.load(tmp_path / "result")) == measured(result)).all()
    fields = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert [fields[name] for name in NAMES] == measured(result)[0].tolist()
    original = result.in_units("original")
    assert (original.mse, original.excess_loss) == (None, result.excess_loss)


def test_a_corrected_estimate_does_not_borrow_its_first_levels_errors():
    result = fedbias.debias(**quadratic(1)[0], orders=(1,), chains=8, rounds=60)
    assert result.mse is result.excess_loss is None
    assert result.norm < result.plain.norm / 2 < result.plain.mse**0.5


@pytest.mark.slow
def test_samples_of_the_loss_survive_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(losses, "_SHARE", 1e3)  # a sample after every block
    settings = quadratic(1)[0] | {"chains": 7, "rounds": 800, "estimator": "balance"}
    with ctrl_c(11), pytest.raises(fedbias.Interrupted):
        fedbias.run(**settings, checkpoint=tmp_path / "job")
    (track,) = fedbias.load(tmp_path / "job").content["chains"]["tracks"]
    assert any("sampled loss" in sums for sums in [*track["segments"], track["sums"]])
    assert_same(fedbias.run(**settings, checkpoint=tmp_path / "job"), fedbias.run(**settings))


@pytest.mark.slow
def test_a_sweep_has_the_errors_as_columns_and_draws_them():
    settings = quadratic(1)[0] | {"chains": 6, "rounds": 50, "estimator": "balance"}
    frame = fedbias.sweep(**settings | {"step_size": [0.1, STEP]})
    last = frame.iloc[-1]
    alone = measured(fedbias.run(**settings, seed=int(last.run_seed)))
    assert [[last[name + suffix] for name in NAMES] for suffix in ("", "_stderr")] == alone.tolist()
    predicted = [last[f"predicted_{name}"] for name in NAMES[:3]]
    np.testing.assert_allclose(predicted, quadratic(1)[1][:3], 1e-7)
    for name, value, error in zip(NAMES, *alone, strict=True):
        ax = fedbias.plot.bias(frame, y=name, ax=Figure().subplots())
        drawn = {artist.get_gid(): artist for artist in ax.collections}
        np.testing.assert_allclose(
            drawn["bias"].get_offsets(), [[0.1, frame[name][0]], [STEP, value]]
        )
        assert drawn["bias interval"].get_segments()[1][1, 1] == value + stdtrit(5, 0.975) * error
    with pytest.raises(fedbias.SettingError, match="objective that has a loss"):
        fedbias.plot.bias(frame.assign(excess_loss=np.nan), y="excess_loss")
