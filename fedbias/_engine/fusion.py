"""Choosing a compiled kernel for a stepper, and proving it against the eager round."""

import contextlib
import logging
import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from torch import Tensor

from fedbias._base.errors import CompileError, FallbackWarning, SettingError, warn
from fedbias._contracts.algorithm import State
from fedbias._model.round.cost import Cost
from fedbias._model.round.dynamics import Dynamics, Loop
from fedbias._model.round.inputs import Inputs, at

from .compile.proof import confirm, prove
from .compile.toolchain import KernelError, find_compiler
from .compile.views import UnsupportedError
from .compile.workload import NoGainError, workload_of

if TYPE_CHECKING:
    from .stepper import Stepper

Sums = dict[str, Tensor]
Chores = Sequence[Callable[[], None]]
# Takes (state, inputs, scale, step_size, loop), for one chain or for all.
RoundFunction = Callable[..., tuple[State, Sums]]

# Seconds in a recorded round: to start an operation, and for each number that it writes.
_PER_OPERATION, _PER_NUMBER = 2.5e-6, 1e-9
_SAVED = 0.8  # of that time, by compiling it
# Seconds that compiling must save. The first is a little more than the native generator takes with
# a warm cache. From the second on, a failure is worth a warning. The third is for torch.compile.
_WORTH_COMPILING, _WORTH_WARNING, _WORTH_WAITING = 0.15, 1.5, 40.0
_PROVEN_ROUNDS = 2  # in one call: the fewest in which a round takes over from another
# A native kernel is proven on the chains that write so many numbers in a round, or on so many.
_PROVEN_NUMBERS, _PROVEN_CHAINS = 2**18, 8
_proven: set[str] = set()  # the libraries that have passed a whole proof in this process
# The federations, by id, whose runs have warned. A run compiles one kernel for each step size.
_warned: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def saving(cost: Cost, chains: int, rounds: float) -> float:
    """Return the seconds that a kernel would save over `rounds` recorded ones of this cost."""
    each = _PER_OPERATION * cost.operations + _PER_NUMBER * cost.numbers * chains
    return _SAVED * each * rounds * cost.batched


class Compiler:
    """Compiles steppers when that is asked for or pays, and until then lets them record a round.

    Args:
        wanted: True, False, or None for "when it pays".
        quiet: Whether a failure passes with no warning, because a later attempt will give it.

    Attributes:
        saving: The most seconds that compiling was ever expected to save.
    """

    def __init__(self, wanted: bool | None, quiet: bool = False) -> None:
        self._wanted, self._quiet, self.saving = wanted, quiet, 0.0
        self._tried = math.inf if wanted is False else 0.0  # the saving at the last attempt

    def due(self, saving: float) -> bool:
        """Say whether an attempt is due, now that compiling is expected to save `saving`."""
        self.saving = max(self.saving, saving)
        worth = math.inf if self._wanted else self.saving
        steps = (_WORTH_COMPILING, _WORTH_WARNING, _WORTH_WAITING)
        return self._tried == 0 < worth or any(self._tried < step <= worth for step in steps)

    def attempt(self, steppers: list["Stepper"], states: list[State], block: Inputs) -> None:
        """Compile the steppers. A failure warns once, or raises if compiling was asked for."""
        worth = self._tried = math.inf if self._wanted else self.saving
        for stepper in steppers:
            stepper.take_shortcut()  # in case it gets no kernel
        if worth < _WORTH_COMPILING:
            return
        try:
            for stepper, state in zip(steppers, states, strict=True):
                if not stepper.compiled:
                    stepper.compile(state, block, worth >= _WORTH_WAITING, choosy=not self._wanted)
        except CompileError as error:
            if self._wanted:
                raise
            if self._quiet or worth < _WORTH_WARNING:
                logging.getLogger(__name__).info("The rounds go on uncompiled. %s", error)
            else:
                warn(f"{error} The run goes on uncompiled, which is slower.", FallbackWarning)
            self._tried = worth if worth < _WORTH_WARNING else math.inf
        if all(stepper.compiled for stepper in steppers):
            self._tried = math.inf


