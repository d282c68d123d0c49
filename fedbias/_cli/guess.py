"""The model for a table, when --objective does not name one."""

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

import fedbias
from fedbias._base.errors import DataError
from fedbias._contracts import registry
from fedbias.data._summary import OUTCOMES

_FEW_VALUES = 10  # of a target, up to which they may be classes
_OBJECTIVES = {outcome: name for name, outcome in OUTCOMES.items()}


def guess_objective(table: Mapping[str, Any]) -> Any:
    """Return Poisson for an exposure, logistic for two classes, least squares for many numbers."""
    of_reader = inspect.signature(fedbias.data.read).parameters
    reading = {name: value for name, value in table.items() if name in of_reader}
    rows = fedbias.data.read(table["data"], **reading, outcome="auto")
    if rows.outcome == "real" and rows.site_rows is None:  # a summary names its objective
        _announce_least_squares(rows)
    own = {name: value for name, value in table.items() if name not in of_reader}
    return registry.resolve("objective", _OBJECTIVES[rows.outcome], own | {"data": rows})


def _announce_least_squares(rows: "fedbias.data.Dataset") -> None:
    values, counts = np.unique(rows.target, return_counts=True)
    are_counts = ((values >= 0) & (values == np.floor(values))).all()
    poisson = ", or --objective poisson for counts" if are_counts else ""
    # A few numbers may be a score, or two classes and a slip, so they are not guessed at.
    if len(values) <= _FEW_VALUES:
        raise DataError(
            f"The target {rows.report['target']!r} has {len(values)} different numbers, so it may "
            f"hold classes or a score. The rarest is {values[counts.argmin()]:g}; correct it if it "
            f"is a slip. Or give --positive '>{values[0]:g}' for two classes, --objective softmax "
            f"for all of them, --objective least_squares for a measurement or a score{poisson}."
        )
    print(
        f"Note: the target has {len(values):,} different numbers, so the model was taken to be "
        f"least squares. Give --objective least_squares to confirm it{poisson}.",
        file=sys.stderr,
    )
