"""Many rounds of many chains, with running sums in place of history."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fedbias._contracts.algorithm import State
from fedbias._contracts.round import Step, unrolled
from fedbias._model.round.cost import Cost, Profile
from fedbias._model.round.dynamics import MEMORY, Dynamics, Gradient, Loop
from fedbias._model.round.inputs import Inputs

from .compile.outcomes import Failed
from .compile.shortcut import Round, Shortcut, eagerly
from .fusion import Chores, Example, Kernel, Outcome, Sums, fuse, saving

_BLOCK_BYTES = 2**24  # of inputs drawn at once: enough to hide the calls, and still in cache
_LONGEST_BLOCK = 256  # rounds; a fixed-length run that is extended repeats up to so many
_ROUNDS_PER_COPY = 8  # of the carried state's size in rounds' work, so that copying it costs little

# Takes a round's state and inputs, and returns (dim,) numbers whose expectation is zero.
Control = Callable[[State, Inputs, Loop], Tensor]


class Stepper:
    """Advances copies of chains, whose state is (copies, chains, ...), through blocks of noise.

    Args:
        dynamics: The round.
        profile: Its size.
        centre: The point that "x" and "square" are summed from.
        scales: The factor on the noise of each copy.
        optimum: If given, second moments about it are summed too.
        control: If given, it is summed too.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        profile: Profile,
        centre: Tensor,
        scales: tuple[float, ...] = (1.0,),
        optimum: Tensor | None = None,
        control: Control | None = None,
    ) -> None:
        self._control = control
        self.dynamics, self._centre, self._optimum = dynamics, centre, optimum
        self._scales = None if scales == (1.0,) else centre.new_tensor(scales)
        self._copies = len(scales)
        self._cost = simulated_cost(profile, scales)
        self._kernel: Kernel | None = None
        self._shortcut: Shortcut | None = None

    @property
    def compiled(self) -> bool:
        """Whether rounds run fused."""
        return self._kernel is not None

    @property
    def has_own_threads(self) -> bool:
        """Whether rounds run on threads that are not torch's."""
        return self._kernel is not None and self._kernel.has_own_threads

    def saving(self, chains: int, rounds: float) -> float:
        """Return the seconds that compiling would save over `rounds`, by the cost model."""
        return saving(self._cost, chains * self._copies, rounds)

    def compile(self, state: State, block: Inputs, patient: bool, choosy: bool = False) -> Outcome:
        """Fuse the rounds, for states and blocks of these shapes; see `fuse`."""
        if self.dynamics.vmap_obstacle:
            reason = "The round cannot be compiled: it uses NumPy, or branches on a tensor's value."
            return Failed(reason, of_round=True)
        # Second moments need each step's iterate, which a loop does not give up.
        rounds, looped = (self._one_chain, self._all_chains), self._optimum is None
        example = Example(*rounds, state, block, self._scales, self.dynamics.step_size, looped)
        if isinstance(outcome := fuse(example, patient, choosy), Kernel):
            self._kernel = outcome
        return outcome

    def take_shortcut(self) -> None:
        """Let uncompiled rounds repeat a recording, and no longer call the plugins."""
        self._shortcut = self._shortcut or Shortcut()

    def run(
        self,
        state: State,
        block: Inputs,
        rounds: range,
        chores: Chores = (),
        overwrite: bool = False,
    ) -> tuple[State, Sums]:
        """Run some rounds of a block, and return the state and the sums over them.

        `chores` are done too, on idle threads if there are any. With `overwrite`, the caller gives
        up `state`, which spares a copy of it.
        """
        if self._kernel is not None:
            return self._kernel(state, block, rounds, chores, overwrite)
        round_: Round = functools.partial(self._all_chains, scales=self._scales, in_place=True)
        outcome = None
        if self._shortcut is not None:
            outcome = self._shortcut.run(round_, state, block, rounds, overwrite)
        if outcome is None:
            state = state if overwrite else self.dynamics.writable(state)
            outcome = eagerly(round_, state, block, rounds)
        for chore in chores:
            chore()
        return outcome

    def _all_chains(
        self,
        state: State,
        inputs: Inputs,
        scales: Tensor | None,
        step_size: Tensor | None = None,
        loop: Loop = unrolled,
        in_place: bool = False,
    ) -> tuple[State, Sums]:
        one = functools.partial(self._one_chain, step_size=step_size, loop=loop, in_place=in_place)
        mapped = self.dynamics.map(one, 0, 0, None)
        if scales is not None:
            every = self.dynamics.map(mapped, 0, None, 0)
            return every(state, inputs, scales)  # type: ignore[no-any-return]
        result, seen = mapped({key: value[0] for key, value in state.items()}, inputs, None)
        return {k: v[None] for k, v in result.items()}, {k: v[None] for k, v in seen.items()}

    def _one_chain(
        self,
        state: State,
        inputs: Inputs,
        scale: Tensor | None,
        step_size: Tensor | None = None,
        loop: Loop = unrolled,
        in_place: bool = False,
    ) -> tuple[State, Sums]:
        """Run one round, and return what is to be summed over rounds."""
        local: dict[Step, Tensor] = {}

        def watch(real: Gradient, theta: Tensor, noise: Tensor, step: Step) -> Tensor:
            local.setdefault(step, theta)
            return real(theta, noise)

        watching = None if self._optimum is None else watch
        seen = {} if self._control is None else {"control": self._control(state, inputs, loop)}
        result = self.dynamics.simulate(
            state, inputs, scale, in_place, oracle=watching, step_size=step_size, loop=loop
        )
        offset = result["x"] - self._centre
        seen |= {"x": offset, "square": offset * offset}
        if self._optimum is not None:
            seen |= self._moments(result, local, self._optimum)
        return {key: result[key] for key in state}, seen

    def _moments(self, state: State, local: dict[Step, Tensor], optimum: Tensor) -> Sums:
        weights, steps = self.dynamics.weights, self.dynamics.federation.local_steps
        seen = {"moment x": (state["x"] - optimum).square()}
        for key, value in state.items():
            if key not in ("x", MEMORY):
                per_client = key in self.dynamics.client_entries
                square = value.square()
                seen[f"moment {key}"] = (
                    (square.movedim(0, -1) @ weights[:, 0]) if per_client else square
                )
        if thetas := [local[step] for step in range(steps) if step in local]:
            seen["moment local"] = (weights * (torch.stack(thetas) - optimum).square()).sum(1)
        return seen


def simulated_cost(profile: Profile, scales: tuple[float, ...]) -> Cost:
    """Return the cost of one copy's round. Scaling a minibatch's noise takes the whole table."""
    return profile.cost if scales == (1.0,) else profile.smooth_cost


def block_length(profile: Profile, chains: int) -> int:
    """Return how many rounds of noise are drawn at once. It decides which noise a seed gives."""
    longest = max(_LONGEST_BLOCK, _ROUNDS_PER_COPY * profile.carried // profile.cost.widest)
    return max(1, min(longest, _BLOCK_BYTES // (chains * profile.draw_bytes)))
