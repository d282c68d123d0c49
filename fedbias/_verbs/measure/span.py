"""From a level's sums to its estimate, chain by chain."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedbias._base.errors import PluginError
from fedbias._base.validate import Array
from fedbias._contracts.calls import blaming
from fedbias._contracts.estimator import Context, Estimator, Window
from fedbias._engine.stepper import simulated_cost
from fedbias._results.result import Moment, standard_error

from .chains import Segment
from .level import Level

_STILL_DUE = 3  # the rule of three: what was never seen may still be due so many times
_COMPILED = 0.05  # the time of compiled rounds, over that of the eager ones that a search takes
# An allowance of so many standard errors hides them, and is worth this work even in a short run.
_SWAMPING, SOME_SECONDS = 2, 4e9


@dataclass(frozen=True)
class Estimate:
    """Each chain's estimate of a bias, (chains, dim), and the error, (dim,), that they share."""

    per_chain: Array
    floor: Array
    unseen: Array | float = (
        0.0  # for what is too rare to have shown in the chains; more rounds lower it
    )

    @property
    def shared_error(self) -> Array:
        """The error that the spread over chains does not show."""
        return self.floor + self.unseen

    @property
    def bias(self) -> Array:
        """The mean over chains."""
        return np.asarray(self.per_chain[0] + (self.per_chain - self.per_chain[0]).mean(0))

    @property
    def stderr(self) -> Array:
        """Its standard error."""
        return standard_error(self.per_chain, self.shared_error)


