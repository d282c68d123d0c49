"""Numbers as people write them: decimal commas, grouped thousands, other minus signs."""

import contextlib
import unicodedata
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedbias._base.validate import Array

from ._table import Mask
from ._words import clean

OTHER_MARK = {".": ",", ",": "."}
_TO_ASCII = str.maketrans(dict(zip("−–－＋．，’ｅＥ", "---+.,'eE", strict=True)) | {"∞": "inf"})


def parse(texts: Any, decimal: str) -> Array:
    """Return the number that each text spells with this decimal mark, or NaN.

    >>> parse(["1.234,5", "−２", "1.23"], ",").tolist()
    [1234.5, -2.0, nan]
    """
    cells = pa.array(texts, pa.large_string())
    if decimal == ".":
        with contextlib.suppress(pa.ArrowInvalid):  # most columns need nothing else
            return np.array(pc.cast(cells, pa.float64()))
    if not pc.all(pc.ascii_is_printable(cells), min_count=0).as_py():
        distinct = pc.unique(cells)
        narrowed = pa.array(map(_narrow, distinct.to_pylist()), pa.large_string())
        cells = narrowed.take(pc.index_in(cells, distinct))
    cells, mark = pc.ascii_trim_whitespace(cells), OTHER_MARK[decimal]
    # The second form is the Indian one: 12,34,567.
    grouped = rf"[1-9]\d{{0,2}}([{mark} ']\d{{3}})+|[1-9]\d?([{mark}]\d\d)+[{mark}]\d{{3}}"
    digits = rf"({grouped}|\d+)([{decimal}]\d*)?|[{decimal}]\d+"
    written = pc.match_substring_regex(cells, rf"(?i)^[+-]?(({digits})(e[+-]?\d+)?|inf(inity)?)$")
    cells = pc.if_else(written, cells, None)
    if decimal == ",":
        cells = pc.replace_substring(pc.replace_substring(cells, ".", ""), ",", ".")
    with contextlib.suppress(pa.ArrowInvalid):  # thousands marks are rare, and slow to look for
        return np.array(pc.cast(cells, pa.float64()))
    return np.array(pc.cast(pc.replace_substring_regex(cells, "[, ']", ""), pa.float64()))


def is_number(texts: Any) -> Mask:
    """Say which texts are numbers with either decimal mark."""
    return ~(np.isnan(parse(texts, ".")) & np.isnan(parse(texts, ",")))


def may_hold(texts: Any, mark: str) -> bool:
    """Say whether some text has `mark`, or a character that may be its full-width form."""
    rests = pc.unique(pc.ascii_trim(pa.array(texts), "0123456789+-eE" + OTHER_MARK[mark]))
    return bool(pc.any(pc.match_substring_regex(rests, f"[{mark}，．]")).as_py())


def marks_shown(point: Array, comma: Array) -> dict[str, Mask]:
    """Return the marks that the two readings prove, and where: "1,5" does, "1,500" does not."""
    only = {".": np.isnan(comma) & ~np.isnan(point), ",": np.isnan(point) & ~np.isnan(comma)}
    return {mark: where for mark, where in only.items() if where.any()}


def _narrow(text: str) -> str:
    # Compatibility folding would do too much: it turns 10² into 102.
    return "".join(str(unicodedata.decimal(c, c)) for c in clean(text)).translate(_TO_ASCII)
