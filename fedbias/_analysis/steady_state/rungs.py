"""Setting a run up with the most analysis that is valid, and that costs less than it saves.

A noise-free round can be unstable or have no derivative while the noisy one is stationary. So
where analysis fails, pilot chains decide, and only they can show that the iterates diverge.
"""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch

from fedbias._analysis.linearise.linearise import expected_work
from fedbias._analysis.linearise.outcome import Linearisation, Unresolved, Unstable
from fedbias._analysis.pilots import fitting
from fedbias._analysis.pilots.covariates import OperatingPoint
from fedbias._analysis.pilots.forgetting import SNAPSHOTS
from fedbias._analysis.pilots.pilot import SETTLED, Pilot, Settled, Still, Unsettled, pilot_chains
from fedbias._base.progress import Progress
from fedbias._base.random.probes import Probe
from fedbias._contracts.algorithm import State
from fedbias._engine.runner import RunawayError
from fedbias._model.problem import Problem
from fedbias._model.round.cohort import cheapest
from fedbias._model.round.cost import count_cost
from fedbias._model.round.dynamics import Dynamics
from fedbias._model.round.flat import FlatRound
from fedbias._model.round.inputs import at

from . import refusals
from .chance import one_round_spread
from .controls import Control, FittedControl, LinearControl
from .outcomes import (
    Deterministic,
    Linearised,
    Piloted,
    Setup,
    Skipped,
    SteadyState,
    analysed,
    expected_spread,
    find_steady_state,
    guessed,
    summed_round_off,
)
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
    """What a run asks of its set-up.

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
    return _Builder(steady.flat, Needs()).piloted(steady, steady.obstacle)[0]


@torch.no_grad()
def set_up(problem: Problem, derived: bool, needs: Needs) -> Setup:
    """Return `stable_steady_state`, with all that a run can use, and none that would not pay."""
    builder = _Builder(FlatRound(problem), needs)
    steady = _checked(builder.analysed_if_it_pays(), derived)
    if steady.flat is not builder.flat:
        builder = _Builder(steady.flat, needs)
    return builder.set_up(steady)


def _checked(steady: SteadyState, derived: bool) -> SteadyState:
    """Refuse what needs no pilot to be refused, or move to a step size that is in no doubt."""
    problem = steady.problem
    reach = problem.step_size * problem.federation.local_steps * problem.optimum.smallest_curvature
    if derived and refusals.in_doubt(steady):
        steady = refusals.smaller_stable(problem) or steady
    flat, problem, found = steady.flat, steady.problem, steady.found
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


class _Builder:
    """Sets up a run of the round `flat`."""

    def __init__(self, flat: FlatRound, needs: Needs) -> None:
        self.flat, self._needs, x = flat, needs, flat.problem.optimum.point
        self._dynamics: Dynamics = (
            flat.dynamics if needs.all_clients else cheapest(flat.dynamics, x)
        )

    def analysed_if_it_pays(self) -> SteadyState:
        """Linearise if that is cheaper than a pilot, or gives what a pilot cannot; else guess."""
        flat, profile = self.flat, self._dynamics.profile
        analysis = expected_work(flat) * flat.profile.cost.work(1)
        if self._needs.analysis or analysis <= _FREE_ANALYSIS:
            return analysed(flat)
        guess = guessed(flat, Skipped("a linearisation would cost more than it saves"))
        rounds = 2 * SETTLED * max(guess.mixing_time, self._slowest_client())
        if not guess.spread or analysis <= rounds * profile.cost.work(pilot_chains(profile)):
            return analysed(flat)
        unfit = self._dynamics is flat.dynamics and self._regressors(guess) is None
        return analysed(flat) if unfit else guess

    def set_up(self, steady: SteadyState) -> Setup:
        """Rely on the linearisation where it holds, and on pilot chains elsewhere."""
        transient: int | None = 0
        if steady.linearisation is not None and steady.problem.federation.start is not None:
            transient = approach(steady)
        if transient is None:  # the start leads elsewhere, so the fixed point is no guide
            steady, transient = guessed(self.flat, refusals.ASTRAY), 0
        if steady.linearisation is None:
            return self._fitted(*self.piloted(steady, steady.obstacle))
        events = bool(self._dynamics.events)
        reason = "a prediction is poor or dear here, or the estimator needs none"
        reason = "the round has events, such as sampled clients" if events else reason
        setup = self._outcome(Linearised, steady, reason, transient)
        if not steady.spread or (self._needs.analysis and not events):
            return setup
        far = is_far_from_linear(steady) or is_held_by_its_bend(steady)
        if not (far or events) or self._regressors(steady) is None:
            return setup
        if far:
            reason = "the noise takes the round far from its linearisation"
            return self._fitted(*self.piloted(steady, reason))
        if (rounds := _GATHERED * steady.mixing_time) > self._longest(steady):
            return setup
        try:
            with Progress(self._needs.progress) as progress:
                pool = self._pilot(steady.point, progress).gather(math.ceil(rounds))
        except RunawayError as error:
            raise refusals.escaped(error) from None
        return self._fitted(setup, pool)

    @torch.no_grad()
    def piloted(self, steady: SteadyState, reason: str) -> tuple[Setup, list[State]]:
        """Let pilot chains judge the steady state, and return their stationary states too."""
        flat, start = self.flat, steady.start
        if not steady.spread:
            start, kick = start.clone(), flat.random(1, Probe.PILOT)[0, : flat.dim]
            start[: flat.dim] += _KICK * flat.length(start) * kick
        limits = self._longest(steady), self._slowest_client(), steady.mixing_time
        try:
            with Progress(self._needs.progress) as progress:
                verdict = self._pilot(start, progress).judge(*limits, refusals.in_doubt(steady))
        except RunawayError as error:
            raise refusals.exploded(steady, error) from None
        if isinstance(verdict, Still):
            return self._at_rest(steady, reason, verdict), []
        # Round-off can set chaotic chains apart, but they are not independent.
        last = flat.pack(self._dynamics.whole(verdict.pool[-1]))[0]
        is_random = bool(steady.spread or one_round_spread(flat, last))
        if isinstance(verdict, Settled):
            if is_random:
                steady = self._amid(steady, verdict.pool, verdict.mixing_time)
                return self._outcome(Piloted, steady, reason, verdict.arrival), verdict.pool
            verdict = Unsettled(2 * verdict.arrival, "x had not come to rest", math.inf, [])
        if self._needs.burn_in is None or not is_random:
            raise refusals.unsettled(steady, reason, verdict, is_random)
        guess = steady.mixing_time if math.isinf(verdict.mixing_time) else verdict.mixing_time
        steady = self._amid(steady, verdict.pool, max(verdict.rounds / SETTLED, guess))
        overruled = dataclasses.replace(verdict, pool=[])
        return self._outcome(Piloted, steady, reason, 0, unsettled=overruled), []

    def _outcome(
        self, kind: type[Setup], steady: SteadyState, reason: str, transient: int, **own: Any
    ) -> Setup:
        """Return `steady` as a set-up of that `kind`, unless nothing is random."""
        found, control = steady.found, Control()
        # The derivative acts on every client's noise, which a cohort does not draw.
        if isinstance(found, Linearisation) and self._dynamics is self.flat.dynamics:
            control = LinearControl(self.flat, found)
        if not steady.spread:
            kind, reason = Deterministic, "nothing is random"
        return kind(
            **vars(steady),
            dynamics=self._dynamics,
            control=control,
            reason=reason,
            transient=transient,
            **own,
        )

    def _amid(self, steady: SteadyState, pool: list[State], mixing_time: float) -> SteadyState:
        """Return the steady state that the states of pilot chains show."""
        flat, x = self.flat, torch.stack([state["x"] for state in pool])
        spread = float(x.std(1).mean(0).max()) or steady.spread or float(flat.x_scale.max())
        steady = dataclasses.replace(steady, mixing_time=mixing_time, spread=spread)
        if steady.linearisation is not None:
            return steady
        point = flat.pack(self._dynamics.whole(pool[-1]))[0]
        point[: flat.dim] = x.mean((0, 1)) / flat.x_scale
        round_off = summed_round_off(flat, point, mixing_time)
        return dataclasses.replace(steady, point=point, round_off=round_off)

    def _at_rest(self, steady: SteadyState, reason: str, verdict: Still) -> Setup:
        """Return the set-up for chains that have stopped, though chance may yet move them."""
        if steady.linearisation is not None:
            return self._outcome(Linearised, steady, reason, verdict.rounds // 2)
        flat, point, time = self.flat, verdict.point, verdict.rounds / SETTLED
        round_off = summed_round_off(flat, point, verdict.rounds)
        round_off += verdict.resolution * float(flat.x_scale.max())
        spread = expected_spread(flat, point, time)
        rest = SteadyState(flat, point, time, spread, round_off, steady.found)
        return self._outcome(Piloted, rest, reason, verdict.rounds // 2)

    def _pilot(self, start: torch.Tensor, progress: Progress) -> Pilot:
        return Pilot(self.flat, self._dynamics, start, self._needs.compile, progress)

    def _longest(self, steady: SteadyState) -> float:
        """Return the rounds that a pilot may take."""
        cost, chains = self._dynamics.profile.cost, pilot_chains(self._dynamics.profile)
        seconds, affordable = cost.seconds(chains), _PILOT_WORK / cost.work(chains)
        slow = max(_PILOT_TIMES * max(steady.mixing_time, self._slowest_client()), _PILOT_ROUNDS)
        slow = slow if slow <= affordable else min(_PILOT_ROUNDS, affordable)
        longest = max(_PILOT_SECONDS / seconds, slow)
        if refusals.in_doubt(steady) and refusals.overshoots(steady.problem):
            longest = _BRIEF_SECONDS / seconds
        if self._needs.burn_in is None:
            return longest
        return min(longest, max(_BURN_INS * self._needs.burn_in, _UNNOTICED_SECONDS / seconds))

    def _slowest_client(self) -> float:
        """Return the rounds between the rarest client's turns, if clients have a state."""
        counts = self.flat.dynamics.expected_counts()
        return 1 / float(counts[counts > 0].min()) if self.flat.dynamics.client_entries else 0.0

    def _regressors(self, steady: SteadyState) -> fitting.Regressors | None:
        flat, profile = self.flat, self._dynamics.profile
        states = pilot_chains(profile) * min(SNAPSHOTS, Pilot.kept(flat, profile))
        if not fitting.may_fit(flat.dim, states):
            return None
        return fitting.affordable(OperatingPoint(self._dynamics, flat.dynamics, steady.x), states)

    def _fitted(self, setup: Setup, pool: list[State]) -> Setup:
        """Return the set-up with a response fitted on `pool`, if one can be."""
        if not pool or (regressors := self._regressors(setup)) is None:
            return setup
        if (fitted := fitting.fit(regressors, pool, setup.mixing_time)) is None:
            return setup
        state, inputs = self._dynamics.init(setup.x), at(self._dynamics.probe(Probe.FIT, 1), 0)
        cost = count_cost(lambda: fitted.control(state, inputs), setup.profile.cost.batched)
        return dataclasses.replace(setup, control=FittedControl(fitted, cost, setup.control))
