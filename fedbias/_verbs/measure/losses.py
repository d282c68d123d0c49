"""The mean squared error and the excess loss of a level's chains.

Every round's squared distance is summed anyway. The loss takes a pass over all the data, so it is
taken only now and then, and serves to find one ratio. With c the centre of the sums,

    F(x) = F(c) + ∇F(c) · (x − c) + D(x),      E D = (E D / E |x − c|²) · E |x − c|².

The estimator gives E (x − c), all rounds give the last factor, and the samples give the ratio.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fedbias._analysis.steady_state.outcomes import SteadyState
from fedbias._base.validate import Array
from fedbias._model.loss import ExcessLoss, excess_loss
from fedbias._model.round.cost import Cost

Segments = Sequence[dict[str, Array]]
Fields = dict[str, Any]  # of a `Result`

# Sums over the sampled rounds, of 1, the excess loss, x − x* and |x − x*|². The optimum is their
# origin since, unlike the centre, it is the same when a checkpoint is resumed.
_SAMPLED = ("sampled rounds", "sampled loss", "sampled x", "sampled square")
_SHARE = 1 / 1500  # of eager rounds' time, for samples; a compiled run is some 40 times faster
_ENDS_WORK, _FEWEST_ENDS = 5e7, 32  # for the samples, of all chains, at the latest segments' ends
_INFLATION_CHAINS = 16  # that measure how far sampling error inflates the loss of the mean
_LEAST_MET = (
    0.01  # of the variance: with less, the error of the bias already spans the whole spread
)
_REPRESENTED = 0.5  # of the squared distance: samples that hold less have missed rare rounds


class Losses:
    """Takes the samples of one level, and works out its errors.

    Args:
        steady: The level.
        cost: Of one round of one chain.

    Attributes:
        fault: Why the objective's loss cannot be used, if it has one that cannot.
    """

    def __init__(self, steady: SteadyState, cost: Cost) -> None:
        found = excess_loss(steady.problem, steady.spread)
        self._loss = None if isinstance(found, str) else found
        self.fault = found if isinstance(found, str) else ""
        self._steady, self._cost, self._optimum = steady, cost, steady.problem.optimum.point

    def sample(self, x: Tensor, position: int, block: int) -> dict[str, Tensor]:
        """Return what to add to the sums now that the chains, (chains, dim), are at `position`.

        Samples fall at the ends of blocks, so they are the same however a run is cut up.
        """
        if self._loss is None:
            return {}
        rounds = self._loss.cost.seconds(len(x)) / (_SHARE * self._cost.seconds(len(x)))
        if position % (block * math.ceil(rounds / block)):
            return {}
        return {k: v[None] for k, v in zip(_SAMPLED, self._terms(self._loss, x), strict=True)}

    def at_rest(self) -> Fields:
        """Return the errors of chains that stay at the fixed point."""
        steady, drift = self._steady, self._steady.x - self._optimum
        reach = steady.floor * math.sqrt(len(drift))
        fields = _named("mse", drift @ drift, reach * (2 * drift.norm() + reach))
        if self._loss is None:
            return fields
        excess = self._loss(steady.x[None])[0]
        error = self._loss.round_off + reach * self._loss.gradient(steady.x).norm()
        fields |= _named("excess_loss", excess, error) | _named("bias_loss", excess, error)
        return fields | _named("variance_loss", 0.0, 0.0)

    def measured(
        self, segments: Segments, per_chain: Array, shared_error: Array, unmet: float
    ) -> Fields:
        """Return the errors.

        Args:
            segments: The rounds after the burn-in.
            per_chain: Each chain's estimate of the bias.
            shared_error: The error that those share.
            unmet: The share of the noise's variance that lies in values too rare to have occurred.
        """
        tensor, drift = self._optimum.new_tensor, self._steady.x - self._optimum
        biases, floor = tensor(per_chain), tensor(shared_error)
        rounds = float(sum(segment["rounds"] for segment in segments))
        square = tensor(sum(segment["square"][0].sum(-1) for segment in segments) / rounds)
        # What the shared error can hide in the squared distance from the centre.
        hidden = floor @ floor + 2 * self._steady.floor * (len(drift) * square.mean()).sqrt()
        hidden = hidden + square.mean() * unmet / max(1 - unmet, _LEAST_MET)
        mse = square + (2 * biases - drift) @ drift
        fields = _averaged("mse", mse, hidden + 2 * drift.abs() @ floor)
        if (loss := self._loss) is None:
            return fields

        slope, height = loss.gradient(self._steady.x), loss(self._steady.x[None])[0]
        value, offset, distance = self._sample_means(loss, segments)
        bend = value - height - (offset - drift) @ slope
        distance = distance - (2 * offset - drift) @ drift
        ratio = (
            float(bend.mean() / distance.mean()) if distance.mean() > self._steady.floor**2 else 0.0
        )
        excess = height + (biases - drift) @ slope + bend + ratio * (square - distance)
        missed = (square.mean() - distance.mean() / _REPRESENTED).clamp(min=0)
        steepest = float(ratio) or self._steady.problem.optimum.largest_curvature
        shared = loss.round_off + abs(steepest) * (hidden + missed)
        of_bias, doubt = self._bias_loss(loss, biases, floor)
        return (
            fields
            | _averaged("excess_loss", excess, shared + slope.abs() @ floor)
            | _averaged("bias_loss", of_bias, doubt)
            | _averaged("variance_loss", excess - of_bias, shared + doubt)
        )

    def _terms(self, loss: ExcessLoss, x: Tensor) -> tuple[Tensor, ...]:
        offset = x - self._optimum
        return x.new_ones(len(x)), loss(x), offset, offset.square().sum(-1)

    def _sample_means(self, loss: ExcessLoss, segments: Segments) -> tuple[Tensor, ...]:
        """Average each chain's samples. A short run has only the ends of its segments."""
        tensor, chains = self._optimum.new_tensor, segments[0]["last"].shape[1]
        count = max(math.ceil(_FEWEST_ENDS / chains), int(_ENDS_WORK / loss.cost.work(chains)))
        latest = segments[-count:]
        terms = [self._terms(loss, self._steady.x + tensor(s["last"][0])) for s in latest]
        terms += [tuple(tensor(s[k][0]) for k in _SAMPLED) for s in segments if _SAMPLED[0] in s]
        samples, *sums = (torch.stack(each).sum(0) for each in zip(*terms, strict=True))
        return tuple(total / samples[0] for total in sums)

    def _bias_loss(self, loss: ExcessLoss, biases: Tensor, floor: Tensor) -> tuple[Tensor, Tensor]:
        """Return each chain's estimate of the excess loss of the mean, and the error they share."""
        mean = self._optimum + biases.mean(0)
        deviations, slope = biases - biases.mean(0), loss.gradient(mean)
        raw = loss(mean[None])[0]
        # These are as far from the estimated mean as that is from the true one.
        steps = deviations[:_INFLATION_CHAINS] / math.sqrt(len(biases) - 1)
        inflations = loss(mean + steps) - raw - steps @ slope
        inflation = inflations.mean()
        value = torch.maximum(raw - inflation, raw.clamp(max=0))
        # An estimate that happens to fall near the optimum shows a slope that is too slight.
        stretch = (inflation / raw).clamp(min=1).sqrt() if raw > loss.round_off else 1.0
        curved = self._steady.problem.optimum.largest_curvature * floor @ floor
        doubt = inflations.std() / math.sqrt(len(steps)) + loss.round_off + curved
        return value + stretch * deviations @ slope, doubt + slope.abs() @ floor


def _averaged(name: str, per_chain: Tensor, shared: Tensor | float) -> Fields:
    spread = float(per_chain.std()) / math.sqrt(len(per_chain))
    return _named(name, per_chain.mean(), math.hypot(spread, shared))


def _named(name: str, value: Tensor | float, stderr: Tensor | float) -> Fields:
    return {name: float(value), f"{name}_stderr": float(stderr)}
