"""`fedbias.fit_intercept`."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from fedbias._base import validate
from fedbias._base.errors import SettingError, SettingTypeError
from fedbias._results.intercept import InterceptFit

_MOST_RESAMPLES, _MOST_DRAWS = 10**7, 10**10  # the latter take about a minute
_AT_ONCE = 2**20  # draws


def fit_intercept(
    x: ArrayLike, per_chain: Iterable[ArrayLike], *, resamples: int = 10_000, seed: int = 0
) -> InterceptFit:
    """Fit an unweighted line through the settings' means, and bootstrap its value at x = 0.

    Each resample draws the chains of every setting with replacement, and refits the line, as in
    appendix J.1 of arXiv:2608.26765. The settings must be independent, as a sweep's are.

    Args:
        x: One number per setting, such as `1 / frame.clients`.
        per_chain: For each setting, one value per chain, such as `frame.per_chain`.
        resamples: The number of bootstrap resamples: at most 10⁷, and at most 10¹⁰ divided by
            the number of chains of all settings together.
        seed: Their seed.

    >>> round(fit_intercept([1, 2], [[2.9, 3.1], [4.9, 5.1]]).intercept, 12)
    1.0
    """
    positions = validate.array("x", x)
    if not isinstance(per_chain, Iterable):
        raise SettingTypeError(f"per_chain must hold each setting's values, not {per_chain!r}.")
    samples = [validate.array("per_chain", values) for values in per_chain]
    resamples = validate.count("resamples", resamples, 2)
    if positions.shape != (len(samples),):
        raise SettingError(
            f"x must hold one number for each of the {len(samples)} settings, "
            f"not shape {positions.shape}."
        )
    if len(np.unique(positions)) < 2:
        raise SettingError("A line needs at least two different values of x.")
    if any(sample.ndim != 1 or len(sample) < 2 for sample in samples):
        raise SettingError(
            "per_chain must hold one value per chain, two at least, for each setting."
        )
    most = min(_MOST_RESAMPLES, _MOST_DRAWS // sum(map(len, samples)))
    if resamples > most:
        raise SettingError(
            f"resamples must be at most {most:,} here, not {resamples:,}: the limits are "
            f"{_MOST_RESAMPLES:,} resamples, and {_MOST_DRAWS:,} chains drawn in all."
        )
    centred = positions - positions.mean()
    slope = centred / (centred @ centred)
    intercept = 1 / len(positions) - positions.mean() * slope
    generator = np.random.default_rng(validate.count("seed", seed, 0))
    resampled = np.zeros(resamples)
    for weight, sample in zip(intercept, samples, strict=True):
        for part in np.array_split(resampled, 1 + resamples * len(sample) // _AT_ONCE):
            part += weight * generator.choice(sample, (len(part), len(sample))).mean(1)
    means = np.array([sample.mean() for sample in samples])
    return InterceptFit(
        intercept=float(intercept @ means),
        slope=float(slope @ means),
        stderr=float(resampled.std(ddof=1)),
        resampled=resampled,
    )
