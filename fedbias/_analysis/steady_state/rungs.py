"""Climbing to the highest rung that is valid, and that costs less than it saves.

A noise-free round can be unstable or have no derivative while the noisy one is stationary. So
where analysis fails, pilot chains decide, and only they can show that the iterates diverge.
"""

import dataclasses
import math
from dataclasses import dataclass

import torch

from fedbias._analysis.linearise.linearise import expected_work
from fedbias._analysis.linearise.outcome import Unresolved, Unstable
from fedbias._analysis.pilots import fitting
from fedbias._analysis.pilots.covariates import OperatingPoint
from fedbias._analysis.pilots.forgetting import SNAPSHOTS
from fedbias._analysis.pilots.pilot import (
    SETTLED,
    Exploded,
    Pilot,
    Settled,
    Still,
    Unsettled,
    pilot_chains,
)
from fedbias._base.progress import Progress
from fedbias._base.random.probes import Probe
from fedbias._contracts.algorithm import State
from fedbias._model.problem import Problem
from fedbias._model.round.cohort import cheapest
from fedbias._model.round.flat import FlatRound
from fedbias._model.round.inputs import at

from . import refusals
from .chance import one_round_spread
from .outcomes import SteadyState, analysed, find_steady_state, guessed, summed_round_off
from .reach import approach, is_far_from_linear, is_held_by_its_bend, variance_explodes

_NOISE_CHECK_WORK = 2e6  # spent on testing what a noise model declares
_UNSEEN_PULL = 1e-6  # of the distance, in a round: a direction so slow is lost in a solve
_FREE_ANALYSIS = 2e9  # work that nobody minds
_GATHERED = 4  # mixing times, after half of which chains have nearly their whole spread
_BRIEF_SECONDS = 10.0  # a pilot of local steps that overshoot, which is rarely what was meant
_BURN_INS, _UNNOTICED_SECONDS = 4, 3.0  # a pilot whose verdict the caller has overruled
_KICK = 1e-3  # units: it tips a chain with no noise off an unstable fixed point
# A pilot may last so many seconds by the cost model, of which compiling saves most. Within so much
# work, it may also last so many guessed mixing times, or rounds.
_PILOT_SECONDS, _PILOT_WORK, _PILOT_TIMES, _PILOT_ROUNDS = 60.0, 5e11, 4 * SETTLED, 8192


@dataclass(frozen=True)
class Needs:
    """What a run asks of its steady state.

    Attributes:
        burn_in: The caller's, which limits the pilot and overrules its verdict.
        analysis: Whether the linearisation is needed at any cost.
        all_clients: Whether every client must be computed in every round.
        compile: As in `run`; None is "auto".
        progress: Likewise.
    """

    burn_in: int | None = None
    analysis: bool = False
    all_clients: bool = False
    compile: bool | None = None
    progress: bool | None = None


def stable_steady_state(problem: Problem, derived: bool = False) -> SteadyState:
    """Linearise `problem`, at a smaller step size if its own was `derived` and is unstable.

    Raises:
        DivergenceError: If the iterates have no stationary law.
    """
    steady = _checked(find_steady_state(problem), derived)
    if not refusals.in_doubt(steady):
        return steady
    return _judged(_with_simulation(steady, Needs()), Needs())[0]


@torch.no_grad()
def steady_state_for_run(problem: Problem, derived: bool, needs: Needs) -> SteadyState:
    """Return `stable_steady_state`, with all that a run can use, and without what would not pay."""
    flat = FlatRound(problem)
    steady = _with_simulation(guessed(flat, "a linearisation would cost more than it saves"), needs)
    if needs.analysis or _analysis_pays(steady):
        steady = dataclasses.replace(analysed(flat), simulated=steady.simulated)
    steady = _checked(steady, derived)
    if steady.flat is not flat:
        steady = _with_simulation(steady, needs)
    if steady.linearisation is not None and problem.federation.start is not None:
        steady = _from_start(steady)
    if steady.linearisation is None:
        return _fitted(*_judged(steady, needs))
    if not steady.spread or (needs.analysis and not steady.dynamics.events):
        return steady
    far = is_far_from_linear(steady) or is_held_by_its_bend(steady)
    if not (far or steady.dynamics.events) or _regressors(steady) is None:
        return steady
    if far:
        obstacle = "the noise takes the round far from its linearisation"
        return _fitted(*_judged(dataclasses.replace(steady, obstacle=obstacle), needs))
    with Progress(needs.progress) as progress:
        rounds = _GATHERED * steady.mixing_time
        if rounds > _longest(steady, needs):
            return steady
        pool = _pilot(steady, needs, progress, steady.point).gather(math.ceil(rounds))
    if isinstance(pool, Exploded):
        raise refusals.escaped(problem, pool.rounds)
    return _fitted(steady, pool)


