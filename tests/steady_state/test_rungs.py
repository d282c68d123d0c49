"""Whatever is stationary is measured, on the rung that suits it; the rest is refused, truly."""

import numpy as np
import pytest
import torch
from cases import sampled, z_scores
from event_cases import Sends, unlike
from fedbias.noise import Gaussian, Multiplicative
from fedbias.objectives import FromGradient, Quadratic

import fedbias

FOUR = {"objective": unlike(), "noise": "rademacher", "step_size": 0.05, "local_steps": 3}
SGD = {"algorithm": "fedavg", "clients": 1, "local_steps": 1}


class Adam(fedbias.Algorithm):
    """As a user would write it: √v has no derivative where the noise-free round ends."""

    def __init__(self, eta, tau, debiased=False):
        super().__init__()
        self.eta, self.tau, self.debiased = eta, tau, debiased

    def init(self, x, clients):
        return {"x": x, "m": 0 * x, "v": 0 * x} | ({"t": 0 * x[0]} if self.debiased else {})

    def forward(self, state, round_):
        update = round_.average(round_.descend(state["x"])) - state["x"]
        m, v = 0.9 * state["m"] + 0.1 * update, 0.99 * state["v"] + 0.01 * update**2
        new = state | {"m": m, "v": v}
        if self.debiased:
            new["t"] = t = state["t"] + 1
            m, v = m / (1 - 0.9**t), v / (1 - 0.99**t)
        return new | {"x": state["x"] + self.eta * m / (v.sqrt() + self.tau)}


# Measured by plain loops outside the project: the bias, and its standard error.
ADAMS = {
    "gentle": ({"algorithm": Adam(0.01, 1e-3)}, 0.018161, 8.5e-5),
    "bold": ({"algorithm": Adam(0.05, 1e-4)}, 0.017372, 8.5e-5),
    "with a counter": ({"algorithm": Adam(0.01, 1e-3, debiased=True)}, 0.018161, 8.5e-5),
    "from afar": ({"algorithm": Adam(0.01, 1e-3), "start": 30.0}, 0.018161, 8.5e-5),
    "own burn-in": ({"algorithm": Adam(0.01, 1e-3), "burn_in": 2600}, 0.018161, 8.5e-5),
}


@pytest.mark.slow
@pytest.mark.study_beyond(3)
@pytest.mark.parametrize("name", sampled(ADAMS, {"bold"}))
def test_an_adaptive_server_is_measured_with_a_fitted_response(name):
    settings, bias, error = ADAMS[name]
    result = fedbias.run(**FOUR, **settings)
    assert z_scores(result, bias, error) < 4
    assert (result.rung, result.drift, result.prediction) == ("fitted response", None, None)
    assert result.rung_reason in str(result)
    assert 50 < result.mixing_time < 200  # v forgets in 100 rounds
    assert result.per_chain.var() < result.averages.var() / 100


def test_predict_does_not_call_it_divergent():
    with pytest.raises(fedbias.NotSmoothError, match=r"fedbias\.run can still"):
        fedbias.predict(**FOUR, algorithm=Adam(0.05, 1e-4))


@pytest.mark.slow
def test_with_no_noise_it_rests_or_is_refused():
    quiet = FOUR | {"noise": "none"}
    calm = fedbias.run(**quiet, algorithm=Adam(0.001, 1e-2))
    assert calm.status == "deterministic"
    assert z_scores(calm, fedbias.predict(**quiet, algorithm="fedavg").drift, 1e-14) < 4
    with pytest.raises(fedbias.DivergenceError, match=r"do not settle.*no noise to average over"):
        fedbias.run(**quiet, algorithm=Adam(0.05, 1e-5))


class Decaying(fedbias.Algorithm):
    def init(self, x, clients):
        return {"x": x, "t": x.new_ones(())}

    def forward(self, state, round_):
        update = round_.average(round_.descend(state["x"]) - state["x"])
        return {"x": state["x"] + update / (state["t"] + 2).log(), "t": state["t"] + 1}


@pytest.mark.slow
def test_a_step_that_decays_ever_so_slowly_is_refused():
    with pytest.raises(fedbias.DivergenceError, match=r"changes as state\['t'\] counts on"):
        fedbias.run(**FOUR, algorithm=Decaying())


def test_a_nearly_flat_optimum_that_the_noise_leaves_is_measured():
    objective = FromGradient(lambda x: x**3 + 1e-6 * x, 1)
    result = fedbias.run(**SGD, objective=objective, noise="gaussian", step_size=0.05, rounds=500)
    assert result.mixing_time < 200  # the linearisation's is 2e7
    assert z_scores(result, 0) < 4


