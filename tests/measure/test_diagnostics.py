"""Runs that must warn, refuse or correct themselves."""

import math
import re

import numpy as np
import pytest
import torch
from cases import Transformed, toy, z_scores
from fedbias.noise import Gaussian, Multiplicative
from fedbias.objectives import FromGradient
from scipy import stats

import fedbias


def failed(result):
    return {name for name, check in result.diagnostics.items() if not check.passed}


def test_an_unstable_step_is_refused_with_a_stable_one():
    problem = {"objective": toy(), "local_steps": 1, "noise": "none"}
    with pytest.raises(fedbias.DivergenceError, match=r"grows 1\.2 times") as caught:
        fedbias.run(**problem, step_size=1.1)
    suggested = float(re.search(r"step_size=([\d.]+) is stable", str(caught.value))[1])
    for step_size in (suggested, 0.9):
        assert fedbias.run(**problem, step_size=step_size).mean[0] == pytest.approx(3)


@pytest.mark.slow_beyond(2)
@pytest.mark.study_beyond(2)
@pytest.mark.parametrize("verb", [fedbias.run, fedbias.predict])
@pytest.mark.parametrize("settings", [{"clients": 1000}, {"local_steps": 500}, {"step_size": 1e9}])
def test_instability_is_found_at_any_size(verb, settings):
    with pytest.raises(fedbias.DivergenceError, match="is stable"):
        verb(**{"step_size": 2.05} | settings)


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize("verb", [fedbias.run, fedbias.predict])
def test_a_stable_mean_does_not_hide_an_exploding_variance(verb):
    problem = {"objective": "quadratic", "clients": 1, "local_steps": 1, "step_size": 0.5}
    with pytest.raises(fedbias.DivergenceError, match=r"second moment grows 1\.[23]"):
        verb(**problem, noise=Multiplicative(2))


def test_a_variance_that_is_large_but_finite_is_accepted():
    problem = {"objective": "quadratic", "clients": 1, "local_steps": 1, "step_size": 0.5}
    result = fedbias.run(**problem, noise=Multiplicative(1), moments=True, rounds=2000)
    moment = result.moments["x"]
    assert abs(moment.value - 0.25 / (1 - 0.5)) < 5 * moment.stderr


@pytest.mark.slow
def test_a_chain_that_escapes_its_basin_is_reported():
    objective = FromGradient(lambda x: x + x**2, dim=1)
    with pytest.raises(fedbias.DivergenceError, match="out of the stable region"):
        fedbias.run(objective=objective, noise=Gaussian(2), step_size=0.2, clients=2, rounds=2000)
    with pytest.raises(fedbias.DivergenceError, match="from this start"):
        fedbias.run(objective=objective, noise="none", step_size=0.2, start=-2)


class Wandering(fedbias.Algorithm):
    """Keeps a sum of noise, which has no stationary law."""

    def init(self, x, clients):
        return {"x": x, "total": x.new_zeros(clients, len(x))}

    def forward(self, state, round_):
        theta = round_.descend(state["x"])
        x = round_.average(theta)
        return {"x": x, "total": state["total"] + theta - x}


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize("clients", [4, 500])
def test_a_unit_eigenvalue_that_is_no_conservation_law_is_refused(clients):
    with pytest.raises(fedbias.DivergenceError, match="wanders"):
        fedbias.run(algorithm=Wandering(), clients=clients)


def test_leftover_burn_in_is_named_and_the_advice_works():
    settings = {"estimator": "direct", "start": 50.0, "chains": 256, "rounds": 400}
    with pytest.warns(fedbias.DiagnosticWarning, match=r"use burn_in=\d+") as caught:
        result = fedbias.run(**settings, burn_in=0)
    assert {"estimators_agree", "halves_agree", "burn_in"} <= failed(result)
    needed = int(re.search(r"use burn_in=(\d+)", str(caught[0].message))[1])
    assert z_scores(fedbias.run(**settings, burn_in=needed), -4.8353e-4) < 4


def test_no_burn_in_from_the_fixed_point_is_noticed_when_it_matters():
    with pytest.warns(fedbias.DiagnosticWarning, match="burn_in="):
        fedbias.run(estimator="balance", burn_in=0, rounds=100, chains=1024)


@pytest.mark.slow_beyond(2)
@pytest.mark.parametrize("estimator", ["direct", "balance", "coupled"])
def test_many_short_stationary_chains_give_no_warning(estimator):
    assert not failed(fedbias.run(estimator=estimator, chains=256, rounds=118))


@pytest.mark.slow
def test_a_conserved_quantity_that_leaks_is_reported():
    class Leaky(fedbias.algorithms.Scaffold):
        def forward(self, state, round_):
            state = super().forward(state, round_)
            leak = 1e-3 * (state["x"].abs() > 0.1)
            return state | {"control": state["control"] + leak}

    with pytest.warns(fedbias.DiagnosticWarning, match="conserves"):
        result = fedbias.run(algorithm=Leaky(), estimator="balance", rounds=2000, compile=False)
    assert "conserved" in failed(result)


def clipped_bias(limit, p, step_size):
    """The exact mean of x' = x - step_size * clip(x + noise), from its transition matrix."""
    grid = np.linspace(-1.5, 1.5, 1501)
    moves = np.zeros((len(grid), len(grid)))
    for value, chance in ((math.sqrt((1 - p) / p), p), (-math.sqrt(p / (1 - p)), 1 - p)):
        place = np.interp(grid - step_size * limit(grid + value), grid, np.arange(len(grid)))
        below = np.minimum(place.astype(int), len(grid) - 2)
        moves[np.arange(len(grid)), below] += chance * (below + 1 - place)
        moves[np.arange(len(grid)), below + 1] += chance * (place - below)
    system = moves.T - np.eye(len(grid))
    system[-1] = 1
    return grid @ np.linalg.solve(system, np.eye(len(grid))[-1])


