"""Matrix-free linear algebra for A = I − J, which is singular when a quantity is conserved.

SciPy's GMRES takes one right-hand side at a time on the CPU, and ARPACK would report the conserved
eigenvalue. A Krylov space that starts in the range of A stays there, which avoids both.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedbias._base.progress import announce

Operator = Callable[[Tensor], Tensor]

TOLERANCE = 1e-11  # relative residual; products with J are good to about a thousandth of it
_BASIS = 2**25  # numbers that one batch of Krylov bases may hold
_SHALLOWEST, _DEEPEST = 30, 300  # vectors in a basis; orthogonalising more outweighs the products
_USUAL_DEPTH = 64  # vectors that a solve touches, which is what a batch is sized for
_RESTARTS = 8  # GMRES that has not converged by then has stalled
_ROUND_OFF_SHARE = 0.1  # tolerances: the share of a start vector that round-off alone can put there
_PROVEN = 4  # Ritz residuals between a modulus and 1, for the side that it lies on to be known
_TINY = 1e-100  # stands in for a zero divisor; its reciprocal can still be squared


@dataclass(frozen=True)
class Spectrum:
    """J's eigenvalues, or enough of them to outline the rest; conserved directions are left out."""

    values: NDArray[np.complex128]
    error: float = 0.0  # of the largest in modulus
    exact: bool = False  # whether they are all the eigenvalues of a matrix

    @property
    def radius(self) -> float:
        """The largest modulus."""
        return float(abs(self.values).max(initial=0))

    @property
    def time(self) -> float:
        """The rounds in which the slowest direction falls by a factor e."""
        return -1 / math.log(self.radius) if self.radius > 0 else 0.0

    @property
    def is_clear(self) -> bool:
        """Whether it is known on which side of 1 the radius lies."""
        return _PROVEN * self.error <= abs(1 - self.radius)


@dataclass(frozen=True)
class _Spaces:
    """One Krylov space for each row."""

    basis: Tensor  # (rows, depth + 1, size)
    hessenberg: Tensor  # (rows, depth + 1, depth)
    used: list[int]  # the steps that each row took
    done: Tensor  # (rows,): whether GMRES converged

    def solutions(self, rows: Tensor) -> Tensor:
        """Return the vector of each space that leaves the least residual."""
        result = torch.zeros_like(rows)
        for row, size in enumerate(self.used):
            if size:
                target = rows.new_zeros(size + 1, 1)
                target[0] = rows[row].norm()
                small = self.hessenberg[row, : size + 1, :size]
                weights = torch.linalg.lstsq(small, target, driver="gels").solution[:, 0]
                result[row] = weights @ self.basis[row, :size]
        return result

    def spectrum(self, tolerance: float) -> Spectrum:
        """Return the Ritz values of J in the first space."""
        if not (size := self.used[0]):
            return Spectrum(np.zeros(0, complex))
        values, vectors = np.linalg.eig(self.hessenberg[0, :size, :size].cpu().numpy())
        moduli = abs(1 - values)
        errors = float(self.hessenberg[0, size, size - 1]) * abs(vectors[-1])
        shares = abs(np.linalg.pinv(vectors)[:, 0])
        # Round-off alone excites a conserved direction, and an unconverged value proves nothing.
        real = (shares > _ROUND_OFF_SHARE * tolerance) & (abs(values) > tolerance)
        real &= (moduli < 1) | (_PROVEN * errors <= moduli - 1) | (errors <= tolerance)
        real |= not real.any()
        error = float(errors[real][moduli[real].argmax()])
        return Spectrum(1 - values[real].astype(complex), error * (error > tolerance))


