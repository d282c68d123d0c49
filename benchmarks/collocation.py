"""Exact stationary means of small Markov chains, by collocation. NumPy and SciPy only."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.interpolate import BarycentricInterpolator, CubicSpline


class Unresolved(ArithmeticError):
    """The collocation cannot give the mean to the tolerance."""


@dataclass(frozen=True)
class Axis:
    """A coordinate's range; `grid(count)` gives nodes, and each node's function at any points."""

    low: float
    high: float
    count: int
    grid: Callable

    def hold(self, points):
        """Return the nearest points of the range, and the chance that a chain goes on from there.

        The chance falls with the overshoot, and does not jump, which would spoil polynomials.
        """
        points = np.nan_to_num(points, nan=np.inf)
        held = points.clip(self.low, self.high)
        return held, np.maximum(1 - abs(points - held) / (self.high - self.low), 0)


def chebyshev(low, high, count):
    """Return an axis of polynomials."""

    def grid(count):
        nodes = (low + high) / 2 - (high - low) / 2 * np.cos(np.linspace(0, np.pi, count))
        weights = (-1.0) ** np.arange(count) * np.r_[0.5, np.ones(count - 2), 0.5]
        return nodes, BarycentricInterpolator(nodes, np.eye(count), wi=weights)

    return Axis(low, high, count, grid)


def hermite(count):
    """Return an axis for a standard normal coordinate, which no interval holds."""

    def grid(count):
        nodes = np.polynomial.hermite_e.hermegauss(count)[0]
        return nodes, BarycentricInterpolator(nodes, np.eye(count))

    return Axis(-np.inf, np.inf, count, grid)


def splines(core, reach, count=301):
    """Return an axis of splines, whose knots are dense within `core` and go out to `reach`."""

    def grid(count):
        nodes = core * np.sinh(np.linspace(-1, 1, count) * np.arcsinh(reach / core))
        return nodes, CubicSpline(nodes, np.eye(count))

    return Axis(-reach, reach, count, grid)


def stationary_mean(step, law, *axes, rtol=1e-4):
    """Return the stationary mean of the first coordinate of z ↦ step(*z, outcome).

    `law` lists (outcome, chance). A chain that leaves the axes may start again in their middle.
    If it were only held at the edge, it would stay there wherever the map points outwards, as a
    cubic gradient's does, and with that second closed class the mean would be undetermined.

    Raises:
        Unresolved: If round-off, those restarts or the grid may move the mean by `rtol` of it.
    """
    law = list(law)
    mean, errors = _solve(step, law, axes, [axis.count for axis in axes])
    coarse, _ = _solve(step, law, axes, [3 * axis.count // 4 for axis in axes])
    for cause, error in (errors | {"a coarser grid": abs(mean - coarse)}).items():
        if not error <= rtol * abs(mean):
            raise Unresolved(f"The mean of {mean:.3g} moves by {error:.1g} with {cause}.")
    return mean


def _solve(step, law, axes, counts):
    """Return the mean on one grid, and bounds on its errors, by their cause."""
    nodes, bases = zip(*(a.grid(n) for a, n in zip(axes, counts, strict=True)), strict=True)
    grid = [each.ravel() for each in np.meshgrid(*nodes, indexing="ij")]
    size, middle = len(grid[0]), np.ravel_multi_index([n // 2 for n in counts], counts)
    moves = np.zeros((size, size))
    for outcome, chance in law:
        rows = np.full((size, 1), chance)
        for axis, basis, ends in zip(axes, bases, np.atleast_2d(step(*grid, outcome)), strict=True):
            held, stays = axis.hold(ends)
            rows = (rows[:, :, None] * (stays[:, None] * basis(held))[:, None, :]).reshape(size, -1)
        moves += rows
    leaving = sum(chance for _, chance in law) - moves.sum(1)
    moves[:, middle] += leaving
    # x = mean + (I − P) h for a function h that is 0 in the middle, whose place the mean takes.
    system = np.eye(size) - moves
    system[:, middle] = 1
    inverse = np.linalg.inv(system)
    solution, stationary = inverse @ grid[0], inverse[middle]
    condition = np.linalg.norm(system, np.inf) * np.linalg.norm(inverse, np.inf)
    return float(solution[middle]), {
        "round-off": np.finfo(float).eps * condition * abs(solution).max(),
        # A restart changes the sum of all later x by a difference of h.
        "the chains that leave the axes": abs(stationary @ leaving) * np.ptp(solution),
    }


def jointly(*laws):
    """Return the law of independent outcomes, as tuples."""
    return [
        (tuple(outcome for outcome, _ in ways), np.prod([chance for _, chance in ways]))
        for ways in itertools.product(*laws)
    ]


def equally(outcomes):
    """Return the uniform law."""
    outcomes = list(outcomes)
    return [(outcome, 1 / len(outcomes)) for outcome in outcomes]


def from_density(density, reach, count=801):
    """Return a quadrature of a density on the line, which is dense near 0."""
    t = np.linspace(-1, 1, count) * np.arcsinh(reach)
    weights = density(np.sinh(t)) * np.cosh(t)
    return list(zip(np.sinh(t), weights / weights.sum(), strict=True))
