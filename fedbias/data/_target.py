"""The target and the exposure, checked against the kind of outcome."""

import operator
import re

import numpy as np

from fedbias._base.errors import DataError, SettingError, nearest
from fedbias._base.validate import Array

from ._columns import BLANK, Column, Levels, to_levels, to_numbers, to_texts
from ._numbers import parse
from ._options import Reading
from ._table import Mask
from ._words import clean, fold, listing, plural, quote, quoted, spell

# Each is (negative, positive). 1/2 is not here: either can be the event.
_PAIRS = (
    ("0", "1"),
    ("-1", "1"),
    ("no", "yes"),
    ("n", "y"),
    ("false", "true"),
    ("f", "t"),
    ("negative", "positive"),
    ("neg", "pos"),
    ("absent", "present"),
    (BLANK, "x"),
)
_FEW_CLASSES = 20  # up to which a class may well have a single row
_COMPARISONS = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


def read_target(
    column: Column, rows: Mask, outcome: str, reading: Reading, notes: list[str]
) -> Array | Levels:
    """Return the target's numbers, or its classes if they are words."""
    if outcome == "classes":
        return to_levels(column, reading.missing, reading, notes)
    binary = outcome == "binary"
    if not column.categorical:
        way_out = f"; if these are all classes, give categorical={quote(column.name)}"
        values = to_numbers(column, rows, reading, notes, way_out if binary else "")
        if values is not None:
            if binary:
                _check_blank_class(column, list(map(spell, _classes(values[rows]))), rows)
            return values
    levels = to_levels(column, reading.missing, reading, notes)
    if binary:
        _check_blank_class(column, levels.labels, rows)
    elif _usual_positive(levels.labels) is None:
        raise DataError(
            f"The target must hold numbers for a {outcome} outcome, but column "
            f"{quote(column.name)} has {column.cell(int((rows & (levels.codes >= 0)).argmax()))}."
        )
    return levels


def _classes(values: Array) -> Array:
    values = values[~np.isnan(values)]
    return np.unique([values.min(), values.max()]) if len(values) else values


def _check_blank_class(column: Column, labels: list[str], rows: Mask) -> None:
    """Refuse a target that is marked or left empty, before its empty rows are dropped."""
    if len(labels) != 1 or column.keep_blank:
        return
    empty = np.concatenate([to_texts(cells).str.strip().eq("") for _, cells in column.parts])
    if blanks := int((empty.astype(bool) & rows).sum()):
        name = quote(column.name)
        raise DataError(
            f"The target {name} is {quote(labels[0])} or, in {plural(blanks, 'row')}, empty, but a "
            f"binary target needs two classes. If empty is the other, give keep_blank={name}."
        )


def encode_target(
    column: Column,
    values: Array | Levels,
    kept: Mask,
    outcome: str,
    positive: tuple[str, ...],
    notes: list[str],
) -> tuple[Array, str | None]:
    """Return the target of the `kept` rows, and which class is positive if it has classes."""
    if outcome == "binary" or isinstance(values, Levels):
        return _binary(column, values, kept, positive, notes)
    if outcome == "count":
        if (negative := kept & (values < 0)).any():
            raise column.refuse(
                negative,
                "but a count cannot be negative. If it marks a missing value, give missing=.",
            )
        if (broken := kept & (values != np.floor(values))).any():
            raise column.refuse(
                broken, "but a count is a whole number. For a rate, give the count and exposure=."
            )
        if not values[kept].any():
            raise DataError(f"Every count in column {quote(column.name)} is zero.")
    return values[kept].astype(np.float64), None


def encode_classes(column: Column, values: Levels, kept: Mask) -> tuple[Array, tuple[str, ...]]:
    """Return the number of each kept row's class, and the classes' names."""
    classes, name = values.take(np.flatnonzero(kept)), quote(column.name)
    labels, rows = classes.labels, len(classes.codes)
    if len(labels) == 1:
        raise DataError(
            f"The target {name} is {quote(labels[0])} in every complete row, "
            "but two classes or more are needed."
        )
    if len(labels) > max(_FEW_CLASSES, rows / 2):
        raise DataError(
            f"The target {name} has {len(labels):,} different values in {rows:,} rows, which are "
            "too many to be classes. For a measurement, use LeastSquares."
        )
    return classes.codes.astype(np.float64), tuple(labels)


