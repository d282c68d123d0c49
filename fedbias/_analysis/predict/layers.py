"""The law for any number of exchangeable clients, from two small numbers of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedbias._analysis.steady_state.outcomes import SteadyState, find_steady_state
from fedbias._model.federation import INFINITELY_MANY
from fedbias._model.problem import Problem

from .effort import Effort
from .route import choose_route
from .second_order import SecondOrder, is_still, second_order

FEW = (2, 4)
# Of the term in 1/N, for each round of the mixing time and as many more: the round-off of a solve.
_VANISHES, _LEAST_TIME = 1e-14, 100


@dataclass(frozen=True)
class Layers:
    """The σ² terms of exchangeable clients, from the two numbers of clients in `FEW`."""

    terms: tuple[SecondOrder, SecondOrder]

    @property
    def steady(self) -> SteadyState:
        """That of the larger number."""
        return self.terms[1].steady

    def split(self, name: str) -> tuple[Tensor, Tensor]:
        """Return a and b of a field of `SecondOrder` that equals a + b / N."""
        first, second = (getattr(terms, name) for terms in self.terms)
        slope = (first - second) / (1 / FEW[0] - 1 / FEW[1])
        return second - slope / FEW[1], slope

    def at(self, name: str, clients: int) -> Tensor:
        """Return a field's value for `clients` clients."""
        floor, slope = self.split(name)
        scale = self.steady.flat.x_scale
        units = (1.0, scale, scale.outer(scale))[slope.ndim]
        # What vanishes with many clients must come out as zero, and not as a tiny negative.
        blur = _VANISHES * (self.steady.mixing_time + _LEAST_TIME) * (slope / units).abs().max()
        floor = torch.where(floor.abs() <= blur * units, 0, floor)
        return floor if clients == INFINITELY_MANY else floor + slope / clients


def layers(problem: Problem, work: float) -> Layers:
    """Expand a round whose clients are exchangeable, if each expansion takes at most `work`."""

    def expanded(clients: int) -> SecondOrder:
        steady = find_steady_state(problem.with_clients(clients), second_moment=False)
        if is_still(steady):
            return second_order(steady)
        _, directions = choose_route(steady, Effort("exact", work=work))
        return second_order(steady, directions, exact=False)  # only that order is affine in 1/N

    many = expanded(FEW[1])  # first, since it is the one that may be refused
    return Layers((expanded(FEW[0]), many))
