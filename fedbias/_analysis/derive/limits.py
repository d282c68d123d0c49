"""How large a derivation may grow. Work is counted and not timed, so a refusal reproduces."""

from sympy.polys.fields import FracElement

from fedbias._base.errors import PredictionError

_LIMITS = {
    "gradients": (60, "gradients for each client in a round"),
    "state": (8, "numbers of state at the server and one client"),
    "length": (12, "terms in a series"),
    "work": (10**7, "products of terms"),
}
# What multiplying two rational functions costs besides, and with a common factor to look for.
_OVERHEAD, _CANCELLING = 50, 400


def check_size(kind: str, size: float) -> None:
    """Refuse a derivation that has grown past a limit."""
    limit, what = _LIMITS[kind]
    if size > limit:
        raise PredictionError(
            f"The derivation grows past its limit of {limit:,} {what}. Ask for fewer symbols, a "
            "lower order or fewer local steps, or use expand, which gives the law as numbers."
        )


class Budget:
    """The number of terms that each series keeps, and the work so far."""

    def __init__(self, length: int) -> None:
        self.length, self.work = length, 0

    def times(self, first: FracElement, second: FracElement) -> FracElement:
        """Multiply two rational functions, if the work allows it."""
        left, right = (len(each.numer) * len(each.denom) for each in (first, second))
        easy = len(first.denom) == len(second.denom) == 1
        self.work += left * right + (_OVERHEAD if easy else _CANCELLING)
        check_size("work", self.work)
        return first * second
