"""Following gradient descent to a root of the mean gradient, and saying what kind of root it is.

SciPy integrates x′ = −g(x), which stays in the basin where it began and needs no loss. Newton's
method finishes, once its steps are short beside the way that descent has come. Where the path does
not matter, as on a convex loss, Newton's method goes first.
"""

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fedbias._base.validate import EPS, Array
from fedbias._numerics.linear import LARGEST_FACTORISED

from .field import Field, Hessian

if TYPE_CHECKING:
    from scipy.integrate import OdeSolver

Report = Callable[[str, float, float], None]  # takes an activity, the work done and the total

# Work, in passes over the data.
_STAGE = 500  # after so many, the integration pauses
_PATIENCE = 1000  # with no negative curvature met in so many, Newton's steps may be long
_BUDGET = 30_000
_JACOBIANS = 10  # explicit steps give way to implicit ones, once they have cost as much as so many

_STAGES, _GROWTH = 120, 4  # the most; and of the time, from one to the next
_FIRST_LENGTH = 1e-4  # of the first stage, relative to x or 1
_TOLERANCE = 1e-3  # of the way so far, in one step; each wall multiplies it by that again
_FIRST_STEP = 1e-2  # of a stage's time
_INERTIA = 1 / 32  # of a stage's time: how far a path with inertia lags
_RESOLUTION = 10  # tolerances: how near a kink the steps stay that go to and fro across it
_STILL = 0.03  # of the way so far, or that which the gradient would take it: a stage that stalls
_KINKS, _STALLS = 2, 4  # such stages that end the search: at a kink, and in all
_BISECTIONS = 60  # they take any length down to round-off
_LEAST_JUMP = 1e-3  # of the gradient: a smaller one holds nothing up, and may be round-off
_FARTHEST = 1e30  # relative to the start or 1: where descent has left for infinity
_VANISHED = 1e-10  # relative to the first gradient: one so small is not held up by a kink
_KICK = 1e-2  # of the way so far: a step off a saddle, and the distance at which it is taken

_REACH = 0.1  # of the way so far: how far Newton's method may go where the path matters
_ITERATIONS, _HALVINGS = 100, 10  # of Newton's method, and of one of its steps
_SUFFICIENT = 0.4  # of the fall in the gradient that a step promises (Armijo's rule)
_FORCING = 1e-1  # of the gradient: the most that a step's own solve may leave
_SHORT = 1e-3  # relative to the search's extent: a step that may be round-off

# Of the box about a root.
_CORNERS = 3  # pairs of points at which it is tested
_MARGIN = 32.0  # how many times it must be wider than the errors within it
_WIDENINGS = 40  # each is by `_MARGIN` where round-off hides all response
_NARROWEST = 1e-30  # its first half-width where x is 0; single precision still holds that
_NEAR = 1e-9  # in the units of x: far within the step of a difference


class End(enum.Enum):
    """How a descent ended, if not at a minimum."""

    STOPPED = enum.auto()  # where the caller asked
    NOT_FINITE = enum.auto()  # where it began
    ENDLESS = enum.auto()  # it goes on, or leaves for infinity
    STALLED = enum.auto()  # it stops where the gradient is not zero
    TOO_FLAT = enum.auto()  # its directions' speeds differ by more than it can resolve
    SADDLE = enum.auto()  # it began on one, or found no other root
    FLAT = enum.auto()  # at a root with no curvature in some direction


@dataclass(frozen=True)
class Root:
    """A root: H there, the clients' gradients, and their mean's round-off; None if it is flat."""

    hessian: Hessian
    each: Tensor
    noise: Tensor | None


