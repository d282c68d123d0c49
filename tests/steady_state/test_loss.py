"""The excess loss, and the refusal to trust a `loss` that the gradients do not bear out."""

import numpy as np
import pytest
import torch
from cases import toy
from fedbias.objectives import FromGradient, FromLoss

import fedbias
from fedbias._base.settings import FederationSettings
from fedbias._model.loss import excess_loss
from fedbias._model.problem import pose
from fedbias._model.resolve import resolve

POINTS = torch.linspace(-2, 5, 7, dtype=torch.float64)[:, None]


def of(objective, reach=0.3):
    return excess_loss(pose(resolve(FederationSettings(objective=objective)), 0.1)[0], reach)


def with_loss(loss):
    members = {"forward": lambda self, theta: theta - 1, "loss": loss}
    return type("Mine", (fedbias.Objective,), members)()


def test_the_clients_losses_are_weighted():
    # (x² + 2 · 3 (x − 4)²) / 6 has curvature 7/3 and its minimum at 24/7.
    np.testing.assert_allclose(of(toy([1, 2]))(POINTS), 7 / 6 * (POINTS[:, 0] - 24 / 7) ** 2)


def test_a_loss_in_numpy_is_looped_over():
    objective = with_loss(lambda self, theta: torch.from_numpy((theta.numpy()[:, 0] - 1) ** 2 / 2))
    np.testing.assert_allclose(of(objective)(POINTS), (POINTS[:, 0] - 1) ** 2 / 2)


@pytest.mark.parametrize("reach", [0, 1e-9, 0.3, 30])
@pytest.mark.parametrize(
    "loss",
    [
        lambda x: x.cosh() - 1,
        lambda x: 1e9 + (x - 1e6).square(),
        lambda x: x.abs() + x * x + (x - 0.1).relu(),
        lambda x: x * x - (5 * x).cos(),
        lambda x: (x.float() - 0.3).square().add(1).sqrt().double(),
    ],
)
def test_a_true_loss_is_trusted(loss, reach):
    assert callable(of(FromLoss(lambda theta: loss(theta).sum(-1), 2), reach))


@pytest.mark.parametrize(
    ("objective", "words"),
    [
        (with_loss(lambda self, theta: (theta - 1).square().sum(-1)), "is not its forward"),
        (with_loss(lambda self, theta: (theta - 1.01).square().sum(-1) / 2), "is not its forward"),
        (with_loss(lambda self, theta: theta.sum(-1) * np.nan), "rises by nan"),
        (with_loss(lambda self, theta: (theta - 1).square().sum() / 2), "not shape ()"),
        (with_loss(lambda self, theta: 1 / 0), "Mine.loss failed with ZeroDivisionError"),
    ],
)
def test_a_false_loss_is_named(objective, words):
    assert words in of(objective)


@pytest.mark.parametrize("loss", ["hinge", lambda self, theta, centre: 0, torch.nn.MSELoss()])
def test_another_thing_of_that_name_is_no_loss(loss):
    assert of(with_loss(loss)) == of(FromGradient(torch.sinh, 2)) == ""
