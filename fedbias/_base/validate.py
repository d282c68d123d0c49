"""Checks on single arguments. Each failure is one sentence that names the argument."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import SettingError, SettingTypeError, nearest

Array = NDArray[np.float64]

EPS = float(np.finfo(np.float64).eps)  # the relative round-off of one operation
# Relative: two ways to compute one number agree far better, and a mistake shows far more. The
# second is for plugins that compute in single precision.
SAME, SAME_IN_SINGLE = 1e-9, 1e-5


def real(name: str, value: object) -> float:
    """Return `value` as a finite float."""
    if getattr(value, "ndim", None) == 0:
        value = _unwrapped(name, value).item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise SettingTypeError(f"{name} must be a number, not {value!r}.")
    if not math.isfinite(value):
        raise SettingError(f"{name} must be finite, not {value}.")
    # An option that `derive` follows exactly must stay what it is.
    return value if isinstance(value, float) and hasattr(value, "ledger") else float(value)


def positive(name: str, value: object) -> float:
    """Return `value` as a float above zero."""
    number = real(name, value)
    if number <= 0:
        raise SettingError(f"{name} must be positive, not {number:g}.")
    return number


def non_negative(name: str, value: object) -> float:
    """Return `value` as a float that is zero or more."""
    number = real(name, value)
    if number < 0:
        raise SettingError(f"{name} must be zero or positive, not {number:g}.")
    return number


def probability(name: str, value: object) -> float:
    """Return `value` as a float strictly between 0 and 1."""
    number = real(name, value)
    if not 0 < number < 1:
        raise SettingError(f"{name} must lie strictly between 0 and 1, not {number:g}.")
    return number


def count(name: str, value: object, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return `value` as an int within the limits. A whole float such as 1e5 is accepted.

    >>> count("rounds", 1e5)
    100000
    """
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        whole = int(value)
    else:
        number = real(name, value)
        if not number.is_integer():
            raise SettingError(f"{name} must be a whole number, not {number:g}.")
        whole = int(number)
    if whole < minimum:
        raise SettingError(f"{name} must be at least {minimum}, not {whole}.")
    if whole > maximum:
        raise SettingError(f"{name} must be at most {maximum:,}, not {whole:,}.")
    return whole


def flag(name: str, value: object) -> bool:
    """Return `value`, which must be True or False."""
    if not isinstance(value, bool | np.bool_):
        raise SettingTypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def choice(name: str, value: object, options: Sequence[str]) -> str:
    """Return `value`, which must be one of `options`."""
    listed = ", ".join(map(repr, options))
    if not isinstance(value, str):
        raise SettingTypeError(f"{name} must be one of {listed}, not {value!r}.")
    if value not in options:
        hint = nearest(value, options)
        raise SettingError(f"{name} must be one of {listed}, not {value!r}{hint}.")
    return value


def array(name: str, value: Any) -> Array:
    """Return a float64 copy of `value`, which must be rectangular, real, finite and unmasked."""
    value = _unwrapped(name, value)
    try:
        raw = np.asarray(value)
    except (ValueError, RuntimeError) as error:
        raise SettingError(f"{name} is ragged: its rows must all have the same length.") from error
    if raw.dtype.kind == "O" and all(isinstance(item, numbers.Real) for item in raw.flat):
        raw = raw.astype(np.float64)
    if raw.dtype.kind not in "iuf":
        raise SettingTypeError(f"{name} must be a rectangular array of real numbers.")
    if not np.isfinite(raw).all():
        raise SettingError(f"{name} must be finite, but it holds NaN or infinity.")
    return raw.astype(np.float64)


def _unwrapped(name: str, value: Any) -> Any:
    """Make what `value` holds readable by NumPy, which would drop a mask without a word."""
    if isinstance(value, list | tuple):
        return [item if type(item) is float else _unwrapped(name, item) for item in value]
    is_torch_masked = hasattr(type(value), "get_mask")  # where True means present
    hides = isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)
    if hides or (is_torch_masked and not value.get_mask().all()):
        raise SettingError(
            f"{name} has a mask, and the values that it hides would be used too; "
            "drop the masked entries or fill them in."
        )
    if hasattr(value, "detach"):
        value = (value.get_data() if is_torch_masked else value).detach().cpu()
        return value.double() if value.is_floating_point() else value  # NumPy has no bfloat16
    return value
