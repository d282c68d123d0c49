"""Newton's step on the total of the sites' sums, and how much of the way it leaves.

A move that changes no row's score by more than r changes no row's curvature by more than a factor
exp(r). So if that holds of all moves as long as the step, with r < 1, the optimum exists, and the
step leaves at most the share −log(1 − r) / r − 1 ≈ r / 2 of its length, in the Hessian's norm.
"""

import math

import numpy as np
from scipy import linalg

from fedbias._base.validate import EPS, Array
from fedbias.data._pool import Pool

# Moments bound r as if one row held all of the variance, which is far from true of most tables. Up
# to the first of these, a step seldom leaves the second as its share, even with heavy tails.
_NEAR, _LIKELY = 4, 0.4
_SEPARATES = 0.4  # a step of a level's coefficient; it is about 1 if the level has one outcome


class Newton:
    """The step from a model, in working units, on the sum of the rows' penalised losses.

    Attributes:
        x: The model. A softmax's is without what could be added in every class at no cost.
        inverse: The inverse Hessian.
        change: The bound on r.
        left: The length that the step leaves, or infinity. It is a bound if r is under 0.5.
    """

    def __init__(self, sites: Pool, model: Array, l2: float) -> None:
        self.sums, self.rows = sites.totals(), sum(site.rows for site in sites.sites.values())
        classes, width = len(sites.classes) or 1, len(sites.coordinates)
        penalty = self.rows * l2 * (np.arange(width) >= sites.intercept)
        common = np.full((classes, classes), bool(sites.classes) / classes)
        idle = np.kron(common, np.diag(penalty == 0))
        self.to_original = np.kron(np.eye(classes), sites.to_original)
        self.x = linalg.solve_triangular(self.to_original, model)
        self.x -= idle @ self.x

        squares, indicators = _features(sites, self.rows)
        # Of a move, the mean square change of a row's score; for softmax, of the gap between two.
        self._squares = np.kron((np.eye(classes) - common) * min(classes, 2), squares)
        self._gradient = self.sums.gradient + np.tile(penalty, classes) * self.x
        self._hessian = self.sums.hessian + np.diag(np.tile(penalty, classes))
        self._hessian += idle * (np.abs(idle) @ self._hessian.diagonal())  # to have an inverse
        inverse, self.round_off = _inverse(self._hessian)
        self.inverse = inverse - idle @ inverse @ idle
        self.step = -self.inverse @ self._gradient

        length, self.change = math.sqrt(abs(self.step @ self._gradient)), 0.0
        if sites.objective != "least_squares":
            leverage = self.rows * np.abs(np.linalg.eigvals(self.inverse @ self._squares)).max()
            self.change = math.sqrt(leverage) * length
        r = max(self.change, self.round_off)
        share = -math.log1p(-r) / r - 1 + self.round_off if r < 1 else math.inf
        levels = np.abs(self.to_original @ self.step)[np.tile(indicators, classes)]
        if r < _NEAR and self.round_off < _LIKELY and not (levels > _SEPARATES).any():
            share = min(share, _LIKELY)
        self.left = length * share if math.isfinite(share) else math.inf

    def damped(self) -> Array:
        """Return a step that is safe from far off, where Newton's overshoots."""
        step, damping = self.step, 1e-6
        while self.change and self._size(step) > max(1, self._size(self.x) / 3):
            step = -_inverse(self._hessian + damping * self._squares)[0] @ self._gradient
            damping *= 3
        return np.asarray(step)

    def fall(self, step: Array) -> float:
        """Return how much a step lowers a row's mean loss, if that is quadratic."""
        return -float(step @ (self._gradient + self._hessian @ step / 2)) / self.rows

    def _size(self, move: Array) -> float:
        return math.sqrt(abs(move @ self._squares @ move))


def _features(sites: Pool, rows: int) -> tuple[Array, Array]:
    """Return the mean outer product of a row's features, and which of them are only 0 or 1."""
    squares, mean = np.zeros((len(sites.scales),) * 2), np.zeros_like(sites.scales)
    for site, to_working in zip(sites.sites.values(), sites.maps, strict=True):
        width = to_working.shape[1]
        moments = linalg.block_diag(np.eye(1), site.covariance)[:width, :width]
        squares += site.rows / rows * to_working @ moments @ to_working.T
        mean += site.rows / rows * to_working[:, 0]
    share, variance = sites.centres + sites.scales * mean, squares.diagonal() - mean**2
    indicators = np.isclose(sites.scales**2 * variance, share * (1 - share), atol=0)
    return squares, indicators & (np.arange(len(mean)) >= sites.intercept)


def _inverse(matrix: Array) -> tuple[Array, float]:
    """Return the inverse and its relative round-off, which is 1 if there is no inverse."""
    roots = np.sqrt(np.maximum(matrix.diagonal(), EPS**2))
    values, vectors = np.linalg.eigh(matrix / np.outer(roots, roots))
    values = np.maximum(values, noise := 16 * EPS * len(matrix))
    return (vectors / values) @ vectors.T / np.outer(roots, roots), float(noise / values[0])
