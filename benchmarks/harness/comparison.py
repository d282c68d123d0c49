"""Timing the rounds of contenders in turn, each at the number of chains that suits it."""

import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

_FIRST_WORK = 2**21  # gradients or rows in a first try, which takes no contender long
_TRIAL = 1 / 8  # of a lap: the least time in which to judge a number of chains
# A call's fixed cost is subtracted, so its noise stays in a run that is not several times as long.
_CALLS, _LONGEST = 4, 3  # a run's length in empty calls; and at most, in laps


def timed(function, *arguments, **keywords):
    """Return the seconds that a call takes, and its result."""
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start, result


def ours(problem, **settings):
    """Return `fedbias.run` in the form of a peer's `run`."""
    import fedbias

    settings = problem.settings() | settings

    def run(seed, chains, burn_in, rounds):
        with warnings.catch_warnings():
            if not burn_in:  # such a run is only timed
                warnings.simplefilter("ignore", fedbias.DiagnosticWarning)
            size = {"chains": chains, "burn_in": burn_in, "rounds": rounds}
            return fedbias.run(**settings, **size, seed=seed).per_chain

    return run


@dataclass
class Entry:
    """A contender at one number of chains.

    Attributes:
        first: The seconds of its first call, which compiles.
        call: The seconds of a run of one round, roughly.
        pace: The seconds of one chain's round, roughly. Each lap corrects it.
        calls: For each lap, the seconds of a run of one round: what any call costs.
        paces: For each lap, the seconds of one chain's round beyond that.
        processor_paces: Likewise by the processor's clock, summed over threads.
    """

    run: Callable[[int, int, int, int], np.ndarray]
    chains: int
    first: float
    call: float = 0.0
    pace: float = 0.0
    calls: list[float] = field(default_factory=list)
    paces: list[float] = field(default_factory=list)
    processor_paces: list[float] = field(default_factory=list)
    estimates: list[np.ndarray] = field(default_factory=list)

    def measure(self, seed, burn_in, rounds):
        """Return the seconds of an empty call, the pace by both clocks, and the estimates."""
        start = time.process_time()
        call = timed(self.run, seed, self.chains, 0, 1)[0]
        middle = time.process_time()
        seconds, estimates = timed(self.run, seed, self.chains, burn_in, rounds)
        busy = time.process_time() - middle - (middle - start)
        count = self.chains * (burn_in + rounds - 1)
        return call, (seconds - call) / count, busy / count, estimates

    def rounds_for(self, seconds, burn_in, fewest):
        return max(int(seconds / (self.pace * self.chains)) - burn_in, fewest)

    def lap(self, seed, burn_in, rounds):
        records = self.calls, self.paces, self.processor_paces, self.estimates
        for record, value in zip(records, self.measure(seed, burn_in, rounds), strict=True):
            record.append(value)
        self.pace = max(self.paces[-1], self.pace / 8)  # noise can make a short lap's negative

    @property
    def median_pace(self):
        return statistics.median(self.paces)


def trial(run, chains, work, lap):
    """Return an entry whose pace is known from a run long enough to stand out from its call."""
    entry = Entry(run, chains, timed(run, 0, chains, 0, 1)[0])
    call, rounds = timed(run, 0, chains, 0, 1)[0], max(2, _FIRST_WORK // (chains * work))
    entry.call, enough = call, min(lap, max(_TRIAL * lap, _CALLS * call))
    while (seconds := timed(run, 0, chains, 0, rounds)[0] - call) < enough:
        rounds *= 2 if seconds > enough / 2 else 4 if seconds > enough / 16 else 8
    entry.pace = seconds / (chains * (rounds - 1))
    return entry


def enter(script, chain_counts, work, lap):
    """Return the fastest entry of `script()`. Its `first` is the first one's, with the set-up."""
    seconds, run = timed(script)
    entries = [trial(run, chains, work, lap) for chains in chain_counts]
    best = min(entries, key=lambda entry: entry.pace)
    best.first = seconds + entries[0].first
    return best


def race(entries, burn_in, lap, laps):
    """Run the laps. Taking turns spreads any drift in the machine's speed over all contenders."""
    for number in range(laps):
        for place, entry in enumerate(entries):
            # Contenders that share a generator must not share their noise.
            seed = number * len(entries) + place
            seconds = min(max(lap, _CALLS * entry.call), _LONGEST * lap)
            entry.lap(seed, burn_in, entry.rounds_for(seconds, burn_in, max(burn_in, 2)))
