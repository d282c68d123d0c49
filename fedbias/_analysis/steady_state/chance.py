"""How far chance can move the state in a round, be it ever so rarely."""

import functools
import itertools
import math

import torch
from torch import Tensor

from fedbias._base.random.probes import Probe
from fedbias._model.round.events import Coins, Uniform
from fedbias._model.round.flat import FlatRound
from fedbias._model.round.inputs import Inputs, at
from fedbias._model.round.scales import typical_events

_STILL = 100  # round-offs of one round: a state that moves no further has not moved
_DRAWS, _FEW_DRAWS, _COSTLY = 64, 8, 1e5  # rounds drawn; and the numbers past which few must do
_NEVER = 1e-18  # a chance that no number of runs would meet
_UNDECLARED = 1e4  # standard deviations, which no noise of variance 1 passes more than once in 1e8
_PUSH_RATIO = 10  # between the sizes of the innovations that are tried
_MOST_EXTREMES = 2e8  # numbers that the rounds on extreme events may write
_ATYPICAL = 10  # times the usual distance between the ends of two rounds
EXPECTED = 10  # occurrences: an event that is due so often is missed once in 22,000 runs


@torch.no_grad()
def one_round_spread(flat: FlatRound, point: Tensor) -> float:
    """Return the size of x's response to a round or two; 0 only if nothing can move the state."""
    costly = flat.profile.cost.numbers > _COSTLY or bool(flat.dynamics.vmap_obstacle)
    first = flat.simulate(point.expand(_FEW_DRAWS if costly else _DRAWS, -1), Probe.SPREAD)
    moved, still = flat.simulate(first, Probe.LATER_SPREAD).std(0), _STILL * flat.round_off(point)
    # Rare noise may not show in a few draws, but innovations of any size do.
    pushed = _pushed(flat, point, 1.0)
    if not max(moved.max(), first.std(0).max(), pushed.max()) <= still:
        typical = max(flat.x(moved).max(), flat.x(pushed).max() / 4)
        return float(typical.nan_to_num(0, 0)) or float(flat.x_scale.max())
    largest = flat.dynamics.sampler.tail(_NEVER)
    largest = _UNDECLARED if largest is None or flat.dynamics.own_inputs else largest
    powers = range(1, math.ceil(math.log(max(largest, 1), _PUSH_RATIO)) + 1)
    for size in (min(_PUSH_RATIO**power, largest) for power in powers):
        if not (pushed := _pushed(flat, point, size)).max() <= size * still:
            return float(flat.x(pushed).nan_to_num(0, 0).max()) or float(flat.x_scale.max())
    return 0.0 if _extreme_range(flat, point) <= still else float(flat.x_scale.max())


class RareEvents:
    """The events that a run near `point` may be too short to meet."""

    def __init__(self, flat: FlatRound, point: Tensor) -> None:
        self._flat, self._point, events = flat, point, flat.dynamics.events.values()
        chances = [law.expected.minimum((1 - law.expected).abs()).flatten() for law in events]
        # A round may make any coin it likes of a uniform number.
        if any(isinstance(law, Uniform) and not isinstance(law, Coins) for law in events):
            chances.append(0.5 ** torch.arange(1, -math.log2(_NEVER), device=point.device).double())
        self._chances = torch.cat([point[:0], *chances])

    def missed(self, rounds: float) -> float:
        """Bound the mean jump of the state in a round, in units, that so many rounds may miss."""
        rare = float(self._chances[self._chances * rounds < EXPECTED].sum())
        return rare and min(rare, EXPECTED / rounds) * self._jump

    @functools.cached_property
    @torch.no_grad()
    def _jump(self) -> float:
        """By how much the largest jump exceeds what the spread of the chains stands for."""
        flat, stream = self._flat, Probe.EXTREMES.stream(self._point.device)
        rows = _FEW_DRAWS if flat.profile.smooth_cost.numbers > _COSTLY else _DRAWS
        drawn = {name: law.draw(stream, (rows,)) for name, law in flat.dynamics.events.items()}
        typical = float(_distances(flat, self._point, drawn).median())
        return max(_extreme_range(flat, self._point) - _ATYPICAL * typical, 0.0)


def _pushed(flat: FlatRound, point: Tensor, size: float) -> Tensor:
    """Return how far innovations of ±`size` move each number, with every client present."""
    dynamics, state = flat.dynamics, flat.unpack(point)
    events, signs = at(typical_events(dynamics, 1), 0), size * flat.sample_signs()
    quiet, *loud = (
        flat.pack(dynamics.advance(state, events | flat.small_inputs(e)))
        for e in (None, signs, -signs)
    )
    return (torch.stack(loud) - quiet).abs().amax(0)


def _extreme_range(flat: FlatRound, point: Tensor) -> float:
    """Return how far apart a round ends on outcomes in which every entry of every event occurs."""
    dynamics, stream = flat.dynamics, Probe.EXTREMES.stream(point.device)
    if not dynamics.events:
        return 0.0
    affordable = int(_MOST_EXTREMES // flat.profile.smooth_cost.numbers)
    present = max(float(dynamics.expected_counts().sum()), 1)
    if dynamics.federation.clients > max(affordable, 1) * present:
        # Too many outcomes to try. Clients that differ at the optimum are what would move it.
        gradients = flat.problem.federation.objective(
            flat.x(point).expand(len(dynamics.weights), -1)
        )
        reach = dynamics.step_size * dynamics.draws_per_round / present
        return float((reach * (gradients.amax(0) - gradients.amin(0)) / flat.x_scale).max())
    extremes = {name: law.extremes(stream) for name, law in dynamics.events.items()}
    counts = [len(values) for values in extremes.values()]
    if math.prod(counts) <= affordable:
        picks = torch.tensor(list(itertools.product(*map(range, counts))))
    else:
        picks = torch.arange(max(counts))[:, None] % torch.tensor(counts)
    pairs = zip(extremes.items(), picks.to(point.device).unbind(1), strict=True)
    return float(_distances(flat, point, {name: values[k] for (name, values), k in pairs}).max())


def _distances(flat: FlatRound, point: Tensor, events: Inputs) -> Tensor:
    """Return how far a noise-free round on each outcome ends from that on the first."""
    dynamics, state = flat.dynamics, flat.unpack(point)
    each = dynamics.map(
        lambda drawn: flat.pack(dynamics.advance(state, dynamics.silence() | drawn)), 0
    )
    count, chunk = len(next(iter(events.values()))), flat.profile.smooth_cost.chunk()
    first = each(at(events, slice(1)))
    gaps = [
        (each(at(events, slice(k, k + chunk))) - first).abs().amax(1)
        for k in range(0, count, chunk)
    ]
    return torch.cat(gaps).nan_to_num(1 / _NEVER, 1 / _NEVER)