class Descent:
    """A search from one point.

    Attributes:
        x: Where it is.
        bent_down: Whether it has met negative curvature.
    """

    def __init__(self, field: Field, start: Tensor, report: Report | None = None) -> None:
        self.field, self._start, self._report = field, start, report
        self.x, self._gradient, self.bent_down = start, field(start), False
        self._travelled = torch.zeros_like(start)  # the farthest that each coordinate has been
        self._unit, self._first = max(float(start.abs().max()), 1.0), self._size()
        self._last, self._last_stage = (start, self._gradient), 0  # evaluation; work
        self._tried_at = self._first  # the gradient's size where Newton's method last failed
        self._kinks, self._walls = 0, 0  # stages that have stalled at either
        self._by_saddle = False  # whether the last root that Newton's method found was one
        self._began, self._explicit_work = field.passes, 0

    def run(self, until: Callable[[Tensor], bool] = lambda x: False) -> Root | End:
        """Descend to a minimum, or until `until(x)` holds, or while there is hope."""
        if not self._gradient.isfinite().all():
            return End.NOT_FINITE
        time, due, tried = 0.0, True, 0
        for _ in range(_STAGES):
            work = self.field.passes - self._began
            if due or work > _BUDGET:
                if (found := self._finish(work)) is not None:
                    return found
                tried = self.field.passes - self._began
            if self._kinks >= _KINKS and self._size() > _VANISHED * self._first:
                return End.STALLED
            if work > _BUDGET or self._kinks + self._walls >= _STALLS or not self._gradient.any():
                return End.SADDLE if self._by_saddle else End.TOO_FLAT
            before, stalls = self.x, self._kinks + self._walls
            time = self._flow(time or _FIRST_LENGTH * self._unit / self._first, until)
            if until(self.x):
                return End.STOPPED
            if not self._extent(self.x) < _FARTHEST * self._unit:
                break
            slowing = (self.x - before).norm() < self._travelled.norm() / 2
            changed = self._size() < self._tried_at / 2 or work > 2 * tried
            stalled = self._kinks + self._walls > stalls or not self._gradient.any()
            due = bool(slowing and changed) or stalled
        return End.ENDLESS

    def _flow(self, time: float, until: Callable[[Tensor], bool]) -> float:
        """Integrate for `time`, or for as long as a stage may take; return the next one's time."""
        field, origin, began = self.field, self.x, self.field.passes
        stiff = self._explicit_work > _JACOBIANS * field.dim and field.dim <= LARGEST_FACTORISED
        pushed, allowed = 0.0, _STAGE + stiff * _JACOBIANS * field.dim
        with np.errstate(all="ignore"):  # a step that overflows is rejected
            solver = self._integrator(time, stiff)
            while solver.status == "running" and field.passes - began < allowed:
                before, push = solver.t, float(self._last[1].norm())
                solver.step()
                pushed += (solver.t - before) * push
                self.x = origin + origin.new_tensor(solver.y[: field.dim])
                self._travelled = self._travelled.maximum((self.x - self._start).abs())
                if until(self.x):
                    break
        self._gradient, self._last_stage = field(self.x), field.passes - began
        self._show(self._gradient)
        if solver.status == "finished":
            return _GROWTH * time
        moved, resolution = (self.x - origin).norm(), _RESOLUTION * self._tolerance()
        if _jumps_ahead(field, self.x, self._gradient, resolution * field.dim**0.5):
            self._kinks += bool(moved <= _STILL * self._travelled.norm())
            self.x = self._tidied(self.x, resolution)[0]  # a kink at 0 may hold a root
            self._gradient = field(self.x)
        elif moved <= _STILL * pushed:  # its steps go to and fro, across a steep but smooth wall
            self._walls += 1
        else:
            self._explicit_work += self._last_stage
        return time

    def _tolerance(self) -> float:
        """Return the error that a step may leave in a coordinate."""
        return _TOLERANCE ** (1 + self._walls) * float(self._travelled.square().mean().sqrt())

    def _integrator(self, time: float, stiff: bool) -> "OdeSolver":
        """Return a solver for the move from `x`."""
        from scipy.integrate import BDF, RK23

        field, origin, mass = self.field, self.x, _INERTIA * time

        def velocity(t: float, moved: Array) -> Array:
            gradient = field(x := origin + origin.new_tensor(moved))
            # Between any two points of a convex loss, the gradient changes along the move.
            move, change, self._last = x - self._last[0], gradient - self._last[1], (x, gradient)
            if change.abs().max() > _SHORT * self._first:
                self.bent_down |= bool(change @ move < -0.1 * change.norm() * move.norm())
            return -gradient.cpu().numpy()

        def with_inertia(t: float, state: Array) -> Array:
            """m x″ + x′ = −g follows the same slow path, and its stiffness is the square root."""
            moved, momentum = state.reshape(2, -1)
            return np.concatenate([momentum / mass, velocity(t, moved) - momentum / mass])

        def jacobian(_: float, moved: Array) -> Array:
            return -field.hessian(origin + origin.new_tensor(moved)).matrix.cpu().numpy()

        least = self._tolerance() or _TOLERANCE * time * self._first
        atol = (least + EPS * origin.abs()).cpu().numpy()
        options: dict[str, Any] = {"rtol": _TOLERANCE, "first_step": _FIRST_STEP * time}
        method: Callable[..., OdeSolver] = BDF if stiff else RK23
        function: Callable[[float, Array], Array] = velocity
        if stiff:
            options["jac"] = jacobian
        # Inertia would make a field that turns unstable.
        elif self._last_stage > _STAGE / 10 and field.hessian(origin).is_symmetric:
            function, atol = with_inertia, np.tile(atol, 2)
        return method(function, 0, 0 * atol, time, **options | {"atol": atol})

    def _finish(self, work: int) -> Root | End | None:
        """Try Newton's method. None means that descent must go on."""
        field, way = self.field, float(self._travelled.norm())
        self._tried_at = self._size()
        hessian, any_path = field.hessian(self.x), field.objective.unique_optimum
        self.bent_down = self.bent_down or (hessian.is_small and hessian.bends_down)
        any_path |= (work > _PATIENCE and not self.bent_down) or work > _BUDGET
        reach = math.inf if any_path else max(_REACH * way, _FIRST_LENGTH**2 * self._unit)
        if (root := self._newton(hessian, reach)) is None:
            return None
        if root.noise is None or not root.hessian.bends_down:
            self.x = root.hessian.x
            return End.FLAT if root.noise is None else root
        self.bent_down = self._by_saddle = True
        gap = float((root.hessian.x - self.x).norm())
        if not way and gap <= _FIRST_LENGTH**2 * self._unit:
            return End.SADDLE  # and there is no side to prefer
        if gap < _KICK * way:  # step off it, as any noise would
            kick = root.hessian.units[1] * field.signs()
            self.x = self.x + _KICK * way * kick / kick.norm()
            self._gradient = field(self.x)
        return None

    def _newton(self, hessian: Hessian, reach: float) -> Root | None:
        """Return the root that Newton's steps find within `reach`, if they find one."""
        field, x, travelled = self.field, self.x, self._travelled
        each, measured, forcing = field.each(x), torch.zeros_like(x), _FORCING
        for _ in range(_ITERATIONS):
            gradient, left = field.weights @ each, hessian.units[0]
            # A root at 0 has no last digit, so the path that led there sets one.
            noise = hessian.round_off(x.abs() + EPS * travelled, each) + measured
            # Coordinates that have arrived must not hide smaller ones behind their round-off.
            if not (size := float((left * _beyond(gradient, noise)).norm())):
                return self._examine(hessian, travelled)
            push = gradient * (gradient.abs() > noise) if hessian.is_small else gradient
            enough = max(forcing, min(_FORCING * float((left * noise).max()) / size, _FORCING))
            step = hessian.solve(-push, enough)
            if step is None or not (x + step - self.x).norm() <= reach:
                break
            short = bool(step.abs().max() <= _SHORT * self._extent(x))
            for halvings in range(_HALVINGS):
                trial = field.each(x + step / 2**halvings)
                gain = float((left * _beyond(field.weights @ trial, noise)).norm()) / size
                if gain < 1 - _SUFFICIENT / 2**halvings:
                    x, each = x + step / 2**halvings, trial
                    travelled = travelled.maximum((x - self._start).abs())
                    hessian = field.hessian(x, proven=gain < 0.5)
                    # Solving more closely than the next step will correct is wasted.
                    forcing = min(gain**2, _FORCING)
                    self._show(field.weights @ each)
                    break
            else:  # there is no root here, or the objective has more round-off than was thought
                if not short or (root := self._examine(hessian, travelled)).noise is None:
                    break
                if measured.any() or (gradient.abs() <= noise + root.noise).all():
                    return root
                hessian, measured = root.hessian, root.noise
                if not measured.any():
                    break
        else:  # it goes on for ever, as it would again from anywhere on its way
            self._tried_at = float((field.weights @ each).abs().max())
        if (field.weights @ each).abs().max() < _VANISHED * self._first and not hessian.is_regular:
            return Root(hessian, each, None)
        return None

    def _examine(self, first: Hessian, travelled: Tensor) -> Root:
        """Find the H that the gradient bears out at a root, and the gradient's round-off there."""
        field = self.field
        x, each = self._tidied(first.x, math.sqrt(EPS) * travelled)
        gradient, terms = (field.weights @ each).abs(), field.weights @ each.abs()
        for hessian in field.hessians(x):
            if regular := hessian.is_regular:
                least = hessian.displacement(gradient + hessian.round_off(x.abs(), each))
                # Round-off may hide the root over as much as the clients disagree about it.
                extent, spread = self._extent(x), float(hessian.displacement(terms).max())
                widest = max(extent, min(spread, 1e6 * extent)) / 2
                if (noise := _noise_in_box(hessian, least, widest)) is not None:
                    return Root(hessian, each, noise)
            elif not hessian.is_small and hessian.is_borne_out:
                break  # differences would see the same, less clearly
        steep = regular and not hessian.bends_down and _is_steep(hessian, least)
        return Root(hessian, each, torch.zeros_like(x) if steep else None)

    def _tidied(self, x: Tensor, within: Tensor | float) -> tuple[Tensor, Tensor]:
        """Make exactly 0 the coordinates that are `within` reach of it, if that is no worse."""
        field, each = self.field, self.field.each(x)
        if (vanishing := (x.abs() <= within) & (x != 0)).any():
            there = field.each(tidy := x.masked_fill(vanishing, 0))
            if ((field.weights @ there).abs() <= (field.weights @ each).abs()).all():
                return tidy, there
        return x, each

    def _size(self) -> float:
        return float(self._gradient.abs().max())

    def _extent(self, x: Tensor) -> float:
        """Return the largest length that the search knows of."""
        return max(float(x.abs().max()), self._unit, float(self._travelled.max()))

    def _show(self, gradient: Tensor) -> None:
        if self._report is not None and 0 < (size := float(gradient.abs().max())) < self._first:
            self._report("Finding the optimum", math.log(self._first / size), -math.log(EPS))


