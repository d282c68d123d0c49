"""Scoring one choice of settings at several step sizes, here or on a worker."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from fedbias._base.errors import DivergenceError, SettingError
from fedbias._base.settings import ForecastSettings
from fedbias._base.validate import EPS
from fedbias._contracts.objective import PooledFit
from fedbias._model.federation import resolve
from fedbias._model.optimum.search import Optimum
from fedbias._model.problem import Problem
from fedbias._verbs.sweep.task import REFUSED
from fedbias._verbs.sweep.workers import as_task

from . import scores
from .effort import Effort, work_per_round
from .ladder import Ladder
from .request import Length, Request, read_request
from .runs import Runs

COMPLETED, REACHED, MISSED, DIVERGED = "completed", "reached", "missed", "diverged"

_MARGIN = 2  # standard errors by which an error must be under the target, to count as under it
_LENGTHS_PER_DOUBLING = 16  # at which a search looks for the target: one every 4%
_SHORT_BLOCK = 16  # rounds of noise drawn at once, since a trial may end early
_OUTRUN = 1.5  # times the best trial's rounds, after which another is stopped
_FORGETTING = 4  # factors of e by which the first guess shrinks the start within the run
_ROUND_OFF = 16 * EPS  # relative to the optimum: errors below this are all alike


@dataclass(frozen=True)
class Goal:
    """The error to get under, as an rmse or `in_se`; None asks for the least."""

    target: float | None = None
    in_se: bool = False

    def error(self, errors: Tensor, fit: PooledFit | None) -> scores.Estimate:
        """Return the error that this goal is about."""
        if self.in_se:
            return scores.worst_coefficient(errors, fit)
        return scores.root_mean_square(errors)


@dataclass(frozen=True, eq=False)
class Trial:
    """One choice at one step size.

    Attributes:
        score: What the step size is chosen by: the error, or the rounds that the target takes.
        error: The error that the goal is about, and its standard error.
        numbers: Its columns in the table of trials.
    """

    step_size: float
    status: str
    score: float = math.inf
    error: scores.Estimate = (math.inf, 0.0)
    numbers: dict[str, float] = field(default_factory=dict)
    message: str = ""


@dataclass(frozen=True)
class Stage:
    """What to do with a choice.

    Attributes:
        rounds: The length of the runs; with a target, the longest.
        effort: Sets the number of runs, unless the settings do.
        guess: The step size to search from, if a better one than the usual is known.
        final: Whether to refine the step size even if the target is missed.
        tried: The step sizes that a stage like this one has scored, each with its score.
    """

    goal: Goal
    optimum: Optimum
    rounds: int
    effort: Effort
    guess: float | None = None
    final: bool = True
    tried: tuple[tuple[float, float], ...] = ()


@dataclass(frozen=True)
class Outcome:
    """A stage's trials, whether the best has worse ones on both sides, and its warnings."""

    trials: list[Trial]
    bracketed: bool = True
    warnings: list[list[str]] = field(default_factory=list)


def search(settings: ForecastSettings, stage: Stage) -> Outcome:
    """Try the settings' step size, or search for the best. All trials share their noise."""
    trials: list[Trial] = []
    with as_task() as warnings:
        federation = resolve(settings).with_optimum(stage.optimum)
        request = read_request(settings, federation)

        def score(step_size: float) -> float:
            reached = [_OUTRUN * t.numbers["rounds"] for t in trials if t.status == REACHED]
            problem, rounds = Problem(federation, step_size), stage.rounds
            trials.append(_trial(problem, request, stage, math.ceil(min([rounds, *reached]))))
            return trials[-1].score

        bracketed, ladder = True, Ladder(score, stage.tried)
        try:
            if settings.step_size is not None:
                score(settings.step_size)
            else:
                bracketed = ladder.bracket(stage.guess or _guess(stage, federation.local_steps))
                if stage.final or any(trial.status == REACHED for trial in trials):
                    ladder.refine()
        except SettingError as error:
            trials.append(Trial(settings.step_size or math.nan, REFUSED, message=str(error)))
    return Outcome(trials, bracketed, warnings)


def lengths_up_to(request: Request, rounds: int, per_doubling: int) -> list[Length]:
    """Return the lengths at which to look for a target; all the short ones are among them."""
    count = math.ceil(per_doubling * math.log2(rounds))
    found = {round(2 ** (k / per_doubling)) for k in range(count)} | {request.tail or 1, rounds}
    return [request.length(each) for each in sorted(found) if each >= (request.tail or 1)]


def is_under(error: scores.Estimate, target: float) -> bool:
    """Say whether an error is under `target` by more than luck."""
    return _bound(error) <= target


def _bound(error: scores.Estimate) -> float:
    return error[0] + _MARGIN * error[1]


def _guess(stage: Stage, local_steps: int) -> float:
    """Return a step size that forgets the start in time, if the stiffest client allows it."""
    slowest = stage.optimum.smallest_curvature * local_steps * stage.rounds / _FORGETTING
    return 1 / max(stage.optimum.largest_curvature, slowest)


def _trial(problem: Problem, request: Request, stage: Stage, rounds: int) -> Trial:
    runs, optimum, target = Runs(problem, request.correction), stage.optimum, stage.goal.target
    chains = stage.effort.chains(runs, stage.rounds, request.chains)
    lengths = [request.length(rounds)]
    if target is not None:
        lengths = lengths_up_to(request, rounds, _LENGTHS_PER_DOUBLING)
    simulated = runs.errors(lengths, chains, request.seed, request.compile, _SHORT_BLOCK)
    path: list[tuple[int, float]] = []
    try:
        for (done, _), errors in zip(lengths, simulated, strict=True):
            error = stage.goal.error(errors, optimum.fit)
            path.append((done, _bound(error)))
            if target is not None and is_under(error, target):
                break
    except DivergenceError as diverged:
        return Trial(problem.step_size, DIVERGED, message=str(diverged))
    if target is None:
        floor = max(optimum.error, _ROUND_OFF * float(optimum.point.norm()))
        if stage.goal.in_se and optimum.fit is not None:
            floor /= optimum.fit.stderr.min()
        status, score = COMPLETED, max(error[0], floor)
    elif is_under(error, target):
        status, score = REACHED, _crossing(path, target)
    else:
        status, score = MISSED, done * _bound(error) / target
    gradients, rows = work_per_round(runs)
    rmse, worst = scores.root_mean_square(errors), scores.worst_coefficient(errors, optimum.fit)
    numbers = {"rounds": done, "tail": request.length(done)[1], "rmse": rmse[0]}
    numbers |= {"rmse_stderr": rmse[1], "worst_se": worst[0], "worst_se_stderr": worst[1]}
    numbers |= {"models": len(runs.dynamics), "gradients": gradients * done, "rows": rows * done}
    return Trial(problem.step_size, status, score, error, numbers | {"chains": chains})


def _crossing(path: list[tuple[int, float]], target: float) -> float:
    """Interpolate the round in which the last error fell under `target`, so that it is smooth."""
    if len(path) == 1 or not path[-1][1]:
        return path[-1][0]
    (before, above), (after, below) = path[-2:]
    return before + (after - before) * math.log(above / target) / math.log(above / below)
