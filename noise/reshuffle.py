"""Random reshuffling."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedbias import Objective, RowNoise, RowObjective, Stream, register, tally

from .minibatch import Minibatch


@register("reshuffle")
class Reshuffle(RowNoise):
    """Each client walks through a random order of its n rows, B at a time.

    Every round, and every pass within a round, takes a fresh order. A pass has ⌈n / B⌉ batches,
    so its last may be short, as with torch's `DataLoader(shuffle=True)`.

    The batches of one pass are not independent. Let batch j take bⱼ of the rⱼ rows that are left,
    and let fⱼ be its row weights minus their mean given the earlier batches. The fⱼ are
    uncorrelated, so they serve as innovations, and the weights' errors are

        dⱼ = fⱼ − Σ B fₖ / rₖ₊₁                     over the pass's earlier batches k
        Var fⱼ = (1/bⱼ − 1/rⱼ) / (n − 1)            for each contrast of rows, of length 1

    A pass's last batch is forced, so its f is 0. A spare batch stands in as its innovation.

    Args:
        size: B.

    >>> first, count = torch.tensor([[0]]), torch.tensor([[5]])
    >>> rows = Reshuffle(2).pick(Stream(0), (3, 1, 2), first, count)[:, 0, :2]
    >>> [len(batch.unique()) for batch in rows], rows.unique().tolist()
    ([2, 2, 1], [0, 1, 2, 3, 4])
    """

    def pick(self, stream: Stream, shape: tuple[int, ...], first: Tensor, count: Tensor) -> Tensor:
        """Draw (..., steps, clients, 2 B): a batch, filled up with its first row, and a spare."""
        *leading, steps, clients, size = shape
        counts = count.expand(*leading, 1, clients, 1).reshape(-1, 1, 1)
        walked = (-(-counts // size)).clamp(max=steps).flatten()  # batches of one order
        rows = counts.new_empty(len(counts), steps, size, dtype=torch.int32)
        for length in walked.unique().tolist():
            alike = counts[walked == length]
            orders = stream.distinct((len(alike), -(-steps // length), length * size), 0, alike)
            if length == 1:  # in a fixed order, not even round-off is random
                places = torch.arange(size, dtype=orders.dtype, device=orders.device)
                orders = torch.where(alike <= size, torch.where(orders < 0, -1, places), orders)
            rows[walked == length] = orders.reshape(len(alike), -1, size)[:, :steps]
        rows = torch.where(rows < 0, rows[..., :1], rows).reshape(*leading, clients, steps, size)
        spare = stream.integers(shape, first, count)
        return torch.cat([rows.transpose(-3, -2) + first.int(), spare], -1)

    def variance(self, count: Tensor) -> Tensor:
        """Return that of a pass's first batch."""
        return (count - self.size).clamp(min=0) / ((count - 1).clamp(min=1) * self.size)

    def batch(self, objective: Objective, theta: Tensor, draw: Tensor) -> Tensor:
        """Return the batch's mean gradients, with the copies that fill it up taken out."""
        rows, filler = draw[:, : self.size], draw[:, :1]
        taken = 1 + (rows != filler).to(theta.dtype).sum(1, keepdim=True)
        if isinstance(objective, RowObjective):
            own = objective.short_batch_gradient(theta, rows, taken[:, 0])
            if own is not None:
                return own
        filled = super().batch(objective, theta, rows)
        first = super().batch(objective, theta, filler)
        return filled + (self.size / taken - 1) * (filled - first)

    def mix(self, objective: Objective, innovations: Tensor) -> Tensor:
        """Return the dⱼ, in the units of `forward`."""
        owner, worth = self.table(objective).owner, self.worth(objective)
        mixed, earlier = [], torch.zeros_like(innovations[0])
        schedule = self._schedule(objective, len(innovations))
        for innovation, (left, taken, deviation) in zip(innovations, schedule, strict=True):
            fresh = innovation * (deviation * worth)[owner]
            mixed.append(fresh - earlier)
            share = taken / (left - taken).clamp(min=1)
            earlier = (earlier + fresh * share[owner]) * (left > taken)[owner]
        return torch.stack(mixed)

    def accumulate(self, objective: Objective, total: Tensor, draws: Tensor) -> None:
        """Add the fⱼ over their deviations, up to a constant for each client."""
        table, steps = self.table(objective), total.shape[-2]
        slots = torch.arange(2 * self.size, device=total.device)
        used = torch.zeros_like(total[..., 0, :])  # how often a row has been in the present pass
        per_spare = (table.sizes.to(total.dtype) / self.size).sqrt()
        for step, (left, taken, deviation) in enumerate(self._schedule(objective, steps)):
            going_on, places = left > taken, draws[..., step, :, :].flatten(-2)
            unit = torch.where(going_on, 1 / deviation, 0)
            batch = (slots < taken[:, None]) * going_on[:, None].to(total.dtype)
            spare = (slots >= self.size) * (~going_on * per_spare)[:, None]
            own = total[..., step, :]
            tally(own, places, (batch * (unit / taken)[:, None] + spare).flatten())
            own.addcmul_(used, (unit / left)[table.owner])
            used *= going_on[table.owner]
            tally(used, places, batch.flatten())

    def tail(self, objective: Objective, chance: float) -> float:
        """Return the larger of a spare batch's tail and the innovation of a pass's last choice."""
        count = self.table(objective).sizes.double()
        last = (count - 1) % self.size + 1  # rows of the forced batch
        chosen = ((count - 1) * (1 / last + 1 / self.size)).sqrt() * (count > self.size)
        return max(float(chosen.max()), Minibatch(self.size).tail(objective, chance))

    def _schedule(self, objective: Objective, steps: int) -> Iterator[tuple[Tensor, ...]]:
        """Yield each step's r, b and deviation of f, all (clients,)."""
        count = self.table(objective).sizes.double()
        for step in range(steps):
            left = count - step % (count / self.size).ceil() * self.size
            taken = left.clamp(max=self.size)
            yield left, taken, ((1 / taken - 1 / left) / (count - 1).clamp(min=1)).sqrt()
