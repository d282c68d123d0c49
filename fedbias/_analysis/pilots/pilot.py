"""Pilot chains: whether and how quickly a round settles with the noise on.

The chains run in stages of doubling length, and the second half of each stage is judged. They do
not depend on the caller's seed, so every seed of a problem has the same plan.
"""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fedbias._base.progress import Progress
from fedbias._base.random.probes import Probe
from fedbias._contracts.algorithm import State
from fedbias._engine.fusion import Compiler
from fedbias._engine.runner import Chains, Runner
from fedbias._engine.stepper import Stepper, block_length
from fedbias._model.round.cost import Profile
from fedbias._model.round.dynamics import Dynamics
from fedbias._model.round.flat import FlatRound

from .forgetting import SNAPSHOTS, longest_memory

FIRST_STAGE = 4 * SNAPSHOTS  # rounds
SETTLED = 16  # mixing times that a stage must last
_CHAINS, _UNBATCHED_CHAINS = (16, 64), 8
_ROUND = 2**18  # numbers that a round of all chains should write, at most
_POOL = 2**24  # numbers in the states that are kept
_WATCHED, _WATCHED_OF_X = 64, 256  # numbers of an entry, evenly spaced
_RESOLUTION = 1e3  # round-offs of a round, which add up like a random walk
_COUPLED = 256  # rounds over which two copies on the same noise are compared
_FROZEN = 1e-9  # relative: a gap between such copies that changes less has no pull on it
_PULL_SHOWS = 2048  # rounds, by which what only rare draws pull back has been pulled
# Chains are locked apart if a correlation stands still over so many stages, to within so much.
_LOCKED_STAGES, _LOCKED = 3, 0.1
_STEADY = 1.5  # the ratio of two rates at which a gap closes, within which they are one
# Rounds by which a counter is put forward: multiples of every short period, and so only age counts.
_AGES = (720_720, 720_720 * 1024)
_AGELESS = 1e-9  # units by which age may change a round


@dataclass(frozen=True)
class Settled:
    """The chains forget their past.

    Attributes:
        mixing_time: In rounds.
        arrival: The rounds after which they were seen to be stationary.
        pool: Stationary states, each (chains, ...).
    """

    mixing_time: float
    arrival: int
    pool: list[State]


@dataclass(frozen=True)
class Still:
    """Every chain has come to rest at the flat state `point`, to within `resolution` units."""

    point: Tensor
    resolution: float
    rounds: int


@dataclass(frozen=True)
class Unsettled:
    """The chains had not settled after `rounds`.

    Attributes:
        symptom: What shows it, as a clause.
        mixing_time: A guess if the slowest entry is being pulled back, and otherwise infinity.
        pool: The last states.
    """

    rounds: int
    symptom: str
    mixing_time: float
    pool: list[State]


Verdict = Settled | Still | Unsettled


def pilot_chains(profile: Profile) -> int:
    """Return the number of pilot chains for rounds of this size."""
    if not profile.cost.batched:
        return _UNBATCHED_CHAINS
    wanted = 2 ** int(math.log2(max(_ROUND / (profile.cost.numbers + profile.carried), 1)))
    return int(min(max(wanted, _CHAINS[0]), _CHAINS[1]))


