"""Stability of the mean and of the second moment, and when instability is certain."""

import re

import numpy as np
import pytest
import torch
from cases import Transformed
from fedbias.objectives import Quadratic
from rounds import Gradient, bend, flat_round

import fedbias
from fedbias._analysis.linearise.linearise import linearise
from fedbias._analysis.linearise.outcome import Linearisation, Unstable

MIXING = np.array([[0.0, 1.0], [0.6, 0.3]])


class Mixing(fedbias.Noise):
    """The gradient plus ε (size · MIXING x + 1), with one ε for each client."""

    def __init__(self, size):
        super().__init__()
        self.size = size

    def shape(self, objective, clients):
        return (clients, 1)

    def sample(self, stream, shape):
        return stream.signs(shape)

    def forward(self, objective, theta, innovation):
        return objective(theta) + innovation * (self.size * theta @ theta.new_tensor(MIXING).mT + 1)


def outcome(**settings):
    return linearise(flat_round(**{"local_steps": 1} | settings))


def growth(found):
    return float(re.search(r"grows ([\d.]+) times", found.reason)[1])


@pytest.mark.slow_beyond(2)
@pytest.mark.parametrize("shift", [0, 1e7])
@pytest.mark.parametrize("size", [2.0, 2.6])
def test_the_second_moment_follows_the_kronecker_product(size, shift):
    class Shifted(Mixing):
        def forward(self, objective, theta, innovation):
            return super().forward(lambda _: objective(theta), theta - shift, innovation)

    mean, scatter = np.eye(2) - 0.3 * np.diag([1, 1.5]), 0.3 * size * MIXING
    radius = abs(np.linalg.eigvals(np.kron(mean, mean) + np.kron(scatter, scatter))).max()
    objective = Quadratic(np.diag([1, 1.5]), [shift, shift])
    found = outcome(objective=objective, noise=Shifted(size), clients=1, step_size=0.3)
    if radius < 1:
        assert found.mixing_time == pytest.approx(-2 / np.log(radius), rel=0.25)
    else:
        assert growth(found) == pytest.approx(radius, abs=0.04)
        assert not found.certain


@pytest.mark.slow
def test_a_large_round_is_still_tested_when_its_scatter_is_large():
    class Scaled(fedbias.noise.Rademacher):
        def forward(self, objective, theta, innovation):
            return objective(theta) + innovation * (3 * theta + 1)

    found = outcome(
        objective=Gradient(lambda x: x, 30_000), noise=Scaled(), clients=1, step_size=0.5
    )
    assert growth(found) == pytest.approx(0.5**2 + 1.5**2, rel=0.1)


@pytest.mark.parametrize(
    "settings",
    [
        {"clients": 3},
        {"clients": 400, "algorithm": "scaffold"},
        {"clients": 4, "participation": 2},
        {"clients": 3, "objective": Quadratic(np.diag([1, 0.5]), [1e6, -3])},
    ],
)
def test_an_affine_round_that_grows_is_unstable_for_certain(settings):
    found = outcome(**{"objective": "quadratic", "step_size": 2.01} | settings)
    assert found.certain
    assert growth(found) == pytest.approx(1.01)


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": Gradient(torch.tanh)},
        {"algorithm": Transformed(lambda g: g.clamp(-1e8, 1e8))},
        {"algorithm": Transformed(lambda g: g.clamp(min=-1e4))},
        {"objective": Quadratic(np.eye(2), [0, 0]), "noise": Mixing(0.5)},
        {"clients": 1000, "participation": 10},
        {"step_size": 2.00001},
    ],
)
def test_any_other_instability_is_in_doubt(settings):
    found = outcome(**{"objective": "quadratic", "step_size": 2.1, "clients": 2} | settings)
    assert isinstance(found, Unstable)
    assert not found.certain
    assert "near the noise-free round's fixed point" in found.reason


@pytest.mark.parametrize("clients", [3, 400])
def test_a_quantity_that_only_the_mean_round_conserves_wanders(clients):
    class Gambler(fedbias.Algorithm):
        def init(self, x, clients):
            return {"x": x, "purse": x.new_zeros(clients)}

        def forward(self, state, round_):
            purse = state["purse"] + 2 * round_.bernoulli(0.5, ()) - 1
            return {"x": round_.average(round_.descend(state["x"])), "purse": purse}

    assert "wanders" in outcome(algorithm=Gambler(), clients=clients).reason


def test_a_search_that_fails_does_not_speak_of_a_fixed_point():
    class Pushed(fedbias.Algorithm):
        def forward(self, state, round_):
            return {"x": round_.average(round_.descend(state["x"])) + 0.1}

    found = outcome(algorithm=Pushed(), objective=Gradient(torch.tanh), clients=2)
    assert re.search("no fixed point is found|finds no fixed point", found.reason)
    assert not found.certain


@pytest.mark.slow_beyond(2)
@pytest.mark.parametrize("clients", [3, 200])
@pytest.mark.parametrize(
    ("gradient", "scale", "centre", "error"),
    [
        (lambda x: bend(x - 1e6), 1, 1e6, 1e-7),
        (lambda x: bend(x + 1e9), 1, -1e9, 1e-4),
        (lambda x: 1e-9 * bend(x / 1e-9), 1e-9, 0, 1e-9),
        (lambda x: bend(x.float()).double(), 1, 0, 1e-4),
        (lambda x: bend((x - 30).float()).double(), 1, 30, 1e-4),
        (lambda x: bend(x.float() - 30).double(), 1, 30, 1e-3),
    ],
)
def test_no_origin_scale_or_precision_changes_the_outcome(gradient, scale, centre, error, clients):
    offsets = torch.linspace(-1, 1, 2 * clients, dtype=torch.float64).reshape(clients, 2)

    def problem(function, scale, start):
        objective = Gradient(lambda x: function(x + scale * offsets), 2)
        objective.clients, noise = clients, fedbias.noise.Gaussian(scale)
        flat = flat_round(objective=objective, noise=noise, algorithm="scaffold", start=start)
        return flat, linearise(flat)

    (plain, expected), (flat, found) = problem(bend, 1, 0), problem(gradient, scale, centre)
    assert isinstance(found, Linearisation), found.reason
    assert found.derivative.obstacle == expected.derivative.obstacle
    assert found.mixing_time == pytest.approx(expected.mixing_time, rel=max(error, 1e-3))
    miss = float((flat.x(found.point) - centre - scale * plain.x(expected.point)).abs().max())
    assert miss <= min(error * scale, found.round_off + scale * expected.round_off)


def test_an_obstacle_names_single_precision():
    objective = Gradient(lambda x: torch.tanh(x.float() - 0.3).double())
    assert "single precision" in outcome(objective=objective, step_size=2.1, clients=2).reason
