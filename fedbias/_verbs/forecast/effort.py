"""What a run costs a real federation, and how many runs are worth simulating."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedbias._base.random.probes import Probe
from fedbias._contracts.halves import asked_half
from fedbias._contracts.noise import Noise
from fedbias._contracts.objective import RowObjective
from fedbias._contracts.round import Step
from fedbias._contracts.row_noise import RowNoise
from fedbias._model.federation import Federation
from fedbias._model.halved import Halved
from fedbias._model.round.inputs import GRADIENTS, at
from fedbias._model.wrapped import unwrapped

from .runs import Runs

_MOST_CARRIED = 2**26  # numbers of state, in all chains together: half a gigabyte


@dataclass(frozen=True)
class Effort:
    """How many runs to simulate: the most, of those allowed, that take about `seconds` eagerly."""

    fewest: int
    most: int
    seconds: float

    def chains(self, runs: Runs, rounds: int, given: int | None) -> int:
        """Return the number, by the cost model and never by a clock; 1 if nothing is random."""
        if not _is_random(runs):
            return 1
        if given is not None:
            return given
        costs, chains = [profile.cost for profile in runs.profiles], self.fewest

        def seconds(chains: int) -> float:
            return rounds * sum(cost.seconds(chains) for cost in costs)

        # While calling the operations takes most of the time, more chains come almost free.
        allowed = max(self.seconds, 2 * seconds(1))
        carried = sum(profile.carried for profile in runs.profiles)
        most = min(self.most, costs[0].chunk(), _MOST_CARRIED // max(carried, 1))
        while 2 * chains <= most and seconds(2 * chains) <= allowed:
            chains *= 2
        return chains


class _ReadError(Exception):
    """An `_Unreadable` was used."""


class _Unreadable(Tensor):
    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise _ReadError


def _is_random(runs: Runs) -> bool:
    """Say whether a round reads any random number. Comparing draws would miss a rare one."""
    dynamics, federation = runs.plain, runs.problem.federation
    noise, theta = federation.noise, runs.start.repeat(federation.clients, 1)
    if list(dynamics.inputs) != [GRADIENTS] or type(noise).perturb is not Noise.perturb:
        return True
    try:
        noise(federation.objective, theta, dynamics.no_noise[0].as_subclass(_Unreadable))
    except _ReadError:
        return True
    return False


def work_per_round(runs: Runs) -> tuple[float, float]:
    """Return the client gradients that a round takes, and the rows that they read, or NaN."""
    federation, dynamics = runs.problem.federation, runs.plain
    taken: list[tuple[int, bool]] = []

    def watch(_: Tensor, step: Step) -> None:
        taken.append((int(step) if step < federation.local_steps else 0, asked_half() is not None))

    dynamics.simulate(dynamics.init(runs.start), at(dynamics.probe(Probe.TRIAL, 1), 0), None, watch)
    steps = dynamics.steps.new_tensor([step for step, _ in taken])
    shares = [_share_of_half(federation.noise) if half else 1.0 for _, half in taken]
    batches = (steps < dynamics.steps).double() @ steps.new_tensor(shares)  # (clients,)
    rows = float(dynamics.expected_counts() @ (batches * _rows_in_batch(federation)))
    half = _share_of_half(dynamics.federation.noise)
    models = sum(1.0 if part is None else half for _, part in runs.cure.places)
    return sum(profile.gradients for profile in runs.profiles), models * rows


def _share_of_half(noise: Noise) -> float:
    """Return the rows that half a batch reads, in batches. Other noise saves none by halving."""
    return noise.rows if isinstance(noise, Halved) and isinstance(noise.inner, RowNoise) else 1.0


def _rows_in_batch(federation: Federation) -> Tensor | float:
    objective, noise = federation.objective, unwrapped(federation.noise)
    if isinstance(noise, RowNoise):
        return float(noise.size)
    if isinstance(objective, RowObjective) and type(noise).draw is Noise.draw:
        return objective.site_rows.to(torch.float64)
    return math.nan
