"""The stationary law to second order, however it was found; and how much finding it may cost."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fedbias._analysis.steady_state.outcomes import SteadyState

_RANK = 1e-16  # of the largest eigenvalue of a correlation matrix: a smaller one is round-off

# Work is that of `Cost`: 1e9 takes about a second.
LARGEST_WORK = 1e12  # a prediction that would take more is refused
PATIENCE = 7e9  # after this much, a sampled prediction settles for `_ROUGH`
_PERSISTENCE = 1e11  # after this much, it settles for what it has
REPLICATES = 16  # independent estimates, whose spread gives the standard error to about a fifth

# Standard errors, in norm.
_FINE, _ROUGH = 0.002, 0.25  # of the bias; the expansion's own error is rarely below the first
_OF_SPREAD = 0.002  # of x's standard deviation: enough, in the end, for a bias that may be zero
_VARIANCE = 10  # times the tolerance on the bias: that on x's total variance


@dataclass(frozen=True)
class Estimate:
    """One estimate of the law of x, in x's own units. Vectors have shape (dim,)."""

    drift: Tensor
    shift: Tensor
    variance: Tensor
    rows: Tensor  # (some, dim): their outer products add up to the covariance, or sample it
    long_run: Tensor  # (): T times the total variance of x's average over T rounds

    @classmethod
    def of(
        cls, steady: SteadyState, drift: Tensor, shift: Tensor, covariance: Tensor, long_run: Tensor
    ) -> Self:
        """Return the estimate that has a whole covariance."""
        scale = steady.flat.x_scale
        rows = factorised(covariance / scale.outer(scale)) * scale
        return cls(drift, shift, covariance.diagonal(), rows, long_run)


@dataclass(frozen=True)
class Law:
    """The exact estimate, or independent sampled ones; and what the whole state does."""

    steady: SteadyState
    estimates: Sequence[Estimate]
    covariance: Tensor | None  # (dim, dim), unless that is too large
    factor: Tensor  # (some, size): rows whose outer products add up to Σ, at least roughly
    mean: Tensor  # (size,): the shift of the whole state
    round_off: Tensor | float = 0.0  # in a sampled shift, which all estimates share
    has_every_order: bool = False  # whether the covariance has, as that of an affine round may

    def average(self, name: str) -> Tensor:
        """Return the covariance, or the mean of a field of the estimates."""
        if name == "covariance":
            assert self.covariance is not None
            return self.covariance
        return torch.stack([getattr(each, name) for each in self.estimates]).mean(0)

    def but(self, drift: Tensor, shift: Tensor, covariance: Tensor, long_run: Tensor) -> Self:
        """Return this law with one other estimate in place of its own."""
        estimate = Estimate.of(self.steady, drift, shift, covariance, long_run)
        return dataclasses.replace(self, estimates=[estimate], covariance=covariance)

    @property
    def biases(self) -> Tensor:
        """Each estimate's bias, (estimates, dim)."""
        return torch.stack([each.drift + each.shift for each in self.estimates])

    @property
    def stderr(self) -> Tensor:
        """The standard error of their mean, (dim,); zero if there is only the exact one."""
        return (standard_error(self.biases).square() + self.round_off**2).sqrt()


@dataclass(frozen=True)
class Effort:
    """What the caller asks of a prediction.

    Attributes:
        method: "exact", "sampled", or "auto" for the exact one where it is affordable.
        rtol: The standard error, over the bias, that a sampled prediction must reach.
        seed: Selects its samples.
        work: The most that it may cost.
    """

    method: str = "auto"
    rtol: float | None = None
    seed: int = 0
    work: float = LARGEST_WORK

    def is_met(self, law: Law, spent: float) -> bool:
        """Say whether `law`, which has cost `spent`, is precise enough."""
        variances = torch.stack([each.variance.sum() for each in law.estimates])
        error, bias = standard_error(law.biases).norm(), law.biases.mean(0).norm()
        least = torch.as_tensor(law.round_off).norm() + law.steady.floor
        if self.rtol is None and spent > PATIENCE:
            return bool(error <= max(_ROUGH * bias, _OF_SPREAD * variances.mean().sqrt(), least))
        rtol = self.rtol or _FINE
        return bool(
            error <= max(rtol * bias, least)
            and standard_error(variances) <= _VARIANCE * rtol * variances.mean()
        )

    def next_stop(self, spent: float) -> float:
        """Return the total work at which sampling should pause for `is_met`, at the latest."""
        if self.rtol is not None:
            return self.work
        return min(PATIENCE if spent <= PATIENCE else _PERSISTENCE, self.work)

    def is_spent(self, spent: float) -> bool:
        """Say whether sampling must end."""
        return spent >= (self.work if self.rtol else min(_PERSISTENCE, self.work))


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
