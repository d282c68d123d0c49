"""What a column holds, over all the tables: numbers, or the levels of a category."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from pandas.api.types import is_hashable

from fedbias._base.errors import DataError
from fedbias._base.validate import Array

from ._numbers import OTHER_MARK, marks_shown, may_hold, parse
from ._options import Options
from ._table import TEXT, Codes, Mask, Table
from ._words import bare, clean, fold, level_key, natural, quote, quoted, spell

# Among numbers these mean "missing"; among words they can be real levels.
_BLANKS = frozenset({".", "..", "-", "--", "–", "—", "-nan", "+nan"})

BLANK = "(blank)"  # the level of an empty cell, where that is not missing

Cells: TypeAlias = "pd.Series[Any]"


@dataclass(frozen=True, eq=False)
class Column:
    """The cells of one column in each of the tables, whose rows are numbered through."""

    name: str
    parts: Sequence[tuple[Table, Cells]]
    options: Options
    notes: list[str]  # the report's, to which reading the column adds
    usual: frozenset[str]  # folded, like the next two: the usual spellings of "missing"
    marked: frozenset[str]  # the user's own
    real: frozenset[str]  # those that the user says are real values
    categorical: bool  # whether the user said that it is a category
    keep_blank: bool  # whether an empty cell is then a level

    def __post_init__(self) -> None:
        for _, cells in self.parts:
            nested = cells.dtype.kind in "OV" and not isinstance(cells.dtype, pd.StringDtype)
            if cells.dtype.kind in "cm" or (nested and not all(map(is_hashable, cells))):
                held = "lists or other objects" if nested else f"{cells.dtype} values"
                raise DataError(f"Column {quote(self.name)} holds {held}, not real numbers.")

    @property
    def ordered(self) -> bool:
        """Whether the cells are categories, in an order that the user chose."""
        return all(isinstance(cells.dtype, pd.CategoricalDtype) for _, cells in self.parts)

    @property
    def missing(self) -> frozenset[str]:
        """The folded spellings of a missing value."""
        return (self.usual - self.real) | self.marked

    @property
    def value_labels(self) -> dict[str, str]:
        """The label of each code that has one."""
        return {k: v for t, c in self.parts for k, v in t.value_labels.get(c.name, {}).items()}

    def missing_codes(self, labels: Mapping[str, str]) -> list[str]:
        """Return the spellings of a missing value, and the codes whose labels the user marked."""
        words = {text for text in self.marked if not text.lstrip("-").isdigit()}
        return [*self.missing, *(code for code in labels if fold(labels[code]) in words)]

    def labelled(self) -> "Column":
        """Return the column with labels for codes, in each table whose every code has one.

        A label only names its code: where it is shared, or would be read as missing, the name
        has the code in it.
        """
        parts = list(self.parts)
        for number, (table, cells) in enumerate(parts):
            if not (labels := table.value_labels.get(cells.name)):
                continue
            gone, shared = self.missing_codes(labels), Counter(map(level_key, labels.values()))
            names = {code: text for code, text in labels.items() if code not in gone}
            for code, text in names.items():
                if shared[level_key(text)] > 1 or fold(text) in self.missing:
                    names[code] = f"{text} ({code})" if text else code
            if (codes := to_texts(cells)).isin([*labels, *gone]).all():
                levels = pd.CategoricalDtype(pd.Index([*names.values()]).unique())
                parts[number] = table, codes.map(names).astype(levels)
        return replace(self, parts=parts)

    def cell(self, row: int) -> str:
        """Return "'abc' in line 7 of a.csv"."""
        for table, cells in self.parts:
            if row < table.rows:
                text = clean(to_texts(cells.iloc[row : row + 1]).iloc[0])
                return f"{quote(text)} in {table.place(row)}"
            row -= table.rows
        raise IndexError(row)

    def refuse(self, rows: Mask, problem: str) -> DataError:
        """Return the error that shows the first of `rows` and counts the others."""
        others = np.count_nonzero(rows) - 1
        more = f" (and {others:,} more like it)" if others else ""
        return DataError(
            f"Column {quote(self.name)} has {self.cell(int(rows.argmax()))}{more}, {problem}"
        )


@dataclass(frozen=True)
class Levels:
    """A category: row i is `labels[codes[i]]`, or missing if its code is -1."""

    codes: Codes
    labels: list[str]

    def take(self, rows: Codes) -> "Levels":
        """Return some complete rows, without the levels that none of them has."""
        codes = self.codes[rows]
        used = np.bincount(codes, minlength=len(self.labels)) > 0
        labels = [label for label, is_used in zip(self.labels, used, strict=True) if is_used]
        return Levels((np.cumsum(used) - 1)[codes], labels)


Values: TypeAlias = Array | Levels  # numbers are NaN where they are missing


def present(values: Values) -> Mask:
    """Return which rows are not missing."""
    return values.codes >= 0 if isinstance(values, Levels) else ~np.isnan(values)


def to_texts(cells: Cells) -> Cells:
    """Return the cells as they would be written, with "" for an empty one."""
    if not isinstance(cells.dtype, pd.StringDtype):
        codes, texts = _distinct(cells)
        texts = [text.encode(errors="replace").decode() for text in texts]  # no lone surrogate
        cells = pd.Series(pd.array([*texts, ""], TEXT).take(codes))
    return cells.fillna("")


def _distinct(cells: Cells) -> tuple[Codes, list[str]]:
    """Return each row's code, -1 if it is empty, and the text of each code."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return np.asarray(cells.cat.codes, np.intp), list(map(spell, cells.cat.categories))
    if cells.dtype.kind == "f":
        codes, numbers = pd.factorize((stored := _stored_numbers(cells)).astype(np.float64))
        return codes, list(map(spell, numbers.astype(stored.dtype)))
    # pandas cannot hash the other byte order, which scientific formats such as FITS use.
    native = getattr(cells.dtype, "isnative", True)
    codes, values = pd.factorize(cells if native else cells.astype(object))
    return codes, list(map(spell, values))


