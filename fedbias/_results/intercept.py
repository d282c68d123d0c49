"""What `fit_intercept` returns."""

from dataclasses import dataclass

import numpy as np

from fedbias._base import formatting, validate
from fedbias._base.validate import Array

from .base import Report


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InterceptFit(Report):
    """A straight line through the means of several settings.

    Attributes:
        intercept: The line's value at 0.
        slope: Its slope.
        stderr: The standard deviation of `resampled`.
        resampled: The intercepts of the bootstrap's refitted lines.
    """

    intercept: float
    slope: float
    stderr: float
    resampled: Array

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return the bootstrap's percentile interval. It holds sampling error, not misfit."""
        level = validate.probability("level", level)
        low, high = np.quantile(self.resampled, [(1 - level) / 2, (1 + level) / 2])
        return float(low), float(high)

    def _title(self) -> str:
        low, high = (formatting.to_error(end, self.stderr) for end in self.interval())
        estimate = formatting.with_error(self.intercept, self.stderr)
        return f"Intercept {estimate}, 95% interval [{low}, {high}]; slope {self.slope:.4g}"
