"""Scalar FedAvg problems, and their exact stationary means from the transition operator."""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from collocation import Unresolved, equally, jointly, splines, stationary_mean
from fedbias.noise import Gaussian, Rademacher, TwoPoint
from fedbias.objectives import FromGradient

import fedbias


def log_cosh(x):
    return torch.logaddexp(x, -x) - math.log(2)


GRADIENTS = {
    "logcosh": lambda x: x + log_cosh(x) / 2,
    "bent logcosh": lambda x: x + 0.9 * log_cosh(x),
    "cubic": lambda x: x + x**2 / 2 + x**3,
    "nearly odd": lambda x: x + x.tanh() ** 2 / 20 + x.tanh() ** 3,
    "exponential": lambda x: x / 2 + x.expm1() / 2,
    "logistic": lambda x: x / 5 + 4 * ((x + 1).sigmoid() - 1 / (1 + math.exp(-1))),
    "wavy": lambda x: x + (2 * x).sin() ** 2 / 6,
}


class Outliers(fedbias.AdditiveNoise):
    """Signs, of which one in `1 / chance` is `factor` times larger. It declares no tail."""

    symmetric = True

    def __init__(self, sigma=1.0, chance=1e-4, factor=100.0):
        super().__init__(sigma)
        self.chance, self.factor = chance, factor
        self.unit = (1 + chance * (factor**2 - 1)) ** -0.5

    def sample(self, stream, shape):
        large = (stream.uniform(shape) < self.chance).double()
        return self.unit * stream.signs(shape) * (1 + (self.factor - 1) * large)


NOISES = {
    "signs": Rademacher,
    "normal": Gaussian,
    **{f"skewed {p:g}": lambda s, p=p: TwoPoint(p, s) for p in (0.2, 0.97, 1e-3, 1e-5)},
    "outliers": Outliers,
}
# Clients, local steps, and whether one of the clients, which then differ, is drawn in a round.
ROUNDS = ((1, 1, False), (1, 3, False), (2, 2, False), (2, 2, True))
OFFSETS = (0.5, -0.5)  # of those clients' gradients, in units of sigma
RTOL = 1e-3  # a truth is at least this good
_NORMAL_NODES = {1: (41, 31), 2: (21, 15), 3: (11, 9), 4: (6, 5)}  # by the draws in a round


@dataclass(frozen=True)
class Case:
    gradient: str
    noise: str
    sigma: float
    step_size: float
    clients: int = 1
    local_steps: int = 1
    sampled: bool = False

    def settings(self):
        offsets = self.sigma * self.sampled * torch.tensor(OFFSETS[: self.clients]).double()
        gradient = GRADIENTS[self.gradient]
        return {
            "algorithm": "fedavg",
            "objective": FromGradient(
                lambda x: gradient(x) + offsets[:, None], 1, clients=self.clients
            ),
            "noise": NOISES[self.noise](self.sigma),
            "step_size": self.step_size,
            "local_steps": self.local_steps,
            "participation": 1 if self.sampled else None,
        }

    def truth(self):
        """Return the stationary mean by collocation, or NaN if that cannot resolve it."""
        draws = self.local_steps * (1 if self.sampled else self.clients)
        # Normal noise needs a quadrature, which a coarser one must confirm.
        counts = _NORMAL_NODES[draws] if self.noise == "normal" else (None,)
        try:
            means = [self._mean(self._one_draw(count), draws) for count in counts]
        except Unresolved:
            return math.nan
        return means[0] if np.ptp(means) <= RTOL * abs(means[0]) else math.nan

    def _mean(self, one_draw, draws):
        spread = self.sigma * self.step_size**0.5
        jump = self.step_size * self.local_steps * max(abs(value) for value, _ in one_draw)
        drawn = equally(self.sigma * np.array(OFFSETS)) if self.sampled else equally([0.0])
        law = jointly(drawn, *[one_draw] * draws)
        return stationary_mean(self._round, law, splines(spread, 30 * spread + 3 * jump), rtol=RTOL)

    def _round(self, x, outcome):
        offset, *errors = outcome
        theta = torch.from_numpy(x)
        for each_clients in torch.tensor(errors).reshape(self.local_steps, -1, 1):
            slope = GRADIENTS[self.gradient](theta) + offset
            theta = theta - self.step_size * (slope + each_clients)
        return theta.mean(0).numpy()

    def _one_draw(self, count):
        """Return the noise's law, with `count` nodes if it is normal."""
        noise = NOISES[self.noise](self.sigma)
        if isinstance(noise, Gaussian):
            values, chances = np.polynomial.hermite_e.hermegauss(count)
        elif isinstance(noise, Outliers):
            values = noise.unit * np.array([-1, 1, -noise.factor, noise.factor])
            chances = np.repeat([1 - noise.chance, noise.chance], 2)
        else:
            p = getattr(noise, "p", 0.5)
            values, chances = np.array([1 - p, -p]) / (p * (1 - p)) ** 0.5, np.array([p, 1 - p])
        return list(zip(self.sigma * values, chances / chances.sum(), strict=True))


def family(count):
    """Return a fixed random choice of `count` cases."""
    every = list(itertools.product(GRADIENTS, NOISES, (0.1, 0.3, 1, 3), (0.02, 0.1, 0.3), ROUNDS))
    order = np.random.default_rng(0).permutation(len(every))[:count]
    return [Case(*every[index][:4], *every[index][4]) for index in order]
