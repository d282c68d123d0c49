"""CSV, TSV and other delimited text."""

import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import chardet
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from fedbias._base.errors import DataError

from . import _files
from ._layout import PREAMBLE, SAMPLE, usual_width, widths_of
from ._options import Reading
from ._rows import to_table, wanted
from ._table import TEXT, Table, check_size
from ._words import fold

# In a tie the comma loses, because it is also a decimal mark.
_DELIMITERS = "\t;|,"
_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32")
# Among more of them, a few accents in a table of digits fit too many to tell.
_CODE_PAGES = ("cp1252", "cp1251", "gb18030", "cp932", "cp949")
_BLOCK = 1 << 22  # bytes read at a time, and so the most that one row may have
_GLANCE = 1 << 16  # characters that show whether a file is text
_CONTROLS = 0.01  # the share of control characters that no text exceeds
_NEAR_MISS = 1.5  # an estimated size within this factor of the limit is left to the exact count


def read_delimited(path: Path, label: str, reading: Reading) -> list[Table]:
    """Read a text file, working out whatever `reading` leaves open."""
    text, encoding = _decode(_load(path, label, reading), label, reading)
    # Fixed-width exports pad with NULs.
    text = text.removeprefix("\ufeff").replace("\0", "")
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if declared := re.match(r'(?i)"?sep=(.)"?[ \t]*(?=\n)', text):
        reading = replace(reading, delimiter=reading.delimiter or declared[1])
        text = text[declared.end() :]
    start = "\n".join(text[: _BLOCK // 2].split("\n", SAMPLE)[:SAMPLE])
    delimiter, width = _find_delimiter(start, label, reading)
    data = _encode(text, delimiter)
    del text
    grid = _split(data, delimiter, width, label, reading)
    del data
    table = to_table(wanted(grid, reading), label, reading, delimiter)
    if reading.encoding is None and encoding not in _UNICODE:
        table.notes.append(f"not UTF-8, so read as {encoding}; encoding= overrides that")
    return [table]


def _load(path: Path, label: str, reading: Reading) -> bytes:
    """Return the file's bytes, unless the first of them show that it is too large."""
    with _files.opened(path, "file") as stream:
        blocks = [start := stream.read(_BLOCK)]
        lines = start.count(b"\n") + 1
        width = 1 + max(map(start.count, _DELIMITERS.encode())) // lines
        while blocks[-1]:
            rows = int(lines * max(path.stat().st_size / len(start), len(blocks)))
            if rows * width > _NEAR_MISS * reading.max_cells:
                check_size(label, rows, width, reading)
            blocks.append(stream.read(_BLOCK))
    return b"".join(blocks)


def _decode(data: bytes, label: str, reading: Reading) -> tuple[str, str]:
    encoding = reading.encoding or chardet.detect(
        data,
        max_bytes=len(data) + 1,
        include_encodings=_UNICODE + _CODE_PAGES,
        compat_names=False,
    ).get("encoding")
    other = (
        "not a CSV, TSV, Excel, Parquet, Stata, SPSS, SAS or LIBSVM file. Save it as one of these, "
        "or load it yourself and pass the DataFrame."
    )
    try:
        text = data.decode(encoding := encoding or "utf-8")
    except UnicodeError as error:
        raise DataError(
            f'{label} is not {encoding} text. Name its encoding, such as encoding="cp1252" or '
            f'"utf-16-le". Or else it is {other}'
        ) from error
    start = text[:_GLANCE]
    if len(re.findall(r"[\x01-\x08\x0e-\x19]", start)) > _CONTROLS * len(start):
        raise DataError(f"{label} is {other}")
    return text, encoding


def _find_delimiter(start: str, label: str, reading: Reading) -> tuple[str, int]:
    """Return the delimiter that shows the target's name, or else gives the most regular table."""

    def trial(delimiter: str) -> tuple[bool, int, int]:
        if delimiter not in start:
            return False, 0, 1
        sample = wanted(_records(_encode(start, delimiter), delimiter, 1, label, reading), reading)
        width, regular = usual_width(widths := widths_of(sample))
        cells = sample.to_numpy(object, na_value="")[widths >= max(width - 1, 2)][:PREAMBLE]
        wordy = any(map(str.isalpha, reading.target or ""))
        return wordy and reading.target in set(map(fold, cells.flat)), regular, width

    trials = {delimiter: trial(delimiter) for delimiter in reading.delimiter or _DELIMITERS}
    best = max(trials, key=lambda delimiter: trials[delimiter][:2])
    named, regular, width = trials[best]
    if not (named or reading.delimiter) and (spaces := trial(" "))[1] > 2 * regular:
        return " ", spaces[2]
    return best, width


def _encode(text: str, delimiter: str) -> bytes:
    """Return the text in the form that pyarrow splits: no padding, and a delimiter of one byte."""
    if delimiter == " ":
        text = re.sub(" +", " ", text.replace("\t", " ")).replace("\n ", "\n").replace(" \n", "\n")
    elif ' "' in text:
        for mark in (delimiter, "\n"):
            text = re.sub(re.escape(mark) + ' +"', lambda found: found[0][0] + '"', text)
    return text.strip(" ").replace(delimiter, _one_byte(delimiter)).encode()


def _one_byte(delimiter: str) -> str:
    return delimiter if delimiter.isascii() else "\x1f"


def _records(data: bytes, delimiter: str, width: int, label: str, reading: Reading) -> pd.DataFrame:
    """Return each record's fields, by its number from 1; those that it lacks are null."""
    ragged: defaultdict[int, dict[int, str]] = defaultdict(dict)

    def set_aside(row: csv.InvalidRow) -> str:
        ragged[row.actual_columns][row.number] = row.text
        return "skip"

    schema, batches = pa.schema((str(j), pa.large_string()) for j in range(width)), []
    try:
        # Only a reader with one thread numbers the ragged rows.
        for batch in csv.open_csv(
            pa.BufferReader(data or b"\n"),
            csv.ReadOptions(column_names=schema.names, block_size=_BLOCK, use_threads=False),
            csv.ParseOptions(
                delimiter=_one_byte(delimiter),
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            csv.ConvertOptions(column_types=schema),
        ):
            batches.append(batch)
    except pa.ArrowInvalid as error:  # a record is longer than a block
        line = 1 + sum(map(len, batches)) + sum(map(len, ragged.values()))
        raise _open_quote(line, label) from error
    grid = pa.Table.from_batches(batches, schema).to_pandas(types_mapper=lambda _: TEXT)
    odd = [number for rows in ragged.values() for number in rows]
    grid.index = pd.RangeIndex(1, len(grid) + len(odd) + 1).difference(odd)
    check_size(label, len(grid) + len(odd), max([width, *ragged]), reading)
    parts = [
        _records("\n".join(rows.values()).encode(), delimiter, fields, label, reading).set_axis(
            list(rows)
        )
        for fields, rows in ragged.items()
    ]
    return pd.concat([grid, *parts]).sort_index() if parts else grid


def _split(data: bytes, delimiter: str, width: int, label: str, reading: Reading) -> pd.DataFrame:
    """Return each record's fields, by the line that it starts on."""
    grid = _records(data, delimiter, width, label, reading)
    if b'"' not in data or len(grid) > data.count(b"\n") - data.endswith(b"\n"):
        return grid
    breaks, swallowed = np.zeros(len(grid), int), np.zeros(len(grid), bool)
    fields = np.maximum(widths_of(grid) - 1, 1)
    for _, cells in grid.items():
        breaks += (inside := cells.str.count("\n").to_numpy(int, na_value=0))
        # A quote left open takes in whole rows, delimiters and all, without any error.
        marks = cells.str.count(re.escape(_one_byte(delimiter))).to_numpy(int, na_value=0)
        swallowed |= (inside > 0) & (marks >= fields)
    grid.index += np.cumsum(breaks) - breaks
    if swallowed.any():
        raise _open_quote(grid.index[swallowed.argmax()], label)
    return grid


def _open_quote(line: int, label: str) -> DataError:
    return DataError(
        f"Line {line} of {label} opens a quote that takes in the rows below it. "
        "Close the quote or remove it."
    )