def solve(
    operator: Operator, rows: Tensor, enough: float = 0.0, tolerance: float = TOLERANCE
) -> Tensor | None:
    """Solve A u = b for each row b by restarted GMRES, or return None if it stalls.

    A residual is accepted once it is `tolerance` of its row, or `enough`.
    """
    size, solutions = rows.shape[1], []
    for batch in rows.split(max(1, _BASIS // (min(_depth(size), _USUAL_DEPTH) * size))):
        goals = (tolerance * batch.norm(dim=1)).clamp(min=enough)
        if (found := _restarted(operator, batch, goals, _arnoldi(operator, batch, goals))) is None:
            return None
        solutions.append(found)
    return torch.cat(solutions)


def explore(
    operator: Operator, row: Tensor, tolerance: float = TOLERANCE
) -> tuple[Tensor | None, Spectrum]:
    """Solve for one `row`, and also return the eigenvalues of J that it is made of."""
    rows, goals = row[None], tolerance * row.norm()[None]
    spaces = _arnoldi(operator, rows, goals)
    solution, spectrum = _restarted(operator, rows, goals, spaces), spaces.spectrum(tolerance)
    # A solve resolves the eigenvalues near 1, and may leave those elsewhere on the circle vague.
    while not spectrum.is_clear and (depth := spaces.used[0]) < _depth(len(row)):
        spaces = _arnoldi(operator, rows, goals, fewest=2 * depth)
        spectrum = spaces.spectrum(tolerance)
        if spaces.used[0] <= depth:
            break
    return None if solution is None else solution[0], spectrum


def _depth(size: int) -> int:
    return min(size, max(_SHALLOWEST, min(_DEEPEST, 2 * _BASIS // size)))


def _restarted(operator: Operator, rows: Tensor, goals: Tensor, spaces: _Spaces) -> Tensor | None:
    solution = spaces.solutions(rows)
    for _ in range(_RESTARTS - 1):
        if spaces.done.all():
            break
        residual = (rows - operator(solution)) * ~spaces.done[:, None]
        spaces = _arnoldi(operator, residual, goals)
        solution = solution + spaces.solutions(residual)
    return solution if spaces.done.all() and solution.isfinite().all() else None


def _arnoldi(operator: Operator, rows: Tensor, goals: Tensor, fewest: int = 0) -> _Spaces:
    """Extend each row's basis until its GMRES residual is within `goals`, by `fewest` at least."""
    norms, depth = rows.norm(dim=1), _depth(rows.shape[1])
    basis = rows.new_empty(len(rows), depth + 1, rows.shape[1])
    basis[:, 0] = rows / norms.clamp(min=_TINY**3)[:, None]
    hessenberg = rows.new_zeros(len(rows), depth + 1, depth)
    # The residual is |b| over the norm of the Hessenberg matrix's left null vector.
    null = rows.new_zeros(len(rows), depth + 1)
    null[:, 0] = 1
    done, used = norms <= goals, torch.zeros_like(norms, dtype=torch.int64)
    wanted = math.log((norms / goals.clamp(min=_TINY**3)).max().clamp(min=1))
    for k in range(depth):
        if done.all():
            break
        announce("Linearising the round", min(math.log(null.norm(dim=1).min()), wanted), wanted)
        vector, known = operator(basis[:, k]), basis[:, : k + 1]
        if not vector.isfinite().all():
            break
        for _ in range(2):  # a second pass restores orthogonality
            overlap = vector[:, None, :] @ known.mT
            vector = vector - (overlap @ known)[:, 0]
            hessenberg[:, : k + 1, k] += overlap[:, 0]
        hessenberg[:, k + 1, k] = height = vector.norm(dim=1)
        height = height.clamp(min=_TINY)
        null[:, k + 1] = -(null[:, : k + 1] * hessenberg[:, : k + 1, k]).sum(1) / height
        used += ~done
        done = done | (norms <= goals * null.norm(dim=1)) & ((k >= fewest - 1) | (height <= _TINY))
        basis[:, k + 1] = vector / height[:, None] * ~done[:, None]
    return _Spaces(basis, hessenberg, used.tolist(), done)
