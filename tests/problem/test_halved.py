"""Half batches: they average to the whole, and each has twice its variance."""

import itertools

import numpy as np
import pytest
import torch
from cases import sampled
from fedbias.noise import (
    Autoregressive,
    FromSample,
    Minibatch,
    Multiplicative,
    Rademacher,
    Reshuffle,
    TwoPoint,
)
from plugin_problems import assert_prediction_holds
from row_problems import Rows

import fedbias
from fedbias._model.halves import halve
from fedbias._model.sampler import Sampler

NOISES = {
    "skewed": TwoPoint(0.3, 0.5),
    "memory": Autoregressive(0.6, 0.5),
    "multiplicative": Multiplicative(0.3, 0.5),
    "not affine": FromSample(fedbias.Stream.signs, lambda g, e: g + (e / 4).sinh()),
    "even batch": Minibatch(4),
    "odd batch": Minibatch(3),
    "without replacement": Minibatch(2, replace=False),
    "reshuffled": Reshuffle(2),
}


class OnHalf(fedbias.Algorithm):
    """FedAvg on one half of each batch."""

    def __init__(self, half):
        super().__init__()
        self.half = half

    def forward(self, state, round_):
        return {"x": round_.average(round_.descend(state["x"], half=self.half))}


class Gap(fedbias.Algorithm):
    """Its x adds up how far the halves' mean is from the whole, and how far they are apart."""

    extra_draws = 1

    def forward(self, state, round_):
        whole, first, second = (round_.gradient(0 * state["x"], 1, h) for h in (None, 0, 1))
        extra = round_.gradient(0 * state["x"], round_.local_steps, 0)
        gaps = [(first + second - 2 * whole).abs().max(), (first - second + extra).abs().max()]
        return {"x": state["x"] + torch.stack(gaps)}


@pytest.mark.parametrize("name", NOISES)
def test_the_halves_average_to_the_whole(name):
    problem = {"objective": Rows(), "noise": NOISES[name], "step_size": 0.1, "start": 0.0}
    path = fedbias.trajectory(algorithm=Gap(), **problem, rounds=6, compile=False)
    assert path[0, -1, 0] < 1e-13 < 1 < path[0, -1, 1]


@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("size", [2, 3, 4])
def test_over_all_batches_a_half_is_unbiased_and_has_twice_the_covariance(size, replace):
    objective, theta = Rows((6,)), torch.full((1, 2), 0.3, dtype=torch.float64)
    halved = halve(Sampler(Minibatch(size, replace=replace), objective, 1, theta.device))
    every = itertools.product(range(6), repeat=size)
    batches = torch.tensor([[rows] for rows in every if replace or len({*rows}) == size])
    whole, *halves = (
        torch.vmap(lambda rows, h=half: halved.on(h).perturb(theta, rows))(batches)
        for half in (None, 0, 1)
    )
    for half in halves:
        torch.testing.assert_close(half.mean(0), objective(theta))
        torch.testing.assert_close(half[:, 0].T.cov(), 2 * whole[:, 0].T.cov())
    if replace and size % 2 == 0:
        first = torch.vmap(lambda rows: objective.batch_gradient(theta, rows[:, : size // 2]))
        torch.testing.assert_close(halves[0], first(batches))


@pytest.mark.slow
@pytest.mark.study_beyond(2)
@pytest.mark.parametrize("name", sampled(NOISES, {"odd batch"}))
def test_a_run_on_halves_has_twice_the_noise_shift(name):
    problem = {"objective": Rows(spread=0.5), "noise": NOISES[name], "local_steps": 3}
    problem |= {"step_size": 0.1}
    whole, half = (fedbias.predict(algorithm=OnHalf(h), **problem) for h in (None, 1))
    np.testing.assert_allclose(half.noise_shift, 2 * whole.noise_shift, 1e-8)
    np.testing.assert_allclose(half.drift, whole.drift, 1e-8)
    assert_prediction_holds(problem | {"algorithm": OnHalf(1)}, chains=256, rounds=200)


class Late(fedbias.Algorithm):
    def forward(self, state, round_):
        half = 0 if round_.local_steps > 20 else None
        return {"x": round_.average(round_.descend(state["x"], half=half))}


def test_halves_may_be_asked_for_in_long_rounds_only():
    problem = {"objective": Rows(), "local_steps": 30, "step_size": 0.01, "rounds": 3}
    late, always = (fedbias.trajectory(algorithm=a, **problem) for a in (Late(), OnHalf(0)))
    np.testing.assert_array_equal(late, always)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"algorithm": OnHalf(2)}, "half must be 0, 1 or None, not 2"),
        ({"algorithm": OnHalf(True)}, "half must be 0, 1 or None"),
        ({"algorithm": "jackknife_scaffold", "noise": Minibatch(1)}, "batch of one row"),
    ],
)
def test_bad_input(settings, words):
    with pytest.raises(fedbias.FedbiasError, match=words):
        fedbias.run(**{"objective": Rows(), "noise": Rademacher()} | settings)
