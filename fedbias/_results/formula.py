"""A bias law's series as text and as LaTeX."""

import itertools
import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .expansion import Term

_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")
_MOST_DIGITS = 6
_LARGEST_DENOMINATOR = 10_000
_COINCIDENCE = 0.01  # about the chance that any number lies so near so simple a fraction


class Text:
    """Writes a series. `fractions` lets a number that is clearly a simple fraction stand as one."""

    gamma, dagger, minus, dots, brackets = "γ", "†", "−", "…", ("(", ")")

    def __init__(self, fractions: bool = False) -> None:
        self._fractions = fractions

    def series(self, terms: Iterable["Term"], index: int) -> str:
        """Return the sum for the coordinate `index`, which ends in dots."""
        present = (term for term in terms if term.value[index])
        groups = itertools.groupby(present, lambda term: term._orders)
        summands = [self._summand(list(group)[::-1], index) for _, group in groups]
        return f"{self._sum(summands) or '0'} + {self.dots}"

    def monomial(self, step_order: int, client_order: int) -> str:
        """Return γʲ/Nᵏ."""
        above = self.power(self.gamma, step_order) or "1"
        return self.over(above, self.power("N", client_order))

    def power(self, symbol: str, order: int) -> str:
        """Return a power of `symbol`; nothing at all for the power 0."""
        return symbol * order if order < 2 else symbol + self._raised(order)

    def over(self, above: str, below: str) -> str:
        """Return a fraction, or `above` alone if there is nothing below."""
        grouped = below[:1].isdigit() and not below.isdigit()
        return f"{above}/({below})" if grouped else f"{above}/{below}" if below else above

    def number(self, value: float, error: float) -> str:
        """Return a positive number to the digits that its error leaves."""
        known = math.floor(math.log10(value / error)) if error else _MOST_DIGITS
        return f"{value:.{min(max(known, 1), _MOST_DIGITS)}g}"

    def _raised(self, order: int) -> str:
        return str(order).translate(_SUPERSCRIPTS)

    def _summand(self, terms: Sequence["Term"], index: int) -> tuple[bool, str]:
        """Return the sign and the rest of terms that differ only in their power of H."""
        parts = [
            (t.value[index] < 0, self._part(abs(t.value[index]), t.error[index], t.local_order))
            for t in terms
        ]
        (negative, factor), first = parts[0], terms[0]
        if len(parts) > 1 or (first.local_order or "/" in factor):
            inside = self._sum([(sign != negative, text) for sign, text in parts])
            factor = inside.join(self.brackets)
        factor += "" if first.complete else self.dagger
        if not first.step_order:
            return negative, self.over(factor, self.power("N", first.client_order))
        return negative, f"{factor} {self.monomial(*first._orders)}"

    def _part(self, size: float, error: float, power: int) -> str:
        """Return a positive number times a power of H."""
        rising, falling = self.power("H", power), self.power("H", -power)
        fraction = Fraction(size).limit_denominator(1)
        if self._fractions and error:
            simplest = min(math.sqrt(_COINCIDENCE / error), _LARGEST_DENOMINATOR)
            fraction = Fraction(size).limit_denominator(max(int(simplest), 1))
        if self._fractions and abs(fraction - size) <= error <= _COINCIDENCE * min(size, 1):
            top, bottom = (str(n) * (n != 1) for n in fraction.as_integer_ratio())
            return self.over(top + rising or "1", bottom + falling)
        return self.over(f"{self.number(size, error)} {rising}".strip(), falling)

    def _sum(self, signed: Sequence[tuple[bool, str]]) -> str:
        text = " ".join(f"{self.minus if negative else '+'} {each}" for negative, each in signed)
        return text.removeprefix("+ ").replace(" ", "", text.startswith(self.minus))


class Latex(Text):
    """Writes a series for LaTeX's math mode."""

    gamma, dagger, minus, dots = r"\gamma", r"{}^{\dagger}", "-", r"\cdots"
    brackets = (r"\left(", r"\right)")

    def over(self, above: str, below: str) -> str:
        """See `Text.over`."""
        return rf"\frac{{{above}}}{{{below}}}" if below else above

    def number(self, value: float, error: float) -> str:
        """See `Text.number`."""
        digits, _, exponent = super().number(value, error).partition("e")
        return rf"{digits} \times {{10^{{{int(exponent)}}}}}" if exponent else digits

    def _raised(self, order: int) -> str:
        return f"^{{{order}}}"
