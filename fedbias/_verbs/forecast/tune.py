"""`fedbias.tune`."""

import concurrent.futures
import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from fedbias._base import errors, validate
from fedbias._base.errors import (
    BudgetWarning,
    DiagnosticWarning,
    DivergenceError,
    SettingError,
    warn,
)
from fedbias._base.formatting import with_error
from fedbias._base.progress import Progress
from fedbias._base.settings import ForecastSettings
from fedbias._base.threads import engine_access
from fedbias._contracts import registry
from fedbias._contracts.plugin import shown_options
from fedbias._contracts.row_noise import RowNoise
from fedbias._model.optimum.search import Optimum
from fedbias._model.problem import Problem
from fedbias._results.forecast import BIAS, SPREAD, START, Forecast
from fedbias._results.tuning import Tuning
from fedbias._verbs.sweep.task import FAILED, REFUSED
from fedbias._verbs.sweep.workers import check_executor

from . import scores
from .choices import Choice, expand_choices, rank, usual_choices
from .forecast import EFFORT, forecast_of
from .race import Race
from .request import read_request
from .runs import Runs
from .search import COMPLETED, DIVERGED, MISSED, REACHED, Goal, is_under, lengths_up_to

_LENGTHS_PER_DOUBLING = 32  # at which the confirmation looks for the target: one every 2%
_OVERTIME = 4  # times the search's rounds, that the confirmation may take
_REMEDIES = {
    START: "allow more rounds, or list more local_steps",
    BIAS: "list a cure as method=, or a smaller step_size, or another algorithm",
    SPREAD: "allow more rounds and average more of them, or list larger batches",
}


def tune(
    *,
    target: float | None = None,
    target_se: float | None = None,
    choices: Literal["usual"] | None = None,
    settings: Iterable[Mapping[str, Any]] | None = None,
    executor: concurrent.futures.Executor | None = None,
    **shared: Any,
) -> Tuning:
    """Find the settings with the least error after `rounds`, or the fewest rounds to a target.

    The step size is searched unless it is given. The winner's forecast is made on fresh noise,
    since the best of many noisy scores flatters itself.

    Args:
        target: The rmse to get under. `rounds`, if given too, is then the most to consider.
        target_se: For a table, in its place: the rmse of the worst coefficient, in the pooled
            fit's standard errors.
        choices: "usual" compares FedAvg and SCAFFOLD, local steps and epochs, batch sizes up to
            full, and the cures; a table's are ranked by the worst coefficient's error in standard
            errors. What `shared` gives is not varied.
        settings: Explicit choices. Each is combined with `shared`.
        executor: Where to search the choices: any `concurrent.futures` executor, or a Dask client.
            The numbers do not depend on it.
        **shared: The settings of `forecast`. A list gives choices; for `orders`, a list of lists.

    >>> t = tune(objective="quadratic", noise="none", start=8, step_size=0.5, target=0.1, tail=1)
    >>> t.settings["rounds"], t.forecast.rmse
    (4, 0.03125)

    Raises:
        DivergenceError: If every choice diverges.
        WorkerError: If the executor breaks down.
    """
    check_executor(executor)
    if choices is not None:
        validate.choice("choices", choices, ("usual",))
        if settings is not None:
            raise SettingError("Give either choices or settings, not both.")
        settings = usual_choices(shared)
    with engine_access():
        compared = expand_choices(settings, shared)
        request = compared[0].request
        goal = _read_goal(target, target_se, request.rounds)
        optimum = compared[0].federation.optimum
    if choices is not None and goal.target is None:
        goal = Goal(in_se=scores.has_standard_errors(optimum.fit))
    if goal.in_se and not scores.has_standard_errors(optimum.fit):
        raise SettingError(
            "target_se needs an objective that was built from a table, and whose pooled fit has "
            "standard errors; give the rmse as target."
        )
    with Progress(request.progress) as bar:
        race = Race(compared, goal, optimum, executor, bar)
        race.hold(request.rounds)
    with engine_access():
        winner, given, found, status = _confirmed(compared, goal, optimum)
    for category, message in dict.fromkeys(map(tuple, race.warnings)):
        warn(message, getattr(errors, category))
    notes = []
    if status == MISSED:
        notes.append(_limit(found, goal, optimum))
        warn(notes[-1], BudgetWarning)
    if not winner.bracketed:
        notes.append(
            f"The error still fell at step_size={given['step_size']:g}, where the search ended. "
            "If the start is the optimum, no step is best; give the start that a real run has."
        )
        warn(notes[-1], DiagnosticWarning)
    result = Tuning(
        forecast=found,
        status=status,
        message=" ".join(notes),
        target=None if goal.in_se else goal.target,
        target_se=goal.target if goal.in_se else None,
        _chosen={name: _plain(value) for name, value in given.items()},
        _trials=_rows(compared),
        _in_se=goal.in_se,
        _in_full=_in_full(winner, found),
    )
    return result._holding(given)


def _read_goal(target: object, target_se: object, rounds: int | None) -> Goal:
    if target is not None and target_se is not None:
        raise SettingError("Give either target or target_se, not both.")
    if target_se is not None:
        return Goal(validate.positive("target_se", target_se), in_se=True)
    if target is not None:
        return Goal(validate.positive("target", target))
    if rounds is None:
        raise SettingError("Tuning needs rounds, as a budget, or a target for the error.")
    return Goal()


