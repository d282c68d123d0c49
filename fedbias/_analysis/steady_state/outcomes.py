"""What a run or a prediction stands on: a linearisation, pilot chains, or a first guess."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbias._analysis.linearise.linearise import linearise
from fedbias._analysis.linearise.outcome import Linearisation, Obstacle
from fedbias._analysis.pilots.fitting import Fitted
from fedbias._analysis.pilots.pilot import Unsettled
from fedbias._base.validate import EPS
from fedbias._model.problem import Problem
from fedbias._model.round.cost import Profile
from fedbias._model.round.dynamics import Dynamics
from fedbias._model.round.flat import FlatRound

from .chance import one_round_spread

_LARGEST_MEAN_ROUND = 5e7  # numbers that it writes; its derivative holds 160 bytes for each


@dataclass(frozen=True)
class SteadyState:
    """What is known about a problem's stationary law before it is measured.

    With no `linearisation`, `point` and `mixing_time` are guesses until pilot chains have run.

    Attributes:
        flat: The round.
        point: The flat state that sums are measured from: the fixed point, if there is one.
        mixing_time: The rounds in which a disturbance falls by a factor e.
        spread: The size of x's fluctuation, roughly; 0 only if nothing random can move the state.
        round_off: In the x of `point`.
        linearisation: That of the noise-free round.
        obstacle: Why there is none, or why a run does not stand on it; a clause.
        found: The outcome that stands in its place, if one was sought.
        approach: The rounds that the noise-free path takes from a given start; None if for ever.
        arrival: The rounds that pilot chains took to settle, if they judged the mixing time.
        unsettled: What showed that they had not settled, if the caller overruled them.
        fitted: The response that was fitted on them.
        simulated: The round that a run simulates, and its size, if that is not the plain one.
    """

    flat: FlatRound
    point: Tensor
    mixing_time: float
    spread: float
    round_off: float
    linearisation: Linearisation | None = None
    obstacle: str = ""
    found: Obstacle | None = None
    approach: int | None = 0
    arrival: int | None = None
    unsettled: Unsettled | None = None
    fitted: Fitted | None = None
    simulated: tuple[Dynamics, Profile] | None = None

    @property
    def problem(self) -> Problem:
        """The problem."""
        return self.flat.problem

    @property
    def x(self) -> Tensor:
        """The x of `point`."""
        return self.flat.x(self.point)

    @property
    def is_analysed(self) -> bool:
        """Whether a linearisation was sought."""
        return self.linearisation is not None or self.found is not None

    @property
    def dynamics(self) -> Dynamics:
        """The round as it is simulated."""
        return self.simulated[0] if self.simulated else self.flat.dynamics

    @property
    def profile(self) -> Profile:
        """Its size."""
        return self.simulated[1] if self.simulated else self.flat.profile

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


def find_steady_state(problem: Problem, second_moment: bool = True) -> SteadyState:
    """Linearise `problem`, or guess. No chain is run, and nothing is refused."""
    return analysed(FlatRound(problem), second_moment)


@torch.no_grad()
def analysed(flat: FlatRound, second_moment: bool = True) -> SteadyState:
    """Do `find_steady_state` for a round that is at hand."""
    federation = flat.problem.federation
    if flat.sampled and flat.cost.numbers > _LARGEST_MEAN_ROUND:
        return guessed(flat, "there are too many ways to draw the clients")
    outcome = linearise(flat, federation.start, second_moment)
    if not isinstance(outcome, Linearisation):
        return guessed(flat, outcome.reason, outcome)
    time = outcome.mixing_time
    spread = one_round_spread(flat, outcome.point) * math.sqrt(1 + time / 2)
    return SteadyState(flat, outcome.point, time, spread, outcome.round_off, outcome)


@torch.no_grad()
def guessed(flat: FlatRound, obstacle: str, found: Obstacle | None = None) -> SteadyState:
    """Return what plain local steps would do, about the optimum."""
    problem, steps = flat.problem, flat.problem.federation.local_steps
    time = max(1 / (problem.step_size * steps * problem.optimum.smallest_curvature), 1.0)
    spread = one_round_spread(flat, flat.origin) * math.sqrt(1 + time / 2)
    return SteadyState(
        flat,
        flat.origin,
        time,
        spread,
        summed_round_off(flat, flat.origin, time),
        None,
        obstacle,
        found,
    )


def summed_round_off(flat: FlatRound, point: Tensor, mixing_time: float) -> float:
    """Return the round-off that x gathers before it is forgotten."""
    steps = flat.problem.federation.local_steps * (mixing_time + 1)
    return steps * float(flat.x_round_off(point).max())
