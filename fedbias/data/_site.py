"""One site's table, which need not hold all the classes and levels that the federation has."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedbias._base.errors import DataError, SettingError, SettingTypeError, nearest
from fedbias._base.validate import Array

from ._assemble import gather
from ._columns import Levels
from ._design import check_width
from ._read import options_of, read, with_target
from ._sources import listed, load
from ._summary import Columns, entries
from ._table import check_size
from ._words import clean, quote, quoted

_NOT_AT_A_SITE = {"source", "outcome", "split", "clients", "concentration", "split_seed"}
OPTIONS = [name for name in inspect.signature(read).parameters if name not in _NOT_AT_A_SITE]


@dataclass(frozen=True, eq=False)
class SiteRows:
    """A site's complete rows. The fields that a `SiteSummary` has too mean the same."""

    name: str | None
    target: str
    exposure: str | None
    intercept: bool
    standardize: bool
    columns: Columns
    classes: list[list[str]]
    counts: list[int]
    dropped: int
    values: Array  # (rows, entries), class after class
    offset: Array | float  # (rows, 1): the logarithm of the exposure

    @property
    def who(self) -> str:
        """The site, as the start of a sentence."""
        return f"The site {quote(self.name)}" if self.name else "This site"


def read_site(source: Any, outcome: str, name: object, given: Mapping[str, Any]) -> SiteRows:
    """Read a table with the `given` options of `read`. Several files are parts of one table."""
    for option in given:
        if option not in OPTIONS:
            raise SettingTypeError(f"describe has no option {option!r}{nearest(option, OPTIONS)}.")
    source, target = with_target(source, given.get("target"))
    options = options_of(**{**given, "target": target}, outcome=outcome, clients=1)
    options.one_site = True
    if options.match_case:
        raise SettingError("describe cannot take match_case, since sites are matched in any case.")
    table = gather(load(listed(source), options), options)
    if table.sites is not None and "client" in table.roles:
        if len(table.sites.labels) > 1:
            raise DataError(
                f"The table holds the sites {quoted(table.sites.labels)}, but a summary is of one. "
                "Describe each site's rows on their own."
            )
        name = table.sites.labels[0] if name is None else name

    target, numeric = table.target, not table.target.members
    codes = np.zeros(len(target.values), np.intp) if numeric else target.values.astype(np.intp)
    rows = np.flatnonzero(table.kept)[np.argsort(codes, kind="stable")]
    found = {
        column.name: values.take(rows) if isinstance(values, Levels) else values[rows]
        for column, values in table.features.items()
    }
    columns = {name: v.labels if isinstance(v, Levels) else [] for name, v in found.items()}
    check_width(width := len(entries(columns)))
    check_size("The model", len(rows), width, options)
    values, start = np.zeros((len(rows), width + numeric), order="F"), 0
    for own in found.values():
        if isinstance(own, Levels):
            values[np.arange(len(rows)), start + own.codes] = 1
            start += len(own.labels)
        else:
            values[:, start] = own
            start += 1
    values[:, width:] = target.values[:, None]
    return SiteRows(
        None if name is None else clean(str(name)),
        table.roles["target"].name,
        table.roles["exposure"].name if "exposure" in table.roles else None,
        options.intercept,
        options.standardize,
        columns,
        classes=list(target.members) or [[]],
        counts=np.bincount(codes, minlength=len(target.members)).tolist(),
        dropped=len(table.kept) - len(rows),
        values=values,
        offset=0.0 if table.exposure is None else np.log(table.exposure[rows, None], dtype=float),
    )
