"""From the errors of many runs, (chains, dim), to their size and their loss."""

import math

import numpy as np
import torch
from torch import Tensor

from fedbias._contracts.objective import PooledFit
from fedbias._model.loss import ExcessLoss

Estimate = tuple[float, float]  # a value, and its standard error
UNKNOWN: Estimate = (math.nan, math.nan)

# One run dominates if it holds this share of all the squared error, and so many times the others'
# mean. With Gaussian errors, a run does the latter less than once in 1e8.
_DOMINANT_SHARE, _DOMINANT_RATIO = 0.1, 60
_FEWEST_LOSSES = 32  # runs whose loss is taken, however large the table


def mean_of(values: Tensor) -> Estimate:
    """Return the mean of independent values; a single one is exact."""
    error = float(values.std()) / math.sqrt(len(values)) if len(values) > 1 else 0.0
    return float(values.mean()), error


def root_mean_square(errors: Tensor) -> Estimate:
    """Return √E|error|², with its standard error by the delta method."""
    mean, error = mean_of(errors.square().sum(1))
    return math.sqrt(mean), error / (2 * math.sqrt(mean)) if mean else 0.0


def has_standard_errors(fit: PooledFit | None) -> bool:
    """Say whether errors can be measured in the standard errors of a pooled fit."""
    return fit is not None and bool((np.isfinite(fit.stderr) & (fit.stderr > 0)).all())


def worst_coefficient(errors: Tensor, fit: PooledFit | None) -> Estimate:
    """Return the largest rmse of a coefficient over its standard error, in either of its units."""
    if fit is None or not has_standard_errors(fit):
        return UNKNOWN
    matrix = fit.to_original
    original = np.sqrt(((matrix @ fit.covariance) * matrix).sum(1))
    both = torch.cat([errors, errors @ errors.new_tensor(matrix).T], 1)
    scaled = both / errors.new_tensor(np.concatenate([fit.stderr, original]))
    return root_mean_square(scaled[:, scaled.square().sum(0).argmax(), None])


def dominant_share(errors: Tensor) -> float | None:
    """Return the worst run's share of the squared error, if it is too large to trust the mean."""
    squares = errors.square().sum(1)
    worst, total = float(squares.max()), float(squares.sum())
    others = (total - worst) / max(len(squares) - 1, 1)
    enough = len(squares) > 1 / _DOMINANT_SHARE
    dominant = enough and worst > max(_DOMINANT_SHARE * total, _DOMINANT_RATIO * others)
    return worst / total if dominant else None


def mean_loss(loss: ExcessLoss | str, points: Tensor, work: float) -> Estimate:
    """Return the mean excess loss, over as many of `points` as `work` pays for."""
    if isinstance(loss, str):
        return UNKNOWN
    affordable = int(work * len(points) / loss.cost.work(len(points)))
    return mean_of(loss(points[: max(_FEWEST_LOSSES, affordable)]))
