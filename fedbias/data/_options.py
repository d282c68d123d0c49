"""The options of `read`, checked and in one form."""

import io
import numbers
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fedbias._base import validate
from fedbias._base.errors import SettingError, SettingTypeError

from ._words import fold, spell

FORMATS = ("csv", "tsv", "excel", "parquet", "stata", "spss", "sas", "libsvm")
MISSING = frozenset({"", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n"})
_DELIMITERS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}

Name = str | int


@dataclass(frozen=True)
class Reading:
    """How to turn a source into cells. None means that the source itself decides."""

    format: str | None
    delimiter: str | None
    decimal: str | None
    encoding: str | None
    header: bool | None
    columns: tuple[str, ...] | None
    sheets: tuple[str, ...]
    skip_lines: tuple[range, ...]
    missing: frozenset[str]  # folded
    not_missing: frozenset[str]  # folded
    match_case: bool
    max_cells: int
    target: str | None  # folded; it helps to find the header
    labels: tuple[Name, ...]  # columns whose cells are names, so that "1.10" shows no mark
    asked: tuple[Name, ...]  # every column that an option gives a part
    only_asked: bool  # whether no other column is used


@dataclass(frozen=True)
class Model:
    """Which columns play which part, and how the rows are shared out."""

    target: Name | None
    client: Name | None
    exposure: Name | None
    features: tuple[Name, ...] | None
    exclude: tuple[Name, ...]
    categorical: tuple[Name, ...]
    keep_blank: tuple[Name, ...]
    drop_empty_clients: bool
    outcome: str
    positive: tuple[str, ...]
    standardize: bool
    intercept: bool
    split: str | None
    clients: int | None
    concentration: float
    split_seed: int


def names(option: str, value: object) -> tuple[Name, ...]:
    """Return one column name, or several, as a tuple."""
    found: list[Name] = []
    for item in _several(value):
        if isinstance(item, bool) or not isinstance(item, str | numbers.Integral):
            raise SettingTypeError(f"{option} must name columns, but it holds {item!r}.")
        found.append(str(item) if isinstance(item, str) else int(item))
    return tuple(found)


def texts(option: str, value: object, *, commas: bool = True) -> tuple[str, ...]:
    """Return one value, or several, as texts. With `commas`, a lone "a,b" is two."""
    if isinstance(value, Mapping):
        raise SettingTypeError(f"{option} takes a value or a list, not a mapping.")
    items = _several(value)
    if commas and len(items) == 1 and isinstance(items[0], str):
        items = list(items[0].split(","))
    found = []
    for item in items:
        if getattr(item, "ndim", None) == 0:
            item = item.item()  # type: ignore[attr-defined]
        if not isinstance(item, str | int | float):
            raise SettingTypeError(f"{option} must hold texts or numbers, not {item!r}.")
        found.append(spell(item).strip())
    return tuple(found)


def markers(option: str, value: object) -> frozenset[str]:
    """Return spellings of a missing value, folded."""
    return frozenset(map(fold, texts(option, value)))


def line_spans(value: object) -> tuple[range, ...]:
    """Return line numbers such as 3 and "5-7" as ranges."""
    spans = []
    for item in texts("skip_lines", value):
        match = re.fullmatch(r"([1-9]\d*)(?:-(\d+))?", item)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else None
        if not span:
            raise SettingError(
                f'skip_lines takes line numbers from 1, or ranges such as "1-3", not {item!r}.'
            )
        spans.append(span)
    return tuple(spans)


def delimiter(value: object) -> str | None:
    """Return the one character that separates fields."""
    if value is None:
        return None
    mark = _DELIMITERS.get(value, value) if isinstance(value, str) else ""
    if len(mark) != 1 or mark in '"\r\n':
        raise SettingError(f'delimiter must be one character, "tab" or "space", not {value!r}.')
    return mark


def decimal(mark: object, thousands: object) -> str | None:
    """Return the decimal mark, which a thousands mark of "." or "," implies."""
    chosen = None if mark is None else validate.choice("decimal", mark, (".", ","))
    if thousands is None:
        return chosen
    grouping = validate.choice("thousands", thousands, (",", ".", " ", "'"))
    if grouping == chosen:
        raise SettingError(f"decimal and thousands cannot both be {chosen!r}.")
    return chosen or {",": ".", ".": ","}.get(grouping)


def encoding(value: object) -> str | None:
    """Return the name of a text encoding that Python knows."""
    if value is None:
        return None
    try:
        io.TextIOWrapper(io.BytesIO(), encoding=str(value))
    except LookupError:
        raise SettingError(
            f'encoding must be a name such as "utf-8" or "cp1252", not {value!r}.'
        ) from None
    return str(value)


def _several(value: object) -> list[object]:
    if value is None:
        return []
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    scalar = isinstance(value, str) or getattr(value, "ndim", None) == 0
    if isinstance(value, Iterable) and not scalar:
        return list(value)
    return [value]
