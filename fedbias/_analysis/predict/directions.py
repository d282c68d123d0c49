"""Few directions in the noise whose second derivatives add up to Φ_εε : I.

One direction per innovation always works, but costs a round for each row of a table. Three savings
are tried, and each is used only if a numerical test shows that it holds for this round:

- An innovation that leaves every gradient unchanged has no second derivative either, so a client
  needs no more directions than its gradients have coordinates.
- If clients do not interact nonlinearly, one direction can carry all of them at once.
- A round's own normal numbers usually enter linearly, and then need no directions.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from fedbias._analysis.linearise.derivative import pull_back, second_derivatives
from fedbias._analysis.steady_state.outcomes import SteadyState
from fedbias._base.random.probes import Probe
from fedbias._contracts.round import Step
from fedbias._model.round.dynamics import Gradient
from fedbias._model.round.inputs import at

from . import given

_WORTH_REDUCING = 2  # innovations of a client for each coordinate; fewer would save too little
_LARGEST_JOINT = 2**26  # numbers in a basis that spans all of a round's steps
_SAME = 1e-11  # relative: two second derivatives that agree so far differ by round-off

# Orthonormal rows for each client, side by side; and the first innovation that they cover.
_Basis = tuple[int, Tensor]


class NoiseDirections:
    """The directions for one problem. `count` is their number."""

    def __init__(self, steady: SteadyState) -> None:
        self._point, self._flat = steady.point, steady.flat
        self._owners = owners(steady)
        self._sizes = self._owners.bincount()
        order = self._owners.argsort(stable=True)
        self._rank = torch.empty_like(order)  # of an innovation among its owner's
        firsts = (self._sizes.cumsum(0) - self._sizes).repeat_interleave(self._sizes)
        self._rank[order] = torch.arange(len(order), device=order.device) - firsts
        self._steps = steps = self._flat.dynamics.draws_per_round
        numbers = Probe.DIRECTIONS.stream(order.device).normal((self._flat.innovation_size,))
        probe = numbers[: steps * len(order)]  # of the gradients' innovations
        self._bases = self._reduced_bases(probe)
        self._packed = self._separable(probe.reshape(steps, -1))
        self._own = range(len(probe), len(numbers))
        if self._own and not self._bend(torch.cat([0 * probe, numbers[len(probe) :]])[None]).any():
            self._own = range(0)
        plain = int(self._sizes.max()) * steps
        each = plain if self._bases is None else sum(len(rows) for _, rows in self._bases)
        self.count = each * (1 if self._packed else len(self._sizes)) + len(self._own)

    def batches(self, size: int) -> Iterator[Tensor]:
        """Yield the directions as (at most `size`, noise size) tensors."""
        own = ((place, self._point.new_ones(1)) for place in self._own)
        rows = itertools.chain(self._rows(), own)
        for first in range(0, self.count, size):
            batch = self._point.new_zeros(min(size, self.count - first), self._flat.noise_size)
            for target, (start, row) in zip(batch, rows, strict=False):
                target[start : start + len(row)] = row
            yield batch

    def _rows(self) -> Iterator[tuple[int, Tensor]]:
        width, ranks = len(self._rank), range(int(self._sizes.max()))
        plain = ((s * width, (self._rank == j).double()) for s in range(self._steps) for j in ranks)
        reduced = ((start, row) for start, rows in self._bases or () for row in rows)
        for start, row in plain if self._bases is None else reduced:
            if self._packed:
                yield start, row
            else:
                whose = self._owners.repeat(len(row) // width)
                yield from ((start, row * (whose == c)) for c in range(len(self._sizes)))

    def _reduced_bases(self, probe: Tensor) -> list[_Basis] | None:
        """Return bases of the innovations that move a gradient: one for each step, if it can be."""
        flat, width = self._flat, len(self._rank)
        joint = flat.dynamics.sampler.mixes
        if self._sizes.max() <= _WORTH_REDUCING * flat.dim or (
            joint and self._steps * flat.dim * len(probe) > _LARGEST_JOINT
        ):
            return None
        effects = self._effects()
        bases, rest = [], probe.clone()
        for step, effect in enumerate([self._unmixed(effects)] if joint else effects):
            basis, whose = torch.zeros_like(effect), self._owners.repeat(effect.shape[1] // width)
            for members in whose.argsort(stable=True).split(whose.bincount().tolist()):
                vectors = torch.linalg.qr(effect[:, members].mT).Q
                basis[: vectors.shape[1], members] = vectors.mT
                places = step * width + members
                rest[places] -= vectors @ (probe[places] @ vectors)
            bases.append((step * width, basis))
        whole, left_out = self._bend(torch.stack([probe, rest])).norm(dim=1)
        return bases if left_out <= _SAME * whole + flat.round_off(self._point) else None

    def _effects(self) -> list[Tensor]:
        """Return for each step the derivatives of the clients' summed gradients in its noise."""
        flat, point = self._flat, self._point
        identity = torch.eye(flat.dim, dtype=point.dtype, device=point.device)
        found = [[point.new_zeros(0, len(self._rank))] for _ in range(self._steps)]

        def oracle(real: Gradient, theta: Tensor, innovation: Tensor, step: Step) -> Tensor:
            with torch.enable_grad():
                leaf = innovation.flatten().clone().requires_grad_()
                noisy = real(theta, leaf.reshape(innovation.shape))
                total = noisy.sum(0) + 0 * leaf[0]
            found[step].append(pull_back(total, leaf, identity, flat.profile.smooth_cost.widest))
            return noisy.detach()

        given.one(flat, point, None, at(flat.scenarios.draws[0], 0), oracle)
        return [torch.cat(effects) for effects in found]

    def _unmixed(self, effects: list[Tensor]) -> Tensor:
        """Return the effects as derivatives in the innovations before their steps are mixed."""
        sampler, zero = self._flat.dynamics.sampler, self._flat.dynamics.no_noise
        with torch.enable_grad():
            leaf = self._point.new_zeros(zero.numel(), requires_grad=True)
            steps = sampler.mixed(leaf.reshape(zero.shape), False)
            steps = steps.flatten()
        return pull_back(steps, leaf, torch.block_diag(*effects), len(leaf))

    def _separable(self, probe: Tensor) -> bool:
        """Say whether flipping some owners' noise leaves the second derivative as it is."""
        # The bits of the owners' numbers put every pair on opposite sides at least once.
        bits = range((len(self._sizes) - 1).bit_length())
        flipped = [probe * (1 - 2 * (self._owners >> bit & 1)) for bit in bits]
        bends = self._bend(torch.stack([probe, *flipped]).flatten(1))
        slack = _SAME * bends[0].norm() + self._flat.round_off(self._point)
        return bool((bends - bends[0]).norm(dim=1).max() <= slack)

    def _bend(self, noises: Tensor) -> Tensor:
        noises = torch.nn.functional.pad(noises, (0, self._flat.noise_size - noises.shape[1]))
        return second_derivatives(self._flat, self._point, None, noises)


def owners(steady: SteadyState) -> Tensor:
    """Return the client that each innovation of one step belongs to."""
    federation = steady.problem.federation
    return steady.flat.dynamics.sampler.owners(federation.clients).flatten().to(federation.device)


def fewest_directions(steady: SteadyState) -> int:
    """Return the number of directions if all savings hold."""
    widest, dim = int(owners(steady).bincount().max()), steady.flat.dim
    each = dim if widest > _WORTH_REDUCING * dim else widest
    return steady.flat.dynamics.draws_per_round * each
