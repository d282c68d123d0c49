"""Cleaning, comparing, ordering and quoting the text found in a table."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np

# Colour codes, control characters, zero-width spaces and byte-order marks inside joined files.
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f\u200b\u200e\u200f\ufeff]")
_DIGITS = re.compile(r"(\d{1,18})")


def clean(text: str) -> str:
    """Return `text` without invisible characters or stray spaces, its accents composed."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", text)).split())


def fold(text: str) -> str:
    """Return a key that is equal for texts that differ only in case, width or spaces."""
    return unicodedata.normalize("NFKC", clean(text)).casefold()


def bare(text: str) -> str:
    """Return a whole number without the zeros that a float column gives it: "2.0" is "2"."""
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", text)


def level_key(text: str) -> str:
    """Return a key that is equal for the spellings of one site or level."""
    folded = fold(bare(clean(text)))
    return folded.removesuffix(".") or folded


def natural(text: str) -> tuple[float, list[str | int], str]:
    """Return a sort key: numbers by value, then words, with "site 2" before "site 10"."""
    value = float(text) if re.fullmatch(r"-?\d+(\.\d+)?", text) else float("inf")
    parts = _DIGITS.split(text.casefold())
    return value, [int(part) if odd % 2 else part for odd, part in enumerate(parts)], text


def spell(value: object) -> str:
    """Write a cell's value as a label: 2.0 is "2"."""
    if isinstance(value, float | np.floating) and value.is_integer() and abs(float(value)) < 1e18:
        return str(int(value))
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def quote(text: str) -> str:
    """Quote a cell for a message, cut to a readable length."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listing(items: Iterable[str], limit: int = 8) -> str:
    """Join `items` as "a, b and c", counting those past `limit`."""
    shown = list(items)
    if len(shown) > limit:
        shown[limit:] = [f"{len(shown) - limit} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def quoted(items: Iterable[str], limit: int = 8) -> str:
    """Join `items` as `listing` does, each in quotes."""
    return listing(map(quote, items), limit)


def plural(count: int, noun: str) -> str:
    """Return "1 row" or "2 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def capital(text: str) -> str:
    """Return `text` as the start of a sentence."""
    return text[:1].upper() + text[1:]
