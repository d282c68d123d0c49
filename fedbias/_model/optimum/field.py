"""The clients' gradients at a common point, and their derivatives as products."""

from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from fedbias._base.random.stream import Stream
from fedbias._base.validate import EPS
from fedbias._contracts.calls import blaming
from fedbias._contracts.objective import Objective

_PROBES = 70  # the stream of the search's random directions
_STORED = 2**22  # numbers that all the clients' Hessians together may hold
_LARGEST_STORED = 300  # coordinates, up to which an objective's own Hessians are asked for
# A difference first tries a step that suits coordinates of order 1, unless x is so large that the
# step would have fewer than six digits.
_FIRST_STEP, _SMALLEST_FIRST_STEP = 1e-6, 1e-10  # in the units of x; relative to x
_DECADES = 9  # by which that step is then lengthened and shortened
_AGREEMENT = 1e-3  # relative: two secants this close are neither round-off nor bent
_DOUBLE = 1e-11  # relative round-off that double precision and some cancellation can explain
_COARSEST = 1e-2  # relative round-off of the shortest floating-point format
# Relative: many units in the last place of single precision, and then of half precision.
_SPACINGS = (3e-6, 1e-2)


class Field:
    """The weighted mean of the clients' gradients, which need not be the gradient of anything."""

    def __init__(self, objective: Objective, device: torch.device) -> None:
        self.objective, self.dim = objective, objective.dim
        # Identical clients need one row; a second shows whether they are identical.
        self.rows = objective.clients or 2
        equal = torch.full((self.rows,), 1 / self.rows, dtype=torch.float64, device=device)
        self.weights = equal if objective.weights is None else objective.weights
        self.stream = Stream(0, _PROBES, device=device)
        self.obstacle = ""  # why autograd could not be used, if it could not

    def __call__(self, x: Tensor) -> Tensor:
        """Return the mean gradient at `x`."""
        return self.weights @ self.each(x)

    def each(self, x: Tensor) -> Tensor:
        """Return the clients' gradients at `x`, which is (dim,) or (rows, dim)."""
        with torch.no_grad(), blaming(self.objective, "forward"):
            return self.objective(x.expand(self.rows, -1).clone())  # type: ignore[no-any-return]

    def signs(self) -> Tensor:
        """Return a random direction whose entries have either sign, and a size from ½ to 1."""
        return self.stream.signs((self.dim,)) * (1 + self.stream.uniform((self.dim,))) / 2

    def derivatives(self, x: Tensor) -> Iterator["Derivative"]:
        """Yield the ways to differentiate at `x`, best first. Any but the last may be wrong."""
        if self.dim <= _LARGEST_STORED and self.rows * self.dim**2 <= _STORED:
            with torch.no_grad(), blaming(self.objective, "curvature"):
                declared = self.objective.curvature(x.repeat(self.rows, 1))
            if declared is not None and declared.isfinite().all():
                yield Stored(declared)
        if (traced := self._traced(x)) is not None:
            yield traced
        yield Differences(self, x)

    def precision(self, x: Tensor) -> float:
        """Return the relative round-off of the gradients near `x`; EPS for double precision's.

        A cubic along a short line fits all that is smooth. The line lies a little away
        from `x`, since gradients at a root are small differences of larger terms.
        """
        shape, stream = (self.rows, self.dim), self.stream
        centre = x + 0.05 * x.abs().clamp(min=1) * (1 + stream.uniform(shape))
        # At even places, the stairs of a rounded function can lie on a line.
        places = torch.arange(7.0, dtype=x.dtype, device=x.device).sqrt() * 3
        beyond_cubics = torch.linalg.qr(torch.vander(places, 4), "complete")[0][:, 4:].T
        for spacing in _SPACINGS:
            step = spacing * centre * stream.signs(shape) * (1 + stream.uniform(shape))
            values = torch.stack([self.each(centre + k * step) for k in places])
            if (rise := (values[-1] - values[0]).abs()).any():
                break
        noise = torch.tensordot(beyond_cubics, values - values[0], 1).square().mean(0).sqrt()
        terms = values[0].abs() + rise / (places[-1] * spacing)
        # The median passes over the entries whose line crosses a kink.
        typical = float((noise / terms)[rise > 0].nanmedian())
        return min(8 * typical, _COARSEST) if typical > _DOUBLE else EPS

    def _traced(self, x: Tensor) -> "Autograd | None":
        try:
            traced = Autograd(self, x)
            if traced.times(self.signs()).isfinite().all():
                return traced
            self.obstacle = "its derivative by autograd is NaN or infinite"
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:  # the same call works without autograd
            reason = (str(error).splitlines() or [""])[0].rstrip(".")
            self.obstacle = f"autograd cannot follow it ({reason})"
        return None


