"""What a run costs a real federation, and how many runs are worth simulating."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedbias._contracts.calls import overrides
from fedbias._contracts.noise import Noise
from fedbias._model.round.inputs import GRADIENTS

from .runs import Runs

_MOST_CARRIED = 2**26  # numbers of state, in all chains together: half a gigabyte


@dataclass(frozen=True)
class Effort:
    """How many runs to simulate: the most, of those allowed, that take about `seconds` eagerly."""

    fewest: int
    most: int
    seconds: float

    def chains(self, runs: Runs, rounds: int) -> int:
        """Return the number, by the cost model and never by a clock; 1 if nothing is random."""
        if not is_random(runs):
            return 1
        if runs.request.chains is not None:
            return runs.request.chains
        if runs.judge.names:  # what `evaluate` costs is not known
            return self.fewest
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


def is_random(runs: Runs) -> bool:
    """Say whether a round reads any random number. Comparing draws would miss a rare one."""
    dynamics, uses = runs.plain, []
    if list(dynamics.inputs) != [GRADIENTS] or overrides(dynamics.sampler.noise, Noise, "perturb"):
        return True

    class Watched(Tensor):
        @classmethod
        def __torch_function__(cls, func: Any, *given: Any, **named: Any) -> Any:
            uses.append(func)
            return super().__torch_function__(func, *given, **named)  # type: ignore[no-untyped-call]

    sampler, theta = dynamics.federation.sampler, runs.start.repeat(len(dynamics.weights), 1)
    sampler.smooth(theta, theta.new_zeros(sampler.shape(len(theta))).as_subclass(Watched))
    return bool(uses)


def work_per_round(runs: Runs) -> tuple[float, float]:
    """Return the client gradients that a round takes, and the rows that they read, or NaN."""
    return sum(each.gradients for each in runs.profiles), sum(each.rows for each in runs.profiles)
