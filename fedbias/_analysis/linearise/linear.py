"""The linear map I − J: solving within its range, its conserved directions, its spectrum."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from . import krylov
from .derivative import Autograd, Derivative
from .krylov import Spectrum

LARGEST_DENSE = 300  # numbers in the state; past it, products are cheaper than a factorisation
_NULL = 100  # times the derivative's own error: a singular value of I − J below that is zero
_DEFECTIVE = 1e-9  # cosine between the left and right null spaces, below which a drift has no end
_ABOVE_ACCURACY = 10  # times the derivative's own error: the least residual that a solve can reach


@dataclass(frozen=True)
class Survey:
    """What one random linear function of the state shows of J."""

    spectrum: Spectrum
    conserved: Tensor | None  # its conserved part, or None if the solve for it stalls


class Dense:
    """I − J as a matrix.

    Attributes:
        flaw: Why I − J cannot be inverted within its range, or "". If so, no method may be used.
        accuracy: The relative residual that a solve leaves.
    """

    def __init__(self, derivative: Derivative, like: Tensor) -> None:
        identity = torch.eye(len(like), dtype=like.dtype, device=like.device)
        self._jacobian, self.flaw = derivative.state(identity).mT, ""
        self.accuracy = derivative.accuracy
        if not self._jacobian.isfinite().all():
            self.flaw = "a disturbance overflows within one round"
            return
        left, values, right = torch.linalg.svd(identity - self._jacobian)
        null = values <= _NULL * derivative.accuracy * len(like) ** 0.5 * max(1, float(values[0]))
        self._conserved, resting = left[:, null].mT, right[null].mT
        overlap = self._conserved @ resting
        if null.any() and torch.linalg.svdvals(overlap)[-1] < _DEFECTIVE:
            self.flaw = "a disturbance makes the state drift, and nothing pulls it back"
            return
        # The projector on the resting directions, along the range of I − J. Unlike a
        # pseudo-inverse, it keeps solutions in that range.
        self._projector = resting @ torch.linalg.solve(overlap, self._conserved)
        inverse, _ = torch.linalg.inv_ex(identity - self._jacobian + self._projector)
        self._inverse = inverse - self._projector

    def solve(self, rows: Tensor, enough: float = 0.0) -> Tensor:
        """Return the u in the range of I − J with (I − J) u = row, for each row."""
        return rows @ self._inverse.mT  # type: ignore[no-any-return]

    def split(self, rows: Tensor) -> Tensor:
        """Return the conserved part of each linear function of the state."""
        return rows @ self._projector  # type: ignore[no-any-return]

    def solve_transposed(self, rows: Tensor) -> Tensor:
        """Return row · (I − J)⁻¹ for each row that has no conserved part."""
        return rows @ self._inverse  # type: ignore[no-any-return]

    def survey(self, probe: Tensor) -> Survey:
        """Return J's spectrum, and split the random linear function `probe`."""
        # torch's own routine fails to converge on some matrices with many zero eigenvalues.
        values = np.linalg.eigvals((self._jacobian - self._projector).cpu().numpy())
        return Survey(Spectrum(values.astype(complex), exact=True), self.split(probe))


class MatrixFree:
    """I − J as products, with the methods of `Dense`. A solve that stalls gives None."""

    flaw = ""

    def __init__(self, derivative: Autograd) -> None:
        self.accuracy = max(krylov.TOLERANCE, _ABOVE_ACCURACY * derivative.accuracy)
        self.times = functools.partial(_minus, derivative.state)
        self.times_transposed = functools.partial(_minus, derivative.state_transposed)

    def solve(self, rows: Tensor, enough: float = 0.0) -> Tensor | None:
        """See `Dense.solve`; a residual of `enough` is accepted."""
        return krylov.solve(self.times, rows, enough, self.accuracy)

    def split(self, rows: Tensor) -> Tensor | None:
        """See `Dense.split`."""
        moving = self.solve_transposed(self.times_transposed(rows))
        return None if moving is None else rows - moving

    def solve_transposed(self, rows: Tensor) -> Tensor | None:
        """See `Dense.solve_transposed`."""
        return krylov.solve(self.times_transposed, rows, tolerance=self.accuracy)

    def survey(self, probe: Tensor) -> Survey:
        """See `Dense.survey`. One Krylov space gives both."""
        pulled = self.times_transposed(probe[None])[0]
        moving, spectrum = krylov.explore(self.times_transposed, pulled, self.accuracy)
        return Survey(spectrum, None if moving is None else probe - moving)


Linear = Dense | MatrixFree


def linear_map(derivative: Derivative, like: Tensor, dense: bool) -> Linear:
    """Return I − J in the form that suits the size of the state `like`, unless `dense`."""
    if not dense and len(like) > LARGEST_DENSE and isinstance(derivative, Autograd):
        return MatrixFree(derivative)
    return Dense(derivative, like)


def _minus(product: krylov.Operator, rows: Tensor) -> Tensor:
    return rows - product(rows)
