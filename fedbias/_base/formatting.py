"""Numbers as text, with the digits that are known."""

import math
import unicodedata

_DIGITS = 6  # of an exact value
_EXACT = 1e-9  # a relative error that only round-off is below


def rounded(value: float, error: float = 0.0) -> str:
    """Format `value` to six digits, or to the place of the error's second digit if that is fewer.

    >>> rounded(2 / 3), rounded(2 / 3, 0.012), rounded(1.5), rounded(1234.5, 210)
    ('0.666667', '0.667', '1.50000', '1230')
    """
    if value == 0 or not math.isfinite(value):
        return f"{value:zg}"
    first, digits = math.floor(math.log10(abs(value))), _DIGITS
    if 0 < error < math.inf:
        digits = min(first - math.floor(math.log10(error)) + 2, _DIGITS)
    if -4 <= first < _DIGITS:
        places = digits - first - 1
        return f"{round(value, places):z.{max(places, 0)}f}"
    return f"{value:.{digits - 1}e}" if digits > 0 else "0"


def exact(value: float, round_off: float) -> str:
    """Format a value that has no sampling error; what round-off alone can explain is 0."""
    return "0" if abs(value) <= round_off else rounded(value, 10 * round_off)


def is_sampled(value: float, error: float) -> bool:
    """Say whether an error is more than round-off."""
    return error > _EXACT * abs(value)


def estimate(value: float, error: float, sampled: bool = True) -> str:
    """Format a bias with its error, or alone if that is only round-off."""
    if sampled and is_sampled(value, error):
        return with_error(value, error)
    return exact(value, error)


def with_error(value: float, error: float, digits: int = _DIGITS) -> str:
    """Format the error to two digits and the value to the same place; to `digits` without one.

    >>> with_error(-4.835331e-4, 9.8e-9)
    '(-4.835331 ± 0.000098)e-04'
    """
    if not (math.isfinite(value) and math.isfinite(error) and error > 0):
        return f"{value:.{digits}g}"
    last = math.floor(math.log10(float(f"{error:.1e}"))) - 1
    first = math.floor(math.log10(max(abs(value), float(f"{error:.1e}"))))
    if -2 <= first <= 4 and last <= 0:
        return f"{value:.{-last}f} ± {error:.{-last}f}"
    scale, places = 10.0**first, first - last
    return f"({value / scale:.{places}f} ± {error / scale:.{places}f})e{first:+03d}"


def to_error(value: float, error: float) -> str:
    """Format `value` alone, to the place of the error's second digit."""
    if value == 0 or not (math.isfinite(value) and math.isfinite(error) and error > 0):
        return f"{value:.{_DIGITS}g}"
    digits = math.floor(math.log10(abs(value))) - math.floor(math.log10(error)) + 1
    return f"{value:.{min(max(digits, 1), 15)}e}"


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot drive a terminal."""
    return "".join(repr(c)[1:-1] if unicodedata.category(c) == "Cc" else c for c in text)
