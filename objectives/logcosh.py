"""The scalar objective of arXiv:2608.26765."""

import math
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from fedbias import Objective, register, validate

from . import _shapes

# Quadrature up to `_NEAR`, and a series beyond it, each exact to double precision on its side.
_NEAR, _NODES, _TERMS = 2.0, 14, 9
_PLACES, _SHARES = (part.tolist() for part in np.polynomial.legendre.leggauss(_NODES))


@register("logcosh")
class LogCosh(Objective):
    """Identical clients with f'(x) = x + weight · log cosh x, in each coordinate.

    The optimum is 0, where f'' = 1 and f''' = weight. It is strongly convex if |weight| < 1.

    Args:
        weight: The size of the departure from a quadratic.
        dim: The number of coordinates, which do not interact.

    >>> LogCosh()(torch.tensor([[0.0], [1.0]])).round(decimals=3)
    tensor([[0.0000],
            [1.2170]])

    Reference: arXiv:2608.26765, equation 17.
    """

    defaults = MappingProxyType({"step_size": 1 / 24, "clients": 32, "local_steps": 2})

    def __init__(self, weight: float = 0.5, dim: int = 1) -> None:
        super().__init__(dim)
        _shapes.require_room(self.dim)
        self.weight = validate.real("weight", weight)

    def forward(self, theta: Tensor) -> Tensor:
        """Return the gradients."""
        return theta + self.weight * log_cosh(theta)

    def loss(self, theta: Tensor) -> Tensor:
        """Return the losses, which are 0 at the optimum."""
        return (theta * theta / 2 + self.weight * log_cosh_integral(theta)).sum(-1)


def log_cosh(x: Tensor) -> Tensor:
    """Return log cosh x, with full relative accuracy near 0 and no overflow far from it."""
    # Past 30, log cosh is a line to within 1e-26.
    bounded = x.clamp(-30.0, 30.0)
    half = torch.sinh(0.5 * bounded)  # cosh x − 1 = 2 sinh²(x/2), with no cancellation
    # This is |x − bounded|. Torch takes the higher derivatives of abs slowly, in Python.
    return torch.log1p(2 * half * half) + (x - bounded) * (bounded * (1 / 30))


def log_cosh_integral(x: Tensor) -> Tensor:
    """Return the integral of log cosh from 0 to x, with full relative accuracy.

    For x > 0 it is x²/2 − x log 2 + π²/24 + ½ Li₂(−exp(−2x)), whose terms cancel near 0.
    """
    half = x.clamp(-_NEAR, _NEAR) / 2
    places, shares = (torch.tensor(p, dtype=x.dtype, device=x.device) for p in (_PLACES, _SHARES))
    near = half * (shares * log_cosh(half[..., None] * (1 + places))).sum(-1)
    size, dilogarithm = x.abs(), torch.zeros_like(x)
    ratio = -torch.exp(-2 * size)
    for k in range(_TERMS, 0, -1):
        dilogarithm = ratio * (dilogarithm + 1 / k**2)
    far = size * (size / 2 - math.log(2)) + math.pi**2 / 24 + dilogarithm / 2
    return torch.where(size < _NEAR, near, x.sign() * far)
