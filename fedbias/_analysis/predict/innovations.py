"""What a sample of the innovations shows beyond their variance: correlations, and a far tail."""

import math

import torch
from torch import Tensor

from fedbias._base.errors import PredictionError
from fedbias._base.random.probes import Probe
from fedbias._model.checks.moments import steps_are_correlated
from fedbias._model.round.dynamics import Dynamics
from fedbias._model.round.inputs import GRADIENTS

from .refusals import USE_RUN

_SAMPLE = 2**17  # innovations: a few milliseconds' worth

_FAR = 5.0  # standard deviations; what lies nearer is met by ordinary draws
_NEGLIGIBLE_SHARE = 1e-4  # of the variance
_RUNG, _RUNGS = 10**-0.5, 24  # of a ladder of chances, which goes down twelve powers of ten
_BAND = 4.0  # the ratio of sizes within which rare values are probed as one
_UNSEEN = 3.0  # standard errors by which a sample's variance must fall short, to hide a tail


def sample_innovations(dynamics: Dynamics) -> Tensor:
    """Draw the gradients' innovations for an even number of rounds: (rounds, steps, numbers)."""
    law, stream = dynamics.small[GRADIENTS], Probe.CORRELATIONS.stream(dynamics.device)
    rounds = 2 * max(1, _SAMPLE // (2 * dynamics.no_noise.numel()))
    return law.innovations(law.draw(stream, (rounds,))).reshape(rounds, len(dynamics.no_noise), -1)


def check_independent_steps(dynamics: Dynamics, sample: Tensor) -> None:
    """Refuse innovations that are correlated between the local steps of a round."""
    if steps_are_correlated(sample):
        raise PredictionError(
            f"The bias cannot be predicted: {dynamics.sampler.name}'s "
            "innovations are correlated between local steps; draw independent ones in sample "
            f"and correlate them in mix, or else {USE_RUN}."
        )


def rare_values(dynamics: Dynamics, sample: Tensor, rarer_than: float) -> list[tuple[float, float]]:
    """Return the size, and the share of the variance, of each band of far and rare innovations.

    The noise model's `tail` gives them. Failing that, they are those of the sample; and variance
    that the sample lacks must lie in values too rare to be in it.
    """
    sizes = sample.abs().flatten()
    chances = [rarer_than * _RUNG**rung for rung in range(_RUNGS + 1)]
    tails = [dynamics.sampler.tail(c) for c in chances[1:]]
    found = [(t, c * (1 - _RUNG) * t**2) for t, c in zip(tails, chances, strict=False) if t]
    if tails[0] is None:
        seen = torch.topk(
            sizes, max(1, min(int(rarer_than * len(sizes)), int((sizes > _FAR).sum())))
        )
        found = [(size, size**2 / len(sizes)) for size in seen.values.tolist()]
        squares = sizes.square()
        lacking = float(1 - squares.mean() - _UNSEEN * squares.std() / len(sizes) ** 0.5)
        found += [(math.sqrt(lacking * len(sizes)), lacking)] if lacking > 0 else []
    bands: dict[int, tuple[float, float]] = {}
    for size, share in found:
        if size > _FAR:
            largest, total = bands.get(band := int(math.log(size / _FAR, _BAND)), (0.0, 0.0))
            bands[band] = max(largest, size), min(total + share, 1.0)
    return [(size, share) for size, share in bands.values() if share > _NEGLIGIBLE_SHARE]
