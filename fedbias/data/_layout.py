"""Where the table starts in the first rows of a file or a sheet, and what its columns are."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedbias._base.errors import DataError

from . import _lookup
from ._numbers import is_number, marks_shown, parse
from ._options import Reading
from ._table import Codes, Mask, column_names
from ._words import clean, fold, plural, quote

SAMPLE = 200  # records that decide the layout
PREAMBLE = 50  # records in which the header is looked for


@dataclass(frozen=True)
class Layout:
    """The shape of a table."""

    names: list[str]
    header: list[str]  # as written, to recognise it when it is repeated; empty if there is none
    start: int  # the position of the first record of data
    padded: int  # the most fields that a row may have, with its empty ones at the end
    decimal: str | None  # shown by the sample
    notes: list[str]


class _Sample:
    """The first records. The arrays have a row for each, and a column for each field."""

    def __init__(self, grid: pd.DataFrame, reading: Reading) -> None:
        self.lines, self.widths = grid.index, widths_of(grid)
        self.cells = grid.to_numpy(object, na_value="")
        self.folded = np.frompyfunc(fold, 1, 1)(self.cells)
        self.filled = self.folded != ""
        self.number = is_number(self.cells.ravel()).reshape(grid.shape)
        self.word = ~self.number & ~np.isin(self.folded, list(reading.missing))

    def fields(self, record: int) -> list[str]:
        return list(self.cells[record, : self.widths[record]])

    def numeric(self, start: int) -> Mask:
        """Say which columns hold no fewer different numbers than words, from `start` on."""
        columns = zip(self.cells[start:].T, self.number[start:].T, self.word[start:].T, strict=True)
        return np.array([len(set(c[n])) >= max(len(set(c[w])), 1) for c, n, w in columns])


def widths_of(grid: pd.DataFrame) -> Codes:
    """Return each record's number of fields."""
    return np.asarray(grid.notna().to_numpy().sum(axis=1), np.intp)


def usual_width(widths: Codes) -> tuple[int, int]:
    """Return the commonest number of fields above one, and how many records have it."""
    counts = Counter(widths[widths > 1].tolist())
    return max(counts.items(), key=lambda item: (item[1], item[0]), default=(1, 0))


def find_layout(grid: pd.DataFrame, label: str, reading: Reading, delimiter: str | None) -> Layout:
    """Work out the layout from the first records that are not blank."""
    if grid.empty:
        raise DataError(f"{label} is empty.")
    sample = _Sample(grid, reading)
    top = _first_row(sample, reading)
    has_header = reading.header
    if has_header is None:
        has_header = _is_header(sample, top, label, reading)
    start = top + has_header
    if start == len(grid):
        raise DataError(f"{label} has a header but no rows.")

    usual = usual_width(sample.widths[start:])[0]
    first = sample.fields(top if has_header else top + int((sample.widths[top:] >= usual).argmax()))
    # Between commas, one field too many is more likely a decimal comma than a row name.
    if has_header and len(first) == usual - 1 and delimiter != "," and _row_names(sample, start):
        first.insert(0, "")
    padded = max(usual, len(first))
    used = [bool(field.strip()) or sample.filled[start:, j].any() for j, field in enumerate(first)]
    width = 1 + int(np.flatnonzero(used).max(initial=0))
    if not has_header and reading.columns is not None and width < len(reading.columns) <= padded:
        width = len(reading.columns)
    elif not has_header and len(first) > width + 1:
        width = len(first)  # more than a trailing separator: columns that start out empty
    names = column_names(first[:width] if has_header else width, label, reading)

    numeric = sample.numeric(start)[:width]
    numeric[list(_lookup.positions(names, reading.labels))] = False
    texts = sample.cells[start:, :width][:, numeric].ravel()
    shown = marks_shown(parse(texts, "."), parse(texts, ","))
    decimal = next(iter(shown)) if len(shown) == 1 else None

    notes = []
    if top:
        title = " ".join(filter(None, map(clean, sample.fields(0))))
        notes.append(f"skipped {plural(top, 'line')} above the table, from {quote(title)}")
    if not has_header and reading.columns is None:
        notes.append(f"no header, so the columns are x1 to x{width}")
    if decimal == "," and reading.decimal is None:
        notes.append("read commas as decimal marks")
    return Layout(names, sample.fields(top) if has_header else [], start, padded, decimal, notes)


def _first_row(sample: _Sample, reading: Reading) -> int:
    """Return the position of the header, or of the first row of data, below any titles."""
    filled, numbers = sample.filled.sum(axis=1), sample.number[:PREAMBLE].sum(axis=1)
    typical = sorted(filled)[len(filled) * 3 // 4]
    full = [i for i in range(len(numbers)) if 2 * filled[i] > typical]
    if reading.header is not False:
        # A line of group names or of export details can be as full as the header below it.
        data = (i for i in full if 2 * numbers[i] >= filled[i] >= typical)
        above_data = next(data, len(numbers))
        if naming := [i for i in full if i <= above_data and _names_target(sample, i, reading)]:
            return max(naming, key=lambda i: filled[i])
    # A sparse row that starts with a number is data, not a title.
    width = usual_width(sample.widths)[0]
    sparse = [i for i, n in enumerate(numbers) if sample.widths[i] == width and n == filled[i]]
    return min(full + sparse, default=0)


def _names_target(sample: _Sample, record: int, reading: Reading) -> bool:
    renamed = reading.columns is not None and sample.number[record].any()
    named = (sample.folded[record] == reading.target) & ~sample.number[record]
    return bool(named.any()) and not renamed and reading.target not in ("first", "last")


def _is_header(sample: _Sample, top: int, label: str, reading: Reading) -> bool:
    if _names_target(sample, top, reading):
        return True
    fields = [field.lstrip() for field in sample.fields(top)]
    counting = [str(position) for position in range(len(fields))]
    if len(fields) > 2 and fields in (counting, ["", *counting[:-1]]):
        return True  # what pandas writes for a frame made from an array
    numeric = sample.numeric(top + 1)
    words, numbers = sample.word[top] & numeric, sample.number[top] & numeric
    if not (words.any() or numbers.any()):
        return reading.columns is None and not sample.number[top].any()
    if words.any() and numbers.any():
        raise DataError(
            f"Line {sample.lines[top]} of {label} mixes numbers with words such as "
            f"{quote(fields[words.argmax()])}, so it may be a header or a row. "
            "Say which with header=True or header=False."
        )
    return bool(words.any())


def _row_names(sample: _Sample, start: int) -> bool:
    """Recognise R's habit of writing row names with no field for them in the header."""
    width = usual_width(sample.widths[start:])[0]
    rows = start + np.flatnonzero(sample.widths[start:] == width)
    names = [name.strip() for name in sample.cells[rows, 0]]
    if len(set(names)) < len(names) or not sample.filled[rows, width - 1].any():
        return False
    if all(name.isdecimal() for name in names):
        return names == sorted(names, key=int)
    return not sample.number[rows, 0].any()
