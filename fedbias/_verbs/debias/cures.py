"""The cures that need runs alone: which models each one trains, and how it combines them."""

import dataclasses
import itertools
from dataclasses import dataclass

import numpy as np

from fedbias._analysis.steady_state.rungs import Needs, set_up
from fedbias._base.errors import DivergenceError
from fedbias._base.validate import Array
from fedbias._model.halves import Halved
from fedbias._model.problem import Problem
from fedbias._results.prediction import Prediction
from fedbias._verbs.measure.level import Level
from fedbias._verbs.series.richardson import richardson_weights

Orders = tuple[float, ...]
# One model: the power of `ratio` in its step size, and its half of each batch, or None for all.
Place = tuple[int, int | None]

_JACKKNIFE = {None: 2.0, 0: -0.5, 1: -0.5}


@dataclass(frozen=True)
class Cure:
    """Extrapolation in the step size that cancels `orders`, of jackknifed runs or of plain ones."""

    orders: Orders = ()
    jackknife: bool = False

    def __str__(self) -> str:
        if not self.jackknife:
            return f"orders={self.orders}"
        return f"the jackknife with orders={self.orders}" if self.orders else "the jackknife"

    @property
    def method(self) -> str:
        """The method's name in `debias`."""
        return "jackknife" if self.jackknife else "richardson"

    @property
    def runs(self) -> int:
        """The number of step sizes."""
        return len(self.orders) + 1

    @property
    def cost(self) -> int:
        """The number of things that it adds to a plain run: step sizes, and the jackknife."""
        return len(self.orders) + self.jackknife

    @property
    def places(self) -> list[Place]:
        """The models, the plain one first."""
        return list(itertools.product(range(self.runs), _JACKKNIFE if self.jackknife else [None]))

    def weights(self, ratio: float) -> Array:
        """Return the weight of each of `places`."""
        steps = ratio ** np.arange(self.runs)
        weights = richardson_weights(steps, self.orders) if self.orders else np.ones(1)
        return np.outer(weights, list(_JACKKNIFE.values()) if self.jackknife else 1.0).ravel()


class Ladder:
    """The levels around a first one, each set up when it is first asked for.

    The jackknife's levels draw batches that are `split` into halves, and the others do not. So a
    cure that was chosen gives the very run that asking for it gives.

    Args:
        first: The level at the step size that was asked for, on whole batches.
        ratio: Of each step size to the one before.
        needs: What the runs ask of each level.
    """

    def __init__(self, first: Level, ratio: float, needs: Needs) -> None:
        self.first, self.ratio, self._needs = first, ratio, needs
        self._split = first.steady.problem.federation.split
        self._built: dict[tuple[Place, bool], Level | DivergenceError] = {}
        self._built[(0, None), self._split] = first

    def levels(self, cure: Cure) -> list[Level]:
        """Return a cure's levels, or raise `DivergenceError` if one is unstable."""
        levels = []
        for place in cure.places:
            if isinstance(found := self._level(place, cure.jackknife), DivergenceError):
                raise found
            levels.append(found)
        return levels

    def is_stable(self, cure: Cure) -> bool:
        """Say whether all of a cure's levels have a stationary law."""
        return all(isinstance(self._level(place, cure.jackknife), Level) for place in cure.places)

    def guide(self, place: Place) -> Prediction | None:
        """Return the prediction of a level with the law of `place`, if it is stable and has one."""
        power, half = place
        found = self._level((power, half and 0), self._split or half is not None)
        return found.guide if isinstance(found, Level) else None

    def _level(self, place: Place, split: bool) -> Level | DivergenceError:
        if (place, split) not in self._built:
            self._built[place, split] = self._build(*place, split)
        return self._built[place, split]

    def _build(self, power: int, half: int | None, split: bool) -> Level | DivergenceError:
        problem = self.first.steady.problem
        federation = dataclasses.replace(problem.federation, split=split, half=half)
        try:
            problem = Problem(federation, problem.step_size * self.ratio**power)
            return Level(set_up(problem, False, self._needs))
        except DivergenceError as error:
            if half is None:
                return DivergenceError(
                    f"Level {power + 1} of the extrapolation is unstable, so lower step_size, or "
                    f"use fewer orders or a smaller ratio. {error}"
                )
            return DivergenceError(
                f"The run on half batches is unstable, so lower step_size or the noise. {error}"
            )


def batches_read(level: Level) -> float:
    """Return the rows that a level reads, over those that the plain one does."""
    sampler, half = level.steady.flat.dynamics.sampler, level.steady.problem.federation.half
    return sampler.batches if half is not None and isinstance(sampler, Halved) else 1.0
