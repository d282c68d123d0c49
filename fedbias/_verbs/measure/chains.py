"""The chains of a measurement: their state, and their running sums between marks."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbias._analysis.steady_state.outcomes import SteadyState
from fedbias._analysis.steady_state.refusals import escaped
from fedbias._base.interrupts import uninterruptible
from fedbias._base.threads import one_torch_thread
from fedbias._base.validate import Array
from fedbias._contracts.algorithm import State
from fedbias._engine.fusion import Compiler, Sums
from fedbias._engine.stepper import Stepper, simulated_cost
from fedbias._model.round.inputs import GRADIENTS, PARTICIPANTS, Inputs, at

from .losses import Losses
from .plan import Plan
from .request import Request
from .tails import NoiseTails, powers_of

# A stretch's sums, as (copies, chains, ...), with its "rounds", its "first" and "last" x,
# and the "powers" of its draws.
Segment = dict[str, Array]

_RUNAWAY = 1e7  # times the expected range of x
_LONG = 100  # mixing times, before which round-off has not moved what is conserved enough to matter


class Track:
    """One level's chains.

    Attributes:
        segments: The closed stretches since the burn-in.
    """

    def __init__(
        self, steady: SteadyState, scales: tuple[float, ...], chains: int, request: Request
    ):
        self.steady, self.scales, flat = steady, scales, steady.flat
        optimum = steady.problem.optimum.point if request.moments else None
        self.losses = Losses(steady, simulated_cost(steady.profile, scales))
        self._fitted = steady.fitted if scales == (1.0,) else None
        # The derivative acts on every client's noise, which a cohort does not draw.
        masked = steady.dynamics is flat.dynamics
        self.needs_totals = steady.linearisation is not None and masked and not self._fitted
        control = self._fitted.control if self._fitted else None
        self.stepper = Stepper(steady.dynamics, steady.profile, steady.x, scales, optimum, control)
        self._factors = steady.point.new_tensor(scales)[:, None, None]
        start = steady.start
        self._range = steady.spread + float(flat.x(start - steady.point).abs().max())
        first = start + (self._factors.abs() - 1) * (start - steady.point)
        self.state = steady.dynamics.carried(flat.unpack(first.expand(-1, chains, -1).clone()))
        self.anchor = self.state  # at the last mark
        self.sums: Sums = {}
        self.segments: list[Segment] = []

    def check(self, state: State, rounds: int) -> None:
        """Raise if `state`, reached after `rounds`, has run away."""
        distance = (state["x"] - self.steady.x).abs().max()
        total = sum(value.sum() for value in state.values())
        if not distance + 0 * total <= _RUNAWAY * self._range:
            raise escaped(self.steady.problem, rounds)

    def strayed(self, position: int, rounds: int) -> Sums:
        """Return what round-off in conserved quantities added to the last `rounds` of x's sum.

        That round-off is a random walk, which nothing pulls back. An estimator magnifies it by
        dividing a quiet copy by its scale, so the error of a long run would grow without end.
        """
        steady, found = self.steady, self.steady.linearisation
        matters = min(map(abs, self.scales)) < 1 and position > _LONG * steady.mixing_time
        if not matters or found is None or steady.arrival is not None:
            return {}
        moved = steady.flat.pack(steady.dynamics.whole(self.state)) - steady.point
        shifts = found.lasting(moved.flatten(0, -2))
        return {} if shifts is None else {"strayed": rounds * shifts.view_as(self.state["x"])}

    def open_segment(self, rounds: int, totals: Tensor | None, powers: Array) -> Segment:
        """Return the stretch since the last mark, in which the noise summed to `totals`."""
        steady, sums = self.steady, dict(self.sums)
        flat, found, control = steady.flat, steady.linearisation, sums.pop("control", 0)
        first, last = (state["x"] - steady.x for state in (self.anchor, self.state))
        correction = leak = torch.zeros_like(last)
        # The balance identity holds for x at the rounds' starts, and x is summed at their ends.
        if self._fitted is not None:
            correction = self._fitted.respond(self.anchor, self.state) - control + (first - last)
        if found is not None:
            now = flat.pack(steady.dynamics.whole(self.state))
            if steady.arrival is None:
                leak = found.leak(now - steady.point)
            if self.needs_totals and totals is not None:
                pushed = self._factors * found.derivative.noise(totals)
                change = now - flat.pack(self.anchor) - pushed
                correction = found.respond(change, rough=True) + (first - last)
        correction = correction - sums.pop("strayed", 0)
        parts = sums | {"correction": correction, "leak": leak, "first": first, "last": last}
        return {"rounds": np.array(float(rounds)), "powers": powers} | _to_arrays(parts)

    def snapshot(self) -> dict[str, Any]:
        """Return all that `restore` needs."""
        parts = {"state": self.state, "anchor": self.anchor, "sums": self.sums}
        arrays = {name: _to_arrays(part) for name, part in parts.items()}
        return arrays | {"centre": self.steady.x.cpu().numpy(), "segments": list(self.segments)}

    def restore(self, stored: dict[str, Any], rounds: int) -> None:
        """Go back to a snapshot whose open sums cover `rounds`, wherever its centre was."""
        move = stored["centre"] - self.steady.x.cpu().numpy()
        self.segments = [_recentred(each, move, each["rounds"]) for each in stored["segments"]]
        self.state, self.anchor, self.sums = (
            {key: self.steady.point.new_tensor(value) for key, value in part.items()}
            for part in (
                stored["state"],
                stored["anchor"],
                _recentred(stored["sums"], move, rounds),
            )
        )
        self.state, self.anchor = map(self.steady.dynamics.carried, (self.state, self.anchor))


class Simulation:
    """Every level's chains, advanced together on the same noise.

    Attributes:
        position: The rounds done, burn-in included.
        anchored: The position of the last mark.
    """

    def __init__(self, steadies: Sequence[SteadyState], plan: Plan, request: Request) -> None:
        pairs = zip(steadies, plan.choice.scales, strict=True)
        self.tracks = [Track(steady, scales, plan.chains, request) for steady, scales in pairs]
        self.plan, self._seed, self._flat = plan, request.seed, steadies[0].flat
        self.position = self.anchored = 0
        self._dynamics, self._totals = steadies[0].dynamics, None
        if any(track.needs_totals for track in self.tracks):
            self._totals = steadies[0].point.new_zeros(plan.chains, self._flat.noise_size)
        self._counts_powers, self._powers = NoiseTails(self._dynamics).is_counted, np.zeros(3)
        self._blocks: dict[int, Inputs] = {}

    @property
    def compiled(self) -> bool:
        """Whether every level runs fused."""
        return all(track.stepper.compiled for track in self.tracks)

    def saving(self, total: float) -> float:
        """Return the seconds that compiling would save up to position `total`."""
        return sum(t.stepper.saving(self.plan.chains, total - self.position) for t in self.tracks)

    def compile(self, compiler: Compiler) -> None:
        """Let `compiler` try every level."""
        steppers, states = [t.stepper for t in self.tracks], [t.state for t in self.tracks]
        compiler.attempt(steppers, states, self._noise(self.position // self.plan.block))

    def next_cut(self) -> int:
        """Return the position at which the present block of noise ends."""
        return (self.position // self.plan.block + 1) * self.plan.block

    def advance(self, stop: int) -> None:
        """Run up to position `stop`, which must not be past `next_cut`."""
        index, first = divmod(self.position, self.plan.block)
        noise, rounds = self._noise(index), range(first, first + stop - self.position)
        counted = self.position >= self.plan.burn_in
        chores: list[Callable[[], None]] = []
        if rounds.stop == self.plan.block:
            chores.append(functools.partial(self._draw, index + 1))
        if counted:
            chores.append(functools.partial(self._add_noise, at(noise, slice(first, rounds.stop))))
        # Beside a native kernel's threads, torch's idle ones would spin and take their time.
        native = self.tracks[0].stepper.has_own_threads
        with uninterruptible(), one_torch_thread(True) if native else contextlib.nullcontext():
            outcomes = [
                track.stepper.run(track.state, noise, rounds, chores * (track is self.tracks[-1]))
                for track in self.tracks
            ]
            for track, (state, sums) in zip(self.tracks, outcomes, strict=True):
                track.check(state, stop)
                track.state = state
                if counted:
                    sums = sums | track.losses.sample(state["x"][0], stop, self.plan.block)
                    sums = sums | track.strayed(stop, len(rounds))
                    track.sums = track.sums | {k: track.sums.get(k, 0) + sums[k] for k in sums}
            self.position = stop
            if stop == self.plan.burn_in:
                self._anchor()

    def segments(self) -> list[list[Segment]]:
        """Return each level's stretches since the burn-in, the open one included."""
        rounds = self.position - self.anchored if self.position > self.plan.burn_in else 0
        return [
            [
                *track.segments,
                *([track.open_segment(rounds, self._totals, self._powers)] if rounds else []),
            ]
            for track in self.tracks
        ]

    def mark(self) -> None:
        """Close the open stretch."""
        closed = self.segments()
        with uninterruptible():
            for track, segments in zip(self.tracks, closed, strict=True):
                track.segments = segments
            self._anchor()

    def snapshot(self) -> dict[str, Any]:
        """Return all that `restore` needs, as arrays and plain values."""
        tracks = [track.snapshot() for track in self.tracks]
        # Right after a mark the totals, which are as large as a table, are all zero.
        totals = None
        if self._totals is not None and self.position > self.anchored:
            totals = self._totals.cpu().numpy().copy()
        positions = {"position": self.position, "anchored": self.anchored}
        return positions | {"totals": totals, "powers": self._powers, "tracks": tracks}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Go back to a snapshot."""
        self.position, self.anchored = snapshot["position"], snapshot["anchored"]
        self._powers = snapshot["powers"]
        # A correction has a mean of zero with or without any stretch's part in it.
        if snapshot["totals"] is not None and self._totals is not None:
            self._totals = self._totals.new_tensor(snapshot["totals"])
        rounds = self.position - self.anchored
        for track, stored in zip(self.tracks, snapshot["tracks"], strict=True):
            track.restore(stored, rounds)

    def _anchor(self) -> None:
        self.anchored, self._powers = self.position, np.zeros(3)
        if self._totals is not None:
            self._totals.zero_()
        for track in self.tracks:
            track.anchor, track.sums = track.state, {}

    def _noise(self, index: int) -> Inputs:
        if index not in self._blocks:
            self._draw(index)
        self._blocks = {key: block for key, block in self._blocks.items() if key >= index}
        return self._blocks[index]

    @torch.no_grad()
    def _draw(self, index: int) -> None:
        leading = (self.plan.block, self.plan.chains)
        self._blocks[index] = self._dynamics.draw_block(self._seed, index, leading)

    @torch.no_grad()
    def _add_noise(self, used: Inputs) -> None:
        flat = self._flat
        if self._counts_powers:
            self._powers = self._powers + powers_of(used[GRADIENTS])
        if self._totals is None:
            return
        for name, total in flat.small_inputs(self._totals).items():
            flat.dynamics.small[name].accumulate(total, used[name])
        if (counts := used.get(PARTICIPANTS)) is not None:
            surplus = counts.sum(0) - len(counts) * flat.dynamics.expected_counts()
            self._totals[:, flat.innovation_size :] += surplus


def _recentred(sums: Segment, move: Array, rounds: Array | int) -> Segment:
    """Return `sums` as if `move` had been added to each x in them."""
    if not sums or not move.any():
        return sums
    moved = {name: sums[name] + move for name in ("first", "last") if name in sums}
    square = sums["square"] + move * (2 * sums["x"] + rounds * move)
    return sums | moved | {"x": sums["x"] + rounds * move, "square": square}


def _to_arrays(tensors: dict[str, Tensor]) -> dict[str, Array]:
    return {key: value.cpu().numpy() for key, value in tensors.items()}
