"""DataFrames, mappings and arrays as tables."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedbias._base.errors import DataError, SettingTypeError

from ._options import Options
from ._table import Table, check_size, column_names, expand, matches
from ._words import clean, fold


def to_series(values: Any, name: str) -> "pd.Series[Any]":
    """Return one column of values as a Series, without copying where possible."""
    if isinstance(values, pd.Series):
        return values
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        return values.iloc[:, 0]
    if isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(values)
    array = _to_array(values)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise DataError(f"{name} must have one value for each row, not the shape {array.shape}.")
    return pd.Series(array, copy=False)


def labels_of(values: Any) -> pd.Index | None:
    """Return the labels of a pandas object's rows."""
    return values.index if isinstance(values, pd.Series | pd.DataFrame) else None


def shared_labels(indexes: Mapping[str, pd.Index | None]) -> pd.Index | None:
    """Return the rows' labels, having checked that to match by position is to match by label."""
    given = {name: index for name, index in indexes.items() if index is not None}
    # 0, 1, 2, ... is what pandas gives rows that have no labels, so it is not the reference.
    counting = {name for name, index in given.items() if index.equals(pd.RangeIndex(len(index)))}
    first = min(given, key=counting.__contains__, default=None)
    if first is None:
        return None
    for name, index in given.items():
        if index.equals(given[first]):
            continue
        shuffled = set(index) == set(given[first])
        if shuffled or name not in counting:
            raise DataError(
                f"The rows of {name} and of {first} have "
                f"{'their labels in another order' if shuffled else 'different labels'}, so by "
                "label and by position they match differently. Reindex one like the other, or "
                "pass a Series' .to_numpy() to match by position."
            )
    return given[first]


def from_frame(frame: pd.DataFrame, options: Options, label: str = "the table") -> Table:
    """Return a DataFrame as a table. A named index counts as a column if it is asked for."""
    names = [
        " ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in frame.columns
    ]
    names = column_names(names, label, options)
    asked = {fold(str(name)) for name in expand(names, options.asked)}
    frame = frame.copy(deep=False)
    frame.columns = pd.RangeIndex(len(names))
    for level in frame.index.names:
        if isinstance(level, str) and fold(level) in asked and not matches(names, level):
            frame[len(names)] = frame.index.get_level_values(level)
            names.append(clean(level))
    return Table(label, names, frame, index=frame.index)


def from_mapping(columns: Mapping[Any, Any], options: Options) -> Table:
    """Return a mapping of names to columns as a table."""
    series = {name: to_series(values, f"Column {name!r}") for name, values in columns.items()}
    lengths = {len(values): name for name, values in series.items()}
    if len(lengths) > 1:
        found = ", ".join(f"{name!r} has {length}" for length, name in lengths.items())
        raise DataError(f"The columns must have the same number of rows, but {found}.")
    labels = shared_labels({f"column {name!r}": labels_of(columns[name]) for name in columns})
    frame = pd.DataFrame({n: v.reset_index(drop=True) for n, v in series.items()}, copy=False)
    table = from_frame(frame if labels is None else frame.set_axis(labels), options)
    return replace(table, index=labels)


def from_array(values: Any, options: Options) -> Table:
    """Return a 2-D array, dense or sparse, as a table with the columns x1, x2, ..."""
    if hasattr(values, "toarray"):
        check_size("the array", values.shape[0], values.shape[-1], options)
        values = values.toarray()
    array = _to_array(values)
    if array.dtype.names:
        return from_mapping({name: array[name] for name in array.dtype.names}, options)
    if array.ndim == 0:
        raise SettingTypeError(
            "The data must be a DataFrame, a mapping of columns, an array, a path or a list of "
            f"paths, not {type(values).__name__}."
        )
    if array.ndim != 2:
        raise DataError(
            f"An array of features must have the shape (rows, features), not {array.shape}."
        )
    if array.dtype.kind == "b":
        array = array.view(np.uint8)
    names = column_names(array.shape[1], "the array", options)
    frame = pd.DataFrame(array, copy=False)
    return Table("the array", names, frame, named=options.columns is not None)


def _to_array(values: Any) -> np.ndarray[Any, Any]:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
    if np.ma.isMaskedArray(values):
        return np.where(np.ma.getmaskarray(values), np.nan, values.data)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DataError("The rows of an array must all have the same length.") from error
    # NumPy would turn a NaN among texts into the word "nan".
    return np.array(values, dtype=object) if array.dtype.kind == "U" else array
