"""Making random picks and counting them, which in array code takes as long as a compiled round.

So these loops can be swapped for native ones, which give the same bits.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Integers = NDArray[np.integer]


class PickLoops:
    """The loops, as array code."""

    def words(self, generator: np.random.BitGenerator, count: int) -> Integers:
        """Return the next `count` words, as uint64, of an SFC64 generator."""
        return generator.random_raw(count)

    def pick(self, words: Integers, lows: Integers, counts: Integers) -> tuple[Integers, Integers]:
        """Turn random words into picks, by Lemire's multiplication (arXiv:1805.10941).

        Args:
            words: (rows, columns), uint16 or uint32.
            lows: (columns,), int32. The first of each column's values.
            counts: (columns,), uint32. The number of its values.

        Returns:
            The picks, as int32; and the flat positions of those that must be drawn again, being
            the surplus that would favour some values.
        """
        bits = 8 * words.itemsize
        products = words * counts.astype(f"uint{2 * bits}")
        rejected = np.flatnonzero(products.astype(words.dtype) < 2**bits % counts.astype(np.int64))
        return (products >> bits).astype(np.int32) + lows, rejected

    def signs(self, words: Integers) -> Integers:
        """Turn each bit of `words` into an int8: 1 into −1, and 0 into +1."""
        bits = np.unpackbits(words.view(np.uint8)).view(np.int8)
        return np.bitwise_or(np.negative(bits, out=bits), 1, out=bits)

    def tally(self, total: Tensor, places: Tensor, values: Tensor) -> None:
        """Do the work of `tally`."""
        places = places.movedim(0, -2).flatten(-2)
        worth = values.repeat(places.shape[-1] // len(values))
        total.scatter_add_(-1, places, worth.expand(places.shape))


_PORTABLE = PickLoops()
_current: ContextVar[PickLoops | None] = ContextVar("pick_loops", default=None)


def pick_loops() -> PickLoops:
    """Return the loops in use."""
    return _current.get() or _PORTABLE


@contextlib.contextmanager
def using(loops: PickLoops) -> Iterator[None]:
    """Use `loops` within the block, on this thread."""
    token = _current.set(loops)
    try:
        yield
    finally:
        _current.reset(token)


@torch.no_grad()
def tally(total: Tensor, places: Tensor, values: Tensor) -> None:
    """Add `values[k]` to `total[..., places[r, ..., k]]`, in place, for every r and k.

    It costs the places and not the total, which makes it the way to `Noise.accumulate` picks.

    >>> total = torch.zeros(4)
    >>> tally(total, torch.tensor([[0, 3], [0, 2]]), torch.tensor([1.0, 10.0]))
    >>> total.tolist()
    [2.0, 0.0, 10.0, 10.0]
    """
    pick_loops().tally(total, places, values)
