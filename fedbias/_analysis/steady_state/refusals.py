"""The errors for iterates that have no stationary law, or none within reach."""

import math

from fedbias._analysis.linearise.outcome import Unstable
from fedbias._analysis.pilots.pilot import Unsettled
from fedbias._base.errors import DivergenceError, FedbiasError, NotSmoothError, SettingError
from fedbias._engine.runner import RunawayError
from fedbias._model.problem import Problem, cautious_step_size, rounded_down

from .outcomes import SteadyState, find_steady_state

ASTRAY = Unstable("from this start the noise-free path does not approach the fixed point")

_ATTEMPTS, _SMALLER = 6, 3  # step sizes that are tried, and the factor between them
_BOLD = 4  # times the cautious step size, which is the first of them at most
_NEARER = "start nearer the optimum, or lower step_size"
_OVERSHOOT = 2  # step size times curvature, past which a local step makes things worse


def diverged(problem: Problem, reason: str, advice: str = "") -> DivergenceError:
    """Word the error for iterates that run away; by default, advise a stable step size."""
    return DivergenceError(
        f"The iterates diverge at step_size={problem.step_size:g}: {reason}; "
        f"{advice or _stable_step(problem)}."
    )


def exploded(steady: SteadyState, error: RunawayError) -> DivergenceError:
    """Word the error for pilot chains that ran away."""
    problem, rounds = steady.problem, f"by round {error.rounds:,}"
    if steady.linearisation is not None:
        if problem.federation.start is not None:
            reason = f"from this start a chain ran away {rounds}"
            return diverged(problem, reason, _NEARER)
        return escaped(error)
    if isinstance(steady.found, Unstable):
        reason = f"{steady.obstacle}, and a chain ran away {rounds}"
        return diverged(problem, reason, _advice(steady))
    return diverged(problem, f"a chain ran away {rounds}")


def escaped(error: RunawayError) -> DivergenceError:
    """Word the error for a chain that left the basin of a stable fixed point."""
    return DivergenceError(
        f"The iterates diverge at step_size={error.step_size:g}: the noise drove a chain out of "
        f"the stable region by round {error.rounds:,}; try step_size={error.step_size / 4:.2g} or "
        "less."
    )


def unsettled(
    steady: SteadyState, obstacle: str, verdict: Unsettled, is_random: bool
) -> FedbiasError:
    """Word the error for pilot chains that stayed finite, and did not settle."""
    problem, unstable = steady.problem, in_doubt(steady)
    symptom = f"{verdict.symptom} after {verdict.rounds:,} rounds"
    lead = f"The iterates do not settle at step_size={problem.step_size:g}: {obstacle}"
    if not is_random:
        if unstable:
            reason = "and there is no noise to average over"
            return DivergenceError(f"{lead}, {reason}; {_advice(steady)}.")
        return NotSmoothError(
            f"There is no noise to average over, {obstacle}, and {symptom}; "
            "fedbias.trajectory shows the path."
        )
    if unstable and (math.isinf(verdict.mixing_time) or overshoots(problem)):
        return DivergenceError(f"{lead}, and with the noise on, {symptom}; {_advice(steady)}.")
    time = (
        ""
        if math.isinf(verdict.mixing_time)
        else f", and its mixing time is about {verdict.mixing_time:,.0f}"
    )
    return SettingError(
        f"The iterates would not mix within the budget: in pilot chains, {symptom}{time}; "
        "give burn_in and rounds to measure them all the same."
    )


def ill_conditioned(problem: Problem) -> SettingError:
    """Word the error for a direction in which a round moves too little to be seen."""
    return SettingError(
        "The problem is so ill-conditioned at this step size that the iterates would not mix "
        f"within any budget; raise step_size, or {problem.federation.objective.advice}."
    )


def in_doubt(steady: SteadyState) -> bool:
    """Say whether the noise-free round gives reason to think that the iterates diverge."""
    unknown = steady.linearisation is None and overshoots(steady.problem)
    return isinstance(steady.found, Unstable) or unknown


def overshoots(problem: Problem) -> bool:
    """Say whether some client's local step near the optimum makes things worse."""
    return problem.step_size * problem.optimum.largest_curvature > _OVERSHOOT


def smaller_stable(problem: Problem) -> SteadyState | None:
    """Return the steady state at a smaller step size at which nothing is in doubt, if any."""
    first = min(problem.step_size / 2, _BOLD * cautious_step_size(problem.federation))
    for attempt in range(_ATTEMPTS):
        steady = find_steady_state(problem.at(rounded_down(first / _SMALLER**attempt)))
        if not in_doubt(steady):
            return steady
    return None


def _advice(steady: SteadyState) -> str:
    return _NEARER if steady.found is ASTRAY else _stable_step(steady.problem)


def _stable_step(problem: Problem) -> str:
    if (smaller := smaller_stable(problem)) is None:
        return "no smaller step size that was tried is stable either"
    if smaller.linearisation is None:
        return f"try step_size={smaller.problem.step_size:g}"
    return f"step_size={smaller.problem.step_size:g} is stable"
