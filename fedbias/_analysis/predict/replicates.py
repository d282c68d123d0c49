"""A prediction over more outcomes than can be listed, as the mean over balanced samples of them."""

import copy
import dataclasses

import torch

from fedbias._analysis.linearise.linearise import linearise
from fedbias._analysis.linearise.outcome import Linearisation
from fedbias._analysis.steady_state.outcomes import SteadyState
from fedbias._base.errors import PredictionError
from fedbias._base.random.probes import Probe
from fedbias._model.round import designs
from fedbias._model.round.scenarios import Scenarios

from .law import REPLICATES, Effort, Law
from .second_order import NoiseDirections, dense_work, second_order
from .validity import USE_RUN

_FEWEST_ROWS = 16  # of a sample, for the jackknife to leave far less than the standard error
_MOST_ROWS = 2**14  # drawing a sample then takes as long as using it
_GROWTH = 4  # of a sample, from one stage to the next
_FIRST_STAGE = 6e8  # work: about what the replicates' overheads come to anyway
_OVERHEAD = 4  # second derivatives that linearising a replicate is worth


def averaged_over(steady: SteadyState, scenarios: Scenarios) -> SteadyState:
    """Return `steady` with the fixed point and the response of the mean over `scenarios`."""
    flat = steady.flat.averaging(scenarios)
    near = copy.copy(flat)
    near.origin = steady.point  # it already holds what the start conserves
    found = linearise(near, second_moment=False)
    if not isinstance(found, Linearisation):
        raise PredictionError(
            f"The bias cannot be predicted: averaged over {scenarios.size:,} outcomes of the "
            f"round's events, {found.reason}; {USE_RUN}."
        )
    return dataclasses.replace(
        steady, flat=flat, point=found.point, round_off=found.round_off, found=found
    )


def first_rows(steady: SteadyState, directions: int) -> int:
    """Return the size of the first samples."""
    events = steady.flat.dynamics.events
    rows = designs.rows_near(events, _FEWEST_ROWS)
    while rows < _FEWEST_ROWS:
        rows *= 2
    while (more := _grown(steady, rows)) > rows and work(steady, more, directions) < _FIRST_STAGE:
        rows = more
    return rows


def work(steady: SteadyState, rows: int, directions: int) -> float:
    """Return the work of all the replicates, with samples of `rows` outcomes."""
    return REPLICATES * dense_work(steady, 2 * rows, directions + _OVERHEAD)


def replicates(steady: SteadyState, directions: NoiseDirections, rows: int, *key: int) -> list[Law]:
    """Expand the mean round of each of some independent samples, which `key` selects.

    The terms are not linear in a sample's means, which leaves a bias of order 1 / rows that no
    number of replicates would lower. The jackknife over each pair of samples removes it.
    """
    found, dynamics = [], steady.flat.dynamics
    for pair in range(REPLICATES // 2):
        one, other = (
            Scenarios.balanced(dynamics, rows, Probe.REPLICATES, *key, pair, k) for k in range(2)
        )
        *halves, whole = (
            second_order(averaged_over(steady, sample), directions)
            for sample in (one, other, one.joined(other))
        )
        for half, rest in (halves, halves[::-1]):
            names = ("drift", "shift", "covariance")
            drift, shift, covariance = (2 * whole.average(n) - rest.average(n) for n in names)
            found.append(half.but(drift, shift, covariance, half.average("long_run")))
    return found


def replicated_law(steady: SteadyState, directions: NoiseDirections, effort: Effort) -> Law:
    """Expand the mean round of each sample, with larger samples or more until they agree."""
    rows, spent, stage = first_rows(steady, directions.count), 0.0, 0
    found: list[Law] = []
    while True:
        found += replicates(steady, directions, rows, effort.seed, stage)
        covariance = torch.stack([each.average("covariance") for each in found]).mean(0)
        estimates = [each.estimates[0] for each in found]
        law = dataclasses.replace(found[0], estimates=estimates, covariance=covariance)
        spent, stage = spent + work(steady, rows, directions.count), stage + 1
        more = _grown(steady, rows)
        grown = spent + work(steady, more, directions.count)
        if effort.is_spent(spent) or effort.is_met(law, spent):
            return law
        if more > rows and grown <= _GROWTH * effort.next_stop(spent) and grown <= effort.work:
            rows, found = more, []


def _grown(steady: SteadyState, rows: int) -> int:
    wanted = min(_GROWTH * rows, _MOST_ROWS)
    return max(rows, designs.rows_near(steady.flat.dynamics.events, wanted))
