"""A linear operator A, and its two solvers: by a factorisation, or by products alone.

A may be singular, as I − J is when a round conserves something. Solutions then stay in its range.
"""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from . import krylov
from .krylov import Eigenvalues, Product, Spectrum

LARGEST_DENSE = 300  # unknowns; past it, products are cheaper than a factorisation
LARGEST_FACTORISED = 4000  # unknowns, where nothing else will do: it takes a few seconds
_NULL = 100  # times the operator's own error: a singular value below that is zero
_DEFECTIVE = 1e-9  # cosine between the left and right null spaces, below which they do not pair
_ABOVE_ACCURACY = 10  # times the operator's own error: the least residual that a solve can reach
_PROBE_RESIDUAL = 1e-3  # of a random vector's part along one direction


@dataclass(frozen=True)
class Operator:
    """A linear map, known by its products with each row of a matrix.

    Attributes:
        times: Gives A v for each row v. Calling the operator does the same.
        times_transposed: Gives Aᵀ w for each row w, or is None if only the matrix could.
        accuracy: The relative round-off of a product.
    """

    times: Product
    times_transposed: Product | None
    accuracy: float

    @classmethod
    def of(cls, matrix: Tensor, accuracy: float) -> Self:
        """Return the operator of a matrix."""
        return cls(lambda rows: rows @ matrix.mT, lambda rows: rows @ matrix, accuracy)

    def __call__(self, rows: Tensor) -> Tensor:
        return self.times(rows)

    def transposed(self, rows: Tensor) -> Tensor:
        """Return Aᵀ w for each row w, which the operator must offer."""
        assert self.times_transposed is not None
        return self.times_transposed(rows)

    def complement(self) -> "Operator":
        """Return I − A."""
        back = self.times_transposed and (lambda rows: rows - self.transposed(rows))
        return Operator(lambda rows: rows - self(rows), back, self.accuracy)


class Solver(ABC):
    """Solves with a square operator A. A solve that stalls gives None.

    Attributes:
        accuracy: The relative residual that a solve leaves.
        set_up: The products that it took to make this solver.
        is_finite: False if A is known to overflow. No method may then be used.
        is_singular: True if A is known to be.
        is_defective: True if A's null space is known to meet its range. Only `eigenvalues` and
            `solve`, which then gives None, may be used.
    """

    operator: Operator
    accuracy: float
    set_up = 0
    is_finite, is_singular, is_defective = True, False, False

    @abstractmethod
    def solve(self, rows: Tensor, enough: float = 0.0) -> Tensor | None:
        """Return the u in the range of A with A u = row, to a residual of `enough` at worst."""

    @abstractmethod
    def solve_transposed(self, rows: Tensor) -> Tensor | None:
        """Return row · A⁻¹ for each row that has no conserved part."""

    @abstractmethod
    def split(self, rows: Tensor) -> Tensor | None:
        """Return the conserved part of each linear function: that which is zero on A's range."""

    @abstractmethod
    def survey(self, probe: Tensor) -> tuple[Tensor | None, Spectrum]:
        """Split the random linear function `probe`, and return the spectrum of J = I − A."""

    @abstractmethod
    def eigenvalues(self, probe: Tensor) -> Eigenvalues:
        """Return A's eigenvalues, or enough to show its extremes; `probe` is a random vector."""

    @abstractmethod
    def bound(self, sizes: Tensor, smallest: float) -> Tensor:
        """Return about the largest A⁻¹ v for |v| ≤ `sizes`, given A's `smallest` eigenvalue."""

    @abstractmethod
    def fixed_inverse(self, spectrum: Spectrum, probe: Tensor, tolerance: float) -> Operator:
        """Return one linear map that is within `tolerance` of A⁻¹, given what `survey` found."""

    @abstractmethod
    def rows_pay(self, rows: int, solves: float) -> bool:
        """Say whether so many rows of A⁻¹ cost no more than so many solves."""


