"""Following gradient descent to a root of the mean gradient, in few and long steps.

Each step solves the linearised descent exactly (see `slope`), for as long a time as the real
gradient bears it out. So the search stays in the basin where it began, needs no loss, and ends as
Newton's method.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbias._base.validate import EPS

from .field import Field
from .krylov import Krylov, slopes
from .round_off import arithmetic_noise, measured_noise
from .slope import Slope

Report = Callable[[str, float, float], None]  # takes an activity, the work done and the total

_STEPS = 600
# A step's error as a part of its length: where the path decides the end, and where it does not.
_STRICT, _LOOSE = 0.1, 0.5
_TRIALS = 200  # of one step's time, each twice or a fraction of the last
_FIRST_LENGTH = 1e-6  # of the first trial, relative to x or 1; later ones double
_SHORT = 1e-3  # relative to the search's extent: a step that may cross a jump, or be round-off
_PATIENCE = 40  # short steps in a row that do not halve the gradient, before the search gives up
_VANISHED = 1e-10  # relative to the first gradient: one so small is not held up by a kink
_FARTHEST = 1e30  # relative to the start or 1: where descent has left for infinity
_LONGEST = 1e10  # time constants of the stiffest direction, past which a Krylov space is blind


class End(enum.Enum):
    """How a descent ended."""

    ROOT = enum.auto()
    STOPPED = enum.auto()  # where the caller asked
    NOT_FINITE = enum.auto()  # where it began
    ENDLESS = enum.auto()  # it goes on, or leaves for infinity
    STALLED = enum.auto()  # it stops where the gradient is not zero
    TOO_FLAT = enum.auto()  # its directions' speeds differ by more than products can resolve


@dataclass(frozen=True)
class _Step:
    change: Tensor
    each: Tensor  # the clients' gradients at its end
    time: float


class Descent:
    """A search from one point.

    Attributes:
        x: Where it is.
        each: The clients' gradients there.
        travelled: The farthest that each coordinate has been from the start.
        bent_down: Whether it has met negative curvature.
    """

    def __init__(self, field: Field, start: Tensor, report: Report | None = None) -> None:
        self.field, self._start, self._report = field, start, report
        self.x, self.each = start, field.each(start)
        self.travelled, self.bent_down = torch.zeros_like(start), False
        self._noise = torch.zeros_like(start)  # measured, in the gradient
        self._unit = max(float(start.abs().max()), 1.0)
        self._any_path = field.objective.unique_optimum
        self._time = 1.0
        self._length = math.inf if self._any_path else _FIRST_LENGTH * self._unit

    @property
    def gradient(self) -> Tensor:
        """The mean gradient at `x`."""
        return self.field.weights @ self.each

    @property
    def extent(self) -> float:
        """The largest length that the search knows of."""
        return max(self._unit, float(self.travelled.max()), float(self.x.abs().max()))

    def run(self, until: Callable[[Tensor], bool] = lambda x: False) -> End:
        """Descend until the gradient is round-off or `until(x)` holds, or while there is hope."""
        if not self.gradient.isfinite().all():
            return End.NOT_FINITE
        first = best = float(self.gradient.abs().max())
        idle, stiffest = 0.0, 0.0
        for _ in range(_STEPS):
            if not self.gradient.any() or (slope := self._advance()) is None:
                self._tidy()
                return End.ROOT
            if until(self.x):
                return End.STOPPED
            size = float(self.gradient.abs().max())
            if self._report is not None and best > 0:
                self._report("Finding the optimum", math.log(first / best), -math.log(EPS))
            if self.extent > _FARTHEST * self._unit:
                return End.ENDLESS
            if size < _VANISHED * first and not isinstance(slope, Krylov) and not slope.survey():
                idle += _PATIENCE / 10  # it is converging, but not to a point
            elif size < best / 2:
                best, idle = size, 0
            elif slope.exhausted:
                idle += _PATIENCE / 4  # such steps are the dearest
            else:
                idle = idle + 1 if self._length <= self._hop() else 0
            stiffest = max(stiffest, slope.spectrum.largest)
            if isinstance(slope, Krylov) and self._time * stiffest > _LONGEST and size < first:
                return End.TOO_FLAT
            if idle >= _PATIENCE or not self._length:
                self._tidy()
                if not self.gradient.any():
                    return End.ROOT
                flat = size < _VANISHED * first or slope.exhausted or not slope.survey()
                return End.TOO_FLAT if flat else End.STALLED
        return End.ENDLESS

    def leave(self, direction: Tensor) -> None:
        """Step off a saddle, as any noise would."""
        change = direction * (self._hop() / direction.norm())
        self._take(_Step(change, self.field.each(self.x + change), self._time))

    def _advance(self) -> Slope | None:
        """Take a step and return the slope that it used, or None at a root."""
        gradient = self.gradient
        for slope in slopes(self.field, self.x):
            # A root at 0 has no last digit, so the path that led there sets one.
            x = self.x.abs() + EPS * self.travelled
            noise = slope.pooled(arithmetic_noise(slope, x, self.each) + self._noise)
            if (gradient.abs() <= noise).all():
                return None
            # Coordinates that have arrived must not hide smaller ones behind their round-off.
            push = gradient if isinstance(slope, Krylov) else gradient * (gradient.abs() > noise)
            step = self._longest_step(slope, push, noise)
            if step and (self._halves(step, push) or self._holds(slope, step.change)):
                self.bent_down |= slope.bends_down
                break
            newton, short = slope.flow(math.inf, push), _SHORT * self.extent
            if newton.abs().max() <= short:
                measured = measured_noise(slope, self.x, newton, self.extent / 2)
                if measured is not None and (measured > self._noise).any():
                    self._noise = torch.maximum(self._noise, measured)
                    if (gradient.abs() <= slope.pooled(noise + self._noise)).all():
                        return None
                    break
        self._take(step or _Step(torch.zeros_like(x), self.each, self._time))
        return slope

    def _longest_step(self, slope: Slope, push: Tensor, noise: Tensor) -> _Step | None:
        """Shorten the time until a step holds, and then double it for as long as steps hold."""
        best: _Step | None = None
        time, gradient, shortened = self._time, self.gradient, False
        tolerance, reach = _LOOSE if self._any_path else _STRICT, self._length
        for _ in range(_TRIALS):
            change = slope.aim(push, time)
            length = float(change.norm())
            if not length <= 4 * reach:  # so long a leap could cross a basin unseen
                if best:
                    break
                time *= min(max(reach / length, 1e-6), 0.5) if length < math.inf else 0.1
                continue
            change = (self.x + change) - self.x
            if not change.any() and not shortened and not slope.settled(time):
                time, reach = 16 * time, 16 * reach
                continue
            each = self.field.each(self.x + change)
            after = self.field.weights @ each
            defect = _beyond(after - gradient - slope.times(change), noise)
            if slope.flow(time, defect).norm() <= tolerance * length:
                grown = best is None or length > (1 + _SHORT) * reach
                best, reach = _Step(change, each, time), length
                if shortened or not grown or slope.settled(time) or slope.exhausted:
                    break
                time *= 4 if self._any_path else 2
            elif best:
                break
            elif length <= self._hop() and after @ change < 0:  # over a jump, and still downhill
                return _Step(change, each, time)
            else:
                time, shortened = time / 2, True
                reach = min(reach, length / 6)
        return best

    def _halves(self, step: _Step, push: Tensor) -> bool:
        """Say whether a step leaves less than half of the gradient that it was aimed at."""
        left = (self.field.weights @ step.each) * (push != 0)
        return bool(left.norm() < push.norm() / 2)

    def _holds(self, slope: Slope, change: Tensor) -> bool:
        """Say whether `slope` is right over a small part of a step."""
        change = (self.x + _SHORT * change) - self.x
        expected = slope.times(change)
        defect = self.field(self.x + change) - self.gradient - expected
        return bool(defect.norm() < _STRICT * expected.norm())

    def _hop(self) -> float:
        return max(_SHORT * float(self.travelled.norm()), _FIRST_LENGTH * self._unit)

    def _take(self, step: _Step) -> None:
        self.x, self.each = self.x + step.change, step.each
        self._time, self._length = step.time, float(step.change.norm())
        self.travelled = torch.maximum(self.travelled, (self.x - self._start).abs())

    def _tidy(self) -> None:
        """Make exactly 0 the coordinates that have all but reached it, if that is no worse."""
        vanishing = (self.x.abs() <= math.sqrt(EPS) * self.travelled) & (self.x != 0)
        if vanishing.any():
            x = self.x.masked_fill(vanishing, 0)
            each = self.field.each(x)
            if ((self.field.weights @ each).abs() <= self.gradient.abs()).all():
                self.x, self.each = x, each


def _beyond(values: Tensor, noise: Tensor) -> Tensor:
    return values - values.clamp(-noise, noise)
