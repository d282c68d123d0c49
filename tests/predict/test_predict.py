import math

import numpy as np
import pytest
import scipy.linalg
import torch
from cases import LocalMomentum, Transformed, reference, toy, uneven, z_scores
from fedbias.noise import Gaussian, Minibatch, Multiplicative
from fedbias.objectives import FromGradient, LogCosh, Quadratic

import fedbias
from fedbias import theory


@pytest.mark.slow_beyond(3)
@pytest.mark.parametrize(("settings", "row"), list(reference("logcosh.csv")))
def test_the_reference_values(settings, row):
    assert fedbias.predict(**settings).bias[0] == pytest.approx(row["second_order"], rel=1e-9)


def test_a_million_and_infinitely_many_clients_lie_on_the_reference_line():
    few, many = -9.518689775593e-04, -3.669654116739e-04  # at 8 and 128 clients
    slope = (few - many) / (1 / 8 - 1 / 128)
    for clients in (10**6, math.inf):
        predicted = fedbias.predict(clients=clients)
        assert predicted.bias[0] == pytest.approx(many + slope * (1 / clients - 1 / 128), rel=1e-9)
        assert predicted.settings["clients"] == clients
    assert predicted.covariance[0, 0] == 0


class Crowded(fedbias.Algorithm):
    """Treats its clients alike, but uses their number."""

    def forward(self, state, round_):
        x, damping = state["x"], math.log(len(round_.weights))
        return {"x": round_.average(round_.descend(x, lambda theta: damping * (theta - x)))}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["scaffold", LocalMomentum(), Crowded(), "gradient_tracking"])
def test_many_identical_clients_equal_as_many_declared_ones(algorithm):
    problem = {"algorithm": algorithm, "step_size": 0.01, "local_steps": 3}
    free = fedbias.predict(**problem, objective=FromGradient(LogCosh(), 2), clients=51)
    fixed = fedbias.predict(**problem, objective=FromGradient(LogCosh(), 2, clients=51))
    np.testing.assert_allclose(free.bias, fixed.bias, rtol=1e-8)
    np.testing.assert_allclose(
        free.covariance, fixed.covariance, atol=1e-8 * fixed.covariance.max()
    )


class Bolder(fedbias.Algorithm):
    """Changes only past 256 clients."""

    def forward(self, state, round_):
        x, rate = state["x"], max(1, len(round_.weights) / 256)
        return {"x": x + rate * round_.average(round_.descend(x) - x)}


@pytest.mark.slow
def test_a_round_is_tested_at_the_number_of_clients_that_is_asked_for():
    problem = {"step_size": 0.02, "clients": 1024}
    same = fedbias.predict(algorithm=fedbias.algorithms.FedAvg(server_step_size=4), **problem)
    assert fedbias.predict(algorithm=Bolder(), **problem).bias == pytest.approx(same.bias, rel=1e-9)


@pytest.mark.slow_beyond(2)
@pytest.mark.parametrize("clients", [4, 32, 500, math.inf])
@pytest.mark.parametrize("step_size", [3e-5, 1e-6])
def test_slow_mixing_keeps_its_precision(step_size, clients):
    predicted = fedbias.predict(step_size=step_size, clients=clients)
    closed = -step_size / (8 * clients) + step_size**2 * (-3 / 16 + 1 / (8 * clients))
    assert predicted.bias[0] == pytest.approx(closed, rel=2e-4, abs=0)
    variance = step_size / ((2 - step_size) * clients)
    assert predicted.covariance[0, 0] == pytest.approx(variance, rel=2e-4, abs=0)


def test_an_ill_conditioned_problem_is_predicted_or_refused():
    curvatures = np.array([1, 1e-4])
    predicted = fedbias.predict(objective=Quadratic(np.diag(curvatures)), step_size=0.1)
    exact = 0.1 / (curvatures * (2 - 0.1 * curvatures) * 32)
    np.testing.assert_allclose(np.diag(predicted.covariance), exact, rtol=1e-6)
    with pytest.raises(fedbias.PredictionError, match="too long for float64"):
        fedbias.predict(step_size=1e-8)


@pytest.mark.parametrize("verb", [fedbias.predict, fedbias.expand])
def test_too_many_local_steps_are_refused_before_a_round_is_run(verb):
    class Idle(fedbias.Algorithm):
        def forward(self, state, round_):
            raise AssertionError("the round was run")

    with pytest.raises(fedbias.PredictionError, match=r"50,000 local steps.*limit is 10,000"):
        verb(algorithm=Idle(), local_steps=50_000)
    with pytest.raises(fedbias.SettingError, match="at most 100,000"):
        verb(algorithm=Idle(), local_steps=10**6)


