"""What `run` returns."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedbias._base import formatting
from fedbias._base.storage.record import Record, plain
from fedbias._base.validate import Array
from fedbias._contracts.objective import PooledFit

from . import large, pooled
from .base import Block, Table, half_width, headline, table
from .deferred import MayDefer, is_too_dear_to_show
from .norm import deflated_norm
from .prediction import Prediction
from .units import ORIGINAL, Convertible

if TYPE_CHECKING:
    import pandas as pd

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
class Result(Convertible, MayDefer):
    """A measured stationary bias. Vectors are float64 arrays of shape (dim,).

    Attributes:
        bias: `mean - optimum`.
        stderr: Its standard error: the spread over chains, and `floor`, in quadrature.
        mean: The stationary mean of x.
        optimum: The root of the weighted mean gradient.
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
        coordinates: The coordinates' names.
        fit: For a table, the pooled fit's uncertainty, units and rows.
        settings: The settings, with defaults filled in.
        versions: Of fedbias and the libraries that it used.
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

    bias: Array
    stderr: Array
    mean: Array
    optimum: Array
    status: str
    message: str
    estimator: str
    drift: Array | None
    prediction: Prediction | None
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
    coordinates: tuple[str, ...]
    fit: PooledFit | None
    settings: dict[str, Any]
    versions: dict[str, str]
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
    _parameter_shapes: large.Shapes | None = None

    @property
    def norm(self) -> float:
        """|bias|, with the inflation by sampling error taken out."""
        return deflated_norm(self.per_chain, self.floor)[0]

    @property
    def norm_stderr(self) -> float:
        """The standard error of `norm`."""
        return deflated_norm(self.per_chain, self.floor)[1]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and the norm as strict JSON values."""
        return super().to_dict() | {k: plain(getattr(self, k)) for k in ("norm", "norm_stderr")}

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
            prediction=self.prediction and self.prediction.in_units(ORIGINAL),
            per_chain=per_chain,
            floor=floor,
            averages=None if self.averages is None else self.averages @ matrix.T,
            moments={},
            mse=None,
            mse_stderr=None,
        )

    def to_frame(self) -> "pd.DataFrame":
        """Return one row per coordinate; what is not known is NaN."""
        import pandas as pd

        low, high = self.interval()
        unknown = np.full_like(self.bias, np.nan)
        columns = {
            "coordinate": self.coordinates,
            "bias": self.bias,
            "stderr": self.stderr,
            "low": low,
            "high": high,
            "predicted": unknown if self.prediction is None else self.prediction.bias,
            "drift": unknown if self.drift is None else self.drift,
            "mean": self.mean,
            "optimum": self.optimum,
        }
        fit = {} if self.fit is None else {"fit_stderr": self.fit.stderr}
        return pd.DataFrame(columns | fit | {"status": self.status, "units": self.units})

    def _estimates(self) -> list[str]:
        sampled = [self.status != "deterministic"] * len(self.bias)
        return list(map(formatting.estimate, self.bias, self.stderr, sampled))

    def _columns(self) -> dict[str, list[str]]:
        if self.status == "deterministic":
            return {"bias": self._estimates()}
        columns = {"bias ± stderr": self._estimates()}
        if len(self.bias) == 1 and "±" in columns["bias ± stderr"][0]:
            ends = [formatting.to_error(end[0], self.stderr[0]) for end in self.interval()]
            columns["95% interval"] = [f"[{ends[0]}, {ends[1]}]"]
        if self.drift is not None and self.rounds and (abs(self.drift) > self.floor).any():
            noise = self.bias - self.drift
            columns["from heterogeneity"] = list(map(formatting.exact, self.drift, self.floor))
            columns["from noise"] = list(map(formatting.rounded, noise, self.stderr))
        if self.prediction is not None:
            places = np.maximum(self.stderr, 1e-4 * abs(self.prediction.bias))
            columns["predicted"] = list(map(formatting.to_error, self.prediction.bias, places))
        return columns

    def _title(self) -> list[str]:
        return [f"Bias of {headline(self.settings)}"]

    def _compared(self) -> dict[str, "Result"]:
        """Return the estimates to show beside the pooled fit; the verdict is on the last."""
        return {"federated": self}

    def _beside_fit(self) -> list[Block]:
        if self.fit is None:
            return []
        estimates = {name: (each.bias, each.stderr) for name, each in self._compared().items()}
        doubt = "" if all(c.passed for c in self.diagnostics.values()) else "if this run is right, "
        subject = f"{doubt}the {[*estimates][-1]} estimate settles"
        half, own = half_width(self.stderr, self.chains), self.units == ORIGINAL
        return [
            *pooled.comparison(self.fit, self.coordinates, self.optimum, estimates, own),
            *self._units_note(),
            *pooled.verdict(self.fit, self.coordinates, self.bias, half, subject),
            *(f"Warning: {text}" for text in self.fit.warnings),
            "",
            "The bias is that distance from the pooled fit; its ± is the simulation's own error.",
        ]

    def _moments(self) -> list[Block]:
        working = self._working if isinstance(self._working, Result) else self
        rows = [
            [f"{name}{list(index)}", formatting.estimate(value, moment.stderr.item(index))]
            for name, moment in working.moments.items()
            for index, value in np.ndenumerate(moment.value)
        ]
        units = "" if self.fit is None else ", in the optimiser's units"
        return [Table([f"second moment{units}", "value ± stderr"], rows)] if rows else []

    def _totals(self) -> list[Block]:
        """Return the table of what is measured of x as a whole."""
        rows = [
            [title, formatting.estimate(value, getattr(self, f"{name}_stderr"), self.rounds > 0)]
            for name, title in ({"norm": "norm of the bias"} | _TITLES).items()
            if (value := getattr(self, name)) is not None
        ]
        header = ["all coordinates", "value ± stderr" if self.rounds else "value"]
        return [Table(header, rows), *[f"No loss. {self.loss_fault}"] * bool(self.loss_fault)]

    def _norm_of(self, part: slice) -> str:
        norm = deflated_norm(self.per_chain[:, part], self.floor[part])
        return formatting.estimate(*norm, self.rounds > 0)

    def _norm_columns(self) -> dict[str, Callable[[slice], str]]:
        return {"norm of the bias": self._norm_of}

    def _shown(self, units: str | None = None) -> list[Block]:
        """Show a large result as a whole, in the units that it is in, and by its largest parts."""
        if is_too_dear_to_show(self):
            return dataclasses.replace(self, prediction=None)._shown(units)
        if not large.is_large(self.bias):
            return super()._shown(units)
        if units not in (None, self.units):
            return self.in_units(str(units))._shown()
        sizes = {"norm of the optimum": lambda part: f"{np.linalg.norm(self.optimum[part]):.4g}"}
        rows = [line for line in pooled.rows_report(self.fit) if isinstance(line, str) and line]
        return [
            *self._title(),
            *self._totals(),
            *large.by_parameter(self._parameter_shapes, self.bias, self._norm_columns() | sizes),
            *large.worst({"": self.coordinates} | self._columns(), self.bias),
            "to_frame() lists every coordinate, as does a .csv output.",
            *self._units_note(),
            *self._closing(),
            *rows,
        ]

    def _blocks(self) -> list[Block]:
        return [
            *self._title(),
            *self._beside_fit(),
            table({"": list(self.coordinates)} | self._columns()),
            *self._moments(),
            *(["", *self._totals()] if self._parameter_shapes and self.fit is None else []),
            *self._closing(),
            *pooled.rows_report(self.fit),
        ]

    def _closing(self) -> list[Block]:
        # The estimator changes the precision, not the meaning, so a table's reader is spared it.
        effort = (
            f"Simulated {self.chains:,} chains of {self.rounds:,} rounds after a burn-in of "
            f"{self.burn_in:,}; seed {self.seed}"
            + (f"; estimator {self.estimator}." if self.fit is None else ".")
        )
        judged = f"It relied on simulation and not on derivatives, since {self.rung_reason}."
        # The tolerance applies to the norm in the units of the arrays, not in those just printed.
        other_units = self.units == ORIGINAL and "half-width" in self.message
        return [
            *[large.LOCAL] * self.local_optimum,
            f"{self.status.capitalize()}: {self.message}"
            + " Both are norms, in the optimiser's units." * other_units,
            *([effort] if self.rounds else []),
            *([judged] if self.rung in ("chains", "fitted response") and self.fit is None else []),
            *(f"Warning: {check.remedy}" for check in self.diagnostics.values() if check.remedy),
        ]


def standard_error(per_chain: Array, floor: Array) -> Array:
    """Return the standard error of the mean over chains, which is never below `floor`."""
    spread = (per_chain - per_chain[0]).std(0, ddof=1)
    return np.asarray(np.hypot(spread / np.sqrt(len(per_chain)), floor))
