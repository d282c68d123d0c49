"""Workbooks: one sheet, or one sheet per site."""

from pathlib import Path

import pandas as pd
from python_calamine import CalamineError

from fedbias._base.errors import DataError, nearest

from . import _files, _lookup
from ._layout import PREAMBLE
from ._options import Reading
from ._rows import to_table, wanted
from ._table import TEXT, Table
from ._words import clean, fold, quote, quoted, spell


def read_excel(path: Path, label: str, reading: Reading) -> list[Table]:
    """Read the sheets asked for, or else the only one that can be meant."""
    with (
        _files.opened(path, "Excel file", CalamineError) as stream,
        pd.ExcelFile(stream, engine="calamine") as book,
    ):
        titles = [clean(str(title)) for title in book.sheet_names]
        grids = {titles[j]: _grid(book, j, reading) for j in _asked(titles, label, reading)}
    if reading.sheets in ((), ("*",)):
        naming = [
            title
            for title, grid in grids.items()
            if reading.target in set(map(fold, grid[:PREAMBLE].to_numpy().flat))
        ]
        meant = naming or [title for title, grid in grids.items() if len(grid)] or titles[:1]
        if len(meant) > 1 and not reading.sheets:
            raise DataError(
                f"{label} has tables on the sheets {quoted(meant)}. "
                'Choose one with sheet=, or make each a client with sheet="*".'
            )
        grids = {title: grids[title] for title in meant}
    tables = []
    for title, grid in grids.items():
        name = f"{label}, sheet {quote(title)}" if len(titles) > 1 else label
        tables.append(table := to_table(grid, name, reading, delimiter=None))
        table.decimal = None  # true numbers say nothing about those that were typed as text
        if len(grids) > 1 or reading.sheets == ("*",):
            table.site = title
        elif len(titles) > 1 and not reading.sheets:
            table.notes.append(f"read the sheet {quote(title)}")
    return tables


def _asked(titles: list[str], label: str, reading: Reading) -> list[int]:
    if reading.sheets in ((), ("*",)):
        return list(range(len(titles)))
    names = list(map(str, _lookup.expand(titles, reading.sheets)))
    for name in names:
        if not _lookup.matches(titles, name):
            raise DataError(
                f"{label} has no sheet {quote(name)}{nearest(name, titles)}. "
                f"Its sheets are {quoted(titles)}."
            )
    return [_lookup.matches(titles, name)[0] for name in names]


def _grid(book: pd.ExcelFile, position: int, reading: Reading) -> pd.DataFrame:
    """Return a sheet's cells as texts, by row number, without the margin on their left."""

    def text(value: object) -> str:
        mark = reading.decimal if isinstance(value, float) else None
        return spell(value).replace(".", mark or ".")

    sheet = pd.read_excel(book, position, header=None, dtype=object, na_filter=False)
    grid = wanted(sheet.map(text).astype(TEXT).set_axis(sheet.index + 1), reading)
    margin = next((j for j in grid if grid[j].str.strip().ne("").any()), 0)
    return grid.loc[:, margin:]
