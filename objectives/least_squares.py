"""Linear regression."""

import math

import torch
from torch import Tensor

import fedbias

from ._glm import GeneralizedLinear


@fedbias.register("least_squares")
class LeastSquares(GeneralizedLinear):
    """Linear regression on a table split by client: half the mean squared error, plus a penalty.

    Args:
        data: A DataFrame, arrays, a file or several; see `fedbias.data.read`. Or the sites'
            summaries, or their paths, to plan without their rows; see `fedbias.describe`.
        l2: The penalty ½ · l2 · |coefficients|², which spares the intercept.
        weights: "rows" (the optimum is the pooled fit), "equal", or one number per client: a
            list in the clients' order, or a dict or a Series by name.
        site_rows: If the table is a random sample of larger sites, their true numbers of rows, by
            name. Standard errors, epochs and the default weights then follow those.
        **table: `client`, `target`, `features` and the other options of `fedbias.data.read`.

    >>> table = {"site": [*"aabb"], "dose": [0, 1, 0, 1], "gain": [1, 4, 3, 6]}
    >>> model = LeastSquares(table, client="site", target="gain", standardize=False)
    >>> fedbias.predict(objective=model, noise="none").optimum.round(6)
    array([2., 3.])
    """

    outcome = "real"

    def mean(self, score: Tensor) -> Tensor:
        """Return the score itself."""
        return score

    def variance(self, score: Tensor) -> Tensor:
        """Return ones."""
        return torch.ones_like(score)

    def row_loss(self, score: Tensor, target: Tensor) -> Tensor:
        """Return half the squared error."""
        return (score - target).square() / 2

    def dispersion(self, residuals: Tensor) -> float:
        """Return the residual variance, or NaN where no degree of freedom is left for it."""
        freedom = len(residuals) - self.dim
        return float(residuals.square().sum()) / freedom if freedom > 0 else math.nan
