"""Symmetries that every algorithm must have, on seeded random problems."""

import numpy as np
import plugin_papers as papers
import pytest
import torch
from fedbias.noise import Gaussian
from fedbias.objectives import MultiLogCosh
from plugin_problems import CHAINS, CLIENTS, DIM, ROUNDS, STEPS, curved, unlike_clients

import fedbias
from fedbias import algorithms

MATRIX, START = papers.lopsided(CLIENTS), np.array([0.7, -1.1, 0.4])
ON_GRAPH = ("DecentralizedSGD", "GradientTracking")
# These draw numbers for each client, or for each coordinate, or treat each coordinate by itself.
CLIENT_DRAWS = ("CompressedFedAvg",)
BY_COORDINATE = ("CompressedFedAvg", "DPFedAvg", "DiLoCo", "FedAdam", "FedMedian", "FedYogi")
several_problems = pytest.mark.parametrize(
    "seed", [1, 2, *(pytest.param(s, marks=pytest.mark.slow) for s in (3, 4))]
)


def every_algorithm(but=()):
    return pytest.mark.parametrize("name", [name for name in algorithms.__all__ if name not in but])


class Transformed(Gaussian):
    """The same normal draws, with their clients reordered and their coordinates rotated."""

    def __init__(self, order=range(CLIENTS), rotation=None):
        super().__init__()
        self._order = list(order)
        self._rotation = torch.from_numpy(np.eye(DIM) if rotation is None else rotation)

    def sample(self, stream, shape):
        return stream.normal(shape)[..., self._order, :] @ self._rotation.T


def path(name, arrays, noise, start=START, matrix=MATRIX, steps=STEPS):
    return fedbias.trajectory(
        algorithm=getattr(algorithms, name)(*([matrix] if name in ON_GRAPH else [])),
        objective=MultiLogCosh(**arrays),
        noise=noise,
        start=start,
        step_size=0.06,
        local_steps=steps,
        chains=CHAINS,
        rounds=ROUNDS,
        compile=False,
    )


def assert_same(first, second):
    np.testing.assert_allclose(first, second, rtol=0, atol=1e-12)


@every_algorithm(but=CLIENT_DRAWS)
@several_problems
def test_the_order_of_the_clients_does_not_matter(name, seed):
    rng, arrays = np.random.default_rng(seed), unlike_clients(seed)
    order = rng.permutation(CLIENTS)
    unequal = getattr(algorithms, name).supports_unequal_steps
    steps = rng.integers(1, STEPS + 1, CLIENTS) if unequal else np.full(CLIENTS, STEPS)
    shuffled = path(
        name,
        {key: value[order] for key, value in arrays.items()},
        Transformed(order),
        matrix=MATRIX[np.ix_(order, order)],
        steps=fedbias.PerClient(*steps[order]),
    )
    assert_same(shuffled, path(name, arrays, Transformed(), steps=fedbias.PerClient(*steps)))


@every_algorithm(but=BY_COORDINATE)
@several_problems
def test_a_rotated_problem_has_the_rotated_path(name, seed):
    arrays = unlike_clients(seed)
    Q, _ = np.linalg.qr(np.random.default_rng(seed).normal(size=(DIM, DIM)))
    rotated = arrays | {key: arrays[key] @ Q.T for key in ("minimizer", "direction")}
    rotated["hessian"] = Q @ arrays["hessian"] @ Q.T
    assert_same(
        path(name, rotated, Transformed(rotation=Q), Q @ START),
        path(name, arrays, Transformed()) @ Q.T,
    )


