"""Balanced samples of a round's events, in which each client and each mask entry has its share.

An error in the mean round goes straight into the drift, magnified by the mixing time. A balanced
sample leaves none in what is linear in the events. Each of its rows still has the events' law.
"""

import math
from collections.abc import Mapping
from fractions import Fraction

import torch
from torch import Tensor

from fedbias._base.random.stream import Stream

from .events import Coins, Event, Masks, Uniform
from .inputs import PARTICIPANTS, Inputs
from .participants import WithReplacement

Events = Mapping[str, Event]

_LONGEST_PERIOD = 1000  # rows; a chance such as 0.375 or 0.03 is then met exactly
_FEWEST_STRATA = 4  # of a uniform number, for its low and its high values both to occur
_ROWS_PER_MEAN = 4  # below that, matching the means would add more error than it takes away
_MOST_MATCHED = 2**20  # numbers in the least-squares problem that matches them: milliseconds


def count(events: Events) -> float:
    """Return the number of joint outcomes, which may be infinite."""
    return math.prod(event.count for event in events.values())


def listing(events: Events) -> tuple[Inputs, Tensor]:
    """Return every joint outcome, (count, ...), and its chance."""
    each = {name: event.outcomes() for name, event in events.items()}
    ranges = [torch.arange(len(chances), device=chances.device) for _, chances in each.values()]
    indices = [index.flatten() for index in torch.meshgrid(*ranges, indexing="ij")]
    pairs = list(zip(each.items(), indices, strict=True))
    chances = torch.stack([chances[index] for (_, (_, chances)), index in pairs]).prod(0)
    return {name: values[index] for (name, (values, _)), index in pairs}, chances


def cover(events: Events) -> int:
    """Return the fewest rows in which every client meets every entry of every other event."""
    own = [_cover(event) for name, event in events.items() if name != PARTICIPANTS]
    return max(own, default=1) * (_cover(events[PARTICIPANTS]) if PARTICIPANTS in events else 1)


def rows_near(events: Events, wanted: float) -> int:
    """Return at least `cover` rows, and otherwise the best balanced number up to `wanted`."""
    own = math.lcm(*(_period(event) for name, event in events.items() if name != PARTICIPANTS))
    period = own * (_period(events[PARTICIPANTS]) if PARTICIPANTS in events else 1)
    unit = period if cover(events) <= period <= wanted else cover(events)
    return unit * max(int(wanted // unit), 1)


def design(events: Events, rows: int, stream: Stream) -> tuple[Inputs, Tensor]:
    """Return `rows` outcomes, and weights for them that add up to 1."""
    drawn, own = {}, {name: event for name, event in events.items() if name != PARTICIPANTS}
    weights = torch.full((rows,), 1 / rows, dtype=torch.float64, device=stream.device)
    block = 1
    if isinstance(law := events.get(PARTICIPANTS), WithReplacement):
        drawn[PARTICIPANTS], weights = _picks(law, rows, stream)
    elif law is not None:
        drawn[PARTICIPANTS] = _column(law, rows, stream)
    if isinstance(law, Masks | WithReplacement):
        # The other events stand still while the clients take their turns, so products balance too.
        blocks = (size for size in (_period(law), _cover(law)) if rows % size == 0)
        block = next((size for size in blocks if rows // size >= cover(own)), 1)
    for name, event in own.items():
        drawn[name] = _column(event, rows // block, stream).repeat_interleave(block, 0)
    return drawn, _matched(events, drawn, weights)


def _cover(event: Event) -> int:
    if isinstance(event, WithReplacement):
        return int(event.expected.count_nonzero())
    if isinstance(event, Masks):
        return -(-event.shape[-1] // event.ones) if event.ones else 1
    if _is_continuous(event):
        return _FEWEST_STRATA
    rarer = torch.minimum(event.expected, 1 - event.expected)
    rarest = float(torch.where(rarer > 0, rarer, 1).min())
    return math.ceil(round(1 / rarest, 6))  # 1 − 0.9 is a little under a tenth


def _period(event: Event) -> int:
    """Return the fewest rows that can be balanced exactly, or else the cover."""
    if isinstance(event, Masks):
        return event.shape[-1] // math.gcd(event.shape[-1], event.ones)
    if not isinstance(event, WithReplacement) and not _is_continuous(event):
        chances = event.expected.unique()[:_LONGEST_PERIOD].tolist()
        period = math.lcm(*(Fraction(p).limit_denominator().denominator for p in chances))
        if _cover(event) <= period <= _LONGEST_PERIOD:
            return period
    return _cover(event)


def _is_continuous(event: Event) -> bool:
    return isinstance(event, Uniform) and not isinstance(event, Coins)


def _column(event: Event, rows: int, stream: Stream) -> Tensor:
    """Return `rows` outcomes of masks, of uniform numbers, or of independent flips."""
    if isinstance(event, Masks):
        return _windows(event, rows, stream)
    # Latin hypercube sampling: each entry has one value in each of `rows` equal intervals.
    ranks = stream.uniform((*event.shape, rows)).argsort(-1).movedim(-1, 0)
    places = (ranks + stream.uniform(ranks.shape)) / rows
    if _is_continuous(event):
        return places
    heads = (places < event.expected).double()
    return event.falling(heads) if isinstance(event, Coins) else heads


def _windows(event: Masks, rows: int, stream: Stream) -> Tensor:
    """Walk round a random order of the places, with a fresh order when all have had their turns."""
    width, period = event.shape[-1], _period(event)
    turns = period if rows >= period else _cover(event)
    orders = stream.uniform((-(-rows // turns), *event.shape)).argsort(-1)
    steps = torch.arange(turns * event.ones, device=orders.device) % width
    places = orders[..., steps].unflatten(-1, (turns, event.ones)).movedim(-2, 1)
    return event.at(places.flatten(0, 1)[:rows])


def _picks(law: WithReplacement, rows: int, stream: Stream) -> tuple[Tensor, Tensor]:
    """Give the first pick to each client in turn, however light, and weigh the row by its chance.

    For each other pick the rows' weights are laid round a circle, over the clients' chances.
    """
    chances = law.expected / law.drawn
    possible = chances.nonzero()[:, 0]
    first = possible[torch.arange(rows, device=chances.device) % len(possible)]
    weights = chances[first] / first.bincount()[first]
    weights = weights / weights.sum()
    orders = stream.uniform((law.drawn - 1, rows)).argsort(-1)
    places = weights[orders].cumsum(-1) - weights[orders] * stream.uniform(orders.shape)
    if chances[possible].min() < chances.max():  # equal arcs need no turn, and fit exactly
        places = (places + stream.uniform((law.drawn - 1, 1))) % 1
    others = torch.searchsorted(chances.cumsum(0), places, right=True).clamp(max=possible[-1])
    others = others.gather(1, orders.argsort(-1))
    return law.at(torch.cat([first[None], others]).mT), weights


def _matched(events: Events, drawn: Inputs, weights: Tensor) -> Tensor:
    """Change the weights as little as will give every entry its exact mean."""
    means = sum(math.prod(event.shape) for event in events.values())
    if _ROWS_PER_MEAN * means > len(weights) or means * len(weights) > _MOST_MATCHED:
        return weights
    errors = [(law.features(drawn[name]) - law.expected) for name, law in events.items()]
    error = torch.cat([each.reshape(len(weights), -1) for each in errors], 1)
    inverse = torch.linalg.pinv(error.mT @ (weights[:, None] * error), hermitian=True)
    matched: Tensor = weights * (1 - error @ (inverse @ (weights @ error)))
    return matched / matched.sum() if (matched > 0).all() else weights
