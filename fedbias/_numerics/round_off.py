"""Measuring the round-off of a function that may compute in less than double precision.

Along a short line, what a polynomial leaves of a smooth function or of a kink shrinks with the
line. Round-off does not.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fedbias._base.random.probes import Probe
from fedbias._base.validate import EPS

_POINTS, _DEGREE = 12, 5  # of a line, and of the polynomial: six numbers are left to judge by
_LONGEST = 1 / 8  # units: half of a line on which a typical round is already a polynomial
_OF_MAGNITUDE = 2.0**-14  # half of a line that spans a thousand steps of single precision
_SHRINK, _LINES = 16.0, 5  # from one line to the next; five span more than a thousand steps
_LEVEL = 6  # a smaller fall from one line to the next is chance; a kink falls 16-fold
_DOUBLE = 16 * EPS  # of the largest number: double precision explains this much
_JUMPS = 2.0**-6  # units: anything rougher is part of the method, as quantisation is
_SPANNING_JUMPS = 512 * _JUMPS  # half of a line that spans a thousand of those; longer ones bend
_BOUND = 4  # standard deviations


@torch.no_grad()
def measure_round_off(
    function: Callable[[Tensor], Tensor], near: Tensor, magnitude: float, shortest: float = 0.0
) -> Tensor:
    """Return a bound on each output's round-off, or zeros if double precision explains it.

    Args:
        function: Maps rows to rows, in units in which typical changes are 1.
        near: A typical row.
        magnitude: The size of the numbers that `function` is known to compute with.
        shortest: Half the length that the first line needs, to span a known coarseness.
    """
    stream = Probe.ROUND_OFF.stream(near.device)
    # Evenly spaced points could fall in step with the rounding.
    cells = torch.arange(_POINTS, dtype=near.dtype, device=near.device)
    nodes = (2 * (cells + stream.uniform((_POINTS,))) / _POINTS - 1)[:, None]
    polynomials = torch.linalg.qr(nodes ** cells[: _DEGREE + 1]).Q

    def line(half: float) -> Tensor:
        # Every number moves upwards, so a stored variance stays positive.
        centre, direction = stream.uniform((2, len(near))) + 0.5
        return function(near + centre + half * (1 + nodes) * direction)

    def roughness(values: Tensor) -> Tensor:
        values = values - values[0]
        left = values - polynomials @ (polynomials.mT @ values)
        return torch.nan_to_num(left.norm(dim=0) / (_POINTS - _DEGREE - 1) ** 0.5, 0, 0, 0)

    half = max(_LONGEST, min(_OF_MAGNITUDE * magnitude, _SPANNING_JUMPS), shortest)
    coarse = roughness(first := line(half))
    # Many small moves can add up to a large result, whose rounding is no sign of low precision.
    magnitude = max(magnitude, float(first.nan_to_num(0, 0, 0).abs().max()))
    for _ in range(_LINES - 1):
        if coarse.max() <= _DOUBLE * magnitude:
            break
        half /= _SHRINK
        fine = roughness(line(half))
        if coarse.max() <= min(_LEVEL * float(fine.max()), _JUMPS):
            again = roughness(line(half))  # one line may cross a jump by chance
            if coarse.max() <= _LEVEL * again.max() and (fine + again).max() <= 2 * _JUMPS:
                return _BOUND * torch.stack([coarse, fine, again]).square().mean(0).sqrt()
        coarse = fine
    return torch.zeros_like(near)
