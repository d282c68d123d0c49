"""The statistics of correlated draws, for many coordinates at once.

A `series` has shape (dim, chains, rounds), and each answer has shape (dim,).
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedbias._base.validate import EPS, Array

FEWEST_ROUNDS = 8
# The second opinion on the error cuts all chains together into about this many batches.
_BATCHES = 128
# A series of size 1 that moves by no more than this shows only round-off.
ROUND_OFF = 4 * EPS
_DRAWS = (1, 2)  # the axes of one coordinate
_CLEARLY_LARGER = 0.95  # a quantile of F; below it, the batches' rougher estimate only adds noise
# What a chain may miss of its long-run variance: a factor, and more for each correlation time
# over its length.
_ALLOWANCE, _PER_CORRELATION_TIME = 1.25, 20
_LEAST_FREEDOM = 10  # degrees; with fewer, a trend in the second half would excuse any start
_STARTS = 64  # that are tried, each about a tenth later than the last
# A transient too small to detect can still shift the mean, so the burn-in goes on past the first
# start that passes: by this factor, and by so many correlation times.
_BEYOND, _TIMES_BEYOND = 1.5, 2


class Spread(NamedTuple):
    """The variance of one draw, n times that of a mean of n draws, and its degrees of freedom."""

    variance: Array
    long_run: Array
    freedom: Array

    @property
    def correlation_time(self) -> Array:
        return self.long_run / np.where(self.variance > 0, self.variance, np.inf)

    def unless(self, chosen: NDArray[np.bool_], long_run: Array, freedom: Array | int) -> "Spread":
        """Return this, with another estimate of the error for the `chosen` coordinates."""
        return Spread(
            self.variance,
            np.where(chosen, long_run, self.long_run),
            np.where(chosen, freedom, self.freedom),
        )


def rescale(series: Array) -> tuple[Array, Array]:
    """Divide by powers of two, which is exact, so that squares neither overflow nor vanish."""
    unit = np.ldexp(0.5, np.frexp(np.abs(series).max(_DRAWS))[1])
    return series / unit[:, None, None], unit


def _geyer(series: Array, within_chains: bool) -> Spread:
    """Sum the initial positive autocovariances."""
    from scipy import fft

    dim, chains, rounds = series.shape
    means = chains if within_chains else 1
    centred = series - series.mean(2 if within_chains else _DRAWS, keepdims=True)
    length = fft.next_fast_len(2 * rounds, real=True)
    spectrum = fft.rfft(centred, length)
    power = (spectrum.real**2 + spectrum.imag**2).mean(1)
    autocovariance = fft.irfft(power, length)[:, : rounds + rounds % 2] / rounds
    pairs = autocovariance.reshape(dim, -1, 2).sum(2)
    positive = np.logical_and.accumulate(pairs[:, 1:] > 0, axis=1)
    variance, summed = autocovariance[:, 0], pairs[:, 0] + (positive * pairs[:, 1:]).sum(1)
    # Alternating draws can drive the sum below zero; this floor is the one Stan uses.
    total = np.maximum(2 * summed - variance, variance / math.log10(chains * rounds))

    # The lags kept act like batches of this width. Each mean removed costs one batch, and with all
    # lags kept the result is exactly the variance between the chains.
    last = np.minimum(2 * (1 + positive.sum(1)), rounds) - 1
    batches = chains * rounds / (1 + 2 * last - last * (last + 1) / rounds)
    freedom = np.maximum(batches - means, 1.0)
    return Spread(variance, total * (freedom + means) / freedom, freedom)


def spread_of(series: Array, *, within_chains: bool = False) -> Spread:
    """Estimate the spread about the mean of all chains, or about each chain's own."""
    from scipy.special import fdtr

    dim, chains, rounds = series.shape
    series = series - (series[:, :, :1] if within_chains else series[:, :1, :1])
    fine = _geyer(series, within_chains)

    # A slow, weak component hides in the noise of single lags, but stands out in batch means.
    width = rounds // max(_BATCHES // chains, FEWEST_ROUNDS)
    if width < 2:
        return fine
    batches = series[:, :, rounds % width :].reshape(dim, chains, -1, width).mean(3)
    coarse = _geyer(batches, within_chains)
    ratio = width * coarse.long_run / np.where(fine.long_run > 0, fine.long_run, np.inf)
    larger = fdtr(coarse.freedom, fine.freedom, ratio) > _CLEARLY_LARGER
    return fine.unless(larger, width * coarse.long_run, coarse.freedom)


def between_chains(series: Array) -> Array:
    """Return the long-run variance that the chains' means imply."""
    return np.asarray(series.shape[2] * (series - series[:, :1, :1]).mean(2).var(1, ddof=1))


def chains_disagree(series: Array, false_alarm: float) -> NDArray[np.bool_]:
    """Test the variance between the chains against the long-run variance within them."""
    from scipy.special import fdtri

    _, chains, rounds = series.shape
    within = spread_of(series, within_chains=True)
    # A short chain sees too little of its own slow variation. With hundreds of chains that
    # shortfall alone would be significant.
    allowance = _ALLOWANCE + _PER_CORRELATION_TIME * within.correlation_time / rounds
    limit = allowance * within.long_run * fdtri(chains - 1, within.freedom, 1 - false_alarm)
    return np.asarray(between_chains(series) > limit)


def transient_rounds(series: Array, false_alarm: Array | float) -> NDArray[np.int64]:
    """Return how many rounds to drop for the rest to look like the second half; 0 if none.

    A start passes if the means of its first 1, 2, 4, ... rounds all agree with the second half.
    """
    from scipy.special import stdtrit

    dim, chains, rounds = series.shape
    half = rounds // 2
    series = rescale(series)[0]
    round_off = ROUND_OFF * np.abs(series[..., half:]).max(_DRAWS)
    series -= series[:, :1, -1:]
    series -= series[..., half:].mean(_DRAWS, keepdims=True)
    late = spread_of(series[..., half:])
    long_run = np.maximum(late.long_run, late.variance)[:, None]
    widths = 2 ** np.arange(half.bit_length() + 1)
    quantile = stdtrit(np.maximum(late.freedom, _LEAST_FREEDOM), false_alarm / (2 * len(widths)))
    # Summed backwards, so that a huge first iterate cannot swamp the later ones.
    sums = np.zeros((dim, chains, half + 1))
    sums[..., :half] = np.cumsum(series[..., half - 1 :: -1], axis=2)[..., ::-1]

    first, failing = np.full(dim, half), np.arange(dim)
    for start in np.unique(np.geomspace(1, half, _STARTS).astype(int)) - 1:
        ends = np.minimum(start + widths, half)
        picked = sums[np.ix_(failing, np.arange(chains), np.append(start, ends))]
        means = (picked[..., :1] - picked[..., 1:]) / (ends - start)  # (failing, chains, widths)
        variance = np.minimum(late.variance[failing, None], long_run[failing] / (ends - start))
        variance += long_run[failing] / (rounds - half)
        # Chains that start on opposite sides cancel in the mean, but not in the mean square.
        gap = np.maximum(chains * means.mean(1) ** 2, (means**2).mean(1))
        allowed = quantile[failing, None] ** 2 * variance + chains * round_off[failing, None] ** 2
        passes = (gap <= allowed).all(1)
        first[failing[passes]], failing = start, failing[~passes]
        if not len(failing):
            break
    beyond = np.ceil(_BEYOND * first + _TIMES_BEYOND * late.correlation_time)
    return np.where(first > 0, beyond, 0).astype(np.int64)
