"""The random numbers that a round draws for itself: found in a trial round, then replayed.

A call is named by its kind, its shape, its place among its like and the loops around it. Its input
has one leading axis for each of those loops.
"""

import abc
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedbias._base import validate
from fedbias._base.errors import PluginError, SettingError
from fedbias._contracts.noise import Shape
from fedbias._contracts.round import Size, Step

from .events import Coins, Masks, Uniform
from .inputs import Input, Inputs, Normal

Loop = Callable[[Callable[[Any, Step], Any], Any, int], Any]


class _Calls(abc.ABC):
    """Implements `Draws` for one round of the algorithm named `algorithm`."""

    def __init__(self, algorithm: str) -> None:
        self._algorithm, self._prefix = algorithm, ""
        self._seen: Counter[str] = Counter()
        self._steps: list[Step] = []
        self._lengths: Shape = ()

    def normal(self, shape: Size) -> Tensor:
        sizes = _sizes(shape)
        return self._take(f"normal({sizes})", sizes, lambda whole, _: Normal(whole))

    def uniform(self, shape: Size) -> Tensor:
        sizes = _sizes(shape)
        return self._take(f"uniform({sizes})", sizes, Uniform)

    def bernoulli(self, p: float | Tensor, shape: Size) -> Tensor:
        sizes = _sizes(shape)
        if not isinstance(p, Tensor):
            p = validate.real("The chance of round_.bernoulli", p)
            _check_chance(p, p)
        elif torch.broadcast_shapes(p.shape, sizes) != sizes:
            raise ValueError(f"a chance of shape {tuple(p.shape)} does not broadcast to {sizes}")
        # The input is a uniform number, so a chance may follow the state or the step size.
        return (self._take(f"bernoulli(p, {sizes})", sizes, Uniform, p) < p).double()

    def choose(self, k: int, shape: Size) -> Tensor:
        sizes, ones = _sizes(shape), validate.count("The k of round_.choose", k, 0)
        if not sizes or ones > sizes[-1]:
            raise SettingError(f"round_.choose cannot put {k} ones along the last axis of {sizes}.")
        return self._take(f"choose({ones}, {sizes})", sizes, lambda *rest: Masks(ones, *rest))

    def counting(self, loop: Loop) -> Loop:
        """Return `loop`, with draws in its body told apart by their step."""

        def counted(body: Callable[[Any, Step], Any], start: Any, length: int) -> Any:
            outer = self._seen, self._prefix, self._steps, self._lengths
            prefix = self._name("loop") + "/"

            def at_step(value: Any, step: Step) -> Any:
                self._seen, self._prefix = Counter(), prefix
                self._steps, self._lengths = [*outer[2], step], (*outer[3], length)
                return body(value, step)

            result = loop(at_step, start, length)
            self._seen, self._prefix, self._steps, self._lengths = outer
            return result

        return counted

    def _name(self, call: str) -> str:
        self._seen[call] += 1
        return f"{self._prefix}{call}#{self._seen[call]}"

    @abc.abstractmethod
    def _take(
        self,
        call: str,
        shape: Shape,
        law: Callable[[Shape, torch.device], Input],
        chance: float | Tensor | None = None,
    ) -> Tensor:
        """Return the values for `call`, whose input has the law `law(whole shape, device)`."""


class Replay(_Calls):
    """Hands out the inputs named `names`, each of which the round must ask for."""

    def __init__(self, algorithm: str, inputs: Inputs, names: list[str]) -> None:
        super().__init__(algorithm)
        self._inputs, self._unused = inputs, set(names)

    def finish(self) -> None:
        """Refuse a round that has left out a call."""
        if self._unused:
            raise changing_draws(self._algorithm, min(self._unused))

    def _take(self, call: str, *_: Any, **__: Any) -> Tensor:
        name = self._name(call)
        if name not in self._inputs:
            raise changing_draws(self._algorithm, name)
        self._unused.discard(name)
        values = self._inputs[name]
        for step in self._steps:
            traced = isinstance(step, Tensor)
            values = values.index_select(0, step.reshape(1))[0] if traced else values[step]  # type: ignore[union-attr]
        return values


class Trial(_Calls):
    """Notes each call's law, and answers it with a fresh draw by `draw(law)`.

    Attributes:
        laws: By name. A coin is listed as the uniform number behind it.
        chances: Each coin's chances, by name.
        gradients: The step and the half of each gradient that the round has asked for.
    """

    def __init__(self, algorithm: str, device: torch.device, draw: Callable[[Input], Tensor]):
        super().__init__(algorithm)
        self._device, self._draw = device, draw
        self.laws: dict[str, Input] = {}
        self.chances: dict[str, Tensor] = {}
        self.gradients: list[tuple[int, int | None]] = []
        self._values: Inputs = {}

    def finish(self) -> None:
        """Accept any calls."""

    def merge(self, other: "Trial") -> None:
        """Settle the laws, given a second trial from another state and on other numbers."""
        if differing := self.laws.keys() ^ other.laws.keys():
            raise changing_draws(self._algorithm, min(differing))
        fixed = (name for name, p in self.chances.items() if torch.equal(p, other.chances[name]))
        self.laws |= {name: Coins(self.chances[name]) for name in fixed}

    def _take(
        self,
        call: str,
        shape: Shape,
        law: Callable[[Shape, torch.device], Input],
        chance: float | Tensor | None = None,
    ) -> Tensor:
        name, steps = self._name(call), tuple(self._steps)
        if name not in self.laws:
            self.laws[name] = law((*self._lengths, *shape), self._device)
            self._values[name] = self._draw(self.laws[name])
        if chance is not None:
            chances = self.chances.setdefault(name, torch.zeros_like(self._values[name]))
            chances[steps] = chance
            _check_chance(float(chances.min()), float(chances.max()))
        return self._values[name][steps]


def changing_draws(algorithm: str, name: str) -> PluginError:
    """Word the error for a round that makes the call `name` only sometimes."""
    call = name.rpartition("/")[2].partition("#")[0]
    return PluginError(
        f"{algorithm}.forward draws differently from one call to the next: round_.{call} is called "
        "only sometimes. Make the same draws in every round, and select with torch.where."
    )


def _check_chance(lowest: float, highest: float) -> None:
    if not 0 <= lowest <= highest <= 1:
        wrong = highest if lowest >= 0 else lowest
        raise SettingError(f"The chance of round_.bernoulli must be from 0 to 1, not {wrong:g}.")


def _sizes(shape: Size) -> Shape:
    try:
        sizes = tuple(map(operator.index, [shape] if isinstance(shape, int) else shape))
    except TypeError:
        raise TypeError(f"a shape must be a tuple of whole numbers, not {shape!r}") from None
    if min(sizes, default=1) < 1:
        raise ValueError(f"a shape must have positive sizes, not {sizes}")
    return sizes
