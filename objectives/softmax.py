"""Softmax regression."""

import warnings

import numpy as np
import torch
from torch import Tensor

import fedbias
from fedbias import DataWarning, PooledFit, matvec

from ._table import TableModel

_LARGEST_FIT = 2000  # coefficients, up to which a result holds dim by dim matrices
_LARGEST_COVARIANCE = 400  # and up to which the covariance is worked out
_AT_ONCE = 2**20  # numbers in the rows' gradients, while it is
_HELD = 16  # copies of the scores, and of each block's coefficients, in a pass and its derivative


@fedbias.register("softmax")
class Softmax(TableModel):
    """Several classes in a table split by client: the mean cross-entropy, plus a penalty.

    x holds the coefficients class after class. Adding one number to a feature's coefficient in
    every class changes no probability. A penalty settles that choice; coefficients that have none
    are made to sum to zero over the classes, as scikit-learn's do, by a term that is zero there.

    Args:
        data: A DataFrame, arrays, a file or several; see `fedbias.data.read`. Or the sites'
            summaries, or their paths, to plan without their rows; see `fedbias.describe`.
        l2: The penalty ½ · l2 · |coefficients|², which spares the intercepts.
        weights: "rows" (the optimum is the pooled fit), "equal", or one number per client: a
            list in the clients' order, or a dict or a Series by name.
        site_rows: If the table is a random sample of larger sites, their true numbers of rows, by
            name. Standard errors, epochs and the default weights then follow those.
        **table: `client`, `target`, `features` and the other options of `fedbias.data.read`.

    Attributes:
        classes: The classes' names, in the order of x.

    >>> table = {"site": [*"aaabbb"], "size": [1, 2, 3, 2, 3, 5], "kind": [*"xyzzxy"]}
    >>> Softmax(table, client="site", target="kind", l2=0.1).coordinates[:3]
    ('x:intercept', 'x:size', 'y:intercept')
    """

    outcome = "classes"
    classes: tuple[str, ...]
    select = TableModel.select  # which a new `batch_gradient` does not inherit

    _pin: Tensor  # (features,): the curvature given to the mean over classes

    def batch_gradient(self, theta: Tensor, rows: Tensor) -> Tensor:
        """Return the gradients over the given rows alone."""
        places, coefficients = rows + self._padding, self._by_class(theta)
        features = self._features.flatten(0, 1)[places]  # (clients, B, features)
        residuals = (features @ coefficients.mT).softmax(-1) - self._target.flatten(0, 1)[places]
        return (self._pull(coefficients) + (residuals / rows.shape[-1]).mT @ features).flatten(-2)

    def loss(self, theta: Tensor) -> Tensor:
        """Return the clients' losses, with the penalty."""
        coefficients = self._by_class(theta)
        losses = -(self._scores(coefficients).log_softmax(-1) * self._target).sum(-1)
        return (
            self._client_means(losses) + (self._pull(coefficients) * coefficients).sum((1, 2)) / 2
        )

    def pooled_fit(self, optimum: Tensor) -> PooledFit | None:
        """Describe the fit: its standard errors up to 400 coefficients, its units up to 2,000."""
        if self.dim > _LARGEST_FIT:
            return None
        to_original = np.kron(np.eye(len(self.classes)), self._to_original).astype(float)
        if self.dim > _LARGEST_COVARIANCE and not self._is_plan:  # a plan has no other measure
            return PooledFit(np.full_like(to_original, np.nan), to_original, self._report)
        coefficients = self._by_class(optimum.expand(len(self.sizes), -1))
        chances = self._scores(coefficients).softmax(-1)
        hessian, variance = optimum.new_zeros(2, self.dim, self.dim)
        shares = self._pooled_shares()[..., None]
        stacks = (self._features, chances, shares, shares**2 / self._copies()[..., None])
        parts = (stack.flatten(0, 1).split(_AT_ONCE // self.dim) for stack in stacks)
        for features, chance, share, squared in zip(*parts, strict=True):
            # A row's Hessian is (diag p − p pᵀ) ⊗ a aᵀ.
            spread = chance[:, :, None] * features[:, None, :]
            for total, weight in ((hessian, share), (variance, squared)):
                total += torch.block_diag(*torch.einsum("rkf,rg->kfg", spread, weight * features))
                total -= (weight * spread.flatten(1)).T @ spread.flatten(1)
        axes = torch.eye(self.dim, dtype=optimum.dtype, device=optimum.device)
        inverse = torch.linalg.inv(hessian + self._pull(self._by_class(axes)).flatten(-2))
        return PooledFit((inverse @ variance @ inverse).cpu().numpy(), to_original, self._report)

    def _by_class(self, theta: Tensor) -> Tensor:
        return torch.unflatten(theta, -1, (len(self.classes), -1))

    def _pull(self, coefficients: Tensor) -> Tensor:
        """Return the gradient of the penalty and of the pin."""
        return self._penalty * coefficients + self._pin * coefficients.mean(-2, keepdim=True)

    def _scores(self, coefficients: Tensor) -> Tensor:
        """Return (blocks, block size, classes)."""
        own = coefficients.index_select(0, self._block_owner)
        return torch.vmap(matvec, (None, 1), 2)(self._features, own)

    def _gradient(self, theta: Tensor, place_weights: Tensor) -> Tensor:
        coefficients = self._by_class(theta)
        residuals = self._scores(coefficients).softmax(-1) - self._target
        per_block = torch.vmap(matvec, (None, 2), 1)(
            self._features.mT, residuals * place_weights[..., None]
        )
        return self._pull(coefficients).index_add(0, self._block_owner, per_block).flatten(-2)

    def _coordinates(self, rows: fedbias.data.Dataset) -> tuple[str, ...]:
        (count, width), classes = rows.features.shape, len(rows.classes)
        self.require_memory(
            8.0 * _HELD * classes * (count + 5 * len(rows.sizes) * width),
            f"A model of {classes:,} classes and {width:,} features on {count:,} rows",
            "merge rare classes, or use fewer features",
        )
        self.classes = rows.classes
        self.parameter_shapes = tuple((name, (width,)) for name in rows.classes)
        return tuple(f"{name}:{feature}" for name in rows.classes for feature in rows.coordinates)

    def _lay_out(self, rows: fedbias.data.Dataset) -> None:
        super()._lay_out(rows)
        # This is the curvature of the other directions at x = 0, so the pin sets no time scale.
        squares = torch.einsum("bpf,bpf,bp->f", *[self._features] * 2, self._pooled_shares())
        self.register_buffer("_pin", (self._penalty == 0) * squares / len(self.classes))
        lost = [client["dropped"] for client in self._report["clients"]]
        if self.dim > _LARGEST_FIT and (any(lost) or self._report["rows_without_client"]):
            # So large a model has no pooled fit, which would report them.
            notes = "; ".join(self._report["notes"])
            warnings.warn(f"Some rows were left out: {notes!r}.", DataWarning, stacklevel=3)

    def _stored(self, features: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        return features, (target[..., None] == torch.arange(len(self.classes))).double()

    def _check_fit_exists(self, rows: fedbias.data.Dataset) -> None:
        # Classes can be separable in other ways too, which the search for the optimum meets.
        for number, name in enumerate(self.classes):
            signs = 2.0 * (rows.target == number) - 1
            self._refuse_separation(rows, signs, f"the class {name!r} does not overlap the others")
