"""Series in γ that know how many of their terms are right, and linear systems of them."""

import math
from typing import Any

import numpy as np
from sympy.polys.fields import FracElement

from .limits import Budget


class TooShort(Exception):
    """Cancellation has left too few terms; a longer series may do."""


class Series:
    """Σ terms[j] γʲ + O(γ^known). In arrays of them, the integer 0 is an exact zero."""

    def __init__(self, terms: dict[int, FracElement], known: float, budget: Budget) -> None:
        self.terms = {power: value for power, value in terms.items() if value and power < known}
        self.known, self.budget = known, budget
        self.lowest = min(self.terms, default=known)

    @classmethod
    def of(cls, value: FracElement, budget: Budget) -> Any:
        """Expand a rational function, whose first symbol is γ."""

        def expanded(polynomial: Any) -> Series:
            powers = {monomial[0] for monomial in polynomial}
            terms = {power: value.field(polynomial.coeff_wrt(0, power)) for power in powers}
            return cls(terms, math.inf, budget)

        return expanded(value.numer) * expanded(value.denom).inverse() if value else 0

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, Series):  # so it is 0
            return self
        terms = dict(self.terms)
        for power, value in other.terms.items():
            terms[power] = terms[power] + value if power in terms else value
        return Series(terms, min(self.known, other.known), self.budget)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, Series):
            if other in (0, 1):
                return self if other else 0
            return Series({j: other * v for j, v in self.terms.items()}, self.known, self.budget)
        known = min(self.known + other.lowest, other.known + self.lowest)
        known = min(known, self.lowest + other.lowest + self.budget.length)
        terms: dict[int, FracElement] = {}
        for i, first in self.terms.items():
            for j, second in other.terms.items():
                if i + j < known:
                    terms[i + j] = terms.get(i + j, 0) + self.budget.times(first, second)
        return Series(terms, known, self.budget)

    __radd__, __rmul__ = __add__, __mul__

    def inverse(self) -> "Series":
        """Return one over this series."""
        if not self.terms:
            raise TooShort
        lowest, length = int(self.lowest), int(min(self.known - self.lowest, self.budget.length))
        found, times = [1 / self.terms[lowest]], self.budget.times
        for count in range(1, length):
            known = (j for j in range(1, count + 1) if lowest + j in self.terms)
            rest = sum(times(self.terms[lowest + j], found[count - j]) for j in known)
            found.append(-times(found[0], found[0].field(rest)))
        return Series(dict(enumerate(found, -lowest)), length - lowest, self.budget)


def lowest(value: Any) -> float:
    """Return a power of γ below which a series, or 0, has no term."""
    return value.lowest if isinstance(value, Series) else math.inf


def solve(matrix: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Solve by Gaussian elimination, with the pivots that are largest as γ shrinks."""
    rows, size = np.column_stack([matrix, right]), len(right)
    for column in range(size):
        best = min(range(column, size), key=lambda row: lowest(rows[row, column]))
        rows[[column, best]] = rows[[best, column]]
        rest = slice(column + 1, None)
        rows[column, rest] *= rows[column, column].inverse()
        rows[rest, rest] += np.outer(-1 * rows[rest, column], rows[column, rest])
    for column in reversed(range(size)):
        rows[:column, -1] += -1 * rows[:column, column] * rows[column, -1]
    return rows[:, -1]
