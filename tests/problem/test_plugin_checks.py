"""What is found out about plugins before a run: no true fault is missed, and no false one found."""

import numpy as np
import pytest
import torch
from fedbias.noise import Rademacher
from fedbias.objectives import FromGradient
from row_problems import Rows
from torch.overrides import TorchFunctionMode

import fedbias

A = torch.linspace(0.75, 1.5, 5, dtype=torch.float64)[:, None]
M = torch.linspace(3, 1, 5, dtype=torch.float64)[:, None]


@pytest.mark.parametrize(
    "term",
    [
        lambda t: t * t.norm(),
        lambda t: t * t[3],
        lambda t: t**2 * t.flip(0).cumsum(0).flip(0),
        lambda t: torch.cat([t[:1] * t[4:], 0 * t[1:]]),
    ],
    ids=["norm", "one client", "later clients", "one pair"],
)
def test_a_term_that_mixes_clients_is_refused_though_it_vanishes_at_the_start(term):
    objective = FromGradient(lambda t: A * (t - M) + 0.1 * term(t), 1, clients=5)
    with pytest.raises(fedbias.PluginError, match="mixes its clients"):
        fedbias.run(objective=objective, step_size=0.05)


def test_the_same_term_within_each_client_is_accepted():
    objective = FromGradient(
        lambda t: A * (t - M) + 0.1 * t * t.norm(dim=-1, keepdim=True), 1, clients=5
    )
    (root,) = fedbias.run(objective=objective, step_size=0.05, noise="none").optimum
    assert float((A * (root - M)).mean()) + 0.1 * root**2 == pytest.approx(0, abs=1e-12)


class Shuffling(TorchFunctionMode):
    """Adds the terms of `index_add` in a fresh order each time, as CUDA does."""

    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.index_add and args[2].ndim == 1:
            total, axis, index, terms = args
            order = torch.from_numpy(self.generator.permutation(len(index)))
            args = total, axis, index[order], terms.index_select(axis, order)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("algorithm", ["scaffold", "fedavg"])
@pytest.mark.parametrize("size", [1.0, 1e6])
def test_sums_in_another_order_are_not_impure(algorithm, size):
    owner = torch.arange(400) % 2
    points = size * fedbias.Stream(0).normal((400, 3))
    points = points - torch.stack([points[owner == c].mean(0) for c in (0, 1)])[owner]

    def gradient(theta):
        return torch.zeros_like(theta).index_add(0, owner, theta[owner] - points) / 200

    problem = {"objective": FromGradient(gradient, 3, clients=2), "noise": "none", "step_size": 0.1}
    with Shuffling():
        found = fedbias.predict(algorithm=algorithm, **problem)
    assert abs(found.bias).max() < 1e-13 * size


def test_a_slight_impurity_is_still_refused():
    objective = FromGradient(lambda t: t - 1 + 1e-9 * torch.rand_like(t), 1)
    with pytest.raises(fedbias.PluginError, match="two results for one input"):
        fedbias.run(objective=objective)


class Preconditioned(fedbias.Algorithm):
    def init(self, x, clients):
        return {"x": x, "P": torch.eye(3, dtype=x.dtype), "sent": x.new_zeros(clients, 3)}

    def forward(self, state, round_):
        sent = round_.descend(state["x"]) - state["x"]
        return {"x": state["x"] + state["P"] @ round_.average(sent), "P": state["P"], "sent": sent}


@pytest.mark.parametrize("clients", [3, 4])
def test_a_shape_that_matches_the_clients_by_chance_is_not_theirs(clients):
    objective = FromGradient(lambda t: t, 3)
    moments = fedbias.run(
        algorithm=Preconditioned(), objective=objective, clients=clients, rounds=20, moments=True
    ).moments
    np.testing.assert_allclose(moments["P"].value, np.eye(3))
    assert moments["sent"].value.shape == (3,)


@pytest.mark.slow
@pytest.mark.parametrize("clients", [4, 60_000])
def test_a_far_kink_is_allowed_for_with_any_number_of_clients(clients):
    def gradient(x):
        return torch.stack(
            [x[:, 0] + (x[:, 0] - 4.2).relu(), x[:, 1] + x[:, 1].cosh().log() / 2], 1
        )

    problem = {"algorithm": "fedavg", "objective": FromGradient(gradient, 2), "local_steps": 1}
    result = fedbias.run(**problem, clients=clients, step_size=1, noise=Rademacher(clients**0.5))
    low, high = result.interval()
    assert low[0] < -2.9e-6 < high[0]  # minus the mean of (x − 4.2)₊ for a standard normal x


@pytest.mark.parametrize(
    ("verb", "settings", "words"),
    [
        ("forecast", {"rounds": 10**12}, "rounds must be at most 1,000,000,000"),
        ("tune", {"rounds": 10**12}, "rounds must be at most"),
        ("run", {"rounds": 10**12}, "rounds must be at most"),
        ("debias", {"burn_in": 10**12}, "burn_in must be at most"),
        ("run", {"local_steps": 10**6}, "local_steps must be at most 100,000"),
        ("run", {"objective": Rows(), "local_steps": fedbias.Epochs(10**6)}, "must be at most"),
        ("run", {"objective": Rows(), "noise": fedbias.noise.Minibatch(10**9)}, "GB of memory"),
        ("trajectory", {"rounds": 10**12}, "GB of memory"),
        ("forecast", {"rounds": 10, "chains": 10**11}, "GB of memory"),
        ("run", {"chains": 10**11}, "GB of memory"),
    ],
)
def test_an_absurd_size_is_refused_with_its_limit(verb, settings, words):
    with pytest.raises(fedbias.SettingError, match=words):
        getattr(fedbias, verb)(**settings)
