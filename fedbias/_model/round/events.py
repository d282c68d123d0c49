"""The laws of the events that a round draws for itself: coins, masks and uniform numbers."""

import abc
import functools
import itertools
import math

import torch
from torch import Tensor

from fedbias._base.random.stream import Stream
from fedbias._contracts.noise import Shape

from .inputs import Input

# A listed coin falls this near its chance, relatively. If the chance follows the state after all,
# the round then jumps, and a prediction is refused where it would otherwise be wrong.
_EDGE = 1e-9
_UNLISTABLE = 200  # binary digits in a number of outcomes; past it they are not even counted


class Event(Input):
    """An input that all copies of a chain share."""

    @property
    @abc.abstractmethod
    def count(self) -> float:
        """The number of outcomes, which may be infinite."""

    @abc.abstractmethod
    def outcomes(self) -> tuple[Tensor, Tensor]:
        """Return every outcome, (count, *shape), and its chance, (count,)."""

    @property
    @abc.abstractmethod
    def expected(self) -> Tensor:
        """The exact mean of `features`, of the event's shape."""

    @abc.abstractmethod
    def extremes(self, stream: Stream) -> Tensor:
        """Return a few outcomes, (some, *shape), in which even the rarest entry occurs."""

    def features(self, values: Tensor) -> Tensor:
        """Return numbers, shaped like `values`, that tell their outcome."""
        return values


class Uniform(Event):
    """Numbers uniform on [0, 1)."""

    count = math.inf

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.shape, self._device = shape, device

    @functools.cached_property
    def expected(self) -> Tensor:
        """See `Event.expected`."""
        return torch.full(self.shape, 0.5, dtype=torch.float64, device=self._device)

    def draw(self, stream: Stream, leading: Shape) -> Tensor:
        """See `Input.draw`."""
        return stream.uniform((*leading, *self.shape))

    def outcomes(self) -> tuple[Tensor, Tensor]:
        """Refuse, since there are infinitely many."""
        raise ValueError("uniform numbers cannot be listed")

    def extremes(self, stream: Stream) -> Tensor:
        """See `Event.extremes`."""
        return (2 - _EDGE) * self.expected * either_way(stream, self.shape)


class Coins(Uniform):
    """Uniform numbers of which a round sees only whether each is below its entry of `chances`."""

    def __init__(self, chances: Tensor) -> None:
        super().__init__(tuple(chances.shape), chances.device)
        self.chances = chances

    @property
    def count(self) -> float:  # type: ignore[override]
        """See `Event.count`."""
        return count_flips(self.chances)

    @functools.cached_property
    def expected(self) -> Tensor:
        """See `Event.expected`."""
        return self.chances

    def outcomes(self) -> tuple[Tensor, Tensor]:
        """See `Event.outcomes`."""
        heads, chances = list_flips(self.chances)
        return self.falling(heads), chances

    def extremes(self, stream: Stream) -> Tensor:
        """See `Event.extremes`."""
        return self.falling(either_way(stream, self.shape))

    def features(self, values: Tensor) -> Tensor:
        """Return 1 for heads, and 0 for tails."""
        return (values < self.chances).double()

    def falling(self, heads: Tensor) -> Tensor:
        """Return uniform numbers that give `heads`, as far as the chances allow."""
        return (self.chances * (1 + _EDGE * (1 - 2 * heads))).clamp(max=1 - _EDGE / 2)


class Masks(Event):
    """Zeros, with `ones` ones at random places along the last axis."""

    def __init__(self, ones: int, shape: Shape, device: torch.device) -> None:
        self.ones, self.shape, self._device = ones, shape, device

    @property
    def count(self) -> float:
        """See `Event.count`."""
        return count_subsets(self.shape[-1], self.ones, math.prod(self.shape[:-1]))

    @functools.cached_property
    def expected(self) -> Tensor:
        """See `Event.expected`."""
        share = self.ones / self.shape[-1]
        return torch.full(self.shape, share, dtype=torch.float64, device=self._device)

    def draw(self, stream: Stream, leading: Shape) -> Tensor:
        """See `Input.draw`."""
        return self.at(
            stream.uniform((*leading, *self.shape)).topk(self.ones, sorted=False).indices
        )

    def outcomes(self) -> tuple[Tensor, Tensor]:
        """See `Event.outcomes`."""
        row = itertools.combinations(range(self.shape[-1]), self.ones)
        rows = list(itertools.product(row, repeat=math.prod(self.shape[:-1])))
        places = torch.tensor(rows, dtype=torch.int64, device=self._device)
        masks = self.at(places.reshape(len(rows), *self.shape[:-1], self.ones))
        return masks, masks.new_full((len(rows),), 1 / len(rows))

    def extremes(self, stream: Stream) -> Tensor:
        """Return masks that cut a random order of the places into consecutive parts."""
        width = self.shape[-1]
        parts = -(-width // max(self.ones, 1))
        order = stream.uniform(self.shape).argsort(-1)
        places = torch.cat([order, order], -1)[..., : parts * self.ones]
        return self.at(places.reshape(*self.shape[:-1], parts, self.ones).movedim(-2, 0))

    def at(self, places: Tensor) -> Tensor:
        """Return the masks with ones at `places`, (..., ones)."""
        masks = places.new_zeros(*places.shape[:-1], self.shape[-1], dtype=torch.float64)
        return masks.scatter_(-1, places, 1.0)


def either_way(stream: Stream, shape: Shape) -> Tensor:
    """Return zeros, ones, and a few fair flips."""
    flips = (stream.signs((8, *shape)) > 0).double()
    flips[0], flips[1] = 0, 1
    return flips


def count_flips(chances: Tensor) -> float:
    """Return the number of ways in which coins with these chances can fall."""
    free = int(((chances > 0) & (chances < 1)).sum())
    return math.inf if free > _UNLISTABLE else 2.0**free


def list_flips(chances: Tensor) -> tuple[Tensor, Tensor]:
    """Return each of those ways, with 1 for heads, and its chance."""
    flat = chances.flatten()
    free = ((flat > 0) & (flat < 1)).nonzero()[:, 0]
    ways, digits = (torch.arange(n, device=flat.device) for n in (2 ** len(free), len(free)))
    heads = flat.repeat(len(ways), 1)
    heads[:, free] = (ways[:, None] >> digits & 1).double()
    return heads.reshape(len(ways), *chances.shape), torch.where(heads > 0, flat, 1 - flat).prod(1)


def count_subsets(size: int, taken: int, times: int = 1) -> float:
    """Return the number of ways to take `taken` of `size` things, `times` over."""
    logarithm = math.lgamma(size + 1) - math.lgamma(taken + 1) - math.lgamma(size - taken + 1)
    if times * logarithm > _UNLISTABLE * math.log(2):
        return math.inf
    return float(math.comb(size, taken) ** times)