def _stored_numbers(cells: Cells) -> Array:
    """Return a numeric column as floats, which stay narrow if they were stored so."""
    stored: Any = getattr(cells.dtype, "numpy_dtype", getattr(cells.dtype, "subtype", cells.dtype))
    narrow = stored in (np.float16, np.float32)
    return np.asarray(cells.to_numpy(stored if narrow else np.float64, na_value=np.nan))


def to_numbers(column: Column, rows: Mask, way_out: str = "") -> Array | None:
    """Return the column as floats, NaN where missing, or None if it holds words only.

    The floats have the column's own precision. Among `rows`, a mix of words and numbers is an
    error, and so is an infinity.
    """
    parts = [_part(column, table, cells) for table, cells in column.parts]
    values, words = map(np.concatenate, zip(*parts, strict=True))
    if (words := words & rows).any():
        numbers = ~np.isnan(values) & rows
        if not numbers.any():
            return None
        if np.count_nonzero(words) > np.count_nonzero(numbers):
            raise column.refuse(numbers, f"a number among words. Correct it{way_out}.")
        raise column.refuse(
            words,
            "which is not a number like the rest. Correct it, or give missing= if it marks a "
            f"missing value, or skip_lines= if the line is not data{way_out}.",
        )
    if (infinite := np.isinf(values) & rows).any():
        raise column.refuse(
            infinite, 'which is not finite. Correct it, or give missing="inf,-inf".'
        )
    return values


def _part(column: Column, table: Table, cells: Cells) -> tuple[Array, Mask]:
    """Return one table's numbers, and which of its rows hold words."""
    if cells.dtype.kind in "iuf":
        values, words = _stored_numbers(cells), np.zeros(table.rows, bool)
    else:
        texts, floats = to_texts(cells), np.full(table.rows, np.nan)
        if cells.dtype == object:
            # Floats among texts keep their value, whatever decimal mark the texts use.
            floats = np.array([cell if isinstance(cell, float) else np.nan for cell in cells])
            texts = texts.where(np.isnan(floats), "")
        values = _read_marks(replace(column, parts=[(table, texts)]))
        if (words := np.isnan(values)).any():
            codes, others = pd.factorize(texts[words])
            blanks = column.missing | (_BLANKS - column.real)
            words[words] = np.array([fold(text) not in blanks for text in others])[codes]
        values = np.where(np.isnan(floats), values, floats)
    gone = parse(column.missing_codes(table.value_labels.get(cells.name, {})), ".")
    with np.errstate(over="ignore"):  # -99.9 in single precision is not -99.9 in double
        return np.where(np.isin(values, gone.astype(values.dtype)), np.nan, values), words