class Dense(Solver):
    """Forms A as a matrix; `like` is one of its vectors."""

    def __init__(self, operator: Operator, like: Tensor) -> None:
        identity = torch.eye(len(like), dtype=like.dtype, device=like.device)
        self._matrix = matrix = operator(identity).mT
        self.operator, self.accuracy = Operator.of(matrix, operator.accuracy), operator.accuracy
        self.set_up, self.is_finite = len(like), bool(matrix.isfinite().all())
        if not self.is_finite:
            return
        left, values, right = torch.linalg.svd(matrix)
        null = values <= _NULL * self.accuracy * len(like) ** 0.5 * max(1, float(values[0]))
        conserved, resting = left[:, null].mT, right[null].mT
        overlap = conserved @ resting
        self.is_singular = bool(null.any())
        self.is_defective = self.is_singular and torch.linalg.svdvals(overlap)[-1] < _DEFECTIVE
        if self.is_defective:
            return
        # The projector on the null space, along the range. Unlike a pseudo-inverse, it keeps
        # solutions in that range.
        self._projector: Tensor = resting @ torch.linalg.solve(overlap, conserved)
        self._inverse: Tensor = torch.linalg.inv_ex(matrix + self._projector)[0] - self._projector

    def solve(self, rows: Tensor, enough: float = 0.0) -> Tensor | None:
        return None if self.is_defective else rows @ self._inverse.mT

    def solve_transposed(self, rows: Tensor) -> Tensor:
        return rows @ self._inverse

    def split(self, rows: Tensor) -> Tensor:
        return rows @ self._projector

    def survey(self, probe: Tensor) -> tuple[Tensor, Spectrum]:
        values = 1 - _eigenvalues(self._matrix + self._projector)
        return self.split(probe), Spectrum(values, exact=True)

    def eigenvalues(self, probe: Tensor) -> Eigenvalues:
        return _eigenvalues(self._matrix)

    def bound(self, sizes: Tensor, smallest: float) -> Tensor:
        return self._inverse.abs() @ sizes

    def fixed_inverse(self, spectrum: Spectrum, probe: Tensor, tolerance: float) -> Operator:
        return Operator.of(self._inverse, self.accuracy)

    def rows_pay(self, rows: int, solves: float) -> bool:
        return True


class MatrixFree(Solver):
    """Takes only products with A, in memory that is linear in its size."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self.accuracy = max(krylov.TOLERANCE, _ABOVE_ACCURACY * operator.accuracy)

    def solve(self, rows: Tensor, enough: float = 0.0) -> Tensor | None:
        return krylov.solve(self.operator, rows, enough, self.accuracy)

    def solve_transposed(self, rows: Tensor) -> Tensor | None:
        return krylov.solve(self.operator.transposed, rows, tolerance=self.accuracy)

    def split(self, rows: Tensor) -> Tensor | None:
        moving = self.solve_transposed(self.operator.transposed(rows))
        return None if moving is None else rows - moving

    def survey(self, probe: Tensor) -> tuple[Tensor | None, Spectrum]:
        pulled = self.operator.transposed(probe[None])[0]
        moving, spectrum = krylov.explore(self.operator.transposed, pulled, self.accuracy)
        return None if moving is None else probe - moving, spectrum

    def eigenvalues(self, probe: Tensor) -> Eigenvalues:
        # A solve that leaves far less than the probe has in any one direction has met them all.
        return krylov.ritz_values(self.operator, probe, _PROBE_RESIDUAL / len(probe) ** 0.5)

    def bound(self, sizes: Tensor, smallest: float) -> Tensor:
        return (sizes.max() / smallest).expand_as(sizes)

    def fixed_inverse(self, spectrum: Spectrum, probe: Tensor, tolerance: float) -> Operator:
        ball = krylov.design(self.operator, spectrum, self.operator(probe[None])[0], tolerance)
        both = (functools.partial(ball, each) for each in (self.operator, self.operator.transposed))
        return Operator(next(both), next(both), tolerance)

    def rows_pay(self, rows: int, solves: float) -> bool:
        return rows <= solves


def _eigenvalues(matrix: Tensor) -> Eigenvalues:
    # torch's own routine fails to converge on some matrices with many zero eigenvalues.
    return np.linalg.eigvals(matrix.cpu().numpy()).astype(complex)
