"""Measuring the round-off in an objective's gradients, whatever its origin and its units."""

import math

import torch
from torch import Tensor

from fedbias._base.validate import EPS

from .slope import Slope

_CORNERS = 3  # pairs of points at which round-off is sampled
_MARGIN = 32.0  # how many times a box must be wider than the errors within it
_WIDENINGS = 40  # of that box; each is by `_MARGIN` where round-off hides all response
_NARROWEST = 1e-30  # half-width of the first box where x is 0; single precision still holds it


def arithmetic_noise(slope: Slope, x: Tensor, each: Tensor) -> Tensor:
    """Return the round-off that double precision must leave in the mean of `each` at `x`."""
    return EPS * (slope.field.weights @ each.abs() + slope.magnitude(x))


def measured_noise(slope: Slope, x: Tensor, least: Tensor, widest: float) -> Tensor | None:
    """Return the round-off in the mean gradient near `x`, or None if `slope` is not its slope.

    This finds the smallest box, wider than `least` and coordinate by coordinate, from whose corners
    Newton's step leads back to its centre. Round-off spoils a box that is too small, and a bend one
    that is too large. None is left if the slope is wrong, or too slight to tell from nothing.
    """
    field = slope.field
    least = torch.maximum(least.abs().nan_to_num(0, 0, 0), EPS * x.abs())
    radius = (4 * _MARGIN * least).clamp(min=_NARROWEST)
    for _ in range(_WIDENINGS):
        if not radius.max() <= widest:
            return None
        noise = torch.zeros_like(x)
        for _ in range(_CORNERS):
            offset = (x + radius * field.signs()) - x
            # The odd part alone, so that a kink at x counts as its two sides' mean.
            defect = (field(x + offset) - field(x - offset)) / 2 - slope.times(offset)
            needed = _MARGIN * slope.flow(math.inf, defect).abs()
            if not (needed <= radius).all():
                radius = torch.maximum(radius, 2 * needed)
                break
            noise = torch.maximum(noise, defect.abs())
        else:
            return 4 * noise * bool(radius.max() > _NARROWEST)  # a few samples miss the largest
    return None