def _confirmed(
    choices: list[Choice], goal: Goal, optimum: Optimum
) -> tuple[Choice, dict[str, Any], Forecast, str]:
    """Return the best choice that holds on fresh noise, its settings, forecast and status."""
    while True:
        choice = min(choices, key=lambda each: rank(each.best))
        trial = choice.best
        if trial.status not in (COMPLETED, REACHED, MISSED):
            raise _nothing_runs(choices)
        problem = Problem(choice.federation.with_optimum(optimum), trial.step_size)
        rounds, given = int(trial.numbers["rounds"]), dict(choice.given)
        try:
            if trial.status == REACHED:
                if (fewest := _fewest_rounds(problem, choice, goal, rounds)) is None:
                    choice.overrule(MISSED, "On fresh noise it missed the target.")
                    continue
                rounds, given = fewest[0], given | fewest[1]
            rounds, tail = choice.request.length(rounds)
            given |= {"step_size": trial.step_size, "rounds": rounds, "tail": tail}
            asked = ForecastSettings(**given)
            found = forecast_of(problem, asked, read_request(asked, choice.federation), rounds)
        except DivergenceError as error:
            choice.overrule(DIVERGED, str(error))
            continue
        given.pop("progress", None)
        # The search's few runs may have been too few to tell.
        met = goal.target is not None and is_under(_error(found, goal), goal.target)
        return choice, given, found, REACHED if met else trial.status


def _error(found: Forecast, goal: Goal) -> scores.Estimate:
    if goal.in_se:
        return float(found._points.worst_se[-1]), float(found._points.worst_se_stderr[-1])
    return found.rmse, found.rmse_stderr


def _fewest_rounds(
    problem: Problem, choice: Choice, goal: Goal, expected: int
) -> tuple[int, dict[str, int]] | None:
    """Return the first length that meets the target on the noise that `forecast` will use.

    With it come the settings that `forecast` needs to use that noise.
    """
    assert goal.target is not None
    request = choice.request
    runs, most = (
        Runs(problem, request.correction),
        min(_OVERTIME * expected, request.rounds or math.inf),
    )
    chains = EFFORT.chains(runs, expected, request.chains)
    lengths = lengths_up_to(request, int(most), _LENGTHS_PER_DOUBLING)
    lengths = [length for length in lengths if _OVERTIME * length[0] >= expected]
    simulated = runs.errors(lengths, chains, request.seed, request.compile)
    for (rounds, _), found in zip(lengths, simulated, strict=True):
        if is_under(goal.error(found, problem.optimum.fit), goal.target):
            usual = EFFORT.chains(runs, rounds, request.chains)
            return rounds, {} if chains == usual else {"chains": chains}
    return None


def _nothing_runs(choices: list[Choice]) -> Exception:
    trials = [trial for choice in choices for trial in choice.trials]
    if diverged := [trial for trial in trials if trial.status == DIVERGED]:
        mildest = min(diverged, key=lambda trial: trial.step_size)
        return DivergenceError(f"No choice that was tried is stable. {mildest.message}")
    kind = {REFUSED: SettingError, FAILED: errors.WorkerError}[trials[0].status]
    return kind(trials[0].message)


def _limit(found: Forecast, goal: Goal, optimum: Optimum) -> str:
    """Say how near the best choice came, and what holds it back."""
    size, doubt = _error(found, goal)
    reached = (with_error(size, doubt) if doubt else f"{size:.3g}") + " SEs" * goal.in_se
    said = f"No choice is clearly under the target of {goal.target:g}; the best came to {reached} "
    said += f"in {found.rounds:,} rounds."
    if found.rmse <= math.sqrt(len(found.bias)) * _round_off(found, optimum):
        return f"{said} That is as near as round-off allows; raise the target."
    parts = {name: size for name, (size, _) in found._parts().items()}
    if math.isnan(parts[BIAS]):
        if parts[SPREAD] < np.linalg.norm(found.bias):
            return f"{said} It is limited by {START} or by the {BIAS}; {_REMEDIES[START]}."
        parts = {SPREAD: parts[SPREAD]}
    largest = max(parts, key=parts.__getitem__)
    name = largest if largest == START else f"the {largest}"
    return f"{said} It is limited by {name}, {parts[largest]:.3g}; {_REMEDIES[largest]}."


def _round_off(found: Forecast, optimum: Optimum) -> float:
    """Return the error that rounding alone can leave in a coordinate, over the whole run."""
    return optimum.error + optimum.precision * found.rounds * float(abs(found.optimum).max())


def _rows(choices: list[Choice]) -> list[dict[str, Any]]:
    """Return a row for each trial: each choice's best, and then the others, both by rank."""
    pairs = [(choice, trial) for choice in choices for trial in choice.trials]
    pairs.sort(key=lambda pair: (pair[1] is not pair[0].best, rank(pair[1])))
    return [
        {name: tuple(v) if isinstance(v, list) else v for name, v in choice.described.items()}
        | {"step_size": trial.step_size, **trial.numbers, "status": trial.status}
        | {"best": trial is choice.best, "message": trial.message}
        for choice, trial in pairs
    ]


def _in_full(choice: Choice, found: Forecast) -> dict[str, Any]:
    """Return what a deployment needs and labels omit: the batch size, and default options."""
    algorithm, noise = choice.federation.algorithm, choice.federation.noise
    whole, weights = None if found.rows is None else "full", choice.federation.objective.weights
    return {
        "algorithm_options": ", ".join(map("=".join, shown_options(algorithm))) or None,
        "noise_options": ", ".join(map("=".join, shown_options(noise))) or None,
        "batch_size": noise.size if isinstance(noise, RowNoise) else whole,
        "local_steps": choice.described["local_steps"],
        "weights": "equal" if weights is None else [float(f"{w:.6g}") for w in weights.tolist()],
    }


def _plain(value: Any) -> Any:
    """Return a setting in a form that can be stored; what is no number becomes its label."""
    if isinstance(value, tuple(registry.CONTRACTS.values())):
        return registry.label(value)
    if isinstance(value, type):
        return registry.label(value())
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | None) else str(value)
