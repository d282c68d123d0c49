"""`fedbias.forecast`."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from fedbias._base.errors import DiagnosticWarning, SettingError, warn
from fedbias._base.progress import Progress
from fedbias._base.settings import ForecastSettings, takes
from fedbias._base.threads import engine_access
from fedbias._base.validate import Array
from fedbias._model.federation import resolve
from fedbias._model.loss import excess_loss
from fedbias._model.problem import Problem, pose
from fedbias._results.base import versions
from fedbias._results.forecast import Curve, Forecast
from fedbias._results.result import Result
from fedbias._results.units import ORIGINAL, WORKING
from fedbias._verbs.sweep.grid import seed_of

from . import scores
from .effort import Effort, work_per_round
from .request import Length, Request, read_request
from .runs import Runs
from .stationary import stationary_bias

# 4,096 runs give the rmse of one Gaussian coordinate to 1.1%, and 32 to 12%.
EFFORT = Effort(fewest=32, most=4096, seconds=8.0)
_POINTS = 48  # on the curve, however long the run
_STATIONARY_BUDGET = 2  # times the gradients of the forecast's own runs
_LEAST_LOSS_WORK = 1e9  # about a second's, which the losses may take even after a short simulation


@takes(ForecastSettings)
def forecast(settings: ForecastSettings) -> Forecast:
    """Find how far one run of `rounds` rounds ends from the optimum, by simulating many.

    The run's estimate is the mean of its last `tail` iterates. Its error has three parts: what is
    left of the start, the stationary bias, and the spread between runs.

    >>> f = forecast(objective="quadratic", noise="none", step_size=0.5, start=8, rounds=2, tail=1)
    >>> f.rmse, f.transient, f.stationary_bias
    (0.5, array([0.5]), array([0.]))

    Raises:
        DivergenceError: If the iterates blow up within the run.
    """
    with engine_access():
        federation = resolve(settings)
        request = read_request(settings, federation)
        if request.rounds is None:
            raise SettingError("A forecast needs rounds=, the length of the run.")
        problem, _ = pose(federation, settings.step_size)
        return forecast_of(problem, settings, request, request.rounds)


def forecast_of(
    problem: Problem, settings: ForecastSettings, request: Request, rounds: int
) -> Forecast:
    """Do `forecast` on a problem that is already posed."""
    runs, lengths = Runs(problem, request.correction), _lengths(request, rounds)
    chains = EFFORT.chains(runs, rounds, request.chains)
    fit = problem.optimum.fit
    tallies = {WORKING: _Tally(None)} | ({ORIGINAL: _Tally(fit.to_original)} if fit else {})
    excess, worst, losses = excess_loss(problem), [], []
    work = max(_LEAST_LOSS_WORK, rounds * runs.profiles[0].cost.work(chains))
    with Progress(request.progress) as bar:
        bar.show("Rounds", 0, rounds)
        simulated = runs.errors(lengths, chains, request.seed, request.compile)
        for (done, _), errors in zip(lengths, simulated, strict=True):
            for tally in tallies.values():
                tally.add(errors)
            worst.append(scores.worst_coefficient(errors, fit))
            share = 1 if done == rounds else 1 / len(lengths)
            losses.append(scores.mean_loss(excess, problem.optimum.point + errors, share * work))
            bar.show("Rounds", done, rounds)
    gradients, rows = work_per_round(runs)
    stationary = None
    if request.parts:
        stationary = stationary_bias(
            dataclasses.replace(settings, step_size=problem.step_size),
            request.correction,
            seed_of(request.seed, {"for": "the stationary bias"}),
            atol=2 * float(np.linalg.norm(tallies[WORKING].stderrs[-1])),
            budget=_STATIONARY_BUDGET * chains * rounds * max(gradients, 1),
        )
    asked = problem.describe() | {"start": runs.start.tolist()} | request.correction.describe()
    asked |= {"rounds": rounds, "tail": lengths[-1][1], "chains": chains, "seed": request.seed}
    notes = _notes(runs, errors, stationary)
    message = " ".join(notes + ([excess] if isinstance(excess, str) and excess else []))

    def build(units: str, original: Forecast | None) -> Forecast:
        tally = tallies[units]
        lasting, doubt = (np.full(len(runs.start), math.nan),) * 2
        if isinstance(stationary, Result):
            lasting, doubt = stationary.in_units(units).bias, stationary.in_units(units).stderr
        return Forecast(
            bias=tally.means[-1],
            bias_stderr=tally.stderrs[-1],
            std=tally.stds[-1],
            stationary_bias=lasting,
            stationary_stderr=doubt,
            optimum=tally.converted(problem.optimum.point[None])[0].cpu().numpy(),
            _points=tally.curve(lengths, lasting, doubt, np.array(worst), np.array(losses)),
            models=len(runs.dynamics),
            gradients=gradients * rounds,
            rows=None if math.isnan(rows) else rows * rounds,
            chains=chains,
            message=message,
            _original=original,
            coordinates=problem.federation.coordinates(),
            fit=fit,
            settings=asked,
            versions=versions(),
        )

    return build(WORKING, build(ORIGINAL, None) if fit else None)


def _lengths(request: Request, rounds: int) -> list[Length]:
    """Return the shorter runs of the curve, which average the same share of their rounds."""
    shorter = sorted({round(rounds ** (k / (_POINTS - 1))) for k in range(_POINTS - 1)} | {rounds})
    if rounds <= _POINTS:
        shorter = list(range(1, rounds + 1))
    if request.tail is None or request.tail == rounds // 2:
        return [(each, max(1, each // 2)) for each in shorter]
    return [(each, max(1, request.tail * each // rounds)) for each in shorter]


def _notes(runs: Runs, errors: Tensor, stationary: Result | str | None) -> list[str]:
    notes = []
    if (share := scores.dominant_share(errors)) is not None:
        notes.append(
            f"One run of {len(errors):,} holds {share:.0%} of the squared error, so rare runs "
            "decide the rmse, and its standard error may be too small; raise chains."
        )
        warn(notes[-1], DiagnosticWarning)
    if len(errors) > 1 and bool((errors == errors[0]).all()):
        notes.append(f"All {len(errors):,} runs ended alike; a rarer draw would have been missed.")
    if runs.problem.optimum.local:
        notes.append("The optimum is a local one, and runs may end near another.")
    if isinstance(stationary, str):
        notes.append(
            "The bias is not split into its two parts, since the stationary one was not found. "
            f"Measuring it gave: {stationary}"
        )
    return notes


class _Tally:
    """The moments of the errors at each length, in the units that `matrix` takes them to."""

    def __init__(self, matrix: Array | None) -> None:
        self._matrix = matrix
        self.means: list[Array] = []
        self.stds: list[Array] = []
        self.stderrs: list[Array] = []
        self._rmse: list[scores.Estimate] = []

    def converted(self, rows: Tensor) -> Tensor:
        return rows if self._matrix is None else rows @ rows.new_tensor(self._matrix).T

    def add(self, errors: Tensor) -> None:
        errors = self.converted(errors)
        self.means.append(errors.mean(0).cpu().numpy())
        self.stds.append(errors.std(0, correction=0).cpu().numpy())
        self.stderrs.append(self.stds[-1] / math.sqrt(max(len(errors) - 1, 1)))
        self._rmse.append(scores.root_mean_square(errors))

    def curve(
        self, lengths: Sequence[Length], lasting: Array, doubt: Array, worst: Array, losses: Array
    ) -> Curve:
        def norms(vectors: Sequence[Array] | Array) -> Array:
            return np.asarray(np.linalg.norm(vectors, axis=1))

        rmse = np.array(self._rmse)
        return Curve(
            rounds=tuple(rounds for rounds, _ in lengths),
            tail=tuple(tail for _, tail in lengths),
            rmse=rmse[:, 0].copy(),
            rmse_stderr=rmse[:, 1].copy(),
            bias=norms(self.means),
            std=norms(self.stds),
            transient=norms(np.array(self.means) - lasting),
            transient_stderr=norms(np.hypot(self.stderrs, doubt)),
            worst_se=worst[:, 0].copy(),
            worst_se_stderr=worst[:, 1].copy(),
            excess_loss=losses[:, 0].copy(),
            excess_loss_stderr=losses[:, 1].copy(),
        )