@every_algorithm(but=["DiLoCo"])  # whose weight decay pulls towards the origin
@several_problems
def test_a_translated_problem_has_the_translated_path(name, seed):
    arrays, shift = unlike_clients(seed), np.random.default_rng(seed).normal(0, 10, DIM)
    moved = arrays | {"minimizer": arrays["minimizer"] + shift}
    assert_same(
        path(name, moved, "gaussian", START + shift), path(name, arrays, "gaussian") + shift
    )


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["scaffold", "fedavg", "gradient_tracking"])
def test_the_prediction_moves_with_the_problem(algorithm):
    rng, arrays = np.random.default_rng(3), unlike_clients(3)
    (Q, _), shift = np.linalg.qr(rng.normal(size=(DIM, DIM))), rng.normal(0, 10, DIM)
    moved = arrays | {
        "hessian": Q @ arrays["hessian"] @ Q.T,
        "minimizer": arrays["minimizer"] @ Q.T + shift,
        "direction": arrays["direction"] @ Q.T,
    }
    problem = {"algorithm": algorithm, "noise": "gaussian", "step_size": 0.03, "local_steps": STEPS}
    before, after = (
        fedbias.predict(objective=MultiLogCosh(**a), **problem) for a in (arrays, moved)
    )
    assert_same(after.optimum, Q @ before.optimum + shift)
    assert_same(after.drift, Q @ before.drift)
    np.testing.assert_allclose(after.noise_shift, Q @ before.noise_shift, rtol=1e-8)


@pytest.mark.parametrize("name", ["Scaffold", "FedProx", "FedNova", "MinibatchSGD", "FedVARP"])
@several_problems
def test_one_local_step_makes_it_fedavg(name, seed):
    arrays = unlike_clients(seed)
    assert_same(
        path(name, arrays, "gaussian", steps=1), path("FedAvg", arrays, "gaussian", steps=1)
    )


@pytest.mark.slow_beyond(2)
@pytest.mark.parametrize(
    "algorithm", ["scaffold", "feddyn", "gradient_tracking", "minibatch_sgd", "mime"]
)
def test_corrected_methods_reach_the_weighted_optimum(algorithm):
    problem = {"objective": curved(), "noise": "none", "step_size": 0.05, "local_steps": STEPS}
    assert_same(fedbias.predict(algorithm=algorithm, **problem).bias, 0)
    assert abs(fedbias.predict(algorithm="fedavg", **problem).bias).max() > 1e-3


# The median counts clients, and a graph says how many there are.
@every_algorithm(but=(*CLIENT_DRAWS, *ON_GRAPH, "FedMedian"))
def test_a_client_of_twice_the_weight_counts_as_two(name):
    arrays = unlike_clients(5)
    twice = [0, *range(CLIENTS)]
    split = {key: value[twice] for key, value in arrays.items()}
    split["weights"][:2] /= 2
    algorithm = getattr(algorithms, name)(*([0.1, 0] if name == "DPFedAvg" else []))
    settings = {"noise": "none", "start": START, "step_size": 0.06, "rounds": 4, "compile": False}
    assert_same(
        *(
            fedbias.trajectory(algorithm=algorithm, objective=MultiLogCosh(**a), **settings)
            for a in (arrays, split)
        )
    )


@pytest.mark.parametrize(
    ("weights", "sampling", "mean_square_share"),
    [
        ([1, 9], {}, 0.9**2),
        ([1, 1, 8], {"participation": 2}, (0.5**2 + 2 * (8 / 9) ** 2) / 3),
        ([1, 1], {"participation": 2, "sampling": "weighted"}, (0.5**2 + 1) / 2),
    ],
)
def test_privacy_noise_covers_the_largest_share(weights, sampling, mean_square_share):
    path = fedbias.trajectory(
        algorithm=algorithms.DPFedAvg(clip=2, noise_multiplier=3),
        objective=fedbias.objectives.Quadratic(weights=weights),
        noise="none",
        step_size=0.1,
        start=0,
        rounds=1,
        chains=4000,
        **sampling,
        compile=False,
    )
    squares = (path[:, 1, 0] / 6) ** 2
    assert abs(squares.mean() - mean_square_share) < 4 * squares.std() / len(squares) ** 0.5
