"""Finding columns by name or by position."""

import re
from collections.abc import Iterable, Sequence

from fedbias._base.errors import DataError, SettingError, nearest

from ._options import Name
from ._table import Table
from ._words import clean, fold, listing, quote, quoted


def matches(names: Sequence[str], name: Name) -> list[int]:
    """Return the positions that `name` can mean: exactly, else in any case, else as a position."""
    text = clean(str(name))
    if not text:
        return []
    if text in names:
        return [position for position, known in enumerate(names) if known == text]
    text = fold(text)
    if found := [position for position, known in enumerate(names) if fold(known) == text]:
        return found
    text = {"first": "1", "last": "-1"}.get(text, text)
    # A Python integer could count from 0 or from 1, so only a negative one is a position.
    if re.fullmatch(r"-?[1-9]\d{0,8}", text) and not (isinstance(name, int) and name > 0):
        number = int(text)
        if abs(number) <= len(names):
            return [number - 1 if number > 0 else len(names) + number]
    return []


def expand(names: Sequence[str], wanted: Iterable[Name]) -> list[Name]:
    """Spell out "a,b" and "2-5", unless a column has that very name."""
    found: list[Name] = []
    for name in wanted:
        if isinstance(name, int) or matches(names, name):
            found.append(name)
        elif "," in name:
            found += expand(names, [part for part in name.split(",") if part.strip()])
        elif (span := re.fullmatch(r"\s*(\d{1,5})-(\d{1,5})\s*", name)) and (
            int(span[1]) <= int(span[2])
        ):
            found += map(str, range(int(span[1]), int(span[2]) + 1))
        else:
            found.append(name)
    return found


def positions(names: Sequence[str], wanted: Iterable[Name]) -> set[int]:
    """Return every position that `wanted` can mean."""
    return {position for name in expand(names, wanted) for position in matches(names, name)}


def find(table: Table, name: Name, option: str) -> int:
    """Return the position of the one column that `name` means."""
    found = matches(table.names, name)
    if len(found) == 1:
        return found[0]
    if found:
        raise DataError(
            f"{table.label} has {len(found)} columns named {quote(str(name))}, at positions "
            f"{listing(str(position + 1) for position in found)}. "
            "Rename them in the table or with columns=."
        )
    if isinstance(name, int) and name >= 0:
        raise SettingError(
            f"{option}={name} could count from 0 or from 1. Give the column's name, or its "
            f'position as text, where "1" is the first and "last" the last.'
        )
    start = f"{table.label} has no column {quote(str(name))} for {option}"
    if not table.named:
        raise DataError(
            f"{start}: its columns have no names. Give a position from "
            f'"1" to "{len(table.names)}" or "last", or name them all with columns=.'
        )
    known = list(filter(None, table.names))
    message = f"{start}{nearest(str(name), known)}. Its columns are {quoted(known, 20)}."
    if option == "client" and table.site is not None:
        message += " Leave client out to make each file a client."
    if len(known) == 1:
        message += " If that is several columns, give delimiter=."
    raise DataError(message)
