"""A control variate for a sampled shift: the balance of x's second moment.

Where x has few coordinates, most of the sampling error is that of their sampled covariance. In the
stationary law, R = E[x′ x′ᵀ | δ] − x xᵀ has mean zero, and its sampled mean shows that error. Any
fixed linear function of R may be added, so treating x as a state of its own loses only precision.
"""

from typing import Self

import torch
from torch import Tensor

from fedbias._analysis.linearise.derivative import second_derivatives
from fedbias._analysis.steady_state.outcomes import SteadyState
from fedbias._base.random.probes import Probe
from fedbias._model.round.scenarios import Scenarios

from . import given
from .effort import PATIENCE, REPLICATES
from .refusals import differentiable, differentiating

LARGEST_DIM = 32  # the solve has dim² unknowns; and so many coordinates average out by themselves
_WORK = PATIENCE  # of its set-up, as counted; shared local steps make it a fraction of that
_PASSES = 3  # rounds that a product with a derivative is worth, and as many again for a second


class VarianceControl:
    """Sums R for each group of chains, each with a sample of the events of its own."""

    def __init__(self, steady: SteadyState, point: Tensor, seed: int) -> None:
        flat, dim, found = steady.flat, steady.flat.dim, []
        for group in range(1 if flat.scenarios.exact else REPLICATES):
            sample = flat.scenarios
            if not sample.exact:
                sample = Scenarios.balanced(flat.dynamics, sample.size, Probe.CONTROL, seed, group)
            slopes, injected = given.slopes(flat.averaging(sample), point, dim)
            chances = sample.draws[1][:, None, None]
            found.append((slopes * chances.sqrt(), injected, (slopes * chances).sum(0)[:, :dim]))
        slopes, self._injected, own = (torch.stack(part) for part in zip(*found, strict=True))
        self._slopes, self._own = slopes.flatten(1, 2), own.mean(0).contiguous()
        # Polarisation: the second derivative along each sum of two coordinates gives them all.
        axes = torch.eye(dim, flat.size, dtype=point.dtype, device=point.device)
        j, k = torch.triu_indices(dim, dim, device=point.device)
        along = second_derivatives(flat, point, axes[j] + axes[k], None)
        along = differentiable(steady)[0].respond(along)
        bends = along.new_zeros(dim, dim, dim).index_put((j, k), along).index_put((k, j), along)
        alone = bends.diagonal().mT / 4
        self._bends = (bends - alone[:, None] - alone[None]) / 2
        self._total, self._count = point.new_zeros(REPLICATES, dim, dim), 0

    @classmethod
    def if_affordable(cls, steady: SteadyState, point: Tensor, seed: int) -> Self | None:
        """Return the control, unless it would cost more than the chains that it saves."""
        flat, dim = steady.flat, steady.flat.dim
        cost, scenarios = flat.profile.smooth_cost, flat.scenarios.size
        rows = dim * (dim + 1 + (1 if flat.scenarios.exact else REPLICATES))
        each_round = scenarios * dim * flat.size
        if dim > LARGEST_DIM or _PASSES * cost.work(rows * scenarios) > _WORK:
            return None
        if each_round > _PASSES * cost.work(REPLICATES) / REPLICATES:
            return None
        with differentiating():
            control = cls(steady, point, seed)
        return control if torch.linalg.eigvals(control._own).abs().max() < 1 else None

    def add(self, states: Tensor, residuals: Tensor) -> None:
        """Count the chains' δ, and the r of the events that they meet next; (chains, size)."""
        dim = len(self._own)
        states, residuals = (
            rows.unflatten(0, (-1, REPLICATES)).transpose(0, 1) for rows in (states, residuals)
        )
        moved = (states @ self._slopes.mT).reshape(REPLICATES, -1, dim)
        for rows, sign in ((moved, 1), (residuals[..., :dim], 1), (states[..., :dim], -1)):
            self._total.baddbmm_(rows.mT, rows, alpha=sign)
        self._count += states.shape[1]

    def corrections(self) -> tuple[Tensor, Tensor]:
        """Return what to add to each group's covariance of x, in its scales, and to its shift."""
        balance = self._total / self._count + self._injected
        step = torch.kron(self._own, self._own)
        identity = torch.eye(len(step), dtype=step.dtype, device=step.device)
        missing = torch.linalg.solve(identity - step, balance.flatten(1).mT).mT
        return missing.reshape(balance.shape), missing @ self._bends.flatten(0, 1) / 2
