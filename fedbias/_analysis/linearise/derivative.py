"""Derivatives of the round, by autograd or by differences.

Only reverse mode is used. Every torch operation and every custom function supports it, and it
nests correctly, where forward mode silently drops the second derivatives of custom functions.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fedbias._contracts.linalg import matvec
from fedbias._contracts.round import Step
from fedbias._model.round.dynamics import Gradient
from fedbias._model.round.flat import FlatRound

DOUBLE_ACCURACY = 1e-14  # relative: the round-off of a long chain of operations
_COSTLY = 2**18  # numbers in a round, past which an objective's own Hessians are asked for
_WIDEST_HESSIAN = 128  # coordinates; forming wider ones takes longer than the products they spare
_CHUNK = 2**23  # numbers that one batch of products may hold


class Autograd:
    """J = ∂Φ/∂u and G = ∂Φ/∂e at `point`, as products with rows. The plugins run once.

    Attributes:
        accuracy: The relative round-off of a product.
    """

    def __init__(self, flat: FlatRound, point: Tensor, accuracy: float = DOUBLE_ACCURACY) -> None:
        self.flat, self.point, self.accuracy, self._has_hessians = flat, point, accuracy, False
        costly = flat.cost.numbers > _COSTLY and flat.dim <= _WIDEST_HESSIAN and not flat.sampled
        with torch.enable_grad():
            self._u = point.clone().requires_grad_()
            self._e = point.new_zeros(flat.noise_size, requires_grad=True)
            self._value = flat.single(self._u, self._e, self._shortcut if costly else None)
            # The pullback is linear in `_dual`, so its own pullback is the forward derivative.
            self._dual = torch.zeros_like(point, requires_grad=True)
            self._pulled = _gradients((self._value * self._dual).sum(), [self._u, self._e], True)

    @property
    def is_finite(self) -> bool:
        """Whether J and G are. The pullback of zero is zero, unless it meets a NaN or infinity."""
        return all(bool(part.isfinite().all()) for part in self._pulled)

    def state(self, rows: Tensor) -> Tensor:
        """Return J v for each row v."""
        return self._product(self._pulled[0], self._dual, rows)

    def noise(self, rows: Tensor) -> Tensor:
        """Return G e for each row e."""
        return self._product(self._pulled[1], self._dual, rows)

    def state_transposed(self, rows: Tensor) -> Tensor:
        """Return Jᵀ w for each row w."""
        return self._product(self._value, self._u, rows)

    def noise_transposed(self, rows: Tensor) -> Tensor:
        """Return Gᵀ w for each row w."""
        return self._product(self._value, self._e, rows)

    def _product(self, output: Tensor, leaf: Tensor, rows: Tensor) -> Tensor:
        if not output.requires_grad:
            return rows.new_zeros(len(rows), len(leaf))
        # With Hessians, a derivative in the state never touches the objective's data.
        small = self._has_hessians and rows.shape[1] == len(leaf) == self.flat.size
        clients = self.flat.problem.federation.clients
        widest = clients * self.flat.dim if small else self.flat.cost.widest
        return pull_back(output, leaf, rows, _CHUNK if self.flat.is_wide else widest)

    def _shortcut(self, real: Gradient, theta: Tensor, innovation: Tensor, step: Step) -> Tensor:
        """The usual oracle, differentiated in theta through the objective's Hessians."""
        dynamics, fixed = self.flat.dynamics, theta.detach()
        with torch.no_grad():
            hessians = dynamics.federation.objective.curvature(fixed)
        if hessians is None:
            return real(theta, innovation)
        self._has_hessians = True
        return real(fixed, innovation) + matvec(hessians, theta - fixed)


class Differences:
    """J and G by central differences, for a round that hides its derivatives from torch.

    Attributes:
        reason: Why autograd does not serve, as a clause.
    """

    def __init__(self, flat: FlatRound, point: Tensor, step: float, reason: str) -> None:
        self.flat, self.point, self._step, self.reason = flat, point, step, reason
        self.accuracy = flat.round_off(point) / step

    def state(self, rows: Tensor) -> Tensor:
        """Return J v for each row v."""
        return self._slope(rows, lambda v: self.flat(self.point + v))

    def noise(self, rows: Tensor) -> Tensor:
        """Return G e for each row e."""
        return self._slope(rows, lambda e: self.flat(self.point.expand(len(e), -1), e))

    def _slope(self, rows: Tensor, moved: Callable[[Tensor], Tensor]) -> Tensor:
        h = self._step / rows.abs().amax(1, keepdim=True).clamp(min=1e-100)
        with torch.no_grad():
            return (moved(h * rows) - moved(-h * rows)) / (2 * h)


Derivative = Autograd | Differences


def pull_back(output: Tensor, leaf: Tensor, rows: Tensor, widest: int) -> Tensor:
    """Return the gradient of `row · output` for each row; `widest` bounds a row's intermediates."""

    with torch.enable_grad():
        seeded = output.clone()
        total = seeded.sum()

    def one(row: Tensor) -> Tensor:
        # A hook does what grad_outputs would, without the half second that torch then spends
        # importing sympy.
        with seeded.register_hook(lambda _: row):
            (result,) = torch.autograd.grad(total, leaf, retain_graph=True, allow_unused=True)
        return torch.zeros_like(leaf) if result is None else result

    if min(len(rows), chunk := _CHUNK // max(widest, leaf.numel())) > 1:
        try:
            return torch.cat([torch.vmap(one)(part) for part in rows.split(chunk)])
        except RuntimeError:  # a custom backward that vmap cannot follow; any other error recurs
            pass
    return torch.stack([one(row) for row in rows])


def second_derivatives(
    flat: FlatRound, point: Tensor, states: Tensor | None, noises: Tensor | None
) -> Tensor:
    """Return Φ''[d, d] for each direction d, made of a row of `states` and one of `noises`."""
    given = states if states is not None else noises
    assert given is not None
    results, chunk = [], 1 if flat.is_wide else flat.cost.chunk(graphs=3)
    for first in range(0, len(given), chunk):
        part = slice(first, first + chunk)
        with torch.enable_grad():
            t = point.new_zeros(len(given[part]), 1, requires_grad=True)
            u = point.expand(len(t), -1) if states is None else point + t * states[part]
            value = flat(u, None if noises is None else t * noises[part])
            dual = torch.zeros_like(value, requires_grad=True)
            (slope,) = _gradients((value * dual).sum(), [t], True)
            (bend,) = _gradients(slope.sum(), [t], True)
            results += _gradients(bend.sum(), [dual], False)
    return torch.cat(results)


def _gradients(total: Tensor, leaves: list[Tensor], again: bool) -> list[Tensor]:
    """Differentiate a number, giving zeros for the leaves that it does not depend on."""
    found: tuple[Tensor | None, ...] = (None,) * len(leaves)
    if total.requires_grad:
        found = torch.autograd.grad(total, leaves, create_graph=again, allow_unused=True)
    pairs = zip(found, leaves, strict=True)
    return [torch.zeros_like(leaf) if result is None else result for result, leaf in pairs]
