"""Finding the table among the lines of a file or a sheet: below titles, above totals."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from fedbias._base.errors import DataError

from ._numbers import is_number, marks_shown, parse
from ._options import MISSING, Options
from ._table import Codes, Mask, Table, check_size, column_names, positions
from ._words import capital, clean, fold, listing, plural, quote

SAMPLE = 200  # records that decide the layout
PREAMBLE = 50  # records in which the header is looked for
TOTAL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|suma|gesamt|mean|average)\W*"
    r"|.* totals?|total .*"
)
_FOOTER = 20  # the most lines that are looked at below the rows
_ROUNDED = 1e-3  # how far, relatively, a printed total may be from the sum


def to_table(grid: pd.DataFrame, label: str, options: Options, delimiter: str | None) -> Table:
    """Return the table in a grid of texts, indexed by line. A sheet has no delimiter."""
    if grid.empty:
        raise DataError(f"{label} is empty.")
    sample = _Sample(grid[:SAMPLE], options)
    top = sample.first_row()
    has_header = sample.is_header(top, label) if options.header is None else options.header
    start = top + has_header
    if start == len(grid):
        raise DataError(f"{label} has a header but no rows.")

    usual = usual_width(sample.widths[start:])[0]
    first = sample.fields(top if has_header else top + int((sample.widths[top:] >= usual).argmax()))
    # Between commas, one field too many is more likely a decimal comma than a row name.
    if has_header and len(first) == usual - 1 and delimiter != "," and sample.row_names(start):
        first.insert(0, "")
    padded = max(usual, len(first))  # the most fields of a row, with its empty ones at the end
    used = [bool(field.strip()) or sample.filled[start:, j].any() for j, field in enumerate(first)]
    width = 1 + int(np.flatnonzero(used).max(initial=0))
    if not has_header and options.columns is not None and width < len(options.columns) <= padded:
        width = len(options.columns)
    elif not has_header and len(first) > width + 1:
        width = len(first)  # more than a trailing separator: columns that start out empty
    names = column_names(first[:width] if has_header else width, label, options)
    check_size(label, len(grid) - start, width, options)

    table = Table(label, names, grid[start:], "row" if delimiter is None else "line")
    table.named = has_header or options.columns is not None
    if top:  # a title can name a patient, so a note never quotes it
        table.notes.append(f"skipped {_lines(table, grid.index[:top])}, above the table")
    if not table.named:
        table.notes.append(f"no header, so the columns are x1 to x{width}")
    if delimiter is not None:  # a sheet's true numbers say nothing of those typed as text
        table.decimal = sample.decimal(start, names)
    if table.decimal == "," and options.decimal is None:
        table.notes.append("read commas as decimal marks")
    # Semicolons and tabs are what spreadsheets write where the comma is the decimal mark.
    table.points = delimiter not in (";", "\t")
    _drop_interruptions(table, sample.fields(top) if has_header else [], padded)
    _drop_footer(table)
    table.index = pd.RangeIndex(table.rows)
    return table


def wanted(grid: pd.DataFrame, options: Options) -> pd.DataFrame:
    """Leave out blank lines, and those that the user asked to skip."""
    unwanted = _blank(grid)
    for span in options.skip_lines:
        unwanted |= (grid.index >= span.start) & (grid.index < span.stop)
    return grid[~unwanted]


def widths_of(grid: pd.DataFrame) -> Codes:
    """Return each record's number of fields."""
    return np.asarray(grid.notna().to_numpy().sum(axis=1), np.intp)


def usual_width(widths: Codes) -> tuple[int, int]:
    """Return the commonest number of fields above one, and how many records have it."""
    counts = Counter(widths[widths > 1].tolist())
    return max(counts.items(), key=lambda item: (item[1], item[0]), default=(1, 0))


