"""The excess loss that a law implies: what its bias costs, and what its variance costs."""

import numpy as np
import torch
from torch import Tensor

from fedbias._model.loss import ExcessLoss, excess_loss
from fedbias._model.problem import Problem

from .law import Law

_NODES = 4  # of Gauss's rule from the optimum to the mean, which is exact for a loss of degree 8
_STEP = 2.0**-5  # of a standard deviation; it leaves a thousandth of the next order


def losses(problem: Problem, law: Law) -> Tensor | None:
    """Return each estimate's two costs, (estimates, 2), or None if the objective has no loss.

    Both come from gradients, which keep their digits where a difference of losses would not.
    """
    optimum, bias = problem.optimum.point, law.biases.mean(0)
    loss = excess_loss(problem, float(law.average("variance").clamp(min=0).mean().sqrt()))
    if isinstance(loss, str):
        return None
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    slopes = torch.stack([loss.gradient(optimum + bias * (1 + t) / 2) for t in nodes.tolist()])
    of_bias = bias.new_tensor(weights) @ slopes @ bias / 2
    mean, errors, count = optimum + bias, law.biases - bias, len(law.estimates)
    if count > 1:  # a sampled bias is too large, on average, by its own error
        of_bias = of_bias - _quadratic(loss, mean, errors) / (count * (count - 1))
    of_bias = of_bias + errors @ loss.gradient(mean)
    of_variance = torch.stack([_quadratic(loss, mean, each.rows) for each in law.estimates])
    return torch.stack([of_bias, of_variance], 1)


def _quadratic(loss: ExcessLoss, x: Tensor, rows: Tensor) -> Tensor:
    """Return half the sum of vᵀ H v over the rows v, for the Hessian H at `x`."""
    total = x.new_zeros(())
    for row in rows:
        total += (loss.gradient(x + _STEP * row) - loss.gradient(x - _STEP * row)) @ row
    return total / (4 * _STEP)
