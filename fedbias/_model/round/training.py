"""The local steps of an objective that is computed as in training: see `Objective.as_trained`.

A network's steps cost mostly the traffic of its parameters. So plain steps are taken in its own
precision, and a large one takes them client after client, in place.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedbias._contracts.round import Round, Step
from fedbias._model.sampler import Half

LARGE = 2**18  # coordinates, from which all clients' iterates no longer fit in a cache


@contextlib.contextmanager
def seeded(uniform: Tensor, client: int = 0) -> Iterator[None]:
    """Seed torch's generator for a while. Chains that are mapped draw from the first one's seed."""
    device, generator = uniform.device, torch.default_generator
    if device.type != "cpu":
        generator = torch.get_device_module(device).default_generators[device.index]
    before, first = generator.get_state(), torch.func.debug_unwrap(uniform).flatten()[0].item()
    generator.manual_seed(int(first * 2**53) + client)
    try:
        yield
    finally:
        generator.set_state(before)


@dataclass(frozen=True)
class Together:
    """Implements `PlainSteps` in `dtype`, for all clients at once."""

    dtype: torch.dtype

    def descend(self, round_: Round, start: Tensor, half: Half) -> Tensor:
        return self._ends(round_, start.to(self.dtype), half).double()

    def mean_update(self, round_: Round, start: Tensor) -> Tensor:
        start = start.to(self.dtype)
        return round_.shares[:, 0] @ (self._ends(round_, start, None) - start).double()

    def _ends(self, round_: Round, start: Tensor, half: Half) -> Tensor:
        size = round_.step_size

        def local_step(theta: Tensor, step: Step) -> Tensor:
            gradient = round_.gradient(theta, step, half)
            if isinstance(size, Tensor):
                return theta - size.to(self.dtype) * gradient
            return theta.sub(gradient, alpha=size)

        return round_.repeat(local_step, start)


@dataclass(frozen=True)
class InTurn:
    """Implements `PlainSteps` client by client, with no step that a real one would not take.

    Attributes:
        announce: Is told of each descent, and the half that it takes.
        gradient: Gives one client's gradient, (1, dim), from (client, theta, step, half).
    """

    dtype: torch.dtype
    announce: Callable[[Half], None]
    gradient: Callable[[int, Tensor, int, Half], Tensor]

    def descend(self, round_: Round, start: Tensor, half: Half) -> Tensor:
        shape = len(round_.steps), start.shape[-1]
        # NumPy asks for huge pages, which are several times quicker to fill.
        ends = torch.from_numpy(np.empty(shape)) if start.is_cpu else start.new_empty(shape)
        for client, (theta, _) in enumerate(self._ends(round_, start, half)):
            ends[client] = theta
        return ends

    def mean_update(self, round_: Round, start: Tensor) -> Tensor:
        total = start.new_zeros(start.shape[-1], dtype=self.dtype)
        for share, (theta, own) in zip(round_.shares, self._ends(round_, start, None), strict=True):
            total.add_(theta.sub_(own), alpha=float(share))
        return total.double()

    def _ends(self, round_: Round, start: Tensor, half: Half) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield where each client ends, in memory that the next one takes over, and its start."""
        size, counts = float(round_.step_size), (round_.steps * round_.present)[:, 0]
        self.announce(half)
        starts = start.to(self.dtype).expand(len(counts), -1)
        theta = torch.empty_like(starts[:1])
        for client, count in enumerate(counts):
            theta.copy_(starts[client])
            for step in range(int(count)):
                theta.sub_(self.gradient(client, theta, step, half), alpha=size)
            yield theta[0], starts[client]
