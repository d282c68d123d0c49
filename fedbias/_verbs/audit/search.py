"""The search for the pooled optimum by queries of the loss and its gradient: L-BFGS.

SciPy's and torch's judge a step by the loss alone, which in single precision stops changing long
before the optimum, and they do not say what they learnt of the curvature.
"""

import math
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from fedbias._base.validate import Array
from fedbias._results.audit import NOISY, NOT_CONVEX, ROUND_OFF, UNFINISHED

# What is left at the flattest curvature that was met, over the distance. A flatter direction shows
# only once the others' gradients are gone, so a search goes on to the second of these, unless its
# loss is so well conditioned that `_FEW_QUERIES` reach the first.
_CLOSE, _CERTAIN, _FEW_QUERIES = 3e-4, 1e-10, 20
_KEPT_NUMBERS, _FEWEST_KEPT = 10**7, 10  # in the steps that are remembered; of those steps
_SMALL, _GROWTH = 1e-2, 100  # a first step, over the model's norm; any, over the longest so far
_SINGLE = float(np.finfo(np.float32).eps)


class Answer(NamedTuple):
    """The loss and its gradient at `x`, computed with a relative round-off of `eps`."""

    x: Array
    loss: float
    gradient: Array
    eps: float


class Search:
    """A descent from the model, which runs when it is made.

    Attributes:
        here: The best point.
        error: How far that may be from the optimum; infinite unless the search converged.
        reason: Why it did not converge; empty if it did.
    """

    def __init__(self, query: Callable[[Array], Answer], start: Answer, most: int, thorough: bool):
        self._ask, self.queries, self.start, self.here = query, 1, start, start
        kept = max(_KEPT_NUMBERS // len(start.x), _FEWEST_KEPT)
        self._pairs: deque[tuple[Array, Array]] = deque(maxlen=kept)
        self._curvatures: deque[float] = deque([0.0], maxlen=_FEW_QUERIES)
        self._flattest, self._convex, stalled = math.inf, True, False
        self._random = np.random.default_rng(0).normal(size=len(start.x))
        again = self._query(start.x)
        self._noise = 2 * float(norm(again.gradient - start.gradient))
        self._loss_noise = 4 * abs(again.loss - start.loss)
        self._longest: float = _SMALL * (float(norm(start.x)) or 1.0)
        self._reach = self._longest
        while self.queries < most - 1 and not (stalled or self._is_within(_CERTAIN)):
            if self.queries == _FEW_QUERIES - 1 and not thorough and self._is_within(_CLOSE):
                break
            stalled = not self._advance() or self._at_floor()
        most = min(most, _FEW_QUERIES) if self.queries < _FEW_QUERIES and not thorough else most
        self._scout(most if stalled else 0)
        self.error, self.reason = self._judge(stalled)

    @property
    def fall(self) -> float:
        """How much lower the loss is than at the start."""
        return max(0.0, -self._change(self.start, self.here))

    def _query(self, x: Array) -> Answer:
        self.queries += 1
        return self._ask(x)

    def _scout(self, most: int) -> None:
        """Step aside at random, and descend again. What does not come back is a flat direction.

        That finds one whose gradient round-off hid, and the plain on which a loss falls for ever.
        """
        best, left, aside = self.here, self._left(), _SMALL * (norm(self.here.x) or 1.0)
        new = self._query(best.x + self._random * (aside / norm(self._random)))
        if math.isfinite(left + new.loss + new.gradient.sum()):
            self._compare(best, new)
            self.here, self._reach = new, float(aside)
            back = max(left, _SMALL * aside / math.sqrt(len(best.x)))
            while self.queries < most and norm(self.here.x - best.x) > back and self._advance():
                self._compare(best, self.here)
        self.here = best

    def _step(self) -> Array:
        """Return the quasi-Newton step, no longer than `_reach`."""
        step = -self.here.gradient
        if not step.any():  # any direction shows whether this is a minimum
            step = self._random.copy()
        if not self._pairs:
            return np.asarray(step * (self._reach / norm(step)))
        shares = []
        for move, turn in reversed(self._pairs):
            shares.append(move @ step / (move @ turn))
            step -= shares[-1] * turn
        move, turn = self._pairs[-1]
        step *= move @ turn / (turn @ turn)
        for move, turn in self._pairs:
            step += (shares.pop() - turn @ step / (move @ turn)) * move
        return np.asarray(step * min(1.0, self._reach / float(norm(step))))

    def _advance(self) -> bool:
        """Try a step, and keep it if it is better. Return False if it was lost in round-off."""
        new = self._query(self.here.x + self._step())
        old, move, turn = self.here, new.x - self.here.x, new.gradient - self.here.gradient
        length = float(norm(move))
        slope, bend = float(old.gradient @ move), float(move @ turn)
        if not math.isfinite(new.loss + bend):
            self._reach = length / _GROWTH
            return True
        if bend <= 0 and length <= _SINGLE * norm(old.x):
            return False
        change = self._change(old, new)
        if change <= 0 < bend:
            self._pairs.append((move, turn))
        # Curvatures of long ago, and of steps that were taken back, may be from far away.
        if change <= 0 or not self._pairs:
            self._curvatures.append(float(norm(turn)) / length)
        self._compare(old, new)
        if change > 0:  # back to the lowest point of a parabola
            self._reach = length * max(abs(slope) / (change + abs(slope)) / 2, 1 / _GROWTH)
        elif bend > 0:
            self.here = new
            self._longest = max(self._longest, length)
            self._reach = _GROWTH * self._longest
        else:  # the pairs describe a bowl, and this is none
            self.here, self._reach = new, 4 * length
            self._pairs.clear()
        return True

    def _compare(self, old: Answer, new: Answer) -> None:
        """Note how flat the loss is between two points, and whether it can be convex."""
        if length := float(norm(move := new.x - old.x)):
            before, after = old.gradient @ move, new.gradient @ move
            curvature = (abs(after - before) / length + self._floor()) / length
            self._flattest = min(self._flattest, float(curvature))
            # A convex loss changes by no less than its slope before a step, and no more than after.
            slack = self._slack(old, new, max(old.eps, _SINGLE)) + _SMALL * abs(before)
            self._convex &= bool(before - slack <= new.loss - old.loss <= after + slack)

    def _change(self, old: Answer, new: Answer) -> float:
        """Return the loss's change, from the gradients if it is too small to be seen."""
        if abs(new.loss - old.loss) > self._slack(old, new, old.eps):
            return new.loss - old.loss
        return float((old.gradient + new.gradient) @ (new.x - old.x) / 2)

    def _slack(self, old: Answer, new: Answer, eps: float) -> float:
        """Return how far round-off and noise may take a change of the loss."""
        size = abs(old.loss) * (_SINGLE + eps) + max(self._curvatures) * eps * (old.x @ old.x)
        return float(8 * size + self._loss_noise + self._floor() * norm(new.x - old.x))

    def _floor(self) -> float:
        """Return the gradient that noise and round-off, of x and of the loss's terms, can give."""
        steepest = max(self._curvatures)
        terms = math.sqrt(2 * steepest * abs(self.here.loss))
        return float(self._noise + self.here.eps * (steepest * norm(self.here.x) + terms))

    def _at_floor(self) -> bool:
        return self._flattest < math.inf and bool(norm(self.here.gradient) <= self._floor())

    def _left(self) -> float:
        """Return the most that is left, if no direction is flatter than those that were met."""
        if not (self._convex and 0 < self._flattest < math.inf):
            return math.inf
        return float(norm(self.here.gradient) + self._floor()) / self._flattest

    def _is_within(self, share: float) -> bool:
        return bool(self._left() <= share * norm(self.here.x - self.start.x))

    def _judge(self, stalled: bool) -> tuple[float, str]:
        """Return the error and the reason. Only half of the digits that `_left` shows count."""
        left, distance = self._left(), float(norm(self.here.x - self.start.x))
        size = float(norm(self.here.x))
        if left <= _CLOSE * distance:
            return math.sqrt(left * distance), ""
        if stalled and left <= _CLOSE / 10 * size:  # the model is the optimum, or nearly
            return math.sqrt(left * size), ""
        if self._noise > self._floor() / 2 or self._loss_noise > 64 * _SINGLE * abs(self.here.loss):
            return math.inf, NOISY
        return math.inf, NOT_CONVEX if not self._convex else ROUND_OFF if stalled else UNFINISHED
