"""Exact rational functions of a count, such as H, from their values at whole numbers."""

import random
from collections.abc import Callable, Sequence

import sympy
from sympy.polys.fields import FracElement
from sympy.polys.matrices import DomainMatrix

from fedbias._base.errors import PredictionError

_MOST_VALUES = 14  # so the degrees above and below the line add up to at most 11
_SPARE = 2  # values beyond those that decide a formula
_FARTHER = 5  # from the last of those to one more


def interpolate(
    values_at: Callable[[int], list[FracElement]],
    count: FracElement,
    first: int,
    patience: int,
    advice: str,
) -> tuple[list[FracElement], int]:
    """Return the functions of `count` that have these values, and the least count they hold at.

    That is `first`, or a little more if the first values are exceptions. If the degree in the other
    symbols still rises after `patience` values, there is a power such as ρᴴ.
    """
    points: list[int] = []
    table: list[list[FracElement]] = []
    formulas: dict[int, FracElement | None] = {}
    for point in range(first, first + _MOST_VALUES):
        points.append(point)
        table.append(values := values_at(point))
        for index, column in enumerate(zip(*table, strict=True)):
            if not _holds(formulas.get(index), count, point, values[index]):
                formulas[index] = _through(points, column, count)
        found = list(formulas.values())
        if len(points) > _SPARE + 1 and all(formula is not None for formula in found):
            points.append(point + _FARTHER)
            table.append(values_at(points[-1]))
            wrong = [
                at
                for at, row in zip(points, table, strict=True)
                if not all(_holds(f, count, at, v) for f, v in zip(found, row, strict=True))
            ]
            if max(wrong, default=0) < first + _SPARE:
                return found, max(wrong, default=first - 1) + 1
            break
        degrees = [max(sum(power) for v in row for power in (*v.numer, *v.denom)) for row in table]
        if len(degrees) > patience and degrees[-1] > max(degrees[:-1]):
            break
    raise PredictionError(
        f"The law is not rational in {count}: no ratio of polynomials of low degree has its values "
        f"from {count} = {first} to {points[-1]}. {advice}"
    )


def _holds(formula: FracElement | None, count: FracElement, at: int, value: FracElement) -> bool:
    if formula is None:
        return False
    above, below = (part.subs(count.numer, at) for part in (formula.numer, formula.denom))
    return bool(below and above * value.denom == below * value.numer)


def _through(
    points: Sequence[int], values: Sequence[FracElement], count: FracElement
) -> FracElement | None:
    """Return the rational function that has these values with `_SPARE` of them to spare, if any."""
    field, degree, draw = count.field, len(points) - _SPARE - 1, random.Random(0).randrange
    # Numbers in place of the other symbols show the degrees at little cost.
    sample = [draw(10**3, 10**6) for _ in field.gens]
    numbers = [sympy.QQ(value.numer(*sample), value.denom(*sample)) for value in values]
    for below in range(degree + 1):
        rising, falling = range(degree - below + 1), range(below + 1)
        for column, domain in ((numbers, sympy.QQ), (values, field.to_domain())):
            rows = [
                [domain(at**k) for k in rising] + [-value * at**k for k in falling]
                for at, value in zip(points, column, strict=True)
            ]
            reduced, pivots = DomainMatrix(rows, (len(rows), degree + 2), domain).rref(method="GJ")
            if len(pivots) == degree + 2:
                break
        else:
            solution = reduced.nullspace_from_rref(pivots).to_list()[0]
            top, bottom = solution[: len(rising)], solution[len(rising) :]
            return _polynomial(top, count) / _polynomial(bottom, count)
    return None


def _polynomial(coefficients: Sequence[FracElement], count: FracElement) -> FracElement:
    return sum((value * count**power for power, value in enumerate(coefficients)), 0 * count)
