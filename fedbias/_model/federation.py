"""A federation: an algorithm, an objective and a noise model, on a number of clients."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbias._base import memory
from fedbias._base.errors import SettingError
from fedbias._base.settings import (
    Availability,
    PerClient,
)
from fedbias._contracts import registry
from fedbias._contracts.algorithm import Algorithm
from fedbias._contracts.calls import blaming
from fedbias._contracts.noise import Noise
from fedbias._contracts.objective import Objective
from fedbias._contracts.plugin import digest
from fedbias._contracts.row_noise import RowNoise

from .checks.purity import check_noise, check_objective
from .halves import halve
from .optimum.search import Optimum, initial_point
from .sampler import Half, Sampler

# Stands for clients=math.inf: its reciprocal is below round-off.
INFINITELY_MANY = 2**62
_MOST_CHANCES_SHOWN = 8
_FEW = 64  # of any number of identical clients: the most that checks and predictions compute with
# Numbers that a round and its derivatives hold at once: for each coordinate of a local iterate,
# for each innovation, and for each coordinate of a batch's row.
_HELD_PER_COORDINATE, _HELD_PER_INNOVATION, _HELD_PER_ROW = 40, 8, 2
_HELD_IN_TRAINING = 4  # for each coordinate of a local iterate, at the least


@dataclass(frozen=True)
class Federation:
    """An algorithm, an objective and a noise model, on a number of clients.

    Attributes:
        sampler: The objective and the noise model, in the form that the core uses.
        fixed_clients: Whether a plugin or `steps` allows no other number of clients.
        search: Returns the optimum. Copies of a federation share it, and it searches only once.
        progress: Whether a long set-up shows its progress; None means on a terminal.
        split: Whether each batch is drawn with halves, for a cure that compares them.
        half: The half that this run trains on, if it is split.
        trained: Whether the objective is what another's `as_trained` has returned.
    """

    algorithm: Algorithm
    objective: Objective
    noise: Noise
    clients: int
    steps: int | PerClient
    participation: int | Availability | None  # whose chances are an array, () or (clients,)
    sampling: str
    device: torch.device
    sampler: Sampler
    fixed_clients: bool
    start: Tensor | None
    given_optimum: Tensor | None
    search: Callable[[], Optimum]
    progress: bool | None
    split: bool = False
    half: Half = None
    trained: bool = False

    @property
    def local_steps(self) -> int:
        """The largest number of local steps."""
        return self.steps if isinstance(self.steps, int) else max(self.steps.steps)

    @property
    def draws_per_round(self) -> int:
        """The number of independent gradient draws of a client."""
        return self.local_steps + self.algorithm.extra_draws

    @property
    def optimum(self) -> Optimum:
        """The root of the mean gradient, or the point that was given in its place."""
        if self.given_optimum is None and self.objective.search_obstacle:
            raise SettingError(self.objective.search_obstacle)
        self.check()
        return self.search()

    @property
    def first_x(self) -> Tensor:
        """Where a run of finite length begins."""
        return initial_point(self.objective, self.device) if self.start is None else self.start

    def with_optimum(self, optimum: Optimum) -> "Federation":
        """Return the federation with an optimum that was found for the same objective."""
        return dataclasses.replace(self, search=lambda: optimum)

    def as_trained(self) -> "Federation":
        """Return the federation on which runs of finite length are simulated."""
        with blaming(self.objective, "as_trained"):
            objective = self.objective.as_trained()
        if objective is None:
            return self
        sampler = Sampler(self.noise, objective, self.local_steps, self.device)
        return dataclasses.replace(self, objective=objective, sampler=sampler, trained=True)

    def on_half(self, half: Half) -> "Federation":
        """Return the run on one half of each batch, or on the whole, with draws that all share."""
        return dataclasses.replace(self, split=True, half=half)

    def sampler_for(self, halves: bool) -> Sampler:
        """Return the source of a round's gradients, given whether the algorithm asks for halves."""
        extra_draws = bool(self.algorithm.extra_draws)
        sampler = halve(self.sampler, extra_draws) if halves else self.sampler
        return halve(sampler, extra_draws).on(self.half) if self.split else sampler

    @torch.no_grad()
    def check(self) -> None:
        """Refuse a round that is too large to hold, and gradients that break their contract."""
        if "purity" in self.sampler.passed:
            return
        # Identical clients may be infinitely many, and a few of them show all that there is to see.
        clients = self.clients if self.fixed_clients else min(self.clients, _FEW)
        self.require_memory(self.sampler, clients)
        x = self.first_x if self.given_optimum is None else self.given_optimum
        if not self.trained:
            check_objective(self.objective, x, min(clients, _FEW))
        check_noise(self.sampler, x.repeat(clients, 1), self.draws_per_round, not self.trained)
        self.sampler.passed.add("purity")

    def require_memory(self, sampler: Sampler, clients: int) -> None:
        """Refuse a round on so many clients if it cannot be held."""
        dim, batch = self.objective.dim, self.noise.size if isinstance(self.noise, RowNoise) else 0
        held = (_HELD_PER_COORDINATE + _HELD_PER_ROW * batch) * clients * dim
        held += _HELD_PER_INNOVATION * math.prod(sampler.shape(clients))
        if self.trained:  # no derivative keeps the earlier steps
            held = _HELD_IN_TRAINING * clients * dim // self.draws_per_round
        batches = f", batches of {batch:,} rows" if batch else ""
        predictable = not self.fixed_clients and clients > _FEW
        memory.require(
            self.device,
            8.0 * self.draws_per_round * held,
            f"A round of {clients:,} clients, {self.local_steps:,} local steps{batches} and {dim=}",
            "lower those numbers"
            + "; for identical clients, fedbias.predict costs the same at any number" * predictable,
        )

    def coordinates(self) -> tuple[str, ...]:
        """Return a name for each coordinate."""
        objective = self.objective
        if objective.coordinates is not None:
            return tuple(map(str, objective.coordinates))
        return ("x",) if objective.dim == 1 else tuple(f"x{i}" for i in range(objective.dim))

    def describe(self) -> dict[str, Any]:
        """Return the settings as plain values."""
        given = {} if self.given_optimum is None else {"optimum": self.given_optimum.tolist()}
        part = "" if self.half is None else f"half {self.half} of "
        return {
            "algorithm": registry.label(self.algorithm),
            "objective": registry.label(self.objective),
            "noise": part + registry.label(self.noise),
            "clients": math.inf if self.clients == INFINITELY_MANY else self.clients,
            "local_steps": self.steps if isinstance(self.steps, int) else list(self.steps.steps),
            "participation": _described(self.participation),
            "sampling": self.sampling,
            "device": str(self.device),
        } | given


def _described(participation: int | Availability | None) -> int | str | None:
    if not isinstance(participation, Availability):
        return participation
    chances = np.asarray(participation.chances)
    shown = chances.tolist() if chances.size <= _MOST_CHANCES_SHOWN else f"<{digest(chances)[:8]}>"
    return f"Availability({shown})"
