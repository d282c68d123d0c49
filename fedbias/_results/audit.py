"""What `audit` returns."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fedbias._base.errors import SettingError
from fedbias._base.formatting import rounded
from fedbias._base.validate import Array

from .blocks import Block, Cells, Columns, Note, Verdict
from .pooled import Biased

# Why an audit has not converged, and what it then says.
UNFINISHED, NOT_CONVEX, NOISY, ROUND_OFF = "unfinished", "not convex", "noisy", "round-off"
_ADVICE = {
    UNFINISHED: "The search did not finish. Allow more with queries=, or rescale the features. "
    "Without a penalty, the loss may have no optimum.",
    NOT_CONVEX: "The answers fit no convex loss. Either it is not convex, and may have many "
    "optima, or the gradient is not that of the loss.",
    NOISY: "Two answers about one point differed. Use all rows, and turn off dropout and noise.",
    ROUND_OFF: "The loss is so flat in some direction that round-off hides its optimum, if it has "
    "one. Compute in float64, rescale the features, or add a penalty.",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Audit(Biased):
    """How far a model is from the optimum of the pooled loss, all in the model's own units.

    Attributes:
        bias: The model minus `corrected`, as a vector in the order of `coordinates`.
        optimum: `corrected`, as such a vector.
        excess_loss: The model's loss minus that of `corrected`; from summaries, for one row.
        error: How far `corrected` may still be from the optimum, as a Euclidean distance like
            `norm`. It is infinite if that is not known.
        reason: Why it has not converged: "unfinished", "not convex", "noisy" or "round-off".
        queries: The calls of `ask`; 1 for one exchange of summaries.
    """

    excess_loss: float
    error: float
    reason: str = ""
    queries: int = 1
    # Enough to rebuild a state dict: the shapes of the entries in the vector, and the others.
    _shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    _others: dict[str, np.ndarray] | None = None
    _tensors: bool = False

    _DERIVED = ("norm", "converged")

    @property
    def norm(self) -> float:
        """The Euclidean norm of `bias`."""
        return float(np.linalg.norm(self.bias))

    @property
    def converged(self) -> bool:
        """Whether `corrected` can stand for the optimum. If not, `reason` says why."""
        return not self.reason

    @functools.cached_property
    def corrected(self) -> Any:
        """The optimum's estimate, in the model's form; from summaries, an array."""
        import torch

        entries = (self.unflatten(self.optimum) if self._shapes else {}) | (self._others or {})
        found = {k: torch.tensor(v) if self._tensors else v for k, v in entries.items()}
        return found if self._others is not None else next(iter(found.values()), self.optimum)

    def unflatten(self, vector: Array) -> dict[str, Array]:
        """Cut a vector such as `bias` into the model's entries."""
        return unflatten(vector, self._shapes or dict.fromkeys(self.coordinates, ()))

    def in_units(self, units: str) -> Self:
        """Return this, since an audit has only the model's own units."""
        if units not in (self.units, "original"):
            raise SettingError(f"An audit is in the model's own units, not in {units!r} ones.")
        return self

    def _values(self) -> dict[str, Any]:
        return super()._values() | {"corrected": self.optimum}

    def _frame(self) -> dict[str, Any]:
        own = {"model": self.optimum + self.bias, "corrected": self.optimum, "bias": self.bias}
        return {"coordinate": self.coordinates} | own | self._against_fit()

    def _title(self) -> str:
        return f"Audit of {len(self.bias):,} parameters by {self.queries:,} queries"

    def _blocks(self) -> Iterator[Block]:
        model = self.optimum + self.bias
        columns: Columns = {"model": Cells(rounded, model)}
        columns["corrected"] = Cells(rounded, self.optimum)
        if self.converged:
            yield Verdict(
                f"The model is {self.norm:.4g} from the pooled optimum, give or take "
                f"{self.error:.2g}, and its loss is {self.excess_loss:.3g} higher."
            )
        else:
            yield Verdict(
                "The distance to the pooled optimum is not known. The best point that was found "
                f"is {self.norm:.4g} from the model, and its loss is {self.excess_loss:.3g} lower."
            )
        yield self._by_coordinate(columns | {"bias": Cells("{:.4g}".format, self.bias)})
        yield Note(_ADVICE.get(self.reason, ""), warning=True)
        if self.converged:
            yield Note(
                "Queries see only the way that was taken. If the loss is not convex elsewhere, "
                "this optimum is a local one. A direction far flatter than all others can be "
                f"missed{'' if self.settings['thorough'] else '; thorough=True searches longer'}."
            )


def unflatten(vector: Array, shapes: dict[str, tuple[int, ...]]) -> dict[str, Array]:
    """Cut a vector into arrays of the given shapes."""
    parts = np.split(vector, np.cumsum([*map(math.prod, shapes.values())])[:-1])
    return {name: part.reshape(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