def _beyond(values: Tensor, noise: Tensor) -> Tensor:
    return values - values.clamp(-noise, noise)


def _jumps_ahead(field: Field, x: Tensor, gradient: Tensor, length: float) -> bool:
    """Say whether the gradient jumps, or ceases to be finite, within `length` downhill of `x`."""
    direction = -torch.nn.functional.normalize(gradient, dim=0, eps=1e-300)

    def at(place: float) -> tuple[float, float]:
        return place, float((field(x + place * direction) @ direction).nan_to_num(math.inf))

    low, high = at(0.0), at(length)
    for _ in range(_BISECTIONS):
        if high[1] - low[1] <= _LEAST_JUMP * gradient.norm():
            return False
        middle = at((low[0] + high[0]) / 2)
        low, high = (low, middle) if 2 * middle[1] > low[1] + high[1] else (middle, high)
    return True


def _noise_in_box(hessian: Hessian, least: Tensor, widest: float) -> Tensor | None:
    """Return what H misses of the gradient about a root, or None if it is not the root's slope.

    This finds the smallest box, wider than `least` and coordinate by coordinate, from whose corners
    Newton's step leads back to its centre. Round-off spoils a box that is too small, and a bend one
    that is too large. None is left if H is wrong, or too slight to tell from nothing.
    """
    field, x = hessian.field, hessian.x
    radius = (4 * _MARGIN * least.maximum(EPS * x.abs())).clamp(min=_NARROWEST)
    for _ in range(_WIDENINGS):
        if not radius.max() <= widest:
            return None
        noise = torch.zeros_like(x)
        for _ in range(_CORNERS):
            offset = (x + radius * field.signs()) - x
            # The odd part alone, so that a kink at x counts as its two sides' mean.
            defect = (field(x + offset) - field(x - offset)) / 2 - hessian(offset)
            missed = hessian.displacement(defect.abs())  # a bound, which may spare the solve
            if not (_MARGIN * missed <= radius).all():
                step = hessian.solve(defect, _FORCING)
                missed = missed if step is None else step.abs()
            if not (_MARGIN * missed <= radius).all():
                radius = radius.maximum(2 * _MARGIN * missed)
                break
            noise = noise.maximum(defect.abs())
        else:
            return 4 * noise * bool(radius.max() > _NARROWEST)  # a few samples miss the largest
    return None


def _is_steep(hessian: Hessian, least: Tensor) -> bool:
    """Tell a root with too much slope to measure, as of sign x, from one with none, as of x³."""
    field, x = hessian.field, hessian.x
    offset = field.signs() * (1e3 * EPS * x.abs()).clamp(min=_NEAR)
    near, far = (
        (field(x + k * offset) - field(x - k * offset)) / (2 * k) for k in (1, 0.1 / _NEAR)
    )
    back = hessian.solve(near, _SHORT)
    # Where a loss only flattens out, round-off over a slight slope can point back by chance.
    resolved = least.max() < offset.abs().max() and (near.abs() > far.abs()).any()
    return back is not None and bool(resolved and (back / offset > 0.5).all())
