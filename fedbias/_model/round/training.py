"""The local steps of an objective that is computed as in training: see `Objective.as_trained`.

A network's steps cost mostly the traffic of its parameters. So plain steps are taken in its own
precision, and a large one takes them client after client, in place.
"""

import contextlib
from collections.abc import Callable, Iterator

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


def descend_together(round_: Round, start: Tensor, half: Half, dtype: torch.dtype) -> Tensor:
    """Do `Round.descend` in `dtype`."""
    size = round_.step_size

    def local_step(theta: Tensor, step: Step) -> Tensor:
        gradient = round_.gradient(theta, step, half)
        if isinstance(size, Tensor):
            return theta - size.to(dtype) * gradient
        return theta.sub(gradient, alpha=size)

    return round_.repeat(local_step, start.to(dtype)).double()


def descend_in_turn(
    round_: Round,
    start: Tensor,
    gradients_of: Callable[[int], Callable[[Tensor, int], Tensor]],
    dtype: torch.dtype,
) -> Tensor:
    """Do `Round.descend` for one client at a time, and no step that a real client would not take.

    `gradients_of(client)` gives that client's gradient, (1, dim), from its theta and the step.
    """
    size, counts = float(round_.step_size), (round_.steps * round_.present)[:, 0]
    shape = len(counts), start.shape[-1]
    # NumPy asks for huge pages, which are several times quicker to fill.
    ends = torch.from_numpy(np.empty(shape)) if start.is_cpu else start.new_empty(shape)
    for client, (own, count) in enumerate(zip(start.expand(shape), counts, strict=True)):
        theta, gradient = own[None].to(dtype, copy=True), gradients_of(client)
        for step in range(int(count)):
            theta.sub_(gradient(theta, step), alpha=size)
        ends[client] = theta[0]
    return ends
