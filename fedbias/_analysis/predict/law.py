"""The stationary law to second order, however it was found."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbias._analysis.steady_state.outcomes import SteadyState

_RANK = 1e-16  # of the largest eigenvalue of a correlation matrix: a smaller one is round-off


@dataclass(frozen=True)
class Estimate:
    """One estimate of the law of x, in x's own units. Vectors have shape (dim,)."""

    drift: Tensor
    shift: Tensor
    variance: Tensor
    rows: Tensor  # (some, dim): their outer products add up to the covariance, or sample it
    long_run: float  # T times the total variance of x's average over T rounds


@dataclass(frozen=True)
class Law:
    """The exact estimate, or independent sampled ones; and what the whole state does."""

    steady: SteadyState
    estimates: Sequence[Estimate]
    covariance: Tensor | None  # (dim, dim), unless that is too large
    factor: Tensor  # (some, size): rows whose outer products add up to Σ, at least roughly
    mean: Tensor  # (size,): the shift of the whole state
    blur: Tensor | float = 0.0  # the round-off in a sampled shift, which all estimates share

    def average(self, name: str) -> Tensor:
        """Return the mean of a vector of the estimates."""
        return torch.stack([getattr(each, name) for each in self.estimates]).mean(0)

    @property
    def biases(self) -> Tensor:
        """Each estimate's bias, (estimates, dim)."""
        return torch.stack([each.drift + each.shift for each in self.estimates])

    @property
    def stderr(self) -> Tensor:
        """The standard error of their mean, (dim,); zero if there is only the exact one."""
        return (standard_error(self.biases).square() + self.blur**2).sqrt()


def standard_error(values: Tensor) -> Tensor:
    """Return the standard error of the mean over the first axis; zero for a single row."""
    return values.std(0) / len(values) ** 0.5 if len(values) > 1 else torch.zeros_like(values[0])


def factorised(covariance: Tensor) -> Tensor:
    """Return rows whose outer products add up to `covariance`, whatever its entries' scales."""
    scale = covariance.diagonal().clamp(min=0).sqrt()
    scale = scale.clamp(min=_RANK**0.5 * float(scale.max()) or 1.0)
    values, vectors = torch.linalg.eigh(covariance / scale.outer(scale))
    rows: Tensor = (vectors * values.clamp(min=0).sqrt()).mT * scale
    return rows[values > _RANK * values[-1]]
