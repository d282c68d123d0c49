"""Choosing how a law is found: exactly, over samples of the events, or from chains."""

import math

from fedbias._analysis.steady_state.outcomes import SteadyState
from fedbias._base.errors import PredictionError
from fedbias._model.round import designs
from fedbias._model.round.scenarios import Scenarios

from . import recursion, replicates
from .law import Effort, Law
from .second_order import (
    LARGEST_STATE,
    NoiseDirections,
    dense_work,
    fewest_directions,
    is_still,
    second_order,
    where_differentiable,
)
from .validity import USE_RUN, differentiable, differentiating

EXACT, REPLICATED, CHAINS = "exact", "replicated", "chains"

_CHECKS = 100  # second derivatives of one outcome that the checks of a prediction are worth
_MOST_LISTED = 2**17  # outcomes; listing more takes seconds by itself
# Work. Outcomes often share their local steps, and then cost a fraction of what is counted.
_WORTH_LISTING, _WORTH_REPLICATING = 1e11, 8e10


def find_law(steady: SteadyState, effort: Effort) -> Law:
    """Return the stationary law to second order, by the route that `choose_route` takes."""
    if is_still(steady):
        return second_order(steady)
    route, directions = choose_route(steady, effort)
    if route == CHAINS:
        return recursion.sampled_law(where_differentiable(steady), effort)
    assert directions is not None
    if route == REPLICATED:
        return replicates.replicated_law(steady, directions, effort)
    return second_order(listed(steady), directions)


def listed(steady: SteadyState) -> SteadyState:
    """Return `steady` as the mean over all the outcomes of its events."""
    if steady.flat.scenarios.exact:
        return steady
    return replicates.averaged_over(steady, Scenarios.listed(steady.flat.dynamics))


def choose_route(
    steady: SteadyState, effort: Effort, chains: bool = True
) -> tuple[str, NoiseDirections | None]:
    """Return the most precise route that is affordable, and the directions that it needs.

    Raises:
        PredictionError: If every route that `effort` and `chains` allow takes too much work.
    """
    differentiable(steady)
    route = _route(steady, fewest_directions(steady), effort, chains)
    if route == CHAINS:
        return route, None
    with differentiating():
        directions = NoiseDirections(where_differentiable(steady))
    return _route(steady, directions.count, effort, chains), directions


def _route(steady: SteadyState, directions: int, effort: Effort, chains: bool) -> str:
    events, works = steady.flat.dynamics.events, {}
    outcomes = designs.count(events)
    if effort.method != "sampled" and outcomes <= _MOST_LISTED:
        works[EXACT] = dense_work(steady, outcomes, directions)
    if effort.method != "exact" and events:
        rows = replicates.first_rows(steady, directions)
        works[REPLICATED] = replicates.work(steady, rows, directions)
    if effort.method != "exact" and chains:
        works[CHAINS] = recursion.least_work(steady)
    checks = dense_work(steady, 1, _CHECKS) - dense_work(steady, 1, 0)
    left = effort.work - (checks if math.isfinite(checks) else 0)
    affordable = {route: work for route, work in works.items() if work <= left}
    if not affordable:
        raise _too_large(steady, effort, outcomes, chains)
    worth = {EXACT: _WORTH_LISTING if events else math.inf, REPLICATED: _WORTH_REPLICATING}
    preferred = (
        route for route, limit in worth.items() if affordable.get(route, math.nan) <= limit
    )
    return next(preferred, min(affordable, key=affordable.__getitem__))


def _too_large(
    steady: SteadyState, effort: Effort, outcomes: float, chains: bool
) -> PredictionError:
    flat = steady.flat
    job = f"a state of {flat.size:,} numbers, and a round of {flat.profile.smooth_cost.numbers:,}"
    if effort.method != "exact" and chains:
        return PredictionError(
            f"The prediction is too large a job, even by sampling: {job}, that takes "
            f"{steady.mixing_time:,.0f} rounds to mix; {USE_RUN}."
        )
    if flat.size > LARGEST_STATE:
        job = f"the state has {flat.size:,} numbers, and the limit is {LARGEST_STATE:,}"
    elif outcomes > 1:
        job += f", with {f'{outcomes:,.0f}' if outcomes <= _MOST_LISTED else 'countless'} outcomes"
    return PredictionError(
        f"An exact prediction is too large a job: {job}; fedbias.predict samples by default "
        f"where it must, and {USE_RUN}."
    )
