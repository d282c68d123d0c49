"""Warning that a cure has left most of the bias, and saying what the rest is made of."""

import math

import numpy as np

from fedbias._base.errors import ApproximationWarning, warn
from fedbias._model.round.flat import FlatRound
from fedbias._results.base import half_width
from fedbias._results.debiased import Debiased
from fedbias._results.prediction import Prediction
from fedbias._results.result import Result

_MOST = 0.5  # the share of the plain bias above which a cure has removed little
_WORSE = 1.1  # and above which it has done harm
_CONFIDENCE = 0.99  # with which it must be exceeded, so that a noisy run raises few false alarms
_LOWEST_ORDER = 0.5  # in the step size, below which a bias is said not to shrink with it


def warn_of_remainder(result: Debiased, flat: FlatRound) -> None:
    """Warn if the measurement shows that more than half of the plain bias remains."""
    if not _exceeds(result, _MOST):
        return
    remaining, plain = _size(result), _size(result.plain)
    if not _exceeds(result.plain, 0):
        finding = f"The correction made the bias worse, {remaining:.2g} where none was seen"
    elif _exceeds(result, _WORSE):
        finding = f"The correction made the bias worse, {remaining / plain:.2g} times the plain one"
    else:
        finding = f"The correction removed little or nothing: {remaining / plain:.0%} remains"
    warn(f"{finding}. {_cause(result, flat)}", ApproximationWarning)


def _size(result: Result | Prediction) -> float:
    return float(np.linalg.norm(result.bias))


def _exceeds(result: Result, share: float) -> bool:
    """Say whether the bias is surely above `share` of the plain one."""
    plain = result.plain if isinstance(result, Debiased) else result
    own, other = (
        np.linalg.norm(half_width(each.stderr, each.chains, _CONFIDENCE))
        for each in (result, plain)
    )
    return _size(result) - share * _size(plain) > math.hypot(own, share * other)


def _cause(result: Debiased, flat: FlatRound) -> str:
    plain = result.plain
    if result.method == "prediction":
        return "The prediction misses most of this bias; method='richardson' needs none."
    if len(result.levels) == 1:
        return "No cure was expected to help, so none was made; give orders to try one."
    if not result.orders:
        return _left_by_jackknife(result, flat)
    other = result.levels[len(result.levels) // result.cost_in_rounds]
    return failure_to_shrink(plain, other) or (
        "Orders that are not cancelled are large here; try other orders, or a smaller step_size."
    )


def _left_by_jackknife(result: Debiased, flat: FlatRound) -> str:
    """Name only the causes that this problem can have."""
    lead = "The jackknife cancels only the shift that is proportional to the gradients' variance"
    drift = result.plain.drift
    if drift is not None and (size := np.linalg.norm(drift)) > _MOST * _size(result):
        return (
            f"{lead}, and leaves the clients' drift, of size {size:.2g}; add orders, such as (1,)."
        )
    possible = {
        "the clients' drift": drift is None and flat.problem.optimum.gradient_size > 0,
        "a shift from sampling the clients": flat.sampled,
        "a shift from the round's own draws": bool(flat.dynamics.own_inputs),
        "a bias that does not scale with that variance, as under Adam or clipping": True,
    }
    left = ", or ".join(cause for cause, applies in possible.items() if applies)
    return f"{lead}, and leaves {left}; method='richardson' does not depend on the cause."


def failure_to_shrink(*levels: Result | Prediction) -> str:
    """Say so if the bias at two step sizes does not follow them, and otherwise return ""."""
    (step, small), (larger, large) = sorted((r.settings["step_size"], _size(r)) for r in levels)
    if large >= small * (larger / step) ** _LOWEST_ORDER:
        return ""
    return (
        f"The bias does not shrink with the step as an extrapolation needs: it is {large:.2g} at "
        f"step_size={larger:g}, and {small:.2g} at {step:g}. Unequal local steps, unequal "
        "participation, clipping or privacy noise can cause such a bias, and then it takes "
        "another algorithm to remove it."
    )
