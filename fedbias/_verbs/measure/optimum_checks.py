"""The checks that a measured bias is taken from the right point."""

import numpy as np

from fedbias._analysis.steady_state.outcomes import SteadyState
from fedbias._model.optimum.search import strays
from fedbias._results.result import Diagnostic

from .losses import Segments
from .span import Estimate

_NEGLIGIBLE = 1e-3  # of the bias: an error in a given optimum that no reader would see


def check_optimum(
    steady: SteadyState, estimate: Estimate, segments: Segments
) -> dict[str, Diagnostic]:
    """Return the checks that apply. Chains that are at rest have no `segments`."""
    problem, optimum = steady.problem, steady.problem.optimum
    if problem.federation.given_optimum is not None:
        return {"optimum": _given(optimum.misplaced, estimate)}
    if (objective := problem.federation.objective).unique_optimum:
        return {}
    # An average shows a basin that noise in many directions hides; an iterate shows a short visit.
    tensor = optimum.point.new_tensor
    left = strays(objective, optimum, optimum.point + tensor(estimate.per_chain), optimum.local)
    if segments and not left:
        ends = np.concatenate([segment["last"][0] for segment in segments])
        left = strays(objective, optimum, steady.x + tensor(ends), False)
    if not left:
        return {"basin": Diagnostic(True, 0.0, 0.0)} if optimum.local else {}
    remedy = (
        "The chains have left the basin of the local optimum: descent from where they went does "
        "not return to it, so the bias includes the way to another. Lower step_size or the noise, "
        "or give the result's mean as start=, to measure from the optimum there."
    )
    return {"basin": Diagnostic(False, 1.0, 0.0, remedy)}


def _given(distance: float, estimate: Estimate) -> Diagnostic:
    allowed = float(np.linalg.norm([*estimate.stderr, *(_NEGLIGIBLE * estimate.bias)]))
    if distance <= allowed:
        return Diagnostic(True, distance, allowed)
    where = f"about {distance:.2g} from one" if np.isfinite(distance) else "none lies downhill"
    remedy = (
        f"The given optimum is not a root of the mean gradient ({where}), and the bias includes "
        "that distance; leave optimum out to have it searched for."
    )
    return Diagnostic(False, distance, allowed, remedy)