class Pilot:
    """Chains from the flat state `start`. Its methods raise `RunawayError` if one runs away."""

    def __init__(
        self,
        flat: FlatRound,
        dynamics: Dynamics,
        start: Tensor,
        compile: bool | None,
        progress: Progress,
    ) -> None:
        self._flat, self._dynamics, self._progress = flat, dynamics, progress
        count = pilot_chains(profile := dynamics.profile)
        self._chains = Chains.of(Stepper(dynamics), flat.unpack(start[None]), count)
        draw = functools.partial(dynamics.rehearse, Probe.PILOT)
        # The run that follows is the longer, so it is left to that to report a failure.
        compiler = Compiler(None if compile else compile, quiet=True)
        self._runner = Runner([self._chains], draw, block_length(profile, count), compiler)
        self._resolution = _RESOLUTION * flat.round_off(start)
        self._kept = self.kept(flat, profile)

    @staticmethod
    def kept(flat: FlatRound, profile: Profile) -> int:
        """Return how many snapshots of the chains fit in a pool."""
        return max(_POOL // (pilot_chains(profile) * flat.size), 1)

    @torch.no_grad()
    def gather(self, rounds: int) -> list[State]:
        """Return states from the second half of so many rounds."""
        return self._stage(2 * SNAPSHOTS * math.ceil(rounds / (2 * SNAPSHOTS)))[0]

    @torch.no_grad()
    def judge(self, longest: float, slowest_client: float, guess: float, in_doubt: bool) -> Verdict:
        """Run until the chains settle, or for up to `longest` rounds.

        Args:
            longest: See above; the first stage is run in any case.
            slowest_client: Rounds that the mixing time is known to exceed.
            guess: The mixing time that plain local steps would have.
            in_doubt: Whether analysis suggests that they diverge. If so, a sure sign of no pull
                back ends the pilot early.
        """
        rounds, plateaus = FIRST_STAGE, [0.0] * _LOCKED_STAGES
        while True:
            pool, watched = self._stage(rounds)
            resolution, last = self._resolution * math.sqrt(rounds), 2 * rounds > longest
            ranges = {
                key: values.amax((0, 1)) - values.amin((0, 1)) for key, values in watched.items()
            }
            moving = {key for key, values in ranges.items() if (values > self._resolution).any()}
            clocks = {key for key in moving - {"x"} if _is_clock(watched[key], resolution)}
            ageing = self._ageing(clocks) if clocks else ""
            if not ageing and moving <= clocks:
                return Still(
                    self._flat.pack(self._dynamics.whole(pool[-1]))[0], self._resolution, rounds
                )
            gap = rounds / (2 * SNAPSHOTS)
            time, entry, plateau = longest_memory(
                {k: watched[k] for k in watched if k not in clocks}, resolution
            )
            time = max(time * gap, slowest_client, 1.0)
            alike = all((each == each[:, :1]).all() for each in watched.values())
            if not (ageing or alike) and SETTLED * time <= rounds:
                return Settled(time, rounds // 2, pool)
            plateaus = [*plateaus[1:], plateau]
            locked = min(plateaus) > 0 and max(plateaus) - min(plateaus) < _LOCKED
            overdue = in_doubt and rounds >= SETTLED * max(guess, slowest_client)
            if locked and overdue:
                symptom = f"the chains were still apart in state[{entry!r}], as in separate basins,"
                return Unsettled(rounds, symptom, math.inf, pool)
            if ageing and last:
                symptom = f"the round still changes as state[{ageing!r}] counts on"
                return Unsettled(rounds, symptom, math.inf, pool)
            if last or (overdue and rounds >= _PULL_SHOWS and not ageing):
                pull = self._pull(entry)
                if last or pull == 0:
                    verb = "was still moving" if pull == 0 else "had not settled"
                    slow = max(1 / pull, rounds / SETTLED) if pull > 0 else math.inf
                    return Unsettled(rounds, f"state[{entry!r}] {verb}", slow, pool)
            rounds *= 2

    def _stage(self, rounds: int) -> tuple[list[State], dict[str, Tensor]]:
        """Run up to `rounds`; return some states, and (snapshots, chains, some) of each entry."""
        runner, gap, watched = self._runner, rounds // (2 * SNAPSHOTS), []
        runner.expect(2 * (rounds - runner.position))
        pool: list[State] = []
        for stop in range(runner.position + gap, rounds + 1, gap):
            runner.advance(stop)
            if 2 * stop > rounds:
                pool = [*pool, {k: v[0] for k, v in self._chains.state.items()}][-self._kept :]
                watched.append(self._watch(pool[-1]))
            self._progress.show("Trying pilot chains", stop, rounds)
        return pool, {key: torch.stack([each[key] for each in watched]) for key in watched[0]}

    def _watch(self, state: State) -> dict[str, Tensor]:
        """Return some numbers of each entry, in units, and the mean of all."""
        watched = {}
        for key, value in self._dynamics.whole(state).items():
            if value.numel():
                values = (value / self._flat.scales[key]).reshape(len(value), -1)
                most, count = _WATCHED_OF_X if key == "x" else _WATCHED, values.shape[1]
                places = torch.linspace(0, count - 1, min(most, count), device=value.device)
                mean = [values.mean(1, keepdim=True)] * (count > most)
                watched[key] = torch.cat([values[:, places.round().long()], *mean], 1)
        return watched

    def _ageing(self, clocks: set[str]) -> str:
        """Return a counter that would change the round if it were far larger, or ""."""
        runner, now = self._runner, self._chains.state
        first = runner.position % runner.block
        one_round = functools.partial(
            self._chains.stepper.run, block=runner.inputs(), rounds=range(first, first + 1)
        )
        usual, _ = one_round(now)
        for key, age in ((key, age) for key in sorted(clocks) for age in _AGES):
            older, _ = one_round(now | {key: now[key] + age * (usual[key] - now[key])})
            for other, scale in self._flat.scales.items():
                gap = (older[other] - usual[other]).abs() / scale
                if other not in clocks and not (gap <= max(_AGELESS, self._resolution)).all():
                    return key
        return ""

    def _pull(self, entry: str) -> float:
        """Return the rate at which two chains on one noise close in `entry`; NaN if unsteady."""
        state, gaps = self._chains.state, []
        pair = self._runner.fork(state, {key: value.roll(1, 1) for key, value in state.items()})
        for _ in range(3):
            pair.advance(pair.position + _COUPLED)
            one, other = (self._dynamics.whole(model.state)[entry] for model in pair.models)
            gaps.append((one - other).norm())
        early, late = (torch.stack(gaps).log().diff() / -_COUPLED).tolist()
        if abs(late) * _COUPLED <= _FROZEN:
            return 0.0
        return float(late) if 0 < late / _STEADY < early < late * _STEADY else math.nan


def _is_clock(values: Tensor, resolution: float) -> bool:
    """Say whether (snapshots, chains, some) are the same in all chains, and grow steadily."""
    steps = values.diff(dim=0)
    return bool(
        ((values - values[:, :1]).abs() <= resolution).all()
        and ((steps - steps[0]).abs() <= _FROZEN * steps[0].abs()).all()
    )