def _from_start(steady: SteadyState) -> SteadyState:
    """Allow for the way from a given start; if it leads elsewhere, the fixed point is no guide."""
    if (rounds := approach(steady)) is not None:
        return dataclasses.replace(steady, approach=rounds)
    found = Unstable("from this start the noise-free path does not approach the fixed point")
    stray = guessed(steady.flat, found.reason, found)
    return dataclasses.replace(stray, approach=None, simulated=steady.simulated)


def _checked(steady: SteadyState, derived: bool) -> SteadyState:
    """Refuse what needs no pilot to be refused, or move to a step size that is in no doubt."""
    problem, found = steady.problem, steady.found
    reach = problem.step_size * problem.federation.local_steps * problem.optimum.smallest_curvature
    if derived and refusals.in_doubt(steady):
        steady = refusals.smaller_stable(problem) or steady
        problem, found = steady.problem, steady.found
    flat = steady.flat
    slow = reach < _UNSEEN_PULL and not refusals.overshoots(problem)
    if slow and isinstance(found, Unstable | Unresolved):
        raise refusals.ill_conditioned(problem)
    if isinstance(found, Unstable) and _holds_with_noise(flat, found):
        raise refusals.diverged(problem, found.reason)
    flat.dynamics.noise_check(problem.optimum.point).once(_NOISE_CHECK_WORK)
    return steady


def _holds_with_noise(flat: FlatRound, found: Unstable) -> bool:
    """Say whether an instability is certain, or is one of the second moment however far out."""
    if found.certain or found.stable_mean is None:
        return found.certain
    return variance_explodes(flat, found.stable_mean)


def _with_simulation(steady: SteadyState, needs: Needs) -> SteadyState:
    if needs.all_clients:
        return steady
    flat = steady.flat
    return dataclasses.replace(
        steady, simulated=(d := cheapest(flat.dynamics, steady.x), d.profile)
    )


def _analysis_pays(guess: SteadyState) -> bool:
    """Say whether a linearisation is cheaper than a pilot, or gives what a pilot cannot."""
    cost, chains = guess.profile.cost, pilot_chains(guess.profile)
    pilot = 2 * SETTLED * max(guess.mixing_time, _slowest_client(guess)) * cost.work(chains)
    analysis = expected_work(guess.flat) * guess.flat.profile.cost.work(1)
    if not guess.spread or analysis <= max(pilot, _FREE_ANALYSIS):
        return True
    return guess.dynamics is guess.flat.dynamics and _regressors(guess) is None


@torch.no_grad()
def _judged(steady: SteadyState, needs: Needs) -> tuple[SteadyState, list[State]]:
    """Let pilot chains judge the steady state, and return their stationary states too."""
    flat, start = steady.flat, steady.start
    if not steady.spread:
        start = start.clone()
        start[: flat.dim] += _KICK * flat.length(start) * flat.random(1, Probe.PILOT)[0, : flat.dim]
    with Progress(needs.progress) as progress:
        pilot = _pilot(steady, needs, progress, start)
        limits = _longest(steady, needs), _slowest_client(steady), steady.mixing_time
        verdict = pilot.judge(*limits, refusals.in_doubt(steady))
    if isinstance(verdict, Exploded):
        raise refusals.exploded(steady, verdict)
    if isinstance(verdict, Still):
        return _at_rest(steady, verdict), []
    # Round-off can set chaotic chains apart, but they are not independent.
    last = flat.pack(steady.dynamics.whole(verdict.pool[-1]))[0]
    is_random = bool(steady.spread or one_round_spread(flat, last))
    if isinstance(verdict, Settled):
        if is_random:
            return _amid(steady, verdict.pool, verdict.mixing_time, verdict.arrival), verdict.pool
        verdict = Unsettled(2 * verdict.arrival, "x had not come to rest", math.inf, verdict.pool)
    if needs.burn_in is None or not is_random:
        raise refusals.unsettled(steady, verdict, is_random)
    guess = steady.mixing_time if math.isinf(verdict.mixing_time) else verdict.mixing_time
    steady = dataclasses.replace(steady, unsettled=dataclasses.replace(verdict, pool=[]))
    return _amid(steady, verdict.pool, max(verdict.rounds / SETTLED, guess), 0), []


