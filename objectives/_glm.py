"""What the regression objectives share: one score for each row, and a link."""

import dataclasses

import torch
from torch import Tensor

from fedbias import PooledFit, matvec

from ._inference import about_penalty, clustered
from ._table import TableModel


class GeneralizedLinear(TableModel):
    """A model with a canonical link, whose row gradient is (mean(a · θ + offset) − y) a."""

    select = TableModel.select  # which a new `batch_gradient` does not inherit

    def mean(self, score: Tensor) -> Tensor:
        """Return the expected target at the linear score."""
        raise NotImplementedError

    def variance(self, score: Tensor) -> Tensor:
        """Return the derivative of `mean`."""
        raise NotImplementedError

    def row_loss(self, score: Tensor, target: Tensor) -> Tensor:
        """Return a row's loss, whose derivative in the score is `mean` minus the target."""
        raise NotImplementedError

    def dispersion(self, residuals: Tensor) -> float:
        """Return the factor that turns `variance` into the target's variance."""
        return 1.0

    def batch_gradient(self, theta: Tensor, rows: Tensor) -> Tensor:
        """Return the gradients over the given rows alone."""
        places = rows + self._padding  # (clients, B)
        features = self._features.flatten(0, 1)[places]  # (clients, B, dim)
        score = (features * theta[:, None, :]).sum(-1)
        if self._offset is not None:
            score = score + self._offset.flatten()[places]
        target = self._target.flatten()[places] if self._target.ndim else self._target
        residuals = self.mean(score) - target
        return (residuals[..., None] * features).mean(1) + self._penalty * theta

    def loss(self, theta: Tensor) -> Tensor | None:
        """Return the clients' losses; None if a subclass changes `mean` and not `row_loss`."""
        if "row_loss" not in next(vars(c) for c in type(self).__mro__ if "mean" in vars(c)):
            return None
        penalty = (self._penalty * theta * theta).sum(-1) / 2
        return self._client_means(self.row_loss(self._score(theta), self._target)) + penalty

    def curvature(self, theta: Tensor) -> Tensor | None:
        """Return the Hessians, unless they are larger than the table itself."""
        if len(theta) * self.dim > len(self.owner):
            return None
        return self._information(theta) + torch.diag(self._penalty)

    def pooled_fit(self, optimum: Tensor) -> PooledFit:
        """Describe the fit. Each covariance is A⁻¹ V A⁻¹, with A the penalised Hessian.

        V is the variance of the pooled gradient: as the model gives it, as the rows show it
        (robust), or as the clients show it (clustered). If the table is a sample, A and the rows'
        variances are the sample's, and V is that of a mean over all of the sites' rows.
        """
        theta = optimum.expand(len(self.sizes), -1)
        score, sizes = self._score(theta), self.sizes.to(theta.dtype)
        weights = torch.full_like(sizes, 1 / len(sizes)) if self.weights is None else self.weights
        per_row, copies = self._pooled_shares(), self._copies()
        squared = per_row**2 / copies  # the sum of squared weights of the rows that one stands for
        features, used = self._features.flatten(0, 1), self._used > 0
        variance, residuals = self.variance(score), self.mean(score) - self._target

        def gram(row_weights: Tensor) -> Tensor:
            return (features.mT * row_weights.flatten()) @ features

        information, pull = gram(per_row * variance), self._penalty * optimum
        inverse = torch.linalg.inv(information + torch.diag(self._penalty))
        relative = copies * sizes.sum() / self.site_rows.sum()
        if self._is_plan:  # stand-ins have the residuals of the sites' rows, and so their freedom
            rows = sum(client["kept"] for client in self._report["clients"])
            relative *= (1 - self.dim / len(self.owner)) * rows / max(rows - self.dim, 1)
        dispersion = self.dispersion((residuals * relative.sqrt())[used])
        model = dispersion * inverse @ gram(squared * variance) @ inverse
        doubts = self._doubts(residuals[per_row > 0], variance[per_row > 0])
        doubts += about_penalty(information, pull, model.diagonal().sqrt(), self.coordinates or ())
        fit = PooledFit(model.cpu().numpy(), self._to_original, self._report, warnings=(*doubts,))
        if self._is_plan:  # the other errors would rest on moments that no summary holds
            return fit
        # A row's gradient is residual · features + pull.
        cross = (squared * residuals).flatten() @ features + squared.sum() * pull / 2
        shown = gram(squared * residuals**2) + cross.outer(pull) + pull.outer(cross)
        scores, by_site = (weights[:, None] * self.forward(theta))[weights > 0], None
        # Samples of the sites differ by chance more than the sites do.
        if len(scores) > 1 and not self._report.get("split") and (copies == 1).all():
            by_site = clustered(inverse, scores, int(sizes[weights > 0].sum())).cpu().numpy()
        robust = (inverse @ shown @ inverse).cpu().numpy()
        return dataclasses.replace(
            fit, robust_covariance=robust, clustered_covariance=by_site, ratio=self._ratio()
        )

    def _ratio(self) -> str | None:
        """Return what the exponential of a coefficient is called, if it means anything."""
        return None

    def _doubts(self, residuals: Tensor, variance: Tensor) -> list[str]:
        """Return a sentence for each way in which the rows contradict the model."""
        return []

    def _score(self, theta: Tensor) -> Tensor:
        score = matvec(self._features, theta.index_select(0, self._block_owner))
        return score if self._offset is None else score + self._offset

    def _gradient(self, theta: Tensor, place_weights: Tensor) -> Tensor:
        residuals = (self.mean(self._score(theta)) - self._target) * place_weights
        per_block = matvec(self._features.mT, residuals)
        return (self._penalty * theta).index_add(0, self._block_owner, per_block)

    def _information(self, theta: Tensor) -> Tensor:
        weights = self.variance(self._score(theta)) * self._used
        total = theta.new_zeros(len(theta), self.dim, self.dim)
        blocks = max(1, 2**20 // (self.dim * max(self.dim, weights.shape[1])))
        parts = (part.split(blocks) for part in (self._features, weights, self._block_owner))
        for features, weight, owner in zip(*parts, strict=True):
            total.index_add_(0, owner, (features * weight[..., None]).mT @ features)
        return total / self.sizes[:, None, None]
