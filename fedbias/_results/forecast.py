"""What `forecast` returns."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from fedbias._base.formatting import with_error
from fedbias._base.storage.record import Record, plain
from fedbias._base.validate import Array

from .base import Table, headline, table
from .pooled import rows_report
from .units import Convertible

if TYPE_CHECKING:
    import pandas as pd

START, BIAS, SPREAD = "what is left of the start", "stationary bias", "spread between runs"
RESOLVED = 3  # standard errors, from which on a part is told from zero
_MOST_LISTED = 30  # coordinates in print
_ROUNDING = 1.005  # a ratio of two numbers that print alike
_SCORES = ("rmse", "worst_se", "excess_loss")


@dataclass(frozen=True, eq=False, kw_only=True)
class Curve(Record):
    """One value for each length of run, the longest last. Vectors are given by their norms."""

    rounds: tuple[int, ...]
    tail: tuple[int, ...]
    rmse: Array
    rmse_stderr: Array
    bias: Array
    std: Array
    transient: Array
    transient_stderr: Array
    worst_se: Array
    worst_se_stderr: Array
    excess_loss: Array
    excess_loss_stderr: Array


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Forecast(Convertible):
    """The error of one run's estimate, the mean of its last iterates. Vectors have shape (dim,).

    rmse² = |bias|² + |std|², and bias = transient + stationary_bias.

    Attributes:
        bias: The estimate's mean over runs, minus the optimum.
        bias_stderr: Its standard error.
        std: The estimate's standard deviation between runs.
        stationary_bias: The bias of an endless run; NaN if it was not found, as `message` says.
        stationary_stderr: Its standard error.
        optimum: The root of the weighted mean gradient.
        models: The models that the run trains side by side; more than one under a cure.
        gradients: The client gradients that the run takes.
        rows: The rows of data that those read; None where there are none to count.
        chains: The runs that were simulated; 1 if nothing is random.
        message: What else to know of these numbers, if anything.
        coordinates: The coordinates' names.
        fit: For a table, the pooled fit's uncertainty, units and rows.
        settings: The settings, with defaults filled in.
        versions: Of fedbias and the libraries that it used.
    """

    bias: Array
    bias_stderr: Array
    std: Array
    stationary_bias: Array
    stationary_stderr: Array
    optimum: Array
    _points: Curve
    models: int
    gradients: float
    rows: float | None
    chains: int
    message: str
    _original: "Forecast | None"  # for a table, the same in its own units
    coordinates: tuple[str, ...]
    versions: dict[str, str]

    @property
    def rounds(self) -> int:
        """The length of the run."""
        return self._points.rounds[-1]

    @property
    def tail(self) -> int:
        """How many of the last iterates the estimate averages."""
        return self._points.tail[-1]

    @property
    def rmse(self) -> float:
        """The root of the mean, over runs, of the squared distance from the optimum."""
        return float(self._points.rmse[-1])

    @property
    def rmse_stderr(self) -> float:
        """The standard error of `rmse`."""
        return float(self._points.rmse_stderr[-1])

    @property
    def transient(self) -> Array:
        """What is left of the start: `bias - stationary_bias`."""
        return self.bias - self.stationary_bias

    @property
    def excess_loss(self) -> float | None:
        """The mean loss of the estimate, less the optimum's; None where there is no loss."""
        return _known(self._points.excess_loss)

    @property
    def excess_loss_stderr(self) -> float | None:
        """The standard error of `excess_loss`."""
        return _known(self._points.excess_loss_stderr)

    @property
    def worst_se(self) -> float | None:
        """For a table, the largest rmse of a coefficient, in the pooled fit's standard errors.

        An intercept counts twice: where the features are zero, and where they are at their means.
        """
        return _known(self._points.worst_se)

    @property
    def worst_se_stderr(self) -> float | None:
        """The standard error of `worst_se`."""
        return _known(self._points.worst_se_stderr)

    def _parts(self) -> dict[str, tuple[float, float]]:
        """Return the norm of each part of the error, and the norm of its standard errors."""
        points, lasting = self._points, (self.stationary_bias, self.stationary_stderr)
        size, doubt = (float(np.linalg.norm(vector)) for vector in lasting)
        return {
            START: (float(points.transient[-1]), float(points.transient_stderr[-1])),
            BIAS: (size, doubt),
            # As for one Gaussian coordinate; more of them average out.
            SPREAD: (float(points.std[-1]), float(points.std[-1]) / math.sqrt(2 * self.chains)),
        }

    def curve(self) -> "pd.DataFrame":
        """Return one row for each of up to 48 shorter runs, this one last, with vectors as norms.

        Each averages the same share of its rounds as this one, and at least its last iterate.
        """
        import pandas as pd

        frame = pd.DataFrame({name: np.asarray(v) for name, v in vars(self._points).items()})
        after = list(frame.columns).index("transient_stderr") + 1
        frame.insert(after, "stationary_bias", self._parts()[BIAS][0])
        frame.insert(after + 1, "stationary_stderr", self._parts()[BIAS][1])
        return frame

    def to_frame(self) -> "pd.DataFrame":
        """Return one row per coordinate."""
        import pandas as pd

        names = ("bias", "bias_stderr", "std", "transient", "stationary_bias", "stationary_stderr")
        columns = {"coordinate": self.coordinates, "rmse": np.hypot(self.bias, self.std)}
        columns |= {name: getattr(self, name) for name in (*names, "optimum")}
        fit = {} if self.fit is None else {"fit_stderr": self.fit.stderr}
        return pd.DataFrame(columns | fit | {"units": self.units})

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as strict JSON values, with the curve under "curve"."""
        fields = super().to_dict() | {"curve": self._points.to_dict()}
        names = ["rounds", "tail", *_SCORES, *(f"{name}_stderr" for name in _SCORES), "transient"]
        return {name: plain(getattr(self, name)) for name in names} | fields

    def _converted(self, matrix: Array) -> Self:
        return cast(Self, self._original)

    def _blocks(self) -> list[str | Table]:
        return [
            f"Forecast for {headline(self.settings)}",
            self._estimate(),
            cast(Forecast, self._working or self)._totals(),
            *self._coordinates(),
            *([self.message] if self.message else []),
            *rows_report(self.fit),
        ]

    def _estimate(self) -> str:
        what = (
            "the last iterate" if self.tail == 1 else f"the mean of the last {self.tail:,} iterates"
        )
        cure = [] if self.models == 1 else [f"{self.models} models side by side"]
        if self.settings["method"] == "jackknife":
            cure.append("the jackknife")
        if "orders" in self.settings:
            cure.append(f"extrapolation of orders {tuple(self.settings['orders'])}")
        cured = f", from {cure[0]} with {' and '.join(cure[1:])}" if cure else ""
        read = "" if self.rows is None else f", {self.rows:,.0f} rows"
        return (
            f"After {self.rounds:,} round{'s' * (self.rounds > 1)} ({self.gradients:,.0f} "
            f"gradients{read}), the estimate is {what}{cured}."
        )

    def _totals(self) -> Table:
        rows = [["rmse", _shown(self.rmse, self.rmse_stderr)]]
        for name, (size, doubt) in self._parts().items():
            resolved = size >= RESOLVED * doubt or name == SPREAD
            text = f"{size:.3g}" if resolved else f"under {size + 2 * doubt:.2g}"
            rows.append([f"  {name}", "unknown" if math.isnan(size) else text])
        if self.excess_loss is not None:
            rows.append(["excess loss", _shown(self.excess_loss, self.excess_loss_stderr)])
        if self.worst_se is not None:
            rows.append(["worst coefficient, in SEs", _shown(self.worst_se, self.worst_se_stderr)])
        source = f"over {self.chains:,} runs" if self.chains > 1 else "exactly"
        units = "" if self.fit is None else ", in the optimiser's units"
        return Table([f"Distance from the optimum{units}", source], rows)

    def _coordinates(self) -> list[str | Table]:
        if self.fit is None and not 1 < len(self.bias) <= _MOST_LISTED:
            return []
        rmse = np.hypot(self.bias, self.std)
        numbers = {"optimum": self.optimum, "bias": self.bias, "std": self.std, "rmse": rmse}
        listed, unlisted = np.arange(len(rmse)), []
        if self.fit is not None:
            with np.errstate(divide="ignore", invalid="ignore"):
                ratios = rmse / self.fit.stderr
            numbers = {"pooled fit": numbers.pop("optimum"), "its SE": self.fit.stderr} | numbers
            numbers["rmse/SE"], listed = ratios, np.sort(np.argsort(-ratios)[:_MOST_LISTED])
            if self.worst_se is not None and self.worst_se > _ROUNDING * ratios.max():
                where = "means" if self._working else "zeros"
                unlisted = [f"The worst coefficient is an intercept at the features' {where}."]
        columns = {"": [self.coordinates[index] for index in listed]}
        columns |= {name: [f"{v:.3g}" for v in values[listed]] for name, values in numbers.items()}
        cut = [f"These are the {len(listed)} worst of {len(rmse):,}."] * (len(listed) < len(rmse))
        return ["", table(columns), *cut, *unlisted, *self._units_note()]


def _known(values: Array) -> float | None:
    return None if math.isnan(values[-1]) else float(values[-1])


def _shown(value: float, error: float | None) -> str:
    return with_error(value, error) if error and error > 1e-6 * abs(value) else f"{value:.6g}"
