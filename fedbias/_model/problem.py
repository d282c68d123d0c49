"""A federation at one step size, and the choice of that step size."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from fedbias._base import validate

from .federation import Federation
from .optimum.search import Optimum


@dataclass(frozen=True)
class Problem:
    """A federation at one step size."""

    federation: Federation
    step_size: float

    @property
    def optimum(self) -> Optimum:
        """The point that the bias is measured from. It is sought when it is first needed."""
        return self.federation.optimum

    def at(self, step_size: float) -> "Problem":
        """Return the same problem at another step size."""
        return dataclasses.replace(self, step_size=step_size)

    def with_clients(self, clients: int) -> "Problem":
        """Return the same problem on another number of identical clients."""
        return dataclasses.replace(
            self, federation=dataclasses.replace(self.federation, clients=clients)
        )

    def describe(self) -> dict[str, Any]:
        """Return the settings as plain values."""
        start = self.federation.start
        given = {} if start is None else {"start": start.tolist()}
        return self.federation.describe() | {"step_size": self.step_size} | given


def pose(federation: Federation, step_size: object) -> tuple[Problem, bool]:
    """Return the problem, and whether its step size was derived rather than given."""
    declared = declared_step_size(step_size, federation)
    return Problem(federation, declared or cautious_step_size(federation)), not declared


def declared_step_size(given: object, federation: Federation) -> float | None:
    """Return the caller's step size, or else the objective's, or None."""
    value = federation.objective.defaults.get("step_size") if given is None else given
    return None if value is None else validate.positive("step_size", value)


def cautious_step_size(federation: Federation) -> float:
    """Return a round step size at which the stiffest client's local steps move it half way."""
    limit = 1 / (federation.optimum.largest_curvature * max(2 * federation.local_steps, 8))
    return rounded_down(limit)


def rounded_down(value: float) -> float:
    """Round a positive number down to two digits."""
    place = math.floor(math.log10(value)) - 1
    return float(f"{math.floor(value / 10.0**place + 1e-6)}e{place}")
