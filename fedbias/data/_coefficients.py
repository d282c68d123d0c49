"""A model as coefficients by name: its files, and its fit to a table's columns."""

import csv
import io
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from fedbias._base import validate
from fedbias._base.errors import DataError, SettingTypeError
from fedbias._base.storage import files
from fedbias._base.validate import Array

from . import _roles
from ._columns import to_numbers, to_texts
from ._files import opened
from ._options import PATH_TYPES
from ._read import options_of
from ._sources import load
from ._summary import Columns, entries
from ._words import clean, fold, level_key, natural, quote, quoted

_INTERCEPTS = ("const", "(intercept)")  # as statsmodels and R call it


def read_model(model: Any) -> dict[str, float]:
    """Return the coefficients of a mapping, a Series, a JSON file or a two-column table."""
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(model, PATH_TYPES):
        pairs = _json_pairs(model) if is_json(model) else _table_pairs(model)
    elif hasattr(model, "items"):
        pairs = model.items()
    else:
        raise SettingTypeError(
            'model must map the names of coefficients to numbers, as in {"intercept": -1.2, '
            f'"age": 0.03}}, or be the path of a JSON or CSV file, not a {type(model).__name__}.'
        )
    found: dict[str, tuple[str, float]] = {}
    for key, value in pairs:
        name = "intercept" if fold(str(key)) in _INTERCEPTS else clean(str(key))
        if fold(name) in found:
            raise DataError(f"The model has the coefficient {quote(name)} twice.")
        found[fold(name)] = name, validate.real(f"The model's coefficient {quote(name)}", value)
    if not found:
        raise DataError("The model has no coefficients.")
    return dict(found.values())


def write_model(model: Mapping[str, float], path: str | os.PathLike[str]) -> None:
    """Write coefficients with all their digits: as JSON if `path` ends so, and else as CSV."""
    numbers, text = {name: float(value) for name, value in model.items()}, io.StringIO()
    if is_json(path):
        print(json.dumps(numbers, indent=1, ensure_ascii=False), file=text)
    else:
        csv.writer(text, lineterminator="\n").writerows([("name", "value"), *numbers.items()])
    files.replace(path, lambda file: file.write(text.getvalue().encode()))


def is_json(path: str | os.PathLike[str]) -> bool:
    """Say whether a file's name marks it as JSON."""
    return files.as_path(path).suffix.lower() == ".json"


def _json_pairs(path: str | os.PathLike[str]) -> Iterable[tuple[str, Any]]:
    with opened(files.as_path(path), "model", ValueError) as stream:
        pairs = json.load(stream, object_pairs_hook=tuple)  # a dict would hide a repeated name
    if not isinstance(pairs, tuple):
        raise DataError(f'{path} must hold names and numbers, as in {{"intercept": -1.2}}.')
    return pairs


def _table_pairs(path: str | os.PathLike[str]) -> Iterable[tuple[str, float]]:
    options = options_of(target="last", features="first")
    tables = load(path, options)
    if (width := len(tables[0].names)) != 2:
        raise DataError(f"{path} must have two columns, of names and of numbers, but has {width}.")
    roles, (names,) = _roles.assign(tables, options, [])
    everything = np.ones(tables[0].rows, bool)
    if (values := to_numbers(roles["target"], everything)) is None:
        raise roles["target"].refuse(everything, "but a model's second column holds numbers.")
    pairs = list(zip(to_texts(names.parts[0][1]), values.tolist(), strict=True))
    return pairs[pairs[0] == ("", 0) :]  # pandas gives a Series without a name the header ",0"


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
