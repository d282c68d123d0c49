"""The stationary law to second order in the noise, with Σ as a matrix.

noise_shift = ½ W E[Φ_zz : Σ + Φ_εε : I]
"""

import dataclasses
import math
from dataclasses import dataclass

from torch import Tensor

from fedbias._analysis.linearise.derivative import second_derivatives
from fedbias._analysis.steady_state.outcomes import SteadyState
from fedbias._base import memory
from fedbias._base.errors import PredictionError

from . import given, multiplicative
from .covariance import Lyapunov
from .directions import NoiseDirections
from .law import Estimate, Law, factorised
from .refusals import differentiable, differentiating, finite, solved

LARGEST_STATE = 6000  # numbers; the factorisation of a larger Σ takes many minutes
_PASSES = 10  # rounds that one second derivative is worth
_SOLVE = 3  # work for each size³ and product, over all the iterations that a random J needs
_PRODUCTS = 24  # of matrices, in a solve for the mean J
_FLOPS = 30  # in a product of matrices, for each unit of work
_LARGEST_AVERAGE = 2**26  # numbers that all scenarios may write, since they are taken at once
# Mixing times, in rounds, at which round-off reaches about 1e-4 of the result. It leaks from
# conserved directions into slow ones as the square of that time.
_SLOWEST, _SLOWEST_IF_CONSERVING = 1e10, 1e6
_STILL = 100  # round-offs: an outcome that moves the state by less does not move it
_MEAN_TOLERANCE = 1e-9  # relative residual of the state's shift, which only sizes the remainder


@dataclass(frozen=True)
class SecondOrder:
    """The σ² terms of one problem, averaged over its steady state's scenarios."""

    steady: SteadyState
    drift: Tensor  # (dim,)
    shift: Tensor  # (dim,)
    covariance: Tensor  # (dim, dim), of x
    long_run: Tensor  # (): T times the total variance of x's average over T rounds
    factor: Tensor  # (rank, size): rows whose outer products add up to Σ
    push: Tensor  # (size,): ½ E[Φ_zz : Σ + Φ_εε : I]

    @property
    def estimate(self) -> Estimate:
        """What these terms say of x."""
        scale = self.steady.flat.x_scale
        return Estimate(
            drift=self.drift,
            shift=self.shift,
            variance=self.covariance.diagonal(),
            rows=factorised(self.covariance / scale.outer(scale)) * scale,
            long_run=float(self.long_run),
        )

    @property
    def law(self) -> Law:
        """These terms as the exact law."""
        mean = self.push
        if mean.any():
            linear = differentiable(self.steady)[0].linear
            mean = solved(linear.solve(mean[None], _MEAN_TOLERANCE * float(mean.norm())))[0]
        return Law(self.steady, [self.estimate], self.covariance, self.factor, mean)


def second_order(
    steady: SteadyState, directions: NoiseDirections | None = None, exact: bool = True
) -> SecondOrder:
    """Expand `steady`'s round, along `directions` in the noise if they are at hand.

    Unless `exact` is False, an affine round's covariance has the higher orders of the noise too.
    """
    flat, point, dim = steady.flat, steady.point, steady.flat.dim
    drift = steady.x - steady.problem.optimum.point
    if is_still(steady):
        square, factor = point.new_zeros(dim, dim), point.new_zeros(0, flat.size)
        return SecondOrder(steady, drift, square[0], square, square[0, 0], factor, 0 * point)
    steady = where_differentiable(steady)
    point, found = steady.point, differentiable(steady)[0]
    with differentiating():
        lyapunov = Lyapunov(steady)
        _check_precision(steady, bool(len(lyapunov.conserved)))
        covariance, added = lyapunov.stationary()
        # An affine round's shift does not depend on Σ, so that stays exactly of second order.
        if exact and multiplicative.is_affordable(steady) and multiplicative.scatters(steady):
            covariance = multiplicative.exact_covariance(steady, lyapunov, covariance)
        factor = factorised(covariance)
        push = second_derivatives(flat, point, factor, None).sum(0) if len(factor) else 0 * point
        for batch in (directions or NoiseDirections(steady)).batches(flat.cost.chunk(graphs=3)):
            push += second_derivatives(flat, point, None, batch).sum(0)
        push = finite(push, "second derivative") / 2
    of_x = covariance[:dim, :dim] * flat.x_scale.outer(flat.x_scale)
    long_run = found.respond(found.respond(added).mT).trace()
    return SecondOrder(steady, drift, found.respond(push), of_x, long_run, factor, push)


def where_differentiable(steady: SteadyState) -> SteadyState:
    """Return `steady` at the point of its derivative, which may lie just beside a 0/0."""
    found = steady.linearisation
    return steady if found is None else dataclasses.replace(steady, point=found.derivative.point)


def is_still(steady: SteadyState) -> bool:
    """Say whether nothing random moves the state from its fixed point."""
    flat, point = steady.flat, steady.point
    if steady.spread or not flat.dynamics.events:
        return not steady.spread
    return bool(given.residuals(flat, point).abs().max() <= _STILL * flat.round_off(point))


def dense_work(steady: SteadyState, scenarios: float, directions: int) -> float:
    """Return the work of `second_order` over so many scenarios; infinity if they do not fit."""
    flat, size, cost = steady.flat, steady.flat.size, steady.flat.profile.smooth_cost
    held = 16.0 * size * (flat.noise_size + scenarios * size)
    held += 8.0 * directions * flat.dynamics.no_noise[0].numel()
    fits = size <= LARGEST_STATE and held <= memory.capacity(flat.dynamics.device) / 2
    if not fits or (scenarios > 1 and scenarios * cost.numbers > _LARGEST_AVERAGE):
        return math.inf
    rows, chunk = (size + directions) * int(scenarios), cost.chunk(graphs=3)
    passes = _PASSES * math.ceil(rows / chunk) * cost.work(min(rows, chunk))
    solve = _SOLVE * (2 * scenarios + _PRODUCTS) if flat.dynamics.events else 1
    return passes + solve * size**3 + scenarios * size**2 * flat.noise_size / _FLOPS


def _check_precision(steady: SteadyState, conserving: bool) -> None:
    if steady.mixing_time > (_SLOWEST_IF_CONSERVING if conserving else _SLOWEST):
        raise PredictionError(
            f"The mixing time of {steady.mixing_time:.1e} rounds is too long for float64 to "
            f"resolve the bias; raise step_size, or {steady.problem.federation.objective.advice}."
        )
