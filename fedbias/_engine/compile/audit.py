"""Checking a built library's arithmetic on arguments of every size.

Flags ask for IEEE arithmetic, but a wrapper round the compiler may have the last word. The harm
then shows only at arguments that a few rounds need not meet.
"""

import ctypes
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

# Each is a formula that one licence of fast math would rewrite.
_IDENTITIES: dict[str, Callable[[Any], Any]] = {
    "x != x ? 1.0 : 0.0": lambda x: np.isnan(x) * 1.0,
    "x * 0.0": lambda x: x * 0.0,
    "x + 0.0": lambda x: x + 0.0,
    "(x + 1e16) - 1e16": lambda x: (x + 1e16) - 1e16,
    "x / 3": lambda x: x / 3,
}
_FUNCTIONS: dict[str, Callable[[Any], Any]] = {
    name: getattr(np, name) for name in ("cosh", "exp", "expm1", "log", "log1p", "sinh", "tanh")
} | {"sigmoid": lambda x: 1 / (1 + np.exp(-x))}
# The relative error of a function: a few units in the last place for ours, and for NumPy's.
_ROUND_OFF = 16 * sys.float_info.epsilon
_SIZES = [0, 5e-324, np.inf, np.nan, *np.logspace(-300, 308, 60), *np.geomspace(0.01, 800, 64)]
_ARGUMENTS = np.concatenate([_SIZES, np.negative(_SIZES)])

_SOURCE = """
EXPORT void audit(const double* __restrict arguments, double* __restrict results) {{
EACH(i, {count} / LANES) EACH_LANE {{
const double x = arguments[i * LANES + l];
{lines}
}}
}}
"""


def source(code: str) -> str:
    """Return a function that evaluates the identities, and the functions that `code` uses."""
    lines = (
        f"results[{k * len(_ARGUMENTS)} + i * LANES + l] = {formula};"
        for k, formula in enumerate(_formulas(code))
    )
    return _SOURCE.format(count=len(_ARGUMENTS), lines="\n".join(lines))


def fault(library: ctypes.CDLL, code: str) -> str | None:
    """Describe a wrong value that `library`, which was built from `code`, computes, if any."""
    formulas = _formulas(code)
    results = np.empty((len(formulas), len(_ARGUMENTS)))
    library.audit.argtypes, library.audit.restype = [ctypes.c_void_p] * 2, None
    library.audit(_ARGUMENTS.ctypes.data, results.ctypes.data)
    for (formula, reference), got in zip(formulas.items(), results, strict=True):
        with np.errstate(all="ignore"):
            wanted = reference(_ARGUMENTS)
            slack = 0.0 if formula in _IDENTITIES else _ROUND_OFF
            right = np.isclose(got, wanted, slack, slack and sys.float_info.min, equal_nan=True)
        right &= np.isnan(wanted) | (np.signbit(got) == np.signbit(wanted))
        if not right.all():
            k = right.argmin()
            return f"at x = {_ARGUMENTS[k]:g}, {formula} is {got[k]} and should be {wanted[k]}"
    return None


def _formulas(code: str) -> dict[str, Callable[[Any], Any]]:
    used = {f"lane_{name}(x)": f for name, f in _FUNCTIONS.items() if f"lane_{name}(" in code}
    return _IDENTITIES | used
