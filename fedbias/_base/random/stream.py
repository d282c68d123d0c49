"""The only source of random numbers."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .distinct import distinct
from .picks import Integers, pick_loops

# Raise this with any change to what a seed draws. Simulations then take streams that no earlier
# version used, so a checkpoint goes on with numbers that are independent of its past.
GENERATION = 0


class Stream:
    """A seeded stream of random tensors, generated on the device that will use them.

    The whole of `seed` and `key` selects the stream. That is why the CPU uses NumPy's generator:
    torch's reads only 32 bits of a seed there.
    """

    def __init__(self, seed: int, *key: int, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)
        sequence = np.random.SeedSequence(seed, spawn_key=key)
        self._host = np.random.Generator(np.random.SFC64(sequence))
        self._remote = None
        if self.device.type != "cpu":
            self._remote = torch.Generator(self.device)
            self._remote.manual_seed(int(sequence.generate_state(1, np.uint64)[0]))

    def normal(self, shape: Sequence[int]) -> Tensor:
        """Draw standard normal numbers, as float64."""
        if self._remote is None:
            return torch.from_numpy(self._host.standard_normal(tuple(shape)))
        return torch.randn(shape, generator=self._remote, dtype=torch.float64, device=self.device)

    def uniform(self, shape: Sequence[int]) -> Tensor:
        """Draw numbers uniform on [0, 1), as float64."""
        if self._remote is None:
            return torch.from_numpy(self._host.random(tuple(shape)))
        return torch.rand(shape, generator=self._remote, dtype=torch.float64, device=self.device)

    def integers(self, shape: Sequence[int], low: Tensor | int, count: Tensor | int) -> Tensor:
        """Draw one of the `count` numbers from `low` on, all equally likely, as int32.

        `low` and `count` broadcast to the last axes of `shape`.
        """
        low, count = (torch.as_tensor(v, device=self.device) for v in (low, count))
        if low.is_floating_point() or count.is_floating_point():
            raise TypeError("low and count must be whole numbers")
        if self._remote is not None:
            return self.uniform(shape).mul_(count).int().add_(low)
        last = tuple(shape)[len(shape) - max(low.ndim, count.ndim) :]
        lows, counts = (np.broadcast_to(v.numpy(), last).astype(np.int64) for v in (low, count))
        if counts.min() < 1 or max(counts.max(), -lows.min(), (lows + counts).max()) > 2**31:
            raise ValueError("each count must be positive, and every number must fit in int32")
        lows, counts = lows.ravel().astype(np.int32), counts.ravel().astype(np.uint32)
        size, bits = math.prod(shape), 16 if counts.max() <= 1024 else 32
        words = self._words(size * bits).view(f"uint{bits}")
        picks, rejected = pick_loops().pick(words[:size].reshape(-1, len(lows)), lows, counts)
        columns = rejected % len(lows)
        picks.put(rejected, lows[columns] + self._host.integers(counts[columns]))
        return torch.from_numpy(picks).reshape(tuple(shape))

    def distinct(self, shape: Sequence[int], low: Tensor | int, count: Tensor | int) -> Tensor:
        """Draw like `integers`, but with no number twice along the last axis, in random order.

        `low` and `count` do not vary along that axis. Where `count` is less than its length, the
        numbers are followed by `low` − 1.

        >>> Stream(0).distinct((4,), 10, 4).sort().values.tolist()
        [10, 11, 12, 13]
        """
        low, count = (torch.as_tensor(v, device=self.device) for v in (low, count))
        if low.is_floating_point() or count.is_floating_point():
            raise TypeError("low and count must be whole numbers")
        if count.min() < 1 or max(-low.min(), (low.long() + count).max()) >= 2**31:
            raise ValueError("each count must be positive, and every number must fit in int32")
        counts = np.broadcast_to(count.cpu().numpy(), (*shape[:-1], 1)).ravel()
        picks = torch.from_numpy(distinct(self._host, counts, shape[-1]))
        return picks.reshape(tuple(shape)).to(self.device).add_(low.int())

    def signs(self, shape: Sequence[int]) -> Tensor:
        """Draw −1 or +1, as int8. On the CPU each takes one random bit."""
        if self._remote is None:
            size = math.prod(shape)
            return torch.from_numpy(pick_loops().signs(self._words(size))[:size]).reshape(
                tuple(shape)
            )
        bits = torch.empty(shape, dtype=torch.int8, device=self.device)
        return bits.random_(2, generator=self._remote).neg_().bitwise_or_(1)

    def _words(self, bits: int) -> Integers:
        return pick_loops().words(self._host.bit_generator, -(-bits // 64))
