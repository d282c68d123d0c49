"""Which column is the target, the client, the exposure or a feature, in each of the tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedbias._base.errors import DataError, SettingError

from . import _lookup
from ._columns import Column, to_texts
from ._design import check_width
from ._frames import labels_of, shared_labels, to_series
from ._options import Model, Name, Reading
from ._table import Table, check_size
from ._words import clean, fold, quote, quoted


@dataclass(frozen=True)
class Roles:
    """The columns that the model uses."""

    target: Column
    client: Column | None
    exposure: Column | None
    features: list[Column]


def assign(
    tables: Sequence[Table],
    arrays: Mapping[str, Any],
    model: Model,
    reading: Reading,
    notes: list[str],
) -> Roles:
    """Find the columns in the first table, and then by name in the others."""
    first = tables[0]
    for table in tables:
        if not table.rows:
            raise DataError(f"There are no rows in {table.label}.")
        if not (first.named or table.named) and len(table.names) != len(first.names):
            raise DataError(
                f"{first.label} has {len(first.names)} columns and {table.label} has "
                f"{len(table.names)}, and there is no header to match them by."
            )

    def name_of(position: int) -> str:
        return first.names[position] or f"x{position + 1}"

    def column(position: int, option: str) -> Column:
        name = first.names[position]
        positions = [
            position,
            *(_lookup.find(t, name or str(position + 1), option) for t in tables[1:]),
        ]
        parts = [
            (table, table.frame.iloc[:, j]) for table, j in zip(tables, positions, strict=True)
        ]
        return declared(Column(name_of(position), parts), position)

    def declared(column: Column, position: int | None) -> Column:
        categorical = any(position in found for found in declarations.values())
        keep_blank = position in declarations["keep_blank"]
        return replace(column, categorical=categorical, keep_blank=keep_blank)

    def several(wanted: Sequence[Name], option: str) -> list[int]:
        found = (_lookup.find(first, name, option) for name in _lookup.expand(first.names, wanted))
        return list(dict.fromkeys(found))

    declarations = {
        "categorical": several(model.categorical, "categorical"),
        "keep_blank": several(model.keep_blank, "keep_blank"),
    }
    taken: dict[int, str] = {}
    special: dict[str, Column] = {}
    target = first.target if model.target is None else model.target
    for role, name in {
        "target": target,
        "client": model.client,
        "exposure": model.exposure,
    }.items():
        if role in arrays:
            special[role] = _from_values(role, arrays[role], tables)
            # A Series taken from the frame itself must not come back as a feature.
            own = special[role].parts[0][1].name
            if own is not None and clean(str(own)) in first.names:
                position = first.names.index(clean(str(own)))
                taken[position], special[role] = role, declared(special[role], position)
        elif name is not None:
            position = _lookup.find(first, name, role)
            if position in taken:
                raise SettingError(
                    f"Column {quote(name_of(position))} cannot be both the {taken[position]} and "
                    f"the {role}."
                )
            taken[position], special[role] = role, column(position, role)
    shared_labels({first.label: first.labels} | {r: labels_of(v) for r, v in arrays.items()})
    if "target" not in special:
        raise SettingError(
            f"Give target=, the column to predict. The columns are {quoted(first.names, 20)}."
        )

    excluded = several(model.exclude, "exclude")
    if model.features is None:
        chosen = [j for j in range(len(first.names)) if j not in taken and j not in excluded]
        check_width(len(chosen))
        chosen = [j for j in chosen if first.names[j] or _use_unnamed(first, j, notes)]
        for position in chosen:
            if first.names.count(first.names[position]) > 1 and first.names[position]:
                _lookup.find(first, first.names[position], "features")
        _check_same_columns(tables)
    else:
        chosen = [j for j in several(model.features, "features") if j not in excluded]
        check_width(len(chosen))
        if any(taken.get(position) == "target" for position in chosen):
            raise SettingError(f"The target {quote(special['target'].name)} cannot be a feature.")
    for option, positions in declarations.items():
        for position in positions:
            role = taken.get(position, "")
            if position not in chosen and not (
                role == "target" and model.outcome in ("binary", "classes")
            ):
                part = f"the {role}" if role else "excluded" if position in excluded else "unused"
                feature = role != "target" and position not in excluded
                raise SettingError(
                    f"{option}={quote(name_of(position))} would have no effect: the column is "
                    f"{part}, and not a feature or a binary target. Leave it out of {option}="
                    f"{', or add it to features=' if feature else ''}."
                )
    check_size("The model", sum(t.rows for t in tables), len(chosen) + model.intercept, reading)
    return Roles(
        special["target"],
        special.get("client"),
        special.get("exposure"),
        [column(position, "features") for position in chosen],
    )


def _use_unnamed(table: Table, position: int, notes: list[str]) -> bool:
    """Leave out an unnamed column that is an index or is empty, and refuse any other."""
    if to_texts(table.frame.iloc[:, position]).str.strip().eq("").all():
        return False
    if any(table.names[:position]) and any(table.names[position:]):
        raise DataError(
            f"Column {position + 1} of {table.label} has values but no name. Name it, or leave it "
            f"out with exclude='{position + 1}'."
        )
    notes.append(f"left out column {position + 1}, which has no name")
    return False


def _check_same_columns(tables: Sequence[Table]) -> None:
    """Refuse a column that the first table lacks, lest the order of files choose the model."""
    known = {"", *map(fold, tables[0].names)}
    for table in tables[1:]:
        extra = [name for name in table.names if fold(name) not in known]
        if extra and known <= {"", *map(fold, table.names)}:
            raise DataError(
                f"{table.label} has {quoted(extra)}, which {tables[0].label} lacks. "
                "Choose the columns that all have with features=."
            )


def _from_values(role: str, values: Any, tables: Sequence[Table]) -> Column:
    if len(tables) > 1:
        raise SettingError(f"With several files, {role} must name a column.")
    table, series = tables[0], to_series(values, role)
    if len(series) != table.rows:
        raise DataError(
            f"{role} must be a column's name or have one value for each of the {table.rows:,} "
            f"rows, but it has {len(series):,}."
        )
    name = series.name if isinstance(series.name, str) else role
    return Column(name, [(table, series)])
