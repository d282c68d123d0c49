"""Which column, level and class the name of a coefficient means."""

from collections.abc import Mapping

import numpy as np

from fedbias._base.errors import DataError
from fedbias._base.validate import Array

from ._summary import Columns, entries
from ._words import fold, level_key, natural, quote, quoted


def classes_of(model: Mapping[str, float]) -> list[str]:
    """Return, in sorted order, the classes of a softmax model: its names are "class:feature"."""
    found = [name.rpartition(":")[0] for name in model if fold(name).endswith(":intercept")]
    return sorted(found or {name.partition(":")[0] for name in model}, key=natural)


def key_of(column: str, level: str | None) -> str:
    """Return what is equal for the spellings of one coefficient's name."""
    return level_key(column if level is None else f"{column}={level}")


def arrange(model: Mapping[str, float], columns: Columns, intercept: bool, softmax: bool) -> Array:
    """Return (classes or 1, 1 + entries): the intercepts, and the coefficient of each entry.

    One level of a category has no coefficient, and gets 0. The model may know other levels.
    """
    left = {level_key(name): name for name in model}
    matrix = []
    for prefix in [f"{name}:" for name in classes_of(model)] if softmax else [""]:
        wanted = [("intercept", None)] * intercept + entries(columns)
        names = [left.pop(key_of(prefix + column, level), None) for column, level in wanted]
        absent = [entry for entry, name in zip(wanted, names, strict=True) if name is None]
        for column, level in absent:
            if level is None:
                raise DataError(
                    f"The model has no coefficient {quote(prefix + column)}; it has "
                    f"{quoted(model, 20)}. Correct the model, or choose its columns with features= "
                    "and categorical=."
                )
            if len(levels := [str(other) for name, other in absent if name == column]) > 1:
                raise DataError(
                    f"The model has no coefficient for the levels {quoted(levels)} of "
                    f"{quote(column)}, but only one can be the reference. A level's coefficient "
                    f"has a name such as {quote(f'{prefix}{column}={levels[-1]}')}."
                )
        matrix.append([0.0] * (not intercept) + [model[n] if n else 0.0 for n in names])
        categories = tuple(fold(f"{prefix}{name}=") for name in columns if columns[name])
        left = {key: name for key, name in left.items() if not key.startswith(categories)}
    if left:
        raise DataError(
            f"The model has {quoted(left.values())}, but the features are {quoted(columns, 20)}."
        )
    return np.array(matrix)
