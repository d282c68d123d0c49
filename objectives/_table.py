"""What the models of a table share: its rows, split by client, and a ridge penalty."""

import copy
import inspect
import warnings
from types import MappingProxyType
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

import fedbias
from fedbias import (
    DataError,
    DataWarning,
    Objective,
    RowObjective,
    SettingError,
    SettingTypeError,
    validate,
)

from ._blocks import own_blocks
from ._separation import refuse_separation

_LARGEST_BLOCK = 2048  # rows
_MOST_ROWS = 10**12  # of a site


class TableModel(RowObjective):
    """A model whose scores are linear in a row's features.

    Each client's rows are stored in blocks of one size, a quarter of the mean client's at most.
    So one batched product serves all clients, and padding adds at most a quarter to the table.
    """

    outcome: ClassVar[str]
    unique_optimum = True
    defaults = MappingProxyType({"noise": "minibatch", "local_steps": 10})
    advice = "add or raise the penalty (l2=0.01, say), or drop nearly collinear features"

    _features: Tensor  # (blocks, block size, features)
    _target: Tensor  # (blocks, block size, ...), or () if all rows have the same
    _offset: Tensor | None  # (blocks, block size)
    _row: Tensor  # (blocks, block size): the row in each place
    _used: Tensor  # (blocks, block size): 1 for a row, 0 for padding
    _block_owner: Tensor  # (blocks,)
    _padding: Tensor  # (clients, 1): the padded places before the client's first row
    _penalty: Tensor  # (features,)
    _site_rows: Tensor | None  # (clients,), if the rows are a sample or stand-ins

    def __init__(
        self,
        data: object,
        *,
        l2: float = 0.0,
        weights: object = "rows",
        site_rows: object = None,
        **table: Any,
    ):
        penalty = validate.non_negative("l2", l2)
        self._check_options(table)
        if isinstance(data, fedbias.data.Dataset) and not table:
            rows = data
        else:
            rows = fedbias.data.read(data, **table, outcome=self.outcome)
        if rows.outcome != self.outcome:
            raise DataError(f"{type(self).__name__} needs a table read as {self.outcome!r}.")
        self._is_plan = rows.site_rows is not None
        counts = rows.sizes if rows.site_rows is None else rows.site_rows
        counts = counts if site_rows is None else _true_counts(rows, counts, site_rows)
        sampled = self._is_plan or site_rows is not None
        named = weights if isinstance(weights, str) else None
        if isinstance(weights, str):
            by_rows = validate.choice("weights", weights, ("rows", "equal")) == "rows"
            weights = counts if by_rows else None
        coordinates = self._coordinates(rows)
        super().__init__(len(coordinates), rows.sizes.tolist(), rows.by_client(weights))
        self.l2, self._weighting = penalty, named or "given"
        self.coordinates = coordinates
        self._to_original, self._report = rows.to_original, rows.report
        if named != "rows":
            note = "The clients are not weighted by their rows, and neither is the pooled fit."
            self._report = {**rows.report, "notes": [*rows.report["notes"], note]}
        if sampled:
            by_name = dict(zip(rows.client_names, counts.tolist(), strict=True))
            self._report = {**self._report, "site_rows": by_name}
        self.register_buffer("_site_rows", torch.tensor(counts) if sampled else None)
        self._lay_out(rows)
        if rows.collinear is not None:
            if not penalty:
                raise DataError(
                    f"The features are collinear ({rows.collinear}), so the fit is not unique; "
                    "drop one of them, or add a penalty such as l2=0.01."
                )
            warnings.warn(
                f"The features are collinear ({rows.collinear}); only the penalty separates them.",
                DataWarning,
                stacklevel=2,
            )
        self._check_fit_exists(rows)

    @property
    def site_rows(self) -> Tensor:
        """(clients,). The rows that each client really has."""
        return self.sizes if self._site_rows is None else self._site_rows

    def options(self) -> dict[str, object]:
        """Describe the model and the table's size."""
        weighting = {} if self._weighting == "rows" else {"weights": self._weighting}
        sample = {} if self._site_rows is None else {"site_rows": self._site_rows}
        rows = {"stand_ins" if self._is_plan else "rows": len(self.owner)}
        return {"l2": self.l2, **rows, "dim": self.dim, **weighting, **sample}

    def forward(self, theta: Tensor) -> Tensor:
        """Return the gradients over all rows."""
        table = self._own_blocks()
        return table._gradient(theta, table._used / table.sizes[table._block_owner, None])

    def weighted_gradient(self, theta: Tensor, row_weights: Tensor) -> Tensor:
        """Return the gradients under the given row weights."""
        placed = row_weights.index_select(0, self._row.flatten()).reshape(self._row.shape)
        return self._gradient(theta, placed * self._used)

    def select(self, clients: Tensor) -> Objective:
        """Return the objective of those clients. Its `forward` costs each the largest client."""
        light = self.narrowed(clients, "sizes", "first_row", "_padding")
        vars(light)["_selected"] = True
        return light

    def dealt(self, order: Tensor) -> RowObjective:
        """Return a copy in which row k holds the data of row `order[k]`."""
        places = torch.arange(len(order), device=order.device) + self._padding[self.owner, 0]
        other, moved = copy.copy(self), {}
        for name in ("_features", "_target", "_offset"):
            if (blocks := getattr(self, name)) is not None and blocks.ndim:
                rows = blocks.flatten(0, 1)
                moved[name] = rows.index_copy(0, places, rows[places[order]]).reshape(blocks.shape)
        vars(other)["_buffers"] = self._buffers | moved
        return other

    def _gradient(self, theta: Tensor, place_weights: Tensor) -> Tensor:
        """Return the gradients under weights that are shaped like `_used`."""
        raise NotImplementedError

    def _coordinates(self, rows: "fedbias.data.Dataset") -> tuple[str, ...]:
        """Name the coefficients."""
        return rows.coordinates

    def _client_means(self, values: Tensor) -> Tensor:
        """Average values that are shaped like `_used` over each client's rows."""
        per_block = (values * self._used).sum(-1)
        total = per_block.new_zeros(len(self.sizes)).index_add(0, self._block_owner, per_block)
        return total / self.sizes

    def _pooled_shares(self) -> Tensor:
        """Return each row's weight in the pooled loss, shaped like `_used`."""
        sizes = self.sizes.to(self._used.dtype)
        weights = 1 / len(sizes) if self.weights is None else self.weights
        return (weights / sizes)[self._block_owner, None] * self._used

    def _copies(self) -> Tensor:
        """Return how many of its site's rows each row stands for, (blocks, 1)."""
        return (self.site_rows.to(self._used.dtype) / self.sizes)[self._block_owner, None]

    def _check_options(self, table: dict[str, Any]) -> None:
        reading = set(inspect.signature(fedbias.data.read).parameters) - {"source", "outcome"}
        known = sorted({"l2", "weights", "site_rows", *reading})
        try:
            for name in table:
                validate.choice(f"An option of {type(self).__name__}", name, known)
        except SettingError as error:
            raise SettingTypeError(str(error)) from None

    def _refuse_separation(
        self, rows: "fedbias.data.Dataset", signs: np.ndarray, what: str
    ) -> None:
        """Raise if the unpenalised loss of the clients that have weight falls for ever."""
        if self.l2:
            return
        features = rows.features
        if self.weights is not None and not self.weights.all():
            counted = (self.weights > 0)[self.owner].numpy()
            features, signs = features[counted], signs[counted]
        where = "among the rows that stand in for the summaries, " if self._is_plan else ""
        refuse_separation(features, signs, rows.coordinates, where + what)

    def _check_fit_exists(self, rows: "fedbias.data.Dataset") -> None:
        """Raise if the loss has no minimiser, for a reason that is special to the model."""

    def _stored(self, features: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows in the form that is kept, which must have the same loss."""
        return features, target

    def _own_blocks(self) -> Self:
        """Return this objective without the blocks of the clients that `select` left out."""
        if not self._selected:
            return self
        size = self._used.shape[1]
        first = (self.first_row + self._padding[:, 0]) // size
        blocks, real, owner = own_blocks(first, (self.sizes + size - 1) // size, self._most_blocks)
        stacks = {k: getattr(self, k) for k in ("_features", "_target", "_offset", "_used")}
        own = {k: v.index_select(0, blocks) for k, v in stacks.items() if v is not None and v.ndim}
        own |= {"_used": own["_used"] * real[:, None], "_block_owner": owner}
        light = copy.copy(self)
        vars(light)["_buffers"] = self._buffers | own
        return light

    def _lay_out(self, rows: "fedbias.data.Dataset") -> None:
        size = int(np.clip(rows.sizes.mean() // 4, 1, _LARGEST_BLOCK))
        blocks = -(-self.sizes // size)
        padding = (blocks.cumsum(0) - blocks) * size - self.first_row
        self._most_blocks, self._selected = int(blocks.max()), False
        numbers = torch.arange(len(self.owner))
        places = numbers + padding[self.owner]

        def placed(values: Tensor) -> Tensor:
            padded = values.new_zeros(int(blocks.sum()) * size, *values.shape[1:])
            return padded.index_copy_(0, places, values).reshape(-1, size, *values.shape[1:])

        def column(values: np.ndarray) -> Tensor:
            return placed(torch.from_numpy(np.require(values, np.float64, "W")))

        penalty = torch.full(rows.features.shape[1:], self.l2, dtype=torch.float64)
        penalty[: int(rows.intercept)] = 0
        features, target = self._stored(column(rows.features), column(rows.target))
        buffers = {
            "_features": features,
            "_target": target,
            "_offset": None if rows.exposure is None else column(np.log(rows.exposure)),
            "_row": placed(numbers),
            "_used": column(np.ones(len(numbers))),
            "_block_owner": torch.repeat_interleave(blocks),
            "_padding": padding[:, None],
            "_penalty": penalty,
        }
        for name, value in buffers.items():
            self.register_buffer(name, value)


def _true_counts(sample: "fedbias.data.Dataset", seen: np.ndarray, site_rows: object) -> np.ndarray:
    """Return each site's rows, in the clients' order. A site that is not named is all there."""
    counts = validate.array("site_rows", sample.by_client(site_rows, "site_rows", seen))
    if counts.shape != sample.sizes.shape:
        raise SettingError(
            f"site_rows must give the rows of the sites by name, as in "
            f"{{{sample.client_names[0]!r}: 2600}}, or list those of all {len(sample.sizes)}."
        )
    for name, count, size in zip(sample.client_names, counts, seen, strict=True):
        if not (count.is_integer() and size <= count <= _MOST_ROWS):
            raise SettingError(
                f"site_rows gives {name!r} {count:g} rows, but it must be a whole number from "
                f"{size:,}, its complete rows in the table, to {_MOST_ROWS:.0e}."
            )
    return counts.astype(np.int64)