def test_a_start_that_only_the_noise_can_leave_is_no_divergence():
    # Past 1 the gradient is a step's tread, on which a noise-free path stays for ever.
    ledge = FromGradient(lambda x: x * ((x.abs() < 1) | (x.abs() > 1.5)), 1)
    settings = SGD | {"objective": ledge, "optimum": 0.0, "start": 1.25, "step_size": 0.2}
    result = fedbias.run(**settings, noise="gaussian", rounds=400)
    assert "from this start" in result.rung_reason
    assert z_scores(result, 0) < 4


@pytest.mark.slow
def test_a_variance_that_explodes_is_refused_unless_something_bounds_it():
    wild = SGD | {"noise": Multiplicative(2), "step_size": 0.5, "atol": 0.05}
    with pytest.raises(fedbias.DivergenceError, match="second moment grows"):
        fedbias.run(**wild)
    clipped = Sends(lambda update, _: 5 * (update / 5).tanh())
    assert z_scores(fedbias.run(**wild | {"algorithm": clipped}, objective="quadratic"), 0) < 4


@pytest.mark.slow
def test_chains_that_do_not_mix_are_refused_with_advice_that_works():
    signs = Sends(lambda update, _: 1e-5 * update.sign())
    slow = SGD | {"algorithm": signs, "noise": "gaussian", "step_size": 0.1}
    with pytest.raises(fedbias.SettingError, match=r"would not mix.*give burn_in and rounds"):
        fedbias.run(**slow)
    with pytest.warns(fedbias.DiagnosticWarning, match="may not be stationary"):
        assert fedbias.run(**slow, burn_in=100, rounds=100).rung == "chains"


@pytest.mark.slow
def test_an_adaptive_server_too_large_for_a_fit_stands_on_its_chains():
    centres = np.linspace(-1, 1, 3 * 210).reshape(3, 210)
    objective = FromGradient(lambda x: x - torch.from_numpy(centres), 210, clients=3)
    settings = {"noise": "gaussian", "step_size": 0.2, "local_steps": 1, "rounds": 1500}
    result = fedbias.run(**settings, algorithm=Adam(0.05, 1e-4), objective=objective)
    assert result.rung == "chains"
    assert 0.6 < (z_scores(result, 0) ** 2).mean() < 1.6  # the law is symmetric about the optimum


def rare_client(chance):
    objective = Quadratic(np.ones((3, 1, 1)), [[0], [0], [2 / chance]], [1, 1, chance])
    settings = {"objective": objective, "participation": 2, "sampling": "weighted"}
    return settings | {"algorithm": "fedavg", "noise": "none", "step_size": 0.3, "local_steps": 1}


def rare_jump(draw):
    """A jump of the mean 1e-3 a round, which moves x's mean by 1e-3 / 0.3."""
    algorithm = Sends(lambda update, round_: update + 1e4 * draw(round_))
    return SGD | {
        "algorithm": algorithm,
        "objective": "quadratic",
        "noise": "none",
        "step_size": 0.3,
    }


def dead_zone():
    """Only an update past 4.5 standard deviations of the noise, and upwards, is disturbed."""

    class Deaf(Gaussian):
        def forward(self, objective, theta, innovation):
            return objective(theta) - (innovation > 4.5).double()

    return SGD | {"objective": "quadratic", "noise": Deaf(), "step_size": 0.3}


RARE = {
    "a rare client": (rare_client(2e-3), 0),
    "a client that never comes": (rare_client(2e-7), 0),
    "a rare coin": (rare_jump(lambda round_: round_.bernoulli(1e-7, ())), 1e-3 / 0.3),
    "a coin of its own": (rare_jump(lambda r: (r.uniform(()) < 1e-7).double()), 1e-3 / 0.3),
    "a dead zone": (dead_zone(), 3.3977e-6),
}


@pytest.mark.filterwarnings("ignore::fedbias.DiagnosticWarning")
@pytest.mark.parametrize("name", RARE)
def test_randomness_that_a_short_run_misses_is_not_taken_for_none(name):
    settings, truth = RARE[name]
    result = fedbias.run(**settings, rounds=100)
    assert result.status == "completed"
    assert z_scores(result, truth) < 4


def test_sampling_that_cannot_move_the_state_is_deterministic():
    result = fedbias.run(**FOUR | {"noise": "none"}, algorithm="scaffold", participation=2)
    assert result.status == "deterministic"
    assert z_scores(result, 0) < 4
