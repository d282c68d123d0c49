"""The mean gradient's Jacobian H at one point.

Descent on the linearised field, x' = −(g + H x), has moved by −P g at time t, where
P = ∫₀ᵗ exp(−s H) ds. That is a gradient step for a short time, and Newton's for a long one.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import torch
from torch import Tensor

from .field import Derivative, Field, Stored, columns

_SETTLED = 8.0  # time constants of the slowest direction, after which descent has arrived
# The ratio between coordinates' curvatures past which they are evened out, so that eigenvalues keep
# their digits. Descent then keeps its ends, but not its path.
_UNEVEN = 1e8


class Spectrum:
    """A small matrix, with its eigenvalues and its P."""

    def __init__(self, matrix: Tensor, accuracy: float) -> None:
        self.matrix, sizes = matrix, matrix.diagonal().abs().sqrt()
        self._symmetric = bool(
            ((matrix - matrix.T).abs() <= 1e3 * accuracy * sizes.outer(sizes)).all()
        )
        decompose = torch.linalg.eigh if self._symmetric else torch.linalg.eig
        self._values, self._vectors = decompose(matrix)
        self.slowest = float(self._values.real.min())
        self.smallest, self.largest = map(float, self._values.abs().aminmax())

    def softest(self) -> Tensor:
        """Return a direction in which descent is slowest, or leaves fastest."""
        vector: Tensor = self._vectors[:, self._values.real.argmin()]
        return (vector * vector[vector.abs().argmax()].conj()).real

    def flow(self, time: float, push: Tensor) -> Tensor:
        """Return P `push`."""
        if time == math.inf or time * self.slowest >= _SETTLED:
            return torch.linalg.solve_ex(self.matrix, push)[0]  # type: ignore[no-any-return]
        if self._symmetric:
            moved: Tensor = self._vectors @ (gain(time, self._values) * (push @ self._vectors))
            return moved
        size = push.abs().max().clamp(min=1e-300)
        joined = torch.cat([-time * self.matrix, (push / size)[:, None]], 1)
        if not joined.isfinite().all():
            return push * math.nan
        return time * size * torch.nn.functional.pad(joined, (0, 0, 0, 1)).matrix_exp()[:-1, -1]


def gain(time: float, rates: Tensor) -> Tensor:
    """Return P's eigenvalues, from H's."""
    return torch.where(rates == 0, time, -torch.expm1(-time * rates) / rates)


class Slope(ABC):
    """What the search needs of H. `spectrum` is that of U H U, with `units` on U's diagonal."""

    spectrum: Spectrum
    units: Tensor
    exhausted = False  # whether a Krylov space was too small for what was asked of it

    def __init__(self, field: Field, derivative: Derivative) -> None:
        self.field, self.derivative = field, derivative

    def times(self, vector: Tensor) -> Tensor:
        """Return H `vector`."""
        return self.field.weights @ self.derivative.times(vector)

    def settled(self, time: float) -> bool:
        """Say whether the step at `time` is Newton's."""
        return time * self.spectrum.slowest >= _SETTLED

    @property
    def bends_down(self) -> bool:
        """Whether descent leaves this point in some direction."""
        return self.spectrum.slowest < -1e3 * self.derivative.accuracy * self.spectrum.largest

    def softest(self) -> Tensor:
        """Return a direction in which descent is slowest, or leaves fastest."""
        return self.units * self.spectrum.softest()

    @abstractmethod
    def aim(self, gradient: Tensor, time: float) -> Tensor:
        """Return the step −P `gradient`. Every call must give the same gradient."""

    @abstractmethod
    def survey(self) -> bool:
        """Make `spectrum` hold H's extremes, and say whether H can be told from a singular one."""

    @abstractmethod
    def flow(self, time: float, push: Tensor) -> Tensor:
        """Return P `push`, perhaps roughly."""

    @abstractmethod
    def magnitude(self, x: Tensor) -> Tensor:
        """Return |H| |x|: the size of the terms that make up a gradient at `x`."""

    @abstractmethod
    def pooled(self, noise: Tensor) -> Tensor:
        """Return the size of gradient that cannot be told from `noise`, by coordinate."""

    @abstractmethod
    def displacement(self, noise: Tensor) -> Tensor:
        """Bound how far an error of `noise` in the gradient moves each coordinate of its root."""

    @abstractmethod
    def smallest_curvature(self) -> float:
        """Return the least modulus of H's eigenvalues."""


class Dense(Slope):
    """H as a matrix."""

    def __init__(self, field: Field, derivative: Derivative) -> None:
        super().__init__(field, derivative)
        means = [field.weights @ column for column in columns(field, derivative)]
        self._matrix = matrix = torch.stack(means, 1).nan_to_num(0, 0, 0)
        sizes = torch.where(matrix.diagonal() != 0, matrix.diagonal().abs(), matrix.abs().amax(1))
        self._even = torch.where(sizes > 1e-300, sizes.rsqrt(), 1.0)
        uneven = (self._even.max() / self._even.min()).square() > _UNEVEN
        self.units = self._even if uneven else torch.ones_like(sizes)
        self.spectrum = Spectrum(self._in(self.units), derivative.accuracy)

    def times(self, vector: Tensor) -> Tensor:
        return self._matrix @ vector

    def aim(self, gradient: Tensor, time: float) -> Tensor:
        return -self.flow(time, gradient)

    def survey(self) -> bool:
        # Scaling by the diagonal keeps a coordinate in odd units from looking flat.
        return Spectrum(self._in(self._even), Stored.accuracy).smallest > Stored.accuracy

    def flow(self, time: float, push: Tensor) -> Tensor:
        return self.units * self.spectrum.flow(time, self.units * push)

    def magnitude(self, x: Tensor) -> Tensor:
        return self._matrix.abs() @ x.abs()

    def pooled(self, noise: Tensor) -> Tensor:
        return noise

    def displacement(self, noise: Tensor) -> Tensor:
        return self._inverse.abs() @ noise

    def smallest_curvature(self) -> float:
        # The small eigenvalues of an uneven matrix are the large, and accurate, of its inverse.
        return 1 / float(torch.linalg.eigvals(self._inverse).abs().max())

    @cached_property
    def _inverse(self) -> Tensor:
        inverse: Tensor = torch.linalg.inv(self._in(self._even))
        return self._even[:, None] * inverse * self._even

    def _in(self, units: Tensor) -> Tensor:
        return (units[:, None] * self._matrix * units).nan_to_num(0, 0, 0)
