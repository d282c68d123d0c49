"""The cures that need runs alone: which models each one trains, and how it combines them."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass

import numpy as np

from fedbias._analysis.steady_state.rungs import Needs, set_up
from fedbias._base.errors import DivergenceError
from fedbias._base.validate import Array
from fedbias._model.halves import Halved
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
    def places(self) -> list[Place]:
        """The models, the plain one first."""
        return list(itertools.product(range(self.runs), _JACKKNIFE if self.jackknife else [None]))

    def weights(self, ratio: float) -> Array:
        """Return the weight of each of `places`."""
        steps = ratio ** np.arange(self.runs)
        weights = richardson_weights(steps, self.orders) if self.orders else np.ones(1)
        return np.outer(weights, list(_JACKKNIFE.values()) if self.jackknife else 1.0).ravel()


class Ladder:
    """The levels around a plain one, each built when it is first asked for.

    Args:
        plain: The level at the step size that was asked for, on whole batches.
        ratio: Of each step size to the one before.
        needs: What the runs ask of each level.
    """

    def __init__(self, plain: Level, ratio: float, needs: Needs) -> None:
        self._needs = needs
        self.plain, self.ratio = plain, ratio
        self.has_halves = plain.steady.problem.federation.split
        self._built = functools.cache(self._build)

    def __getitem__(self, place: Place) -> Level:
        """Return a level, or raise `DivergenceError` if it is unstable."""
        if isinstance(found := self._built(place), DivergenceError):
            raise found
        return found

    def is_stable(self, place: Place) -> bool:
        """Say whether a level has a stationary law."""
        return isinstance(self._built(place), Level)

    def rows(self, place: Place) -> float:
        """Return the rows that a level reads, over those that the plain one does."""
        sampler = self.plain.steady.flat.dynamics.sampler
        return sampler.batches if place[1] is not None and isinstance(sampler, Halved) else 1.0

    def _build(self, place: Place) -> Level | DivergenceError:
        (power, half), problem = place, self.plain.steady.problem
        if place == (0, None):
            return self.plain
        if self.has_halves:
            problem = dataclasses.replace(problem, federation=problem.federation.on_half(half))
        try:
            problem = problem.at(problem.step_size * self.ratio**power)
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
