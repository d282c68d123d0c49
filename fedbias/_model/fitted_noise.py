"""Fitting a noise model to what the algorithm and the settings ask of it."""

import contextlib
import copy
from typing import Any

import torch
from torch import Tensor

from fedbias._base import validate
from fedbias._base.errors import SettingError
from fedbias._base.settings import Epochs, PerClient
from fedbias._contracts.algorithm import Algorithm
from fedbias._contracts.halves import asked_half
from fedbias._contracts.noise import Noise, mixes
from fedbias._contracts.objective import Objective, RowObjective
from fedbias._contracts.round import Round, Size, Step, unrolled
from fedbias._contracts.row_noise import RowNoise

from .halved import halve
from .wrapped import FreshExtras

_TRIAL_NUMBERS, _TRIAL_STEPS = 2**14, 16  # the most coordinates of all clients, and local steps


def epoch_steps(epochs: Epochs, objective: Objective, noise: Noise) -> PerClient:
    """Return the local steps in which each client passes so often over its rows."""
    passes = validate.count("The number of Epochs", epochs.passes)
    if not isinstance(objective, RowObjective):
        raise SettingError(
            f"{epochs} counts passes over rows of data, and {type(objective).__name__} has no "
            "rows; give local_steps as a number."
        )
    if isinstance(noise, RowNoise):
        return PerClient(*(passes * -(-objective.site_rows // noise.size)).tolist())
    if type(noise).draw is not Noise.draw:
        raise SettingError(
            f"{epochs} cannot tell how many rows {type(noise).__name__} draws for a step; give "
            "local_steps as a number, or derive the noise from fedbias.RowNoise."
        )
    return PerClient(*[passes] * len(objective.sizes))


def fitted(
    noise: Noise,
    algorithm: Algorithm,
    objective: Objective,
    clients: int,
    steps: int,
    device: torch.device,
) -> Noise:
    """Return `noise`, with independent extra draws and half batches where a round needs them."""
    if algorithm.extra_draws and mixes(noise):
        noise = FreshExtras(noise, objective, clients, steps)
    few = algorithm.clients or min(clients, max(2, _TRIAL_NUMBERS // objective.dim))
    x = torch.ones(objective.dim, dtype=torch.float64, device=device)
    if _asks_for_halves(copy.copy(algorithm), x, few, min(steps, _TRIAL_STEPS)):
        noise = halve(noise, objective, clients, device)
    return noise


@torch.no_grad()
def _asks_for_halves(algorithm: Algorithm, x: Tensor, clients: int, steps: int) -> bool:
    """Run a round with stand-ins for the gradients and draws, and see whether it uses a half."""
    halves = set()

    def gradient(theta: Tensor, step: Step) -> Tensor:
        halves.add(asked_half())
        return theta + 1

    ones = x.new_ones(clients, 1)
    shares, draws = ones / clients, _Ones(x)
    round_ = Round(
        0.125, steps, shares, ones.bool(), steps * ones, shares, False, gradient, unrolled, draws
    )
    # The checks of the real round, which follow, report any failure in the plugin's own terms.
    with contextlib.suppress(Exception):
        algorithm(algorithm.init(x, clients), round_)
    return bool(halves - {None})


class _Ones:
    """Answers each of a round's own draws with ones."""

    def __init__(self, like: Tensor) -> None:
        self._like = like

    def normal(self, shape: Size) -> Tensor:
        return self._like.new_ones(shape)

    def choose(self, _: Any, /, shape: Size) -> Tensor:
        return self.normal(shape)

    uniform, bernoulli = normal, choose