def read_exposure(column: Column, rows: Mask, reading: Reading, notes: list[str]) -> Array:
    """Return the exposures, which must be positive or missing."""
    values = to_numbers(column, rows, reading, notes)
    if values is None:
        raise DataError(
            f"An exposure must be a number, but column {quote(column.name)} has "
            f"{column.cell(int(rows.argmax()))}."
        )
    if (bad := rows & (values <= 0)).any():
        raise column.refuse(bad, "but an exposure must be positive. Correct or remove the row.")
    return values


def _binary(
    column: Column, values: Array | Levels, kept: Mask, positive: tuple[str, ...], notes: list[str]
) -> tuple[Array, str]:
    name = quote(column.name)
    if isinstance(values, Levels):
        classes = values.take(np.flatnonzero(kept))
    else:
        distinct, codes = np.unique(values[kept], return_inverse=True)
        classes = Levels(codes, list(map(spell, distinct)))
    labels = classes.labels
    if len(labels) == 1:
        raise DataError(
            f"The target {name} is {quote(labels[0])} in every complete row, "
            "but a binary target needs two classes."
        )
    if positive:
        chosen, text = _chosen(name, labels, positive)
        if chosen.all() or not chosen.any():
            raise DataError(
                f"With positive={text!r}, {'every' if chosen.all() else 'no'} row is positive: "
                f"the target {name} holds {quoted(labels)}."
            )
        if len(labels) > 2:
            others = (label for label, yes in zip(labels, chosen, strict=True) if not yes)
            notes.append(f"{column.name}: counted {quoted(others)} as negative")
        return chosen[classes.codes].astype(np.float64), text
    if len(labels) > 2:
        counts = np.bincount(classes.codes)
        row = np.flatnonzero(kept)[(classes.codes == counts.argmin()).argmax()]
        example = f"positive={quote(labels[-1])}"
        if not isinstance(values, Levels):
            example += f" or positive='>{labels[0]}'"
        raise DataError(
            f"The target {name} has {len(labels):,} classes where a binary target has two: "
            f"{quoted(labels)}. The rarest is {column.cell(int(row))}. Correct it, give missing= "
            f"if it marks a missing value, or say which are positive, such as {example}. "
            "The softmax objective fits them all."
        )
    usual = _usual_positive(labels)
    if usual is None:
        raise DataError(
            f"The target {name} has the classes {quoted(labels)}, and either could be the "
            f"positive one. Give positive={quote(labels[0])} or positive={quote(labels[1])}."
        )
    return (classes.codes == usual).astype(np.float64), labels[usual]


def _usual_positive(labels: list[str]) -> int | None:
    folded = [fold(label).removesuffix(".").removeprefix("+") for label in labels]
    for pair in _PAIRS:
        if sorted(folded) in (sorted(pair), sorted((BLANK, pair[1]))):
            return folded.index(pair[1])
    return None


def _chosen(name: str, labels: list[str], positive: tuple[str, ...]) -> tuple[Mask, str]:
    """Return which classes `positive` selects, and how the report says so."""
    numbers = parse(labels, ".")

    def matching(value: str) -> list[int]:
        # A class may itself be called ">50K", so names come before thresholds.
        if clean(value) in labels:
            return [labels.index(clean(value))]
        text = {"true": "1", "false": "0"}.get(fold(value), value.replace(",", ";"))
        (number,) = parse([text], ".")
        return [
            position
            for position, label in enumerate(labels)
            if fold(label) == fold(value) or numbers[position] == number
        ]

    if len(positive) == 1 and not matching(positive[0]):
        if rule := re.fullmatch(r"(>=|<=|>|<)\s*([-+.\deE]+)", positive[0]):
            (bound,) = parse([rule[2]], ".")
            if np.isnan(bound) or np.isnan(numbers).any():
                raise SettingError(
                    f"positive={positive[0]!r} compares numbers, but the target {name} holds "
                    f"{quoted(labels)}."
                )
            return _COMPARISONS[rule[1]](numbers, bound), f"{rule[1]}{spell(bound)}"
        positive = tuple(positive[0].split(","))
    chosen = np.zeros(len(labels), bool)
    for value in positive:
        if not (found := matching(value)):
            hint = nearest(value, labels[:100])
            raise DataError(
                f"positive={value!r} is not a class of the target {name}{hint}, "
                f"whose complete rows hold {quoted(labels)}."
            )
        chosen[found] = True
    return chosen, listing(labels[position] for position in np.flatnonzero(chosen))