def read_compile(value: object) -> bool | None:
    """Return True or False, or None for "auto"."""
    if isinstance(value, bool):
        return value
    if not (isinstance(value, str) and value == "auto"):
        raise SettingError(f"compile must be 'auto', True or False, not {value!r}.")
    return None


@dataclass(frozen=True)
class Kernel:
    """A backend's kernel, with names for the tensors that it takes and returns."""

    backend: Callable[..., list[Tensor]]
    entries: list[str]
    inputs: list[str]
    sums: list[str]
    fixed: list[Tensor]
    has_own_threads: bool
    library: str = ""  # names its code, if that takes any constants and any number of chains

    def __call__(
        self, state: State, block: Inputs, rounds: range, chores: Chores, overwrite: bool = False
    ) -> tuple[State, Sums]:
        """Run some rounds of a block; see `Stepper.run`.

        With `overwrite`, the caller gives up `state`, which spares a copy of it.
        """
        entries, inputs = [state[k] for k in self.entries], [block[k] for k in self.inputs]
        results = self.backend(entries, inputs, self.fixed, rounds, chores, overwrite)
        sums = dict(zip(self.sums, results[len(self.entries) :], strict=True))
        return dict(zip(self.entries, results, strict=False)), sums


def fuse(
    rounds: tuple[RoundFunction, RoundFunction],
    dynamics: Dynamics,
    state: State,
    block: Inputs,
    scales: Tensor | None,
    looped: bool,
    patient: bool,
    choosy: bool,
) -> Kernel | None:
    """Return a kernel for states and blocks of inputs like these.

    Args:
        rounds: The round of one chain, and that of all copies of all chains.
        dynamics: What they run.
        state: (copies, chains, ...).
        block: The inputs of some rounds, (rounds, chains, ...).
        scales: The copies' factors on the noise.
        looped: Whether local steps may be compiled as a loop, where they are many.
        patient: Whether torch.compile, which takes ten times as long as the native generator, is
            worth trying. If not, the result may be None.
        choosy: Whether the result is None, too, if a kernel would gain little on eager rounds.

    Raises:
        CompileError: If there is no compiler, or the round cannot be compiled. If the native
            kernel fails but torch.compile's serves, that is a `FallbackWarning`.
    """
    if dynamics.vmap_obstacle:
        raise CompileError(
            "The round cannot be compiled: it uses NumPy, or branches on a tensor's value."
        )
    find_compiler()
    builder = _Builder(rounds, dynamics, state, block, scales, looped, choosy)
    failure = None
    if dynamics.device.type == "cpu":
        try:
            with _failures_named(), contextlib.suppress(UnsupportedError):
                return builder.proven(builder.native())
        except NoGainError:
            return None
        except KernelError as error:
            if not patient:
                raise
            failure = error
    if not patient:
        return None
    try:
        with _failures_named():
            kernel = builder.proven(builder.inductor())
    except NoGainError:
        if failure:
            raise failure from failure.__cause__
        return None
    except KernelError as error:
        raise failure or error from error.__cause__
    if failure and id(dynamics.federation) not in _warned:
        _warned[id(dynamics.federation)] = dynamics.federation
        warn(f"{failure} The run goes on with torch.compile, which is slower.", FallbackWarning)
    return kernel


