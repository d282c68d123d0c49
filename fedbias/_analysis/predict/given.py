"""The round at given outcomes of its events, one for each row, where `FlatRound` has their mean."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedbias._model.round.dynamics import Oracle
from fedbias._model.round.flat import FlatRound
from fedbias._model.round.inputs import Inputs, at
from fedbias._numerics.derivatives import along_lines, chunks, pull_back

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
    flat: FlatRound,
    point: Tensor,
    states: Tensor,
    noises: Tensor,
    events: Inputs,
    orders: Sequence[int] = (0, 1, 2),
) -> list[Tensor]:
    """Return Φ's Taylor terms of the given orders, along each row of `states` and `noises`."""

    def moved(t: Tensor, part: slice) -> Tensor:
        return rows(flat, point + t * states[part], t * noises[part], at(events, part))

    found = along_lines(moved, states, _at_once(flat, graphs=orders[-1] + 1), orders)
    return [term / math.factorial(order) for term, order in zip(found, orders, strict=True)]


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
        jacobians.append(found[..., :size].transpose(0, 1).clone())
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


def _at_once(flat: FlatRound, graphs: int = 0) -> int:
    return 1 if flat.is_wide else flat.profile.smooth_cost.chunk(graphs)
