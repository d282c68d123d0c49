"""The contracts of an objective, and of one that is a mean over rows of data."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fedbias._base import memory, validate
from fedbias._base.errors import PluginError, SettingError
from fedbias._base.storage.record import Record
from fedbias._base.validate import Array

from .calls import blaming
from .plugin import Plugin

# The optional members of an objective, and the methods that each must agree with.
_CLAIMS = {
    "loss": ("forward",),
    "select": ("forward", "batch_gradient"),
    "unique_optimum": ("forward",),
    "as_trained": ("forward", "batch_gradient"),
}


@dataclass(frozen=True, eq=False)
class PooledFit(Record):
    """What a statistician needs beside a bias: the pooled fit's uncertainty, units and rows.

    Attributes:
        covariance: (dim, dim). The sampling covariance of the optimum, in working units.
        to_original: (dim, dim). Maps coefficients in working units to the table's own units.
        report: The target, its positive class, and the rows read, dropped and kept per client.
        robust_covariance: The same without trusting the model's variance (the sandwich), or None.
        clustered_covariance: The same if the clients are a sample of sites, or None.
        ratio: What the exponential of a coefficient is called, such as "odds ratio", or None.
        warnings: What a reader of the fit should know, such as overdispersion.
    """

    covariance: Array
    to_original: Array
    report: dict[str, Any]
    robust_covariance: Array | None = None
    clustered_covariance: Array | None = None
    ratio: str | None = None
    warnings: tuple[str, ...] = ()

    @property
    def stderr(self) -> Array:
        """The standard error of each coefficient of the pooled fit, in working units."""
        return np.sqrt(np.diag(self.covariance))

    @property
    def robust_stderr(self) -> Array | None:
        """The standard errors of `robust_covariance`."""
        return _deviations(self.robust_covariance)

    @property
    def clustered_stderr(self) -> Array | None:
        """The standard errors of `clustered_covariance`."""
        return _deviations(self.clustered_covariance)


def _deviations(covariance: Array | None) -> Array | None:
    # Round-off can leave a variance of zero just below it.
    return None if covariance is None else np.sqrt(np.maximum(np.diag(covariance), 0))


class Objective(Plugin):
    """The clients' exact gradients, all at once. A subclass defines `forward`.

    One that overrides its parent's `forward` inherits neither `select` nor `unique_optimum`, nor
    a built-in's `loss`.

    Args:
        dim: The number of coordinates.
        clients: The number of clients, where they differ. None means any number of identical ones.
        weights: The clients' weights, scaled here to sum to 1. Equal by default.

    Attributes:
        defaults: Settings to use where the caller gives none, such as {"step_size": 0.1}.
        coordinates: A name for each coordinate, or None.
        advice: What to change when the problem is too ill-conditioned, for error messages.
        initial_point: (dim,). Where the search for the optimum begins, if not at the origin.
            It is a plain attribute, not a buffer.
        unique_optimum: Whether descent ends at one point wherever it begins, as on a convex loss.
            The search may then take longer steps, and its result is not called local. Without it,
            a forecast that has `evaluate` seeks no optimum.
        parameter_shapes: A (name, shape) for each run of coordinates that belong together, or None.
        search_obstacle: Why no optimum should be sought, with the way out; or "".
        compute_dtype: Of what `as_trained` returns: the dtype in which plain local steps are taken.
        draws_random_numbers: Of what `as_trained` returns: whether its gradients draw from torch's
            generator, as dropout does. A simulation then seeds that for every step.
    """

    defaults: Mapping[str, Any] = MappingProxyType({})
    coordinates: Sequence[str] | None = None
    advice: str = "rescale the coordinates or add a penalty to the objective"
    initial_point: Tensor | None = None
    unique_optimum: bool = False
    parameter_shapes: Sequence[tuple[str, tuple[int, ...]]] | None = None
    search_obstacle: str = ""
    compute_dtype: torch.dtype = torch.float64
    draws_random_numbers: bool = False
    weights: Tensor | None

    def __init_subclass__(cls, **options: Any) -> None:
        """Withdraw what a parent says of its gradients from a class that changes them."""
        super().__init_subclass__(**options)

        def depth(name: str) -> float:
            return next((i for i, c in enumerate(cls.__mro__) if name in vars(c)), math.inf)

        for claim, subjects in _CLAIMS.items():
            owner = next(c for c in cls.__mro__ if claim in vars(c))
            # A user's own `loss` may be the very thing that the new `forward` differentiates.
            spared = claim == "loss" and not owner.__module__.startswith("fedbias.")
            if not spared and owner is not Objective and min(map(depth, subjects)) < depth(claim):
                setattr(cls, claim, getattr(Objective, claim))

    def __setattr__(self, name: str, value: Any) -> None:
        """Let a module that is kept as `self.loss`, say, hide the optional method of that name."""
        super().__setattr__(name, value)
        if name in _CLAIMS and isinstance(value, torch.nn.Module):
            vars(self)[name] = value

    def __init__(self, dim: int = 1, clients: int | None = None, weights: object = None) -> None:
        super().__init__()
        self.dim = validate.count("dim", dim)
        self.clients = None if clients is None else validate.count("clients", clients)
        self.register_buffer("weights", None if weights is None else self._normalised(weights))
        if self.weights is not None:
            self.clients = len(self.weights)

    def forward(self, theta: Tensor) -> Tensor:
        """Return client c's gradient at `theta[c]` in row c; both are (clients, dim)."""
        raise NotImplementedError("an objective must define forward(theta)")

    def curvature(self, theta: Tensor) -> Tensor | None:
        """Optionally return the clients' Hessians, (clients, dim, dim).

        It only saves time, where a gradient costs much more than a product with a Hessian.
        """
        return None

    def loss(self, theta: Tensor) -> Tensor | None:
        """Optionally return client c's loss at `theta[c]`, (clients,), up to a constant.

        Its gradient must be `forward`.
        """
        return None

    def select(self, clients: Tensor) -> "Objective | None":
        """Optionally return the objective of some clients, at a cost that ignores the others.

        `clients` is (k,), int64, and may repeat. The result's `forward` maps (k, dim) to (k, dim),
        and its `batch_gradient` takes the whole objective's row numbers; nothing else is asked of
        it. This runs under `vmap` and while tracing, so it may use only tensor operations on
        `clients`; see `narrowed`.
        """
        return self if self.clients is None else None

    def as_trained(self) -> "Objective | None":
        """Optionally return the objective as a training loop computes it, for finite runs.

        Only its gradients and `select` are used, and they are trusted. They need not be smooth or
        exact, nor a mean over rows, and must have the dtype of `theta`: float64 or `compute_dtype`.
        """
        return None

    def narrowed(self, clients: Tensor, *buffers: str) -> Self:
        """Return a shallow copy whose named buffers hold only the rows of `clients`."""
        light = copy.copy(self)
        rows = {name: getattr(self, name).index_select(0, clients) for name in buffers}
        vars(light).update(clients=len(clients), _buffers=self._buffers | rows | {"weights": None})
        return light

    @staticmethod
    def require_memory(size: float, what: str, remedy: str) -> None:
        """Raise `SettingError` if `what`, of `size` bytes, is more than the machine can hold."""
        memory.require(torch.device("cpu"), size, what, remedy)

    def pooled_fit(self, optimum: Tensor) -> PooledFit | None:
        """Optionally describe the statistical fit whose coefficients are `optimum`."""
        return None

    def for_evaluation(self, x: Tensor) -> Any:
        """Return what `evaluate` receives for one run's estimate, (dim,): by default an array."""
        return x.cpu().numpy()

    def options(self) -> dict[str, object]:
        """Leave out the number of clients, which results state anyway."""
        return {name: value for name, value in super().options().items() if name != "clients"}

    def _normalised(self, weights: object) -> Tensor:
        values = torch.from_numpy(validate.array("weights", _by_number(weights)))
        if values.ndim != 1 or len(values) != (self.clients or len(values)):
            each = "each client" if self.clients is None else f"each of the {self.clients} clients"
            raise SettingError(
                f"weights must hold one number for {each}, not shape {tuple(values.shape)}."
            )
        if (values < 0).any():
            raise SettingError(f"weights must not be negative, but one is {values.min():g}.")
        if not values.sum() > 0:
            raise SettingError("weights must not all be zero.")
        return values / values.sum()


