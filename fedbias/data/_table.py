"""One source as a DataFrame, with what is needed to interpret it and to point into it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fedbias._base.errors import DataError, SettingError

from ._options import Reading
from ._words import clean, plural

Codes = NDArray[np.intp]
Mask = NDArray[np.bool_]

TEXT = pd.StringDtype("pyarrow")


@dataclass
class Table:
    """A file, a sheet or a frame. The cells of a text file or a sheet are kept as written."""

    label: str  # what messages call it
    names: list[str]  # "" for a column with no name
    frame: pd.DataFrame
    unit: str | None = None  # what the index counts, "line" or "row"; None if it is the user's
    named: bool = True  # False if the names are x1, x2, ...
    target: str | None = None  # the column that the format itself makes the target
    site: str | None = None  # the client that all its rows belong to
    decimal: str | None = None  # the decimal mark, if the table shows it
    points: bool = True  # without that, whether 1.234 is safely read as a decimal
    labels: pd.Index | None = None  # pandas' labels of the rows, which a Series must agree with
    notes: list[str] = field(default_factory=list)

    @property
    def rows(self) -> int:
        """The number of rows."""
        return len(self.frame)

    def place(self, row: int) -> str:
        """Return a row's position as the user would look it up."""
        (index,) = self.frame.index[row : row + 1].tolist()
        where = f"{self.unit} {index}" if self.unit else f"the row with index {index!r}"
        return f"{where} of {self.label}" if self.unit or self.site else where


def column_names(found: Sequence[str] | int, label: str, reading: Reading) -> list[str]:
    """Return the user's `columns`, else the names `found`, else x1, x2, ... for a width."""
    width = found if isinstance(found, int) else len(found)
    if reading.columns is not None:
        if len(reading.columns) != width:
            raise SettingError(
                f"columns has {plural(len(reading.columns), 'name')}, "
                f"but {label} has {plural(width, 'column')}."
            )
        return list(map(clean, reading.columns))
    if isinstance(found, int):
        return [f"x{position + 1}" for position in range(width)]
    # pandas writes "Unnamed: 0" when a file with an unnamed index is loaded and saved again.
    return ["" if name.casefold().startswith("unnamed: ") else name for name in map(clean, found)]


def check_size(label: str, rows: int, columns: int, reading: Reading) -> None:
    """Refuse a table that is too large, before the time and memory are spent."""
    if rows * columns > reading.max_cells:
        raise DataError(
            f"{label} is too large: about {rows:,} rows by {columns:,} columns would take "
            f"{8e-9 * rows * columns:.2g} GB, and the limit is {reading.max_cells:,} cells. "
            "Use fewer rows or columns, or raise max_cells=."
        )