class Derivative(Protocol):
    """The clients' Jacobians H at one point."""

    accuracy: float  # of a product, relative

    def times(self, vectors: Tensor) -> Tensor:
        """Return H v for each client, (rows, dim); v is (dim,), or (rows, dim)."""


class Stored:
    """Jacobians that are held as matrices, (rows, dim, dim)."""

    accuracy = 1e-13

    def __init__(self, matrices: Tensor) -> None:
        self.matrices = matrices

    def times(self, vectors: Tensor) -> Tensor:
        """Return H v for each client."""
        return (self.matrices @ vectors[..., None])[..., 0]


class Autograd:
    """Products by reverse mode, which every torch operation supports. The objective runs once."""

    accuracy = 1e-13

    def __init__(self, field: Field, x: Tensor) -> None:
        with torch.enable_grad():
            theta = x.repeat(field.rows, 1).requires_grad_()
            value = field.objective(theta)
            # Hᵀ w is linear in w, so its own pullback is H v.
            self._dual = torch.zeros_like(theta, requires_grad=True)
            # With grad_outputs in place of these sums, torch would spend a second importing sympy.
            total = (value * self._dual).sum()
            (self._pulled,) = torch.autograd.grad(total, theta, create_graph=True)

    def times(self, vectors: Tensor) -> Tensor:
        """Return H v for each client."""
        with torch.enable_grad():
            total = (self._pulled * vectors).sum()
        return torch.autograd.grad(total, self._dual, retain_graph=True)[0]


class Differences:
    """Products by central differences, with a step that is found for each direction."""

    accuracy = 1e-8

    def __init__(self, field: Field, x: Tensor) -> None:
        self._field, self._x = field, x
        # Shorter steps than this would not see what a plugin computes in single precision.
        self._least = max(_FIRST_STEP, 1e4 * min(field.precision(x), 1e-6))
        self._decade = 0  # that served last, and is tried first

    def times(self, vectors: Tensor) -> Tensor:
        """Return H v for each client. Where no step gives a steady secant, the first one's."""
        if not vectors.any():
            return vectors.new_zeros(self._field.rows, self._field.dim)
        size = vectors.abs().max()
        direction = vectors / size
        first = max(self._least, _SMALLEST_FIRST_STEP * float((self._x * direction).abs().max()))
        decades = sorted(range(-_DECADES, _DECADES + 1), key=abs)
        # Along an axis, the last coordinate's step says nothing about this one's.
        for decade in [self._decade] * (int(vectors.count_nonzero()) > 1) + decades:
            step = first * 10.0**decade
            # An irrational ratio keeps the stairs of a rounded function from lining up.
            long, short = (self._secant(direction, h) for h in (step, step / torch.e))
            if (long - short).norm() < _AGREEMENT * long.norm():
                self._decade = decade
                return size * long
        return size * self._secant(direction, first).nan_to_num(0, 0, 0)

    def _secant(self, direction: Tensor, step: float) -> Tensor:
        ahead, behind = self._x + step * direction, self._x - step * direction
        taken = (ahead - behind).abs().max()
        return (self._field.each(ahead) - self._field.each(behind)) / taken


def columns(field: Field, derivative: Derivative) -> Iterator[Tensor]:
    """Yield each column of the clients' Jacobians, as (rows, dim)."""
    if isinstance(derivative, Stored):
        return iter(derivative.matrices.unbind(-1))
    axes = torch.eye(field.dim, dtype=torch.float64, device=field.weights.device)
    return map(derivative.times, axes)


def largest_curvature(field: Field, derivative: Derivative, exactly: bool) -> float:
    """Return the most that any client's Jacobian stretches a vector.

    Unless it is asked for `exactly` and the matrices are small, power iteration on all clients at
    once approaches it from below, to within a few percent.
    """
    if exactly and field.rows * field.dim**2 <= _STORED:
        matrices = torch.stack(list(columns(field, derivative)), -1).nan_to_num(0, 0, 0)
        bounds = torch.linalg.matrix_norm(matrices)
        least = torch.linalg.matrix_norm(matrices[bounds.argmax()], 2)
        return float(torch.linalg.matrix_norm(matrices[bounds >= least / 2], 2).max())
    vectors, largest = field.signs().expand(field.rows, -1), 0.0
    for _ in range(24):
        vectors = derivative.times(torch.nn.functional.normalize(vectors, eps=1e-300))
        largest = max(largest, float(vectors.norm(dim=1).nan_to_num(0, 0, 0).max()))
    return largest
