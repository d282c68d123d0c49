"""What `read` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedbias._base.errors import SettingError
from fedbias._base.validate import Array

from ._words import clean, level_key, quoted, spell


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """The complete rows of a table, grouped by client, in the units an optimiser works in.

    Attributes:
        features: (rows, dim), C-contiguous. The first `sizes[0]` rows are the first client's,
            and so on; within a client, rows keep the table's order.
        target: (rows,); 0 or 1 for a binary outcome, and a position in `classes` for classes.
        exposure: (rows,) and positive, or None.
        sizes: (clients,), the number of rows of each client, at least 1.
        client_names: One name for each entry of `sizes`.
        coordinates: One name for each column of `features`: "intercept" first, if there is
            one, and "column=level" for an indicator.
        intercept: Whether the first column is the intercept's column of ones.
        to_original: (dim, dim). `to_original @ coefficients` is the same model in the table's
            own units.
        collinear: None, or a clause that names linearly dependent columns.
        outcome: "real", "binary", "count" or "classes".
        report: How the table was read, in JSON types: "target", "positive", "client" (the column),
            "clients" (each with "name", "read", "dropped" and "kept", which is 0 for a client that
            was left out), "split" (the method, if it made the clients), "rows_without_client" and
            "notes".
        classes: The target's classes in order, if the outcome is "classes".
        site_rows: If the rows stand in for the sites' summaries, each site's true number of rows.
            The report then has "stand_ins" too.
    """

    features: Array
    target: Array
    exposure: Array | None
    sizes: NDArray[np.int64]
    client_names: tuple[str, ...]
    coordinates: tuple[str, ...]
    intercept: bool
    to_original: Array
    collinear: str | None
    outcome: str
    report: dict[str, Any]
    classes: tuple[str, ...] = ()
    site_rows: NDArray[np.int64] | None = None

    def by_client(self, values: Any, option: str = "weights", defaults: Any = None) -> Any:
        """Return `values` in the clients' order: by label if it is a mapping or a Series.

        A Series whose index is pandas' default has no labels, unless the clients have those names.

        Args:
            values: One value for each client.
            option: What error messages call them.
            defaults: In the clients' order, the values of the clients that `values` may omit.
        """
        if not (isinstance(values, Mapping) or hasattr(values, "iloc")) or np.ndim(values) > 1:
            return values
        read = [client["name"] for client in self.report["clients"]]
        known = {level_key(name): name for name in read} | {name: name for name in read}
        found: dict[str, Any] = {}
        unknown, faults = [], []
        for key, value in values.items():
            label = clean(spell(key[0] if isinstance(key, tuple) and len(key) == 1 else key))
            if name := known.get(label) or known.get(level_key(label)):
                faults += [f"names one client as {quoted([name, label])}"] * (name in found)
                found[name] = value
            elif value != 0:  # such as the count of an unused category
                unknown.append(label)
        absent = [name for name in self.client_names if name not in found]
        # Counts of the sites 0, 1 and 2 have an index like the default, but it has a name.
        index = getattr(values, "index", None)
        if absent and index is not None and not index.name and list(index) == [*range(len(index))]:
            return values.to_numpy()
        faults += [f"has nothing for {quoted(absent)}"] * bool(absent and defaults is None)
        faults += [f"names {quoted(unknown)}, which the data lacks"] * bool(unknown)
        if faults:
            raise SettingError(
                f"{option} {', and '.join(faults)}. The clients are {quoted(self.client_names)}; "
                "give one number for each by name, or a list in that order."
            )
        return [found[n] if n in found else defaults[j] for j, n in enumerate(self.client_names)]

    def __repr__(self) -> str:
        rows, dim = self.features.shape
        return (
            f"Dataset({rows} rows, {dim} coefficients, {len(self.sizes)} clients, "
            f"{self.outcome} target {self.report['target']!r})"
        )
