"""What is known of a stationary law: from analysis or a guess, and then as a run's set-up."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbias._analysis.linearise.linearise import linearise
from fedbias._analysis.linearise.outcome import Linearisation, Obstacle
from fedbias._analysis.pilots.pilot import Unsettled
from fedbias._base.validate import EPS
from fedbias._model.problem import Problem
from fedbias._model.round.cost import Profile
from fedbias._model.round.dynamics import Dynamics
from fedbias._model.round.flat import FlatRound

from .chance import one_round_spread
from .controls import Control

_LARGEST_MEAN_ROUND = 5e7  # numbers that it writes; its derivative holds 160 bytes for each


@dataclass(frozen=True)
class Skipped:
    """No linearisation was sought."""

    reason: str


@dataclass(frozen=True)
class SteadyState:
    """Where a problem's chains settle, and how quickly. With no linearisation, it is a guess.

    Attributes:
        flat: The round.
        point: The flat state that sums are measured from: the fixed point, if there is one.
        mixing_time: The rounds in which a disturbance falls by a factor e.
        spread: The size of x's fluctuation, roughly; 0 only if nothing random can move the state.
        round_off: In the x of `point`.
        found: The linearisation of the noise-free round, or why there is none.
    """

    flat: FlatRound
    point: Tensor
    mixing_time: float
    spread: float
    round_off: float
    found: Linearisation | Obstacle | Skipped

    @property
    def linearisation(self) -> Linearisation | None:
        """That of the noise-free round, if there is one."""
        return self.found if isinstance(self.found, Linearisation) else None

    @property
    def obstacle(self) -> str:
        """Why there is none, as a clause."""
        return "" if isinstance(self.found, Linearisation) else self.found.reason

    @property
    def problem(self) -> Problem:
        """The problem."""
        return self.flat.problem

    @property
    def x(self) -> Tensor:
        """The x of `point`."""
        return self.flat.x(self.point)

    @property
    def start(self) -> Tensor:
        """The flat state that chains start from."""
        flat, given = self.flat, self.problem.federation.start
        if given is not None:
            return flat.pack(flat.dynamics.init(given))
        return flat.origin if self.linearisation is None else self.point

    @property
    def floor(self) -> float:
        """The round-off in a simulated mean of x, measured from the optimum."""
        steps = self.problem.federation.local_steps * (self.mixing_time + 1)
        return self.round_off + self.problem.optimum.error + EPS * self.spread * steps


@dataclass(frozen=True)
class Setup(SteadyState):
    """A steady state that a run can rely on: `Deterministic`, `Linearised` or `Piloted`.

    Attributes:
        dynamics: The round as it is simulated, which may be on the drawn clients alone.
        control: The control variate for the chains' averages.
        reason: Why no more analysis is used, as a clause.
        transient: The rounds that chains take to arrive, before the usual burn-in begins.
    """

    dynamics: Dynamics
    control: Control
    reason: str
    transient: int

    @property
    def profile(self) -> Profile:
        """The size of a round together with its control."""
        return self.control.sized(self.dynamics.profile)


@dataclass(frozen=True)
class Deterministic(Setup):
    """Nothing random moves the state, which comes to rest at `point`."""


@dataclass(frozen=True)
class Linearised(Setup):
    """The chains stay where the linearisation holds, so it gives their mixing time."""

    found: Linearisation


@dataclass(frozen=True)
class Piloted(Setup):
    """Pilot chains gave the mixing time.

    Attributes:
        unsettled: What showed that they had not settled, if the caller overruled them.
    """

    unsettled: Unsettled | None = None


def find_steady_state(problem: Problem, second_moment: bool = True) -> SteadyState:
    """Linearise `problem`, or guess. No chain is run, and nothing is refused."""
    return analysed(FlatRound(problem), second_moment)


@torch.no_grad()
def analysed(flat: FlatRound, second_moment: bool = True) -> SteadyState:
    """Do `find_steady_state` for a round that is at hand."""
    if flat.sampled and flat.cost.numbers > _LARGEST_MEAN_ROUND:
        return guessed(flat, Skipped("there are too many ways to draw the clients"))
    found = linearise(flat, flat.problem.federation.start, second_moment)
    if not isinstance(found, Linearisation):
        return guessed(flat, found)
    spread = expected_spread(flat, found.point, found.mixing_time)
    return SteadyState(flat, found.point, found.mixing_time, spread, found.round_off, found)


@torch.no_grad()
def guessed(flat: FlatRound, found: Obstacle | Skipped) -> SteadyState:
    """Return what plain local steps would do, about the optimum."""
    problem, point, steps = flat.problem, flat.origin, flat.problem.federation.local_steps
    time = max(1 / (problem.step_size * steps * problem.optimum.smallest_curvature), 1.0)
    spread, round_off = expected_spread(flat, point, time), summed_round_off(flat, point, time)
    return SteadyState(flat, point, time, spread, round_off, found)


def expected_spread(flat: FlatRound, point: Tensor, mixing_time: float) -> float:
    """Return the spread that x gathers before the noise is forgotten."""
    return one_round_spread(flat, point) * math.sqrt(1 + mixing_time / 2)


def summed_round_off(flat: FlatRound, point: Tensor, mixing_time: float) -> float:
    """Return the round-off that x gathers before it is forgotten."""
    steps = flat.problem.federation.local_steps * (mixing_time + 1)
    return steps * float(flat.x_round_off(point).max())