def test_a_pure_rotation_has_a_stationary_law_under_extragradient():
    class Extragradient(fedbias.Algorithm):
        def forward(self, state, round_):
            ahead = state["x"] - round_.step_size * round_.gradient(state["x"], 0)
            return {"x": state["x"] - round_.step_size * round_.average(round_.gradient(ahead, 1))}

    problem = {"objective": fedbias.objectives.LinearSystem([[0, 1], [-1, 0]]), "step_size": 0.3}
    predicted = fedbias.predict(algorithm=Extragradient(), **problem)
    assert predicted.mixing_time == pytest.approx(-2 / math.log(1 - 0.3**2 + 0.3**4))
    with pytest.raises(fedbias.DivergenceError):
        fedbias.predict(algorithm="fedavg", **problem)


def test_infinitely_many_clients_must_be_exchangeable():
    for algorithm in (Crowded(), "decentralized_sgd"):
        with pytest.raises(fedbias.PredictionError, match="does not treat its clients alike"):
            fedbias.predict(algorithm=algorithm, clients=math.inf)


def test_drift_covariance_and_times_of_a_linear_problem():
    predicted = fedbias.predict(algorithm="fedavg", objective=toy(), step_size=0.1)
    rate, injected = (0.9**2 + 0.7**2) / 2, 0.01 * (1 + 0.9**2 + 1 + 0.7**2) / 4
    assert predicted.drift[0] == pytest.approx(102 / 35 - 3, rel=1e-12)
    assert predicted.noise_shift[0] == 0
    assert predicted.covariance[0, 0] == pytest.approx(injected / (1 - rate**2), rel=1e-12)
    assert predicted.mixing_time == pytest.approx(-1 / math.log(rate), rel=1e-12)
    long_run = injected / (1 - rate) ** 2
    assert predicted.rounds_to_matter == pytest.approx(long_run / (3 / 35) ** 2, rel=1e-10)
    assert fedbias.predict(objective=toy()).rounds_to_matter == math.inf


def test_the_covariance_in_several_dimensions():
    hessian, noise = np.array([[2, 0.5], [0.5, 1]]), np.array([[1, -0.3], [-0.3, 0.5]])
    predicted = fedbias.predict(
        objective=Quadratic(hessian), noise=Gaussian(covariance=noise), step_size=0.1, clients=500
    )
    step = np.eye(2) - 0.1 * hessian
    injected = 0.01 * (noise + step @ noise @ step) / 500
    expected = scipy.linalg.solve_discrete_lyapunov(step @ step, injected)
    np.testing.assert_allclose(predicted.covariance, expected, rtol=1e-10)


class BentServer(fedbias.Algorithm):
    """Couples its clients nonlinearly, and reuses one draw at a point that depends on it."""

    def forward(self, state, round_):
        x = state["x"]
        ahead = x - round_.step_size * round_.gradient(x, 0)
        direction = round_.average(round_.gradient(ahead, 0) + round_.gradient(x, 1)) / 2
        return {"x": x - round_.step_size * (direction + 0.5 * direction.tanh() ** 2)}


def table():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(90, 2))
    target = rng.random(90) < 1 / (1 + np.exp(-1 - features.sum(1)))
    client = np.repeat([0, 1, 2], [50, 39, 1])
    return fedbias.objectives.Logistic(features, target=target, client=client, l2=0.3)


@pytest.mark.study_beyond(3)
@pytest.mark.parametrize("algorithm", [BentServer(), LocalMomentum()])
@pytest.mark.parametrize(
    ("objective", "noise"), [(uneven(), Multiplicative(0.1, 0.15)), (table(), Minibatch(64))]
)
@pytest.mark.slow
def test_unfamiliar_rounds_are_predicted_as_they_are_measured(algorithm, objective, noise):
    problem = {"algorithm": algorithm, "objective": objective, "noise": noise}
    problem |= {"step_size": 0.15, "local_steps": 2}
    # With batches of B the prediction leaves out 0.016 / B², which at 64 is within the error.
    predicted = fedbias.predict(**problem)
    measured = fedbias.run(**problem, estimator="balance", chains=256, rounds=1500, compile=True)
    slack = predicted.nonlinearity * np.linalg.norm(predicted.noise_shift)
    assert (z_scores(measured, predicted.bias, slack / 4) < 4).all()
    assert z_scores(measured, predicted.drift, slack / 4).max() > 20


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x + x.tanh() ** 2 / 4

    @staticmethod
    def backward(ctx, grad):
        return grad


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy() + 0.5 * np.log(np.cosh(x.detach().numpy())))