def named_shapes(objective: Objective) -> tuple[tuple[str, tuple[int, ...]], ...] | None:
    """Return the objective's `parameter_shapes` as plain values."""
    if objective.parameter_shapes is None:
        return None
    with blaming(objective, "parameter_shapes"):
        shapes = tuple((str(n), tuple(map(int, shape))) for n, shape in objective.parameter_shapes)
    if (total := sum(math.prod(shape) for _, shape in shapes)) != objective.dim:
        raise PluginError(
            f"{type(objective).__name__}.parameter_shapes must hold dim={objective.dim} numbers in "
            f"all, not {total}."
        )
    return shapes


def _by_number(weights: Any) -> object:
    """Put weights that have labels, as a dict's or a pandas Series's, in the clients' order."""
    if not hasattr(weights, "keys"):
        return weights
    if set(weights.keys()) != set(range(len(weights))):
        raise SettingError(
            "weights has labels, but this objective's clients have only the numbers 0 to "
            f"{len(weights) - 1}; label them so, or give a list in the clients' order."
        )
    return [weights[client] for client in range(len(weights))]


class RowObjective(Objective):
    """An objective in which each client's gradient is a mean over its rows of data.

    Rows are numbered from 0, client after client. Minibatch noise needs this contract.

    Attributes:
        sizes: (clients,). The number of rows of each client.
        first_row: (clients,). The number of each client's first row.
        owner: (rows,). The client of each row.
    """

    sizes: Tensor
    first_row: Tensor
    owner: Tensor

    def __init__(self, dim: int, sizes: Sequence[int], weights: object = None) -> None:
        super().__init__(dim, len(sizes), weights)
        counts = torch.tensor([validate.count("a client's size", size) for size in sizes])
        self.register_buffer("sizes", counts)
        self.register_buffer("first_row", counts.cumsum(0) - counts)
        self.register_buffer("owner", torch.repeat_interleave(counts))

    @property
    def site_rows(self) -> Tensor:
        """(clients,). The rows that each client really has: more than `sizes` for a sample."""
        return self.sizes

    def dealt(self, order: Tensor) -> "RowObjective | None":
        """Optionally return a copy whose row k holds the data of row `order[k]`, for `explain`."""
        return None

    def batch_gradient(self, theta: Tensor, rows: Tensor) -> Tensor:
        """Return the gradients, (clients, dim), with the mean taken over `rows`, (clients, B)."""
        raise NotImplementedError("a row objective must define batch_gradient(theta, rows)")

    def short_batch_gradient(self, theta: Tensor, rows: Tensor, lengths: Tensor) -> Tensor | None:
        """Optionally return `batch_gradient` for the first `lengths`, (clients,), of the rows.

        It is needed only where a batch's gradient is not the mean of its rows'.
        """
        return None

    def weighted_gradient(self, theta: Tensor, row_weights: Tensor) -> Tensor:
        """Return the gradients under `row_weights`, (rows,), which sum to 1 within each client."""
        raise NotImplementedError("a row objective must define weighted_gradient(theta, weights)")
