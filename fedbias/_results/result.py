"""What `run` returns."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from fedbias._base import formatting
from fedbias._base.storage.record import Record
from fedbias._base.validate import Array

from .base import half_width, headline
from .blocks import Block, Cells, Columns, Document, Note, Table, largest
from .deferred import LazyPrediction, is_too_dear_to_show
from .norm import deflated_norm
from .pooled import LOCAL, Biased, rows_report
from .prediction import Prediction
from .units import IN_UNITS, ORIGINAL, WORKING

_MOST_PARAMETERS = 10  # rows
# What is measured of x as a whole, besides the norm of its bias, and how each is printed.
_TITLES = {
    "mse": "mean squared error",
    "excess_loss": "excess loss",
    "bias_loss": "  from the bias",
    "variance_loss": "  from the variance",
}
ERRORS = tuple(name + suffix for name in _TITLES for suffix in ("", "_stderr"))


@dataclass(frozen=True, eq=False)
class Diagnostic(Record):
    """One check on a run.

    Attributes:
        passed: Whether `statistic` is at most `threshold`.
        statistic: What was measured.
        threshold: The most that it may be.
        remedy: What to do; empty unless the check has failed.
    """

    passed: bool
    statistic: float
    threshold: float
    remedy: str = ""


@dataclass(frozen=True, eq=False)
class Moment(Record):
    """A stationary second moment, coordinate by coordinate.

    Attributes:
        value: (dim,), or with a row for each local step.
        stderr: Its standard error.
    """

    value: Array
    stderr: Array


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result(Biased):
    """A measured stationary bias. Vectors are float64 arrays of shape (dim,).

    Attributes:
        bias: `mean - optimum`.
        stderr: Its standard error: the spread over chains, and `floor`, in quadrature.
        mean: The stationary mean of x.
        status: "converged", "completed" (fixed length), "budget", "deterministic" or
            "interrupted". If it was interrupted before any estimate, the vectors are NaN.
        message: Why the run stopped.
        estimator: The estimator that gave the numbers.
        drift: The noise-free part of the bias; None where there is no such fixed point.
        prediction: The second-order prediction, where it is valid and cheap; otherwise None.
            If the run did not need it, it is made when it is first read or saved.
        per_chain: (chains, dim). Each chain's estimate of the bias.
        floor: The error that all chains share, such as round-off.
        diagnostics: The checks, by name.
        moments: The second moments, by name, if they were asked for.
        chains: The number of independent chains.
        burn_in: The rounds that each chain discarded.
        rounds: The rounds that each chain averaged.
        gradients: The client gradients simulated in all.
        mixing_time: The rounds in which a disturbance falls by a factor e.
        compiled: Whether the round ran compiled.
        seed: The seed.
        rung: How much analysis shortened the run: from most to least, "prediction",
            "linearisation", "fitted response" or "chains".
        rung_reason: Why it used no more.
        averages: (chains, dim). Each chain's plain time average of x, minus the optimum.
        mse: E |x − x*|², of one iterate. None in a table's original units. It and the losses are
            None for a corrected estimate, whose levels have their own.
        mse_stderr: Its standard error.
        excess_loss: E F(x) − F(x*), for the clients' mean loss F; None where there is no loss.
        excess_loss_stderr: Its standard error.
        bias_loss: F(E x) − F(x*): the part of `excess_loss` that averaging the iterates leaves.
        bias_loss_stderr: Its standard error.
        variance_loss: E F(x) − F(E x): the part that averaging removes.
        variance_loss_stderr: Its standard error.
        loss_fault: Why the objective's loss was not used, if it has one that was not.
        local_optimum: Whether the loss may have minima other than `optimum`.
    """

    stderr: Array
    mean: Array
    status: str
    message: str
    estimator: str
    drift: Array | None
    prediction: Prediction | None = LazyPrediction()  # type: ignore[assignment]  # noqa: RUF009
    per_chain: Array
    floor: Array
    diagnostics: dict[str, Diagnostic]
    moments: dict[str, Moment]
    chains: int
    burn_in: int
    rounds: int
    gradients: int
    mixing_time: float
    compiled: bool
    seed: int
    # Files of format version 1 have none of these.
    rung: str = ""
    rung_reason: str = ""
    averages: Array | None = None
    mse: float | None = None
    mse_stderr: float | None = None
    excess_loss: float | None = None
    excess_loss_stderr: float | None = None
    bias_loss: float | None = None
    bias_loss_stderr: float | None = None
    variance_loss: float | None = None
    variance_loss_stderr: float | None = None
    loss_fault: str = ""
    local_optimum: bool = False
    _parameter_shapes: tuple[tuple[str, tuple[int, ...]], ...] | None = None

    _DERIVED: ClassVar[tuple[str, ...]] = ("norm", "norm_stderr")
    _TOTALS = ("norm", "norm_stderr", "mse", "mse_stderr", "moments")

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"prediction": self.prediction}  # a pending one cannot be pickled

    @property
    def norm(self) -> float:
        """|bias|, with the inflation by sampling error taken out."""
        return deflated_norm(self.per_chain, self.floor)[0]

    @property
    def norm_stderr(self) -> float:
        """The standard error of `norm`."""
        return deflated_norm(self.per_chain, self.floor)[1]

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """Return the lower and upper ends of the Student-t interval for each coordinate's bias."""
        half = half_width(self.stderr, self.chains, level)
        return self.bias - half, self.bias + half

    def _converted(self, matrix: Array) -> Self:
        per_chain, floor = self.per_chain @ matrix.T, abs(matrix) @ self.floor
        return dataclasses.replace(
            self,
            bias=matrix @ self.bias,
            stderr=standard_error(per_chain, floor),
            mean=matrix @ self.mean,
            optimum=matrix @ self.optimum,
            drift=None if self.drift is None else matrix @ self.drift,
            per_chain=per_chain,
            floor=floor,
            averages=None if self.averages is None else self.averages @ matrix.T,
            moments={},
            mse=None,
            mse_stderr=None,
        )

    def _values(self) -> dict[str, Any]:
        low, high = self.interval()
        return super()._values() | {"low": low, "high": high}

    def _frame(self) -> dict[str, Any]:
        low, high = self.interval()
        unknown = np.full_like(self.bias, np.nan)
        return {
            "coordinate": self.coordinates,
            "bias": self.bias,
            "stderr": self.stderr,
            "low": low,
            "high": high,
            "predicted": unknown if self.prediction is None else self.prediction.bias,
            "drift": unknown if self.drift is None else self.drift,
            "mean": self.mean,
            "optimum": self.optimum,
            **self._against_fit(),
            "status": self.status,
        }

    def _document(self, units: str | None = None) -> Document:
        if is_too_dear_to_show(self):
            return dataclasses.replace(self, prediction=None)._document(units)
        return super()._document(units)

    def _title(self) -> str:
        return f"Bias of {headline(self.settings)}"

    def _blocks(self) -> Iterator[Block]:
        caption = ""
        if self.fit is not None:
            own, compared = self.in_units(ORIGINAL), self._compared()
            sound = all(check.passed for check in self.diagnostics.values())
            subject = f"{'' if sound else 'if this run is right, '}the {[*compared][-1]} estimate"
            yield from own._long_run(f"{subject} settles", half_width(own.stderr, own.chains))
            yield from self._comparison({k: (r.bias, r.stderr) for k, r in compared.items()})
            caption = "The bias is that distance from the pooled fit; its ± is the simulation's."
        yield self._by_coordinate(self._columns(), caption)
        working = self._unconverted
        if self._is_large or (self._parameter_shapes and self.fit is None):
            yield from working._totals()
        yield from working._parameters() if self._is_large else working._moments()
        yield from self._closing()
        yield from rows_report(self.fit)

    def _compared(self) -> dict[str, "Result"]:
        """Return the estimates to show beside the pooled fit; the verdict is on the last."""
        return {"federated": self}

    def _estimates(self) -> Cells:
        sampled = self.status != "deterministic"
        return Cells(partial(formatting.estimate, sampled=sampled), self.bias, self.stderr)

    def _columns(self) -> Columns:
        if self.status == "deterministic":
            return {"bias": self._estimates()}
        columns: Columns = {"bias ± stderr": self._estimates()}
        if len(self.bias) == 1 and formatting.is_sampled(self.bias[0], self.stderr[0]):
            ends = [formatting.to_error(end[0], self.stderr[0]) for end in self.interval()]
            columns["95% interval"] = [f"[{ends[0]}, {ends[1]}]"]
        if self.drift is not None and self.rounds and (abs(self.drift) > self.floor).any():
            columns["from heterogeneity"] = Cells(formatting.exact, self.drift, self.floor)
            columns["from noise"] = Cells(formatting.rounded, self.bias - self.drift, self.stderr)
        if self.prediction is not None:
            places = np.maximum(self.stderr, 1e-4 * abs(self.prediction.bias))
            columns["predicted"] = Cells(formatting.to_error, self.prediction.bias, places)
        return columns

    def _listing(self, heading: str, values: dict[str, str]) -> Table:
        """Return a table of numbers that only the optimiser's units have."""
        heading += "" if self.fit is None else f", {IN_UNITS[WORKING]}"
        value = "value ± stderr" if self.rounds else "value"
        return Table({heading: list(values), value: list(values.values())})

    def _moments(self) -> Iterator[Block]:
        values = {
            f"{name}{list(index)}": formatting.estimate(value, moment.stderr.item(index))
            for name, moment in self.moments.items()
            for index, value in np.ndenumerate(moment.value)
        }
        if values:
            yield self._listing("second moment", values)

    def _totals(self) -> Iterator[Block]:
        """Show what is measured of x as a whole."""
        values = {
            title: formatting.estimate(value, getattr(self, f"{name}_stderr"), self.rounds > 0)
            for name, title in ({"norm": "norm of the bias"} | _TITLES).items()
            if (value := getattr(self, name)) is not None
        }
        yield self._listing("all coordinates", values)
        yield Note(self.loss_fault and f"No loss. {self.loss_fault}")

    def _parameters(self) -> Iterator[Block]:
        """Show each named parameter, or those of the largest bias if they are many."""
        if not self._parameter_shapes:
            return
        names, shapes = zip(*self._parameter_shapes, strict=True)
        ends = itertools.accumulate(map(math.prod, shapes), initial=0)
        parts = [slice(*pair) for pair in itertools.pairwise(ends)]
        columns: Columns = {
            "parameter": names,
            "shape": [" × ".join(map(str, shape)) or "1" for shape in shapes],
            **{heading: Cells(norm, parts) for heading, norm in self._norms().items()},
        }
        if not self._is_plan:
            columns["norm of the optimum"] = [
                f"{np.linalg.norm(self.optimum[p]):.4g}" for p in parts
            ]
        sizes = np.array([np.linalg.norm(self.bias[part]) for part in parts])
        shown = sorted(largest(sizes, _MOST_PARAMETERS))
        yield Table(columns, shown=shown, rest="their bias is smaller")

    def _norm_of(self, part: slice) -> str:
        norm = deflated_norm(self.per_chain[:, part], self.floor[part])
        return formatting.estimate(*norm, self.rounds > 0)

    def _norms(self) -> dict[str, Callable[[slice], str]]:
        return {"norm of the bias": self._norm_of}

    def _closing(self) -> Iterator[Block]:
        if self.local_optimum:
            yield Note(LOCAL)
        # The tolerance applies to the norm in the units of the arrays, not in those just printed.
        other_units = self.units == ORIGINAL and self.status in ("converged", "budget")
        norms = f" Tolerances are on norms, {IN_UNITS[WORKING]}." if other_units else ""
        yield Note(f"{self.status.capitalize()}: {self.message}{norms}")
        # The estimator changes the precision, not the meaning, so a table's reader is spared it.
        if self.rounds:
            estimator = f"; estimator {self.estimator}" if self.fit is None else ""
            yield Note(
                f"Simulated {self.chains:,} chains of {self.rounds:,} rounds after a burn-in of "
                f"{self.burn_in:,}; seed {self.seed}{estimator}."
            )
        if self.rung in ("chains", "fitted response") and self.fit is None:
            yield Note(f"It relied on simulation and not on derivatives, since {self.rung_reason}.")
        yield from (Note(check.remedy, warning=True) for check in self.diagnostics.values())


def standard_error(per_chain: Array, floor: Array) -> Array:
    """Return the standard error of the mean over chains, which is never below `floor`."""
    spread = (per_chain - per_chain[0]).std(0, ddof=1)
    return np.asarray(np.hypot(spread / np.sqrt(len(per_chain)), floor))