@pytest.mark.parametrize(
    ("in_torch", "in_numpy", "error"),
    [(lambda g: g.clamp(-1, 1), lambda g: g.clip(-1, 1), 1e-5), (torch.sign, np.sign, 2e-3)],
    ids=["clip", "sign"],
)
def test_a_round_with_a_kink_is_still_measured(in_torch, in_numpy, error):
    problem = {"objective": "quadratic", "noise": fedbias.noise.TwoPoint(0.2), "clients": 1}
    step_size = 0.1 * 2**0.5  # irrational, so that sign steps do not stay on a lattice of the grid
    result = fedbias.run(
        **problem, algorithm=Transformed(in_torch), local_steps=1, step_size=step_size, rtol=0.01
    )
    assert (result.estimator, result.prediction) == ("balance", None)
    if in_torch is not torch.sign:
        assert z_scores(result, clipped_bias(in_numpy, 0.2, step_size), error) < 4
    else:
        # x stays on multiples of the step, and climbs only below 1/2, with probability 0.8.
        assert 0.5 - step_size < result.bias[0] < 0.5 + step_size / 2


# Near 0 the clip is idle; under the noise it is nearly always active, and the pull is weak.
WEAK_PULL = {"algorithm": Transformed(lambda g: g.clamp(-0.05, 0.05)), "objective": "quadratic"}
WEAK_PULL |= {"noise": "gaussian", "clients": 2, "local_steps": 1, "step_size": 0.3, "chains": 64}
WEAK_TIME = 1 / (0.3 * 0.05 * math.sqrt(2 / math.pi))


def test_pilot_chains_find_a_mixing_time_that_the_linearisation_hides():
    result = fedbias.run(**WEAK_PULL, rounds=500)
    assert 0.7 < result.mixing_time / WEAK_TIME < 1.5
    assert "far from its linearisation" in result.rung_reason


@pytest.mark.slow
def test_the_run_itself_finds_it_if_no_probe_does(monkeypatch):
    monkeypatch.setattr("fedbias._analysis.steady_state.rungs.is_far_from_linear", lambda _: False)
    result = fedbias.run(**WEAK_PULL, atol=0.05, compile=False)
    assert result.mixing_time < WEAK_TIME / 20
    assert result.burn_in > 4 * WEAK_TIME
    with pytest.warns(fedbias.DiagnosticWarning, match="far more slowly"):
        fedbias.run(**WEAK_PULL, rounds=500)


def test_coupled_falls_back_when_its_prediction_is_wrong():
    class Misled(fedbias.estimators.Coupled):
        def objection(self, window):
            wrong = 1.2 * window.context.noise_shift()
            context = type(window.context)(**vars(window.context) | {"noise_shift": lambda: wrong})
            return super().objection(type(window)(**vars(window) | {"context": context}))

    with pytest.warns(fedbias.FallbackWarning, match="disagrees with the predicted"):
        result = fedbias.run(estimator=Misled(), rounds=300)
    assert result.estimator == "balance"
    assert result.bias == pytest.approx(fedbias.run(estimator="balance", rounds=300).bias, rel=1e-9)


def test_coupled_falls_back_when_the_noise_is_not_as_symmetric_as_it_claims(monkeypatch):
    monkeypatch.setattr("fedbias._model.checks.moments.NoiseCheck.symmetry", lambda *_: None)
    noise = fedbias.noise.TwoPoint(0.05)
    noise.symmetric = True
    with pytest.warns(fedbias.FallbackWarning, match="not symmetric"):
        fedbias.run(noise=noise, step_size=1 / 12, clients=2, rounds=5000, compile=True)


@pytest.mark.parametrize("seed", range(4))
def test_a_kink_that_no_chain_has_met_is_not_reported_as_zero_bias(seed):
    problem = {"algorithm": "fedavg", "objective": FromGradient(lambda x: x.clamp(max=0.55), 1)}
    problem |= {"noise": "gaussian", "clients": 1, "local_steps": 1, "step_size": 0.03}
    result = fedbias.run(**problem, rounds=700, seed=seed)
    spread = math.sqrt(0.03 / 1.97)
    edge = 0.55 / spread  # the mean gradient is zero, so the bias is the mean of what is cut off
    cut_off = spread * (stats.norm.pdf(edge) - edge * stats.norm.sf(edge))
    assert z_scores(result, cut_off) < 4


def test_a_problem_that_would_not_mix_is_refused_at_once():
    with pytest.raises(fedbias.SettingError, match="would not mix within the budget"):
        fedbias.run(step_size=1e-9)


@pytest.mark.parametrize("length", [{"rounds": 300}, {"budget": 1e5}])
def test_noise_too_rare_to_have_occurred_gives_no_tight_interval(length):
    noise = fedbias.noise.TwoPoint(1e-10)
    with pytest.warns(fedbias.FedbiasWarning) as caught:
        result = fedbias.run(noise=noise, clients=4, chains=8, estimator="direct", **length)
    assert any("too rare" in str(warning.message) for warning in caught)
    assert result.status != "converged"
    assert result.stderr[0] > abs(result.bias[0])
