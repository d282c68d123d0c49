"""What `predict` returns."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from fedbias._base import formatting
from fedbias._base.storage.record import plain
from fedbias._base.validate import Array
from fedbias._contracts.objective import PooledFit

from . import large, pooled
from .base import Block, headline, table
from .units import ORIGINAL, Convertible

if TYPE_CHECKING:
    import pandas as pd

_SIX_DIGITS = 1e-6  # a relative error that the printed values do not show


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Prediction(Convertible):
    """The stationary bias to second order in the noise. Vectors have shape (dim,).

    Attributes:
        bias: `drift + noise_shift`.
        drift: The noise-free fixed point, of the mean over any events, minus the optimum.
        noise_shift: The part that is proportional to the variance that noise and events add.
        stderr: The standard error of `bias`, if that was sampled; zero if it is exact.
        replicates: (some, dim). The independent estimates whose mean a sampled `bias` is.
        optimum: The root of the weighted mean gradient.
        covariance: (dim, dim). The stationary covariance of x, to the same order. None if
            it was sampled for more than 1,000 coordinates.
        variance: Its diagonal.
        mse_stderr: The standard error of `mse`.
        bias_loss: The loss at the stationary mean, above the optimum's. None without a loss.
        variance_loss: What the fluctuation about that mean adds.
        excess_loss_stderr: The standard error of their sum, `excess_loss`.
        mixing_time: The rounds in which a disturbance falls by a factor e; at least 1.
        rounds_to_matter: The rounds after which the bias outweighs the sampling error of one
            run's averaged iterate, in norm.
        nonlinearity: The rough relative error of `noise_shift` in its worst coordinate; above 0.1,
            `predict` warns.
        round_off: What rounding can leave in `drift`.
        local_optimum: Whether the loss may have minima other than `optimum`.
        coordinates: The coordinates' names.
        fit: For a table, the pooled fit's uncertainty, units and rows.
        settings: The problem, with defaults filled in.
        versions: Of fedbias and the libraries that it used.
    """

    bias: Array
    drift: Array
    noise_shift: Array
    optimum: Array
    covariance: Array | None
    mixing_time: float
    rounds_to_matter: float
    nonlinearity: float
    round_off: float
    coordinates: tuple[str, ...]
    fit: PooledFit | None
    settings: dict[str, Any]
    versions: dict[str, str]
    stderr: Array = field(default_factory=lambda: np.empty(0))
    replicates: Array | None = None
    variance: Array = field(default_factory=lambda: np.empty(0))
    mse_stderr: float = 0.0
    bias_loss: float | None = None
    variance_loss: float | None = None
    excess_loss_stderr: float | None = None
    local_optimum: bool = False

    def __post_init__(self) -> None:
        """Fill in what an older file lacks."""
        if self.replicates is None:
            object.__setattr__(self, "stderr", np.zeros_like(self.bias))
        if self.covariance is not None:
            object.__setattr__(self, "variance", np.diag(self.covariance).copy())

    @property
    def mean(self) -> Array:
        """The predicted stationary mean of x."""
        return self.optimum + self.bias

    @property
    def norm(self) -> float:
        """|bias|, with the inflation by any sampling error taken out."""
        return math.sqrt(max(float(self.bias @ self.bias - self.stderr @ self.stderr), 0))

    @property
    def norm_stderr(self) -> float:
        """The standard error of `norm`."""
        if self.replicates is None or not self.bias.any():
            return 0.0
        along = self.replicates @ self.bias / np.linalg.norm(self.bias)
        return float(along.std(ddof=1)) / math.sqrt(len(along))

    @property
    def mse(self) -> float:
        """E |x − x*|²: the square of `norm`, plus the total variance."""
        return self.norm**2 + float(self.variance.sum())

    @property
    def excess_loss(self) -> float | None:
        """E F(x) − F(x*), which is `bias_loss + variance_loss`; None if there is no loss."""
        if self.bias_loss is None or self.variance_loss is None:
            return None
        return self.bias_loss + self.variance_loss

    def to_dict(self) -> dict[str, Any]:
        """Return the fields, and `norm`, `mse` and `excess_loss`, as strict JSON values."""
        derived = ("norm", "norm_stderr", "mse", "excess_loss")
        return super().to_dict() | {name: plain(getattr(self, name)) for name in derived}

    def _converted(self, matrix: Array) -> Self:
        vectors = ("bias", "drift", "noise_shift", "optimum")
        changes: dict[str, Any] = {name: matrix @ getattr(self, name) for name in vectors}
        if self.covariance is None:
            changes["variance"] = np.full_like(self.variance, np.nan)
        else:
            changes["covariance"] = matrix @ self.covariance @ matrix.T
            changes["variance"] = np.diag(changes["covariance"]).copy()
        if self.replicates is not None:
            changes["replicates"] = each = self.replicates @ matrix.T
            changes["stderr"] = each.std(0, ddof=1) / math.sqrt(len(each))
            changes["mse_stderr"] = math.nan
        round_off = self.round_off * float(abs(matrix).sum(1).max())
        return dataclasses.replace(self, **changes, round_off=round_off)

    def to_frame(self) -> "pd.DataFrame":
        """Return one row per coordinate."""
        import pandas as pd

        names = ("bias", "drift", "noise_shift", "optimum")
        columns = {name: getattr(self, name) for name in names} | {"std": self._std}
        fit = {} if self.fit is None else {"fit_stderr": self.fit.stderr}
        last = {"stderr": self.stderr, "units": self.units}
        return pd.DataFrame({"coordinate": self.coordinates, **columns, **fit, **last})

    @property
    def _std(self) -> Array:
        return np.sqrt(np.maximum(self.variance, 0))

    @property
    def _round_offs(self) -> Array:
        """Each coordinate's own round-off, since a table's units can differ by many powers."""
        if isinstance(working := self._working, Prediction) and working.fit is not None:
            return np.asarray(abs(working.fit.to_original).sum(1) * working.round_off)
        return np.full_like(self.bias, self.round_off)

    def _beside_fit(self) -> list[Block]:
        if self.fit is None:
            return []
        errors = self._round_offs + self.stderr
        estimates, own = {"federated": (self.bias, errors)}, self.units == ORIGINAL
        subject = "the federated estimate is predicted to settle"
        doubt = self.nonlinearity * abs(self.noise_shift) + errors + self.stderr
        return [
            *pooled.comparison(self.fit, self.coordinates, self.optimum, estimates, own),
            *self._units_note(),
            *pooled.verdict(self.fit, self.coordinates, self.bias, doubt, subject),
            *(f"Warning: {text}" for text in self.fit.warnings),
            "",
        ]

    def _blocks(self) -> list[Block]:
        def shown(values: Array) -> list[str]:
            if self.replicates is not None:
                real = abs(values) > self._round_offs
                return list(map(formatting.to_error, values * real, self.stderr))
            return list(map(formatting.exact, values, self._round_offs))

        sampled = list(map(formatting.with_error, self.bias, self.stderr))
        columns = {
            "": self.coordinates,
            "bias": shown(self.bias) if self.replicates is None else sampled,
            "from heterogeneity": shown(self.drift),
            "from noise": shown(self.noise_shift),
            "SD of one iterate": list(map(formatting.rounded, self._std, self._std / 10)),
        }
        error = f"{100 * float(f'{self.nonlinearity:.1g}'):g}%"
        approximate = f" The part from noise may be off by roughly {error}."
        matters = "The bias never outweighs the sampling error of the averaged iterate."
        if math.isfinite(self.rounds_to_matter):
            rounds = f"round {max(1, math.ceil(float(f'{self.rounds_to_matter:.3g}'))):,}"
            matters = f"The bias outweighs the averaged iterate's sampling error from {rounds}."
        return [
            f"Predicted bias of {headline(self.settings)}",
            *self._beside_fit(),
            *(large.worst(columns, self.bias) if large.is_large(self.bias) else [table(columns)]),
            *self._totals(),
            f"Mixing time {self.mixing_time:.3g} rounds."
            + approximate * (self.nonlinearity > _SIX_DIGITS),
            matters,
            *[large.LOCAL] * self.local_optimum,
            *pooled.rows_report(self.fit),
        ]

    def _totals(self) -> list[Block]:
        def shown(value: float, error: float | None) -> str:
            return formatting.with_error(value, error) if error and error > 0 else f"{value:.4g}"

        parts = []
        if self.fit is None and len(self.bias) > 1:  # a table's coefficients share no unit
            parts.append(f"the bias has norm {shown(self.norm, self.norm_stderr)}")
            parts.append(f"the mean squared error is {shown(self.mse, self.mse_stderr)}")
        if self.excess_loss is not None:
            parts.append(
                f"the excess loss is {shown(self.excess_loss, self.excess_loss_stderr)}, of which "
                f"the bias costs {self.bias_loss:.2g}"
            )
        return [f"In the long run, {'; '.join(parts)}."] if parts else []
