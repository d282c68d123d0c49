"""A rough inverse of A = I − J that is the same linear map for every vector.

GMRES adapts to its right-hand side, so unless it has converged it is not linear, and it would turn
a vector of mean zero into one with a bias. A fixed number of heavy-ball steps is a polynomial in A.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .krylov import Operator, Spectrum

_MARGINS = (0.9, 1.05)  # times an eigenvalue of A: Ritz values lie a little inside the spectrum
_GRID = 48  # values of each parameter; the rate is then within about a tenth of the best
_STEP_SIZES = (0.05, 4.0)  # over A's largest eigenvalue; nothing beyond 4 converges
_VISIBLE = 1e-8  # relative: a smaller residual of the probe may be the round-off of many steps
_PATIENCE, _SPARE = 3, 20  # times the steps that the rate implies, and more steps, for a transient


@dataclass(frozen=True)
class HeavyBall:
    """So many steps of  u ← u + step_size (b − A u) + momentum (u − the u before),  from zero."""

    step_size: float
    momentum: float
    steps: int = 0

    def __call__(self, operator: Operator, rows: Tensor) -> Tensor:
        """Return about A⁻¹ b for each row b."""
        solution, iterates = torch.zeros_like(rows), self.iterates(operator, rows)
        for _ in range(self.steps):
            solution = next(iterates)[1]
        return solution

    def iterates(self, operator: Operator, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the residual that each step starts from, and the u that it ends at."""
        residual, move = rows, self.step_size * rows
        solution = move
        while True:
            yield residual, solution
            residual = rows - operator(solution)
            move = self.momentum * move + self.step_size * residual
            solution = solution + move


def design(operator: Operator, spectrum: Spectrum, probe: Tensor, tolerance: float) -> HeavyBall:
    """Return the iteration that soonest leaves `tolerance` of every mode, and of the row `probe`.

    If the spectrum misleads, it is the plain sum of the powers of J, which needs only stability.
    """
    values = np.append(1 - spectrum.values, [] if len(spectrum.values) else [1])
    modes, attempts = torch.from_numpy(values), []
    for ball, rate in (_fastest(values), (HeavyBall(1.0, 0.0), spectrum.radius)):
        expected = math.log(tolerance) / math.log(rate) if 0 < rate < 1 else 0.0
        both = ball.iterates(operator, probe[None]), ball.iterates(modes.mul, modes**0)
        for steps in range(int(_PATIENCE * expected) + _SPARE):
            real, ideal = (next(each)[0] for each in both)
            left = max(float(real.norm() / probe.norm()), float(ideal.abs().max()))
            if ideal.abs().max() <= tolerance and left <= max(tolerance, _VISIBLE):
                return HeavyBall(ball.step_size, ball.momentum, steps)
            if not left < 1 / tolerance**2:
                break
            attempts.append((left, steps, ball))
        if any(each[0] <= math.sqrt(tolerance) for each in attempts):
            break  # it converges, and round-off holds it back
    _, steps, ball = min(attempts, key=lambda each: each[:2], default=(1, 0, ball))
    return HeavyBall(ball.step_size, ball.momentum, steps)


def _fastest(values: np.ndarray) -> tuple[HeavyBall, float]:
    """Return the parameters whose slowest mode, among A's eigenvalues `values`, falls fastest."""
    values, sizes = np.outer(_MARGINS, values).ravel(), abs(values)
    step_size = np.geomspace(*_STEP_SIZES, _GRID)[:, None, None] / sizes.max()
    momentum = 1 - np.geomspace(1, math.sqrt(sizes.min() / sizes.max()) / 2, _GRID)[:, None]
    half = (1 + momentum - step_size * values) / 2  # each mode's factors solve z² − 2 half z + β
    root = np.sqrt(half**2 - momentum)
    rates = np.maximum(abs(half + root), abs(half - root)).max(-1)
    i, j = np.unravel_index(rates.argmin(), rates.shape)
    return HeavyBall(float(step_size[i, 0, 0]), float(momentum[j, 0])), float(rates[i, j])