class _Sample:
    """The first records. The arrays have a row for each, and a column for each field."""

    def __init__(self, grid: pd.DataFrame, options: Options) -> None:
        self.options, self.lines, self.widths = options, grid.index, widths_of(grid)
        self.cells = grid.to_numpy(object, na_value="")
        self.folded = np.frompyfunc(fold, 1, 1)(self.cells)
        self.filled = self.folded != ""
        self.number = is_number(self.cells.ravel()).reshape(grid.shape)
        missing = [*MISSING, *(value for _, value in options.missing)]
        self.word = ~self.number & ~np.isin(self.folded, missing)
        # The records that name the target; with `columns`, one that has a number is a row.
        self.naming = ((self.folded == options.target_name) & ~self.number).any(axis=1)
        self.naming &= options.target_name not in ("first", "last")
        self.naming &= options.columns is None or ~self.number.any(axis=1)

    def fields(self, record: int) -> list[str]:
        return list(self.cells[record, : self.widths[record]])

    def numeric(self, start: int) -> Mask:
        """Say which columns hold no fewer different numbers than words, from `start` on."""
        columns = zip(self.cells[start:].T, self.number[start:].T, self.word[start:].T, strict=True)
        return np.array([len(set(c[n])) >= max(len(set(c[w])), 1) for c, n, w in columns])

    def decimal(self, start: int, names: list[str]) -> str | None:
        """Return the decimal mark that the rows show. A site or a level "1.10" shows none."""
        numeric, options = self.numeric(start)[: len(names)], self.options
        numeric[list(positions(names, [options.roles.get("client", ""), *options.categorical]))] = 0
        texts = self.cells[start:, : len(names)][:, numeric].ravel()
        shown = marks_shown(parse(texts, "."), parse(texts, ","))
        return next(iter(shown)) if len(shown) == 1 else None

    def first_row(self) -> int:
        """Return the position of the header, or of the first row of data, below any titles."""
        filled, numbers = self.filled.sum(axis=1), self.number[:PREAMBLE].sum(axis=1)
        typical = sorted(filled)[len(filled) * 3 // 4]
        full = [i for i in range(len(numbers)) if 2 * filled[i] > typical]
        if self.options.header is not False:
            # A line of group names or of export details can be as full as the header below it.
            data = (i for i in full if 2 * numbers[i] >= filled[i] >= typical)
            above_data = next(data, len(numbers))
            if naming := [i for i in full if i <= above_data and self.naming[i]]:
                return max(naming, key=lambda i: filled[i])
        # A sparse row that starts with a number is data, not a title.
        width = usual_width(self.widths)[0]
        sparse = [i for i, n in enumerate(numbers) if self.widths[i] == width and n == filled[i]]
        return min(full + sparse, default=0)

    def is_header(self, top: int, label: str) -> bool:
        if self.naming[top]:
            return True
        fields = [field.lstrip() for field in self.fields(top)]
        counting = [str(position) for position in range(len(fields))]
        if len(fields) > 2 and fields in (counting, ["", *counting[:-1]]):
            return True  # what pandas writes for a frame made from an array
        numeric = self.numeric(top + 1)
        words, numbers = self.word[top] & numeric, self.number[top] & numeric
        if not (words.any() or numbers.any()):
            return self.options.columns is None and not self.number[top].any()
        if words.any() and numbers.any():
            raise DataError(
                f"Line {self.lines[top]} of {label} mixes numbers with words such as "
                f"{quote(fields[words.argmax()])}, so it may be a header or a row. "
                "Say which with header=True or header=False."
            )
        return bool(words.any())

    def row_names(self, start: int) -> bool:
        """Recognise R's habit of writing row names with no field for them in the header."""
        width = usual_width(self.widths[start:])[0]
        rows = start + np.flatnonzero(self.widths[start:] == width)
        names = [name.strip() for name in self.cells[rows, 0]]
        if len(set(names)) < len(names) or not self.filled[rows, width - 1].any():
            return False
        if all(name.isdecimal() for name in names):
            return names == sorted(names, key=int)
        return not self.number[rows, 0].any()


def _blank(grid: pd.DataFrame) -> np.ndarray:
    blank = np.ones(len(grid), bool)
    for _, cells in grid.items():
        if blank.any():
            blank[blank] = cells[blank].str.strip().eq("").to_numpy(bool, na_value=True)
    return blank


def _drop_interruptions(table: Table, written: list[str], padded: int) -> None:
    """Drop remarks and repeats of the header that is `written`, and refuse a ragged row."""
    grid, width = table.frame, len(table.names)
    widths, repeats = widths_of(grid), np.zeros(len(grid), bool)
    if header := [fold(field) for field in written]:
        # Folding every row would be slow; a repeated header has the same last name to begin with.
        last = max((j for j, name in enumerate(header) if name), default=0)
        ends = grid.iloc[:, last].str.strip().str.lower() == written[last].strip().lower()
        for row in np.flatnonzero(ends.to_numpy(bool, na_value=False)).tolist():
            fields = list(map(fold, grid.iloc[row].dropna()))
            repeats[row] = sum(map(str.__eq__, fields, header)) * 2 > len(header)
            if repeats[row] and fields[: last + 1] != header[: last + 1]:
                raise DataError(
                    f"{capital(table.place(row))} starts a second table with other columns. "
                    "Save each table as its own file, and give the list of files."
                )
    remarks = (widths == 1) & (width > 1) & ~repeats
    rows = ~(repeats | remarks)
    if not rows.any():
        raise DataError(f"{table.label} has a header but no rows.")
    ragged = rows & ((widths < width) | (widths > padded) | ~_blank(grid.iloc[:, width:]))
    # A line of one field is a footnote, unless a row follows it.
    lone = remarks & ~grid.iloc[:, 0].str.startswith("#").to_numpy(bool)
    ragged |= lone & (np.arange(len(grid)) < np.flatnonzero(rows)[-1])
    if ragged[row := int(ragged.argmax())]:
        cause = "A value that holds the delimiter needs quotes. " if widths[row] > width else ""
        raise DataError(
            f"{capital(table.place(row))} has {plural(widths[row], 'field')} where the table has "
            f"{width}: {quote(' | '.join(grid.iloc[row].dropna()))}. {cause}"
            f"Correct it, leave it out with skip_lines={grid.index[row]}, or check delimiter=."
        )
    for what, found in (("the repeated header", repeats), ("a remark", remarks)):
        if found.any():
            table.notes.append(f"skipped {what} on {_lines(table, grid.index[found])}")
    table.frame = grid.iloc[:, :width][rows].set_axis(range(width), axis=1)


def _drop_footer(table: Table) -> None:
    """Drop the totals and the footnotes below the rows."""
    notes: list[str] = []
    while table.rows > 2 and len(notes) < _FOOTER:
        grid, where = table.frame, _lines(table, table.frame.index[-1:])
        filled = (last := grid.iloc[-1].map(clean))[last != ""]
        words = list(filled.index[~is_number(filled.tolist())])
        unique = words and grid[words[0]].eq(grid[words[0]].iloc[-1]).sum() == 1
        caption = filled[words[0]] if unique else ""
        sums = (_sums(grid[column]) for column in filled.index.drop(words))
        if len(filled) == 1 < len(table.names) - 1 and (":" in caption or caption.count(" ") > 1):
            notes.append(f"skipped a remark on {where}")
        elif TOTAL.fullmatch(fold(caption)):
            if not any(sums):
                if words[0] != filled.index[0]:
                    break
                raise DataError(
                    f"{capital(table.place(table.rows - 1))} starts with {quote(caption)}, so it "
                    "seems to summarise the rows above. Leave it out with "
                    f"skip_lines={grid.index[-1]}, or move it up if it is a real row."
                )
            notes.append(f"skipped the totals on {where}")
        elif table.rows > 8 and len(words) == bool(caption) < len(filled) - 1 and all(sums):
            notes.append(f"skipped the totals on {where}")
        else:
            break
        table.frame = grid[:-1]
    table.notes += notes[::-1]


def _sums(cells: pd.Series) -> bool:
    """Say whether the last cell is the sum of those above it."""
    for mark in ".,":
        values = parse(cells, mark)
        with np.errstate(all="ignore"):
            total = np.nansum(values[:-1])
            if np.count_nonzero(values[:-1]) > 1 and abs(values[-1] / total - 1) < _ROUNDED:
                return True
    return False


def _lines(table: Table, numbers: pd.Index) -> str:
    return f"{table.unit}{'s' * (len(numbers) > 1)} {listing(map(str, numbers), 4)}"