def _amid(steady: SteadyState, pool: list[State], mixing_time: float, arrival: int) -> SteadyState:
    """Return the steady state that the states of pilot chains show."""
    flat, x = steady.flat, torch.stack([state["x"] for state in pool])
    spread = float(x.std(1).mean(0).max()) or steady.spread or flat.units["x"]
    steady = dataclasses.replace(
        steady, mixing_time=mixing_time, spread=spread, approach=0, arrival=arrival
    )
    if steady.linearisation is not None:
        return steady
    point = flat.pack(steady.dynamics.whole(pool[-1]))[0]
    point[: flat.dim] = x.mean((0, 1)) / flat.x_scale
    round_off = summed_round_off(flat, point, mixing_time)
    return dataclasses.replace(steady, point=point, round_off=round_off)


def _at_rest(steady: SteadyState, verdict: Still) -> SteadyState:
    """Return the steady state of chains that have stopped, though chance may yet move them."""
    if steady.linearisation is not None:
        return steady
    flat, point, time = steady.flat, verdict.point, verdict.rounds / SETTLED
    return dataclasses.replace(
        steady,
        point=point,
        mixing_time=time,
        spread=one_round_spread(flat, point) * math.sqrt(1 + time / 2),
        round_off=summed_round_off(flat, point, verdict.rounds) + verdict.blur * flat.units["x"],
        arrival=verdict.rounds // 2,
    )


def _pilot(steady: SteadyState, needs: Needs, progress: Progress, start: torch.Tensor) -> Pilot:
    return Pilot(steady.flat, steady.dynamics, steady.profile, start, needs.compile, progress)


def _longest(steady: SteadyState, needs: Needs) -> float:
    """Return the rounds that a pilot may take."""
    cost, chains = steady.profile.cost, pilot_chains(steady.profile)
    slow = max(_PILOT_TIMES * max(steady.mixing_time, _slowest_client(steady)), _PILOT_ROUNDS)
    slow = (
        slow
        if slow * cost.work(chains) <= _PILOT_WORK
        else min(_PILOT_ROUNDS, _PILOT_WORK / cost.work(chains))
    )
    longest = max(_PILOT_SECONDS / cost.seconds(chains), slow)
    if refusals.in_doubt(steady) and refusals.overshoots(steady.problem):
        longest = _BRIEF_SECONDS / cost.seconds(chains)
    if needs.burn_in is None:
        return longest
    return min(longest, max(_BURN_INS * needs.burn_in, _UNNOTICED_SECONDS / cost.seconds(chains)))


def _slowest_client(steady: SteadyState) -> float:
    """Return the rounds between the rarest client's turns, if clients have a state."""
    counts, has_rows = steady.flat.dynamics.expected_counts(), steady.flat.dynamics.client_entries
    return 1 / float(counts[counts > 0].min()) if has_rows else 0.0


def _regressors(steady: SteadyState) -> tuple[OperatingPoint, fitting.Regressors] | None:
    flat, profile = steady.flat, steady.profile
    states = pilot_chains(profile) * min(SNAPSHOTS, Pilot.kept(flat, profile))
    if not fitting.may_fit(flat.dim, states):
        return None
    near = OperatingPoint(steady.dynamics, flat.dynamics, steady.x)
    found = fitting.affordable(near, profile, states)
    return None if found is None else (near, found)


def _fitted(steady: SteadyState, pool: list[State]) -> SteadyState:
    """Return the steady state with a response fitted on `pool`, if one can be."""
    if not pool or (found := _regressors(steady)) is None:
        return steady
    dynamics, profile = steady.dynamics, steady.profile
    if (fitted := fitting.fit(*found, profile, pool, steady.mixing_time)) is None:
        return steady
    inputs = at(dynamics.probe(Probe.FIT, 1), 0)
    profile = fitting.with_control(profile, fitted, dynamics.init(steady.x), inputs)
    return dataclasses.replace(steady, fitted=fitted, simulated=(dynamics, profile))
