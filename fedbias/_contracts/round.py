"""The view of one communication round that an algorithm is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from fedbias._base.errors import SettingError

Step = int | Tensor
Size = int | Sequence[int]
Carried = TypeVar("Carried")  # a tensor, or a tuple or a dict of such values


def unrolled(body: Callable[[Carried, Step], Carried], value: Carried, count: int) -> Carried:
    """Apply `body` for steps 0 to `count` − 1 in a Python loop."""
    for step in range(count):
        value = body(value, step)
    return value


class Draws(Protocol):
    """The source of a round's own random numbers; `Round` documents each method."""

    def normal(self, shape: Size) -> Tensor: ...
    def uniform(self, shape: Size) -> Tensor: ...
    def bernoulli(self, p: float | Tensor, shape: Size) -> Tensor: ...
    def choose(self, k: int, shape: Size) -> Tensor: ...


class PlainSteps(Protocol):
    """A quicker way to take plain local steps; `Round` documents each method."""

    def descend(self, round_: "Round", start: Tensor, half: int | None) -> Tensor: ...
    def mean_update(self, round_: "Round", start: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Round:
    """The settings, the participants and the randomness of one round of one chain.

    Each call of `normal`, `uniform`, `bernoulli` or `choose`, and each step of a loop, is a fresh
    float64 draw, and a shape of () is one draw for all clients. All rounds make the same calls.

    Attributes:
        step_size: γ. It is a 0-d tensor while the round is being compiled, so that one
            compilation serves every step size, and under a schedule, whose factor it includes.
        local_steps: H, the largest number of local steps of any client.
        weights: (clients, 1). Each client's weight in the objective; they sum to 1.
        present: (clients, 1), boolean. Whether the client takes part in this round.
        steps: (clients, 1), float. The client's number of local steps.
    """

    step_size: float | Tensor
    local_steps: int
    weights: Tensor
    present: Tensor
    steps: Tensor
    _shares: Tensor
    _unequal: bool
    _gradient: Callable[[Tensor, Step, int | None], Tensor]
    _loop: Callable[[Callable[[Any, Step], Any], Any, int], Any]
    _draws: Draws
    _plain_steps: PlainSteps | None = None

    @property
    def shares(self) -> Tensor:
        """(clients, 1). Each client's part in `average`: 0 if it is absent, and 1 in all."""
        return self._shares

    def gradient(self, theta: Tensor, step: Step, half: int | None = None) -> Tensor:
        """Return the clients' noisy gradients, (clients, dim), at `theta`, (dim,) or the same.

        Equal `step` means equal noise. Steps run from 0 to `local_steps` − 1, and on for as many
        more as the algorithm declares in `extra_draws`. A `half` of 0 or 1 uses that half of the
        step's batch: the two average to the whole, and each has twice its variance.
        """
        if half is not None and (isinstance(half, bool) or half not in (0, 1)):
            raise SettingError(f"half must be 0, 1 or None, not {half!r}.")
        return self._gradient(theta.expand(len(self.weights), theta.shape[-1]), step, half)

    def descend(
        self,
        start: Tensor,
        correction: Callable[[Tensor], Tensor] | None = None,
        half: int | None = None,
    ) -> Tensor:
        """Take every client's local gradient steps from `start`; return (clients, dim).

        `correction(theta)` is added to each gradient, and `half` is that of `gradient`. Absent
        clients are computed too, and `average` leaves them out.
        """

        def local_step(theta: Tensor, step: Step) -> Tensor:
            direction = self.gradient(theta, step, half)
            if correction is not None:
                direction = direction + correction(theta)
            return theta - self.step_size * direction

        if correction is None and self._plain_steps is not None:
            return self._plain_steps.descend(self, start, half)
        return self.repeat(local_step, start)

    def mean_update(self, start: Tensor) -> Tensor:
        """Return `average(descend(start) - start)`, without a large model for each client."""
        if self._plain_steps is not None:
            return self._plain_steps.mean_update(self, start)
        return self.average(self.descend(start) - start)

    def repeat(self, body: Callable[[Carried, Step], Carried], start: Carried) -> Carried:
        """Apply `value = body(value, step)` once per local step, and return the last value.

        The value is a tensor, or a tuple or a dict of tensors. Each gets one row for each client:
        (dim,) becomes (clients, dim), and a single number (clients, 1).

        A client stops after its own number of steps. Unlike a Python loop, this one compiles to
        a loop, in which `step` is a 0-d tensor.
        """

        def until_done(value: Carried, step: Step) -> Carried:
            def kept(old: Tensor, new: Tensor) -> Tensor:
                if not self._unequal:
                    return new
                going = (step < self.steps).reshape(-1, *[1] * (old.ndim - 1))
                return torch.where(going, new, old)

            return _paired(kept, value, body(value, step))  # type: ignore[no-any-return]

        first = _paired(lambda value, _: self._per_client(value), start, start)
        return self._loop(until_done, first, self.local_steps)  # type: ignore[no-any-return]

    def average(self, values: Tensor) -> Tensor:
        """Return the weighted mean of `values`, (clients, ...), over this round's clients.

        There is at least one. A client that is drawn twice counts twice here, but once in
        `present`.
        """
        clients = len(self.weights)
        if values.ndim == 0 or len(values) != clients:
            raise ValueError(
                f"average() takes one row for each of the {clients} clients, "
                f"not shape {tuple(values.shape)}"
            )
        return (self._shares.reshape(-1, *[1] * (values.ndim - 1)) * values).sum(0)

    def normal(self, shape: Size) -> Tensor:
        """Draw standard normal numbers. A prediction expands in them, as in gradient noise."""
        return self._draws.normal(shape)

    def uniform(self, shape: Size) -> Tensor:
        """Draw numbers uniform on [0, 1). A prediction averages over a sample of them."""
        return self._draws.uniform(shape)

    def bernoulli(self, p: float | Tensor, shape: Size) -> Tensor:
        """Draw 1 with chance `p`, which broadcasts to `shape`, and otherwise 0."""
        return self._draws.bernoulli(p, shape)

    def choose(self, k: int, shape: Size) -> Tensor:
        """Draw zeros, with exactly `k` ones at random places along the last axis."""
        return self._draws.choose(k, shape)

    def _per_client(self, theta: Tensor) -> Tensor:
        row = theta.shape[1:] or theta.shape or (1,)
        return theta.expand(len(self.weights), *row)


def _paired(function: Callable[[Tensor, Tensor], Tensor], old: Any, new: Any) -> Any:
    """Apply `function` to the matching tensors of two values of a loop, and arrange it as `old`."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return function(old, new)
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return {key: _paired(function, old[key], new[key]) for key in old}
    if isinstance(old, tuple | list) and isinstance(new, tuple | list) and len(old) == len(new):
        parts = [_paired(function, *pair) for pair in zip(old, new, strict=True)]
        return getattr(old, "_make", type(old))(parts)  # a named tuple keeps its names
    if old is new:
        raise TypeError(f"repeat() carries tensors, in tuples or dicts, and not {_outline(old)}")
    raise TypeError(f"the body of repeat() was given {_outline(old)}, and returned {_outline(new)}")


def _outline(value: object) -> str:
    if isinstance(value, dict):
        return f"a dict with the keys {list(value)}"
    if isinstance(value, tuple | list):
        return f"{len(value)} values"
    return "one tensor" if isinstance(value, Tensor) else repr(value)
