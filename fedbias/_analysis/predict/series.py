"""The bias's series in the step size, at one number of local steps, from positive step sizes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedbias._analysis.steady_state.outcomes import SteadyState
from fedbias._base.errors import DivergenceError, NotSmoothError, PredictionError
from fedbias._base.random.probes import Probe
from fedbias._base.validate import Array
from fedbias._model.federation import INFINITELY_MANY, Federation
from fedbias._model.optimum.search import Optimum
from fedbias._model.problem import Problem
from fedbias._results.expansion import Term

from .exchangeable import ENOUGH_CLIENTS, FEW, client_axes, layers
from .law import LARGEST_WORK, Effort, Law
from .predictor import draft, whole_steady_state
from .replicates import first_rows, replicates
from .route import EXACT, choose_route, listed
from .second_order import is_still, second_order
from .validity import check_jumps

_REACH = 0.2  # the first step size, times the largest curvature and the local steps
_ATTEMPTS, _SHRINK = 7, 5  # ranges of step sizes, and the ratio from one to the next
_GOOD, _USABLE = 1e-6, 1e-3  # errors of the terms at the largest step size, beside the bias
# Relative round-off of a shift, for each round of the mixing time and as many more: solving with
# I − J loses that factor.
_ROUND_OFF, _LEAST_TIME = 5e-15, 30
_SIGNIFICANT = 4  # standard errors, within which a sampled coefficient may be zero
_FAR, _SAME = 100, 1e-9  # units of x between two iterates; relative gap of noises that are equal

# Of the polynomial through the predictions.
_HIGHEST_ORDER = 3
_NODES = 12  # more would magnify round-off faster than they gain
_RANGE = 40  # the largest step size over the smallest, whose slow mixing costs digits
_RESOLUTION = 1e-11  # of the largest value: the tolerance of the linear solves behind it
_SAFETY = 5  # times an estimated error, which makes it a bound in practice


@dataclass(frozen=True)
class Series:
    """The terms, and the step sizes that they were found from."""

    terms: tuple[Term, ...]
    step_sizes: Array


def find_series(federation: Federation, optimum: Optimum, in_clients: bool) -> Series:
    """Shrink the step sizes until the coefficients settle."""
    problem = first_problem(federation, optimum)
    best, failure = None, "its coefficients do not settle as the step size shrinks"
    for attempt in range(_ATTEMPTS):
        try:
            fit = _fit(problem.at(problem.step_size / _SHRINK**attempt), in_clients)
        except DivergenceError as error:
            failure = f"no small step size is stable ({str(error).rstrip('.')})"
            continue
        except PredictionError:
            if best is None:
                raise
            break  # smaller steps are beyond the precision of the prediction
        if best is not None and best.error <= min(fit.error, _USABLE):
            break
        best = fit
        if best.error <= _GOOD:
            break
    if best is None or not best.error <= _USABLE:
        raise PredictionError(f"The bias has no series in the step size: {failure}.")
    # The checks for kinks and hidden derivatives, at the largest step size that was used.
    draft(problem.at(float(best.step_sizes[0])), effort=Effort(rtol=1.0))
    return Series(_terms(best, in_clients), best.step_sizes)


def first_problem(federation: Federation, optimum: Optimum) -> Problem:
    """Return the problem at the largest step size that a series may use."""
    step_size = _REACH / (optimum.largest_curvature * federation.local_steps)
    return Problem(federation.with_optimum(optimum), step_size)


@dataclass(frozen=True)
class _Fit:
    step_sizes: Array
    values: Array  # (power of 1/N, power of γ, dim)
    errors: Array
    stderrs: Array
    variance: Array  # (power of 1/N, power of γ): the series of x's total variance
    error: float  # of the terms at the largest step size, beside the predictions that were fitted
    steady: SteadyState


@dataclass(frozen=True)
class _Node:
    """What is predicted at one step size. There is one replicate, unless events are sampled."""

    steady: SteadyState
    drifts: Tensor  # (replicates, dim)
    shifts: Tensor  # (power of 1/N, replicates, dim)
    variances: Tensor  # (power of 1/N, replicates, dim)
    round_off: float  # in a drift


def _node(problem: Problem, in_clients: bool, shortcut: bool) -> _Node:
    if shortcut:
        try:
            found, clients = layers(problem, LARGEST_WORK), problem.federation.clients
        except NotSmoothError:
            # This raises another error if a smaller step is the remedy.
            whole_steady_state(problem.with_clients(FEW[1]))
            raise
        each: Sequence[Law] = found.laws[1:]
        shifts, covariances = (
            torch.stack(found.split(name) if in_clients else [found.at(name, clients)])[:, None]
            for name in ("shift", "covariance")
        )
    else:
        each = _expanded(whole_steady_state(problem))
        shifts = torch.stack([law.average("shift") for law in each])[None]
        covariances = torch.stack([law.average("covariance") for law in each])[None]
    drifts = torch.stack([law.average("drift") for law in each])
    round_off = max(law.steady.round_off for law in each)
    return _Node(each[0].steady, drifts, shifts, covariances.diagonal(0, -2, -1), round_off)


def _expanded(steady: SteadyState) -> list[Law]:
    """Expand exactly, or over samples that are the same at every step size."""
    if is_still(steady):
        return [second_order(steady)]
    check_jumps(steady.flat, steady.point)
    route, directions = choose_route(steady, Effort(), chains=False)
    assert directions is not None
    if route == EXACT:
        return [second_order(listed(steady), directions)]
    return replicates(steady, directions, first_rows(steady, directions.count))


def _fit(problem: Problem, in_clients: bool) -> _Fit:
    step_sizes, many = _nodes(problem.step_size), problem.federation.clients > ENOUGH_CLIENTS
    shortcut = in_clients or (many and client_axes(problem) is not None)
    nodes = [_node(problem.at(step), in_clients, shortcut) for step in step_sizes.tolist()]
    # Each coordinate is fitted in its own scale, so that a small one keeps its digits.
    scale = nodes[0].steady.flat.x_scale.cpu().numpy()
    scale, count = scale / scale.max(), max(len(node.drifts) for node in nodes)
    times = np.array([node.steady.mixing_time for node in nodes])

    def stacked(name: str) -> Array:
        """Return (nodes, ..., replicates, dim)."""
        parts = torch.broadcast_tensors(*(getattr(node, name) for node in nodes))
        return torch.stack(parts).cpu().numpy()

    def series(values: Array, round_off: Array) -> Array:
        """Return coefficients and errors, (2, power of γ, replicates, columns)."""
        found = _coefficients(step_sizes, values.reshape(len(values), -1), round_off)
        return np.reshape(found, (2, -1, *values.shape[1:]))

    def by_layer(values: Array) -> Array:
        round_off = abs(values).max((1, 2, 3)) * _ROUND_OFF * (times + _LEAST_TIME)
        return np.stack([series(part, round_off[:, None]) for part in values.swapaxes(0, 1)], 1)

    drifts, shifts = stacked("drifts") / scale, stacked("shifts") / scale
    floors = np.array([[node.round_off] for node in nodes])
    floors = np.tile(floors + problem.optimum.errors.cpu().numpy() / scale, count)
    found, largest = by_layer(shifts), abs(shifts).max()
    if (abs(drifts).reshape(floors.shape) > _SAFETY * floors).any():
        found[:, 0] += series(drifts, floors)
        largest = max(largest, abs(drifts).max())
    powers = (step_sizes[0] ** np.arange(_HIGHEST_ORDER + 1))[:, None, None]
    error = float((found[1] * powers).max() / largest) if largest else 0.0
    variance = by_layer((stacked("variances") / scale**2).sum(-1, keepdims=True))
    values, errors, stderrs = (part * scale for part in _pooled(found))
    variance = _pooled(variance)[0][..., 0]
    return _Fit(step_sizes, values, errors, stderrs, variance, error, nodes[-1].steady)


def _pooled(found: Array) -> tuple[Array, Array, Array]:
    """Return the values, errors and standard errors of (2, ..., replicates, columns)."""
    (values, errors), count = found.mean(-2), found.shape[-2]
    stderrs = found[0].std(-2) / np.sqrt(max(count - 1, 1))
    errors = errors + _SIGNIFICANT * stderrs
    return np.where(abs(values) > errors if count > 1 else True, values, 0), errors, stderrs


def _terms(fit: _Fit, in_clients: bool) -> tuple[Term, ...]:
    """Label each coefficient by whether higher powers of the noise can contribute to it.

    If x's variance vanishes with γ, they begin at γ². If moreover the noise is additive and that
    variance is of order γ/N + γ², they are of orders γ²/N² and γ³/N, and γ³ if the noise is skewed.
    """
    federation, complete = fit.steady.problem.federation, set()
    if not fit.variance[:, 0].any() and not fit.values[1:, 0].any():
        complete = {(0, 0), (0, 1), (1, 0), (1, 1)}
        averaged = not fit.variance[0, 1] and not fit.values[0, :2].any()
        if (
            (in_clients or federation.clients == INFINITELY_MANY)
            and averaged
            and _additive(fit.steady)
        ):
            complete |= {(2, 0), (2, 1), *([(3, 0)] if federation.noise.symmetric else [])}
    zero = np.zeros_like(fit.values[0, 0])
    return tuple(
        Term(
            j,
            k,
            fit.values[k, j] if k < 2 else zero,
            fit.errors[k, j] if k < 2 else zero,
            (j, k) in complete or is_still(fit.steady),
            stderr=fit.stderrs[k, j] if k < 2 else zero,
        )
        for j in range(_HIGHEST_ORDER + 1)
        for k in range(max(j, 1) + 1 if in_clients else 1)
    )


def _additive(steady: SteadyState) -> bool:
    """Say whether the noise is linear in its innovations, and the same at two iterates."""
    dynamics, stream = steady.flat.dynamics, Probe.ADDITIVITY.stream(steady.point.device)
    innovation = stream.normal(dynamics.noise_shape)
    here = steady.x.expand(dynamics.federation.clients, -1)
    there = here + _FAR * steady.flat.x_scale * stream.normal(here.shape)
    smooth = dynamics.sampler.smooth
    near, far = (
        (smooth(theta, size * innovation) - smooth(theta, 0 * innovation)) / size
        for theta, size in ((here, 1.0), (there, -2.0))
    )
    return bool((near - far).norm() <= _SAME * near.norm())


def _nodes(largest: float) -> Array:
    """Return Chebyshev step sizes between a fortieth of `largest` and `largest`, falling."""
    angles = np.pi * (np.arange(_NODES) + 0.5) / _NODES
    return np.asarray(largest * (_RANGE + 1 + (_RANGE - 1) * np.cos(angles)) / (2 * _RANGE))


def _coefficients(step_sizes: Array, values: Array, round_off: Array) -> tuple[Array, Array]:
    """Return the coefficients of orders 0 to 3 and their errors, each (4, columns).

    A coefficient within its error of zero is zero. Leading ones that are zero in all columns are
    left out of the fit, which sharpens the others.

    Args:
        step_sizes: From `_nodes`.
        values: (nodes, columns).
        round_off: (nodes, columns) or (nodes, 1). That in `values`.
    """
    found, errors = np.zeros((2, _HIGHEST_ORDER + 1, values.shape[1]))
    for lowest in range(_HIGHEST_ORDER + 1):
        full, lower = (_taylor_matrix(step_sizes, lowest, _NODES - drop) for drop in (0, 2))
        estimate = full @ values
        least = _RESOLUTION * abs(values).max() / step_sizes.max() ** np.arange(_HIGHEST_ORDER + 1)
        rounding = np.maximum(np.sqrt(full**2 @ round_off**2), least[lowest:, None])
        errors[lowest:] = _SAFETY * (abs(estimate - lower @ values) + rounding)
        found[lowest:] = np.where(abs(estimate) > errors[lowest:], estimate, 0)
        if found[lowest].any():
            break
    return found, errors


def _taylor_matrix(step_sizes: Array, lowest: int, count: int) -> Array:
    """Return the matrix that takes values to the coefficients of orders `lowest` to 3."""
    low, high = step_sizes.min(), step_sizes.max()
    basis = [np.polynomial.Chebyshev.basis(k, [low / high, 1]) for k in range(count)]
    inverse = np.linalg.pinv(np.stack([b(step_sizes / high) for b in basis], 1))
    orders = np.arange(_HIGHEST_ORDER + 1 - lowest)
    taylor = np.array([[b.deriv(j)(0) for b in basis] for j in orders])
    factorials = np.cumprod(np.maximum(orders, 1))
    return np.asarray(taylor @ inverse / (factorials * high**orders)[:, None] / step_sizes**lowest)
