"""The means of equal batches of a run's rounds, in bounded memory, and what they show."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedbias._base.validate import SAME_IN_SINGLE

from .findings import Findings, examine
from .time_series import FEWEST_ROUNDS

# Batch means that are kept. A small model gets more, as many as make up `_NUMBERS`.
_COUNTS, _NUMBERS = (512, 256, 128, 64, 32), 2**15
_LOOKS = 16  # at the batches, each time that the run doubles in length
# Whoever asks in every round stops at the first lucky answer, so `settled` asks for twice the
# effective draws that `summarize` does, and for enough rounds to show a fall beneath white noise.
_SETTLED_DRAWS, _SETTLED_ROUNDS = 100, 200
_SAMPLED = 1024  # coordinates that are tried first, since one of them usually shows a failure


@dataclass
class Batches:
    """Batches of `width` rounds, which merge in pairs when all the rows of `means` are used.

    Attributes:
        means: (batches, dim); the batch under way has its mean so far.
        singles: (batches / 2, dim), a ring of the rounds that ended the latest batches.
        ended: The batches so far, merged or not.
    """

    means: Tensor
    singles: Tensor
    rounds: int = 0
    width: int = 1
    ended: int = 0

    @classmethod
    def empty(cls, dim: int, narrow: bool) -> Self:
        """Make room for a model. A large one that is `narrow` is kept in single precision."""
        count = next((count for count in _COUNTS if count * dim <= _NUMBERS), _COUNTS[-1])
        dtype = np.float32 if narrow and count == _COUNTS[-1] else np.float64
        means, singles = (np.zeros((rows, dim), dtype) for rows in (count, count // 2))
        return cls(torch.from_numpy(means), torch.from_numpy(singles))

    def add(self, parts: Sequence[Tensor]) -> None:
        """Take in a round, as the flat `parts` of a row."""
        before = self.judged, self.width
        if self.rounds == self.width * len(self.means):
            for place in range(len(self.means) // 2):
                first, second = self.means[2 * place : 2 * place + 2]
                torch.lerp(first, second, 0.5, out=self.means[place])
            self.width *= 2
        batch, filled = divmod(self.rounds, self.width)
        means = self.means[batch].split_with_sizes([part.numel() for part in parts])
        for mean, part in zip(means, parts, strict=True):
            if filled:
                mean.lerp_(part, 1 / (filled + 1))  # unlike a sum, exact for a frozen layer
            else:
                mean.copy_(part)
        self.rounds += 1
        if filled + 1 == self.width:
            torch.cat(list(parts), out=self.singles[self.ended % len(self.singles)])
            self.ended += 1
        if (self.judged, self.width) != before:
            for name in ("findings", "settled"):
                vars(self).pop(name, None)

    @property
    def judged(self) -> int:
        """How many batches the findings rest on. The newest few wait for the next look."""
        full = self.rounds // self.width
        return full - full % max((1 << full.bit_length()) // (2 * _LOOKS), 1)

    @cached_property
    def findings(self) -> Findings:
        """What the judged batches show; the burn-in counts batches."""
        found = self._examine(slice(None))
        if self._at_rest():
            return found._replace(drifting=np.zeros_like(found.drifting), leeway=math.inf)
        return found

    @cached_property
    def settled(self) -> bool:
        """Whether the judged batches show no trend and enough draws, or have come to rest."""

        def passes(found: Findings) -> bool:
            return not (found.drifting.any() or found.short(_SETTLED_DRAWS).any())

        if self.judged >= 2 * FEWEST_ROUNDS and self._at_rest():
            return True
        if self.judged * self.width < _SETTLED_ROUNDS:
            return False
        stride = self.means.shape[1] // _SAMPLED
        sampled = stride < 2 or passes(self._examine(slice(None, None, stride)))
        return sampled and passes(self.findings)

    def up_to_date(self) -> Findings:
        """Return the findings in rounds, with the mean brought up to the latest round."""
        found, width = self.findings, self.width
        mean, burn_in = found.chain_means[:, 0], found.burn_in * width
        change = np.zeros_like(mean)
        for batch in range(self.judged, -(-self.rounds // width)):
            share = min(width, self.rounds - batch * width) / (self.rounds - burn_in)
            change += share * (self.means[batch].numpy() - mean)
        # The newest rounds have not been examined, so the error is at least what they change.
        return found._replace(
            chain_means=(mean + change)[:, None],
            stderr=np.maximum(found.stderr, abs(change)),
            burn_in=burn_in,
            suggested=burn_in,
        )

    def _late_singles(self) -> np.ndarray:
        """Return the single rounds that lie in the second half of the run."""
        singles, count = self.singles.numpy(), self.ended // 2
        if count >= len(singles):
            return singles
        return singles[np.arange(self.ended - count, self.ended) % len(singles)]

    def _at_rest(self) -> bool:
        """Say whether the run moved, and then by next to nothing in its second half."""
        means = self.means[: self.judged].numpy()
        travelled, late = np.ptp(means, axis=0), np.ptp(self._late_singles(), axis=0)
        scale = np.minimum(travelled, abs(means[-1]).max())
        return bool(travelled.any() and (late <= SAME_IN_SINGLE * scale).all())

    def _examine(self, coordinates: slice) -> Findings:
        from scipy.special import fdtri

        means = self.means[: self.judged, coordinates].numpy()
        late = self._late_singles()[:, coordinates]
        found = examine(means.T[:, None], singles=late.T[:, None])
        # Few batches give each coordinate a rough `ess`, and the least of many is far too low.
        freedom, chance = float(np.median(found.freedom)), 0.5 / means.shape[1]
        return found._replace(leeway=max(float(fdtri(freedom, len(late) - 1, 1 - chance)), 1))
