"""The one public function: its options, and what they mean."""

import numbers
from collections.abc import Iterable
from typing import Any

from fedbias._base import validate
from fedbias._base.errors import SettingError

from . import _options
from ._dataset import Dataset
from ._options import Model, Name, Reading
from ._words import fold

Names = Name | Iterable[Name] | None
Values = str | float | Iterable[str | float] | None

_SPLITS = ("even", "label", "dirichlet")
_CONCENTRATION = 0.5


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
    concentration: float = _CONCENTRATION,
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
    missing: Values = None,
    not_missing: Values = None,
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
        target: The column to predict, or its values. (X, y) and LIBSVM files bring their own.
        client: The column that says whose row it is, or its values.
        features: The columns to predict from. By default, all that have no other part.
        exposure: For counts, the column of positive exposures, or its values.
        outcome: What the target must be: "real", "binary", "count" or "classes".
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
        missing: More spellings of a missing value, such as -9.
        not_missing: Usual spellings that are real values here, such as "NA" for a region, and
            numbers that only look like codes for a missing value.
        match_case: Keep apart sites and levels that differ only in letter case or a final ".0".
        max_cells: Refuse a table whose rows times coefficients exceed this.
        keep_blank: Features, or a binary target, in which an empty cell is a class of its own.
        drop_empty_clients: Leave out a client that has no complete row, instead of refusing.

    >>> table = {"site": ["b", "a", "b"], "dose": [1, 2, 4], "cured": ["no", "yes", "yes"]}
    >>> data = read(table, client="site", target="cured", outcome="binary")
    >>> data.client_names, data.sizes.tolist(), data.coordinates, data.report["positive"]
    (('a', 'b'), [1, 2], ('intercept', 'dose'), 'yes')
    """
    # These load pandas, which `import fedbias` must not wait for.
    from ._assemble import assemble
    from ._sources import load, unpack

    source, target = unpack(source, target)
    roles: dict[str, Name | None] = {}
    arrays: dict[str, Any] = {}
    for role, value in {"target": target, "client": client, "exposure": exposure}.items():
        if value is None or isinstance(value, str | numbers.Integral):
            roles[role] = next(iter(_options.names(role, value)), None)
        else:
            roles[role], arrays[role] = None, value

    model = Model(
        target=roles["target"],
        client=roles["client"],
        exposure=roles["exposure"],
        features=None if features is None else _options.names("features", features),
        exclude=_options.names("exclude", exclude),
        categorical=_options.names("categorical", categorical),
        keep_blank=_options.names("keep_blank", keep_blank),
        drop_empty_clients=validate.flag("drop_empty_clients", drop_empty_clients),
        outcome=validate.choice("outcome", outcome, ("real", "binary", "count", "classes")),
        positive=_options.texts("positive", positive, commas=False),
        standardize=validate.flag("standardize", standardize),
        intercept=validate.flag("intercept", intercept),
        split=None if split is None else validate.choice("split", split, _SPLITS),
        clients=None if clients is None else validate.count("clients", clients),
        concentration=validate.positive("concentration", concentration),
        split_seed=validate.count("split_seed", split_seed, minimum=0),
    )
    if model.positive and outcome != "binary":
        raise SettingError(f"positive applies to a binary target, not to a {outcome} one.")
    if exposure is not None and outcome != "count":
        raise SettingError(f"exposure applies to a count target, not to a {outcome} one.")
    if split is not None and client is not None:
        raise SettingError("Give client or split, not both: split makes clients of its own.")
    if split is not None and clients is None:
        raise SettingError(f"split={split!r} needs clients=, the number of clients to make.")
    if model.concentration != _CONCENTRATION and split != "dirichlet":
        raise SettingError('concentration has no effect without split="dirichlet".')

    real_values = _options.markers("not_missing", not_missing)
    if "" in real_values:
        raise SettingError("To keep empty cells as a class, name their column with keep_blank=.")
    reading = Reading(
        format=None if format is None else validate.choice("format", format, _options.FORMATS),
        delimiter=_options.delimiter(delimiter) or ("\t" if format == "tsv" else None),
        decimal=_options.decimal(decimal, thousands),
        encoding=_options.encoding(encoding),
        header=None if header is None else validate.flag("header", header),
        columns=None if columns is None else _options.texts("columns", columns),
        sheets=_options.texts("sheet", sheet, commas=False),
        skip_lines=_options.line_spans(skip_lines),
        missing=(_options.MISSING - real_values) | _options.markers("missing", missing) | {""},
        not_missing=real_values,
        match_case=validate.flag("match_case", match_case),
        max_cells=validate.count("max_cells", max_cells),
        target=fold(model.target) if isinstance(model.target, str) else None,
        labels=(*_options.names("client", model.client), *model.categorical),
        asked=(
            *(name for name in roles.values() if name is not None),
            *model.categorical,
            *model.keep_blank,
            *(model.features or ()),
        ),
        only_asked=model.features is not None,
    )
    return assemble(load(source, reading), arrays, model, reading)
