"""What `summarize`, `richardson` and `jackknife` return."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from fedbias._base.errors import DataError
from fedbias._base.formatting import with_error
from fedbias._base.validate import Array, array, probability

from .base import Report, Table, table

if TYPE_CHECKING:
    import pandas as pd

_MOST_ROWS = 20
_SHOWN = slice(_MOST_ROWS)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Named(Report):
    """Estimates whose coordinates may be the entries of a model's parameters.

    Attributes:
        coordinates: Their names, such as "fc.weight[0,2]"; None if they have only positions.
        warnings: The text of each warning that was given; empty if every check passed.
    """

    coordinates: tuple[str, ...] | None = None
    # Each parameter's shape, in the order of the coordinates.
    _shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()

    def unflatten(self, vector: ArrayLike) -> dict[str, Array]:
        """Cut a vector of shape (dim,), such as the estimate, into the model's parameters."""
        values, sizes = array("vector", vector), list(map(math.prod, self._shapes.values()))
        if not sizes:
            raise DataError("These iterates were a plain array, so they have no parameters.")
        if values.shape != (sum(sizes),):
            raise DataError(f"vector must have shape ({sum(sizes)},), not {values.shape}.")
        parts = zip(self._shapes.items(), np.split(values, np.cumsum(sizes)[:-1]), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}

    def _frame(self, **columns: Array) -> "pd.DataFrame":
        import pandas as pd

        dim = len(next(iter(columns.values())))
        return pd.DataFrame({"coordinate": self.coordinates or np.arange(dim), **columns})

    def _table(self, dim: int, columns: dict[str, list[str]]) -> list[str | Table]:
        names = self.coordinates or range(dim)
        return [
            table({"coordinate": list(map(str, names[_SHOWN])), **columns}),
            *([f"... and {dim - _MOST_ROWS:,} more; see to_frame()"] if dim > _MOST_ROWS else []),
            *(f"Warning: {text}" for text in self.warnings),
        ]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Summary(Named):
    """The long-run mean of a series of iterates, and how well the series determines it.

    Attributes:
        mean: Over the chains and the rounds after `burn_in`, shape (dim,).
        stderr: The Monte Carlo standard error of `mean`, shape (dim,).
        ess: How many independent draws would give that error, shape (dim,). It is 1 for a
            coordinate that never moves.
        degrees_of_freedom: Of `stderr`, for Student-t intervals, shape (dim,).
        chain_means: Each chain's own mean, shape (chains, dim).
        burn_in: The rounds dropped from the start of each chain.
        suggested_burn_in: The rounds that the data suggest dropping.
        chains: The number of chains.
        rounds: The rounds averaged in each chain, which excludes `burn_in`.
        skipped: The entries of the models that were left out, being counters or integers.
    """

    mean: Array
    stderr: Array
    ess: Array
    degrees_of_freedom: Array
    chain_means: Array
    burn_in: int
    suggested_burn_in: int
    chains: int
    rounds: int
    skipped: tuple[str, ...] = ()
    # For one chain, (batches, dim): each of its equal batches' sum of deviations from `mean`, over
    # `rounds`. `jackknife` pairs runs by them.
    _batch_parts: Array | None = None

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """Return the lower and upper ends of a Student-t interval for each coordinate's mean."""
        return _interval(self.mean, self.stderr, self.degrees_of_freedom, level)

    def to_frame(self) -> "pd.DataFrame":
        """Return one row per coordinate: mean, stderr, the 95% interval's low and high, and ess."""
        low, high = self.interval()
        return self._frame(mean=self.mean, stderr=self.stderr, low=low, high=high, ess=self.ess)

    def _blocks(self) -> list[str | Table]:
        title = (
            f"Summary of {self.chains:,} chain{'s' * (self.chains != 1)} of {self.rounds:,} rounds,"
            f" after a burn-in of {self.burn_in:,} (suggested: {self.suggested_burn_in:,})"
        )
        columns = {
            "mean": list(map(with_error, self.mean[_SHOWN], self.stderr[_SHOWN])),
            "ess": [f"{ess:,.0f}" for ess in self.ess[_SHOWN]],
        }
        skipped = [f"Left out, as counters or integers: {', '.join(self.skipped)}."]
        return [title, *self._table(len(self.mean), columns), *(skipped if self.skipped else [])]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Extrapolation(Named):
    """Means of several runs, combined so that chosen parts of their bias cancel.

    Attributes:
        value: The weighted sum of the levels' means, shape (dim,).
        stderr: Its Monte Carlo standard error, shape (dim,), or None if that is unknown. The bias
            of the orders that were not cancelled is no part of it.
        degrees_of_freedom: Of `stderr`, shape (dim,), or None with it.
        weights: One per level, summing to 1.
        step_sizes: One per level, in the order given; empty for a jackknife.
        orders: The powers of the step size that cancel.
        paired: Whether the levels were combined chain by chain.
        method: "richardson" or "jackknife".
    """

    value: Array
    stderr: Array | None
    degrees_of_freedom: Array | None
    weights: Array
    step_sizes: Array
    orders: tuple[float, ...]
    paired: bool = False
    method: str = "richardson"

    def interval(self, level: float = 0.95) -> tuple[Array, Array]:
        """Return the lower and upper ends of a Student-t interval for each coordinate's value."""
        if self.stderr is None or self.degrees_of_freedom is None:
            raise DataError("This extrapolation has no standard error, so it has no interval.")
        return _interval(self.value, self.stderr, self.degrees_of_freedom, level)

    def to_frame(self) -> "pd.DataFrame":
        """Return one row per coordinate: value and, if known, stderr and the 95% low and high."""
        if self.stderr is None:
            return self._frame(value=self.value)
        low, high = self.interval()
        return self._frame(value=self.value, stderr=self.stderr, low=low, high=high)

    def _blocks(self) -> list[str | Table]:
        def listed(numbers: Array | Sequence[float]) -> str:
            return ", ".join(f"{number:.6g}" for number in numbers)

        errors = np.zeros_like(self.value) if self.stderr is None else self.stderr
        values = list(map(with_error, self.value[_SHOWN], errors[_SHOWN]))
        title = [
            f"Extrapolation from step sizes {listed(self.step_sizes)}",
            f"weights {listed(self.weights)}; orders cancelled: {listed(self.orders)}",
        ]
        if self.method == "jackknife":
            title = ["Jackknife: 2 whole − (first half + second half) / 2"]
        return [*title, *self._table(len(self.value), {"value": values})]


def _interval(centre: Array, stderr: Array, freedom: Array, level: float) -> tuple[Array, Array]:
    from scipy.special import stdtrit

    half_width = stderr * stdtrit(freedom, (1 + probability("level", level)) / 2)
    return centre - half_width, centre + half_width
