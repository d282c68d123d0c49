"""A fixed set of outcomes of a round's events, whose weighted mean stands for the mean round."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import torch
from torch import Tensor

from fedbias._base.random.probes import Probe
from fedbias._base.random.stream import Stream

from . import designs
from .cost import Cost
from .dynamics import Dynamics
from .inputs import PARTICIPANTS, Inputs

_ENOUGH = 32  # scenarios, for what is not linear in the events to be good to about a fifth
_AFFORDABLE = 2**22  # numbers that so many may write: a few milliseconds
_WORTH_LISTING = 2**20  # numbers that any list may write, for the sake of being exact
_FEW_OUTCOMES, _FEW_AFFORDABLE = 32, 2**24  # so short a list may write this many numbers
_RAREST_COVERED = 1024  # scenarios for each client; a rarer coin may then never fall


class Scenarios:
    """Outcomes of the events and their weights, made when they are first asked for.

    Attributes:
        size: Their number; 1 if the round has no events.
        exact: Whether they are all the outcomes, so that their mean is the mean round.
    """

    def __init__(self, size: int, exact: bool, make: Callable[[], tuple[Inputs, Tensor]]) -> None:
        self.size, self.exact, self._make = size, exact, make

    @functools.cached_property
    def draws(self) -> tuple[Inputs, Tensor]:
        """The events, (size, ...), and their probabilities, (size,)."""
        # They may first be asked for inside `vmap`, which refuses a torch generator's draws. A
        # transform holds only in its own thread.
        with ThreadPoolExecutor(1) as outside:
            return outside.submit(self._make).result()

    def joined(self, other: "Scenarios") -> "Scenarios":
        """Return two samples as one, in which each has half of the weight."""
        (events, weights), (more, others) = self.draws, other.draws
        both = {name: torch.cat([values, more[name]]) for name, values in events.items()}
        size = self.size + other.size
        return Scenarios(size, False, lambda: (both, torch.cat([weights, others]) / 2))

    @classmethod
    def listed(cls, dynamics: Dynamics) -> Self:
        """Return all the outcomes, whose number must be finite."""
        if not (events := dynamics.events):
            return cls(1, True, lambda: ({}, dynamics.weights.new_ones(1)))
        return cls(int(designs.count(events)), True, lambda: designs.listing(events))

    @classmethod
    def balanced(cls, dynamics: Dynamics, size: int, *key: int) -> Self:
        """Return a balanced sample. Samples whose `key` differs are independent."""
        events, device = dynamics.events, dynamics.device
        return cls(
            size, False, lambda: designs.design(events, size, Stream(0, *key, device=device))
        )

    @classmethod
    def affordable(cls, dynamics: Dynamics, cost: Cost) -> Self:
        """Return the outcomes if they are few, and else a sample in which every client occurs.

        No client's state then looks frozen. A sample's mean round is inexact, so it sets run
        lengths and control variates, and is where a prediction's own samples start from.
        """
        events = dynamics.events
        size = designs.rows_near(events, _ENOUGH if cost.numbers * _ENOUGH < _AFFORDABLE else 1)
        turns = dynamics.federation.clients if PARTICIPANTS in events else 1
        size, count = min(size, turns * _RAREST_COVERED), designs.count(events)
        limit = _FEW_AFFORDABLE if count <= _FEW_OUTCOMES else _WORTH_LISTING
        if count <= size or count * cost.numbers <= limit:
            return cls.listed(dynamics)
        return cls.balanced(dynamics, size, Probe.SCENARIOS)
