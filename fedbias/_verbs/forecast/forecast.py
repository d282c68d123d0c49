"""`fedbias.forecast`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fedbias._base import validate
from fedbias._base.errors import DiagnosticWarning, DivergenceError, SettingError, warn
from fedbias._base.progress import Progress
from fedbias._base.settings import FiniteRunSettings, ForecastSettings, takes
from fedbias._base.threads import engine_access
from fedbias._base.validate import Array
from fedbias._model.loss import ExcessLoss, excess_loss
from fedbias._model.problem import declared_step_size, pose
from fedbias._model.resolve import resolve
from fedbias._results.base import versions
from fedbias._results.forecast import RMSE, Curve, Forecast
from fedbias._results.result import Result
from fedbias._results.units import ORIGINAL, WORKING
from fedbias._verbs.sweep.grid import seed_of

from .effort import Effort, work_per_round
from .judge import Judge
from .request import Length, Request, read_request, wants_parts
from .runs import Runs
from .stationary import stationary_bias
from .tally import Tally

# 4,096 runs give the rmse of one Gaussian coordinate to 1.1%, and 32 to 12%.
EFFORT = Effort(fewest=32, most=4096, seconds=8.0)
# On the curve, however long the run; with `evaluate` fewer, since each calls it for every run.
_POINTS, _EVALUATED_POINTS = 48, 10
_STATIONARY_BUDGET = 2  # times the gradients of the forecast's own runs
_LEAST_LOSS_WORK = 1e9  # about a second's, which the losses may take even after a short simulation
_FEWEST_LOSSES = 32  # runs whose loss is taken, however large the table


@takes(ForecastSettings)
def forecast(settings: ForecastSettings) -> Forecast:
    """Find where one run of `rounds` rounds ends, by simulating many.

    The run's estimate is the mean of its last `tail` iterates. It is judged by the scores of
    `evaluate`, and by its distance from the optimum, which has three parts: what is left of the
    start, the stationary bias, and the spread between runs.

    >>> f = forecast(objective="quadratic", noise="none", step_size=0.5, start=8, rounds=2, tail=1)
    >>> f.rmse, f.transient, f.stationary_bias
    (0.5, array([0.5]), array([0.]))

    Raises:
        DivergenceError: If all runs blow up, or all but one. Fewer are counted, with a warning.
    """
    with engine_access():
        return forecast_of(*posed(settings), settings)


def posed(settings: FiniteRunSettings) -> tuple[Runs, int]:
    """Return the runs that `settings` describe, and their length."""
    federation = resolve(settings)
    request = read_request(settings, federation)
    if request.rounds is None:
        raise SettingError("A forecast needs rounds=, the length of the run.")
    step_size = declared_step_size(settings.step_size, federation)
    judge = Judge(federation, request.evaluate)
    if step_size is None and judge.optimum is None:
        raise SettingError(
            "Give step_size=, or let fedbias.tune search for it: without an optimum, none can be "
            "derived."
        )
    return Runs(pose(federation, step_size)[0], request, judge), request.rounds


def forecast_of(
    runs: Runs, rounds: int, settings: ForecastSettings, survivors: bool = True
) -> Forecast:
    """Do `forecast` on runs that are already posed. Without `survivors`, none may blow up."""
    problem, request, judge = runs.problem, runs.request, runs.judge
    parts, known = wants_parts(settings), judge.optimum is not None
    chains, lengths = EFFORT.chains(runs, rounds), _lengths(request, rounds)
    excess = excess_loss(problem) if known else ""
    work = max(_LEAST_LOSS_WORK, rounds * runs.profiles[0].cost.work(chains)) / chains
    shares = [1 / len(lengths)] * (len(lengths) - 1) + [1]
    tallies = [
        Tally(length, judge, None if isinstance(excess, str) else _within(excess, share * work))
        for length, share in zip(lengths, shares, strict=True)
    ]
    with Progress(request.progress) as bar:
        bar.show("Runs", 0, 1)
        *_, last = runs.fill(tallies, chains, lambda share: bar.show("Runs", share, 1))
    if last.lost and not survivors:
        raise DivergenceError(runs.blow_ups(last))
    gradients, rows = work_per_round(runs)
    stationary = None
    if parts and known and request.schedule is None and not last.lost:
        stationary = stationary_bias(
            dataclasses.replace(settings, step_size=problem.step_size),
            request.correction,
            seed_of(request.seed, {"for": "the stationary bias"}),
            atol=2 * float(np.linalg.norm(last.moments()[2])),
            budget=_STATIONARY_BUDGET * chains * rounds * max(gradients, 1),
        )
    notes = [*doubts(runs, last), *_notes(runs, last, stationary)]
    message = " ".join(filter(None, [*notes, excess if isinstance(excess, str) else ""]))
    asked = described(runs, last)

    def build(units: str, original: Forecast | None) -> Forecast:
        lasting, doubt = (np.full(len(runs.start), math.nan),) * 2
        if isinstance(stationary, Result):
            lasting, doubt = stationary.in_units(units).bias, stationary.in_units(units).stderr
        bias, std, stderr = last.moments(units == ORIGINAL)
        point = judge.centre.cpu().numpy()
        point = judge.fit.to_original @ point if judge.fit and units == ORIGINAL else point
        vectors = {"bias": bias, "bias_stderr": stderr, "optimum": point}
        vectors |= {"stationary_bias": lasting, "stationary_stderr": doubt}
        given: dict[str, Any] = vectors if known else dict.fromkeys(vectors)
        return Forecast(
            **given,
            std=std,
            _points=_curve(tallies, judge, units == ORIGINAL, lasting, doubt),
            models=len(runs.dynamics),
            gradients=gradients * rounds,
            rows=None if math.isnan(rows) else rows * rounds,
            chains=chains,
            message=message,
            _original=original,
            # Without an optimum none is shown, and a large model's take long to name.
            coordinates=problem.federation.coordinates() if known else (),
            fit=judge.fit,
            settings=asked,
            versions=versions(),
        )

    return build(WORKING, build(ORIGINAL, None) if judge.fit else None)


def described(runs: Runs, tally: Tally) -> dict[str, Any]:
    """Return the settings as plain values."""
    asked = runs.problem.describe() | {"start": runs.start.tolist()} | runs.request.describe()
    rounds, tail = tally.length
    return asked | {"rounds": rounds, "tail": tail, "chains": tally.runs, "seed": runs.request.seed}


def doubts(runs: Runs, tally: Tally) -> list[str]:
    """Warn of the runs that blew up, and of means that one run decides; return the texts."""
    found = [
        f"One run of {tally.kept:,} holds {share:.0%} of the squared "
        f"{'error' if name == RMSE else 'deviations'}, so rare runs decide the {name}, and its "
        "standard error may be too small; raise chains."
        for name, share in tally.dominated().items()
    ]
    if tally.lost:
        found.insert(0, f"{runs.blow_ups(tally)} The numbers are those of the other runs alone.")
    for text in found:
        warn(text, DiagnosticWarning)
    return found


def _lengths(request: Request, rounds: int) -> list[Length]:
    """Return the shorter runs of the curve, which average the same share of their rounds."""
    shorter = sorted({round(rounds ** (k / (_POINTS - 1))) for k in range(_POINTS - 1)} | {rounds})
    if request.evaluate is not None:
        shorter = sorted(
            {-(-rounds * (k + 1) // _EVALUATED_POINTS) for k in range(_EVALUATED_POINTS)}
        )
    elif rounds <= _POINTS:
        shorter = list(range(1, rounds + 1))
    if request.tail is None or request.tail == rounds // 2:
        return [(each, max(1, each // 2)) for each in shorter]
    return [(each, max(1, request.tail * each // rounds)) for each in shorter]


def _within(loss: ExcessLoss, work: float) -> Callable[[Tensor], Tensor]:
    """Return the excess loss at as many of some points as `work` for each of them pays for."""

    def losses(points: Tensor) -> Tensor:
        affordable = int(work * len(points) ** 2 / loss.cost.work(len(points)))
        return loss(points[: max(_FEWEST_LOSSES, affordable)])

    return losses


def _notes(runs: Runs, tally: Tally, stationary: Result | str | None) -> list[str]:
    notes, (mean, std, _) = [runs.judge.note], tally.moments()
    if tally.kept > 1 and (std <= tally.kept * validate.EPS * abs(mean)).all():
        notes.append(f"All {tally.kept:,} runs ended alike; a rarer draw would have been missed.")
    if runs.judge.optimum is not None and runs.judge.optimum.local:
        notes.append("The optimum is a local one, and runs may end near another.")
    if isinstance(stationary, str):
        notes.append(
            "The bias is not split into its two parts, since the stationary one was not found. "
            f"Measuring it gave: {stationary}"
        )
    return notes


def _curve(
    tallies: Sequence[Tally], judge: Judge, original: bool, lasting: Array, doubt: Array
) -> Curve:
    rows = []
    for tally in tallies:
        mean, std, stderr = tally.moments(original)
        mean = mean + (math.nan if judge.optimum is None else 0)
        vectors = mean, std, mean - lasting, np.hypot(stderr, doubt)
        rmse, worst, loss = tally.rmse(original), tally.worst(), tally.excess_loss()
        rows.append([*rmse, *map(np.linalg.norm, vectors), *worst, *loss])
    names = ["rmse", "rmse_stderr", "bias", "std", "transient", "transient_stderr"]
    names += ["worst_se", "worst_se_stderr", "excess_loss", "excess_loss_stderr"]
    return Curve(
        rounds=tuple(tally.length[0] for tally in tallies),
        tail=tuple(tally.length[1] for tally in tallies),
        diverged=tuple(tally.lost for tally in tallies),
        scores={name: np.array([t.estimate(name) for t in tallies]) for name in judge.names},
        **dict(zip(names, np.array(rows).T.copy(), strict=True)),
    )
