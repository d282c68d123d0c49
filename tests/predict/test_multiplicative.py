"""Least squares with minibatches, against sums over every batch."""

import itertools

import numpy as np
import pytest
import torch
from fedbias.noise import Minibatch, Multiplicative, Reshuffle
from fedbias.objectives import LeastSquares, Logistic, Quadratic

import fedbias

STEP_SIZE, STEPS = 0.1, 3


def few_rows():
    rng = np.random.default_rng(0)
    return LeastSquares(
        rng.normal(size=(15, 1)), target=rng.normal(size=15), client=np.repeat([0, 1, 2], [4, 5, 6])
    )


def moments(objective, client):
    """Return the mean of M and of M ⊗ M, where a client's steps take (x, 1) to M (x, 1)."""
    points = torch.cat([torch.eye(2), torch.zeros(1, 2)]).double()
    steps = []
    for row in range(objective.sizes[client]):
        rows = objective.first_row[:, None].clone()
        rows[client] += row
        *axes, zero = (objective.batch_gradient(x.expand(3, 2), rows)[client] for x in points)
        gradient = torch.stack([axes[0] - zero, axes[1] - zero, zero], 1).numpy()
        steps.append(np.eye(3) - STEP_SIZE * np.vstack([gradient, np.zeros(3)]))
    means = np.mean(steps, 0), np.mean([np.kron(step, step) for step in steps], 0)
    return [np.linalg.matrix_power(mean, STEPS) for mean in means]


@pytest.mark.slow_beyond(1)
@pytest.mark.parametrize("drawn", [3, 2])
def test_the_covariance_of_least_squares_is_exact(drawn):
    objective = few_rows()
    each, weights, second = [moments(objective, c) for c in range(3)], objective.weights.numpy(), 0
    for present in itertools.combinations(range(3), drawn):
        shares = weights / weights[list(present)].sum()
        for i, j in itertools.product(present, repeat=2):
            both = each[i][1] if i == j else np.kron(each[i][0], each[j][0])
            second = second + shares[i] * shares[j] * both / (1 if drawn == 3 else 3)
    products = np.linalg.matrix_power(second, 2**12)[:, -1].reshape(3, 3)
    mean = products[:2, 2]
    predicted = fedbias.predict(
        algorithm="fedavg",
        objective=objective,
        noise=Minibatch(1),
        step_size=STEP_SIZE,
        local_steps=STEPS,
        participation=drawn,
    )
    np.testing.assert_allclose(predicted.mean, mean, rtol=1e-9)
    covariance = products[:2, :2] - np.outer(mean, mean)
    np.testing.assert_allclose(predicted.covariance, covariance, rtol=1e-8)
    assert predicted.nonlinearity == 0
    if drawn == 3:  # the covariance at a lag of k rounds is the mean slope's kth power times that
        slope = sum(w * first[:2, :2] for w, (first, _) in zip(weights, each, strict=True))
        long_run = np.trace(2 * np.linalg.solve(np.eye(2) - slope, covariance) - covariance)
        assert predicted.rounds_to_matter == pytest.approx(long_run / predicted.norm**2, rel=1e-7)


class PoissonRows(fedbias.Noise):
    """Each row is in the batch with the chance 1/4. It does not say whose the rows are."""

    def shape(self, objective, clients):
        return (len(objective.owner),)

    def sample(self, stream, shape):
        return (4 * (stream.uniform(shape) < 0.25).double() - 1) / 3**0.5

    def forward(self, objective, theta, innovation):
        weights = (1 + 3**0.5 * innovation) / objective.sizes[objective.owner]
        return objective.weighted_gradient(theta, weights)


def variance_ratio(problem, predicted):
    """Return the simulated variance over the predicted one, and its standard error."""
    paths = fedbias.trajectory(
        **problem, rounds=120, chains=500, start=predicted.mean, compile=False
    )
    each = ((paths[:, 40:] - paths[:, 40:].mean((0, 1))) ** 2).mean(1) / predicted.variance
    return each.mean(0), each.std(0) / len(each) ** 0.5


def test_the_covariance_does_not_rest_on_declared_owners():
    problem = {"algorithm": "fedavg", "objective": few_rows(), "noise": PoissonRows()}
    problem |= {"step_size": 0.2, "local_steps": STEPS}
    ratio, error = variance_ratio(problem, fedbias.predict(**problem))
    assert (abs(ratio - 1) < 4 * error).all()


class Shared(fedbias.noise.Rademacher):
    """One sign scales every client's gradient."""

    def shape(self, objective, clients):
        return (1,)

    def forward(self, objective, theta, innovation):
        return objective(theta) + innovation * (1 + theta)


def logistic():
    rng = np.random.default_rng(0)
    features, target = rng.normal(size=(90, 2)), rng.random(90) < 0.6
    return Logistic(features, target=target, client=np.arange(90) % 3, l2=0.1)


@pytest.mark.slow_beyond(2)
@pytest.mark.parametrize(
    ("objective", "noise", "step_size"),
    [
        (few_rows(), Reshuffle(1), 0.2),
        (Quadratic([[1.0]]), Shared(), 0.3),
        (logistic(), Reshuffle(5), 0.6),
    ],
)
def test_a_variance_that_the_expansion_understates_is_warned_of(objective, noise, step_size):
    problem = {"algorithm": "fedavg", "objective": objective, "noise": noise, "clients": 3}
    problem |= {"step_size": step_size, "local_steps": STEPS}
    with pytest.warns(fedbias.ApproximationWarning, match=r"variance \(with the mean squared"):
        predicted = fedbias.predict(**problem)
    ratio, error = variance_ratio(problem, predicted)
    assert (ratio - 4 * error).max() > 1.05
    assert (ratio - 4 * error).max() < 1 + 2 * predicted.nonlinearity


@pytest.mark.parametrize("clients", [3, 120])
def test_noise_in_proportion_to_the_gradient(clients):
    problem = {"objective": Quadratic([[2.0]]), "noise": Multiplicative(1.5), "clients": clients}
    predicted = fedbias.predict(**problem, step_size=0.2, local_steps=1)
    variance = 0.04 / clients / (1 - 0.6**2 - (0.4 * 1.5) ** 2 / clients)
    assert predicted.variance[0] == pytest.approx(variance, rel=1e-9)
