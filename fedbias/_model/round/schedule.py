"""Step sizes that change from round to round. A round's factor is one more of its inputs."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from fedbias._base import validate
from fedbias._base.errors import SettingError
from fedbias._base.random.probes import Probe
from fedbias._contracts.calls import first_line
from fedbias._contracts.plugin import digest

from .dynamics import Dynamics
from .inputs import FACTOR, Inputs, at

CONSTANT = "constant"
_NAMED: dict[str, Callable[[float], float]] = {
    "linear": lambda p: 1 - p,
    "cosine": lambda p: (1 + math.cos(math.pi * p)) / 2,
    "wsd": lambda p: min(1, 5 * (1 - p)),
}
_TRIED = 64  # points at which a function is called before the run
_NEAR_ZERO = 1e-8  # the root of round-off: a move over such a step size keeps half of its digits


@dataclass(frozen=True)
class Schedule:
    """The factor on the clients' step size in round t of R, as a function of p = t / R."""

    name: str
    function: Callable[[float], float]

    def __call__(self, p: float) -> float:
        """Return the factor, validated."""
        try:
            value = self.function(p)
        except Exception as error:
            raise SettingError(f"schedule({p:g}) failed: {first_line(error)}.") from error
        return validate.non_negative(f"schedule({p:g})", value)


def read_schedule(given: object) -> Schedule | None:
    """Return the schedule that a name or a function stands for; None for a constant step size."""
    if not callable(given):
        name = validate.choice("schedule", given, (CONSTANT, *_NAMED))
        return None if name == CONSTANT else Schedule(name, _NAMED[name])
    factors = np.array([Schedule("", given)(k / _TRIED) for k in range(_TRIED)])
    if not factors.any():
        raise SettingError("schedule gives 0 throughout, so the clients would never move.")
    name = getattr(given, "__name__", "")
    return Schedule(f"{name if name.isidentifier() else 'function'}<{digest(factors)[:8]}>", given)


def scheduled_draws(
    dynamics: Dynamics, seed: int, schedule: Schedule | None, rounds: int
) -> Callable[[int, tuple[int, int]], Inputs]:
    """Return the source of the blocks of inputs, for runs of `rounds` rounds."""
    if schedule is None:
        return functools.partial(dynamics.draw_block, seed)

    @functools.cache
    def least() -> float:
        """Return 0, unless the algorithm divides by the step size, and so needs its limit there."""
        inputs = at(dynamics.probe(Probe.TRIAL, 1), 0) | {FACTOR: dynamics.weights.new_zeros(())}
        state = dynamics.simulate(dynamics.init(dynamics.federation.first_x), inputs)
        return 0.0 if all(value.isfinite().all() for value in state.values()) else _NEAR_ZERO

    def draw(index: int, leading: tuple[int, int]) -> Inputs:
        block = range(index * leading[0], (index + 1) * leading[0])  # the last outlasts the run
        factors = [(schedule(t / rounds) or least()) if t < rounds else 1.0 for t in block]
        each = torch.tensor(factors, dtype=torch.float64, device=dynamics.device)
        return dynamics.draw_block(seed, index, leading) | {
            FACTOR: each[:, None].repeat(1, leading[1])
        }

    return draw
