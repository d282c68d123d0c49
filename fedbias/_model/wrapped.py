"""Noise models that the engine builds around the caller's, and which results do not name."""

import copy
from typing import Self

import torch
from torch import Tensor

from fedbias._base.random.stream import Stream
from fedbias._contracts import registry
from fedbias._contracts.noise import Noise, Shape, declared_tail, mixed, selects
from fedbias._contracts.objective import Objective


class Wrapped(Noise):
    """A model that holds another, `inner`, and inherits its claims."""

    inner: Noise

    def __init__(self, inner: Noise, objective: Objective, clients: int) -> None:
        super().__init__()
        self.inner, self.symmetric, self.clients = inner, inner.symmetric, inner.clients
        self._selects = selects(inner, objective, clients)

    def label(self) -> str:
        """Return what results call this model."""
        return registry.label(unwrapped(self))

    def select(self, clients: Tensor) -> Self | None:
        """See `Noise.select`."""
        if not self._selects:
            return None
        light = copy.copy(self)
        vars(light)["_modules"] = {"inner": self.inner.select(clients)}
        return light


def unwrapped(noise: Noise) -> Noise:
    """Return the caller's own model."""
    return unwrapped(noise.inner) if isinstance(noise, Wrapped) else noise


def label_of(noise: Noise) -> str:
    """Return what results call a model, wrapped or not."""
    return noise.label() if isinstance(noise, Wrapped) else registry.label(noise)


class FreshExtras(Wrapped):
    """Keeps an algorithm's extra draws independent of the local steps, which `inner` mixes."""

    def __init__(self, inner: Noise, objective: Objective, clients: int, steps: int) -> None:
        super().__init__(inner, objective, clients)
        self._steps, self._axes = steps, len(inner.shape(objective, clients))

    def shape(self, objective: Objective, clients: int) -> Shape:
        """See `Noise.shape`."""
        return self.inner.shape(objective, clients)

    def owners(self, objective: Objective, clients: int) -> Tensor:
        """See `Noise.owners`."""
        return self.inner.owners(objective, clients)

    def forward(self, objective: Objective, theta: Tensor, innovation: Tensor) -> Tensor:
        """See `Noise.forward`."""
        noisy: Tensor = self.inner(objective, theta, innovation)
        return noisy

    def init(self, zero: Tensor) -> Tensor | None:
        """See `Noise.init`."""
        return self.inner.init(zero)

    def advance(self, memory: Tensor, innovation: Tensor) -> Tensor:
        """See `Noise.advance`."""
        return self.inner.advance(memory, innovation)

    def perturb(
        self, objective: Objective, theta: Tensor, draw: Tensor, scale: Tensor | None
    ) -> Tensor:
        """See `Noise.perturb`."""
        return self.inner.perturb(objective, theta, draw, scale)

    def tail(self, objective: Objective, chance: float) -> float | None:
        """See `Noise.tail`."""
        return declared_tail(self.inner, objective, chance)

    def draw(self, stream: Stream, leading: Shape, objective: Objective, clients: int) -> Tensor:
        """See `Noise.draw`."""
        shapes = [(*leading[:-1], length) for length in self._lengths(leading[-1])]
        parts = [self.inner.draw(stream, shape, objective, clients) for shape in shapes]
        return torch.cat(parts, len(leading) - 1)

    def draw_among(
        self, stream: Stream, draws: int, objective: Objective, clients: Tensor
    ) -> Tensor:
        """See `Noise.draw_among`."""
        parts = [self.inner.draw_among(stream, n, objective, clients) for n in self._lengths(draws)]
        return torch.cat(parts, clients.ndim - 1)

    def accumulate(self, objective: Objective, total: Tensor, draws: Tensor) -> None:
        """See `Noise.accumulate`."""
        axis = total.ndim - self._axes - 1
        lengths = self._lengths(total.shape[axis])
        for parts in zip(total.split(lengths, axis), draws.split(lengths, axis + 1), strict=True):
            self.inner.accumulate(objective, *parts)

    def _mixed(self, objective: Objective, values: Tensor, drawn: bool) -> Tensor:
        parts = values.split(self._lengths(len(values)))
        return torch.cat([mixed(self.inner, objective, part, drawn) for part in parts])

    def _lengths(self, draws: int) -> list[int]:
        return [min(draws, self._steps)] + [1] * (draws - self._steps)
