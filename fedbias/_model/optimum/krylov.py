"""The mean gradient's Jacobian in many dimensions, from products alone."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .field import Derivative, Field, Stored
from .slope import Dense, Slope, Spectrum, gain

_LARGEST_DENSE = 64  # coordinates; a Krylov space rarely takes more products than this
_UNEVEN = 1e5  # the ratio between rows' sizes past which a space converges only if they are evened
_BASIS, _LEAST_DEPTH = 2**20, 200  # numbers that a basis may hold; vectors that it always may
_FORCING = 1e-2  # the part of the gradient that a step may leave


def slopes(field: Field, x: Tensor) -> Iterator[Slope]:
    """Yield the Jacobian at `x` in its cheaper form, by each of `field.derivatives`."""
    for derivative in field.derivatives(x):
        dense = field.dim <= _LARGEST_DENSE or isinstance(derivative, Stored)
        yield (Dense if dense else Krylov)(field, derivative)


class Krylov(Slope):
    """H within a space that Arnoldi's method grows on demand, which is Lanczos's if H = Hᵀ.

    One space serves every time of descent; SciPy's solvers would start again for each.
    """

    _basis: Tensor  # (size + 1, dim)
    _hessenberg: Tensor  # (size + 1, size)
    _first: Tensor  # (size,): the vector that the space grew from, in the basis
    _size: float  # that vector's norm
    _closed: bool  # whether H maps the space into itself

    def __init__(self, field: Field, derivative: Derivative) -> None:
        super().__init__(field, derivative)
        self._depth = min(field.dim, max(_LEAST_DEPTH, _BASIS // field.dim))
        self.units = torch.ones(field.dim, dtype=torch.float64, device=field.weights.device)
        self._sizes = self._row_sizes(2)
        if _unevenness(self._sizes) > _UNEVEN:
            for _ in range(10):  # each pass about halves the logarithm of the ratio
                self.units = self.units * torch.where(self._sizes > 0, self._sizes.rsqrt(), 1.0)
                self._sizes = self._row_sizes(3)
        self._start: Tensor | None = None

    def aim(self, gradient: Tensor, time: float) -> Tensor:
        if self._start is not gradient:
            self._restart(gradient, self.units * gradient)
        while True:
            weights = self.spectrum.flow(time, self._first)
            if not self._residual(weights) > _FORCING or not self._grow():
                return -self.units * (weights @ self._basis[:-1]) * self._size

    def survey(self) -> bool:
        # A random vector has a part of about dim^-½ along any direction. A solve that leaves far
        # less than that has met every direction that is flat or bends down.
        probe = self.field.stream.normal((self.field.dim,))
        self._restart(probe, probe)
        while self.spectrum.smallest > 1e2 * self.derivative.accuracy * self.spectrum.largest:
            residual = self._residual(self.spectrum.flow(math.inf, self._first))
            if self.bends_down or residual <= 1e-3 / self.field.dim**0.5 or not self._grow():
                return True
        return False

    def softest(self) -> Tensor:
        return self.units * (self.spectrum.softest() @ self._basis[:-1])

    def flow(self, time: float, push: Tensor) -> Tensor:
        push, basis = self.units * push, self._basis[:-1]
        inside = basis @ push
        outside = push - inside @ basis
        moved = self.spectrum.flow(time, inside) @ basis
        if outside.any():  # the rest is taken for one eigenvector
            rate = self._apply(outside / outside.norm()).norm()
            moved = moved + gain(time, rate) * outside
        return self.units * moved

    def magnitude(self, x: Tensor) -> Tensor:
        return self._sizes * (x / self.units).square().mean().sqrt() / self.units

    def pooled(self, noise: Tensor) -> Tensor:
        # Among so many coordinates, some always have several times the usual round-off.
        return 4 * (self.units * noise).max() / self.units

    def displacement(self, noise: Tensor) -> Tensor:
        return self.units * float((self.units * noise).norm()) / self.spectrum.smallest

    def smallest_curvature(self) -> float:
        return self.spectrum.smallest / float(self.units.max()) ** 2

    def _apply(self, vector: Tensor) -> Tensor:
        return (self.units * self.times(self.units * vector)).nan_to_num(0, 0, 0)

    def _row_sizes(self, probes: int) -> Tensor:
        products = torch.stack([self._apply(self.field.signs()) for _ in range(probes)])
        return products.abs().amax(0)

    def _restart(self, source: Tensor, vector: Tensor) -> None:
        self._start, self._size = source, float(vector.norm())
        self._basis = (vector / self._size)[None]
        self._hessenberg, self._closed = vector.new_zeros(1, 0), False
        self._grow()

    def _residual(self, weights: Tensor) -> float:
        return float((self._hessenberg[-1, -1] * weights[-1]).abs())

    def _grow(self) -> bool:
        """Add a quarter to the space, and say whether there was room."""
        size = len(self._basis) - 1
        extra = min(max(3, size // 4), self._depth - size)
        if self._closed or not extra:
            self.exhausted = not self._closed and size < self.field.dim
            return False
        basis = torch.nn.functional.pad(self._basis, (0, 0, 0, extra))
        hessenberg = torch.nn.functional.pad(self._hessenberg, (0, extra, 0, extra))
        for k in range(size, size + extra):
            vector = self._apply(basis[k])
            before, size = vector.norm(), k + 1
            for _ in range(2):  # a second pass restores orthogonality
                overlap = basis[:size] @ vector
                vector = vector - overlap @ basis[:size]
                hessenberg[:size, k] += overlap
            self._closed = bool(vector.norm() <= self.derivative.accuracy * before)
            if self._closed:
                break
            hessenberg[size, k], basis[size] = vector.norm(), vector / vector.norm()
        self._basis, self._hessenberg = basis[: size + 1], hessenberg[: size + 1, :size]
        self.spectrum = Spectrum(self._hessenberg[:-1], self.derivative.accuracy)
        self._first = torch.eye(1, size, dtype=basis.dtype, device=basis.device)[0]
        return True


def _unevenness(sizes: Tensor) -> float:
    """Return the ratio of the largest size to the smallest that is not zero."""
    return float(sizes.max() / sizes[sizes > 0].min()) if sizes.any() else 1.0
