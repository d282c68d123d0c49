"""The root of the weighted mean gradient, to the precision of the objective's own arithmetic."""

import enum
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbias._base import memory, validate
from fedbias._base.errors import DiagnosticWarning, PluginError, SettingError, warn
from fedbias._base.validate import EPS
from fedbias._contracts.objective import Objective, PooledFit, named_shapes

from .descent import Descent, End, Report
from .field import Field, largest_curvature
from .krylov import Krylov, slopes
from .round_off import arithmetic_noise, measured_noise
from .slope import Dense, Slope

_SADDLES = 20  # that one search may step off
_NEAR = 1e-9  # in the units of x: far within the step of a difference
_SAME_POINT = 5e-7  # relative: a given optimum may have been stored in single precision


@dataclass(frozen=True)
class Optimum:
    """The optimum, and the scales of the objective around it."""

    point: Tensor  # (dim,)
    error: float  # a bound on the round-off in `point`: the largest of `errors`
    smallest_curvature: float  # of the mean objective
    largest_curvature: float  # of any client
    gradient_size: float  # root mean square over clients; zero where they share the optimum
    fit: PooledFit | None
    errors: Tensor  # (dim,): a bound on the round-off in each coordinate
    precision: float = EPS  # the relative round-off of the objective's gradients
    local: bool = False  # whether another start might lead to another optimum
    misplaced: float = 0.0  # roughly, how far a point that was given lies from a root


class _Root(enum.Enum):
    """What kind of point a root is."""

    MINIMUM = enum.auto()
    SADDLE = enum.auto()
    FLAT = enum.auto()


_GIVE = "or give the point to measure from with optimum="
_REFUSALS: dict[End | _Root, str] = {
    End.NOT_FINITE: (
        "The objective's gradient is not finite where the search for its optimum begins; "
        "give a start at which it is."
    ),
    End.ENDLESS: (
        "The objective has no minimiser that descent reaches: its mean gradient has no root, or "
        "only flattens out at infinity; {advice}, or give a start near a minimum."
    ),
    End.STALLED: (
        "The objective has no minimiser that can be found: descent stops where the mean gradient "
        "jumps or ceases to be finite, without vanishing, as at a kink of ReLU or of an absolute "
        f"value; use a smooth function in its place, {_GIVE}."
    ),
    End.TOO_FLAT: (
        "The objective has no unique minimiser that can be found: it is flat, or nearly so, in "
        f"some direction; {{advice}}, {_GIVE}."
    ),
    _Root.SADDLE: (
        "The objective has no minimiser here: its mean gradient vanishes at a maximum or a saddle; "
        "if it has a minimum elsewhere, give a start near it."
    ),
    _Root.FLAT: (
        "The objective has no unique minimiser: it has no curvature in some direction, as when it "
        f"is flat there; {{advice}}, {_GIVE}."
    ),
}


@torch.no_grad()
def find_optimum(
    objective: Objective,
    device: torch.device,
    start: Tensor | None,
    given: Tensor | None = None,
    report: Report | None = None,
) -> Optimum:
    """Return the minimum that descent reaches, with the objective's scales around it.

    Args:
        objective: In float64, on `device`.
        device: Where to work.
        start: Where descent begins. Without one, or if it leads to no minimum, descent begins at
            `initial_point`.
        given: A point to take as the optimum. Nothing is searched for, and nothing is refused.
        report: Is told of the search's progress, as `Progress.show` is.
    """
    rows, dim = objective.clients or 2, objective.dim
    memory.require(device, 8.0 * dim * (16 * rows + 500), f"An optimum in {dim:,} dimensions")
    named_shapes(objective)  # a fault there must not wait for the end of a run
    field, own = Field(objective, device), initial_point(objective, device)
    if given is not None:
        return _adopt(field, given)
    starts = [own] if start is None or start.equal(own) else [start, own]
    failures = []
    for point in starts:
        outcome = _search(Descent(field, point, report))
        if isinstance(outcome, Optimum):
            return outcome
        failures.append(outcome)
    message = _REFUSALS[failures[0]].format(advice=objective.advice)
    aside = field.obstacle and f" Its curvature was taken from differences, as {field.obstacle}."
    raise SettingError(message + aside)


def initial_point(objective: Objective, device: torch.device) -> Tensor:
    """Return the objective's own initial point, or else the origin."""
    if objective.initial_point is None:
        return torch.zeros(objective.dim, dtype=torch.float64, device=device)
    name = f"{type(objective).__name__}.initial_point"
    point = torch.from_numpy(validate.array(name, objective.initial_point))
    if point.shape != (objective.dim,):
        raise PluginError(f"{name} must have shape ({objective.dim},), not {tuple(point.shape)}.")
    return point.to(device)


def _search(descent: Descent) -> Optimum | End | _Root:
    for saddles in range(_SADDLES):
        if (end := descent.run()) is not End.ROOT:
            return end
        kind, slope, noise = _classify(descent)
        if kind is _Root.MINIMUM:
            return _describe(descent, slope, noise, descent.bent_down or saddles > 0)
        # A search that begins on a saddle has no side to prefer.
        if kind is _Root.FLAT or not descent.travelled.any():
            return kind
        descent.leave(slope.softest())
    return _Root.SADDLE


