"""Whole runs on torch modules, against other objectives, plain loops and a separate program."""

import tracemalloc

import numpy as np
import pytest
import torch
from fedbias.noise import Minibatch, Reshuffle
from fedbias.objectives import FromModule, Logistic
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils._python_dispatch import TorchDispatchMode

import fedbias

SIZES = (30, 17, 41, 24, 12)


@pytest.fixture(autouse=True)
def _seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def two_classes_each(features):
    centres = torch.randn(4, features) * torch.tensor([[2.0], [1.6], [1.2], [0.8]]) / features**0.5
    labels = [(c + torch.randint(2, (n,))) % 4 for c, n in enumerate(SIZES)]
    return [((centres[y] + 0.3 * torch.randn(len(y), features)).double(), y) for y in labels]


def tanh_network(features):
    return nn.Sequential(nn.Linear(features, 3), nn.Tanh(), nn.Linear(3, 4)).double()


@pytest.mark.parametrize(
    "settings",
    [
        {"noise": Minibatch(6, replace=False)},
        {"noise": Reshuffle(7), "local_steps": fedbias.Epochs(1), "algorithm": "fedavg"},
        {"participation": 2},
        {"algorithm": "jackknife_scaffold"},
    ],
    ids=["distinct", "epochs", "sampled", "halves"],
)
def test_every_kind_of_minibatch_moves_a_module_as_it_moves_the_same_regression(settings):
    data = [(x, (y % 2).double()[:, None]) for x, y in two_classes_each(2)]
    inputs, targets = (torch.cat(part).numpy() for part in zip(*data, strict=True))
    columns = {"target": targets[:, 0], "client": np.repeat(range(5), SIZES)}
    objectives = (
        FromModule(
            nn.Linear(2, 1, bias=False).double(), binary_cross_entropy_with_logits, data, 0.1
        ),
        Logistic(inputs, **columns, l2=0.1, intercept=False, standardize=False),
    )
    usual = {"step_size": 0.3, "local_steps": 4, "chains": 3, "rounds": 2, "compile": False}
    paths = [fedbias.trajectory(objective=o, start=0.5, **usual | settings) for o in objectives]
    np.testing.assert_allclose(*paths, rtol=1e-12)
    assert paths[0][:, -1].std(0).min() > 0


@pytest.mark.slow
def test_nothing_in_a_run_is_quadratic_in_the_parameters():
    class Widest(TorchDispatchMode):
        numbers = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if torch.is_tensor(result):
                self.numbers = max(self.numbers, result.untyped_storage().nbytes() // 8)
            return result

    objective = FromModule(nn.Linear(1500, 4), cross_entropy, two_classes_each(1500), 2.0)
    settings = {"step_size": 0.05, "local_steps": 2, "chains": 8, "rounds": 20, "compile": False}
    with Widest() as widest:
        result = fedbias.run(algorithm="fedavg", objective=objective, **settings)
    tracemalloc.start()
    try:
        repr(result), result.to_dict(), result.to_frame()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert max(widest.numbers, peak / 8) < objective.dim**2 / 4


@pytest.mark.study
@pytest.mark.parametrize(
    ("algorithm", "norm", "rounds"), [("fedavg", 0.1876, 200), ("scaffold", 0.0196, 2500)]
)
def test_the_bias_of_softmax_regression_on_digits(algorithm, norm, rounds):
    # The norms were simulated by a separate program, to about 0.0003.
    pixels, labels = load_digits(return_X_y=True)
    pixels = pixels[:, pixels.std(0) > 0]
    pixels, owner = (pixels - pixels.mean(0)) / pixels.std(0), (labels - np.arange(1797) % 2) % 10
    data = [(pixels[owner == c], labels[owner == c]) for c in range(10)]
    objective = FromModule(nn.Linear(61, 10), cross_entropy, data, weight_decay=0.1)
    settings = {"step_size": 0.1, "local_steps": 4, "chains": 16, "rounds": rounds}
    result = fedbias.run(algorithm=algorithm, objective=objective, **settings)
    assert abs(result.norm - norm) < 4 * np.hypot(result.norm_stderr, 0.0003)
    assert result.norm_stderr < 0.0005
    assert not result.local_optimum


@pytest.mark.study
def test_a_network_of_2000_parameters_agrees_with_a_plain_training_loop():
    module, data, step, decay = tanh_network(660), two_classes_each(660), 0.2, 0.2
    objective = FromModule(module, cross_entropy, data, decay)
    settings = {"step_size": step, "local_steps": 2, "chains": 8, "rounds": 300, "compile": False}
    result = fedbias.run(algorithm="fedavg", objective=objective, **settings)
    training = torch.optim.SGD(module.parameters(), step, weight_decay=decay)
    pooled = tuple(map(torch.cat, zip(*data, strict=True)))

    @torch.no_grad()
    def loss(x):
        vector_to_parameters(x, module.parameters())
        return float(cross_entropy(module(pooled[0]), pooled[1]) + decay / 2 * x @ x)

    def locally(x, inputs, targets):
        vector_to_parameters(x.clone(), module.parameters())
        for rows in torch.randint(len(targets), (2, 8)):
            training.zero_grad()
            cross_entropy(module(inputs[rows]), targets[rows]).backward()
            training.step()
        return parameters_to_vector(module.parameters()).detach()

    x = optimum = torch.from_numpy(result.optimum)
    direction, least, seen = torch.from_numpy(result.bias / result.norm), loss(optimum), []
    for _ in range(1400):
        x = sum(n * locally(x, *own) for n, own in zip(SIZES, data, strict=True)) / sum(SIZES)
        offset = x - optimum
        seen.append([float(offset @ direction), float(offset @ offset), loss(x) - least])
    batches = np.reshape(seen[200:], (12, 100, 3)).mean(1)
    ours = np.array([[result.norm, result.mse, result.excess_loss]])
    ours_errors = [result.norm_stderr, result.mse_stderr, result.excess_loss_stderr]
    errors = np.hypot(batches.std(0, ddof=1) / 12**0.5, ours_errors)
    assert (abs(batches.mean(0) - ours) < 4 * errors).all()
    assert (errors < 0.05 * ours).all()
    assert result.local_optimum


def test_a_long_search_for_the_optimum_shows_its_progress(capsys):
    settings = {"step_size": 0.1, "noise": "none", "progress": True}
    fedbias.run(objective=fedbias.objectives.MultiLogCosh(minimizer=3.0), **settings)
    assert "Finding the optimum" in capsys.readouterr().err
