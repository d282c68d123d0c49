"""From tables to a `Dataset`: who owns each row, which rows are complete, and the report."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fedbias._base.errors import DataError, DataWarning, SettingError, warn
from fedbias._base.formatting import printable
from fedbias._base.validate import Array

from . import _design, _doubts, _roles
from ._columns import Column, Levels, present, to_levels
from ._dataset import Dataset
from ._features import read_feature
from ._options import Model, Reading
from ._splits import split_rows
from ._table import Mask, Table
from ._target import encode_classes, encode_target, read_exposure, read_target
from ._words import fold, listing, plural, quote, quoted

# "NA" is left out on purpose: it is North America, or Namibia, or Naples.
_NO_CLIENT = frozenset({"", "?"})

Named = tuple[str, Array | Levels]


def assemble(
    tables: Sequence[Table], arrays: Mapping[str, Any], model: Model, reading: Reading
) -> Dataset:
    """Return the dataset that `model` describes."""
    notes = _table_notes(tables)
    roles = _roles.assign(tables, arrays, model, reading, notes)
    sites = _sites(tables, roles.client, model, reading, notes)
    owned = np.ones(sum(t.rows for t in tables), bool) if sites is None else sites.codes >= 0

    features = [(c.name, read_feature(c, owned, reading, notes)) for c in roles.features]
    outcomes = read_target(roles.target, owned, model.outcome, reading, notes)
    needed = [(roles.target.name, outcomes)]
    exposure = None
    if roles.exposure is not None:
        exposure = read_exposure(roles.exposure, owned, reading, notes)
        needed.append((roles.exposure.name, exposure))
    unasked = {c.name for c in roles.features if model.features is None and not c.categorical}
    features = _without_constants(features, unasked, needed, owned, model.intercept, notes)
    kept = _complete_rows([*features, *needed], owned, sites, model, notes)
    classes: tuple[str, ...] = ()
    if model.outcome == "classes" and isinstance(outcomes, Levels):
        (target, classes), positive = encode_classes(roles.target, outcomes, kept), None
    else:
        target, positive = encode_target(
            roles.target, outcomes, kept, model.outcome, model.positive, notes
        )

    if sites is None:
        assert model.clients is not None
        method = model.split or "even"
        owner = split_rows(
            target, method, model.clients, model.concentration, model.split_seed, bool(classes)
        )
        names = [f"client {number + 1}" for number in range(model.clients)]
        read = np.bincount(owner)
        notes.append(f"made the clients by the {method} split, with split_seed={model.split_seed}")
    else:
        owner, names, read = sites.codes[kept], sites.labels, np.bincount(sites.codes[owned])
    sizes = np.bincount(owner, minlength=len(names)).astype(np.int64)
    if model.clients not in (None, count := int(np.count_nonzero(sizes))):
        raise SettingError(
            f"clients={model.clients}, but the data has {plural(count, 'client')}. "
            "Leave clients out, or give split= in place of client=."
        )
    order = np.argsort(owner, kind="stable")
    rows = np.flatnonzero(kept)[order]
    design = _design.build(features, rows, model, reading, notes)

    doubts = _doubts.about_clients(names, owned)
    group = np.zeros(len(owned), np.intp) if sites is None else sites.codes
    for name, values in [*features, *needed[model.outcome == "binary" :]]:
        if not isinstance(values, Levels):
            doubts += _doubts.about_codes(name, values[kept], reading)
            if name in unasked:
                filled = owned & present(values)
                doubts += _doubts.about_identifier(name, values[filled], group[filled])
    for doubt in doubts:
        notes.append(doubt)
        warn(printable(f"{doubt[0].upper()}{doubt[1:]}."), DataWarning)
    return Dataset(
        features=design.features,
        target=target[order],
        exposure=None if exposure is None else exposure[rows].astype(np.float64),
        sizes=sizes[sizes > 0],
        client_names=tuple(name for name, size in zip(names, sizes, strict=True) if size),
        coordinates=design.coordinates,
        intercept=model.intercept,
        to_original=design.to_original,
        collinear=design.collinear,
        outcome=model.outcome,
        classes=classes,
        report={
            "target": roles.target.name,
            "positive": positive,
            "client": roles.client and roles.client.name,
            "clients": [
                {"name": name, "read": total, "dropped": total - size, "kept": size}
                for name, total, size in zip(names, read.tolist(), sizes.tolist(), strict=True)
            ],
            "split": None if sites else model.split or "even",
            "rows_without_client": len(owned) - int(read.sum()),
            "notes": list(dict.fromkeys(notes)),
        },
    )


def _table_notes(tables: Sequence[Table]) -> list[str]:
    """Gather the readers' notes, naming the file unless a note holds for all."""
    counts = Counter(note for table in tables for note in table.notes)
    return [
        note if counts[note] == len(tables) else f"{table.label}: {note}"
        for table in tables
        for note in table.notes
    ]


