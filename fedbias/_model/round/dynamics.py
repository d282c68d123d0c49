"""One round of one chain, z' = Φ(z, ε), assembled from the three plugins."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedbias._base import memory
from fedbias._base.errors import PluginError
from fedbias._base.random import stream
from fedbias._contracts.algorithm import State
from fedbias._contracts.calls import blaming
from fedbias._contracts.noise import mixed
from fedbias._contracts.round import Round, Step, unrolled
from fedbias._model.federation import Federation
from fedbias._model.halved import check_request

from .draws import Loop as Loop, Replay, Trial
from .events import Event
from .inputs import GRADIENTS, PARTICIPANTS, GradientNoise, Input, Inputs, Small
from .participants import participants_of

MEMORY = "noise.memory"  # the state entry that holds a noise model's memory
# The endings of what a `Cohort` carries beside a client entry: what all its rows have gained, and
# their weighted sum.
SHIFT, TOTAL = " (shift)", " (total)"

# Computes the clients' noisy gradients from (theta, this step's noise, step).
Oracle = Callable[[Tensor, Tensor, Step], Tensor]
# Numbers that a round and its derivatives hold at once: for each coordinate of a local iterate,
# and for each innovation.
_HELD_PER_COORDINATE, _HELD_PER_INNOVATION = 40, 8
_STAND_INS = 64  # clients that a prediction still computes with, however many there are


class Seating(NamedTuple):
    """A round as it is computed: on every client, or on the few that were drawn."""

    dynamics: "Dynamics"
    state: State
    inputs: Inputs
    clients: Tensor | None  # the number of each row's client; None if the rows are all of them


class Dynamics:
    """The round of a federation at one step size.

    Attributes:
        inputs: The law of each random input, by name.
        participants: That of who takes part, or None if all do.
        vectorised: Whether `torch.vmap` can follow the plugins.
    """

    def __init__(self, federation: Federation, step_size: float) -> None:
        self.federation, self.step_size = federation, step_size
        self.device, clients, dim = federation.device, federation.clients, federation.objective.dim
        self.draws_per_round = federation.local_steps + federation.algorithm.extra_draws
        with blaming(federation.noise, "shape"):
            self.noise_shape = tuple(federation.noise.shape(federation.objective, clients))
        held = _HELD_PER_COORDINATE * clients * dim
        held += _HELD_PER_INNOVATION * math.prod(self.noise_shape)
        memory.require(
            self.device,
            8.0 * self.draws_per_round * held,
            f"A round of {clients:,} clients, {federation.local_steps:,} local steps and dim={dim}",
            "lower those numbers"
            + "; for identical clients, fedbias.predict costs the same at any number of them"
            * (not federation.fixed_clients and clients > _STAND_INS),
        )
        ones = torch.ones(clients, 1, dtype=torch.float64, device=self.device)
        given = federation.objective.weights
        self.weights = ones / clients if given is None else given[:, None]
        counts = federation.steps if isinstance(federation.steps, int) else federation.steps.steps
        self.steps = ones * ones.new_tensor(counts).reshape(-1, 1)
        self.everyone = ones.bool()
        self.no_noise = ones.new_zeros(()).expand(self.draws_per_round, *self.noise_shape)
        with blaming(federation.noise, "init"):
            self.first_memory = federation.noise.init(self.no_noise[0].clone())
        self.vectorised = True  # until `preflight` finds otherwise
        self.participants = participants_of(federation, self.weights[:, 0])
        self.inputs: dict[str, Input] = {GRADIENTS: GradientNoise(federation, self.no_noise.shape)}
        if self.participants is not None:
            self.inputs[PARTICIPANTS] = self.participants

    @property
    def own_inputs(self) -> list[str]:
        """The names of the inputs that the algorithm draws itself, once `preflight` has run."""
        return [name for name in self.inputs if name not in (GRADIENTS, PARTICIPANTS)]

    @property
    def small(self) -> dict[str, Small]:
        """The small inputs, the gradients' first."""
        return {name: law for name, law in self.inputs.items() if isinstance(law, Small)}

    @property
    def events(self) -> dict[str, Event]:
        """The other inputs."""
        return {name: law for name, law in self.inputs.items() if isinstance(law, Event)}

    def init(self, x: Tensor) -> State:
        """Return the state of a chain that starts at `x`."""
        state = dict(self.federation.algorithm.init(x.clone(), self.federation.clients))
        return state if self.first_memory is None else state | {MEMORY: self.first_memory}

    def carried(self, state: State) -> State:
        """Return a state, which may have leading axes, in the form that `simulate` takes."""
        return self.whole(state)

    def whole(self, state: State) -> State:
        """Return a state, in whichever form, as the algorithm knows it."""
        axis = state["x"].ndim - 1
        return {
            key: value + state[key + SHIFT].unsqueeze(axis) if key + SHIFT in state else value
            for key, value in state.items()
            if not key.endswith((SHIFT, TOTAL))
        }

    def writable(self, state: State) -> State:
        """Return a state that `simulate` may change in place."""
        return state

    def seated(self, state: State, inputs: Inputs) -> Seating:
        """Return what a round computes with."""
        return Seating(self, state, inputs, None)

    def draw_block(self, seed: int, index: int, leading: tuple[int, ...]) -> Inputs:
        """Draw block `index` of a simulation. Each block has its own streams."""
        return self._draw(seed, (index, stream.GENERATION, 0), leading)

    def probe(self, key: int, rounds: int) -> Inputs:
        """Draw some rounds for the check that `key`, a `Probe`, names."""
        return self._draw(0, (key, 0), (rounds,))

    def rehearse(self, key: int, index: int, leading: tuple[int, ...]) -> Inputs:
        """Draw block `index` of the trial simulation that `key`, a `Probe`, names."""
        return self._draw(0, (key, index, 0, 0), leading)

    def innovations(self, inputs: Inputs) -> Inputs:
        """Return `inputs`, (rounds, ...), with each small one's innovations for its draws."""
        return inputs | {name: law.innovations(inputs[name]) for name, law in self.small.items()}

    def silence(self) -> Inputs:
        """Return innovations of zero for every small input."""
        zero = self.weights.new_zeros(())
        return {name: zero.expand(law.shape) for name, law in self.small.items()}

    def expected_counts(self) -> Tensor:
        """Return how often each client is drawn in a round, on average."""
        if self.participants is None:
            return torch.ones_like(self.weights[:, 0])
        return self.participants.expected

    def smooth(self, theta: Tensor, innovation: Tensor, step: Step) -> Tensor:
        """The oracle that takes innovations, and can be differentiated in them."""
        noisy: Tensor = self.federation.noise(self.federation.objective, theta, innovation)
        return noisy

    def simulate(
        self,
        state: State,
        inputs: Inputs,
        scale: Tensor | None = None,
        watch: Callable[[Tensor, Step], None] | None = None,
        in_place: bool = False,
        **options: Any,
    ) -> State:
        """Run a round on drawn inputs, the small ones times `scale`.

        `watch` sees where gradients are taken, `in_place` says that the state came from
        `writable`, and `options` are those of `advance`.
        """
        federation = self.federation

        def oracle(theta: Tensor, draw: Tensor, step: Step) -> Tensor:
            if watch is not None:
                watch(theta, step)
            if MEMORY in state:
                return self.smooth(theta, draw, step)
            return federation.noise.perturb(federation.objective, theta, draw, scale)

        # Without memory, the noise model scales its own draws.
        plain = {k: inputs[k].double() for k in self.small if k != GRADIENTS or MEMORY in state}
        scaled = plain if scale is None else {name: scale * plain[name] for name in plain}
        return self.advance(state, inputs | scaled, oracle, drawn=True, **options)

    def advance(
        self,
        state: State,
        inputs: Inputs,
        oracle: Oracle | None = None,
        *,
        tilt: Tensor | None = None,
        step_size: Tensor | None = None,
        loop: Loop = unrolled,
        trial: Trial | None = None,
        drawn: bool = False,
    ) -> State:
        """Run a round.

        Args:
            state: One chain's state.
            inputs: One round's inputs. Without participants, every client takes part.
            oracle: Turns a row of the gradients' input into gradients; by default `smooth`.
            tilt: Is added to the participants in the averages alone, to differentiate in them.
            step_size: Stands in for the step size while the round is traced.
            loop: Runs `Round.repeat`.
            trial: Answers the round's own draws, while their inputs are not yet known.
            drawn: Whether the gradients' input holds the noise model's draws, not innovations.
        """
        federation, present, shares = self.federation, self.everyone, self.weights
        noise = mixed(federation.noise, federation.objective, inputs[GRADIENTS], drawn)
        oracle = oracle or self.smooth
        attended = None
        if self.participants is not None and PARTICIPANTS in inputs:
            counts = inputs[PARTICIPANTS][:, None]
            if self.participants.may_be_empty:
                # An empty round is run with everyone, so that it stays finite, and is discarded.
                attended = self.participants.shares(counts, self.weights).sum() > 0
                counts = torch.where(attended, counts, torch.ones_like(counts))
            present, counts = counts > 0, counts if tilt is None else counts + tilt[:, None]
            shares = self.participants.shares(counts, self.weights)
            shares = shares / shares.sum()
        carried: State = {}
        if MEMORY in state:
            noise = self._remembered(state[MEMORY], noise, present)
            carried[MEMORY] = noise[-1]
        # Indexing would make a derivative in the noise quadratic in the number of steps.
        rows: Callable[[], Sequence[Tensor]] = functools.cache(noise.unbind)

        def gradient(theta: Tensor, step: Step) -> Tensor:
            check_request(federation.noise)
            if isinstance(step, Tensor):
                return oracle(theta, noise.index_select(0, step.reshape(1))[0], step)
            if not 0 <= step < self.draws_per_round:
                raise PluginError(
                    f"{type(federation.algorithm).__name__} asks for the gradient of step {step}, "
                    f"but a round has steps 0 to {self.draws_per_round - 1}; declare more with "
                    "extra_draws."
                )
            return oracle(theta, rows()[step], step)

        draws = trial or Replay(type(federation.algorithm).__name__, inputs, self.own_inputs)
        round_ = Round(
            self.step_size if step_size is None else step_size,
            federation.local_steps,
            self.weights,
            present,
            self.steps,
            shares,
            not isinstance(federation.steps, int),
            gradient,
            draws.counting(loop),
            draws,
        )
        own = {key: value for key, value in state.items() if key != MEMORY}
        result: State = federation.algorithm(own, round_)
        draws.finish()
        result = result | carried if carried else result
        if attended is None:
            return result
        return {key: torch.where(attended, value, state[key]) for key, value in result.items()}

    def map(self, function: Callable[..., Any], *axes: int | None) -> Callable[..., Any]:
        """Map `function` over the first axis of the arguments whose entry in `axes` is 0."""
        if self.vectorised:
            return torch.vmap(function, axes)

        def looped(*args: Any) -> Any:
            first = args[axes.index(0)]
            size = len(next(iter(first.values())) if isinstance(first, dict) else first)
            pairs = list(zip(args, axes, strict=True))
            rows = ([a if axis is None else _row(a, i) for a, axis in pairs] for i in range(size))
            return _stacked([function(*row) for row in rows])

        return looped

    def _draw(self, seed: int, key: tuple[int, ...], leading: tuple[int, ...]) -> Inputs:
        return {
            name: law.draw(stream.Stream(seed, *key, number, device=self.device), leading)
            for number, (name, law) in enumerate(self.inputs.items())
        }

    def _remembered(self, held: Tensor, innovations: Tensor, present: Tensor) -> Tensor:
        """Return the memory at each draw. It moves only for the steps that a client takes."""
        federation, values = self.federation, []
        for step, innovation in enumerate(innovations.unbind()):
            moved = federation.noise.advance(held, innovation)
            if federation.participation is not None or not isinstance(federation.steps, int):
                active = (
                    present if step >= federation.local_steps else present & (step < self.steps)
                )
                moved = torch.where(active.reshape(-1, *[1] * (moved.ndim - 1)), moved, held)
            values.append(held := moved)
        return torch.stack(values)


def _row(value: Tensor | State, index: int) -> Tensor | State:
    return value[index] if isinstance(value, Tensor) else {k: v[index] for k, v in value.items()}


def _stacked(rows: list[Any]) -> Any:
    if isinstance(rows[0], dict):
        return {key: torch.stack([row[key] for row in rows]) for key in rows[0]}
    if isinstance(rows[0], tuple):
        return tuple(_stacked(list(column)) for column in zip(*rows, strict=True))
    return torch.stack(rows)
