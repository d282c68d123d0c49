"""Uncompiled rounds without their overhead: the same operations, called directly.

On small tensors most of an eager round's time goes to `vmap`, modules and the plugins' own Python.
A recording needs none of them, and no compiler, and it gives the same bits.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .outcomes import Declined, Failed
from .proof import Named, confirm
from .recorder import Recorder, unheard
from .replay import Call, calls_of
from .views import STORED_TYPES

# Takes a state of (copies, chains, ...), which it may change, and one round's inputs. Returns the
# state and what is summed.
Round = Callable[[Named, Named], tuple[Named, Named]]

_FEWEST_ROUNDS = 12  # that are worth recording, which takes as long as about ten eager ones


def eagerly(round_: Round, state: Named, block: Named, rounds: range) -> tuple[Named, Named]:
    """Take `state`, which may change, through some rounds of a block; return it and the sums."""
    sums: Named = {}
    for index in rounds:
        # The order of a sum's terms follows the strides, so every round gets the same ones.
        inputs = {name: value[index].contiguous() for name, value in block.items()}
        state, seen = round_({key: value.contiguous() for key, value in state.items()}, inputs)
        sums = {key: sums[key] + value for key, value in seen.items()} if sums else seen
    return state, sums


class Shortcut:
    """Records a round, once enough of them have been asked for."""

    def __init__(self) -> None:
        self._asked, self._failed = 0, False
        self._recording: _Recording | None = None

    def run(
        self, round_: Round, state: Named, block: Named, rounds: range, overwrite: bool = False
    ) -> tuple[Named, Named] | None:
        """Return what `eagerly` would, or None. `round_` must be the same function at each call.

        `state` is changed only with `overwrite`.
        """
        self._asked += len(rounds)
        if self._failed or self._asked < _FEWEST_ROUNDS or not rounds:
            return None
        if self._recording is None or not self._recording.takes(state, block, overwrite):
            self._recording = _Recording(state, block)
            if obstacle := self._recording.record(round_, state, block, rounds.start):
                logging.getLogger(__name__).info("The round is not recorded: %s", obstacle.reason)
                self._recording, self._failed = None, True
                return None
        return self._recording.run(state, block, rounds, overwrite)


class _Recording:
    """A round that works in tensors of its own, and adds to its own sums."""

    def __init__(self, state: Named, block: Named) -> None:
        self._layout, self._lent = _layout(state, block), False
        self._state = _copies(state)
        self._inputs = _copies({name: value[0] for name, value in block.items()})
        self._sums: Named = {}
        self._calls: list[Call] = []

    def record(
        self, round_: Round, state: Named, block: Named, index: int
    ) -> Declined | Failed | None:
        """Record a round and check it on round `index` of the block, or say what prevents that."""
        recorder, rounds = Recorder({}), range(index, index + 1)
        own = [*self._state.values(), *self._inputs.values()]
        try:
            recorder.record(lambda *_: self._in_place(round_), own)
            if isinstance(calls := calls_of(recorder), Declined):
                return calls
            self._calls = calls
            return confirm(
                lambda start: self.run(start, block, rounds, overwrite=False),
                lambda start: eagerly(round_, _copies(start), block, rounds),
                state,
            )
        except Exception as error:  # if it is the round's own, the eager round raises it again
            return Failed.by(error)

    def _in_place(self, round_: Round) -> list[Tensor]:
        result, seen = round_(dict(self._state), dict(self._inputs))
        # An entry that is handed on as another must be read before it is replaced.
        own = {value.untyped_storage().data_ptr() for value in self._state.values()}
        changed = {
            key: value.clone() if value.untyped_storage().data_ptr() in own else value
            for key, value in result.items()
            if not _is_same(value, self._state[key])
        }
        for key, value in seen.items():
            with unheard():
                self._sums[key] = value.new_zeros(value.shape)
            self._sums[key] += value
        for key, value in changed.items():
            self._state[key].copy_(value)
        return []

    def takes(self, state: Named, block: Named, overwrite: bool) -> bool:
        """Say whether `run` may be called with these arguments."""
        given_back = overwrite and all(state.get(k) is v for k, v in self._state.items())
        return given_back >= self._lent and _layout(state, block) == self._layout

    def run(
        self, state: Named, block: Named, rounds: range, overwrite: bool
    ) -> tuple[Named, Named]:
        """See `Shortcut.run`. With `overwrite`, the caller gets the recording's own state."""
        with torch.inference_mode(), np.errstate(all="ignore"):
            for key, own in self._state.items():
                if state[key] is not own:
                    own.copy_(state[key])
            for total in self._sums.values():
                total.zero_()
            feeds = [_feed(own, block[name]) for name, own in self._inputs.items()]
            for index in rounds:
                for own, values in feeds:
                    own[...] = values[index]
                for call in self._calls:
                    call()
        self._lent = overwrite
        return dict(self._state) if overwrite else _copies(self._state), _copies(self._sums)


def _layout(state: Named, block: Named) -> object:
    entries = {key: (value.shape, value.dtype) for key, value in state.items()}
    return entries, {name: (value.shape[1:], value.dtype) for name, value in block.items()}


def _is_same(one: Tensor, other: Tensor) -> bool:
    """Say whether `one` is the contiguous tensor `other`, as after a change in place."""
    return one.data_ptr() == other.data_ptr() and one.shape == other.shape and one.is_contiguous()


def _copies(values: Named) -> Named:
    return {k: v.clone(memory_format=torch.contiguous_format) for k, v in values.items()}


def _feed(own: Tensor, values: Tensor) -> tuple[Any, Any]:
    """Return both as arrays if NumPy, which copies a row sooner, can hold them."""
    return (
        (own.numpy(), values.numpy()) if own.is_cpu and own.dtype in STORED_TYPES else (own, values)
    )
