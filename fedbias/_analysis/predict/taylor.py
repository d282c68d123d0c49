"""The Taylor coefficients at zero of a function that is known only at positive step sizes."""

import numpy as np

from fedbias._base.validate import Array

HIGHEST_ORDER = 3
_NODES = 12  # of the polynomial; more would magnify round-off faster than they gain
_RANGE = 40  # the largest step size over the smallest, whose slow mixing costs digits
_RESOLUTION = 1e-11  # of the largest value: the tolerance of the linear solves behind it
_SAFETY = 5  # times an estimated error, which makes it a bound in practice


def nodes(largest: float) -> Array:
    """Return Chebyshev step sizes between a fortieth of `largest` and `largest`, falling."""
    angles = np.pi * (np.arange(_NODES) + 0.5) / _NODES
    return np.asarray(largest * (_RANGE + 1 + (_RANGE - 1) * np.cos(angles)) / (2 * _RANGE))


def coefficients(step_sizes: Array, values: Array, blur: Array) -> tuple[Array, Array]:
    """Return the coefficients of orders 0 to 3 and their errors, each (4, columns).

    A coefficient within its error of zero is zero. Leading ones that are zero in all columns are
    left out of the fit, which sharpens the others.

    Args:
        step_sizes: From `nodes`.
        values: (nodes, columns).
        blur: (nodes, columns) or (nodes, 1). The round-off in `values`.
    """
    found, errors = np.zeros((2, HIGHEST_ORDER + 1, values.shape[1]))
    for lowest in range(HIGHEST_ORDER + 1):
        full, lower = (_fit(step_sizes, lowest, _NODES - drop) for drop in (0, 2))
        estimate = full @ values
        least = _RESOLUTION * abs(values).max() / step_sizes.max() ** np.arange(HIGHEST_ORDER + 1)
        rounding = np.maximum(np.sqrt(full**2 @ blur**2), least[lowest:, None])
        errors[lowest:] = _SAFETY * (abs(estimate - lower @ values) + rounding)
        found[lowest:] = np.where(abs(estimate) > errors[lowest:], estimate, 0)
        if found[lowest].any():
            break
    return found, errors


def _fit(step_sizes: Array, lowest: int, count: int) -> Array:
    """Return the matrix that takes values to the coefficients of orders `lowest` to 3."""
    low, high = step_sizes.min(), step_sizes.max()
    basis = [np.polynomial.Chebyshev.basis(k, [low / high, 1]) for k in range(count)]
    inverse = np.linalg.pinv(np.stack([b(step_sizes / high) for b in basis], 1))
    orders = np.arange(HIGHEST_ORDER + 1 - lowest)
    taylor = np.array([[b.deriv(j)(0) for b in basis] for j in orders])
    factorials = np.cumprod(np.maximum(orders, 1))
    return np.asarray(taylor @ inverse / (factorials * high**orders)[:, None] / step_sizes**lowest)
