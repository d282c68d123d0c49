"""The one public function: its options, and what they mean."""

from collections.abc import Iterable, Mapping
from typing import Any

from fedbias._base.errors import SettingError

from ._dataset import Dataset
from ._options import CONCENTRATION, PATH_TYPES, Name, Options
from ._summary import SiteSummary

Names = Name | Iterable[Name] | None
Values = str | float | Iterable[str | float] | None
_SITE_TYPES = (SiteSummary, *PATH_TYPES)


def read(
    source: Any,
    *,
    target: Any = None,
    client: Any = None,
    features: Names = None,
    exposure: Any = None,
    outcome: str = "real",
    exclude: Names = None,
    categorical: Names = None,
    positive: Values = None,
    standardize: bool = True,
    intercept: bool = True,
    split: str | None = None,
    clients: int | None = None,
    concentration: float = CONCENTRATION,
    split_seed: int = 0,
    format: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    thousands: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    columns: str | Iterable[str] | None = None,
    sheet: Names = None,
    skip_lines: Names = None,
    missing: Values | Mapping[str, Values] = None,
    not_missing: Values | Mapping[str, Values] = None,
    match_case: bool = False,
    max_cells: int = 250_000_000,
    keep_blank: Names = None,
    drop_empty_clients: bool = False,
) -> Dataset:
    """Turn a table into the arrays of a federated regression.

    Rows that are incomplete in the columns used are dropped, text columns become indicators,
    and the report says what was done. Where a table can be read in two ways, `read` raises a
    `DataError` that names the place and the option that settles it.

    A column is given by its name, in any letter case, or by its position as text: "1" is the
    first, "last" or -1 the last. Several are a list, "a,b,c" or a range such as "1-10". An
    integer such as 3 is refused, since it could count from 0 or from 1.

    Args:
        source: A DataFrame, a mapping of names to columns, a 2-D array, a tuple (X, y), or the
            path of a CSV, TSV, Excel, Parquet, Stata, SPSS, SAS or LIBSVM file. For one file per
            site: a list of paths, a glob, or a mapping of site to path (or to DataFrame).
            The sites' summaries, or their files, give stand-in rows to plan on.
        target: The column to predict, or its values. (X, y) and LIBSVM files bring their own.
        client: The column that says whose row it is, or its values.
        features: The columns to predict from. By default, all that have no other part.
        exposure: For counts, the column of positive exposures, or its values.
        outcome: What the target must be: "real", "binary", "count" or "classes". With "auto" it
            is "count" if there is an exposure, "binary" for two classes, and else "real".
        exclude: Columns to leave out of the features.
        categorical: Columns to make into indicators even if they hold numbers or many levels.
        positive: The positive class of a binary target: one value, several, or a threshold
            such as ">0". Not needed for 0/1, -1/+1, yes/no and true/false.
        standardize: Scale each feature to variance 1 over the pooled rows (divisor n), and
            centre it if there is an intercept.
        intercept: Put a column of ones first.
        split: Without a client column, how to share out the rows: "even" (at random), "label"
            (sorted by target) or "dirichlet" (each class in random proportions).
        clients: The number of clients to split into.
        concentration: The Dirichlet parameter; the smaller, the more the clients differ.
        split_seed: The seed of the split.
        format: "csv", "tsv", "excel", "parquet", "stata", "spss", "sas" or "libsvm". By
            default, the content decides.
        delimiter: One character, "tab" or "space". It and the next four are detected by default.
        decimal: The decimal mark, "." or ",".
        thousands: The thousands mark; "," and "." imply the decimal mark.
        encoding: The encoding of a text file.
        header: Whether the table starts with a line of names.
        columns: Names for all the columns, in place of the header's or of x1, x2, ...
        sheet: An Excel sheet's name or position; several, or "*", for one sheet per site.
        skip_lines: Lines of the file to leave out, counted from 1, such as "2" or "1-3,40".
        missing: More spellings of a missing value, such as -9. For one column alone, give
            {"smoker": 9} or "smoker=9".
        not_missing: Usual spellings that are real values here, such as "NA" for a region, and
            numbers that only look like codes for a missing value. It has the forms of `missing`.
        match_case: Keep apart sites and levels that differ only in letter case or a final ".0".
        max_cells: Refuse a table whose rows times coefficients exceed this.
        keep_blank: Features, or a binary target, in which an empty cell is a class of its own.
        drop_empty_clients: Leave out a client that has no complete row, instead of refusing.

    >>> table = {"site": ["b", "a", "b"], "dose": [1, 2, 4], "cured": ["no", "yes", "yes"]}
    >>> data = read(table, client="site", target="cured", outcome="binary")
    >>> data.client_names, data.sizes.tolist(), data.coordinates, data.report["positive"]
    (('a', 'b'), [1, 2], ('intercept', 'dose'), 'yes')
    """
    source, target = with_target(source, target)
    options = Options(locals())

    # These load pandas, which `import fedbias` must not wait for.
    from ._assemble import assemble
    from ._sources import are_summaries, listed, load

    if are_summaries(source := listed(source)):
        from ._stand_ins import stand_ins

        return stand_ins(source, options, options_of())
    return assemble(load(source, options), options)


def with_target(source: Any, target: Any) -> tuple[Any, Any]:
    """Return the table and the target, which a tuple (X, y) holds together."""
    if isinstance(source, tuple) and len(source) == 2 and not isinstance(source[0], _SITE_TYPES):
        if target is not None:
            raise SettingError("The tuple (X, y) holds the target already, so leave target out.")
        return source
    return source, target


def options_of(**given: Any) -> Options:
    """Return the options of a call of `read` with these arguments."""
    return Options({**(read.__kwdefaults__ or {}), **given})
