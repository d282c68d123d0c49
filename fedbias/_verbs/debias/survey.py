"""What each cure would leave of the bias, by the predictions or by a pilot run."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedbias._base.errors import FedbiasWarning, Interrupted
from fedbias._results.base import half_width
from fedbias._results.prediction import Prediction
from fedbias._results.result import Result, standard_error
from fedbias._verbs.measure.measurement import Target
from fedbias._verbs.measure.report import measure
from fedbias._verbs.measure.request import Request

from .cures import Cure, Ladder, Place
from .remainder import failure_to_shrink

_PILOT_LENGTH = 20  # mixing times, as in the shortest measurement
_PILOT_SEEDS = 2**64  # added to the seed: the best of many noisy scores must be measured afresh
_RESOLVED = 10  # standard errors of a sampled prediction, below which its shares say nothing


class Remainder(NamedTuple):
    """The size of the bias that a cure leaves, and the rough error of that figure."""

    size: float
    doubt: float


@dataclass(frozen=True)
class Survey:
    """What the cures leave, as far as `source` knows.

    Attributes:
        source: Its name in messages.
        plain: The size of the plain bias.
        left: For each cure that could be judged.
        levels: What they were judged by.
    """

    source: str
    plain: float
    left: Mapping[Cure, Remainder]
    levels: Mapping[Place, Result | Prediction]

    def shares(self, chosen: Cure | None = None) -> str:
        """List what the cures leave; of the jackknives with orders, the best and `chosen`."""
        both = [cure for cure in self.left if cure.jackknife and cure.orders]
        hidden = set(sorted(both, key=lambda cure: sum(self.left[cure]))[1:]) - {chosen}
        listed = ", ".join(
            f"{cure if cure.jackknife else cure.orders} "
            f"{round(size / self.plain, 6):.2g} ± {doubt / self.plain:.1g}"
            for cure, (size, doubt) in self.left.items()
            if cure not in hidden
        )
        return f"the {self.source} shares of the bias that remain are {listed}"

    def failure_to_shrink(self) -> str:
        """Say so if the bias does not follow the step size, and otherwise return ""."""
        places = [(0, None), (1, None)]
        known = [self.levels[place] for place in places if place in self.levels]
        return failure_to_shrink(*known) if len(known) == len(places) else ""


def predicted(ladder: Ladder, cures: Sequence[Cure]) -> Survey | None:
    """Judge those of `cures` whose levels all have a cheap prediction; None if there are none."""

    def known(place: Place) -> bool:
        return ladder.is_stable(place) and ladder[place].guide is not None

    if (first := ladder.plain.guide) is None:
        return None
    plain, levels, left = float(np.linalg.norm(first.bias)), dict[Place, Prediction](), {}
    if plain < _RESOLVED * np.linalg.norm(first.stderr):
        return None
    for cure in _possible(cures, known):
        levels |= {p: found for p in _representatives(cure) if (found := ladder[p].guide)}
        used = [levels[place] for place in _representatives(cure)]
        weights = cure.weights(ladder.ratio)
        size = np.linalg.norm(weights @ np.array([p.bias for p in used]))
        # What a prediction leaves out is smooth in the step and the noise, so it combines alike.
        left_out = weights @ [p.nonlinearity * np.linalg.norm(p.noise_shift) for p in used]
        errors = [p.round_off + np.linalg.norm(p.stderr) for p in used]
        left[cure] = Remainder(float(size), float(abs(left_out) + abs(weights) @ errors))
    return Survey("predicted", plain, left, levels) if left else None


def piloted(ladder: Ladder, cures: Sequence[Cure], request: Request) -> Survey:
    """Judge those of `cures` whose levels are stable, by one short run of all those levels."""
    stable = _possible((Cure(), *cures), ladder.is_stable)
    places = list(dict.fromkeys(place for cure in stable for place in cure.places))
    levels = [ladder[place] for place in places]
    rounds = math.ceil(_PILOT_LENGTH * max(level.steady.mixing_time for level in levels))
    short = dataclasses.replace(
        request, rounds=rounds, rtol=None, atol=None, seed=request.seed + _PILOT_SEEDS
    )
    target = Target(levels, np.eye(len(levels))[0], np.zeros(ladder.plain.steady.flat.dim))
    with warnings.catch_warnings():
        # Nothing of the pilot is reported, and the measurement that follows has its own checks.
        warnings.simplefilter("ignore", FedbiasWarning)
        try:
            results = dict(zip(places, measure(target, short, None)[1:], strict=True))
        except Interrupted:
            raise KeyboardInterrupt from None
    found = {}
    for cure in stable:
        used, weights = [results[place] for place in cure.places], cure.weights(ladder.ratio)
        chains = np.tensordot(weights, [result.per_chain for result in used], 1)
        error = standard_error(chains, abs(weights) @ np.array([result.floor for result in used]))
        sizes = (np.linalg.norm(v) for v in (chains.mean(0), half_width(error, len(chains))))
        found[cure] = Remainder(*map(float, sizes))
    return Survey("pilot run's", found.pop(Cure()).size, found, results)


def _possible(cures: Iterable[Cure], usable: Callable[[Place], bool]) -> list[Cure]:
    return [cure for cure in cures if all(map(usable, _representatives(cure)))]


def _representatives(cure: Cure) -> list[Place]:
    """Return the places of `cure`, with the first half for both, as they have the same law."""
    return [(power, half and 0) for power, half in cure.places]
