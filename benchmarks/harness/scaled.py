"""A script's time to any precision, scaled from a short run in a new process."""

import math
from dataclasses import dataclass

import numpy as np
import peers

from . import comparison, fresh

CHAINS = (32, 256, 2048)
BURN_IN = 5  # mixing times; enough, since a script starts at the optimum
_LENGTH = 10  # mixing times, at least: a shorter run understates the variance by over a tenth
_WIDEST = 2**19  # gradients or rows in a round of all chains; more fit no cache


@dataclass(frozen=True)
class Sample:
    """A short run of a script.

    Attributes:
        importing: The seconds of importing its library.
        fitting: The seconds of finding the optimum.
        compiling: The seconds of its first call, beyond those of a later one.
        paces: The seconds of one chain's round, for each number of chains that was tried.
        estimates: One for each chain, each from `rounds` rounds after `burn_in`.
    """

    importing: float
    fitting: float
    compiling: float
    paces: dict[int, float]
    burn_in: int
    rounds: int
    estimates: np.ndarray

    def seconds(self, chain_rounds):
        """Return the time for so many rounds after burn-in, at the best number of chains."""
        running = min(pace * (chain_rounds + n * self.burn_in) for n, pace in self.paces.items())
        return self.fitting + self.compiling + running


def sample(name, problem, chain_counts, lap):
    fitting = [chains for chains in CHAINS if chains * problem.work * problem.dim <= _WIDEST * 8]
    return fresh.call(_sample, name, problem, chain_counts or fitting or CHAINS[:1], lap)


def _sample(name, problem, chain_counts, lap):
    importing, library = comparison.timed(peers.library, name)
    fitting, run = comparison.timed(getattr(library, problem.script), problem)
    entries = [comparison.trial(run, chains, problem.work, lap) for chains in chain_counts]
    best, burn_in = min(entries, key=lambda entry: entry.pace), math.ceil(BURN_IN * problem.mixing)
    rounds = best.rounds_for(2 * lap, burn_in, math.ceil(_LENGTH * problem.mixing))
    # Libraries that share a generator must not share their noise.
    best.lap(1 + peers.SCRIPTS.index(name), burn_in, rounds)
    paces = {entry.chains: entry.pace for entry in entries} | {best.chains: best.median_pace}
    compiling = max(0.0, entries[0].first - best.calls[0])
    return Sample(importing, fitting, compiling, paces, burn_in, rounds, best.estimates[0])


def variance(samples):
    """Return what one chain's round is worth, and the relative standard error of that.

    It is the summed variance of a chain's estimate, times its rounds. The scripts use one
    estimator, so their chains are pooled.
    """
    squares = np.concatenate(
        [
            s.rounds
            * np.square(s.estimates - s.estimates.mean(0)).sum(1)
            / (1 - 1 / len(s.estimates))
            for s in samples
        ]
    )
    return squares.mean(), squares.std(ddof=1) / squares.mean() / len(squares) ** 0.5