@contextlib.contextmanager
def _failures_named() -> Iterator[None]:
    """Turn whatever torch's tracer and compiler raise into a `KernelError`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch's own deprecations are no use to our caller
            yield
    except (CompileError, NoGainError):
        raise
    except Exception as error:
        reason = (str(error).strip().splitlines() or [""])[0].rstrip(".:")
        raise KernelError(f"Compiling failed with {type(error).__name__}: {reason}.") from error


def _of_chains(values: dict[str, Tensor], chains: int) -> dict[str, Tensor]:
    """Return the first chains of a state or a block."""
    return {key: value[:, :chains] for key, value in values.items()}


class _Builder:
    def __init__(
        self,
        rounds: tuple[RoundFunction, RoundFunction],
        dynamics: Dynamics,
        state: State,
        block: Inputs,
        scales: Tensor | None,
        looped: bool,
        choosy: bool,
    ) -> None:
        (self._one, self._all), self._dynamics = rounds, dynamics
        self._state, self._block, self._scales = state, block, scales
        self._looped, self._choosy = looped, choosy
        self._first = at(block, 0)
        self._proven_chains = state["x"].shape[1]
        self._seen = self._all(_of_chains(state, 1), at(_of_chains(block, 1), 0), scales)[1]

    def native(self) -> Kernel:
        from .compile.native import NativeKernel

        state, seen = ([v[0, 0] for v in group.values()] for group in (self._state, self._seen))
        noise = list(at(self._first, 0).values())
        fixed = [] if self._scales is None else [self._scales[0]]
        traced = self._trace(self._one, state + noise + fixed, in_lanes=True)
        shape = self._state["x"].shape[:2]
        kernel = NativeKernel(traced, state, noise, fixed, seen, shape.numel(), self._choosy)
        fixed = [] if self._scales is None else [self._scales[:, None].expand(shape)]
        cheap = _PROVEN_NUMBERS // max(shape[0] * kernel.work.numbers, 1)
        self._proven_chains = max(cheap, _PROVEN_CHAINS)
        return replace(self._named(kernel, fixed, True), library=kernel.library)

    def inductor(self) -> Kernel:
        from .compile.inductor import InductorKernel

        fixed = [] if self._scales is None else [self._scales]
        inputs = [*self._state.values(), *self._first.values(), *fixed]
        traced = self._trace(self._all, inputs, in_lanes=False)
        if self._choosy:
            workload_of(traced.graph).require_gain(1, 1)
        shape = self._state["x"].shape[:2]
        seen = [value.new_empty(*shape, *value.shape[2:]) for value in self._seen.values()]
        return self._named(InductorKernel(traced, inputs, seen), fixed, False)

    def proven(self, kernel: Kernel) -> Kernel:
        """Return `kernel` if a few of its rounds agree with eager ones."""
        rounds = range(min(_PROVEN_ROUNDS, len(next(iter(self._block.values())))))
        start, block, tried = self._state, at(self._block, slice(len(rounds))), kernel
        if kernel.library:
            start, block = (_of_chains(part, self._proven_chains) for part in (start, block))
            tried = replace(kernel, fixed=[v[:, : self._proven_chains] for v in kernel.fixed])

        def eager(state: State) -> tuple[State, Sums]:
            sums: Sums = {}
            for index in rounds:
                state, seen = self._all(state, at(block, index), self._scales)
                sums = {key: sums.get(key, 0) + value for key, value in seen.items()}
            return state, sums

        check = confirm if kernel.library in _proven else prove
        check(lambda state: tried(state, block, rounds, ()), eager, start)
        if kernel.library:
            _proven.add(kernel.library)
        return kernel

    def _trace(self, round_: RoundFunction, inputs: list[Tensor], in_lanes: bool) -> Any:
        from .compile.tracing import trace  # importing the tracer takes a second

        def flat(args: Sequence[Tensor], step_size: Tensor | None, loop: Loop) -> list[Tensor]:
            rest = iter(args)
            state = {key: next(rest) for key in self._state}
            inputs = {name: next(rest) for name in self._block}
            result, seen = round_(state, inputs, next(rest, None), step_size, loop)
            return [*result.values(), *seen.values()]

        step_size = inputs[0].new_tensor(self._dynamics.step_size)
        return trace(flat, inputs, step_size, self._looped, in_lanes)

    def _named(
        self, kernel: Callable[..., list[Tensor]], fixed: list[Tensor], native: bool
    ) -> Kernel:
        return Kernel(kernel, list(self._state), list(self._block), list(self._seen), fixed, native)
