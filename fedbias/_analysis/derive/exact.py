"""Floats that stand for exact values.

A plugin runs on ordinary floats and tensors. Each float is a simple fraction, which means itself,
or a key in a `Ledger`, which holds what it means. So whatever only moves numbers needs no help.
"""

import operator
import random
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from typing import Any

import sympy
from sympy.polys.fields import FracElement, FracField

from fedbias._base.errors import PredictionError

from .limits import Budget

# A linear form: each variable's factor, a rational function of the symbols. None is the constant.
Form = dict[Any, FracElement]


def fraction(value: float, single: bool = False) -> Fraction | None:
    """Return the short decimal or the simple fraction that `value` is up to round-off, if any.

    >>> fraction(1 - 0.9), fraction(1 / 3), fraction(2**0.5)
    (Fraction(1, 10), Fraction(1, 3), None)
    """
    digits, tolerance = (4, 2e-7) if single else (8, 1e-13)
    if not abs(value) < float("inf"):
        return None
    simple = Fraction(value).limit_denominator(10**digits)
    short = [simple] if abs(simple.numerator * simple.denominator) <= 10**digits else []
    near = (Fraction(f"{value:.{digits}g}"), *short)
    return next((each for each in near if abs(each - value) <= tolerance * abs(value)), None)


def varies(form: Form) -> bool:
    """Say whether `form` depends on the state or on a gradient."""
    return any(key is not None for key in form)


def is_number(value: FracElement) -> bool:
    """Say whether `value` is free of symbols."""
    return bool(value.numer.is_ground and value.denom.is_ground)


class Ledger:
    """What the floats of one round mean.

    Attributes:
        conditions: The outcomes of the plugin's tests on symbols, which the law rests on.
        flaws: The operations that were not linear. The round goes on, so that all are named.
        strays: The floats that have no exact meaning.
    """

    def __init__(self, field: FracField, budget: Budget) -> None:
        # Each round has other keys, so that one that passes for a number cannot do so twice.
        self.field, self.times, self.random = field, budget.times, random.Random(budget.work)
        self.conditions: set[sympy.Rel] = set()
        self.flaws: list[str] = []
        self.strays: list[float] = []
        self._forms: dict[float, Form] = {}

    def key(self, form: Form, near: float = 1.0) -> float:
        """Return a float for `form`. That of a constant is `near` its value, for comparisons."""
        if varies(form):
            near = self.random.gauss()
        elif is_number(value := form.get(None, self.field.zero)):
            number = Fraction(int(value.numer.LC), int(value.denom.LC))
            if fraction(near := float(number)) == number:
                return near
        while near in self._forms or fraction(near) is not None:
            near = (near or 1e-30) * (1 + 1e-11 * self.random.random())
        self._forms[near] = form
        return near

    def form(self, key: float, single: bool = False) -> Form:
        """Return what the float `key` means."""
        if key in self._forms:
            return self._forms[key]
        if (number := fraction(key, single)) is not None:
            return {None: self.field(number.numerator) / number.denominator} if number else {}
        if not self.flaws:
            self.strays.append(key)
        return {"unknown" if self.flaws else None: self.field.one}

    def check(self, name: str) -> None:
        """Refuse the algorithm `name` if its round could not be followed."""
        if self.flaws:
            raise PredictionError(
                f"{name} has no exact law, because its round is not linear in the gradients and "
                f"rational in its options: it uses {', '.join(dict.fromkeys(self.flaws))}. expand "
                "gives the law of a smooth round as numbers, and run measures any round."
            )
        if self.strays:
            raise PredictionError(
                f"{name} has no exact law, because it uses the rounded number {self.strays[0]!r}. "
                "Only arithmetic on its options and on simple fractions stays exact, and not a "
                "root, math, NumPy or float(); make an option of the number, or use expand."
            )

    def constant(self, key: float) -> FracElement:
        """Return what a float means that does not vary."""
        return self.form(float(key)).get(None, self.field.zero)

    def total(self, products: Iterable[tuple[FracElement, Sequence[Form]]]) -> Form | None:
        """Return a sum of products, or None if it is not linear."""
        total: Form = {}
        for factor, forms in products:
            *constants, last = sorted(forms, key=varies) or [{None: self.field.one}]
            if any(map(varies, constants)):
                return None
            for constant in constants:
                factor *= constant.get(None, self.field.zero)
            for name, value in last.items():
                total[name] = total.get(name, 0) + (
                    value if factor == 1 else self.times(factor, value)
                )
        return {name: value for name, value in total.items() if value}

    def option(self, value: FracElement, near: float) -> "Option":
        """Return a float for `value` that stays exact in Python's arithmetic."""
        return Option(self.key({None: value}, near), self)


def _arithmetic(function: Callable[[Any, Any], Any], reflected: bool = False) -> Any:
    def method(self: "Option", other: Any) -> Any:
        if not isinstance(other, int | float | Fraction):
            return NotImplemented
        floats = [float(other), float(self)] if reflected else [float(self), float(other)]
        first, second = map(self.ledger.constant, floats)
        if function is operator.pow:
            if not (floats[1].is_integer() and first):
                return function(*floats)  # it is refused where it is used, unless it is simple
            second = int(floats[1])
        return self.ledger.option(function(first, second), function(*floats))

    return method


def _comparison(relation: str) -> Any:
    def method(self: "Option", other: Any) -> Any:
        if not isinstance(other, int | float | Fraction):
            return NotImplemented
        if not abs(float(other)) < float("inf"):
            return bool(sympy.Rel(0, float(other), relation))
        left, right = self.ledger.constant(self), self.ledger.constant(float(other))
        if is_number(left - right):
            return bool(sympy.Rel((left - right).as_expr(), 0, relation))
        found = bool(sympy.Rel(float(self), float(other), relation))
        condition = sympy.Rel(left.as_expr(), right.as_expr(), relation)
        self.ledger.conditions.add(condition if found else condition.negated)
        return found

    return method


def _rounding(name: str) -> Any:
    def method(self: "Option", *others: Any) -> Any:
        if not is_number(self.ledger.constant(self)):
            raise TypeError("a symbol cannot be rounded to a whole number")
        return getattr(float(self), name)(*others)

    return method


class Option(float):
    """An option or the step size, as a plugin holds it. Branches follow the float's own value."""

    ledger: Ledger

    def __new__(cls, key: float, ledger: Ledger) -> "Option":
        self = super().__new__(cls, key)
        self.ledger = ledger
        return self

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(
        _comparison, ("==", "!=", "<", "<=", ">", ">=")
    )
    __int__, __round__, __floor__, __ceil__, __floordiv__, is_integer = map(
        _rounding, ("__int__", "__round__", "__floor__", "__ceil__", "__floordiv__", "is_integer")
    )
    __hash__ = float.__hash__

    def __neg__(self) -> Any:
        return -1 * self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return bool(self != 0)
