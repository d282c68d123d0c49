"""Many independent runs from one start, of which only the sums over open tails are kept."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedbias._base import memory
from fedbias._base.errors import DivergenceError
from fedbias._engine.fusion import Compiler
from fedbias._engine.stepper import Stepper, block_length
from fedbias._model.problem import Problem
from fedbias._model.round.cohort import cheapest
from fedbias._model.round.preflight import prepare

from .request import Correction, Length

_BLOWN_UP = 1e6  # times the problem's own scale: an error that no stable method passes through
_HELD = 20  # arrays of a round's widest size, at once, by each chain


class Runs:
    """The runs of one problem, each of which combines the models that a cure trains.

    Attributes:
        start: (dim,). The first x.
        plain: The plain model's round, on all the clients.
        dynamics: Each model's round as it is simulated, the plain one first.
        profiles: Their sizes.
    """

    def __init__(self, problem: Problem, correction: Correction) -> None:
        self.problem, self.cure, federation = problem, correction.cure, problem.federation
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
        tails, optimum = dict(lengths), self.problem.optimum
        stops = sorted({1, *opening, *tails} - {0})
        held = len(self.start) * _most_open(lengths)
        held += _HELD * max(profile.cost.widest for profile in self.profiles)
        held += 2 * sum(profile.carried for profile in self.profiles)
        memory.require(
            self.start.device,
            8.0 * chains * held,
            f"A forecast from {chains:,} runs",
            "lower chains",
        )
        sums = {rounds: self.start.new_zeros(()) for rounds in opening.get(0, ())}
        scale = float(torch.stack([self.start - optimum.point, optimum.point]).norm())
        scale = max(scale, self.problem.step_size * optimum.gradient_size)
        last, moved = 0, False
        stretches = self._stretches(stops, chains, seed, compile, longest_block)
        for stop, stretch in zip(stops, stretches, strict=True):
            size = float(stretch.norm(dim=1).max()) / (stop - last)
            if not moved:  # noise alone may set the scale
                scale, moved = max(scale, size), size > 0
            if not (math.isfinite(size) and size <= _BLOWN_UP * scale):
                how = f"{size:.1e} from the optimum" if math.isfinite(size) else "no longer finite"
                raise DivergenceError(
                    f"The iterates diverge at step_size={self.problem.step_size:g}: they are {how} "
                    f"by round {stop:,}; lower step_size."
                )
            sums, last = {rounds: total + stretch for rounds, total in sums.items()}, stop
            if stop in tails:
                yield sums.pop(stop) / tails[stop]
            sums |= {rounds: self.start.new_zeros(()) for rounds in opening.get(stop, ())}

    def _stretches(
        self, stops: list[int], chains: int, seed: int, compile: bool | None, longest_block: float
    ) -> Iterator[Tensor]:
        """Yield the sum of the combined models' errors from each stop to the next."""
        pairs = zip(self.dynamics, self.profiles, strict=True)
        steppers = [Stepper(*pair, self.problem.optimum.point) for pair in pairs]
        states = [
            {k: v.expand(1, chains, *v.shape).clone() for k, v in each.init(self.start).items()}
            for each in self.dynamics
        ]
        block = int(min(block_length(self.profiles[0], chains), longest_block))
        inputs, compiler = self.dynamics[0].draw_block(seed, 0, (block, chains)), Compiler(compile)
        if compiler.due(min(stepper.saving(chains, stops[-1]) for stepper in steppers)):
            compiler.attempt(steppers, states, inputs)
        if chains == 1 and not any(stepper.compiled for stepper in steppers):
            for each in self.dynamics:  # mapping over one chain only adds to each operation's time
                each.vmap_obstacle = "there is one chain"
        done = 0
        for stop in stops:
            total = self.start.new_zeros(())
            while done < stop:
                index, first = divmod(done, block)
                if index and not first:
                    inputs = self.dynamics[0].draw_block(seed, index, (block, chains))
                rounds = range(first, min(block, first + stop - done))
                for number, (stepper, weight) in enumerate(
                    zip(steppers, self._weights, strict=True)
                ):
                    states[number], sums = stepper.run(
                        states[number], inputs, rounds, overwrite=True
                    )
                    total = total + weight * sums["x"][0]
                done += len(rounds)
            yield total


def _most_open(lengths: Sequence[Length]) -> int:
    """Return the most tails that one round belongs to."""
    return max(sum(r - tail < end <= r for r, tail in lengths) for end, _ in lengths)
