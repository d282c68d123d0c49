"""The round at given outcomes of its events, one for each row, where `FlatRound` has their mean."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedbias._analysis.linearise.derivative import pull_back
from fedbias._model.round.dynamics import Oracle
from fedbias._model.round.flat import FlatRound
from fedbias._model.round.inputs import Inputs, at

from .refusals import finite

_AT_ONCE = 2**24  # numbers in the derivatives of one batch of scenarios


def one(
    flat: FlatRound, u: Tensor, e: Tensor | None, events: Inputs, oracle: Oracle | None = None
) -> Tensor:
    """Evaluate Φ(u, ω, e) at one point; no `e` means no noise."""
    return flat.pack(flat.dynamics.advance(flat.unpack(u), flat.small_inputs(e) | events, oracle))


def rows(flat: FlatRound, u: Tensor, e: Tensor | None, events: Inputs) -> Tensor:
    """Evaluate Φ at every row of `u`, with the same row of `e` and of `events`."""
    mapped = flat.dynamics.map(lambda *row: one(flat, *row), 0, None if e is None else 0, 0)
    parts = chunks(len(u), _at_once(flat))
    return torch.cat([mapped(u[p], None if e is None else e[p], at(events, p)) for p in parts])


def jets(
    flat: FlatRound, point: Tensor, states: Tensor, noises: Tensor, events: Inputs
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the terms of orders 0, 1 and 2 of Φ along each row of `states` and `noises`."""
    found = []
    for part in chunks(len(states), _at_once(flat, graphs=3)):
        with torch.enable_grad():
            t = point.new_zeros(len(states[part]), 1, requires_grad=True)
            value = rows(flat, point + t * states[part], t * noises[part], at(events, part))
            # A pullback is linear in `dual`, so its own pullback is the forward derivative.
            dual = torch.zeros_like(value, requires_grad=True)
            slope = _gradient((value * dual).sum(), t)
            bend = _gradient(slope.sum(), t)
            first, second = (_gradient(term.sum(), dual, False) for term in (slope, bend))
        found.append(torch.stack([value.detach(), first, second / 2]))
    base, first, second = torch.cat(found, 1)
    return base, first, second


def first_order(flat: FlatRound, point: Tensor, noises: Tensor, events: Inputs) -> Tensor:
    """Return the term of order 1 of Φ along each row of `noises`, at a third of `jets`' cost."""
    found = []
    for part in chunks(len(noises), _at_once(flat, graphs=2)):
        with torch.enable_grad():
            t = point.new_zeros(len(noises[part]), 1, requires_grad=True)
            value = rows(flat, point.expand(len(t), -1), t * noises[part], at(events, part))
            dual = torch.zeros_like(value, requires_grad=True)
            found.append(_gradient(_gradient((value * dual).sum(), t).sum(), dual, False))
    return torch.cat(found)


def slopes(flat: FlatRound, point: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
    """Return the first `outputs` rows of each scenario's J, and that corner of E[G Gᵀ]."""
    events, chances = flat.scenarios.draws
    cost, size, width = flat.profile.smooth_cost, flat.size, flat.size + flat.innovation_size
    picks = torch.eye(outputs, size, dtype=point.dtype, device=point.device)[:, None]
    jacobians, injected = [], point.new_zeros(outputs, outputs)
    at_once = max(1, min(cost.chunk(graphs=1), _AT_ONCE // (outputs * width)))
    for part in chunks(len(chances), at_once):
        count = len(chances[part])
        with torch.enable_grad():
            leaf = point.new_zeros(count, width, requires_grad=True)
            value = rows(flat, point + leaf[:, :size], leaf[:, size:], at(events, part))
        found = pull_back(value, leaf, picks.expand(-1, count, -1), cost.widest * count)
        jacobians.append(finite(found, "derivative")[..., :size].transpose(0, 1).clone())
        gains = (found[..., size:] * chances[part].sqrt()[:, None]).flatten(1)
        injected += gains @ gains.mT
    return torch.cat(jacobians), injected


def quiet(flat: FlatRound, point: Tensor, events: Inputs) -> Tensor:
    """Evaluate Φ(point, ω, 0) at every row of `events`, sharing what does not depend on them."""
    mapped = flat.dynamics.map(lambda drawn: one(flat, point, None, drawn), 0)
    parts = chunks(len(next(iter(events.values()))), flat.profile.smooth_cost.chunk())
    return torch.cat([mapped(at(events, part)) for part in parts])


def residuals(flat: FlatRound, point: Tensor) -> Tensor:
    """Return r(ω) = Φ(point, ω, 0) − point for each of the round's scenarios."""
    events, _ = flat.scenarios.draws
    return (quiet(flat, point, events) if events else flat.single(point)[None]) - point


def chunks(count: int, size: int) -> Iterator[slice]:
    """Cut `count` rows into slices of at most `size`."""
    return (slice(first, first + size) for first in range(0, count, size))


def _at_once(flat: FlatRound, graphs: int = 0) -> int:
    return 1 if flat.is_wide else flat.profile.smooth_cost.chunk(graphs)


def _gradient(total: Tensor, leaf: Tensor, again: bool = True) -> Tensor:
    if not total.requires_grad:
        return torch.zeros_like(leaf)
    (result,) = torch.autograd.grad(
        total, leaf, retain_graph=True, create_graph=again, materialize_grads=True
    )
    return result
