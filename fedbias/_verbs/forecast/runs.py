"""Many independent runs from one start, of which only the sums over open tails are kept."""

import functools
import math
from collections.abc import Iterator, Sequence

from torch import Tensor

from fedbias._base import memory
from fedbias._contracts.algorithm import State
from fedbias._contracts.round import Step
from fedbias._engine.fusion import Compiler, Sums
from fedbias._engine.runner import Chains, Runner, Stretch
from fedbias._engine.stepper import Stepper, Summands, block_length
from fedbias._model.problem import Problem
from fedbias._model.round.cohort import cheapest
from fedbias._model.round.preflight import prepare

from .request import Correction, Length

_HELD = 20  # arrays of a round's widest size, at once, by each chain


class _Offset(Summands):
    """x, measured from a point near it so that its sum keeps its digits."""

    def __init__(self, centre: Tensor) -> None:
        self._centre = centre

    def after(self, state: State, local: dict[Step, Tensor]) -> Sums:
        return {"x": state["x"] - self._centre}


class Runs:
    """The runs of one problem, each of which combines the models that a cure trains.

    Attributes:
        start: (dim,). The first x.
        plain: The plain model's round, on all the clients.
        dynamics: Each model's round as it is simulated, the plain one first.
        profiles: Their sizes.
    """

    def __init__(self, problem: Problem, correction: Correction) -> None:
        self.problem, self.cure = problem, correction.cure
        federation = problem.federation.as_trained()
        self.start, self._weights = federation.first_x, self.cure.weights(correction.ratio).tolist()
        masked = [
            prepare(
                federation.on_half(half) if self.cure.jackknife else federation,
                problem.step_size * correction.ratio**power,
                self.start,
            )
            for power, half in self.cure.places
        ]
        self.plain, self.dynamics = masked[0], [cheapest(each, self.start) for each in masked]
        self.profiles = [each.profile for each in self.dynamics]

    def errors(
        self,
        lengths: Sequence[Length],
        chains: int,
        seed: int,
        compile: bool | None,
        longest_block: float = math.inf,
    ) -> Iterator[Tensor]:
        """Yield the estimates minus the optimum, (chains, dim), for each of the rising `lengths`.

        A longer run continues a shorter one. With `longest_block` left out, the plain runs are
        those of `trajectory`; a short block wastes less where the caller may stop early.

        Raises:
            DivergenceError: If the errors blow up.
        """
        opening: dict[int, list[int]] = {}
        for rounds, tail in lengths:
            opening.setdefault(rounds - tail, []).append(rounds)
        tails = dict(lengths)
        held = len(self.start) * _most_open(lengths)
        held += _HELD * max(profile.cost.widest for profile in self.profiles)
        held += 2 * sum(profile.carried for profile in self.profiles)
        memory.require(
            self.start.device,
            8.0 * chains * held,
            f"A forecast from {chains:,} runs",
            "lower chains",
        )
        offset = _Offset(self.problem.optimum.point)
        models = [Chains.at(Stepper(each, offset), self.start, chains) for each in self.dynamics]
        block = int(min(block_length(self.profiles[0], chains), longest_block))
        draw = functools.partial(self.dynamics[0].draw_block, seed)
        runner = Runner(models, draw, block, Compiler(compile), overwrite=True)
        sums: dict[int, Tensor] = {}  # over each tail that has begun, by the round that ends it

        def add(stretch: Stretch) -> None:
            pairs = zip(self._weights, stretch.sums, strict=True)
            combined = sum(weight * own["x"][0] for weight, own in pairs)
            sums.update({rounds: total + combined for rounds, total in sums.items()})

        runner.expect(max(tails))
        for stop in sorted({*opening, *tails}):
            runner.advance(stop, add)
            if stop in tails:
                yield sums.pop(stop) / tails[stop]
            sums |= {rounds: self.start.new_zeros(()) for rounds in opening.get(stop, ())}


def _most_open(lengths: Sequence[Length]) -> int:
    """Return the most tails that one round belongs to."""
    return max(sum(r - tail < end <= r for r, tail in lengths) for end, _ in lengths)
