"""Refusing what a table may hold, but is far more often a mistake: codes, row numbers, totals."""

import itertools
import re
from collections.abc import Mapping

import numpy as np

from fedbias._base.errors import DataError, DataWarning, warn
from fedbias._base.validate import Array

from ._columns import Column, Levels, Values, to_texts
from ._layout import TOTAL
from ._numbers import parse
from ._options import Options
from ._table import Codes, Mask
from ._words import capital, fold, listing, plural, quote, quoted, spell

_IDENTIFIER = re.compile(r"(?i)(.*[ _.])?id|index|row([ _.]?(number|names?))?|.*(?-i:[a-z]I[dD])")
_TIME = re.compile(r"(.*[ _.])?(year|yr|quarter|month|week|day|hour|time|trend|period|age)s?")
_YEARS = (1600, 2100)
_TIES = 10  # that whole-number measurements would have on average, where none at all is no chance
_NINES = re.compile(r"-9+[78]?(\.9+)?|9+[789](\.9+)?|-?(77+|88+)")
_CODES = 3  # looked for at each end, since surveys have "refused", "unknown" and "not asked"
_FAR = 4  # ranges or steps of the other values, beyond which a repeated value stands alone
_ABRUPT = 30  # rows from the top of a scale on, times the values that are skipped before 9
_MANY = 10  # different values, or rows; fewer may be a design such as the doses 1, 10 and 100


def check_sites(sites: Levels, column: Column | None, options: Options) -> None:
    """Refuse a site that is a total, and sites that are written only on their first rows."""
    name, real = column and column.name, {value for _, value in options.not_missing}
    if totals := [s for s in sites.labels if TOTAL.fullmatch(fold(s)) and fold(s) not in real]:
        way_out = f"missing={f'{name}={totals[0]}'!r}" if name else "sheet= or the list of files"
        raise DataError(
            f"The rows of {quoted(totals)} look like totals, not like a client's. Leave them out "
            f"with {way_out}, or confirm the client with not_missing={totals[0]!r}."
        )
    named = sites.codes >= 0
    if named.mean() < 3 / 4:
        lost = f"{np.count_nonzero(~named):,} of {len(named):,} rows have no client"
        if named[0] and not (named[1:] & (np.diff(sites.codes) == 0)).any():
            raise DataError(
                f"{lost}: the table seems to name each site on its first row only, as "
                "merged cells do. Fill it down, or remove the rows that belong to no site."
            )
        warn(f"{lost}, and were dropped.", DataWarning)


def check_row_numbers(features: Mapping[Column, Values], owned: Mask, owner: Codes) -> None:
    """Refuse the features that identify the rows, of the table or of each client."""
    found = []
    for column, values in features.items():
        if not isinstance(values, Levels):
            filled = owned & ~np.isnan(values)
            found += [column.name] * _numbers_rows(column.name, values[filled], owner[filled])
    if found:
        raise DataError(
            f"Column {quote(found[0])} looks like an identifier or a row number, not like a "
            f"measurement. Leave it out with exclude={','.join(found)!r}, or confirm it by naming "
            "it in features=."
        )


def _numbers_rows(name: str, values: Array, owner: Codes) -> bool:
    if len(values) < 2 or (values != np.floor(values)).any():
        return False
    distinct, rows = np.unique(values).astype(np.float64), len(values)
    if _IDENTIFIER.fullmatch(name):
        return len(distinct) >= min(rows, _MANY)
    # Time counts rows too, but it is fitted on purpose.
    years = _YEARS[0] <= distinct[0] <= distinct[-1] <= _YEARS[1]
    if years or _TIME.fullmatch(fold(name)) or len(distinct) < _MANY:
        return False
    span = distinct[-1] - distinct[0] + 1
    if len(distinct) == rows:
        return bool(rows**2 >= 2 * _TIES * span or (span == rows and distinct[0] in (0, 1)))
    # Each site may number its own rows: then no value occurs twice at one site.
    pairs = owner * len(distinct) + np.searchsorted(distinct, values)
    sizes = np.bincount(owner)
    return bool(sizes @ (sizes - 1) >= 2 * _TIES * span) and len(np.unique(pairs)) == rows


def check_codes(columns: Mapping[Column, Values], kept: Mask) -> None:
    """Refuse values that stand apart as codes for "missing" do, with or without a label."""

    def stored(column: Column) -> Array:
        if not isinstance(values := columns[column], Levels):
            return values[kept]
        return np.concatenate([parse(to_texts(cells), ".") for _, cells in column.parts])[kept]

    coded = (c for c, v in columns.items() if c.value_labels or not isinstance(v, Levels))
    found = {c: codes for c in coded if not c.categorical and (codes := _codes(c, stored(c)))}
    if not found:
        return

    def is_real_elsewhere(code: str) -> bool:
        others = (column for column in columns if code not in found.get(column, ()))
        return any((stored(column) == float(code)).any() for column in others)

    spellings = (f"{c.name}={v}" if is_real_elsewhere(v) else v for c in found for v in found[c])
    option = ",".join(dict.fromkeys(spellings))
    places = (
        f"column {quote(column.name)} has {listing(codes)} in {plural(sum(codes.values()), 'row')}"
        for column, codes in found.items()
    )
    raise DataError(
        f"{capital(listing(places))}, apart from the other values, as a code for a missing value "
        f"would be. Add missing={option!r} to drop those rows, or not_missing={option!r} if the "
        "values are real."
    )


def _codes(column: Column, values: Array) -> dict[str, int]:
    """Return the most values at the two ends that can all be codes, and the rows of each."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    size = len(distinct)
    found: list[int] = []
    for low, high in itertools.product(range(_CODES + 1), repeat=2):
        ends, rest = [*range(low), *range(size - high, size)], distinct[low : max(size - high, 0)]
        if len(rest) < 2 or len(ends) <= len(found):
            continue
        # 9, with 7 or 8 or alone, follows a scale such as 0/1 or 1 to 5 that ends abruptly.
        scale = rest[-1] <= 6 and (np.diff(rest) == 1).all()
        abrupt = scale and counts[size - high - 1 :].sum() * (8 - rest[-1]) >= _ABRUPT
        digits = (7, 8, 9) if abrupt and (9 in distinct or len(rest) == 2) else ()
        if all(
            (distinct[i] in digits and distinct[i] > rest[-1] + 1)
            or _is_code(distinct[i], counts[i], rest, column.value_labels)
            for i in ends
        ):
            found = ends
    spelt = {spell(distinct[i]): int(counts[i]) for i in found}
    return {code: count for code, count in spelt.items() if code not in column.real}


def _is_code(value: np.floating, count: int, rest: Array, labels: Mapping[str, str]) -> bool:
    low, high, text = float(rest[0]), float(rest[-1]), spell(value)
    gap, span, varied = max(low - float(value), float(value) - high), high - low, len(rest) >= _MANY
    if _NINES.fullmatch(text):
        if text in labels and len(labels) < len(rest) / 2:  # the one value that needed a word
            return True
        # On its own, a -9 or a 99 can well be a measurement.
        if count == 1 and text.count("9") < 3:
            return False
        if gap > span or (count >= _MANY and gap > _FAR * float(np.diff(rest).max())):
            return True
    elif count == 1 or not value.is_integer() or 0 < value <= 100:  # the top of a scale, say
        return False
    if value < 0 <= low:
        return gap > _FAR * span / (len(rest) - 1) and (varied or -float(value) > _FAR)
    return gap > _FAR * span and varied
