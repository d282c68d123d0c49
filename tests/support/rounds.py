"""Small rounds for the direct tests of flattening and linearising."""

import math

import torch

import fedbias
from fedbias._base.settings import ProblemSettings
from fedbias._model.problem import pose
from fedbias._model.resolve import resolve
from fedbias._model.round.flat import FlatRound


def bend(x):
    """The logcosh gradient."""
    return x + (torch.logaddexp(x, -x) - math.log(2)) / 2


class Gradient(fedbias.Objective):
    """Identical clients, whose gradient is a function."""

    def __init__(self, function, dim=1):
        super().__init__(dim)
        self.function = function

    def forward(self, theta):
        return self.function(theta)


def flat_round(**settings):
    """Return the flat round of FedAvg, or of what `settings` say."""
    defaults = {"algorithm": "fedavg", "step_size": 0.05, "local_steps": 2}
    given = ProblemSettings(**defaults | settings)
    return FlatRound(pose(resolve(given), given.step_size)[0])


def rescaled(scales):
    """Return the settings of the logcosh problem with each coordinate in its own unit."""
    scales = torch.tensor(scales, dtype=torch.float64)
    objective = Gradient(lambda x: scales * bend(x / scales), len(scales))
    return {"objective": objective, "noise": fedbias.noise.Gaussian(covariance=(scales**2).diag())}
