"""The native forms of the loops that make and count random picks."""

import ctypes
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedbias._base.random.picks import Integers, PickLoops


class NativePickLoops(PickLoops):
    """Calls the functions of picks.h, whose library all kernels share."""

    def __init__(self, library: ctypes.CDLL) -> None:
        address, number = ctypes.c_void_p, ctypes.c_int64
        self._pick, self._tally = library.pick_words, library.tally
        self._pick.argtypes = [address, number, *[address] * 3, number, number, address, address]
        self._tally.argtypes = [address, number, address, address, *[number] * 5]
        self._words, self._signs = library.next_words, library.to_signs
        for function in (self._words, self._signs):
            function.argtypes, function.restype = [address, number, address], None
        self._pick.restype = self._tally.restype = number

    def words(self, generator: np.random.BitGenerator, count: int) -> Integers:
        """See `PickLoops.words`."""
        state: Any = generator.state
        words = np.empty(count, np.uint64)
        self._words(state["state"]["state"].ctypes.data, count, words.ctypes.data)
        generator.state = state
        return words

    def pick(self, words: Integers, lows: Integers, counts: Integers) -> tuple[Integers, Integers]:
        """See `PickLoops.pick`. The arrays must be contiguous."""
        surplus = (256**words.itemsize % counts.astype(np.int64)).astype(np.uint32)
        picks, rejected = np.empty(words.shape, np.int32), np.empty(words.size, np.int64)
        given, *bounds = (array.ctypes.data for array in (words, lows, counts, surplus))
        results = picks.ctypes.data, rejected.ctypes.data
        return picks, rejected[: self._pick(given, words.itemsize, *bounds, *words.shape, *results)]

    def signs(self, words: Integers) -> Integers:
        """See `PickLoops.signs`. The array must be contiguous."""
        signs = np.empty(8 * words.nbytes, np.int8)
        self._signs(words.ctypes.data, words.nbytes, signs.ctypes.data)
        return signs

    def tally(self, total: Tensor, places: Tensor, values: Tensor) -> None:
        """Count natively if the tensors are laid out as a simulation's are."""
        usual = (
            total.ndim == 3
            and values.ndim == 1
            and places.shape[1:] == (*total.shape[:2], len(values))
            and (total.dtype, places.dtype, values.dtype) == (torch.double, torch.int, torch.double)
            and all(part.is_cpu and part.is_contiguous() for part in (total[:1], places, values))
        )
        if not usual:
            super().tally(total, places, values)
            return
        inputs = places.data_ptr(), values.data_ptr(), len(places)
        if self._tally(total.data_ptr(), total.stride(0), *inputs, *total.shape, len(values)):
            raise IndexError(f"a place is outside a total of {total.shape[-1]} numbers")
