"""What a table may hold, but is more often a mistake than not."""

import itertools
import re

import numpy as np

from fedbias._base.validate import Array

from ._numbers import parse
from ._options import Reading
from ._rows import TOTAL
from ._table import Codes, Mask
from ._words import fold, listing, plural, quote, quoted, spell

_IDENTIFIER = re.compile(r"(.*[ _.])?(id|index)|row([ _.]?(number|names?))?")
# Ties that whole-number measurements would have on average; there are none once in 150 times.
_TIES = 5
_NINES = re.compile(r"-9+[78]?(\.9+)?|9+[789](\.9+)?")
_CODES = 3  # looked for at each end, since surveys have "refused", "unknown" and "not asked"
_FAR = 4  # ranges or steps of the other values, beyond which a repeated value stands alone
_VARIED = 10  # different values; fewer may be a design, such as the doses 1, 10 and 100


def about_clients(names: list[str], owned: Mask) -> list[str]:
    """Doubt a client that looks like a total, and many rows with no client."""
    doubts = []
    if totals := [name for name in names if TOTAL.fullmatch(name.casefold())]:
        doubts.append(f"the rows of {quoted(totals)} look like totals but are used as a client")
    if (orphans := int((~owned).sum())) > len(owned) / 4:
        doubts.append(
            f"{orphans:,} of {len(owned):,} rows have no client and were dropped; if a site is "
            "written only on its first row, fill it down"
        )
    return doubts


def about_identifier(name: str, values: Array, owner: Codes) -> list[str]:
    """Doubt a feature that numbers the rows, of the table or of each client."""
    if (values != np.floor(values)).any() or not len(values):
        return []
    if len(np.unique(values)) == len(values):
        span = float(values.max()) - float(values.min()) + 1
        numbering = bool(_IDENTIFIER.fullmatch(fold(name))) or len(values) ** 2 >= 2 * _TIES * span
    else:
        sizes = np.bincount(owner)
        counted = np.arange(len(values)) - np.repeat(sizes.cumsum() - sizes, sizes)
        starts = set(np.unique(values[np.argsort(owner, kind="stable")] - counted).tolist())
        numbering = sizes.max() >= _VARIED and starts in ({0}, {1})
    doubt = (
        f"column {quote(name)} looks like an identifier or a row number but is used as a feature; "
        f"exclude={quote(name)} leaves it out, and naming it in features= confirms it"
    )
    return [doubt] * bool(numbering)


def about_codes(name: str, values: Array, reading: Reading) -> list[str]:
    """Doubt extreme values that stand apart as codes for "missing" do."""
    distinct, counts = np.unique(values, return_counts=True)
    found: list[int] = []
    for low, high in itertools.product(range(_CODES + 1), repeat=2):
        rest = distinct[low : max(len(distinct) - high, 0)]
        ends = [*range(low), *range(len(distinct) - high, len(distinct))]
        if len(rest) > 1 and len(ends) > len(found):
            found = ends if all(_is_code(distinct[i], counts[i], rest) for i in ends) else found
    real = parse(list(reading.not_missing), ".")
    found = [i for i in found if float(spell(distinct[i])) not in real]
    codes = [spell(distinct[i]) for i in found]
    option = ",".join(codes)
    doubt = (
        f"column {quote(name)} has {listing(codes)} in {plural(int(counts[found].sum()), 'row')}, "
        f"far from its other values, as a code for a missing value would be; missing={option!r} "
        f"drops those rows, and not_missing={option!r} confirms them"
    )
    return [doubt] * bool(found)


def _is_code(value: np.floating, count: int, rest: Array) -> bool:
    low, high, text = float(rest[0]), float(rest[-1]), spell(value)
    gap, span = max(low - float(value), float(value) - high), high - low
    if _NINES.fullmatch(text):
        # On its own, a -9 or a 99 can well be a measurement.
        if count == 1 and text.count("9") < 3:
            return False
        if gap > span:
            return True
    elif count == 1 or not value.is_integer():
        return False
    if value < 0 <= low:
        return gap > _FAR * span / (len(rest) - 1) and -float(value) > _FAR
    return gap > _FAR * span and len(rest) >= _VARIED
