"""The model for a table, when --objective does not name one."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any

from fedbias._base.errors import DataError, FedbiasError
from fedbias._contracts import registry

_FEW_VALUES = 10  # of a target, up to which they may be classes
_NOT_ABOUT_THE_TARGET = (
    "data",
    "l2",
    "weights",
    "site_rows",
    "exclude",
    "categorical",
    "intercept",
)


def guess_objective(table: Mapping[str, Any]) -> Any:
    """Return Poisson for an exposure, logistic for two classes, least squares for many numbers."""
    if "exposure" in table:
        return registry.resolve("objective", "poisson", table)
    try:
        return registry.resolve("objective", "logistic", table)
    except DataError as error:
        values = _target_values(table)
        if len(values) < 2 or values == {0, 1}:
            raise
        counts = all(value >= 0 and value.is_integer() for value in values)
        poisson = ", or --objective poisson for counts" if counts else ""
        # A few numbers may be a score, or two classes and a slip, so they are not guessed at.
        if len(values) <= _FEW_VALUES:
            raise DataError(
                f"{error} Without --objective the model was taken to be logistic; give "
                f"--objective least_squares for a measurement or a score{poisson}."
            ) from error
    objective = registry.resolve("objective", "least_squares", table)
    print(
        f"Note: the target has {len(values):,} different numbers, so the model was taken to be "
        f"least squares. Give --objective least_squares to confirm it{poisson}.",
        file=sys.stderr,
    )
    return objective


def _target_values(table: Mapping[str, Any]) -> set[float]:
    """Return the target's different numbers; none, if it cannot be read as numbers."""
    from fedbias.data import read

    options = {name: table[name] for name in table if name not in _NOT_ABOUT_THE_TARGET}
    if "positive" in options:
        return set()
    options |= {"features": [], "keep_blank": None, "drop_empty_clients": True}
    try:
        with warnings.catch_warnings(action="ignore"):  # the model's own reading gives them
            return set(read(table["data"], **options).target.tolist())
    except FedbiasError:  # the caller reports the first reading's error, which has the same cause
        return set()
