"""The laws of who takes part in a round. An outcome says how often each client is drawn."""

import abc
import functools
import itertools
import math

import torch
from scipy.special import pdtrc
from torch import Tensor

from fedbias._base.random.distinct import in_order
from fedbias._base.random.stream import Stream
from fedbias._base.settings import Availability
from fedbias._contracts.noise import Shape
from fedbias._model.federation import Federation

from .events import Event, Masks, count_flips, count_subsets, either_way, list_flips

# The chance that more clients come than a round has slots for: below anything a run could show.
_OVERFULL = 1e-18
_CERTAIN = 45.0  # calls that a client makes on average, if it is sure to come: e⁻⁴⁵ is nothing


class Participants(Event):
    """A way of drawing clients. An outcome is (clients,)."""

    may_be_empty = False  # whether a round may have no client with any weight
    may_repeat = False  # whether it may have a client twice

    @abc.abstractmethod
    def shares(self, counts: Tensor, weights: Tensor) -> Tensor:
        """Return each client's share in an average, up to a common factor."""

    @property
    @abc.abstractmethod
    def slots(self) -> int:
        """The length of a list that holds one round's clients."""

    @abc.abstractmethod
    def listed(self, stream: Stream, leading: Shape) -> Tensor:
        """Draw the clients' numbers, (*leading, slots), at a cost that ignores the absent ones.

        They are in order. A client occurs as often as it counts, and an empty slot holds −1.
        """


class WithoutReplacement(Masks, Participants):
    """So many different clients, all equally likely."""

    def shares(self, counts: Tensor, weights: Tensor) -> Tensor:
        """See `Participants.shares`."""
        return counts * weights

    @property
    def slots(self) -> int:
        """See `Participants.slots`."""
        return self.ones

    def listed(self, stream: Stream, leading: Shape) -> Tensor:
        """Draw with replacement, and draw each repeat again; by symmetry all sets are as likely."""
        clients = self.shape[0]
        picks = in_order(stream.integers((math.prod(leading), self.ones), 0, clients))
        rows, part = torch.arange(len(picks), device=picks.device), picks
        while len(places := (part[:, 1:] == part[:, :-1]).nonzero()):
            part[places[:, 0], places[:, 1] + 1] = stream.integers((len(places),), 0, clients)
            unsettled = places[:, 0].unique_consecutive()
            rows, part = rows[unsettled], in_order(part[unsettled])
            picks[rows] = part
        return picks.long().reshape(*leading, self.ones)


class WithReplacement(Participants):
    """`drawn` independent picks of a client, with the chances `weights`, (clients,)."""

    may_repeat = True

    def __init__(self, drawn: int, weights: Tensor) -> None:
        self.drawn, self.shape, self._weights = drawn, tuple(weights.shape), weights

    @property
    def count(self) -> float:
        """See `Event.count`."""
        return count_subsets(int(self._weights.count_nonzero()) + self.drawn - 1, self.drawn)

    @functools.cached_property
    def expected(self) -> Tensor:
        """See `Event.expected`."""
        return self._weights * self.drawn

    def draw(self, stream: Stream, leading: Shape) -> Tensor:
        """See `Input.draw`."""
        return self.at(self.picks(stream, leading))

    def picks(self, stream: Stream, leading: Shape) -> Tensor:
        """Draw the clients' numbers, (*leading, drawn)."""
        edges, places = self._weights.cumsum(0), stream.uniform((*leading, self.drawn))
        return torch.searchsorted(edges / edges[-1], places, right=True)

    @property
    def slots(self) -> int:
        """See `Participants.slots`."""
        return self.drawn

    def listed(self, stream: Stream, leading: Shape) -> Tensor:
        """See `Participants.listed`."""
        return in_order(self.picks(stream, leading))

    def outcomes(self) -> tuple[Tensor, Tensor]:
        """See `Event.outcomes`."""
        possible = self._weights.nonzero()[:, 0].tolist()
        ways = list(itertools.combinations_with_replacement(possible, self.drawn))
        counts = self.at(torch.tensor(ways, device=self._weights.device))
        logarithms = (torch.xlogy(counts, self._weights) - (counts + 1).lgamma()).sum(1)
        return counts, (logarithms + math.lgamma(self.drawn + 1)).exp()

    def extremes(self, stream: Stream) -> Tensor:
        """Return outcomes that take every possible client in turn."""
        possible = self._weights.nonzero()[:, 0]
        # One outcome of a single client tells it from the others, even if one holds them all.
        turns = torch.arange(-(-len(possible) // self.drawn) * self.drawn, device=possible.device)
        turns = torch.cat([turns, turns.new_zeros(self.drawn)])
        return self.at(possible[turns % len(possible)].reshape(-1, self.drawn))

    def shares(self, counts: Tensor, weights: Tensor) -> Tensor:
        """Return the counts, since the weights have been spent on the chances."""
        return counts

    def at(self, picks: Tensor) -> Tensor:
        """Turn clients' numbers, (..., drawn), into counts."""
        counts = self._weights.new_zeros(*picks.shape[:-1], *self.shape)
        return counts.scatter_add_(-1, picks, counts.new_ones(()).expand(picks.shape))


class Arrivals(Participants):
    """Each client comes or not, independently, with its entry of `chances`."""

    may_be_empty = True

    def __init__(self, chances: Tensor) -> None:
        self.chances, self.shape = chances, tuple(chances.shape)

    @property
    def count(self) -> float:
        """See `Event.count`."""
        return count_flips(self.chances)

    @functools.cached_property
    def expected(self) -> Tensor:
        """See `Event.expected`."""
        return self.chances

    def draw(self, stream: Stream, leading: Shape) -> Tensor:
        """See `Input.draw`."""
        return (stream.uniform((*leading, *self.shape)) < self.chances).double()

    def outcomes(self) -> tuple[Tensor, Tensor]:
        """See `Event.outcomes`."""
        return list_flips(self.chances)

    def extremes(self, stream: Stream) -> Tensor:
        """See `Event.extremes`."""
        flips = either_way(stream, self.shape)
        return torch.where((self.chances > 0) & (self.chances < 1), flips, self.chances)

    def shares(self, counts: Tensor, weights: Tensor) -> Tensor:
        """See `Participants.shares`."""
        return counts * weights

    @functools.cached_property
    def slots(self) -> int:
        """The most calls, in the sense of `listed`, that a round will ever see."""
        mean = float(self._edges[-1])
        return next(k for k in itertools.count(int(mean) + 1) if pdtrc(k, mean) < _OVERFULL)

    def listed(self, stream: Stream, leading: Shape) -> Tensor:
        """Let each client call at the times of a Poisson process, and come if it calls at all."""
        times = -stream.uniform((*leading, self.slots)).neg_().log1p_().cumsum(-1)
        picks = torch.searchsorted(self._edges, times, right=True)
        again = picks.diff(prepend=picks[..., :1] - 1) == 0
        return in_order(picks.masked_fill(again | (picks == len(self.chances)), -1))

    @functools.cached_property
    def _edges(self) -> Tensor:
        return (-torch.log1p(-self.chances)).clamp(max=_CERTAIN).cumsum(0)


def participants_of(federation: Federation, weights: Tensor) -> Participants | None:
    """Return the law of the federation's participants, or None if all clients take part."""
    if federation.participation is None:
        return None
    if isinstance(federation.participation, Availability):
        return Arrivals(weights.new_tensor(federation.participation.chances).expand(weights.shape))
    if federation.sampling == "weighted":
        return WithReplacement(federation.participation, weights)
    return WithoutReplacement(federation.participation, tuple(weights.shape), weights.device)
