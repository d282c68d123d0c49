"""Whether the round's derivatives exist, and whether autograd gives them."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fedbias._base.random.probes import Probe
from fedbias._base.validate import EPS
from fedbias._model.round.flat import FlatRound

from .derivative import DOUBLE_ACCURACY, Autograd, Derivative, Differences
from .outcome import NotSmooth

Differentiator = Callable[[Tensor], Derivative | NotSmooth]

_LARGEST_BY_DIFFERENCES = 2048  # numbers in the state, each of which costs two rounds
_SHRINK = 16.0  # from one step of the differences to the next
_STEPS = 5  # they span five digits below a natural distance
_STEPS_NEAR_ROUND_OFF = 7  # where that distance is set by round-off: they then come near to it
_NEGLIGIBLE = 1e-7  # of I − J: an error in autograd's derivative that no result would show
_CONSISTENT = 1e-4  # of I − J: differences that agree so far are a linear map
_ASIDE = 1e3  # round-offs: a step off a 0/0 that a round's update still feels
_BOUND = 4  # times the error of one sum of products, which is a bound on that of others
_NAN = (
    "autograd's derivative of the round is NaN or infinite (a norm or a square root at zero, or "
    "torch.where with a NaN in its other branch, does this)"
)
_DISAGREES = (
    "autograd's derivative of the round is missing or disagrees with finite differences (detach, "
    "NumPy or a kink at the fixed point does this)"
)

# Of `converges`.
_FALL_PER_STEP = 8  # the least that an error of second order falls by, from one step to the next
_FALL = 1e-3  # of the first error: so long a fall shows that no error stays
_BLUR_ALLOWED = 30  # times its round-off, that an error may keep
_CLEAR = 100  # times a step's round-off: a first error whose fall that step can show
_NEARLY_SHARPEST = 2  # times the least bound on the error: a step that tells about as much

# Of `has_kink`.
_REACH = 1.5  # lengths of a ray, each way
_POINTS, _ZOOM, _ZOOMS = 25, 8, 8  # each grid spans the three cells that hold the last one's peak
_KINK_BLUR = 1e3  # times the round-off: the weights of a fourth difference magnify it
_MEASURED_KINK_BLUR = 30  # the same where the round-off was measured, and is a bound already
_KINK_SHARE = 1e-9  # of the round's range along the ray: a smaller kink moves no result
_FALL_AT_KINK = 150  # per zoom; between a kink's 64 and a smooth stretch's 4096
_SMOOTH_FALL = 1000  # in one zoom: more than a kink's, wherever it lies in its cell


@torch.no_grad()
def differentiate(flat: FlatRound, point: Tensor) -> tuple[Derivative, Differentiator] | NotSmooth:
    """Return the round's derivative at `point`, and a function that takes it likewise elsewhere.

    Where autograd meets a removable 0/0, the derivative's own `point` lies just beside `point`.
    """
    directions, length = flat.random(2, Probe.SLOPES), flat.length(point)
    direction, count = directions.sum(0), _STEPS_NEAR_ROUND_OFF if length > 1 else _STEPS
    powers = torch.arange(0.5, count, dtype=point.dtype, device=point.device)[:, None]
    steps = length * _SHRINK**-powers
    slopes = (flat(point + steps * direction) - flat(point - steps * direction)) / (2 * steps)
    scale = float((slopes[_STEPS // 2] - direction).norm())
    blur = flat.round_off(point) * flat.size**0.5 / steps[:, 0]
    try:
        found = _finite_autograd(flat, point)
        if isinstance(found, Autograd):
            first, second, both = found.state(torch.cat([directions, direction[None]]))
            if converges((slopes - both).norm(dim=1), blur, _NEGLIGIBLE * scale):
                error = (first + second - both).norm() / max(both.norm(), direction.norm())
                found.accuracy = max(DOUBLE_ACCURACY, _BOUND * float(error))
                return found, functools.partial(_finite_autograd, flat, accuracy=found.accuracy)
        reason = _DISAGREES if isinstance(found, Autograd) and found.point is point else _NAN
    except (RuntimeError, TypeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        reason = f"torch cannot differentiate the round ({cause})"
    change, best = (slopes[1:] - slopes[:-1]).norm(dim=1).nan_to_num(torch.inf).min(0)
    differences = functools.partial(Differences, flat, step=float(steps[best + 1]), reason=reason)
    if change <= _CONSISTENT * scale:
        additive = differences(point).state(directions).sum(0) - slopes[best + 1]
        if additive.norm() <= _CONSISTENT * scale:
            if flat.size <= _LARGEST_BY_DIFFERENCES:
                return differences(point), differences
            return NotSmooth(f"{reason}, and the state is too large for differences")
    if reason == _NAN:
        return NotSmooth(f"{reason}, and differences find no derivative either")
    return NotSmooth(
        "the round has no derivative at the optimum that autograd or differences can find "
        "(a sign, rounding, top-k, or a square root at zero as in Adam does this)"
    )


def _finite_autograd(
    flat: FlatRound, point: Tensor, accuracy: float = DOUBLE_ACCURACY
) -> Autograd | NotSmooth:
    """Differentiate at `point`, or just beside it if only there every product is finite."""
    row = flat.random(1, Probe.FINITE_SLOPES)
    for place in (point, point + _ASIDE * flat.round_off(point) * row[0].abs()):
        found = Autograd(flat, place, accuracy)
        if found.is_finite:
            return found
    return NotSmooth(_NAN)


def converges(errors: Tensor, blur: Tensor, negligible: float) -> bool:
    """Say whether differences approach a derivative as their step shrinks.

    Args:
        errors: Their distance from it at each step, from the largest step down.
        blur: The round-off that each of them carries.
        negligible: An error that does not matter at any step.
    """
    finite = errors.isfinite()
    if not finite.any():
        return False
    errors, blur = errors[finite], blur[finite]
    order = torch.arange(len(errors), dtype=errors.dtype, device=errors.device)
    falls = (_FALL_PER_STEP**-order).clamp(min=_FALL)
    bounds = errors[0] * falls + _BLUR_ALLOWED * blur  # on the error of a right derivative
    # Elsewhere the bound is loose, and a step that round-off dominates can agree by accident.
    sharp = bounds <= _NEARLY_SHARPEST * bounds.min()
    # The first steps may span a whole bend; the fall then comes late, and must be the long one.
    fallen = (errors <= _FALL * errors[0] + _BLUR_ALLOWED * blur) & (_CLEAR * blur <= errors[0])
    fallen &= 2 * errors <= errors.roll(1)
    return bool((sharp & (errors <= bounds.clamp(min=negligible)) | fallen).any())


@torch.no_grad()
def has_kink(flat: FlatRound, point: Tensor, states: Tensor, noises: Tensor) -> bool:
    """Look along each ray through `point` for a jump in Φ, its slope or its curvature.

    The search zooms in eightfold on the largest fourth difference, again and again. On a smooth
    stretch that difference then falls 4096-fold; at such a jump, 64-fold at most.
    """
    weights = flat.random(1, Probe.KINK_WEIGHTS)[0]
    grid = torch.linspace(-1, 1, _POINTS, dtype=point.dtype, device=point.device)
    margin = _MEASURED_KINK_BLUR if flat.precision > EPS else _KINK_BLUR
    blur = margin * flat.round_off(point) * flat.size**0.5
    centres, least = point.new_zeros(len(states), 1), None
    peaks: list[Tensor] = []
    rays = torch.arange(len(states), device=point.device)  # those whose peak is still above `least`
    for zoom in range(_ZOOMS):
        t = (centres + _REACH / _ZOOM**zoom * grid)[..., None]
        moves, noise = (
            (t * states[rays, None]).flatten(0, 1),
            (t * noises[rays, None]).flatten(0, 1),
        )
        values = (flat(point + moves, noise) @ weights).reshape(len(rays), -1)
        if least is None:
            least = (_KINK_SHARE * (values.amax(1) - values.amin(1))).nan_to_num(0).clamp(min=blur)
        peak, where = values.diff(n=4).abs().max(1)
        seen = peak > least[rays]
        # A ray is judged by the last peaks that it showed, unless they end as only a smooth one's
        # can: a bend that is sharp beside the ray's length falls slowly until a grid resolves it.
        if peaks:
            ended = rays[~seen & (peaks[-1][rays] < _SMOOTH_FALL * peak)]
            if _falls_slowly([earlier[ended] for earlier in peaks]):
                return True
        peaks.append(point.new_zeros(len(states)).index_put((rays,), peak))
        centres, rays = t[..., 0].gather(1, where[:, None] + 2)[seen], rays[seen]
        if not len(rays):
            return False
    return _falls_slowly([earlier[rays] for earlier in peaks])


def _falls_slowly(peaks: list[Tensor]) -> bool:
    """Say whether, on some ray, the last peaks of `has_kink` fall as they do at a kink."""
    if len(peaks) < 3:
        return False
    first, second, last = peaks[-3:]
    # A single fall depends on where the kink lies in its cell, so it is given twice the room.
    return bool(((first < _FALL_AT_KINK**2 * last) & (second < 2 * _FALL_AT_KINK * last)).any())