HIDDEN = {
    "clip": {"algorithm": Transformed(lambda g: g.clamp(-1.02, 0.9))},
    "rare clip": {"algorithm": Transformed(lambda g: g.clamp(max=2.5)), "noise": "gaussian"},
    "sign": {"algorithm": Transformed(torch.sign), "noise": "gaussian"},
    "rounding": {"algorithm": Transformed(lambda g: (8 * g).round() / 8), "noise": "gaussian"},
    "detach": {"algorithm": Transformed(torch.Tensor.detach)},
    "detached bend": {"objective": FromGradient(lambda x: x + x.detach().cosh().log() / 2, 1)},
    "half detached": {"objective": FromGradient(lambda x: x + x.tanh() * x.detach().tanh() / 4, 1)},
    "numpy": {"objective": FromGradient(through_numpy, 1)},
    "custom backward": {"objective": FromGradient(StraightThrough.apply, 1)},
    "kink at the optimum": {"objective": FromGradient(lambda x: x + x.relu(), 1)},
    "bend that jumps": {"objective": FromGradient(lambda x: x + x.relu().tanh() ** 2 / 2, 1)},
}


@pytest.mark.parametrize("name", HIDDEN)
@pytest.mark.parametrize("clients", [4, 400])
def test_a_round_without_usable_derivatives_is_refused(name, clients):
    with pytest.raises(fedbias.NotSmoothError, match=r"fedbias\.run can still"):
        fedbias.predict(**HIDDEN[name], step_size=0.1, clients=clients)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["numpy", "detached bend"])
def test_run_falls_back_and_is_still_right(name):
    problem = HIDDEN[name] | {"step_size": 1 / 12, "clients": 2, "local_steps": 4, "rounds": 300}
    result = fedbias.run(**problem)
    assert (result.estimator, result.prediction) == ("balance", None)
    assert z_scores(result, -7.206720914e-03) < 4 < z_scores(result, 0)
    with pytest.warns(fedbias.FallbackWarning, match="so balance was used"):
        assert fedbias.run(**problem, estimator="coupled").bias == result.bias


def test_a_clip_that_the_noise_never_reaches_is_no_obstacle():
    clipped = fedbias.predict(algorithm=Transformed(lambda g: g.clamp(-50, 50)))
    assert clipped.bias == pytest.approx(fedbias.predict(algorithm="fedavg").bias, rel=1e-12)


@pytest.mark.parametrize("sigma", [10, 1000])
def test_large_noise_warns(sigma):
    with pytest.warns(fedbias.ApproximationWarning, match="too large for a second-order"):
        fedbias.predict(noise=Gaussian(sigma), step_size=0.2, clients=2)


@pytest.mark.parametrize("sigma", [1e-4, 1e-2])
def test_tiny_noise_is_not_taken_for_a_kink(sigma):
    naive = FromGradient(lambda x: x + x.cosh().log() / 2, 1)
    predicted = fedbias.predict(objective=naive, noise=Gaussian(sigma), step_size=1 / 24)
    assert predicted.bias[0] == pytest.approx(-4.839461248510e-04 * sigma**2, rel=1e-8)


@pytest.mark.slow
def test_the_nonlinearity_bounds_the_error_of_the_reference_rows():
    for settings, row in list(reference("logcosh.csv"))[::6]:
        error = abs(row["bias"] / row["second_order"] - 1)
        # It adds the sizes of the next order's terms, and the skew's often cancels the others.
        excess = 10 if settings["noise"] == "rademacher" else 20
        assert error / 2 < fedbias.predict(**settings).nonlinearity < excess * error


