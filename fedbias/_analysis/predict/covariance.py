"""The stationary covariance of the linearised round, as a matrix.

Σ = E[J Σ Jᵀ] + E[r rᵀ] + E[G Gᵀ]
"""

import torch
from torch import Tensor

from fedbias._analysis.linearise import krylov
from fedbias._analysis.steady_state.outcomes import SteadyState
from fedbias._analysis.steady_state.refusals import diverged
from fedbias._base.errors import DivergenceError, PredictionError
from fedbias._base.random.probes import Probe

from . import given
from .refusals import USE_RUN, differentiable, finite, solved

_CONSERVED = 1e-7  # of a random function of the state: a smaller conserved part is a solve's error
_DOUBLINGS = 60  # they cover more rounds than float64 can resolve
_DIED_OUT = 1e-10  # the norm of a power of J whose square no longer adds anything
_LEAK = 1e-8  # of the injected variance; round-off puts less into what is conserved
_NEGATIVE = 1e-6  # of the largest eigenvalue of Σ; round-off makes none so far below zero


class Lyapunov:
    """Solves Σ = E[J Σ Jᵀ] + Q at a steady state's fixed point.

    Attributes:
        injected: The round's own Q, E[r rᵀ] + E[G Gᵀ].
        conserved: Orthonormal rows that span the conserved quantities.
    """

    def __init__(self, steady: SteadyState) -> None:
        self._steady, self.conserved = steady, _conserved_directions(steady)
        chances = steady.flat.scenarios.draws[1]
        jacobians, self.injected = _derivatives(steady)
        mean = torch.tensordot(chances, jacobians, 1)
        self._scatter = (jacobians - mean) * chances.sqrt()[:, None, None]
        self._is_random = bool(self._scatter.any())
        # The noise never moves what is conserved, so J may forget it.
        self._jacobian = mean - (mean @ self.conserved.mT) @ self.conserved
        leak = (self.conserved @ self.injected * self.conserved).sum()
        if steady.flat.dynamics.events and leak > _LEAK * self.injected.trace():
            reason = "nothing pulls the state back along some direction, so it wanders"
            raise diverged(steady.problem, reason, "a smaller step size would not change that")

    def __call__(self, injected: Tensor) -> Tensor:
        """Return Σ for the symmetric Q that is `injected`."""
        plain = self._summed(injected)
        if not self._is_random:
            return plain

        def operator(rows: Tensor) -> Tensor:
            return rows - self._summed(self._scattered(rows.reshape(plain.shape))).reshape(1, -1)

        return solved(krylov.solve(operator, plain.reshape(1, -1))).reshape(plain.shape)

    def stationary(self) -> tuple[Tensor, Tensor]:
        """Return the round's Σ, and the covariance of what each round adds to the mean map."""
        covariance = self(self.injected)
        if self._is_random:
            require_positive(self._steady, covariance)
            return covariance, self.injected + self._scattered(covariance)
        return covariance, self.injected

    def _scattered(self, covariance: Tensor) -> Tensor:
        return torch.einsum("sik,sjk->ij", self._scatter @ covariance, self._scatter)

    def _summed(self, injected: Tensor) -> Tensor:
        """Sum Jᵏ Q Jᵏᵀ for the mean J, by doubling."""
        total, power = injected, self._jacobian
        for _ in range(_DOUBLINGS):
            total, power = total + power @ total @ power.mT, power @ power
            if power.norm() < _DIED_OUT:
                return torch.add(total, total.mT) / 2
        raise PredictionError(f"The stationary covariance does not converge; {USE_RUN}.")


def require_positive(steady: SteadyState, covariance: Tensor) -> None:
    """Refuse a solution with a negative variance, which only a growing second moment gives."""
    values = torch.linalg.eigvalsh(covariance)
    if values[0] < -_NEGATIVE * values[-1].abs():
        raise growing(steady)


def growing(steady: SteadyState) -> DivergenceError:
    """Word the error for a round whose random J undoes the contraction by its mean."""
    reason = "the mean is stable, but the second moment grows"
    return diverged(steady.problem, reason, "lower step_size")


def _derivatives(steady: SteadyState) -> tuple[Tensor, Tensor]:
    """Return each scenario's J, (scenarios, size, size), and E[r rᵀ] + E[G Gᵀ]."""
    flat, point, size = steady.flat, steady.point, steady.flat.size
    identity = torch.eye(size, dtype=point.dtype, device=point.device)
    events, chances = flat.scenarios.draws
    if not events:
        derivative = differentiable(steady)[1]
        gains = finite(derivative.noise_transposed(identity), "derivative in the noise")
        return derivative.state_transposed(identity)[None], gains @ gains.mT
    jacobians, injected = given.slopes(flat, point, size)
    residuals = given.residuals(flat, point) * chances.sqrt()[:, None]
    return jacobians, injected + residuals.mT @ residuals


def _conserved_directions(steady: SteadyState) -> Tensor:
    count, linear = steady.flat.dim + 1, differentiable(steady)[0].linear
    while True:
        probes = steady.flat.random(count, Probe.CONSERVED_SPAN)
        _, values, vectors = torch.linalg.svd(solved(linear.split(probes)), full_matrices=False)
        real = values > _CONSERVED * max(float(values[0]), 1.0)
        if not real.all() or count >= steady.flat.size:
            return vectors[real]  # type: ignore[no-any-return]
        count *= 2
