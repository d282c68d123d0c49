"""Which lines of a file or a sheet are rows: not blank lines, remarks, headers or totals."""

import re

import numpy as np
import pandas as pd

from fedbias._base.errors import DataError

from ._layout import SAMPLE, Layout, find_layout, widths_of
from ._numbers import is_number, parse
from ._options import Reading
from ._table import Table, check_size
from ._words import clean, fold, listing, plural, quote

TOTAL = re.compile(
    r"((grand|sub)[ -]?)?(totals?|totale|totaal|sum|summe|suma|gesamt|mean|average)\W*"
    r"|.* totals?|total .*"
)
_FOOTER = 20  # the most lines that are looked at below the rows
_ROUNDED = 1e-3  # how far, relatively, a printed total may be from the sum


def wanted(grid: pd.DataFrame, reading: Reading) -> pd.DataFrame:
    """Leave out blank lines, and those that the user asked to skip."""
    unwanted = _blank(grid)
    for span in reading.skip_lines:
        unwanted |= (grid.index >= span.start) & (grid.index < span.stop)
    return grid[~unwanted]


def to_table(grid: pd.DataFrame, label: str, reading: Reading, delimiter: str | None) -> Table:
    """Return the table in a grid of texts, indexed by line. A sheet has no delimiter."""
    layout = find_layout(grid[:SAMPLE], label, reading, delimiter)
    unit = "row" if delimiter is None else "line"
    table = Table(label, layout.names, grid[layout.start :], unit, notes=layout.notes)
    check_size(label, table.rows, len(layout.names), reading)
    _drop_interruptions(table, layout)
    _drop_footer(table)
    table.labels = pd.RangeIndex(table.rows)
    table.named = bool(layout.header) or reading.columns is not None
    # Semicolons and tabs are what spreadsheets write where the comma is the decimal mark.
    table.decimal, table.points = layout.decimal, delimiter not in (";", "\t")
    return table


def _blank(grid: pd.DataFrame) -> np.ndarray:
    blank = np.ones(len(grid), bool)
    for _, cells in grid.items():
        if blank.any():
            blank[blank] = cells[blank].str.strip().eq("").to_numpy(bool, na_value=True)
    return blank


def _drop_interruptions(table: Table, layout: Layout) -> None:
    """Drop repeated headers and remarks, and refuse a ragged row."""
    grid, width = table.frame, len(table.names)
    widths, repeats = widths_of(grid), np.zeros(len(grid), bool)
    if header := [fold(field) for field in layout.header]:
        # Folding every row would be slow; a repeated header has the same last name to begin with.
        last = max((j for j, name in enumerate(header) if name), default=0)
        ends = grid.iloc[:, last].str.strip().str.lower() == layout.header[last].strip().lower()
        for row in np.flatnonzero(ends.to_numpy(bool, na_value=False)).tolist():
            fields = list(map(fold, grid.iloc[row].dropna()))
            repeats[row] = sum(map(str.__eq__, fields, header)) * 2 > len(header)
            if repeats[row] and fields[: last + 1] != header[: last + 1]:
                raise DataError(
                    f"{_where(table, row)} starts a second table with other columns. "
                    "Save each table as its own file, and give the list of files."
                )
    remarks = (widths == 1) & (width > 1) & ~repeats
    rows = ~(repeats | remarks)
    if not rows.any():
        raise DataError(f"{table.label} has a header but no rows.")
    ragged = rows & ((widths < width) | (widths > layout.padded) | ~_blank(grid.iloc[:, width:]))
    # A line of one field is a footnote, unless a row follows it.
    lone = remarks & ~grid.iloc[:, 0].str.startswith("#").to_numpy(bool)
    ragged |= lone & (np.arange(len(grid)) < np.flatnonzero(rows)[-1])
    if ragged[row := int(ragged.argmax())]:
        cause = "A value that holds the delimiter needs quotes. " if widths[row] > width else ""
        raise DataError(
            f"{_where(table, row)} has {plural(widths[row], 'field')} where the table has {width}: "
            f"{quote(' | '.join(grid.iloc[row].dropna()))}. {cause}"
            f"Correct it, leave it out with skip_lines={grid.index[row]}, or check delimiter=."
        )
    for what, found in (("the repeated header", repeats), ("a remark", remarks)):
        if found.any():
            lines = listing(map(str, grid.index[found]), 4)
            table.notes.append(f"skipped {what} on {table.unit} {lines}")
    table.frame = grid.iloc[:, :width][rows]


def _drop_footer(table: Table) -> None:
    """Drop the totals and the footnotes below the rows."""
    notes: list[str] = []
    while table.rows > 2 and len(notes) < _FOOTER:
        grid, where = table.frame, f"{table.unit} {table.frame.index[-1]}"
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
                    f"{_where(table, table.rows - 1)} starts with {quote(caption)}, so it seems "
                    f"to summarise the rows above. Leave it out with skip_lines={grid.index[-1]}, "
                    "or move it up if it is a real row."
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


def _where(table: Table, row: int) -> str:
    place = table.place(row)
    return place[0].upper() + place[1:]
