"""The stationary bias of a linear round at one number of local steps, as a series in γ.

With gradients a θ + τ θ²/2 + noise, the only nonlinearity is the gradient's. So at order σ²

    bias = Σₖ wₖ · (τ/2) · (Vₖ / N + Uₖ (1 − 1/N))

where wₖ is the long-run response of x to a constant added to gradient k, and Vₖ and Uₖ are the
variances, in the two recursions, of the point at which it is taken.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from sympy.polys.fields import FracElement

from fedbias._base.errors import PredictionError

from .laurent import Series, TooShort, lowest, solve
from .limits import Budget, check_size
from .modes import SMALL_STEP, Call, Mode, Modes

_CURVATURES = (1.0, 1e-2)  # a server whose step does not shrink with γ is stable only at small ones
_MARGIN = 1e-11  # by which a spectral radius must be below 1


class Stationary(NamedTuple):
    """The coefficients of γ⁰, γ¹, …, and how far higher powers of the noise stay from them."""

    mean: list[FracElement]  # of Σ w V
    deviation: list[FracElement]  # of Σ w U
    drift: list[FracElement]  # over cov
    spared: int  # the highest power of γ that they leave alone, up to 2; or −1


def stationary(modes: Modes, order: int, near: Mapping[Any, float], budget: Budget) -> Stationary:
    """Expand up to γ^order. The round must be stable where its symbols have the values `near`."""
    while True:
        try:
            return _stationary(modes, order, near, budget)
        except TooShort:
            budget.length += 1
            check_size("length", budget.length)


def _stationary(modes: Modes, order: int, near: Mapping[Any, float], budget: Budget) -> Stationary:
    mean, deviation = (_Loop(mode, near, budget) for mode in (modes.mean, modes.deviation))
    response = solve((mean.identity + -1 * mean.step).T, mean.x)  # of x, to a push on the state
    moments = [loop.variances(modes.calls) for loop in (mean, deviation)]
    # A client whose gradient at the optimum is b settles away from the mean by a multiple of b.
    # Its curvature turns that into a constant in the mean gradient, which is a multiple of cov.
    found = []
    for factors, values in (*moments, deviation.offsets()):
        total = response @ (mean.push @ factors @ values)
        if getattr(total, "known", np.inf) <= order:
            raise TooShort
        if lowest(total) < 0:
            raise PredictionError("The bias has no series in the step size: it grows as γ shrinks.")
        terms = getattr(total, "terms", {})
        found.append([terms.get(power, mean.field.zero) for power in range(order + 1)])
    shared, own = (lowest(factors.sum(0) @ values) for factors, values in moments)
    bounded = all(
        lowest(r) + lowest(p) >= 0 for r, row in zip(response, mean.push, strict=True) for p in row
    )
    spared = min(own, 2) if bounded and min(shared, own) >= 1 else -1
    return Stationary(found[0], found[1], found[2], int(spared))


class _Loop:
    """A recursion whose gradients are a θ + u: z⁺ = step z + push u, and θ = held z + fresh u."""

    def __init__(self, mode: Mode, near: Mapping[Any, float], budget: Budget) -> None:
        self.field, size = mode.D.domain.field, mode.A.shape[0]
        self.one, curvature = (Series.of(v, budget) for v in (self.field.one, self.field.gens[1]))
        whole = mode.A.hstack(mode.B).vstack(mode.C.hstack(mode.D)).to_list()
        rows = np.array([[Series.of(value, budget) for value in row] for row in whole], object)
        points = rows[size:-1]
        for index, point in enumerate(points):
            point += point[size : size + index] * curvature @ points[:index]
        after = rows[:size] + rows[:size, size:] * curvature @ points
        self.step, self.push, self.x = after[:, :size], after[:, size:], rows[-1, :size]
        self.held, self.fresh = points[:, :size], points[:, size:]
        self.identity = np.eye(size, dtype=object) * self.one
        if size and not any(self._radius(near, a) < 1 - _MARGIN for a in _CURVATURES):
            raise PredictionError(
                "The round has no stationary law: with these options no small step size is stable."
            )

    def variances(self, calls: Sequence[Call]) -> tuple[np.ndarray, np.ndarray]:
        """Return a matrix and a vector whose product holds the variance of each θ, over σ²."""
        # The halves of a batch have the noises ε + ε′ and ε − ε′.
        steps = np.equal.outer(*[[step for step, _ in calls]] * 2)
        steps = np.unique(steps, axis=1)
        signs = np.array([{None: 0, 0: 1, 1: -1}[half] for _, half in calls])
        noise = np.hstack([steps, signs[:, None] * steps]).astype(object)
        pushed, fresh, size = self.push @ noise, self.fresh @ noise, len(self.step)
        pairs = list(itertools.combinations_with_replacement(range(size), 2))

        def paired(first: np.ndarray, second: np.ndarray) -> list[Any]:
            """Return the factor of each entry of a symmetric Σ in firstᵀ Σ second."""
            return [sum(first[k] * second[m] for k, m in {(i, j), (j, i)}) for i, j in pairs]

        moved = np.array([paired(self.step[i], self.step[j]) for i, j in pairs], object)
        lyapunov = np.eye(len(pairs), dtype=object) * self.one + -1 * moved
        covariance = solve(lyapunov, np.array([pushed[i] @ pushed[j] for i, j in pairs], object))
        factors = [
            [*paired(row, row), new @ new] for row, new in zip(self.held, fresh, strict=True)
        ]
        return np.array(factors, object), np.append(covariance, self.one)

    def offsets(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a matrix and a vector whose product holds where each θ settles if every u is 1."""
        state = solve(self.identity + -1 * self.step, self.push.sum(1))
        return np.column_stack([self.held, self.fresh.sum(1)]), np.append(state, self.one)

    def _radius(self, near: Mapping[Any, float], curvature: float) -> float:
        at = {**near, self.field.symbols[1]: curvature}

        def number(value: Any) -> float:
            terms = getattr(value, "terms", {}).items()
            return sum(float(c.as_expr().xreplace(at)) * SMALL_STEP**power for power, c in terms)

        return float(abs(np.linalg.eigvals(np.vectorize(number, [float])(self.step))).max())
