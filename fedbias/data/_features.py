"""Reading one feature, and refusing the text columns that should not become indicators."""

import re

import numpy as np

from fedbias._base.errors import DataError

from ._columns import Column, Values, to_levels, to_numbers, to_texts
from ._numbers import is_number
from ._table import Mask
from ._words import quote

_MAX_LEVELS = 100  # of a text column that was not declared categorical
_GLANCE = 2000  # rows in which a column of identifiers gives itself away

_DATE = re.compile(
    r"(\d{1,4}([-/.])\d\d?\2\d{1,4}|\d\d?[ -][A-Za-z]{3,9}[ -]\d{2,4}|[A-Za-z]{3,9} \d\d?, \d{4})"
    r"([ T].*)?|\d\d?:\d\d(:\d\d)?"
)
_AMOUNT = re.compile(r"[-+(]?([$€£¥] ?[-\d., ]+|[\d., ]+ ?[$€£¥%])\)?")
_MEASURE = re.compile(r"[-+]?\d[\d.,]* ?[^\d\s]{1,8}")


def read_feature(column: Column, rows: Mask) -> Values:
    """Return the column's numbers, or its levels if it holds words or is a category."""
    column, name = column.labelled(), quote(column.name)
    declared = column.categorical or column.ordered
    if not declared:
        # Cleaning a million identifiers only to refuse them would take seconds.
        for _, cells in column.parts:
            if cells.dtype.kind in "iuf":
                continue
            if len(start := to_texts(cells.iloc[:_GLANCE]).unique()) > _GLANCE / 2:
                _check_meaning(column, list(start[:_MAX_LEVELS]), rows)
                if is_number(start).mean() < 0.1:
                    raise _identifier(column, cells.nunique())
        way_out = f"; if the column is a category, give categorical={name}"
        if (values := to_numbers(column, rows, way_out)) is not None:
            return values
    levels = to_levels(column)
    if not declared and len(levels.labels) > 1:  # the date of an export is merely a constant
        count, filled = len(levels.labels), np.count_nonzero(levels.codes >= 0)
        _check_meaning(column, levels.labels, rows & (levels.codes >= 0))
        if count > _MAX_LEVELS or count > max(filled / 2, 10) or count == filled > 3:
            raise _identifier(column, count)
    return levels


def _check_meaning(column: Column, labels: list[str], rows: Mask) -> None:
    """Refuse dates and numbers with units, whose order indicators would throw away."""
    kinds = [(_DATE, "a date or a time"), (_AMOUNT, "a number with a unit")]
    if len(labels) > 10:  # fewer are likely to be classes, such as "1st" or "10 mg"
        kinds.append((_MEASURE, "a number with a unit"))
    name = quote(column.name)
    for pattern, kind in kinds:
        if 2 * sum(bool(pattern.fullmatch(label)) for label in labels) > len(labels):
            raise DataError(
                f"Column {name} has {column.cell(int(rows.argmax()))}, which is {kind}. Convert "
                f"the column to plain numbers, leave it out with exclude={name}, or make "
                f"indicators of it with categorical={name}."
            )


def _identifier(column: Column, count: int) -> DataError:
    name = quote(column.name)
    return DataError(
        f"Column {name} looks like an identifier or free text: it has {count:,} different values, "
        f"such as {column.cell(0)}, and each would become an indicator. Leave it out with "
        f"exclude={name}, or insist with categorical={name}."
    )