@dataclass(frozen=True)
class Span:
    """Consecutive segments of one level's chains."""

    level: Level
    scales: tuple[float, ...]
    segments: Sequence[Segment]

    def __getitem__(self, part: slice) -> "Span":
        return Span(self.level, self.scales, self.segments[part])

    @property
    def rounds(self) -> int:
        """The number of rounds."""
        return int(sum(segment["rounds"] for segment in self.segments))

    def average(self, name: str) -> Array:
        """Return the time average of a sum."""
        return np.asarray(sum(segment[name] for segment in self.segments) / self.rounds)

    def averages(self) -> Array:
        """Return each unscaled chain's time average of x, measured from the optimum."""
        steady = self.level.steady
        return np.asarray(
            self.average("x")[0] + (steady.x - steady.problem.optimum.point).cpu().numpy()
        )

    def middle(self) -> int:
        """Return the number of segments that comes nearest to half of the rounds."""
        ends = np.cumsum([segment["rounds"] for segment in self.segments])
        return int(abs(ends[:-1] - ends[-1] / 2).argmin()) + 1 if len(ends) > 1 else 0

    def window(self) -> Window:
        """Return what an estimator sees."""
        averages = self.average("x"), self.average("correction")
        last = self.segments[-1]["last"].copy()
        powers = np.sum([segment["powers"] for segment in self.segments], 0)
        tails = self.level.tails.unmet(last.shape[1] * self.rounds, powers)
        return Window(self.level.context, self.scales, self.rounds, *averages, last, tails)

    def sampled(self, estimator: Estimator) -> Estimate:
        """Apply `estimator`, and measure its answer from the optimum."""
        steady, window = self.level.steady, self.window()
        drift = (steady.x - steady.problem.optimum.point).cpu().numpy()
        with blaming(estimator, "floor"):
            floor = np.asarray(estimator.floor(window), dtype=float)
        leak = (
            abs(self.segments[-1]["leak"][0, :, : len(drift)]).mean(0)
            * steady.flat.x_scale.cpu().numpy()
        )
        return Estimate(drift + apply(estimator, window), steady.floor + floor + leak)

    def estimate(self, estimator: Estimator) -> Estimate:
        """Do `sampled`, and allow for what is too rare to have shown in the chains."""
        found, window = self.sampled(estimator), self.window()
        with blaming(estimator, "unseen"):
            unseen = np.minimum(estimator.unseen(window), self.level.steady.spread)
        # Without a search a kink is assumed, which moves x as far as it is seen to fluctuate.
        spread, kink = self.level.steady.spread, self._of_kink(window)
        variance = self.average("square")[0].mean(0) - window.mean[0].mean(0) ** 2
        assumed = kink * min(max(float(variance.mean()), 0.0) ** 0.5, spread)
        known = self.level.has_kink(self._worth_of_sparing(assumed, found))
        kink = assumed if known is None else known * kink * spread
        return Estimate(found.per_chain, found.floor, unseen + kink + self._unmet(window))

    def _worth_of_sparing(self, allowance: float, found: Estimate) -> float:
        """Return the work of the rounds that would make up for an allowance in the error."""
        scale = self.level.steady.flat.x_scale.cpu().numpy()
        typical = np.sqrt(np.mean((found.stderr / scale) ** 2)) * scale.min()
        ratio = allowance / max(float(typical), 1e-300)
        cost = simulated_cost(self.level.steady.profile, self.scales)
        work = _COMPILED * cost.numbers * len(self.scales) * len(found.per_chain) * self.rounds
        return max(work * ratio * min(ratio, 1), SOME_SECONDS * (ratio > _SWAMPING))

    def _of_kink(self, window: Window) -> float:
        """Bound what a kink that no chain has met would add to a mean, in spreads of x."""
        steady, rounds = self.level.steady, window.mean.shape[1] * self.rounds
        visit = steady.mixing_time**0.5  # what one adds to a chain's sum of x
        if window.context.symmetric_noise:
            return float(_STILL_DUE * visit / rounds)
        # A correction takes every value of the noise in full, where the round may clip it.
        clipped = 2**0.5 * self.level.tails.unmet_mean(rounds, window.tails)
        return float(visit * (_STILL_DUE / rounds + clipped))

    def _unmet(self, window: Window) -> Array:
        """Bound what events and rare values that no chain has met could add to a mean."""
        level, steady = self.level, self.level.steady
        rounds, time = window.mean.shape[1] * self.rounds, steady.mixing_time
        alike = np.ptp(window.mean[0], 0).max() <= steady.floor
        unmet = _STILL_DUE * alike * steady.spread * time / rounds
        # Chains that all agree, on noise that does not sum to zero, have yet to meet a rare value.
        if alike and (window.tails.share or steady.floor < abs(window.correction[0]).max() / 100):
            unmet += steady.spread
        if steady.linearisation is None:  # then any part of the bias may be the noise's doing
            unmet += window.tails.share * abs(self.averages().mean(0))
        scale = steady.flat.x_scale.cpu().numpy()
        return np.asarray(unmet + level.rare_events.missed(rounds) * time * scale)

    def moments(self) -> dict[str, Moment]:
        """Return the second moments of the unscaled chains."""
        names = [name for name in self.segments[0] if name.startswith("moment ")]
        values = {name.removeprefix("moment "): self.average(name)[0] for name in names}
        if "local" in values:
            values["local_excess"] = values["local"] - self._round_start(values["x"])[:, None]
        floor = np.finfo(float).eps
        return {
            name: Moment(chains.mean(0), standard_error(chains, floor * abs(chains).mean(0)))
            for name, chains in values.items()
        }

    def _round_start(self, at_end: Array) -> Array:
        """Shift x's second moment from the rounds' ends to their starts, where clients leave."""
        steady = self.level.steady
        drift = (steady.x - steady.problem.optimum.point).cpu().numpy()
        first, last = self.segments[0]["first"][0], self.segments[-1]["last"][0]
        return np.asarray(at_end + ((first + drift) ** 2 - (last + drift) ** 2) / self.rounds)


def apply(estimator: Estimator, window: Window) -> Array:
    """Return an estimator's answer, which must be finite and of shape (chains, dim)."""
    with blaming(estimator, "estimate"):
        values = np.asarray(estimator.estimate(window), dtype=float)
    name, shape = type(estimator).__name__, window.mean.shape[1:]
    if values.shape != shape:
        raise PluginError(
            f"The result of {name}.estimate must have shape (chains, dim) = {shape}, "
            f"not shape {values.shape}."
        )
    if not np.isfinite(values).all():
        raise PluginError(f"{name}.estimate returned NaN or infinity for a finite window.")
    return values


def still_window(context: Context, scales: tuple[float, ...], chains: int) -> Window:
    """Return the window of chains that never leave the fixed point."""
    zeros = np.zeros((len(scales), chains, len(context.fixed_point)))
    return Window(context, scales, 1, zeros, zeros, zeros)


def combine(estimates: Sequence[Estimate], weights: Array, offset: Array) -> Estimate:
    """Return the weighted sum of the levels minus `offset`, chain by chain."""
    per_chain = np.tensordot(weights, [each.per_chain for each in estimates], 1)
    floor = abs(weights) @ np.array([each.floor for each in estimates])
    unseen = sum(abs(weight) * each.unseen for weight, each in zip(weights, estimates, strict=True))
    return Estimate(per_chain - offset, floor, unseen)