def _classify(descent: Descent) -> tuple[_Root, Slope, Tensor]:
    """Return the kind of a root, the slope that the gradient bears out there, and its round-off."""
    field, x = descent.field, descent.x
    for slope in slopes(field, x):
        if regular := slope.survey():
            rounding = descent.gradient.abs() + arithmetic_noise(slope, x, descent.each)
            least = slope.flow(math.inf, rounding)
            if (noise := measured_noise(slope, x, least, _widest(descent, slope))) is not None:
                return _Root.SADDLE if slope.bends_down else _Root.MINIMUM, slope, noise
        elif isinstance(slope, Krylov) and _is_borne_out(slope, x):
            break  # differences would see the same, less clearly
    steep = regular and not slope.bends_down and _is_steep(slope, x, rounding)
    return _Root.MINIMUM if steep else _Root.FLAT, slope, torch.zeros_like(x)


def _widest(descent: Descent, slope: Slope) -> float:
    """Return the longest distance that round-off could be thought to blur."""
    disagreement = slope.displacement(descent.field.weights @ descent.each.abs())
    return max(descent.extent, min(float(disagreement.max()), 1e6 * descent.extent)) / 2


def _is_borne_out(slope: Slope, x: Tensor) -> bool:
    """Say whether the gradient changes as `slope` says, to a tenth, over one of a few lengths."""
    field, direction = slope.field, slope.field.signs() * x.abs().clamp(min=1)
    for length in (1e-4, 1e-7, 1e-10):
        expected = slope.times(2 * length * direction)
        seen = field(x + length * direction) - field(x - length * direction)
        if (seen - expected).norm() < 0.1 * expected.norm():
            return True
    return False


def _is_steep(slope: Slope, x: Tensor, rounding: Tensor) -> bool:
    """Tell a root with too much slope to measure, as of sign x, from one with none, as of x³."""
    field = slope.field
    offset = field.signs() * (1e3 * EPS * x.abs()).clamp(min=_NEAR)
    back = slope.flow(math.inf, (field(x + offset) - field(x - offset)) / 2)
    # Where a loss only flattens out, round-off over a slight slope can point back by chance.
    resolved = slope.displacement(rounding).max() < offset.abs().max()
    return bool(resolved and (back / offset > 0.5).all())


def _describe(descent: Descent, slope: Slope, noise: Tensor, bent_down: bool) -> Optimum:
    field, objective, x = descent.field, descent.field.objective, descent.x
    noise = noise + EPS * (field.weights @ descent.each.abs())
    errors = EPS * x.abs() + slope.displacement(descent.gradient.abs() + noise)
    # A root that is known to its last few bits was not computed in single precision.
    double = 0 < errors.max() <= 1e3 * EPS * x.abs().max()
    relative = EPS if double else field.precision(x)
    errors = errors.maximum(relative * x.abs())
    return Optimum(
        x,
        float(errors.max()),
        slope.smallest_curvature(),
        largest_curvature(field, slope.derivative, isinstance(slope, Dense)),
        _size(descent.each),
        objective.pooled_fit(x),
        errors,
        relative,
        not objective.unique_optimum and (objective.initial_point is not None or bent_down),
    )


def _adopt(field: Field, x: Tensor) -> Optimum:
    """Describe a point that the caller calls the optimum, as well as the objective allows."""
    each = field.each(x).nan_to_num(0, 0, 0)
    gradient, unit = field.weights @ each, max(float(x.abs().max()), 1.0)
    slope = next((s for s in slopes(field, x) if _is_borne_out(s, x)), None)
    # Without a derivative, the slope over a long distance serves as a scale.
    offset = 0.1 * unit * field.signs()
    secants = (field.each(x + offset) - each).nan_to_num(0, 0, 0).norm(dim=1) / offset.norm()
    smallest, largest, direction = float(field.weights @ secants), float(secants.max()), -gradient
    if slope is not None:
        largest = largest_curvature(field, slope.derivative, isinstance(slope, Dense))
        if slope.survey():
            smallest = slope.smallest_curvature()
            if gradient.any() and not slope.bends_down:
                direction = slope.aim(gradient, math.inf)
    largest = largest if 0 < largest < math.inf else 1.0
    smallest = min(smallest, largest) if smallest > 0 else largest
    relative = field.precision(x)
    blur = 16 * relative * (unit + float(each.abs().max()) / largest)
    distance = 0.0
    if gradient.abs().max() > blur * smallest:
        distance = _distance_to_root(field, x, direction, blur)
    if distance > blur * field.dim**0.5 + _SAME_POINT * float(x.norm()):
        where = f"one seems to lie about {distance:.2g} away"
        warn(
            f"The given optimum is not a root of the mean gradient, whose norm there is "
            f"{float(gradient.norm()):.2g}, and "
            f"{where if distance < math.inf else 'no root lies downhill'}. The bias is measured "
            "from the given point; leave optimum out to have it searched for.",
            DiagnosticWarning,
        )
    errors, fit = EPS * x.abs(), field.objective.pooled_fit(x)
    scales = smallest, largest, _size(each)
    return Optimum(x, float(errors.max()), *scales, fit, errors, relative, misplaced=distance)


def _distance_to_root(field: Field, x: Tensor, direction: Tensor, blur: float) -> float:
    """Return how far from `x` the gradient turns, as it does at a kink too; 0 if within `blur`."""
    gradient, direction = field(x), direction / direction.abs().max()

    def turned(length: float) -> bool:
        return not field(x + length * direction) @ gradient > 0

    low, high = 0.0, blur
    while not turned(high):
        if high > blur / EPS**2:
            return math.inf
        low, high = high, 4 * high
    if not low:
        return 0.0
    for _ in range(10):
        middle = (low + high) / 2
        low, high = (low, middle) if turned(middle) else (middle, high)
    return high * float(direction.norm())


def _size(each: Tensor) -> float:
    return float(each.square().mean().sqrt())
