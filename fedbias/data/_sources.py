"""From whatever the user passed to a list of tables."""

import glob
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from fedbias._base.errors import DataError, SettingError, nearest

from . import _binary, _files, _frames
from ._delimited import read_delimited
from ._excel import read_excel
from ._options import FORMATS, Reading
from ._table import Table, check_size
from ._words import clean, natural, quote

_READERS = {
    **dict.fromkeys(("csv", "tsv"), read_delimited),
    **dict.fromkeys(("stata", "spss", "sas"), _binary.read_statistical),
    "excel": read_excel,
    "parquet": _binary.read_parquet,
}


def unpack(source: Any, target: Any) -> tuple[Any, Any]:
    """Return the table and the target, taking a tuple (X, y) apart."""
    if not (isinstance(source, tuple) and len(source) == 2) or _is_path(source[0]):
        return source, target
    if target is not None:
        raise SettingError("The tuple (X, y) holds the target already, so leave target out.")
    return source[0], source[1]


def load(source: Any, reading: Reading) -> list[Table]:
    """Return the tables of `source`; each has its `site` set if it stands for one."""
    tables = _tables(source, reading)
    if tables[0].unit is None:
        _refuse_idle(reading, [], "a table in memory")
    return tables


def _refuse_idle(reading: Reading, formats: Sequence[str], source: str) -> None:
    """Refuse an option that no source among these `formats` can use."""
    text = {"csv", "tsv"}
    for option, value, users, kind in (
        ("format", reading.format, {*FORMATS}, "files"),
        ("delimiter", reading.delimiter, text, "text files"),
        ("encoding", reading.encoding, {*text, "stata", "spss", "sas"}, "text files"),
        ("header", reading.header is not None, {*text, "excel"}, "text and Excel files"),
        ("skip_lines", reading.skip_lines, {*text, "excel"}, "text and Excel files"),
        ("sheet", reading.sheets, {"excel"}, "Excel files"),
    ):
        if value and users.isdisjoint(formats):
            raise SettingError(f"{option}= applies to {kind}, and {source} is not one.")


def _tables(source: Any, reading: Reading) -> list[Table]:
    if isinstance(source, pd.DataFrame):
        return [_frames.from_frame(source, reading)]
    if isinstance(source, Mapping):
        if source and all(map(_is_path, source.values())):
            paths = [_existing(path) for path in source.values()]
            return _read_files(paths, [clean(str(site)) for site in source], reading)
        if source and all(isinstance(frame, pd.DataFrame) for frame in source.values()):
            return [_site_frame(clean(str(site)), source[site], reading) for site in source]
        return [_frames.from_mapping(source, reading)]
    if hasattr(source, "__next__") and not hasattr(source, "read"):  # such as Path.glob
        source = sorted(source, key=lambda item: natural(str(item)))
    items = [source] if _is_path(source) else source
    if isinstance(items, list | tuple) and all(map(_is_path, items)):
        paths = [path for item in items for path in _expand(item)]
        if not paths:
            raise DataError("The list of files is empty.")
        # A command line passes one file as a list of one; that is no site of its own.
        one_table = len(items) == 1 and paths == [Path(items[0]).expanduser()]
        return _read_files(paths, None if one_table else site_names(paths), reading)
    if hasattr(source, "to_pandas"):  # Arrow and Polars
        return [_frames.from_frame(source.to_pandas(), reading)]
    return [_frames.from_array(source, reading)]


def site_names(paths: Sequence[Path]) -> list[str]:
    """Name each file by the parts of its name that the others do not share.

    >>> site_names([Path("processed.va.data"), Path("processed.cleveland.data")])
    ['va', 'cleveland']
    """
    plain = [p.with_suffix("") if p.suffix.lower() in _files.COMPRESSED else p for p in paths]
    stems = [path if path.suffix[1:].isdigit() else path.with_suffix("") for path in plain]
    for parts, joint in (
        ([path.name.split(".") for path in stems], "."),
        ([list(path.absolute().parts) for path in stems], "/"),
        ([list(path.absolute().parts) for path in paths], "/"),
    ):
        for end in (0, -1):
            while min(map(len, parts)) > 1 < len(parts) and len({p[end] for p in parts}) == 1:
                for part in parts:
                    del part[end]
        names = [clean(joint.join(part)) for part in parts]
        if len(set(names)) == len(names):
            break
    return names


def _site_frame(site: str, frame: pd.DataFrame, reading: Reading) -> Table:
    return replace(_frames.from_frame(frame, reading, f"the table of {quote(site)}"), site=site)


def _is_path(value: object) -> bool:
    return isinstance(value, str | os.PathLike)


def _expand(item: str | os.PathLike[str]) -> list[Path]:
    text = os.fspath(item)
    if "://" in text or not re.search(r"[*?\[]", text) or Path(text).expanduser().exists():
        return [_existing(item)]
    # Path.glob takes no absolute pattern.
    found = glob.glob(str(Path(text).expanduser()), recursive=True)  # noqa: PTH207
    # Excel keeps a lock file "~$name" beside a workbook that is open.
    paths = [Path(name) for name in sorted(found, key=natural)]
    paths = [path for path in paths if path.is_file() and not path.name.startswith("~$")]
    if not paths:
        raise DataError(f"No file matches {text!r}.")
    return paths


def _existing(item: str | os.PathLike[str]) -> Path:
    text = os.fspath(item)
    if re.match(r"\w{2,}://", text):
        raise DataError(f"Only local files can be read: download {quote(text)} first.")
    path = Path(text).expanduser()
    try:
        if path.is_file():
            return path
        if path.is_dir():
            raise DataError(
                f"{text!r} is a folder. For one file per site, give a pattern such as "
                f"{str(path / '*.csv')!r}."
            )
        if path.exists():
            raise DataError(f"{text!r} is a pipe or a device. Save the table as a file first.")
        beside = [other.name for other in path.parent.iterdir()] if path.parent.is_dir() else []
    except OSError as error:
        raise DataError(f"Cannot read {quote(text)}: {error.strerror}.") from error
    raise DataError(f"There is no file {text!r}{nearest(path.name, beside)}.")


def _read_files(paths: list[Path], sites: list[str] | None, reading: Reading) -> list[Table]:
    resolved = [path.resolve() for path in paths]
    if len(set(resolved)) < len(paths):
        twice = next(path for path in resolved if resolved.count(path) > 1)
        raise DataError(f"{twice.name} is given twice, so its rows would count twice.")
    distinct = len({path.name for path in paths}) == len(paths)
    labels = [path.name if distinct else str(path) for path in paths]
    formats = [reading.format or _files.find_format(path) for path in paths]
    _refuse_idle(reading, formats, labels[0])
    if "libsvm" in formats:
        groups = [[table] for table in _binary.read_libsvm(paths, labels, reading)]
    else:
        groups, rows = [], 0
        for path, label, kind in zip(paths, labels, formats, strict=True):
            groups.append(_READERS[kind](path, label, reading))
            rows += sum(table.rows for table in groups[-1])
            if kind != "parquet":
                check_size("The data", rows, len(groups[0][0].names), reading)
    for site, group in zip(sites or (), groups, strict=False):
        for table in group:
            table.site = site if table.site is None else f"{site}/{table.site}"
    return [table for group in groups for table in group]
