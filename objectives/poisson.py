"""Poisson regression."""

import torch
from torch import Tensor

import fedbias

from ._glm import GeneralizedLinear
from ._inference import about_dispersion


@fedbias.register("poisson")
class Poisson(GeneralizedLinear):
    """Poisson regression on a table split by client: the mean of μ − y log μ, plus a penalty.

    The expected count is μ = exposure · exp(score). Name the exposure's column with `exposure=`.

    Args:
        data: A DataFrame, arrays, a file or several; see `fedbias.data.read`.
        l2: The penalty ½ · l2 · |coefficients|², which spares the intercept.
        weights: "rows" (the optimum is the pooled fit), "equal", or one number per client: a
            list in the clients' order, or a dict or a Series by name.
        site_rows: If the table is a random sample of larger sites, their true numbers of rows, by
            name. Standard errors, epochs and the default weights then follow those.
        **table: `client`, `target`, `features` and the other options of `fedbias.data.read`.

    >>> table = {"site": [*"aabb"], "dose": [0, 1, 0, 1], "falls": [1, 5, 3, 7]}
    >>> model = Poisson(table, client="site", target="falls", standardize=False)
    >>> fedbias.predict(objective=model, noise="none").optimum.round(3)  # log 2 and log 3
    array([0.693, 1.099])
    """

    outcome = "count"

    def mean(self, score: Tensor) -> Tensor:
        """Return the expected count."""
        return torch.exp(score)

    def row_loss(self, score: Tensor, target: Tensor) -> Tensor:
        """Return μ − y log μ."""
        return torch.exp(score) - target * score

    def variance(self, score: Tensor) -> Tensor:
        """Return the expected count, which is its variance too."""
        return torch.exp(score)

    def _ratio(self) -> str | None:
        return "rate ratio" if type(self).mean is Poisson.mean else None

    def _doubts(self, residuals: Tensor, variance: Tensor) -> list[str]:
        plain = type(self).dispersion is GeneralizedLinear.dispersion
        return about_dispersion(residuals, variance, self.dim) if plain else []

    def _check_fit_exists(self, rows: fedbias.data.Dataset) -> None:
        self._refuse_separation(rows, -1.0 * (rows.target == 0), "the counts are all zero")
