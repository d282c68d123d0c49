"""Many independent runs from one start, of which only the sums over open tails are kept."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fedbias._base import memory
from fedbias._base.errors import DivergenceError
from fedbias._contracts.algorithm import State
from fedbias._contracts.round import Step
from fedbias._engine.fusion import Compiler, Sums
from fedbias._engine.runner import Chains, RunawayError, Runner, Stretch
from fedbias._engine.stepper import Stepper, Summands, block_length
from fedbias._model.problem import Problem
from fedbias._model.round.cohort import cheapest
from fedbias._model.round.inputs import GRADIENTS, Inputs
from fedbias._model.round.preflight import prepare
from fedbias._model.round.schedule import scheduled_draws
from fedbias._verbs.sweep.grid import seed_of

from .judge import Judge
from .request import Length, Request
from .tally import Tally

_HELD = 20  # arrays of a round's widest size, at once, by each run
# Numbers that a group of runs may hold by that count: 2 GB. The groups decide which noise a seed
# gives, so their size must not follow the machine's memory.
_GROUP = 2**28
_STRETCH = 2.0  # seconds of eager rounds, after which progress is shown and Ctrl-C is heard


class _Offset(Summands):
    """x, measured from a point near it so that its sum keeps its digits."""

    def __init__(self, centre: Tensor) -> None:
        self._centre = centre

    def after(self, state: State, local: dict[Step, Tensor]) -> Sums:
        return {"x": state["x"] - self._centre}


class _Survivors(Chains):
    """Chains that go on when some run away. `lost`, (chains,), marks those, for all the models."""

    lost: Tensor

    def check(self, state: State, rounds: int) -> None:
        sums = sum(value.reshape(len(self.lost), -1).sum(1) for value in state.values())
        sizes = state["x"][0].abs().amax(1) + 0 * sums
        if not (gone := ~(sizes <= self.limit)).any():
            return
        self.lost |= gone
        if self.lost.all():
            raise RunawayError(self.stepper.dynamics.step_size, rounds, float(sizes.max()))
        # A survivor's state takes their place, since a plugin may refuse what is not finite.
        source = torch.where(gone, gone.int().argmin(), torch.arange(len(gone), device=gone.device))
        state |= {key: value.index_select(1, source) for key, value in state.items()}


class Runs:
    """The runs of one problem, each of which combines the models that a cure trains.

    Args:
        problem: What is run.
        request: Gives the cure, the schedule and the seed.
        judge: Gives the point that estimates are measured from.
        noise: A factor on the innovations of the gradients, for a noise model that draws them.

    Attributes:
        start: (dim,). The first x.
        plain: The plain model's round, on all the clients.
        dynamics: Each model's round as it is simulated, the plain one first.
        profiles: Their sizes.
    """

    def __init__(self, problem: Problem, request: Request, judge: Judge, noise: float = 1) -> None:
        self.problem, self.request, self.judge, self._noise = problem, request, judge, noise
        federation = problem.federation.as_trained()
        cure, ratio = request.correction.cure, request.correction.ratio
        self.start, self._weights = federation.first_x, cure.weights(ratio).tolist()
        masked = [
            prepare(
                federation.on_half(half) if cure.jackknife else federation,
                problem.step_size * ratio**power,
                self.start,
                scheduled=request.schedule is not None,
            )
            for power, half in cure.places
        ]
        self.plain, self.dynamics = masked[0], [cheapest(each, self.start) for each in masked]
        self.profiles = [each.profile for each in self.dynamics]

    def tally(
        self, rounds: int, chains: int, report: Callable[[float], None] | None = None
    ) -> Tally:
        """Return the tally of so many runs of one length; see `fill`."""
        (found,) = self.fill([Tally(self.request.length(rounds), self.judge)], chains, report)
        return found

    def fill(
        self,
        tallies: Sequence[Tally],
        chains: int,
        report: Callable[[float], None] | None = None,
        longest_block: float = math.inf,
    ) -> Iterator[Tally]:
        """Add `chains` runs to tallies of rising lengths, and yield each when it has them all.

        A longer run continues a shorter one, and a schedule spans the longest.

        Args:
            tallies: See above.
            chains: The number of runs. They go in groups that fit in memory.
            report: Is told the share of the work that is done.
            longest_block: Without it, the plain runs of the first group are those of `trajectory`.
                A short block wastes less where the caller may stop early.

        Raises:
            DivergenceError: If too few runs last to give a mean and its error.
        """
        lengths = [tally.length for tally in tallies]
        size, rounds = self._group_size(lengths, chains), lengths[-1][0]
        offset, compiler = _Offset(self.judge.centre), Compiler(self.request.compile)
        steppers = [Stepper(each, offset) for each in self.dynamics]
        for first in range(0, chains, size):
            # The last group is filled up, so that all share one kernel.
            runner, lost = self._runner(steppers, compiler, size, first, rounds, longest_block)
            runner.expect(rounds * math.ceil(chains / size))
            count = min(size, chains - first)

            def observe(stretch: Stretch, first: int = first, count: int = count) -> None:
                if report is not None:
                    report((first + count * stretch.rounds.stop / rounds) / chains)

            for tally, errors in zip(tallies, self._errors(runner, lengths, observe), strict=True):
                tally.add(errors[:count], ~lost[:count])
                # A score that is not finite may be so in a short run alone.
                lasting = tally is tallies[-1] or bool(lost.any())
                if lasting and chains - tally.lost < min(chains, 2):
                    raise DivergenceError(self.blow_ups(tally, bool(lost.any())))
                if tally.runs == chains:
                    yield tally
            del runner  # before the next group's state is made

    def blow_ups(self, tally: Tally, iterates: bool = True) -> str:
        """Say how many runs blew up, where it is known whether the `iterates` of any did."""
        what = "The iterates diverge" if iterates else "The scores of evaluate are not finite"
        either = ", or have a score that is not finite" * (iterates and bool(self.judge.names))
        return (
            f"{what} at step_size={self.problem.step_size:g}: by round {tally.length[0]:,}, "
            f"{tally.lost:,} of {tally.runs:,} runs blew up{either}; lower step_size."
        )

    def _group_size(self, lengths: Sequence[Length], chains: int) -> int:
        held = len(self.start) * _most_open(lengths)
        held += _HELD * max(profile.cost.widest for profile in self.profiles)
        held += 2 * sum(profile.carried for profile in self.profiles)
        size = -(-chains // -(-chains // max(_GROUP // held, 1)))  # of equal groups, the largest
        kept = len(lengths) * (2 * len(self.start) + chains * (3 + len(self.judge.names)))
        what, remedy = f"A forecast from {chains:,} runs", "lower chains, or the model's size"
        memory.require(self.start.device, 8.0 * (size * held + kept), what, remedy)
        return size

    def _runner(
        self,
        steppers: list[Stepper],
        compiler: Compiler,
        size: int,
        first: int,
        rounds: int,
        longest_block: float,
    ) -> tuple[Runner, Tensor]:
        """Return the runner of the group that begins with run `first`, and who is lost in it."""
        seed = seed_of(self.request.seed, {"first run": first}) if first else self.request.seed
        source = scheduled_draws(self.dynamics[0], seed, self.request.schedule, rounds)

        def draw(index: int, leading: tuple[int, int]) -> Inputs:
            block = source(index, leading)
            scaled = (
                {} if self._noise == 1 else {GRADIENTS: self._noise * block[GRADIENTS].double()}
            )
            return block | scaled

        lost = torch.zeros(size, dtype=torch.bool, device=self.start.device)
        models = [_Survivors.at(stepper, self.start, size) for stepper in steppers]
        for model in models:
            model.lost = lost
        block = int(min(block_length(self.profiles[0], size), longest_block))
        return Runner(models, draw, block, compiler, overwrite=True), lost

    def _errors(
        self, runner: Runner, lengths: Sequence[Length], observe: Callable[[Stretch], None]
    ) -> Iterator[Tensor]:
        """Yield a group's estimates minus the centre, (runs, dim), at each length."""
        opening: dict[int, list[int]] = {}
        for rounds, tail in lengths:
            opening.setdefault(rounds - tail, []).append(rounds)
        tails, shape = dict(lengths), runner.models[0].state["x"].shape[1:]
        every = math.ceil(_STRETCH / sum(each.cost.seconds(shape[0]) for each in self.profiles))
        sums: dict[int, Tensor] = {}  # over each tail that has begun, by the round that ends it

        def add(stretch: Stretch) -> None:
            pairs = zip(self._weights, stretch.sums, strict=True)
            combined = sum(weight * own["x"][0] for weight, own in pairs) if sums else 0
            sums.update({rounds: total + combined for rounds, total in sums.items()})

        try:
            for stop in sorted({*opening, *tails}):
                runner.advance(stop, add, observe, every=every)
                if stop in tails:
                    yield sums.pop(stop) / tails.pop(stop)
                sums |= {rounds: self.start.new_zeros(()) for rounds in opening.get(stop, ())}
        except RunawayError:  # the whole group is lost, and is counted so at the other lengths
            yield from (self.start.new_full(shape, math.nan) for _ in tails)


def _most_open(lengths: Sequence[Length]) -> int:
    """Return the most tails that one round belongs to."""
    return max(sum(r - tail < end <= r for r, tail in lengths) for end, _ in lengths)
