"""Logistic regression."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

import fedbias

from ._glm import GeneralizedLinear


@fedbias.register("logistic")
class Logistic(GeneralizedLinear):
    """Logistic regression on a table split by client: the mean log-loss, plus a penalty.

    Args:
        data: A DataFrame, arrays, a file or several; see `fedbias.data.read`. Or the sites'
            summaries, or their paths, to plan without their rows; see `fedbias.describe`.
        l2: The penalty ½ · l2 · |coefficients|², which spares the intercept.
        weights: "rows" (the optimum is the pooled fit), "equal", or one number per client: a
            list in the clients' order, or a dict or a Series by name.
        site_rows: If the table is a random sample of larger sites, their true numbers of rows, by
            name. Standard errors, epochs and the default weights then follow those.
        **table: `client`, `target`, `features` and the other options of `fedbias.data.read`.

    >>> table = {"site": [*"aaabbb"], "dose": [0, 0, 1, 0, 1, 1], "cured": [0, 1, 1, 0, 0, 1]}
    >>> model = Logistic(table, client="site", target="cured", standardize=False)
    >>> fedbias.predict(objective=model, noise="none").optimum.round(3)  # log ½ and log 4
    array([-0.693,  1.386])
    """

    outcome = "binary"

    def mean(self, score: Tensor) -> Tensor:
        """Return the probability of the positive class."""
        return torch.sigmoid(score)

    def row_loss(self, score: Tensor, target: Tensor) -> Tensor:
        """Return the log-loss."""
        return -logsigmoid((2 * target - 1) * score)

    def variance(self, score: Tensor) -> Tensor:
        """Return p (1 − p)."""
        return torch.sigmoid(score) * torch.sigmoid(-score)

    def _ratio(self) -> str | None:
        return "odds ratio" if type(self).mean is Logistic.mean else None

    def _check_fit_exists(self, rows: fedbias.data.Dataset) -> None:
        self._refuse_separation(rows, 2 * rows.target - 1, "the classes do not overlap")

    def _stored(self, features: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        if type(self).mean is not Logistic.mean:  # another link need not be symmetric
            return features, target
        # A negative row has the loss of its positive mirror image, so no step reads a target.
        return features.mul_(2 * target[..., None] - 1), target.new_ones(())
