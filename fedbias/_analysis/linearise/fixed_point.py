"""Newton's method for the noise-free round's fixed point."""

from dataclasses import dataclass

from torch import Tensor

from fedbias._base.random.probes import Probe
from fedbias._model.round.flat import FlatRound

from .derivative import Derivative
from .linear import Linear, MatrixFree, Survey, linear_map
from .outcome import NotSmooth, Obstacle, Unresolved, Unstable
from .smoothness import differentiate
from .stability import first_moment_flaw

_ITERATIONS = 100  # steps; where Newton's method works it takes ten
_HALVINGS = 20  # of a step: one that is a millionth as long makes no progress
_SUFFICIENT = 0.4  # of the fall in the residual that a step promises (Armijo's rule)
_QUICK = 0.1  # a factorisation serves for as long as each step leaves this share of the residual
_FORCING = 1e-2  # of the residual: the most that a matrix-free step's own solve may leave
# Residuals, in round-offs of one round: the least that a solve aims for; too small to solve for;
# too small to search a line for; and the largest that still counts as a fixed point.
_AIMED, _SOLVED, _UNSEARCHABLE, _ACCEPTED = 2, 20, 100, 1e4
_ALWAYS_ACCEPTED = 1e-9  # of the response to noise: a residual that no measurement could show
_NEVER_ACCEPTED = 0.1  # of that response, unless round-off forbids a search: a steady drift


@dataclass(frozen=True)
class FixedPoint:
    """A fixed point at which J contracts."""

    point: Tensor
    derivative: Derivative
    linear: Linear
    survey: Survey


def find_fixed_point(flat: FlatRound, point: Tensor, dense: bool) -> FixedPoint | Obstacle:
    """Search from `point`, within the range of I − J, which keeps what the round conserves."""
    if isinstance(found := differentiate(flat, point), NotSmooth):
        return found
    derivative, differentiator = found
    linear, current = linear_map(derivative, point, dense), True
    residual, stalled, gain = flat.single(point) - point, False, 1.0
    for _ in range(_ITERATIONS):
        size, blur = float(residual.norm()), flat.round_off(point) * flat.size**0.5
        if size == 0 or linear.flaw:
            break
        # Solving more closely than the next step will correct is wasted (Eisenstat and Walker).
        enough = min(max(min(_FORCING, gain**2) * size, _AIMED * blur), size / 2)
        if (step := linear.solve(residual[None], enough)) is None:
            stalled = size > _SOLVED * blur
            break
        for halvings in range(1 if size <= _UNSEARCHABLE * blur else _HALVINGS):
            trial = point + step[0] / 2**halvings
            trial_residual = flat.single(trial) - trial
            if (gain := float(trial_residual.norm()) / size) < 1 - _SUFFICIENT / 2**halvings:
                point, residual, current = trial, trial_residual, False
                break
        else:
            if current or size <= _UNSEARCHABLE * blur:
                break
        if size <= _SOLVED * blur:
            break
        if isinstance(linear, MatrixFree) or not gain < _QUICK:
            if isinstance(again := differentiator(point), NotSmooth):
                return again
            derivative, linear, current = again, linear_map(again, point, dense), True
    accepted = min(max(_ACCEPTED * blur, _ALWAYS_ACCEPTED), _NEVER_ACCEPTED)
    settled = not stalled and bool(residual.norm() <= max(accepted, _UNSEARCHABLE * blur))
    if settled and not current:
        if isinstance(again := differentiator(point), NotSmooth):
            return again
        derivative, linear = again, linear_map(again, point, dense)
    if linear.flaw:
        return Unstable(linear.flaw)
    survey = linear.survey(flat.random(1, Probe.CONSERVED)[0] / flat.size**0.5)
    if flaw := first_moment_flaw(derivative, survey.spectrum, settled):
        return flaw
    if not settled:
        lost = "Newton's method finds no fixed point of the noise-free round"
        return Unresolved() if stalled else Unstable(lost)
    return FixedPoint(derivative.point, derivative, linear, survey)
