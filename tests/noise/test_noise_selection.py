"""The noise of a few clients, against that of all."""

import numpy as np
import pytest
import torch
from fedbias.noise import Autoregressive, FromSample, Gaussian, Minibatch, Multiplicative, NoNoise
from fedbias.objectives import Logistic, Quadratic
from plugin_problems import CLIENTS, DIM, clinics

import fedbias
from fedbias._model.sampler import Sampler

COVARIANCES = np.arange(1, CLIENTS + 1)[:, None, None] * (np.eye(DIM) + 0.3)
CHOSEN = torch.tensor([[3, 0, 3, 2], [1, 3, 0, 2]])


def selects(noise, objective, clients):
    return not Sampler(noise, objective, 1, torch.device("cpu")).selection_obstacle(clients)


@pytest.mark.parametrize(
    "noise",
    [
        Gaussian(0.5),
        Gaussian(covariance=COVARIANCES),
        Autoregressive(covariance=COVARIANCES),
        Multiplicative(),
        NoNoise(),
    ],
    ids=repr,
)
def test_chosen_clients_get_the_gradients_that_they_have_among_all(noise):
    objective, stream = Quadratic(np.eye(DIM)), fedbias.Stream(0)
    theta, draw = stream.normal((CLIENTS, DIM)), noise.draw(stream, (), objective, CLIENTS)
    assert selects(noise, objective, CLIENTS)
    few = torch.vmap(lambda c: noise.select(c).perturb(objective, theta[c], draw[c], None))(CHOSEN)
    torch.testing.assert_close(few, noise.perturb(objective, theta, draw, None)[CHOSEN])
    assert noise.draw_among(stream, 7, objective, CHOSEN).shape == (2, 7, 4, *draw.shape[1:])


def test_rows_drawn_among_some_clients_are_all_of_theirs_and_no_others():
    objective = Logistic(clinics(), client="site", target="ill", features="age,dose")
    assert selects(Minibatch(3), objective, objective.clients)
    rows = Minibatch(3).draw_among(fedbias.Stream(0), 700, objective, CHOSEN)
    assert rows.shape == (2, 700, 4, 3)
    for place in np.ndindex(2, 4):
        own = (objective.owner == CHOSEN[place]).nonzero()[:, 0]
        assert rows[place[0], :, place[1]].unique().tolist() == own.tolist()


class Common(fedbias.AdditiveNoise):
    def shape(self, objective, clients):
        return (objective.dim,)


class Stratified(Minibatch):
    def draw(self, stream, leading, objective, clients):
        return super().draw(stream, leading, objective, clients).sort().values


class Rescaled(Gaussian):
    def forward(self, objective, theta, innovation):
        return super().forward(objective, theta, innovation * torch.arange(CLIENTS)[:, None])


SIGMAS = torch.arange(1.0, CLIENTS + 1)[:, None]
UNDECLARED = [
    Rescaled(),
    FromSample(fedbias.Stream.normal, lambda g, e: g + e.mean(0)),
    FromSample(fedbias.Stream.normal, lambda g, e: g + SIGMAS[: len(e)] * e),
    FromSample(lambda stream, shape: (stream.uniform(shape) < 1 / (1 + SIGMAS)).double()),
]


@pytest.mark.parametrize(
    "noise", [Common(), Stratified(), Rescaled(covariance=COVARIANCES), *UNDECLARED]
)
def test_a_model_that_may_not_split_by_client_is_not_selected(noise):
    assert not selects(noise, Quadratic(np.eye(DIM)), CLIENTS)