def _read_marks(column: Column) -> Array:
    """Parse one table's texts with the decimal mark that is given or shown, or refuse to guess."""
    ((table, texts),) = column.parts
    known = column.options.decimal or table.decimal
    mark = known or "."
    values = parse(texts, mark)
    if (known or table.points) and not may_hold(texts, OTHER_MARK[mark]):
        return values
    read = {mark: values, OTHER_MARK[mark]: parse(texts, OTHER_MARK[mark])}
    point, comma = read["."], read[","]
    shown = marks_shown(point, comma)
    if column.options.decimal is None and len(shown) == 1:
        (mark,) = shown
    elif not (known or shown):
        # The reading with a comma is the smaller one exactly when the text has a comma.
        doubtful = (abs(comma) < abs(point)) | ((abs(comma) > abs(point)) & (not table.points))
        if doubtful[row := int(doubtful.argmax())]:
            raise DataError(
                f"Column {quote(column.name)} has {column.cell(row)}, which is {spell(point[row])} "
                f'with decimal="." and {spell(comma[row])} with decimal=",". Give one of them.'
            )
    if OTHER_MARK[mark] in shown:
        raise column.refuse(
            shown[OTHER_MARK[mark]],
            f'which is not a number with decimal="{mark}". '
            "Use one decimal mark throughout, and give it as decimal=.",
        )
    if (abs(read[mark]) > abs(read[OTHER_MARK[mark]])).any():
        column.notes.append(f"{column.name}: read {OTHER_MARK[mark]!r} as a thousands mark")
    elif mark == "," != known:
        column.notes.append(f"{column.name}: read commas as decimal marks")
    return read[mark]


def to_levels(column: Column) -> Levels:
    """Return the column as a category, its levels sorted unless the user ordered them.

    Spellings that differ only in spaces, width, letter case, a final full stop or a final ".0"
    are one level, named by the commonest.
    """
    texts, pieces = [""], []
    missing = frozenset(column.missing_codes(column.value_labels))
    for _, cells in column.parts:
        codes, found = _distinct(cells)
        pieces.append(np.where(codes >= 0, codes + len(texts), 0))
        texts += map(clean, found)
    codes = np.concatenate(pieces)
    if column.keep_blank:
        texts = [text or BLANK for text in texts]

    keys: list[str | None] = []
    spellings: dict[str, Counter[str]] = {}
    for text, count in zip(texts, np.bincount(codes, minlength=len(texts)).tolist(), strict=True):
        key = text if column.options.match_case else level_key(text)
        keys.append(key if count and missing.isdisjoint((fold(text), fold(bare(text)))) else None)
        if keys[-1] is not None:
            spellings.setdefault(key, Counter())[text] += count
    if merged := [seen for seen in spellings.values() if len(seen) > 1]:
        more = ", and others like them," if len(merged) > 1 else ""
        column.notes.append(
            f"{column.name}: took {quoted(merged[0])}{more} as the same; "
            "match_case=True keeps them apart"
        )
    names = {key: max(sorted(seen), key=seen.__getitem__) for key, seen in spellings.items()}
    shared = Counter(map(bare, names.values()))
    names = {key: bare(name) if shared[bare(name)] == 1 else name for key, name in names.items()}
    order = list(names)
    if not column.ordered:
        order.sort(key=lambda key: (names[key] != BLANK, natural(key)))
    rank: dict[str | None, int] = {key: position for position, key in enumerate(order)}
    recode = np.array([rank.get(key, -1) for key in keys], np.intp)
    return Levels(recode[codes], [names[key] for key in order])