class TestExpand:
    @pytest.mark.slow
    def test_scaffold_at_four_local_steps(self):
        law = fedbias.expand(algorithm="scaffold", objective="logcosh", local_steps=4)
        exact = {(1, 1): -1 / 8, (2, 0): -19 / 32, (2, 1): 17 / 32, (3, 0): 61 / 64, (1, 0): 0}
        for orders, value in exact.items():
            term = law.term(*orders)
            assert abs(term.value[0] - value) <= min(term.error[0], 1e-6)
            assert term.complete
        assert not law.term(2, 2).complete
        assert not law.term(3, 1).complete
        assert law.crossover(1 / 64) == pytest.approx(64 * 12 / 57)
        assert "−0.125 γ/N − 0.59375 γ² + 0.53125 γ²/N" in repr(law)

    @pytest.mark.slow
    @pytest.mark.study_beyond(3)
    @pytest.mark.parametrize("algorithm", ["scaffold", "fedavg"])
    @pytest.mark.parametrize(
        "steps",
        [pytest.param(h, marks=[pytest.mark.slow] * (h not in (1, 3, 8))) for h in range(1, 9)],
    )
    def test_the_closed_forms(self, algorithm, steps):
        law = fedbias.expand(algorithm=algorithm, local_steps=steps)
        closed = theory.coefficients(
            algorithm=algorithm, local_steps=steps, curvature=1, third_derivative=0.5, variance=1
        )
        found = [law.coefficient(*orders)[0] for orders in ((1, 1), (2, 0), (2, 1))]
        assert found == pytest.approx([closed.b11, closed.b20, closed.b21], abs=1e-6)

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("algorithm", "second"),
        [("scaffold", [-0.1520127186, -0.1900158982]), ("fedavg", [-0.0960080328, -0.1200100410])],
    )
    def test_the_two_dimensional_example_of_the_papers_authors(self, algorithm, second):
        noise = Gaussian(covariance=[[1, 0.2], [0.2, 0.7]])
        law = fedbias.expand(
            algorithm=algorithm, objective="multi_logcosh", noise=noise, local_steps=4
        )
        np.testing.assert_allclose(law.coefficient(1, 1), [-0.0244594282, -0.0305742852], atol=1e-8)
        np.testing.assert_allclose(law.coefficient(2, 0), second, atol=1e-7)

    @pytest.mark.slow
    @pytest.mark.parametrize("curvature", [1e-4, 1e4])
    def test_the_step_sizes_follow_the_curvature(self, curvature):
        objective = FromGradient(lambda x: curvature * LogCosh()(x), 1)
        law = fedbias.expand(objective=objective, noise=Gaussian(curvature), local_steps=4)
        assert law.coefficient(2, 0)[0] == pytest.approx(-19 / 32 * curvature**2, rel=1e-6)

    @pytest.mark.slow
    def test_fixed_clients_give_a_series_in_the_step_size_alone(self):
        law = fedbias.expand(algorithm="fedavg", objective=toy(), noise="none")
        # The limit is 4 (1 - (1 - 3γ)²) / (2 - (1 - γ)² - (1 - 3γ)²) = (12 - 18γ) / (4 - 5γ).
        found = [law.coefficient(j)[0] for j in range(4)]
        assert found == pytest.approx([0, -3 / 4, -15 / 16, -75 / 64], abs=1e-4)
        assert all(term.complete for term in law.terms)
        with pytest.raises(fedbias.SettingError, match="number of clients is fixed"):
            law.coefficient(1, 1)
        assert not fedbias.expand(clients=8).term(2).complete

    @pytest.mark.slow
    def test_a_bias_that_does_not_vanish_with_the_step_size(self):
        steps = fedbias.PerClient(1, 4)
        law = fedbias.expand(algorithm="fedavg", objective=toy(), local_steps=steps)
        assert law.coefficient(0)[0] == pytest.approx(48 / 13 - 3, abs=1e-8)

    @pytest.mark.slow
    def test_skewed_or_state_dependent_noise_leaves_terms_incomplete(self):
        skewed = fedbias.expand(noise="two_point")
        assert skewed.term(2, 0).complete
        assert not skewed.term(3, 0).complete
        assert not fedbias.expand(noise="multiplicative").term(2, 1).complete

    @pytest.mark.slow
    def test_the_crossover_uses_the_leading_terms(self):
        law = fedbias.expand(algorithm="feddyn", local_steps=4)
        expected = law.coefficient(0, 1) / (law.coefficient(2, 0) * 0.01**2)
        assert law.crossover(0.01) == pytest.approx(expected[0])
        assert not any(term.complete for term in law.terms)
        assert fedbias.expand(local_steps=1).crossover(0.01) == math.inf

    @pytest.mark.slow
    @pytest.mark.parametrize("slow", [1, 0.03])
    def test_separate_coordinates_keep_their_own_laws(self, slow):
        curvatures = torch.tensor([1, slow], dtype=torch.float64)
        law = fedbias.expand(objective=FromGradient(lambda x: curvatures * LogCosh()(x), 2))
        assert not law.coefficient(1, 0).any()
        assert law.term(2, 0).complete
        np.testing.assert_allclose(law.coefficient(1, 1), [-1 / 8, -1 / (8 * slow)], rtol=1e-7)
        np.testing.assert_allclose(law.coefficient(2, 0), -3 / 16, rtol=1e-4)

    @pytest.mark.slow
    def test_a_hidden_derivative_is_refused(self):
        with pytest.raises(fedbias.NotSmoothError):
            fedbias.expand(**HIDDEN["detached bend"])
