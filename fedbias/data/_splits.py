"""Seeded ways to share rows among clients, for data with no client column."""

import numpy as np

from fedbias._base.errors import DataError
from fedbias._base.validate import Array

from ._options import Options
from ._table import Codes

_BINS = 10  # a target with more values than this is cut at its quantiles


def split_rows(target: Array, options: Options, has_classes: bool) -> Codes:
    """Return each row's client. Every client gets at least one row.

    "even" deals the rows at random and "label" in the order of the target, both into sizes
    that differ by at most one. "dirichlet" shares each class in proportions drawn from a
    symmetric Dirichlet law.
    """
    rows, clients, method = len(target), options.clients or 1, options.split
    if clients > rows:
        raise DataError(f"clients={clients} is more than the {rows:,} complete rows.")
    generator = np.random.default_rng(options.split_seed)
    order = generator.permutation(rows)
    owner = np.empty(rows, np.intp)
    if method != "dirichlet":
        if method == "label":
            order = order[np.argsort(target[order], kind="stable")]
        owner[order] = np.arange(rows) * clients // rows
        return owner

    edges = np.unique(target)
    if len(edges) > _BINS and not has_classes:
        edges = np.unique(np.quantile(target, np.arange(1, _BINS) / _BINS))
    classes = np.searchsorted(edges, target[order])
    for label in np.unique(classes):
        members = order[classes == label]
        shares = generator.dirichlet(np.full(clients, options.concentration))
        owner[members] = np.repeat(np.arange(clients), generator.multinomial(len(members), shares))
    # Drawing again until nobody is empty might never end, so spare rows are handed over.
    empty = np.flatnonzero(np.bincount(owner, minlength=clients) == 0)
    spare = np.delete(order, np.unique(owner[order], return_index=True)[1])
    owner[spare[: len(empty)]] = empty
    return owner