def _sites(
    tables: Sequence[Table], client: Column | None, model: Model, reading: Reading, notes: list[str]
) -> Levels | None:
    """Return each row's client, or None if the rows are to be split."""
    if client is not None:
        sites = to_levels(client, _NO_CLIENT, reading, notes)
        if not sites.labels:
            raise DataError(f"The client column {quote(client.name)} is empty.")
        if odd := [label for label in sites.labels if fold(label) in reading.missing]:
            notes.append(f"{client.name}: took {quoted(odd)} for a site, not a missing value")
        if tables[0].unit is None and tables[0].labels is not None and (sites.codes < 0).any():
            notes.append(
                f"{client.name}: some rows have no site; pandas reads a site called 'NA' as "
                "missing unless it is given keep_default_na=False"
            )
    elif model.split is None and tables[0].site is not None:
        codes = np.repeat(np.arange(len(tables)), [table.rows for table in tables])
        sites = Levels(codes, [table.site or table.label for table in tables])
    elif model.clients is None:
        raise SettingError(
            "Say whose rows these are: give client=, the column that names each row's site, or "
            'share them out with clients= and split="even", "label" or "dirichlet".'
        )
    else:
        return None
    if model.split_seed:
        raise SettingError("split_seed has no effect, since the data has clients of its own.")
    return sites


def _complete(columns: Sequence[Named], rows: Mask) -> Mask:
    return functools.reduce(np.logical_and, (present(values) for _, values in columns), rows)


def _without_constants(
    features: Sequence[Named],
    unasked: set[str],
    needed: Sequence[Named],
    owned: Mask,
    intercept: bool,
    notes: list[str],
) -> list[Named]:
    """Leave out the constant columns that nobody asked for, before their gaps can cost rows."""

    def constant(rows: Mask) -> Iterator[str]:
        found = (name for name in left if name in unasked)
        return (name for name in found if _design.is_constant(left[name], rows, intercept))

    left = dict(features)
    for name in list(constant(owned)):
        filled = present(left.pop(name))[owned]
        if filled.any() and not filled.all():
            notes.append(
                f"left out {quote(name)}, which is constant where it is not missing; "
                f"keep_blank={quote(name)} makes its empty cells a level"
            )
        else:
            notes.append(
                f"left out {quote(name)}, which is {'constant' if filled.any() else 'empty'}"
            )
    # One at a time, since the rows that each gives back can make the others vary.
    while (kept := _complete([*left.items(), *needed], owned)).any():
        if (lost := next(constant(kept), None)) is None:
            break
        del left[lost]
        notes.append(f"left out {quote(lost)}, which is constant over the complete rows")
    return [feature for feature in features if feature[0] in left]


def _complete_rows(
    used: Sequence[Named], owned: Mask, sites: Levels | None, model: Model, notes: list[str]
) -> Mask:
    """Return the rows to keep. Losing a whole client changes the problem, so it needs consent."""
    kept = _complete(used, owned)

    def blame(rows: Mask) -> str:
        gaps = Counter({name: np.count_nonzero(rows & ~present(values)) for name, values in used})
        return listing(f"{quote(name)} in {count:,}" for name, count in (+gaps).most_common())

    way_out = "Leave such columns out with features= or exclude="
    orphans = int((~owned).sum())
    if not kept.any():
        others = f"the client is missing in {orphans:,}, and in the other {len(owned) - orphans:,} "
        raise DataError(
            f"No row is complete. Of {plural(len(owned), 'row')}, {others if orphans else ''}"
            f"values are missing for {blame(owned)}. {way_out}."
        )
    if sites is not None:
        lost = np.flatnonzero(np.bincount(sites.codes[kept], minlength=len(sites.labels)) == 0)
        if len(lost):
            rows = np.isin(sites.codes, lost)
            who = quoted(sites.labels[site] for site in lost)
            if not model.drop_empty_clients:
                subject = f"Client {who} has" if len(lost) == 1 else f"Clients {who} have"
                besides = f" Besides, there is no client in {plural(orphans, 'row')}."
                raise DataError(
                    f"{subject} no complete row. Of {plural(int(rows.sum()), 'row')}, values are "
                    f"missing for {blame(rows)}.{besides if orphans else ''} {way_out}, or such "
                    "clients with drop_empty_clients=True."
                )
            notes.append(f"left out {plural(len(lost), 'client')} with no complete row: {who}")
    if dropped := int(owned.sum() - kept.sum()):
        notes.append(f"dropped {plural(dropped, 'incomplete row')}, missing {blame(owned)}")
    return kept
